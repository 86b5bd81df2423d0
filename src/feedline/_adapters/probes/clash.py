"""A mistake that trying a model has shown, and the parts of its message."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from feedline._core.node import Node, unit_of
from feedline._core.structure import Path, field_name, fields
from feedline.errors import FeedlineError

Shape = tuple[int | None, ...]
_LONGEST_QUOTE = 600
_SHAPE_WORDS = re.compile(r"shape|size|dimension|\bdims?\b|axis|rank|broadcast|channels", re.I)
_DTYPE_WORDS = re.compile(r"dtype|scalar type|\b(Long|Double|Byte)\b|\bdouble\b|weight type")


@dataclass(frozen=True)
class Clash:
    """Between a batch, a model and a loss. It has the code of a finding of `fl.check`."""

    code: str
    is_certain: bool
    path: Path | None
    """The field at fault. None where `problem` is a sentence of its own."""
    problem: str
    fix: str

    def message(self, part: str) -> str:
        if self.path is None:
            return self.problem
        return f"In {part}, {field_name(self.path)} {self.problem}"


def difference(found: Shape, wanted: Shape, first_axis: int = 0) -> tuple[str, str] | None:
    """How two shapes differ, as what the one has and what the other has."""
    if len(found) != len(wanted):
        count = len(found) + first_axis
        return f"{count} {'axis' if count == 1 else 'axes'}", f"{len(wanted) + first_axis}"
    for axis, (ours, theirs) in enumerate(zip(found, wanted, strict=True), first_axis):
        if None not in (ours, theirs) and ours != theirs:
            return f"size {ours:,} on axis {axis}", f"{theirs:,}"
    return None


def code_for(error: Exception) -> str:
    text = plain_text(error)
    if _DTYPE_WORDS.search(text) and "incompatible with the layer" not in text:
        return "dtype-mismatch"
    return "shape-mismatch" if _SHAPE_WORDS.search(text) else "model-failed"


def quoted(error: Exception) -> str:
    return f"{type(error).__name__}: {plain_text(error)[:_LONGEST_QUOTE]}"


def plain_text(error: Exception) -> str:
    """Keras colours its messages, and appends each layer's arguments."""
    text = re.sub(r"(\x1b|\\x1b)\[\d+m", "", str(error)).partition("Arguments received")[0]
    return " ".join(text.split())


def maker_of(
    node: Node,
    path: Path,
    spec_of: Callable[[Node], Any] = attrgetter("spec"),
    gives_up_on: tuple[type[BaseException], ...] = (),
) -> str:
    """The label of the step that gave a field its shape and dtype.

    If `spec_of` a step raises, the search ends at that step.
    """
    with suppress(FeedlineError, *gives_up_on):
        while node.inputs:
            parts = getattr(node, "parts", None) if node.row_mapping.pairs_inputs else None
            if parts is not None and path and isinstance(parts[path[0]], Node):
                node, path = parts[path[0]], path[1:]
            elif _changes(node, path, spec_of):
                break
            else:
                node = node.inputs[0]
    return node.label


def _changes(node: Node, path: Path, spec_of: Callable[[Node], Any]) -> bool:
    source = node.inputs[0]
    if not node.row_mapping.transforms_rows and unit_of(node) == unit_of(source):
        return node.calls_user_code and not node.row_mapping.by_content
    after, before = (dict(fields(spec_of(step))).get(path) for step in (node, source))
    if after is None or before is None:
        return True
    has_same_rows = after.shape[node.batch_depth :] == before.shape[source.batch_depth :]
    return not has_same_rows or after.dtype != before.dtype
