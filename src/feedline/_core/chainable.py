"""The little that an operator needs to know of a `Dataset`."""

from typing import Self, TypeVar

from feedline._core.node import Node
from feedline._core.randomness import require_agreement
from feedline.errors import PlanError

# Reading and pickling a plan recurse through it.
_MOST_STEPS = 128


class Chainable:
    _plan: Node

    def __init__(self, plan: Node) -> None:
        self._plan = plan

    def _then(self, plan: Node, *others: "Chainable") -> Self:
        """A dataset of this type on a plan that follows this one's, and those of `others`."""
        if plan.depth > _MOST_STEPS:
            raise PlanError(
                f"{plan.label} makes a chain of more than {_MOST_STEPS} steps.\n  In a loop, only "
                "concatenate, and add the other steps once, after it. Or join maps into one."
            )
        require_agreement(plan)
        return type(self)(plan)


D = TypeVar("D", bound=Chainable)
