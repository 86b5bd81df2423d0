"""The indexed source of every reader that can give its rows as stored columns."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline._core.positions import offsets_of
from feedline._core.row_mapping import FileRows
from feedline._core.structure import fields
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

    @property
    def file_rows(self) -> FileRows:
        return file_rows(self.files, self.rows_per_file)

    @property
    def identity(self) -> Hashable:
        # One `.npz` may hold an array for each part.
        arrays = tuple(dict(fields(self.spec))) if self.reader == "read_numpy" else ()
        return super().identity, arrays

    def row_name(self, row: int) -> str:
        files = self.file_rows
        (number,) = files.file_of(np.array([row]))
        return f"{self.row_word} {row - files.offsets[number]:,} of {self.files[number].path}"


def file_rows(files: Files, rows_per_file: Sequence[int]) -> FileRows:
    """For `Node.file_rows`."""
    return FileRows(
        lambda: [file.path for file in files],
        lambda: [file.location for file in files],
        offsets_of(np.array(rows_per_file, np.int64)),
        getattr(files, "is_listed", False),
    )
