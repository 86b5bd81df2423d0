"""`distribute`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from feedline._core.arguments import one_of, whole_number
from feedline._core.blocks import Batches, Block, Columns, Items, mapped, zipped
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node, Unary, source_of, unit_of, walk
from feedline._core.origin import here, warn
from feedline._core.padded import Padded
from feedline._core.positions import Length, Positions, expand_runs, length_text, offsets_of
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.spec import Spec, reshaped, spec_of
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import Array, Index, Path, leaves, map_leaves
from feedline._core.world import World, found_world
from feedline._ops.batch import Grouping
from feedline._ops.chunking.ranks import slot_fractions, warn_of_few_slots
from feedline._ops.chunking.shuffle_chunks import chunk_shuffles
from feedline._ops.distribution.share import Batching, Cutter, Share, Where
from feedline._ops.no_progress import NoProgressGuard
from feedline._runtime.looking import sample
from feedline.errors import DataError, PlanError


def distribute(
    self: D, *, rank: int | None = None, world_size: int | None = None, remainder: str = "error"
) -> D:
    """This rank's equal part of each batch. It follows `batch(global_size)`.

    Every rank takes the same number of steps, and the ranks' parts, joined in order, are the batch
    that one process would get. A state saved by any rank loads at any world size. After
    `shuffle_chunks` they hold that batch's rows in another order, so that ranks share few chunks.

    Without `rank` and `world_size`, they come from an initialised `torch.distributed` or JAX, or
    from the variables of torchrun, TensorFlow, MPI or Slurm. Without any of those, this process is
    the only rank.

    `remainder` says what becomes of a batch that does not divide: an `"error"`; `"drop"` trims its
    end; `"pad"` fills it up, and makes every element an `fl.Padded(data, mask)`.

    >>> list(fl.range(8).batch(4).distribute(rank=1, world_size=2))
    [array([2, 3]), array([6, 7])]
    """
    plan, step = self._plan, here("distribute")
    remainder = one_of(remainder, "remainder", "distribute", "error", "drop", "pad")
    share = Share(_world(rank, world_size, step), remainder)
    if not plan.batch_depth:
        raise PlanError(
            f"{step} shares out the rows of each batch, but its input gives {unit_of(plan)}.\n"
            "  Put batch(global_size) before it; for ready-made batches, "
            "unbatch().batch(global_size)."
        )
    _refuse_sharing_twice(plan, share.world, step)
    node = Distribute(plan, share)
    node.batching.check(share, step)
    _warn_of_shared_chunks(node, step)
    return self._then(node)


def _world(rank: Any, size: Any, step: str) -> World:
    if rank is None and size is None:
        return found_world(step)
    if rank is None or size is None:
        raise PlanError(f"{step} needs both rank and world_size, or neither.")
    size = whole_number(size, "world_size", "distribute")
    rank = whole_number(rank, "rank", "distribute", least=0)
    if rank >= size:
        raise PlanError(
            f"{step} got rank={rank}, but the ranks of world_size={size} are numbered 0 to "
            f"{size - 1}.\n  world_size counts the processes on all machines."
        )
    return World(rank, size)


def _refuse_sharing_twice(plan: Node, world: World, step: str) -> None:
    for node in walk(plan):
        if isinstance(node, Distribute) or _is_own_shard(node, world):
            raise PlanError(
                f"{step} follows {node.label}, which has already left this rank only its share, so "
                "most rows would reach no rank.\n  Keep one of the two."
            )


def _warn_of_shared_chunks(node: Distribute, step: str) -> None:
    ranks, whole = node.world.size, node.batching.whole_step
    if ranks == 1 or not (shuffles := chunk_shuffles(node)):
        return
    cost = f"so each of the {ranks:,} ranks fetches all chunks of {shuffles[0].label}"
    if not node.indexed:
        stream = next(earlier for earlier in walk(node) if not earlier.indexed)
        own = "shard(world_size, rank) right after shuffle_chunks"
        if shuffles[0].layout.slot_plan.slots.count % ranks:  # Each shard would reach many slots.
            own = "skip(rank * n).take(n) before shuffle_chunks, with n = len(rows) // world_size"
        warn(
            f"{step} follows the stream of {stream.label}, {cost}.\n"
            f"  Choose the rows beforehand, with subset(mask). Or replace distribute with {own}, "
            "and take equally many batches."
        )
    elif whole is not None:
        warn(
            f"{step} follows {whole.label}, which works on whole batches, {cost}.\n"
            "  Put distribute right after batch, and do that work in a map after it. To pad, give "
            "padded_batch a width=, or pad each rank's rows: "
            "batch(n).distribute().unbatch().padded_batch(n // world_size)."
        )
    else:
        for shuffle in shuffles:
            warn_of_few_slots(shuffle, ranks, step)


def _is_own_shard(node: Node, world: World) -> bool:
    """Whether it is `shard(world_size, rank)`."""
    if world.size == 1 or node.row_mapping.stride != world.size:
        return False
    ((_, first),) = node.trace(Positions.of([0]))
    return bool(first.index[0] == world.rank)


@runtime_checkable
class MakesLabels(Protocol):
    """A step whose labels can tell a loss to leave a row out."""

    def without_filler(self, batch: Any, real_rows: Array) -> Any: ...


@dataclass(frozen=True, eq=False, repr=False)
class Distribute(Unary):
    """Gives one rank's part of each batch. Where it can, only those rows are read."""

    share: Share

    name = "distribute"
    decides_order: ClassVar[bool] = False

    @cached_property
    def batching(self) -> Batching:
        return Batching.of(self.input)

    @property
    def is_cut(self) -> bool:
        """Whether its input already gives just this rank's rows."""
        return bool(self.batching.grouping and self.batching.grouping.own_rows)

    @property
    def world(self) -> World:
        return self.share.world

    @property
    def row_mapping(self) -> RowMapping:
        is_whole = self.batching.whole_step is not None
        return RowMapping(Kind.IDENTITY, splits_among_ranks=True, needs_same_values=is_whole)

    def arguments(self) -> str:
        remainder = self.share.remainder
        return str(self.world) + ("" if remainder == "error" else f", remainder={remainder!r}")

    def notes(self) -> list[str]:
        batching, told_by = self.batching, self.world.told_by
        notes = [f"The rank comes from {told_by}."] if told_by else []
        if batching.whole_step is not None:
            notes.append(
                f"{batching.whole_step.label} works on whole batches, so every rank runs it and "
                "the steps before it in full."
            )
        elif not self.indexed:
            notes.append("Every rank reads the whole stream, and keeps its own rows.")
        else:
            notes.append("This rank reads and computes its own rows alone.")
        return notes + self._trimmed()

    def _trimmed(self) -> list[str]:
        if self.share.remainder != "drop":
            return []
        sizes = {"each full batch": self.batching.size or 0, "the last batch": self.batching.short}
        return [
            f"Leaves out {length_text(rows % self.world.size, 'rows')} of {which}"
            + (", and so all of it." if rows < self.world.size else ".")
            for which, rows in sizes.items()
            if rows % self.world.size
        ]

    @cached_property
    def length(self) -> Length:
        count = self.input.length
        if isinstance(count, int) and self.batching.leaves_out_last(self.share):
            return count - 1
        return count

    @cached_property
    def spec(self) -> Any:
        def part(spec: Spec) -> Spec:
            if not spec.shape or spec.shape[0] is None:
                return spec
            return reshaped(spec, (self.share.part(spec.shape[0]), *spec.shape[1:]))

        data = map_leaves(part, self.input.spec)
        if not self.share.pads:
            return data
        rows = next((spec.shape[0] for spec in leaves(data) if spec.shape), None)
        return Padded(data, Spec((rows,), bool))

    @property
    def ragged_fields(self) -> frozenset[Path]:
        ragged = self.input.ragged_fields
        return frozenset((0, *path) for path in ragged) if self.share.pads else ragged

    def pushed_down(self) -> Node:
        maker = self.batching.grouping
        if maker is None or self.is_cut or not self.indexed or self.batching.whole_step:
            return self
        own_rows = partial(_own_rows, self.share, bool(chunk_shuffles(maker)))
        plan: Node = replace(maker, own_rows=own_rows)
        for node in reversed(self.batching.later):
            plan = node.with_inputs([plan])
        return replace(self, input=plan)

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        narrow = None if self.share.pads else self.input.narrowed(keys)
        return None if narrow is None else self.with_inputs([narrow])

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.input, at)]

    def read(self, at: Positions, run: Run) -> Block:
        # Only the step that makes the batch knows the slots of its rows.
        if not self.is_cut and chunk_shuffles(self) and (own := self.pushed_down()) is not self:
            return own.read(at, run)
        block = self.input.read(at, run)
        if not self.is_cut:
            return mapped(block, lambda batch, i: self.cut(batch, partial(self._source, at, i)))
        if self.share.pads:
            block = zipped(Padded(block, self._masks(at)))
        return mapped(block, lambda part, _: self._finished(part)) if self._labelling else block

    def _source(self, at: Positions, i: int) -> str:
        return source_of(self.input, at.pick([i]))

    def cut(self, batch: Any, where: Where) -> Any:
        """This rank's part of a whole batch."""
        if self._collates_time_first:
            raise DataError(
                f"{self.label} cuts each batch along its first axis, but "
                f"{self.batching.maker.label} puts the rows along the second.\n  Collate with the "
                "rows first, as with batch_first=True, and transpose in a map after distribute."
            )
        return self._finished(Cutter(self.share, self.label).cut(batch, where))

    @cached_property
    def _collates_time_first(self) -> bool:
        """A collator may drop or add rows, so one batch's sizes could mislead by chance."""
        maker = self.batching.grouping
        if not (maker and maker.calls_user_code) or self.batching.may_be_resized:
            return False
        with suppress(Exception):  # Reading raises it again, in its place among the batches.
            batches = sample(maker)[:2] if self.world.size > 1 else []
            counts = maker.sizes(Positions.between(0, len(batches))).tolist()
            axes = [
                [size == count for size in spec.shape[:2]]
                for batch, count in zip(batches, counts, strict=True)
                for spec in leaves(spec_of(batch))
                if len(spec.shape) > 1
            ]
            return all(second for _, second in axes) and not all(first for first, _ in axes)
        return False

    @cached_property
    def _labelling(self) -> list[MakesLabels]:
        return [node for node in walk(self) if self.share.pads and isinstance(node, MakesLabels)]

    def _finished(self, part: Any) -> Any:
        for step in self._labelling:
            part = Padded(step.without_filler(*part), part.mask)
        return part

    def _masks(self, at: Positions) -> Block:
        sizes = _whole_sizes(self.input, at)
        real, offsets = self.share.places(sizes)[1], offsets_of(self.share.part(sizes))
        return Batches(Columns(real, len(real)), offsets, frozenset(), self.label)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _CuttingStage(self, run, run.open(self.input, epoch, state))


