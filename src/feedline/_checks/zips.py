"""`misaligned-zip`."""

from itertools import combinations
from math import prod
from typing import Any

from feedline._checks.part import Part
from feedline._checks.report import Ledger
from feedline._core.node import Node, earlier_alike, identity_of, walk
from feedline._core.row_mapping import Kind
from feedline._core.structure import leaves
from feedline._formats.generator import Generated
from feedline._formats.range import Range
from feedline._ops.caching.cache import Cache
from feedline._ops.combining.name_pairs import PairedByName
from feedline._ops.combining.zip import Zip
from feedline._ops.select import Select
from feedline._ops.slicing import Shard
from feedline._ops.splitting.parts import Part as SplitPart
from feedline._ops.subset import Subset

_FIX = "Zip first, and then shuffle, filter or split the pairs: fl.zip(x, y).shuffle()"


def check_zips(part: Part, ledger: Ledger) -> None:
    pairs = [(node, *pair) for node in part.steps(Zip) for pair in combinations(node.inputs, 2)]
    if any(_report_if_apart(*pair, ledger) for pair in pairs) or not pairs:
        return
    for node, one, other in pairs:
        if not _are_placed_alike(one, other):
            return ledger.not_checked.append(
                f"misaligned-zip: the sides of {node.label} are not known to hold the same rows "
                "at each position."
            )
    ledger.proved.append(f"misaligned-zip: no rows of {part.name} are placed apart and paired.")


def _are_placed_alike(one: Node, other: Node) -> bool:
    """Whether each position is the same row of both sides' sources, in every epoch."""
    if any(_is_counter(_steps(side)) for side in (one, other)):
        return True
    ours = _placement(one)
    return ours is not None and ours == _placement(other)


def _placement(node: Node) -> Any:
    """All that decides which source row each element is. None if that is not known."""
    inputs, kind = list(map(_placement, node.inputs)), node.row_mapping.kind
    if not node.inputs:
        return None if isinstance(node, Generated) else "source"
    if kind is Kind.UNKNOWN or None in inputs:
        return None
    if kind is Kind.IDENTITY or isinstance(node, PairedByName):
        if isinstance(node, Cache) and any(map(_places_rows, walk(node))):
            return "first epoch", inputs
        return inputs[0] if inputs.count(inputs[0]) == len(inputs) else None
    sizes = [source.length for source in node.inputs if isinstance(source.length, int)]
    return _signature(node), sizes if kind is not Kind.GROUP else None, inputs


def _report_if_apart(node: Node, one: Node, other: Node, ledger: Ledger) -> bool:
    ours, theirs = _steps(one), _steps(other)
    first, second = ours[0], theirs[0]
    lengths = [source.length for source in (first, second) if isinstance(source.length, int)]
    if len(set(lengths)) > 1 or any(map(_is_counter, (ours, theirs))):
        return False  # The sources were never paired row by row.
    if _are_alike(first, second) and _choices(ours) == _choices(theirs):
        return False  # Random pairs of one dataset.
    placing = [[step for step in chain if _places_rows(step)] for chain in (ours, theirs)]
    if [*map(_signature, placing[0])] == [*map(_signature, placing[1])]:
        return False
    said = [" and ".join(step.label for step in steps[-2:]) or "no such step" for steps in placing]
    ledger.add(
        "misaligned-zip",
        _look_like_inputs_and_labels(one, other),
        f"{node.label} pairs rows that no longer belong together: one side went through "
        f"{said[0]}, and the other through {said[1]}.",
        _FIX,
    )
    return True


def _are_alike(one: Node, other: Node) -> bool:
    """Two readers of one file may take different columns of it."""
    return identity_of(one) == identity_of(other) and (
        one.spec_is_observed or one.spec == other.spec
    )


def _steps(node: Node) -> list[Node]:
    """The members of a zip have been compared with each other, so its first stands for all."""
    inputs = node.inputs[:1] if isinstance(node, Zip) else node.inputs
    return [*(step for source in inputs for step in _steps(source)), node]


def _is_counter(chain: list[Node]) -> bool:
    """Such as a range that numbers the rows as they come."""
    return isinstance(chain[0], Range) and not any(
        step.calls_user_code or _places_rows(step) for step in chain
    )


def _choices(chain: list[Node]) -> list[Any]:
    """What makes one side of a shared source differ from the other."""
    return [
        step.fields if isinstance(step, Select) else getattr(step, "fn", None)
        for step in chain
        if isinstance(step, Select) or (step.calls_user_code and not step.row_mapping.by_content)
    ]


def _places_rows(step: Node) -> bool:
    mapping = step.row_mapping
    is_listed = isinstance(step, (SplitPart, Subset, Shard)) and not isinstance(step, PairedByName)
    return is_listed or mapping.kind is Kind.PERMUTATION or mapping.by_content


def _signature(step: Node) -> Any:
    if step.row_mapping.by_content:  # Only the same test on the same rows keeps the same ones.
        return identity_of(step.inputs[0]), getattr(step, "predicate", step)
    return (
        step.name,
        step.settings(),
        step.seed and (step.seed.value, earlier_alike(step)),
        step.indexed,
    )


def _look_like_inputs_and_labels(one: Node, other: Node) -> bool:
    """Two domains of images, say, may be unpaired on purpose."""
    if one.spec_is_observed or other.spec_is_observed:
        return False
    sizes = [
        sum(
            prod(size or 1 for size in spec.shape[side.batch_depth :]) for spec in leaves(side.spec)
        )
        for side in (one, other)
    ]
    return min(sizes) == 1 or sizes[0] != sizes[1]
