"""Describes PyTorch's datasets and loaders as plans."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch.utils.data as torch_data

from feedline._checks.context import Part, Sampling
from feedline._checks.foreign import named_arrays, named_items, named_stream, title_of
from feedline._dataset import Dataset

_MOST_DRAWS = 200_000
_RANDOM = (torch_data.RandomSampler, torch_data.SubsetRandomSampler)


def torch_part(name: str, data: Any) -> Part:
    if isinstance(data, torch_data.DataLoader):
        return _loader_part(name, data)
    if hasattr(data, "__len__") and not isinstance(data, torch_data.IterableDataset):
        return Part(name, _rows_of(data)._plan, library="torch")
    title = title_of(type(data).__name__, data, getattr(data.__iter__, "__code__", None))
    return Part(name, named_stream(lambda: data, title), library="torch")


def _loader_part(name: str, loader: Any) -> Part:
    title = title_of("the DataLoader", loader)
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    rows = _rows_drawn(loader, sampler)
    if rows is not None:
        plan = rows.batch(loader.batch_size, loader.drop_last)._plan
        plan = replace(plan, origin=getattr(loader, "_feedline_line", plan.origin))
    else:
        size = None
        with suppress(TypeError):
            size = len(loader)
        plan = named_stream(lambda: _batches_of(loader, sampler), title, size, depth=1)
    part = Part(name, plan, library="torch", sampling=_sampling_of(loader, sampler, title))
    size = getattr(loader.batch_sampler, "batch_size", None)
    if isinstance(size, int) and loader.collate_fn is not torch_data.default_collate:
        part.collated_rows = size
        with suppress(TypeError):
            part.collated_rows = min(size, len(sampler))
    return part


def _rows_drawn(loader: Any, sampler: Any) -> Dataset | None:
    """None unless the loader only stacks rows, each of them once in an epoch."""
    is_plain = loader.collate_fn is torch_data.default_collate and loader.batch_size is not None
    loads_batches = type(loader.dataset) is not torch_data.Subset and hasattr(
        loader.dataset, "__getitems__"
    )
    if type(loader) is not torch_data.DataLoader or loads_batches or not is_plain:
        return None
    if type(sampler) is torch_data.SubsetRandomSampler:
        return _rows_of(torch_data.Subset(loader.dataset, sampler.indices)).shuffle(seed=0)
    if type(sampler) not in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return None
    if len(sampler) != len(loader.dataset) or getattr(sampler, "replacement", False):
        return None
    rows = _rows_of(loader.dataset)
    return rows.shuffle(seed=0) if isinstance(sampler, _RANDOM) else rows


def _rows_of(data: Any) -> Dataset:
    if type(data) is torch_data.Subset:
        return _rows_of(data.dataset).subset([int(row) for row in data.indices])
    if type(data) is torch_data.TensorDataset:
        tensors = tuple(tensor.detach().cpu() for tensor in data.tensors)
        return Dataset(named_arrays(tensors, title_of("TensorDataset", data)))
    return Dataset(named_items(data, len(data), _as_collated))


def _as_collated(item: Any) -> Any:
    """PyTorch makes a field of each member of a list."""
    if isinstance(item, Mapping):
        return {key: _as_collated(value) for key, value in item.items()}
    return tuple(map(_as_collated, item)) if isinstance(item, (list, tuple)) and item else item


def _sampling_of(loader: Any, sampler: Any, title: str) -> Sampling | None:
    """None for a stream, and for a sampler whose draws cannot be looked at without moving it on."""
    is_weighted = isinstance(sampler, torch_data.WeightedRandomSampler)
    if not (is_weighted or isinstance(sampler, _RANDOM)):
        return None
    sampling = Sampling(title, type(sampler).__name__, len(loader.dataset))
    if not is_weighted:
        return sampling
    with _generators_kept(loader, sampler):
        drawn = np.fromiter(islice(sampler, _MOST_DRAWS), np.int64)
    return sampling._replace(
        weights=len(sampler.weights), draws=len(drawn), distinct=len(np.unique(drawn))
    )


def _batches_of(loader: Any, sampler: Any) -> Iterator[Any]:
    with _generators_kept(loader, sampler):
        yield from loader


@contextmanager
def _generators_kept(*owners: Any) -> Iterator[None]:
    generators = [g for owner in owners if (g := getattr(owner, "generator", None)) is not None]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
