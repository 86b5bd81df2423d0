"""Reads a file's records in order, a few MB at a time."""

from __future__ import annotations

import zlib
from collections.abc import Generator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from feedline._core.structure import Index
from feedline._formats.file_stream import Damage
from feedline._formats.tfrecord.decode import SKIP, UNREADABLE, Records
from feedline._kernels.copying import Buffer
from feedline._kernels.examples import Verdict
from feedline._kernels.framing import FOOTER, FRAME, HEADER, LENGTH, Stop, intact, record_bounds
from feedline._storage.compression import (
    HEAD_BYTES,
    UntilDamage,
    compression_in,
    open_unpacked,
    skip_to,
)
from feedline._storage.files import File
from feedline._storage.progress import Advance, ignore
from feedline.errors import DataError

LONGEST_RECORD = 2**31 - 1
"""Protobuf's own limit."""

_FIRST_READ, _LARGEST_READ = 64 << 10, 2 << 20
_LONGEST_MENDED = 32 << 20


class RecordChunk(NamedTuple):
    """Consecutive records of a file. Their lengths are verified, and their payloads are not."""

    records: Records
    offset: int
    """Of the buffer in the unpacked file."""
    first: int
    """The number of the first record."""


def record_error(file: File, number: int, problem: str) -> DataError:
    return DataError(f"Record {number:,} of {file.path} {problem}")


def checksum_error(file: File, number: int) -> DataError:
    return record_error(file, number, UNREADABLE[Verdict.BAD_CHECKSUM])


def is_tfrecord(head: bytes) -> bool:
    """Whether it starts with a length and that length's checksum."""
    stop = record_bounds(np.frombuffer(head[:HEADER], np.uint8), LONGEST_RECORD)[1]
    return len(head) >= HEADER and stop != Stop.BAD_LENGTH


def records_compression(file: File) -> str | None:
    """A plain file may begin like a compressed one, so its first checksum has the first word."""
    if is_tfrecord(head := file.head(HEAD_BYTES)):
        return None
    with suppress(zlib.error):  # TensorFlow takes any window size, each with a header of its own.
        if is_tfrecord(zlib.decompressobj().decompress(head, HEADER)):
            return "zlib"
    return compression_in(head)


def scan(
    file: File,
    offset: int = 0,
    number: int = 0,
    *,
    mend: bool = False,
    unpacked: bool = False,
    advance: Advance = ignore,
) -> Generator[RecordChunk | Damage, None, None]:
    """The records from number `number` on, which starts at `offset`.

    A damaged length raises, unless `mend` finds where its record ends. `unpacked` says that the
    file is known to be plain.
    """
    compression = None if unpacked else records_compression(file)
    with open_unpacked(file, compression=compression, advance=advance) as stream:
        skip_to(stream, offset)
        source = UntilDamage(stream)
        held, amount = b"", _FIRST_READ
        while True:
            # A length is never trusted with memory: the buffer at most doubles as data arrives.
            held = source.read(max(amount, len(held)), after=held)
            amount = min(4 * amount, _LARGEST_READ)
            buffer = np.frombuffer(held, np.uint8)
            bounds, stop = record_bounds(buffer, LONGEST_RECORD)
            if len(bounds) > 1:
                yield RecordChunk(Records.framed(buffer, bounds), offset, number)
            used = int(bounds[-1])
            held, offset, number = held[used:], offset + used, number + len(bounds) - 1
            claimed = int.from_bytes(held[:LENGTH], "little")
            if stop == Stop.TOO_LONG:
                problem = f"claims {claimed:,} bytes, and the limit is {LONGEST_RECORD:,}."
                raise record_error(file, number, f"{problem}\n  Copy or write the file again.")
            if stop == Stop.BAD_LENGTH:
                error = _failure_at(source, file, number) or _bad_length(file, number, offset)
                held, used = _step_over(source, held) if mend else (held, 0)
                if not used:
                    raise error
                yield Damage(error)
                held, offset, number = held[used:], offset + used, number + 1
            elif source.ended and not held and source.failure is None:
                return
            elif source.ended:
                raise _failure_at(source, file, number) or _cut(file, number, len(held), held)
            elif (
                compression is None and len(held) >= HEADER and offset + FRAME + claimed > file.size
            ):
                raise _cut(file, number, file.size - offset, held)


def _failure_at(source: UntilDamage, file: File, number: int) -> DataError | None:
    return source.failure and record_error(file, number, f"cannot be read. {source.failure}")


def _bad_length(file: File, number: int, offset: int) -> DataError:
    problem = f"is damaged: its length, at byte {offset:,}, does not match its checksum."
    if offset == 0:
        problem += " Or the file is not a TFRecord file."
    return record_error(file, number, f"{problem}\n  {SKIP}")


def _cut(file: File, number: int, left: int, head: bytes) -> DataError:
    whole = f"its {HEADER}-byte header"
    if len(head) >= HEADER:
        whole = f"its {int.from_bytes(head[:LENGTH], 'little') + FRAME:,} bytes"
    problem = f"is cut short: the file ends after {left:,} of {whole}."
    return record_error(file, number, f"{problem}\n  Is it still being written? {SKIP}")


def _step_over(source: UntilDamage, held: bytes) -> tuple[bytes, int]:
    """What has been read by now, and the size of the record at its start, or 0 if none is proved.

    A sound header further on is no proof, for a payload may itself hold records. The proof is that
    the bytes up to that header match the checksum just before it.
    """
    while True:
        buffer = np.frombuffer(held, np.uint8)
        ends = np.append(_headers_in(buffer)[:64], [len(held)] * source.ended).astype(np.int64)
        ends = ends[ends >= FRAME]
        proved = ends[intact(buffer, np.full(len(ends), HEADER, np.int64), ends - FRAME)]
        if len(proved) or source.ended or len(held) > _LONGEST_MENDED:
            return held, int(proved[0]) if len(proved) else 0
        held = source.read(min(max(len(held), _FIRST_READ), _LONGEST_MENDED // 2), after=held)


def _headers_in(buffer: Buffer) -> Index:
    count = max(0, len(buffer) - HEADER + 1)
    words = np.ndarray((count + LENGTH if count else 0,), "<u4", buffer, strides=(1,))
    # A length's high half is zero, and its checksum hardly ever is.
    starts = np.flatnonzero((words[FOOTER : FOOTER + count] == 0) & (words[LENGTH:] != 0))
    return starts[intact(buffer, starts, np.full(len(starts), LENGTH, np.int64))]
