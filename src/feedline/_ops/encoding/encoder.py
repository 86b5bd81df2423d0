"""`Encoder`, and its form as JSON, which docs/formats.md defines."""

from __future__ import annotations

import json
import os
import pathlib
import uuid
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite, prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline._core.arguments import flag, one_of, whole_number
from feedline._core.chainable import Chainable
from feedline._core.origin import here
from feedline._core.structure import Array, field_name
from feedline._core.values import UnfitValue, as_array
from feedline._ops.encoding.fitting import FitOptions, fit_rules
from feedline._ops.encoding.rules import (
    DTYPE_KINDS,
    Categories,
    Dropped,
    Numbers,
    PlainTarget,
    Rule,
)
from feedline._ops.field_choice import Field, resolve
from feedline.errors import DataError, PlanError

_VERSION = 1
_FORMAT = "feedline-encoder"
_BARE_RULES = {"keep": Rule, "drop": Dropped, "target": PlainTarget}


Fields = Field | Iterable[Field] | None


class Encoder:
    """Scaling, fill values and categories, learnt on the training part alone.

    Get one from `Encoder.fit` or `Encoder.load`, and apply it with `dataset.encode(encoder)`.

    >>> table = fl.from_arrays({"age": [20, 40], "town": ["Ely", "Rye"], "paid": ["no", "yes"]})
    >>> encoder = fl.Encoder.fit(table, target="paid")
    >>> x, y = table.encode(encoder).as_supervised("paid").to_numpy()
    >>> x.tolist(), encoder.inverse(y).tolist()
    ([[-1.0, 1.0, 0.0], [1.0, 0.0, 1.0]], ['no', 'yes'])
    """

    _rules: tuple[Rule, ...]

    def __init__(self) -> None:
        raise PlanError("An Encoder comes from fl.Encoder.fit(train) or fl.Encoder.load(path).")

    @classmethod
    def _of(cls, rules: Iterable[Rule]) -> Encoder:
        encoder = cls.__new__(cls)
        encoder._rules = tuple(rules)
        return encoder

    @classmethod
    def fit(
        cls,
        train: Chainable,
        *,
        target: Fields = None,
        categorical: Fields = None,
        keep: Fields = None,
        drop: Fields = None,
        scale: str | None = "standard",
        scale_target: bool = False,
        fill: str | float | Mapping[Field, str | float] = "mean",
        categories_as: str = "one_hot",
        unseen: str = "unknown",
        max_categories: int = 1000,
    ) -> Encoder:
        """Learns from one pass over `train`, whose cursor stays where it is.

        Numbers and times are scaled ("standard", "minmax" or None), except columns of only 0 and
        1. A missing one becomes `fill`: "mean", "median", a number, or a dict of these by field.

        Text, and the numbers named in `categorical`, become "one_hot" rows or an "index", as
        `categories_as` says. A value that training did not have is `unseen`: all zeros or the next
        index ("unknown"), or an "error".

        A `target` is never filled in, and is scaled only with `scale_target`. If it is text or
        `categorical`, it becomes the index of its class. In rows `(x, y)`, the target is `y`.

        Fields in `keep` pass unchanged, as do images, bytes and lists. Those in `drop` go, and
        so do the row labels that pandas and R save in a first column with no name.
        """
        step = "Encoder.fit"
        if not isinstance(train, Chainable):
            raise PlanError(
                f"{here(step)} needs a dataset, but got {type(train).__name__}.\n"
                "  Pass the training part, such as fl.from_table(frame).split(test=0.2).train."
            )
        options = FitOptions(
            here(step),
            target,
            categorical,
            keep,
            drop,
            None if scale is None else one_of(scale, "scale", step, "standard", "minmax"),
            flag(scale_target, "scale_target", step),
            fill,
            one_of(categories_as, "categories_as", step, "one_hot", "index"),
            one_of(unseen, "unseen", step, "unknown", "error"),
            whole_number(max_categories, "max_categories", step),
        )
        return cls._of(fit_rules(train._plan, options))

    def categories(self, field: Field | None = None) -> list[Any]:
        """A field's categories, in the order of their indices. By default, the target's classes."""
        rule = self._rule_of(field, "categories")
        if not isinstance(rule, Categories):
            raise PlanError(
                f"{field_name(rule.path)} has no categories in this encoder: {rule.describe()}.\n"
                "  Numbers become categories where Encoder.fit has them in categorical=."
            )
        return list(rule.values)

    def inverse(self, values: ArrayLike, *, field: Field | None = None) -> Array:
        """Predictions in the target's own terms: unscaled numbers, or classes for indices."""
        rule, step = self._rule_of(field, "inverse"), here("inverse")
        try:
            array = as_array(values)
        except UnfitValue as error:
            raise PlanError(f"{step} cannot use these values: {error}.") from None
        if isinstance(rule, Categories):
            return _classes(rule, array, step)
        if isinstance(rule, PlainTarget):
            return array.copy()
        if not isinstance(rule, Numbers) or rule.is_feature:
            raise PlanError(
                f"{step} undoes the encoding of targets, and {field_name(rule.path)} was not "
                "fitted as one.\n  as_supervised leaves such a target unscaled, so predictions "
                "need no inverse. To scale it, fit with target= and scale_target=True."
            )
        if array.shape[array.ndim - len(rule.shape) :] != rule.shape:
            raise PlanError(f"{step} needs rows of shape {rule.shape}, but got {array.shape}.")
        return rule.inverse(array)

    def _rule_of(self, field: Field | None, method: str) -> Rule:
        if field is not None:
            named = {rule.path[0]: rule for rule in self._rules if len(rule.path) == 1}
            return named[resolve(field, named, here(method))]
        targets = [rule for rule in self._rules if rule.is_target]
        if len(targets) != 1:
            raise PlanError(
                f"{here(method)} needs a field, as this encoder has {len(targets)} targets.\n"
                "  Name it: field=..."
            )
        return targets[0]

    def to_json(self) -> str:
        """The encoder as versioned JSON text, which `from_json` reads in any later release."""
        return to_text(self._rules)

    @classmethod
    def from_json(cls, text: str | bytes) -> Encoder:
        """The encoder that `to_json` described."""
        return cls._of(_from_text(text, "The text"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_json()` to a local file. An interrupted save leaves the old file whole."""
        final = pathlib.Path(path)
        partial = final.with_name(f".{final.name}.{uuid.uuid4().hex}")
        try:
            partial.write_text(self.to_json(), encoding="utf-8")
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Encoder:
        """The encoder that `save` wrote."""
        return cls._of(_from_text(pathlib.Path(path).read_bytes(), os.fspath(path)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder.from_json, (self.to_json(),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoder) and self._rules == other._rules

    def __hash__(self) -> int:
        return hash(self._rules)

    def __repr__(self) -> str:
        lines = "".join(f"\n  {field_name(r.path)}: {r.describe()}" for r in self._rules[:50])
        more = f"\n  and {len(self._rules) - 50:,} more" if len(self._rules) > 50 else ""
        return f"<Encoder{lines}{more}>"


def _classes(rule: Categories, indices: Array, step: str) -> Array:
    count = len(rule.values)
    if indices.dtype.kind not in "biu":
        raise PlanError(
            f"{step} needs class indices, but got {indices.dtype} of shape {indices.shape}.\n"
            "  For scores of each class pass scores.argmax(axis=-1), and for one probability "
            "pass probability > 0.5."
        )
    if (outside := (indices < 0) | (indices >= count)).any():
        raise DataError(
            f"{step} got the index {indices[outside].flat[0]}, but {field_name(rule.path)} has "
            f"{count:,} categories, numbered from 0."
        )
    is_numeric = all(isinstance(value, (int, float)) for value in rule.values)
    classes = as_array(rule.values) if is_numeric else np.array(rule.values, object)
    return np.asarray(classes[indices.astype(np.int64)], classes.dtype)


def to_text(rules: Sequence[Rule]) -> str:
    """One field a line, so that two encoders can be compared with diff."""
    lines = ",\n".join(f"  {json.dumps(_entry(rule), allow_nan=False)}" for rule in rules)
    return f'{{"format": "{_FORMAT}", "version": {_VERSION}, "fields": [\n{lines}\n]}}\n'


def _entry(rule: Rule) -> dict[str, Any]:
    if isinstance(rule, Numbers):
        name, keys = "numbers", ["measures", "shape", "center", "scale", "fill"]
    elif isinstance(rule, Categories):
        name, keys = "categories", ["output", "unseen", "values"]
    else:
        name, keys = next(name for name, kind in _BARE_RULES.items() if type(rule) is kind), []
    return {"path": rule.path, "rule": name, **{key: getattr(rule, key) for key in keys}}


def _from_text(text: str | bytes, where: str) -> list[Rule]:
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not a saved encoder: it is not JSON ({error}).") from None
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise DataError(f"{where} is JSON, but not an encoder from Encoder.save or to_json.")
    if stored.get("version") != _VERSION:
        raise DataError(
            f"{where} is an encoder of version {stored.get('version')!r}, and this release of "
            f"Feedline reads version {_VERSION}.\n  Upgrade Feedline."
        )
    try:
        rules = [_stored_rule(entry) for entry in stored["fields"]]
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


def _stored_rule(entry: dict[str, Any]) -> Rule:
    path = _stored_list(entry, "path", str, int)
    name = _stored_choice(entry, "rule", "numbers", "categories", *_BARE_RULES)
    if name == "categories":
        values = _stored_list(entry, "values", str, int, float, bool, type(None))
        _require(0 < len(values) == len(set(values)), "values", entry)
        output = _stored_choice(entry, "output", "one_hot", "index", "target")
        return Categories(path, values, output, _stored_choice(entry, "unseen", "unknown", "error"))
    if name != "numbers":
        return _BARE_RULES[name](path)
    shape = _stored_list(entry, "shape", int)
    _require(len(shape) <= 1, "shape", entry)

    def row(key: str) -> tuple[float, ...]:
        numbers = tuple(map(float, _stored_list(entry, key, int, float)))
        _require(len(numbers) == prod(shape), key, entry)
        return numbers

    fill = None if entry["fill"] is None else row("fill")
    measures = _stored_choice(entry, "measures", *DTYPE_KINDS)
    return Numbers(path, measures, shape, row("center"), row("scale"), fill)
