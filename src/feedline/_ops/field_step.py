"""The base of steps that apply one of Feedline's functions to named fields, on all cores.

A subclass writes `compute` for one row and `row_specs`. It then works on indexed plans and on
streams, before and after `batch`, and its errors name the field and the source row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, Columns, Items, Lazy, claim_bytes, mapped
from feedline._core.cached import cached_property
from feedline._core.node import LoadsFiles, Node
from feedline._core.positions import Length, Positions, Unknown
from feedline._core.ragged import Column, Ragged, column_bytes, ragged_from_rows
from feedline._core.randomness import draw_keys, generator_for
from feedline._core.row_mapping import PER_ROW, Kind, RowMapping
from feedline._core.seeds import Purpose
from feedline._core.spec import Spec, describe, reshaped
from feedline._core.stacking import stack
from feedline._core.stage import Chunk, Run, Stage, State, resumed
from feedline._core.structure import Array, Path
from feedline._core.values import UnfitValue
from feedline._kernels.hashing import Keys, combine_each
from feedline._kernels.memory import allocate
from feedline._ops.named_fields import NamedFields, replaced, values_at
from feedline._ops.streams import SkippingStage
from feedline.errors import DataError, PlanError

# Quicker rows are mostly Python, so that threads would only wait for each other.
_WORTH_THREADS_SECONDS = 100e-6
_LAZY_ROWS_AT_ONCE = 64


@dataclass(frozen=True, eq=False, repr=False)
class FieldStep(RowByRow):
    """Replaces the values of some fields in each row with what `compute` makes of them."""

    fields: NamedFields
    absorbed: tuple[FieldStep, ...] = field(default=(), kw_only=True)
    """Earlier steps whose work it does first, so that no block of their results ever exists."""

    def compute(self, values: list[Any], rng: Any) -> list[Any]:
        """One row's new values. It runs on many threads, and gets an `rng` if the step has a seed.

        For a bad `values[i]` it raises `UnfitValue(reason, field=(i,))`, where the reason ends a
        sentence about that field, as "is missing." does. The default field is the first.
        """
        raise NotImplementedError

    def row_specs(self, specs: list[Spec]) -> list[Spec]:
        """What `compute` gives for values of these specs. It raises as `compute` does."""
        raise NotImplementedError

    @property
    def fixes_size(self) -> bool:
        """Whether all of its results have one shape, so that they can go straight into a batch."""
        return False

    @property
    def varies_in_length(self) -> bool:
        """Whether its results for the first field are sequences, which batch into `Ragged`."""
        return False

    keeps_sizes_alike: ClassVar[bool] = False
    """Whether arrays of one shape are sure to give results of one shape."""

    def arguments(self) -> str:
        return f"{self.fields}, {self.seed}" if self.seed else str(self.fields)

    @property
    def row_mapping(self) -> RowMapping:
        return PER_ROW if self.seed is None else super().row_mapping

    @property
    def purpose(self) -> Purpose | None:  # type: ignore[override]
        return Purpose.DRAWS if self.seed else None

    @property
    def decides_order(self) -> bool:  # type: ignore[override]
        return self.seed is not None

    def checked(self) -> Self:
        """Raises now what is already known to be wrong."""
        if not self.spec_is_observed:
            _ = self.spec
        return self

    @cached_property
    def spec(self) -> Any:
        given, depth = self.input.spec, self.batch_depth
        paths = self.fields.paths(given, self.label)
        specs = values_at(given, paths)
        try:
            rows = self.row_specs([reshaped(spec, spec.shape[depth:]) for spec in specs])
        except UnfitValue as unfit:
            raise PlanError(f"{self._culprit(unfit)} {unfit.reason}") from None
        pairs = zip(specs, rows, strict=True)
        return replaced(given, paths, [reshaped(r, s.shape[:depth] + r.shape) for s, r in pairs])

    @property
    def ragged_fields(self) -> frozenset[Path]:
        ragged, place = self.input.ragged_fields, self.fields.places[0]
        if self.varies_in_length:
            # Only a place such as -1 needs the spec, for which a user's function may have to run.
            is_plain = not any(isinstance(key, int) and key < 0 for key in place)
            return ragged | {place if is_plain else self.fields.paths(self.spec, self.label)[0]}
        if not ragged or not self.fixes_size:
            return ragged
        return ragged - set(self.fields.paths(self.input.spec, self.label)[: self.fields.resized])

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        if self.spec_is_observed or not isinstance(self.spec, dict):
            return None
        used = {path[0] for path in self.fields.paths(self.spec, self.label)}
        if keys.isdisjoint(used) and self._can_be_absorbed:
            return self.input.narrowed(keys)
        narrow = self.input.narrowed(keys) if used <= keys else None
        return None if narrow is None else self.with_inputs([narrow])

    def read(self, at: Positions, run: Run) -> Block:
        return self._fused.read(at, run) if self._fused else super().read(at, run)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        if self._fused:
            return self._fused.open(run, epoch, state)
        return super().open(run, epoch, state)

    def apply_in(self, run: Run, block: Block, at: Positions, locate: Locate) -> Block:
        job, rows = self._job(run, at, locate), range(len(block))
        if rows and block.is_computed:
            return job.raising_in_order(block, rows)
        return (Lazy if job.depth else _LazyRows)(block, rows, job.lazily)

    @property
    def _can_be_absorbed(self) -> bool:
        return self.seed is None and not self.row_mapping.by_content

    @cached_property
    def _fused(self) -> FieldStep | None:
        earlier = self.input
        # A step that `profile` times has a `read` of its own, and must be seen to run.
        if not isinstance(earlier, FieldStep) or "read" in vars(earlier):
            return None
        if not earlier._can_be_absorbed or earlier.fields != self.fields:
            return None
        if isinstance(earlier, LoadsFiles):  # Errors name the file by tracing through that step.
            return None
        return replace(self, input=earlier.input, absorbed=(earlier, *self.absorbed))

    def _job(self, run: Run, at: Positions, locate: Locate) -> _Job:
        keys = np.zeros(len(at), np.uint64) if self.seed is None else draw_keys(self, at)
        paths = partial(self.fields.paths, step=self.label)
        return _Job(self, run, paths, self.batch_depth, keys, locate)

    def _compute_all(self, values: list[Any], rng: Any) -> list[Any] | _Failure:
        for step in (*self.absorbed, self):
            try:
                values = step.compute(values, rng)
            except UnfitValue as unfit:
                return _Failure(step._culprit(unfit), unfit.reason, isinstance(unfit, NeverSkipped))
        return values

    def _gives_one_shape(self, columns: list[Column]) -> bool:
        resized = columns[: self.fields.resized]
        is_alike = all(isinstance(c, np.ndarray) and c.dtype != object for c in resized)
        for step in (*self.absorbed, self):
            is_alike = step.fixes_size or (is_alike and step.keeps_sizes_alike)
        return is_alike

    def _culprit(self, unfit: UnfitValue) -> str:
        return f"{self.label}: {self.fields.name_of(*unfit.field)}"


class NeverSkipped(UnfitValue):
    """A refusal that is no damage: an argument is missing, or a file has gone."""


class SkipsUnfitRows(FieldStep):
    """Put before a step's class, it leaves out and counts the rows that the step refuses."""

    indexed = False
    passes = None
    decides_order = True

    @property
    def row_mapping(self) -> RowMapping:
        draws = self.seed is not None
        return RowMapping(Kind.SUBSET, by_epoch=draws, by_content=True, ignores_order=True)

    def arguments(self) -> str:
        return f"{super().arguments()}, on_error='skip'"

    @cached_property
    def length(self) -> Length:
        count = self.input.length
        return Unknown(self.label) if isinstance(count, int) and count else count

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _SkippingFieldStage(self, run, epoch, state)


