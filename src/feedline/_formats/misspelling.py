"""Tells a mistyped field name from one that a file just lacks."""

import difflib
import re
from collections.abc import Iterable


def likely_meant(name: str, others: Iterable[str]) -> str | None:
    """The one of `others` that is nearly `name`.

    Names of one family are no slips: "image/mask" beside "image/area", or "age_1" beside "age_2".
    """
    digits = re.findall(r"\d+", name)
    for other in others:
        parts = [text.lower().split("/") for text in (name, other)]
        shared = set(parts[0]) & set(parts[1])
        ours, theirs = ("/".join(part for part in side if part not in shared) for side in parts)
        matcher = difflib.SequenceMatcher(None, ours, theirs)
        if re.findall(r"\d+", other) == digits and matcher.ratio() >= 0.8:
            return other
    return None
