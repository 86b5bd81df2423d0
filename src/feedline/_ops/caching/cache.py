"""`cache` and `materialize`: the steps, and the stage that reads or fills one as a stream."""

from __future__ import annotations

import base64
import os
import zlib
from array import array
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns, Items, Lazy, interleaved
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node, Unary, unit_of, walk
from feedline._core.origin import here, warn
from feedline._core.passes import optimised
from feedline._core.positions import LONGEST, Length, Passes, Positions
from feedline._core.row_mapping import Kind, RowMapping, Series
from feedline._core.seeds import Seed
from feedline._core.stage import Chunk, Run, Stage, State
from feedline._core.structure import Index
from feedline._ops.caching.contents import CacheBuilder, CacheManager, Content
from feedline._ops.caching.rows import Rows, next_count
from feedline._ops.requirements import require_end
from feedline._ops.streams import InnerRun, stream_is_shorter
from feedline._runtime.read_ahead import BLOCK_BYTES
from feedline._runtime.run import Iteration, Skips, checked_position
from feedline.errors import DataError, FeedlineError, PlanError, printable

Folder = str | os.PathLike[str] | None


def cache(self: D, path: Folder = None, *, version: str | int | None = None) -> D:
    """Keeps each element when it is first made, in memory or in the folder `path`.

    The input is always read at epoch 0, so shuffle and augment after the cache. The result is
    indexed if the input is.

    A cache on disk serves later runs once it is whole, until a source, a step, a function, or a
    value or a file that a function uses changes. `version` stands for what cannot be seen, such as
    a database that a function asks: change it when that changes.

    >>> calls = []
    >>> squares = fl.range(3).map(lambda x: calls.append(x) or x * x).cache()
    >>> squares.repeat(2).to_numpy(), len(calls)
    (array([0, 1, 4, 0, 1, 4]), 3)
    """
    manager = _manager(self._plan, path, version, "cache")
    if manager.home is not None:
        manager.fingerprint(thorough=False)  # It raises now what it would raise at the first read.
    return self._then(Cache(self._plan, manager, manager.version))


def materialize(self: D, path: Folder = None, *, version: str | int | None = None) -> D:
    """As `cache`, but fills it now. The result has a length and is indexed, also after a stream.

    >>> len(fl.range(10).filter(lambda x: x % 3 == 0).materialize())
    4
    """
    manager, skips = _manager(self._plan, path, version, "materialize"), Skips()
    draft = Materialize(self._plan, manager, manager.version, None)
    with closing(Iteration(skips)) as run:
        count = len(draft.whole(run))
        about = draft.content(run).about
        if not skips.total:
            _report_skips(draft, about, run)
    skips.report()
    seams = _seams_from_json(about["seams"]) if "seams" in about else None
    return self._then(Materialize(self._plan, manager, manager.version, count, seams))


def _manager(plan: Node, path: Any, version: Any, name: str) -> CacheManager:
    step = here(name)
    require_end(plan, step, f"Use {name} before repeat, or take(n) first.")
    if isinstance(version, bool) or not isinstance(version, (str, int, type(None))):
        raise PlanError(f"{step} needs version to be text or a whole number, not {version!r}.")
    if path is None or (isinstance(path, str) and not path):  # tf.data writes "" for memory.
        return CacheManager(plan, step, None, None)
    if not isinstance(path, (str, os.PathLike)) or "://" in str(path):
        raise PlanError(f"{step} needs the path of a local folder, not {path!r}.")
    home = Path(path).expanduser().absolute()
    if os.path.lexists(home) and not home.is_dir():
        raise PlanError(f"{step} needs a folder, but {path} is a file.\n  Choose another name.")
    for node in walk(plan):
        if node.seed is not None and node.seed.drawn:
            raise PlanError(
                f"{step} follows {node.name} at {node.origin}, which has no seed. Every run would "
                "draw another, so none could use the cache on disk.\n"
                f"  Move {node.name} after {name}, where it also changes from epoch to epoch. To "
                f"keep one result for good, give it a seed: {node.name}(seed=0)."
            )
    return CacheManager(plan, step, home, None if version is None else str(version))


