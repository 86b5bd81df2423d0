"""What an encoder does to one field. Each rule works on arrays with any leading axes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any
from unicodedata import normalize

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.spec import Spec, kind_of
from feedline._core.structure import Array, Index, Path, field_name
from feedline._core.values import UnfitValue
from feedline.errors import DataError

NO_TARGET = (
    "and a target is never filled in.\n"
    "  Leave out those rows with filter or subset; to predict, leave out the field with select, "
    "or give windows to fl.predict with no materialize or cache after encode."
)
DTYPE_KINDS = {"number": "biuf", "time": "M", "duration": "m"}
"""What `Numbers.measures` may be, and the dtypes that go with each."""
NO_ROW = -1
"""The `row` of an unfit value that has no axis."""


@dataclass(frozen=True)
class Rule:
    """What an encoder does to the field at `path`. This base changes no value."""

    path: Path

    @property
    def is_feature(self) -> bool:
        """Whether the model needs it, so that every table must have it."""
        return False

    @property
    def is_target(self) -> bool:
        return isinstance(self, (Numbers, Categories, PlainTarget)) and not self.is_feature

    def columns(self) -> list[str]:
        """For each column that it gives x, what follows the field's name in the column's."""
        return []

    def needs(self, spec: Spec) -> str | None:
        """What the field would have to be, if `spec` will not do."""
        return None

    def spec(self, spec: Spec) -> Spec:
        return spec

    def apply(self, values: Array) -> Array:
        return values

    def as_target(self) -> Rule:
        return self

    def describe(self) -> str:
        raise NotImplementedError


@dataclass(frozen=True)
class Kept(Rule):
    """Leaves the field as it is."""

    width: int | None = field(default=None, compare=False, metadata={"affects_results": False})
    """If it is a flat row of fixed size."""

    def columns(self) -> list[str]:
        return [""] if self.width is None else [f"[{i}]" for i in range(self.width)]

    def describe(self) -> str:
        return "kept as it is"


class Identifier(Rule):
    """Leaves the field as it is, and keeps it out of x."""

    def describe(self) -> str:
        return "an id, kept as it is and never a feature"


class Dropped(Rule):
    """Leaves the field out."""

    def describe(self) -> str:
        return "dropped"


class PlainTarget(Rule):
    """A target that is not scaled: whole numbers stay as they are, and floats become float32."""

    def needs(self, spec: Spec) -> str | None:
        return None if kind_of(spec.dtype) in "biuf" else "numbers"

    def spec(self, spec: Spec) -> Spec:
        return Spec(spec.shape, np.float32) if kind_of(spec.dtype) == "f" else spec

    def apply(self, values: Array) -> Array:
        if kind_of(values.dtype) != "f":
            return values
        if (missing := np.isnan(values)).any():
            raise first_unfit(self.path, values, missing, NO_TARGET)
        return _finite_float32(self.path, values, values)

    def describe(self) -> str:
        return "a target, not scaled"


@dataclass(frozen=True)
class Numbers(Rule):
    """`(value - center) / scale`, with one entry in each list for each value of a row.

    With `groups`, the lists have such a row for each group, and then one for all of training.
    """

    measures: str
    shape: tuple[int, ...]
    center: tuple[float, ...]
    scale: tuple[float, ...]
    """0 where training had no value at all: nothing was learnt there, so the result is 0."""
    fill: tuple[float, ...] | None
    """None for a target."""
    groups: Groups | None = None
    keys: tuple[Any, ...] = field(default=(), compare=False, metadata={"affects_results": False})
    """The fields or columns that a step had laid side by side in this row."""

    @property
    def is_feature(self) -> bool:
        return self.fill is not None

    def needs(self, spec: Spec) -> str | None:
        fits = kind_of(spec.dtype) in DTYPE_KINDS[self.measures]
        if fits and spec.shape[len(spec.shape) - len(self.shape) :] == self.shape:
            return None
        return f"{self.shape[0]} {self.measures}s a row" if self.shape else f"{self.measures}s"

    def spec(self, spec: Spec) -> Spec:
        return Spec(spec.shape, np.float32)

    def columns(self) -> list[str]:
        return Kept(self.path, *self.shape).columns() if self.is_feature else []

    @cached_property
    def _tables(self) -> list[Array | None]:
        lists = self.center, self.scale, self.fill
        return [None if row is None else np.reshape(row, (-1, *self.shape)) for row in lists]

    def _learnt(self, codes: Index | None) -> list[Any]:
        """The center, the scale and the fill, for rows of these groups."""
        rows = 0 if self.groups is None else codes
        return [None if table is None else table[rows] for table in self._tables]

    def apply(self, values: Array, codes: Index | None = None) -> Array:
        numbers, (center, scale, fill) = as_floats(values), self._learnt(codes)
        if values.dtype.kind not in "biu" and (missing := np.isnan(numbers)).any():
            if fill is None:
                raise first_unfit(self.path, values, missing, NO_TARGET)
            np.copyto(numbers, fill, where=missing)
        with np.errstate(all="ignore"):
            numbers -= center
            numbers /= np.where(scale == 0, np.inf, scale)
        return _finite_float32(self.path, values, numbers)

    def inverse(self, values: Array, codes: Index | None = None) -> Array:
        center, scale, _ = self._learnt(codes)
        return np.asarray(values * scale + center)

    def as_target(self) -> Rule:
        return PlainTarget(self.path) if self.is_feature else self

    def describe(self) -> str:
        role = "" if self.is_feature else "a target, "
        if self.groups is not None:
            count, name = len(self.groups.values), field_name(self.groups.path)
            return f"{role}scaled within each of the {count:,} groups of {name}"
        if self.shape:
            return f"{role}{self.shape[0]} numbers, each scaled on its own"
        if self.scale == (0,):
            return "0 in every row, as training had no value"
        fill = "" if self.fill is None else f", missing is {self.fill[0]:.6g}"
        return f"{role}(x - {self.center[0]:.6g}) / {self.scale[0]:.6g}{fill}"


@dataclass(frozen=True)
class Categories(Rule):
    """Turns each value into its index among `values`, or into a one-hot row."""

    values: tuple[Any, ...]
    """Sorted text or numbers, and then None if training had a missing value."""
    output: str
    """"one_hot", "index", or "target", which is an index that must be known."""
    unseen: str
    rare: tuple[Any, ...] = ()
    """Those below `min_count`. They share the next index, or a last column, with unseen ones."""

    @property
    def is_feature(self) -> bool:
        return self.output != "target"

    def columns(self) -> list[str]:
        if self.output != "one_hot":
            return [""] * self.is_feature
        names = ["=(missing)" if value is None else f"={value}" for value in self.values]
        return names + ["=(other)"] * bool(self.rare)

    @cached_property
    def _codes(self) -> dict[Any, int]:
        """A value's own spelling wins, as an encoder may have been stored with two of them."""
        codes = {value: code for code, value in enumerate(self.values)}
        codes |= dict.fromkeys(self.rare, len(self.values))
        return {_loosely(value): code for value, code in codes.items()} | codes

    @cached_property
    def _is_text(self) -> bool:
        return all(value is None or isinstance(value, str) for value in self._codes)

    def needs(self, spec: Spec) -> str | None:
        if not self._is_text:
            return None if kind_of(spec.dtype) in "biuf" else "numbers"
        # A text column that is missing in every row of a file is read as floats.
        fits = spec.dtype.kind in "Of" and spec.holds is not bytes
        return None if fits else "text"

    def spec(self, spec: Spec) -> Spec:
        if self.output == "one_hot":
            return Spec((*spec.shape, len(self.values) + bool(self.rare)), np.float32)
        return Spec(spec.shape, np.int64)

    def apply(self, values: Array) -> Array:
        count, words = len(self.values), as_words(values)
        codes = np.fromiter(map(self._codes.get, words, repeat(-1)), np.int64, len(words))
        if len(others := np.flatnonzero(codes < 0)):
            codes[others] = [self._codes.get(_loosely(words[i]), -1) for i in others.tolist()]
        if self.output == "target" and None in self._codes:
            codes[codes == self._codes[None]] = -1
        codes = codes.reshape(values.shape)
        if (unseen := codes < 0).any():
            self._check_unseen(values, unseen, words[int(unseen.argmax())])
            codes[unseen] = count
        if self.output != "one_hot":
            return codes
        width = count + bool(self.rare)
        hot = np.zeros((codes.size, width), np.float32)
        known = np.flatnonzero(codes < width)
        hot[known, codes.reshape(-1)[known]] = 1
        return hot.reshape(*codes.shape, width)

    def _check_unseen(self, values: Array, unseen: Array, first: Any) -> None:
        if self._is_text and values.dtype.kind == "f" and not np.isnan(values).all():
            why = "but the encoder learnt text.\n  Read with schema=train.element_spec."
            raise first_unfit(self.path, values, ~np.isnan(values), why)
        if self.output == "target" and first is None:
            raise first_unfit(self.path, values, unseen, NO_TARGET)
        if self.output == "target" or self.unseen == "error":
            cure = 'Fit with unseen="unknown" to let such values through.'
            if self.output == "target":
                cure = "Mend its spelling, or split with stratify= to keep every class in train."
            why = f"which training did not have: it had {self._listed()}.\n  {cure}"
            raise first_unfit(self.path, values, unseen, why)

    def as_target(self) -> Rule:
        values = in_order({*self.values, *self.rare}) if self.rare else self.values
        return Categories(self.path, values, "target", "error")

    def _listed(self) -> str:
        more = f" and {len(self.values) - 6:,} more" if len(self.values) > 6 else ""
        return ", ".join(repr(value)[:40] for value in self.values[:6]) + more

    def describe(self) -> str:
        form = {"one_hot": "one-hot", "index": "the index", "target": "a target, the index"}
        other = "all zeros" if self.output == "one_hot" else str(len(self.values))
        other = "a last column" if self.rare and self.output == "one_hot" else other
        if self.rare:
            return f"{form[self.output]} of {self._listed()}; {len(self.rare):,} rare are {other}"
        other = "an error" if self.unseen == "error" else other
        return f"{form[self.output]} of {self._listed()}; any other is {other}"


