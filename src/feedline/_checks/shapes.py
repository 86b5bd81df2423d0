"""The shapes and dtypes of a part, without a model: what a row is, and whether it fits."""

from contextlib import suppress
from functools import partial
from typing import Any

from feedline._adapters.probes.clash import Clash, difference
from feedline._adapters.probes.fields import input_fields, inputs_and_targets, targets_path
from feedline._adapters.probes.probe import Probe
from feedline._adapters.probes.trial import try_batch
from feedline._checks.context import Context, Part, declare, each_part
from feedline._checks.findings import ReportBuilder
from feedline._checks.layout import Layout
from feedline._checks.plans import is_generator
from feedline._checks.reading import OutOfTime, unpadded
from feedline._checks.scan import batch_size_of
from feedline._core.node import Node
from feedline._core.row_mapping import Kind
from feedline._core.spec import Spec, spec_of
from feedline._core.stacking import stack
from feedline._core.structure import Path, fields, leaves, render
from feedline._runtime.looking import first_elements
from feedline.errors import FeedlineError

_LOOKED_AT = 3
FORM_CODES = (
    "shape-mismatch",
    "dtype-mismatch",
    "model-failed",
    "degenerate-loss",
    "silent-broadcast",
    "label-range",
)
"""Once one part has any of these, the next would only say the same again."""


@declare(
    each_part, finds=["shape-mismatch", "dtype-mismatch"], needs_rows=True, silenced_by=FORM_CODES
)
def check_form(context: Context, part: Part) -> None:
    if context.expect is not None:
        _check_expected(context, part)
    elif not part.is_train and context.train.scan.rows:
        _check_alike(context, context.train, part)


def _check_expected(context: Context, part: Part) -> None:
    """`expect` may describe a row or a batch."""
    report, expect = context.report, unpadded(context.expect)
    ours, wanted = dict(fields(part.scan.spec)), dict(fields(expect))
    if ours.keys() != wanted.keys():
        message = (
            f"{part.name} has rows of {render(part.scan.spec)}, and expect= is {render(expect)}."
        )
        return report.add("shape-mismatch", True, message, "Give both the same fields.")
    of_batches = all(len(wanted[path].shape) == len(spec.shape) + 1 for path, spec in ours.items())
    for path, spec in ours.items():
        row = Spec(wanted[path].shape[of_batches:], wanted[path].dtype)
        if _report_unlike(context, part, path, spec, row):
            return
    report.cover(part.scan.is_whole, f"shape-mismatch: {part.name} fits expect=.")


def _check_alike(context: Context, train: Part, held: Part) -> None:
    report, ours, theirs = context.report, train.scan.spec, held.scan.spec
    if (train.scan.layout is Layout.OTHER) != (held.scan.layout is Layout.OTHER):
        return  # One's rows would be compared with the other's batches.
    has_model = context.probe is not None and context.probe.unusable is None
    # A test part may have no labels, and only train may have weights.
    wanted, found = dict(fields(ours)), dict(fields(theirs))
    if isinstance(ours, tuple) and (
        not isinstance(theirs, tuple) or found.keys() == dict(fields(ours[0])).keys()
    ):
        wanted = dict(fields(ours[0]))
    elif (
        targets_path(theirs)
        and dict(input_fields(ours)).keys() != dict(input_fields(theirs)).keys()
    ):
        message = (
            f"The rows of {held.name} are {render(theirs)}, and those of train {render(ours)}."
        )
        return report.add("shape-mismatch", True, message, "Give both parts the same steps.")
    is_resized = False
    for path in (path for path in found if path in wanted and not train.is_mixed_up(path)):
        spec, other = _loosened(held, path, found[path]), _loosened(train, path, wanted[path])
        spec, other = _without_batch_axis(held, spec, train, other)
        # The model and the loss show whether they take that size, and the masks that go with it.
        is_mask = is_resized and len(spec.shape) == len(other.shape) > 1
        if has_model and spec.shape != other.shape and (is_mask or _may_be_resized(spec, other)):
            is_resized, spec = True, Spec(other.shape, spec.dtype)
        if _report_unlike(context, held, path, spec, other):
            return
    line = f"shape-mismatch: {held.name} is like train{', at another size' * is_resized}."
    report.cover(train.scan.is_whole and held.scan.is_whole, line)


