"""Rows that are put together and do not belong together: `misaligned-zip` and `mixed-series`."""

import re
from contextlib import closing
from itertools import combinations, islice
from math import prod
from typing import Any

import numpy as np

from feedline._checks.context import Context, Part, declare, each_part, once
from feedline._checks.findings import ReportBuilder
from feedline._checks.plans import is_generator, only_counts, windows_steps
from feedline._checks.reading import OutOfTime
from feedline._core.node import Node, earlier_alike, identity_of, walk
from feedline._core.row_mapping import Kind
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index, leaves
from feedline._core.values import UnfitValue
from feedline._ops.row_values import codes_of
from feedline._ops.select import Select

_ZIP_FIRST = "Zip first, and then shuffle, filter or split the pairs: "
_MOST_ROWS = 3000
_TIME_OF_DAY = re.compile(r"\d\d?[:.]\d\d([:.]\d\d)?")
_PART_OF_A_TIME = re.compile(
    r"(?<![a-z])(time(stamp)?|day|week|hour|hr|min(ute)?|sec(ond)?|period|slot|shift|step|tick)s?"
    r"(?![a-z])|^(h|hh|t)$"
)


@declare(each_part, finds=["misaligned-zip"])
def check_zips(context: Context, part: Part) -> None:
    report, zips = context.report, [step for step in part.steps if step.row_mapping.pairs_inputs]
    pairs = [(node, *pair) for node in zips for pair in combinations(node.inputs, 2)]
    if any(_report_if_apart(*pair, part, report) for pair in pairs) or not pairs:
        return
    for node, one, other in pairs:
        if not _are_placed_alike(one, other):
            return report.not_checked.append(
                f"misaligned-zip: the sides of {node.label} are not known to hold the same rows "
                "at each position."
            )
    report.proved.append(f"misaligned-zip: no rows of {part.name} are placed apart and paired.")


def _are_placed_alike(one: Node, other: Node) -> bool:
    """Whether each position is the same row of both sides' sources, in every epoch."""
    if any(_is_counter(_steps(side)) for side in (one, other)):
        return True
    ours = _placement(one)
    return ours is not None and ours == _placement(other)


def _placement(node: Node) -> Any:
    """All that decides which source row each element is. None if that is not known."""
    inputs, mapping = list(map(_placement, node.inputs)), node.row_mapping
    if not node.inputs:
        return None if is_generator(node) else "source"
    if mapping.kind is Kind.UNKNOWN or None in inputs:
        return None
    if mapping.kind is Kind.IDENTITY or mapping.keeps == "matching":
        if mapping.keeps_first_epoch and any(map(_places_rows, walk(node))):
            return "first epoch", inputs
        return inputs[0] if inputs.count(inputs[0]) == len(inputs) else None
    sizes = [source.length for source in node.inputs if isinstance(source.length, int)]
    return _signature(node), sizes if mapping.kind is not Kind.GROUP else None, inputs


def _report_if_apart(node: Node, one: Node, other: Node, part: Part, report: ReportBuilder) -> bool:
    ours, theirs = _steps(one), _steps(other)
    first, second = ours[0], theirs[0]
    lengths = [source.length for source in (first, second) if isinstance(source.length, int)]
    if len(set(lengths)) > 1 or any(map(_is_counter, (ours, theirs))):
        return False  # The sources were never paired row by row.
    if _are_alike(first, second) and _choices(ours) == _choices(theirs):
        return False  # Random pairs of one dataset.
    if not (one.spec_is_observed or other.spec_is_observed) and _are_whole_rows(one, other):
        return False
    placing = [[step for step in chain if _places_rows(step)] for chain in (ours, theirs)]
    if [*map(_signature, placing[0])] == [*map(_signature, placing[1])]:
        return False
    said = [" and ".join(step.label for step in steps[-2:]) or "no such step" for steps in placing]
    report.add(
        "misaligned-zip",
        _look_like_inputs_and_labels(one, other),
        f"{node.label} pairs rows that no longer belong together: one side went through "
        f"{said[0]}, and the other through {said[1]}.",
        _ZIP_FIRST
        + part.cure("tf.data.Dataset.zip(x, y).shuffle(rows)", feedline="fl.zip(x, y).shuffle()"),
    )
    return True


def _are_whole_rows(one: Node, other: Node) -> bool:
    """Whether each side has its own inputs and labels, as the two sides of a mixup have."""
    return len(leaves(one.spec)) > 1 and one.spec == other.spec


def _are_alike(one: Node, other: Node) -> bool:
    """Two readers of one file may take different columns of it."""
    return identity_of(one) == identity_of(other) and (
        one.spec_is_observed or one.spec == other.spec
    )


