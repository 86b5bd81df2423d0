"""Decides, from the tallies, on the decimal mark and on what each column holds."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from feedline._core.spec import Spec
from feedline._formats.text_tables.cell_values import ColumnType
from feedline._formats.text_tables.options import AmbiguityError, Options
from feedline._formats.text_tables.tally import MANY_WORDS, Tally
from feedline.errors import DataError

Tallies = dict[str, dict[str, Tally]]
"""By delimiter, since files that differ in that may differ in their decimal mark; then by name."""

_TEXT, _BOOL, _INT, _FLOAT = (Spec((), kind) for kind in (str, bool, "int64", "float64"))


@dataclass
class Types:
    """What was decided for a whole table."""

    columns: dict[str, ColumnType]
    decimals: dict[str, str | None]
    """By delimiter. None where no number has shown it."""
    notes: list[str] = field(default_factory=list)
    could_change: bool = False
    """Whether more rows could change it without failing to convert."""


def decided(
    names: Sequence[str], tallies: Tallies, schema: Mapping[str, Spec], options: Options
) -> Types:
    types = Types({}, {})
    for delimiter, group in tallies.items():
        numeric = [
            tally for name, tally in group.items() if _may_be_numeric(tally, schema.get(name))
        ]
        types.decimals[delimiter] = options.decimal or _decimal_mark(numeric, delimiter)
    for name in names:
        if name in schema:
            types.columns[name] = ColumnType(schema[name], is_given=True)
            continue
        total = Tally()
        for delimiter, group in tallies.items():
            total.absorb(_under(types.decimals[delimiter] or ".", group[name]))
        types.columns[name], why = _column_type(name, total)
        if why:
            types.notes.append(f"Column {name!r} is text, because {why}.")
        counts = total.counts
        is_text = types.columns[name].spec == _TEXT
        if is_text and counts["words"] - counts["dressed"] < MANY_WORDS:
            types.could_change = True
        types.could_change |= not counts["cells"] and not counts["words"]
    return types


def _are_few(words: int, cells: int) -> bool:
    return words <= max(min(3, cells // 20), cells // 100) and words < MANY_WORDS


def _are_slips(words: int, counts: Counter[str]) -> bool:
    """In a short column. Words beside whole numbers are often labels, as in 1, 2, 3, X, Y."""
    if words == 1 and counts["cells"] >= 5:
        return True
    is_measured = counts["fractions."] or counts["fractions,"] or counts["mistyped"] >= words
    return bool(is_measured) and words <= min(3, counts["cells"] // 3)


def _are_faults(words: int, counts: Counter[str]) -> bool:
    return _are_few(words, counts["cells"]) or _are_slips(words, counts)


def _may_be_numeric(tally: Tally, given: Spec | None) -> bool:
    if given is not None:
        return given.dtype.kind in "iuf"
    return _are_faults(tally.counts["words"] - tally.counts["dressed"], tally.counts)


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


def _column_type(name: str, tally: Tally) -> tuple[ColumnType, str]:
    """With the reason, if a column is text although it looks like numbers.

    A column that is numeric but for a few cells counts as numeric, so that those are reported.
    """
    counts, text = tally.counts, ColumnType(_TEXT)
    cells, numbers, words = counts["cells"], counts["numbers"], counts["cells"] - counts["numbers"]
    if not cells:
        return (text if counts["marks"] else ColumnType(_FLOAT)), ""
    if counts["truths"] == cells and not counts["gaps"]:
        return ColumnType(_BOOL), ""
    if not numbers or counts["words"] - counts["dressed"] >= MANY_WORDS:
        return text, ""
    if not _are_faults(words - counts["dressed"] - counts["foreign"], counts):
        return text, f"it has {tally.firsts['words']}" if numbers >= words else ""
    if counts["fractions"]:
        if (lost := "codes" if counts["codes"] else "inexact") in tally.firsts:
            fraction = tally.firsts.get("fractions", "others")
            raise AmbiguityError(
                f"Column {name!r} has numbers with a fraction or an exponent, such as {fraction}, "
                f"but as float64 {tally.firsts[lost]} would lose digits.\n"
                f"  Pass types={{{name!r}: str}} for identifiers, or "
                f'types={{{name!r}: "float64"}} for amounts.'
            )
        return ColumnType(_FLOAT), ""
    if counts["codes"]:
        return text, f"{tally.firsts['codes']} would lose its zero"
    if counts["huge"]:
        return text, f"{tally.firsts['huge']} is too large for int64"
    if counts["gaps"] and counts["inexact"]:
        return text, f"it has gaps, and float64 would round {tally.firsts['inexact']}"
    return ColumnType(_FLOAT if counts["gaps"] else _INT), ""