def _may_be_resized(one: Spec, other: Spec) -> bool:
    """Images and sequences may be evaluated at another size, but not with other channels."""
    if len(one.shape) != len(other.shape):
        return False
    has_channels_first = len(one.shape) == 3 and one.shape[0] == other.shape[0] in (1, 3)
    return has_channels_first or one.shape[-1:] == other.shape[-1:]


def _without_batch_axis(one: Part, ours: Spec, other: Part, theirs: Spec) -> tuple[Spec, Spec]:
    """Ready-made batches may differ in size, and the other part may hold rows."""
    extra_axes = len(ours.shape) - len(theirs.shape)
    if extra_axes == 1 and one.may_hold_batches:
        return Spec(ours.shape[1:], ours.dtype), theirs
    if extra_axes == -1 and other.may_hold_batches:
        return ours, Spec(theirs.shape[1:], theirs.dtype)
    if one.may_hold_batches and other.may_hold_batches and ours.shape:
        return Spec((None, *ours.shape[1:]), ours.dtype), theirs
    return ours, theirs


def _loosened(part: Part, path: Path, spec: Spec) -> Spec:
    """A padded width is the same in all of one batch, and still not fixed."""
    if part.scan.layout is Layout.OTHER:  # It is a whole batch, of any length and size.
        return Spec((None,) * len(spec.shape[:2]) + spec.shape[2:], spec.dtype)
    plan = part.plan
    planned = None if plan.spec_is_observed else dict(fields(unpadded(plan.spec))).get(path)
    is_padded = any(map(_may_pad, part.steps))
    if planned is not None and len(planned.shape) == len(spec.shape) + part.is_batched:
        return Spec(planned.shape[len(planned.shape) - len(spec.shape) :], spec.dtype)
    return Spec((None, *spec.shape[1:]), spec.dtype) if is_padded and spec.shape else spec


def _may_pad(step: Node) -> bool:
    """Whether it makes batches in any other way than by stacking rows as they are."""
    mapping = step.row_mapping
    batches = mapping.kind is Kind.GROUP and step.batch_depth > step.inputs[0].batch_depth
    return batches and mapping.batch_size is None


def _report_unlike(context: Context, part: Part, path: Path, spec: Spec, wanted: Spec) -> bool:
    """`wanted` is from `expect=` if that was given, and else from train."""
    is_expected = context.expect is not None
    whose = "expect=" if is_expected else "train"
    if (sizes := difference(spec.shape, wanted.shape, int(part.is_batched))) is not None:
        code, is_certain = "shape-mismatch", is_expected or not _may_be_resized(spec, wanted)
        problem = f"has {sizes[0]}, where {whose} has {sizes[1]}: rows are {spec} and {wanted}."
        fix = "Make them agree there. Cropping or padding would hide the cause."
    elif spec.dtype != wanted.dtype and (is_expected or _kind(spec) != _kind(wanted)):
        code, is_certain = "dtype-mismatch", is_expected or object in (spec.dtype, wanted.dtype)
        problem = f"is {spec.dtype}, where {whose} has {wanted.dtype}."
        fix = "Convert it there. Is a step such as scaling missing from one side?"
    else:
        return False
    context.report_clash(part, Clash(code, is_certain, path, problem, fix))
    return True


def _kind(spec: Spec) -> str:
    return "i" if spec.dtype.kind in "biu" else spec.dtype.kind


@declare(each_part)
def note_unsure_rows(context: Context, part: Part) -> None:
    if part.may_hold_batches:
        context.report.not_checked.append(
            f"The rows within elements of {part.name}"
            + part.cure(
                ", if those are batches.", feedline=": if those are batches, add unbatch()."
            )
        )


