"""What a call of `read_csv` or `read_matrix` asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from feedline._core.spec import Spec
from feedline._formats.text_tables.column_types import Types, decided
from feedline._formats.text_tables.options import Options
from feedline._formats.text_tables.table import Survey, Table
from feedline._storage.files import Files
from feedline.errors import DataError


@dataclass(frozen=True)
class Request:
    reader: str
    files: Files
    options: Options
    schema: Mapping[str, Spec] | Spec
    """The types of some columns, or the one of every cell of a matrix."""

    def given(self, table: Table) -> Mapping[str, Spec]:
        first = table.first
        if isinstance(self.schema, Spec):
            return dict.fromkeys(first.names, self.schema)
        for name in self.schema.keys() - set(first.names):
            listed = ", ".join(map(repr, first.names[:12])) + ", ..." * (first.width > 12)
            raise DataError(
                f"schema= has {name!r}, but the columns of {first.file} are {listed}.\n"
                "  Leave it out of the schema, or name the columns with names=[...]."
            )
        return self.schema

    def types(self, table: Table, survey: Survey) -> Types:
        given, names = self.given(table), table.first.names
        # The order of the columns becomes that of a model's inputs, so a whole schema sets it.
        names = tuple(given) if len(given) == len(names) else names
        return decided(names, survey.tallies, given, self.options)

    def spec(self, types: Types) -> Any:
        if isinstance(self.schema, Spec):
            return Spec((len(types.columns),), self.schema.dtype)
        return {name: column.spec for name, column in types.columns.items()}
