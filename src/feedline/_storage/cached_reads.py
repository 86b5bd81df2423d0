"""What readers derive from files: in memory while it is small, and else in the cache folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from feedline._storage.cache_folder import Entry
from feedline._storage.column_store import VERSION, Store, open_store
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.compression import compression_of, open_unpacked
from feedline._storage.files import File, Files, local_file
from feedline._storage.limits import memory_budget, release_freed_memory
from feedline._storage.progress import Advance, progress_bar
from feedline.errors import DataError


class _BuiltMeanwhile(BaseException):
    """Ends our pass, through any handler in the reader, once another process has the result."""


def cached_columns(
    files: Sequence[File],
    kind: str | None,
    options: Any,
    fill: Callable[[ColumnWriter], Any],
    *,
    keep: bool = False,
) -> Store:
    """What `fill(writer)` appends, with the JSON values that it returns as the metadata.

    `fill` is not called if the cache has the result, so whatever it learns (guesses, rows in each
    file) belongs in the metadata. `kind` and `options` are as for `Entry`; without a `kind`, the
    result is always built in memory. With `keep` it goes to the cache folder however small it is,
    for an index spares other jobs a scan.
    """
    if kind is None:
        return (writer := ColumnWriter()).finish(fill(writer))
    with Entry(files, kind, (VERSION, options)) as entry:
        if entry.is_whole():
            try:
                return open_store(entry.folder)
            except DataError:
                entry.discard()

        def folder() -> Path:
            if (started := entry.start(writer.expected_bytes)) is None:  # noqa: F821
                raise _BuiltMeanwhile
            return started

        writer = ColumnWriter(folder, memory_budget())
        try:
            if keep:
                writer = _index_writer(folder)
            store = writer.finish(fill(writer))
            if store.folder is None:
                for file in files:
                    file.check_unchanged()
                return store
            entry.publish()
        except _BuiltMeanwhile:
            pass
        finally:
            del writer  # With `folder` it forms a cycle, which would keep the entry leased.
        release_freed_memory()
        return open_store(entry.folder)


def _index_writer(start: Callable[[], Path]) -> ColumnWriter:
    """It starts the entry before the scan, so that other processes wait rather than scan too."""
    try:
        folder = start()
    except DataError:  # A job may have no folder to write to, and needs none.
        return ColumnWriter()
    return ColumnWriter(lambda: folder)


def local_copies(
    files: Sequence[File], *, compression: Callable[[File], str | None] | None = compression_of
) -> Files:
    """Files that `mapped` can read: remote ones are downloaded, and compressed ones unpacked.

    Copies stay in memory while they are small, and otherwise go to the cache folder. They keep
    their `path` and `name`. Plain local files are returned as they are. `compression` tells each
    file's; None unpacks nothing. Saved states should use the original files, not the copies.
    """
    budget, copies = memory_budget(), []
    with progress_bar("Fetching", sum(file.size for file in files)) as advance:
        for file in files:
            packing = compression(file) if compression else None
            if packing is None and (file.is_local or file.content is not None):
                advance(file.size)
                copies.append(file)
            else:
                copies.append(local_copy(file, packing, None, budget, advance))
                budget -= len(copies[-1].content or b"")
    return Files(copies)


def index_of_copies(
    files: Files, copies: Files, kind: str, options: Any, fill: Callable[[ColumnWriter], Any]
) -> Store:
    """An index is small, so the size of the data decides whether it is worth keeping."""
    is_large = copies.size > memory_budget()
    return cached_columns(files, kind if is_large else None, options, fill, keep=True)


def local_copy(
    file: File,
    compression: str | None,
    member: str | None,
    budget: int,
    advance: Advance,
    declared: int = 0,
) -> File:
    """One file or zip member, unpacked: in memory if it fits `budget`, else in the cache."""
    with Entry([file], "copy", (compression, member)) as entry:
        if entry.is_whole():
            advance(file.size)
        else:
            with open_unpacked(
                file, compression=compression, member=member, advance=advance, declared=declared
            ) as stream:
                fits = declared <= budget and (member is not None or file.size <= budget)
                start, held = [], 0
                while fits and held <= budget and (piece := stream.read(1 << 20)):
                    start.append(piece)
                    held += len(piece)
                if fits and held <= budget:
                    file.check_unchanged()
                    return replace(file, size=held, content=b"".join(start))
                if (folder := entry.start(declared or (0 if member else file.size))) is not None:
                    with open(folder / "content", "wb") as copy:
                        copy.writelines(start)
                        shutil.copyfileobj(stream, copy, 1 << 20)
                    entry.publish()
        return local_file(file.path, file.name, os.path.join(entry.folder, "content"))
