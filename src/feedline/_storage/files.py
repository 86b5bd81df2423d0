"""A file as it was when a dataset was built, and the list of a source's files."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, BinaryIO, cast

from feedline._core.digest import digest
from feedline._core.length import length_text
from feedline.errors import DataError, redacted

_SAMPLE_BYTES = 4096
_NAMED_IN_STATE = 6
_REMOTE_BLOCK = 8 << 20
_SECRET_OPTION = re.compile(
    "auth|connection|cookie|credential|header|key|passw|sas|secret|token", re.IGNORECASE
)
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


class Unavailable(DataError):
    """A file that is gone, changed or forbidden. It is not damage, so it is never skipped."""


@dataclass(frozen=True)
class File:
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
            self.filesystem.invalidate_cache(self.location)
            info = self.filesystem.info(self.location)
            stamp = remote_stamp(info)
            comparable = stamp.partition("=")[0] == self.stamp.partition("=")[0]
            self._compare(info["size"], stamp if comparable else self.stamp)
            stream = self.filesystem.open(self.location, "rb", block_size=_REMOTE_BLOCK)
            return cast(BinaryIO, io.BufferedReader(_Remote(self, stream), 1 << 16))
        except Unavailable:
            raise
        except Exception as error:  # Each file system has error types of its own.
            raise self.unreadable(error) from None

    def head(self, size: int) -> bytes:
        """The first bytes, without the read-ahead that opening a remote file brings."""
        return self._bytes_at(0, size)

    def _bytes_at(self, start: int, size: int) -> bytes:
        stop = min(start + size, self.size)
        if self.filesystem is None or self.content is not None:
            with self.open() as stream:
                stream.seek(start)
                return stream.read(size)
        if stop <= start:
            return b""
        try:
            part = self.filesystem.cat_file(self.location, start=start, end=stop)
        except Exception as error:
            raise self.unreadable(error) from None
        return bytes(part[:size])

    def check_unchanged(self) -> None:
        """Raises `Unavailable` if a local file has changed. Others are checked by `open`."""
        if self.is_local:
            try:
                status = os.stat(self.location)
            except OSError as error:
                raise self.unreadable(error) from error
            self._compare(status.st_size, str(status.st_mtime_ns))

    def _compare(self, size: int, stamp: str) -> None:
        if (size, stamp) != (self.size, self.stamp):
            how = f"it had {self.size:,} bytes and has {size:,}"
            raise Unavailable(
                f"{self.path} has changed since the dataset was built: "
                f"{'it was written to' if size == self.size else how}.\n"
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
    """Keeps a failing connection from passing for damage, or for the end of the file."""

    def __init__(self, file: File, stream: Any) -> None:
        self.file, self.stream = file, stream

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.stream.seek(offset, whence)
        return int(self.stream.tell())

    def readinto(self, buffer: Any) -> int:
        try:
            part = self.stream.read(len(buffer))
            if len(buffer) and not part and self.stream.tell() < self.file.size:
                raise OSError(f"it ended at byte {self.stream.tell():,} of {self.file.size:,}")
        except Exception as error:  # Each file system has error types of its own.
            raise self.file.unreadable(error) from None
        buffer[: len(part)] = part
        return len(part)

    def close(self) -> None:
        self.stream.close()
        super().close()


def reason_for(error: BaseException, storage_options: Any, url: str) -> str:
    """A store's error in words, without the credentials that it may quote."""
    from http.client import responses

    if isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        error = error.__cause__  # fsspec calls every failed HTTP request a missing file.
    if isinstance(status := getattr(error, "status", None), int) and status >= 400:
        return f"the server answered {status} {responses.get(status, '')}".rstrip()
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
    return File(path, name, status.st_size, str(status.st_mtime_ns), location, status.st_ctime_ns)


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
        return [f"Left out, as not data: {listed(self.left_out)}."]

    def series_notes(self) -> list[str]:
        """For the formats in which people keep series, often one to a file."""
        if len(self) < 2:
            return []
        return [
            "The files are one series, and windows run from one into the next. To keep them "
            "apart, read each and concatenate."
        ]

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
        return digest(*(self[number].sample() for number in chosen))


def _short(items: list[str]) -> str:
    if len(items) <= _NAMED_IN_STATE:
        return ", ".join(items)
    return f"{items[0]}, ..., {items[-1]} (digest {digest(*items)})"


def listed(names: tuple[str, ...] | list[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
