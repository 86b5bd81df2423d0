"""A file as it was when a dataset was built, on a disk or behind a URL, and lists of files."""

from __future__ import annotations

import io
import os
import platform
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, cast

from feedline._core.cached import cached_property
from feedline._core.digest import digest
from feedline._core.positions import length_text
from feedline._storage.file_names import is_litter
from feedline._storage.ranges import (
    Held,
    Range,
    RangeStream,
    Spool,
    fetched,
    held_from,
    is_concurrent,
    read_at,
)
from feedline._storage.tasks import concurrently, status_of
from feedline.errors import DataError, redacted

_SAMPLE_BYTES = 4096
_NAMED_IN_STATE = 6
_START_BYTES, _STARTS_AHEAD = 1 << 20, 8
_SECRET_OPTION = re.compile(
    "auth|connection|cookie|credential|header|key|passw|sas|secret|token", re.IGNORECASE
)
_SIGNING = re.compile(
    r"(?<=:)[^/:@]*(?=@[^/]*(/|$))|(?<=[?&])(x-(amz|goog)-[\w-]+|(\w+_)?token|sig(nature)?|expires"
    r"|policy|key-pair-id|\w+access(key)?id|sk?[et](?==\d{4}-))=((?!::)[^&])*&?",
    re.IGNORECASE,
)
_OLD_SIGNED_NAME = re.compile(r"[?&][\w.-]+=|%3D|:[^/]*@|\?[\w%+-]{12}")


class Unavailable(DataError):
    """A file that is gone, changed or forbidden. It is not damage, so it is never skipped."""


def broken_file(problem: str) -> DataError:
    return DataError(f"{problem}.\n  Copy or download the file again.")


