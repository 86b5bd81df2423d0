"""An encoder's rules as JSON, which docs/formats.md defines."""

import json
from collections.abc import Sequence
from math import isfinite, prod
from typing import Any

from feedline._core.structure import Path
from feedline._ops.encoding.calendar import ORDERS, PARTS, Calendar
from feedline._ops.encoding.rules import (
    DTYPE_KINDS,
    Categories,
    Dropped,
    Groups,
    Identifier,
    Kept,
    Numbers,
    PlainTarget,
    Rule,
    groups_of,
)
from feedline.errors import DataError

_FORMAT = "feedline-encoder"
_NUMBERS = "measures", "shape", "center", "scale", "fill"
_RULES: dict[str, tuple[type[Rule], int, tuple[str, ...]]] = {
    "keep": (Kept, 1, ()),
    "drop": (Dropped, 1, ()),
    "target": (PlainTarget, 1, ()),
    "numbers": (Numbers, 1, _NUMBERS),
    "categories": (Categories, 1, ("output", "unseen", "values")),
    "id": (Identifier, 2, ()),
    "group_numbers": (Numbers, 2, _NUMBERS),
    "calendar": (Calendar, 2, ("parts", "center", "scale", "order")),
}
"""Each rule's class, the version that brought it, and its keys."""
_WORDS = str, int, float, bool, type(None)


def to_text(rules: Sequence[Rule]) -> str:
    """In the oldest version that will do, with one field a line for diff."""
    entries = list(map(_entry, rules))
    version = max((2 if "rare" in e else _RULES[e["rule"]][1] for e in entries), default=1)
    head = f'"format": "{_FORMAT}", "version": {version}'
    if (groups := groups_of(rules)) is not None:
        entry = {"path": groups.path, "unseen": groups.unseen, "values": groups.values}
        head += f',\n"groups": {json.dumps(entry)}'
    lines = ",\n".join(f"  {json.dumps(entry, allow_nan=False)}" for entry in entries)
    return f'{{{head}, "fields": [\n{lines}\n]}}\n'


def _entry(rule: Rule) -> dict[str, Any]:
    name = next(name for name, (kind, _, _) in _RULES.items() if type(rule) is kind)
    name = "group_numbers" if groups_of([rule]) else name
    keys = [
        *_RULES[name][2],
        *(key for key in ("rare", "width", "keys") if getattr(rule, key, None)),
    ]
    return {"path": rule.path, "rule": name, **{key: getattr(rule, key) for key in keys}}


def from_text(text: str | bytes, where: str) -> list[Rule]:
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not a saved encoder: it is not JSON ({error}).") from None
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise DataError(f"{where} is JSON, but not an encoder from Encoder.save or to_json.")
    if stored.get("version") not in (1, 2):
        raise DataError(
            f"{where} is an encoder of version {stored.get('version')!r}, and this release of "
            "Feedline reads versions 1 and 2.\n  Upgrade Feedline."
        )
    try:
        groups = None
        if "groups" in stored:
            path, values, _, unseen, _ = _stored_words(stored["groups"], "index")
            groups = Groups(path, values, unseen)
        rules = [_stored_rule(entry, groups) for entry in stored["fields"]]
        _require(0 < len(rules) == len({rule.path for rule in rules}), "fields", stored)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"{error} is absent" if isinstance(error, KeyError) else error
        raise DataError(f"{where} is a damaged encoder: {cause}.\n  Fit it again.") from None
    return rules


def _require(holds: bool, key: str, entry: dict[str, Any]) -> None:
    if not holds:
        owner = f" of {entry['path']}" if key != "path" and "path" in entry else ""
        raise ValueError(f'"{key}"{owner} cannot be {json.dumps(entry[key])[:60]}')


def _stored_list(entry: dict[str, Any], key: str, *kinds: type) -> tuple[Any, ...]:
    items = entry[key]
    _require(isinstance(items, list) and all(type(item) in kinds for item in items), key, entry)
    _require(all(isfinite(item) for item in items if type(item) is float), key, entry)
    return tuple(items)


def _stored_choice(entry: dict[str, Any], key: str, *choices: str) -> str:
    _require(entry[key] in choices, key, entry)
    return str(entry[key])


def _stored_words(entry: dict[str, Any], output: str) -> tuple[Any, ...]:
    """The arguments of `Categories`."""
    values = _stored_list(entry, "values", *_WORDS)
    rare = _stored_list(entry, "rare", *_WORDS) if "rare" in entry else ()
    _require(0 < len(values + rare) == len({*values, *rare}), "values", entry)
    unseen = _stored_choice(entry, "unseen", "unknown", "error")
    return _stored_list(entry, "path", str, int), values, output, unseen, rare


def _stored_calendar(path: Path, entry: dict[str, Any]) -> Calendar:
    parts = _stored_list(entry, "parts", str)
    _require(bool(parts) and parts == tuple(p for p in PARTS if p in parts), "parts", entry)
    _require(isfinite(entry["center"]), "center", entry)
    _require(isfinite(entry["scale"]) and entry["scale"] > 0, "scale", entry)
    order = _stored_choice(entry, "order", *ORDERS)
    return Calendar(path, parts, entry["center"], entry["scale"], order)


def _stored_rule(entry: dict[str, Any], groups: Groups | None) -> Rule:
    path = _stored_list(entry, "path", str, int)
    kind = _RULES[_stored_choice(entry, "rule", *_RULES)][0]
    if kind is Categories:
        output = _stored_choice(entry, "output", "one_hot", "index", "target")
        return Categories(*_stored_words(entry, output))
    if kind is Calendar:
        return _stored_calendar(path, entry)
    if kind is Kept and "width" in entry:
        _require(type(entry["width"]) is int, "width", entry)
        return Kept(path, entry["width"])
    if kind is not Numbers:
        return kind(path)
    shape = _stored_list(entry, "shape", int)
    _require(len(shape) <= 1, "shape", entry)
    groups = groups if entry["rule"] == "group_numbers" else None
    _require(entry["rule"] == "numbers" or groups is not None, "rule", entry)
    count = prod(shape) * (1 if groups is None else len(groups.values) + 1)

    def row(key: str) -> tuple[float, ...]:
        numbers = tuple(map(float, _stored_list(entry, key, int, float)))
        _require(len(numbers) == count, key, entry)
        return numbers

    fill = None if entry["fill"] is None else row("fill")
    measures = _stored_choice(entry, "measures", *DTYPE_KINDS)
    keys = _stored_list(entry, "keys", str, int) if "keys" in entry else ()
    return Numbers(path, measures, shape, row("center"), row("scale"), fill, groups, keys)
