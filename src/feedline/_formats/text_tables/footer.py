"""Tells a footer from a damaged last row. In doubt it is a row, so that damage is reported."""

import re

from feedline._formats.text_tables.cells import Look, Profile
from feedline._formats.text_tables.records import Row

MOST_FOOTER_ROWS = 40

_TOTAL = re.compile(
    r"(?:grand |sub)?(?:totals?|totale|totaal|sum|summe|summa|suma|somme|gesamt\w*|итого|всего|"
    r"合计|合計|总计):?",
    re.IGNORECASE,
)
_STATISTIC = re.compile(r"(?:mean|average|avg|median|min|max|count|std|end|eof):?", re.IGNORECASE)
_CAPTION = re.compile(
    r"(?:sources?|notes?|quelle|fuente|total\w*|rows|records)\b[\w ]{0,12}:|©|\(c\) |copyright "
    r"|(?:generated|exported|downloaded|created|printed|updated) (?:on|at|by|from|with)\b"
    r"|[(\[]?\d[\d,.]* (?:rows?|records?)\b|end of |```|\*+ ?\w|[-=_*]{3,}",
    re.IGNORECASE,
)


def footer_length(rows: list[Row], profile: Profile) -> int:
    """How many of a file's last `rows` are captions, notes or totals."""
    gaps_are_rare = sum(row.after_gap for row in rows) <= max(3, len(rows) // 4)
    length = 0
    for count, row in enumerate(reversed(rows), 1):
        if _is_total(row, profile) or _is_caption(row, profile, row.after_gap and gaps_are_rare):
            # Loose lines may follow a caption that stands apart, but not one that touches the data.
            if length == count - 1 or row.after_gap:
                length = count
        elif not _is_loose(row, profile):
            break
    return length


def _is_total(row: Row, profile: Profile) -> bool:
    words = [i for i, cell in enumerate(row.cells) if profile.look(cell) is Look.WORD]
    if len(words) != 1 or words[0] >= profile.width or not profile.typed:
        return False
    column, label = words[0], row.cells[words[0]]
    if any(row.cells[:column]):
        return False
    if column in profile.typed:
        return bool(_TOTAL.fullmatch(label) or _STATISTIC.fullmatch(label))
    return bool(_TOTAL.fullmatch(label)) and profile.columns[column].count(label) <= 1


def _is_loose(row: Row, profile: Profile) -> bool:
    """Whether it starts with a word, and lacks the shape or the values of a row."""
    if not row.filled or profile.look(row.filled[0]) is not Look.WORD:
        return False
    if not row.fits(profile.width):
        return True
    return len(row.filled) == 1 or (bool(profile.typed) and not profile.values(row))


def _is_caption(row: Row, profile: Profile, stands_apart: bool) -> bool:
    text = " ".join(row.filled)
    if profile.width == 1 and not profile.typed:
        return text == "```"
    if _CAPTION.match(text) and not (row.fits(profile.width) and len(profile.values(row)) > 1):
        return 0 in profile.typed or _is_loose(row, profile)
    if not _is_loose(row, profile) or not re.search(r"[^\W\d]{3}", text):
        return False
    words = sum(profile.look(word) is Look.WORD for word in text.split())
    if 0 in profile.typed:
        if row.fits(profile.width) and len(row.filled) == words == profile.width:
            return stands_apart and profile.width == 1
        # A row that was cut starts with a number or a date, or with a part of one.
        return stands_apart or (words >= 2 and words > len(profile.values(row)))
    if len(row.filled) > 1 and profile.values(row):
        return False
    if row.fits(profile.width) and not profile.typed:
        return stands_apart
    lengths = sorted(map(len, profile.columns[0])) or [0]
    return stands_apart or (words >= 4 and len(row.filled[0]) > 2 * lengths[-2:][0])
