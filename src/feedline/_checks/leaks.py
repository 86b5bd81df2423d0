"""`split-leak` and `overlapping-rows`, as far as the plans show them."""

from collections.abc import Iterator

import numpy as np

from feedline._checks.context import Context, Part, declare, each_pair
from feedline._checks.findings import ReportBuilder, share
from feedline._checks.plans import (
    Mask,
    RowTrace,
    cuts_among,
    follow,
    hides_steps,
    live_steps,
    reshuffles,
    trace_sources,
    windows_steps,
)
from feedline._checks.reading import Clock
from feedline._core.emptiness import SPLIT_FIRST
from feedline._core.node import Node, identity_of, walk
from feedline._core.positions import Positions
from feedline._core.seeds import Purpose
from feedline._core.structure import Index
from feedline._ops.combining.tracing import trace_rows
from feedline._ops.splitting import parts
from feedline._ops.splitting.copies import may_hold_copies
from feedline._ops.splitting.parts import RandomPart
from feedline._ops.windowing.windows import Windows

_CUT_FIRST = "Use take and skip before shuffle, or split before the step that makes a stream."
# So few windows touch where two parts merely meet at a border.
BORDER_SHARE = 0.1
_SPLIT_WINDOWS = "Split the windows of one series, in time: windows(...).split(validation=0.2)"


@declare(each_pair, finds=["split-leak", "overlapping-rows"])
def check_leak(context: Context, fitted: Part, held: Part) -> None:
    report, ours, theirs = context.report, fitted.trace, held.trace
    pair = f"{fitted.name} and {held.name}"
    hidden = list(filter(hides_steps, fitted.steps + held.steps))
    if not hidden and _are_parts_of_one_split(fitted, held):
        context.are_apart.add((fitted, held))
        return report.proved.append(f"split-leak: {pair} are parts of one split.")
    is_exact, shared = ours.is_exact and theirs.is_exact, _shared(ours, theirs)
    if shared and is_exact:
        return _report_leak(fitted, held, report)
    is_settled = is_exact and ours.is_whole and theirs.is_whole
    if not is_settled and _report_trade(fitted, held, report):
        return
    if is_exact and _report_overlap(fitted, held, report):
        return
    if shared:
        context.may_leak.add((fitted, held))
        report.not_checked.append(
            f"split-leak: {pair} are streams over the same rows; see content."
        )
    elif untraced := hidden or _untraced(ours, theirs):
        if not hidden and fitted.sources & held.sources:
            context.may_leak.add((fitted, held))
        report.not_checked.append(
            f"split-leak: the rows of {pair} cannot be traced through {untraced[0].label}; "
            "see content."
        )
    elif fitted.sources != held.sources and ours.found and theirs.found:
        # Two slices of one array, or two lists of files, may overlap all the same.
        report.not_checked.append(f"split-leak: {pair} have different sources; see content.")
    elif ours.is_whole and theirs.is_whole:
        context.are_apart.add((fitted, held))
        report.proved.append(f"split-leak: {pair} share no source row.")
    elif ours.found and theirs.found:
        report.sampled.append(f"split-leak: {pair} share none of the rows that were traced.")
    else:
        report.not_checked.append(f"split-leak: the rows of {pair} cannot be traced.")


def _are_parts_of_one_split(one: Part, other: Part) -> bool:
    """A proof for any size: each is a chain on a different part of one split of distinct rows."""
    ours, theirs = _random_split_under(one.plan), _random_split_under(other.plan)
    if ours is None or theirs is None or ours.input is not theirs.input:
        return False
    assert ours.seed is not None
    assert theirs.seed is not None
    if ours.seed.value != theirs.seed.value or not _has_distinct_rows(ours.input):
        return False
    if ours.inverted or theirs.inverted:
        return ours.inverted != theirs.inverted and ours.window == theirs.window
    return ours.window.stop <= theirs.window.start or theirs.window.stop <= ours.window.start


