"""Fields that are read as text and parsed for each use: JSON values, and lists in CSV cells."""

import ast
import json
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, Columns, claim_bytes, mapped
from feedline._core.cached import cached_property
from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.ragged import ragged_from_rows
from feedline._core.spec import Spec, shape_fits, variable_fields
from feedline._core.structure import Array, Path, WholeDict, WholeList
from feedline._ops.encoding.encode import ColumnWise
from feedline._ops.encoding.rules import as_column, first_unfit

# Python writes commas between items, and NumPy blanks. In a list, NumPy's numbers carry their type.
_TOKEN = re.compile(
    r"""np\.\w+\([^()]*\)|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,()\[\]]+|[^\s,]"""
)
_FLAT_NUMBERS = re.compile(r"\[[-+.\de,\s]*\]")
# An absent item, or commas that mark decimals between blanks.
_STRAY_COMMA = re.compile(r"[\[(,]\s*,|,\d+\s+[-\d]")
_WORDS = {"True": 1, "true": 1, "False": 0, "false": 0, "np.True_": 1, "np.False_": 0}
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
            parsed = {name: _json_values(block.data[name]) for name in self.fields}
            return Columns(block.data | parsed, len(block))
        return mapped(
            block, lambda row, _: row | {name: _json_value(row[name]) for name in self.fields}
        )


def _json_values(texts: Array) -> Array:
    claim_bytes(_BYTES_FOR_A_LETTER * sum(map(len, filter(None, texts))))
    return np.fromiter(map(_json_value, texts), object, len(texts))


def _json_value(text: str | None) -> Any:
    value = None if text is None else json.loads(text)
    if isinstance(value, list):
        return WholeList(value)
    return WholeDict(value) if isinstance(value, dict) else value


def holds_lists(spec: Any) -> bool:
    """Whether it is a list of numbers or text, in which only the first axis may vary."""
    if not isinstance(spec, Spec) or not spec.shape or None in spec.shape[1:]:
        return False
    return spec.holds is str or spec.dtype.kind in "biuf"


@dataclass(frozen=True, eq=False, repr=False)
class ListCells(ColumnWise):
    """Replaces the text in some fields with the arrays that it spells."""

    lists: dict[str, Spec]

    name = "parse_lists"

    def arguments(self) -> str:
        return ", ".join(map(repr, self.lists))

    @cached_property
    def spec(self) -> Any:
        return self.input.spec | self.lists

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return variable_fields(self.lists)

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        if (narrow := self.input.narrowed(keys)) is None:
            return None
        kept = {name: spec for name, spec in self.lists.items() if name in keys}
        return replace(self, input=narrow, lists=kept) if kept else narrow

    def transform(self, data: Any, leading: int) -> Any:
        parsed = {}
        for name, spec in self.lists.items():
            rows = [_parsed(cell, name, spec) for cell in (data[name] if leading else [data[name]])]
            join = ragged_from_rows if spec.shape[0] is None else np.stack
            parsed[name] = join(rows) if leading else rows[0]
        return data | parsed


def _parsed(cell: str | None, name: str, spec: Spec) -> Array:
    try:
        return _array(cell, spec)
    except (ValueError, ArithmeticError, SyntaxError, TypeError):
        cure = f"which is no list of {spec}.\n  Correct its type, or read it as text, with str."
        if cell is not None and "..." in cell:
            cure = "where NumPy left values out.\n  Save the table again, with lists or as Parquet."
        raise first_unfit((name,), as_column(cell), np.array(True), cure) from None


def _array(cell: str | None, spec: Spec) -> Array:
    """An empty cell is an empty list, or else NaN or None throughout."""
    empty_shape = [size or 0 for size in spec.shape]
    if cell is None and (spec.shape[0] is None or spec.dtype.kind in "fO"):
        return np.full(empty_shape, None, object).astype(spec.dtype)
    if not spec.holds and _STRAY_COMMA.search(cell or ""):
        raise ValueError(cell)
    if spec.dtype.kind == "f" and _FLAT_NUMBERS.fullmatch(cell or ""):
        items: Any = list(map(float, (cell or "")[1:-1].replace(",", " ").split()))
    else:
        items = _nested(cell or "", spec)
    with np.errstate(over="raise"):
        array = np.array(items, spec.dtype)
    array = array.reshape(empty_shape) if items == [] else array
    is_uneven = spec.holds and any(isinstance(item, list) for item in array.flat)
    if is_uneven or not shape_fits(array.shape, spec):
        raise ValueError(cell)
    return array


def _nested(cell: str, spec: Spec) -> Any:
    lists: list[list[Any]] = [[]]
    for token in _TOKEN.findall(cell):
        if token in "[(":
            lists[-1].append([])
            lists.append(lists[-1][-1])
        elif token not in "])":
            lists[-1].append(_item(token, spec))
        elif len(lists) > 1:
            lists.pop()
        else:
            raise ValueError(cell)
    ((whole,),) = lists
    return whole


def _item(token: str, spec: Spec) -> Any:
    if token.startswith("np.") and token.endswith(")"):
        token = token[token.index("(") + 1 : -1]
    if token in ("None", "null", "nan", "NaN") and spec.dtype.kind in "fO":
        return None if spec.holds else np.nan
    if spec.holds:
        if token[0] not in "'\"":  # Without quotes, [New York] may be one item or two.
            raise ValueError(token)
        try:
            return json.loads(token)
        except ValueError:
            return ast.literal_eval(token)
    if spec.dtype.kind == "f":
        return float(_WORDS.get(token, token))
    number = int(_WORDS.get(token, re.sub(r"\.0*$", "", token)))
    if spec.dtype.kind == "b" and number not in (0, 1):
        raise ValueError(token)
    return number
