"""The `columns=` and `schema=` of a table whose own types are known. It needs no pyarrow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline._core.origin import here
from feedline._formats.reader_arguments import checked_schema
from feedline._ops.field_choice import resolve
from feedline.errors import PlanError


@dataclass(frozen=True)
class Selection:
    step: str
    columns: tuple[str, ...] | None
    schema: dict[str, Any]

    def wants(self, name: str) -> bool:
        return self.columns is None or name in self.columns

    def infers(self, name: str) -> bool:
        return self.wants(name) and name not in self.schema

    def names(self, found: Sequence[str]) -> list[str]:
        """The fields to give, in order, out of those that the data has."""
        known = dict.fromkeys(found)
        if not known:
            raise PlanError(f"{self.step} finds no columns.")
        for name in self.columns or self.schema:
            resolve(name, known, self.step)
        if self.columns is not None:
            return list(self.columns)
        # Another dataset's element_spec also brings the columns into that dataset's order.
        return list(self.schema if self.schema.keys() == known.keys() else known)

    def spec(self, names: Sequence[str], inferred: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.schema.get(name) or inferred[name] for name in names}


def selection(reader: str, columns: Iterable[str] | None, schema: Any) -> Selection:
    names = None
    if columns is not None:
        is_list = isinstance(columns, Iterable) and not isinstance(columns, (str, set, frozenset))
        names = tuple(columns) if is_list else ()
        if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
            raise PlanError(
                f"{here(reader)} needs columns= to be a list of names, each given once, not "
                f"{repr(columns)[:80]}."
            )
    return Selection(here(reader), names, {} if schema is None else _nested_schema(schema, reader))


def _nested_schema(schema: Any, reader: str) -> dict[str, Any]:
    checked = checked_schema(schema, reader, Mapping) or {}
    return {
        name: _nested_schema(kind, reader) if isinstance(kind, Mapping) else kind
        for name, kind in checked.items()
    }
