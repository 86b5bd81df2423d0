"""Joins what a model gave for each batch into columns, with a row for each row of the data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np

from feedline._core.ragged import Ragged, as_ragged, join_columns, take_rows
from feedline._core.spec import describe
from feedline._core.structure import Path, StructureMismatch, leaves, like, map_leaves, merge_leaves
from feedline._core.values import UnfitValue, as_array, is_instance, own
from feedline._ops.batched_map import own_columns
from feedline._ops.named_fields import values_at
from feedline.errors import DataError

Call = Callable[[Any], Any]


@contextmanager
def refusing_unfit(step: str) -> Iterator[None]:
    try:
        yield
    except (UnfitValue, StructureMismatch) as error:
        reason = getattr(error, "reason", "its outputs differ in number or names between batches")
        cure = getattr(error, "cure", None) or "Pass a function that returns just the predictions."
        raise DataError(f"{step} cannot use what the model gave: {reason}.\n  {cure}") from None


def output_columns(output: Any, rows: int) -> Any:
    """A list stays one, since a single batch may not tell what its items are."""

    def column(value: Any) -> Any:
        if isinstance(value := _copied(value), list):
            return value
        value = value if isinstance(value, (np.ndarray, Ragged)) else own(as_array(value))
        if getattr(value, "shape", ())[:1] == (rows,):
            return value
        if rows == 1 and not np.ndim(value):  # The model has squeezed the batch's axis away.
            return np.reshape(value, 1)
        raise UnfitValue(f"{describe(value)} is not one output for each of a batch's {rows:,} rows")

    return map_leaves(column, output)


def _copied(value: Any) -> Any:
    if isinstance(value, list) and {*map(type, value)} <= {int, float}:
        return list(value)
    if isinstance(value, (list, tuple)):
        items = list(map(_copied, value))
        return like(value, items) if isinstance(value, tuple) else items
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    value = value.cpu() if is_instance(value, "torch", "Tensor") else value
    return own(value) if hasattr(value, "shape") else value


def joined_outputs(
    outputs: list[Any], sizes: list[int], has_rows: Callable[[Path], bool], path: Path = ()
) -> Any:
    """The batches' outputs as one. A list holds an item for each row, or several outputs."""

    def joined(path: Path, parts: list[Any]) -> Any:
        if not any(isinstance(part, list) for part in parts):
            with suppress(ValueError):
                return joined_batches(parts)
            reason = "its shape differs between batches on more than the first two axes"
            raise UnfitValue(reason, cure="Return a list with an item for each row.")
        pairs = list(zip(parts, sizes, strict=True))
        is_by_row = all(len(part) == rows for part, rows in pairs)
        lengths = {_length(leaf) for part in parts for leaf in leaves(tuple(part))}
        if is_by_row and (len(lengths | {*sizes}) > 1 or has_rows(path)):
            items = list(chain.from_iterable(parts))
            with suppress(UnfitValue, ValueError):
                return own_columns(items)
            return np.fromiter(items, object, len(items))
        several = [output_columns(tuple(part), rows) for part, rows in pairs]
        return joined_outputs(several, sizes, has_rows, path)

    return merge_leaves(joined, outputs, path)


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, (list, np.ndarray, Ragged)) else None


def follows_rows(call: Call, inputs: Any, rows: int, path: Path) -> bool:
    """Whether a list in the output is as long as a batch of another size too."""
    other = np.zeros(3 if rows == 2 else 2, np.int64)
    with suppress(Exception):
        (items,) = values_at(call(map_leaves(lambda c: take_rows(c, other), inputs)), [path])
        are_outputs = {_length(leaf) for leaf in leaves(_copied(tuple(items)))} == {len(other)}
        if len(items) == len(other) or (len(items) == rows and are_outputs):
            return len(items) != rows
    if rows == 1:  # The model takes one row at a time.
        return True
    raise UnfitValue(
        f"its list of {rows:,} may hold an item for each row, or several outputs",
        cure="Return a tuple for several outputs, or one array with a row for each row.",
    )


def joined_batches(columns: list[Any]) -> Any:
    """Batches that were padded to different widths give a `Ragged`."""
    differ = len({column.shape[1:2] for column in columns}) > 1
    return join_columns(list(map(as_ragged, columns)) if differ else columns)
