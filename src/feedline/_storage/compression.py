"""Tells a file's compression from its content, and unpacks it as a stream."""

from __future__ import annotations

import io
import zlib
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, BinaryIO, cast

from feedline._storage.file_names import is_litter
from feedline._storage.files import File, Unavailable, broken_file, listed
from feedline._storage.limits import MOST_DECLARED, UNPACK_ALLOWANCE, most_unpack_ratio
from feedline._storage.progress import Advance, ignore
from feedline.errors import DataError

HEAD_BYTES = 4096
_PACKED_AT_ONCE = 64 << 10
_UNPACKED_AT_ONCE = 1 << 20
_MOST_XZ_MEMORY = 1 << 30
_SIGNATURES = {
    b"\x1f\x8b\x08": "gzip",
    b"\xfd7zXZ\x00": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # A frame to be skipped, with which pzstd starts.
    b"PK\x03\x04": "zip",
    b"PK\x05\x06": "zip",
}

Pieces = Generator[bytes, None, None]


def compression_of(file: File) -> str | None:
    return compression_in(file.head(HEAD_BYTES))


def compression_in(head: bytes) -> str | None:
    """One of "gzip", "zlib", "bz2", "xz", "zstd" and "zip", or None.

    A format that can start with any bytes, as TFRecord can, should check for itself first.
    """
    for signature, name in _SIGNATURES.items():
        if head.startswith(signature):
            return name
    if head[:3] == b"BZh" and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return "bz2"
    return "zlib" if _is_zlib(head) else None


