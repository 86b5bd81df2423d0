"""Copies chosen rows and columns, runs of rows or bytes, and lists of arrays into new arrays."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, countOf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline._kernels import backend
from feedline._kernels.memory import allocate

Array = NDArray[Any]
Index = NDArray[np.int64]
Buffer = NDArray[np.uint8]
Keep = Callable[[Any, Callable[[Any], Any], frozenset[type]], Any]

_KNOWS_LAYOUT = np.__version__.partition(".")[0] in ("1", "2")
_TRAITS: list[Callable[[Any], Any]] = [type, attrgetter("dtype"), attrgetter("shape")]
# Rows that the twin of `gather_columns` gathers and transposes at once, in the processor's cache.
_BYTES_AT_ONCE = 512 << 10


def gather(source: Array, rows: Index) -> Array:
    """`source[rows]`, C-contiguous. Reads only those rows, whatever the source's strides."""
    return gather_each([source], rows)[0]


def gather_each(sources: Sequence[Array], rows: Index) -> list[Array]:
    """`gather` of each source. One native call copies them all, and waits for the GIL once."""
    results, dense, outs = [], [], []
    for source in sources:
        if native_reads_arrays() and _has_dense_rows(source):
            dense.append(np.asarray(source))
            outs.append(allocate((len(rows), *source.shape[1:]), source.dtype))
            results.append(outs[-1])
        else:
            results.append(_gathered(source, rows))
    if dense:
        backend.native.gather(tuple(dense), rows, tuple(outs))
    return results


def _gathered(source: Array, rows: Index) -> Array:
    _check_rows(rows, len(source))
    if len(rows) == 0 or not _has_dense_rows(source):
        return np.ascontiguousarray(source[rows])
    shape = (len(rows), *source.shape[1:])
    if source.flags.c_contiguous and source.flags.aligned:
        return source.take(rows, 0, allocate(shape, source.dtype), "clip")
    # `take` would first copy all of a strided source. As one opaque item, a row is one memcpy.
    row_bytes = source.reshape(len(source), -1).view(np.uint8)
    items = row_bytes.view(np.dtype((np.void, row_bytes.shape[1])))[:, 0]
    return items[rows].view(source.dtype).reshape(shape)


def _has_dense_rows(source: Array) -> bool:
    is_dense = source.flags.c_contiguous or source[:1].flags.c_contiguous
    return is_dense and source.nbytes > 0 and not source.dtype.hasobject


def _check_rows(rows: NDArray[np.int64], count: int) -> None:
    if len(rows) and rows.view(np.uint64).max() >= count:
        raise IndexError("a row lies outside the source")


def stack_columns(columns: Sequence[Array], out: Array) -> None:
    """`np.stack(columns, 1, out)`, for flat arrays of one dtype of up to 8 bytes."""
    if backend.native is None or any(column.dtype != out.dtype for column in columns):
        np.stack(columns, 1, out, casting="no")
    else:
        backend.native.stack_columns([_bits(np.ascontiguousarray(c)) for c in columns], _bits(out))


