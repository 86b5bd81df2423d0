"""`duplicate-rows` and `overlapping-rows` by content: the same rows in two parts, beyond chance.

Two ready-made windows overlap if the first or last few steps of one occur somewhere in the other.
"""

from math import inf, log2, sqrt
from typing import Any

import numpy as np

from feedline._adapters.probes.fields import input_fields, target_fields
from feedline._checks.context import Context, Part, declare, each_pair
from feedline._checks.findings import ReportBuilder, share
from feedline._checks.leaks import BORDER_SHARE, check_leak, split_first
from feedline._checks.scan import (
    Accumulator,
    RowHashes,
    Rows,
    Sample,
    Scan,
    content_fields,
    content_hashes,
    row_hashes,
)
from feedline._core.node import Node, walk
from feedline._core.ragged import Column, Ragged
from feedline._core.structure import Array, Path, field_name, fields, leaves
from feedline._kernels.hashing import Keys

_LEAST_SHARE = 0.005
_FEW_ROWS = 20
_MOST_COLUMNS = 128
# Columns are not independent, so a row must carry twice the bits that a coincidence needs.
_BITS_MARGIN = 4
_BITS_OF_A_MEASUREMENT = 24
# Rows are windows if this many have another begin within them. Text that shares a phrase is not.
_WINDOW_SHARE, _BY_CHANCE = 0.3, 0.05
# A stretch that begins or ends more rows than this is a pattern of the series, not a place in it.
_MOST_REPEATS = 4
_MOST_SAMPLED_VALUES, _MOST_STARTS = 500_000, 256
_NEARLY_ALL = 0.9
# In packed rows these count up again and again, which looks like the windows of one series.
_COUNTERS = {("position_ids",), ("positions",), ("segment_ids",)}


class WindowEnds(Accumulator):
    """For each field that may be a window: the hashes of each row's first and last few steps."""

    def __init__(self) -> None:
        self.runs: dict[Path, list[Keys]] = {}

    def add(self, rows: Rows) -> None:
        for path, column in fields(rows.columns):
            if path[-1:] not in _COUNTERS and (size := _stretch_size(column)):
                ends = [row_hashes(column[:, :size]), row_hashes(column[:, -size:])]
                self.runs.setdefault(path, []).append(np.stack(ends, axis=1))

    def of(self, path: Path) -> Keys:
        """A pair for each row."""
        return np.concatenate(self.runs[path])


@declare(
    each_pair,
    finds=["duplicate-rows", "split-leak", "overlapping-rows"],
    reads=[RowHashes, WindowEnds, Sample],
    needs_rows=False,
    silenced_by=[check_leak],
)
def check_copies(context: Context, fitted: Part, held: Part) -> None:
    report, pair = context.report, (fitted, held)
    context.contents = context.contents or _contents(context)
    ours, theirs = context.contents[fitted], context.contents[held]
    if ours is None or theirs is None:
        return report.not_checked.append(
            f"duplicate-rows: {fitted.name} and {held.name} have no content to compare."
        )
    may_leak = (fitted, held) in context.may_leak
    are_windows = bool(fitted.plan.series.footprints and held.plan.series.footprints)
    is_settled = are_windows and fitted.sources == held.sources and not may_leak
    if periodic := 0 if may_leak else _periodic_share(ours, theirs, are_windows):
        report.sampled.append(
            f"duplicate-rows: the series repeats itself, in {fitted.name} as in {held.name}."
        )
        # Where every stretch recurs, none shows where a window was cut.
        is_settled = is_settled or periodic > _NEARLY_ALL
    elif _report_duplicates(context, pair, ours, theirs):
        return
    if not is_settled:
        _report_overlap(pair, ours, theirs, report)


def _contents(context: Context) -> dict[Part, Scan | None]:
    """The rows before any part's augmentation, which would hide that two are the same."""
    depth = min(map(_steps_before_augmentation, context.parts))
    contents = {}
    for part in context.parts:
        scan = part.scan
        if (plain := _after_row_steps(part, depth)) is not None:
            context.clock.allow(0.5)
            part.read_into(scan := Scan(check_copies.reads), context.report, plain)
            context.clock.allow(1)
        contents[part] = scan if scan.rows and not _holds_row_numbers(scan) else None
    return contents


def _holds_row_numbers(scan: Scan) -> bool:
    """Those alone, from which a function loads the real rows, say nothing."""
    first, *others = (spec for _, spec in content_fields(scan.spec))
    return not others and first.shape == () and first.dtype.kind in "iub"


def _row_steps(plan: Node) -> list[Node]:
    """The steps that change rows one by one, first to last."""
    return [step for step in walk(plan) if step.row_mapping.transforms_rows]


def _steps_before_augmentation(part: Part) -> float:
    random = part.random_functions
    return len(_row_steps(random[0].inputs[0])) if random else inf


