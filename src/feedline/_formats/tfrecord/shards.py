"""The files of one write. They get their names only once all of them are whole."""

from __future__ import annotations

import os
import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from feedline._kernels.copying import Buffer
from feedline._storage.files import reason_for
from feedline._storage.listing import open_url
from feedline.errors import DataError, FeedlineError, PlanError

_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_SUFFIXES = re.compile(r"(\.(tfrecords?|tfrec|records?|tfr))?(\.(gz|gzip|zz|zlib))?$")

_Step = tuple[str | None, str]
"""A file to move, and its new name; or None, and a name to remove."""


class Shards:
    """Leaving the `with` block removes whatever was not published."""

    def __init__(
        self, path: str, compression: str, options: Mapping[str, Any], overwrite: bool, step: str
    ) -> None:
        self.compression, self.overwrite, self.step = compression, overwrite, step
        self.filesystem, location = open_url(path, step, options)
        self.is_local = "file" in self.filesystem.protocol
        self.path = path
        with self._errors_reworded():
            is_folder = path.endswith(("/", os.sep)) or self.filesystem.isdir(location)
        if is_folder:
            raise PlanError(
                f"{step} needs the name of a file, and {path} is a folder.\n"
                f"  Try {path.rstrip('/') + '/train.tfrecord'!r}; shards are named after it."
            )
        name = location.rpartition("/")[2]
        self.folder, self.shown_folder = location.removesuffix(name), path.removesuffix(name)
        self.stem = _SUFFIXES.sub("", name)
        self.suffix = name[len(self.stem) :]
        self.unfinished: list[str] = []
        self._stream: Any = None
        self._packer: Any = None
        self._mark = os.urandom(6).hex()
        with self._errors_reworded():
            self._earlier_files()
        if self.is_local:
            os.makedirs(self.folder, exist_ok=True)

    def __enter__(self) -> Shards:
        return self

    def __exit__(self, *failure: Any) -> None:
        if self._stream is not None:
            with suppress(Exception):
                self._stream.close()
        for location in self.unfinished:
            with suppress(Exception):
                self.filesystem.rm_file(location)

    @contextmanager
    def _errors_reworded(self) -> Iterator[None]:
        """A store's own errors quote URLs and headers, with their credentials."""
        try:
            yield
        except Exception as error:
            if self.is_local or isinstance(error, FeedlineError):
                raise
            raise DataError(
                f"{self.step} cannot write {self.path}: {self._reason(error)}."
            ) from None

    def _reason(self, error: Exception) -> str:
        return reason_for(error, self.filesystem.storage_options, self.path)

    def _earlier_files(self) -> list[str]:
        """Those of any earlier write to this path: left beside ours, they would be read with it."""
        ours = re.compile(
            rf"{re.escape(self.stem)}(-\d{{5,}}-of-\d{{5,}})?{re.escape(self.suffix)}"
        )
        self.filesystem.invalidate_cache()
        try:
            found = self.filesystem.ls(self.folder or "/", detail=False)
        except FileNotFoundError:
            return []
        names = sorted(filter(ours.fullmatch, (path.rpartition("/")[2] for path in found)))
        if names and not self.overwrite:
            raise PlanError(
                f"{self.step} would replace {self.shown_folder}{names[0]}"
                f"{f' and {len(names) - 1:,} more' * (len(names) > 1)}.\n"
                "  Pass overwrite=True, or choose another name."
            )
        return names

    def begin(self) -> None:
        """Ends the current shard and starts the next. Readers pass over its hidden name."""
        self._end()
        hidden = f".{self.stem[:100]}.{self._mark}.{len(self.unfinished):05}.part"
        self.unfinished.append(self.folder + hidden)
        with self._errors_reworded():
            self._stream = self.filesystem.open(self.unfinished[-1], "wb")
        bits = _WINDOW_BITS.get(self.compression)
        self._packer = bits and zlib.compressobj(wbits=bits)

    def write(self, content: Buffer) -> None:
        with self._errors_reworded():
            self._stream.write(self._packer.compress(content) if self._packer else content.data)

    def _end(self) -> None:
        if self._stream is None:
            return
        with self._errors_reworded():
            if self._packer:
                self._stream.write(self._packer.flush())
            if self.is_local:  # After a power cut, a file may have its name and not its content.
                self._stream.flush()
                os.fsync(self._stream.fileno())
            self._stream.close()
        self._stream = None

    def publish(self, numbered: bool) -> list[str]:
        self._end()
        count = len(self.unfinished)
        marks = [f"-{number:05}-of-{count:05}" * numbered for number in range(count)]
        names = [self.stem + mark + self.suffix for mark in marks]
        with self._errors_reworded():
            old = self._earlier_files()
        # Stopped anywhere, this order leaves an incomplete set, which readers refuse: never a full
        # set that is part old and part new, and never a folder in which the data is just absent.
        steps: deque[_Step] = deque((None, name) for name in old[1:])
        steps.append((self.unfinished[0], names[0]))
        steps += [(None, name) for name in old[:1] if name != names[0]]
        steps += zip(self.unfinished[1:], names[1:], strict=True)
        self.unfinished = []  # From here on they may be the only whole version, so they are kept.
        try:
            self._carry_out(steps)
        except Exception:
            self._finish(steps)
        except BaseException:
            self._finish(steps)
            raise
        return [self.shown_folder + name for name in names]

    def _carry_out(self, steps: deque[_Step]) -> None:
        while steps:
            source, name = steps[0]
            if source is None:
                self.filesystem.rm_file(self.folder + name)
            else:
                (os.replace if self.is_local else self.filesystem.mv)(source, self.folder + name)
            steps.popleft()

    def _finish(self, steps: deque[_Step]) -> None:
        """Goes on after Ctrl-C or a failure, which may have come just after a step was done."""
        try:
            self.filesystem.invalidate_cache()
            if steps and not self.filesystem.exists(steps[0][0] or self.folder + steps[0][1]):
                steps.popleft()
            self._carry_out(steps)
        except Exception as error:  # Each store has error types of its own.
            reason = self._reason(error)
            raise DataError(
                f"{self.step} cannot replace {self.shown_folder}{steps[0][1]}: {reason}.\n"
                "  Every new shard is whole. Those without their name yet are kept, numbered, as "
                f"{self.shown_folder}.{self.stem[:100]}.{self._mark}.*.part. Rename them, or write "
                "again."
            ) from None
