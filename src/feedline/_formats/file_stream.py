"""The base of every source that reads its files in order."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

from feedline._core.blocks import Columns
from feedline._core.cached import cached_property
from feedline._core.node import Node, Source
from feedline._core.positions import Length, Unknown
from feedline._core.seeds import FileOrder
from feedline._core.spec import spec_text
from feedline._core.stage import Chunk, Run, Stage, State, resumed
from feedline._core.structure import Path, fields, leaves
from feedline._runtime.threads import Workers
from feedline._storage.files import File, Files, Unavailable, in_turn
from feedline.errors import DataError, StateError

# An origin holds one number: the file's in its high bits, and the row's in these.
_ROW_BITS = 40

T = TypeVar("T")


def are_counts(values: Any, size: int) -> bool:
    """Whether these are `size` whole numbers, none below zero."""
    is_list = isinstance(values, (list, tuple)) and len(values) == size
    return is_list and all(type(value) is int and value >= 0 for value in values)


def ragged_paths(spec: Any) -> frozenset[Path]:
    """The fields that a reader gives as `Ragged`."""
    return frozenset(path for path, leaf in fields(spec) if None in leaf.shape)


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


@dataclass(frozen=True, eq=False, repr=False)
class FileStream(Source):
    """A subclass gives `name` and `read_file`, and adds its options to `settings`."""

    files: Files
    schema: Any
    """The spec of an element. If it is a dict, `narrowed` drops keys from it."""
    on_error: str = field(default="raise", kw_only=True)
    remarks: tuple[str, ...] = field(default=(), kw_only=True)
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

    def notes(self) -> list[str]:
        return [*self.files.notes(), *self.remarks]

    def settings(self) -> dict[str, Any]:
        return {**self.files.settings(), "schema": spec_text(self.schema), "reading": "a stream"}

    @cached_property
    def length(self) -> Length:
        return Unknown(self.label)

    @property
    def spec(self) -> Any:
        return self.schema

    @cached_property
    def ragged_fields(self) -> frozenset[Path]:
        return ragged_paths(self.schema)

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
        if self.on_error == "skip" or not isinstance(self.schema, dict):
            return None
        if not keys <= self.schema.keys():
            return None
        return replace(self, schema={k: v for k, v in self.schema.items() if k in keys})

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
