"""The rewrites between a plan as written and the plan that runs. None changes a result."""

from collections.abc import Callable
from dataclasses import replace

from feedline._core.node import Node


def rewrite(node: Node, rule: Callable[[Node], Node]) -> Node:
    """Applies `rule` to each step, inputs first. Untouched steps stay the same objects."""
    inputs = [rewrite(source, rule) for source in node.inputs]
    if any(new is not old for new, old in zip(inputs, node.inputs, strict=True)):
        node = node.with_inputs(inputs)
    return rule(node)


def pin_seeds(node: Node) -> Node:
    """Copies a drawn seed, so that a state loaded elsewhere cannot reorder a running epoch."""
    if node.seed is None or not node.seed.drawn:
        return node
    return replace(node, seed=replace(node.seed))


def read_only_needed_fields(node: Node) -> Node:
    """Has the source skip the fields that this step drops."""
    keys = node.fields_needed
    narrow = None if keys is None else node.inputs[0].narrowed(keys)
    return node if narrow is None else node.with_inputs([narrow])


def read_only_needed_rows(node: Node) -> Node:
    """Has earlier steps skip the rows that this step drops from each batch."""
    return node.pushed_down()


OPTIMISATIONS = (read_only_needed_fields, read_only_needed_rows)


def optimised(plan: Node) -> Node:
    for rule in OPTIMISATIONS:
        plan = rewrite(plan, rule)
    return plan
