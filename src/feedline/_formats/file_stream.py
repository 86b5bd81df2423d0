"""The bases of the sources that read files: `FileStream` in order, and `IndexedFiles` by row."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from feedline._core.blocks import Block, Columns
from feedline._core.cached import cached_property
from feedline._core.chunks import Chunks
from feedline._core.node import Node, Source
from feedline._core.positions import Length, Positions, Unknown, offsets_of
from feedline._core.row_mapping import FileRows
from feedline._core.seeds import FileOrder
from feedline._core.spec import spec_text
from feedline._core.stage import Chunk, Run, Stage, State, resumed
from feedline._core.structure import Index, Path, fields, leaves
from feedline._formats.arrays import Arrays, only_keys
from feedline._runtime.threads import Workers
from feedline._storage.column_groups import Gatherer
from feedline._storage.files import File, Files, Unavailable, in_turn
from feedline._storage.progress import Advance, progress_bar
from feedline.errors import DataError, StateError

# An origin holds one number: the file's in its high bits, and the row's in these.
_ROW_BITS = 40

_SMALLEST_RUN, _LARGEST_RUN, _RUNS_IN_A_FILE = 16 << 10, 512 << 10, 2048
BYTES_PER_OBJECT = 64

T = TypeVar("T")


def are_counts(values: Any, size: int) -> bool:
    """Whether these are `size` whole numbers, none below zero."""
    is_list = isinstance(values, (list, tuple)) and len(values) == size
    return is_list and all(type(value) is int and value >= 0 for value in values)


class Piece(NamedTuple):
    """Consecutive rows of a file: a few MB at most."""

    data: Any
    """An element's structure, with writable columns of their own at its leaves."""
    token: Any = None
    """JSON values from which `read_file` starts again at this piece's first row, if it can."""


class Damage(NamedTuple):
    """Records that cannot be read, at their place among the pieces."""

    error: DataError
    records: int = 1
    ends_file: bool = False

    @staticmethod
    def of(error: DataError, records: int = 1) -> Damage:
        """For an error that was caught. A file that is `Unavailable` is raised, never skipped."""
        if isinstance(error, Unavailable):
            raise error
        return Damage(error, records)


def until_damage(
    file: File, scan: Callable[[], Iterable[T | Damage]]
) -> Generator[T | Damage, None, None]:
    """What `scan` yields, and as `Damage` the error that ends it, unless the file has changed."""
    try:
        yield from scan()
    except DataError as error:
        damage = Damage.of(error)
        file.check_unchanged()
        yield damage._replace(ends_file=True)
    file.check_unchanged()


def scan_files(
    files: Sequence[File],
    scan: Callable[[File, Advance], Iterable[T | Damage]],
    title: str | None = None,
    on_damage: Callable[[DataError], object] | None = None,
    *,
    from_start: bool = True,
) -> Generator[tuple[int, T], None, None]:
    """What `scan` yields for each file, with the file's number. With a `title`, it shows progress.

    Damage is raised, or given to `on_damage` and stepped over. `Unavailable` is always raised.
    If `scan` reads `from_start`, the starts of remote files are fetched ahead of it.
    """
    total = sum(file.size for file in files) if title else 0
    with progress_bar(title or "", total) as advance, closing(in_turn(files, from_start)) as each:
        for number, file in enumerate(each):
            for item in until_damage(file, partial(scan, file, advance)):
                if not isinstance(item, Damage):
                    yield number, item
                elif on_damage is None:
                    raise item.error
                else:
                    on_damage(item.error)


def evenly_spread(count: int, most: int) -> list[int]:
    """The numbers of some files to sample, with the first and the last."""
    return sorted(set(np.linspace(0, count - 1, most, dtype=int).tolist()))


class _FileSource(Source):
    """What a stream of files and an index of them have in common."""

    files: Files
    remarks: Sequence[str]
    """For `explain`: what was guessed, and what was left out."""

    def notes(self) -> list[str]:
        return [*self.files.notes(), *self.remarks]

    def settings(self) -> dict[str, Any]:
        return {**self.files.settings(), "schema": spec_text(self.spec)}

    @cached_property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset(path for path, leaf in fields(self.spec) if None in leaf.shape)


