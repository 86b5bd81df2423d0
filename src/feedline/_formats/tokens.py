"""`read_tokens`: the files of Megatron, llm.c and NumPy, and files without a header."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from numpy.typing import DTypeLike

from feedline._core.arguments import flag, whole_number
from feedline._core.blocks import Block, Columns, claim_bytes, claim_files, interleaved
from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.origin import here
from feedline._core.positions import Positions, expand_runs, offsets_of
from feedline._core.ragged import Column, trusted_ragged
from feedline._core.row_mapping import Cover, Footprint, Series
from feedline._core.spec import Spec
from feedline._core.stage import Run
from feedline._core.structure import Array, Index
from feedline._dataset import Dataset
from feedline._formats.array_files import read_header
from feedline._formats.file_stream import IndexedFiles
from feedline._formats.ranged import RangedFiles, best_source, check_plain
from feedline._storage.cached_reads import local_copies
from feedline._storage.column_store import InMemory
from feedline._storage.compression import compression_of
from feedline._storage.file_names import is_packed
from feedline._storage.files import File, Files, at_once, broken_file
from feedline._storage.paths import Paths, resolve_paths
from feedline._storage.random_access import by_file, mapped
from feedline._storage.tasks import AT_ONCE, concurrently
from feedline.errors import DataError, PlanError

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
    b"PK\x03\x04": "a zip archive, as from torch.save or np.savez. Save the tokens with np.save",
    b"\x80\x02\x8a\nl\xfc\x9cF": "a pickle from torch.save. Save the tokens with np.save",
    b"PAR1\x15": "a Parquet file. Use fl.read_parquet",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file. Pass its dataset to fl.from_arrays",
}
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1f]")
_JUDGED_BYTES, _LEAST_DISTINCT = 4096, 16
_IGNORED_LABEL = -100
_BIN = re.compile(r"\.bin(\.(gz|bz2|xz|zst))?(?=$|\?|::)")


def read_tokens(
    paths: Paths,
    *,
    dtype: DTypeLike | None = None,
    length: int | None = None,
    step: int | None = None,
    streaming: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Arrays of tokens, from files that are mapped or read by ranges, and never loaded.

    It reads Megatron's `.bin` with the `.idx` beside it, llm.c's files, what `np.save` writes, and
    bare tokens as nanoGPT and OLMo write them, which need `dtype`.

    With `length`, rows are runs of that many tokens, which start `step` apart: by default end to
    end. No run spans two files. Without it, rows are the documents that Megatron's index lists.

    `streaming=False` downloads remote files once. `storage_options` go to the file system.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.arange(7, dtype="uint16").tofile(path := f"{folder}/train.bin")
    ...     fl.read_tokens(path, dtype="uint16", length=3, step=2).to_numpy().tolist()
    [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
    """
    where = here("read_tokens")
    if length is None and step is not None:
        raise PlanError(f"{where} got step=, which is the distance between runs.\n  Add length=.")
    if streaming is not None and flag(streaming, "streaming", "read_tokens"):
        raise PlanError(
            f"{where} makes no stream: it maps local files, and reads remote ones by ranges.\n"
            "  Leave out streaming=, or pass False to download the files once."
        )
    if length is not None:
        length = whole_number(length, "length", "read_tokens")
        step = length if step is None else whole_number(step, "step", "read_tokens")
    given = None if dtype is None else _integer_dtype(dtype, where)
    files = resolve_paths(paths, where, kind="tokens", storage_options=storage_options)
    arguments = partial(_arguments, files, given, length, step or 1, where, storage_options)
    at_hand = partial(_at_hand, files, arguments)  # No closure, which could not be pickled.

    def by_ranges() -> RemoteTokens:
        check_plain(files, _compression)
        return RemoteTokens(**arguments(files), schema=None, download=at_hand)

    return Dataset(best_source("read_tokens", files, streaming, by_ranges, at_hand))


def _arguments(
    files: Files,
    dtype: np.dtype[Any] | None,
    length: int | None,
    step: int,
    where: str,
    storage_options: Mapping[str, Any] | None,
    readable: Files,
) -> dict[str, Any]:
    """Those of a source that reads `readable`, which are `files` or their copies."""

    def layout(pair: tuple[File, File]) -> TokenFile:
        find_index = partial(_index_beside, pair[0], where, storage_options)
        return _token_file(pair[1], dtype, where, find_index)

    parts = list(concurrently(layout, zip(files, readable, strict=True), at_once(files, AT_ONCE)))
    rows = _count_rows(parts, length, step, where)
    shape = {"parts": parts, "size": length, "step": step}
    return {"reader": "read_tokens", "files": files, "rows_per_file": rows, **shape}


