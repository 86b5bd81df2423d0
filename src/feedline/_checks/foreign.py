"""Describes whatever `fl.check` was given as a plan."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from feedline._adapters.probes.data_loader import batches_of_loader
from feedline._adapters.probes.tf_data import describe_tf, untouched_reader
from feedline._checks.clock import Clock
from feedline._checks.part import Part
from feedline._core.arguments import function_name
from feedline._core.cached import cached_property
from feedline._core.chainable import Chainable
from feedline._core.length import Endless, Length, Unknown
from feedline._core.node import Node, walk
from feedline._core.origin import here
from feedline._core.values import is_instance
from feedline._dataset import Dataset
from feedline._formats.arrays import from_arrays
from feedline._formats.generator import Generated
from feedline._formats.sequence import from_sequence
from feedline._ops.splitting.split import Splits
from feedline.errors import PlanError

_TURNS = ("train", "validation", "test")


def as_part(name: str, data: Any, clock: Clock) -> Part:
    _refuse_several(name, data)
    plan = _plan_of(data, _TURNS.index(name))
    if plan is not None:
        moves_on = isinstance(plan, _Foreign) and plan.moves_on
        return Part(name, plan, clock, unreadable=_one_shot_source(plan), moves_on=moves_on)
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
    return Part(name, arrays._plan, clock, is_loaded_by_others=True)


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
    found = describe_tf(data)
    count = found.cardinality
    untouched = untouched_reader(data, turn)
    node = _Foreign(
        None,
        untouched or data.as_numpy_iterator,
        None,
        title="the tf.data dataset",
        size=count if count >= 0 else None,
        is_endless=count == -1,
        is_batched=found.is_batched,
        moves_on=untouched is None,
    )
    if count != 0 or found.emptied is None:
        return node
    # The same steps on row numbers, so that the message can name the one that emptied it.
    same: Dataset = found.emptied(
        lambda rows: Dataset(_Foreign(None, tuple, None, title="its source", size=rows))
    )
    return same._plan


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
        lambda: batches_of_loader(loader),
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
