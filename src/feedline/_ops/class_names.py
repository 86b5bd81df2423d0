"""Finds datasets whose labels stand for different classes."""

from collections.abc import Iterable

from feedline._core.node import Node, sources_of

SAME_NAMES = "Read both folders with the same class_names=."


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
