"""`from_table`: rows of a table that the user already holds. No table library is imported."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from feedline._core.origin import here
from feedline._core.structure import Index
from feedline._core.values import is_instance
from feedline._dataset import Dataset
from feedline._formats.arrays import Arrays
from feedline._formats.arrow.selection import Selection, selection
from feedline.errors import PlanError

_NOT_TABLES = {
    ("datasets", "DatasetDict"): 'Pick one of its splits, such as table["train"].',
    ("datasets", "IterableDataset"): "Use fl.from_generator(lambda: iter(table)).",
    ("polars", "LazyFrame"): "Call table.collect() first.",
    ("pandas", "Series"): "Call table.to_frame() first.",
    ("polars", "Series"): "Call table.to_frame() first.",
}


def from_table(
    table: Any,
    *,
    columns: Iterable[str] | None = None,
    schema: Mapping[str, Any] | None = None,
    types: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dict for each row of a pandas, Polars or Arrow table, or of a Hugging Face dataset.

    Types are as for `read_parquet`. Arrow data, memory-mapped or not, is not copied. A named or
    a time index of pandas becomes a field. `columns` picks fields, `types` sets the types of some,
    and `schema` lists every field to give with its type, as an `element_spec` does.

    >>> import pyarrow as pa
    >>> table = pa.table({"age": [31, None], "tags": [["a", "b"], []]})
    >>> fl.from_table(table).batch(2).peek()
    {'age': array([31., nan]), 'tags': Ragged([['a', 'b'], []], dtype=object)}
    """
    from feedline._formats.arrow.census import Census, check_names
    from feedline._formats.arrow.columns import stored_columns

    step, chosen = here("from_table"), selection("from_table", columns, schema, types)
    pairs, order = _columns_of(table, chosen)
    check_names([name for name, _ in pairs], f"The table of {step}")
    found = dict(pairs)
    names = chosen.names(list(found))
    census = Census()
    census.add_columns({name: found[name] for name in names if chosen.infers(name)}, step)
    return Dataset(Table(stored_columns(found, chosen.spec(names, census.spec()), order, step)))


class Table(Arrays):
    name = "from_table"


def _columns_of(table: Any, chosen: Selection) -> tuple[list[tuple[str, Any]], Index | None]:
    """The Arrow columns by name, and the rows of them that the table shows, unless it is all."""
    import pyarrow as pa

    if is_instance(table, "datasets", "Dataset"):
        return _hugging_face_columns(table, chosen.step)
    if is_instance(table, "pandas", "DataFrame"):
        return _pandas_columns(table, chosen), None
    advice = next((text for kind, text in _NOT_TABLES.items() if is_instance(table, *kind)), None)
    if advice is None and is_instance(table, "polars", "DataFrame"):
        table = table.to_arrow()
    elif advice is None and hasattr(table, "__arrow_c_stream__"):
        table = table if isinstance(table, pa.Table) else pa.table(table)
    else:
        raise PlanError(
            f"{chosen.step} needs a pandas, Polars or Arrow table or a Hugging Face dataset, but "
            f"got {type(table).__name__}.\n  "
            + (
                advice
                or "For arrays use fl.from_arrays, and for files a reader such as fl.read_csv."
            )
        )
    return list(zip(table.schema.names, table.columns, strict=True)), None


def _hugging_face_columns(dataset: Any, step: str) -> tuple[list[tuple[str, Any]], Index | None]:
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
    return [(name, dataset.data.column(name)) for name in shown], order


def _pandas_columns(frame: Any, chosen: Selection) -> list[tuple[str, Any]]:
    import pyarrow as pa

    index, labels = frame.index, []
    for level, name in enumerate(index.names):
        values = index.get_level_values(level)
        if name is None and index.nlevels == 1 and getattr(values.dtype, "kind", "") in "mM":
            name = "index"
        if name is not None and name not in frame.columns:
            labels.append((name, values))
    pairs = []
    for name, values in [*labels, *frame.items()]:
        try:
            wanted = chosen.wants(str(name))
            pairs.append(
                (str(name), pa.array(_plain(values), from_pandas=True) if wanted else None)
            )
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise PlanError(
                f"{chosen.step} cannot use column {name!r}: {str(error).rstrip('.')}.\n"
                f"  Give it one type, as with frame[{name!r}].astype(str), or leave it out with "
                "columns=."
            ) from None
    return pairs


def _plain(values: Any) -> Any:
    if is_instance(values.dtype, "pandas", "PeriodDtype"):
        return values.array.to_timestamp()  # Arrow would hold the number of each period.
    return values.array.to_dense() if is_instance(values.dtype, "pandas", "SparseDtype") else values
