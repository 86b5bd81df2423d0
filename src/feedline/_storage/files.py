"""A file as it was when a dataset was built, on a disk or behind a URL, and lists of files."""

from __future__ import annotations

import io
import os
import pickle
import platform
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, BinaryIO, cast

from feedline._core.cached import cached_property
from feedline._core.digest import digest
from feedline._core.positions import length_text
from feedline._storage.file_names import is_litter
from feedline.errors import DataError, redacted

_shared_position = threading.RLock()
_remade: dict[int, tuple[Any, Any]] | None = None
"""In a forked child: each file system, which is kept so that its id is, and the child's own."""
_SAMPLE_BYTES = 4096
_NAMED_IN_STATE = 6
_REMOTE_BLOCK = 8 << 20
_SECRET_OPTION = re.compile(
    "auth|connection|cookie|credential|header|key|passw|sas|secret|token", re.IGNORECASE
)
_SIGNING = re.compile(
    r"(?<=:)[^/:@]*(?=@[^/]*(/|$))|(?<=[?&])(x-(amz|goog)-[\w-]+|(\w+_)?token|sig(nature)?|expires"
    r"|policy|key-pair-id|\w+access(key)?id|sk?[et](?==\d{4}-))=((?!::)[^&])*&?",
    re.IGNORECASE,
)
_OLD_SIGNED_NAME = re.compile(r"[?&][\w.-]+=|%3D|:[^/]*@|\?[\w%+-]{12}")
_REMOTE_STAMPS = (
    "ETag",
    "etag",
    "CRC",
    "blob_id",
    "generation",
    "Last-Modified",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
)


