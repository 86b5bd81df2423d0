"""Several files as one table: matches their columns, works on their pieces, and describes them."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from feedline._core.spec import Spec
from feedline._formats.file_stream import scan_files
from feedline._formats.in_parallel import worked_on
from feedline._formats.reader_arguments import Selection
from feedline._formats.text_tables.column_types import (
    MANY_WORDS,
    Tallies,
    Tally,
    decided,
    tallied,
)
from feedline._formats.text_tables.conversion import Types
from feedline._formats.text_tables.layout import TableLayout
from feedline._formats.text_tables.options import (
    ALIGNED,
    ONE_COLUMN,
    SPACES,
    AmbiguityError,
    Options,
)
from feedline._formats.text_tables.parsing import Omissions
from feedline._formats.text_tables.records import Look, shown
from feedline._formats.text_tables.text_file import Piece, TextFile, after_last_line
from feedline._kernels.text import line_count
from feedline._storage.files import File, Files, Unavailable, listed
from feedline._storage.progress import Advance, ignore
from feedline.errors import DataError

_DELIMITER_NAMES = {
    ",": "commas",
    ";": "semicolons",
    "\t": "tabs",
    SPACES: "spaces",
    ALIGNED: "two spaces or more",
}
_MOST_OF_A_KIND = 8


@dataclass(frozen=True)
class Part:
    """A piece, with the file that it is from."""

    number: int
    """Of its file."""
    source: TextFile
    piece: Piece


@dataclass
class CellCounts:
    """The tallies of a table's columns, from its first rows or from all."""

    tallies: Tallies = field(default_factory=dict)
    files: dict[int, tuple[TableLayout, str | None, Omissions]] = field(default_factory=dict)
    """For each file of a sample: its layout, its encoding, and the lines left out."""
    is_complete: bool = True


