"""`read_matrix`: text files that hold nothing but numbers."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._dataset import Dataset
from feedline._formats.text_tables.csv import text_dataset
from feedline._formats.text_tables.options import checked_options
from feedline._storage.paths import Paths, resolve_paths
from feedline.errors import PlanError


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
    return text_dataset("read_matrix", files, options, cell, streaming, on_error)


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
