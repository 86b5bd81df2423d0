"""Keeps what a scan has fetched in a temporary file, in case a download of the same follows."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from bisect import bisect_right, insort
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any


class TemporaryBytes:
    """A file without a name, which is closed with this object."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        # Without a last flush, which would fail again on a full disk.
        weakref.finalize(self, self.file.raw.close)

    def read(self, start: int, stop: int) -> bytes:
        """Of what has been flushed. Safe on any thread, and in a forked child."""
        return os.pread(self.file.fileno(), stop - start, start)


class Spool:
    """Shared by the files of one call of a reader. It is not sent to other processes."""

    def __init__(self) -> None:
        self._is_recording, self._lock = False, threading.Lock()
        self._content: TemporaryBytes | None = None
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
                content = self._content = self._content or TemporaryBytes()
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
