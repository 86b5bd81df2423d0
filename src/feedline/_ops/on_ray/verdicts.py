"""A `filter` in three steps, so that its predicate can run where no stream's state is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import function_name
from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, Items, Mapped
from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.user_code import raise_with_context
from feedline._core.values import own
from feedline._ops.filter import Filter


@dataclass(frozen=True, eq=False, repr=False)
class WithVerdicts(RowByRow):
    """Gives `(verdict, element)`. The filter sees to verdicts that are not plain truth values."""

    predicate: Callable[..., Any]
    step: str

    name = "filter"
    calls_user_code: ClassVar[bool] = True

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        def judged(element: Any, i: int) -> tuple[Any, Any]:
            try:
                copy = own(element)
                verdict = self.predicate(*copy) if isinstance(copy, tuple) else self.predicate(copy)
            except Exception as error:
                raise_with_context(error, self.step, locate(i))
            is_rejected = isinstance(verdict, (bool, np.bool_)) and not verdict
            return verdict, None if is_rejected else element

        return Mapped(block, judged, range(len(block)))


class _WithoutVerdicts(RowByRow):
    name = "filter"

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return Items([element for _, element in block])


def by_verdicts(step: Filter, judged: Node) -> Node:
    """The elements and states of `step`, from a plan that gives what `WithVerdicts` does."""

    def verdict(verdict: Any, _: Any) -> Any:
        return verdict

    verdict.__name__ = function_name(step.predicate)  # For the filter's messages.
    return _WithoutVerdicts(replace(step, input=judged, predicate=verdict))
