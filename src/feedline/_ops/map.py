"""`map` and `random_map`."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from feedline._core.arguments import function, function_name, one_of
from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Unary, source_of
from feedline._core.origin import here
from feedline._core.positions import Length, Positions, Unknown
from feedline._core.ragged import Ragged
from feedline._core.randomness import draw_keys, generator_for
from feedline._core.row_mapping import Kind, RowMapping, Series
from feedline._core.seeds import Purpose, Seed
from feedline._core.spec import Spec, declared, reshaped, spec_of, variable_fields
from feedline._core.stage import Run, Stage, State
from feedline._core.structure import Path, fields, leaves, map_fields
from feedline._core.user_code import Calls, Skipped
from feedline._ops.streams import SkippingStage
from feedline._runtime.executors.tuner import Tuner, tuner_for
from feedline._runtime.looking import observed_spec, sample
from feedline._runtime.run import iteration_of
from feedline._runtime.scheduler import parallel_stage, worked_ahead
from feedline.errors import PlanError


@dataclass(frozen=True)
class Observation:
    """What a function was seen to return for a few elements."""

    node: Unary
    results: list[Any]
    """The spec of each result."""
    batch_sizes: set[int | None]
    """The sizes of the batches that the function got, where the input's batch size varies."""
    ragged: frozenset[Path]

    @property
    def spec(self) -> Any:
        return map_fields(self._loosened, observed_spec(self.node, self.results))

    def _loosened(self, path: Path, spec: Spec) -> Spec:
        """A size that follows one that varies also varies, even if these few agree."""
        if not spec.shape or spec.shape[0] is None:
            return spec
        follows_batch = any(size and spec.shape[0] % size == 0 for size in self.batch_sizes)
        is_ragged_row = path in self.ragged and not self.node.batch_depth
        return reshaped(spec, (None, *spec.shape[1:])) if follows_batch or is_ragged_row else spec


def observe(node: Unary, marking: Unary | None = None) -> Observation:
    """For a step that skips, `marking` is its form with `Skipped` elements in place of gaps."""
    results = sample(marking or node)
    was_ragged = node.input.ragged_fields
    given = (
        [spec_of(element) for element in sample(node.input)]
        if node.batch_depth or was_ragged
        else []
    )
    if marking is not None:
        kept = [i for i, result in enumerate(results) if not isinstance(result, Skipped)]
        given = [given[i] for i in kept if i < len(given)]
        results = [results[i] for i in kept] or sample(node)
    specs = [spec_of(result) for result in results]
    batch_sizes: set[int | None] = set()
    if node.batch_depth and results and (None,) in {s.shape[:1] for s in leaves(node.input.spec)}:
        batch_sizes = {spec.shape[0] for batch in given for spec in leaves(batch) if spec.shape}
    ragged = {
        path for result in results for path, leaf in fields(result) if isinstance(leaf, Ragged)
    }
    if was_ragged and not node.batch_depth:
        ragged |= _same_lengths(given, specs, was_ragged)
    return Observation(node, specs, batch_sizes, frozenset(ragged))


def _same_lengths(given: list[Any], results: list[Any], was_ragged: frozenset[Path]) -> set[Path]:
    """The result's fields that are as long, row for row, as a variable field of the input."""
    before, after = _lengths(given), _lengths(results)
    variable = [before[path] for path in was_ragged if path in before]
    return {
        path
        for path, lengths in after.items()
        # Where the few lengths seen are all alike, only the field's name tells it from a fixed one.
        if lengths in variable and (len(set(lengths)) > 1 or path in was_ragged)
    }


def _lengths(specs: list[Any]) -> dict[Path, list[int | None]]:
    lengths: dict[Path, list[int | None]] = {}
    for element in specs:
        for path, spec in fields(element):
            if spec.shape:
                lengths.setdefault(path, []).append(spec.shape[0])
    return lengths


def map(
    self: D,
    fn: Callable[..., Any],
    num_parallel_calls: int | None = None,
    *,
    workers: str | None = None,
    spec: Any = None,
    on_error: str = "raise",
) -> D:
    """Replaces each element with what `fn` returns for it. A tuple is unpacked into arguments.

    After `batch`, `fn` gets whole batches, which is much faster. It may change what it gets in
    place. It should be pure: it may be called ahead, again for an element, or not at all.

    `num_parallel_calls` is a number of threads, or `fl.AUTOTUNE`, which measures `fn` and picks
    threads, processes or neither. `workers="threads"` or `"processes"` forces the kind. Workers
    change neither the results nor their order.

    `spec` declares the result, so that it need not be observed. Numbers are converted to its
    dtypes, and a field whose first size is `None` batches into an `fl.Ragged`.

    `on_error="skip"` leaves out and counts the elements for which `fn` raises. It makes a stream.

    >>> fl.from_arrays([1, 2], [10, 20]).map(lambda x, y: x + y, fl.AUTOTUNE).to_numpy()
    array([11, 22])
    """
    kind = _SkippingMap if _skips(on_error, "map") else Map
    return self._then(kind(self._plan, *_checked("map", fn, spec, num_parallel_calls, workers)))


