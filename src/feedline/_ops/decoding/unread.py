"""Lets a decoder read each file just before it decodes it.

A block then never holds its files, which may be far larger than their clips.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from feedline._core.node import Node


@dataclass(frozen=True, slots=True)
class UnreadFile:
    """Stands for a file's bytes, between the step that names it and the decoder."""

    read: Callable[[], bytes]


@runtime_checkable
class ReadsFiles(Protocol):
    """A step that puts files' bytes into a field."""

    def leaving_unread(self, key: Any) -> Node | None:
        """The same step with an `UnreadFile` in that field, if it is such a field."""


def with_unread(plan: Node, key: Any) -> Node | None:
    """The plan with an `UnreadFile` in that field, if no step in it would see the difference."""
    if isinstance(plan, ReadsFiles):
        return plan.leaving_unread(key)
    mapping = plan.row_mapping
    selects = isinstance(key, str) and key in mapping.selected
    if not (selects or mapping.keeps_fields) or mapping.passes_through:
        return None
    inputs = [unread for node in plan.inputs if (unread := with_unread(node, key)) is not None]
    return plan.with_inputs(inputs) if inputs and len(inputs) == len(plan.inputs) else None