@dataclass(frozen=True)
class Groups(Categories):
    """Numbers the values of the field that was given as `groups`. Any other comes last."""

    output: str = field(default="index", init=False)

    def _check_unseen(self, values: Array, unseen: Array, first: Any) -> None:
        if self.unseen == "error":
            why = (
                f"a group that training did not have: it had {self._listed()}.\n"
                '  Fit with unseen_groups="unknown" to scale it as all of training together.'
            )
            raise first_unfit(self.path, values, unseen, why)


def groups_of(rules: Iterable[Rule]) -> Groups | None:
    return next((rule.groups for rule in rules if isinstance(rule, Numbers) and rule.groups), None)


def in_order(words: set[Any]) -> tuple[Any, ...]:
    return (*sorted(words - {None}), *(words & {None}))


def composed(word: Any) -> Any:
    """Text with each accent joined to its letter. Unicode counts both forms as the same text."""
    return normalize("NFC", word) if isinstance(word, str) else word


def _loosely(word: Any) -> Any:
    """The same for a fraction such as 0.1, whether it was stored as float32 or as float64."""
    is_fraction = isinstance(word, float) and abs(word) < 1e5 and not word.is_integer()
    return float(np.float32(word)) if is_fraction else composed(word)


def as_column(value: Any) -> Array:
    """A field as an array, also where it is one number, one word or None."""
    return np.asarray(value, None if isinstance(value, (np.ndarray, np.generic)) else object)


