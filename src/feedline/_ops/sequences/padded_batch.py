"""`padded_batch`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from feedline._core.arguments import flag, whole_number
from feedline._core.bases import Locate
from feedline._core.blocks import Batches, Block, Items
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.length import Length
from feedline._core.node import Node, Unary, source_of
from feedline._core.origin import here
from feedline._core.positions import Positions, expand_runs, offsets_of
from feedline._core.row_mapping import GROUP
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import Index, Path
from feedline._ops.batch import Batch
from feedline._ops.sequences.columns import ready_columns, stacked_rows
from feedline._ops.sequences.layout import Options
from feedline._ops.sequences.padder import Padder
from feedline.errors import PlanError


def padded_batch(
    self: D,
    batch_size: int,
    padded_shapes: Any = None,
    padding_values: Any = None,
    drop_remainder: bool = False,
    *,
    width: int | None = None,
    pad_to_multiple_of: int | None = None,
    side: str = "right",
    truncate: bool | str = False,
    mask: bool | str | int | Sequence[str | int] = False,
    lengths: bool | str | int | Sequence[str | int] = False,
) -> D:
    """As `batch`, and pads each field on every axis to the largest row of its batch.

    `padded_shapes` and `padding_values` are built like an element, and a dict may leave fields
    out. A size in `padded_shapes` fixes that axis, and `width` fixes every axis that varies. A
    longer row is an error, unless `truncate` is True or "right" (cut its end) or "left".
    `pad_to_multiple_of` rounds the other varying axes up. The default value is zero or empty text.

    `mask` and `lengths` are True for every field that varies, or name some. In a dict they add
    `<key>_mask` and `<key>_length`. Elsewhere the field becomes `(padded, mask, length)`.

    >>> rows = fl.from_sequence([[1], [2, 3], [4, 5, 6]])
    >>> [batch.tolist() for batch in rows.padded_batch(2)]
    [[[1, 0], [2, 3]], [[4, 5, 6]]]
    >>> tokens, mask = rows.padded_batch(2, padding_values=-1, side="left", mask=True).peek()
    >>> tokens.tolist(), mask.tolist()
    ([[-1, 1], [2, 3]], [[False, True], [True, True]])
    """
    step = "padded_batch"
    options = Options.checked(
        step, padded_shapes, padding_values, side, pad_to_multiple_of, truncate, mask, lengths
    )
    if width is not None:
        width = whole_number(width, "width", step)
        if width % options.multiple:
            raise PlanError(
                f"{here(step)} got width={width}, which is not a multiple of "
                f"pad_to_multiple_of={options.multiple}.\n  Give one of the two."
            )
    elif options.truncate and padded_shapes is None:
        raise PlanError(f"{here(step)} has nothing to truncate to.\n  Give width= as well.")
    size = whole_number(batch_size, "batch_size", step)
    drops = flag(drop_remainder, "drop_remainder", step)
    node = PaddedBatch(self._plan, size, drops, width, options)
    node.padder.check()
    return self._then(node)


@dataclass(frozen=True, eq=False, repr=False)
class PaddedBatch(Unary):
    size: int
    drop_remainder: bool
    width: int | None
    options: Options

    name = "padded_batch"
    row_mapping = GROUP

    @cached_property
    def _unpadded(self) -> Batch:
        """It decides which rows go where. Steps that look for a `Batch` must not find one here."""
        return Batch(self.input, self.size, self.drop_remainder, origin=self.origin)

    @cached_property
    def padder(self) -> Padder:
        needs_axis = self.width is not None or self.options.multiple > 1
        return Padder(
            self.input, self.options, self.label, widest=self.width, needs_axis=needs_axis
        )

    def arguments(self) -> str:
        return self._unpadded.arguments() + (f", width={self.width}" if self.width else "")

    def notes(self) -> list[str]:
        return self._unpadded.notes()

    def settings(self) -> dict[str, Any]:
        return self._unpadded.settings()

    @cached_property
    def length(self) -> Length:
        return self._unpadded.length

    @cached_property
    def spec(self) -> Any:
        return self.padder.spec(self.size if self.drop_remainder else None, self.width)

    @property
    def batch_depth(self) -> int:
        return self.input.batch_depth + 1

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset()

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return self._unpadded.trace(at)

    def read(self, at: Positions, run: Run) -> Block:
        block = self._unpadded.read(at, run)
        assert isinstance(block, Batches)

        def locate(row: int) -> str:
            return source_of(self.input, self.trace(at)[0][1].pick([row]))

        return padded(self.padder, block.rows, block.offsets, locate, self.width)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _PaddedBatchStage(self, run, run.open(self.input, epoch, state))


def padded(padder: Padder, rows: Block, cuts: Index, locate: Locate, width: int | None) -> Block:
    """Batch `i` is the rows from `cuts[i]` to `cuts[i + 1]`."""
    if len(cuts) == 1:
        return Items([])
    if (ready := ready_columns(rows)) is not None:
        return Items(padder.batches(ready.data, cuts, locate, width))

    def pad(items: list[Any], first: int) -> Any:
        def locate_here(row: int) -> str:
            return locate(first + row)

        data = stacked_rows(items, padder.step, locate_here)
        return padder.batches(data, np.array([0, len(items)]), locate_here, width)[0]

    return _Waiting(rows, cuts, cuts[:-1], pad)


def padded_chunk(padder: Padder, rows: Chunk, run: Run, width: int | None) -> Chunk:
    """A stream's rows as one batch."""
    cuts, locate = np.array([0, len(rows)], np.int64), partial(source_in, rows, run)
    return Chunk(padded(padder, rows.block, cuts, locate, width), rows.origins[:1])


def source_in(rows: Chunk, run: Run, row: int) -> str:
    return run.source_of(rows.origins[row])


@dataclass(slots=True)
class _Waiting(Block):
    """Batches of rows whose functions have not run yet. Each is padded when it is asked for."""

    rows: Block
    cuts: Index
    firsts: Index
    """Where each batch began before the block was cut, by which an error names its row."""
    pad: Callable[[list[Any], int], Any]

    def __len__(self) -> int:
        return len(self.firsts)

    def __iter__(self) -> Iterator[Any]:
        rows = iter(self.rows)
        groups = (list(islice(rows, stop - start)) for start, stop in pairwise(self.cuts.tolist()))
        return map(self.pad, groups, self.firsts.tolist())

    def take(self, rows: Index) -> _Waiting:
        sizes = np.diff(self.cuts)[rows]
        chosen = self.rows.take(expand_runs(self.cuts[rows], sizes))
        return replace(self, rows=chosen, cuts=offsets_of(sizes), firsts=self.firsts[rows])

    def nbytes(self) -> int:
        return self.rows.nbytes()


class _PaddedBatchStage(UnaryStage):
    def __init__(self, node: PaddedBatch, run: Run, upstream: Stage) -> None:
        self.node, self.run, self.upstream = node, run, upstream
        upstream.expect_groups_of(node.size)

    def read(self, count: int) -> Chunk | None:
        node = self.node
        rows = self.upstream.read_fully(node.size)
        if rows is None or (node.drop_remainder and len(rows) < node.size):
            return None
        return padded_chunk(node.padder, rows, self.run, node.width)