def random_map(
    self: D,
    fn: Callable[..., Any],
    num_parallel_calls: int | None = None,
    *,
    seed: int | None = None,
    workers: str | None = None,
    spec: Any = None,
    on_error: str = "raise",
) -> D:
    """As `map`, and passes `rng=`, a NumPy generator of the element's own.

    Its draws depend on the seed, the epoch and the element's position, and on nothing else.

    >>> noisy = fl.range(3).random_map(lambda x, rng: x + rng.normal(), seed=0)
    >>> bool((noisy.to_numpy() == noisy.to_numpy()).all())
    True
    """
    kind = _SkippingRandomMap if _skips(on_error, "random_map") else RandomMap
    checked = _checked("random_map", fn, spec, num_parallel_calls, workers)
    _require_rng_parameter(fn)
    return self._then(kind(self._plan, *checked, seed=Seed.of(seed, "random_map")))


def _require_rng_parameter(fn: Callable[..., Any]) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):  # Some built-ins have none.
        return
    try:
        signature.bind_partial(rng=None)
    except TypeError:
        raise PlanError(
            f"{here('random_map')} passes its generator by the name rng, and "
            f"{function_name(fn)}{signature} has no such parameter.\n"
            "  Name it so: lambda x, rng: x + rng.normal()."
        ) from None


def _skips(on_error: Any, step: str) -> bool:
    return one_of(on_error, "on_error", step, "raise", "skip") == "skip"


def _checked(
    step: str, fn: Any, spec: Any, calls: Any, workers: Any
) -> tuple[Callable[..., Any], Any, Tuner | None]:
    return function(fn, step), declared(spec, here(step)), tuner_for(calls, workers, step)


def _call_with_rng(fn: Callable[..., Any], element: Any, key: Any) -> Any:
    rng = generator_for(int(key))
    return fn(*element, rng=rng) if isinstance(element, tuple) else fn(element, rng=rng)


@dataclass(frozen=True, eq=False, repr=False)
class Map(RowByRow):
    """Calls a user's function on each element."""

    fn: Callable[..., Any]
    declared_spec: Any
    tuner: Tuner | None = field(default=None, metadata={"affects_results": False})
    marks_failures: bool = False
    """Whether an error gives a `Skipped` element, for a skipping step to leave out."""

    name = "map"
    calls_user_code: ClassVar[bool] = True

    @property
    def row_mapping(self) -> RowMapping:
        by_epoch = self.seed is not None
        return RowMapping(Kind.IDENTITY, by_epoch=by_epoch, ignores_order=True, operation=self.fn)

    def arguments(self) -> str:
        return function_name(self.fn) + (f", {self.seed}" if self.seed else "")

    def _keyed_function(self, at: Positions) -> tuple[Callable[..., Any], Any]:
        return self.fn, None

    def _calls(self, at: Positions, locate: Locate) -> Calls:
        call, keys = self._keyed_function(at)
        return Calls(call, self.declared_spec, keys, self.label, locate, self.marks_failures)

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return self._calls(at, locate).on(block)

    def read(self, at: Positions, run: Run) -> Block:
        if self.tuner is None:
            return super().read(at, run)

        def inputs(rows: slice) -> Block:
            return self.input.read(at.pick(rows), run)

        calls = self._calls(at, lambda i: source_of(self.input, at.pick([i])))
        return worked_ahead(run, self.tuner, self.label, inputs, calls)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        if self.tuner is None or iteration_of(run).only_looks:
            return super().open(run, epoch, state)
        return parallel_stage(self, self.tuner, self._calls, run, epoch, state)

    @property
    def spec_is_observed(self) -> bool:
        return self.declared_spec is None

    @cached_property
    def _observation(self) -> Observation:
        return observe(self)

    @cached_property
    def spec(self) -> Any:
        return self._observation.spec if self.declared_spec is None else self.declared_spec

    @property
    def ragged_fields(self) -> frozenset[Path]:
        if self.declared_spec is not None and not self.batch_depth:
            return variable_fields(self.declared_spec)
        return self._observation.ragged if self.input.ragged_fields else frozenset()


class RandomMap(Map):
    """A `Map` whose function gets a generator that is seeded by the element's position."""

    name = "random_map"
    purpose: ClassVar[Purpose] = Purpose.DRAWS
    decides_order: ClassVar[bool] = True

    def _keyed_function(self, at: Positions) -> tuple[Callable[..., Any], Any]:
        return partial(_call_with_rng, self.fn), draw_keys(self, at)


class _SkippingMap(Map):
    """The same step, marking its failures, and a stage that leaves those out."""

    indexed = False
    decides_order: ClassVar[bool] = True
    marking_kind: ClassVar[type[Map]] = Map

    @property
    def row_mapping(self) -> RowMapping:
        return replace(super().row_mapping, kind=Kind.SUBSET, by_content=True)

    def arguments(self) -> str:
        return f"{super().arguments()}, on_error='skip'"

    def settings(self) -> dict[str, Any]:
        return {"on_error": "skip"}

    @cached_property
    def length(self) -> Length:
        count = self.input.length
        return Unknown(self.label) if isinstance(count, int) and count else count

    @property
    def series(self) -> Series:
        return self.input.series.scrambled(self.label)

    @cached_property
    def _marking(self) -> Map:
        same = {part.name: getattr(self, part.name) for part in dataclasses.fields(self)}
        return self.marking_kind(**{**same, "marks_failures": True})

    @cached_property
    def _observation(self) -> Observation:
        return observe(self, self._marking)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return SkippingStage(self, run, run.open(self._marking, epoch, state))


class _SkippingRandomMap(_SkippingMap, RandomMap):
    """A `RandomMap` that leaves out the elements on which it fails."""

    marking_kind: ClassVar[type[Map]] = RandomMap
