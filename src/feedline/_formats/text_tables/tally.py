"""Counts what the cells of each column look like."""

import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._core.structure import Array, Index
from feedline._formats.text_tables import numerals
from feedline._formats.text_tables.cells import MISSING_MARKS, number_pattern, shown
from feedline._formats.text_tables.layout import Layout
from feedline._formats.text_tables.numerals import among, matching
from feedline._formats.text_tables.parsing import Shortcut, parsed
from feedline._formats.text_tables.pieces import Piece
from feedline._formats.text_tables.tidying import Omissions

MANY_WORDS = 1000
"""A column with so many is text, whatever else it holds."""

_EITHER_WAY = "^[-+\u2212]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_SURE_POINT = re.compile(r"(?![-+]?[1-9][0-9]{0,2}\.[0-9]{3}$)[-+]?[0-9]*\.[0-9]+(?:e[-+]?[0-9]+)?")
# Accountants' negatives, full-width digits, and the errors of spreadsheets.
_DRESSED = r"^(?:#[A-Z/0]+[!?]|\([0-9.,]+\)|[0-9.,]+-|[\x{ff10}-\x{ff19}][\p{Nd}.\x{ff0e}]*)$"


@dataclass
class Tally:
    """Counts by trait. A trait that ends in "." or "," holds if that is the decimal mark."""

    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)
    """For some traits, the first such cell and where it is."""

    def absorb(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.firsts = other.firsts | self.firsts


def tallied(piece: Piece, layout: Layout, settled: Container[int]) -> tuple[list[Tally], Omissions]:
    """A tally for each column that is not `settled` as text, and the lines that are no rows."""
    options = layout.options
    sure = [
        position
        for position, cells in enumerate(layout.profile.columns)
        if options.decimal != ","
        and position in layout.profile.typed
        and any(map(_SURE_POINT.fullmatch, cells[:20]))
    ]
    shortcut = Shortcut(dict.fromkeys(sure, pa.float64()), (*MISSING_MARKS, *options.missing))
    batch, rows = parsed(piece, layout, shortcut)
    tallies = []
    for position, column in enumerate(batch.columns):
        if column.type == pa.float64():
            traits = ("cells", "numbers.", "only.", "fractions.")
            tallies.append(Tally(Counter(dict.fromkeys(traits, len(column) - column.null_count))))
        elif position in settled:
            tallies.append(Tally())
        else:
            tallies.append(_CellCount(column, rows.lines, layout).tally)
    return tallies, rows.omissions


class _CellCount:
    def __init__(self, column: Any, lines: Index, layout: Layout) -> None:
        self.tally, self.file, given = Tally(), layout.file, layout.options.missing
        counts, cells = self.tally.counts, numerals.trimmed(column)
        gaps = among(cells, [*MISSING_MARKS, *given])
        if gaps.any():
            counts["marks"] = int((gaps & ~among(cells, ["", "nan", "NaN", *given])).sum())
        if numerals.sentinels(given):
            gaps |= numerals.gaps_in(cells, (), given, layout.options.decimal or ".")
            gaps |= numerals.gaps_in(cells, (), given, layout.options.decimal or ",")
        counts["gaps"] = int(gaps.sum())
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
        values = numerals.plain_integers(self.cells)
        if values is None:
            return False
        self.tally.counts.update({"numbers.": len(values), "numbers,": len(values)})
        self._note("inexact", numerals.beyond_floats(values))
        return True

    def _count_all(self) -> None:
        cells = self.cells
        valid = {mark: matching(cells, number_pattern(mark)) for mark in ".,"}
        words = ~(valid["."] | valid[","])
        self._note("words", words)
        if words.any():
            self._note("truths", among(pc.utf8_lower(cells), ["true", "false"]))
            self._note("dressed", words & matching(cells, _DRESSED))
        if words.all():
            return
        either = matching(cells, _EITHER_WAY)
        for mark, other in (".,", ",."):
            self._note(f"numbers{mark}", valid[mark])
            self._note(f"only{mark}", valid[mark] & ~valid[other])
            self._note(f"fractions{mark}", valid[mark] & matching(cells, f"[{mark}a-zA-Z]"))
            self._note(f"either{mark}", either & matching(cells, f"[{mark}]"))
        self._note("codes", matching(cells, numerals.CODE))
        long = ~words & (pc.binary_length(cells).to_numpy() > 15)
        long &= ~matching(cells, "[a-zA-Z]|[.,][0-9]{0,2}$|[.,][0-9]{4}")
        if long.any():
            digits = pc.replace_substring_regex(numerals.blanked(cells, ~long), "[^0-9]", "")
            values, fit = numerals.integers(digits, np.dtype(np.int64))
            self._note("inexact", numerals.beyond_floats(values))
            self._note("huge", long & ~fit)
