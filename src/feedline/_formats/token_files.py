"""Where the tokens lie in the files of Megatron, llm.c and NumPy, and in files without a header."""

import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from feedline._core.positions import expand_runs, offsets_of
from feedline._core.structure import Array, Index
from feedline._formats.npy import read_header
from feedline._storage.cached_reads import local_copies
from feedline._storage.files import File
from feedline._storage.paths import resolve_paths
from feedline._storage.random_access import mapped
from feedline.errors import DataError, PlanError

_COPY_AGAIN = "Copy or download the file again."
_LLM_C: dict[tuple[int, int], np.dtype[Any]] = {
    (20240520, 1): np.dtype("<u2"),
    (20240801, 7): np.dtype("<u4"),
}
"""The dtype for each magic number and version."""
_LLM_C_HEADER_BYTES = 1024
_MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NOT_TOKENS = {
    _MEGATRON: "Megatron's index. Pass the .bin beside it",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
    struct.pack("<i", 20240522): "one of llm.c's files of evaluation records",
}
_BIN = re.compile(r"\.bin(\.(gz|bz2|xz|zst))?(?=$|\?|::)")


@dataclass(frozen=True)
class MegatronIndex:
    """An `.idx`: each sequence's length and offset in bytes, and each document's first sequence."""

    file: File
    dtype: np.dtype[Any]
    sequences: int
    documents: int

    @classmethod
    def of(cls, file: File) -> "MegatronIndex":
        (file,) = local_copies([file], compression=None)
        head = file.head(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\xff")
        magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(head)
        if (magic, version) != (_MEGATRON, 1) or code not in _MEGATRON_DTYPES or not bounds:
            raise DataError(
                f"{file.path} is not Megatron's index of integer tokens, in version 1: it starts "
                f"with {file.head(18)!r}.\n  To read the tokens without it, move it away and pass "
                "dtype= and length=."
            )
        needed = _MEGATRON_HEADER.size + 12 * sequences + 8 * bounds
        if file.size < needed:
            raise DataError(
                f"{file.path} is cut short: its header promises {needed:,} bytes, and it has "
                f"{file.size:,}.\n  {_COPY_AGAIN}"
            )
        return cls(file, np.dtype(_MEGATRON_DTYPES[code]), sequences, bounds - 1)

    def _tables(self, content: Array) -> tuple[Array, Array, Array]:
        first, count = _MEGATRON_HEADER.size, self.sequences
        return (
            np.ndarray(count, "<i4", content, first),
            np.ndarray(count, "<i8", content, first + 4 * count),
            np.ndarray(self.documents + 1, "<i8", content, first + 12 * count),
        )

    def tokens(self) -> int:
        """How many the `.bin` must hold."""
        with mapped(self.file) as content:
            sizes, offsets, bounds = self._tables(content)
            self._require((bounds[0], bounds[-1]) == (0, self.sequences))
            return int(offsets[-1]) // self.dtype.itemsize + int(sizes[-1]) if len(sizes) else 0

    def runs(self, documents: Index, tokens: int) -> tuple[Index, Index, Index]:
        """The start and size of their sequences, and each one's offset once those are joined."""
        with mapped(self.file) as content:
            sizes, offsets, bounds = self._tables(content)
            first, stop = bounds[documents], bounds[documents + 1]
            self._require(((first >= 0) & (first <= stop) & (stop <= self.sequences)).all())
            chosen = expand_runs(first, stop - first)
            starts, odd = np.divmod(offsets[chosen], self.dtype.itemsize)
            sizes = sizes[chosen].astype(np.int64)
        self._require(
            ((odd == 0) & (starts >= 0) & (sizes >= 0) & (starts <= tokens - sizes)).all()
        )
        return starts, sizes, offsets_of(sizes)[offsets_of(stop - first)]

    def _require(self, is_sound: Any) -> None:
        if not is_sound:
            raise DataError(
                f"{self.file.path} is damaged: its documents and sequences do not fit together.\n"
                f"  {_COPY_AGAIN}"
            )


@dataclass(frozen=True)
class TokenFile:
    """`count` tokens, from byte `start` of an unpacked file."""

    file: File
    start: int
    dtype: np.dtype[Any]
    count: int
    index: MegatronIndex | None


def index_beside(
    file: File, step: str, storage_options: Mapping[str, Any] | None
) -> MegatronIndex | None:
    path, is_bin = _BIN.subn(".idx", file.url or file.path, count=1)
    try:
        found = resolve_paths(path, step, storage_options=storage_options) if is_bin else ()
    except PlanError:
        return None
    return MegatronIndex.of(found[0]) if len(found) == 1 else None


def token_file(
    file: File,
    dtype: np.dtype[Any] | None,
    step: str,
    find_index: Callable[[], MegatronIndex | None],
) -> TokenFile:
    """What the header or the index says, held against the file's size and the given `dtype`."""
    head = file.head(32)
    for magic, what in _NOT_TOKENS.items():
        if head.startswith(magic):
            raise DataError(f"{file.path} is not a file of tokens: it is {what}.")
    magic_number, version, count = struct.unpack_from("<3I", head.ljust(12, b"\xff"))
    start, index, told_by = 0, None, "its header"
    if any(magic_number == known for known, _ in _LLM_C):
        if (found := _LLM_C.get((magic_number, version))) is None:
            raise DataError(f"{file.path} has llm.c's header, in the unknown version {version}.")
        start = _LLM_C_HEADER_BYTES
    elif head.startswith(MAGIC_PREFIX):
        array = read_header(file, None, None)
        if len(array.shape) != 1 or array.dtype.kind not in "iu":
            raise DataError(
                f"{file.path} is not one sequence of tokens: it holds {array.dtype} in the shape "
                f"{array.shape}.\n  Use fl.read_numpy."
            )
        start, found, count = array.start, array.dtype, array.shape[0]
    elif index := find_index():
        found, count, told_by = index.dtype, index.tokens(), index.file.path
    elif dtype is not None:  # A cut shows only if it falls within a token.
        found, count, told_by = dtype, -(-file.size // dtype.itemsize), "its last token"
    else:
        raise PlanError(
            f"{step} cannot tell the type of the tokens in {file.path}, which has no header and no "
            '.idx beside it.\n  Pass dtype=: "uint16" is usual for up to 65,536 tokens, as in '
            'GPT-2, and "uint32" for more.'
        )
    if dtype is not None and dtype != found:
        raise PlanError(
            f"{step} got dtype={dtype}, but {file.path} holds {found}, as {told_by} says.\n"
            "  Leave out dtype=."
        )
    if (needed := start + count * found.itemsize) != file.size:
        fault = "cut short" if file.size < needed else "too long"
        raise DataError(
            f"{file.path} is {fault}: {told_by} needs {needed:,} bytes, for {count:,} tokens of "
            f"{found}, and it has {file.size:,}.\n  {_COPY_AGAIN}"
        )
    return TokenFile(file, start, found, count, index)
