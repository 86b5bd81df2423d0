"""For `fl.predict`: which fields are targets, and where a field that was left out still is."""

from typing import Any, cast

import numpy as np

from feedline._core.node import Node, walk
from feedline._core.passes import optimised
from feedline._core.positions import Positions
from feedline._core.row_mapping import Kind
from feedline._core.structure import map_leaves
from feedline._ops.field_choice import Field
from feedline._ops.select import Select
from feedline._ops.subset import Subset
from feedline._ops.windowing.windows import as_windows
from feedline._runtime.looking import whole_epoch


def has_targets(node: Node) -> bool:
    """Whether a built-in step made the elements `(inputs, targets)`, and no function came after."""
    while len(node.inputs) == 1 and not node.calls_user_code and isinstance(node.spec, tuple):
        if (windows := as_windows(node)) is not None and windows.shape.horizon:
            return True
        if node.name == "as_supervised":
            return bool(node.settings()["target"] != "None")
        node = node.inputs[0]
    return False


def steps_back_to(plan: Node, name: Field) -> list[Node]:
    """If the elements lack this field, the steps back to the source or function that gave it."""
    if not isinstance(name, str) or _has_field(plan, name):
        return []
    # The field is read in a pass of its own, and a generator may not give the same rows twice.
    if not plan.indexed and any(node.calls_user_code for node in walk(plan) if not node.inputs):
        return []
    steps = [plan]
    found: list[Node] = []
    while _can_follow(steps[-1], plan.indexed) and not (found and steps[-1].calls_user_code):
        steps.append(steps[-1].inputs[0])
        if _has_field(steps[-1], name):
            found = steps.copy()
        elif found:
            break
    return found


def _has_field(node: Node, name: str) -> bool:
    return name in (node.spec if isinstance(node.spec, dict) else getattr(node.spec, "_fields", ()))


def _can_follow(node: Node, by_position: bool) -> bool:
    """Whether it is known which row of its input each of its rows is."""
    mapping = node.row_mapping
    if len(node.inputs) != 1 or (node.calls_user_code and node.batch_depth):
        return False
    if by_position and not node.inputs[0].indexed:
        return False
    if mapping.transforms_rows or node.batch_depth > node.inputs[0].batch_depth:
        return True
    picks = mapping.kind in (Kind.IDENTITY, Kind.SUBSET, Kind.REPEAT)
    return by_position and (picks or mapping.cuts_windows)


def earlier_column(steps: list[Node], name: Field, epoch: int) -> Any:
    """The field of the last of `steps`, for each row of the first."""
    field: Node = Select(steps[-1], (name,))
    widths = []
    if steps[0].indexed:
        at = Positions.between(0, cast(int, steps[0].length), epoch)
        for node in steps[:-1]:
            count, ((_, at),) = len(at), node.trace(at)
            if (windows := as_windows(node)) is not None:
                shape, rows = windows.shape, at.index.reshape(count, -1)
                if shape.horizon:
                    rows = rows[:, :1] + shape.target_offset + np.arange(shape.horizon)
                at = at.moved(rows.reshape(-1))
                widths.append(rows.shape[1])
        field, epoch = Subset(field, at.index), int(at.epochs[0])
    column = whole_epoch(optimised(field), epoch)[name]
    return map_leaves(lambda c: c.reshape(-1, *widths, *c.shape[1:]), column) if widths else column