def _is_zlib(head: bytes) -> bool:
    if head[:2] not in (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"):
        return False
    unpacker = zlib.decompressobj()
    if head[1] != 0x5E:
        head = head[:64]  # Later damage should be reported as such.
    try:
        unpacker.decompress(head)
    except zlib.error:
        return False
    # A table may start with "x^2".
    return head[1] != 0x5E or unpacker.eof or len(head) == HEAD_BYTES


def open_unpacked(
    file: File,
    *,
    compression: str | None = "detect",
    member: str | None = None,
    advance: Advance = ignore,
    declared: int = 0,
) -> BinaryIO:
    """The file's content, unpacked if it is compressed. Only a plain file's stream can seek.

    Damage, a cut and a bomb are a `DataError` that names the file. A `read(n)` that meets one
    raises at once, and `read1(n)` first gives the bytes before it. `advance` hears of the stored
    bytes as they are read. `member` picks from a zip archive, which must otherwise hold one file.
    `declared` is the unpacked size, where a header gives it.
    """
    if compression == "detect":
        compression = compression_of(file)
    if compression is None and advance is ignore:
        return file.open()
    source = _Counted(file.open(), advance)
    raw = source if compression is None else _Unpacked(file, source, compression, member, declared)
    return cast(BinaryIO, io.BufferedReader(raw, _PACKED_AT_ONCE))


def skip_to(stream: BinaryIO, offset: int) -> None:
    """Moves a stream from `open_unpacked` forward to `offset`, or to its end."""
    if stream.seekable():
        stream.seek(offset)
        return
    while (left := offset - stream.tell()) > 0 and stream.read(min(left, _UNPACKED_AT_ONCE)):
        pass


def read_up_to(stream: BinaryIO, size: int) -> bytes:
    """As `stream.read(size)`, which would allocate all that a damaged length field asks for."""
    pieces = []
    while size > 0 and (piece := stream.read(min(size, 16 * _UNPACKED_AT_ONCE))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


class _Counted(io.RawIOBase):
    """A file's stored bytes, counted as they are read."""

    def __init__(self, stream: Any, advance: Advance) -> None:
        self.stream, self.advance, self.count = stream, advance, 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self.stream.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        try:
            count = int(self.stream.readinto(buffer))
        except Exception as error:
            self.failure = error
            raise
        self.count += count
        self.advance(count)
        return count

    def close(self) -> None:
        self.stream.close()
        super().close()


class _Unpacked(io.RawIOBase):
    """A compressed file's content. Damage, a cut and too high a ratio are a `DataError`."""

    def __init__(
        self, file: File, source: _Counted, compression: str, member: str | None, declared: int
    ) -> None:
        self.file, self.source, self.compression = file, source, compression
        self.pieces = _pieces(file, source, compression, member)
        self.rest = memoryview(b"")
        self.position = 0
        self.damage: DataError | None = None
        self.ratio = most_unpack_ratio(compression)
        self.allowance = max(UNPACK_ALLOWANCE, min(declared, MOST_DECLARED))

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def readinto(self, buffer: Any) -> int:
        if not self.rest:
            self.rest = memoryview(self._next_piece())
        count = min(len(buffer), len(self.rest))
        buffer[:count], self.rest = self.rest[:count], self.rest[count:]
        self.position += count
        return count

    def _next_piece(self) -> bytes:
        if self.damage is None and self.position > self.allowance + self.ratio * self.source.count:
            self.damage = DataError(
                f"{self.file.path} unpacks to more than {self.ratio:,} times its size: its first "
                f"{self.source.count:,} bytes gave {self.position:,}.\n"
                "  If you trust the file, unpack it yourself or raise FEEDLINE_MAX_UNPACK_RATIO."
            )
        if self.damage is not None:
            raise self.damage  # Again, for a spent generator would look like the file's end.
        try:
            return next(filter(None, self.pieces), b"")
        except DataError as error:
            self.damage = error
        except Exception as error:  # Each library has error types of its own.
            if self.source.failure is not None or isinstance(error, (MemoryError, ImportError)):
                self.damage = DataError(f"{self.file.path} could not be read: {error!r}.")
                raise
            cut = isinstance(error, EOFError) or "Truncated" in str(error)
            what = "is cut short" if cut else f"is damaged ({error})"
            self.damage = broken_file(
                f"{self.file.path} {what}: its {self.compression} data breaks off after "
                f"{self.position:,} unpacked bytes"
            )
        raise self.damage

    def close(self) -> None:
        self.pieces.close()
        self.source.close()
        super().close()


def _pieces(file: File, source: _Counted, compression: str, member: str | None) -> Pieces:
    if compression == "zip":
        yield from _zip_member(file, source, member)
    elif compression == "zstd":
        yield from _zstd(file, source)
    elif compression == "bz2":
        import bz2

        yield from _members(source, bz2.BZ2Decompressor)
    elif compression == "xz":
        import lzma

        yield from _members(source, partial(lzma.LZMADecompressor, memlimit=_MOST_XZ_MEMORY))
    else:
        yield from _members(
            source, partial(zlib.decompressobj, 31 if compression == "gzip" else 15)
        )


def _zstd(file: File, source: _Counted) -> Pieces:
    """pyarrow has no setting for the long windows of `zstd --long`, so those need `zstandard`."""
    import pyarrow

    given = 0
    with pyarrow.CompressedInputStream(pyarrow.PythonFile(source, "r"), "zstd") as stream:
        try:
            while piece := stream.read(_PACKED_AT_ONCE):
                given += len(piece)
                yield piece
        except OSError as error:
            if "too much memory" not in str(error):
                raise
            yield from _long_zstd(file, source, given)


def _long_zstd(file: File, source: _Counted, given: int) -> Pieces:
    """Starts again, and leaves out the bytes that were `given` already."""
    try:
        import zstandard
    except ImportError:
        raise Unavailable(
            f"{file.path} was packed with a long window, as by `zstd --long`.\n"
            "  To read it: pip install zstandard"
        ) from None
    source.seek(0)
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=1 << 31), None
    packed = b""
    # Little at a time, for it unpacks all that it gets, at up to 32,768 bytes for each.
    while packed or (packed := source.read(1024) or b""):
        frame = frame or decompressor.decompressobj()
        piece = frame.decompress(packed)
        yield piece[given:]
        given, packed = max(0, given - len(piece)), frame.unused_data
        frame = None if frame.eof else frame
    if frame is not None:
        raise EOFError


def _members(source: _Counted, new_unpacker: Callable[[], Any]) -> Pieces:
    """Members one after another. `bz2.open` and `lzma.open` take a damaged one for the end."""
    packed = b""
    while packed or (packed := source.read(_PACKED_AT_ONCE) or b""):
        if not (packed := packed.lstrip(b"\0")):  # Tape blocks and xz pad with zeros.
            continue
        unpacker = new_unpacker()
        while not unpacker.eof:
            piece = unpacker.decompress(packed, _UNPACKED_AT_ONCE)
            yield piece
            packed = getattr(unpacker, "unconsumed_tail", b"")
            starved = not (piece or packed or unpacker.eof)
            if starved and not (packed := source.read(_PACKED_AT_ONCE) or b""):
                raise EOFError
        packed = unpacker.unused_data


def _zip_member(file: File, source: _Counted, member: str | None) -> Pieces:
    import zipfile

    with zipfile.ZipFile(io.BufferedReader(source)) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and not is_litter(n)]
        if member is None and len(names) != 1:
            raise DataError(
                f"{file.path} is a zip archive of {len(names):,} files ({listed(names)}), and only "
                "an archive of one can be read as it is.\n"
                f"  Unpack it, or name a file in it: 'zip://NAME::{file.path}'."
            )
        with archive.open(member or names[0]) as stream:
            yield from iter(partial(stream.read, _PACKED_AT_ONCE), b"")


class UntilDamage:
    """Reads a stream from `open_unpacked` up to its damage, which it keeps as `failure`.

    The caller hands over the records before the damage, and then raises it.
    """

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.ended = False
        self.failure: DataError | None = None

    def read(self, amount: int, *, after: bytes = b"") -> bytes:
        """So many more bytes, or fewer once it has ended, joined to those that they come after."""
        parts = [after] if after else []
        while amount > 0 and not self.ended:
            try:
                parts.append(self.stream.read1(amount))
            except Unavailable:
                raise
            except DataError as error:
                self.ended, self.failure = True, error
            else:
                amount, self.ended = amount - len(parts[-1]), not parts[-1]
        return b"".join(parts)
