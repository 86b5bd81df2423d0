"""`shuffle_chunks`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import whole_number
from feedline._core.bases import Remap
from feedline._core.blocks import Block, claim_bytes, joined
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.digest import digest
from feedline._core.node import Node, Source, earlier_alike, sources_of, unit_of, walk
from feedline._core.origin import here, warn
from feedline._core.positions import LONGEST, Positions, length_text, offsets_of, sizes_of
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.seeds import Purpose, Seed
from feedline._core.stage import Run
from feedline._core.structure import Index
from feedline._ops.chunking.buffer import Blocks, ChunkBuffer, Fetchers, FoundRows
from feedline._ops.chunking.order import ChunkLayout, ChunkOrder, SlotPlan, source_chunks
from feedline._runtime.read_ahead import current_read
from feedline._runtime.run import Iteration, iteration_of
from feedline.errors import PlanError

# A buffer this small, for data this many times as large, was probably meant in rows.
_FEW_BYTES, _MANY_BUFFERS = 1 << 20, 1000


def shuffle_chunks(self: D, buffer_bytes: float, *, seed: int | None = None) -> D:
    """Visits the source's chunks in a random order, and mixes the rows of as many as fit a buffer.

    Use it in place of `shuffle` where single rows are costly to reach: in object storage, on a slow
    disk, or in chunked HDF5 and Zarr arrays. A chunk is a Parquet row group, or a run of records.
    Each is fetched once an epoch, ahead of need. The length stays known, and every epoch gives each
    row once, among other neighbours.

    `buffer_bytes` counts the source's rows, before any `map` or `decode_image`. With `distribute`
    it is the whole job's buffer, and each rank fetches and holds about its share. Make it 32 chunks
    or more, and at least 8 for each rank. The order depends on it, and on the chunks.

    >>> sorted(fl.range(4).shuffle_chunks(1 << 30, seed=0).to_numpy().tolist())
    [0, 1, 2, 3]
    """
    plan, step = self._plan, here("shuffle_chunks")
    if isinstance(buffer_bytes, float) and buffer_bytes.is_integer():  # As 2e9 is.
        buffer_bytes = int(buffer_bytes)
    buffer_bytes = whole_number(buffer_bytes, "buffer_bytes", "shuffle_chunks")
    chosen_seed = Seed.of(seed, "shuffle_chunks")
    chunks = source_chunks(plan, buffer_bytes, step)
    content = digest(*((one.offsets, one.sizes) for one in chunks))
    layout = ChunkLayout(plan, chunks, buffer_bytes)
    _warn_of_small_buffer(layout.slot_plan, step)
    return self._then(ShuffleChunks(plan, buffer_bytes, content, layout, seed=chosen_seed))


def _warn_of_small_buffer(slot_plan: SlotPlan, step: str) -> None:
    given, size = slot_plan.buffer_bytes, slot_plan.chunk_bytes
    if slot_plan.rows and size > given:
        warn(
            f"{step} has a buffer of {given:,} bytes, and one chunk takes {size:,}. It will hold "
            "a whole chunk all the same, and mix its rows with no others.\n"
            f"  Give it buffer_bytes={32 * size:_} for 32 chunks, or write smaller chunks."
        )
    elif given < min(_FEW_BYTES, slot_plan.rows * slot_plan.row_bytes // _MANY_BUFFERS):
        warn(
            f"{step} counts bytes, and {given:,} hold only "
            f"{length_text(given // slot_plan.row_bytes, 'rows')}.\n"
            "  Give it the memory that you can spare, as in shuffle_chunks(1 << 30)."
        )


@dataclass(frozen=True, eq=False, repr=False)
class ShuffleChunks(Remap):
    """Permutes its input chunk by chunk, and has the sources read through a buffer.

    The steps in between run on the rows that are asked for, so the buffer holds rows as stored.
    """

    buffer_bytes: int
    content: str
    """A digest of the sources' chunks."""
    layout: ChunkLayout = field(metadata={"affects_results": False})

    name = "shuffle_chunks"
    purpose: ClassVar[Purpose] = Purpose.SHUFFLE
    row_mapping = RowMapping(Kind.PERMUTATION, by_epoch=True, by_chunks=True)

    def arguments(self) -> str:
        return f"{self.buffer_bytes:_}, {self.seed}"

    def notes(self) -> list[str]:
        slot_plan = self.layout.slot_plan
        count = len(slot_plan.chunks.sizes)
        mixed = min(count, slot_plan.slots.count)
        return [
            f"Mixes {mixed:,} of {length_text(count, 'chunks')} at a time, each of about "
            f"{slot_plan.chunk_bytes:,} bytes."
        ] * bool(count)

    def settings(self) -> dict[str, Any]:
        return {"buffer_bytes": self.buffer_bytes, "digest of chunks": self.content}

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        # A running epoch has its own copy of each drawn seed.
        layout = replace(self.layout, plan=inputs[0])
        return replace(self, input=inputs[0], layout=layout if layout.drawn_seeds else self.layout)

    def pushed_down(self) -> Node:
        return replace(self, input=self._buffered)

    @cached_property
    def _buffered(self) -> Node:
        return _with_buffered_sources(self.input)

    def _order(self, epoch: int) -> ChunkOrder:
        assert self.seed is not None
        slot_plan = self.layout.slot_plan
        key = self.seed.key(Purpose.CHUNKS, earlier_alike(self), slot_plan.rows, epoch)
        return slot_plan.order(key)

    def input_positions(self, at: Positions) -> Positions:
        rows = np.empty(len(at), np.int64)
        for epoch, chosen in _by_epoch(at):
            rows[chosen] = self._order(epoch).rows(at.index[chosen])
        return at.moved(rows)

    def read(self, at: Positions, run: Run) -> Block:
        if not len(at) or not self._has_buffered_sources:
            return super().read(at, run)
        found, rows = self._found(at, run), np.empty(len(at), np.int64)
        for some in found:
            rows[some.askers] = some.rows
        at_hand = {
            source: (theirs, [some for some in found if source in some.blocks])
            for source, theirs in _source_rows(self._buffered, at.moved(rows))
        }
        return self._buffered.read(at.moved(rows), _RunWithRows(run, at_hand))

    def _found(self, at: Positions, run: Run) -> list[FoundRows]:
        buffer, fetch = self._buffer(iteration_of(run)), partial(self._fetch, run)
        claim_bytes(2 * len(at) * buffer.slot_plan.row_bytes)  # They are taken, and then joined.
        epochs = dict(_by_epoch(at))
        first = int(at.index[epochs[min(epochs)]].min())
        with buffer.reading(min(epochs), first, current_read.get()) as held:
            return [
                found._replace(askers=chosen[found.askers])
                for epoch, chosen in epochs.items()
                for found in buffer.find(held, self._order(epoch), epoch, at.index[chosen], fetch)
            ]

    @cached_property
    def _has_buffered_sources(self) -> bool:
        return any(isinstance(node, _Buffered) for node in walk(self._buffered))

    def _buffer(self, run: Iteration) -> ChunkBuffer:
        """Each pass over the plan has its own, for each place at which this step stands in it."""
        process = os.getpid()  # A forked child has none of the threads that it would wait for.

        def fetchers() -> Fetchers:
            run.resources.add(made := Fetchers(2))
            return made

        def buffer() -> ChunkBuffer:
            threads = run.resources.one_for((Fetchers, process), fetchers)
            return ChunkBuffer(self.layout.slot_plan, threads, looks_ahead=not run.only_looks)

        # A look must not get blocks read ahead for it, as a step with workers does.
        if (block := current_read.get()) is None or run.only_looks:
            return run.resources.one_for((self, process), buffer)
        known, key = block.schedulers, block.visit((self, process))
        found: ChunkBuffer = known.get(key) or known.setdefault(key, buffer())
        return found

    def _fetch(self, run: Run, parts: list[Index]) -> list[Blocks]:
        pieces: list[Blocks] = [{} for _ in parts]
        bounds = offsets_of(sizes_of(parts))[1:-1]
        for source, rows in _source_rows(self._buffered, Positions.of(np.concatenate(parts))):
            start = int(rows.min())
            block = source.input.read_chunk(start, int(rows.max()) + 1, run)
            for piece, some in zip(pieces, np.split(rows - start, bounds), strict=True):
                piece[source] = block.take(some)
        return pieces


