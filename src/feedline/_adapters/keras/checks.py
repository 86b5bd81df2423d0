"""The checks that run unasked when Keras starts on `to_keras()`: the certain and cheap ones.

Running a model takes seconds, on JAX even a small one. So it is first traced, which Keras does next
anyway, and which builds what Keras would build. A suspicion from that only leads to a real trial.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import keras
import numpy as np

from feedline._adapters import callers
from feedline._adapters.entry import Loader, batch_settings, without_to_keras
from feedline._adapters.keras.feed import Feed
from feedline._adapters.probes.clash import difference, maker_of
from feedline._adapters.probes.keras import kind_of, layers_in
from feedline._adapters.probes.probe import (
    LossKind,
    no_side_effects,
    probe_for,
    torch_random_state_kept,
)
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

_GRAPHS = (keras.Sequential, keras.Function)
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
            if call.method == "predict":
                for message in _misaligned_rows(plan, given["steps"]):
                    call.warn(message)
        elif given["x"] is not data:  # Only its validation data is ours.
            self._refuse_no_end("Validation", "validation_steps", given["validation_steps"])
        else:
            self._check_fit(call.model, given)

    def _check_fit(self, model: Any, given: dict[str, Any]) -> None:
        steps, validation = given["steps_per_epoch"], given["validation_data"]
        if isinstance(validation, (Positioned, Loader)):
            raise without_to_keras("fit", validation)
        held: Checks | None = getattr(validation, "_feedline_checks", None)
        if held is not None:
            refuse_leaking_cuts(self._feed.cursor.written, held._feed.cursor.written)
            held._refuse_no_end("Validation", "validation_steps", given["validation_steps"])
        self._refuse_no_end("An epoch of fit", "steps_per_epoch", steps)
        self._refuse_too_many_steps(steps)
        self._refuse_clash(model, "the training data", training=True)
        if held is not None:
            held._refuse_clash(model, "the validation data", training=False)

    def _refuse_no_end(self, what: str, argument: str, steps: int | None) -> None:
        length = self._feed.cursor.written.length
        # What `KERAS_MAX_STEPS_PER_EPOCH` sets, in the releases that have it.
        most = getattr(keras.config, "max_steps_per_epoch", lambda: None)()
        if isinstance(length, Endless) and not (steps or self._feed.steps or most):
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
    size = batch_settings(plan).get("batch_size")
    return Spec((field.shape[0] or size, *field.shape[1:]), field.dtype)


def _is_ordinary(model: Any) -> bool:
    """Whether a step is known to hand the inputs to the model, and its outputs to the loss."""
    steps = (getattr(model, name) for name in ("train_step", "test_step", "compute_loss"))
    # Code that must run eagerly cannot be traced.
    is_traceable = not model.run_eagerly or isinstance(model, _GRAPHS)
    return is_traceable and all(map(callers.is_keras_own, steps))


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


class _Traced(keras.Operation):
    """`compute_output_spec` of any function. It computes nothing, and changes no variable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name="feedline_trace")
        self._function = function

    def call(self, *tensors: Any) -> Any:
        return self._function(*tensors)


def may_clash(model: Any, form: Any, batch: Any, *, training: bool) -> bool:
    """`form` has the shapes and dtypes that Keras will trace with. `batch` may be None."""
    strategy = getattr(model, "_distribute_strategy", None)
    try:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(map_leaves(_symbolic, form))
        with (
            nullcontext() if strategy is None else strategy.scope(),
            # Where PyTorch cannot trace a layer, Keras runs it.
            torch_random_state_kept() if model.built else nullcontext(),
        ):
            outputs = _outputs(model, x, training)
        if model.loss:
            _Traced(_loss_of(model)).compute_output_spec(x, y, outputs, weights)
    except Exception:
        return True
    inputs, targets, _ = keras.utils.unpack_x_y_sample_weight(batch)
    with suppress(Exception):  # A structure that only Keras itself can pair up.
        if _has_unknown_ids(model, inputs) or any(map(_is_softmax_of_one, model.layers[-1:])):
            return True
        # A weight of 0, or a mask, may hide a label that is no class.
        is_masked = weights is not None or any(map(_makes_masks, layers_in(model)))
        labels = None if is_masked else targets
        return any(_is_accepted_wrongly(*head) for head in _heads(model, outputs, y, labels))
    return False


