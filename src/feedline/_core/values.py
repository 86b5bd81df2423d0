"""Turns what users hand over into elements."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import UTC, date, datetime, timedelta
from importlib import import_module
from numbers import Number
from types import CoroutineType, GeneratorType, NoneType
from typing import Any, NoReturn

import numpy as np

from feedline._core.ragged import Ragged, trusted_ragged
from feedline._core.spec import Spec, describe, kind_of, shape_fits, spec_of
from feedline._core.structure import (
    Array,
    Path,
    StructureMismatch,
    WholeDict,
    WholeList,
    field_name,
    like,
    merge_leaves,
    render,
)

_SCALARS: dict[type, Any] = {int: np.int64, float: np.float64, bool: np.bool_}
_NUMBER_DTYPES = frozenset(
    map(np.dtype, "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])
)
NUMBERS = frozenset(dtype.type for dtype in _NUMBER_DTYPES) | {np.longlong, np.ulonglong}
"""The scalar types that stand for one dtype each."""
IMMUTABLE = NUMBERS | {str, bytes}
"""The types whose values are elements as they are."""
_PLAIN_ITEMS = IMMUTABLE | {np.ndarray}


class UnfitValue(Exception):
    """A value that does not fit where it is used. Its text is `reason`.

    It never reaches the user: whoever catches it adds the step and the source, and raises a
    `DataError` or a `PlanError`. `row` counts from the start of the values that the raiser was
    given, `field` is the value's path within its element, and `cure` is what would make it fit.
    """

    def __init__(
        self, reason: str, *, row: int = 0, field: Path = (), cure: str | None = None
    ) -> None:
        super().__init__(reason)
        self.reason, self.row, self.field, self.cure = reason, row, field, cure


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` with another library's class, which is never imported for the purpose."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def is_missing(value: Any) -> bool:
    """Whether an object marks a gap: None, NaN, or the NA and NaT of pandas."""
    if isinstance(value, (float, np.floating)):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def with_none_for_gaps(array: Array) -> Array:
    """A copy of an object array, in which None is the only mark of a gap."""
    values = (None if is_missing(value) else value for value in array.flat)
    return np.fromiter(values, object, array.size).reshape(array.shape)


def numpy_time(value: Any) -> Any:
    """A date, time or duration of Python or pandas as NumPy's, in UTC if it has a zone."""
    if hasattr(value, "to_numpy"):  # Those of pandas may count nanoseconds.
        return value.to_numpy()
    if isinstance(value, datetime) and value.utcoffset() is not None:
        value = value.astimezone(UTC).replace(tzinfo=None)
    is_duration = isinstance(value, (timedelta, np.timedelta64))
    return np.timedelta64(value) if is_duration else np.datetime64(value)


def own(value: Any) -> Any:
    """An element with the content of `value`, that shares no array with it."""
    # This runs for every row of a user's function, so the usual kinds come first, by exact type.
    kind = type(value)
    if kind is np.ndarray:
        return value.copy() if value.ndim and value.dtype in _NUMBER_DTYPES else _own_array(value)
    if kind in IMMUTABLE:
        return value
    if kind is tuple and value:
        return tuple(map(own, value))
    if kind is dict and value:
        return {key: own(item) for key, item in value.items()}
    if kind is list:
        return _own_array(as_array(value))
    if kind in _SCALARS:
        try:
            return _SCALARS[kind](value)
        except OverflowError:
            raise UnfitValue(f"{value} does not fit int64; make it np.uint64, or text") from None
    if isinstance(value, tuple):
        if not value:
            raise UnfitValue("an empty tuple has no fields")
        return like(value, [own(item) for item in value])
    if isinstance(value, np.generic):
        if isinstance(value, np.void):  # A structured scalar is a view of its array.
            return value.copy()
        return value.item() if isinstance(value, (str, bytes)) else value
    if value is None or isinstance(value, (str, bytes)):
        return value
    if kind is WholeDict or kind is WholeList:
        return deepcopy(value)
    if isinstance(value, Mapping):
        if not value:
            raise UnfitValue("an empty dict has no fields")
        return {key: own(item) for key, item in value.items()}
    if isinstance(value, Ragged):
        return trusted_ragged(own(value.values), value.offsets.copy())
    if isinstance(value, (bytearray, memoryview)):
        return bytes(value)
    if is_sparse(value):
        return _own_array(value.toarray())
    if is_instance(value, "pyarrow", "Scalar"):
        items = getattr(value, "values", None)  # Those of a list.
        column = sys.modules["pyarrow"].repeat(value, 1)
        return own(as_array(column)[0] if items is None else items)
    if isinstance(value, (list, range, int, float, complex)) or is_array_like(value):
        return _own_array(as_array(value))
    if kind is GeneratorType:
        raise UnfitValue("it is a generator; return a tuple of fields, or a list for one array")
    if kind is CoroutineType:
        raise UnfitValue("it is a coroutine, which nothing awaits; return asyncio.run(...) of it")
    return value  # Such as a path: it travels as it is, and batches into an object array.


