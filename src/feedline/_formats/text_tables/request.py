"""What a call of `read_csv` or `read_matrix` asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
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
    wanted: Selection | Spec
    """The columns of a table and the types of some, or the type of every cell of a matrix."""

    @property
    def cache_key(self) -> list[str]:
        wanted = self.wanted
        choice = wanted if isinstance(wanted, Spec) else (wanted.columns, wanted.schema)
        return [repr(self.options), repr(choice)]

    def given(self, table: Table) -> Mapping[str, Spec]:
        if isinstance(self.wanted, Spec):
            return dict.fromkeys(table.first.names, self.wanted)
        return self.wanted.schema

    def types(self, table: Table, survey: Survey) -> Types:
        names = table.first.names
        chosen = names if isinstance(self.wanted, Spec) else self.wanted.names(names)
        return decided(chosen, survey.tallies, self.given(table), self.options)

    def spec(self, types: Types) -> Any:
        if isinstance(self.wanted, Spec):
            return Spec((len(types.columns),), self.wanted.dtype)
        return {name: column.spec for name, column in types.columns.items()}