def gather_columns(matrix: Array, rows: Index, positions: Sequence[int]) -> Array:
    """`matrix[rows][:, positions].T`, C-contiguous, for a dtype of up to 8 bytes."""
    out = allocate((len(positions), len(rows)), matrix.dtype)
    if backend.native is not None:
        backend.native.gather_columns(_bits(matrix), rows, positions, _bits(out))
        return out
    step = max(16, _BYTES_AT_ONCE // (matrix.shape[1] * matrix.itemsize))
    chosen = slice(None) if list(positions) == list(range(matrix.shape[1])) else positions
    for start in range(0, len(rows), step):
        out[:, start : start + step] = gather(matrix, rows[start : start + step]).T[chosen]
    return out


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def pad_runs(
    values: Array, starts: Index, sizes: Index, widths: Index, fill: Array, *, left: bool = False
) -> Array:
    """Slots of `widths` rows, one after another. Slot `i` holds `sizes[i]` rows from `starts[i]`.

    The rest of a slot, after the rows or `left` of them, is `fill`: one item of the values' dtype.
    """
    if not len(starts) == len(sizes) == len(widths):
        raise ValueError("each start needs one size and one width")
    if len(widths) and widths.min() < 0:
        raise IndexError("a run lies outside the values or its slot")
    out = allocate((int(widths.sum()), *values.shape[1:]), values.dtype)
    if backend.native is not None and out.nbytes and not values.dtype.hasobject:
        row_bytes = out.nbytes // len(out)
        source, item = _bytes(values), _bytes(fill.astype(values.dtype, copy=False))
        backend.native.pad_runs(source, row_bytes, starts, sizes, widths, item, left, _bytes(out))
        return out
    if ((starts < 0) | (sizes < 0) | (sizes > widths) | (sizes > len(values) - starts)).any():
        raise IndexError("a run lies outside the values or its slot")
    counts = np.stack([widths - sizes, sizes] if left else [sizes, widths - sizes], axis=1)
    is_value = np.repeat(np.tile([not left, left], len(sizes)), counts.reshape(-1))
    out[...] = fill
    out[is_value] = _runs(values, starts, sizes)
    return out


def take_runs(values: Array, starts: Index, sizes: Index) -> Array:
    """A copy of `sizes[i]` rows from each of `starts`, one run after another."""
    if backend.native is not None and values.flags.c_contiguous and not values.dtype.hasobject:
        return pad_runs(values, starts, sizes, sizes, np.zeros((), values.dtype))
    shifts = starts - (np.cumsum(sizes) - sizes)
    return gather(values, np.repeat(shifts, sizes) + np.arange(sizes.sum()))


def _bytes(array: Array) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _runs(values: Array, starts: Index, sizes: Index) -> Array:
    total = int(sizes.sum())
    shifts = starts - (np.cumsum(sizes) - sizes)
    if total and (shifts == shifts[0]).all():
        return values[shifts[0] : shifts[0] + total]
    chosen: Array = values.take(np.repeat(shifts, sizes) + np.arange(total), axis=0)
    return chosen


class Scattered(NamedTuple):
    """Buffers that count as one, so that a block may draw on many files without a copy."""

    parts: Sequence[Buffer]
    bases: Sequence[int]
    """The position of each part's first byte. They rise."""


Memory = Buffer | Scattered


def scattered(buffer: Memory) -> Scattered:
    return buffer if isinstance(buffer, Scattered) else Scattered([buffer], [0])


def join_spans(buffer: Memory, starts: Index, sizes: Index) -> Buffer:
    """The spans, one after another, in new memory."""
    if backend.native is None:
        return np.frombuffer(bytearray().join(views(buffer, starts, sizes)), np.uint8)
    joined: Buffer = backend.native.join_spans(scattered(buffer), starts, sizes)
    return joined


def spans_as_bytes(buffer: Memory, starts: Index, sizes: Index) -> list[bytes]:
    if backend.native is None:
        return list(map(bytes, views(buffer, starts, sizes)))
    values: list[bytes] = backend.native.spans_as_bytes(scattered(buffer), starts, sizes)
    return values


def views(buffer: Memory, starts: Index, sizes: Index) -> Iterator[memoryview]:
    if len(starts) != len(sizes):
        raise ValueError("each start needs one size")
    parts, bases = scattered(buffer)
    which = np.searchsorted(bases, starts, "right") - 1
    # A start before the first base picks the last entries, which hold nothing.
    within = starts - np.array([*bases, 0], np.int64)[which]
    room = np.array([*map(len, parts), -1], np.int64)[which]
    if ((which < 0) | (sizes < 0) | (sizes > room - within)).any():
        raise IndexError("a span lies outside the buffer")
    chosen = map([part.data for part in parts].__getitem__, which.tolist())
    cut: Callable[[memoryview, slice], memoryview] = memoryview.__getitem__
    return map(cut, chosen, map(slice, within.tolist(), (within + sizes).tolist()))


def native_reads_arrays() -> bool:
    """Some kernels read an array's C structure, which is the same in NumPy 1 and 2."""
    return _KNOWS_LAYOUT and backend.native is not None


def keeper() -> Keep:
    """Gives `keep(value, copy, immutable)`, which is `copy(value)` without the needless copies.

    A value of an `immutable` type needs none. Nor does an array to which nobody else has a
    reference, so pass the result of a call directly: a variable would be one.
    """
    return backend.native.kept if native_reads_arrays() else _kept


def _kept(value: Any, copy: Callable[[Any], Any], immutable: frozenset[type]) -> Any:
    return value if type(value) in immutable else copy(value)


def stack_numbers(rows: Sequence[Any]) -> NDArray[Any] | None:
    """NumPy numbers or arrays as one array. None unless all have one type, dtype and shape."""
    first, count = rows[0], len(rows)
    if native_reads_arrays():
        out = np.empty((count, *first.shape), first.dtype)
        if backend.native.stack_into(rows, out):
            return out
    for trait in _TRAITS if type(first) is np.ndarray else _TRAITS[:1]:
        if countOf(map(trait, rows), trait(first)) != count:
            return None
    return np.array(rows, first.dtype)


def join_listed(items: Sequence[Any], rows: Index, model: Array) -> tuple[Array, Index] | None:
    """`items[row]` for each row, joined along the first axis, and the offset of each.

    None unless each is a plain array with the dtype and the later axes of `model`.
    """
    offsets = np.zeros(len(rows) + 1, np.int64)
    if not native_reads_arrays():
        return _joined(items, rows, model, offsets)

    def make(count: int) -> Array:
        return allocate((count, *model.shape[1:]), model.dtype)

    values = backend.native.join_listed(items, rows, model, model.itemsize, make, offsets)
    return None if values is None else (values, offsets)


def _joined(
    items: Sequence[Any], rows: Index, model: Array, offsets: Index
) -> tuple[Array, Index] | None:
    if len(rows) == 0 or rows.min() < 0 or rows.max() >= len(items):
        return None
    chosen = list(map(items.__getitem__, rows.tolist()))
    if set(map(type, chosen)) != {np.ndarray}:
        return None
    try:
        np.cumsum(np.fromiter(map(len, chosen), np.int64, len(chosen)), out=offsets[1:])
        out = allocate((int(offsets[-1]), *model.shape[1:]), model.dtype)
        # It refuses any other dtype, rank or later axis.
        return np.concatenate(chosen, out=out, casting="no"), offsets
    except (TypeError, ValueError):
        return None
