"""`fl.check`, and the loop that runs the checks."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from feedline._adapters.probes.probe import no_side_effects, probe_for
from feedline._checks import amounts, registry, shapes
from feedline._checks.context import Check, Context, Part
from feedline._checks.findings import Report, ReportBuilder
from feedline._checks.foreign import are_inputs_and_targets, as_parts, with_tuples
from feedline._checks.plans import trace_sources
from feedline._checks.reading import Clock
from feedline._checks.scan import Scan
from feedline._core.arguments import flag, whole_number
from feedline._core.emptiness import rows_before_batching
from feedline._core.origin import here, warn
from feedline._core.positions import Endless, length_text
from feedline._core.spec import declared
from feedline._ops.splitting.split import Splits
from feedline.errors import CheckError, PlanError

# Parts that trade rows do so from the second epoch on.
_EPOCHS_TRACED = 3
_FEW_ROWS, _SMALL_SHARE = 1000, 0.1


def check(
    train: Any,
    validation: Any = None,
    test: Any = None,
    *,
    model: Any = None,
    loss: Any = None,
    expect: Any = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    class_weight: Mapping[int, float] | None = None,
    ignore: Iterable[str] = (),
    time_budget: float = 10.0,
    raise_errors: bool = True,
) -> Report:
    """Looks for the mistakes that spoil training, and changes nothing.

    Each part is a dataset, a `tf.data.Dataset`, a `DataLoader`, a `PyDataset`, a generator
    function, or arrays such as `(x, y)`. `check(x, y)` takes inputs and targets as `fit` does.
    What `split` gives may stand for all of its parts. A distributed dataset is checked for all
    ranks.

    `model` is a Keras model, a PyTorch module or a function of the inputs. `loss` is by default
    the Keras model's own, and otherwise takes `(outputs, targets)`. `expect` is an `fl.Spec` for
    each field. `epochs`, `steps_per_epoch` and Keras's `class_weight` are those that training will
    use.

    Reading data stops after `time_budget` seconds, and the report says what was left unchecked.
    Errors raise `CheckError`, unless `raise_errors` is off; other findings are warnings. Findings
    with a code in `ignore` are left out.

    >>> rows = fl.range(100).shuffle(seed=0)
    >>> report = fl.check(rows.skip(20), rows.take(20), raise_errors=False)
    >>> [finding.code for finding in report.findings]
    ['split-leak']
    """
    builder = ReportBuilder(_checked_codes(ignore))
    raise_errors = flag(raise_errors, "raise_errors", "check")
    expect = declared(expect, here("check"))
    epochs, steps_per_epoch = (
        None if value is None else whole_number(value, name, "check")
        for value, name in ((epochs, "epochs"), (steps_per_epoch, "steps_per_epoch"))
    )
    is_number = isinstance(time_budget, (int, float)) and not isinstance(time_budget, bool)
    if not (is_number and time_budget >= 0):
        raise PlanError(f"{here('check')} needs time_budget in seconds, not {time_budget!r}.")
    if loss is not None and model is None:
        raise PlanError(f"{here('check')} can try a loss only on the outputs of a model=.")

    if are_inputs_and_targets(train, validation, model is not None):
        train, validation = (with_tuples(train), with_tuples(validation)), None
    with no_side_effects():
        probe = None if model is None else probe_for(model, loss)
        parts = as_parts(_named_parts(train, validation, test))
        if steps_per_epoch is None and isinstance(parts[0].plan.length, Endless):
            steps_per_epoch = getattr(train, "_feedline_steps", None)
        clock = Clock(time_budget)
        context = Context(parts, probe, expect, epochs, steps_per_epoch, clock, builder)
        report = examine(replace(context, class_weight=class_weight))

    if raise_errors and report.errors:
        raise CheckError("\n\n".join(map(str, report.findings)), report)
    for finding in report.findings:
        if finding.severity == "warning":
            warn(f"[{finding.code}] {finding.message}\n  {finding.fix}")
    return report


def examine(context: Context) -> Report:
    """Runs every check."""
    for part in context.parts:
        part.clock = context.clock
    if not amounts.report_empty_parts(context):
        _run_all(context)
    unread = [text for part in context.parts if (text := _little_read(part))]
    return context.report.build(registry.CODES, f"read {' and '.join(unread)}" if unread else "")


def _little_read(part: Part) -> str:
    """For the headline, so that a glance at it gives no false assurance."""
    rows, total = part.scan.rows, rows_before_batching(part.plan)
    if part.scan.is_whole:
        return ""
    if not rows:
        return f"no row of {part.name}"
    if total is None or part.plan.batch_depth > len(part.plan.inputs) or part.has_own_batches:
        return f"only {length_text(rows, 'rows')} of {part.name}" * (rows < _FEW_ROWS)
    return f"only {rows:,} of {part.name}'s {total:,} rows" * (rows < _SMALL_SHARE * total)


def _run_all(context: Context) -> None:
    # Tracing reads no data, and is done even if the budget allows no reading.
    clock = Clock(max(1.0, 0.3 * context.clock.left))
    epochs = min(context.epochs or _EPOCHS_TRACED, _EPOCHS_TRACED)
    for part in context.parts:
        part.trace = trace_sources(part.plan, epochs, clock)
    found: set[tuple[Check, tuple[Part, ...]]] = set()
    _run(registry.BEFORE_READING, context, found)
    _read_parts(context)
    if not amounts.report_empty_parts(context):
        _run(registry.AFTER_READING, context, found)


def _read_parts(context: Context) -> None:
    parts, clock = context.parts, context.clock
    kinds = dict.fromkeys(
        kind for one in registry.AFTER_READING if one.scope(parts) for kind in one.reads
    )
    clock.allow(0.3)
    shapes.find_own_batches(parts, context.probe, context.report)
    for number, part in enumerate(parts):
        clock.allow(0.7 / (len(parts) - number))
        part.scan = Scan(kinds)
        part.read_into(part.scan, context.report)
    clock.allow(1)


def _run(
    checks: Iterable[Check], context: Context, found: set[tuple[Check, tuple[Part, ...]]]
) -> None:
    """`found` learns which checks have found something, and in which parts."""
    report = context.report
    for scope, group in groupby(checks, key=lambda one: one.scope):
        neighbours = list(group)
        for parts in scope(context.parts):
            earlier = {finding.code for finding in report.findings}
            for one in neighbours:
                is_silenced = not earlier.isdisjoint(one.silences_later_parts) or any(
                    report.has(cause) if isinstance(cause, str) else (cause, parts) in found
                    for cause in one.silenced_by
                )
                if is_silenced and one.if_silenced:
                    report.not_checked.append(one.if_silenced)
                if is_silenced or (one.needs_rows and not all(part.scan.rows for part in parts)):
                    continue
                count = len(report.findings)
                one.run(context, *parts)
                if len(report.findings) > count:
                    found.add((one, parts))


def _named_parts(train: Any, validation: Any, test: Any) -> dict[str, Any]:
    held_out = {"validation": validation, "test": test}
    held_out = {name: data for name, data in held_out.items() if data is not None}
    if not isinstance(train, Splits):
        return {"train": train, **held_out}
    if both := held_out.keys() & train._parts.keys():
        raise PlanError(
            f"{here('check')} got {min(both)} twice: in the split, and as an argument.\n"
            "  Pass the split alone, or its parts one by one."
        )
    parts = {**train._parts, **held_out}
    return {name: parts[name] for name in ("train", "validation", "test") if name in parts}


def _checked_codes(ignore: Iterable[str]) -> frozenset[str]:
    codes = frozenset([ignore] if isinstance(ignore, str) else ignore)
    if unknown := codes - set(registry.CODES):
        raise PlanError(
            f"{here('check')} cannot ignore {min(unknown)!r}.\n"
            f"  The codes are {', '.join(registry.CODES)}."
        )
    return codes
