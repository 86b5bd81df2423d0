"""Parts whose fields mean different things: by their encoders, class names or order."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import numpy as np

from feedline._adapters.probes.fields import input_fields
from feedline._checks.context import Context, Part, declare, once, train_with_each
from feedline._checks.findings import ReportBuilder
from feedline._checks.reading import OutOfTime
from feedline._checks.scan import Sample, as_table
from feedline._core.node import Node, walk
from feedline._core.structure import Array, Path, field_name, fields
from feedline._ops.combining.meanings import SAME_NAMES, label_conflict
from feedline._ops.encoding.calendar import Calendar
from feedline._ops.encoding.encode import Encode
from feedline._ops.encoding.rules import Categories, Numbers, as_column, as_words
from feedline._ops.encoding.supervised import Supervised
from feedline._ops.windowing.windows import as_windows

_CODE = "encoding-mismatch"
_ONE_ENCODER = "Fit one encoder, on train, and encode every part with it."
_MOST_ELEMENTS, _FEW_ROWS = 20_000, 10
# Scaled values are about 1 in size.
_TIMES_TOO_LARGE = 5
_Learning = Numbers | Categories | Calendar
Use = tuple[Encode, _Learning]


@declare(once, finds=[_CODE], reads=[Sample])
def check_encodings(context: Context) -> None:
    parts, report = context.parts, context.report
    uses = [list(_uses(part.plan, None)) for part in parts]
    if not any(uses):
        return
    report.not_checked.append(f"{_CODE}: which rows the encoder was fitted on.")
    for held, theirs in zip(parts[1:], uses[1:], strict=True):
        if uses[0] and theirs:
            _compare(parts[0], uses[0], held, theirs, report)
        elif uses[0]:
            _check_plain(parts[0], uses[0], held, report)
        elif theirs:
            _check_plain(held, theirs, parts[0], report)
    for part, used in zip(parts, uses, strict=True):
        for step in dict.fromkeys(step for step, _ in used if part.scan.rows):
            rules = [r for s, r in used if s is step and isinstance(r, Categories) and r.is_feature]
            try:
                _check_categories(part, step, rules, report)
            except (OutOfTime, Exception):  # It may read rows that the part itself never does.
                report.not_checked.append(f"{_CODE}: the categories of {part.name}.")


def _uses(node: Node, wanted: tuple[Any, ...] | None) -> Iterator[Use]:
    """What was learnt, for the fields that no later step leaves out."""
    if selected := node.row_mapping.selected:
        wanted = wanted or selected
    elif (windows := as_windows(node)) is not None:
        named = (windows.features, windows.target, windows.future)
        listed = (name for c in named for name in (c if isinstance(c, tuple) else (c,)))
        wanted = None if windows.features is None else tuple(listed)
    elif isinstance(node, Supervised):
        wanted = None if (needed := node.fields_needed) is None else tuple(needed)
    elif node.calls_user_code and not node.row_mapping.by_content:
        wanted = None
    if isinstance(node, Encode):
        for rule in node.rules:
            is_named = bool(rule.path) and isinstance(rule.path[0], str)
            is_left_out = wanted is not None and is_named and rule.path[0] not in wanted
            if isinstance(rule, _Learning) and not is_left_out:
                yield node, rule
    for source in node.inputs:
        yield from _uses(source, wanted)


def _learnt(rule: _Learning) -> Any:
    if isinstance(rule, Calendar):
        return rule.parts, rule.center, rule.scale
    return rule.values if isinstance(rule, Categories) else (rule.center, rule.scale, rule.fill)


def _compare(
    train: Part, ours: list[Use], held: Part, theirs: list[Use], report: ReportBuilder
) -> None:
    by_field: dict[tuple[Path, bool], dict[Any, Use]] = {}
    for step, rule in ours:
        by_field.setdefault((rule.path, rule.is_feature), {})[_learnt(rule)] = step, rule
    for step, rule in theirs:
        known = by_field.get((rule.path, rule.is_feature), {})
        # Where train has several encoders, each of its sources is scaled on its own by design.
        if len(known) == 1 and _learnt(rule) not in known:
            ((our_step, our_rule),) = known.values()
            message = (
                f"train and {held.name} have different encoders, so {field_name(rule.path)} means "
                f"different things.\n  In train, {our_step.label}: {our_rule.describe()}.\n"
                f"  In {held.name}, {step.label}: {rule.describe()}."
            )
            # Data from another instrument or site may be scaled on its own.
            is_certain = isinstance(rule, Categories) or train.sources == held.sources
            return report.add(_CODE, is_certain, message, _ONE_ENCODER)
    report.proved.append(f"{_CODE}: {held.name} has no encoder at odds with that of train.")


def _check_plain(encoded: Part, uses: list[Use], plain: Part, report: ReportBuilder) -> None:
    """`plain` has no encoder, but may have been encoded before it was stored, or by a function."""
    scalings = [
        (step, rule)
        for step, rule in uses
        if isinstance(rule, Numbers) and (any(rule.center) or set(rule.scale) != {1})
    ]
    if not scalings:
        return
    step, rule = scalings[0]
    start = f"{encoded.name} goes through {step.label}, and {plain.name} through no encoder"
    own_steps = set(walk(plain.plan)) - set(walk(encoded.plan))
    may_scale = any(node.calls_user_code and not node.row_mapping.by_content for node in own_steps)
    if plain.sources == encoded.sources and not may_scale:
        message = f"{start}, so {field_name(rule.path)} is scaled in {encoded.name} alone."
        return report.add(_CODE, True, message, _ONE_ENCODER)
    ours, theirs = _sizes(encoded), _sizes(plain)
    for path in (p for p in ours if p in theirs and ours[p].shape == theirs[p].shape):
        if (large := theirs[path] > _TIMES_TOO_LARGE * np.fmax(ours[path], 1)).any():
            at = int(large.argmax())
            message = (
                f"{start}. Column {at} of {field_name(path)} is about {theirs[path][at]:.3g} in "
                f"size there, against {ours[path][at]:.3g}."
            )
            return report.warn(_CODE, message, _ONE_ENCODER)
    report.not_checked.append(f"{_CODE}: whether {plain.name} was encoded beforehand.")


def _sizes(part: Part) -> dict[Path, Array]:
    """The mean magnitude of each column of the inputs."""
    sample = part.scan[Sample].columns
    paths = [path for path, _ in input_fields(part.scan.spec) if path in sample]
    return {path: abs(as_table(sample[path])).mean(axis=0) for path in paths}


def _check_categories(
    part: Part, step: Encode, rules: list[Categories], report: ReportBuilder
) -> None:
    """Reads until each field has shown one known value, which is usually in the first row."""
    if not rules:
        return
    unseen: dict[Path, Counter[Any]] = {rule.path: Counter() for rule in rules}
    known = {rule.path: set(rule.values) for rule in rules}
    with closing(part.elements_of(step.input)) as elements:
        for element in islice(elements, _MOST_ELEMENTS):
            values = dict(fields(element))
            for path in list(unseen):
                words = as_words(as_column(values[path]))
                unseen[path].update(word for word in words if word not in known[path])
                if any(word is not None and word in known[path] for word in words):
                    del unseen[path]
            if not unseen:
                return
    for rule in rules:
        counts = unseen.get(rule.path, Counter())
        spellings = {str(value).strip().casefold() for value in rule.values}
        is_misspelt = any(str(word).strip().casefold() in spellings for word in counts)
        if counts.total() >= _FEW_ROWS or is_misspelt:
            examples = ", ".join(repr(word)[:40] for word, _ in counts.most_common(3))
            report.warn(
                _CODE,
                f"In {part.name}, {step.label} knows none of the {counts.total():,} values of "
                f"{field_name(rule.path)} that were read, such as {examples}.\n"
                f"  It gives {rule.describe()}.",
                "Spell them as in training, or fit with that field in drop=.",
            )


@declare(train_with_each, finds=["missing-class", "shape-mismatch"], needs_rows=True)
def check_meanings(context: Context, train: Part, held: Part) -> None:
    """Parts that are alike in form, but whose columns or labels stand for different things."""
    if conflict := label_conflict([train.plan, held.plan]):
        # A function may number them anew.
        is_certain = not any(step.calls_user_code for step in train.steps + held.steps)
        message = f"The labels of train and {held.name} mean different things: {conflict}."
        context.report.add("missing-class", is_certain, message, SAME_NAMES)
    with suppress(OutOfTime):  # The keys may come from a spec that is observed.
        for (_, wanted), (theirs, found) in zip(_features(train), _features(held), strict=False):
            if wanted != found and Counter(wanted) == Counter(found):
                at = next(i for i, key in enumerate(wanted) if key != found[i])
                context.report.add(
                    "shape-mismatch",
                    True,
                    f"The features of {held.name} are in another order: {theirs.label} puts "
                    f"{found[at]!r} where train has {wanted[at]!r}.",
                    "Give both parts the same features=, or encode both with one encoder.",
                )


def _features(part: Part) -> Iterator[tuple[Node, tuple[Any, ...]]]:
    """Each step that lays fields side by side, and those fields."""
    for step in walk(part.readable()):
        if isinstance(step, Supervised):
            yield step, step.feature_keys
        elif (windows := as_windows(step)) is not None:
            yield step, windows.feature_keys
