"""One Parquet file, read a few MB at a time. Whatever pyarrow refuses is a `DataError`."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline._formats.arrow.layouts import ArrowTable
from feedline._storage.files import File
from feedline.errors import DataError

_BATCH_BYTES = 4 << 20
_MOST_ROWS = 65_536
_FAILURES = (pa.ArrowException, OSError, UnicodeDecodeError)
_SECONDS_IN_NANOSECONDS = np.iinfo(np.int64).max // 10**9


class ParquetFile:
    def __init__(self, file: File, stream: Any, int96_unit: str) -> None:
        self.file, self._stream, self._int96_unit = file, stream, int96_unit
        try:
            self._reader = self._open(int96_unit)
            self.schema, self.metadata = self._reader.schema_arrow, self._reader.metadata
            self.names: list[str] = self.schema.names
            self.groups = [self.metadata.row_group(i) for i in range(self.metadata.num_row_groups)]
        except _FAILURES as error:
            raise self._not_readable(error) from None
        self.starts = [0, *accumulate(group.num_rows for group in self.groups)]
        if self.starts[-1] != self.metadata.num_rows or sorted(self.starts) != self.starts:
            raise DataError(
                f"{file.path} has a damaged footer: it declares {self.metadata.num_rows:,} rows, "
                f"and its row groups declare {self.starts[-1]:,}."
            )

    def _open(self, int96_unit: str) -> Any:
        return pq.ParquetFile(
            self._stream,
            buffer_size=256 << 10,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96_unit,
        )

    def _not_readable(self, error: Exception) -> DataError:
        path, head = self.file.path, self.file.head(4)
        if head not in (b"PAR1", b"PARE"):
            start = f"starts with {head!r}" if head else "is empty"
            return DataError(
                f"{path} is not a Parquet file: it {start}"
                ".\n  To see what it is, run: feedline inspect PATH"
            )
        return DataError(
            f"{path} is cut short, or its footer is damaged: {_first_line(error)}\n"
            "  The footer is written last. Copy or write the file again."
        )

    def locate(self, row: int) -> str:
        return f"row {row:,} of {self.file.path}"

    @cached_property
    def leaves(self) -> dict[str, range]:
        """The numbers of the stored columns that make up each field."""
        stops = [0, *accumulate(_leaf_count(field.type) for field in self.schema)]
        return dict(zip(self.names, map(range, stops, stops[1:]), strict=True))

    @cached_property
    def int96_names(self) -> list[str]:
        return [
            name
            for name, leaves in self.leaves.items()
            if pa.types.is_timestamp(self.schema.field(name).type)
            and self.metadata.schema.column(leaves[0]).physical_type == "INT96"
        ]

    @cached_property
    def _chunks_are_sound(self) -> bool:
        """Whether the footer's entries for column chunks are safe to look at.

        Asked for a damaged entry, pyarrow aborts the process, whereas a read raises. A read
        checks all entries before the first page, so we let one run on zeros in place of the data.
        """
        try:
            zeros = pa.BufferReader(mmap.mmap(-1, self.file.size, access=mmap.ACCESS_READ))
            reader = pq.ParquetFile(zeros, metadata=self.metadata, pre_buffer=True)
            next(reader.iter_batches(1, use_threads=False), None)
        except _FAILURES as error:
            return "page header" in str(error)
        return False

    def _bytes_held(self, group: Any, names: Sequence[str]) -> int:
        """About how much memory these fields of a row group take."""
        leaves = [leaf for name in names for leaf in self.leaves[name]]
        if not self._chunks_are_sound:
            return int(max(group.total_byte_size, 8 * len(leaves) * group.num_rows))
        chunks = map(group.column, leaves)
        return sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)

    def has_nulls(self, name: str) -> bool | None:
        """What the footer says. None if only the data can tell."""
        for leaf in self.leaves[name]:
            column = self.metadata.schema.column(leaf)
            if column.max_definition_level == 0:
                continue
            if not self._chunks_are_sound:
                return None
            for group in (group for group in self.groups if group.num_rows):
                chunk = group.column(leaf)
                # pyarrow aborts on the statistics of a chunk whose type is damaged, too.
                stats = chunk.statistics if chunk.physical_type == column.physical_type else None
                if stats is None or not stats.has_null_count:
                    return None
                if stats.null_count:
                    # In a nested field, an empty list counts as a null too.
                    return None if _children(self.schema.field(name).type) else True
        return False

    def batches(self, number: int, names: Sequence[str]) -> Iterator[tuple[int, ArrowTable]]:
        """A row group in parts, each with its first row in the file."""
        names = [name for name in names if name in self.leaves]
        group, row, stop = self.groups[number], *self.starts[number : number + 2]
        try:
            held = self._bytes_held(group, names)
            size = max(1, min(_MOST_ROWS, _BATCH_BYTES * group.num_rows // max(1, held)))
            self._check_int96(number, names)
            for batch in self._batches(self._reader, number, names, size) if row < stop else ():
                if row + batch.num_rows > stop:
                    raise pa.ArrowInvalid("it holds more rows than the footer declares")
                batch.validate()
                yield row, batch
                row += batch.num_rows
            if row < stop:
                raise pa.ArrowInvalid("it holds fewer rows than the footer declares")
        except pa.ArrowMemoryError:
            raise
        except _FAILURES as error:
            self.file.check_unchanged()
            raise DataError(
                f"Row group {number} of {self.file.path} is damaged, from row {row:,} to row "
                f"{stop - 1:,}: {_first_line(error)}\n"
                '  Copy or write the file again, or pass on_error="skip" to read the rest.'
            ) from None

    def _batches(self, reader: Any, number: int, names: Sequence[str], size: int) -> Any:
        if names:
            return reader.iter_batches(size, [number], names, use_threads=False)
        count = self.groups[number].num_rows
        sizes = (min(size, count - start) for start in range(0, count, size))
        return (pa.record_batch({"": pa.nulls(n)}).select([]) for n in sizes)

    def _check_int96(self, number: int, names: Sequence[str]) -> None:
        """pyarrow wraps a date such as 9999-12-31 round in silence when it counts nanoseconds."""
        names = [name for name in self.int96_names if name in names]
        if not names or self._int96_unit != "ns":
            return
        row = self.starts[number]
        for batch in self._batches(self._open("s"), number, names, _MOST_ROWS):
            for name in names:
                seconds = batch.column(name).cast(pa.int64()).fill_null(0).to_numpy()
                if (far := np.abs(seconds) >= _SECONDS_IN_NANOSECONDS).any():
                    raise DataError(
                        f"field {name!r} is {seconds[far][0].astype('datetime64[s]')} in "
                        f"{self.locate(row + int(far.argmax()))}, which datetime64[ns] cannot "
                        f'hold.\n  Pass types={{{name!r}: "datetime64[us]"}}.'
                    )
            row += batch.num_rows


@contextmanager
def opened(file: File, int96_unit: str = "ns") -> Iterator[ParquetFile]:
    with ExitStack() as held:
        stream = held.enter_context(file.open())
        if file.is_local:  # pyarrow reads its own files without the interpreter's lock.
            stream = held.enter_context(pa.OSFile(file.location))
        yield ParquetFile(file, stream, int96_unit)


def _children(kind: Any) -> list[Any]:
    kind = getattr(kind, "storage_type", kind)
    return [kind.field(i).type for i in range(kind.num_fields)]


def _leaf_count(kind: Any) -> int:
    return sum(map(_leaf_count, _children(kind))) or 1


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
