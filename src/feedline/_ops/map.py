"""`map` and `random_map`, on single elements or on columns, and the spec of their results."""

import builtins
import dataclasses
import inspect
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import flag, function, function_name, one_of, whole_number
from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Batches, Block, Columns, Items, Lazy, zipped
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Unary, source_of
from feedline._core.origin import here
from feedline._core.positions import Length, Positions, Unknown, offsets_of, sizes_of
from feedline._core.ragged import Ragged, trusted_ragged
from feedline._core.randomness import draw_keys, generator_for
from feedline._core.row_mapping import Kind, RowMapping, Series
from feedline._core.seeds import Purpose, Seed
from feedline._core.spec import (
    Spec,
    declared,
    describe,
    reshaped,
    spec_of,
    variable_fields,
    with_leading_axis,
)
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import (
    Index,
    Path,
    WholeList,
    field_name,
    fields,
    leaves,
    like,
    map_fields,
    map_leaves,
)
from feedline._core.user_code import Calls, Skipped
from feedline._core.values import UnfitValue, conform, own
from feedline._ops.global_seeds import call_seeded, seeding_tuner
from feedline._ops.requirements import require_rows
from feedline._ops.streams import SkippingStage, SplittingStage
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


@dataclass(frozen=True, eq=False, repr=False)
class FunctionStep(RowByRow):
    """Each element is what a user's function returns for one of the input."""

    fn: Callable[..., Any]
    declared_spec: Any
    tuner: Tuner | None = field(default=None, metadata={"affects_results": False})

    name = "map"
    calls_user_code: ClassVar[bool] = True

    @property
    def row_mapping(self) -> RowMapping:
        by_epoch = self.seed is not None
        return RowMapping(Kind.IDENTITY, by_epoch=by_epoch, ignores_order=True, operation=self.fn)

    def arguments(self) -> str:
        return function_name(self.fn) + (f", {self.seed}" if self.seed else "")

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


@dataclass(frozen=True, eq=False, repr=False)
class BatchedMap(FunctionStep):
    """Calls a user's function on groups of the rows that are read together."""

    size: int = field(kw_only=True)

    @property
    def decides_order(self) -> bool:  # type: ignore[override]
        """A stream's state counts the rows that have been given of a group."""
        return not self.indexed

    def arguments(self) -> str:
        return f"{super().arguments()}, batch_size={self.size}"

    def calls(self, locate: Locate) -> Calls:
        """Each takes a group's columns and a tag, and gives the results with that tag."""
        call = partial(_on_columns, self.fn, self.declared_spec)
        return Calls(call, None, None, self.label, lambda i: f"the batch of {locate(i)}")

    def read(self, at: Positions, run: Run) -> Block:
        cuts = np.append(np.arange(0, len(at), self.size), len(at))
        calls = self.calls(lambda i: source_of(self.input, at.pick(slice(*cuts[i : i + 2]))))

        def groups(chosen: slice) -> Block:
            start, stop, _ = chosen.indices(len(cuts) - 1)
            rows = self.input.read(at.pick(slice(cuts[start], cuts[stop])), run)
            offsets = cuts[start : stop + 1] - cuts[start]
            return _tagged(self, rows, offsets, Columns(offsets[1:], stop - start))

        if self.tuner is None:
            results = calls.on(groups(slice(None)))
        else:
            results = worked_ahead(run, self.tuner, self.label, groups, calls)
        row_bytes = results.nbytes() // max(1, len(at))
        return Lazy(None, range(len(at)), _Results(results, self.size).rows, row_bytes)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        calling = _OnGroups(_Groups(self.input, self), self)
        return SplittingStage(replace(self, input=calling), _rows_of_group, run, epoch, state)


def _tagged(step: BatchedMap, rows: Block, offsets: Index, tags: Block) -> Block:
    return zipped((Batches(rows, offsets, step.input.ragged_fields, step.label), tags))


def _on_columns(fn: Callable[..., Any], spec: Any, batch: Any, tag: Any) -> tuple[Any, Any]:
    count, given = len(leaves(batch)[0]), map_leaves(_text_as_list, batch)
    result = fn(*given) if isinstance(given, tuple) else fn(given)
    if result is None:
        raise UnfitValue("it is None; is a `return` missing?")
    if isinstance(result, list) and any(isinstance(row, Mapping) for row in result):
        columns = np.fromiter(builtins.map(own, result), object, len(result))  # They are rows.
    else:
        columns = _as_columns(result)
    for path, column in fields(columns):
        if getattr(column, "shape", ())[:1] != (count,):
            raise UnfitValue(
                f"{field_name(path)} is {describe(column)}, and needs one entry for each of the "
                f"{count:,} rows; to change the number of rows, use batch, map and unbatch"
            )
    return columns if spec is None else conform(columns, with_leading_axis(spec, None)), tag