def _loss_of(model: Any) -> Any:
    """On a model of its own. Were the real one built, `fit` would skip a draw of PyTorch's."""
    holder = keras.Model(name="feedline_trace")
    holder.output_names = getattr(model, "output_names", None)
    holder.compile(optimizer=None, loss=model.loss, jit_compile=False)
    return holder.compute_loss


def _symbolic(field: Any) -> Any:
    return keras.KerasTensor(field.shape, "string" if field.dtype == object else field.dtype.name)


def _outputs(model: Any, x: Any, training: bool) -> Any:
    """A graph of layers knows its outputs, which saves tracing a large one."""

    def resized(tensors: Any, rows: int | None) -> Any:
        return keras.tree.map_structure(
            lambda tensor: keras.KerasTensor((rows, *tensor.shape[1:]), tensor.dtype), tensors
        )

    with suppress(Exception):
        graph = model
        if isinstance(model, keras.Sequential):
            graph = keras.Function(model.inputs[0], model.outputs[0], name="feedline_trace")
        if isinstance(graph, keras.Function):
            outputs = graph.compute_output_spec(resized(x, None))
            return resized(outputs, keras.tree.flatten(x)[0].shape[0])
    return _Traced(partial(model, training=training)).compute_output_spec(x)


def _has_unknown_ids(model: Any, inputs: Any) -> bool:
    first = next(layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer))
    is_lookup = isinstance(model, _GRAPHS) and isinstance(first, keras.layers.Embedding)
    return is_lookup and isinstance(inputs, np.ndarray) and bool(inputs.max() >= first.input_dim)


def _makes_masks(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)


def _is_softmax_of_one(layer: Any) -> bool:
    is_softmax = getattr(layer, "activation", None) is keras.activations.softmax
    return is_softmax and getattr(layer, "units", None) == 1


def _heads(model: Any, outputs: Any, targets: Any, labels: Any) -> Iterator[tuple[Any, ...]]:
    """Each output with its loss, its targets and, where known, their values and its last layer."""
    count = len(keras.tree.flatten(outputs))

    def listed(parts: Any) -> list[Any]:
        if isinstance(parts, dict):
            names = sorted(outputs) if isinstance(outputs, dict) else model.output_names
            return [parts.get(name) for name in names]
        flat: list[Any] = keras.tree.flatten(parts)
        return flat * count if len(flat) == 1 else flat

    known = getattr(model, "outputs", ()) if isinstance(model, _GRAPHS) else ()
    lasts = [output._keras_history.operation for output in known]
    return zip(*map(listed, (outputs, model.loss, targets, labels, lasts or None)), strict=True)


def _is_accepted_wrongly(output: Any, loss: Any, target: Any, labels: Any, last: Any) -> bool:
    if loss is None:
        return False
    loss = keras.losses.get(loss)
    owner, kind = loss if hasattr(loss, "__name__") else type(loss), kind_of(loss)
    has, wanted = tuple(target.shape[1:]), tuple(output.shape[1:])
    lacks_last_axis = (*has, 1) == wanted or (*wanted, 1) == has
    if not callers.is_keras_own(owner):
        # Keras aligns that axis for a function, but not for a class.
        return lacks_last_axis and isinstance(loss, keras.Loss)
    config = loss.get_config() if isinstance(loss, keras.Loss) else {}
    gives_logits = type(last) is keras.layers.Dense and last.activation is keras.activations.linear
    is_categorical = kind in (LossKind.CLASSES, LossKind.DISTRIBUTION)
    if is_categorical and (wanted[-1] == 1 or (gives_logits and not config.get("from_logits"))):
        return True
    if kind is LossKind.CLASSES:
        classes, ignored = output.shape[config.get("axis", -1)], config.get("ignore_class")
        return labels is not None and bool(((labels >= classes) & (labels != ignored)).any())
    # Scaling or resizing may leave a value a little above 1.
    if kind is LossKind.BINARY and labels is not None and labels.max() >= 2:
        return True
    is_ctc = owner.__name__.lower() == "ctc"
    return difference(has, wanted) is not None and not (lacks_last_axis or is_ctc)
