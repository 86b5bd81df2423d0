"""The contract of a step. Nodes are frozen, and own no threads or open files.

The planner and the runtime know no operator by name: they read the traits below. Each default is
the safe one, so a new node may be refused by `windows` or `split`, but is never misread.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from feedline._core.blocks import Block, folded
from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.origin import user_line
from feedline._core.positions import Length, Passes, Positions
from feedline._core.row_mapping import FileRows, RowMapping, Series
from feedline._core.seeds import FileOrder, Purpose, Seed
from feedline._core.stage import MOST_AT_ONCE, Run, Stage, State
from feedline._core.structure import Path
from feedline._core.world import World

_MOST_CALLS_AT_ONCE = 128


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One step of a plan: what it gives, how it is read, and where its rows come from."""

    origin: str = field(default_factory=user_line, kw_only=True)
    process: int = field(default_factory=os.getpid, kw_only=True)
    """With `origin`, where the step was built. Neither has any bearing on its results."""
    seed: Seed | None = field(default=None, kw_only=True)

    # What the step is.

    @property
    def name(self) -> str:
        """The function that the user called."""
        raise NotImplementedError

    def arguments(self) -> str:
        return ""

    def notes(self) -> list[str]:
        """What `explain` says under its table: what was guessed, what was left out."""
        return []

    @property
    def label(self) -> str:
        return f"{call_of(self)} at {self.origin}"

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        raise NotImplementedError

    # What it gives.

    @property
    def length(self) -> Length:
        raise NotImplementedError

    @property
    def spec(self) -> Any:
        raise NotImplementedError

    @property
    def spec_is_observed(self) -> bool:
        """Whether asking for `spec` runs a user's function. Building a step never does that."""
        return any(node.spec_is_observed for node in self.inputs)

    @property
    def ragged_fields(self) -> frozenset[Path]:
        """The fields that batch into `Ragged`, or already have."""
        return frozenset().union(*(node.ragged_fields for node in self.inputs))

    @property
    def batch_depth(self) -> int:
        return max((node.batch_depth for node in self.inputs), default=0)

    # How it is read.

    @cached_property
    def indexed(self) -> bool:
        """Whether `read` answers any position. Otherwise `open` streams the elements."""
        return all(node.indexed for node in self.inputs)

    calls_user_code: ClassVar[bool] = False

    def read(self, at: Positions, run: Run) -> Block:
        """These elements, in memory of their own. Pure, and safe on any thread."""
        raise NotImplementedError

    def read_spans(self, at: Positions, size: int, stride: int, run: Run) -> Block:
        """For each position, one element: `size` rows from there on, `stride` apart."""
        rows = (at.index[:, None] + np.arange(size, dtype=np.int64) * stride).reshape(-1)
        block = self.read(at.expanded(rows, size), run)
        return folded(block, size, self.ragged_fields, f"A window over {self.label}")

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        raise NotImplementedError

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        """The positions of its inputs that these positions are made from."""
        return []

    # What a saved state depends on.

    decides_order: ClassVar[bool] = True
    """False for a step that may be added or removed between saving and loading."""

    def settings(self) -> dict[str, Any]:
        """What must be the same when a state is loaded, besides the name, length and seed."""
        return {}

    # Randomness.

    purpose: ClassVar[Purpose | None] = None

    # Many ranks.

    @cached_property
    def world(self) -> World | None:
        """The rank whose part of each batch it gives, from `distribute` on."""
        return next((node.world for node in self.inputs if node.world is not None), None)

    def pushed_down(self) -> Node:
        """The same elements, with the earlier steps run on fewer rows."""
        return self

    # Where its rows come from.

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(by_epoch=self.seed is not None)

    # How its elements relate to each other.

    @property
    def passes(self) -> Passes | None:
        """The passes of an earlier `repeat`, in an indexed plan, if they are still whole."""
        return None

    @property
    def series(self) -> Series:
        if not self.inputs:
            return Series()
        marks = tuple(mark for node in self.inputs for mark in node.series.footprints)
        return Series(footprints=marks).scrambled(self.label)

    # Reading fewer fields.

    @property
    def fields_needed(self) -> frozenset[str] | None:
        """The only keys of its input that it uses, if it is so modest."""
        return None

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        """The same elements with just these keys, if that is less work."""
        if not self.row_mapping.keeps_fields:
            return None
        inputs = [narrow for node in self.inputs if (narrow := node.narrowed(keys)) is not None]
        return self.with_inputs(inputs) if len(inputs) == len(self.inputs) else None


