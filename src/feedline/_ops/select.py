"""`select`."""

from dataclasses import dataclass, replace
from typing import Any

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, Columns, mapped
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.row_mapping import PER_ROW, RowMapping
from feedline._core.structure import Path
from feedline._ops.field_choice import Field, choose, chosen_paths, is_field, resolve
from feedline.errors import PlanError


def select(self: D, *fields: Field) -> D:
    """Keeps these fields, in this order: keys of a dict, or positions in a tuple.

    The source does not read the others.

    >>> fl.from_arrays({"a": [1], "b": [2], "c": [3]}).select("c", "a").to_numpy()
    {'c': array([3]), 'a': array([1])}
    """
    step = here("select")
    if not fields or not all(map(is_field, fields)):
        raise PlanError(
            f"{step} needs one or more keys or positions, but got {list(fields)!r}.\n"
            "  Spread a list: select(*names)."
        )
    plan = self._plan
    keys = fields if plan.spec_is_observed else [resolve(f, plan.spec, step) for f in fields]
    if len(set(keys)) < len(fields):
        raise PlanError(f"{step} names a field twice: {list(fields)!r}.")
    return self._then(Select(plan, fields))


@dataclass(frozen=True, eq=False, repr=False)
class Select(RowByRow):
    """Keeps the named fields of each element."""

    fields: tuple[Field, ...]

    name = "select"

    @property
    def row_mapping(self) -> RowMapping:
        return replace(PER_ROW, operation=self.fields)

    def arguments(self) -> str:
        shown = ", ".join(map(repr, self.fields[:4]))
        return shown + (f", and {len(self.fields) - 4} more" if len(self.fields) > 4 else "")

    @cached_property
    def spec(self) -> Any:
        return choose(self.input.spec, self.fields, self.label)

    @property
    def ragged_fields(self) -> frozenset[Path]:
        ragged = self.input.ragged_fields
        return ragged and chosen_paths(ragged, self.input.spec, self.fields)

    @property
    def fields_needed(self) -> frozenset[str] | None:
        names = frozenset(field for field in self.fields if isinstance(field, str))
        return names if len(names) == len(self.fields) else None

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        fields, step = self.fields, self.label
        if isinstance(block, Columns):
            return Columns(choose(block.data, fields, step), len(block))
        return mapped(block, lambda element, _: choose(element, fields, step))
