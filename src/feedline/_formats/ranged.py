"""The base of the indexed sources that read remote files by ranges.

`shuffle_chunks` asks for whole chunks, which are fetched and not kept. Any other step may ask for
any rows. A look at a few is served by ranges too. For more, small data is downloaded once, and
large data is read by ranges if the rows come in order.

A format whose records vary in size is scanned once, for an index of where each run of rows starts.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import closing, nullcontext, suppress
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from feedline._core.blocks import Block, Columns, claim_bytes, interleaved, joined
from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.digest import digest, sample_rows
from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.ragged import Ragged
from feedline._core.spec import Spec, spec_text
from feedline._core.stage import Run
from feedline._core.structure import Index
from feedline._formats.arrays import only_keys
from feedline._formats.file_stream import IndexedFiles, evenly_spread, rows_in_a_run
from feedline._formats.reader_arguments import is_large_download, refuse_large_download
from feedline._runtime.run import iteration_of
from feedline._storage.cached_reads import cached_columns
from feedline._storage.column_store import Store
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.compression import compression_of
from feedline._storage.files import File, Files, at_once
from feedline._storage.limits import memory_budget
from feedline._storage.random_access import by_file
from feedline._storage.ranges import Fetcher, Spool, is_concurrent
from feedline._storage.tasks import AT_ONCE, concurrently
from feedline.errors import DataError, PlanError

T = TypeVar("T")

SMALLEST_BY_RANGES = 1 << 20
_PROBED_FILES, _MOST_LOOKS = 4, 16
_LONGEST_STEP = 8
"""Rows of a look that lie so near, as in a random part of a split, are fetched as one run."""
_CHUNK_BYTES = 1 << 20
_LOOKED_AT, _LEAST_USED = 1 / 16, 1 / 8
"""The share of small data that is fetched before all is, and of a chunk that is worth fetching."""


class NotByRanges(Exception):
    """The files cannot be read from the middle, as compressed ones cannot."""


def check_plain(files: Files, compression: Callable[[File], str | None] = compression_of) -> None:
    """Raises `NotByRanges` for a compressed file. Before a scan, which would be in vain."""
    with closing(concurrently(compression, files, at_once(files, 4 * AT_ONCE))) as found:
        if any(found):
            raise NotByRanges


def offers_ranges(files: Files, streaming: bool | None) -> bool:
    """Whether to read them by ranges. A few are asked, so that a refusal shows at once."""
    remote = [file for file in files if not file.is_local]
    if streaming is not None or not remote:
        return False
    # Without a stamp, nothing would tell that an index is out of date.
    if not all(file.stamp and is_concurrent(file.filesystem) for file in remote):
        return False
    probed = [remote[number] for number in evenly_spread(len(remote), _PROBED_FILES)]
    return all(list(concurrently(_has_ranges, probed, len(probed))))


def _has_ranges(file: File) -> bool:
    return not file.size or Fetcher(file).has_ranges()


def best_source(
    reader: str,
    files: Files,
    streaming: bool | None,
    by_ranges: Callable[[], Node],
    at_hand: Callable[[], Node],
) -> Node:
    """`by_ranges()` where the files allow it. `at_hand()` reads local files, or downloads."""
    if files.size >= SMALLEST_BY_RANGES and offers_ranges(files, streaming):
        is_large = is_large_download(files)
        with suppress(NotByRanges), nullcontext() if is_large else _spool_of(files).recording():
            if (source := by_ranges()).length:
                return source
        _spool_of(files).clear()
    refuse_large_download(files, streaming, reader)
    return at_hand()


def _spool_of(files: Files) -> Spool:
    return next((file for file in files if not file.is_local), files[0]).spool


class _Once(Generic[T]):
    """A value that the first thread to ask makes, while the others wait."""

    def __init__(self) -> None:
        self.value: T | None = None
        self._locks: dict[int, threading.Lock] = {}

    def get(self, make: Callable[[], T]) -> T:
        # A lock for each process, as a fork may copy one that is held.
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self.value is None:
                self.value = make()
            return self.value


class _Recent:
    """The values that were made last: as many as fit a part of the memory budget, or two."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, tuple[int, _Once[Any]]] = {}

    def get(self, key: Hashable, size: int, make: Callable[[], T]) -> T:
        if (entry := self.entries.get(key)) is None:
            entry, room = self.entries.setdefault(key, (size, _Once())), memory_budget() // 4
            for age, (other, (held, _)) in enumerate(reversed(self.entries.copy().items())):
                if (room := room - held) < 0 and age >= 2:
                    self.entries.pop(other, None)
        value: T = entry[1].get(make)
        return value


