"""The source that reads its files in order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar

from feedline._core.blocks import Columns
from feedline._core.cached import cached_property
from feedline._core.structure import leaves
from feedline._formats.file_stream import Damage, FileStream, Piece, are_counts
from feedline._formats.tfrecord.decode import READ_RAW, Decoder
from feedline._formats.tfrecord.scan import Stretch, record_error, scan
from feedline._kernels.framing import HEADER
from feedline._storage.files import File


@dataclass(frozen=True, eq=False, repr=False)
class StreamedRecords(FileStream):
    """A token is a record's offset in the unpacked file, and its number."""

    decoder: Decoder

    name = "read_tfrecord"
    row_word: ClassVar[str] = "record"

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), **self.decoder.settings()}

    @cached_property
    def _narrow_decoder(self) -> Decoder:
        keys = frozenset(self.schema) if isinstance(self.schema, dict) else frozenset()
        return self.decoder.narrowed(keys) or self.decoder

    def is_token(self, token: Any) -> bool:
        return are_counts(token, 2)

    def read_file(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        offset, number = token or (0, 0)
        with closing(scan(file, offset, number, mend=self.on_error == "skip")) as items:
            for item in items:
                yield from self._pieces(file, item) if isinstance(item, Stretch) else [item]

    def _pieces(self, file: File, stretch: Stretch) -> Iterator[Piece | Damage]:
        records, offset, first = stretch
        data, problems = self._narrow_decoder.decode(records)
        count = len(records.starts)
        if not leaves(data):
            featureless = dict.fromkeys(range(count), f"has no features.\n  {READ_RAW}")
            problems = featureless | problems
        rows, start = Columns(data, count - len(problems)), 0
        for left_out, stop in enumerate([*sorted(problems), count]):
            if start < stop:
                token = (offset + int(records.starts[start]) - HEADER, first + start)
                yield Piece(rows.slice(start - left_out, stop - left_out).data, token)
            if stop < count:
                yield Damage(record_error(file, first + stop, problems[stop]))
            start = stop + 1