class Table:
    """Text files as one table. `first`, the layout of the first with content, names the columns."""

    def __init__(self, files: Files, options: Options, *, skips_damage: bool = False) -> None:
        self.files, self.options = files, options
        failure = DataError(
            f"{files[0].path} holds no table: it is empty, but for comments and skipped lines.\n"
            "  Did its download or export fail?"
        )
        for file in files:
            try:
                with closing(TextFile(file, options)) as source:
                    self.first = source.layout
            except DataError as error:
                if isinstance(error, (Unavailable, AmbiguityError)) or not skips_damage:
                    raise
                failure = error
                continue
            if self.first.names:
                return
        raise failure

    def opened(self, file: File, advance: Advance = ignore) -> TextFile:
        known = self.first if file.path == self.first.file else None
        source = TextFile(file, self.options, advance, known)
        try:
            source.layout = self._matched(source.layout)
        except DataError:
            source.close()
            raise
        return source

    def _matched(self, layout: TableLayout) -> TableLayout:
        """Columns are matched by name, in any letter case, or without a header by position."""
        first = self.first
        is_renamed = self.options.names and len(first.own_names) == first.width
        if is_renamed and _are_reordered(first.own_names, layout.own_names):
            renamed = dict(zip(first.own_names, first.names, strict=True))
            return replace(layout, names=tuple(renamed[name] for name in layout.own_names))
        if not layout.names or set(layout.names) == set(first.names):
            return layout
        spelt = {name.casefold(): name for name in first.names}
        respelt = tuple(spelt.get(name.casefold(), "") for name in layout.names)
        if sorted(respelt) == sorted(first.names):
            return replace(layout, names=respelt)
        by_position = not layout.is_named or (self.options.numbers_only and not first.is_named)
        if by_position and layout.width == first.width:
            # A header that passed for data in this file is known from the first.
            header_text = layout.header_text or first.header_text
            return replace(layout, names=first.names, header_text=header_text)
        if by_position:
            difference = f"{layout.width:,} columns, and {first.file} has {first.width:,}"
        elif odd := [name for name in layout.names if name not in first.names]:
            difference = f"a column {odd[0]!r}, which {first.file} lacks"
        else:
            absent = next(name for name in first.names if name not in layout.names)
            difference = f"no column {absent!r}, which {first.file} has"
        raise DataError(
            f"{layout.file} has {difference}.\n"
            "  Read them apart. If the first line of one was misjudged, pass header=True or "
            "header=False."
        )

    def parts(self, title: str | None, *, forgiving: bool = False) -> Generator[Part, None, None]:
        """The pieces of every file. With a `title`, it shows progress."""
        on_damage = _raise_if_ambiguous if forgiving else None
        for number, (source, piece) in scan_files(self.files, self._scan, title, on_damage):
            yield Part(number, source, piece)

    def _scan(self, file: File, advance: Advance) -> Iterator[tuple[TextFile, Piece]]:
        with closing(self.opened(file, advance)) as source:
            yield from ((source, piece) for piece in source.pieces())

    def counted(self, schema: Mapping[str, Spec], most_bytes: int | None) -> CellCounts:
        """Damage is stepped over here: it is reported, in its place, when the rows are read."""
        counts = CellCounts()
        settled = {name for name, spec in schema.items() if spec.dtype.kind not in "iuf"}

        def sample(parts: Iterator[Part]) -> Iterator[Part]:
            size = 0
            for part in parts:
                if most_bytes is not None and size >= most_bytes:
                    counts.is_complete = False
                    return
                if most_bytes is not None and (start := _start_of(part, most_bytes)):
                    counts.is_complete = False
                    yield start
                    return
                # A file has a cost of its own, which bounds how many small ones are opened.
                size += max(len(part.piece.data), 64 << 10)
                yield part

        def count(part: Part) -> tuple[list[Tally], Omissions]:
            layout = part.source.layout
            done = {i for i, name in enumerate(layout.names) if name in settled}
            return tallied(part.piece, layout, done)

        title = "Finding column types" if most_bytes is None else None
        with closing(self.parts(title, forgiving=True)) as parts:
            for part, (tallies, omissions) in worked_on(sample(parts), count):
                layout = part.source.layout
                if most_bytes is not None:
                    seen = (layout, part.source.decoder.encoding, Omissions())
                    counts.files.setdefault(part.number, seen)[2].absorb(omissions)
                group = counts.tallies.setdefault(layout.dialect.delimiter, {})
                for name, tally in zip(layout.names, tallies, strict=True):
                    group.setdefault(name, Tally()).absorb(tally)
                    if group[name].true_words >= MANY_WORDS:
                        settled.add(name)
        return counts


def _raise_if_ambiguous(error: DataError) -> None:
    if isinstance(error, AmbiguityError):
        raise error


def _start_of(part: Part, size: int) -> Part | None:
    """The rows in its first `size` bytes, if those are enough to judge by, and can be cut off."""
    # A column of text is settled only by many rows.
    if set(part.source.layout.profile.looks) != {Look.NUMBER}:
        return None
    data, quote = part.piece.data, part.source.layout.dialect.quote.encode()
    if len(data) <= size or not (start := data[: after_last_line(data, size)]):
        return None
    piece = Piece(start, part.piece.first_line, line_count(start), False)
    return None if quote and quote in start else replace(part, piece=piece)


def _are_reordered(names: tuple[str, ...], others: tuple[str, ...]) -> bool:
    return names != others and sorted(names) == sorted(others) and len(set(names)) == len(names)


