"""Counts what each column's cells look like, and decides on types and the decimal mark."""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._formats.text_tables.conversion import (
    ColumnType,
    Numbers,
    Types,
    among,
    blanked,
    gaps_in,
    matching,
    plain_integers,
    sentinels,
    trimmed,
)
from feedline._formats.text_tables.layout import TableLayout
from feedline._formats.text_tables.options import AmbiguityError, Options
from feedline._formats.text_tables.parsing import Omissions, parsed
from feedline._formats.text_tables.records import MISSING_MARKS, shown
from feedline._formats.text_tables.text_file import Piece
from feedline.errors import DataError

MANY_WORDS = 1000
"""A column with so many is text, whatever else it holds."""

_EITHER_WAY = "^[-+\u2212]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_SURE_POINT = re.compile(r"(?![-+]?[1-9][0-9]{0,2}\.[0-9]{3}$)[-+]?[0-9]*\.[0-9]+(?:e[-+]?[0-9]+)?")
# Not 3+, which is a category.
_MISTYPED = "^[-+.,'Ool ]*[0-9](?:[-+.,'Ool 0-9]*[-.,'Ool 0-9])?$"
# Accountants' negatives, full-width digits, and the errors of spreadsheets.
_DRESSED = r"^(?:#[A-Z/0]+[!?]|\([0-9.,]+\)|[0-9.,]+-|[\x{ff10}-\x{ff19}][\p{Nd}.\x{ff0e}]*)$"


