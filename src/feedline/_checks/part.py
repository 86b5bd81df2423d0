"""One of the datasets under check, and what is known of it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from feedline._checks.clock import Clock
from feedline._checks.guarded import guarded
from feedline._checks.ranks import Ranks
from feedline._checks.reading import Reading
from feedline._checks.roles import batch_size_of
from feedline._checks.scan import Scan
from feedline._core.length import Endless
from feedline._core.node import Node, identity_of, unit_of, walk
from feedline._core.passes import rewrite
from feedline._core.seeds import Purpose
from feedline._formats.generator import Generated
from feedline._formats.sequence import Sequence
from feedline._ops.combining.zip import Zip
from feedline._ops.repeat import Repeat
from feedline._ops.slicing import Skip, Take


@dataclass
class Part:
    name: str
    plan: Node
    """As written. Other libraries' datasets are described by a plan too."""
    clock: Clock
    is_loaded_by_others: bool = False
    """Plain arrays, which the framework will shuffle and batch."""
    unreadable: str | None = None
    """Why its elements must not be read, if so."""
    moves_on: bool = False
    """Whether reading it cannot be kept from changing its later epochs."""
    has_own_batches: bool = False
    """Whether the elements of a generator are taken for batches."""
    scan: Scan = field(default_factory=Scan)
    _copies: dict[Node, Node] = field(default_factory=dict)

    def readable(self, step: Node | None = None) -> Node:
        """The plan, or one of its steps, in the form that is safe to read."""
        return guarded(step or self.plan, self.clock, self._copies)

    def reading(self, step: Node | None = None) -> Reading:
        """Of the plan or of a step. Where a `repeat()` only makes it endless, of one pass."""
        plan = step or self.plan
        once = self._one_pass() if step is None else None
        ranks = Ranks.of(once or plan)
        if ranks is None:
            plan = plan if plan.world is not None else once or plan
            return Reading(self.readable(plan), bool(plan.batch_depth) or self.has_own_batches)
        return Reading(self.readable(ranks.whole), True, replace(ranks, is_one_pass=bool(once)))

    def _one_pass(self) -> Node | None:
        plan = self.plan
        if not (isinstance(plan.length, Endless) and plan.indexed) or self.steps((Take, Skip, Zip)):
            return None
        once = rewrite(plan, lambda n: replace(n, count=1) if isinstance(n, Repeat) else n)
        return once if once.indexed and once.length != 0 else None

    @property
    def is_batched(self) -> bool:
        return bool(self.plan.batch_depth) or self.has_own_batches

    @property
    def unit(self) -> str:
        return "batches" if self.has_own_batches else unit_of(self.plan)

    @property
    def is_train(self) -> bool:
        return self.name == "train"

    def steps(self, kind: Any) -> list[Any]:
        return [node for node in dict.fromkeys(walk(self.plan)) if isinstance(node, kind)]

    @property
    def sources(self) -> set[Hashable]:
        return {identity_of(node) for node in walk(self.plan) if not node.inputs}

    @property
    def may_hold_batches(self) -> bool:
        """A generator's `(32, 6)` and `(32,)` may be a batch, or one labelled sequence."""
        if self.is_batched or self.is_loaded_by_others or not self.scan.rows:
            return False
        return (
            bool(self.steps((Generated, Sequence))) and batch_size_of(self.scan.first) is not None
        )

    @property
    def random_functions(self) -> list[Node]:
        return [node for node in walk(self.plan) if node.purpose is Purpose.DRAWS]
