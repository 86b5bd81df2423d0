"""The base of `decode_image` and `augment`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.randomness import draw_keys
from feedline._core.spec import Spec, reshaped
from feedline._core.stage import Run, Stage, State
from feedline._core.structure import Path
from feedline._ops.images.deferred import Deferred
from feedline._ops.images.job import Failed, Job
from feedline._ops.images.parts import Parts, replaced, values_at
from feedline._ops.images.unfit import Unfit
from feedline.errors import PlanError


@dataclass(frozen=True, eq=False, repr=False)
class ImageStep(RowByRow):
    parts: Parts
    absorbed: tuple[ImageStep, ...] = field(default=(), kw_only=True)
    """Earlier steps whose work it does first, so that no block of full-size images exists."""

    def work(self, values: list[Any], rng: Any) -> list[Any]:
        """One row's new picture, masks and boxes. Only a step with a seed may use `rng`.

        Raises `Unfit`.
        """
        raise NotImplementedError

    def row_specs(self, specs: list[Spec]) -> list[Spec]:
        """What `work` gives for values of these specs. Raises `Unfit`."""
        raise NotImplementedError

    @property
    def fixes_size(self) -> bool:
        raise NotImplementedError

    @property
    def moves_pixels(self) -> bool:
        return self.fixes_size

    def displaces(self, argument: str, box_format: str) -> bool:
        """Whether a "mask" or "boxes" that it is not given are sure to be wrong afterwards."""
        return self.moves_pixels

    @property
    def can_be_absorbed(self) -> bool:
        return self.seed is None

    def checked(self) -> ImageStep:
        """Raises now what is already known to be wrong."""
        if not self.spec_is_observed:
            _ = self.spec
        return self

    @cached_property
    def spec(self) -> Any:
        given, depth = self.input.spec, self.batch_depth
        paths = self.parts.paths(given, self.label)
        specs = values_at(given, paths)
        try:
            rows = self.row_specs([reshaped(spec, spec.shape[depth:]) for spec in specs])
        except Unfit as unfit:
            raise PlanError(f"{self.label}: {self.parts.culprit(unfit)} {unfit.why}") from None
        pairs = zip(specs, rows, strict=True)
        return replaced(given, paths, [reshaped(r, s.shape[:depth] + r.shape) for s, r in pairs])

    @property
    def ragged_fields(self) -> frozenset[Path]:
        ragged = self.input.ragged_fields
        if not ragged or not self.fixes_size:
            return ragged
        return ragged - set(self.parts.paths(self.input.spec, self.label)[: self.parts.masks.stop])

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        if self.spec_is_observed or not isinstance(self.spec, dict):
            return None
        used = {path[0] for path in self.parts.paths(self.spec, self.label)}
        if keys.isdisjoint(used) and self.can_be_absorbed:
            return self.input.narrowed(keys)
        narrow = self.input.narrowed(keys) if used <= keys else None
        return None if narrow is None else self.with_inputs([narrow])

    @cached_property
    def _fused(self) -> ImageStep | None:
        earlier = self.input
        # A step that `profile` times has a `read` of its own, and must be seen to run.
        if not isinstance(earlier, ImageStep) or "read" in vars(earlier):
            return None
        if not earlier.can_be_absorbed or earlier.parts != self.parts:
            return None
        return replace(self, input=earlier.input, absorbed=(earlier, *self.absorbed))

    def read(self, at: Positions, run: Run) -> Block:
        return self._fused.read(at, run) if self._fused else super().read(at, run)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        if self._fused:
            return self._fused.open(run, epoch, state)
        return super().open(run, epoch, state)

    def _all_work(self, values: list[Any], rng: Any) -> list[Any]:
        for step in (*self.absorbed, self):
            try:
                values = step.work(values, rng)
            except Unfit as unfit:
                raise Failed(f"{step.label}: {self.parts.culprit(unfit)}", unfit.why) from None
        return values

    def job(self, run: Run, at: Positions, locate: Locate) -> Job:
        fixed = any(step.fixes_size for step in (*self.absorbed, self))
        is_random, work, depth = self.seed is not None, self._all_work, self.batch_depth
        keys = draw_keys(self, at) if is_random else np.zeros(len(at), np.uint64)
        return Job(run, self.label, self.parts, work, is_random, fixed, depth, keys, locate)

    def apply_in(self, run: Run, block: Block, at: Positions, locate: Locate) -> Block:
        job, tags = self.job(run, at, locate), range(len(block))
        if tags and block.is_computed:
            return job.raising_in_order(block, tags)
        return Deferred(job, block, tags)
