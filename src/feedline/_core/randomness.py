"""The keys of a step's random draws, and the random steps on which ranks must agree."""

from collections.abc import Iterator

import numpy as np

from feedline._core.node import Node, earlier_alike, walk
from feedline._core.positions import Positions
from feedline._core.seeds import Purpose
from feedline._kernels.hashing import Keys, combine, combine_each
from feedline.errors import PlanError


def draw_keys(node: Node, at: Positions) -> Keys:
    """A key for each position. After `distribute`, ranks have like positions for unlike rows."""
    assert node.seed is not None
    key = node.seed.key(Purpose.DRAWS, earlier_alike(node))
    if node.world is not None and node.world.rank:
        key = combine(key, node.world.rank)
    return combine_each(combine_each(key, at.epochs), at.index.view(np.uint64))


def random_steps_that_place_rows(node: Node, content_decides: bool = False) -> Iterator[Node]:
    """Shuffles, random splits, and the random functions by whose results a later step chooses."""
    if node.seed is not None and (content_decides or node.purpose is not Purpose.DRAWS):
        yield node
    content_decides = (
        content_decides or node.row_mapping.by_content or node.row_mapping.needs_same_values
    )
    for source in node.inputs:
        yield from random_steps_that_place_rows(source, content_decides)


def require_agreement(step: Node) -> None:
    """Refuses a new step by which the ranks would come to differ in their rows or their steps."""
    if step.world is None and not step.row_mapping.splits_among_ranks:
        return
    if step.world is not None and step.row_mapping.by_content:
        raise PlanError(
            f"{step.label} follows distribute, and goes by the values that this rank has. Ranks "
            "would take different numbers of steps, and wait for each other for ever.\n"
            "  Move it before batch and distribute."
        )
    sharer = next(node for node in walk(step) if node.row_mapping.splits_among_ranks)
    for node in random_steps_that_place_rows(step):
        if node.seed is not None and node.seed.drawn:
            raise PlanError(
                f"{sharer.name} at {sharer.origin} {'precedes' if node is step else 'follows'} "
                f"{node.name} at {node.origin}, which has no seed. Each process would draw its "
                "own, so the parts would share some rows and miss others.\n"
                f"  Give every process the same one: {node.name}(seed=0)."
            )