def _random_split_under(node: Node) -> RandomPart | None:
    """The last split of a chain, if it is a random one."""
    while not isinstance(node, parts.Part) and len(node.inputs) == 1:
        node = node.inputs[0]
    return node if isinstance(node, RandomPart) else None


def _has_distinct_rows(plan: Node) -> bool:
    """Whether its steps show that no two of its elements are the same source row."""
    return not any(map(hides_steps, walk(plan))) and not may_hold_copies(plan)


def _untraced(ours: RowTrace, theirs: RowTrace) -> list[Node]:
    """The steps at which tracing ended early, unless it is one for both, whose rows differ."""
    ends = [reached.node for trace in (ours, theirs) for reached in trace.found.values()]
    is_one = len({identity_of(node) for node in ends}) == 1
    return [
        node
        for node in ends
        if node.inputs and not (is_one and _has_distinct_rows(node))
        if not (node.row_mapping.cuts_windows and all(step.indexed for step in walk(node)))
    ]


def _shared(ours: RowTrace, theirs: RowTrace) -> int:
    both = (
        ours.found[key].mask & theirs.found[key].mask for key in ours.found.keys() & theirs.found
    )
    return sum(int(np.count_nonzero(mask)) for mask in both)


def _report_leak(fitted: Part, held: Part, report: ReportBuilder) -> None:
    ours, theirs = fitted.trace, held.trace
    # Where the held-out rows change every epoch, the share is clearer for those of one epoch.
    if theirs.epochs > 1 and _shared(ours, first := trace_sources(held.plan, 1, Clock(1.0))):
        theirs = first
    shared, total = _shared(ours, theirs), theirs.count
    source = next(reached.node for key, reached in theirs.found.items() if key in ours.found)
    unit = "windows" if source.row_mapping.cuts_windows else "rows"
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
    report.add("split-leak", True, message + (_cause(held) or _cause(fitted)), split_first(fitted))


def _report_trade(fitted: Part, held: Part, report: ReportBuilder) -> bool:
    """Two cuts of one changing order, or of one repeat, leak whatever it holds."""
    ours, theirs = (set(cuts_among(part.steps)) for part in (fitted, held))
    ours, theirs = ours - theirs, theirs - ours
    repeats = _repeats_before(ours) & _repeats_before(theirs)
    shuffles = _shuffles_before(ours) & _shuffles_before(theirs)
    has_all_the_rest = any(
        {c.row_mapping.keeps for c in cuts} == {"last"} for cuts in (ours, theirs)
    )
    # In tf.data each part draws its own order, so a cache after the cut or one epoch is no help.
    is_tf = fitted.library == "tf"
    live = [_shuffles_before(set(cuts_among(live_steps(part.plan)))) for part in (fitted, held)]
    if (repeats and (has_all_the_rest or shuffles)) or (shuffles and is_tf):
        when = ""
    elif fitted.trace.may_vary and shuffles & live[0] & live[1]:
        when = ", from the second epoch on"
    else:
        return False
    message = f"Rows of {held.name} are in {fitted.name} too{when}."
    is_stream = fitted.library == "feedline" and not fitted.plan.indexed
    report.add(
        "split-leak", True, message + _cause(held), _CUT_FIRST if is_stream else split_first(fitted)
    )
    return True


def _repeats_before(cuts: set[Node]) -> set[Node]:
    return {step for cut in cuts for step in walk(cut) if step.row_mapping.repeats_passes}


def _shuffles_before(cuts: set[Node]) -> set[Node]:
    return {
        step
        for cut in cuts
        for step in live_steps(cut.inputs[0])
        if reshuffles(step) and step.settings().get("buffer_size") != 1
    }


