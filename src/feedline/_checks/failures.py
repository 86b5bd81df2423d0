"""What an exception from a user's function, model or loss is about."""

import re

_SHAPE_WORDS = re.compile(r"shape|size|dimension|\bdims?\b|axis|rank|broadcast|channels", re.I)
_DTYPE_WORDS = re.compile(r"dtype|scalar type|\b(Long|Double|Byte)\b|\bdouble\b|weight type")
_LONGEST_QUOTE = 600


def code_for(error: Exception) -> str | None:
    text = _plain_text(error)
    if _DTYPE_WORDS.search(text) and "incompatible with the layer" not in text:
        return "dtype-mismatch"
    return "shape-mismatch" if _SHAPE_WORDS.search(text) else None


def quoted(error: Exception) -> str:
    return f"{type(error).__name__}: {_plain_text(error)[:_LONGEST_QUOTE]}"


def _plain_text(error: Exception) -> str:
    """Keras colours its messages, and appends each layer's arguments."""
    text = re.sub(r"\x1b\[\d+m", "", str(error)).partition("Arguments received")[0]
    return " ".join(text.split())