@dataclass(frozen=True, eq=False, repr=False)
class Cache(Unary):
    """Serves the elements that it holds, and reads and keeps the others, from epoch 0."""

    manager: CacheManager = field(metadata={"affects_results": False})
    version: str | None
    """A field of its own, since it also stands in the fingerprint of a later cache."""

    name = "cache"
    row_mapping = RowMapping(Kind.IDENTITY, keeps_first_epoch=True)

    def arguments(self) -> str:
        return "" if self.manager.home is None else repr(self.manager.home.name)

    def notes(self) -> list[str]:
        varying = (step for step in walk(self.input) if step.row_mapping.by_epoch)
        return [f"Keeps epoch 0 of {step.label} for every epoch." for step in varying]

    @property
    def decides_order(self) -> bool:  # type: ignore[override]
        return not self.input.indexed or any(step.row_mapping.by_epoch for step in walk(self.input))

    @cached_property
    def _drawn_seeds(self) -> list[Seed]:
        return [step.seed for step in walk(self.input) if step.seed and step.seed.drawn]

    @cached_property
    def _frozen_step(self) -> Node | None:
        """A step that is meant to change with the epoch, in the chain that leads here.

        A shuffle from which rows are then chosen is a way to draw a fixed sample.
        """
        step, is_sampled = self.input, False
        while len(step.inputs) == 1 and not isinstance(step, Cache):
            mapping = step.row_mapping
            if mapping.by_epoch and not (is_sampled and mapping.kind is Kind.PERMUTATION):
                return step
            is_sampled |= mapping.kind is Kind.SUBSET and not mapping.by_content
            step = step.inputs[0]
        return None

    def _warn_of_frozen_step(self) -> None:
        if (step := self._frozen_step) is not None and not self.manager.has_warned:
            self.manager.has_warned = True
            warn(
                f"{self.label} repeats the first epoch of {step.label} in every epoch.\n"
                f"  Move {step.name} after cache. To keep one result for good, use materialize."
            )

    def content(self, run: Run) -> Content:
        return self.manager.content(self, tuple(seed.value for seed in self._drawn_seeds), run)

    def read(self, at: Positions, run: Run) -> Block:
        if at.epochs.any():
            self._warn_of_frozen_step()
        content = self.content(run)
        builder, whole = content.builder, content.whole
        if whole is not None:
            return whole.take(at.index)
        if builder is None:  # Another thread has just found it whole.
            return self.read(at, run)
        had = builder.has(at.index)
        if had.all():
            return builder.take(at.index)
        rows = at.index[~had]
        made = self.input.read(Positions.of(rows, 0), run)
        if isinstance(made, (Columns, Items)):
            builder.add_block(made, rows)
        else:
            made = Lazy(made, rows.tolist(), builder.add_as_made)
        if not had.any():
            return made
        return interleaved([made, builder.take(at.index[had])], had.astype(np.int64))

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        if epoch:
            self._warn_of_frozen_step()
        return _CacheStage(self, run, epoch, state)

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.input, Positions.of(at.index, 0))] if self.input.indexed else []

    @property
    def passes(self) -> Passes | None:
        return self.input.passes if self.input.indexed else None

    @property
    def series(self) -> Series:
        if self.input.indexed:
            return self.input.series
        start = _stream_start(self.input)
        is_counted = start.indexed or not start.inputs or isinstance(start, Cache)
        cause = start.series.scrambled_by or (None if is_counted else self.label)
        return replace(super().series, scrambled_by=cause)


