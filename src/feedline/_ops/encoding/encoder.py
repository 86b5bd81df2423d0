"""`Encoder`."""

from __future__ import annotations

import os
import pathlib
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline._core.arguments import flag, one_of, whole_number
from feedline._core.chainable import Chainable
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index, field_name
from feedline._core.values import UnfitValue, as_array
from feedline._ops.encoding.fitting import FitOptions, fit_rules
from feedline._ops.encoding.rules import Categories, Groups, Numbers, PlainTarget, Rule, unfit_error
from feedline._ops.encoding.stored import from_text, to_text
from feedline._ops.field_choice import Field, resolve
from feedline.errors import DataError, PlanError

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
        min_count: int = 1,
        ids: Fields = None,
        dates: str = "number",
        groups: Field | None = None,
        unseen_groups: str = "error",
    ) -> Encoder:
        """Learns from one pass over `train`, whose cursor stays where it is.

        Numbers and times are scaled ("standard", "minmax" or None), except columns of only 0 and
        1. A missing one becomes `fill`: "mean", "median", a number, or a dict of these by field.

        Text, and the numbers named in `categorical`, become "one_hot" rows or an "index", as
        `categories_as` says. A value that training did not have is `unseen`: all zeros or the next
        index ("unknown"), or an "error". Categories in fewer than `min_count` rows
        merge into one.

        With `dates="parts"`, a date becomes its year, month, day, weekday, hour and minute, as far
        as they vary in training.

        With `groups`, numbers are scaled and filled within each value of that field, which is one
        of the `ids` unless another argument names it. A new group is an error, unless
        `unseen_groups="unknown"`, which scales it as all of training together.

        A `target` is never filled in, and is scaled only with `scale_target`. If it is text or
        `categorical`, it becomes the index of its class. In rows `(x, y)`, the target is `y`.

        Fields in `keep` pass unchanged, as do images, bytes and lists. So do `ids`, which
        `as_supervised` never puts into x. Those in `drop` go, and so do the row labels that pandas
        and R save in a first column with no name.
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
            ids,
            one_of(dates, "dates", step, "number", "parts"),
            groups,
            whole_number(min_count, "min_count", step),
            one_of(unseen_groups, "unseen_groups", step, "unknown", "error"),
        )
        return cls._of(fit_rules(train._plan, options))

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of the x that `as_supervised` makes by default.

        >>> table = fl.from_arrays({"id": [7, 9], "age": [20, 40], "town": ["Ely", "Rye"]})
        >>> fl.Encoder.fit(table, ids="id").feature_names
        ['age', 'town=Ely', 'town=Rye']
        """
        # In rows (x, y, weight), x is the first field.
        rules = [r for r in self._rules if r.is_feature or r.path[:1] != (2,)]
        names = (".".join(map(str, rule.path)) or "x" for rule in rules)
        return [name + end for name, r in zip(names, rules, strict=True) for end in r.columns()]

    def categories(self, field: Field | None = None) -> list[Any]:
        """A field's categories, in the order of their indices. By default, the target's classes."""
        rule = self._rule_of(field, "categories")
        if not isinstance(rule, Categories):
            raise PlanError(
                f"{field_name(rule.path)} has no categories in this encoder: {rule.describe()}.\n"
                "  Numbers become categories where Encoder.fit has them in categorical=."
            )
        return list(rule.values)

    def inverse(
        self, values: ArrayLike, *, field: Field | None = None, groups: ArrayLike | None = None
    ) -> Array:
        """Predictions in the target's own terms: unscaled numbers, or classes for indices.

        A target that was scaled within groups needs `groups`: each row's, or one for all.
        """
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
                "need no inverse. To scale it, or for the targets of windows, fit with target= "
                "and scale_target=True."
            )
        if array.shape[array.ndim - len(rule.shape) :] != rule.shape:
            raise PlanError(f"{step} needs rows of shape {rule.shape}, but got {array.shape}.")
        if rule.groups is None:
            return rule.inverse(array)
        rows = array.shape[: array.ndim - len(rule.shape)]
        return rule.inverse(array, _group_codes(rule.groups, groups, rows, step))

    def _rule_of(self, field: Field | None, method: str) -> Rule:
        if field is not None:
            named = {rule.path[0]: rule for rule in self._rules if len(rule.path) == 1}
            if not named:
                raise PlanError(
                    f"{here(method)} names a field, but the encoder was fitted on single arrays.\n"
                    "  Give the columns names, as in fl.from_arrays({...}), and fit with target=."
                )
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
        return cls._of(from_text(text, "The text"))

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
        return cls._of(from_text(pathlib.Path(path).read_bytes(), os.fspath(path)))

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


def _group_codes(groups: Groups, given: Any, rows: tuple[int, ...], step: str) -> Index:
    """With an axis for each of `rows`."""
    name = field_name(groups.path)
    if given is None:
        raise PlanError(
            f"{step} needs groups=, as the target was scaled within each group of {name}.\n"
            "  Pass that field's value for each row, as fl.predict gives it with keep=."
        )
    try:
        values = as_array(given)
        values = values.astype(object) if values.dtype.kind == "U" else values
        if needed := groups.needs(Spec((), values.dtype)):
            raise PlanError(f"{step} needs groups= to be {needed}, as {name} was in training.")
        codes = groups.apply(values)
    except UnfitValue as unfit:
        raise unfit_error(unfit, step, "groups=") from None
    # A window may give its group once for each step.
    if codes.ndim == 2 and (codes == codes[:, :1]).all():
        codes = codes[:, 0]
    if codes.shape != rows[: codes.ndim]:
        raise PlanError(
            f"{step} needs one group for each row, but got values of shape {rows} and groups of "
            f"shape {values.shape}."
        )
    return codes.reshape(codes.shape + (1,) * (len(rows) - codes.ndim))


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
