"""`map` and `random_map`, and their steps on single elements."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from feedline._core.arguments import flag, function, function_name, one_of, whole_number
from feedline._core.bases import Locate
from feedline._core.blocks import Block
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import source_of
from feedline._core.origin import here
from feedline._core.positions import Length, Positions, Unknown
from feedline._core.randomness import draw_keys, generator_for
from feedline._core.row_mapping import Kind, RowMapping, Series
from feedline._core.seeds import Purpose, Seed
from feedline._core.spec import declared
from feedline._core.stage import Run, Stage, State
from feedline._core.user_code import Calls
from feedline._ops.batched_map import BatchedMap
from feedline._ops.function_step import FunctionStep, Observation, observe
from feedline._ops.global_seeds import call_seeded, seeding_tuner
from feedline._ops.requirements import require_rows
from feedline._ops.streams import SkippingStage
from feedline._runtime.executors.tuner import Tuner, tuner_for
from feedline._runtime.run import iteration_of
from feedline._runtime.scheduler import parallel_stage, worked_ahead
from feedline.errors import PlanError


def map(
    self: D,
    fn: Callable[..., Any],
    num_parallel_calls: int | None = None,
    *,
    batch_size: int | None = None,
    workers: str | None = None,
    spec: Any = None,
    on_error: str = "raise",
) -> D:
    """Replaces each element with what `fn` returns for it. A tuple is unpacked into arguments.

    After `batch`, `fn` gets whole batches, which is much faster. It may change what it gets in
    place. It should be pure: it may be called ahead, again for an element, or not at all.

    With `batch_size`, `fn` takes and returns columns of up to that many rows, and the dataset stays
    rows. Text comes as a list, as tokenisers want it, and a column of the result may be a list of
    lists of any lengths. `fn` must treat each row on its own, for which rows come together varies.

    `num_parallel_calls` is a number of threads, or `fl.AUTOTUNE`, which measures `fn` and picks
    threads, processes or neither. `workers="threads"` or `"processes"` forces the kind. Workers
    change neither the results nor their order.

    `spec` declares the result, so that it need not be observed. Numbers are converted to its
    dtypes, and a field whose first size is `None` batches into an `fl.Ragged`.

    `on_error="skip"` leaves out and counts the elements for which `fn` raises. It makes a stream.

    >>> fl.from_arrays([1, 2], [10, 20]).map(lambda x, y: x + y, fl.AUTOTUNE).to_numpy()
    array([11, 22])
    >>> texts = fl.from_arrays(["a", "bc"])
    >>> list(texts.map(lambda texts: [list(text.encode()) for text in texts], batch_size=100))
    [array([97]), array([98, 99])]
    """
    kind = _SkippingMap if _skips(on_error, "map") else Map
    checked = _checked("map", fn, spec, num_parallel_calls, workers)
    if batch_size is None:
        return self._then(kind(self._plan, *checked))
    require_rows(self._plan, f"{here('map')} with batch_size=")
    if kind is not Map:
        raise PlanError(
            f"{here('map')} cannot tell which row to skip when it fails on a batch.\n"
            "  Leave out batch_size=, or filter the rows first."
        )
    size = whole_number(batch_size, "batch_size", "map")
    return self._then(BatchedMap(self._plan, *checked, size=size))


def random_map(
    self: D,
    fn: Callable[..., Any],
    num_parallel_calls: int | None = None,
    *,
    seed: int | None = None,
    seed_globals: bool = False,
    workers: str | None = None,
    spec: Any = None,
    on_error: str = "raise",
) -> D:
    """As `map`, and passes `rng=`, a NumPy generator of the element's own.

    Its draws depend on the seed, the epoch and the element's position, and on nothing else.

    `seed_globals=True` also seeds the global generators of Python, NumPy and PyTorch for each
    call, and puts them back afterwards, so that other libraries' transforms resume exactly. `fn`
    then needs no `rng`, and its workers are processes.

    >>> noisy = fl.range(3).random_map(lambda x, rng: x + rng.normal(), seed=0)
    >>> bool((noisy.to_numpy() == noisy.to_numpy()).all())
    True
    """
    kind = _SkippingRandomMap if _skips(on_error, "random_map") else RandomMap
    fn, spec, tuner = _checked("random_map", fn, spec, num_parallel_calls, workers)
    if seed_globals := flag(seed_globals, "seed_globals", "random_map"):
        tuner = seeding_tuner(tuner, workers)
    else:
        _require_rng_parameter(fn)
    drawn = Seed.of(seed, "random_map")
    return self._then(kind(self._plan, fn, spec, tuner, seeds_globals=seed_globals, seed=drawn))


def _names_rng(fn: Callable[..., Any]) -> bool:
    """`**kwargs` do not count: a PyTorch module has them, and its `forward` takes no `rng`."""
    try:
        return "rng" in inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return False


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
            "  Name it so: lambda x, rng: x + rng.normal(). If it draws from the global "
            "generators, pass seed_globals=True."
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


def _call_without_rng(fn: Callable[..., Any], element: Any, _: Any) -> Any:
    return fn(*element) if isinstance(element, tuple) else fn(element)


@dataclass(frozen=True, eq=False, repr=False)
class Map(FunctionStep):
    """Calls a user's function on each element."""

    marks_failures: bool = False
    """Whether an error gives a `Skipped` element, for a skipping step to leave out."""
    seeds_globals: bool = False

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


class RandomMap(Map):
    """A `Map` whose function gets a generator that is seeded by the element's position."""

    name = "random_map"
    purpose: ClassVar[Purpose] = Purpose.DRAWS
    decides_order: ClassVar[bool] = True

    def _keyed_function(self, at: Positions) -> tuple[Callable[..., Any], Any]:
        return self._call, draw_keys(self, at)

    @cached_property
    def _call(self) -> Callable[..., Any]:
        if not self.seeds_globals:
            return partial(_call_with_rng, self.fn)
        call = _call_with_rng if _names_rng(self.fn) else _call_without_rng
        return partial(call_seeded, partial(call, self.fn))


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
