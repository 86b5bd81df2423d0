"""Finds the random steps on which ranks must agree."""

from collections.abc import Iterator

from feedline._core.node import Node
from feedline._core.origin import here
from feedline._core.seeds import Purpose
from feedline.errors import PlanError


def random_steps_that_place_rows(node: Node, content_decides: bool = False) -> Iterator[Node]:
    """Shuffles, random splits, and the random functions by whose results a later step chooses."""
    if node.seed is not None and (content_decides or node.purpose is not Purpose.DRAWS):
        yield node
    for source in node.inputs:
        yield from random_steps_that_place_rows(source, content_decides or node.chooses_by_content)


def require_seeds(plan: Node, step: str) -> None:
    """Refuses to share out a plan whose rows each process would place differently."""
    for node in random_steps_that_place_rows(plan):
        if node.seed is not None and node.seed.drawn:
            raise PlanError(
                f"{here(step)} follows {node.name} at {node.origin}, which has no seed. Each "
                "process would draw its own, so the parts would share some rows and miss others.\n"
                f"  Give every process the same one: {node.name}(seed=0)."
            )