@dataclass(frozen=True, eq=False, repr=False)
class FileStream(_FileSource):
    """A subclass gives `name` and `read_file`, and adds its options to `settings`."""

    files: Files
    schema: Any
    """The spec of an element. If it is a dict, `narrowed` drops keys from it."""
    on_error: str = field(default="raise", kw_only=True)
    remarks: Sequence[str] = field(default=(), kw_only=True)
    order: FileOrder | None = field(default=None, kw_only=True)

    indexed = False
    row_word: ClassVar[str] = "row"
    reads_from_start: ClassVar[bool] = True

    def read_file(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        """A generator of the file's rows from `token` on, which is None at the start.

        It yields `Damage` for a record that it can step over, and raises a `DataError` where it
        cannot; `on_error` is applied here, not by it. It may give keys that `schema` lacks. It
        runs ahead on another thread. Without tokens, resuming reads the current file again.
        """
        raise NotImplementedError

    def is_token(self, token: Any) -> bool:
        """Whether a piece could have had it, for a saved state may be damaged."""
        return are_counts([token], 1)

    def arguments(self) -> str:
        how = "on_error='skip'" if self.on_error == "skip" else "streaming=True"
        return f"{self.files.arguments()}, {how}"

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "reading": "a stream"}

    @cached_property
    def length(self) -> Length:
        return Unknown(self.label)

    @property
    def spec(self) -> Any:
        return self.schema

    @property
    def identity(self) -> Hashable:
        return self.name, tuple(file.location for file in self.files)

    def row_name(self, row: int) -> str:
        number, within = divmod(row, 1 << _ROW_BITS)
        return f"{self.row_word} {within:,} of {self.files[number].path}"

    def with_file_order(self, order: FileOrder) -> Node | None:
        return replace(self, order=order)

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        # Which records are skipped must not depend on the fields that a later step uses.
        schema = None if self.on_error == "skip" else only_keys(self.schema, keys)
        return None if schema is None else replace(self, schema=schema)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _FileStage(self, run, epoch, state)


_Event = tuple[int, Piece | Damage]
"""With the place of its file in this epoch's order."""


def _events(
    node: FileStream, order: list[int], start: int, token: Any
) -> Generator[_Event, None, None]:
    files = [node.files[number] for number in order[start:]]
    with closing(in_turn(files, node.reads_from_start)) as each:
        for place, file in enumerate(each, start):
            scan = partial(node.read_file, file, token if place == start else None)
            with closing(until_damage(file, scan)) as items:
                for item in items:
                    file.check_unchanged()
                    yield place, item


class _FileStage(Stage):
    """Its state: the file's place, the last token, that token's row, and the rows given since."""

    def __init__(self, node: FileStream, run: Run, epoch: int, state: State) -> None:
        self.node, self.run, self.epoch = node, run, epoch
        count = len(node.files)
        self.order = node.order.of(count, epoch) if node.order else list(range(count))
        self.place, self.token, self.token_row, self.given = resumed(state, 0, None, 0, 0)
        numbers = (self.place, self.token_row, self.given)
        is_known = self.token is None or node.is_token(self.token)
        if not (is_known and are_counts(numbers, 3) and self.place < count):
            raise StateError(f"The state is damaged: {node.label} has no position {state!r}.")
        self.chunk: Chunk | None = None
        self.used = 0
        self.workers: Workers | None = None
        self._start()

    def _start(self) -> None:
        self.events = _events(self.node, self.order, self.place, self.token)
        self.ahead: Future[_Event | None] | None = None
        self.row, self.to_drop, self.fetched = self.token_row, self.given, 0
        self.given = 0

    def read(self, count: int) -> Chunk | None:
        while self.chunk is None or self.used == len(self.chunk):
            if (event := self._next_event()) is None:
                self._check_caught_up()
                return None
            self._take_in(*event)
        start, self.used = self.used, min(self.used + count, len(self.chunk))
        self.given += self.used - start
        return self.chunk.slice(start, self.used)

    def _take_in(self, place: int, item: Piece | Damage) -> None:
        if place != self.place:
            self._check_caught_up()
            self.place, self.token, self.token_row, self.given, self.row = place, None, 0, 0, 0
        if isinstance(item, Damage):
            if self.node.on_error != "skip":
                raise item.error
            if item.ends_file:
                item.error.add_note("The rest of that file was skipped with it.")
            if not self.to_drop:  # Otherwise it was counted before the state was saved.
                self.run.skipped(self.node, item.error, item.records)
            self.row += item.records
            return
        data, schema = item.data, self.node.schema
        if isinstance(schema, dict):
            data = {key: data[key] for key in schema}
        size = len(leaves(data)[0])
        if item.token is not None:
            self.token, self.token_row, self.given = item.token, self.row, 0
        first = (self.order[place] << _ROW_BITS) + self.row
        origins = self.run.origins(self.node, self.epoch, first, first + size)
        self.chunk, self.used = Chunk(Columns(data, size), origins), min(self.to_drop, size)
        self.row += size
        self.given += self.used
        self.to_drop -= self.used

    def _check_caught_up(self) -> None:
        if self.to_drop:
            path = self.node.files[self.order[self.place]].path
            raise StateError(f"{path} has fewer rows than it had when the state was saved.")

    def _next_event(self) -> _Event | None:
        if self.workers is not None and not self.workers.usable:
            # A forked child has lost the thread, perhaps in the middle of a read.
            self.workers, self.given = None, self.given + self.to_drop
            self._start()
        ahead, self.ahead = self.ahead, None
        if ahead is not None and self.workers is not None and self.workers.running:
            event = ahead.result()
        else:
            event = next(self.events, None)
        self.fetched += 1
        if event is not None and self.fetched > 1:  # A look at the first rows starts no thread.
            self.workers = self.workers or Workers(1)
            self.ahead = self.workers.submit(partial(next, self.events, None))
        return event

    def state(self) -> State:
        return (self.place, self.token, self.token_row, self.given + self.to_drop)

    def close(self) -> None:
        workers, self.workers, self.ahead = self.workers, None, None
        if workers is not None:
            workers.close()
        with suppress(ValueError):  # The garbage collector may close us from within the generator.
            self.events.close()


