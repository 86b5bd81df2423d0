"""The exceptions and the warning that Feedline raises, and what their text may show."""

import re
from typing import Any

__all__ = ["CheckError", "DataError", "FeedlineError", "FeedlineWarning", "PlanError", "StateError"]


_HIDDEN = "***"
_CONTROL = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"  # With bidi overrides.
)
_PASSWORD = re.compile(r"(?<!github)(://[^\s/:]*:)(?!:|\d+(?:[/?\s]|::|$))(?:(?!://)\S)*@")
_PASSPHRASE = re.compile(
    r"(?<!github)(://[^\s/:]+:)(?!:|\d+(?:[?\s.,;]|::))[^/@\n]{1,200}@(?=[\w\[])"
)
_TOKEN_AS_USER = re.compile(
    r"(https?://)(?:[^\s/:@]{16,}(?=:\S*@)|[^\s/:@?]+(?=(?::|:x-oauth-basic)?@))", re.IGNORECASE
)
_QUERY = re.compile(r"(?<=://)([^\s?]{0,2048}\?)((?:(?!::)[^\s'\"])*[^\s'\".,:;)])")
_HARMLESS = re.compile(
    r"(alt|config|dl|download|export|file(name)?|format|generation|gid|id|name|output|page|part"
    r"|path|raw|ref|revision|shard|split|v|version(id)?)=[^:]*",
    re.IGNORECASE,
)


def redacted(text: str) -> str:
    """With the passwords of its URLs hidden, and the values in their queries that may be secret."""
    if "://" not in text:
        return text
    text = _TOKEN_AS_USER.sub(rf"\1{_HIDDEN}", text)
    for password in (_PASSWORD, _PASSPHRASE):
        text = password.sub(rf"\1{_HIDDEN}@", text)
    return _QUERY.sub(lambda url: url[1] + "&".join(map(_parameter, url[2].split("&"))), text)


def _parameter(text: str) -> str:
    key, equals, _ = text.partition("=")
    if not equals:  # A token by itself, or the rest of a pattern such as "part-?.csv".
        return _HIDDEN if re.fullmatch(r"[\w%+-]{6,}", text) else text
    return text if _HARMLESS.fullmatch(text) or "/" in key else f"{key}={_HIDDEN}"


def printable(text: str, *, one_line: bool = False) -> str:
    """Text that is safe to show or log: without credentials, and with control characters spelt out.

    Errors, their notes and warnings pass through it. Use it for all other output.
    """
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], redacted(text))
    return text.replace("\n", "\\n") if one_line else text


class FeedlineError(Exception):
    """The base of every error that Feedline raises itself."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*(printable(arg) if isinstance(arg, str) else arg for arg in args))

    def add_note(self, note: str) -> None:
        """Adds a note, with credentials hidden and control characters spelt out."""
        super().add_note(printable(note))


class PlanError(FeedlineError, ValueError):
    """The pipeline is wrong. Raised at the line that builds it, where that can be known."""


class DataError(FeedlineError):
    """The data is damaged or contradicts itself. Names the file, and the line or record."""


class StateError(FeedlineError):
    """A saved state does not belong to this pipeline. Says what differs."""


class FeedlineWarning(UserWarning):
    """Something that runs, but is probably not what was meant."""


class CheckError(FeedlineError):
    """`fl.check` found an error. `report` holds all of its findings."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report
