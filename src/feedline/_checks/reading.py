"""Reads as much of a plan as time allows into a `Scan`, as all of its ranks would see it.

It reads a guarded copy of the plan, which fills no cache and stops when time is up.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from time import monotonic
from typing import Any

import numpy as np

from feedline._checks.layout import FIRST_BATCHES, Layout, layout_of, rows_on
from feedline._checks.scan import Scan
from feedline._core.bases import Locate, Pick, RowByRow
from feedline._core.blocks import Batches, Block, Columns, Items, mapped
from feedline._core.cached import cached_property
from feedline._core.node import Node, source_of, walk
from feedline._core.padded import Padded
from feedline._core.positions import Length, Positions
from feedline._core.ragged import take_rows
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.spec import spec_of
from feedline._core.stacking import as_columns, stack
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import Index, leaves, map_leaves
from feedline._core.values import own
from feedline._core.world import World
from feedline._kernels.hashing import permute
from feedline._ops.chunking.shuffle_chunks import chunk_shuffles
from feedline._ops.distribution.distribute import Distribute
from feedline._ops.distribution.share import Cutter
from feedline._ops.splitting.parts import RandomPart
from feedline._runtime.run import Iteration
from feedline.errors import DataError

MOST_ROWS = 2_000_000
_BYTES_AT_ONCE = 8 << 20
_SECONDS_AT_ONCE = 0.05
LARGEST_SOURCE = 1 << 26
"""Beyond this many rows, a check builds no mask and no index."""
_SPARSEST_PART = 64
_Locate = Callable[[int, int | None], str]
"""Names element `i` of a block, or one row of it."""
_Run = tuple[Any, int, Callable[[int], str]]
"""Consecutive rows by column, their number, and what names each."""


class OutOfTime(BaseException):
    """Not an `Exception`, so that no step takes it for an error to skip or to annotate."""


class _TimeIsFirst(Exception):
    """A batch has shown that those before it were square by chance."""


class Clock:
    """The time that `fl.check` may still spend on reading."""

    def __init__(self, seconds: float) -> None:
        self.end = self.limit = monotonic() + seconds

    def allow(self, portion: float) -> None:
        """The next piece of work may take this portion of the time that is left."""
        now = monotonic()
        self.limit = now + max(0.0, self.end - now) * portion

    @property
    def left(self) -> float:
        return self.limit - monotonic()

    def check(self, element: Any = None, _: int = 0) -> Any:
        if self.left < 0:
            raise OutOfTime
        return element


@dataclass(frozen=True, eq=False, repr=False)
class _StandIn(RowByRow):
    """It goes by the name of the step before it, so that no message shows it."""

    @property
    def label(self) -> str:
        return self.input.label

    name = "check"

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return block


@dataclass(frozen=True, eq=False, repr=False)
class _Timed(_StandIn):
    """Looks at the clock before each element."""

    clock: Clock

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return mapped(block, self.clock.check)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _TimedStage(self.clock, run.open(self.input, epoch, state))


class _TimedStage(UnaryStage):
    """Reads a stream one element at a time, while there is time."""

    def __init__(self, clock: Clock, upstream: Stage) -> None:
        self.clock, self.upstream = clock, upstream

    def read(self, count: int) -> Chunk | None:
        self.clock.check()
        return self.upstream.read(1)


@dataclass(frozen=True, eq=False, repr=False)
class _FirstEpoch(_StandIn):
    """What a cache would give, without filling it."""

    row_mapping = RowMapping(Kind.IDENTITY, keeps_first_epoch=True)

    def read(self, at: Positions, run: Run) -> Block:
        return self.input.read(Positions.of(at.index, 0), run)

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.input, Positions.of(at.index, 0))]

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return run.open(self.input, 0, state)


@dataclass(frozen=True, eq=False, repr=False)
class _RowsOfHugePart(Pick):
    """Rows of a random part, at about these positions. Its index would take too long to build."""

    part: RandomPart

    name = "split"

    @cached_property
    def length(self) -> Length:
        return self.part.length

    def rows(self, index: Index) -> Index:
        total, count = self.input.length, self.length
        assert isinstance(total, int)
        assert isinstance(count, int)
        if total > _SPARSEST_PART * count:
            raise OutOfTime
        rows = (index * (total / count)).astype(np.int64) % total
        outside = np.arange(len(rows))
        while len(outside := outside[~self.part.holds(rows[outside])]):
            rows[outside] = (rows[outside] + 1) % total
        return rows


def guarded(node: Node, clock: Clock, copies: dict[Node, Node]) -> Node:
    """`copies` learns which step of the copy gives what each step up to `node` gives."""
    mapping = node.row_mapping
    if node in copies or mapping.is_stored:
        return copies.setdefault(node, node)
    inputs = [guarded(source, clock, copies) for source in node.inputs]
    copy: Node
    if mapping.passes_through:
        copy = inputs[0]
    elif (
        isinstance(node, RandomPart)
        and isinstance(total := node.input.length, int)
        and total > LARGEST_SOURCE
    ):
        copy = _RowsOfHugePart(inputs[0], node)
    elif mapping.keeps_first_epoch:
        copy = _FirstEpoch(inputs[0])
    else:
        # A step such as `filter` calls its function before anything leaves it.
        if node.calls_user_code and not mapping.transforms_rows:
            inputs = [_Timed(source, clock) for source in inputs]
        copy = node if inputs == list(node.inputs) else node.with_inputs(inputs)
        copy = _Timed(copy, clock) if node.calls_user_code else copy
    copies[node] = copy
    return copy


@dataclass(frozen=True)
class Reader:
    """Reads a guarded plan into a scan, once."""

    plan: Node
    is_batched: bool
    ranks: "Ranks | None"
    """Where `plan` gives global batches: what the ranks make of them."""
    clock: Clock
    scan: Scan
    batch_size: int | None
    """The rows of the first batch, where that is known without reading it."""
    run: Iteration = field(default_factory=Iteration)
    _held: list[tuple[Block, _Locate]] = field(default_factory=list)
    """What was read while the layout was not known."""

    def read(self) -> None:
        """What a user's function raises is left to the caller."""
        with closing(self.run), suppress(OutOfTime):
            try:
                is_whole = self._read_all()
            except _TimeIsFirst:
                self.scan.layout = Layout.OTHER
                self.scan.forget_rows()
                is_whole = self._read_all()
            # Another rank's rows cannot be seen from here.
            self.scan.is_whole = is_whole and (self.plan.world is None or self.plan.world.size == 1)

    def _read_all(self) -> bool:
        try:
            return self._read_indexed() if self.plan.indexed else self._read_stream()
        finally:
            self._add_held()

    def _read_indexed(self) -> bool:
        """In order while the rest seems to fit, and then from all over, as rows may be sorted."""
        length = self.plan.length if isinstance(self.plan.length, int) else 2**40
        may_jump = not chunk_shuffles(self.plan)  # Each jump would fetch a whole buffer.
        scan, start, size = self.scan, 0, 1
        while start < length:
            if not may_jump and scan.rows >= MOST_ROWS:
                return False
            began = monotonic()
            growth = self._read_between(start, min(start + size, length))
            seconds_each, start = (monotonic() - began) / size, start + size
            size = max(1, int(size * min(growth, 16)))
            has_time = (length - start) * seconds_each < self.clock.left
            fits = has_time and length * scan.rows <= MOST_ROWS * start
            if may_jump and growth < 16 and not fits:
                break
        size = max(1, min(size, (length - start) // 256))
        runs = -(-(length - start) // size)
        for number in range(runs):
            if scan.rows >= MOST_ROWS:
                return False
            low = start + size * int(permute(np.array([number]), runs, np.zeros(1, np.uint64))[0])
            self._read_between(low, min(low + size, length))
        return True

    def _read_between(self, start: int, stop: int) -> float:
        """Returns by how much the next read may grow."""
        self.clock.check()
        began, at = monotonic(), Positions.between(start, stop)
        block = self.plan.read(at, self.run)
        held = block.nbytes()
        self._add(block, partial(_locate, self.plan, at))
        return min(_BYTES_AT_ONCE / max(held, 1), _SECONDS_AT_ONCE / max(monotonic() - began, 1e-6))

    def _read_stream(self) -> bool:
        position, size = 0, 1
        with closing(self.run.open(self.plan, 0, None)) as stage:
            while self.scan.rows < MOST_ROWS:
                self.clock.check()
                began = monotonic()
                if (chunk := stage.read_fully(size)) is None:
                    self.scan.elements = position
                    return True
                locate = partial(_locate_in_stream, self.run, chunk.origins, position)
                self._add(chunk.block, locate)
                position += len(chunk)
                small = chunk.block.nbytes() < _BYTES_AT_ONCE / 2
                size *= 2 if small and monotonic() - began < _SECONDS_AT_ONCE / 2 else 1
        return False

    def _add(self, block: Block, locate: _Locate) -> None:
        ranks = self.ranks
        if not (isinstance(block, Batches) and isinstance(block.rows, Columns)):
            block = block.computed()
        if ranks is None and self.plan.world is not None:
            block = Items(list(map(real_rows, block)))
        if self.scan.first is None:
            self._note_first(own(next(iter(block))), partial(locate, 0, None))
        if ranks is None or ranks.only_cuts:
            return self._add_rows(block, locate)
        for i, batch in enumerate(block):
            where = partial(locate, i, None)
            for rank, part in enumerate(ranks.parts(batch, where, self.run)):
                self.clock.check()
                start = rank * ranks.rows_each(batch, where)
                self._add_rows(Items([part]), partial(_locate_in_part, locate, i, start))

    def _note_first(self, element: Any, where: Callable[[], str]) -> None:
        scan, shapes = self.scan, [leaf.shape for leaf in leaves(spec_of(element))]
        scan.rows_per_step = shapes[0][0] if self.is_batched and shapes[0] else 1
        if self.plan.world is not None:
            scan.rows_per_step *= self.plan.world.size
        if self.ranks is not None:
            element = next(self.ranks.parts(element, where, self.run), None)
        scan.first = scan.arrange(element)

    def _add_rows(self, block: Block, locate: _Locate) -> None:
        if self.scan.layout is None:
            self._held.append((block, locate))
            if sum(len(held) for held, _ in self._held) >= FIRST_BATCHES:
                self._add_held()
            return
        has_rows = self.is_batched and self.scan.layout is not Layout.OTHER
        runs = self._rows_of_batches(block, locate) if has_rows else _runs_of_rows(block, locate)
        for rows, count, name in runs:
            if count:
                self.scan.add(rows, count, name)

    def _add_held(self) -> None:
        batches = list(islice(chain.from_iterable(b for b, _ in self._held), FIRST_BATCHES))
        if batches and self.scan.layout is None:
            self.scan.layout = layout_of(batches, self.batch_size)
            while self._held:
                self._add_rows(*self._held.pop(0))

    def _rows_of_batches(self, block: Block, locate: _Locate) -> Iterator[_Run]:
        if isinstance(block, Batches) and isinstance(block.rows, Columns):
            offsets = block.offsets

            def name(row: int) -> str:
                batch = int(np.searchsorted(offsets, row, "right")) - 1
                return locate(batch, row - int(offsets[batch]))

            yield block.rows.data, len(block.rows), name
            return
        for i, batch in enumerate(block):
            if (columns := as_columns(batch)) is not None:
                yield *columns, partial(locate, i)
            elif self.scan.layout is Layout.EITHER and rows_on(1, batch) is not None:
                raise _TimeIsFirst
            else:
                yield _as_one_row(batch), 1, lambda _, i=i: locate(i, None)  # type: ignore[misc]


def _locate(plan: Node, at: Positions, element: int, row: int | None) -> str:
    node, where = plan, at.pick([element])
    # Back to the step whose one element is made of several: the batch.
    while row is not None and node.batch_depth and (traced := node.trace(where)):
        node, where = traced[0]
    if row is None or not node.batch_depth:
        return source_of(node, where if row is None or row >= len(where) else where.pick([row]))
    return f"row {row} of batch {at.index[element]:,}"


def _locate_in_stream(run: Iteration, origins: Index, start: int, i: int, row: int | None) -> str:
    return run.source_of(origins[i]) if row is None else f"row {row} of batch {start + i:,}"


def _locate_in_part(locate: _Locate, i: int, start: int, _: int, row: int | None) -> str:
    return locate(i, None if row is None else start + row)


def _runs_of_rows(block: Block, locate: _Locate) -> Iterator[_Run]:
    if isinstance(block, Columns):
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


def distribute_steps(plan: Node) -> list[Distribute]:
    """Each once, inputs first."""
    return [step for step in dict.fromkeys(walk(plan)) if isinstance(step, Distribute)]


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