def _at_hand(files: Files, arguments: Callable[[Files], dict[str, Any]]) -> MappedTokens:
    return MappedTokens(**arguments(local_copies(files, compression=_compression)))


def _integer_dtype(dtype: Any, where: str) -> np.dtype[Any]:
    try:
        found: np.dtype[Any] = np.dtype(dtype)
    except TypeError:
        found = np.dtype(object)
    if found.kind not in "iu":
        raise PlanError(f'{where} needs dtype to be of integers, such as "uint16", not {dtype!r}.')
    return found


def _compression(file: File) -> str | None:
    """Bare tokens may start with any bytes, so the name must say that they are compressed."""
    return compression_of(file) if is_packed(file.name) else None


@dataclass(frozen=True)
class MegatronIndex:
    """An `.idx`: each sequence's length and offset in bytes, and each document's first sequence."""

    file: File
    dtype: np.dtype[Any]
    sequences: int
    documents: int

    @classmethod
    def of(cls, file: File) -> MegatronIndex:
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
            raise broken_file(
                f"{file.path} is cut short: its header promises {needed:,} bytes, and it has "
                f"{file.size:,}"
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
            raise broken_file(
                f"{self.file.path} is damaged: its documents and sequences do not fit together"
            )


@dataclass(frozen=True)
class TokenFile:
    """`count` tokens, from byte `start` of an unpacked file."""

    file: File
    start: int
    dtype: np.dtype[Any]
    count: int
    index: MegatronIndex | None


def _index_beside(
    file: File, step: str, storage_options: Mapping[str, Any] | None
) -> MegatronIndex | None:
    path, is_bin = _BIN.subn(".idx", file.url or file.path, count=1)
    try:
        found = resolve_paths(path, step, storage_options=storage_options) if is_bin else ()
    except PlanError:
        return None
    return MegatronIndex.of(found[0]) if len(found) == 1 else None


def _token_file(
    file: File,
    dtype: np.dtype[Any] | None,
    step: str,
    find_index: Callable[[], MegatronIndex | None],
) -> TokenFile:
    """What the header or the index says, held against the file's size and the given `dtype`."""
    head = file.head(_JUDGED_BYTES)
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
        _check_bare(file, head, dtype, step)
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
        raise broken_file(
            f"{file.path} is {fault}: {told_by} needs {needed:,} bytes, for {count:,} tokens of "
            f"{found}, and it has {file.size:,}"
        )
    return TokenFile(file, start, found, count, index)


def _check_bare(file: File, head: bytes, dtype: np.dtype[Any], step: str) -> None:
    """Any bytes pass for bare tokens, so this refuses those that plainly are something else."""
    tokens = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    if len(np.unique(tokens)) < _LEAST_DISTINCT:
        return
    # The head may end within a character.
    is_utf8 = "\ufffd" not in head.decode(errors="replace")[:-1]
    if dtype.itemsize > 1 and is_utf8 and not _CONTROL_BYTE.search(head):
        raise DataError(
            f"{file.path} is not a file of tokens: it is text, which starts with {head[:20]!r}.\n"
            '  Tokenise it first. To take each byte for a token, pass dtype="uint8".'
        )
    if tokens.min() < _IGNORED_LABEL:
        sign, likely = f"it has tokens such as {tokens.min()}", f"uint{8 * dtype.itemsize}"
    elif dtype.itemsize < 8 and set(tokens[1::2].tolist()) <= {0, 1, 2, 3}:  # High halves.
        sign, likely = "every second token is 0, or nearly", f"uint{16 * dtype.itemsize}"
    else:
        return
    raise PlanError(
        f"{step} got dtype={dtype}, and read that way {file.path} makes no sense: {sign}.\n"
        f'  Pass the dtype that it was written in, perhaps "{likely}". If {dtype} is right, save '
        "the tokens with np.save, which records it."
    )


def _count_rows(parts: list[TokenFile], length: int | None, step: int, where: str) -> list[int]:
    for part in parts:
        if part.dtype != parts[0].dtype:
            raise DataError(
                f"The tokens of {part.file.path} are {part.dtype}, and those of "
                f"{parts[0].file.path} are {parts[0].dtype}.\n  Are they from one tokeniser?"
            )
        if length is None and part.index is None:
            raise PlanError(
                f"{where} cannot tell where the documents of {part.file.path} start, for no .idx "
                "lies beside it.\n  Pass length= to read runs of that many tokens."
            )
    if length is None:
        return [part.index.documents for part in parts if part.index]
    if (most := max(part.count for part in parts)) < length:
        raise PlanError(
            f"{where} gives no run of length={length:,}: its longest file has {most:,} tokens."
        )
    return [max(0, (part.count - length) // step + 1) for part in parts]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _OfTokens(IndexedFiles):
    """What the sources of local and of remote tokens have in common."""

    parts: Sequence[TokenFile]
    size: int | None
    """Of a run. None where rows are documents."""
    step: int

    def arguments(self) -> str:
        runs = [f"length={self.size}"] + [f"step={self.step}"] * (self.step != self.size)
        return ", ".join([self.files.arguments(), *(runs if self.size else [])])

    def notes(self) -> list[str]:
        if self.size is None:
            return super().notes()
        pairs = zip(self.parts, self.rows_per_file, strict=True)
        left = sum(p.count - (n and (n - 1) * self.step + self.size) for p, n in pairs)
        note = f"Leaves out {left:,} tokens that fill no run at the end of a file."
        return super().notes() + [note] * bool(left)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "distance between runs": self.size and self.step}

    @property
    def identity(self) -> Hashable:
        return super().identity, self.size, self.step

    @cached_property
    def spec(self) -> Spec:
        return Spec((self.size,), self.parts[0].dtype)

    def chunks(self, size: int) -> Chunks:
        chunks = []
        for part, rows in zip(self.parts, self.rows_per_file, strict=True):
            tokens = max(self.size or 0, part.count // max(1, rows))
            chunks.append(Chunks.even(rows, tokens * part.dtype.itemsize, size))
        return Chunks.joined(chunks)

    @property
    def series(self) -> Series:
        """Runs that overlap are windows, which a split must keep apart."""
        if self.size is None or self.step >= self.size:
            return Series()
        return Series(footprints=(Footprint(self.label, self._cover, True, False),))

    def _cover(self, index: Index) -> Cover:
        number, within = self.locate(index)
        counts = np.array([part.count for part in self.parts], np.int64)
        first = offsets_of(counts)[number] + within * self.step
        return Cover(first, first + (self.size or 1) - 1, np.zeros_like(first))

    def _runs(self, part: TokenFile, rows: Index) -> tuple[Index, Index, Index | None]:
        """The start and size of each run of tokens, and for documents the rows' offsets."""
        if self.size is not None:
            return rows * self.step, np.full(len(rows), self.size, np.int64), None
        assert part.index is not None
        return part.index.runs(rows, part.count)

    def _column(self, tokens: Array, starts: Index, sizes: Index, offsets: Index | None) -> Column:
        if offsets is not None:
            return trusted_ragged(InMemory(tokens).runs(starts, sizes), offsets)
        claim_bytes(int(sizes.sum()) * tokens.itemsize)
        return InMemory(tokens).spans(starts, self.size or 0, 1)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MappedTokens(_OfTokens):
    """Reads rows from files that are mapped into memory."""

    def read(self, at: Positions, run: Run) -> Block:
        if len(self.parts) == 1 or not len(at):
            return self._rows(max(self.parts, key=lambda part: part.count), at.index)
        numbers, within = self.locate(at.index)
        blocks = [self._rows(self.parts[n], within[chosen]) for n, chosen in by_file(numbers)]
        claim_files(len(blocks))
        return interleaved(blocks, np.unique(numbers, return_inverse=True)[1])

    def _rows(self, part: TokenFile, rows: Index) -> Block:
        runs = self._runs(part, rows)
        with mapped(part.file) as content:
            tokens = np.ndarray(part.count, part.dtype, content, part.start)
            return Columns(self._column(tokens, *runs), len(rows))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RemoteTokens(_OfTokens, RangedFiles):
    """Reads rows by ranges."""

    def rows_of(self, number: int, start: int, stop: int) -> Block:
        part = self.parts[number]
        starts, sizes, offsets = self._runs(part, np.arange(start, stop, dtype=np.int64))
        low, high = int(starts.min(initial=part.count)), int((starts + sizes).max(initial=0))
        width = part.dtype.itemsize
        (content,) = part.file.read_ranges([(part.start + low * width, part.start + high * width)])
        tokens = np.frombuffer(content, part.dtype)
        return Columns(self._column(tokens, starts - low, sizes, offsets), stop - start)
