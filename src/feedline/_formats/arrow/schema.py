"""Decides one `Spec` for each field of a whole source, so that no block has its own dtype.

It also reads what pandas and Hugging Face datasets say about the fields in a table's metadata.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.spec import Spec
from feedline._core.structure import Path, field_name, leaves
from feedline._core.values import UnfitValue
from feedline._formats.arrow import layouts
from feedline._formats.arrow.convert import first_value
from feedline._formats.arrow.layouts import (
    ArrowArray,
    ArrowSchema,
    ArrowTable,
    ArrowType,
    natural_dtype,
)
from feedline._formats.reader_arguments import Selection
from feedline.errors import DataError

LEFT_OUT = "Left out as the row labels of pandas, unless columns= names them"
FROM_INDEX = "The index of pandas, which columns= can leave out"
_ROW_LABELS = re.compile(r"__index_level_\d+__")
_FAMILIES = {"i": "f", "u": "f"}


@dataclass(frozen=True)
class _Scalar:
    """The type of single values, and whether any is missing."""

    dtype: np.dtype[Any] | None
    """None while no value has been seen. Text is `U`, and binary is `S`."""
    missing: bool = False


@dataclass(frozen=True)
class _List:
    """The type of lists. `size` is None if their lengths may vary."""

    size: int | None
    item: _Kind


@dataclass(frozen=True)
class _Unusable:
    """Refused only when it is asked for, so that the other columns can be read."""

    reason: str


_Kind = _Scalar | _List | _Unusable | dict[str, Any]


class TypeAccumulator:
    """Sees the parts of a source one by one, and then gives the spec that covers them all."""

    def __init__(self, *, first_wins: bool = False) -> None:
        """With `first_wins`, a conflict of types is left for the conversion, which names a row."""
        self._first_wins = first_wins
        self._kinds: dict[str, _Kind] | None = None

    def add(self, columns: dict[str, ArrowArray], where: str) -> None:
        """Counts in one more part. A column that only some parts have is missing in the rest."""
        kinds: _Kind = {name: _column_kind(c, (name,), where) for name, c in columns.items()}
        culprit = None if self._first_wins else where
        merged = kinds if self._kinds is None else _merged(self._kinds, kinds, (), culprit)
        assert isinstance(merged, dict)
        self._kinds = merged

    def spec(self, names: list[str] | None = None) -> dict[str, Any]:
        """The spec of these columns, by default all. Raises `DataError` if one has none."""
        kinds = self._kinds or {}
        return {name: _spec(kinds[name], (), True) for name in (kinds if names is None else names)}

    def as_found(self) -> dict[str, Any]:
        """As `spec`, but a missing value changes no dtype: it tells booleans from numbers."""
        return {name: _spec(kind, (), False) for name, kind in (self._kinds or {}).items()}


def spec_of_column(column: ArrowArray, name: str, where: str) -> Any:
    return _spec(_column_kind(column, (name,), where), (), True)


def check_names(names: list[str], where: str) -> None:
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise DataError(
            f"{where} has {count} columns named {name!r}, and a row is a dict.\n"
            "  Give each column a name of its own."
        )


def _column_kind(column: ArrowArray, path: Path, where: str) -> _Kind:
    kinds = (_kind(chunk, path, where) for chunk in layouts.chunks_of(column))
    return reduce(lambda one, other: _merged(one, other, path, where), kinds)


def _kind(array: ArrowArray, path: Path, where: str, shape: tuple[int | None, ...] = ()) -> _Kind:
    shape = layouts.declared_shape(array.type) or shape
    if pa.types.is_dictionary(array.type) and natural_dtype(array.type.value_type) in ("U", "S"):
        array = array.dictionary  # Text may always be missing, so its rows need no look.
    array = layouts.decoded(array)
    kind = array.type
    if pa.types.is_null(kind):
        return _Scalar(None, len(array) > 0)
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        check_names(names, f"{field_name(path)} of {where}")
        children = zip(names, array.flatten(), strict=True)
        return {name: _kind(child, (*path, name), where) for name, child in children}
    if layouts.is_list(kind):
        size = shape[0] if shape else getattr(kind, "list_size", None)
        found = _List(size, _kind(array.flatten(), path, where, shape[1:]))
        return _with_missing(found) if array.null_count else found
    if (dtype := natural_dtype(kind)) is None:
        return _Unusable(
            f"{field_name(path)} of {where} has the Arrow type {kind}, which no NumPy array can "
            "hold.\n  Convert that column first, or leave it out with columns=."
        )
    return _Scalar(dtype, array.null_count > 0)


def _with_missing(kind: _Kind) -> _Kind:
    if isinstance(kind, dict):
        return {name: _with_missing(child) for name, child in kind.items()}
    if isinstance(kind, _List):
        # A missing list of variable length is empty, and has no items to miss.
        return kind if kind.size is None else _List(kind.size, _with_missing(kind.item))
    return replace(kind, missing=True) if isinstance(kind, _Scalar) else kind


def _merged(old: _Kind, new: _Kind, path: Path, where: str | None) -> _Kind:
    if isinstance(old, _Unusable) or isinstance(new, _Unusable):
        return old if isinstance(old, _Unusable) else new
    for one, other in ((old, new), (new, old)):
        if isinstance(one, _Scalar) and one.dtype is None:
            return _with_missing(other) if one.missing else other
    if isinstance(old, dict) and isinstance(new, dict):
        absent = _Scalar(None, True)
        return {
            name: _merged(old.get(name, absent), new.get(name, absent), (*path, name), where)
            for name in {**old, **new}
        }
    if isinstance(old, _List) and isinstance(new, _List):
        size = old.size if old.size == new.size else None
        return _List(size, _merged(old.item, new.item, path, where))
    if isinstance(old, _Scalar) and isinstance(new, _Scalar):
        assert old.dtype is not None and new.dtype is not None  # noqa: PT018
        kinds = {old.dtype.kind, new.dtype.kind}
        if len(kinds) == 1 or kinds <= set("iuf"):
            dtype = old.dtype if kinds & set("US") else np.promote_types(old.dtype, new.dtype)
            return _Scalar(dtype, old.missing or new.missing)
    if where is None:
        return old
    return _Unusable(
        f"{field_name(path)} is {_in_words(new)} in {where}, but {_in_words(old)} before that.\n"
        "  Say which it is with types=, or leave it out with columns=."
    )


def _in_words(kind: _Kind) -> str:
    if isinstance(kind, _Scalar) and kind.dtype is not None:
        return {"U": "text", "S": "binary"}.get(kind.dtype.kind, str(kind.dtype))
    return "a list" if isinstance(kind, _List) else "a group of fields"


def _spec(kind: _Kind, shape: tuple[int | None, ...], widen: bool) -> Any:
    if isinstance(kind, _Unusable):
        raise DataError(kind.reason)
    if isinstance(kind, dict):
        return {name: _spec(child, shape, widen) for name, child in kind.items()}
    if isinstance(kind, _List):
        # A `Ragged` can hold dense rows, but an array cannot hold ragged ones.
        outer = shape if kind.size is not None else (None,) * len(shape)
        return _spec(kind.item, (*outer, kind.size), widen)
    if kind.dtype is None or (widen and kind.missing and kind.dtype.kind in "biu"):
        return Spec(shape, np.float64)
    return Spec(shape, kind.dtype)


def as_inferred(
    table: ArrowTable, infers: Callable[[str], bool], inferred: dict[str, Any]
) -> ArrowTable:
    """The table. Raises `UnfitValue` for an unforeseen field, or a value of another sort.

    The conversion would drop the first, and turn "12" into 12, as it does for a given schema.
    `inferred` is from `TypeAccumulator.as_found`, of the columns that `infers` picks.
    """
    for name, column in layouts.columns_of(table).items():
        start = 0
        is_foreseen = not infers(name) or _is_of_family(column.type, inferred.get(name))
        for chunk in () if is_foreseen else layouts.chunks_of(column):
            if (unfit := _first_unforeseen(chunk, inferred.get(name), (name,))) is not None:
                unfit.row += start
                raise unfit
            start += len(chunk)
    return table


def _is_of_family(kind: ArrowType, spec: Any) -> bool:
    if not isinstance(spec, Spec) or (dtype := natural_dtype(kind)) is None:
        return False
    ours, theirs = dtype.kind, np.dtype(spec.holds or spec.dtype).kind
    return _FAMILIES.get(ours, ours) == _FAMILIES.get(theirs, theirs)


def _first_unforeseen(array: ArrowArray, spec: Any, path: Path) -> UnfitValue | None:
    array = layouts.decoded(array)
    if array.null_count == len(array):
        return None
    if spec is not None and layouts.is_list(array.type) and all(s.shape for s in leaves(spec)):
        if (unfit := _first_unforeseen(array.flatten(), spec, path)) is not None:
            unfit.row = layouts.row_of_item(array, unfit.row)
        return unfit
    if isinstance(spec, dict) and pa.types.is_struct(array.type):
        children = zip((field.name for field in array.type), array.flatten(), strict=True)
        found = (_first_unforeseen(child, spec.get(key), (*path, key)) for key, child in children)
        return next(filter(None, found), None)
    if _is_of_family(array.type, spec):
        return None
    seen = "the sample that the schema came from has no such field"
    cure = "Name it in types=, or list the fields to read in columns="
    if spec is not None:
        seen = f"it was {spec if isinstance(spec, Spec) else 'a group of fields'} before"
        cure = f"Mend the data, or read it as text with types={{{path[0]!r}: str}}"
        cure += ". In JSON, object in place of str keeps the Python values"
    unfit = first_value(array)
    unfit.field, unfit.cure = path, f"but {seen}.\n  {cure}"
    return unfit


def is_row_label(name: str, chosen: Selection) -> bool:
    """pandas saves an index without a name as a column, which must not pass for a feature."""
    return bool(_ROW_LABELS.fullmatch(name)) and name not in (chosen.columns or chosen.schema)


def _entry(schema: ArrowSchema, *keys: str) -> Any:
    """A part of the JSON under the first key. None if it is absent or damaged."""
    try:
        value = json.loads(schema.metadata[keys[0].encode()])
        for key in keys[1:]:
            value = value[key]
    except (LookupError, TypeError, ValueError):
        return None
    return value


def named_range(schema: ArrowSchema, rows: int) -> dict[str, range]:
    """A named index of evenly spaced numbers, which pandas saves as its bounds alone."""
    try:
        (index,) = _entry(schema, "pandas", "index_columns")
        name, numbers = index["name"], range(index["start"], index["stop"], index["step"])
        # A table that was cut or filtered keeps the bounds, which then say nothing of its rows.
        is_stale = len(numbers) != rows
    except (LookupError, TypeError, ValueError, OverflowError):
        return {}
    return {} if name is None or is_stale or str(name) in schema.names else {str(name): numbers}


def zones_of(types: dict[str, Any]) -> dict[str, str]:
    """Of types of Arrow or pandas."""
    zones = {}
    for name, kind in types.items():
        if zone := getattr(kind, "tz", None):
            with suppress(ValueError, NotImplementedError):  # Arrow does not know every `tzinfo`.
                time = pa.scalar(0, pa.timestamp("s", zone))
                time.cast(pa.date32())
                zones[name] = time.type.tz
    return zones


def class_labels(schema: ArrowSchema, chosen: Selection) -> dict[str, tuple[str, ...]]:
    """The names of each chosen column that is a `ClassLabel`, or a list of them."""
    features = _entry(schema, "huggingface", "info", "features")
    if not isinstance(features, dict):
        return {}
    # A type in types= says that the column holds plain values.
    kept = (n for n in schema.names if chosen.infers(n) or n in chosen.optional)
    return {name: names for name in kept if (names := _label_names(features.get(name)))}


def _label_names(feature: Any) -> tuple[str, ...]:
    if isinstance(feature, list) and feature:
        return _label_names(feature[0])
    if not isinstance(feature, dict):
        return ()
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return tuple(map(str, feature["names"]))
    return _label_names(feature.get("feature"))


def class_names(labels: dict[str, tuple[str, ...]]) -> tuple[str, ...] | None:
    """Those of the only class column, or else of the one that is called "label"."""
    distinct = set(labels.values())
    return distinct.pop() if len(distinct) == 1 else labels.get("label", labels.get("labels"))
