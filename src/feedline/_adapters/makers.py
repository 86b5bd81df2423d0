"""Finds the step that gave a field its shape and dtype, for a message about that field."""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any

from feedline._core.node import Node, unit_of
from feedline._core.structure import Path, fields
from feedline.errors import FeedlineError


def maker_of(
    node: Node,
    path: Path,
    spec_of: Callable[[Node], Any] = attrgetter("spec"),
    gives_up_on: tuple[type[BaseException], ...] = (),
) -> str:
    """Its label. If `spec_of` a step raises, the search ends at that step."""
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