class _SkippingFieldStage(SkippingStage):
    """Leaves out the rows that a step refuses. For one that draws, it counts its input's rows."""

    def __init__(self, step: FieldStep, run: Run, epoch: int, state: State) -> None:
        self.step, self.epoch = step, epoch
        self.position, inner = resumed(state, 0, None) if step.seed else (0, state)
        super().__init__(step, run, run.open(step.input, epoch, inner), self._sift)

    def _sift(self, chunk: Chunk) -> tuple[Chunk, list[Exception]]:
        at = Positions.between(self.position, self.position + len(chunk), self.epoch)
        job = self.step._job(self.run, at, lambda i: self.run.source_of(chunk.origins[i]))
        block, failed = job.done(chunk.block, range(len(chunk)))
        errors: dict[int, Exception] = {}
        for row, failure in failed.items():
            errors[row] = failure.error(job.locate(row))
            if failure.is_never_skipped:
                raise errors[row]
        self.position += len(chunk)
        done = chunk.holding(block)
        kept = done.take(np.delete(np.arange(len(chunk)), list(errors))) if errors else done
        causes = list(errors.values())
        for error in causes[:-1]:  # Of those returned, only the first would be named to `verify`.
            self.run.skipped(self.step, error, 1)
        return kept, causes[-1:]

    def state(self) -> State:
        inner = self.upstream.state()
        return (self.position, inner) if self.step.seed else inner