def _steps(node: Node) -> list[Node]:
    """The members of a zip have been compared with each other, so its first stands for all."""
    inputs = node.inputs[:1] if node.row_mapping.pairs_inputs else node.inputs
    return [*(step for source in inputs for step in _steps(source)), node]


def _is_counter(chain: list[Node]) -> bool:
    """Such as a range that numbers the rows as they come."""
    return only_counts(chain) and not any(map(_places_rows, chain))


def _choices(chain: list[Node]) -> list[Any]:
    """What makes one side of a shared source differ from the other."""
    return [
        step if is_generator(step) else step.row_mapping.operation
        for step in chain
        if is_generator(step)
        or (step.row_mapping.operation is not None and not step.row_mapping.by_content)
    ]


def _places_rows(step: Node) -> bool:
    mapping = step.row_mapping
    return mapping.keeps == "chosen" or mapping.kind is Kind.PERMUTATION or mapping.by_content


def _signature(step: Node) -> Any:
    if step.row_mapping.by_content:  # Only the same test on the same rows keeps the same ones.
        return identity_of(step.inputs[0]), step.row_mapping.predicate or step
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


@declare(once, finds=["mixed-series"])
def check_series(context: Context) -> None:
    """Windows over a table in which several series take turns."""
    report, read = context.report, [part for part in context.parts if part.scan.rows]
    owners = {step: part for part in read for step in windows_steps(part.plan)}
    for step, part in owners.items():
        has_times = any("gaps in time" in note for note in step.notes())
        # A dilation can pick one series out of several.
        if step.grouped or has_times or step.shape.dilation > 1 or report.has("mixed-series"):
            continue
        try:
            found = _turns(_columns(part, step.input))
        except (OutOfTime, Exception):  # It reads fields that the part itself may not.
            report.not_checked.append(f"mixed-series: the rows under {step.label}.")
            continue
        if found is not None:
            date, key, count = found
            report.warn(
                "mixed-series",
                f"{step.label} takes its rows for one series, but up to {count:,} in a row have "
                f"the same {date!r}, each with another {key!r}. So every window mixes them.",
                f"Pass groups={key!r}, time={date!r}.",
            )


def _columns(part: Part, rows: Node) -> dict[str, Array]:
    """The start of the fields that could be a time or name a series, before any step drops them."""
    while rows.row_mapping.transforms_rows:
        rows = rows.inputs[0]
    spec = part.readable(rows).spec
    kinds = {
        name: field.dtype
        for name, field in (spec.items() if isinstance(spec, dict) else ())
        if isinstance(name, str) and isinstance(field, Spec) and not field.shape
        if field.dtype.kind in "iuMm" or field.holds is str
    }
    if not any(dtype.kind in "MO" for dtype in kinds.values()):
        return {}
    with closing(part.elements_of(Select(rows, tuple(kinds)))) as elements:
        table = list(islice(elements, _MOST_ROWS))
    return {name: np.array([row[name] for row in table], dtype) for name, dtype in kinds.items()}


def _turns(columns: dict[str, Array]) -> tuple[str, str, int] | None:
    """A date that repeats, a field that tells its rows apart, and the most rows of one time."""
    kinds = {name: _time_kind(values) for name, values in columns.items()}
    dates = [name for name, kind in kinds.items() if kind == "M"]
    if not dates:
        return None
    # A day repeats in one series too, if the hour has a column of its own.
    times = [name for name in columns if kinds[name] or _PART_OF_A_TIME.search(_in_words(name))]
    moves = np.any([columns[name][1:] != columns[name][:-1] for name in times], axis=0)
    if moves.sum() < 2 or moves.mean() > 2 / 3:
        return None
    moments: Index = np.concatenate([[0], np.cumsum(moves)])
    most = int(np.bincount(moments).max())
    for name in (name for name in columns if name not in times):
        codes = codes_of(columns[name])
        count = int(codes.max()) + 1
        if count <= 2 * most and len(np.unique(moments * count + codes)) == len(codes):
            return max(dates, key=lambda date: len(set(columns[date].tolist()))), name, most
    return None


def _in_words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def _time_kind(values: Any) -> str:
    """As a dtype has it: "M" for dates, "m" for times of day, and otherwise empty."""
    if values.dtype.kind != "O":
        return str(values.dtype.kind) if values.dtype.kind in "Mm" else ""
    texts = [text for text in values if text is not None]
    # Codes such as "07" and "1001" would pass for hours and years.
    if not texts or (texts[0].isdigit() and len(texts[0]) < 8):
        return ""
    from feedline._ops.windowing.dates import readings

    try:
        return str(readings(values)[0].times.dtype.kind)
    except UnfitValue:  # 18.00.00 is spelt like a date, and refused as one.
        return "m" if all(map(_TIME_OF_DAY.fullmatch, texts)) else ""
