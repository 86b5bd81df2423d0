"""`read_parquet`, `read_jsonl` and `from_table`. Each imports pyarrow only when it is called."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from feedline._core.origin import here
from feedline._core.structure import Index
from feedline._core.values import is_instance
from feedline._dataset import Dataset
from feedline._formats.arrays import Arrays
from feedline._formats.file_format import dataset_of, stored_source
from feedline._formats.json_values import with_json_values
from feedline._formats.ranged import best_source
from feedline._formats.reader_arguments import Selection, is_stream, json_selection, selection
from feedline._storage.files import listed
from feedline._storage.paths import Paths, resolve_paths
from feedline.errors import PlanError

_NOT_TABLES = {
    ("datasets", "DatasetDict"): 'Pick one of its splits, such as table["train"].',
    ("datasets", "IterableDataset"): "Use fl.from_generator(lambda: iter(table)).",
    ("polars", "LazyFrame"): "Call table.collect() first.",
    ("pandas", "Series"): "Call table.to_frame() first.",
    ("polars", "Series"): "Call table.to_frame() first.",
    ("pyarrow", "ChunkedArray"): "For one column, use fl.from_arrays.",
}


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
    from feedline._formats.arrow.jsonl_ranges import remote_lines

    chosen = json_selection("read_jsonl", columns, schema, types)
    files = resolve_paths(paths, here("read_jsonl"), kind="jsonl", storage_options=storage_options)
    form = JsonLines(chosen)
    if is_stream(streaming, on_error, form.name):
        source = dataset_of(form, files, streaming, on_error)._plan
    else:
        by_ranges, at_hand = partial(remote_lines, form, files), partial(stored_source, form, files)
        source = best_source(form.name, files, streaming, by_ranges, at_hand)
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
    from feedline._formats.arrow import frames, metadata
    from feedline._formats.arrow.schema import check_names

    step, chosen = here("from_table"), selection("from_table", columns, schema, types)
    order, labels = None, {}
    if is_instance(table, "pandas", "DataFrame"):
        pairs, own_names = frames.pandas_columns(table), set(map(str, table.columns))
    elif is_instance(table, "polars", "DataFrame"):
        pairs = [(column.name, column) for column in table.get_columns()]
        own_names = set(table.columns)
    else:
        arrow, order = _arrow_table(table, chosen)
        pairs, labels = frames.arrow_columns(arrow), metadata.class_labels(arrow.schema, chosen)
        own_names = set(arrow.schema.names)
    check_names([name for name, _ in pairs], f"The table of {step}")
    left_out = [name for name, _ in pairs if metadata.is_row_label(name, chosen)]
    found = {name: column for name, column in pairs if name not in left_out}
    names = chosen.names(list(found))
    ready, spec = frames.converted({name: found[name] for name in names}, chosen)
    remarks = chosen.lacking(names)
    if left_out:
        remarks.append(f"{metadata.LEFT_OUT}: {listed(left_out)}.")
    if index := [name for name in names if name not in own_names]:
        remarks.append(f"{metadata.FROM_INDEX}: {listed(index)}.")
    stored = frames.stored_columns(ready, spec, order, step)
    return Dataset(Table(stored, metadata.class_names(labels), tuple(remarks)))


@dataclass(frozen=True, eq=False, repr=False)
class Table(Arrays):
    """The source of `from_table`."""

    classes: tuple[str, ...] | None = None
    remarks: tuple[str, ...] = ()

    name = "from_table"

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.classes

    def notes(self) -> list[str]:
        return list(self.remarks)


def _arrow_table(table: Any, chosen: Selection) -> tuple[Any, Index | None]:
    """The table in Arrow, and the rows of it that are shown, unless that is all of them."""
    import pyarrow as pa

    if is_instance(table, "datasets", "Dataset"):
        return _hugging_face_table(table, chosen.step)
    advice = next((text for kind, text in _NOT_TABLES.items() if is_instance(table, *kind)), None)
    if isinstance(table, np.ndarray) and table.dtype.names:
        advice = "Use fl.from_arrays({name: table[name] for name in table.dtype.names})."
    if advice is not None or not hasattr(table, "__arrow_c_stream__"):
        raise PlanError(
            f"{chosen.step} needs a pandas, Polars or Arrow table or a Hugging Face dataset, but "
            f"got {type(table).__name__}.\n  "
            + (
                advice
                or "For arrays use fl.from_arrays, and for files a reader such as fl.read_csv."
            )
        )
    return table if isinstance(table, pa.Table) else pa.table(table), None


def _hugging_face_table(dataset: Any, step: str) -> tuple[Any, Index | None]:
    form = dataset.format
    if form["type"] == "custom":
        raise PlanError(
            f"{step} reads the stored rows, and would miss the transform that this dataset has.\n"
            "  Use fl.from_sequence(dataset), or pass dataset.with_format(None) and map afterwards."
        )
    shown = dataset.column_names if form["output_all_columns"] else form["columns"]
    # select, shuffle and filter leave the table as it is, and keep row numbers beside it.
    indices = dataset._indices
    order = None if indices is None else indices.column(0).to_numpy().astype(np.int64)
    # The table's own metadata may be older than the features, or come from pandas.
    stated = dataset.features.arrow_schema.metadata
    return dataset.data.table.select(shown).replace_schema_metadata(stated), order
