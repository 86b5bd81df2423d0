"""Arrow tables as our columns, in a given spec. No value changes, but for rounded fractions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.positions import offsets_of
from feedline._core.ragged import Column, Ragged, join_columns, trusted_ragged
from feedline._core.spec import Spec
from feedline._core.structure import Array, Path, field_name, map_fields
from feedline._core.values import UnfitValue
from feedline._formats.arrow import layouts
from feedline._formats.arrow.layouts import ArrowArray, ArrowTable, ArrowType, natural_dtype
from feedline._formats.file_stream import Damage, Piece
from feedline._storage.column_store import PackedText
from feedline.errors import DataError

Locate = Callable[[int], str]
"""Names a row of a table, for messages."""
_MISSING = {"O": None, "m": "NaT", "M": "NaT", "f": np.nan}


def to_columns(table: ArrowTable, spec: dict[str, Any]) -> Any:
    """The spec's structure with a column at each leaf, in writable memory of its own.

    A field that the table lacks is missing in every row. Raises `UnfitValue`: see `naming_rows`.
    """
    columns = layouts.columns_of(table)
    data = {}
    for name, wanted in spec.items():
        column = columns[name] if name in columns else pa.nulls(table.num_rows)
        data[name] = map_fields(partial(to_column, column, name, wanted), wanted)
    return data


def to_column(column: ArrowArray, name: str, wanted: Any, within: Path, leaf: Spec) -> Column:
    """One leaf of the field `name`, whose whole spec is `wanted`."""
    parts, start = [], 0
    for chunk in layouts.chunks_of(column):
        try:
            parts.append(_column(chunk, within, leaf.shape, leaf))
        except UnfitValue as unfit:
            cure = "Mend the data, or give that field another type with types="
            if unfit.cure is not None:
                types = types_text(name, wanted, {within: unfit.cure})
                cure = f"To read it as it is, pass types={types}"
            kind = layouts.decoded(chunk).type if wanted == Spec((), np.float64) else pa.null()
            if pa.types.is_decimal(kind) and kind.scale > 0:  # `as_asked` lets them be rounded.
                cure += f', or to round it, types={{{name!r}: "float64"}}'
            unfit.row, unfit.field = start + unfit.row, (name, *within)
            unfit.cure = f"which {leaf} cannot hold.\n  {cure}"
            raise
        start += len(chunk)
    return parts[0] if len(parts) == 1 else join_columns(parts)


@contextmanager
def naming_rows(locate: Locate) -> Iterator[None]:
    """Turns the `UnfitValue` of a table's conversion or check into the user's `DataError`."""
    try:
        yield
    except UnfitValue as unfit:
        raise _data_error(unfit, locate(unfit.row)) from None


def _data_error(unfit: UnfitValue, where: str) -> DataError:
    return DataError(f"{field_name(unfit.field)} is {unfit.reason} in {where}, {unfit.cure}.")


def fitting_pieces(
    table: ArrowTable,
    convert: Callable[[ArrowTable], Any],
    locate: Locate,
    token_at: Callable[[int], Any],
) -> Iterator[Piece | Damage]:
    """Runs of converted rows, and `Damage` for each row that is unfit."""
    pending: list[tuple[int, int] | Damage] = [(0, table.num_rows)]
    while pending:
        if isinstance(item := pending.pop(), Damage):
            yield item
            continue
        start, stop = item
        if start == stop:
            continue
        try:
            data = convert(table.slice(start, stop - start))
        except UnfitValue as unfit:
            # Halving what is left keeps the work small when many rows are unfit.
            bad = start + unfit.row
            middle = (bad + 1 + stop) // 2
            damage = Damage(_data_error(unfit, locate(bad)))
            pending += [(middle, stop), (bad + 1, middle), damage, (start, bad)]
        else:
            yield Piece(data, token_at(start))


def storable(table: ArrowTable, spec: dict[str, Any]) -> dict[str, Any]:
    """As `to_columns`, for a `ColumnWriter`, which takes views, and text without Python objects."""
    columns = layouts.columns_of(table)
    viewed = {name: _viewed(columns.get(name), wanted) for name, wanted in spec.items()}
    rest = to_columns(table, {k: v for k, v in spec.items() if viewed[k] is None})
    return {name: rest[name] if view is None else view for name, view in viewed.items()}


def _viewed(column: ArrowArray, spec: Any) -> Array | PackedText | None:
    """The column over Arrow's own memory, if it needs no conversion."""
    if not isinstance(spec, Spec) or spec.shape or column is None:
        return None
    array, *more = layouts.chunks_of(column)
    if more or not len(array):
        return None
    if spec.holds is not None:
        return _packed(layouts.decoded(array), spec.holds)
    return array.to_numpy() if is_as_numpy(array, spec) else None


def is_as_numpy(array: ArrowArray, spec: Spec) -> bool:
    """Whether its memory is a NumPy array of these single numbers."""
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
    is_whole = is_number and not array.null_count and not spec.shape
    return is_whole and natural_dtype(array.type) == spec.dtype


def _packed(array: ArrowArray, holds: type) -> PackedText | None:
    if not (layouts.is_text if holds is str else layouts.is_binary)(array.type):
        return None
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return None  # The conversion names the row.
    array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
    content = np.frombuffer(data or b"", np.uint8)
    return PackedText(content, bounds, holds, layouts.missing_mask(array))


