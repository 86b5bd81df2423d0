"""Describes a `tf.data.Dataset` as a plan, and reads a copy that leaves its shuffles and caches be.

tf.data has no public way to list or copy a dataset's steps, so this reads their private attributes.
A step that is not known here proves nothing, and its elements are still checked.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure

from feedline._checks.context import Part
from feedline._checks.foreign import NamedStream, title_of
from feedline._checks.plans import cuts_among
from feedline._checks.reading import OutOfTime
from feedline._core.cached import cached_property
from feedline._core.node import Node, walk
from feedline._core.positions import Endless, Length
from feedline._core.row_mapping import GROUP, PASS_THROUGH, PER_ROW, Kind, RowMapping
from feedline._core.seeds import Purpose
from feedline._core.spec import Spec
from feedline._core.structure import leaves, map_leaves

_BATCHES = ("batch", "padded_batch")
_CACHES = ("cache", "snapshot")
_PASSIVE = ("prefetch", "options")
# After some of these, tf.data no longer knows that an endless input stays endless.
_NEVER_ENDING = ("map", "filter", "unbatch", "interleave", "shuffle", *_BATCHES, *_PASSIVE)
_RANDOM_OP = re.compile("Random|TruncatedNormal|SampleDistorted|Multinomial")
# The ops whose last input is a state that reading changes, and the op that makes a new one.
_FRESH_STATES = {
    "ShuffleDatasetV3": "DummySeedGenerator",
    "RandomDatasetV2": "DummySeedGenerator",
    "CacheDatasetV2": "DummyMemoryCache",
}
# Nothing can interrupt a `skip`, which reads about a million rows a second.
_MOST_SKIPPED_ROWS = 5_000_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Step(NamedStream):
    """One step of a chain. TensorFlow computes its elements, so its inputs only describe it."""

    dataset: Any
    before: tuple[Node, ...]

    @property
    def name(self) -> str:  # type: ignore[override]
        return _name_of(self.dataset)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.before

    @property
    def parts(self) -> Any:
        """Of a `zip`: its inputs, in the structure of its elements."""
        return tf.nest.pack_sequence_as(self.dataset._datasets, self.before)

    @property
    def calls_user_code(self) -> bool:  # type: ignore[override]
        return not self.before and self.name not in ("tensor_slice", "range")

    @cached_property
    def purpose(self) -> Purpose | None:  # type: ignore[override]
        if self.name == "map" and _draws(self.dataset._map_func.function):
            return Purpose.DRAWS
        return Purpose.SHUFFLE if self.name == "shuffle" else None

    @cached_property
    def row_mapping(self) -> RowMapping:
        return replace(_mapping_of(self.name, self.dataset), is_stored=True)

    def settings(self) -> dict[str, Any]:
        names = ("buffer_size", "batch_size", "drop_remainder", "count", "index", "seed", "seed2")
        found = {
            n: int(v) for n in names if (v := getattr(self.dataset, f"_{n}", None)) is not None
        }
        is_unseeded = found.get("seed") == found.get("seed2") == 0
        return found | {"seed": id(self.dataset)} if is_unseeded else found

    @property
    def spec_is_observed(self) -> bool:
        specs = leaves(self.dataset.element_spec)
        return not all(isinstance(s, tf.TensorSpec) and s.shape.rank is not None for s in specs)

    @cached_property
    def spec(self) -> Any:
        if self.spec_is_observed:
            return super().spec
        return map_leaves(
            lambda s: Spec(tuple(s.shape), s.dtype.as_numpy_dtype), self.dataset.element_spec
        )


def _name_of(dataset: Any) -> str:
    name = re.sub(r"^_?(Parallel)?|Dataset(V\d)?$", "", type(dataset).__name__)
    # `enumerate` zips a range, which it has rewritten into an opaque dataset.
    if name == "Zip" and _name_of(dataset._inputs()[0]) in ("range", "variant"):
        return "enumerate"
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _mapping_of(name: str, dataset: Any) -> RowMapping:
    match name:
        case "shuffle":
            return RowMapping(Kind.PERMUTATION, by_epoch=_reshuffles(dataset))
        case "take" | "skip" if int(dataset._count) >= 0:
            keeps: Any = "first" if name == "take" else "last"
            return RowMapping(Kind.SUBSET, keeps=keeps, counted=int(dataset._count))
        case "repeat":
            return PASS_THROUGH if int(dataset._count) == 1 else RowMapping(Kind.REPEAT)
        case "batch":
            return RowMapping(Kind.GROUP, batch_size=int(dataset._batch_size))
        case "shard":
            return RowMapping(Kind.SUBSET, stride=int(dataset._num_shards))
        case "filter":
            return RowMapping(Kind.SUBSET, by_content=True, predicate=dataset._predicate._func)
        case "map":
            return replace(PER_ROW, operation=dataset._map_func._func)
    return {
        "enumerate": PER_ROW,
        "restructured": PER_ROW,
        "padded_batch": GROUP,
        "unbatch": RowMapping(Kind.GROUP, unstacks=True),
        "cache": RowMapping(Kind.IDENTITY, keeps_first_epoch=True),
        "zip": RowMapping(Kind.IDENTITY, pairs_inputs=True),
        "concatenate": RowMapping(Kind.JOIN),
        **dict.fromkeys(_PASSIVE, PASS_THROUGH),
    }.get(name, RowMapping())


def _reshuffles(dataset: Any) -> bool:
    return _name_of(dataset) == "shuffle" and dataset._reshuffle_each_iteration is not False


def _keeps_a_reading(dataset: Any) -> bool:
    """Whether it is a cache in files, or one of an order that a copy would draw differently."""
    if (name := _name_of(dataset)) != "cache":
        return name == "snapshot"
    return bool(dataset._filename.numpy()) or any(map(_reshuffles, _steps_of(dataset)))


def _hides_draws(dataset: Any) -> bool:
    """Whether it draws anew in each epoch, or its function holds a dataset that may."""
    function = getattr(dataset, "_map_func", None)
    captured = function.function.captured_inputs if function else ()
    return getattr(dataset, "_rerandomize", False) or any(c.dtype == tf.variant for c in captured)


def _draws(function: Any) -> bool:
    """A stateless op with a seed from the row draws alike in every epoch, and does not count."""
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    ops = {node.op for node in nodes}
    random = {op for op in ops if _RANDOM_OP.search(op)}
    moves_seed = bool(ops & {"AssignVariableOp", "RngReadAndSkip"})
    return any(moves_seed or not op.startswith("Stateless") for op in random)


def _steps_of(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from _steps_of(source)


@dataclass
class Chains:
    """The chains of one check. A step that two parts share is one step, in plans and in copies."""

    _steps: dict[int, _Step] = field(default_factory=dict)
    _copies: dict[tuple[int, int, bool], Any] = field(default_factory=dict)

    def part(self, name: str, dataset: Any) -> Part:
        plan = self._step(dataset)
        has_batch_axis = all(
            bool(getattr(spec, "shape", None)) and spec.shape.rank and spec.shape[0] is None
            for spec in leaves(dataset.element_spec)
        )
        if has_batch_axis and not plan.batch_depth:
            plan = replace(plan, depth=1)
        steps = list(walk(plan))
        part = Part(name, plan, library="tf")
        if self._copy(dataset) is None:
            has_cache = any(map(_keeps_a_reading, _steps_of(dataset)))
            harm = "write its cache" if has_cache else "move its shuffle on"
            part.unreadable = f"it cannot be copied, and reading it would {harm}"
        for cut in cuts_among(steps):
            if cut.name == "skip" and _rows_skipped(cut) > _MOST_SKIPPED_ROWS:
                part.unreadable = f"{cut.label} would take too long"
        # These would give other rows of one pass than of an endless input.
        placing = cuts_among(steps) + [step for step in steps if len(step.inputs) > 1]
        lengths = [source.length for step in placing for source in step.inputs]
        cuts_passes = any(isinstance(length, Endless) for length in lengths)
        is_endless = isinstance(plan.length, Endless)
        if is_endless and not cuts_passes and self._copy(dataset, once=True) is not None:
            part.one_pass = replace(plan, fn=partial(self._read, dataset, True), size=None)
        return part

    def _step(self, dataset: Any) -> _Step:
        if id(dataset) in self._steps:
            return self._steps[id(dataset)]
        name, before = _name_of(dataset), tuple(map(self._step, dataset._inputs()))
        before = before[name == "enumerate" :]
        title = title_of(_call_of(dataset), dataset, _code_of(dataset))
        depth = max((step.batch_depth for step in before), default=0)
        depth = max(0, depth + (name in _BATCHES) - (name == "unbatch"))
        if _mapping_of(name, dataset).kind is Kind.UNKNOWN:
            depth = 0
        self._steps[id(dataset)] = step = _Step(
            None,
            partial(self._read, dataset),
            None,
            False,
            title=title,
            size=_length_of(dataset, title, before),
            depth=depth,
            dataset=dataset,
            before=before,
        )
        return step

    def _read(self, dataset: Any, once: bool = False) -> Iterator[Any]:
        # A random layer within a `map` keeps its seed in a variable.
        functions = [getattr(step, "_map_func", None) for step in _steps_of(dataset)]
        variables = [v for f in functions if f for v in f.function.variables if not v.trainable]
        values = [variable.read_value() for variable in variables]
        if (copy := self._copy(dataset, once)) is None:
            raise OutOfTime  # As for any step that may not be read, the caller goes on without it.
        try:
            yield from copy.as_numpy_iterator()
        finally:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    def _copy(self, dataset: Any, once: bool = False) -> Any:
        """None if it has none. With `once`, endless repeats are left out."""
        if not any(map(_hides_draws, _steps_of(dataset))):
            with suppress(AttributeError, TypeError, ValueError, tf.errors.OpError):
                copy = self._copied(dataset, None, once)
                if once or copy.element_spec == dataset.element_spec:
                    return copy
        if not (once or any(map(_keeps_a_reading, _steps_of(dataset)))):
            with suppress(tf.errors.OpError):
                return _copy_of_graph(dataset)
        return None

    def _copied(self, dataset: Any, cache: Any, once: bool) -> Any:
        """Shares the steps, and so the data, before the first one that reading would change."""

        def is_left_out(step: Any) -> bool:
            name = _name_of(step)
            return name in _CACHES or (once and name == "repeat" and int(step._count) < 0)

        def copied(value: Any) -> Any:
            if isinstance(value, tf.data.Dataset):
                return self._copied(value, cache, once)
            return _same_function(value) if hasattr(value, "output_structure") else value

        if not any(_reshuffles(step) or is_left_out(step) for step in _steps_of(dataset)):
            return dataset
        if is_left_out(dataset) or _name_of(dataset) in _PASSIVE:
            cache = dataset if _name_of(dataset) in _CACHES else cache
            return copied(dataset._input_dataset)
        key = id(dataset), id(cache), once
        if key not in self._copies:
            # A step keeps each argument in an attribute of the same name.
            kept = {"_dataset": dataset._inputs()[0], "_log_warning": False} | vars(dataset)
            arguments = {
                name: tf.nest.map_structure(copied, kept[f"_{name}"])
                for name in inspect.signature(type(dataset)).parameters
                if f"_{name}" in kept
            }
            if _name_of(dataset) == "shuffle":
                # Behind a cache its order is that of one reading.
                is_live = _reshuffles(dataset) and cache is None
                seed = int(dataset._seed2) or len(self._copies) + 1
                arguments |= {"seed": seed, "reshuffle_each_iteration": is_live}
            if once and _name_of(dataset) in _BATCHES:
                arguments["drop_remainder"] = False
            self._copies[key] = type(dataset)(**arguments)
        return self._copies[key]


def _copy_of_graph(dataset: Any) -> Any:
    """For steps that cannot be built again. It copies the arrays too, and so fails beyond 2 GB."""
    keep_state = tf.data.experimental.ExternalStatePolicy.IGNORE
    text = dataset._as_serialized_graph(external_state_policy=keep_state).numpy()
    graph = tf.compat.v1.GraphDef.FromString(text)
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        is_fixed = node.op == "ShuffleDatasetV3" and not node.attr["reshuffle_each_iteration"].b
        if node.op in _FRESH_STATES and not is_fixed:
            state = nodes[node.input[-1]]
            state.op = _FRESH_STATES[node.op]
            state.ClearField("attr")
    copy = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return tf.data.experimental.from_variant(copy, dataset.element_spec)


def _same_function(traced: Any) -> Callable[..., Any]:
    """Calls the graph that was traced, since the user's function may give another by now."""

    def call(*arguments: Any) -> Any:
        element = arguments if type(traced._input_structure) is tuple else arguments[0]
        results = traced.function(*structure.to_tensor_list(traced._input_structure, element))
        return structure.from_compatible_tensor_list(traced.output_structure, results)

    converted: Callable[..., Any] = tf.autograph.experimental.do_not_convert(call)
    return converted


