"""Checks of the arguments that all readers share."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from feedline._core.arguments import flag, one_of
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._formats.tfrecord.feature import Feature, options_of
from feedline._storage.files import Files
from feedline.errors import PlanError

LARGE_REMOTE_BYTES = 1 << 30


def reads_in_order(files: Files, streaming: bool | None, on_error: str, reader: str) -> bool:
    """Whether the source is a stream. Checks both arguments, and refuses a large download."""
    skips = one_of(on_error, "on_error", reader, "raise", "skip") == "skip"
    if streaming is not None:
        if not flag(streaming, "streaming", reader) and skips:
            raise PlanError(
                f"{here(reader)} got on_error='skip', which makes a stream, and streaming=False.\n"
                "  Leave streaming out. To index what is left, add materialize()."
            )
        return bool(streaming)
    remote = sum(file.size for file in files if not file.is_local)
    if not skips and remote > LARGE_REMOTE_BYTES:
        raise PlanError(
            f"{here(reader)} would first download {remote / 1e9:,.1f} GB to index it.\n"
            "  Pass streaming=False to do so once, into the cache folder, for a length and a true "
            "shuffle; or streaming=True to read the files in order as they are needed."
        )
    return skips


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
