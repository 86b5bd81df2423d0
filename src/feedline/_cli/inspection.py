"""`feedline inspect`: what a path holds, and the line of Python that reads it."""

import math
import textwrap
from typing import Any

import numpy as np

from feedline._cli.source import Source
from feedline._cli.verification import read_through
from feedline._core.length import length_text
from feedline._core.ragged import Ragged
from feedline._core.spec import Spec
from feedline._core.structure import fields
from feedline._dataset import Dataset
from feedline._formats.npy import arrays_in_archive, equally_long
from feedline._formats.reader_arguments import LARGE_REMOTE_BYTES
from feedline._storage.files import Files
from feedline.errors import printable, redacted

VERSION = 1
_MOST_VALUES, _MOST_CHARACTERS = 8, 60
_MOST_FIELDS_SHOWN = 40


def inspection(source: Source, rows: int) -> dict[str, Any]:
    """The findings as JSON values. docs/formats.md lists the keys."""
    notes = []
    if source.format == "npz" and "columns" not in source.options:
        arrays = arrays_in_archive(source.files[0])
        chosen = next(iter(equally_long(arrays)), list(arrays))
        if others := [f"{name} {a.shape}" for name, a in arrays.items() if name not in chosen]:
            source = source.given(columns=chosen)
            notes.append(f"Its other arrays have other lengths: {', '.join(others)}.")
    is_large = source.files.size > LARGE_REMOTE_BYTES and source.format != "images"
    if is_large and not source.files[0].is_local:
        source = source.given(streaming=True)
        notes.append("The rows were not counted, for that would download them all.")
        dataset, count = source.read(), None
    else:
        # A look should not copy a large file into the cache folder.
        in_order = is_large and source.format in ("csv", "matrix", "jsonl", "parquet", "tfrecord")
        dataset = source.read(streaming=True) if in_order else source.read()
        count = len(dataset) if dataset._plan.indexed else read_through(dataset, None)
    files = _files_read(dataset, source)
    specs = dict(fields(dataset.element_spec))
    notes += dataset._plan.notes()
    if source.format == "csv" and all(spec.dtype.kind in "if" for spec in specs.values()):
        notes.append("Every column is numeric, so fl.read_matrix can give each row as one array.")
    return {
        "version": VERSION,
        "format": source.format,
        "compression": source.compression,
        "files": len(files),
        "bytes": files.size,
        "rows": count,
        "schema": [_field(path, spec) for path, spec in specs.items()],
        "sample": [_brief(row) for row in dataset.take(rows)],
        "notes": list(map(redacted, notes)),
        "python": source.python(),
    }


def _files_read(dataset: Dataset, source: Source) -> Files:
    """The reader may have left out some of a folder's files."""
    files = getattr(dataset._plan, "files", None)
    return files if isinstance(files, Files) else source.files


def _field(path: tuple[Any, ...], spec: Spec) -> dict[str, Any]:
    dtype = spec.holds.__name__ if spec.holds else str(spec.dtype)
    return {"name": ".".join(map(str, path)) or None, "dtype": dtype, "shape": list(spec.shape)}


def _brief(value: Any) -> Any:
    """A value as JSON can hold it, with long text and long arrays cut short."""
    if isinstance(value, dict):
        return {key: _brief(item) for key, item in value.items()}
    if isinstance(value, (np.ndarray, Ragged)):
        most = _MOST_VALUES if len(value.shape) == 1 else 2
        return [_brief(item) for item in value[:most]] + ["..."] * (len(value) > most)
    if isinstance(value, bytes):
        shown = repr(value[: _MOST_CHARACTERS // 2])
        return shown if len(value) <= _MOST_CHARACTERS // 2 else f"{shown}... {len(value):,} bytes"
    if isinstance(value, str):
        return value if len(value) <= _MOST_CHARACTERS else value[:_MOST_CHARACTERS] + "..."
    if isinstance(value, np.floating):
        return (
            float(str(value)) if math.isfinite(value) else None if np.isnan(value) else str(value)
        )
    if isinstance(value, np.generic) and value.dtype.kind in "biu":
        return value.item()
    return None if value is None else str(value)


def as_text(found: dict[str, Any]) -> str:
    packed = f", {found['compression']}" if found["compression"] else ""
    names = [printable(field["name"] or "(array)", one_line=True) for field in found["schema"]]
    width = max(map(len, names), default=0)
    lines = [
        f"format  {found['format']}{packed}",
        f"size    {length_text(found['files'], 'files')}, {length_text(found['bytes'], 'bytes')}",
        f"rows    {'not counted' if found['rows'] is None else format(found['rows'], ',')}",
        "schema",
    ]
    for name, field in list(zip(names, found["schema"], strict=True))[:_MOST_FIELDS_SHOWN]:
        lines.append(f"  {name:{width}}  {field['dtype']}{field['shape'] or ''}")
    if len(names) > _MOST_FIELDS_SHOWN:
        lines.append(f"  and {len(names) - _MOST_FIELDS_SHOWN:,} more, which --json lists")
    rows = [textwrap.shorten(repr(row), 400, placeholder=" ...") for row in found["sample"]]
    for title, items in (("first rows", rows), ("notes", found["notes"])):
        lines += (
            [title, *(f"  {printable(item, one_line=True)}" for item in items)] if items else []
        )
    return "\n".join([*lines, "python", f"  {printable(found['python'])}"])
