"""The fields of `read_jsonl` whose type is `object`: read as JSON text, and parsed for each use."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, Columns, claim_bytes, mapped
from feedline._core.cached import cached_property
from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.spec import Spec
from feedline._core.structure import Array, WholeDict, WholeList

_BYTES_FOR_A_LETTER = 4  # About what Python's values take, for each letter of their JSON.


def with_json_values(source: Node, names: frozenset[str]) -> Node:
    present = tuple(name for name in source.spec if name in names)
    return JsonValues(source, present) if present else source


@dataclass(frozen=True, eq=False, repr=False)
class JsonValues(RowByRow):
    """Replaces the JSON text in some fields with Python's values."""

    fields: tuple[str, ...]

    name = "parse_json"

    def arguments(self) -> str:
        return ", ".join(map(repr, self.fields))

    @cached_property
    def spec(self) -> Any:
        return self.input.spec | dict.fromkeys(self.fields, Spec((), object))

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        if (narrow := self.input.narrowed(keys)) is None:
            return None
        kept = tuple(name for name in self.fields if name in keys)
        return replace(self, input=narrow, fields=kept) if kept else narrow

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        if isinstance(block, Columns):
            parsed = {name: _values(block.data[name]) for name in self.fields}
            return Columns(block.data | parsed, len(block))
        return mapped(block, lambda row, _: row | {name: _value(row[name]) for name in self.fields})


def _values(texts: Array) -> Array:
    claim_bytes(_BYTES_FOR_A_LETTER * sum(map(len, filter(None, texts))))
    return np.fromiter(map(_value, texts), object, len(texts))


def _value(text: str | None) -> Any:
    value = None if text is None else json.loads(text)
    if isinstance(value, list):
        return WholeList(value)
    return WholeDict(value) if isinstance(value, dict) else value
