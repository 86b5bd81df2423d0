"""One of the datasets under check, and what is known of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from feedline._checks.guarded import Clock, guarded
from feedline._checks.scan import Scan
from feedline._core.node import Node
from feedline._core.seeds import Purpose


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

    @property
    def is_train(self) -> bool:
        return self.name == "train"

    def steps(self, kind: Any) -> list[Any]:
        return [node for node in dict.fromkeys(self.plan.walk()) if isinstance(node, kind)]

    @property
    def random_functions(self) -> list[Node]:
        return [node for node in self.plan.walk() if node.purpose is Purpose.DRAWS]
