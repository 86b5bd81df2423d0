"""The range reader: any bytes of a remote file, of the version that was listed.

A `Fetcher` makes one request to an fsspec file system. `fetched` and `RangeStream` make many at
once, and ahead of need.
"""

from __future__ import annotations

import io
import os
import pickle
import re
import tempfile
import threading
import weakref
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from feedline._core.parallelism import stop_if_abandoned
from feedline._storage.limits import memory_budget
from feedline._storage.tasks import AT_ONCE, POLL_SECONDS, Task, concurrently, retried, status_of

if TYPE_CHECKING:
    from feedline._storage.files import File

Range = tuple[int, int]
"""A start and a stop, in bytes."""
Held = Sequence[tuple[int, bytes]]
"""Bytes of a file that are in memory, each with their start, in order."""

SMALLEST_BLOCK, LARGEST_BLOCK = 64 << 10, 2 << 20
_SMALL_GAP, _LARGEST_GAP = 1 << 10, 1 << 20
T = TypeVar("T")
Write = Callable[[bytes], object]

_STAMPS = (
    *("ETag", "etag", "CRC", "blob_id", "generation"),
    *("Last-Modified", "mtime", "LastModified", "last_modified", "created"),
)
"""What stores call a version, and failing that, a time."""
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")
_ONE_POSITION = {"memory", "ftp", "sftp", "smb"}
_CONNECTIONS, _SILENT_SECONDS = 100, 30

_turns = threading.RLock()
_remade: dict[int, tuple[Any, Any]] | None = None
"""In a forked child: each file system, which is kept so that its id is, and the child's own."""
hub_commits: dict[tuple[str, str], str | None] = {}
"""What each branch was at when it was first read. It is cleared when a dataset is built."""
_downloads = weakref.WeakValueDictionary[Any, "_Download"]()
_recent_downloads = deque["_Download"](maxlen=4)


