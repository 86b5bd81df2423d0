"""`read_parquet`, `read_jsonl` and `from_table`. Each imports pyarrow only when it is called."""

from collections.abc import Iterable, Mapping
from typing import Any

from feedline._core.origin import here
from feedline._dataset import Dataset
from feedline._formats.file_format import dataset_of
from feedline._formats.parsed_fields import with_json_values
from feedline._formats.reader_arguments import json_selection, selection
from feedline._storage.paths import Paths, resolve_paths


def read_parquet(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    schema: Mapping[str, Any] | None = None,
    types: Mapping[str, Any] | None = None,
    streaming: bool | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dict for each row of Parquet files. Only the columns that the pipeline uses are read.

    A missing number is NaN, so integers and booleans with nulls are float64. Missing text is
    None. Lists batch into `fl.Ragged`, and structs are dicts. Folders such as `year=2024` become
    columns. `columns` picks fields, `types` sets the types of some, and `schema` does both: it
    lists every field to give with its type, as another dataset's `element_spec` does.

    `streaming=True` reads in order, without the cache folder. `on_error="skip"` does so too, and
    leaves out damaged row groups and unfit rows, which it counts.
    """
    from feedline._formats.arrow.parquet import parquet_source

    step, chosen = here("read_parquet"), selection("read_parquet", columns, schema, types)
    files = resolve_paths(paths, step, kind="parquet", storage_options=storage_options)
    return Dataset(parquet_source(files, paths, chosen, streaming, on_error))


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

    A file may instead hold one JSON array of records, as a `.json` file often does.

    The types come from every record. A key that a record lacks is missing there: NaN for a
    number, None for text, and empty for a list. Lists batch into `fl.Ragged`, objects are dicts,
    and text stays text, however it looks. `columns` picks fields, `types` sets the types of some,
    and `schema` lists every field to give with its type, as an `element_spec` does. A field of
    the type `object`, such as a chat with tool calls, keeps the values that `json.loads` gives.

    `streaming=True` reads in order, with types from a sample. `on_error="skip"` does so too, and
    leaves out the lines that are damaged or unfit, which it counts.
    """
    from feedline._formats.arrow.jsonl import JsonLines

    chosen = json_selection("read_jsonl", columns, schema, types)
    files = resolve_paths(paths, here("read_jsonl"), kind="jsonl", storage_options=storage_options)
    source = dataset_of(JsonLines(chosen), files, streaming, on_error)._plan
    return Dataset(with_json_values(source, chosen.as_json))


def from_table(
    table: Any,
    *,
    columns: Iterable[str] | None = None,
    schema: Mapping[str, Any] | None = None,
    types: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dict for each row of a pandas, Polars or Arrow table, or of a Hugging Face dataset.

    Types are as for `read_parquet`. Arrow data, memory-mapped or not, is not copied. A named or
    a time index of pandas becomes a field, and the names of a `ClassLabel` are the dataset's
    `class_names`. `columns` picks fields, `types` sets the types of some, and `schema` lists every
    field to give with its type, as an `element_spec` does.

    >>> import pyarrow as pa
    >>> table = pa.table({"age": [31, None], "tags": [["a", "b"], []]})
    >>> fl.from_table(table).batch(2).peek()
    {'age': array([31., nan]), 'tags': Ragged([['a', 'b'], []], dtype=object)}
    """
    from feedline._formats.arrow.frames import table_source

    return Dataset(table_source(table, selection("from_table", columns, schema, types)))