def split_first(part: Part, portion: str = "0.2") -> str:
    """The cure for parts that were cut too late, or not at all."""
    return part.cure(
        "Hold out rows that training does not get: x[:n], y[:n] for one part and x[n:], y[n:] for "
        "the other.",
        feedline=SPLIT_FIRST.format(portion),
        tf="Use take and skip on the rows, before shuffle, repeat and batch. For a random split, "
        "put only shuffle(rows, reshuffle_each_iteration=False) before them.",
        torch="Give each loader its own rows, as with random_split(dataset, [0.8, 0.2]).",
    )


def _cause(part: Part) -> str:
    for cut in cuts_among(part.steps):
        for node in walk(cut.inputs[0]):
            if node.row_mapping.repeats_passes:
                return f"\n  {cut.label} cuts after {node.label}, so both sides get every row."
        for node in walk(cut.inputs[0]):
            if reshuffles(node) or node.purpose is Purpose.RESAMPLE:
                is_within = part.library == "tf" and not node.label.startswith(node.name)
                return (
                    f"\n  {cut.label} cuts after {node.label}, so the two sides trade rows from "
                    "one epoch to the next."
                ) + " That call shuffles unless it is given shuffle=False." * is_within
    return ""


def _report_overlap(fitted: Part, held: Part, report: ReportBuilder) -> bool:
    """Whether some held-out windows are scored on a row that the fitted ones cover.

    Of a forecast only the targets are scored, so its inputs may look back into training.
    """
    covered = RowTrace()
    for step, starts in _window_starts(fitted):
        follow(step.input, Positions.of(_covered_rows(step, starts)), covered)
    touching, total, label = 0, 0, ""
    for step, starts in _window_starts(held) if covered.found else ():
        before = np.append(0, np.cumsum(_is_in(step.input, covered), dtype=np.int32))
        touches = np.zeros(len(starts), bool)
        for offset, size in _target_runs(step) or _input_runs(step):
            touches |= before[starts + offset + size] > before[starts + offset]
        touching, total, label = touching + int(touches.sum()), total + len(starts), step.label
    if touching:
        report.add(
            "overlapping-rows",
            touching > BORDER_SHARE * total,
            f"{touching:,} of {held.name}'s {total:,} windows ({share(touching, total)}) share "
            f"steps with windows in {fitted.name}. They come from {label}.",
            _SPLIT_WINDOWS,
        )
    return touching > 0


def _window_starts(part: Part) -> Iterator[tuple[Windows, Index]]:
    """Each `windows` step, and the first rows of those of its windows that reach the part."""
    for step in windows_steps(part.plan):
        if step in part.trace.found:
            yield step, step.layout.starts(np.flatnonzero(part.trace.found[step].mask))


def _input_runs(node: Windows) -> list[tuple[int, int]]:
    """The offset from a window's first row, and the size, of each run of rows."""
    length, dilation = node.shape.length, node.shape.dilation
    return [(0, length)] if dilation == 1 else [(row * dilation, 1) for row in range(length)]


def _target_runs(node: Windows) -> list[tuple[int, int]]:
    return [(node.shape.target_offset, node.shape.horizon)] if node.shape.horizon else []


def _covered_rows(node: Windows, starts: Index) -> Index:
    assert isinstance(node.input.length, int)
    edges = np.zeros(node.input.length + 1, np.int32)
    for offset, size in _input_runs(node) + _target_runs(node):
        edges[starts + offset] += 1
        edges[starts + offset + size] -= 1
    return np.flatnonzero(np.cumsum(edges[:-1], dtype=np.int32) > 0)


def _is_in(series: Node, covered: RowTrace) -> Mask:
    """For each row of the series, whether its source row is covered."""
    assert isinstance(series.length, int)
    if (whole := covered.found.get(identity_of(series))) is not None:
        return whole.mask
    seen = np.zeros(series.length, bool)
    for traced in trace_rows(series, series.length):
        if (theirs := covered.found.get(identity_of(traced.source))) is not None:
            seen[traced.places] |= theirs.mask[traced.rows]
    return seen
