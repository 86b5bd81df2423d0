"""What a call of `read_csv` or `read_matrix` asks for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from feedline._core.spec import Spec
from feedline._formats.arrow.selection import Selection
from feedline._formats.text_tables.column_types import Types, decided
from feedline._formats.text_tables.options import Options
from feedline._formats.text_tables.table import Survey, Table
from feedline._storage.files import Files


@dataclass(frozen=True)
class Request:
    reader: str
    files: Files
    options: Options
    wanted: Selection | Spec | None
    """The columns of a table and the types of some, or the dtype that a matrix was given."""

    @property
    def cache_key(self) -> list[str]:
        wanted = self.wanted
        choice = (
            (wanted.columns, wanted.schema, sorted(wanted.optional))
            if isinstance(wanted, Selection)
            else wanted
        )
        return [repr(self.options), repr(choice)]

    def given(self, table: Table) -> Mapping[str, Spec]:
        if isinstance(self.wanted, Selection):
            return self.wanted.schema
        return dict.fromkeys(table.first.names, self.wanted or Spec((), "float32"))

    def types(self, table: Table, survey: Survey) -> Types:
        names = table.first.names
        chosen = self.wanted.names(names) if isinstance(self.wanted, Selection) else names
        types = decided(chosen, survey.tallies, self.given(table), self.options)
        if isinstance(self.wanted, Selection):
            types.notes += self.wanted.lacking(chosen)
        elif self.wanted is None:
            types.columns = {n: replace(t, is_given=False) for n, t in types.columns.items()}
        return types

    def spec(self, types: Types) -> Any:
        specs = {name: column.spec for name, column in types.columns.items()}
        if isinstance(self.wanted, Selection):
            return specs
        return Spec((len(specs),), specs.popitem()[1].dtype)
