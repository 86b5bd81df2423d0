"""What a cache holds. The copies of its node that the planner makes all share one keeper."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakSet

from feedline._core.digest import digest
from feedline._core.node import Node, call_of, walk
from feedline._core.opened_files import OpenedFiles, state_of
from feedline._core.positions import NO_ROWS
from feedline._core.stage import Run
from feedline._ops.caching.dependencies import Dependencies
from feedline._ops.caching.filling import Filling
from feedline._ops.caching.fingerprint import fingerprint
from feedline._ops.caching.folder import Entry
from feedline._ops.caching.rows import Rows
from feedline._runtime.run import iteration_of
from feedline._storage.files import Unavailable
from feedline.errors import DataError

# Loading a state may change a drawn seed while an epoch with the old one still runs.
_MOST_CONTENTS = 2


@dataclass(eq=False)
class Content:
    """The elements for one set of seeds."""

    whole: Rows | None = None
    about: dict[str, Any] = field(default_factory=dict)
    """JSON values that are stored with the elements."""
    filling: Filling | None = None
    """For an indexed input. Each iteration over a stream has its own."""
    entry: Entry | None = None
    glance: str = ""
    runs: WeakSet[Any] = field(default_factory=WeakSet)

    def __reduce__(self) -> Any:
        return Content, () if self.entry else (self.whole, self.about)


class Keeper:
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
        return Keeper, (self.plan, self.step, self.home, self.version, self._contents)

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
            if content.filling is not None and content.filling.whole is not None:
                content.whole, content.filling = content.filling.whole, None
            if (iteration := iteration_of(run).team) not in content.runs:
                self._refresh(content)
                content.runs.add(iteration)
            if content.whole is not None:
                self.opened.stop()
            count = node.inputs[0].length if node.inputs[0].indexed else None
            if content.whole is None and content.filling is None and isinstance(count, int):
                content.filling = Filling(node, content.entry, count)
            return content

    def _refresh(self, content: Content) -> None:
        if content.filling is not None and content.filling.is_broken:
            content.filling = None
        if self.home is None:
            return
        if content.whole is not None:
            try:
                content.whole.take(NO_ROWS)
                return
            except Unavailable:
                content.whole = None
        glance, _ = self.fingerprint(thorough=False)
        entry = content.entry
        if entry is None or glance != content.glance or entry.dependencies.have_changed():
            # Rows that were made before a function, its values or its files changed are not kept.
            if content.filling is not None:
                content.filling.outdated, content.filling = True, None
            content.entry, content.glance = self._new_entry(self.home), glance
        assert content.entry is not None
        if (found := content.entry.find()) is None:
            self._require_writable(self.home)
            self.opened.start()
        else:
            content.whole, content.about, content.filling = found, found.store.metadata, None
            for path in content.about["files"]["read"]:  # A later cache will not see them opened.
                self.opened.add(path, False)

    def _new_entry(self, home: Path) -> Entry:
        digested, named = self.fingerprint(thorough=True)
        earlier = [vars(node).get("keeper") for node in walk(self.plan)]
        opened = [keeper.opened for keeper in (self, *earlier) if keeper is not None]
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
