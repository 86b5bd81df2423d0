"""The indexed source of every reader that can give its rows as stored columns."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from feedline._formats.arrays import Arrays
from feedline._storage.files import Files


@dataclass(frozen=True, eq=False, repr=False)
class FileColumns(Arrays):
    reader: str
    """The function that the user called."""
    files: Files
    rows_per_file: Sequence[int]
    remarks: Sequence[str] = ()
    """For `explain`: what was guessed, and what was left out."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that must be the same when a state is loaded, besides schema and content."""
    row_word: str = "row"

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.reader

    def arguments(self) -> str:
        return self.files.arguments()

    def notes(self) -> list[str]:
        # The samples of tar shards are no series.
        series = self.files.series_notes() if self.row_word != "sample" else []
        return [*self.files.notes(), *self.remarks, *series]

    def settings(self) -> dict[str, Any]:
        return {**self.files.listing, **self.options, **super().settings()}

    def row_name(self, row: int) -> str:
        starts = [0, *accumulate(self.rows_per_file)]
        number = bisect_right(starts, row) - 1
        return f"{self.row_word} {row - starts[number]:,} of {self.files[number].path}"
