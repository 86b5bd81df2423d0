"""Runs of records: the units of a remote file's index, and of every file's chunks.

How many rows a run has follows from the file's size and its number of rows alone. So a local file
has the same chunks as its remote copy, without an index. docs/formats.md defines both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from feedline._core.chunks import Chunks
from feedline._core.ragged import Ragged
from feedline._core.spec import Spec
from feedline._core.structure import Index, leaves
from feedline._storage.cached_reads import cached_columns
from feedline._storage.column_store import Store, dtype_from_json, dtype_to_json
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.compression import compression_of
from feedline._storage.files import File, Files, at_once
from feedline._storage.tasks import AT_ONCE, concurrently
from feedline.errors import DataError

_SMALLEST_RUN, _LARGEST_RUN, _RUNS_IN_A_FILE = 16 << 10, 512 << 10, 2048
BYTES_PER_OBJECT = 64


class NotByRanges(Exception):
    """The files cannot be read from the middle, as compressed ones cannot."""


def check_plain(files: Files, compression: Callable[[File], str | None] = compression_of) -> None:
    """Raises `NotByRanges` for a compressed file. Before a scan, which would be in vain."""
    with closing(concurrently(compression, files, at_once(files, 4 * AT_ONCE))) as found:
        if any(found):
            raise NotByRanges


def rows_in_a_run(rows: int, file_size: int) -> int:
    """The least power of two that leaves a run its due bytes, on average."""
    run_bytes = min(max(file_size // _RUNS_IN_A_FILE, _SMALLEST_RUN), _LARGEST_RUN)
    most_runs = max(1, file_size // run_bytes)
    return 1 << (max(rows - 1, 0) // most_runs).bit_length()


def row_width(spec: Any) -> int:
    """The least that a row takes in memory."""
    return sum(
        math.prod(size or 1 for size in leaf.shape)
        * (BYTES_PER_OBJECT if leaf.holds else leaf.dtype.itemsize)
        for leaf in leaves(spec)
    )


def chunks_of_runs(rows: Sequence[int], file_sizes: Sequence[int], spec: Any, size: int) -> Chunks:
    """In each file, as many whole runs as fit `size` bytes."""
    width, parts = row_width(spec), []
    for count, file_size in zip(rows, file_sizes, strict=True):
        row_bytes = max(width, file_size // max(1, count))
        parts.append(Chunks.even(count, row_bytes, size, rows_in_a_run(count, file_size)))
    return Chunks.joined(parts)


cached_index = partial(cached_columns, keep=True)


class RunWriter:
    """Is told where each record starts, file by file, and keeps the starts of the runs."""

    def __init__(self, files: Files, writer: ColumnWriter) -> None:
        self.files, self.writer = files, writer
        self.rows: list[int] = []
        """Of each file that is finished."""
        writer.declare({"places": Spec((None, 2), "int64"), "head": Spec((), bytes)})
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


def spec_to_json(spec: Any) -> Any:
    """Of a `Spec`, or of nested dicts of them."""
    if isinstance(spec, dict):
        return {name: spec_to_json(inner) for name, inner in spec.items()}
    return [spec.shape, spec.holds.__name__ if spec.holds else dtype_to_json(spec.dtype)]


def spec_from_json(saved: Any) -> Any:
    if isinstance(saved, dict):
        return {name: spec_from_json(inner) for name, inner in saved.items()}
    shape, kind = saved
    return Spec(tuple(shape), kind if kind in ("str", "bytes") else dtype_from_json(kind))
