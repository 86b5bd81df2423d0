"""Calls the function of `flat_map` or `interleave`, and makes its result fit for resuming."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from feedline._core.chainable import Chainable
from feedline._core.digest import digest
from feedline._core.node import Node, walk
from feedline._core.seeds import Seed
from feedline._core.user_code import raise_with_context
from feedline._core.values import own
from feedline._core.watching import watched
from feedline._kernels.hashing import combine
from feedline._planner.passes import rewrite
from feedline.errors import PlanError


class InnerPlans:
    def __init__(self, fn: Callable[..., Any], step: str) -> None:
        self.fn, self.step = fn, step
        self._drawn_inside: set[str] = set()

    def of(self, element: Any, number: int, source: Callable[[], str]) -> Node:
        """The plan for input element `number`: the same one in every process."""
        # The function may change its argument in place, and may have to be called twice.
        spare = own(element)
        plan = self._call(element, source)
        unseeded = _unseeded(plan)
        if not unseeded:
            return plan
        # A second call tells the seeds that the function draws from those that it shares.
        origins = {node.origin for node in unseeded.values()}
        again = {} if origins <= self._drawn_inside else _unseeded(self._call(spare, source))
        for seed, node in unseeded.items():
            if seed in again or not node.row_mapping.adopts_seed:
                raise PlanError(
                    f"{self.step} got a dataset from its function in which {node.name} at "
                    f"{node.origin} has no seed. Another process would draw another, so resuming "
                    f"would repeat some rows and miss others.\n  Give it one: {node.name}(seed=0)."
                )
        self._drawn_inside |= origins
        seeds = {seed: Seed(combine(number, i), drawn=False) for i, seed in enumerate(unseeded)}
        return rewrite(plan, lambda n: replace(n, seed=seeds[n.seed]) if n.seed in seeds else n)

    @watched(lambda at: (at.self.step, at.source()))
    def _call(self, element: Any, source: Callable[[], str]) -> Node:
        try:
            result = self.fn(*element) if isinstance(element, tuple) else self.fn(element)
        except Exception as error:
            raise_with_context(error, self.step, source())
        if not isinstance(result, Chainable):
            raise PlanError(
                f"{self.step} needs its function to return a dataset, but it returned "
                f"{type(result).__name__} for {source()}.\n"
                "  Wrap an array in fl.from_arrays, or a list in fl.from_sequence."
            )
        return result._plan


def _unseeded(plan: Node) -> dict[Seed, Node]:
    return {node.seed: node for node in walk(plan) if node.seed is not None and node.seed.drawn}


def signature(plan: Node) -> str:
    """What a saved state keeps of an inner dataset, to notice that it has changed."""
    steps = [
        (node.name, node.settings(), node.seed and node.seed.value, _known_length(node))
        for node in walk(plan)
        if node.decides_order
    ]
    return digest(json.dumps(steps, sort_keys=True))


def _known_length(node: Node) -> int | None:
    return node.length if isinstance(node.length, int) else None
