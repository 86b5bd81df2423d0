"""The columns read from some files: in memory if they are small, else in the cache folder."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from feedline._storage import column_store
from feedline._storage.cache_folder import Entry
from feedline._storage.column_store import Store, open_store
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import File
from feedline._storage.limits import memory_budget
from feedline.errors import DataError


class _BuiltMeanwhile(BaseException):
    """Ends our pass, through any handler in the reader, once another process has the result."""


def cached_columns(
    files: Sequence[File], kind: str, options: Any, fill: Callable[[ColumnWriter], Any]
) -> Store:
    """What `fill(writer)` appends, with the JSON values that it returns as the metadata.

    `fill` is not called if the cache has the result, so whatever it learns (guesses, rows in each
    file) belongs in the metadata. `kind` and `options` are as for `cached_folder`.
    """
    with Entry(files, kind, (column_store.VERSION, options)) as entry:
        if entry.is_whole():
            try:
                return open_store(entry.folder)
            except DataError:
                entry.discard()

        def folder() -> Path:
            if (started := entry.start()) is None:
                raise _BuiltMeanwhile
            return started

        with suppress(_BuiltMeanwhile):
            writer = ColumnWriter(folder, memory_budget())
            store = writer.finish(fill(writer))
            if store.folder is None:
                for file in files:
                    file.check_unchanged()
                return store
            entry.publish()
        return open_store(entry.folder)
