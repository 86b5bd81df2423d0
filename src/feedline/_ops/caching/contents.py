"""What a cache holds: how it is filled, and when it is out of date."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from feedline._core.blocks import Block, Columns
from feedline._core.digest import digest
from feedline._core.node import Node, call_of, walk
from feedline._core.opened_files import OpenedFiles, state_of
from feedline._core.positions import NO_ROWS
from feedline._core.ragged import column_bytes
from feedline._core.stage import Run
from feedline._core.structure import Index, leaves
from feedline._core.values import UnfitValue
from feedline._ops.caching.disk import Entry, encode_records, staging_dir, write_rows
from feedline._ops.caching.fingerprint import Dependencies, fingerprint
from feedline._ops.caching.rows import HeldItems, Pieces, Rows, as_columns, copied, in_one
from feedline._runtime.run import iteration_of
from feedline._storage.atomic_folder import StagingDir
from feedline._storage.files import Unavailable
from feedline.errors import DataError

PIECE_BYTES = 32 << 20
"""Rows that arrive are packed, and written if the cache is on disk, once they weigh this much."""
_MOST_LOOSE = 256
_BYTES_PER_OBJECT = 100
# Loading a state may change a drawn seed while an epoch with the old one still runs.
_MOST_CONTENTS = 2


class CacheBuilder:
    """A cache that is not whole yet. It serves the rows that it has, and is safe on any thread.

    With a `count`, rows come in any order, and the last one finishes it.
    """

    def __init__(self, node: Node, entry: Entry | None, count: int | None) -> None:
        self.node, self.entry = node, entry
        self.whole: Rows | None = None
        self.failure: DataError | None = None
        self.outdated = False
        """Set once the functions have changed: it then takes no more rows."""
        self.about: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._arrival = None if count is None else np.zeros(count, np.int64)
        """For each row, how many had come once it had; 0 if it has not."""
        self._count = self._loose_bytes = 0
        self._packed: list[Any] = []
        """Blocks, or stored rows if the cache is on disk."""
        self._loose: list[Block] = []
        self._staging: StagingDir | None = None
        self._is_adding = False
        """Still true if Ctrl-C came between noting a row's place and keeping the row."""

    @property
    def is_broken(self) -> bool:
        with self._lock:
            return self.failure is not None or self._is_adding

    def has(self, rows: Index) -> NDArray[np.bool_]:
        with self._lock:
            self._raise_failure()
            arrival = self._arrival
            return np.ones(len(rows), bool) if arrival is None else arrival[rows] > 0

    def take(self, rows: Index) -> Block:
        with self._lock:
            self._raise_failure()
            if self.whole is not None:
                return self.whole.take(rows)
            assert self._arrival is not None
            pieces, places = Pieces([*self._packed, *self._loose]), self._arrival[rows] - 1
        return pieces.take(places)

    def add_block(self, block: Block, rows: Index | None = None) -> None:
        """Keeps copies of finished elements: those of `rows`, or the next ones of a stream."""
        with self._lock:
            chosen = np.arange(len(block), dtype=np.int64)
            if rows is not None:
                chosen = np.sort(np.unique(rows, return_index=True)[1])
                chosen = chosen[~self.has(rows[chosen])]
            if self.outdated or not len(chosen):
                return
            table = None
            if isinstance(block, Columns) and len(chosen) > 16:
                table = as_columns(block.take(chosen), self.node.ragged_fields)
            if table is None:
                for i, element in zip(chosen.tolist(), block.take(chosen), strict=True):
                    self.add(element, None if rows is None else int(rows[i]))
                return
            self._is_adding = True
            if rows is not None and self._arrival is not None:
                self._arrival[rows[chosen]] = self._count + 1 + np.arange(len(chosen))
            self._loose.append(table)
            self._added(len(table), table.nbytes())

    def add(self, element: Any, row: int | None) -> None:
        kept = copied(element)
        with self._lock:
            self._raise_failure()
            if self.outdated or self.whole is not None:
                return
            if self._arrival is not None and self._arrival[row]:
                return
            self._is_adding = True
            if self._arrival is not None:
                self._arrival[row] = self._count + 1
            if not self._count and self.entry is not None:
                with self._writing():  # So that what cannot be stored is refused at once.
                    encode_records([kept])
            if self._loose and isinstance(last := self._loose[-1], HeldItems):
                last.items.append(kept)
            else:
                self._loose.append(HeldItems([kept]))
            self._added(1, sum(_BYTES_PER_OBJECT + column_bytes(leaf) for leaf in leaves(kept)))

    def add_as_made(self, waiting: Block, numbers: Sequence[int]) -> Iterator[Any]:
        """The rows of a block that waits for a function. Each is made once, and kept then."""
        # Blocks are read ahead, so a row may have arrived since, or may be here twice.
        rows = np.array(numbers, np.int64)
        had, new = self.has(rows), np.zeros(len(rows), bool)
        new[np.unique(rows, return_index=True)[1]] = True
        new = ~had if self.outdated else new & ~had
        old = iter(self.take(rows[had]) if had.any() else ())
        made = iter(waiting if new.all() else waiting.take(np.flatnonzero(new)))
        kinds = zip(numbers, had.tolist(), new.tolist(), strict=True)
        for i, (row, is_old, is_new) in enumerate(kinds):
            if is_old:
                yield next(old)
            elif is_new:
                self.add(element := next(made), row)
                yield element
            elif self.has(rows[i : i + 1])[0]:
                yield from self.take(rows[i : i + 1])
            else:
                yield from waiting.slice(i, i + 1)

    def _added(self, count: int, size: int) -> None:
        self._count += count
        self._loose_bytes += size
        if self._arrival is not None and self._count == len(self._arrival):
            self.finish()
        elif self._loose_bytes > PIECE_BYTES or len(self._loose) > _MOST_LOOSE:
            with self._writing():
                self._packed.append(self._stored(self._loose_in_one()))
            self._loose, self._loose_bytes = [], 0
        self._is_adding = False

    def finish(self) -> Rows:
        """Puts the rows in their own order, which makes them as quick to read as arrays."""
        if self.failure is not None:
            raise self.failure
        with self._lock, self._writing():
            places = None if self._arrival is None else self._arrival - 1
            rest = [self._loose_in_one()] if self._loose else []
            pieces, self._loose = [*self._packed, *rest], rest
            whole: Rows
            if self.entry is None:
                whole = in_one(pieces, self.node.ragged_fields, places)
            else:
                self.about["files"], state = self.entry.dependencies.manifest()
                whole = self.entry.publish(self._stored(Pieces(pieces, places)), state)
            self.whole = whole
            self.discard()
            return whole

    def discard(self) -> None:
        self._packed, self._loose, self._arrival = [], [], None
        if self._staging is not None:
            self._staging.close()

    def _loose_in_one(self) -> Block:
        return in_one(self._loose, self.node.ragged_fields)

    def _stored(self, rows: Rows) -> Any:
        if self.entry is None:
            return rows
        self._staging = self._staging or staging_dir(self.entry.home)
        return write_rows(rows, self.node.ragged_fields, self._staging.new_folder(), self.about)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A failure stays, since the runtime tries a block again that failed."""
        try:
            yield
        except BaseException as error:
            self.discard()
            self.failure = DataError(f"{self.node.label} was interrupted while it wrote: {error!r}")
            if isinstance(error, OSError) and self.entry is not None:
                self.failure = DataError(
                    f"{self.node.label} cannot write to {self.entry.home}: "
                    f"{error.strerror or error}. Nothing was kept.\n"
                    "  Make room, or choose another folder. Filling needs twice the cache's size."
                )
            elif isinstance(error, UnfitValue):
                self.failure = DataError(
                    f"{self.node.label} stores arrays, text, bytes and JSON values, but {error}.\n"
                    "  Convert it before the cache, or cache in memory, without a path."
                )
            else:
                raise
            raise self.failure from error

    def _raise_failure(self) -> None:
        """To be called under the lock."""
        if self._is_adding and self.failure is None and self.whole is None:
            self.failure = DataError(f"{self.node.label} was interrupted while it kept a row.")
        if self.failure is not None:
            raise self.failure


@dataclass(eq=False)
class Content:
    """The elements for one set of seeds."""

    whole: Rows | None = None
    about: dict[str, Any] = field(default_factory=dict)
    """JSON values that are stored with the elements."""
    builder: CacheBuilder | None = None
    """For an indexed input. Each iteration over a stream has its own."""
    entry: Entry | None = None
    quick_fingerprint: str = ""
    """The quick fingerprint that the plan had when `entry` was made."""
    runs: WeakSet[Any] = field(default_factory=WeakSet)

    def __reduce__(self) -> Any:
        return Content, () if self.entry else (self.whole, self.about)


class CacheManager:
    """Holds a cache's content, and drops it when it is out of date.

    The copies of a cache's node that the planner makes all share one.
    """

    def __init__(
        self,
        plan: Node,
        step: str,
        home: Path | None,
        version: str | None,
        contents: dict[tuple[int, ...], Content] | None = None,
    ) -> None:
        self.plan, self.step, self.home, self.version = plan, step, home, version
        self._contents = contents or {}
        self.has_warned = False
        self.lock, self._process = threading.RLock(), os.getpid()
        self.opened = OpenedFiles(self._user_steps() if home is not None else ())
        self.opened.start()  # Already, since a function may read a file at its first call only.

    def __reduce__(self) -> Any:
        return CacheManager, (self.plan, self.step, self.home, self.version, self._contents)

    def _user_steps(self) -> set[str]:
        return {node.label for node in walk(self.plan) if node.calls_user_code}

    def content(self, node: Node, seeds: tuple[int, ...], run: Run) -> Content:
        """What is held for these seeds. It looks at the disk once for each iteration."""
        if self._process != os.getpid():  # What the parent was filling is still the parent's.
            self.lock, self._process = threading.RLock(), os.getpid()
            self._contents = {key: c for key, c in self._contents.items() if c.whole is not None}
        with self.lock:
            if seeds not in self._contents:
                kept = list(self._contents.items())[1 - _MOST_CONTENTS :]
                self._contents = dict([*kept, (seeds, Content())])
            content = self._contents[seeds]
            if content.builder is not None and content.builder.whole is not None:
                content.whole, content.builder = content.builder.whole, None
            if (iteration := iteration_of(run).resources) not in content.runs:
                self._refresh(content)
                content.runs.add(iteration)
            if content.whole is not None:
                self.opened.stop()
            count = node.inputs[0].length if node.inputs[0].indexed else None
            if content.whole is None and content.builder is None and isinstance(count, int):
                content.builder = CacheBuilder(node, content.entry, count)
            return content

    def _refresh(self, content: Content) -> None:
        if content.builder is not None and content.builder.is_broken:
            content.builder = None
        if self.home is None:
            return
        if content.whole is not None:
            try:
                content.whole.take(NO_ROWS)
                return
            except Unavailable:
                content.whole = None
        quick_fingerprint, _ = self.fingerprint(thorough=False)
        entry = content.entry
        if (
            entry is None
            or quick_fingerprint != content.quick_fingerprint
            or entry.dependencies.have_changed()
        ):
            # Rows that were made before a function, its values or its files changed are not kept.
            if content.builder is not None:
                content.builder.outdated, content.builder = True, None
            content.entry, content.quick_fingerprint = self._new_entry(self.home), quick_fingerprint
        assert content.entry is not None
        if (found := content.entry.find()) is None:
            self._require_writable(self.home)
            self.opened.start()
        else:
            content.whole, content.about, content.builder = found, found.store.metadata, None
            for path in content.about["files"]["read"]:  # A later cache will not see them opened.
                self.opened.add(path, False)

    def _new_entry(self, home: Path) -> Entry:
        digested, named = self.fingerprint(thorough=True)
        earlier = [vars(node).get("manager") for node in walk(self.plan)]
        opened = [manager.opened for manager in (self, *earlier) if manager is not None]
        # A function that keeps what it has read will not open it again.
        self.opened.read = {path: state_of(path) for path in list(self.opened.read)}
        return Entry(home, self._slot(), digested, Dependencies(named, opened))

    def _slot(self) -> str:
        """Tells apart datasets that share a folder, and outlasts an edit of a function."""
        steps = [node for node in walk(self.plan) if not node.row_mapping.passes_through]
        calls = [call_of(n) if _tells_apart(n) else n.name for n in steps]
        return digest(*calls, *(str(node.length) for node in steps if _is_sized_in_memory(node)))

    def fingerprint(self, *, thorough: bool) -> tuple[str, list[str]]:
        return fingerprint(self.plan, self.step, self.version, thorough=thorough)

    def _require_writable(self, home: Path) -> None:
        """Now, and not after an epoch's work."""
        nearest = next(path for path in (home, *home.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise DataError(
                f"{self.step} finds no cache for this pipeline in {home}, and cannot write one: "
                f"{nearest} is {'read-only' if nearest.is_dir() else 'a file'}.\n"
                "  Choose another folder."
            )


def _tells_apart(node: Node) -> bool:
    """Ranks that shared a slot would each remove the others' caches."""
    return (node.decides_order or node.row_mapping.splits_among_ranks) and not node.calls_user_code


def _is_sized_in_memory(node: Node) -> bool:
    return not node.inputs and not node.arguments() and isinstance(node.length, int)