@dataclass(frozen=True)
class ReaderCall:
    """What a call of `read_csv` or `read_matrix` asks for."""

    reader: str
    files: Files
    options: Options
    wanted: Selection | Spec | None
    """The columns of a table and the types of some, or the dtype that a matrix was given."""

    @property
    def cache_key(self) -> list[str]:
        if not isinstance(wanted := self.wanted, Selection):
            return [repr(self.options), repr(wanted)]
        return [repr(self.options), repr((wanted.columns, wanted.schema, sorted(wanted.optional)))]

    def given(self, table: Table) -> Mapping[str, Spec]:
        if isinstance(self.wanted, Selection):
            return self.wanted.schema
        return dict.fromkeys(table.first.names, self.wanted or Spec((), "float32"))

    def types(self, table: Table, counts: CellCounts) -> Types:
        names = table.first.names
        chosen = self.wanted.names(names) if isinstance(self.wanted, Selection) else names
        types = decided(chosen, counts.tallies, self.given(table), self.options)
        if isinstance(self.wanted, Selection):
            types.notes += self.wanted.lacking(chosen)
        elif self.wanted is None:
            types.columns = {n: replace(t, is_given=False) for n, t in types.columns.items()}
        return types

    def spec(self, types: Types) -> Any:
        specs = {name: column.spec for name, column in types.columns.items()}
        if isinstance(self.wanted, Selection):
            return specs
        return Spec((len(specs),), specs.popitem()[1].dtype)


class Remarks:
    """Words what was guessed and left out, for `explain`. Files that are alike share a line."""

    def __init__(self, types: Types) -> None:
        self.types = types
        self.files_by_form: dict[str, list[str]] = {}
        self.omissions: dict[str, Omissions] = {}
        self.notes: dict[str, None] = {}
        self.unended: list[str] = []

    def add_file(self, layout: TableLayout, encoding: str | None, ending: bytes = b"") -> None:
        self.files_by_form.setdefault(self._form(layout, encoding), []).append(layout.file)
        self.notes |= dict.fromkeys(layout.notes)
        above = Omissions()
        above.add("above the data", len(layout.left_out), layout.left_out)
        self.add_omissions(layout, above)
        if ending and not ending.endswith((b"\n", b"\r", b'"')):
            self.unended.append(layout.file)

    def add_omissions(self, layout: TableLayout, omissions: Omissions) -> None:
        if omissions.counts:
            self.omissions.setdefault(layout.file, Omissions()).absorb(omissions)

    def _form(self, layout: TableLayout, encoding: str | None) -> str:
        delimiter = layout.dialect.delimiter
        parts = [f"separated by {_DELIMITER_NAMES.get(delimiter, repr(delimiter))}"]
        if layout.width == 1 or delimiter == ONE_COLUMN:
            parts = ["one column"]
        parts.append(f"header on line {layout.header_line}" if layout.header_line else "no header")
        parts.append(f"encoding {encoding or 'utf-8'}")
        decimal = layout.options.decimal or self.types.decimals.get(delimiter)
        parts += [f"decimal {'comma' if decimal == ',' else 'point'}"] if decimal else []
        parts += [] if layout.dialect.quote else ["quotes read as text"]
        return ", ".join(parts)

    def lines(self) -> list[str]:
        forms = [
            f"{files[0]}{f' and {len(files) - 1:,} more' if len(files) > 1 else ''}: {form}."
            for form, files in self.files_by_form.items()
        ]
        left_out = [
            _left_out(file, why, omissions)
            for file, omissions in self.omissions.items()
            for why in omissions.counts
        ]
        cut = f"No line end closes {listed(self.unended, 3)}, so a cut last cell would not show."
        endings = [cut] if self.unended else []
        kinds = (forms, left_out, list(self.notes), self.types.notes, endings)
        return [line for lines in kinds for line in _shortened(lines)]


def _left_out(file: str, why: str, omissions: Omissions) -> str:
    count, firsts = omissions.counts[why], omissions.firsts[why]
    lines = ", ".join(
        f"{first.line}" + ("" if why == "as empty" else f" ({shown(first.text)})")
        for first in firsts
    )
    more = f" and {count - len(firsts):,} more" if count > len(firsts) else ""
    cure = " skip_footer=0 keeps every row." if why == "as a footer" else ""
    return f"Left out {why}: line{'s' * (count > 1)} {lines}{more} of {file}.{cure}"


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_OF_A_KIND:
        return lines
    return [*lines[:_MOST_OF_A_KIND], f"And {len(lines) - _MOST_OF_A_KIND:,} more such notes."]