def chunk_shuffles(plan: Node) -> list[ShuffleChunks]:
    """Those that every epoch of `plan` runs: all but those behind a cache."""
    if plan.row_mapping.keeps_first_epoch:
        return []
    if isinstance(plan, ShuffleChunks):
        return [plan]
    return [step for part in plan.inputs for step in chunk_shuffles(part)]


def refuse_scattering(plan: Node, step: str) -> None:
    """For a step that permutes all of `plan`, which is harmless only if that fits the buffer."""
    for earlier in chunk_shuffles(plan):
        slot_plan = earlier.layout.slot_plan
        rows = plan.length if isinstance(plan.length, int) and not plan.batch_depth else LONGEST
        if min(rows, slot_plan.rows) * slot_plan.row_bytes > slot_plan.buffer_bytes:
            raise PlanError(
                f"{step} permutes all {unit_of(plan)}, whatever its buffer_size, so it would need "
                f"every chunk of {earlier.label} at once.\n"
                "  Keep one of the two. To mix more rows, give shuffle_chunks a larger buffer."
            )


def _by_epoch(at: Positions) -> Iterator[tuple[int, Index]]:
    """Each epoch, rising, and which of the positions are in it."""
    if len(at.epochs) == 1 and len(at):
        yield int(at.epochs[0]), np.arange(len(at))
    elif len(at):
        chosen = np.argsort(at.epochs, kind="stable")
        epochs, starts = np.unique(at.epochs[chosen], return_index=True)
        yield from zip(epochs.tolist(), np.split(chosen, starts[1:]), strict=True)