def _call_of(dataset: Any) -> str:
    """As the user wrote it. `feedline check` notes which function the script called."""
    name = _name_of(dataset)
    called = getattr(dataset, "_feedline_call", "from_tensor_slices" * (name == "tensor_slice"))
    if called not in (name, ""):
        return f"{called}()"
    if name == "map":
        return f"map({getattr(dataset._map_func._func, '__name__', '')})"
    numbers = [getattr(dataset, f"_{n}", None) for n in ("count", "batch_size", "buffer_size")]
    return f"{name}({next((int(n) for n in numbers if n is not None and int(n) >= 0), '')})"


def _code_of(dataset: Any) -> Any:
    """That of a `map`'s function, where the line of the `map` itself is not known."""
    if _name_of(dataset) != "map" or hasattr(dataset, "_feedline_line"):
        return None
    return getattr(dataset._map_func._func, "__code__", None)


def _length_of(dataset: Any, title: str, before: tuple[Node, ...]) -> Length | None:
    count = int(dataset.cardinality())
    endless = [step.length for step in before if isinstance(step.length, Endless)]
    if count == tf.data.INFINITE_CARDINALITY:
        return endless[0] if endless else Endless(title)
    if count < 0 and endless and _name_of(dataset) in _NEVER_ENDING:
        return endless[0]
    return count if count >= 0 else None


def _rows_skipped(cut: Node) -> int:
    length, count = cut.inputs[0].length, cut.row_mapping.counted or 0
    count = min(count, length) if isinstance(length, int) else count
    for step in walk(cut):
        count *= step.row_mapping.batch_size or 1
    return count
