"""Describes what `fl.check` was given as a plan: arrays, tf.data and PyTorch's loaders too."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from feedline._checks.context import Library, Part
from feedline._checks.guarded import Clock
from feedline._core.arguments import function_name
from feedline._core.cached import cached_property
from feedline._core.chainable import Chainable
from feedline._core.node import Node, walk
from feedline._core.origin import here
from feedline._core.positions import Endless, Length, Unknown
from feedline._core.structure import leaves
from feedline._core.values import is_instance
from feedline._dataset import Dataset
from feedline._formats.arrays import from_arrays
from feedline._formats.user_sources import Generated, from_sequence
from feedline._ops.chunking.ranks import too_much_for_one_rank
from feedline._ops.splitting.split import Splits
from feedline.errors import PlanError

_TURNS = ("train", "validation", "test")
# A copy goes through a serialised graph, which holds the data several times over.
_MOST_COPIED_BYTES = 256 << 20
_WITH_OWN_STATE = {
    "ShuffleDatasetV3": "ShuffleDataset",
    "ShuffleAndRepeatDatasetV2": "ShuffleAndRepeatDataset",
    "CacheDatasetV2": "CacheDataset",
}
"""For the ops whose last input is state that every copy would share: the op without it."""


def as_part(name: str, data: Any, clock: Clock) -> Part:
    _refuse_several(name, data)
    plan = _plan_of(data, _TURNS.index(name))
    if plan is not None:
        moves_on = isinstance(plan, _Foreign) and plan.moves_on
        return Part(
            name,
            plan,
            clock,
            _library_of(data),
            unreadable=_one_shot_source(plan) or too_much_for_one_rank(plan),
            moves_on=moves_on,
        )
    if isinstance(data, Iterator):
        raise PlanError(
            f"{here('check')} got a {type(data).__name__} for {name}, which checking would use "
            "up.\n  Pass fl.from_generator(fn), with a function that starts anew."
        )
    # Keras takes [x, y] as it takes (x, y).
    is_pair = (
        isinstance(data, list)
        and len(data) in (2, 3)
        and len({len(getattr(a, "shape", ())) for a in data}) > 1
    )
    arrays = from_arrays(tuple(data) if is_pair else data)
    return Part(name, arrays._plan, clock, "plain", is_loaded_by_others=True)


def _library_of(data: Any) -> Library:
    if isinstance(data, Chainable) or hasattr(data, "_feedline_cursor"):
        return "feedline"
    return "tf" if hasattr(data, "as_numpy_iterator") else "torch"


def _refuse_several(name: str, data: Any) -> None:
    members = list(data.values()) if isinstance(data, dict) else data
    if isinstance(members, (Splits, tuple, list)) and isinstance(next(iter(members), 0), Chainable):
        raise PlanError(
            f"{here('check')} got several datasets for {name}.\n  Pass each part on its own, as "
            "in fl.check(train, validation), or pair inputs and labels with fl.zip."
        )


def _plan_of(data: Any, turn: int) -> Node | None:
    if isinstance(data, Chainable):
        return data._plan
    if (cursor := getattr(data, "_feedline_cursor", None)) is not None:
        plan: Node = cursor.written
        return plan
    if is_instance(data, "tensorflow.data", "Dataset") or hasattr(data, "as_numpy_iterator"):
        return _from_tf(data, turn)
    if is_instance(data, "torch.utils.data", "DataLoader"):
        return _from_loader(data)
    if is_instance(data, "torch.utils.data", "Dataset") and hasattr(data, "__len__"):
        return _from_torch_dataset(data)._plan
    return None


def _one_shot_source(plan: Node) -> str | None:
    """A generator function that draws on an iterator from outside would lose what we read."""
    for node in walk(plan):
        if type(node) is Generated and inspect.isfunction(node.fn):
            with suppress(ValueError):
                outside = inspect.getclosurevars(node.fn)
                for name, value in {**outside.nonlocals, **outside.globals}.items():
                    if isinstance(value, Iterator) and not hasattr(value, "seek"):
                        return f"{function_name(node.fn)} would use up the iterator {name!r}"
    return None


@dataclass(frozen=True, eq=False, repr=False)
class _Foreign(Generated):
    """Another library's pipeline, of which only the elements and their number are known."""

    title: str = ""
    size: int | None = None
    is_endless: bool = False
    is_batched: bool = False
    moves_on: bool = False
    """Whether reading it changes the order of its later epochs."""

    @property
    def label(self) -> str:
        return self.title

    @cached_property
    def length(self) -> Length:
        if self.size is not None:
            return self.size
        return Endless(self.title) if self.is_endless else Unknown(self.title)

    @property
    def batch_depth(self) -> int:
        return int(self.is_batched)


def _from_tf(data: Any, turn: int) -> Node:
    # tf.data has no public way to list its steps, so this may find the last one alone.
    chain = [data]
    while (inner := getattr(chain[0], "_input_dataset", None)) is not None:
        chain.insert(0, inner)
    count = int(data.cardinality())
    if count == 0 and (rows := int(chain[0].cardinality())) > 0:
        return _emptied(rows, chain[1:])
    untouched = _untouched_reader(data, turn)
    return _Foreign(
        None,
        untouched or data.as_numpy_iterator,
        None,
        title="the tf.data dataset",
        size=count if count >= 0 else None,
        is_endless=count == -1,
        is_batched=_gives_batches(chain),
        moves_on=untouched is None,
    )


