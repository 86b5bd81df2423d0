"""The column store: a folder of raw buffers, and a JSON file that says what they mean.

docs/formats.md defines the format. `ColumnWriter` writes it, and `open_store` maps it.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.ragged import Column
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index, leaves, map_leaves
from feedline._storage.dtypes import as_descr as as_descr
from feedline._storage.dtypes import dtype_from_json
from feedline._storage.files import Unavailable
from feedline._storage.mapping import MappedFile
from feedline._storage.stored import InMemory, PackedRagged, PackedText, Stored
from feedline.errors import DataError

FORMAT = "feedline-columns"
VERSION = 1
MANIFEST = "columns.json"

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Store:
    columns: Any
    """An element's structure, with a `Stored` column at each leaf."""
    metadata: Any
    """The JSON values that the writer's caller added."""
    folder: Path | None = None
    """None if it is held in memory."""

    def __len__(self) -> int:
        return len(leaves(self.columns)[0])


def open_store(folder: Path) -> Store:
    """Maps a finished store. One that is unfinished, cut or of another version is a `DataError`."""
    source = _Folder(folder.absolute())
    columns = from_layout(source.manifest["layout"], lambda leaf: _Mapped(source, leaf))
    return Store(columns, source.manifest["metadata"], folder)


def from_layout(layout: dict[str, Any], column: Callable[[dict[str, Any]], Stored]) -> Any:
    if layout["kind"] == "tuple":
        return tuple(from_layout(item, column) for item in layout["items"])
    if layout["kind"] == "dict":
        return {key: from_layout(item, column) for key, item in layout["items"]}
    return column(layout)


def column_of(layout: dict[str, Any], buffer: Callable[[int], Array]) -> Stored:
    """One column, over the buffers that its layout names by number."""
    if layout["kind"] == "array":
        dtype = dtype_from_json(layout["dtype"])
        if dtype.hasobject:
            raise ValueError("a buffer cannot hold objects")
        shape = (layout["rows"], *layout["shape"])
        return InMemory(np.ndarray(shape, dtype, buffer(layout["data"])))
    offsets = buffer(layout["offsets"]).view("<i8")
    if layout["kind"] == "ragged":
        return PackedRagged(column_of(layout["values"], buffer), offsets)
    missing = buffer(layout["missing"]).view(bool)
    holds = {"str": str, "bytes": bytes}[layout["kind"]]
    return PackedText(buffer(layout["data"]), offsets, holds, missing, tuple(layout["shape"]))


class _Folder:
    """Every file is mapped at once, so the folder may be deleted while it is in use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.manifest = json.loads((path / MANIFEST).read_bytes())
            found = (self.manifest["format"], self.manifest["version"])
            if found != (FORMAT, VERSION):
                raise DataError(
                    f"{path} holds {found[0]} of version {found[1]}, and this release of Feedline "
                    f"reads {FORMAT} of version {VERSION}.\n  Upgrade Feedline, or delete it."
                )
            self.maps = {name: self._map(name, n) for name, n in self.manifest["files"].items()}
            map_leaves(len, from_layout(self.manifest["layout"], self.column))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(
                f"The stored columns in {path} are unfinished or damaged ({error}).\n"
                "  Delete the folder, and they are written again."
            ) from error

    def __reduce__(self) -> Any:
        return _Folder, (self.path,)

    def _map(self, name: str, size: int) -> MappedFile:
        mapping = MappedFile(self.path / os.path.basename(name))
        if len(mapping.content) != size:
            raise ValueError(f"{name} has {len(mapping.content):,} bytes, not {size:,}")
        return mapping

    def column(self, layout: dict[str, Any]) -> Stored:
        return column_of(layout, self._buffer)

    def _buffer(self, number: int) -> Array:
        name, start, size = self.manifest["buffers"][number]
        return self.maps[name].content[start : start + size]

    def files_of(self, layout: dict[str, Any]) -> dict[str, MappedFile]:
        """The paths and maps of the files that hold one column."""
        numbers = [layout[key] for key in ("data", "offsets", "missing") if key in layout]
        names = {self.manifest["buffers"][number][0] for number in numbers}
        inner = self.files_of(layout["values"]) if "values" in layout else {}
        return {**inner, **{str(self.path / name): self.maps[name] for name in names}}


class _Mapped(Stored):
    """A column on disk. It pickles as a reference to its folder."""

    def __init__(self, folder: _Folder, layout: dict[str, Any]) -> None:
        self.folder, self.layout = folder, layout
        self.column, self.files = folder.column(layout), folder.files_of(layout)

    def __reduce__(self) -> Any:
        return _Mapped, (self.folder, self.layout)

    def __len__(self) -> int:
        return len(self.column)

    @cached_property
    def spec(self) -> Spec:
        return self.column.spec

    def take(self, rows: Index) -> Column:
        return self._checked(self.column.take, rows)

    def spans(self, starts: Index, size: int, stride: int) -> Array:
        return self._checked(self.column.spans, starts, size, stride)

    def _checked(self, read: Callable[..., _Result], *arguments: Any) -> _Result:
        """A file that was deleted stays whole, and one that was cut does not."""
        for path, mapping in self.files.items():
            with suppress(OSError):
                if os.stat(path).st_size < len(mapping.content):
                    raise _cut(path)
        try:
            return read(*arguments)
        finally:
            for path, mapping in self.files.items():
                if mapping.has_failed:
                    raise _cut(path)


def _cut(path: str) -> Unavailable:
    return Unavailable(f"{path} was cut while in use.\n  Build the dataset again.")
