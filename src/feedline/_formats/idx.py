"""`read_idx`: the format of MNIST and its kin."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline._core.origin import here
from feedline._dataset import Dataset
from feedline._formats.array_files import RawArray, array_dataset
from feedline._storage.compression import compression_of, unpacked_head
from feedline._storage.files import File
from feedline._storage.paths import Paths, resolve_paths
from feedline.errors import DataError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_AXES = 31


def read_idx(
    paths: Paths,
    *,
    streaming: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The rows of IDX files, plain or compressed, in the dtype that they were written in.

    Images and labels lie in separate files: `fl.zip(fl.read_idx(images), fl.read_idx(labels))`.
    Several files are read one after another. `streaming=True` reads them in order, with no copy
    in the cache folder. `storage_options` go to fsspec.
    """
    files = resolve_paths(paths, here("read_idx"), kind="idx", storage_options=storage_options)
    return array_dataset("read_idx", files, streaming, _array_in)


def is_idx(head: bytes) -> bool:
    return (
        len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _DTYPES and 0 < head[3] <= _MOST_AXES
    )


def _array_in(file: File) -> RawArray:
    compression = compression_of(file)
    head = unpacked_head(file, compression, 4 + 4 * _MOST_AXES)
    if not is_idx(head):
        found = f"starts with {head[:8]!r}" if head else "is empty"
        raise DataError(
            f"{file.path} is not an IDX file: it {found}, where two zero bytes, a type and a "
            "number of axes are needed.\n  `feedline inspect` tells a file's format."
        )
    start = 4 + 4 * head[3]
    if len(head) < start:
        raise DataError(
            f"{file.path} is cut short: its header needs {start} bytes, and it has {len(head)}.\n"
            "  Copy or download the file again."
        )
    shape = struct.unpack_from(f">{head[3]}I", head, 4)
    return RawArray(file, compression, start, np.dtype(_DTYPES[head[2]]), shape)
