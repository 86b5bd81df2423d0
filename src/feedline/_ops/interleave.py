"""`flat_map` and `interleave`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from feedline._core.arguments import flag, function, function_name, whole_number
from feedline._core.cached import cached_property
from feedline._core.chainable import Chainable, D
from feedline._core.length import LONGEST
from feedline._core.node import Node
from feedline._core.parallelism import AUTOTUNE, is_autotune, parallel_calls
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.stage import Run, Stage, State
from feedline._core.structure import Path
from feedline._ops.by_content import ByContent
from feedline._ops.inner_datasets import InnerPlans
from feedline._ops.interleave_stage import InterleaveStage
from feedline._runtime.cores import usable_cores
from feedline._runtime.looking import first_elements, observed_spec
from feedline.errors import PlanError

_CYCLE_LENGTH = 4
"""The default decides the order, so it is the same on every machine and in every release."""
_MOST_IN_CYCLE = 1 << 16
_OBSERVED, _SEARCHED = 2, 64


def flat_map(self: D, fn: Callable[..., Chainable]) -> D:
    """Makes a dataset of each element, and gives their elements one dataset after another.

    A tuple is unpacked into arguments. The result is a stream of unknown length. `fn` must
    give the same dataset whenever it gets the same element.

    >>> fl.range(1, 4).flat_map(fl.range).to_numpy()
    array([0, 0, 1, 0, 1, 2])
    """
    return self._then(FlatMap(self._plan, function(fn, "flat_map"), 1, LONGEST))


def interleave(
    self: D,
    fn: Callable[..., Chainable],
    cycle_length: int | None = None,
    block_length: int | None = None,
    num_parallel_calls: int | None = None,
    deterministic: bool | None = None,
) -> D:
    """As `flat_map`, but `cycle_length` datasets (4) take turns to give `block_length` (1) each.

    With `num_parallel_calls`, a number or `fl.AUTOTUNE`, threads call `fn` and read its
    datasets ahead. The order is that of tf.data, and never depends on timing, whatever
    `deterministic` says.

    >>> fl.range(3).interleave(lambda i: fl.from_arrays([i] * 3), 2, 2).to_numpy()
    array([0, 0, 1, 1, 0, 1, 2, 2, 2])
    """
    function(fn, "interleave")
    if cycle_length is None or is_autotune(cycle_length):
        cycle_length = _CYCLE_LENGTH
    cycle = whole_number(cycle_length, "cycle_length", "interleave", most=_MOST_IN_CYCLE)
    block = whole_number(1 if block_length is None else block_length, "block_length", "interleave")
    if deterministic is not None:
        flag(deterministic, "deterministic", "interleave")
    calls = parallel_calls(num_parallel_calls, "interleave")
    return self._then(Interleave(self._plan, fn, cycle, block, calls))


@dataclass(frozen=True, eq=False, repr=False)
class Interleave(ByContent):
    fn: Callable[..., Any]
    cycle_length: int
    block_length: int
    calls: int | None = field(default=None, metadata={"affects_results": False})

    name = "interleave"
    spec_is_observed = True
    row_mapping = RowMapping(Kind.UNKNOWN, by_content=True, ignores_order=True)
    calls_user_code: ClassVar[bool] = True

    def arguments(self) -> str:
        return f"{function_name(self.fn)}, {self.cycle_length}, {self.block_length}"

    def settings(self) -> dict[str, Any]:
        return {"cycle_length": self.cycle_length, "block_length": self.block_length}

    @cached_property
    def _examples(self) -> list[Node]:
        """The first inner plans. Empty ones may have any spec, so they are the last resort."""
        plans, empty, found = InnerPlans(self.fn, self.label), list[Node](), list[Node]()
        for count in (_OBSERVED, _SEARCHED):
            elements = first_elements(self.input, count)
            for number in range(len(empty) + len(found), len(elements)):
                source = f"element {number} of {self.input.label}"
                plan = plans.of(elements[number], number, source.__str__)
                (found if first_elements(plan, 1) else empty).append(plan)
            if found:
                break
        return found or empty

    @cached_property
    def _traits(self) -> tuple[int, frozenset[Path]]:
        try:
            depth = max((plan.batch_depth for plan in self._examples), default=0)
            return depth, frozenset().union(*(plan.ragged_fields for plan in self._examples))
        except Exception:  # Reading raises it again, in its place among the elements.
            return 0, frozenset()

    @cached_property
    def spec(self) -> Any:
        if not self._examples:
            raise PlanError(f"{self.label} gets no element, so what it gives cannot be observed.")
        return observed_spec(self, [plan.spec for plan in self._examples])

    @property
    def batch_depth(self) -> int:
        return self._traits[0]

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return self._traits[1]

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        calls = usable_cores() if self.calls == AUTOTUNE else self.calls or 0
        plans, shape = InnerPlans(self.fn, self.label), (self.cycle_length, self.block_length)
        return InterleaveStage(self, plans, *shape, calls, run, epoch, state)


class FlatMap(Interleave):
    name = "flat_map"

    def arguments(self) -> str:
        return function_name(self.fn)

    def settings(self) -> dict[str, Any]:
        return {}
