"""Checks of the arguments that all readers share. They need no pyarrow."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher, get_close_matches
from typing import Any

import numpy as np

from feedline._core.arguments import flag, one_of
from feedline._core.cached import cached_property
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._formats.tfrecord.feature import Feature, options_of
from feedline._ops.field_choice import resolve
from feedline._storage.files import Files, listed
from feedline.errors import PlanError

LARGE_REMOTE_BYTES = 1 << 30
CLOSE_NAMES = 0.75
"""How alike two names must be for one to pass for a misspelling of the other."""


def is_stream(streaming: bool | None, on_error: str, reader: str) -> bool:
    """Whether the source is a stream. Checks both arguments."""
    skips = one_of(on_error, "on_error", reader, "raise", "skip") == "skip"
    if streaming is not None:
        if not flag(streaming, "streaming", reader) and skips:
            raise PlanError(
                f"{here(reader)} got on_error='skip', which makes a stream, and streaming=False.\n"
                "  Leave streaming out. To index what is left, add materialize()."
            )
        return bool(streaming)
    return skips


def is_large_download(files: Files) -> bool:
    return files.remote_size > LARGE_REMOTE_BYTES


def refuse_large_download(files: Files, streaming: bool | None, reader: str) -> None:
    if streaming is None and is_large_download(files):
        raise PlanError(
            f"{here(reader)} would first download {files.remote_size / 1e9:,.1f} GB to index it, "
            "for it cannot read these files by ranges.\n  Pass streaming=False to do so once, into "
            "the cache folder, for a length and a true shuffle; or streaming=True to read the "
            "files in order as they are needed."
        )


def checked_columns(columns: Any, reader: str) -> tuple[str, ...] | None:
    if columns is None:
        return None
    is_list = isinstance(columns, Iterable) and not isinstance(columns, (str, set, frozenset))
    names = tuple(columns) if is_list else ()
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise PlanError(
            f"{here(reader)} needs columns= to be a list of names, each given once, not "
            f"{repr(columns)[:80]}."
        )
    return names


def checked_schema(
    schema: Any, reader: str, *also: type, argument: str = "schema"
) -> dict[str, Any] | None:
    """`schema=` or `types=` as a dict of `Spec`. A dtype, `str` or `bytes` is a single value.

    Instances of `also`, which are a reader's own kinds of field, pass as they are.
    """
    if schema is None:
        return None
    example = (
        f"  For example {argument}="
        '{"price": "float32", "name": str, "ids": fl.Spec((None,), "int64")}, '
        "or the element_spec of another dataset before it is batched."
    )
    if not isinstance(schema, Mapping) or not schema:
        raise PlanError(
            f"{here(reader)} needs {argument}= to be a dict of one or more fields, not "
            f"{repr(schema)[:80]}.\n{example}"
        )
    checked = {}
    for name, kind in schema.items():
        checked[name] = kind if isinstance(kind, (Spec, *also)) else _single_value(kind)
        if not isinstance(name, str) or checked[name] is None:
            raise PlanError(
                f"{here(reader)} needs {argument}= to give a dtype or an fl.Spec for each name, "
                f"but got {name!r}: {kind!r}.\n{example}"
            )
        if isinstance(kind, Feature) and Feature not in also and (options := options_of(kind)):
            raise PlanError(
                f"{here(reader)} cannot apply {name!r}: {kind!r}, because only read_tfrecord "
                f"knows {next(iter(options))}=.\n"
                "  Give an fl.Spec instead. To fill in missing values, use an fl.Encoder."
            )
    return checked


def _single_value(kind: Any) -> Spec | None:
    if not isinstance(kind, (str, type, np.dtype)):
        return None
    try:
        spec = Spec((), kind)
    except PlanError:
        return None
    return None if spec.dtype == object and spec.holds is None else spec


@dataclass(frozen=True)
class Selection:
    """The fields that `columns=`, `schema=` and `types=` ask for, and their given types."""

    step: str
    columns: tuple[str, ...] | None
    schema: dict[str, Any]
    """The types that were given, of some fields or of all."""
    optional: frozenset[str] = frozenset()
    """The fields of `schema=`, which the data may lack, as new rows lack the target."""
    as_json: frozenset[str] = frozenset()
    """The fields whose type was given as `object`. `schema` has them as text, which is JSON."""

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


def json_selection(
    reader: str, columns: Iterable[str] | None, schema: Any, types: Any
) -> Selection:
    """As `selection`, for a reader that can give a field as it is: with the type `object`."""

    def with_specs(given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {name: Spec((), object) if kind is object else kind for name, kind in given.items()}

    chosen = selection(reader, columns, with_specs(schema), with_specs(types))
    names = [n for n, kind in chosen.schema.items() if kind == Spec((), object) and not kind.holds]
    as_text = chosen.schema | dict.fromkeys(names, Spec((), str))
    return replace(chosen, schema=as_text, as_json=frozenset(names))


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


def likely_meant(name: str, others: Iterable[str]) -> str | None:
    """The one of `others` that is nearly `name`.

    Names of one family are no slips: "image/mask" beside "image/area", or "age_1" beside "age_2".
    """
    digits = re.findall(r"\d+", name)
    for other in others:
        parts = [text.lower().split("/") for text in (name, other)]
        shared = set(parts[0]) & set(parts[1])
        ours, theirs = ("/".join(part for part in side if part not in shared) for side in parts)
        matcher = SequenceMatcher(None, ours, theirs)
        if re.findall(r"\d+", other) == digits and matcher.ratio() >= 0.8:
            return other
    return None