@dataclass
class Tally:
    """Counts by trait. A trait that ends in "." or "," holds if that is the decimal mark."""

    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)
    """For some traits, the first such cell and where it is."""

    @property
    def true_words(self) -> int:
        """Without the numbers that are only written oddly."""
        return self.counts["words"] - self.counts["dressed"]

    def absorb(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.firsts = other.firsts | self.firsts


def tallied(
    piece: Piece, layout: TableLayout, settled: Container[int]
) -> tuple[list[Tally], Omissions]:
    """A tally for each column that is not `settled` as text, and the lines that are no rows."""
    batch, rows = parsed(piece, layout)
    fractions, tallies = _plain_fractions(batch, layout), []
    for position, column in enumerate(batch.columns):
        if position in fractions:
            traits = ("cells", "numbers.", "only.", "fractions.")
            tallies.append(Tally(Counter(dict.fromkeys(traits, fractions[position]))))
        elif position in settled:
            tallies.append(Tally())
        else:
            tallies.append(_CellCount(column, rows.lines, layout).tally)
    return tallies, rows.omissions


def _plain_fractions(batch: Any, layout: TableLayout) -> dict[int, int]:
    """How many numbers the columns hold that plainly have a decimal point, by position.

    They are checked in one call, which matters in a table of thousands of columns.
    """
    profile, options = layout.profile, layout.options
    sure = [i for i in profile.typed if any(map(_SURE_POINT.fullmatch, profile.columns[i][:20]))]
    if not sure or options.decimal == ",":
        return {}
    cells = pa.concat_arrays([batch.column(position) for position in sure])
    gaps = among(cells, [*MISSING_MARKS, *options.missing])
    numbers, shape = Numbers(blanked(cells, gaps), "."), (len(sure), len(batch))
    is_odd = ~(gaps | numbers.valid) | numbers.codes | numbers.inexact
    counts, odd = numbers.valid.reshape(shape).sum(axis=1), is_odd.reshape(shape).sum(axis=1)
    return {position: int(counts[n]) for n, position in enumerate(sure) if not odd[n]}


class _CellCount:
    """Fills the tally of one column of one piece."""

    def __init__(self, column: Any, lines: Index, layout: TableLayout) -> None:
        self.tally, self.file, given = Tally(), layout.file, layout.options.missing
        counts, cells = self.tally.counts, trimmed(column)
        gaps = among(cells, [*MISSING_MARKS, *given])
        if gaps.any():
            counts["marks"] = int((gaps & ~among(cells, ["", "nan", "NaN", *given])).sum())
        if sentinels(given):
            gaps |= gaps_in(cells, (), given, layout.options.decimal or ".")
            gaps |= gaps_in(cells, (), given, layout.options.decimal or ",")
        counts["gaps"] = int(gaps.sum())
        self.cells, self.lines = cells, lines
        if counts["gaps"]:
            self.cells, self.lines = cells.filter(pa.array(~gaps)), lines[~gaps]
        counts["cells"] = len(self.cells)
        if len(self.cells) and not self._count_plain_integers():
            self._count_all()

    def _note(self, trait: str, mask: Array) -> None:
        if mask.any():
            row = int(mask.argmax())
            cell = shown(self.cells[row].as_py())
            self.tally.counts[trait] += int(mask.sum())
            self.tally.firsts[trait] = f"{cell} on line {self.lines[row]:,} of {self.file}"

    def _count_plain_integers(self) -> bool:
        values = plain_integers(self.cells)
        if values is None:
            return False
        for mark in ".,":
            self.tally.counts[f"numbers{mark}"] = len(values)
            self._note(f"inexact{mark}", (values > 2**53) | (values < -(2**53)))
        return True

    def _count_all(self) -> None:
        cells = self.cells
        read = {mark: Numbers(cells, mark) for mark in ".,"}
        words = ~(read["."].valid | read[","].valid)
        self._note("words", words)
        if words.any():
            self._note("truths", among(pc.utf8_lower(cells), ["true", "false"]))
            self._note("dressed", words & matching(cells, _DRESSED))
            self._note("mistyped", words & matching(cells, _MISTYPED))
        if words.all():
            return
        either = matching(cells, _EITHER_WAY)
        self._note("codes", read["."].codes)
        for mark, other in (".,", ",."):
            numbers = read[mark]
            self._note(f"numbers{mark}", numbers.valid)
            self._note(f"only{mark}", numbers.valid & ~read[other].valid)
            self._note(f"fractions{mark}", numbers.valid & ~numbers.whole)
            self._note(f"either{mark}", either & matching(cells, f"[{mark}]"))
            self._note(f"inexact{mark}", numbers.inexact)
            if numbers.inexact.any():
                _, fits = numbers.integers(np.dtype(np.int64))
                self._note(f"huge{mark}", numbers.inexact & ~fits)


Tallies = dict[str, dict[str, Tally]]
"""By delimiter, since files that differ in that may differ in their decimal mark; then by name."""

_TEXT, _BOOL, _INT, _FLOAT = (Spec((), kind) for kind in (str, bool, "int64", "float64"))


def decided(
    names: Sequence[str], tallies: Tallies, schema: Mapping[str, Spec], options: Options
) -> Types:
    types = Types({}, {})
    for delimiter, group in tallies.items():
        numeric = [t for name, t in group.items() if _may_be_numeric(t, schema.get(name))]
        types.decimals[delimiter] = options.decimal or _decimal_mark(numeric, delimiter)
    for name in names:
        if name in schema:
            types.columns[name] = ColumnType(schema[name], is_given=True)
            continue
        total = Tally()
        for delimiter, group in tallies.items():
            total.absorb(_under(types.decimals[delimiter] or ".", group[name]))
        spec, why = _column_type(name, total)
        types.columns[name] = ColumnType(spec)
        if why:
            types.notes.append(f"Column {name!r} is text, because {why}.")
        types.could_change |= spec == _TEXT and total.true_words < MANY_WORDS
        types.could_change |= not total.counts["cells"] and not total.counts["words"]
    return types


def _are_faults(words: int, counts: Counter[str]) -> bool:
    """Whether so many words in a column of numbers are mistakes, rather than a sign of text."""
    cells = counts["cells"]
    if words <= max(min(3, cells // 20), cells // 100) and words < MANY_WORDS:
        return True
    # In a short column, words beside whole numbers are often labels, as in 1, 2, 3, X, Y.
    is_measured = counts["fractions."] or counts["fractions,"] or counts["mistyped"] >= words
    return (words == 1 and cells >= 5) or (bool(is_measured) and words <= min(3, cells // 3))


def _may_be_numeric(tally: Tally, given: Spec | None) -> bool:
    if given is not None:
        return given.dtype.kind in "iuf"
    return _are_faults(tally.true_words, tally.counts)


def _decimal_mark(columns: list[Tally], delimiter: str) -> str | None:
    def first(trait: str, tallies: list[Tally]) -> str:
        return next((t.firsts[trait] for t in tallies if trait in t.firsts), "other numbers")

    points = [t for t in columns if t.counts["only."] > t.counts["only,"]]
    commas = [t for t in columns if t.counts["only,"] > t.counts["only."]]
    if delimiter == ",":  # There, 192.168.100.200 alone is no sign of a decimal comma.
        commas = [t for t in commas if t.counts["fractions,"]]
    if points and commas and delimiter != ",":
        doubt = f"{first('only,', commas)} has a decimal comma, unlike {first('only.', points)}"
    elif points or commas:
        return "." if points else ","
    elif any(t.counts["either,"] for t in columns):
        doubt = f"The comma in {first('either,', columns)} may mark decimals or thousands"
    elif any(t.counts["either."] for t in columns) and delimiter == ";":
        doubt = f"The point in {first('either.', columns)} may mark decimals or thousands"
    else:
        return "." if any(t.counts["either."] or t.counts["only."] for t in columns) else None
    raise DataError(f'{doubt}, which is ambiguous.\n  Pass decimal="." or decimal=",".')


def _under(mark: str, tally: Tally) -> Tally:
    """The tally once the decimal mark is known."""
    other, counts = "," if mark == "." else ".", Counter(tally.counts)
    firsts = dict(tally.firsts)
    for trait in ("numbers", "fractions", "inexact", "huge"):
        counts[trait] = counts[trait + mark]
        if trait + mark in firsts:
            firsts[trait] = firsts[trait + mark]
    counts["foreign"] = counts[f"only{other}"]
    foreign = {"words": tally.firsts[f"only{other}"]} if f"only{other}" in tally.firsts else {}
    return Tally(counts, foreign | firsts)


def _column_type(name: str, tally: Tally) -> tuple[Spec, str]:
    """With the reason, if a column is text although it looks like numbers.

    A column that is numeric but for a few cells counts as numeric, so that those are reported.
    """
    counts = tally.counts
    cells, numbers, words = counts["cells"], counts["numbers"], counts["cells"] - counts["numbers"]
    if not cells:
        return (_TEXT if counts["marks"] else _FLOAT), ""
    if counts["truths"] == cells and not counts["gaps"]:
        return _BOOL, ""
    if not numbers or tally.true_words >= MANY_WORDS:
        return _TEXT, ""
    if not _are_faults(words - counts["dressed"] - counts["foreign"], counts):
        return _TEXT, f"it has {tally.firsts['words']}" if numbers >= words else ""
    if counts["fractions"]:
        if (lost := "codes" if counts["codes"] else "inexact") in tally.firsts:
            fraction = tally.firsts.get("fractions", "others")
            raise AmbiguityError(
                f"Column {name!r} has numbers with a fraction or an exponent, such as {fraction}, "
                f"but as float64 {tally.firsts[lost]} would lose digits.\n"
                f"  Pass types={{{name!r}: str}} for identifiers, or "
                f'types={{{name!r}: "float64"}} for amounts.'
            )
        return _FLOAT, ""
    if counts["codes"]:
        return _TEXT, f"{tally.firsts['codes']} would lose its zero"
    if counts["huge"]:
        return _TEXT, f"{tally.firsts['huge']} is too large for int64"
    if counts["gaps"] and counts["inexact"]:
        return _TEXT, f"it has gaps, and float64 would round {tally.firsts['inexact']}"
    return (_FLOAT if counts["gaps"] else _INT), ""