class LazyArray:
    """A result of `compute` whose values are not made yet, so that they can be made in a batch."""

    __slots__ = ()

    dtype: ClassVar[np.dtype[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def write_to(self, out: Array) -> None:
        raise NotImplementedError


def owned(value: Any) -> Any:
    """A result in memory of its own: a crop must not be a view that keeps its whole alive."""
    if isinstance(value, LazyArray):
        value.write_to(array := np.empty(value.shape, value.dtype))
        return array
    if isinstance(value, np.ndarray) and not (value.base is None and value.flags.c_contiguous):
        return value.copy()
    return value


class _LazyRows(Lazy):
    """Rows that still wait for a user's function, and then for a field step.

    A slice is what a batch asks for, all of which is wanted now. So its rows are done many at a
    time, on all cores, and the function still runs at most one batch ahead.
    """

    def slice(self, start: int, stop: int) -> Lazy:
        part = super().slice(start, stop)
        part.compute = partial(self.compute, at_once=_LAZY_ROWS_AT_ONCE)  # type: ignore[call-arg]
        return part


class _Failure(NamedTuple):
    """The message for a refused row, but for its source. It holds no traceback, and so no block."""

    culprit: str
    reason: str
    is_never_skipped: bool = False
    within: str = ""

    def error(self, source: str) -> DataError:
        return DataError(f"{self.culprit} of {self.within}{source} {self.reason}")


_Failures = dict[int, _Failure]


@dataclass(frozen=True)
class _Job:
    """Does a step's work for one block: on all cores, and into one array where it can."""

    step: FieldStep
    run: Run
    paths: Callable[[Any], list[Path]]
    depth: int
    """How many times the elements have been batched."""
    keys: Keys
    locate: Locate

    def done(self, block: Block, rows: Sequence[int]) -> tuple[Block, _Failures]:
        """The result, in which a failed row holds rubbish. `rows` index `keys` and `locate`."""
        keys = self.keys[np.asarray(rows)]
        result: Block | None = None
        if isinstance(block, Columns) and not self.depth:
            paths = self.paths(block.data)
            columns = values_at(block.data, paths)
            if self.step._gives_one_shape(columns):
                columns, failed = self._into_columns(columns, keys, 0)
                result = Columns(replaced(block.data, paths, columns), len(block))
        if result is None:
            result, failed = self._one_by_one(list(block), keys)
        return result, dict(sorted(failed.items()))

    def raising_in_order(self, block: Block, rows: Sequence[int]) -> Block:
        """A bad row is an error only when its turn comes, however the rows were cut up."""
        result, failed = self.done(block, rows)

        def checked(element: Any, i: int) -> Any:
            if i in failed:
                raise failed[i].error(self.locate(rows[i]))
            return element

        return mapped(result, checked) if failed else result

    def lazily(self, block: Block, rows: Sequence[int], at_once: int = 1) -> Iterator[Any]:
        elements = iter(block)
        for start in range(0, len(rows), at_once):
            group: list[Any] = []
            try:
                group.extend(islice(elements, at_once))
            except Exception:  # The rows before the one that failed come first.
                yield from self._finished(group, rows, start)
                raise
            yield from self._finished(group, rows, start)

    def _finished(self, group: list[Any], rows: Sequence[int], start: int) -> Block:
        block = Items(group)
        return self.raising_in_order(block, rows[start : start + len(group)]) if group else block

    def _one_by_one(self, elements: list[Any], keys: Keys) -> tuple[Block, _Failures]:
        compute, draws = self._function_at(self.depth, keys)
        reading = copy_context()  # For the other threads to claim from this block's budget.

        def one(i: int) -> _Failure | None:
            paths = self.paths(elements[i])
            values = compute(values_at(elements[i], paths), draws[i])
            if isinstance(values, _Failure):
                return values
            values = list(map(owned, values))
            reading.copy().run(claim_bytes, column_bytes(values[0]))
            elements[i] = replaced(elements[i], paths, values)
            return None

        return Items(elements), self._each(one, len(elements))

    def _into_columns(
        self, columns: list[Column], keys: Keys, depth: int
    ) -> tuple[list[Column], _Failures]:
        count, resized = len(keys), self.step.fields.resized
        compute, draws = self._function_at(depth, keys)
        outputs: list[Any] = []
        # The other fields keep their shapes, so a failed row keeps the values that it had.
        others = [list(column) for column in columns[resized:]]

        def one(i: int) -> _Failure | None:
            values = compute([column[i] for column in columns], draws[i])
            if isinstance(values, _Failure):
                return values
            if not outputs:  # No other thread has started yet.
                outputs.extend([allocate((count, *v.shape), v.dtype) for v in values[:resized]])
                outputs.extend(others)
            for output, value in zip(outputs, values, strict=False):
                if isinstance(value, LazyArray):
                    value.write_to(output[i])
                else:
                    output[i] = value
            return None

        failed = self._each(one, count)
        if not outputs:
            return columns, failed
        pairs = zip(columns[resized:], others, strict=True)
        joined = [ragged_from_rows(r) if isinstance(c, Ragged) else np.stack(r) for c, r in pairs]
        return outputs[:resized] + joined, failed

    def _function_at(self, depth: int, keys: Keys) -> tuple[Callable[..., Any], list[Any]]:
        """What does one element, and what each element passes it beside its values."""
        if depth:
            return partial(self._batch, depth), keys.tolist()
        if self.step.seed is None:
            return self.step._compute_all, [None] * len(keys)
        # Made between two rows, which empty the CPU's caches, each would take five times as long.
        return self.step._compute_all, list(map(generator_for, keys.tolist()))

    def _batch(self, depth: int, values: list[Any], key: int) -> list[Any] | _Failure:
        """Each of its rows draws on its own."""
        label = self.step.label
        sizes = {len(v) if isinstance(v, Ragged) or np.ndim(v) else None for v in values}
        if len(sizes) > 1 or (count := sizes.pop()) is None:
            return _Failure(f"{label}: the data", f"is {describe(tuple(values))}, not a batch.")
        keys = combine_each(key, np.arange(count, dtype=np.uint64))
        if self.step._gives_one_shape(values):
            columns, failed = self._into_columns(values, keys, depth - 1)
        else:
            paths: list[Path] = [(n,) for n in range(len(values))]
            job = replace(self, paths=lambda _: paths, depth=depth - 1)
            done, failed = job._one_by_one(list(zip(*values, strict=True)), keys)
            ragged = frozenset((n,) for n, v in enumerate(values) if isinstance(v, Ragged))
            ragged |= {(0,)} if self.step.varies_in_length else set()
            columns = values if failed or not count else list(stack(list(done), ragged, label))
        if not failed:
            return columns
        first = failed[row := min(failed)]
        return first._replace(within=f"{first.within}row {row} of the batch from ")

    def _each(self, one: Callable[[int], _Failure | None], count: int) -> _Failures:
        """Works alone until a row succeeds, and then on all cores if that row took long enough."""
        failed: _Failures = {}

        def some(start: int, stop: int) -> None:
            for i in range(start, stop):
                if (failure := one(i)) is not None:
                    failed[i] = failure

        alone, began = 0, perf_counter()
        while alone < count and len(failed) == alone:
            some(alone, alone + 1)
            alone += 1
        if count - alone < 2 or perf_counter() - began < _WORTH_THREADS_SECONDS:
            some(alone, count)
        else:
            self.run.each(lambda start, stop: some(alone + start, alone + stop), count - alone)
        return failed
