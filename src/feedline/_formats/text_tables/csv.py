"""`read_csv` and `read_matrix`: tables in text files, as people save them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._dataset import Dataset
from feedline._formats.parsed_fields import ListCells, holds_lists
from feedline._formats.ranged import best_source
from feedline._formats.reader_arguments import Selection, is_stream, selection
from feedline._formats.text_tables.options import Options, checked_options
from feedline._storage.files import Files
from feedline._storage.paths import Paths, resolve_paths
from feedline.errors import PlanError


def read_csv(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    schema: Mapping[str, Any] | None = None,
    types: Mapping[str, Any] | None = None,
    missing: Collection[str | float] | str | float | None = None,
    header: bool | None = None,
    names: Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    quote: str | None = None,
    comment: str | None = None,
    skip_lines: int | Collection[int] | None = None,
    skip_footer: int | None = None,
    streaming: bool | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dict for each row of one or more text tables.

    The delimiter, decimal mark, encoding, header, titles, comments and footer are recognised.
    `explain()` shows what was guessed and which lines were left out, and each guess has an
    argument that overrides it. A file that could be read in two ways is a `DataError`.

    A column is int64, float64, bool or text. A missing number is NaN, and missing text is None.
    `columns` picks columns, `types` sets the types of some, and `schema` lists every column to
    give with its type, as another dataset's `element_spec` does. `missing` lists more cells that
    stand for no value. Without a header or `names`, the columns are `column_0`, `column_1`, ...
    `skip_lines` is a count from the top, or line numbers from 1. A type with a shape, such as
    `fl.Spec((2,), "float32")`, reads cells that hold lists, as pandas writes them.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp(), "prices.csv")
    >>> _ = path.write_text("Prices in 2024\\n\\nitem;price\\ntea;2,5\\ncake;?\\n")
    >>> fl.read_csv(path).to_numpy()
    {'item': array(['tea', 'cake'], dtype=object), 'price': array([2.5, nan])}
    """
    options = checked_options(
        "read_csv",
        missing=missing,
        header=header,
        names=names,
        delimiter=delimiter,
        decimal=decimal,
        encoding=encoding,
        quote=quote,
        comment=comment,
        skip_lines=skip_lines,
        skip_footer=skip_footer,
    )
    wanted = selection("read_csv", columns, schema, types)
    options = replace(options, asked_for=wanted.columns or tuple(wanted.schema))
    lists = {name: spec for name, spec in wanted.schema.items() if holds_lists(spec)}
    wanted = replace(wanted, schema=wanted.schema | dict.fromkeys(lists, Spec((), str)))
    for name, spec in wanted.schema.items():
        is_single = isinstance(spec, Spec) and not spec.shape
        if not is_single or not (spec.holds or spec.dtype.kind in "biufM"):
            raise PlanError(
                f"{here('read_csv')} needs schema= and types= to give one number, bool, date, "
                f"text or list for each column, but {name!r} is {spec}.\n"
                "  If it is an element_spec, take that before batch or windows."
            )
    files = resolve_paths(paths, here("read_csv"), storage_options=storage_options, kind="csv")
    rows = _dataset_of("read_csv", files, options, wanted, streaming, on_error)
    lists = {name: spec for name, spec in lists.items() if name in rows.element_spec}
    return Dataset(ListCells(rows._plan, lists)) if lists else rows


def read_matrix(
    paths: Paths,
    *,
    dtype: DTypeLike | None = None,
    missing: Collection[str | float] | str | float | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    quote: str | None = None,
    comment: str | None = None,
    skip_lines: int | Collection[int] | None = None,
    skip_footer: int | None = None,
    streaming: bool | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """The lines of a text file of numbers, as rows of shape `(columns,)`, also with one column.

    It recognises what `read_csv` does, and steps over a header. A bad cell, an empty one or a
    short row is a `DataError` that names its line and column. A NaN comes only from a cell that
    says `nan`, or from one that `missing` lists.

    Without `dtype` the rows are float32, and a number whose whole part that would change, such as a
    timestamp, is an error.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp(), "labels.txt")
    >>> _ = path.write_text("label\\n1\\n0\\n1\\n")
    >>> fl.read_matrix(path).to_numpy().shape
    (3, 1)
    """
    options = checked_options(
        "read_matrix",
        numbers_only=True,
        missing=missing,
        header=header,
        delimiter=delimiter,
        decimal=decimal,
        encoding=encoding,
        quote=quote,
        comment=comment,
        skip_lines=skip_lines,
        skip_footer=skip_footer,
    )
    cell = None if dtype is None else _cell_spec(dtype)
    files = resolve_paths(paths, here("read_matrix"), storage_options=storage_options, kind="csv")
    return _dataset_of("read_matrix", files, options, cell, streaming, on_error)


def _dataset_of(
    reader: str,
    files: Files,
    options: Options,
    wanted: Selection | Spec | None,
    streaming: bool | None,
    on_error: str,
) -> Dataset:
    # These load pyarrow.
    from feedline._formats.text_tables.sources import indexed_source, remote_table, stream_source
    from feedline._formats.text_tables.table import ReaderCall

    call = ReaderCall(reader, files, options, wanted)
    if is_stream(streaming, on_error, reader):
        return Dataset(stream_source(call, on_error))
    by_ranges, at_hand = partial(remote_table, call), partial(indexed_source, call)
    return Dataset(best_source(reader, files, streaming, by_ranges, at_hand))


def _cell_spec(dtype: DTypeLike) -> Spec:
    try:
        resolved = np.dtype(dtype)
    except TypeError:
        resolved = np.dtype(object)
    if resolved.kind not in "iuf" or resolved.itemsize > 8:
        raise PlanError(
            f"{here('read_matrix')} needs dtype to be a float or an integer type, not {dtype!r}.\n"
            "  fl.read_csv reads tables that have text."
        )
    return Spec((), resolved)
