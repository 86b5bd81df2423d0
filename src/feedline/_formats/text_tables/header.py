"""Finds where the data starts, and the names of its columns."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from feedline._formats.text_tables.options import AmbiguityError
from feedline._formats.text_tables.records import Look, Profile, Row, shown
from feedline.errors import DataError

_UNIT = re.compile(
    r"[(\[].*[)\]]|[-%$€£#]|(?:°|deg ?)[CFK]?|(?:[kmcµunhMG]?(?:m|g|s|l|L|W|Wh|V|A|Pa|Hz|J|N|bar|"
    r"mol)|h|K|min|sec|pp[mb]|USD|EUR|GBP|pcs|count|units?|years?|days?|lbs?|ft|in|mph|rpm|dB)"
    r"(?:[\^]?[23²³])?(?:/\S{1,4})?"
)
_MISTYPED_NUMBER = re.compile(r"[-+]?[\d.,]+\D?[\d.,]*")
_TYPE_NAME = re.compile(
    r"(?:u?int(?:eger)?|float|double|real|str(?:ing)?|text|bool(?:ean)?|date|time|datetime|"
    r"num(?:ber|eric)?|discrete|continuous)\d*",
    re.IGNORECASE,
)
_YEARS = range(1800, 2101)
_SENTENCE = re.compile(r"""(?:.*[.?!…。\uff1f\uff01]["')»”]?|(?:\S+\s+){3}.+|.{81,})""", re.DOTALL)
_NAMING_WORDS = (
    r"name|type|id|title|text|word|sentence|phrase|categor(y|ie)|class|label|description|code"
    r"|question|answer|source|target|address|status|group|comment|review|value"
)
_WORD_IN_A_NAME = re.compile(rf"\b({_NAMING_WORDS})s?\b", re.IGNORECASE)
# What else a column of single words is often called. In a phrase, these words prove nothing.
_USUAL_NAME = re.compile(
    rf"({_NAMING_WORDS}|\w+(name|word|code)|key|term|token|lemma|tag|kind|genre|topic|subject|state"
    r"|level|grade|size|colou?r|shape|query|prompt|response|input|output|src|tgt|from|to|parent"
    r"|child|note|message|content|data|col(umn)?|field|feature|item|sentiment|emotion|intent|result"
    r"|outcome|action|event|split|file|folder|path|image|home|cit(y|ie)|town|province|region|place"
    r"|district|count(r?y|rie)|continent|location|street|station|airport|capital|language|currency"
    r"|(week)?day|month|season|unit|user|customer|client|employee|student|patient|author|artist"
    r"|actor|player|owner|first|last|gender|sex|role|job|occupation|department|team|compan(y|ie)"
    r"|school|course|skill|brand|make|model|product|sku|symbol|ticker|domain|host|species|genus"
    r"|breed|animal|pet|plant|fruit|food|ingredient|material|element|gene|drug|disease|diagnosis"
    r"|sport|movie|film|book|song|verb|noun|singular|plural|translation|english|french|german"
    r"|left|right|relation|entity|origin|destination|sender|receiver|position|method|condition"
    r"|spanish|en|fr|stadt|ort|land|wort|farbe|kategorie|(pr[eé])?nom|ville|pays|mot|nombre|ciudad"
    r"|pa[ií]s|palabra|categor[ií]a|nome|cidade|città|naam|stad|имя|город|слово|название)(e?s)?",
    re.IGNORECASE,
)
_JOINT = re.compile(r"_|(?<=[a-z])(?=[A-Z])")
_ADDRESS = re.compile(r"(\w+://)\S+|\S+(@)\S+\.\w+|.+(\.[a-zA-Z]\w{1,3})")


@dataclass(frozen=True)
class Heading:
    """The row that names the columns, if there is one, and where the data starts."""

    names: Row | None
    start: int
    """The position, among the rows given, of the first one that is data."""
    is_doubtful: bool = False
    """Whether the names may as well be a row."""


class HeaderSearch:
    """Tells the header from titles above it and from data below it."""

    def __init__(self, rows: list[Row], profile: Profile, file: str) -> None:
        self.rows, self.profile, self.file = rows, profile, file
        self.options, self.width = profile.options, profile.width

    def heading(self) -> Heading:
        header, rows = self.options.header, self.rows
        if header is False:
            return Heading(None, 0)
        if header is True:
            at = next((i for i, row in enumerate(rows) if self._is_wide_enough(row)), 0)
            at = 0 if self.options.skip_lines else at
            return Heading(rows[at], at + 1)
        first = self._after_details()
        solid = next((i for i in range(first, len(rows)) if self._is_solid(rows[i])), len(rows))
        named = [i for i in range(first, solid) if self._could_name(rows[i])]
        is_named = (
            bool(named)
            and not rows[min(solid, len(rows) - 1)].after_gap
            and len(set(rows[named[-1]].filled)) == self.width
        )
        if not self.profile.typed:
            if solid < len(rows) and (heads := self._heads_text(rows[solid])) is not False:
                # `names=` is mostly given for a file that has none, so a mere guess must not win.
                is_unnamed = bool(self.options.names) and not _has_any(
                    rows[solid], self.options.names
                )
                return Heading(rows[solid], solid + 1, heads is None or is_unnamed)
        elif solid < len(rows) and not is_named and self._are_numbered_names(rows[solid]):
            return Heading(rows[solid], solid + 1)
        if not named:
            return self._without_names(solid)
        if solid == len(rows):  # No row looks like data, so none may vanish as a second header.
            at = named[0]
            return (
                Heading(None, at) if self._is_damaged_data(rows[at]) else Heading(rows[at], at + 1)
            )
        at = self._best_names(named)
        start = at + 1
        while start < solid and self._is_subheading(rows[start]):
            if self._may_be_a_row(rows[start]):
                raise self._two_headers(rows[at], rows[start])
            start += 1
        return Heading(rows[at], start)

    def _is_wide_enough(self, row: Row) -> bool:
        return row.fits(self.width) and not self._is_sparse(row)

    def _is_sparse(self, row: Row) -> bool:
        """Like a title or a `name,value` detail that a spreadsheet padded with separators."""
        return row.reach < self.width and row.reach <= 1 + (self.width > 3)

    def _is_solid(self, row: Row) -> bool:
        """Whether nothing speaks against its being data."""
        if not row.fits(self.width) or self.profile.misfits(row):
            return False
        if self._is_sparse(row) and self.profile.look(row.cells[0]) is Look.WORD:
            return False
        return bool(self.profile.values(row)) or not self.profile.typed

    def _could_name(self, row: Row) -> bool:
        # Elsewhere that word is a gap.
        is_summary = row is self.rows[0] and "missing" in row.cells and not self.profile.values(row)
        return self._is_wide_enough(row) and (bool(self.profile.misfits(row)) or is_summary)

    def _after_details(self) -> int:
        """Steps over a title or `name,value` lines like the data, if a gap and names follow."""
        # In one column of text, only its spelling tells a name from a title.
        below = [at for at, row in enumerate(self.rows[:4]) if at and row.filled]
        if self.width == 1 and len(below) > 1 and not self.rows[below[1]].after_gap:
            at, row = below[0], self.rows[below[0]]
            is_name = row.cells[0] in self.options.asked_for or _USUAL_NAME.fullmatch(row.cells[0])
            if is_name and (row.after_gap or at > 1):
                return at
        for at, row in enumerate(self.rows[:60]):
            is_names = self._could_name(row) and not self.profile.values(row)
            if at and row.after_gap and is_names and len(row.filled) == self.width:
                return at
            if row.reach > 2 or self.profile.look(row.cells[0]) is not Look.WORD:
                break
            if is_names and at == 0 and not any(map(self.profile.misfits, self.rows[1:3])):
                break
        return 0

    def _best_names(self, candidates: list[int]) -> int:
        rows = self.rows
        for at in candidates:
            if self._is_damaged_data(rows[at]):
                if at == candidates[0]:
                    raise undecided(
                        rows[at], self.file, DataError, self.profile.misfits(rows[at])[0]
                    )
                candidates = [earlier for earlier in candidates if earlier < at]
                break
        if self.options.numbers_only:
            return candidates[0]
        candidates = [at for at in candidates if not _are_units(rows[at])] or candidates
        most = max(len(set(rows[at].filled)) for at in candidates)
        best = [at for at in candidates if len(set(rows[at].filled)) == most]
        if len(best) > 1 and not rows[best[-1]].after_gap:
            one, other = rows[best[0]], rows[best[-1]]
            if one.cells != other.cells:
                raise self._two_headers(one, other)
        return best[-1]

    def _two_headers(self, one: Row, other: Row) -> AmbiguityError:
        return AmbiguityError(
            f"{self.file} is ambiguous: both line {one.line}, {shown(one.text)}, and "
            f"line {other.line}, {shown(other.text)}, may name the columns.\n"
            f"  Leave one out, as in skip_lines=[{other.line}], or pass header=True if "
            f"line {other.line} is data."
        )

    def _may_be_a_row(self, row: Row) -> bool:
        """Like `Ann,unknown,unknown`, or `error,error`, which are neither units nor types."""
        texts = [cell for i, cell in enumerate(row.cells) if i not in self.profile.typed]
        if _are_units(row) or all(map(_TYPE_NAME.fullmatch, row.filled)):
            return False
        is_repeated = len(set(row.filled)) == 1 < len(row.filled)
        return any(re.search(r"\w", cell) for cell in (row.filled if is_repeated else texts))

    def _is_damaged_data(self, row: Row) -> bool:
        """A row of numbers with a bad cell in it must not pass for a header."""
        values, misfits = self.profile.values(row), self.profile.misfits(row)
        numbers = [row.cells[i] for i in values]
        if not values:
            return all(_MISTYPED_NUMBER.fullmatch(row.cells[i]) for i in misfits) and (
                len(misfits) == 1
            )
        if _are_labels(numbers):
            return False
        return len(misfits) <= len(values) or not all(map(str.isdigit, numbers))

    def _is_subheading(self, row: Row) -> bool:
        """Units, or a rule under the names."""
        if row.filled and all(re.fullmatch(r"[-=_+: ]{3,}", cell) for cell in row.filled):
            return True
        misfits = self.profile.misfits(row)
        if self.profile.values(row) or not row.fits(self.width):
            return False
        if not misfits:
            return set(row.filled) == {"-"}
        return _are_units(row) or len(misfits) > 1 or len(row.filled) == 1 < self.width

    def _heads_text(self, row: Row) -> bool | None:
        """Whether the first row of nothing but text is names. None where that cannot be told."""
        others = [other for other in self.rows if other.index > row.index]
        if not others:
            return not any(self.profile.look(c) in (Look.NUMBER, Look.DATE) for c in row.cells)
        if any(re.fullmatch(r"[-+\d][-+\d.,;e ]{4,}", cell) for cell in row.cells):
            return False
        unlike = [other for other in others if other.cells != row.cells]
        others = unlike if self.width > 1 and len(unlike) > len(others) / 2 else others
        columns = [
            (
                cell,
                [other.cells[i] for other in others if other.fits(self.width) and other.cells[i]],
            )
            for i, cell in enumerate(row.cells[: self.width])
            if cell
        ]
        is_alike = all(not below or _resembles(cell, below) for cell, below in columns)
        if (is_alike or len(others) < 20) and any(_is_of_a_series(*column) for column in columns):
            return False
        if not is_alike:
            return True
        has_phrases = all(
            " " in cell and sum(" " in other for other in below) > len(below) / 2
            for cell, below in columns
        )
        has_phrases &= not any(_WORD_IN_A_NAME.search(cell) for cell, _ in columns)
        is_data = any(_is_no_name(cell) or cell in below for cell, below in columns)
        is_named = _has_any(row, self.options.names or self.options.asked_for)
        is_named = is_named or any(_is_a_name(*column) for column in columns)
        return True if is_named and not (has_phrases or is_data) else None

    def _are_numbered_names(self, row: Row) -> bool:
        """Years, or the 0, 1, 2 that pandas writes for unnamed columns."""
        profile = self.profile
        numeric = [i for i in profile.typed if profile.looks[i] is Look.NUMBER and row.cells[i]]
        cells = [row.cells[i] for i in numeric]
        below = [other for other in self.rows[:60] if other.index > row.index]
        under = [other.cells[i] for other in below if other.fits(self.width) for i in numeric]
        if not under or not cells:
            return False
        if not all(cell.isascii() and cell.isdigit() for cell in cells):
            return False
        numbers = list(map(int, cells))
        if len(numbers) > 1 and numbers[0] in _YEARS and _are_labels(cells):
            near = range(min(numbers) - 100, max(numbers) + 100)
            return sum(_whole_part(cell) in near for cell in under) < len(under) / 4
        counted = [str(number) for number in range(self.width)]
        if row.cells[: self.width] == ["", *counted[:-1]]:
            return True
        if row.cells[: self.width] != counted:
            return False
        if Look.WORD in profile.looks:
            return True
        if all(re.search("[.,]", cell) for cell in under if cell):
            if self.width > 2 or any(cell.endswith(".0") for cell in under):
                return True
            if self.width == 2:
                raise undecided(row, self.file, AmbiguityError)
        elif self.width > 4 and under[0] != str(self.width) and under[1:2] != ["2"]:
            raise undecided(row, self.file, AmbiguityError)
        return False

    def _without_names(self, solid: int) -> Heading:
        """Above the data there may be titles, or names that are too few or too many."""
        for at, row in enumerate(self.rows[:solid]):
            if self._may_be_data(row):
                return Heading(None, at)
        if 0 < solid < len(self.rows) and not self.rows[solid].after_gap:
            above = self.rows[solid - 1]
            if len(above.filled) > max(1, self.width / 2):
                return Heading(above, solid)
        return Heading(None, solid if solid < len(self.rows) else 0)

    def _may_be_data(self, row: Row) -> bool:
        """Damaged, perhaps, which is then reported. A title has words where data has none."""
        words = [self.profile.look(cell) is Look.WORD for cell in row.filled]
        if 0 in self.profile.typed:
            return sum(words) <= (len(words) - 1) / 2 and not words[0] if words else True
        if row.fits(self.width):
            return not self.profile.misfits(row)
        return bool(self.profile.values(row)) and not self.profile.misfits(row)


def undecided(row: Row, file: str, kind: type[DataError], column: int | None = None) -> DataError:
    what = f"{shown(row.text)}, may be column names or data"
    if column is not None:
        what = (
            f"column {column + 1}, has {shown(row.cells[column])} where numbers follow, so it "
            "is either a header or a row with a bad cell"
        )
    return kind(
        f"{file} is ambiguous: line {row.line:,}, {what}.\n"
        "  Pass header=True if it names the columns, or header=False if it is data."
    )


def stands_out(header: Row, profile: Profile) -> bool:
    """Whether no row could equal this header, so that a line which does is the header again."""
    if profile.typed:
        return bool(profile.misfits(header))
    columns = zip(header.cells, profile.columns, strict=False)
    return profile.width > 1 and any(
        cell and not _resembles(cell, [other for other in below if other != cell])
        for cell, below in columns
    )


def _has_any(row: Row, names: Iterable[str] | None) -> bool:
    return not {*map(str.casefold, names or ())}.isdisjoint(map(str.casefold, row.cells))


def _is_of_a_series(cell: str, below: list[str]) -> bool:
    """Whether it is one of a few labels, or differs from others in its digits, as 1.jpg does."""
    if cell in below:
        return below.count(cell) > 1 or len(set(below)) <= max(2, len(below) / 2)
    stem = re.split("[0-9]+", cell)
    has_letters = re.search(r"[^\W\d]", cell) is not None
    return has_letters and any(re.split("[0-9]+", other) == stem for other in below)


def _is_a_name(cell: str, below: list[str]) -> bool:
    """Whether it stands out from words of its own form, as `animal` does and `cat` does not."""
    words = [word.casefold() for word in below]
    if len(set(words)) <= len(words) / 2:  # They come again, and it does not.
        return True
    if len(words) >= 5 and words == sorted(words) and cell.casefold() > words[0]:
        return True
    if re.fullmatch("[b-hj-z]", cell, re.IGNORECASE):  # The other two letters are words.
        return True

    def is_rare(sign: Callable[[str], object]) -> bool:
        return sum(bool(sign(other)) for other in below) <= len(below) / 2

    is_usual = any(map(_USUAL_NAME.fullmatch, re.findall(r"\w+", _JOINT.sub(" ", cell))))
    is_joined = bool(_JOINT.search(cell))
    return (is_usual and is_rare(_USUAL_NAME.fullmatch)) or (is_joined and is_rare(_JOINT.search))


def _resembles(cell: str, below: list[str]) -> bool:
    if _SENTENCE.fullmatch(cell):
        return any(" " in other or _SENTENCE.fullmatch(other) for other in below)
    return _form(cell) in map(_form, below)


def _form(cell: str) -> tuple[object, ...]:
    """What the cells of a column have in common, and a name above them mostly has not."""
    if address := _ADDRESS.fullmatch(cell):
        return ("address", address[address.lastindex or 0].lower())
    if _is_identifier(cell):
        return ("identifier", len(cell))
    if _SENTENCE.fullmatch(cell) or " " in cell:
        return ("phrase", cell[0].isupper())
    return ("word", cell[0].isupper(), cell[1:].isupper(), any(map(str.isdigit, cell)))


def _is_identifier(cell: str) -> bool:
    return len(cell) >= 6 and " " not in cell and sum(map(str.isdigit, cell)) >= 3


def _is_no_name(cell: str) -> bool:
    return bool(_SENTENCE.fullmatch(cell) or _ADDRESS.fullmatch(cell)) or _is_identifier(cell)


def _whole_part(cell: str) -> int:
    return int(match[0]) if (match := re.match("[0-9]{1,9}", cell)) else 0


def _are_units(row: Row) -> bool:
    return sum(bool(_UNIT.fullmatch(cell)) for cell in row.filled) >= 0.6 * len(row.filled)


def _are_labels(cells: list[str]) -> bool:
    """Whether these numbers run as years, hours or wavelengths do."""
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return False
    steps = [round(b - a, 6) for a, b in pairwise(numbers)]
    if not (all(step > 0 for step in steps) or all(step < 0 for step in steps)):
        return False
    if all(cell.isdigit() and int(cell) in _YEARS for cell in cells):
        return True
    return len(steps) >= 9 or (len(set(steps)) == 1 and (len(steps) >= 4 or numbers[0] == 0))