def types_text(name: str, wanted: Any, dtypes: dict[Path, str]) -> str:
    """Source text for `types=` with other dtypes at some leaves. A struct must list them all."""

    def text(spec: Any, path: Path) -> str:
        if isinstance(spec, dict):
            return "{" + ", ".join(f"{k!r}: {text(v, (*path, k))}" for k, v in spec.items()) + "}"
        return f"fl.Spec({spec.shape}, {dtypes[path]})" if path in dtypes else f"fl.{spec!r}"

    return f"{{{name!r}: {text(wanted, ())}}}"


def as_asked(column: ArrowArray, given: Any) -> ArrowArray:
    """A column whose type was given. Decimals that are asked for as floats may be rounded."""
    is_float = isinstance(given, Spec) and given.dtype.kind == "f"
    is_rounded = is_float and pa.types.is_decimal(column.type)
    return column.cast(pa.large_string()) if is_rounded else column


def _column(array: ArrowArray, within: Path, shape: tuple[int | None, ...], spec: Spec) -> Column:
    """One leaf of `array`: `within` leads through its structs, and `shape` through its lists."""
    if not within and not shape and spec.holds and pa.types.is_dictionary(array.type):
        with suppress(UnfitValue):  # Below, it is raised with its row.
            return _shared_objects(array, spec)
    is_counted = layouts.is_period(array.type) and spec.dtype.kind in "iuf"
    array = array.storage if is_counted else layouts.decoded(array)
    if array.null_count == len(array):
        array, within = pa.nulls(len(array)), ()
    if within and pa.types.is_struct(array.type):
        known = array.type.get_field_index(within[0])
        child = pc.struct_field(array, [known]) if known >= 0 else pa.nulls(len(array))
        return _column(child, within[1:], shape, spec)
    if shape and (layouts.is_list(array.type) or pa.types.is_null(array.type)):
        return _lists(array, within, shape, spec)
    if within or shape:
        raise first_value(array)
    return scalars(array, spec)


def _shared_objects(array: ArrowArray, spec: Spec) -> Array:
    """Equal codes give one Python object, so a repeated text takes its memory once."""
    used = array.indices.dictionary_encode()
    values = layouts.decoded(layouts.takeable(array.dictionary).take(used.dictionary))
    objects: Array = np.append(scalars(values, spec), np.full(1, None))
    codes: Array = used.indices.fill_null(-1).to_numpy()
    return objects[codes]


def _lists(array: ArrowArray, within: Path, shape: tuple[int | None, ...], spec: Spec) -> Column:
    size, count = shape[0], len(array)
    if pa.types.is_null(array.type):
        lengths, items = np.zeros(count, np.int64), pa.nulls(0)
    else:
        lengths, items = layouts.list_lengths(array), array.flatten()
    if size is not None:
        missing = layouts.missing_mask(array)
        if (odd := (lengths != size) & ~missing).any():
            row = int(odd.argmax())
            raise UnfitValue(f"a list of {lengths[row]:,} values", row=row)
        if missing.any():
            gaps = np.repeat(missing, size)
            items = layouts.takeable(items).take(pa.array(np.cumsum(~gaps) - 1, mask=gaps))
            lengths = np.full(count, size, np.int64)
    offsets = offsets_of(lengths)
    try:
        values = _column(items, within, shape[1:], spec)
    except UnfitValue as unfit:
        unfit.row = int(np.searchsorted(offsets, unfit.row, side="right")) - 1
        raise
    if size is None or isinstance(values, Ragged):
        return trusted_ragged(values, offsets)
    return values.reshape(count, size, *values.shape[1:])


def scalars(array: ArrowArray, spec: Spec) -> Array:
    """A flat array in the dtype of `spec`, in writable memory of its own.

    Raises `UnfitValue`, whose reason is the value, and whose cure is a dtype as source text.
    """
    dtype = spec.dtype
    if array.null_count and dtype.kind in "biu":
        raise UnfitValue("missing", row=int(layouts.missing_mask(array).argmax()), cure='"float64"')
    if array.null_count == len(array):
        return np.full(len(array), _MISSING.get(dtype.kind, 0), dtype)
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


def first_value(array: ArrowArray) -> UnfitValue:
    """The complaint about an array whose type is wrong, at its first value."""
    return _unfit(array, int(layouts.missing_mask(array).argmin()))


def _unfit(array: ArrowArray, position: int, cure: str | None = None) -> UnfitValue:
    try:
        value = array[position].as_py()
        shown = repr(value) if isinstance(value, (str, bytes)) else str(value)
    except (ValueError, OverflowError):
        shown = f"a value of type {array.type}"
    return UnfitValue(shown if len(shown) <= 60 else shown[:57] + "...", row=position, cure=cure)


def _objects(array: ArrowArray, holds: type) -> Array:
    if holds is bytes and not (layouts.is_text(array.type) or layouts.is_binary(array.type)):
        raise first_value(array)
    array = _cast(array, pa.large_binary() if holds is bytes else pa.large_string(), "bytes")
    try:
        return np.array(array.to_numpy(zero_copy_only=False), dtype=object)
    except (pa.ArrowException, UnicodeDecodeError):
        position = _first_failure(array, lambda part: part.to_numpy(zero_copy_only=False))
        raise UnfitValue("not UTF-8", row=position, cure="bytes") from None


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
            raise UnfitValue(str(int(value)), row=position, cure=cure)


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