def as_floats(values: Array) -> Array:
    """A float64 copy. Times are seconds since 1970, and durations are seconds."""
    if values.dtype.kind == "M":
        values = np.asarray(values - np.datetime64(0, "s"))
    if values.dtype.kind == "m":
        if np.datetime_data(values.dtype)[0] in ("Y", "M"):
            values = values.astype("timedelta64[s]")  # Of average length.
        values = values / np.timedelta64(1, "s")
    return np.array(values, np.float64)


def as_words(values: Array) -> list[Any]:
    """The values as a flat list of dict keys, in which None stands for any missing value."""
    if kind_of(values.dtype) == "f":
        values = np.where(np.isnan(values), np.array(None), values.astype(object))
    words: list[Any] = values.reshape(-1).tolist()
    return words


def _finite_float32(path: Path, values: Array, numbers: Array) -> Array:
    with np.errstate(over="ignore"):
        result = numbers.astype(np.float32)
    if not (finite := np.isfinite(result)).all():
        why = "which is beyond float32.\n  Replace it with NaN in a map, or leave out that row."
        raise first_unfit(path, values, ~finite, why)
    return result


def first_unfit(path: Path, values: Array, mask: Array, cure: str) -> UnfitValue:
    """For the first of `values` where `mask` is set. `cure` ends the sentence about it."""
    index = np.unravel_index(int(mask.argmax()), mask.shape)
    value = values[index]
    shown = repr(value) if isinstance(value, (str, bytes)) else str(value)
    reason = f"{field_name(path)} is {shown if len(shown) <= 60 else shown[:57] + '...'}"
    return UnfitValue(reason, row=int(index[0]) if index else NO_ROW, field=path, cure=cure)


def unfit_error(unfit: UnfitValue, step: str, where: str) -> DataError:
    return DataError(f"{step}: {unfit.reason} in {where}, {unfit.cure}")
