"""Reads any bytes of many files, from any thread, with no handles and a bounded number of maps."""

from __future__ import annotations

import shutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from feedline._core.positions import changes
from feedline._core.structure import Array, Index
from feedline._storage.cache_folder import Entry
from feedline._storage.compression import compression_of, open_unpacked
from feedline._storage.files import File, Files, Unavailable, local_file
from feedline._storage.limits import memory_budget
from feedline._storage.mapping import MappedFile
from feedline._storage.progress import Advance, progress_bar
from feedline.errors import DataError

_MOST_MAPS = 16_384  # A quarter of what Linux allows a process.
_maps: dict[int, MappedFile] = {}
_watchers: dict[int, weakref.ref[File]] = {}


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
                if (folder := entry.start()) is not None:
                    with open(folder / "content", "wb") as copy:
                        copy.writelines(start)
                        shutil.copyfileobj(stream, copy, 1 << 20)
                    entry.publish()
        return local_file(file.path, file.name, str(entry.folder / "content"))


@contextmanager
def mapped(file: File) -> Iterator[Array]:
    """All of a file from `local_copies`, as read-only uint8. Copy what must outlast the block.

    The file is checked before and after, so one that was cut or rewritten is a `DataError`
    rather than a crash or mixed data.
    """
    if file.content is not None:
        yield np.frombuffer(file.content, np.uint8)
        return
    assert file.is_local, "pass it through local_copies first"
    file.check_unchanged()
    try:
        mapping = _map_of(file)
    except OSError as error:
        raise Unavailable(f"{file.path} cannot be mapped into memory: {error.strerror}.") from error
    try:
        yield mapping.content
    finally:  # Whatever the block made of wrong bytes, this is the cause.
        if mapping.has_failed:
            _maps.pop(id(file), None)
        file.check_unchanged()
        if mapping.has_failed:
            raise Unavailable(f"{file.path} cannot be read: it was cut, or its disk has failed.")


def _map_of(file: File) -> MappedFile:
    """A map ends with its `File`, for it keeps a deleted file's space taken."""
    mapping = _maps.get(id(file))
    if mapping is None:
        if len(_maps) >= _MOST_MAPS:
            with suppress(KeyError):  # No lock, which a fork could leave taken.
                _maps.popitem()
        mapping = _maps[id(file)] = MappedFile(file.location)
        _watchers[id(file)] = weakref.ref(file, partial(_forget, id(file)))
    return mapping


def _forget(key: int, _: object) -> None:
    _maps.pop(key, None)
    _watchers.pop(key, None)


def by_file(which: Index) -> Iterator[tuple[int, Index]]:
    """Each file number in `which`, with the positions at which it occurs."""
    order = np.argsort(which, kind="stable")
    bounds = [0, *changes(which[order]).tolist(), len(which)] if len(which) else []
    for start, stop in pairwise(bounds):
        yield int(which[order[start]]), order[start:stop]


def cut_out(content: Array, starts: Index, stops: Index) -> Iterator[memoryview]:
    """Views of these runs of bytes. The loop runs in C."""
    return map(content.data.__getitem__, map(slice, starts.tolist(), stops.tolist()))


def read_pieces(files: Sequence[File], which: Index, starts: Index, sizes: Index) -> Array:
    """An object array of bytes: `sizes[i]` of them, from `starts[i]` of `files[which[i]]`."""
    pieces = np.empty(len(which), object)
    for number, chosen in by_file(which):
        first, stops = starts[chosen], starts[chosen] + sizes[chosen]
        with mapped(files[number]) as content:
            if first.min() < 0 or stops.max() > len(content):
                raise DataError(
                    f"{files[number].path} has {len(content):,} bytes, but a record ends at byte "
                    f"{int(stops.max()):,}."
                )
            pieces[chosen] = np.fromiter(map(bytes, cut_out(content, first, stops)), object)
    return pieces