def _own_rows(
    share: Share, by_slot: bool, maker: Grouping, at: Positions
) -> tuple[Positions, Index]:
    """A rank's rows of these batches, and how many it has of each."""
    sizes = maker.sizes(at)
    for size in set(sizes.tolist()):
        if objection := share.objection(size):
            raise DataError(f"{maker.label} gives distribute {size:,} rows, {objection}.")
    parts, places = share.part(sizes), share.places(sizes)[0]
    if by_slot:
        every = expand_runs(np.zeros_like(sizes), sizes)
        fractions = slot_fractions(maker.input, maker.all_rows(at)[0])
        # Rows that `remainder="drop"` trims stay at the end.
        fractions[every >= np.repeat(parts * share.world.size, sizes)] = 1
        order = np.lexsort((fractions, np.repeat(np.arange(len(sizes)), sizes)))
        places = every[order[np.repeat(offsets_of(sizes)[:-1], parts) + places]]
    return at.expanded(np.repeat(at.index * maker.size, parts) + places, parts), parts


def _whole_sizes(plan: Node, at: Positions) -> Index:
    """How many rows these batches have for all ranks together."""
    if isinstance(plan, Grouping):
        return plan.sizes(at)
    first, *others = plan.trace(at)
    if others:  # After a change of the batch size, one pass is cut in another way than the rest.
        return np.concatenate([_whole_sizes(plan, at.pick([i])) for i in range(len(at))])
    return _whole_sizes(*first)


