"""`shape-mismatch` and `dtype-mismatch` without a model."""

from contextlib import suppress
from typing import Any

from feedline._checks.clock import OutOfTime
from feedline._checks.part import Part
from feedline._checks.ranks import unpadded
from feedline._checks.report import Ledger
from feedline._checks.roles import input_fields, targets_path
from feedline._core.bases import RowByRow
from feedline._core.node import Node, unit_of, walk
from feedline._core.spec import Spec
from feedline._core.structure import Path, field_name, fields, render
from feedline._ops.combining.zip import Zip
from feedline.errors import FeedlineError

Shape = tuple[int | None, ...]


def maker_of(part: Part, path: Path) -> str:
    """The step that gave a field its shape and dtype."""
    node = part.plan
    with suppress(OutOfTime, FeedlineError):
        while node.inputs:
            if (
                isinstance(node, Zip)
                and path
                and not isinstance(node.parts[path[0]], (tuple, dict))
            ):
                node, path = node.parts[path[0]], path[1:]
                continue
            if _changes(part, node, path):
                break
            node = node.inputs[0]
    return node.label


def _changes(part: Part, node: Node, path: Path) -> bool:
    if not isinstance(node, RowByRow) and unit_of(node) == unit_of(node.inputs[0]):
        return node.calls_user_code and not node.row_mapping.by_content
    after, before = (_specs(part.readable(n)).get(path) for n in (node, node.inputs[0]))
    if after is None or before is None:
        return True
    return (after.shape[node.batch_depth :], after.dtype) != (
        before.shape[node.inputs[0].batch_depth :],
        before.dtype,
    )


def _specs(plan: Node) -> dict[Path, Spec]:
    return dict(fields(unpadded(plan.spec)))


def difference(found: Shape, wanted: Shape, first_axis: int = 0) -> tuple[str, str] | None:
    """How two shapes differ, as what the one has and what the other has."""
    if len(found) != len(wanted):
        return f"{len(found) + first_axis} axes", f"{len(wanted) + first_axis}"
    for axis, (ours, theirs) in enumerate(zip(found, wanted, strict=True), first_axis):
        if None not in (ours, theirs) and ours != theirs:
            return f"size {ours:,} on axis {axis}", f"{theirs:,}"
    return None


def check_expected(part: Part, expect: Any, ledger: Ledger) -> None:
    """`expect` may describe a row or a batch."""
    ours, wanted = dict(fields(part.scan.spec)), dict(fields(expect))
    if ours.keys() != wanted.keys():
        message = (
            f"{part.name} has rows of {render(part.scan.spec)}, and expect= is {render(expect)}."
        )
        return ledger.add("shape-mismatch", True, message, "Give both the same fields.")
    of_batches = all(len(wanted[path].shape) == len(spec.shape) + 1 for path, spec in ours.items())
    for path, spec in ours.items():
        row = Spec(wanted[path].shape[of_batches:], wanted[path].dtype)
        if _report_unlike(part, path, spec, row, "expect=", ledger, is_certain=True):
            return
    ledger.cover(part.scan.is_whole, f"shape-mismatch: {part.name} fits expect=.")


def check_alike(train: Part, held: Part, ledger: Ledger) -> None:
    ours, theirs = train.scan.spec, held.scan.spec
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
        return ledger.add("shape-mismatch", True, message, "Give both parts the same steps.")
    for path in (path for path in found if path in wanted):
        spec, other = _loosened(held, path, found[path]), _loosened(train, path, wanted[path])
        spec, other = _without_batch_axis(held, spec, train, other)
        # Images and sequences may be evaluated at another size, but not with other channels.
        certain = len(spec.shape) != len(other.shape) or spec.shape[-1:] != other.shape[-1:]
        if _report_unlike(held, path, spec, other, "train", ledger, is_certain=certain):
            return
    ledger.cover(
        train.scan.is_whole and held.scan.is_whole, f"shape-mismatch: {held.name} is like train."
    )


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
    planned = None if part.plan.spec_is_observed else _specs(part.plan).get(path)
    is_padded = any(node.name.startswith(("padded", "bucket")) for node in walk(part.plan))
    if planned is not None and len(planned.shape) == len(spec.shape) + part.is_batched:
        return Spec(planned.shape[len(planned.shape) - len(spec.shape) :], spec.dtype)
    return Spec((None, *spec.shape[1:]), spec.dtype) if is_padded and spec.shape else spec


def _report_unlike(
    part: Part,
    path: Path,
    spec: Spec,
    wanted: Spec,
    whose: str,
    ledger: Ledger,
    *,
    is_certain: bool,
) -> bool:
    field = f"In {part.name}, {field_name(path)}"
    if (sizes := difference(spec.shape, wanted.shape, int(part.is_batched))) is not None:
        message = (
            f"{field} has {sizes[0]}, where {whose} has {sizes[1]}: rows are {spec} and {wanted}."
        )
        code, fix = (
            "shape-mismatch",
            "Make them agree there. Cropping or padding would hide the cause.",
        )
    elif spec.dtype != wanted.dtype and (whose == "expect=" or _kind(spec) != _kind(wanted)):
        message = f"{field} is {spec.dtype}, where {whose} has {wanted.dtype}."
        code, fix = (
            "dtype-mismatch",
            "Convert it there. Is a step such as scaling missing from one side?",
        )
        is_certain = whose == "expect=" or object in (spec.dtype, wanted.dtype)
    else:
        return False
    ledger.add(code, is_certain, f"{message}\n  It comes from {maker_of(part, path)}.", fix)
    return True


def _kind(spec: Spec) -> str:
    return "i" if spec.dtype.kind in "biu" else spec.dtype.kind
