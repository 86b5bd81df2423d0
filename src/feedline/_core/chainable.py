"""The little that an operator needs to know of a `Dataset`."""

from typing import Self, TypeVar

from feedline._core.node import Node
from feedline._core.randomness import require_agreement
from feedline._core.row_mapping import Kind
from feedline.errors import PlanError

# Reading and pickling a plan recurse through it.
_MOST_STEPS = 128


class Chainable:
    """A plan to which an operator can add a step. `Dataset` is the only subclass."""

    _plan: Node

    def __init__(self, plan: Node) -> None:
        self._plan = plan
        self._depth = 1

    def _then(self, plan: Node, *others: "Chainable") -> Self:
        """A dataset of this type on a plan that follows this one's, and those of `others`."""
        # A run of `concatenate` is one step, which takes over the inputs of the one before.
        joins = plan.row_mapping.kind is Kind.JOIN
        parents: list[Chainable] = [self, *others]
        depth = max(
            parent._depth + (not joins or parent._plan.row_mapping.kind is not Kind.JOIN)
            for parent in parents
        )
        if depth > _MOST_STEPS:
            raise PlanError(
                f"{plan.label} makes a chain of more than {_MOST_STEPS} steps.\n  In a loop, only "
                "concatenate, and add the other steps once, after it. Or join maps into one."
            )
        require_agreement(plan)
        derived = type(self)(plan)
        derived._depth = depth
        return derived


D = TypeVar("D", bound=Chainable)
