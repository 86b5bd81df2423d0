"""`cache` and `materialize`."""

from __future__ import annotations

import os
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
from feedline._core.positions import LONGEST, Endless, Length, Passes, Positions
from feedline._core.row_mapping import Kind, RowMapping, Series
from feedline._core.seeds import Seed
from feedline._core.stage import Run, Stage, State
from feedline._core.structure import Index
from feedline._ops.caching.contents import CacheManager, Content
from feedline._ops.caching.rows import Rows
from feedline._ops.caching.stages import (
    CacheStage,
    StreamWriter,
    report_skips,
    seams_from_json,
    stream_start,
)
from feedline._runtime.run import Iteration, Skips
from feedline.errors import DataError, PlanError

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
            report_skips(draft, about, run)
    skips.report()
    seams = seams_from_json(about["seams"]) if "seams" in about else None
    return self._then(Materialize(self._plan, manager, manager.version, count, seams))


def _manager(plan: Node, path: Any, version: Any, name: str) -> CacheManager:
    step = here(name)
    if isinstance(plan.length, Endless):
        raise PlanError(
            f"{step} would never be full: {plan.length.step} makes its input endless.\n"
            f"  Use {name} before repeat, or take(n) first."
        )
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
        steps = list(walk(self.input))
        return [
            f"Keeps epoch 0 of {s.label} for every epoch." for s in steps if s.row_mapping.by_epoch
        ]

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
        return CacheStage(self, self.content, run, epoch, state)

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.input, Positions.of(at.index, 0))] if self.input.indexed else []

    @property
    def passes(self) -> Passes | None:
        return self.input.passes if self.input.indexed else None

    @property
    def series(self) -> Series:
        if self.input.indexed:
            return self.input.series
        start = stream_start(self.input)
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
        return replace(series, seams=lambda stop: seams[seams < stop])

    def read(self, at: Positions, run: Run) -> Block:
        return self.whole(run).take(at.index)

    def whole(self, run: Run) -> Rows:
        """It is filled anew after a loaded state has changed a seed, or a file was cut."""
        if (rows := self.content(run).whole) is None:
            with self.manager.lock:
                content = self.content(run)
                if content.whole is None:
                    with closing(StreamWriter(self, content, run)) as writer:
                        writer.go_to(LONGEST)
                rows = content.whole
        assert rows is not None
        if self.count not in (None, len(rows)):
            raise DataError(
                f"{self.label} had to be filled again, and got {len(rows):,} {unit_of(self)} where "
                f"it had {self.count:,}.\n  Seed the random steps before it, and build it again."
            )
        return rows
