"""`read_parquet`."""

from collections.abc import Iterable, Mapping
from typing import Any

from feedline._core.origin import here
from feedline._dataset import Dataset
from feedline._formats.arrow.selection import selection
from feedline._formats.reader_arguments import reads_in_order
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
    from feedline._formats.parquet_files.nodes import ParquetRows, ParquetStream
    from feedline._formats.parquet_files.partitions import partition_values
    from feedline._formats.parquet_files.survey import surveyed

    step, chosen = here("read_parquet"), selection("read_parquet", columns, schema, types)
    files = resolve_paths(paths, step, kind="parquet", storage_options=storage_options)
    in_order = reads_in_order(files, streaming, on_error, "read_parquet")
    source = surveyed(files, partition_values(files, paths), chosen, in_order, on_error == "skip")
    if in_order:
        return Dataset(
            ParquetStream(files, source.spec, source, on_error=on_error, remarks=source.remarks)
        )
    return Dataset(ParquetRows(source, source.spec))