@dataclass(frozen=True, eq=False, repr=False)
class Materialize(Cache):
    """A cache that is filled when it is built, and so has a length and is indexed."""

    count: int | None
    """None only while it is first filled."""
    stream_seams: Index | None = field(default=None, metadata={"affects_results": False})

    name = "materialize"
    row_mapping = RowMapping(Kind.IDENTITY, keeps_first_epoch=True, is_stored=True)
    indexed = True

    @cached_property
    def length(self) -> Length:
        return self.input.length if self.count is None else self.count

    @property
    def series(self) -> Series:
        series, seams = super().series, self.stream_seams
        if series.scrambled_by or self.input.indexed or self.count is None:
            return series
        if seams is None:
            return replace(series, scrambled_by=self.label)
        if 0 < len(seams) == self.count - 1:  # No row has a neighbour left.
            series = replace(series, scrambled_by=self.input.series.scrambled_by)
        start = _stream_start(self.input)
        count = start.length if start.indexed else None if start.inputs else self.count
        is_whole = isinstance(count, int) and start.series.is_one_stretch(count)
        return replace(series, seams=lambda stop: seams[seams < stop], only_lacks_rows=is_whole)

    def read(self, at: Positions, run: Run) -> Block:
        return self.whole(run).take(at.index)

    def whole(self, run: Run) -> Rows:
        """It is filled anew after a loaded state has changed a seed, or a file was cut."""
        if (rows := self.content(run).whole) is None:
            with self.manager.lock:
                content = self.content(run)
                if content.whole is None:
                    with closing(_StreamWriter(self, content, run)) as writer:
                        writer.go_to(LONGEST)
                rows = content.whole
        assert rows is not None
        if self.count not in (None, len(rows)):
            raise DataError(
                f"{self.label} had to be filled again, and got {len(rows):,} {unit_of(self)} where "
                f"it had {self.count:,}.\n  Seed the random steps before it, and build it again."
            )
        return rows


def _seams_of_rows(rows: Index, theirs: Index) -> Index:
    """For these rising rows of a source whose own seams are `theirs`."""
    stretch = np.searchsorted(theirs, rows, side="right")
    return np.flatnonzero((np.diff(rows) != 1) | (np.diff(stretch) != 0)) + 1


def _stream_start(plan: Node) -> Node:
    """The step before the last ones of a stream that only change or drop its rows.

    The stream's chunks count the rows of that step, if it is indexed, a source or a cache.
    """
    while len(plan.inputs) == 1 and not (plan.indexed or isinstance(plan, Cache)):
        if plan.row_mapping.kind not in (Kind.IDENTITY, Kind.SUBSET):
            break
        plan = plan.inputs[0]
    return plan


def _seams_to_json(seams: Index) -> str:
    steps = np.diff(seams, prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(steps.tobytes(), 1)).decode()


