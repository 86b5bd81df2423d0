"""Reads as much of a plan as time allows into a `Scan`, as all of its ranks would see it."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from feedline._checks.guarded import Clock, OutOfTime
from feedline._checks.plans import distribute_steps
from feedline._checks.scan import Scan
from feedline._core.bases import RowByRow
from feedline._core.blocks import Batches, Block, Columns, Items
from feedline._core.node import Node, source_of
from feedline._core.padded import Padded
from feedline._core.positions import Positions
from feedline._core.ragged import take_rows
from feedline._core.row_mapping import Kind
from feedline._core.spec import spec_of
from feedline._core.stacking import as_columns, stack
from feedline._core.stage import Run
from feedline._core.structure import Index, leaves, map_leaves
from feedline._core.values import own
from feedline._core.world import World
from feedline._kernels.hashing import permute
from feedline._ops.chunking.shuffle_chunks import chunk_shuffles
from feedline._ops.distribution.distribute import Distribute
from feedline._ops.distribution.share import Cutter
from feedline._runtime.run import Iteration
from feedline.errors import DataError

MOST_ROWS = 2_000_000
_BYTES_AT_ONCE = 8 << 20
_SECONDS_AT_ONCE = 0.05
_Locate = Callable[[int, int | None], str]
"""Names element `i` of a block, or one row of it."""
_Add = Callable[[Block, _Locate], None]


@dataclass(frozen=True)
class ScanTarget:
    """A plan that is safe to read, and what its elements are."""

    plan: Node
    is_batched: bool
    ranks: "Ranks | None" = None
    """Where `plan` gives global batches: what the ranks make of them."""


def scan_plan(target: ScanTarget, clock: Clock, scan: Scan) -> None:
    """What a user's function raises is left to the caller."""
    plan = target.plan
    with closing(Iteration()) as run, suppress(OutOfTime):
        read = _read_indexed if plan.indexed else _read_stream
        read(plan, run, clock, scan, partial(_add, target, run, clock, scan))
    # Another rank's rows cannot be seen from here.
    scan.is_whole &= plan.world is None or plan.world.size == 1


