"""What several operators require of their input."""

from feedline._core.node import Node, walk
from feedline._core.positions import Endless, no_length_reason
from feedline.errors import PlanError


def finite_length(plan: Node, step: str) -> int:
    """The length of a plan that can be read at any position, or a `PlanError` for `step`."""
    if not plan.indexed:
        stream = next(node for node in walk(plan) if not node.indexed)
        fix = "Read the data with a source that knows its rows, such as fl.from_arrays."
        if stream.inputs:
            fix = f"Move it before {stream.name}, or choose rows with subset(mask)."
        raise PlanError(
            f"{step} needs to reach any row, but {stream.label} makes a stream, which is read "
            f"in order.\n  {fix}"
        )
    if not isinstance(plan.length, int):
        raise PlanError(
            f"{step} needs a length, but {no_length_reason(plan.length)}.\n  Repeat afterwards."
        )
    return plan.length


def require_end(plan: Node, step: str, cure: str = "Use take(n) first.") -> None:
    """For a step that reads every element of `plan`."""
    if isinstance(plan.length, Endless):
        raise PlanError(
            f"{step} reads every row, and {plan.length.step} makes this dataset endless.\n  {cure}"
        )


def require_rows(plan: Node, step: str) -> None:
    if plan.batch_depth:
        batch = next(node for node in walk(plan) if node.batch_depth)
        raise PlanError(
            f"{step} works on rows, but {batch.label} has made them batches.\n"
            "  Use it before batch."
        )