def _seams_from_json(text: str) -> Index:
    return np.cumsum(np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8"), dtype=np.int64)


class _CacheStage(Stage):
    """Streams a cache. Its state is a position, whether the cache is filling or whole.

    It looks at the cache at the first read, so that loading a state touches no disk.
    """

    def __init__(self, node: Cache, run: Run, epoch: int, state: State) -> None:
        self.node, self.run, self.epoch = node, run, epoch
        self.position = checked_position(0 if state is None else state, node)
        self.source: _StreamWriter | _StreamReader | None = None

    def read(self, count: int) -> Chunk | None:
        if self.source is None:
            content = self.node.content(self.run)
            kind = _StreamWriter if content.whole is None else _StreamReader
            self.source = kind(self.node, content, self.run)
            if not self.source.go_to(self.position):
                raise stream_is_shorter()
        if (block := self.source.read(count)) is None:
            return None
        start, self.position = self.position, self.position + len(block)
        return Chunk(block, self.run.origins(self.node, self.epoch, start, self.position))

    def state(self) -> State:
        return self.position

    def close(self) -> None:
        if self.source is not None:
            self.source.close()


def _skip_cause(node: Node, error: Exception, *, is_stored: bool) -> str:
    """The text of a user's error may hold anything, a password too, so no file gets it."""
    is_safe = isinstance(error, FeedlineError) or not is_stored
    return printable(f"{node.name}: {error if is_safe else type(error).__name__}")


class _StreamWriter:
    """Reads the input from its start, at epoch 0, and at its end makes the cache whole.

    It stores where the stream's series breaks: at its source's seams, and at each dropped row.
    """

    def __init__(self, node: Node, content: Content, run: Run) -> None:
        self.content, self.length, self.count = content, node.inputs[0].length, 0
        self.builder = CacheBuilder(node, content.entry, None)
        self.run = InnerRun(run)
        self.source = _stream_start(node.inputs[0])
        is_series = not node.inputs[0].indexed and node.series.scrambled_by is None
        self.rows = array("q") if is_series else None
        """The rows of `source` that have come."""
        self.upstream = self.run.open(optimised(node.inputs[0]), 0, None)
        self.ended = self.has_gap = False

    def go_to(self, position: int) -> bool:
        size = 1
        while self.count < position and (block := self.read(min(size, position - self.count))):
            size = next_count(block, BLOCK_BYTES)
        return self.count >= position

    def read(self, count: int) -> Block | None:
        try:
            if self.ended or (chunk := self.upstream.read(count)) is None:
                self._finish()
                return None
            self.builder.add_block(block := chunk.block.computed())
            self.count += len(block)
            if self.rows is not None:
                self.rows.frombytes(chunk.origins[:, 2].tobytes())
            # A caller that knows the length may never ask for more.
            if self.count == self.length and self.upstream.read(1) is None:
                self._finish()
            return block
        except BaseException:
            self.has_gap = True
            raise

    def _finish(self) -> None:
        # If a later iteration has found other functions, they made the rest of these rows.
        if not (self.ended or self.has_gap) and self.content.entry is self.builder.entry:
            if self.run.first_error:
                cause = _skip_cause(*self.run.first_error, is_stored=self.builder.entry is not None)
                self.builder.about["skipped"] = [self.run.skip_count, cause]
            if (seams := self._seams()) is not None:
                self.builder.about["seams"] = _seams_to_json(seams)
            self.content.about, self.content.whole = self.builder.about, self.builder.finish()
            self.content.builder = None
        self.ended = True

    def _seams(self) -> Index | None:
        if self.rows is None:
            return None
        rows, source = np.frombuffer(self.rows, np.int64), self.source
        if source.indexed or not source.inputs:
            return _seams_of_rows(rows, source.series.seams(int(rows.max(initial=0)) + 1))
        # An earlier cache has them once it is whole.
        theirs = source.content(self.run).about.get("seams") if isinstance(source, Cache) else None
        return None if theirs is None else _seams_of_rows(rows, _seams_from_json(theirs))

    def close(self) -> None:
        self.has_gap = True  # A stage that is closed seems to have ended.
        self.run.close()
        self.upstream.close()
        self.builder.discard()


class _StreamReader:
    """Reads a whole cache in order."""

    def __init__(self, node: Node, content: Content, run: Run) -> None:
        assert content.whole is not None
        self.node, self.rows, self.about, self.run = node, content.whole, content.about, run
        self.block: Block = Items([])
        self.taken = self.used = 0

    def go_to(self, position: int) -> bool:
        self.taken = position
        return position <= len(self.rows)

    def read(self, count: int) -> Block | None:
        if self.used == len(self.block):
            stop = min(self.taken + next_count(self.block, BLOCK_BYTES), len(self.rows))
            if stop == self.taken:
                _report_skips(self.node, self.about, self.run)
                self.about = {}
                return None
            self.block = self.rows.take(np.arange(self.taken, stop, dtype=np.int64))
            self.taken, self.used = stop, 0
        start, self.used = self.used, min(self.used + count, len(self.block))
        return self.block.slice(start, self.used)

    def close(self) -> None:
        """It has no thread and no open file."""


def _report_skips(node: Node, about: dict[str, Any], run: Run) -> None:
    """What the input skipped is missing from every epoch, so the user hears of it in each."""
    if "skipped" in about:
        count, cause = about["skipped"]
        run.skipped(node, DataError(f"When the cache was filled, {cause}"), count)
