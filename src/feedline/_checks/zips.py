"""`misaligned-zip`."""

from itertools import combinations
from math import prod
from typing import Any

from feedline._checks.part import Part
from feedline._checks.report import Ledger
from feedline._core.node import Node
from feedline._core.seeds import Purpose
from feedline._core.structure import leaves
from feedline._formats.range import Range
from feedline._ops.select import Select
from feedline._ops.splitting.parts import Part as SplitPart
from feedline._ops.subset import Subset
from feedline._ops.zip import Zip

_FIX = "Zip first, and then shuffle, filter or split the pairs: fl.zip(x, y).shuffle()"


def check_zips(part: Part, ledger: Ledger) -> None:
    zips = part.steps(Zip)
    for node in zips:
        for one, other in combinations(node.inputs, 2):
            if _report_if_apart(node, one, other, ledger):
                return
    if zips:
        ledger.proved.append(f"misaligned-zip: no rows of {part.name} are placed apart and paired.")


def _report_if_apart(node: Node, one: Node, other: Node, ledger: Ledger) -> bool:
    ours, theirs = _chain(one), _chain(other)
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
    return one.identity == other.identity and (one.spec_is_observed or one.spec == other.spec)


def _chain(node: Node) -> list[Node]:
    return [*_chain(node.inputs[0]), node] if node.inputs else [node]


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
    is_random = step.purpose is Purpose.SHUFFLE
    return is_random or step.row_mapping.by_content or isinstance(step, (SplitPart, Subset))


def _signature(step: Node) -> Any:
    if step.row_mapping.by_content:  # Only the same test on the same rows keeps the same ones.
        return step.inputs[0].identity, getattr(step, "predicate", step)
    return step.name, step.settings(), step.seed and step.seed.value, step.indexed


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