def _after_fork() -> None:
    global _turns, _remade
    _turns, _remade = threading.RLock(), {}
    _downloads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def with_defaults(url: str, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options, with room for many requests at once and a limit on a server's silence."""
    import fsspec

    options, scheme = dict(storage_options or {}), url.partition("://")[0]
    if scheme in ("s3", "s3a"):
        name, default = "config_kwargs", dict[str, Any](max_pool_connections=_CONNECTIONS)
    elif scheme in ("http", "https") and "get_client" not in options:
        name, default = "client_kwargs", {}
    else:
        return options
    options = fsspec.config.apply_config(fsspec.get_filesystem_class(scheme), options)
    if name == "client_kwargs":
        from aiohttp import ClientTimeout

        default["timeout"] = ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    return {**options, name: {**default, **(options.get(name) or {})}}


def is_concurrent(filesystem: Any) -> bool:
    """Whether threads may call it at once. Archives and caches of other stores have one state."""
    if filesystem is None or hasattr(filesystem, "fo") or hasattr(filesystem, "target_protocol"):
        return False
    protocols = filesystem.protocol
    return _ONE_POSITION.isdisjoint([protocols] if isinstance(protocols, str) else protocols)


@contextmanager
def using(filesystem: Any) -> Iterator[Any]:
    """The file system to call within the block, at which threads take turns if they must.

    A forked child gets its own, for it would share positions and connections with its parent.
    """
    with nullcontext() if is_concurrent(filesystem) else _turns:
        if _remade is not None:
            if id(filesystem) not in _remade:
                _remade[id(filesystem)] = filesystem, pickle.loads(pickle.dumps(filesystem))
            filesystem = _remade[id(filesystem)][1]
        yield filesystem


def remote_stamp(info: Mapping[str, Any]) -> str:
    """Empty if the store tells none. A listing may give as a number what `info` gives as a date."""
    for key in _STAMPS:
        if value := info.get(key):
            return f"{key}={value.timestamp() if isinstance(value, datetime) else value}"
    return ""


def heads_of(filesystem: Any, paths: Sequence[str], sizes: Sequence[int | None]) -> Iterator[bytes]:
    """The first bytes of many small objects, or all of them for None. Raises the store's errors."""
    starts = [None if size is None else 0 for size in sizes]
    with using(filesystem) as store:
        # Unlike `cat`, this takes no name for a pattern. It returns the errors.
        contents = store.cat_ranges(list(paths), starts, list(sizes)) if paths else []

    def again(path: str, start: int | None, size: int | None) -> Any:
        with using(filesystem) as store:
            return store.cat_file(path, start=start, end=size)

    for content, path, start, size in zip(contents, paths, starts, sizes, strict=True):
        has_failed = isinstance(content, Exception)
        yield bytes(retried(partial(again, path, start, size)) if has_failed else content)


class _TemporaryBytes:
    """A file without a name, which is closed with this object."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        # Without a last flush, which would fail again on a full disk.
        weakref.finalize(self, self.file.raw.close)

    def read(self, start: int, stop: int) -> bytes:
        """Of what has been flushed. Safe on any thread, and in a forked child."""
        return os.pread(self.file.fileno(), stop - start, start)


class Spool:
    """Keeps what a scan has fetched in a temporary file, in case a download of the same follows.

    The files of one call of a reader share it. It is not sent to other processes.
    """

    def __init__(self) -> None:
        self._is_recording, self._lock = False, threading.Lock()
        self._content: _TemporaryBytes | None = None
        self._pieces: dict[Hashable, list[tuple[int, int, int]]] = {}
        """For each file, in order: a start and a stop in it, and the start in the content."""

    def __reduce__(self) -> Any:
        return Spool, ()

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._is_recording = hasattr(os, "pread")
        try:
            yield
        finally:
            self._is_recording = False

    def clear(self) -> None:
        self._is_recording, self._content = False, None

    def put(self, file: Hashable, start: int, piece: bytes) -> None:
        if not self._is_recording:
            return
        with self._lock:
            try:
                content = self._content = self._content or _TemporaryBytes()
                place = content.file.tell()
                content.file.write(piece)
                content.file.flush()
            except OSError:  # Without room, the bytes are fetched again if they are needed.
                self.clear()
            else:
                insort(self._pieces.setdefault(file, []), (start, start + len(piece), place))

    def get(self, file: Hashable, start: int, stop: int) -> bytes:
        """The bytes from `start` on, as far as it has them."""
        content, pieces, parts = self._content, self._pieces.get(file, [])[:], []
        while content is not None and start < stop:
            earlier = reversed(pieces[: bisect_right(pieces, start, key=lambda piece: piece[0])])
            if (piece := next((p for p in earlier if p[1] > start), None)) is None:
                break
            shift, end = piece[2] - piece[0], min(piece[1], stop)
            parts.append(content.read(start + shift, end + shift))
            start = end
        return b"".join(parts)


class _NoRanges(Exception):
    """The server would send all of the file."""


class Fetcher:
    """Fetches ranges of one remote file, with retries. Its errors are `Unavailable`."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._member: Any = None
        """The open member of an archive, which would be unpacked anew if it were opened anew."""
        self._download = _downloads.get(_version_of(file))

    def fetch(self, start: int, stop: int) -> bytes:
        spool, key = self.file.spool, self.file.url
        kept = spool.get(key, start, stop)
        if (start := start + len(kept)) == stop:
            return kept
        spool.put(key, start, rest := self._fetch(start, stop))
        return kept + rest

    def _fetch(self, start: int, stop: int) -> bytes:
        with self.file.reporting():
            if self._download is None:
                try:
                    return retried(lambda: self._request(start, stop))
                except _NoRanges:
                    self._download = _downloads.setdefault(_version_of(self.file), _Download())
                    _recent_downloads.append(self._download)
            return self._download.read(self.file, start, stop)

    def has_ranges(self) -> bool:
        """Asks for the last byte, which also shows whether the file may be read."""
        with self.file.reporting():
            try:
                retried(lambda: self._request(self.file.size - 1, self.file.size))
            except _NoRanges:
                return False
        return True

    def _request(self, start: int, stop: int) -> bytes:
        file, pieces = self.file, list[bytes]()
        with using(file.filesystem) as filesystem:
            try:
                is_checked = self._transfer(filesystem, start, stop, pieces.append)
            except Exception as error:
                self._member = None
                if status_of(error) == 416 or not is_concurrent(filesystem):
                    _check_version(filesystem, file)  # A change may be the cause.
                raise
            if not is_checked:
                _check_version(filesystem, file)
        content = b"".join(pieces)
        _check_whole(len(content), start, stop)
        return content

    def _transfer(self, filesystem: Any, start: int, stop: int, write: Write) -> bool:
        """Returns whether the answer itself has shown the version."""
        file, kind = self.file, type(filesystem)  # A cache passes for the store that it wraps.
        if hasattr(kind, "encode_url"):
            return _awaited(filesystem, _from_http(filesystem, file, start, stop, write))
        if hasattr(kind, "call_s3"):
            return _awaited(filesystem, _from_s3(filesystem, file, start, stop, write))
        if getattr(kind, "async_impl", False):
            write(filesystem.cat_file(file.location, start=start, end=stop))
            return False
        if hasattr(filesystem, "fo"):
            if self._member is None or self._member[0] is not filesystem:
                self._member = filesystem, filesystem.open(file.location, "rb", cache_type="none")
            write(read_at(self._member[1], start, stop))
            return False
        pinned = _at_one_commit(filesystem, file) if kind.protocol == "hf" else None
        # Their `cat_file` would read several MB ahead.
        with filesystem.open(pinned or file.location, "rb", cache_type="none") as stream:
            write(read_at(stream, start, stop))
        return pinned is not None


def read_at(stream: Any, start: int, stop: int) -> bytes:
    stream.seek(start)
    return bytes(stream.read(stop - start))


def _at_one_commit(hub: Any, file: File) -> str | None:
    """A path on the Hugging Face Hub whose content cannot change, if it is in a repository.

    To ask for the version after each range would soon reach the Hub's limit on requests.
    """
    from huggingface_hub import HfApi

    with _turns:
        if not hasattr(place := hub.resolve_path(file.location), "repo_id"):
            return None
        if (commit := hub_commits.get(key := (hub.endpoint, place.root))) is None:
            api, kind = HfApi(hub.endpoint, hub.token), place.repo_type
            found = api.repo_info(place.repo_id, repo_type=kind, revision=place.revision)
            commit = hub_commits[key] = found.sha
        path = f"{place.root.partition('@')[0]}@{commit}/{place.path_in_repo}"
        info = hub.info(path)
    _shows_version(file, info["size"], remote_stamp(info))
    return path


def _version_of(file: File) -> Any:
    return file.url, file.size, file.stamp, file.nonce


def _check_whole(count: int, start: int, stop: int) -> None:
    if count != stop - start:
        raise ConnectionError(0, f"{count:,} bytes came for the {stop - start:,} at byte {start:,}")


def _check_version(filesystem: Any, file: File) -> None:
    if file.archive is not None:
        file.archive.check_unchanged()
    # The Hub's file system fails if a listing is dropped while another thread uses it.
    with _turns if filesystem.protocol == "hf" else nullcontext():
        filesystem.invalidate_cache(file.location)
        info = filesystem.info(file.location)
    _shows_version(file, info["size"], remote_stamp(info))


def _shows_version(file: File, size: int | None, stamp: str) -> bool:
    """Raises if these are of another version. False if they leave that open."""
    is_comparable = stamp.partition("=")[0] == file.stamp.partition("=")[0]
    file.compare(file.size if size is None else size, stamp if is_comparable else file.stamp)
    return is_comparable and size is not None


def _size_in(content_range: str, start: int) -> int | None:
    """The whole file's, as the answer to a request for a range gives it."""
    found = _CONTENT_RANGE.fullmatch(content_range.strip())
    if found is None or int(found[1]) != start:
        raise OSError(0, f"the server sent {content_range!r} when asked for byte {start:,}")
    return None if found[2] == "*" else int(found[2])


def _awaited(filesystem: Any, coroutine: Coroutine[Any, Any, T]) -> T:
    """Unlike fsspec's own wait, it ends the request once the result is no longer wanted."""
    from asyncio import run_coroutine_threadsafe
    from concurrent.futures import wait

    future = run_coroutine_threadsafe(coroutine, filesystem.loop)
    try:
        while not wait([future], POLL_SECONDS).done:
            stop_if_abandoned()
        return future.result()
    finally:
        future.cancel()


async def _from_http(filesystem: Any, file: File, start: int, stop: int, write: Write) -> bool:
    """Through fsspec's session, since `cat_file` hides the status and the headers."""
    options = dict(filesystem.kwargs)
    asked = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    options["headers"] = {**options.get("headers", {}), **asked}
    session = await filesystem.set_session()
    async with session.get(filesystem.encode_url(file.location), **options) as response:
        response.raise_for_status()
        size = response.content_length
        if response.status == 206:
            size = _size_in(response.headers.get("Content-Range", ""), start)
        elif start:
            raise _NoRanges
        is_checked = _shows_version(file, size, remote_stamp(response.headers))
        left = stop - start
        while left and (piece := (await response.content.readany())[:left]):
            write(piece)
            left -= len(piece)
        return is_checked


async def _from_s3(filesystem: Any, file: File, start: int, stop: int, write: Write) -> bool:
    """Through s3fs's client, since `cat_file` hides the ETag."""
    bucket, key, version = filesystem.split_path(file.location)
    options = {**filesystem.req_kw, **({"VersionId": version} if version else {})}
    response = await filesystem._call_s3(
        "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **options
    )
    try:
        sent = response.get("ContentRange")
        size = _size_in(sent, start) if sent else None
        is_checked = _shows_version(file, size, remote_stamp(response))
        write(await response["Body"].read())
        return is_checked
    finally:
        response["Body"].close()


class _Download:
    """All of a file from a server without ranges, in a temporary file, while it is in use."""

    def __init__(self) -> None:
        self._copy, self._lock, self._is_whole = _TemporaryBytes(), threading.Lock(), False

    def read(self, file: File, start: int, stop: int) -> bytes:
        with self._lock:
            if not self._is_whole:
                retried(lambda: self._fill(file))
                self._is_whole = True
        return self._copy.read(start, stop)

    def _fill(self, file: File) -> None:
        self._copy.file.seek(0)
        with using(file.filesystem) as filesystem:
            transfer = _from_http(filesystem, file, 0, file.size, self._copy.file.write)
            if not _awaited(filesystem, transfer):
                _check_version(filesystem, file)
        _check_whole(self._copy.file.tell(), 0, file.size)
        self._copy.file.flush()


def bytes_ahead() -> int:
    """The most that one reader fetches ahead of need."""
    return max(min(AT_ONCE * LARGEST_BLOCK, memory_budget() // 8), 2 * LARGEST_BLOCK)


def merged(ranges: Iterable[Range]) -> list[Range]:
    """In order, and joined across gaps that add next to nothing: 1 KiB, or a 16th of the next."""
    result: list[Range] = []
    for start, stop in sorted(pair for pair in ranges if pair[0] < pair[1]):
        gap = min(max(_SMALL_GAP, (stop - start) // 16), _LARGEST_GAP)
        if result and start <= result[-1][1] + gap:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result


def fetched(file: File, ranges: Iterable[Range]) -> Held:
    """The merged ranges. A long one comes in several requests at once."""
    spans, fetcher = merged(ranges), Fetcher(file)
    parts = [_blocks(start, stop) for start, stop in spans]
    requests = [block for blocks in parts for block in blocks]
    at_once = min(len(requests), AT_ONCE) if is_concurrent(file.filesystem) else 1
    contents = concurrently(lambda block: fetcher.fetch(*block), requests, at_once)
    return [
        (start, b"".join(islice(contents, len(blocks))))
        for (start, _), blocks in zip(spans, parts, strict=True)
    ]


def _blocks(start: int, stop: int) -> list[Range]:
    count = max(1, (stop - start) // LARGEST_BLOCK)
    bounds = [start + (stop - start) * i // count for i in range(count + 1)]
    return [(bounds[i], bounds[i + 1]) for i in range(count)]


def held_from(held: Held, position: int) -> memoryview:
    """The bytes that are held from `position` on without a gap, which may be none."""
    index = bisect_right(held, position, key=lambda pair: pair[0]) - 1
    start, content = held[index] if index >= 0 else (0, b"")
    return memoryview(content)[position - start :]


class RangeStream(io.RawIOBase):
    """A remote file as a stream. The longer it is read in order, the further it fetches ahead.

    A failing connection passes neither for damage nor for the end of the file.
    """

    def __init__(self, file: File) -> None:
        self.file, self._fetcher = file, Fetcher(file)
        self._position = 0
        self._block: Held = ()
        self._pending = deque[tuple[int, int, Task[bytes]]]()
        self._run_start, self._run_stop = 0, len(held_from(file.held, 0))
        """The stretch that has been asked for since the last seek that left it."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        position = self._position
        if position >= self.file.size or not len(buffer):
            return 0
        if not (part := held_from(self._block, position) or held_from(self.file.held, position)):
            self._block = [self._next_block(len(buffer))]
            part = held_from(self._block, position)
        part = part[: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _next_block(self, wanted: int) -> tuple[int, bytes]:
        position, pending = self._position, self._pending
        follows = (pending[0][0] if pending else self._run_stop) <= position
        if not (follows and position <= self._run_stop + SMALLEST_BLOCK):
            self._cancel()
            self._run_start = position
        while pending and pending[0][1] <= position:
            pending.popleft()[2].cancel()
        if not pending:
            self._run_stop = position
        window = min(max(wanted, SMALLEST_BLOCK, 2 * (position - self._run_start)), bytes_ahead())
        if not is_concurrent(self.file.filesystem):
            self._run_stop = min(position + min(window, 4 * LARGEST_BLOCK), self.file.size)
            return position, self._fetcher.fetch(position, self._run_stop)
        size = min(max(window // 4, min(window, 4 * SMALLEST_BLOCK)), LARGEST_BLOCK)
        while self._run_stop < min(position + window, self.file.size):
            start, stop = self._run_stop, min(self._run_stop + size, self.file.size)
            pending.append((start, stop, Task(partial(self._fetcher.fetch, start, stop))))
            self._run_stop = stop
        block = pending[0][0], pending[0][2].result()
        pending.popleft()
        return block

    def _cancel(self) -> None:
        while self._pending:
            self._pending.pop()[2].cancel()

    def close(self) -> None:
        self._cancel()
        super().close()
