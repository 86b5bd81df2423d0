"""The last step of a plan that feeds a framework."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from feedline._adapters.ranks import in_step_with_other_ranks
from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, Mapped
from feedline._core.emptiness import empty_error
from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.structure import Path, field_name, map_fields, map_leaves
from feedline._core.values import UnfitValue
from feedline._cursor import Cursor
from feedline.errors import DataError

Convert = Callable[[Any], Any]
Finish = Callable[[Node], Node]


@dataclass(frozen=True, eq=False, repr=False)
class Converted(RowByRow):
    """As part of the plan, a conversion that fails is not counted as received."""

    convert_block: Callable[[Block], Block]

    name = "convert"

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return self.convert_block(block)


def by_block(convert_block: Callable[[Block], Block]) -> Finish:
    return lambda plan: Converted(plan, convert_block)


def by_element(convert: Convert) -> Finish:
    return by_block(partial(each_element, convert))


def each_element(convert: Convert, block: Block) -> Block:
    return Mapped(block, lambda element, _: convert(element), range(len(block)))


def convert_fields(convert: Convert, step: str, element: Any) -> Any:
    """`convert` of each field. Where it raises `UnfitValue`, the error names the field."""
    try:
        return map_leaves(convert, element)
    except UnfitValue:
        # Tracking each field's name would cost more than converting it, so it is done only now.
        def named(path: Path, value: Any) -> Any:
            try:
                return convert(value)
            except UnfitValue as error:
                raise DataError(f"{step} cannot convert {field_name(path)}: {error}.") from None

        return map_fields(named, element)


def next_epoch(cursor: Cursor, finish: Finish) -> Generator[Any, None, None]:
    """As `cursor.iterate`, but a whole epoch of nothing is an error."""
    start = cursor.upcoming()[1]
    is_empty = start.position == 0
    with closing(in_step_with_other_ranks(cursor.iterate(finish), start)) as elements:
        for element in elements:
            is_empty = False
            yield element
    if is_empty:
        raise empty_error(cursor.written)