def _after_fork() -> None:
    global _shared_position, _remade
    _shared_position, _remade = threading.RLock(), {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def _using(filesystem: Any) -> Iterator[Any]:
    """The file system to call within the block.

    The members of an archive share its position, as do the readers of a file in memory, so threads
    take turns at those. A forked child would share positions and connections with its parent.
    """
    has_one_position = hasattr(filesystem, "fo") or filesystem.protocol == "memory"
    with _shared_position if has_one_position else nullcontext():
        if _remade is not None:
            if id(filesystem) not in _remade:
                _remade[id(filesystem)] = filesystem, pickle.loads(pickle.dumps(filesystem))
            filesystem = _remade[id(filesystem)][1]
        yield filesystem


class Unavailable(DataError):
    """A file that is gone, changed or forbidden. It is not damage, so it is never skipped."""


@dataclass(frozen=True)
class File:
    """One file, local or remote, with what tells whether it has changed since it was found."""

    path: str
    """For messages: as the user would write it, but without credentials."""
    name: str
    """Without the data's folder, for saved states."""
    size: int
    stamp: str
    """Changes when the content does."""
    location: str = field(repr=False)
    """An absolute path, or the path within `filesystem`."""
    touched: int = 0
    """Also changes with an edit that restores the modification time, and with `chmod`."""
    filesystem: Any = field(default=None, repr=False, compare=False)
    content: bytes | None = field(default=None, repr=False, compare=False)
    """All of it, for a small copy that is held in memory."""
    url: str = field(default="", repr=False, compare=False)
    """Of a remote file, with its credentials. `path` is the same without them."""
    nonce: str = field(default="", compare=False)
    """Random where no stamp tells of a change, so that no earlier download is used."""
    inode: tuple[str, int] | None = field(default=None, compare=False)
    """With the name of the machine that saw it."""
    first_sample: str = field(default="", compare=False)
    """What `sample` gave when the dataset was built, if it was asked."""
    archive: File | None = field(default=None, repr=False, compare=False)
    """The local file of which this is a member."""

    @property
    def identity(self) -> str:
        """Which file it is. It stays the same when a URL is signed anew."""
        return _SIGNING.sub("", self.url) if self.filesystem is not None else self.location

    @property
    def is_local(self) -> bool:
        """Whether `location` is a path on this machine that holds these bytes."""
        return self.filesystem is None and self.content is None

    def open(self) -> BinaryIO:
        """The bytes as they are stored, seekable. Raises `Unavailable` if they have changed."""
        if self.content is not None:
            return io.BytesIO(self.content)
        try:
            if self.filesystem is None:
                self.check_unchanged()
                return open(self.location, "rb")
            with _using(self.filesystem) as filesystem:
                stream = filesystem.open(self.location, "rb", cache_type="none")
            return cast(BinaryIO, io.BufferedReader(_Remote(self, stream), 1 << 16))
        except Unavailable:
            raise
        except Exception as error:  # Each file system has error types of its own.
            raise self.unreadable(error) from None

    def head(self, size: int) -> bytes:
        """The first bytes, without the read-ahead that opening a remote file brings."""
        self.check_unchanged()
        return self._bytes_at(0, size)

    def _bytes_at(self, start: int, size: int) -> bytes:
        stop = min(start + size, self.size)
        if self.content is not None or stop <= start:
            return (self.content or b"")[start:stop]
        try:
            if self.filesystem is None:
                with open(self.location, "rb", buffering=0) as stream:
                    stream.seek(start)
                    return stream.read(stop - start)
            with _using(self.filesystem) as filesystem:
                return bytes(filesystem.cat_file(self.location, start=start, end=stop)[:size])
        except Exception as error:
            raise self.unreadable(error) from None

    def check_unchanged(self) -> None:
        """Raises `Unavailable` if a local file has changed. Others are checked as they are read."""
        if not self.is_local:
            return
        try:
            status = os.stat(self.location)
            self._compare(status.st_size, str(status.st_mtime_ns))
            if status.st_ctime_ns != self.touched and self._was_replaced(status):
                raise self._changed("it was replaced")
        except OSError as error:
            raise self.unreadable(error) from error

    def _was_replaced(self, status: os.stat_result) -> bool:
        """Tells a new file of the same size and time from a new mode, owner or link."""
        machine, inode = self.inode or ("", 0)
        if machine == platform.node() and inode != status.st_ino:
            return True
        return bool(self.first_sample) and self.first_sample != self.sample()

    def check_remote_unchanged(self) -> None:
        if self.archive is not None:
            self.archive.check_unchanged()
        try:
            with _using(self.filesystem) as filesystem:
                filesystem.invalidate_cache(self.location)
                info = filesystem.info(self.location)
        except Exception as error:
            raise self.unreadable(error) from None
        stamp = remote_stamp(info)
        comparable = stamp.partition("=")[0] == self.stamp.partition("=")[0]
        self._compare(info["size"], stamp if comparable else self.stamp)

    def _compare(self, size: int, stamp: str) -> None:
        if size != self.size:
            raise self._changed(f"it had {self.size:,} bytes and has {size:,}")
        if stamp != self.stamp:
            raise self._changed("it was written to")

    def _changed(self, how: str) -> Unavailable:
        return Unavailable(
            f"{self.path} has changed since the dataset was built: {how}.\n"
            "  Build the dataset again once the file is complete."
        )

    def unreadable(self, error: Exception) -> Unavailable:
        """Raise it `from None`, for a store's errors quote URLs and headers."""
        reason = reason_for(error, getattr(self.filesystem, "storage_options", None), self.url)
        return Unavailable(f"{self.path} cannot be read: {reason}.")

    def sample(self) -> str:
        """A digest of the start, the middle and the end."""
        starts = {0, self.size // 2, max(0, self.size - _SAMPLE_BYTES)}
        return digest(*(self._bytes_at(start, _SAMPLE_BYTES) for start in sorted(starts)))


class _Remote(io.RawIOBase):
    """Reads in blocks, and hands one over only if the file is still the same after it came.

    A failing connection passes neither for damage nor for the end of the file.
    """

    def __init__(self, file: File, stream: Any) -> None:
        self.file, self.stream = file, stream
        self.position, self.block_start, self.block = 0, 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, offset + (0, self.position, self.file.size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.file.size:
            return 0
        if not 0 <= self.position - self.block_start < len(self.block):
            self.block, self.block_start = memoryview(self._fetch()), self.position
        part = self.block[self.position - self.block_start :][: len(buffer)]
        buffer[: len(part)] = part
        self.position += len(part)
        return len(part)

    def _fetch(self) -> bytes:
        left = self.file.size - self.position
        try:
            with _using(self.file.filesystem):
                self.stream.seek(self.position)
                # A short rest joins this block, so that a small file takes one request.
                block: bytes = self.stream.read(
                    left if left < 1.5 * _REMOTE_BLOCK else _REMOTE_BLOCK
                )
            if not block:
                raise OSError(0, f"it ended at byte {self.position:,} of {self.file.size:,}")
        except Exception as error:  # Each file system has error types of its own.
            raise self.file.unreadable(error) from None
        finally:
            self.file.check_remote_unchanged()
        return block

    def close(self) -> None:
        self.stream.close()
        super().close()


def reason_for(error: BaseException, storage_options: Any, url: str) -> str:
    """A store's error in words, without the credentials that it may quote."""
    from http.client import responses

    while isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        error = error.__cause__  # fsspec calls every failed HTTP request a missing file.
    if isinstance(status := getattr(error, "status", None), int) and status >= 400:
        return f"the server answered {status} {responses.get(status, '')}".rstrip()
    if isinstance(error, FileNotFoundError) and not error.strerror:
        return "there is no such file or folder"
    reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
    hidden = [*_secrets_in(storage_options), *_hidden_parts(url)]
    for secret in sorted(hidden, key=len, reverse=True):
        reason = reason.replace(secret, "***")
    return redacted(reason).rstrip(".: ")


def _secrets_in(options: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(options, Mapping):
        for key, value in options.items():
            yield from _secrets_in(value, is_secret or bool(_SECRET_OPTION.search(str(key))))
    elif isinstance(options, (list, tuple)):
        for value in options:
            yield from _secrets_in(value, is_secret)
    elif is_secret and isinstance(options, str):
        yield from re.findall(r"\S{6,}", options)


def _hidden_parts(url: str) -> list[str]:
    """A parser that misreads a URL quotes pieces of it, such as a password taken for a port."""
    shown = redacted(url)
    return [part for part in re.findall(r"[^/:@?&=#]{4,}", url) if part not in shown]


def local_file(path: str, name: str, location: str) -> File:
    status = os.stat(location)
    stamp, inode = str(status.st_mtime_ns), (platform.node(), status.st_ino)
    return File(path, name, status.st_size, stamp, location, status.st_ctime_ns, inode=inode)


def remote_stamp(info: Mapping[str, Any]) -> str:
    """Empty if the store tells none. A listing may give as a number what `info` gives as a date."""
    for key in _REMOTE_STAMPS:
        if value := info.get(key):
            return f"{key}={value.timestamp() if isinstance(value, datetime) else value}"
    return ""


class Files(tuple[File, ...]):
    """A source's files, in order."""

    left_out: tuple[str, ...] = ()
    """What the folder or the pattern also held."""
    is_listed: bool = False
    """Whether the user gave their order, file by file or by braces. Otherwise it is by name."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self)

    def arguments(self) -> str:
        """For `Node.arguments`."""
        return repr(self[0].name) if len(self) == 1 else length_text(len(self), "files")

    def notes(self) -> list[str]:
        """For `Node.notes`."""
        if not self.left_out:
            return []
        is_doubtful = not all(is_litter(name) or name.endswith("/") for name in self.left_out)
        cure = " To read any of them, pass the files as a list." * is_doubtful
        return [f"Left out, as not data: {listed(self.left_out)}.{cure}"]

    def settings(self) -> dict[str, Any]:
        """For `Node.settings`: names, sizes and a sample of the content. It stays small."""
        return {**self.listing, "content": self.sample}

    @cached_property
    def listing(self) -> dict[str, Any]:
        """The names and sizes. A change here would change what saved states hold."""
        names, sizes = [file.name for file in self], [str(file.size) for file in self]
        return {
            "number of files": len(self),
            "list of files": _short(names),
            "size in bytes": _short(sizes),
        }

    @cached_property
    def sample(self) -> str:
        chosen = sorted({0, len(self) // 2, len(self) - 1})
        for number in chosen:
            self[number].check_unchanged()
        return digest(*(self[number].sample() for number in chosen))


def without_credentials(saved: dict[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A saved step in which names that hold a URL's query or password count as today's names.

    States once held those, or a digest of them. The files' number, sizes and content still count.
    """
    key = "list of files"
    if _OLD_SIGNED_NAME.search(str(saved.get(key))) and key in now and "?" not in now[key]:
        return {**saved, key: now[key]}
    return saved


def _short(items: list[str]) -> str:
    if len(items) <= _NAMED_IN_STATE:
        return ", ".join(items)
    return f"{items[0]}, ..., {items[-1]} (digest {digest(*items)})"


def listed(names: tuple[str, ...] | list[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
