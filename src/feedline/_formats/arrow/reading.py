"""What the readers of Parquet and JSON Lines do with each Arrow table that they get."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.positions import offsets_of
from feedline._core.spec import Spec
from feedline._core.structure import Path, field_name, leaves
from feedline._formats.arrow import layouts
from feedline._formats.arrow.census import natural_dtype
from feedline._formats.arrow.convert import UnfitRow, to_columns, unfit_row
from feedline._formats.arrow.layouts import ArrowArray, ArrowTable
from feedline._formats.arrow.scalars import first_value
from feedline._formats.file_stream import Damage, Piece
from feedline._storage.stored import PackedText

Locate = Callable[[int], str]
_FAMILIES = {"i": "f", "u": "f"}


def storable(table: ArrowTable, spec: dict[str, Any], locate: Locate) -> dict[str, Any]:
    """As `to_columns`, for a `ColumnWriter`, which takes text without Python objects."""
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    packed = {name: _packed(columns.get(name), wanted) for name, wanted in spec.items()}
    rest = to_columns(table, {k: v for k, v in spec.items() if packed[k] is None}, locate)
    return {name: rest[name] if text is None else text for name, text in packed.items()}


def _packed(column: ArrowArray, spec: Any) -> PackedText | None:
    if not isinstance(spec, Spec) or spec.shape or spec.holds is None or column is None:
        return None
    array, *more = layouts.chunks_of(column)
    is_alike = layouts.is_text if spec.holds is str else layouts.is_binary
    if more or not len(array) or not is_alike(array.type):
        return None
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return None  # The conversion names the row.
    array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
    content = np.frombuffer(data or b"", np.uint8)
    return PackedText(content, bounds, spec.holds, layouts.missing_mask(array))


def check_as_inferred(table: ArrowTable, inferred: dict[str, Any], locate: Locate) -> None:
    """Raises `UnfitRow` for a field that was not foreseen, or a value of another sort.

    The conversion would drop the first, and turn "12" into 12, as it does for a given schema.
    `inferred` is from `Census.as_found`.
    """
    for name, column in zip(table.schema.names, table.columns, strict=True):
        start = 0
        for chunk in layouts.chunks_of(column):
            if (found := _surprise(chunk, inferred.get(name), (name,))) is not None:
                position, path, what, spec = found
                seen = "the sample that the schema came from has no such field"
                cure = "Name it in types=, or list the fields to read in columns="
                if spec is not None:
                    seen = (
                        f"it was {spec if isinstance(spec, Spec) else 'a group of fields'} before"
                    )
                    cure = f"Mend the data, or read it as text with types={{{name!r}: str}}"
                where = locate(start + position)
                message = f"{field_name(path)} is {what} in {where}, but {seen}.\n  {cure}."
                raise unfit_row(start + position, message)
            start += len(chunk)


def _surprise(array: ArrowArray, spec: Any, path: Path) -> tuple[int, Path, str, Any] | None:
    array = layouts.decoded(array)
    if array.null_count == len(array):
        return None
    if spec is not None and layouts.is_list(array.type) and all(s.shape for s in leaves(spec)):
        if (found := _surprise(array.flatten(), spec, path)) is None:
            return None
        offsets = offsets_of(layouts.list_lengths(array))
        return (int(np.searchsorted(offsets, found[0], side="right")) - 1, *found[1:])
    if isinstance(spec, dict) and pa.types.is_struct(array.type):
        children = zip((field.name for field in array.type), array.flatten(), strict=True)
        surprises = (_surprise(child, spec.get(key), (*path, key)) for key, child in children)
        return next(filter(None, surprises), None)
    if isinstance(spec, Spec) and (dtype := natural_dtype(array.type)) is not None:
        kinds = (dtype.kind, np.dtype(spec.holds or spec.dtype).kind)
        if len({_FAMILIES.get(k, k) for k in kinds}) == 1:
            return None
    cell = first_value(array)
    return cell.position, path, cell.what, spec


def fitting_pieces(
    table: ArrowTable,
    convert: Callable[[ArrowTable, Locate], Any],
    locate: Locate,
    token_at: Callable[[int], Any],
) -> Iterator[Piece | Damage]:
    """Runs of converted rows, and `Damage` for each row that is unfit."""
    pending: list[tuple[int, int] | Damage] = [(0, table.num_rows)]
    while pending:
        if isinstance(item := pending.pop(), Damage):
            yield item
            continue
        start, stop = item
        if start == stop:
            continue
        try:
            data = convert(table.slice(start, stop - start), _shifted(locate, start))
        except UnfitRow as error:
            # Halving what is left keeps the work small when many rows are unfit.
            bad = start + error.row
            middle = (bad + 1 + stop) // 2
            pending += [(middle, stop), (bad + 1, middle), Damage(error), (start, bad)]
        else:
            yield Piece(data, token_at(start))


def _shifted(locate: Locate, start: int) -> Locate:
    return lambda row: locate(start + row)
