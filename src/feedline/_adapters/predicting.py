"""`fl.predict`: a model's output for every row, beside the fields that identify the rows."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np

from feedline._adapters.conversion import convert_fields, dense_numbers
from feedline._adapters.outputs import (
    Call,
    follows_rows,
    joined_batches,
    joined_outputs,
    output_columns,
    refusing_unfit,
)
from feedline._adapters.probes.fields import forward_signature, with_attention_mask
from feedline._core.arguments import whole_number
from feedline._core.emptiness import empty_error
from feedline._core.node import Node, unit_of, walk
from feedline._core.origin import here, warn
from feedline._core.passes import optimised
from feedline._core.positions import Endless, Positions
from feedline._core.ragged import Ragged
from feedline._core.row_mapping import Kind
from feedline._core.spec import describe, kind_of
from feedline._core.structure import leaves, map_leaves, merge_leaves
from feedline._core.values import is_instance
from feedline._cursor import Cursor, Positioned
from feedline._ops.batch import Batch
from feedline._ops.field_choice import Field, is_field, resolve
from feedline._ops.select import Select
from feedline._ops.subset import Subset
from feedline._ops.windowing.windows import as_windows
from feedline._runtime.looking import whole_epoch
from feedline._runtime.run import Progress, blocks_left
from feedline._storage.progress import Advance, progress_bar
from feedline.errors import PlanError

_BATCH_SIZE = 32
_PREDICTION = "prediction"


def predict(
    model: Any, data: Any, *, keep: Field | Sequence[Field] = (), passes: int = 1
) -> dict[Any, Any]:
    """A dict of columns, in the data's order: the fields in `keep`, and `"prediction"`.

    `model` is a Keras model, a PyTorch module, or a function of a batch of arrays. It gets the
    fields that are not kept, a single one as a bare array, and never the targets that
    `as_supervised` or `windows` made. `keep` may also name a field that an earlier step left out,
    such as an id before `as_supervised`, or a field of a series before `windows`, of which each
    window gives the values over its horizon. Kept bytes that are all printable text become `str`.
    Rows that are not in batches go 32 at a time.

    `passes` averages so many epochs, which differ in their random augmentation. Data that is
    shuffled, repeated or loses rows is a `PlanError`. The dataset's position does not move.

    >>> rows = fl.from_arrays({"id": ["a", "b"], "x": [1, 2]})
    >>> fl.predict(lambda x: 10 * x, rows, keep="id")
    {'id': array(['a', 'b'], dtype=object), 'prediction': array([10, 20])}
    """
    step, passes = here("predict"), whole_number(passes, "passes", "predict")
    plan, first_epoch = _plan_of(data, step)
    names: list[Any] = list(keep) if isinstance(keep, (list, tuple)) else [keep]
    if not all(map(is_field, names)) or _PREDICTION in names:
        raise PlanError(
            f"{step} needs keep= to be a field or a list of fields, none of which is named "
            f"{_PREDICTION!r}, not {keep!r}."
        )
    _refuse_lost_places(plan, step)
    earlier = {name: steps for name in names if (steps := _steps_back_to(plan, name))}
    carried = [name for name in names if name not in earlier]
    _refuse_lost_fields(plan, carried, step)
    if _has_targets(plan) and not carried:
        plan = _without_targets(plan)
    total = passes * plan.length if isinstance(plan.length, int) else 0
    with _caller(model, step) as call, progress_bar("Predicting", total, "batches") as advance:
        one_pass = partial(_one_pass, call, plan, carried, advance, step)
        kept, prediction = one_pass(first_epoch)
        if passes > 1:
            others = map(one_pass, range(first_epoch + 1, first_epoch + passes))
            prediction = _mean(kept, prediction, others, passes, step)
    for name, steps in earlier.items():
        kept[name] = _earlier_column(steps, name, first_epoch)
        if len(leaves(kept[name])[0]) != (rows := len(leaves(prediction)[0])):
            raise PlanError(
                f"{step} made {rows:,} predictions, but {name!r} is in {len(kept[name]):,} rows of "
                f"{steps[-1].label}.\n  Keep that field in the elements."
            )
    return {**{name: _as_text(kept[name]) for name in names}, _PREDICTION: prediction}


def _has_targets(node: Node) -> bool:
    """Whether a built-in step made the elements `(inputs, targets)`, and they still are a tuple."""
    if not isinstance(node.spec, tuple):
        return False
    if (windows := as_windows(node)) is not None and windows.shape.horizon:
        return True
    if node.name == "as_supervised":
        return bool(node.settings()["target"] != "None")
    # A function may change the parts, but zip and enumerate put them into a larger element.
    count = 0 if node.calls_user_code else len(leaves(node.spec))
    return bool(node.inputs) and all(
        _has_targets(source) and count <= len(leaves(source.spec)) for source in node.inputs
    )


def _without_targets(node: Node) -> Node:
    """The same inputs. The targets of a real forecast are not known yet, and so are not read."""
    if (windows := as_windows(node)) is not None:
        return replace(windows, reads_targets=False)
    is_plain = len(node.inputs) == 1 and node.row_mapping.keeps_fields
    return node.with_inputs([_without_targets(node.inputs[0])]) if is_plain else node


def _steps_back_to(plan: Node, name: Field) -> list[Node]:
    """If the elements lack this field, the steps back to the source or function that gave it."""
    if not isinstance(name, str) or _has_field(plan, name):
        return []
    # The field is read in a pass of its own, and a generator may not give the same rows twice.
    if not plan.indexed and any(node.calls_user_code for node in walk(plan) if not node.inputs):
        return []
    steps = [plan]
    found: list[Node] = []
    while _can_follow(steps[-1], plan.indexed) and not (found and steps[-1].calls_user_code):
        steps.append(steps[-1].inputs[0])
        if _has_field(steps[-1], name):
            found = steps.copy()
        elif found:
            break
    return found


def _has_field(node: Node, name: str) -> bool:
    return name in (node.spec if isinstance(node.spec, dict) else getattr(node.spec, "_fields", ()))


def _can_follow(node: Node, by_position: bool) -> bool:
    """Whether it is known which row of its input each of its rows is."""
    mapping = node.row_mapping
    if len(node.inputs) != 1 or (node.calls_user_code and node.batch_depth):
        return False
    if by_position and not node.inputs[0].indexed:
        return False
    if mapping.transforms_rows or node.batch_depth > node.inputs[0].batch_depth:
        return True
    picks = mapping.kind in (Kind.IDENTITY, Kind.SUBSET, Kind.REPEAT)
    return by_position and (picks or mapping.cuts_windows)


def _earlier_column(steps: list[Node], name: Field, epoch: int) -> Any:
    """The field of the last of `steps`, for each row of the first."""
    field: Node = Select(steps[-1], (name,))
    widths = []
    if steps[0].indexed:
        at = Positions.between(0, cast(int, steps[0].length), epoch)
        for node in steps[:-1]:
            count, ((_, at),) = len(at), node.trace(at)
            if (windows := as_windows(node)) is not None:
                shape, rows = windows.shape, at.index.reshape(count, -1)
                if shape.horizon:
                    rows = rows[:, :1] + shape.target_offset + np.arange(shape.horizon)
                at = at.moved(rows.reshape(-1))
                widths.append(rows.shape[1])
        field, epoch = Subset(field, at.index), int(at.epochs[0])
    column = whole_epoch(optimised(field), epoch)[name]
    return map_leaves(lambda c: c.reshape(-1, *widths, *c.shape[1:]), column) if widths else column


def _as_text(column: Any) -> Any:
    """TFRecord files hold text as bytes, which would reach a CSV file as b'...'."""
    if isinstance(column, np.ndarray) and set(map(type, column.flat[:1])) == {bytes}:
        with suppress(UnicodeDecodeError, AttributeError):
            texts = [value.decode() for value in column.flat]
            if all(map(str.isprintable, texts)):
                return np.array(texts, object).reshape(column.shape)
    return column


def _plan_of(data: Any, step: str) -> tuple[Node, int]:
    """In batches, and the epoch that comes next."""
    cursor = data._cursor if isinstance(data, Positioned) else getattr(data, "_feedline_cursor", 0)
    if not isinstance(cursor, Cursor):
        raise PlanError(
            f"{step} needs a model and then a dataset, but got {type(data).__name__} for the "
            "data.\n  Pass fl.from_arrays(x) or fl.from_table(frame)."
        )
    plan = cursor.prepared()[0]
    if plan.length == 0:
        raise empty_error(plan)
    return plan if plan.batch_depth else Batch(plan, _BATCH_SIZE, False), cursor.next_epoch


def _refuse_lost_places(plan: Node, step: str) -> None:
    for node in walk(plan):
        mapping, fault, cure = node.row_mapping, None, "Predict on the dataset from before it."
        if mapping.kind is Kind.PERMUTATION or (mapping.makes_epochs and mapping.by_epoch):
            fault = "puts the rows in a random order"
        elif mapping.repeats_passes or isinstance(node.length, Endless):
            fault, cure = "repeats the rows", "To average several draws, pass passes= instead."
        elif node.world is not None and node.world.size > 1:
            fault, cure = "gives this rank only its share", "Give each rank a shard(...) instead."
        elif mapping.kind is Kind.GROUP and mapping.by_content and node.batch_depth:
            fault, cure = "reorders the rows by length", "Use padded_batch instead."
        elif _drops_rows(node):
            fault, cure = f"leaves out the last {unit_of(node.inputs[0])}", "Remove drop_remainder."
        if fault is not None:
            raise PlanError(
                f"{step} gives one prediction for each row, in order, but {node.label} {fault}.\n"
                f"  {cure}"
            )


def _refuse_lost_fields(plan: Node, names: list[Field], step: str) -> None:
    for name in (n for n in names if isinstance(n, str) and not _has_field(plan, n)):
        tables = [node for node in walk(plan) if node.inputs or not node.spec_is_observed]
        known = {key: 0 for node in tables if isinstance(node.spec, dict) for key in node.spec}
        if known:
            resolve(name, known, f"keep= of {step}")
            raise PlanError(
                f"keep= of {step} finds no field {name!r} in the elements, and cannot follow the "
                "rows back to it through a join of datasets, a stream or a function of batches.\n"
                "  Keep the field in the elements, or leave it out only after those steps."
            )


def _drops_rows(node: Node) -> bool:
    settings = node.settings() if node.row_mapping.kind is Kind.GROUP else {}
    if not settings.get("drop_remainder"):
        return False
    rows = node.inputs[0].length
    return not isinstance(rows, int) or rows % settings["batch_size"] > 0


def _one_pass(
    call: Call, plan: Node, names: list[Field], advance: Advance, step: str, epoch: int
) -> tuple[dict[Any, Any], Any]:
    """The kept fields and the predictions of one epoch."""
    pieces, outputs, sizes = [], [], []
    progress, is_supervised = Progress(plan, epoch), _has_targets(plan)
    with closing(blocks_left(optimised(plan), progress)) as blocks:
        for batch in chain.from_iterable(blocks):
            keys = [resolve(name, batch, f"keep= of {step}") for name in names]
            kept = {name: batch[key] for name, key in zip(names, keys, strict=True)}
            inputs = batch[0] if is_supervised else _without(batch, keys, step)
            sizes.append(len(leaves((kept, inputs))[0]))
            try:
                output = call(inputs)
            except Exception as error:
                error.add_note(
                    f"{step} gave the model {describe(inputs):.300}. It gets every field that is "
                    "not in keep=."
                )
                raise
            pieces.append(kept)
            with refusing_unfit(step):
                outputs.append(output_columns(output, sizes[-1]))
            advance(1)
    for label, cause in progress.skips.first_causes.items():
        raise PlanError(
            f"{step} gives one prediction for each row, but {label} skipped "
            f"{progress.skips.counts[label]:,}. The first: {cause}\n"
            "  Mend those rows, or leave them out with subset or filter."
        )
    if not pieces:
        raise empty_error(plan)
    with refusing_unfit(step):
        prediction = joined_outputs(outputs, sizes, partial(follows_rows, call, inputs, sizes[-1]))
    return merge_leaves(lambda _, columns: joined_batches(columns), pieces), prediction


def _without(batch: Any, keys: list[Any], step: str) -> Any:
    if not isinstance(batch, (dict, tuple)):
        return batch
    pairs = batch.items() if isinstance(batch, dict) else enumerate(batch)
    rest = {key: value for key, value in pairs if key not in keys}
    if not rest:
        raise PlanError(f"{step} keeps every field, so none is left for the model.")
    values = tuple(rest.values())
    return values[0] if len(rest) == 1 else rest if isinstance(batch, dict) else values


def _mean(kept: Any, first: Any, others: Iterator[tuple[Any, Any]], passes: int, step: str) -> Any:
    if any(isinstance(leaf, Ragged) or kind_of(leaf.dtype) != "f" for leaf in leaves(first)):
        raise PlanError(
            f"{step} averages the passes, but the model gives {describe(first)}.\n"
            "  Return scores as floats of one shape, and take the classes from their average."
        )
    sums, differs = map_leaves(lambda leaf: leaf.astype(np.float64), first), False
    for again, prediction in others:
        for name in kept:
            if not all(map(_are_equal, leaves(kept[name]), leaves(again[name]))):
                raise PlanError(
                    f"{step} averages each row's passes, but {name!r} differs between them.\n"
                    "  Give the rows in the same order each time, and keep no augmented field."
                )
        if describe(prediction) != describe(first):
            raise PlanError(
                f"{step} got {describe(first)} from one pass, and {describe(prediction)} from "
                "another.\n  Give the same rows in each epoch."
            )
        differs = differs or not all(map(_are_equal, leaves(first), leaves(prediction)))
        sums = merge_leaves(lambda _, pair: np.add(*pair), [sums, prediction])
    if not differs:
        warn(
            f"{step} got the same predictions from all {passes} passes.\n"
            "  Add augment or random_map to the data, after any cache."
        )
    return merge_leaves(lambda _, pair: (pair[0] / passes).astype(pair[1].dtype), [sums, first])


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Ragged):
        return _are_equal(one.offsets, other.offsets) and _are_equal(one.values, other.values)
    return np.array_equal(one, other, equal_nan=one.dtype.kind in "fcmM")


@contextmanager
def _caller(model: Any, step: str) -> Iterator[Call]:
    """Gives the function from a batch of arrays to the model's output, as in evaluation."""
    if hasattr(model, "predict_on_batch"):
        yield partial(_call_keras, model, step)
    elif is_instance(model, "torch.nn", "Module"):
        modes = [(module, module.training) for module in model.modules()]
        try:
            yield partial(_call_torch, model.eval(), step)
        finally:
            for module, was_training in modes:
                module.training = was_training
    elif callable(model):
        yield model
    else:
        raise PlanError(
            f"{step} needs a Keras model, a PyTorch module or a function, but got "
            f"{type(model).__name__}.\n  Pass the method that predicts, such as model.predict."
        )


def _call_keras(model: Any, step: str, inputs: Any) -> Any:
    output = model.predict_on_batch(convert_fields(dense_numbers, step, inputs))
    return tuple(output) if isinstance(output, list) else output


def _call_torch(model: Any, step: str, inputs: Any) -> Any:
    import torch

    from feedline._adapters.torch.tensors import on_device

    held = next(chain(model.parameters(), model.buffers()), torch.empty(0))
    tensors = convert_fields(partial(on_device, held.device), step, inputs)
    tensors = with_attention_mask(model, tensors)
    with torch.no_grad():
        if isinstance(tensors, dict) and _takes(model, **tensors):
            return model(**tensors)
        is_spread = isinstance(tensors, tuple) and _takes(model, *tensors)
        return _spread(model, tensors) if is_spread else model(tensors)


def _spread(model: Any, tensors: tuple[Any, ...]) -> Any:
    """forward(inputs, hidden=None) wants the tuple, and forward(past, future=None) its parts."""
    if _takes(model, tensors):
        with suppress(Exception):  # A tuple in a tensor's place fails. The reverse may not.
            return model(tensors)
    return model(*tensors)


def _takes(model: Any, /, *args: Any, **kwargs: Any) -> bool:
    try:
        forward_signature(model).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True