def rows_in_a_run(rows: int, file_size: int) -> int:
    """The least power of two that leaves a run its due bytes, on average.

    Runs are the units of a remote file's index, and of every file's chunks. They follow from these
    two numbers alone, so a local file has the chunks of its remote copy without an index.
    docs/formats.md defines both.
    """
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


@dataclass(frozen=True, eq=False, repr=False)
class IndexedFiles(_FileSource):
    """The base of every indexed source of files. A subclass gives `spec` and `read`."""

    reader: str
    """The function that the user called."""
    files: Files
    rows_per_file: Sequence[int]
    remarks: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that must be the same when a state is loaded, besides schema and content."""
    row_word: str = "row"
    unpacked_sizes: Sequence[int] = field(
        default=(), kw_only=True, metadata={"affects_results": False}
    )
    """Of the files, if some are compressed and this is known."""

    @property
    def name(self) -> str:
        return self.reader

    def arguments(self) -> str:
        return self.files.arguments()

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), **self.options}

    @cached_property
    def length(self) -> Length:
        return sum(self.rows_per_file)

    @cached_property
    def first_rows(self) -> Index:
        """Each file's first row, and then the number of rows."""
        return offsets_of(np.array(self.rows_per_file, np.int64))

    def locate(self, rows: Index) -> tuple[Index, Index]:
        """Each row's file, and its number there."""
        numbers = np.searchsorted(self.first_rows, rows, "right") - 1
        return numbers, rows - self.first_rows[numbers]

    @property
    def file_rows(self) -> FileRows:
        files = self.files
        return FileRows(
            lambda: [file.path for file in files],
            lambda: [file.location for file in files],
            self.first_rows,
            files.is_listed,
        )

    def chunks(self, size: int) -> Chunks:
        """In each file, as many whole runs as fit."""
        width, parts = row_width(self.spec), []
        file_sizes = self.unpacked_sizes or [file.size for file in self.files]
        for rows, file_size in zip(self.rows_per_file, file_sizes, strict=True):
            row_bytes = max(width, file_size // max(1, rows))
            parts.append(Chunks.even(rows, row_bytes, size, rows_in_a_run(rows, file_size)))
        return Chunks.joined(parts)

    def row_name(self, row: int) -> str:
        (number,), (within,) = self.locate(np.array([row]))
        return f"{self.row_word} {within:,} of {self.files[number].path}"


@dataclass(frozen=True, eq=False, repr=False)
class FileColumns(IndexedFiles, Arrays):  # type: ignore[override]
    """The indexed source of every reader that can give its rows as stored columns."""

    def settings(self) -> dict[str, Any]:
        return {**self.files.listing, **self.options, **Arrays.settings(self)}

    @cached_property
    def _gatherer(self) -> Gatherer:
        return Gatherer(self.columns)

    def _take(self, rows: Index) -> Any:
        return self._gatherer.take(rows)

    def read_spans(self, at: Positions, size: int, stride: int, run: Run) -> Block:
        base = Source if self._gatherer.has_matrices else Arrays
        return base.read_spans(self, at, size, stride, run)
