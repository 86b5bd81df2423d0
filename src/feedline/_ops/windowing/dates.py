"""Reads a column of dates in their usual spellings. Importing it loads pyarrow."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.structure import Array
from feedline._core.values import UnfitValue

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {name[:size]: n for n, name in enumerate(_MONTHS, 1) for size in (3, 4, 9)}
_NAME = rf"(?P<name>{'|'.join(_MONTH_NUMBERS)})\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"'?(?P<year>\d{4}|\d\d)"
_CLOCK = (
    r"(?P<hour>\d\d?)(?:[:.h]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?)?"
    r" ?(?P<half>[ap]\.?m\.?)? ?(?:z|utc|gmt)? ?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAYS = (
    r"(?P<year>\d{4})[-/.年] ?(?P<month>\d\d?)[-/.月] ?(?P<day>\d\d?)[.日]?",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    rf"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?{_YEAR}",
    rf"(?P<first>\d\d?)[-/](?P<middle>\d\d?)[-/]{_YEAR}",
    rf"(?P<year>\d{{4}})[-/ ]{_NAME}[-/ ]{_DAY}",
    rf"{_DAY}\.?[-/ ]?{_NAME},?[-/ ]?{_YEAR}",
    rf"{_NAME}[-/ ]{_DAY}(?:, ?|[-/ ]){_YEAR}",
)
_SPELLINGS = (
    *(rf"{_WEEKDAY}{day}(?:(?:[t_]|,? +){_CLOCK})?" for day in _DAYS),
    r"(?P<year>\d{4})(?:[-/.m年]?(?P<month>\d\d?)月?)?",
    r"(?P<month>\d\d?)[-/.](?P<year>\d{4})",
    rf"{_NAME},?[-/ ]?{_YEAR}",
    rf"{_YEAR}[-/ ]{_NAME}",
    r"(?P<year>\d{4})[-/ ]?q(?P<quarter>[1-4])",
    r"q(?P<quarter>[1-4])[-/ ]?(?P<year>\d{4})",
    _CLOCK,
)


@dataclass(frozen=True)
class ParsedDates:
    """A column of dates, read in one of the possible ways."""

    times: Array
    """datetime64 in UTC, with NaT for None. A time of day alone is a timedelta64."""
    order: str = ""
    """Such as "day first", if the spelling leaves that open."""


def readings(texts: Array) -> list[ParsedDates]:
    """Every way in which all of these, which are str or None, are dates of one spelling."""
    cells = _cells(texts)
    present = np.flatnonzero(cells.is_valid().to_numpy(zero_copy_only=False))
    fields = _Fields(cells.drop_null(), present)
    found, furthest = [], 0
    for order, year, month, day in fields.calendars():
        times, valid = fields.times(year, month, day)
        if valid.all():
            whole = np.full(len(texts), "NaT", times.dtype)
            whole[present] = times
            found.append(ParsedDates(whole, order))
        furthest = max(furthest, int(valid.argmin()))
    if not found:
        raise UnfitValue(
            "is no date, if read as the rows before it are", row=int(present[furthest])
        )
    return found


def spelt_offsets(texts: Array) -> Array:
    """How far each of these dates, which have a reading, is ahead of UTC."""
    return _Fields(_cells(texts), np.arange(len(texts))).offsets()


def _cells(texts: Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim_whitespace(pa.array(texts, pa.large_string())))


def offsets_in(zone: str, times: Array) -> Array:
    """How far that zone is ahead of UTC at each of these times."""
    seconds = times.astype("datetime64[s]")
    local = pc.local_timestamp(pa.array(seconds).cast(pa.timestamp("s", zone)))
    return np.asarray(np.asarray(local) - seconds)


class _Fields:
    """The year, month, day and time of each cell, in the spelling of the first."""

    def __init__(self, cells: pa.Array, rows: Array) -> None:
        for spelling in _SPELLINGS:
            if pc.match_substring_regex(cells[0], f"^{spelling}$").as_py():
                break
        else:
            raise UnfitValue("is in no spelling that Feedline knows", row=int(rows[0]))
        parts = pc.extract_regex(cells, f"^{spelling}$")
        if parts.null_count:
            row = int(rows[parts.is_null().to_numpy(zero_copy_only=False).argmax()])
            raise UnfitValue("is not spelt as the rows before it are", row=row)
        self.count = len(cells)
        self.parts = {part.name: parts.field(part.name) for part in parts.type}

    def number(self, name: str, default: int = 0) -> Array:
        if name not in self.parts:
            return np.full(self.count, default, np.int64)
        digits = pc.if_else(pc.equal(self.parts[name], ""), str(default), self.parts[name])
        return np.asarray(digits.cast(pa.int64()))

    def starts(self, name: str, prefix: str) -> Array:
        return np.asarray(pc.starts_with(self.parts[name], prefix))

    def calendars(self) -> Iterator[tuple[str, Array, Array, Array]]:
        year, day = self.number("year", 1970), self.number("day", 1)
        if "first" in self.parts:
            first, middle = self.number("first"), self.number("middle")
            yield "day first", _with_century(year), middle, first
            yield "month first", _with_century(year), first, middle
            if year.max() < 100:
                yield "year first", _with_century(first), middle, year
            return
        month = self.number("month", 1) + 3 * (self.number("quarter", 1) - 1)
        if "name" in self.parts:
            names = pa.array(list(_MONTH_NUMBERS), self.parts["name"].type)
            which = np.asarray(pc.index_in(self.parts["name"], names))
            month = np.array(list(_MONTH_NUMBERS.values()))[which]
        yield "", _with_century(year), month, day

    def times(self, year: Array, month: Array, day: Array) -> tuple[Array, Array]:
        """With a mask of those that exist."""
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
        valid = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
        if "hour" not in self.parts or not pc.max(pc.binary_length(self.parts["hour"])).as_py():
            return days, valid
        clock, exists = self._clock(fits_nanoseconds=bool(((year > 1678) & (year < 2262)).all()))
        return (days + clock if "year" in self.parts else clock), valid & exists

    def offsets(self) -> Array:
        minutes = self.number("zone_hour") * 60 + self.number("zone_minute")
        is_behind = "sign" in self.parts and self.starts("sign", "-")
        return np.asarray(np.where(is_behind, -minutes, minutes), "timedelta64[m]")

    def _clock(self, fits_nanoseconds: bool) -> tuple[Array, Array]:
        hour, minute, second = map(self.number, ("hour", "minute", "second"))
        morning, afternoon = self.starts("half", "a"), self.starts("half", "p")
        exists = (hour <= np.where(morning | afternoon, 12, 24)) & (minute < 60) & (second <= 60)
        hour = np.where(morning | afternoon, hour % 12 + 12 * afternoon, hour)
        clock = ((hour * 60 + minute) * 60 + second).astype("timedelta64[s]") - self.offsets()
        if longest := pc.max(pc.binary_length(self.parts["part"])).as_py():
            digits, unit = (9, "ns") if longest > 6 and fits_nanoseconds else (6, "us")
            padded = pc.utf8_slice_codeunits(pc.utf8_rpad(self.parts["part"], 9, "0"), 0, digits)
            clock = clock + np.asarray(padded.cast(pa.int64())).astype(f"timedelta64[{unit}]")
        return clock, exists


def _with_century(years: Array) -> Array:
    """Years of two digits start after their longest pause, so that 99 is followed by 00."""
    short = np.unique(years[years < 100])
    if not len(short):
        return years
    first = int(short[np.diff(short, prepend=short[-1] - 100).argmax()])
    start = first + (1900 if first >= 30 else 2000)
    return np.where(years < 100, start + (years - first) % 100, years)