def _text_as_list(column: Any) -> Any:
    return column.tolist() if isinstance(column, np.ndarray) and column.dtype == object else column


def _as_columns(result: Any) -> Any:
    """As `own`, but a list may hold rows of different lengths."""
    if isinstance(result, Mapping) and result:
        return {key: _as_columns(value) for key, value in result.items()}
    if isinstance(result, tuple) and result:
        return like(result, [_as_columns(item) for item in result])
    if isinstance(result, list) and any(isinstance(row, WholeList) for row in result):
        return np.fromiter(result, object, len(result))
    if not (isinstance(result, list) and result and all(builtins.map(_is_sequence, result))):
        return own(result)
    if isinstance(result[0], list):
        values = _joined_lists(result)
    else:
        values = np.concatenate([own(row) for row in result if len(row)] or result[:1])
    sizes = sizes_of(result)
    if isinstance(values, np.ndarray) and (sizes == sizes[0]).all():
        return values.reshape(len(sizes), sizes[0], *values.shape[1:])
    return trusted_ragged(values, offsets_of(sizes))


def _joined_lists(rows: list[Any]) -> Any:
    if type(next(chain.from_iterable(rows), 0)) is int:  # So are lists that are all empty.
        # Twice as fast as NumPy for a tokeniser's ids, and it refuses what is no integer.
        with suppress(TypeError, OverflowError):
            numbers = array("q")
            for row in rows:
                numbers.fromlist(row)
            return np.frombuffer(numbers, np.int64)
    return _as_columns(list(chain.from_iterable(rows)))


def _is_sequence(row: Any) -> bool:
    return type(row) is list or getattr(row, "ndim", 0) > 0


class _Results:
    """The rows of a block's groups. A group is computed when the first of its rows is wanted."""

    def __init__(self, groups: Block, size: int) -> None:
        self.groups, self.size = groups, size
        self.computed: dict[int, dict[int, Any]] = {}
        self.lock = threading.Lock()

    def rows(self, _: None, wanted: Sequence[int]) -> Iterator[Any]:
        for row in wanted:
            number, within = divmod(row, self.size)
            with self.lock:
                if number not in self.computed:
                    ((columns, _),) = self.groups.slice(number, number + 1)
                    self.computed[number] = dict(enumerate(_rows_of(columns)))
            yield self.computed[number].pop(within)


def _rows_of(columns: Any) -> Columns:
    return Columns(columns, len(leaves(columns)[0]))


@dataclass(frozen=True, eq=False, repr=False)
class _Groups(Unary):
    """A stream's rows in groups, each tagged with its rows' origins. None spans two passes."""

    step: BatchedMap

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _GroupsStage(self.step, run.open(self.input, epoch, state))


class _GroupsStage(UnaryStage):
    """Gives what one read of its input gives as a group."""

    def __init__(self, step: BatchedMap, upstream: Stage) -> None:
        self.step, self.upstream = step, upstream

    def read(self, count: int) -> Chunk | None:
        if (rows := self.upstream.read(self.step.size)) is None:
            return None
        group = _tagged(self.step, rows.block, np.array([0, len(rows)]), Items([rows.origins]))
        return Chunk(group, rows.origins[:1], rows.pass_id)


@dataclass(frozen=True, eq=False, repr=False)
class _OnGroups(RowByRow):
    """The calls of `step` on a stream of groups."""

    step: BatchedMap

    @property
    def label(self) -> str:
        return self.step.label

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return self.step.calls(locate).on(block)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        tuner, calls = self.step.tuner, self.step.calls
        if tuner is None or iteration_of(run).only_looks:
            return super().open(run, epoch, state)
        return parallel_stage(self, tuner, lambda _, locate: calls(locate), run, epoch, state)


def _rows_of_group(group: Chunk) -> Chunk:
    ((columns, origins),) = group.block
    return Chunk(Items(list(_rows_of(columns))), origins, group.pass_id)
