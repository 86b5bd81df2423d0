"""`read_jsonl`."""

from collections.abc import Iterable, Mapping
from typing import Any

from feedline._core.origin import here
from feedline._dataset import Dataset
from feedline._formats.arrow.selection import selection
from feedline._formats.file_format import read_files
from feedline._storage.paths import Paths, resolve_paths


def read_jsonl(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    schema: Mapping[str, Any] | None = None,
    types: Mapping[str, Any] | None = None,
    streaming: bool | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dict for each line of JSON Lines files, which may be compressed.

    The types come from every record. A key that a record lacks is missing there: NaN for a
    number, None for text, and empty for a list. Lists batch into `fl.Ragged`, objects are dicts,
    and text stays text, however it looks. `columns` picks fields, `types` sets the types of some,
    and `schema` lists every field to give with its type, as an `element_spec` does.

    `streaming=True` reads in order, with types from a sample. `on_error="skip"` does so too, and
    leaves out the lines that are damaged or unfit, which it counts.
    """
    from feedline._formats.json_lines.nodes import JsonLines

    chosen = selection("read_jsonl", columns, schema, types)
    files = resolve_paths(paths, here("read_jsonl"), kind="jsonl", storage_options=storage_options)
    return read_files(JsonLines(chosen), files, streaming, on_error)
