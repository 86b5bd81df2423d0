"""Explains why a plan gives nothing."""

from feedline._core.node import Node, unit_of, walk
from feedline._core.positions import length_text
from feedline.errors import PlanError

SPLIT_FIRST = "Split before shuffle, repeat and batch: train, validation = ds.split(validation={})"


def emptied_by(plan: Node) -> Node:
    """The first step from which on a plan of length 0 stays empty."""
    while empty := [node for node in plan.inputs if node.length == 0]:
        plan = empty[0]
    return plan


def why_empty(plan: Node, name: str) -> tuple[str, str]:
    """The cause, and what to do. `name` is what the user calls the dataset."""
    step = emptied_by(plan)
    count = step.inputs[0].length if step.inputs else 0
    if step.length != 0:
        choosers = [node for node in walk(plan) if node.row_mapping.by_content or not node.inputs]
        chooser = choosers[-1]
        verb = "lets nothing through" if chooser.inputs else "gives nothing"
        return f"{name} is empty: {chooser.label} {verb}.", "Try that step on its own."
    if not step.inputs:
        return f"{name} is empty: {step.label} has no rows.", "Check what it was given."
    unit, counted = unit_of(step.inputs[0]), step.row_mapping.counted
    if counted is None or not isinstance(count, int) or counted < count:
        found = length_text(count, unit)
        fix = "ds.explain() shows how many elements leave each step."
        if step.batch_depth > step.inputs[0].batch_depth:
            fix = "Use a smaller batch, or keep the remainder."
        return f"{name} is empty: {step.label} leaves nothing of {found}.", fix
    cause = f"{name} is empty: {step.label} skips {unit}, and there are only {count:,}."
    rows = rows_before_batching(step)
    if not step.batch_depth or rows is None or counted >= rows:
        return cause, "Skip fewer, or use split, which checks its sizes."
    share = counted / rows
    return (
        f"{cause}\n  {counted:,} is {share:.0%} of the {rows:,} rows, so it was probably meant "
        "in rows.",
        SPLIT_FIRST.format(f"{share:.2g}"),
    )


def empty_error(plan: Node) -> PlanError:
    return PlanError("\n  ".join(why_empty(plan, "The dataset")))


def rows_before_batching(node: Node) -> int | None:
    """How many distinct rows the batches of `node` are made from, if that is known."""
    while node.inputs and (node.batch_depth or any(n.row_mapping.makes_epochs for n in walk(node))):
        node = node.inputs[0]
    return node.length if isinstance(node.length, int) else None