def _after_row_steps(part: Part, count: float) -> Node | None:
    """The plan with that many such steps, if it has more and all of those rows reach the part."""
    steps = _row_steps(part.plan)
    if count >= len(steps):
        return None
    node, first_left_out = part.plan, steps[int(count)]
    while node is not first_left_out:
        mapping = node.row_mapping
        chooses = mapping.by_content or mapping.keeps == "chosen" or mapping.counted is not None
        if len(node.inputs) != 1 or chooses:
            return None
        node = node.inputs[0]
    return node.inputs[0]


def _report_duplicates(context: Context, pair: tuple[Part, Part], ours: Scan, theirs: Scan) -> bool:
    """Returns whether it found any."""
    report, (fitted, held) = context.report, (part.name for part in pair)
    ordered, wanted = ours[RowHashes].ordered, theirs[RowHashes].ordered
    found = int(np.count_nonzero(_occurrences(wanted, ordered)))
    is_whole = ours.is_whole and theirs.is_whole
    if found >= _LEAST_SHARE * len(wanted) and (
        _exceeds_repeats_within(found, len(wanted), ordered)
        or _are_distinctive(ours, theirs, ordered)
    ):
        may_leak, is_most = pair in context.may_leak, 2 * found >= len(wanted)
        fix = pair[0].cure(
            "Remove repeated rows before splitting, and oversample train alone, afterwards.",
            feedline="Remove repeated rows before splitting, or keep them together with "
            "split(groups=inputs).",
        )
        report.add(
            "split-leak" if may_leak else "duplicate-rows",
            is_most,
            f"{found:,} of {held}'s {theirs.rows_read} ({share(found, len(wanted))}) have the same "
            f"inputs as a row of {fitted}, which is more than chance gives.",
            split_first(pair[0])
            if may_leak or (is_most and pair not in context.are_apart)
            else fix,
        )
        return True
    if not found and _form(ours) != _form(theirs):
        report.not_checked.append(f"duplicate-rows: {fitted} and {held} differ in form.")
        return False
    line = (
        f"duplicate-rows: {found:,} of {len(wanted):,} rows of {held} match one of "
        f"{len(ordered):,} in {fitted}"
    )
    if found >= _LEAST_SHARE * len(wanted):
        # The count is exact, but that chance explains it is a judgement.
        report.sampled.append(
            f"{line}. Inputs this coarse can agree by chance, so copies cannot be told apart."
        )
    else:
        report.cover(is_whole, line + (", which is too few to matter." if found else "."))
    return False


def _periodic_share(ours: Scan, theirs: Scan, are_windows: bool) -> float:
    """Of the held-out windows, those that match just as windows recur within the fitted part."""
    if not (are_windows or ours[WindowEnds].runs):
        return 0
    ordered, wanted = ours[RowHashes].ordered, theirs[RowHashes].ordered
    counts = _occurrences(wanted, ordered)
    counts = counts[counts > 0]
    if not len(counts) or np.median(counts) < 2:
        return 0
    if _exceeds_repeats_within(len(counts), len(wanted), ordered):
        return 0
    return len(counts) / len(wanted) if are_windows or _holds_windows(ours) else 0


def _form(scan: Scan) -> list[Any]:
    return [(spec.dtype, len(spec.shape)) for _, spec in content_fields(scan.spec)]


def _exceeds_repeats_within(found: int, count: int, ordered: Keys) -> bool:
    """Coarse features repeat as often within a part as across two."""
    same = ordered[1:] == ordered[:-1]
    repeated = np.count_nonzero(np.append(same, False) | np.append(False, same))
    rate = (repeated + 1) / (len(ordered) + 2)
    spread = sqrt(rate * (1 - rate) * (2 / len(ordered) + 1 / count))
    is_copy = found == count and rate < 0.5
    return bool(found >= 5 and (is_copy or found / count > 2 * rate + 4 * spread))


def _are_distinctive(ours: Scan, theirs: Scan, ordered: Keys) -> bool:
    """Whether most of the matching rows are too detailed to agree by chance."""
    runs = [content_fields(run) for run in theirs[Sample].runs]
    hashes = np.concatenate([content_hashes(run) for run in theirs[Sample].runs])
    matches = _occurrences(hashes, ordered) > 0
    if not matches.any():
        return False
    if len(matches) < _FEW_ROWS:  # Too few to show what is rare.
        runs += [content_fields(run) for run in ours[Sample].runs]
    bits = sum(_bits([column for _, column in same]) for same in zip(*runs, strict=True))
    needed = 2 * log2(len(ordered) * theirs.rows) + _BITS_MARGIN
    return bool(np.mean(np.asarray(bits)[np.flatnonzero(matches)] > needed) > 0.5)


