"""Refuses to join datasets whose labels, columns of x, or sounds stand for different things."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from feedline._core.node import Node, sources_of, walk
from feedline._core.structure import leaves
from feedline._ops.decoding.audio import rate_of
from feedline._ops.encoding.supervised import Supervised
from feedline.errors import PlanError

SAME_NAMES = "Read both folders with the same class_names=."
_ANYWAY = "To join them as they are, pass check_names=False."


def label_conflict(plans: Iterable[Node]) -> str | None:
    """One such label, in words."""
    sources = [node for plan in plans for node in sources_of(plan) if node.class_names]
    if not sources:
        return None
    longest = max(sources, key=lambda source: len(source.class_names or ()))
    for node in sources:
        pairs = zip(longest.class_names or (), node.class_names or (), strict=False)
        for label, (ours, theirs) in enumerate(pairs):
            if ours.casefold() != theirs.casefold():
                return f"{label} is {ours!r} in {longest.label}, and {theirs!r} in {node.label}"
    return None


@dataclass
class Meanings:
    """One dataset for each numbering of classes, and one step for each order of features or rate.

    All are kept by the functions that follow, since different functions may undo a difference.
    """

    labelled: dict[Hashable, dict[Any, Node]] = field(default_factory=dict)
    features: dict[Hashable, dict[Any, Supervised]] = field(default_factory=dict)
    rates: dict[Hashable, dict[int, Node]] = field(default_factory=dict)

    @classmethod
    def of(cls, part: Node) -> "Meanings":
        found, steps = cls(), list(walk(part))
        names = {node.class_names for node in sources_of(part)} - {None}
        if len(names) == 1:
            found.labelled[_functions(steps)] = {names.pop(): part}
        for at, node in enumerate(steps):
            if isinstance(node, Supervised) and not node.input.spec_is_observed:
                key = _functions(steps[at:]), frozenset(node.feature_keys)
                found.features = {key: {node.feature_keys: node}}
            elif sound := rate_of(node):
                found.rates[_functions(steps[at:]), sound[0]] = {sound[1]: node}
        return found

    def add(self, other: "Meanings") -> None:
        for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            for key, ways in theirs.items():
                ours[key] = ours.get(key, {}) | ways

    def refuse_conflicts(self, step: str) -> None:
        for parts in (list(parts.values()) for parts in self.labelled.values()):
            if label_conflict(parts) and (odd := label_conflict(filter(_has_labels, parts))):
                raise PlanError(
                    f"{step} joins labels that mean different things: {odd}.\n"
                    f"  {SAME_NAMES} {_ANYWAY}"
                )
        for one, other, *_ in (ways.values() for ways in self.features.values() if len(ways) > 1):
            pairs = zip(one.feature_keys, other.feature_keys, strict=False)
            ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
            raise PlanError(
                f"{step} joins matrices whose features are in different orders: {one.label} puts "
                f"{ours!r} where {other.label} has {theirs!r}.\n"
                f"  Give both the same features=, or join the tables first. {_ANYWAY}"
            )
        for rates in (ways for ways in self.rates.values() if len(ways) > 1):
            found = " and ".join(f"{rate:,} in {node.label}" for rate, node in rates.items())
            raise PlanError(
                f"{step} joins sounds of different rates: {found}.\n"
                f"  Give each the same sample_rate=. {_ANYWAY}"
            )


def _functions(steps: list[Node]) -> Hashable:
    """Equal for two chains that change their rows with the same functions."""
    changing = (n for n in steps if n.calls_user_code and not n.row_mapping.by_content)
    return tuple(id(node.row_mapping.operation or node.name) for node in changing)


def _has_labels(part: Node) -> bool:
    """Unless they have been left out."""
    specs = leaves(part.spec)
    return any(s.dtype.kind in "iu" and len(s.shape) == part.batch_depth for s in specs)
