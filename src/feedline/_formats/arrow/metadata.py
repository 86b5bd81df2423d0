"""What pandas and Hugging Face datasets say about a table in its metadata."""

import json
import re
from functools import cache
from typing import Any

import pyarrow as pa

from feedline._formats.arrow import layouts
from feedline._formats.arrow.layouts import ArrowField, ArrowSchema, ArrowType
from feedline._formats.reader_arguments import Selection

LEFT_OUT = "Left out as the row labels of pandas, unless columns= names them"
FROM_INDEX = "The index of pandas, which columns= can leave out"
_ROW_LABELS = re.compile(r"__index_level_\d+__")
_STATED_TYPES = re.compile(rb"pandas\.period|datasets\..*Array\dDExtensionType")


def is_row_label(name: str, chosen: Selection) -> bool:
    """pandas saves an index without a name as a column, which must not pass for a feature."""
    return bool(_ROW_LABELS.fullmatch(name)) and name not in (chosen.columns or chosen.schema)


def _entry(schema: ArrowSchema, *keys: str) -> Any:
    """A part of the JSON under the first key. None if it is absent or damaged."""
    try:
        value = json.loads(schema.metadata[keys[0].encode()])
        for key in keys[1:]:
            value = value[key]
    except (LookupError, TypeError, ValueError):
        return None
    return value


def named_range(schema: ArrowSchema, rows: int) -> dict[str, range]:
    """A named index of evenly spaced numbers, which pandas saves as its bounds alone."""
    try:
        (index,) = _entry(schema, "pandas", "index_columns")
        name, numbers = index["name"], range(index["start"], index["stop"], index["step"])
        # A table that was cut or filtered keeps the bounds, which then say nothing of its rows.
        is_stale = len(numbers) != rows
    except (LookupError, TypeError, ValueError, OverflowError):
        return {}
    return {} if name is None or is_stale or str(name) in schema.names else {str(name): numbers}


def class_labels(schema: ArrowSchema, chosen: Selection) -> dict[str, tuple[str, ...]]:
    """The names of each chosen column that is a `ClassLabel`, or a list of them."""
    features = _entry(schema, "huggingface", "info", "features")
    if not isinstance(features, dict):
        return {}
    # A type in types= says that the column holds plain values.
    kept = (n for n in schema.names if chosen.infers(n) or n in chosen.optional)
    return {name: names for name in kept if (names := _label_names(features.get(name)))}


def _label_names(feature: Any) -> tuple[str, ...]:
    if isinstance(feature, list) and feature:
        return _label_names(feature[0])
    if not isinstance(feature, dict):
        return ()
    if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
        return tuple(map(str, feature["names"]))
    return _label_names(feature.get("feature"))


def class_names(labels: dict[str, tuple[str, ...]]) -> tuple[str, ...] | None:
    """Those of the only class column, or else of the one that is called "label"."""
    distinct = set(labels.values())
    return distinct.pop() if len(distinct) == 1 else labels.get("label", labels.get("labels"))


@cache
def _extension_class(name: str) -> Any:
    """Stands in for an extension type whose library is not imported. It is never registered."""

    class Stated(pa.ExtensionType):  # type: ignore[misc]
        def __init__(self, storage: ArrowType, arguments: bytes) -> None:
            self.arguments = arguments
            super().__init__(storage, name)

        def __arrow_ext_serialize__(self) -> bytes:
            return self.arguments

        @classmethod
        def __arrow_ext_deserialize__(cls, storage: ArrowType, arguments: bytes) -> Any:
            return cls(storage, arguments)

        def __reduce__(self) -> Any:
            return _extension, (self.storage_type, name, self.arguments)

    return Stated


def _extension(storage: ArrowType, name: str, arguments: bytes) -> ArrowType:
    return _extension_class(name)(storage, arguments)


def stated_type(field: ArrowField) -> ArrowType:
    """The field's type with its periods and shaped arrays, whatever has been imported."""
    return layouts.retyped(field, _stated).type


def _stated(field: ArrowField) -> ArrowType:
    stated = field.metadata or {}
    name = stated.get(b"ARROW:extension:name", b"")
    if isinstance(field.type, pa.BaseExtensionType) or not _STATED_TYPES.fullmatch(name):
        return field.type
    return _extension(field.type, name.decode(), stated.get(b"ARROW:extension:metadata", b""))