def _bits(runs: list[Any]) -> Array:
    """How surprising each row's values of one field are, among these rows."""
    if any(
        isinstance(run, Ragged) or run.dtype == object or run.shape[1:] != runs[0].shape[1:]
        for run in runs
    ):
        sizes = np.array([sum(map(_size, leaves(row))) for run in runs for row in run])
        rarity, counts = _rarity(np.concatenate([row_hashes(run) for run in runs]))
        return rarity + np.where((counts <= 2) & (sizes >= 20), 2 * sizes, 0)
    table = np.concatenate(runs)
    table = table.reshape(len(table), table[:1].size)
    total = np.zeros(len(table))
    for column in table.T[:: -(-table.shape[1] // _MOST_COLUMNS) or 1]:
        rarity, counts = _rarity(column)
        is_measured = (
            column.dtype.kind == "f" and len(column) >= _FEW_ROWS and (counts == 1).mean() > 0.9
        )
        total += _BITS_OF_A_MEASUREMENT if is_measured else rarity
    return total


def _size(value: Any) -> int:
    return len(value) if hasattr(value, "__len__") else 0


def _rarity(values: Array) -> tuple[Array, Array]:
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.log2(len(values) / counts[which]), counts[which]


def _report_overlap(
    pair: tuple[Part, Part], ours: Scan, theirs: Scan, report: ReportBuilder
) -> None:
    fitted, held = (part.name for part in pair)
    paths = [path for path in ours[WindowEnds].runs if _is_comparable(path, ours, theirs)]
    paths = [path for path in paths if not _is_coarse(ours, path)]
    strides = {path: _stride(ours, path) for path in paths}
    windows = [path for path in paths if strides[path]]
    unjudged = f"overlapping-rows: the rows of {fitted} are too short, coarse or uneven to judge."
    if not windows:
        if paths:
            report.sampled.append(f"overlapping-rows: the rows of {fitted} are no sliding windows.")
        elif any(spec.shape for _, spec in content_fields(ours.spec)):
            report.not_checked.append(unjudged)
        return
    sampled = min(len(_sample(theirs, path)) for path in windows)
    touching = _touching(ours, theirs, windows, sampled)
    if not touching:
        report.sampled.append(f"overlapping-rows: no stretch of {held}'s windows is in {fitted}.")
        return
    # A smooth series of rounded values repeats short stretches, and as often backwards.
    chance = _touching(ours, theirs, windows, sampled, backwards=True)
    if touching < chance + 4 * sqrt(2 * chance * theirs.rows / sampled):
        return report.not_checked.append(unjudged)
    span = sum(_sample(ours, path).shape[1] for path in windows)
    # Targets that are too short to be recognised follow their window.
    short = [spec.shape for path, spec in target_fields(ours.spec) if path not in windows]
    span += max((shape[0] or 1 if shape else 1 for shape in short), default=0)
    gap = -(-span // strides[windows[0]]) - 1
    report.add(
        "overlapping-rows",
        touching > max(BORDER_SHARE * theirs.rows, gap),  # One border touches `gap` windows.
        f"{'About ' * (sampled < theirs.rows)}{touching:,} of {held}'s {theirs.rows:,} rows "
        f"({share(touching, theirs.rows)}) share steps with rows of {fitted}: "
        f"{field_name(windows[0])} holds sliding windows of a series.\n"
        f"  It comes from {pair[1].maker_of(windows[0])}.",
        "Split them in the order of time, with a gap: "
        + pair[0].cure(
            f"train on the windows [:n], and hold out [n + {gap}:].",
            feedline=f"split(validation=0.2, shuffle=False, gap={gap})",
        ),
    )


def _touching(
    ours: Scan, theirs: Scan, windows: list[Path], sampled: int, *, backwards: bool = False
) -> int:
    """How many of their windows are scored on steps that ours hold.

    The inputs of a forecast may look back into ours, as long as its targets lie beyond them.
    """
    horizon, targets = _horizon(ours.spec), dict(target_fields(ours.spec))
    all_ends = np.sort(np.concatenate([ours[WindowEnds].of(path) for path in windows]), axis=None)
    hits, telling = np.zeros(sampled, bool), dict.fromkeys(windows, all_ends)
    for path in windows:
        rows = _sample(theirs, path)[:sampled, :: -1 if backwards else 1]
        size = _stretch_size(rows)
        if horizon and path not in targets:
            # One of ours begins within it, or ends less than a horizon before it does.
            telling[path], tails = (np.sort(ends) for ends in ours[WindowEnds].of(path).T)
            hits |= _places(rows[:, -(size + horizon - 1) :], size, tails).any(axis=1)
        hits |= _places(rows, size, telling[path]).any(axis=1)
    if backwards or 2 * hits.sum() > sampled or sampled == theirs.rows:
        return round(float(hits.mean()) * theirs.rows)
    # The few windows at a border may lie outside the sample, but they show at their ends.
    counts = [_occurrences(theirs[WindowEnds].of(p).ravel(), telling[p]) for p in windows]
    rare = np.any([(n > 0) & (n <= _MOST_REPEATS) for n in counts], axis=0).reshape(-1, 2)
    return int(max(hits.sum(), rare.any(axis=1).sum() * _is_rich(ours, windows[0])))


def _horizon(spec: Any) -> int:
    """How many steps the targets have. One that is shaped like a step of the inputs has one."""
    steps = {field.shape[1:] for _, field in input_fields(spec)} | {()}
    sizes = (1 if field.shape in steps else field.shape[0] or 1 for _, field in target_fields(spec))
    return max(sizes, default=0)


def _holds_windows(scan: Scan) -> bool:
    """Whether its rows are sliding windows, however often their stretches recur."""
    paths = [path for path in scan[WindowEnds].runs if _is_comparable(path, scan, scan)]
    return any(_stride(scan, path, most_repeats=scan.rows) for path in paths)


def _is_comparable(path: Path, ours: Scan, theirs: Scan) -> bool:
    spec = dict(fields(ours.spec))[path]
    return None not in spec.shape and dict(fields(theirs.spec)).get(path) == spec


def _is_coarse(scan: Scan, path: Path) -> bool:
    """Whether stretches agree by chance, as they do where each step is from another row."""
    rows, rng = _sample(scan, path), np.random.default_rng(0)
    mixed = np.stack([rng.permutation(step) for step in rows.swapaxes(0, 1)], axis=1)
    heads = np.sort(scan[WindowEnds].of(path)[:, 0])
    return bool(_places(mixed, _stretch_size(rows), heads).any(axis=1).mean() > _BY_CHANCE)


def _sample(scan: Scan, path: Path) -> Array:
    rows = np.concatenate([dict(fields(run))[path] for run in scan[Sample].runs])
    return rows[: max(20, _MOST_SAMPLED_VALUES // max(1, rows[0].size))]


def _stride(scan: Scan, path: Path, most_repeats: int = _MOST_REPEATS) -> int:
    """How many steps lie between one window and the next; 0 if the rows are no windows."""
    rows, heads = _sample(scan, path), np.sort(scan[WindowEnds].of(path)[:, 0])
    later = _places(rows, _stretch_size(rows), heads, most_repeats)[:, 1:]
    has_one = later.any(axis=1)
    if has_one.sum() < max(5, _WINDOW_SHARE * len(later)):
        return 0
    return int(later[has_one].argmax(axis=1).min()) + 1


def _places(rows: Array, size: int, ordered: Keys, most_repeats: int = _MOST_REPEATS) -> Any:
    """For each row and each start, whether the stretch from there is a rare one of `ordered`."""
    starts = range(rows.shape[1] - size + 1)[:_MOST_STARTS]
    stretches = np.stack([row_hashes(rows[:, at : at + size]) for at in starts], axis=1)
    counts = _occurrences(stretches.reshape(-1), ordered).reshape(stretches.shape)
    steps = row_hashes(rows.reshape(rows.shape[0] * rows.shape[1], -1)).reshape(rows.shape[:2])
    varied = np.stack([_distinct(steps[:, at : at + size]) for at in starts], axis=1)
    return (counts > 0) & (counts <= most_repeats) & (varied >= min(0.75 * size, 8))


def _distinct(values: Array) -> Array:
    counts: Array = 1 + np.count_nonzero(np.diff(np.sort(values, axis=1), axis=1), axis=1)
    return counts


def _is_rich(scan: Scan, path: Path) -> bool:
    """Whether values are so fine that equal stretches are never a coincidence."""
    firsts = _sample(scan, path)[:, 0]
    return len(np.unique(row_hashes(firsts))) > 0.9 * len(firsts)


def _stretch_size(column: Column) -> int:
    """How many equal steps in a row are no coincidence; 0 unless this field could be a window."""
    if not isinstance(column, np.ndarray) or column.ndim < 2 or column.dtype.kind not in "iuf":
        return 0
    half: int = column.shape[1] // 2
    if column.dtype.kind == "f":
        return min(half, 8) if half >= 3 else 0
    return half if half >= 12 else 0


def _occurrences(wanted: Keys, ordered: Keys) -> Array:
    """How often each wanted hash is in `ordered`, which is sorted."""
    counts = np.zeros(len(wanted), np.int64)
    if len(ordered):
        order = np.argsort(wanted)  # Searching in order is several times faster.
        keys = wanted[order]
        counts[order] = np.searchsorted(ordered, keys, "right") - np.searchsorted(ordered, keys)
    return counts
