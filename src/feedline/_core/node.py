"""The contract of a step. Nodes are frozen, and own no threads or open files.

The planner and the runtime know no operator by name: they read the traits below. Each default is
the safe one, so a new node may be refused by `windows` or `split`, but is never misread.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from feedline._core.blocks import Block, folded
from feedline._core.cached import cached_property
from feedline._core.file_rows import FileRows
from feedline._core.footprint import Footprint
from feedline._core.indexing import NO_ROWS
from feedline._core.length import Length
from feedline._core.origin import user_line
from feedline._core.positions import Passes, Positions
from feedline._core.row_mapping import RowMapping
from feedline._core.seeds import FileOrder, Purpose, Seed
from feedline._core.stage import Run, Stage, State
from feedline._core.structure import Index, Path
from feedline._core.world import World


@dataclass(frozen=True, eq=False, repr=False)
class Node:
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
    def call(self) -> str:
        return f"{self.name}({self.arguments()})"

    @property
    def label(self) -> str:
        return f"{self.call} at {self.origin}"

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        raise NotImplementedError

    @cached_property
    def depth(self) -> int:
        return 1 + max((node.depth for node in self.inputs), default=0)

    def walk(self) -> Iterator[Node]:
        """Every step up to this one, each after its inputs."""
        for node in self.inputs:
            yield from node.walk()
        yield self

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
    def class_names(self) -> tuple[str, ...] | None:
        """What a source's labels stand for."""
        return None

    @property
    def batch_depth(self) -> int:
        return max((node.batch_depth for node in self.inputs), default=0)

    @property
    def unit(self) -> str:
        return "batches" if self.batch_depth else "windows" if self.footprints else "rows"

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

    def row_name(self, row: int) -> str:
        """A source's row, for messages."""
        return f"row {row:,} of {self.label}"

    # What a saved state depends on.

    decides_order: ClassVar[bool] = True
    """False for a step that may be added or removed between saving and loading."""

    def settings(self) -> dict[str, Any]:
        """What must be the same when a state is loaded, besides the name, length and seed."""
        return {}

    # Randomness.

    purpose: ClassVar[Purpose | None] = None

    adopts_seed: ClassVar[bool] = True
    """False for a step that used its seed when it was built, so a loaded one comes too late."""

    @cached_property
    def earlier_alike(self) -> int:
        """How many steps with this one's purpose precede it, in its longest chain."""

        def count(node: Node) -> int:
            return max((count(n) + (n.purpose is self.purpose) for n in node.inputs), default=0)

        return count(self)

    # Many ranks.

    splits_among_ranks: ClassVar[bool] = False

    @cached_property
    def world(self) -> World | None:
        """The rank whose part of each batch it gives, from `distribute` on."""
        return next((node.world for node in self.inputs if node.world is not None), None)

    @property
    def needs_same_values(self) -> bool:
        """Whether every rank must compute the same values for its input, not just the same rows."""
        return False

    def pushed_down(self) -> Node:
        """The same elements, with the earlier steps run on fewer rows."""
        return self

    # Where its rows come from.

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(by_epoch=self.seed is not None)

    @property
    def identity(self) -> Hashable:
        """Equal for two steps that are known to have the same rows at the same positions."""
        files = self.file_rows
        return self if files is None else (self.name, self.length, tuple(files.locations()))

    @property
    def file_rows(self) -> FileRows | None:
        """The files of an indexed source."""
        return None

    # How its elements relate to each other.

    @property
    def passes(self) -> Passes | None:
        """The passes of an earlier `repeat`, in an indexed plan, if they are still whole."""
        return None

    @property
    def scrambled_by(self) -> Node | None:
        """The step since which neighbouring elements are no longer neighbours in a series."""
        return self if self.inputs else None

    def seams(self, stop: int) -> Index:
        """The positions below `stop`, rising, that do not continue the one before them."""
        return NO_ROWS

    @property
    def footprints(self) -> tuple[Footprint, ...]:
        """One for each `windows` step whose windows these elements hold."""
        return tuple(mark.lost_by(self.label) for node in self.inputs for mark in node.footprints)

    # Shuffling a stream's files.

    def with_file_order(self, order: FileOrder) -> Node | None:
        """The same elements with the source's files in a random order, if that is possible."""
        source = self.inputs[0].with_file_order(order) if self.row_mapping.ignores_order else None
        return None if source is None else self.with_inputs([source])

    # Reading fewer fields.

    @property
    def fields_needed(self) -> frozenset[str] | None:
        """The only keys of its input that it uses, if it is so modest."""
        return None

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        """The same elements with just these keys, if that is less work."""
        return None


@dataclass(frozen=True, eq=False, repr=False)
class Unary(Node):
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


def source_of(node: Node, at: Positions) -> str:
    """The source rows behind some positions of an indexed plan, in words."""
    traced = [(source, rows) for source, rows in node.trace(at) if len(rows)]
    if traced:
        return " and ".join(dict.fromkeys(source_of(*pair) for pair in traced[:4]))
    more = f" (and {len(at) - 1:,} more)" if len(at) > 1 else ""
    return node.row_name(int(at.index[0])) + more
