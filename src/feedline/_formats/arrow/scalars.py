"""A flat Arrow array in the dtype of a `Spec`. No value changes, but for rounded fractions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.spec import Spec
from feedline._core.structure import Array
from feedline._formats.arrow import layouts
from feedline._formats.arrow.census import natural_dtype
from feedline._formats.arrow.layouts import ArrowArray, ArrowType


class UnfitCell(Exception):
    """Value number `position` is `what`. `cure` is a dtype that would hold it, as source text."""

    def __init__(
        self, position: int, what: str, cure: str | None = None, may_round: bool = False
    ) -> None:
        super().__init__(position, what, cure)
        self.position, self.what, self.cure, self.may_round = position, what, cure, may_round


def scalars(array: ArrowArray, spec: Spec) -> Array:
    """Writable values in memory of their own. Raises `UnfitCell`."""
    dtype = spec.dtype
    if array.null_count and dtype.kind in "biu":
        raise UnfitCell(int(layouts.missing_mask(array).argmax()), "missing", '"float64"')
    if array.null_count == len(array):
        return np.full(len(array), _missing_value(dtype), dtype)
    natural = natural_dtype(array.type)
    if natural is None:
        raise first_value(array)
    if dtype.hasobject:
        return _objects(array, spec.holds or (bytes if natural.kind == "S" else str))
    if natural.kind == "U" or pa.types.is_decimal(array.type):
        array = _parsed(array, dtype)
        natural = natural_dtype(array.type) or natural
    if natural.kind in "mM" and dtype.kind == natural.kind:
        return _times(array, natural, dtype)
    if natural.kind in "biuf" and dtype.kind in "biuf":
        return _numbers(array, dtype)
    raise first_value(array)


def first_value(array: ArrowArray) -> UnfitCell:
    """The complaint about an array whose type is wrong, at its first value."""
    return _unfit(array, int(layouts.missing_mask(array).argmin()))


def _unfit(array: ArrowArray, position: int, cure: str | None = None) -> UnfitCell:
    try:
        value = array[position].as_py()
        shown = repr(value) if isinstance(value, (str, bytes)) else str(value)
    except (ValueError, OverflowError):
        shown = f"a value of type {array.type}"
    return UnfitCell(position, shown if len(shown) <= 60 else shown[:57] + "...", cure)


def _missing_value(dtype: np.dtype[Any]) -> Any:
    return {"O": None, "m": "NaT", "M": "NaT", "f": np.nan}.get(dtype.kind, 0)


def _objects(array: ArrowArray, holds: type) -> Array:
    if holds is bytes and not (layouts.is_text(array.type) or layouts.is_binary(array.type)):
        raise first_value(array)
    array = _cast(array, pa.large_binary() if holds is bytes else pa.large_string(), "bytes")
    try:
        return np.array(array.to_numpy(zero_copy_only=False), dtype=object)
    except (pa.ArrowException, UnicodeDecodeError):
        position = _first_failure(array, lambda part: part.to_numpy(zero_copy_only=False))
        raise UnfitCell(position, "not UTF-8", "bytes") from None


def _parsed(array: ArrowArray, dtype: np.dtype[Any]) -> ArrowArray:
    """Text or decimals as numbers or times. Arrow rounds a decimal best by way of its digits."""
    is_decimal = pa.types.is_decimal(array.type)
    if dtype.kind in "iu" or (is_decimal and array.type.scale <= 0):
        return _cast(array, pa.uint64() if dtype.kind == "u" else pa.int64(), "str")
    text = array.cast(pa.large_string())
    if dtype.kind == "M" and not is_decimal:
        unit = np.datetime_data(dtype)[0]
        # An offset is applied, so that times are in UTC, as those of a Parquet file are.
        zoned = pc.any(pc.match_substring_regex(text, r"[T ]\d.*(Z|[+-]\d\d(:?\d\d)?)$")).as_py()
        # Arrow refuses more decimals than the unit has, even if they are zeros.
        text = pc.replace_substring_regex(text, r"(:\d\d)(?:\.0+|(\.\d*[1-9])0+)(\D|$)", r"\1\2\3")
        unit = unit if unit in ("ms", "us", "ns") else "s"
        return _cast(text, pa.timestamp(unit, "UTC" if zoned else None), "str")
    parsed = _cast(text, pa.bool_() if dtype.kind == "b" else pa.float64(), "str")
    if is_decimal and dtype == np.float64:
        _check_whole_decimals(array, parsed.to_numpy(zero_copy_only=False))
    return parsed


def _check_whole_decimals(array: ArrowArray, floats: Array) -> None:
    """Some databases export every number, a long key too, with a fraction of zeros."""
    for position in np.flatnonzero(np.abs(floats) >= 2**53).tolist():
        value = array[position].as_py()
        if value == int(value) != int(floats[position]):
            fits = not array.null_count and abs(value) < 2**63
            cure = '"int64"' if fits else "str"
            raise UnfitCell(position, str(int(value)), cure, may_round=True)


def _cast(array: ArrowArray, kind: ArrowType, cure: str) -> ArrowArray:
    try:
        return array.cast(kind)
    except pa.ArrowNotImplementedError:
        raise first_value(array) from None
    except pa.ArrowInvalid:
        raise _unfit(array, _first_failure(array, lambda part: part.cast(kind)), cure) from None


def _first_failure(array: ArrowArray, attempt: Callable[[ArrowArray], Any]) -> int:
    """Arrow does not say which value it refused, so halve the array until one is left."""
    low, high = 0, len(array)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            attempt(array.slice(low, middle - low))
            low = middle
        except (pa.ArrowException, UnicodeDecodeError):
            high = middle
    return low


def _times(array: ArrowArray, natural: np.dtype[Any], dtype: np.dtype[Any]) -> Array:
    ticks = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()).cast(pa.int64())
    values = ticks.fill_null(np.iinfo(np.int64).min).to_numpy().view(natural)
    if dtype == natural:
        return np.array(values)
    try:
        cast: Array = values.astype(dtype)
        changed = cast.astype(natural).view(np.int64) != values.view(np.int64)
    except OverflowError:
        changed = np.abs(values.view(np.int64)) == np.abs(values.view(np.int64)).max()
    if changed.any():
        raise _unfit(array, int(changed.argmax()), f'"{natural}"')
    return cast


def _numbers(array: ArrowArray, dtype: np.dtype[Any]) -> Array:
    filled = array
    if array.null_count and not pa.types.is_floating(array.type):
        filled = array.fill_null(False if pa.types.is_boolean(array.type) else 0)
    values = filled.to_numpy(zero_copy_only=False)
    with np.errstate(all="ignore"):
        cast: Array = values.astype(dtype)
        changed = None if values.dtype == dtype else _changed(values, cast)
    if changed is not None and changed.any():
        whole = values.dtype.kind in "iu" and dtype == np.float64
        raise _unfit(array, int(changed.argmax()), "str" if whole else f'"{values.dtype}"')
    if filled is not array:
        cast[layouts.missing_mask(array)] = np.nan
    return cast


def _changed(values: Array, cast: Array) -> Array:
    if values.dtype.kind == cast.dtype.kind == "f":
        return np.isinf(cast) & ~np.isinf(values)
    changed: Array = (cast.astype(values.dtype) != values) | ((cast < 0) != (values < 0))
    floats, whole = (cast, values) if cast.dtype.kind == "f" else (values, cast)
    if floats.dtype.kind == "f" and whole.dtype.kind in "iu":
        # Some processors saturate, so that a number just out of range would come back the same.
        changed |= floats.astype(np.float64) >= float(np.iinfo(whole.dtype).max + 1)
    return changed
