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
from feedline._formats.text_tables.cell_values import (
    Numbers,
    among,
    blanked,
    gaps_in,
    matching,
    plain_integers,
    sentinels,
    trimmed,
)
from feedline._formats.text_tables.cells import MISSING_MARKS, shown
from feedline._formats.text_tables.layout import Layout
from feedline._formats.text_tables.parsing import parsed
from feedline._formats.text_tables.pieces import Piece
from feedline._formats.text_tables.tidying import Omissions

MANY_WORDS = 1000
"""A column with so many is text, whatever else it holds."""

_EITHER_WAY = "^[-+\u2212]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_SURE_POINT = re.compile(r"(?![-+]?[1-9][0-9]{0,2}\.[0-9]{3}$)[-+]?[0-9]*\.[0-9]+(?:e[-+]?[0-9]+)?")
_MISTYPED = "^[-+.,'Ool ]*[0-9][-+.,'Ool 0-9]*$"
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


def _plain_fractions(batch: Any, layout: Layout) -> dict[int, int]:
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
    counts, are_odd = numbers.valid.reshape(shape).sum(axis=1), is_odd.reshape(shape).any(axis=1)
    return {i: int(count) for i, count, odd in zip(sure, counts, are_odd, strict=True) if not odd}


class _CellCount:
    """Fills the tally of one column of one piece."""

    def __init__(self, column: Any, lines: Index, layout: Layout) -> None:
        self.tally, self.file, given = Tally(), layout.file, layout.options.missing
        counts, cells = self.tally.counts, trimmed(column)
        gaps = among(cells, [*MISSING_MARKS, *given])
        if gaps.any():
            counts["marks"] = int((gaps & ~among(cells, ["", "nan", "NaN", *given])).sum())
        if sentinels(given):
            gaps |= gaps_in(cells, (), given, layout.options.decimal or ".")
            gaps |= gaps_in(cells, (), given, layout.options.decimal or ",")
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
                self._note(
                    f"huge{mark}", numbers.inexact & ~numbers.integers(np.dtype(np.int64))[1]
                )