def find_own_batches(parts: list[Part], probe: Probe | None, report: ReportBuilder) -> None:
    """Elements of one size are batches, unless the model or another part takes them for rows."""
    candidates = [
        part for part in parts if not part.is_batched and any(map(is_generator, part.steps))
    ]
    for part in candidates:
        elements = _first(part, _LOOKED_AT)
        sizes = [batch_size_of(element) or 0 for element in elements]
        # Only the last may be shorter.
        if not (sizes and all(sizes) and {*sizes[:-1], max(sizes)} == {sizes[0]} != {1}):
            continue
        others = [other for other in parts if other not in candidates]
        if _axes(elements[0]) not in _axes_of_rows(elements[0], others, probe):
            part.has_own_batches = True
            report.sampled.append(
                f"The elements of {part.name} were taken for batches of {sizes[0]:,} rows. If each "
                "is one row, check it after batch()."
            )
    for part in parts:
        if probe is not None and probe.unusable is None:
            _find_inputs(part, probe, report)


def _find_inputs(part: Part, probe: Probe, report: ReportBuilder) -> None:
    """`(a, b, y)` for `forward(a, b)`: tries each place for the targets, the likeliest first."""
    counts = probe.input_counts()
    elements = _first(part, 1 if part.is_batched else 2) if counts.stop > 2 else []
    is_flat = elements and isinstance(elements[0], tuple) and len(leaves(elements[0][0])) == 1
    size = len(elements[0]) if is_flat else 0
    orders: list[tuple[tuple[int, ...], int | None]] = [((0,), 1)] if 1 in counts else []
    for count in reversed(counts):
        for target in (count, 1, 0) if 1 < count < size else ():
            orders.append((tuple(i for i in range(count + 1) if i != target), target))
    if size > 1 and size in counts and 1 not in counts:
        orders.append((tuple(range(size)), None))
    if orders in ([], [((0,), 1)]):
        return
    with suppress(FeedlineError):
        batch = elements[0] if part.is_batched else stack(elements, frozenset(), part.name)
        trials = [try_batch(probe, _arranged(size, *order, batch), quick=True) for order in orders]
        faults = [(not t.is_taken, any(c.code in FORM_CODES for c in t.clashes)) for t in trials]
        if (order := orders[faults.index(min(faults))]) != ((0,), 1):
            part.arrange = partial(_arranged, size, *order)
            taken = render(part.arrange(tuple(range(size))))
            report.sampled.append(
                f"The fields of {part.name} were taken as inputs and targets in this way: {taken}."
            )


def _arranged(size: int, inputs: tuple[int, ...], target: int | None, element: Any) -> Any:
    if not isinstance(element, tuple) or len(element) != size:
        return element
    given = tuple(element[i] for i in inputs) if len(inputs) > 1 else element[inputs[0]]
    rest = (field for i, field in enumerate(element) if i not in (*inputs, target))
    return (given,) if target is None else (given, element[target], *rest)


def _axes_of_rows(element: Any, others: list[Part], probe: Probe | None) -> list[int]:
    """How many the first input has in one row, by all that is sure of it."""
    declared = [] if probe is None else probe.declared_inputs(inputs_and_targets(element)[0])
    found = [len(spec.shape) - 1 for spec in declared[:1]]
    for part in others:
        for first in _first(part, 1):
            if part.is_batched or batch_size_of(first) is None or part.is_loaded_by_others:
                found.append(_axes(unpadded(first)) - part.is_batched)
    return found


def _axes(element: Any) -> int:
    return len(input_fields(spec_of(element))[0][1].shape)


def _first(part: Part, count: int) -> list[Any]:
    with suppress(OutOfTime, Exception):  # The scan meets the same, and reports it.
        return [] if part.unreadable else first_elements(part.readable(), count)
    return []