def _gives_batches(chain: list[Any]) -> bool:
    is_batched = False
    for step in chain:
        name = type(step).__name__
        is_batched = ("Batch" in name or is_batched) and "Unbatch" not in name
    shapes = [getattr(spec, "shape", None) for spec in leaves(chain[-1].element_spec)]
    return is_batched or all(
        shape is not None and bool(shape.rank) and shape[0] is None for shape in shapes
    )


def _emptied(rows: int, steps: list[Any]) -> Node:
    """The same steps on row numbers, so that the message can name the one that left nothing."""
    source = _Foreign(None, tuple, None, title="its source", size=rows)
    dataset = Dataset(source)
    for step in steps:
        name = type(step).__name__.strip("_").removesuffix("Dataset").lower()
        if name in ("take", "skip", "repeat"):
            dataset = getattr(dataset, name)(int(step._count))
        elif name in ("batch", "parallelbatch", "paddedbatch"):
            dataset = dataset.batch(int(step._batch_size), bool(step._drop_remainder))
    return dataset._plan if dataset._plan.length == 0 else replace(source, size=0)


def _untouched_reader(data: Any, epoch: int) -> Callable[[], Iterator[Any]] | None:
    """Reads that epoch of a copy, since each reading moves a shuffle on. None if it cannot.

    Parts that are cut from one shuffle show their leak only when read at different epochs.
    """
    steps = list(_tf_steps(data))
    if not any("Shuffle" in type(step).__name__ for step in steps):
        reader: Callable[[], Iterator[Any]] = data.as_numpy_iterator
        return reader
    tensors = {id(t): t for step in steps for t in getattr(step, "_tensors", ())}
    if sum(map(_bytes_in, tensors.values())) > _MOST_COPIED_BYTES:
        return None
    import tensorflow as tf

    def read() -> Iterator[Any]:
        copy = tf.data.experimental.from_variant(
            tf.raw_ops.DatasetFromGraph(graph_def=serialised), data.element_spec
        )
        for _ in range(epoch):
            iter(copy)
        elements: Iterator[Any] = copy.as_numpy_iterator()
        return elements

    try:
        variant = tf.data.experimental.to_variant(data)
        found = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
        graph = tf.compat.v1.GraphDef.FromString(found.numpy())
        for node in graph.node:
            if node.op in _WITH_OWN_STATE:
                node.op = _WITH_OWN_STATE[node.op]
                del node.input[-1]
        serialised = graph.SerializeToString()
        read()
    except tf.errors.OpError:
        return None
    return read


def _tf_steps(data: Any) -> Iterator[Any]:
    yield data
    for source in getattr(data, "_inputs", tuple)():
        yield from _tf_steps(source)


def _bytes_in(tensor: Any) -> int:
    if tensor.dtype.name == "string":
        return int(sys.modules["tensorflow"].strings.length(tensor).numpy().sum(dtype="int64"))
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


def _from_loader(loader: Any) -> Node:
    import torch.utils.data as torch_data

    kind = type(loader.sampler)
    is_plain = loader.collate_fn is torch_data.default_collate and loader.batch_size is not None
    draws_all = kind is torch_data.RandomSampler and not loader.sampler.replacement
    if is_plain and (
        kind is torch_data.SequentialSampler
        or (draws_all and len(loader.sampler) == len(loader.dataset))
    ):
        rows = _from_torch_dataset(loader.dataset)
        return (
            (rows.shuffle(seed=0) if draws_all else rows)
            .batch(loader.batch_size, loader.drop_last)
            ._plan
        )
    size = None
    with suppress(TypeError):
        size = len(loader)
    return _Foreign(
        None,
        lambda: _batches_of_loader(loader),
        None,
        title="the DataLoader",
        size=size,
        is_batched=True,
    )


def _from_torch_dataset(data: Any) -> Dataset:
    if type(data).__name__ == "Subset" and is_instance(data, "torch.utils.data", "Subset"):
        return _from_torch_dataset(data.dataset).subset([int(row) for row in data.indices])
    if type(data).__name__ == "TensorDataset":
        return from_arrays(tuple(tensor.cpu() for tensor in data.tensors))
    return from_sequence(data)


def _batches_of_loader(loader: Any) -> Iterator[Any]:
    """A `DataLoader`'s batches, with its own generators left as they were."""
    owners = (loader, loader.sampler)
    generators = [g for owner in owners if (g := getattr(owner, "generator", None)) is not None]
    states = [generator.get_state() for generator in generators]
    try:
        yield from map(_with_tuples, loader)
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _with_tuples(batch: Any) -> Any:
    """PyTorch collates a tuple into a list, which to us would be one array."""
    if isinstance(batch, dict):
        return {key: _with_tuples(value) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)) and batch and not isinstance(batch[0], (str, bytes)):
        return tuple(map(_with_tuples, batch))
    return list(batch) if isinstance(batch, tuple) else batch
