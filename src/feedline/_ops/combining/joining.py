"""The base for steps whose every element is an element of one of several datasets.

What a user's function gives is not known when the step is built, and observing it would call the
function out of turn. So the first element of each such dataset is looked at as it goes by.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from feedline._core.arguments import flag
from feedline._core.blocks import Block, Columns, interleaved, mapped
from feedline._core.cached import cached_property
from feedline._core.node import Node, unit_of
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.spec import SpecMismatch, common_spec, spec_of, without_leading_axis
from feedline._core.stage import Run
from feedline._core.structure import Index, StructureMismatch, leaves, render
from feedline._ops.combining.meanings import Meanings
from feedline.errors import PlanError

Name = Callable[[], str]
"""Names a dataset, should a message need it."""


class CommonSpec:
    """The spec that covers the datasets so far."""

    def __init__(self, step: str) -> None:
        self.step = step
        self.spec: Any = None
        self._first = ""

    def admit(self, spec: Any, name: Name) -> None:
        if self.spec is None:
            self._first, self.spec = name(), spec
            return
        try:
            self.spec = common_spec([self.spec, spec])
        except (SpecMismatch, StructureMismatch):
            raise PlanError(
                f"{self.step} needs the same fields, dtypes and number of axes in every dataset, "
                f"but got {render(self.spec)} and {render(spec)}, from {self._first} and from "
                f"{name()}.\n"
                "  Convert one of them with map or select, or read all files with one schema=."
            ) from None


class SpecCheck:
    """Lets the blocks of one dataset through, and costs nothing once it has been admitted."""

    def __init__(self, common: CommonSpec, name: Name) -> None:
        self.common, self.name = common, name
        self.is_admitted = False

    def __call__(self, block: Block) -> Block:
        if self.is_admitted or not len(block):
            return block
        if isinstance(block, Columns):
            self.admit(without_leading_axis(spec_of(block.data)))
            return block
        return mapped(block, self._look_at)

    def admit(self, spec: Any) -> None:
        self.common.admit(spec, self.name)
        self.is_admitted = True

    def _look_at(self, element: Any, _: int) -> Any:
        if not self.is_admitted:
            spec = spec_of(element)
            # An empty list becomes float64, which says nothing of the other rows.
            if not any(0 in leaf.shape and leaf.dtype == np.float64 for leaf in leaves(spec)):
                self.admit(spec)
        return element


@dataclass(frozen=True, eq=False, repr=False)
class Joined(Node):
    """A step whose every element is an element of one of its `parts`."""

    parts: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.parts

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return replace(self, parts=tuple(inputs))

    @property
    def giving(self) -> dict[int, Node]:
        """The parts that may give an element, by number."""
        return {number: part for number, part in enumerate(self.parts) if part.length != 0}

    def _common_spec(self, parts: dict[int, Node], step: str) -> Any:
        with suppress(SpecMismatch, StructureMismatch):
            return common_spec([part.spec for part in parts.values()]) if parts else None
        common = CommonSpec(step)  # It is slower, and says which ones differ.
        for number, part in parts.items():
            common.admit(part.spec, partial(_name, number))
        return common.spec

    @property
    def _known(self) -> dict[int, Node]:
        return {n: part for n, part in enumerate(self.parts) if not part.spec_is_observed}

    @cached_property
    def known_specs(self) -> list[Any]:
        """The one spec that covers the parts which need no observing, if there are any."""
        specs = []
        for part in self.parts:
            if isinstance(part, Joined):
                specs += part.known_specs
            elif not part.spec_is_observed:
                specs.append(part.spec)
        return [common_spec(specs)] if specs else []

    @cached_property
    def meanings(self) -> Meanings:
        meanings = Meanings()
        for part in self.parts:
            meanings.add(part.meanings if isinstance(part, Joined) else Meanings.of(part))
        return meanings

    @cached_property
    def spec(self) -> Any:
        parts = dict(sorted({**self._known, **self.giving}.items()))
        return self._common_spec(parts or dict(enumerate(self.parts)), self.label)

    @cached_property
    def spec_checks(self) -> list[SpecCheck]:
        """Each part's blocks go through its own."""
        common = CommonSpec(self.label)
        spec_checks = [
            SpecCheck(common, partial(_name, number)) for number in range(len(self.parts))
        ]
        for number, part in self.giving.items():
            if not part.spec_is_observed:
                spec_checks[number].admit(part.spec)
        return spec_checks

    def _locate(self, at: Positions) -> tuple[Index, list[tuple[int, Positions]]]:
        """Each position's part; and for each part that is used, its own positions."""
        raise NotImplementedError

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.parts[number], rows) for number, rows in self._locate(at)[1]]

    def divided(self, at: Positions, values: Index) -> list[Index]:
        """A value for each position, divided among the parts as `trace` divides the positions."""
        return [share.index for _, share in by_part(at.moved(values), self._locate(at)[0])]

    def read(self, at: Positions, run: Run) -> Block:
        which, wanted = self._locate(at)
        blocks = [
            self.spec_checks[n](self.parts[n].read(rows, run)) for n, rows in wanted or [(0, at)]
        ]
        return interleaved(blocks, which)

    def check(self, after: str, check_names: bool) -> None:
        """Raises what can be known without running a function. `after` names the step in advice."""
        step, first = here(self.name), self.parts[0]
        for number, part in enumerate(self.parts):
            if part.batch_depth != first.batch_depth:
                one, other = (
                    unit_of(p) + " of batches" * (p.batch_depth - 1) for p in (first, part)
                )
                raise PlanError(
                    f"{step} would join {one} to {other}, from datasets 0 and {number}.\n"
                    f"  Batch after {after}."
                )
            if part.world != first.world:
                one, other = (str(p.world or "all ranks") for p in (first, part))
                raise PlanError(
                    f"{step} would join the batches of {one} to those of {other}, from datasets 0 "
                    f"and {number}.\n  Distribute after {after}."
                )
        try:
            _ = self.known_specs
        except (SpecMismatch, StructureMismatch):
            self._common_spec(self._known, step)
        if flag(check_names, "check_names", self.name):
            self.meanings.refuse_conflicts(step)


def by_part(at: Positions, which: Index) -> list[tuple[int, Positions]]:
    groups = np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])
    return [(number, at.pick(group)) for number, group in enumerate(groups) if len(group)]


def _name(number: int) -> str:
    return f"dataset {number}"