def other_format(path: str, wanted: str, head: bytes, needed: str = "") -> DataError:
    """For a file whose first bytes are not those of the `wanted` format."""
    found = f"starts with {head[:8]!r}" if head else "is empty"
    return DataError(
        f"{path} is not {wanted}: it {found}{needed}.\n  `feedline inspect` tells a file's format."
    )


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
    held: Held = field(default=(), repr=False, compare=False)
    """Ranges of a remote file that have been fetched already."""
    spool: Spool = field(default=Spool(), repr=False, compare=False)
    """Of a remote file. The default never records."""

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
        if self.filesystem is not None:
            return cast(BinaryIO, io.BufferedReader(RangeStream(self), 1 << 16))
        self.check_unchanged()
        with self.reporting():
            return open(self.location, "rb")

    def head(self, size: int) -> bytes:
        """The first bytes, without the read-ahead that opening a remote file brings."""
        self.check_unchanged()
        return self.read_ranges([(0, size)])[0]

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        """The bytes of each range, as far as the file goes. Safe on any thread."""
        ranges = [(start, max(start, min(stop, self.size))) for start, stop in ranges]
        if self.content is not None:
            return [self.content[start:stop] for start, stop in ranges]
        if self.filesystem is None:
            with self.reporting(), open(self.location, "rb", buffering=0) as stream:
                return [read_at(stream, start, stop) for start, stop in ranges]
        held = self.holding(ranges).held
        views = (held_from(held, start)[: stop - start] for start, stop in ranges)
        return list(map(_as_bytes, views))

    def holding(self, ranges: Sequence[Range]) -> File:
        """The same file, in which these ranges can be read without another request."""
        ranges = [(start, min(stop, self.size)) for start, stop in ranges]
        is_held = all(len(held_from(self.held, start)) >= stop - start for start, stop in ranges)
        if is_held or self.filesystem is None or self.content is not None:
            return self
        return replace(self, held=fetched(self, ranges))

    def check_unchanged(self) -> None:
        """Raises `Unavailable` if a local file has changed. Others are checked as they are read."""
        if not self.is_local:
            return
        try:
            status = os.stat(self.location)
            self.compare(status.st_size, str(status.st_mtime_ns))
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

    def compare(self, size: int, stamp: str) -> None:
        """Raises `Unavailable` unless these are still its own."""
        if size != self.size:
            raise self._changed(f"it had {self.size:,} bytes and has {size:,}")
        if stamp != self.stamp:
            raise self._changed("it was written to")

    def _changed(self, how: str) -> Unavailable:
        return Unavailable(
            f"{self.path} has changed since the dataset was built: {how}.\n"
            "  Build the dataset again once the file is complete."
        )

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turns a failure to read it into `Unavailable`."""
        try:
            yield
        except Unavailable:
            raise
        except Exception as error:  # Each file system has error types of its own.
            raise self.unreadable(error) from None

    def unreadable(self, error: Exception) -> Unavailable:
        """Raise it `from None`, for a store's errors quote URLs and headers."""
        reason = reason_for(error, getattr(self.filesystem, "storage_options", None), self.url)
        return Unavailable(f"{self.path} cannot be read: {reason}.")

    def sample(self) -> str:
        """A digest of the start, the middle and the end."""
        starts = {0, self.size // 2, max(0, self.size - _SAMPLE_BYTES)}
        return digest(*self.read_ranges([(at, at + _SAMPLE_BYTES) for at in sorted(starts)]))


def _as_bytes(view: memoryview) -> bytes:
    """Without a copy, if it is all of what it views."""
    whole = view.obj
    return whole if isinstance(whole, bytes) and len(whole) == len(view) else bytes(view)


def in_turn(files: Sequence[File], from_start: bool) -> Generator[File, None, None]:
    """The files. If they are read `from_start`, that is fetched some files ahead of need."""

    def started(file: File) -> File:
        with suppress(Unavailable):  # Reading it will tell, in its turn.
            return file.holding([(0, _START_BYTES)])
        return file

    yield from files[:1]  # A look at the first rows fetches no more than those.
    ahead = at_once(files[1:], _STARTS_AHEAD) if from_start else 1
    yield from concurrently(started, files[1:], ahead) if ahead > 1 else files[1:]


def at_once(files: Sequence[File], most: int) -> int:
    """How many of these files to wait for at once."""
    return min(most, len(files)) if any(is_concurrent(file.filesystem) for file in files) else 1


def reason_for(error: BaseException, storage_options: Any, url: str) -> str:
    """A store's error in words, without the credentials that it may quote."""
    from http.client import responses

    status = status_of(error)
    while isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        error = error.__cause__  # fsspec calls every failed HTTP request a missing file.
    if status is not None:
        return f"the server answered {status} {responses.get(status, '')}{_code_of(error)}".rstrip()
    if isinstance(error, FileNotFoundError) and not error.strerror:
        return "there is no such file or folder"
    reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
    hidden = [*_secrets_in(storage_options), *_hidden_parts(url)]
    for secret in sorted(hidden, key=len, reverse=True):
        reason = reason.replace(secret, "***")
    return redacted(reason).rstrip(".: ")


def _code_of(error: BaseException) -> str:
    """S3 tells an expired token from a wrong key or a missing right by a code."""
    response = getattr(error.__cause__ or error, "response", None)
    code = response.get("Error", {}).get("Code", "") if isinstance(response, dict) else ""
    return f" ({code})" if str(code).isalpha() else ""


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


class Files(tuple[File, ...]):
    """A source's files, in order."""

    left_out: tuple[str, ...] = ()
    """What the folder or the pattern also held."""
    is_listed: bool = False
    """Whether the user gave their order, file by file or by braces. Otherwise it is by name."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self)

    @cached_property
    def remote_size(self) -> int:
        return sum(file.size for file in self if not file.is_local)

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
        chosen = [self[number] for number in sorted({0, len(self) // 2, len(self) - 1})]
        for file in chosen:
            file.check_unchanged()
        return digest(*concurrently(File.sample, chosen, at_once(chosen, len(chosen))))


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