class _RunWithRows(Iteration):
    """The same run, for one read: with the numbers of each source's rows, and where they lie."""

    def __init__(self, run: Run, at_hand: dict[_Buffered, tuple[Index, list[FoundRows]]]) -> None:
        vars(self).update(vars(run))
        self.at_hand = at_hand


@dataclass(frozen=True, eq=False, repr=False)
class _Buffered(Remap):
    """Gives the rows of a source that `shuffle_chunks` has taken from its buffer."""

    input: Source

    name = "shuffle_chunks"
    decides_order: ClassVar[bool] = False
    row_mapping = RowMapping(Kind.IDENTITY, by_chunks=True)

    def input_positions(self, at: Positions) -> Positions:
        return at

    def read(self, at: Positions, run: Run) -> Block:
        if not isinstance(run, _RunWithRows) or self not in run.at_hand:
            return self.input.read(at, run)  # A later step looks at a sample.
        rows, found = run.at_hand[self]
        block = joined([some.blocks[self].take(some.chosen) for some in found])
        askers = np.concatenate([some.askers for some in found])
        if np.array_equal(rows, at.index):
            return block if (askers[1:] > askers[:-1]).all() else block.take(np.argsort(askers))
        # A step with workers reads some of its rows again.
        rising = np.argsort(rows)
        return block.take(np.argsort(askers)[rising[np.searchsorted(rows[rising], at.index)]])


def _with_buffered_sources(node: Node) -> Node:
    """A cache reads only the rows that it lacks, so what lies behind one is left as it is."""
    if not node.inputs:  # What stands in for rows that are on a device is no source.
        return next((_Buffered(source, origin=node.origin) for source in sources_of(node)), node)
    if node.row_mapping.keeps_first_epoch or node.row_mapping.by_chunks:
        return node
    inputs = [_with_buffered_sources(part) for part in node.inputs]
    return node if inputs == list(node.inputs) else node.with_inputs(inputs)


def _source_rows(node: Node, at: Positions) -> Iterator[tuple[_Buffered, Index]]:
    """The rows of each buffered source behind these positions, in their order."""
    if isinstance(node, _Buffered):
        yield node, at.index
        return
    for part, rows in node.trace(at):
        yield from _source_rows(part, rows)
