"""The `columns=`, `schema=` and `types=` of a table. It needs no pyarrow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from feedline._core.cached import cached_property
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._formats.reader_arguments import checked_columns, checked_schema
from feedline._ops.field_choice import resolve
from feedline._storage.files import listed
from feedline.errors import PlanError

CLOSE_NAMES = 0.75
"""How alike two names must be for one to pass for a misspelling of the other."""


@dataclass(frozen=True)
class Selection:
    step: str
    columns: tuple[str, ...] | None
    schema: dict[str, Any]
    """The types that were given, of some fields or of all."""
    optional: frozenset[str] = frozenset()
    """The fields of `schema=`, which the data may lack, as new rows lack the target."""

    @cached_property
    def _wanted(self) -> frozenset[str]:
        return frozenset(self.columns or ())

    def wants(self, name: str) -> bool:
        return self.columns is None or name in self._wanted

    def infers(self, name: str) -> bool:
        return self.wants(name) and name not in self.schema

    def names(self, found: Sequence[str]) -> list[str]:
        """The fields to give, in order, out of those that the data has."""
        known = dict.fromkeys(found)
        if not known:
            raise PlanError(f"{self.step} finds no columns.")
        unlisted = [name for name in known if not self.wants(name)]
        for name in self.columns or self.schema:
            may_lack = name in self.optional and len(unlisted) < len(known)
            if name not in known and (
                not may_lack or get_close_matches(name, unlisted, 1, CLOSE_NAMES)
            ):
                resolve(name, known, self.step)
        return [name for name in self.columns or known if name in known]

    def lacking(self, names: Iterable[str]) -> list[str]:
        """For `explain`: the fields of `schema=` that are not among these."""
        absent = sorted(self.optional.difference(names))
        return [f"In schema=, but not in the data: {listed(absent)}."] if absent else []

    def spec(self, names: Sequence[str], inferred: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.schema.get(name) or inferred[name] for name in names}


def selection(reader: str, columns: Iterable[str] | None, schema: Any, types: Any) -> Selection:
    """A schema is `columns` and `types` in one."""
    step, names = here(reader), checked_columns(columns, reader)
    whole, some = _nested(schema, reader, "schema"), _nested(types, reader, "types")
    if whole and names:
        raise PlanError(
            f"{step} got columns= and schema=, and each lists the fields to give.\n"
            "  To set the types of some of the columns, pass types= in place of schema=."
        )
    names = names or tuple(whole) or None
    if names and (unused := [name for name in some if name not in names]):
        raise PlanError(
            f"{step} has {unused[0]!r} in types=, but {'schema' if whole else 'columns'}= leaves "
            "that field out."
        )
    return Selection(step, names, whole | some, frozenset(whole.keys() - some.keys()))


def _nested(schema: Any, reader: str, argument: str) -> dict[str, Any]:
    checked = checked_schema(schema, reader, Mapping, argument=argument) or {}
    for name, kind in checked.items():
        if isinstance(kind, Spec) and None in kind.shape[kind.shape.count(None) :]:
            sizes = (None,) * (len(kind.shape) - kind.shape[::-1].index(None))
            raise PlanError(
                f"{here(reader)} cannot read {name!r} as {kind}: a list of fixed length cannot "
                f"hold lists that vary.\n  Give it the shape {sizes + kind.shape[len(sizes) :]}."
            )
    return {
        name: _nested(kind, reader, argument) if isinstance(kind, Mapping) else kind
        for name, kind in checked.items()
    }
