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


def _with_needed_fields(node: Node) -> Node:
    keys = node.fields_needed
    narrow = None if keys is None else node.inputs[0].narrowed(keys)
    return node if narrow is None else node.with_inputs([narrow])


def optimised(plan: Node) -> Node:
    """With no work on the fields, or on the rows of a batch, that later steps drop."""
    return rewrite(rewrite(plan, _with_needed_fields), lambda node: node.pushed_down())
