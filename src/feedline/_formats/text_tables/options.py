"""The arguments that settle how a text file is read. None stands for "guess"."""

import codecs
import json
import string
from dataclasses import dataclass, field
from typing import Any, NoReturn

from feedline._core.arguments import one_of, whole_number
from feedline._core.origin import here
from feedline.errors import DataError, PlanError

SPACES = " "
"""As a delimiter: any run of spaces and tabs."""
ALIGNED = "  "
"""As a delimiter: a tab, or two spaces or more, so that a cell may hold single spaces."""
ONE_COLUMN = "\n"


class AmbiguityError(DataError):
    """A sound file can be read in two ways. It is no damage, so `on_error` does not skip it."""


@dataclass(frozen=True)
class Options:
    """The arguments of a reader. Their names are part of saved states."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    names: tuple[str, ...] | None = None
    skip_lines: range | tuple[int, ...] = ()
    """Line numbers, from 1."""
    skip_footer: int | None = None
    comment: str | None = None
    quote: str | None = None
    missing: tuple[str, ...] = ()
    numbers_only: bool = False
    """True for a matrix, where every cell is a number and the names do not matter."""
    asked_for: tuple[str, ...] = field(default=(), repr=False, metadata={"affects_results": False})
    """The names in `columns=`, `schema=` and `types=`. They tell a header from a row like it."""

    @property
    def likely_quote(self) -> str:
        return '"' if self.quote is None else self.quote

    def for_state(self) -> str:
        """Only those that were given, so that a new option leaves saved states valid."""
        given = {name: v for name, v in vars(self).items() if v != getattr(Options, name)}
        given.pop("asked_for", None)
        if isinstance(lines := given.get("skip_lines"), range):
            given["skip_lines"] = len(lines)
        return json.dumps(given, sort_keys=True)


def checked_options(step: str, *, numbers_only: bool = False, **given: Any) -> Options:
    def refuse(name: str, wanted: str) -> NoReturn:
        raise PlanError(f"{here(step)} needs {name} to be {wanted}, not {given[name]!r}.")

    def listed(name: str, *kinds: type) -> list[Any] | None:
        value = given[name]
        is_list = isinstance(value, (list, tuple, set, frozenset, range))
        return list(value) if is_list and all(isinstance(v, kinds) for v in value) else None

    chosen = {name: value for name, value in given.items() if value is not None}
    delimiter, quote = chosen.get("delimiter", ALIGNED), chosen.get("quote", '"')
    is_known = delimiter == ALIGNED or _is_one_byte(delimiter) or _are_signs(delimiter)
    if not is_known or delimiter == "\r" or (_is_one_byte(quote) and quote in delimiter):
        refuse("delimiter", 'a character such as ";", signs such as "::", or " " for any spaces')
    if quote != "" and (not _is_one_byte(quote) or quote.isspace()):
        refuse("quote", 'one character, or "" if cells are never quoted')
    if "decimal" in chosen:
        one_of(chosen["decimal"], "decimal", step, ".", ",")
    if "encoding" in chosen:
        try:
            "".encode(chosen["encoding"])
            chosen["encoding"] = codecs.lookup(chosen["encoding"]).name
        except (LookupError, TypeError):
            refuse("encoding", 'the name of a text encoding, such as "cp1252"')
    if not isinstance(chosen.get("header", True), bool):
        refuse("header", "True or False (skip_lines= steps over the lines above a header)")
    if not isinstance(chosen.get("comment", ""), str):
        refuse("comment", 'what a comment line starts with, or "" if there are none')
    if "names" in chosen:
        names = listed("names", str)
        if not names or len(set(names)) < len(names) or isinstance(given["names"], set):
            refuse("names", "a list of distinct strings")
        chosen["names"] = tuple(names)
    if "skip_lines" in chosen:
        if (lines := listed("skip_lines", object)) is None:
            count = whole_number(given["skip_lines"], "skip_lines", step, least=0)
            chosen["skip_lines"] = range(1, count + 1)
        else:
            numbers = {whole_number(line, "each of skip_lines", step) for line in lines}
            chosen["skip_lines"] = tuple(sorted(numbers))
    if "skip_footer" in chosen:
        chosen["skip_footer"] = whole_number(given["skip_footer"], "skip_footer", step, least=0)
    if "missing" in chosen:
        one = isinstance(given["missing"], (str, int, float))
        marks = [given["missing"]] if one else listed("missing", str, int, float)
        if marks is None:
            refuse("missing", 'a list of the cells that stand for no value, such as ["?", -999]')
        chosen["missing"] = tuple(sorted({str(mark).strip() for mark in marks}))
    return Options(numbers_only=numbers_only, **chosen)


def _are_signs(value: Any) -> bool:
    return isinstance(value, str) and len(value) > 1 and set(value) <= set(string.punctuation)


def _is_one_byte(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value.isascii() and value != "\0"
