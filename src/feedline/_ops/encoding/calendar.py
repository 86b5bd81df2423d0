"""Dates as calendar features."""

import re
from dataclasses import dataclass

import numpy as np

from feedline._core.spec import Spec
from feedline._core.structure import Array, Path
from feedline._core.values import UnfitValue
from feedline._ops.encoding.rules import Kept, Rule, first_unfit

PERIODS = {"month": 12, "day": 31, "weekday": 7, "hour": 24, "minute": 60}
PARTS = ("year", *PERIODS)
ORDERS = ("", "day first", "month first")
AS_DATES = 'Read it as dates, as with read_csv(..., types={"date": "datetime64[s]"}).'
# The century of a shorter year depends on the other rows, and so on the size of a block.
_HAS_FULL_YEAR = re.compile(r"(?=.{6,40}$)(?!\d{6}$).*(1[6-9]|2[01])\d\d")


@dataclass(frozen=True)
class Calendar(Rule):
    """A row of floats: the scaled year, and a sine and a cosine for each part that comes round."""

    parts: tuple[str, ...]
    center: float
    scale: float
    order: str
    """How text such as 01/02/2024 is read, if training had such text."""

    @property
    def is_feature(self) -> bool:
        return True

    def columns(self) -> list[str]:
        waves = [f"_{part}_{f}" for part in self.parts if part != "year" for f in ("sin", "cos")]
        return ["_year"] * ("year" in self.parts) + waves

    def needs(self, spec: Spec) -> str | None:
        # A column that is missing in every row of a file is read as floats.
        return None if spec.dtype.kind in "MOf" and spec.holds is not bytes else "dates"

    def spec(self, spec: Spec) -> Spec:
        return Spec((*spec.shape, len(self.columns())), np.float32)

    def apply(self, values: Array) -> Array:
        (times,) = date_readings(self.path, values, {self.order}).values()
        parts, columns = calendar_parts(times), []
        if "year" in self.parts:
            columns.append((parts[..., 0] - self.center) / self.scale)
        for name in (part for part in self.parts if part != "year"):
            angle = parts[..., PARTS.index(name)] * (2 * np.pi / PERIODS[name])
            columns += [np.sin(angle), np.cos(angle)]
        return np.nan_to_num(np.stack(columns, axis=-1, dtype=np.float32))

    def as_target(self) -> Rule:
        return Kept(self.path)

    def describe(self) -> str:
        return f"the {', '.join(self.parts)} of a date{self.order and ', read ' + self.order}"


def calendar_parts(times: Array) -> Array:
    """A last axis with each of `PARTS`. All but the year count from 0, and NaT gives NaN."""
    months, days, minutes = (times.astype(f"datetime64[{unit}]") for unit in "MDm")
    year, month = np.divmod(months.astype(np.int64), 12)
    weekday = (days.astype(np.int64) + 3) % 7  # 1 January 1970 was a Thursday.
    clock = np.divmod((minutes - days).astype(np.int64), 60)
    parts = np.stack([year + 1970, month, (days - months).astype(np.int64), weekday, *clock], -1)
    return np.where(np.isnat(times)[..., None], np.nan, parts)


def date_readings(path: Path, values: Array, orders: set[str]) -> dict[str, Array]:
    """The values as datetime64, by each of `orders` that fits. Most spellings need none: ""."""
    if values.dtype.kind == "M":
        return {"": values}
    texts = values.reshape(-1)
    present = np.flatnonzero(np.not_equal(texts, np.array(None)) & (texts == texts))
    if not len(present):
        return dict.fromkeys(orders, np.full(values.shape, "NaT", "datetime64[D]"))
    from feedline._ops.windowing.dates import readings

    row, first = present[0], texts[present[0]]
    try:
        if isinstance(first, str) and _HAS_FULL_YEAR.match(first):
            found = {
                one.order: one.times.reshape(values.shape)
                for one in readings(texts)
                if one.order in {"", *orders} and one.times.dtype.kind == "M"
            }
            if found:
                return found
    except UnfitValue as error:
        row = error.row
    mask = (np.arange(len(texts)) == row).reshape(values.shape)
    why = "which is no date like those of training.\n  Mend it, or name the field in categorical=."
    raise first_unfit(path, values, mask, why)