class _CuttingStage(UnaryStage):
    """Cuts each batch of a stream. Every rank reads all of it, so all take the same steps."""

    def __init__(self, node: Distribute, run: Run, upstream: Stage) -> None:
        self.node, self.run, self.upstream = node, run, upstream
        batching, share = node.batching, node.share
        self.cutter = Cutter(share, node.label)
        # A length that was promised must hold, and a mere short last batch is no news.
        may_drop = not isinstance(node.length, int) or batching.leaves_out_last(share)
        self.drops_small = may_drop and share.remainder == "drop"
        """Whether a batch with fewer rows than there are ranks is left out, and is no error."""
        self.counts_drops = batching.size is None or batching.may_be_resized

    def read(self, count: int) -> Chunk | None:
        dropped = NoProgressGuard(self.node.input)
        while (chunk := self.upstream.read(1)) is not None:
            where = partial(self.run.source_of, chunk.origins[0])
            batch = chunk.block if isinstance(chunk.block, Batches) else next(iter(chunk.block))
            rows = self.cutter.count(batch, where)
            if self.cutter.share.part(rows) or not self.drops_small or dropped.is_hopeless:
                return chunk.holding(Items([self.node.cut(batch, where)]))
            dropped.add(chunk)
            if self.counts_drops:
                self.run.skipped(self.node, self.cutter.refusal(rows, where), rows)
        return None
