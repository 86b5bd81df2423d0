"""`as_supervised`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node, walk
from feedline._core.origin import here
from feedline._core.spec import Spec, kind_of, reshaped
from feedline._core.structure import Array, Path, field_name, fields, render
from feedline._ops.encoding.encode import (
    ColumnWise,
    FittedFields,
    encoded_fields,
    encoded_ids,
    encoded_targets,
    sparing_targets,
)
from feedline._ops.encoding.fitting import row_labels
from feedline._ops.encoding.rules import as_column, first_unfit
from feedline._ops.field_choice import Field, is_field, resolve, resolve_column
from feedline.errors import PlanError

Choice = Field | tuple[Field, ...]
"""One field, which is given as it is, or several, which become a matrix."""

_EXACT_IN_FLOAT32 = 2**24


def as_supervised(
    self: D,
    target: Field | Iterable[Field] | None,
    *,
    features: Field | Iterable[Field] | Mapping[str, Field | Iterable[Field]] | None = None,
    weight: Field | None = None,
    dtype: DTypeLike | None = None,
) -> D:
    """Turns each element into `(x, y)`, before or after `batch`.

    `target` and `features` are each one field, which is given as it is, or a list of numeric
    fields, which become the columns of one float32 matrix. By default the features are all the
    other fields, in their order, without the row labels that pandas and R save in a first column
    with no name. Where rows are flat arrays, positions name their columns. A dict of such
    choices as `features` makes `x` a dict, for a model with named inputs.

    With a `weight` field, elements are `(x, y, weight)`. By default it is no feature, and an
    encoder does not scale it.

    To predict, pass `None` for the target. Each element is then `x` alone, which by default leaves
    out what an encoder knows as its target. After `encode`, a field that the encoder was not
    fitted on is an error, unless `features` is given.

    A number above 16,777,216 that float32 would change is an error. `dtype="float64"` keeps it,
    up to 2**53, and `dtype="float32"` accepts the rounding.

    >>> table = fl.from_arrays({"a": [1, 2], "b": [0.5, 1.5], "label": [0, 1]})
    >>> x, y = table.as_supervised("label").to_numpy()
    >>> x.tolist(), x.dtype, y
    ([[1.0, 0.5], [2.0, 1.5]], dtype('float32'), array([0, 1]))
    """
    step, plan = here("as_supervised"), self._plan
    y = None if target is None else _choice(target, "target", step)
    x: Choice | None = None
    named: tuple[tuple[str, Choice], ...] = ()
    if isinstance(features, Mapping) and features and all(isinstance(k, str) for k in features):
        named = tuple((k, _choice(v, f"features[{k!r}]", step)) for k, v in features.items())
        x = tuple(dict.fromkeys(key for _, choice in sorted(named) for key in _listed(choice)))
    elif features is not None:
        x = _choice(features, "features", step)
    if weight is not None:
        plan = _sparing_weight(plan, weight, x, step)
    names: list[Any] = list(_listed(y))
    if not plan.spec_is_observed and isinstance(plan.spec, tuple):
        names = [resolve(name, plan.spec, step) for name in names]
    whole_rows = [()] if names and not plan.spec_is_observed and isinstance(plan.spec, Spec) else []
    plan = sparing_targets(plan, [*((name,) for name in names), *whole_rows], step)
    labels = row_labels(plan) - encoded_fields(plan)
    node = Supervised(
        plan, y, x, _float_dtype(dtype, step), labels, FittedFields.of(plan), named, weight
    )
    if not node.spec_is_observed:
        node.spec  # noqa: B018 (a field that does not fit is refused at this line)
    return self._then(node)


def _sparing_weight(plan: Node, weight: Any, features: Choice | None, step: str) -> Node:
    if not is_field(weight):
        raise PlanError(f"{step} needs weight to be one field, not {weight!r:.60}.")
    spec = None if plan.spec_is_observed else plan.spec
    key = resolve(weight, spec, step) if isinstance(spec, tuple) else weight
    spared = sparing_targets(plan, [() if isinstance(spec, Spec) else (key,)], step, "weight")
    if spared is not plan and weight in _listed(features):
        raise PlanError(
            f"{step} needs {weight!r} unscaled as the weight, and scaled as a feature.\n"
            "  Copy it to another field before you fit the encoder, or fit with it in keep=."
        )
    return spared


def _listed(choice: Choice | None) -> tuple[Field, ...]:
    return () if choice is None else choice if isinstance(choice, tuple) else (choice,)


def _choice(given: Any, name: str, step: str) -> Choice:
    if is_field(given):
        return given  # type: ignore[no-any-return]
    # A set has no order, so the columns would differ from one process to the next.
    is_list = isinstance(given, Iterable) and not isinstance(
        given, (set, frozenset, bytes, Mapping)
    )
    if not is_list or not (names := tuple(given)) or not all(map(is_field, names)):
        raise PlanError(f"{step} needs {name} to be a field or a list of fields, not {given!r}.")
    return names


def _float_dtype(dtype: Any, step: str) -> np.dtype[Any] | None:
    try:
        if dtype is None or kind_of(np.dtype(dtype)) == "f":
            return None if dtype is None else np.dtype(dtype).newbyteorder("=")
    except TypeError:
        pass
    raise PlanError(f'{step} needs dtype to be a float type such as "float64", not {dtype!r}.')


@dataclass(frozen=True)
class _Side:
    """x or y: the keys that it is made from, and whether they become a matrix."""

    keys: tuple[Any, ...]
    is_matrix: bool


@dataclass(frozen=True, eq=False, repr=False)
class Supervised(ColumnWise):
    """Makes `(x, y)` from an element's fields, or from the columns of a flat row."""

    target: Choice | None
    features: Choice | None
    dtype: np.dtype[Any] | None
    labels: frozenset[str] = frozenset()
    """Row labels, which are features only where `features` names them."""
    fitted: FittedFields | None = field(default=None, metadata={"affects_results": False})
    named: tuple[tuple[str, Choice], ...] = ()
    """Each input of a model that has several. `features` then lists the fields of them all."""
    weight: Field | None = None

    name = "as_supervised"

    def arguments(self) -> str:
        return repr(list(self.target) if isinstance(self.target, tuple) else self.target)[:60]

    def settings(self) -> dict[str, Any]:
        x = repr(self.named or self.features)
        weight = {} if self.weight is None else {"weight": repr(self.weight)}
        return {"target": repr(self.target), "x": x, "dtype": str(self.dtype), **weight}

    @property
    def feature_keys(self) -> tuple[Any, ...]:
        return (self._named(self.features) if self.named else self._sides[0]).keys

    def notes(self) -> list[str]:
        keys = self.feature_keys
        more = f" and {len(keys) - 30:,} more" if len(keys) > 30 else ""
        unused = sorted(self.labels.difference(*(side.keys for side in self._sides)))
        return [
            f"x is made from {', '.join(map(repr, keys[:30]))}{more}.",
            *(f"{name!r} is left out as row labels. features= can name it." for name in unused),
        ]

    @cached_property
    def _array_row(self) -> Spec | None:
        """The spec of one row, if that is a single array."""
        spec = self.input.spec
        if not isinstance(spec, Spec):
            return None
        row = reshaped(spec, spec.shape[self.batch_depth :])
        if len(row.shape) != 1:
            raise PlanError(f"{self.label} needs fields, or flat rows, but the rows are {row}.")
        return row

    def _named(self, choice: Choice | None) -> _Side:
        if self._array_row is None:
            keys = [resolve(name, self.input.spec, self.label) for name in _listed(choice)]
        else:
            keys = [resolve_column(f, self._array_row, self.label) for f in _listed(choice)]
        if len(set(keys)) < len(keys):
            raise PlanError(f"{self.label} names a field twice: {list(_listed(choice))!r}.")
        return _Side(tuple(keys), isinstance(choice, tuple))

    @cached_property
    def _sides(self) -> tuple[_Side, ...]:
        """x or each of its named inputs, and then y and the weight if there is a target."""
        try:
            y = self._named(self.target)
        except PlanError as error:
            if self.target not in encoded_targets(self.input):
                raise
            raise PlanError(f"{error}\n  For rows without it: as_supervised(None).") from None
        weight, ids = self._named(self.weight), encoded_ids(self.input)
        if self.features is None:
            targets = encoded_targets(self.input) if self.target is None else y.keys
            inputs = [self._rest((*targets, *weight.keys, *ids))]
        else:
            choices = [choice for _, choice in self.named] or [self.features]
            inputs = list(map(self._named, choices))
        keys = {key for side in inputs for key in side.keys}
        if both := [key for key in y.keys if key in keys]:
            raise PlanError(
                f"{self.label} has the target {both[0]!r} among the features, so a model would "
                "be handed the answer.\n  Take it out of features=."
            )
        if both := sorted(keys & ids, key=str):
            raise PlanError(
                f"{self.label} has {both[0]!r} among the features, but the encoder has it as an "
                "id.\n  Leave it out, or fit with it in categorical= or keep=, and not in ids=."
            )
        return (*inputs, *(side for side in (y, weight) if y.keys and side.keys))

    def _rest(self, targets: tuple[Any, ...]) -> _Side:
        spec, row = self.input.spec, self._array_row
        count = len(spec) if row is None else row.shape[0] or 0
        every = spec if isinstance(spec, dict) else range(count)
        keys = tuple(key for key in every if key not in targets)
        keys = tuple(key for key in keys if key not in self.labels) or keys
        if not keys:
            raise PlanError(f"{self.label} has no field left for the features.")
        if self.fitted is not None and isinstance(spec, dict):
            self.fitted.check(keys, spec, self.label, predicts=self.target is None)
        if len(keys) > 1 or row is not None or not isinstance(only := spec[keys[0]], Spec):
            return _Side(keys, True)
        # A lone image or text is the input itself, and a lone number is a matrix of one column.
        return _Side(keys, only.dtype.kind != "O" and len(only.shape) == self.batch_depth)

    def _leaves(self, side: _Side) -> list[tuple[Path, Spec]]:
        spec = self.input.spec
        return [pair for key in side.keys for pair in fields(spec[key], (key,))]

    @cached_property
    def _columns(self) -> list[list[tuple[Path, int]]]:
        """For each side that is a matrix of fields: each leaf, and how many columns it takes."""
        return [
            [(path, self._width(path, spec)) for path, spec in self._leaves(side)]
            if side.is_matrix and self._array_row is None
            else []
            for side in self._sides
        ]

    def _width(self, path: Path, spec: Spec) -> int:
        row = spec.shape[self.batch_depth :]
        start = f"{self.label} joins numbers into a matrix, but {field_name(path)} is"
        if spec.holds is bytes or (spec.dtype.hasobject and row == (None,)):
            raise PlanError(
                f"{start} {reshaped(spec, row)}, which an encoder passes on as it is.\n"
                "  If it is a category, read it as one str, as read_tfrecord does for "
                'fl.Feature((), str, default="") in schema=. Or list the other fields in features=.'
            )
        if kind_of(spec.dtype) in "cV":
            raise PlanError(
                f"{start} {reshaped(spec, row)}.\n  Take its parts as fields in a map, pass "
                f"features={path[0]!r} to get it alone, or list the other fields."
            )
        if kind_of(spec.dtype) not in "biuf":
            what = "text" if spec.holds is str else render(reshaped(spec, row))
            raise PlanError(
                f"{start} {what}.\n  Encode it first, with ds.encode(fl.Encoder.fit(train, "
                f"target={self.arguments()})),\n  or list the fields to use in features=."
            )
        if len(row) > 1 or None in row:
            raise PlanError(
                f"{start} {reshaped(spec, row)}, not one number or a flat row of fixed size.\n"
                f"  Pass features={path[0]!r} to get it alone, as it is, or list the other fields."
            )
        if row and self.series.footprints and not any(node.calls_user_code for node in walk(self)):
            raise PlanError(
                f"{start} a window, whose steps would pass for columns.\n"
                "  Call as_supervised before windows, or use windows(..., horizon=, target=)."
            )
        return prod(size or 0 for size in row)

    @cached_property
    def spec(self) -> Any:
        specs = list(map(self._side_spec, self._sides, self._columns))
        is_numeric = isinstance(specs[-1], Spec) and kind_of(specs[-1].dtype) in "biuf"
        if self._is_weighted and not is_numeric:
            raise PlanError(f"{self.label} needs a weight of numbers, not {render(specs[-1])}.")
        return self._element(specs)

    @property
    def _is_weighted(self) -> bool:
        return self.weight is not None and self.target is not None

    def _element(self, sides: Iterable[Any]) -> Any:
        rest = iter(sides)
        x = {name: next(rest) for name, _ in self.named} or next(rest)
        return x if self.target is None else (x, *rest)

    def _side_spec(self, side: _Side, widths: list[tuple[Path, int]]) -> Any:
        spec, dtype = self.input.spec, self.dtype or np.float32
        if self._array_row is not None:
            if not side.is_matrix:
                return reshaped(spec, spec.shape[:-1])
            self._width((), spec)
            return Spec((*spec.shape[:-1], len(side.keys)), dtype)
        if not side.is_matrix:
            return spec[side.keys[0]]
        batch = self._leaves(side)[0][1].shape[: self.batch_depth]
        return Spec((*batch, sum(width for _, width in widths)), dtype)

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset(
            (*place, *path[1:])
            for path in self.input.ragged_fields
            for place, side in fields(self._element(self._sides))
            if not side.is_matrix and path[:1] == side.keys
        )

    @property
    def fields_needed(self) -> frozenset[str] | None:
        names = (*_listed(self.target), *_listed(self.features), *_listed(self.weight))
        if self.features is None:
            if self.target is not None or self.spec_is_observed or self.fitted is None:
                return None
            # To predict, the target is not read: it may be missing.
            names = (*self.feature_keys, *names)
        keys = frozenset(name for name in names if isinstance(name, str))
        return keys if keys.issuperset(names) else None

    def transform(self, data: Any, leading: int) -> Any:
        pairs = zip(self._sides, self._columns, strict=True)
        sides = [self._side(side, widths, data, leading) for side, widths in pairs]
        weights = sides[-1] if self._is_weighted else None
        if isinstance(weights, (np.ndarray, np.generic, float)) and not np.isfinite(weights).all():
            why = "which as a weight would spoil the loss.\n  Leave out those rows with subset."
            weights = np.asarray(weights)
            raise first_unfit(self._sides[-1].keys, weights, ~np.isfinite(weights), why)
        return self._element(sides)

    def _side(self, side: _Side, widths: list[tuple[Path, int]], data: Any, leading: int) -> Any:
        if self._array_row is not None:
            values = data.take(side.keys if side.is_matrix else side.keys[0], axis=-1)
            whole = [((), values, len(side.keys))]
            return self._matrix(whole, leading) if side.is_matrix else values
        if not side.is_matrix:
            return data[side.keys[0]]
        columns = []
        for path, width in widths:
            values = data
            for key in path:
                values = values[key]
            columns.append((path, as_column(values), width))
        return self._matrix(columns, leading)

    def _matrix(self, columns: list[tuple[Path, Array, int]], leading: int) -> Array:
        rows = columns[0][1].shape[:leading]
        for path, values, width in columns:
            if kind_of(values.dtype) not in "biuf" or values.size != prod(rows) * width:
                why = "unlike the elements before it.\n  Declare what the map gives with spec=."
                found = np.array(f"{values.dtype} of shape {values.shape}", object)
                raise first_unfit(path, found, np.array(True), why)
        # Fields are laid down as rows and transposed once, which is kinder to the cache.
        flipped = np.empty((sum(c[2] for c in columns), prod(rows)), self.dtype or np.float32)
        start = 0
        with np.errstate(over="ignore"):
            for _, values, width in columns:
                flipped[start : start + width] = values.reshape(prod(rows), width).T
                start += width
        high = np.fmax.reduce(flipped, axis=None, initial=0)
        low = np.fmin.reduce(flipped, axis=None, initial=0)
        # Some floats of one byte have no infinity, and overflow to NaN.
        if max(float(high), -float(low)) >= _EXACT_IN_FLOAT32 or flipped.itemsize == 1:
            for path, values, _ in columns:
                self._check_large(path, values)
        return np.ascontiguousarray(flipped.T).reshape(*rows, len(flipped))

    def _check_large(self, path: Path, values: Array) -> None:
        with np.errstate(all="ignore"):
            cast = values.astype(self.dtype or np.float32)
            damaged = ~np.isfinite(cast) & np.isfinite(values)
            if self.dtype is None:
                is_rounded = cast.astype(values.dtype) != values
                damaged |= is_rounded & (np.abs(cast) >= _EXACT_IN_FLOAT32)
        if damaged.any():
            first = values[damaged].flat[0].item()
            wider = ', pass dtype="float64"' if float(first) == first else ""
            why = (
                f"which {cast.dtype} would turn into {float(cast[damaged].flat[0]):.17g}.\n"
                f"  Scale it first with fl.Encoder, leave it out of features={wider}, or accept "
                'rounding with dtype="float32".'
            )
            raise first_unfit(path, values, np.asarray(damaged), why)
