"""What `explain` says about a text table: what was guessed, and which lines were left out."""

from feedline._formats.text_tables.cells import shown
from feedline._formats.text_tables.column_types import Types
from feedline._formats.text_tables.layout import TableLayout
from feedline._formats.text_tables.options import ALIGNED, ONE_COLUMN, SPACES
from feedline._formats.text_tables.parsing import Omissions
from feedline._storage.files import listed

_DELIMITERS = {
    ",": "commas",
    ";": "semicolons",
    "\t": "tabs",
    SPACES: "spaces",
    ALIGNED: "two spaces or more",
}
_MOST_OF_A_KIND = 8


class Remarks:
    """Files that are alike share a line, so that it stays short for thousands of them."""

    def __init__(self, types: Types) -> None:
        self.types = types
        self.files_by_form: dict[str, list[str]] = {}
        self.omissions: dict[str, Omissions] = {}
        self.notes: dict[str, None] = {}
        self.unended: list[str] = []

    def add_file(self, layout: TableLayout, encoding: str | None) -> None:
        self.files_by_form.setdefault(self._form(layout, encoding), []).append(layout.file)
        self.notes |= dict.fromkeys(layout.notes)
        above = Omissions()
        above.add("above the data", len(layout.left_out), layout.left_out)
        self.add_omissions(layout, above)

    def add_ending(self, layout: TableLayout, last_piece: bytes) -> None:
        if last_piece and not last_piece.endswith((b"\n", b"\r", b'"')):
            self.unended.append(layout.file)

    def add_omissions(self, layout: TableLayout, omissions: Omissions) -> None:
        if omissions.counts:
            self.omissions.setdefault(layout.file, Omissions()).absorb(omissions)

    def _form(self, layout: TableLayout, encoding: str | None) -> str:
        delimiter = layout.dialect.delimiter
        parts = [f"separated by {_DELIMITERS.get(delimiter, repr(delimiter))}"]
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
