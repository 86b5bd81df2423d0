"""`split-leak`."""

import numpy as np

from feedline._checks.clock import Clock
from feedline._checks.part import Part
from feedline._checks.randomness import live_steps
from feedline._checks.reach import Reach, has_distinct_rows, reach_of
from feedline._checks.report import Ledger, share
from feedline._checks.window_leaks import report_overlap
from feedline._core.emptiness import SPLIT_FIRST
from feedline._core.node import Node, identity_of, walk
from feedline._core.row_mapping import Kind
from feedline._core.seeds import Purpose
from feedline._ops.repeat import Repeat
from feedline._ops.shuffle import Shuffle
from feedline._ops.slicing import Skip, Take
from feedline._ops.splitting.parts import Part as SplitPart
from feedline._ops.splitting.parts import RandomPart
from feedline._ops.windowing.windows import Windows

_CUT_FIRST = "Use take and skip before shuffle, or split before the step that makes a stream."


def are_parts_of_one_split(one: Part, other: Part) -> bool:
    """A proof for any size: each is a chain on a different part of one split of distinct rows."""
    ours, theirs = _split_under(one.plan), _split_under(other.plan)
    if ours is None or theirs is None or ours.input is not theirs.input:
        return False
    if not has_distinct_rows(ours.input) or _hidden_steps(one, other):
        return False
    if not (isinstance(ours, RandomPart) and isinstance(theirs, RandomPart)):
        return False
    assert ours.seed is not None
    assert theirs.seed is not None
    if ours.seed.value != theirs.seed.value:
        return False
    if ours.inverted or theirs.inverted:
        return ours.inverted != theirs.inverted and ours.window == theirs.window
    return ours.window.stop <= theirs.window.start or theirs.window.stop <= ours.window.start


def _hidden_steps(*parts: Part) -> list[Node]:
    """Those that may give rows of any dataset, such as `flat_map`."""
    steps = (node for part in parts for node in walk(part.plan) if node.inputs)
    return [node for node in steps if node.row_mapping.kind is Kind.UNKNOWN]


def _split_under(node: Node) -> SplitPart | None:
    while not isinstance(node, SplitPart) and len(node.inputs) == 1:
        node = node.inputs[0]
    return node if isinstance(node, SplitPart) else None


def check_leak(fitted: Part, held: Part, ours: Reach, theirs: Reach, ledger: Ledger) -> bool:
    """Returns whether the two may share source rows without this having been settled."""
    pair = f"{fitted.name} and {held.name}"
    is_whole, is_exact = ours.is_whole and theirs.is_whole, ours.is_exact and theirs.is_exact
    shared = _shared(ours, theirs)
    if shared and is_exact:
        _report_leak(fitted, held, ours, theirs, ledger)
    elif not is_exact and ours.may_vary and _report_trade(fitted, held, ledger):
        return False
    elif shared:
        ledger.not_checked.append(
            f"split-leak: {pair} are streams over the same rows; see content."
        )
        return True
    elif not (is_exact and report_overlap(fitted, held, ours, theirs, ledger)):
        if untraced := _hidden_steps(fitted, held) or _untraced(ours, theirs):
            ledger.not_checked.append(
                f"split-leak: the rows of {pair} cannot be traced through {untraced[0].label}; "
                "see content."
            )
            return not _hidden_steps(fitted, held) and bool(fitted.sources & held.sources)
        if fitted.sources != held.sources and ours.found and theirs.found:
            # Two slices of one array, or two lists of files, may overlap all the same.
            ledger.not_checked.append(f"split-leak: {pair} have different sources; see content.")
        elif is_whole:
            ledger.proved.append(f"split-leak: {pair} share no source row.")
        elif ours.found and theirs.found:
            ledger.sampled.append(f"split-leak: {pair} share none of the rows that were traced.")
        else:
            ledger.not_checked.append(f"split-leak: the rows of {pair} cannot be traced.")
    return False


def _untraced(ours: Reach, theirs: Reach) -> list[Node]:
    """The steps at which tracing ended early, unless it is one for both, whose rows differ."""
    ends = [reached.node for reach in (ours, theirs) for reached in reach.found.values()]
    is_one = len({identity_of(node) for node in ends}) == 1
    return [
        node
        for node in ends
        if node.inputs and not (is_one and has_distinct_rows(node))
        if not (isinstance(node, Windows) and _is_traced_to_sources(node))
    ]


def _is_traced_to_sources(windows: Node) -> bool:
    return all(node.indexed for node in walk(windows))


def _shared(ours: Reach, theirs: Reach) -> int:
    both = (
        ours.found[key].mask & theirs.found[key].mask for key in ours.found.keys() & theirs.found
    )
    return sum(int(np.count_nonzero(mask)) for mask in both)


def _report_leak(fitted: Part, held: Part, ours: Reach, theirs: Reach, ledger: Ledger) -> None:
    # Where the held-out rows change every epoch, the share is clearer for those of one epoch.
    if theirs.epochs > 1 and _shared(ours, first := reach_of(held.plan, 1, Clock(1.0))):
        theirs = first
    shared, total = _shared(ours, theirs), theirs.count
    source = next(reached.node for key, reached in theirs.found.items() if key in ours.found)
    unit = "windows" if isinstance(source, Windows) else "rows"
    when = (
        f" within {ours.epochs} epochs"
        if ours.epochs > 1 and shared < total and _cause(fitted)
        else ""
    )
    message = (
        f"{'' if ours.is_whole and theirs.is_whole else 'At least '}{shared:,} of {held.name}'s "
        f"{total:,} {unit} ({share(shared, total)}) are in {fitted.name} too{when}. "
        f"They come from {source.label}."
    )
    ledger.add(
        "split-leak", True, message + (_cause(held) or _cause(fitted)), SPLIT_FIRST.format(0.2)
    )


def _report_trade(fitted: Part, held: Part, ledger: Ledger) -> bool:
    """Streams cannot be traced, but two cuts of one changing order leak whatever it holds."""
    ours, theirs = _cuts(fitted), _cuts(held)
    if not _shuffles_before(ours - theirs) & _shuffles_before(theirs - ours):
        return False
    message = f"Rows of {held.name} are in {fitted.name} too, from the second epoch on."
    ledger.add("split-leak", True, message + _cause(held), _CUT_FIRST)
    return True


def _cuts(part: Part) -> set[Node]:
    return {step for step in live_steps(part.plan) if isinstance(step, (Take, Skip))}


def _shuffles_before(cuts: set[Node]) -> set[Node]:
    return {
        step
        for cut in cuts
        for step in live_steps(cut.inputs[0])
        if isinstance(step, Shuffle) and step.reshuffle and (step.indexed or step.buffer_size != 1)
    }


def _cause(part: Part) -> str:
    for cut in part.steps((Take, Skip)):
        for node in walk(cut.input):
            if isinstance(node, Repeat):
                return f"\n  {cut.label} cuts after {node.label}, so both sides get every row."
        for node in walk(cut.input):
            if node.purpose is Purpose.SHUFFLE and node.row_mapping.by_epoch:
                return (
                    f"\n  {cut.label} cuts after {node.label}, so the two sides trade rows from "
                    "one epoch to the next."
                )
    return ""