def _read_indexed(plan: Node, run: Iteration, clock: Clock, scan: Scan, add: _Add) -> None:
    """In order while the rest seems to fit; then runs from all over, as the rows may be sorted."""
    length = plan.length if isinstance(plan.length, int) else 2**40
    start, size = 0, 1
    may_jump = not chunk_shuffles(plan)  # Each jump would fetch a whole buffer.

    def read(start: int, stop: int) -> float:
        """Returns by how much the next read may grow."""
        clock.check()
        began, at = monotonic(), Positions.between(start, min(stop, length))
        block = plan.read(at, run)
        held = block.nbytes()
        add(block, partial(_locate, plan, at))
        return min(_BYTES_AT_ONCE / max(held, 1), _SECONDS_AT_ONCE / max(monotonic() - began, 1e-6))

    while start < length:
        began = monotonic()
        growth = read(start, start + size)
        seconds_each, start = (monotonic() - began) / size, start + size
        size = max(1, int(size * min(growth, 16)))
        fits = (
            length * scan.rows <= MOST_ROWS * start and (length - start) * seconds_each < clock.left
        )
        if may_jump and growth < 16 and start < length and not fits:
            break
        if not may_jump and start < length and scan.rows >= MOST_ROWS:
            return
    else:
        scan.is_whole = True
        return
    size = max(1, min(size, (length - start) // 256))
    runs = -(-(length - start) // size)
    for number in range(runs):
        if scan.rows >= MOST_ROWS:
            return
        low = start + size * int(permute(np.array([number]), runs, np.zeros(1, np.uint64))[0])
        read(low, low + size)
    scan.is_whole = True


def _locate(plan: Node, at: Positions, element: int, row: int | None) -> str:
    node, where = plan, at.pick([element])
    # Back to the step whose one element is made of several: the batch.
    while row is not None and node.batch_depth and (traced := node.trace(where)):
        node, where = traced[0]
    if row is None or not node.batch_depth:
        return source_of(node, where if row is None or row >= len(where) else where.pick([row]))
    return f"row {row} of batch {at.index[element]:,}"


def _read_stream(plan: Node, run: Iteration, clock: Clock, scan: Scan, add: _Add) -> None:
    position, size = 0, 1
    with closing(run.open(plan, 0, None)) as stage:
        while scan.rows < MOST_ROWS:
            clock.check()
            began = monotonic()
            if (chunk := stage.read_fully(size)) is None:
                scan.is_whole, scan.elements = True, position
                return
            add(chunk.block, partial(_locate_in_stream, run, chunk.origins, position))
            position += len(chunk)
            small = chunk.block.nbytes() < _BYTES_AT_ONCE / 2
            size *= 2 if small and monotonic() - began < _SECONDS_AT_ONCE / 2 else 1


def _locate_in_stream(run: Iteration, origins: Index, start: int, i: int, row: int | None) -> str:
    return run.source_of(origins[i]) if row is None else f"row {row} of batch {start + i:,}"


def _add(
    target: ScanTarget, run: Iteration, clock: Clock, scan: Scan, block: Block, locate: _Locate
) -> None:
    ranks, is_batched = target.ranks, target.is_batched
    if not (isinstance(block, Batches) and isinstance(block.rows, Columns)):
        block = block.computed()
    if ranks is None and target.plan.world is not None:
        block = Items(list(map(real_rows, block)))
    if scan.first is None:
        _note_first(target, own(next(iter(block))), partial(locate, 0, None), run, scan)
    if ranks is None or ranks.only_cuts:
        return _add_rows(block, is_batched, locate, scan)
    for i, batch in enumerate(block):
        where = partial(locate, i, None)
        for rank, part in enumerate(ranks.parts(batch, where, run)):
            clock.check()
            start = rank * ranks.rows_each(batch, where)
            _add_rows(Items([part]), True, partial(_locate_in_part, locate, i, start), scan)


def _locate_in_part(locate: _Locate, i: int, start: int, _: int, row: int | None) -> str:
    return locate(i, None if row is None else start + row)


def _note_first(
    target: ScanTarget, element: Any, where: Callable[[], str], run: Iteration, scan: Scan
) -> None:
    shape = leaves(spec_of(element))[0].shape
    scan.rows_per_step = shape[0] if target.is_batched and shape else 1
    if target.plan.world is not None:
        scan.rows_per_step *= target.plan.world.size
    ranks = target.ranks
    scan.first = element if ranks is None else next(ranks.parts(element, where, run), None)


def _add_rows(block: Block, is_batched: bool, locate: _Locate, scan: Scan) -> None:
    for rows, count, name in _runs_of_rows(block, is_batched, locate):
        if count:
            scan.add(rows, count, name)


def _runs_of_rows(
    block: Block, is_batched: bool, locate: _Locate
) -> Iterator[tuple[Any, int, Callable[[int], str]]]:
    if is_batched and isinstance(block, Batches) and isinstance(block.rows, Columns):
        offsets = block.offsets

        def name(row: int) -> str:
            batch = int(np.searchsorted(offsets, row, "right")) - 1
            return locate(batch, row - int(offsets[batch]))

        yield block.rows.data, len(block.rows), name
    elif is_batched:
        for i, batch in enumerate(block):
            if (columns := as_columns(batch)) is not None:
                yield *columns, partial(locate, i)
            else:
                yield _as_one_row(batch), 1, lambda _, i=i: locate(i, None)  # type: ignore[misc]
    elif isinstance(block, Columns):
        yield block.data, len(block), lambda i: locate(i, None)
    else:
        rows = list(block)
        try:
            runs = [(stack(rows, frozenset(), ""), len(rows), 0)]
        except DataError:  # They differ in shape, which only a batch would mind.
            runs = [(_as_one_row(row), 1, i) for i, row in enumerate(rows)]
        for columns, count, first in runs:
            yield columns, count, lambda i, first=first: locate(first + i, None)  # type: ignore[misc]


def _as_one_row(element: Any) -> Any:
    return map_leaves(lambda leaf: stack([leaf], frozenset(), ""), element)


@dataclass(frozen=True)
class Ranks:
    """A distributed plan for all of its ranks, so that each comes to the same verdict."""

    whole: Node
    """Gives the global batches."""
    step: Distribute
    later: tuple[RowByRow, ...]
    """What each rank does to its part, from first to last."""
    is_one_pass: bool = False
    """Whether `whole` is cut from an endless plan, so that its short last batch never comes."""

    @classmethod
    def of(cls, plan: Node) -> "Ranks | None":
        """None also where a later step joins or regroups the parts."""
        if not (steps := distribute_steps(plan)):
            return None
        after = []
        while plan is not steps[-1] and len(plan.inputs) == 1:
            after.append(plan)
            plan = plan.inputs[0]
        if plan is not steps[-1]:
            return None
        whole, later = plan.inputs[0], []
        for node in reversed(after):
            mapping = node.row_mapping
            if mapping.passes_through or mapping.keeps_first_epoch:
                continue
            if isinstance(node, RowByRow):
                later.append(node)
            elif mapping.keeps_fields and mapping.kind is not Kind.GROUP:
                whole = node.with_inputs([whole])
            else:
                return None
        return cls(whole, steps[-1], tuple(later))

    @property
    def only_cuts(self) -> bool:
        """Whether the global batches show all that the parts would."""
        return not self.later and self.whole.indexed and not self.step.row_mapping.needs_same_values

    def rows_each(self, batch: Any, where: Callable[[], str]) -> int:
        return self.step.share.part(self._cutter(0).count(batch, where))

    def _cutter(self, rank: int) -> Cutter:
        share = replace(self.step.share, world=World(rank, self.step.world.size))
        if self.is_one_pass and not share.pads:
            share = replace(share, remainder="drop")
        return Cutter(share, f"distribute at {self.step.origin}")

    def parts(self, batch: Any, where: Callable[[], str], run: Run) -> Iterator[Any]:
        """What each rank gets of a global batch, as long as that holds a real row."""
        if self._cutter(0).share.remainder == "drop" and not self.rows_each(batch, where):
            return
        for rank in range(self.step.world.size):
            part = self._cutter(rank).cut(batch, where)
            mask = part.mask.copy() if isinstance(part, Padded) else None
            if mask is not None and not mask.any():
                return
            block: Block = Items([part])
            for node in self.later:
                block = node.apply_in(run, block, Positions.of([rank]), lambda _: where())
            yield real_rows(next(iter(block)), mask)


def unpadded(element: Any) -> Any:
    """What a model gets of an element, or of its spec."""
    return element.data if isinstance(element, Padded) else element


def real_rows(element: Any, mask: Any = None) -> Any:
    """Without the rows that only fill a part up, which would pass for duplicates."""
    if mask is None and isinstance(element, Padded):
        mask = element.mask
    # A function that was given `data, mask` hands them on as a plain pair.
    is_pair = type(element) is tuple and len(element) == 2 and _is_mask(element[1], mask)
    data = element[0] if is_pair else unpadded(element)
    if mask is None or mask.ndim != 1 or mask.all():
        return data
    rows = np.flatnonzero(mask)
    return map_leaves(
        lambda v: take_rows(v, rows) if getattr(v, "shape", ())[:1] == mask.shape else v, data
    )


def _is_mask(value: Any, mask: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == bool and np.array_equal(value, mask)
