"""`ranks-disagree`: a generator whose order changes, from which ranks take rows by position."""

from collections import Counter
from contextlib import closing, suppress
from itertools import islice

from feedline._checks.clock import OutOfTime
from feedline._checks.glance import elements_of
from feedline._checks.part import Part
from feedline._checks.report import Ledger
from feedline._core.digest import digest
from feedline._core.node import Node, walk
from feedline._formats.generator import Generated
from feedline._ops.distribution.distribute import Distribute
from feedline._ops.slicing import Shard

_MOST_ROWS = 5000


def check_rank_order(part: Part, ledger: Ledger) -> None:
    for cut in part.steps((Distribute, Shard)) if part.scan.rows else ():
        if (cut.step if isinstance(cut, Shard) else cut.world.size) == 1:
            continue
        unbatched = {node.inputs[0]: node for node in walk(cut) if node.name == "unbatch"}
        for source in (node for node in walk(cut) if isinstance(node, Generated)):
            rows = unbatched.get(source, source)
            first = _digests(part, rows, 0.2, _MOST_ROWS)
            second = _digests(part, rows, 0.4, len(first))
            if second and second == first[: len(second)]:
                ledger.sampled.append(f"ranks-disagree: {source.label} gave one order twice.")
            elif _is_reordered(first, second):
                ledger.add(
                    "ranks-disagree",
                    False,
                    f"{source.label} yields its rows in another order on each call, and "
                    f"{cut.label} picks them by position. Unless every rank draws the same order, "
                    f"some rows of {part.name} reach several ranks and others none.",
                    "Yield the rows in one order, and follow from_generator with "
                    "shuffle(buffer_size, seed=0).",
                )
            else:  # New data on each call does no harm.
                ledger.not_checked.append(f"ranks-disagree: the order of {source.label}.")


def _digests(part: Part, step: Node, portion_of_time: float, count: int) -> list[str]:
    digests: list[str] = []
    part.clock.allow(portion_of_time)
    # A failure may lie beyond the rows that the part uses. Any other has been reported.
    with suppress(OutOfTime, Exception), closing(elements_of(part, step)) as elements:
        digests.extend(map(digest, islice(elements, count)))
    part.clock.allow(1)
    return digests


def _is_reordered(first: list[str], second: list[str]) -> bool:
    """Values that are drawn anew recur across two calls only as often as within them."""
    if first and Counter(first) == Counter(second):
        return True
    stayed = {one for one, other in zip(first, second, strict=False) if one == other}
    moved = len((set(first) & set(second)) - stayed)
    repeats = len(first) - len(set(first)) + len(second) - len(set(second))
    return moved >= 10 + 3 * repeats