@dataclass(frozen=True, eq=False, repr=False)
class Unary(Node):
    """A step with one input, whose length and spec it has unless it says otherwise."""

    input: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.input,)

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return replace(self, input=inputs[0])

    @cached_property
    def length(self) -> Length:
        return self.input.length

    @cached_property
    def spec(self) -> Any:
        return self.input.spec


@dataclass(frozen=True, eq=False, repr=False)
class Source(Node):
    """A step without inputs, which knows where its rows lie."""

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """What its labels stand for."""
        return None

    @property
    def zones(self) -> dict[str, str]:
        """The time zone that each such field had. Its values are in UTC."""
        return {}

    @property
    def file_rows(self) -> FileRows | None:
        """The files of an indexed source."""
        return None

    @property
    def identity(self) -> Hashable:
        """Equal for two sources that are known to have the same rows at the same positions."""
        files = self.file_rows
        return self if files is None else (self.name, self.length, tuple(files.locations()))

    def row_name(self, row: int) -> str:
        """A row, for messages."""
        return f"row {row:,} of {self.label}"

    def snapshot(self) -> object | None:
        """Equal to an earlier one only if the rows are still the same. None if that costs much."""
        return None

    def with_file_order(self, order: FileOrder) -> Node | None:
        """The same stream with its files in a random order, if that is possible."""
        return None

    def chunks(self, size: int) -> Chunks | None:
        """Its rows in chunks of about `size` bytes, or as near as its format allows."""
        return None

    def read_chunk(self, start: int, stop: int, run: Run) -> Block:
        """These rows, which lie within one chunk as a rule. It fetches no others if it can help it.

        Many threads call it at once. It keeps nothing, for the caller holds the buffer.
        """
        return self.read(Positions.between(start, stop), run)


@runtime_checkable
class LoadsFiles(Protocol):
    """A step that reads a file for each row."""

    def files_at(self, at: Positions) -> list[str]:
        """The files of these positions, as they may be shown, if the step is indexed."""

    def file_versions(self) -> Iterable[object]:
        """For each file of the first epoch, what changes when it does."""

    def leaving_unread(self, key: Any) -> Node | None:
        """The same step with an `UnreadFile` in that field, if it puts files there."""


def walk(plan: Node) -> Iterator[Node]:
    """Every step of a plan, each after its inputs."""
    for node in plan.inputs:
        yield from walk(node)
    yield plan


def sources_of(plan: Node) -> list[Source]:
    return [node for node in walk(plan) if isinstance(node, Source)]


def class_names_of(plan: Node) -> tuple[str, ...] | None:
    """What its labels stand for, if all sources that say so agree."""
    found = {source.class_names for source in sources_of(plan) if source.class_names}
    return found.pop() if len(found) == 1 else None


def identity_of(node: Node) -> Hashable:
    return node.identity if isinstance(node, Source) else node


def files_of(node: Node) -> FileRows | None:
    return node.file_rows if isinstance(node, Source) else None


def call_of(node: Node) -> str:
    """The step as the user wrote it."""
    return f"{node.name}({node.arguments()})"


def unit_of(node: Node) -> str:
    """What its elements are called."""
    return "batches" if node.batch_depth else "windows" if node.series.footprints else "rows"


def earlier_alike(step: Node) -> int:
    """How many steps with this one's purpose precede it, in its longest chain."""
    if "earlier_alike" not in vars(step):  # It is asked for each block.
        vars(step)["earlier_alike"] = _alike_before(step, step.purpose)
    found: int = vars(step)["earlier_alike"]
    return found


def _alike_before(node: Node, purpose: object) -> int:
    # As a closure it would be a cycle, which keeps a dropped plan's data until the next collection.
    return max((_alike_before(n, purpose) + (n.purpose is purpose) for n in node.inputs), default=0)


def most_at_once(node: Node) -> int:
    """How many elements of `node` to hold at once. A user's function may return any size."""
    calls = any(step.calls_user_code for step in walk(node))
    return _MOST_CALLS_AT_ONCE if calls else MOST_AT_ONCE


def row_name(node: Node, row: int) -> str:
    return node.row_name(row) if isinstance(node, Source) else f"row {row:,} of {node.label}"


def source_of(node: Node, at: Positions) -> str:
    """The source rows behind some positions of an indexed plan, in words."""
    traced = [(source, rows) for source, rows in node.trace(at) if len(rows)]
    if traced:
        files = node.files_at(at.pick([0])) if isinstance(node, LoadsFiles) else []
        rows = " and ".join(dict.fromkeys(source_of(*pair) for pair in traced[:4]))
        return rows + "".join(f" ({file})" for file in files)
    more = f" (and {len(at) - 1:,} more)" if len(at) > 1 else ""
    return row_name(node, int(at.index[0])) + more
