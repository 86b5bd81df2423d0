"""The checks that run unasked when Keras starts on `to_keras()`: the certain and cheap ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import keras

from feedline._adapters import callers
from feedline._adapters.entry import without_to_keras
from feedline._adapters.keras.feed import Feed
from feedline._adapters.keras.screen import may_clash
from feedline._adapters.loader import Loader
from feedline._adapters.makers import maker_of
from feedline._adapters.probes.probe import no_side_effects, probe_for
from feedline._adapters.probes.trial import try_batch
from feedline._core.emptiness import rows_before_batching
from feedline._core.node import Node, walk
from feedline._core.positions import Endless, Unknown
from feedline._core.row_mapping import Kind
from feedline._core.spec import Spec
from feedline._core.structure import leaves, map_leaves
from feedline._cursor import Positioned
from feedline._ops.splitting.cuts import refuse_leaking_cuts
from feedline._runtime.looking import first_elements
from feedline.errors import PlanError

_KEEP = "Leave out drop_remainder."
_ESCAPE = "To go on without these checks, pass to_keras(check=False)."


class Checks:
    """Those of one result of `to_keras`. They read nothing, unless a model seems not to fit."""

    def __init__(self, feed: Feed, batch: Any) -> None:
        """`batch` is the first one, if that was cheap to read."""
        self._feed, self._batch = feed, batch
        self._passed: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        """Each model that fits, with the loss that it had."""

    def run(self, call: callers.KerasCall, data: Any) -> None:
        given, plan = call.arguments, self._feed.cursor.written
        if call.method != "fit":
            self._refuse_no_end(call.method, "steps", given["steps"])
            for message in (
                _misaligned_rows(plan, given["steps"]) if call.method == "predict" else ()
            ):
                call.warn(message)
        elif given["x"] is not data:  # Only its validation data is ours.
            self._refuse_no_end("Validation", "validation_steps", given["validation_steps"])
        else:
            self._check_fit(call)

    def _check_fit(self, call: callers.KerasCall) -> None:
        steps, validation = call.arguments["steps_per_epoch"], call.arguments["validation_data"]
        if isinstance(validation, (Positioned, Loader)):
            raise without_to_keras("fit", validation)
        held: Checks | None = getattr(validation, "_feedline_checks", None)
        if held is not None:
            refuse_leaking_cuts(self._feed.cursor.written, held._feed.cursor.written)
            held._refuse_no_end(
                "Validation", "validation_steps", call.arguments["validation_steps"]
            )
        self._refuse_no_end("An epoch of fit", "steps_per_epoch", steps)
        self._refuse_too_many_steps(steps)
        self._refuse_clash(call.model, "the training data", training=True)
        if held is not None:
            held._refuse_clash(call.model, "the validation data", training=False)

    def _refuse_no_end(self, what: str, argument: str, steps: int | None) -> None:
        length = self._feed.cursor.written.length
        is_limited = steps or self._feed.steps or _steps_cap()
        if isinstance(length, Endless) and not is_limited:
            _refuse(
                f"{what} would never end: {length.step} makes the data of {self._feed.step} "
                f"endless.\n  Leave out repeat(), since each pass is an epoch already, or pass "
                f"{argument}=."
            )

    def _refuse_too_many_steps(self, steps: int | None) -> None:
        feed = self._feed
        if steps is None or feed.steps is None or steps <= feed.steps:
            return
        hint = ""
        if steps == rows_before_batching(feed.cursor.written):
            hint = f"\n  {steps:,} is the number of rows, and steps are batches."
        _refuse(
            f"fit got steps_per_epoch={steps:,}, and {feed.step} has only {feed.steps:,} batches, "
            f"so every epoch would run out of data.{hint}\n  Leave out steps_per_epoch, and an "
            "epoch is all of the data. For longer epochs, pass it to to_keras in place of fit."
        )

    def _refuse_clash(self, model: Any, part: str, *, training: bool) -> None:
        plan = self._feed.cursor.prepared()[1]
        is_known = model in self._passed and self._passed[model] is model.loss
        if is_known or plan.ragged_fields or not _is_ordinary(model):
            return
        # Elsewhere, Keras builds a model on a batch and in inference mode.
        on_tensorflow = keras.backend.backend() == "tensorflow"
        varies = on_tensorflow and any(None in leaf.shape[1:] for leaf in leaves(plan.spec))
        form = self._batch
        if form is None or (varies and not model.built):
            form = map_leaves(partial(_with_rows, plan), plan.spec)
        if may_clash(model, form, self._batch, training=training and on_tensorflow):
            self._try(model, plan, part)
        self._passed[model] = model.loss

    def _try(self, model: Any, plan: Node, part: str) -> None:
        if model.loss and not (isinstance(plan.spec, tuple) and len(plan.spec) > 1):
            _refuse(
                f"The model's loss needs targets, and {part} from {self._feed.step} has none.\n"
                '  Give (inputs, targets): as_supervised("label") makes them from a dict.'
            )
        with no_side_effects():
            batches = first_elements(plan, 1) if self._batch is None else [self._batch]
            probe = probe_for(model, None)
            if probe.unusable or not batches:
                return
            for clash in try_batch(probe, batches[0], quick=True).clashes:
                if clash.is_certain:
                    maker = maker_of(self._feed.cursor.written, clash.path or ())
                    _refuse(f"{clash.message(part)}\n  It comes from {maker}.\n  {clash.fix}")


def _refuse(message: str) -> NoReturn:
    raise PlanError(f"{message}\n  {_ESCAPE}")


def _with_rows(plan: Node, field: Spec) -> Spec:
    """A model may compute with the size of a batch, which a step would know."""
    size = next(
        (step.settings().get("batch_size") for step in walk(plan) if step.batch_depth), None
    )
    return Spec((field.shape[0] or size, *field.shape[1:]), field.dtype)


def _steps_cap() -> int | None:
    """What `KERAS_MAX_STEPS_PER_EPOCH` sets, in the releases that have it."""
    return getattr(keras.config, "max_steps_per_epoch", lambda: None)()


def _is_ordinary(model: Any) -> bool:
    """Whether a step is known to hand the inputs to the model, and its outputs to the loss."""
    steps = (getattr(model, name) for name in ("train_step", "test_step", "compute_loss"))
    if not all(str(getattr(step, "__module__", "")).startswith("keras.") for step in steps):
        return False
    # Code that must run eagerly cannot be traced.
    return not model.run_eagerly or isinstance(model, (keras.Sequential, keras.Function))


def _misaligned_rows(plan: Node, steps: int | None) -> Iterator[str]:
    """`predict` returns one array, whose rows people pair with their labels by position."""
    if (step := _reordering_step(plan)) is not None:
        yield (
            f"predict follows {step.label}, so its results are not in the order of your rows.\n"
            f"  Predict on a dataset without {step.name}."
        )
    for step in walk(plan):
        size = step.settings().get("batch_size") if step.row_mapping.kind is Kind.GROUP else None
        if size is None:
            continue
        rows, drops = step.inputs[0].length, step.settings().get("drop_remainder")
        if isinstance(rows, Unknown) and drops:
            yield f"predict may miss the last rows: {step.label} drops them.\n  {_KEEP}"
        elif isinstance(rows, int) and rows % size:
            missing = f"predict gives no result for the last {rows % size:,} of {rows:,} rows"
            if drops:
                yield f"{missing}: {step.label} drops them.\n  {_KEEP}"
            elif steps == rows // size > 1:
                yield f"{missing}, given steps={steps}.\n  Leave out steps."


def _reordering_step(node: Node, is_cut: bool = False) -> Node | None:
    """A fixed order that is then cut is a way to split, and `to_numpy` gives its labels."""
    mapping = node.row_mapping
    if mapping.kind is Kind.PERMUTATION and (mapping.by_epoch or not is_cut):
        return node
    if mapping.kind is Kind.GROUP and mapping.by_content:
        return node
    if mapping.keeps_first_epoch and is_cut:
        return None
    is_cut = is_cut or mapping.keeps in ("first", "last")
    return next(filter(None, (_reordering_step(source, is_cut) for source in node.inputs)), None)