def is_array_like(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def _own_array(array: Array) -> Any:
    copy = plain(array) if needs_conversion(array.dtype) else array.copy()
    return copy if copy.ndim else copy[()]


def needs_conversion(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "UST" or not dtype.isnative


def plain(array: Array) -> Array:
    """The array in native byte order, with text as objects."""
    if not needs_conversion(array.dtype):
        return array
    if hasattr(array.dtype, "na_object"):
        return with_none_for_gaps(array.astype(object))
    is_text = array.dtype.kind in "UST"
    return array.astype(object if is_text else array.dtype.newbyteorder("="), order="C")


def as_array(value: Any, *, long_integers_as_objects: bool = False) -> Array:
    """`np.asarray`, without the conversions that it makes in silence.

    Integers that no dtype holds beside the other values are refused, or else given as objects.
    """
    if isinstance(value, (list, tuple)):
        array = _from_list(value)
    elif is_instance(value, "torch", "Tensor"):
        return _from_tensor(value)
    elif is_instance(value, "datasets", "Column"):
        array = _from_list(value := list(value[:]))
    else:
        array = _from_array_like(value)
    if array.dtype != np.float64 or isinstance(value, (np.ndarray, float)):
        return array
    if (rounded := _first_rounded(value, array)) is None:
        return array
    exact = with_none_for_gaps(np.array(_python_values(value), object))
    if all(isinstance(item, (int, np.integer)) and item >= 0 for item in exact.flat):
        return exact.astype(np.uint64) if exact.max() < 2**64 else _refuse_rounding(value, rounded)
    return exact if long_integers_as_objects else _refuse_rounding(value, rounded)


def _from_tensor(tensor: Any) -> Array:
    if tensor.device.type != "cpu":
        raise UnfitValue(f"the tensor is on {tensor.device}; move it with .cpu()")
    try:
        return np.asarray(tensor.numpy(force=True))
    except (TypeError, RuntimeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
    # NumPy gets bfloat16 and the floats of one byte from ml_dtypes, under the same names.
    with suppress(ImportError, AttributeError, TypeError, RuntimeError):
        dtype = getattr(import_module("ml_dtypes"), str(tensor.dtype).removeprefix("torch."))
        bits = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
        return np.asarray(tensor.detach().view(bits).numpy().view(dtype))
    cure = ".dequantize()" if tensor.is_quantized else ".to_dense().float()"
    raise UnfitValue(f"NumPy cannot hold this tensor ({reason}); convert it with {cure}")


def _from_array_like(value: Any) -> Array:
    try:
        array = np.asanyarray(_without_codes(value) if hasattr(value, "to_pylist") else value)
    except Exception as error:
        if not hasattr(value, "to_pylist") and not type(value).__module__.startswith("polars."):
            raise
        cause = f"NumPy cannot hold this {type(value).__name__} ({error})"
        raise UnfitValue(f"{cause}; cast it to a plainer type, or use fl.from_table") from None
    if array.dtype == object and hasattr(value, "isna") and getattr(value, "dtype", "O") != "O":
        return with_none_for_gaps(array)
    # NumPy's and astropy's masked arrays. A mask of records has a flag for each field.
    mask = getattr(array, "mask", None) if hasattr(type(array), "mask") else None
    if mask is not None and np.ascontiguousarray(mask).view(bool).any():
        raise UnfitValue(
            "its masked entries would pass for data; fill them with np.ma.filled(array[:], value)"
        )
    return np.asarray(array)


def _without_codes(value: Any) -> Any:
    """On its way to NumPy, a null in Arrow's categories may turn into one of them."""
    if hasattr(value, "schema"):
        return value.from_arrays(list(map(_without_codes, value.columns)), value.schema.names)
    is_coded = is_instance(getattr(value, "type", None), "pyarrow", "DictionaryType")
    return value.cast(value.type.value_type) if is_coded else value


def _from_list(items: Sequence[Any]) -> Array:
    if items and isinstance(items[0], (str, bytes)):
        return _text_array(items)
    first: Any = items
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    # Within a list, NumPy would take a masked array or a tensor for plain data, and a mapping
    # that is no dict for its keys.
    is_misread = is_array_like(first) or (isinstance(first, Mapping) and type(first) is not dict)
    if is_misread and not _PLAIN_ITEMS.issuperset(map(type, items)):
        items = list(map(_as_item, items))
    try:
        array = np.asarray(items)
    except ValueError:
        raise UnfitValue(_uneven(items)) from None
    if array.dtype.kind in "mM":
        _check_times(items, array)
    return _text_array(items) if array.dtype.kind in "US" else array


def _check_times(items: Sequence[Any], array: Array) -> None:
    """NumPy takes the finest unit among them, in which a far time wraps round."""
    for item, joined in zip(items, array, strict=True):
        dtype = getattr(item, "dtype", array.dtype)
        if dtype != array.dtype and not np.array_equal(joined.astype(dtype), item, equal_nan=True):
            raise UnfitValue(f"{array.dtype} cannot hold {item}; give all its times one unit")


def _as_item(item: Any) -> Any:
    if isinstance(item, Mapping):
        return dict(item)
    has_items = isinstance(item, (list, tuple)) or is_array_like(item)
    return as_array(item) if has_items and not isinstance(item, np.generic) else item


def _python_values(value: Any) -> Any:
    """The rows of a list, a column or a table as Python's own values. None for anything else."""
    if isinstance(value, (list, tuple, range)):
        return value
    if is_instance(value, "pandas", "DataFrame"):
        return value.astype(object).to_numpy().tolist()
    if is_instance(value, "polars", "DataFrame"):
        return value.rows()
    if hasattr(value, "to_pylist"):
        rows = value.to_pylist()
    else:
        rows = value.tolist() if hasattr(value, "isna") else getattr(value, "to_list", list)()
    return [list(row.values()) if isinstance(row, dict) else row for row in rows]


def _first_rounded(value: Any, array: Array) -> int | None:
    """A long integer becomes a float beside a gap, a fraction, or an integer beyond int64."""
    if getattr(value, "dtype", None) is array.dtype or not array.ndim:
        return None
    large = np.abs(array) >= 2**53
    if not large.any() or not (rows := _python_values(value)):
        return None
    suspects = np.flatnonzero(large.reshape(len(array), -1).any(axis=1)).tolist()
    return next((n for i in suspects for n in _integers_in(rows[i]) if float(n) != n), None)


def _integers_in(value: Any) -> Iterator[int]:
    if isinstance(value, (int, np.integer)):
        yield int(value)
    elif isinstance(value, np.ndarray):
        yield from value.reshape(-1).tolist() if value.dtype.kind in "iu" else ()
    elif isinstance(value, (list, tuple, range)) or hasattr(value, "to_list"):
        for item in _python_values(value):
            yield from _integers_in(item)


def _refuse_rounding(value: Any, number: int) -> NoReturn:
    if isinstance(value, list):
        raise UnfitValue(
            f"a list is one array, and as float64 this one would round {number}; "
            "pass np.array(values, dtype)"
        )
    raise UnfitValue(
        f"as one array of float64, this {type(value).__name__} would round {number}; give that "
        "column a field of its own with its gaps filled, make it text, or cast it to float"
    )


def _text_array(items: Sequence[Any]) -> Array:
    # Fixed-width NumPy text would turn numbers into words and cut trailing zero bytes.
    array = np.array(items, dtype=object)
    if all(issubclass(kind, (str, bytes, NoneType)) for kind in set(map(type, array.flat))):
        return array
    array = with_none_for_gaps(array)
    for item in array.flat:
        if item is not None and not isinstance(item, (str, bytes)):
            raise UnfitValue(
                f"a list is one array, and this one mixes text with {type(item).__name__}; "
                "use a tuple or a dict for separate fields"
            )
    return array


def _uneven(items: Sequence[Any]) -> str:
    sizes = [
        getattr(item, "shape", (len(item),) if hasattr(item, "__len__") else ()) for item in items
    ]
    odd = next((i for i, size in enumerate(sizes) if size != sizes[0]), None)
    detail = "its items differ in shape further in"
    if odd is not None:
        detail = f"item 0 has shape {tuple(sizes[0])} and item {odd} has {tuple(sizes[odd])}"
    return (
        f"a list is one array, but {detail}; use a tuple or a dict for separate fields, "
        "and fl.from_sequence for rows of different lengths"
    )


def conform(element: Any, specs: Any) -> Any:
    """The element in its declared dtypes. Raises `UnfitValue` where that would change a value."""
    if _fits_exactly(element, specs):
        return element
    try:
        return merge_leaves(lambda path, pair: _conform_leaf(path, *pair), [element, specs])
    except StructureMismatch:
        raise UnfitValue(f"it is {describe(element)}, but spec= says {render(specs)}") from None


def _fits_exactly(element: Any, specs: Any) -> bool:
    """A quick look for the usual case: numbers of just the declared dtypes and shapes."""
    kind = type(element)
    if type(specs) is Spec:
        is_numeric = kind in NUMBERS or (kind is np.ndarray and element.dtype in _NUMBER_DTYPES)
        return is_numeric and element.dtype == specs.dtype and element.shape == specs.shape
    if kind is tuple and type(specs) is tuple and len(element) == len(specs):
        return all(map(_fits_exactly, element, specs))
    if kind is dict and type(specs) is dict and list(element) == list(specs):
        return all(map(_fits_exactly, element.values(), specs.values()))
    return False


def _conform_leaf(path: Path, value: Any, spec: Spec) -> Any:
    if type(value) is np.ndarray and value.shape[-1:] == (0,):
        # An empty list has no items that could show its further axes.
        value = value.reshape(*value.shape, *(size or 0 for size in spec.shape[value.ndim :]))
    found = spec_of(value)
    fits = shape_fits(found.shape, spec)
    if fits and found.dtype == spec.dtype:
        if None in (found.holds, spec.holds) or found.holds is spec.holds:
            return None if spec.holds and is_missing(value) else value
    elif fits and spec.holds and is_missing(value):
        return None
    elif fits and (cast := _cast(value, spec.dtype)) is not None:
        return cast
    raise UnfitValue(f"{field_name(path)} is {found}, which does not fit the {spec} of spec=")


def _cast(value: Any, dtype: np.dtype[Any]) -> Any:
    """The same numbers or times in `dtype`, rounded only to floats; else None."""
    if isinstance(value, Ragged):
        values = _cast(value.values, dtype)
        return None if values is None else trusted_ragged(values, value.offsets)
    if not isinstance(value, (np.ndarray, np.generic)):
        return _cast_object(value, dtype)
    if value.size == 0:
        return np.empty(value.shape, dtype)
    have, want = kind_of(value.dtype), kind_of(dtype)
    if have == "O":
        items = [_cast_object(item, dtype) for item in value.flat]
        fit = all(item is not None for item in items)
        return np.array(items, dtype).reshape(value.shape) if fit else None
    if want == "O" and have == "f" and np.isnan(value).all():
        return np.full(value.shape, None)
    if not ((have in "biuf" and want in "biufc") or (have == want and have in "cmM")):
        return None
    try:
        with np.errstate(all="ignore"):
            cast = value.astype(dtype)
    except OverflowError:
        return None
    if want in "mM":
        kept = (cast.astype(value.dtype) == value) | np.isnat(value)
    else:
        kept = np.isfinite(cast) == np.isfinite(value) if want in "fc" else cast == value
    return cast if np.all(kept) else None


def _cast_object(value: Any, dtype: np.dtype[Any]) -> Any:
    """For a gap, a decimal or a date, which are objects until a spec says what they are."""
    kind = kind_of(dtype)
    if is_missing(value):
        return np.array("NaT" if kind in "mM" else np.nan, dtype)[()] if kind in "fcmM" else None
    if isinstance(value, (date, timedelta, np.datetime64, np.timedelta64)):
        return _cast(numpy_time(value), dtype)
    if not isinstance(value, (Number, np.bool_)) or isinstance(value, complex):
        return None
    number: Any = value
    try:
        if kind in "fc" or int(number) != number:
            return _cast(np.float64(number), dtype) if kind in "fc" else None
        return _cast(np.uint64(int(number)) if number > 0 else np.int64(int(number)), dtype)
    except (OverflowError, ValueError):
        return None
