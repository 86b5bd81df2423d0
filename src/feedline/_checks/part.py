"""One of the datasets under check, and what is known of it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from feedline._checks.guarded import Clock, guarded
from feedline._checks.reach import identity
from feedline._checks.scan import Scan
from feedline._core.length import Endless
from feedline._core.node import Node
from feedline._core.seeds import Purpose
from feedline._core.spec import spec_of
from feedline._core.structure import leaves
from feedline._formats.generator import Generated
from feedline._formats.sequence import Sequence
from feedline._ops.repeat import Repeat
from feedline._ops.slicing import Skip, Take
from feedline._ops.zip import Zip
from feedline._planner.passes import rewrite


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
    scan: Scan = field(default_factory=Scan)
    _copies: dict[Node, Node] = field(default_factory=dict)

    def readable(self, step: Node | None = None) -> Node:
        """The plan, or one of its steps, in the form that is safe to read."""
        return guarded(step or self.plan, self.clock, self._copies)

    def one_pass(self) -> Node:
        """As `readable`; but where a `repeat()` only makes it endless, with one pass of that."""
        if (
            isinstance(self.plan.length, Endless)
            and self.plan.indexed
            and not self.steps((Take, Skip, Zip))
        ):
            once = rewrite(self.plan, lambda n: replace(n, count=1) if isinstance(n, Repeat) else n)
            if once.indexed and once.length != 0:
                return self.readable(once)
        return self.readable()

    @property
    def is_train(self) -> bool:
        return self.name == "train"

    def steps(self, kind: Any) -> list[Any]:
        return [node for node in dict.fromkeys(self.plan.walk()) if isinstance(node, kind)]

    @property
    def sources(self) -> set[Hashable]:
        return {identity(node) for node in self.plan.walk() if not node.inputs}

    @property
    def may_hold_batches(self) -> bool:
        """A generator's `(32, 6)` and `(32,)` may be a batch, or one labelled sequence."""
        if self.plan.batch_depth or self.is_loaded_by_others or not self.scan.rows:
            return False
        if not self.steps((Generated, Sequence)):
            return False
        shapes = [spec.shape for spec in leaves(spec_of(self.scan.first))]
        sizes = {shape[:1] for shape in shapes}
        return len(shapes) > 1 and len(sizes) == 1 and max(map(len, shapes)) > 1

    @property
    def random_functions(self) -> list[Node]:
        return [node for node in self.plan.walk() if node.purpose is Purpose.DRAWS]