class _Fetched:
    """What the plans that come from one call have fetched. It is not sent to other processes."""

    def __init__(self) -> None:
        self.download = _Once[Node]()
        self.chunks = _Recent()
        """Neighbouring blocks of `read` share them."""
        self.heads = _Recent()
        """By a file's number, what its format has made of its header or footer."""
        self.looks = 0
        self.share = 0.0
        """Of all chunks, by size."""

    def __reduce__(self) -> Any:
        return _Fetched, ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RangedFiles(IndexedFiles):
    """A subclass gives `rows_of`."""

    schema: Any
    """The spec of an element. If it is a dict, `narrowed` drops keys from it."""
    download: Callable[[], Node] | None = field(metadata={"affects_results": False})
    """Builds the source that has the same rows at hand."""
    fetched: _Fetched = field(default_factory=_Fetched, metadata={"affects_results": False})

    def rows_of(self, number: int, start: int, stop: int) -> Block:
        """These rows of a file, which are at least one, with the fields of `schema`."""
        raise NotImplementedError

    def at_hand(self, *, must: bool = False) -> Node | None:
        """The source of the downloaded rows, if they have been downloaded or `must` be."""
        source = self.fetched.download.value
        if source is None and must and self.download is not None:
            # In a context of its own, for the budget of the block that is being read does not hold.
            source = self.fetched.download.get(partial(Context().run, self.download))
            self.fetched.chunks.entries.clear()
            self._spool.clear()
        if source is not None and isinstance(self.schema, dict):
            return source.narrowed(frozenset(self.schema))
        return source

    @property
    def spec(self) -> Any:
        return self.schema

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        schema = only_keys(self.schema, keys)
        return None if schema is None else replace(self, schema=schema)

    def read_chunk(self, start: int, stop: int, run: Run) -> Block:
        if start < stop and self.at_hand() is None:
            if not iteration_of(run).only_looks:
                self._spool.clear()  # No download is likely to follow.
            return self.between(start, stop)
        return self.read(Positions.between(start, stop), run)

    def between(self, start: int, stop: int) -> Block:
        """These rows, which are at least one, by ranges."""
        first, last = self.locate(np.array([start, stop - 1]))[0]
        parts = []
        for number in range(first, last + 1):
            low, high = self.first_rows[number : number + 2].tolist()
            try:
                if low < high:
                    parts.append(self.rows_of(number, max(start, low) - low, min(stop, high) - low))
            finally:  # A local file may lie among remote ones. A change may be an error's cause.
                self.files[number].check_unchanged()
        return joined(parts)

    @cached_property
    def _spool(self) -> Spool:
        return _spool_of(self.files)

    @cached_property
    def _own_chunks(self) -> Chunks:
        return self.chunks(_CHUNK_BYTES)

    def read_spans(self, at: Positions, size: int, stride: int, run: Run) -> Block:
        if (source := self.at_hand()) is not None:
            return source.read_spans(at, size, stride, run)
        return super().read_spans(at, size, stride, run)

    def read(self, at: Positions, run: Run) -> Block:
        if (source := self.at_hand(must=not self.length)) is not None:
            return source.read(at, run)
        if iteration_of(run).only_looks and (block := self._looked_at(at.index)) is not None:
            return block
        chunks = self._own_chunks
        which = np.searchsorted(chunks.offsets, at.index if len(at) else [0], "right") - 1
        needed, ranks = np.unique(which, return_inverse=True)
        if (source := self.at_hand(must=self._needs_download(which, needed))) is not None:
            return source.read(at, run)
        claim_bytes(int(np.sum(chunks.sizes[which] // self._rows_in(which))))

        def taken(pair: tuple[int, Index]) -> Block:
            start, stop = chunks.offsets[pair[0] : pair[0] + 2].tolist()
            size, fetch = int(chunks.sizes[pair[0]]), partial(self.between, start, stop)
            block = self.fetched.chunks.get(self._key(pair[0]), size, fetch)
            return block.take((at.index[pair[1]] if len(at) else at.index) - start)

        fitting = memory_budget() // 4 // max(1, int(chunks.sizes[needed].max()))
        parts = concurrently(taken, by_file(which), min(AT_ONCE, len(needed), fitting))
        return interleaved(list(parts), ranks)

    def _looked_at(self, rows: Index) -> Block | None:
        """For `peek` and a spec: just these rows, unless looks are many or all over the data."""
        steps = np.diff(rows)
        runs = np.split(rows, np.flatnonzero((steps < 1) | (steps > _LONGEST_STEP)) + 1)
        self.fetched.looks += 1
        if not len(rows) or max(len(runs), self.fetched.looks) > _MOST_LOOKS:
            return None

        def fetched(run: Index) -> Block:
            return self.between(int(run[0]), int(run[-1]) + 1).take(run - run[0])

        return joined(list(concurrently(fetched, runs)))

    def _key(self, chunk: int) -> Hashable:
        return tuple(self.schema) if isinstance(self.schema, dict) else (), chunk

    def _rows_in(self, which: Index) -> Index:
        return self._own_chunks.offsets[which + 1] - self._own_chunks.offsets[which]

    def _needs_download(self, which: Index, needed: Index) -> bool:
        """`which` has the chunk of each row that is asked for, and `needed` each of them once."""
        if not is_large_download(self.files):
            sizes = self._own_chunks.sizes
            new = [n for n in needed.tolist() if self._key(n) not in self.fetched.chunks.entries]
            total = max(1, int(sizes.sum()))
            self.fetched.share += int(sizes[new].sum()) / total
            return self.fetched.share > max(_LOOKED_AT, _CHUNK_BYTES / total)
        is_in_order = np.count_nonzero(which[1:] < which[:-1]) <= 1  # A `repeat` starts again.
        is_sparse = len(which) < _LEAST_USED * self._rows_in(needed).sum()
        if len(needed) > 2 and is_sparse and not is_in_order:
            raise PlanError(
                f"{self.label} is asked for rows all over its {self.files.size / 1e9:,.1f} GB, as "
                "by shuffle, and each would cost a request.\n  Use shuffle_chunks(buffer_bytes) in "
                "place of shuffle. For a true shuffle, pass streaming=False to the reader, which "
                "downloads the files once, into the cache folder."
            )
        return False


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RangedColumns(RangedFiles):
    """One whose local twin is a `FileColumns`. A state of either fits the other."""

    def settings(self) -> dict[str, Any]:
        own = {"schema": spec_text(self.spec), "content": self._content}
        return {**self.files.listing, **self.options, **own}

    @cached_property
    def _content(self) -> Any:
        if (source := self.at_hand()) is not None:
            return source.settings()["content"]
        rows = sample_rows(sum(self.rows_per_file)).tolist()
        parts = concurrently(lambda n: self.between(n, n + 1), rows)
        sample = joined(list(parts))
        assert isinstance(sample, Columns)
        return digest(sample.data)


class RunWriter:
    """Is told where each record starts, file by file, and keeps the starts of the runs."""

    def __init__(self, files: Files, writer: ColumnWriter) -> None:
        self.files, self.writer = files, writer
        self.clear()

    def clear(self) -> None:
        """Forgets every record, for a scan that must start again."""
        self.rows: list[int] = []
        """Of each file that is finished."""
        self.writer.clear()
        self.writer.declare({"places": Spec((None, 2), "int64"), "head": Spec((), bytes)})
        self._start_file()

    def _start_file(self) -> None:
        self._places, self._count, self._step = [np.empty((0, 2), np.int64)], 0, 1
        self.stop: int | None = None
        """Where the last record ends, if not at the file's end."""
        self.head = b""
        """What else is needed to parse a run of this file."""

    def turn_to(self, number: int) -> None:
        """Finishes the files before this one."""
        while len(self.rows) < number:
            stop = self.files[len(self.rows)].size if self.stop is None else self.stop
            places = np.concatenate([*self._places, np.array([[stop, 0]], np.int64)])
            column = Ragged(places, np.array([0, len(places)], np.int64))
            self.writer.append({"places": column, "head": np.array([self.head], object)})
            self.rows.append(self._count)
            self._start_file()

    def add(self, number: int, offsets: Index, lines: Index | None = None) -> None:
        """The next records of a file."""
        self.turn_to(number)
        places = np.stack([offsets, np.zeros_like(offsets) if lines is None else lines], 1)
        self._places.append(places[-self._count % self._step :: self._step].astype(np.int64))
        self._count += len(offsets)
        step = rows_in_a_run(self._count, self.files[number].size)
        if step > self._step:
            self._places = [np.concatenate(self._places)[:: step // self._step].copy()]
            self._step = step

    def finish(self) -> list[int]:
        """Returns the number of rows in each file."""
        self.turn_to(len(self.files))
        return self.rows


def index_of_runs(
    files: Files,
    kind: str,
    options: Any,
    scan: Callable[[RunWriter], dict[str, Any]],
    compression: Callable[[File], str | None] = compression_of,
) -> Store:
    """From the cache folder, or by `scan`. Its metadata has what `scan` returns, and "rows"."""

    def fill(writer: ColumnWriter) -> dict[str, Any]:
        check_plain(files, compression)
        runs = RunWriter(files, writer)
        return {**scan(runs), "rows": runs.finish()}

    return cached_columns(files, kind, options, fill, keep=True)


@dataclass(frozen=True)
class Runs:
    """Consecutive runs of a file, as they were fetched."""

    file: File
    content: bytes
    first_row: int
    rows: int
    first_line: int

    def check_rows(self, found: int) -> None:
        if found != self.rows:
            raise DataError(
                f"{self.file.path} has {found:,} rows from row {self.first_row:,} on where its "
                f"index has {self.rows:,}.\n  Has it been rewritten with the same size and time? "
                "Then empty the cache folder."
            )


def fetch_runs(index: Store, file: File, number: int, start: int, stop: int) -> Runs:
    """Those that hold rows `start` to `stop` of a file, by the index of a `RunWriter`."""
    rows = index.metadata["rows"][number]
    step = rows_in_a_run(rows, file.size)
    first, last = start // step, -(-stop // step)
    places = index.columns["places"].take(np.array([number])).values
    (content,) = file.read_ranges([(int(places[first, 0]), int(places[last, 0]))])
    count = min(last * step, rows) - first * step
    return Runs(file, content, first * step, count, int(places[first, 1]))
