"""`read_numpy`: `.npy` and `.npz` files, without pickle."""

import io
import re
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

from numpy.lib.format import MAGIC_PREFIX, read_array_header_2_0

from feedline._core.origin import here
from feedline._dataset import Dataset
from feedline._formats.array_files import RawArray, array_dataset
from feedline._formats.reader_arguments import checked_columns
from feedline._storage.column_store import named_dtype
from feedline._storage.compression import compression_of, open_unpacked
from feedline._storage.file_names import is_litter
from feedline._storage.files import File, listed
from feedline._storage.paths import Paths, resolve_paths
from feedline.errors import DataError, PlanError

_LONGEST_HEADER = 1 << 18
# Real raw bytes have no byte order. Two of these descriptions fit only one type each.
_EXTENSION = re.compile(rb"'descr': '(<V\d+|<f1)'")
_EXTENSIONS = {"<V2": "bfloat16", "<f1": "float8_e5m2"}


def read_numpy(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    raw_dtype: Any = None,
    streaming: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The rows of `.npy` files, which are memory-mapped; or a dict per row of `.npz` files.

    `columns` names the arrays to take from an `.npz`, which must be equally long. Several files
    are read one after another. `streaming=True` reads them in order, with no copy in the cache
    folder. `storage_options` go to fsspec. Arrays of Python objects are refused: loading them
    could run code. `raw_dtype` names a type that NumPy saved as raw bytes, such as "int4".

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/data.npz", x=[1, 2], y=[3, 4], names=["a"])
    ...     fl.read_numpy(folder, columns=["x", "y"]).to_numpy()
    {'x': array([1, 2]), 'y': array([3, 4])}
    """
    step = here("read_numpy")
    names = checked_columns(columns, "read_numpy")
    files = resolve_paths(paths, step, kind="numpy", storage_options=storage_options)
    return array_dataset(
        "read_numpy", files, streaming, partial(_arrays_in, names, raw_dtype, step)
    )


def _arrays_in(names: tuple[str, ...] | None, raw_dtype: Any, step: str, file: File) -> Any:
    compression = compression_of(file)
    if compression != "zip":
        if names is not None:
            raise PlanError(f"{step} got columns=, but {file.path} is not an .npz of several.")
        return _typed(_with_rows(read_header(file, compression, None)), raw_dtype, step)
    found = arrays_in_archive(file)
    shapes = listed([f"{name} {array.shape}" for name, array in found.items()], 20)
    for name in names or ():
        if name not in found:
            raise PlanError(f"{step} found no array {name!r} in {file.path}, which has {shapes}.")
    chosen = {name: found[name] for name in names or found}
    if len({array.shape[:1] for array in chosen.values()}) > 1:
        raise PlanError(
            f"{step} needs equally long arrays, and {file.path} has {shapes}.\n"
            f"  Choose some, as in columns={equally_long(chosen)[0]!r}."
        )
    return {name: _typed(_with_rows(array), raw_dtype, step) for name, array in chosen.items()}


def equally_long(arrays: Mapping[str, RawArray]) -> list[list[str]]:
    """The names of the arrays that have rows, grouped by length, the longest first."""
    lengths = sorted({array.shape[:1] for array in arrays.values()} - {()}, reverse=True)
    return [[name for name, a in arrays.items() if a.shape[:1] == length] for length in lengths]


def arrays_in_archive(file: File) -> dict[str, RawArray]:
    import zipfile

    found = {}
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            for info in archive.infolist():
                if not info.filename.endswith(".npy") or is_litter(info.filename):
                    continue
                array = read_header(file, "zip", info.filename)
                if info.compress_type == zipfile.ZIP_STORED:
                    # The local header's name and extra field may differ from the directory's.
                    stream.seek(info.header_offset + 26)
                    start = info.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                    array = replace(array, member_span=(start, info.compress_size))
                found[info.filename.removesuffix(".npy")] = array
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
        raise DataError(
            f"{file.path} is cut short or damaged: its {file.size:,} bytes are not a whole zip "
            f"archive ({error}).\n  Copy or download the file again."
        ) from None
    if not found:
        raise DataError(f"{file.path} is a zip archive with no .npy file in it.")
    return found


def _with_rows(array: RawArray) -> RawArray:
    if array.dtype.hasobject:
        raise DataError(
            f"{array.where} holds pickled Python objects, and loading those could run code.\n"
            "  If you trust it: fl.from_sequence(np.load(path, allow_pickle=True))."
        )
    if not array.shape:
        raise DataError(f"{array.where} holds a single value, with no rows.")
    return array


def _typed(array: RawArray, raw_dtype: Any, step: str) -> RawArray:
    """With the dtype that `np.save` left out of the header, as it does for those of ml_dtypes."""
    if array.dtype.kind != "V" or array.dtype.names:
        return array
    if raw_dtype is None and array.extension is None:
        return array
    wanted = _EXTENSIONS.get(array.extension or "") if raw_dtype is None else raw_dtype
    with suppress(TypeError, ValueError):
        dtype = named_dtype(wanted)
        if wanted is not None and dtype.itemsize == array.dtype.itemsize and not dtype.hasobject:
            return replace(array, dtype=dtype)
    raise PlanError(
        f"{step} cannot read the values of {array.where}{f' as {wanted}' * (wanted is not None)}: "
        f"NumPy saved them as {array.dtype.itemsize} raw byte(s) each, without their type.\n"
        '  Name it, as in raw_dtype="float8_e4m3fn", which needs the package ml_dtypes. '
        f'raw_dtype="V{array.dtype.itemsize}" gives the bytes.'
    )


def read_header(file: File, compression: str | None, member: str | None) -> RawArray:
    where = file.path if member is None else f"{member} in {file.path}"
    with open_unpacked(file, compression=compression, member=member) as stream:
        magic = stream.read(8)
        if not magic.startswith(MAGIC_PREFIX):
            found = f"starts with {magic!r}" if magic else "is empty"
            raise DataError(
                f"{where} is not a NumPy file: it {found}, not {MAGIC_PREFIX!r}.\n"
                "  `feedline inspect` tells a file's format."
            )
        try:
            shape, by_column, dtype, extension = _parsed(stream, magic)
        except DataError:
            raise
        except Exception as error:  # NumPy lets its tokenizer's errors through.
            raise DataError(f"The header of {where} is cut short or damaged: {error}.") from None
        by_column = by_column and sum(size > 1 for size in shape) > 1
        return RawArray(
            file, compression, stream.tell(), dtype, shape, by_column, member, extension=extension
        )


def _parsed(stream: BinaryIO, magic: bytes) -> tuple[Any, ...]:
    version = tuple(magic[6:])
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its version is {version}")
    size = int.from_bytes(stream.read(2 if version == (1, 0) else 4), "little")
    if size > _LONGEST_HEADER or len(text := stream.read(size)) < size:
        raise ValueError(f"it claims to have {size:,} bytes")
    if version == (3, 0):  # As 2.0, but in UTF-8, and NumPy has no public reader of it.
        text = text.decode().encode("ascii", "backslashreplace")
    if extension := _EXTENSION.search(text):
        text = text.replace(b"'<f1'", b"'|V1'")
    framed = io.BytesIO(struct.pack("<I", len(text)) + text)
    shape, by_column, dtype = read_array_header_2_0(framed, max_header_size=len(text))
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    return shape, by_column, dtype, extension and extension[1].decode()
