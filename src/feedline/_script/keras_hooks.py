"""Takes the data and the model from Keras's `fit`, and stops other loops of TensorFlow and JAX."""

import inspect
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from feedline._adapters.probes.fields import input_fields
from feedline._adapters.probes.probe import probe_for
from feedline._checks.context import Part
from feedline._checks.foreign import as_parts, generator_plan, named_arrays, with_tuples
from feedline._core.node import Node
from feedline._core.positions import Endless
from feedline._core.structure import field_name, fields, leaves, map_leaves
from feedline._core.values import is_instance, own
from feedline._dataset import Dataset
from feedline._script.hooks import (
    Job,
    check_and_stop,
    function_called,
    is_checking,
    note_line,
    protect_files,
    script_line,
    stop_at,
    stop_unchecked,
    wrap,
)
from feedline.errors import PlanError

_DEFAULT_BATCH_SIZE = 32
_STEPS = ("steps_per_epoch", "validation_steps")
# The checks look at the first few elements several times, and read the rest once.
_REPLAYED = 8


def watch_keras(keras: Any) -> None:
    wrap(keras.Model, "fit", _fit)
    # Keras treats a model differently if its own `__init__` or `compile` is another function,
    # so this is that of the backend's trainer.
    wrap(keras.Model.__bases__[0], "__init__", note_line)
    for name in ("save", "save_weights", "load_weights"):
        protect_files(keras.Model, name, 1, "filepath", writes=name != "load_weights")
    for module in (keras.saving, keras.models):
        protect_files(module, "save_model", 1, "filepath", writes=True)
        protect_files(module, "load_model", 0, "filepath", writes=False)


def _fit(original: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    call = inspect.signature(original).bind(model, *arguments, **keywords)
    call.apply_defaults()
    given = call.arguments
    splits = given["validation_split"] and given["validation_data"] is None
    needs_arrays = splits or given["y"] is not None or given["sample_weight"] is not None
    if not model.compiled or (needs_arrays and not _are_arrays(given["x"])):
        return original(model, *arguments, **keywords)  # Keras refuses these at once, and says why.
    for name in _STEPS:
        if isinstance(given[name], float):
            message = f"{name}={given[name]} of fit at {script_line()} is a float, which fails."
            stop_at("runs-out-of-data", message, "Divide with //.")
    check_and_stop(lambda: _job(model, given))


def _job(model: Any, given: dict[str, Any]) -> Job:
    x, epochs = given["x"], max(1, given["epochs"] - given["initial_epoch"])
    steps, validation_steps = (_steps(given[n]) for n in _STEPS)
    size, title = given["batch_size"], f"of fit at {script_line()}"
    data = {"train": x, "validation": given["validation_data"]}
    held_title = f"the validation_data {title}"
    if _are_arrays(x):
        rows = _rows(x, given["y"], given["sample_weight"])
        plan = _arrays(rows, f"the arrays {title}")
        if given["validation_split"] and data["validation"] is None:
            count = len(Dataset(plan))
            border = math.floor(count * (1 - given["validation_split"]))
            plan = named_arrays(_sliced(rows, 0, border), plan.label)
            data["validation"] = _sliced(rows, border, count)
            held_title = f"the validation_split {title}"
        data["train"] = _in_batches("train", plan, size, steps, given["shuffle"])
    if isinstance(data["validation"], (tuple, list)):
        plan = _arrays(_rows(*data["validation"]), held_title)
        size = given["validation_batch_size"] or size
        data["validation"] = _in_batches("validation", plan, size, validation_steps, False)
    most = {
        "train": steps and steps * epochs,
        "validation": validation_steps and validation_steps * epochs,
    }
    parts = as_parts(
        {name: _prepared(name, one, most[name]) for name, one in data.items() if one is not None}
    )
    if isinstance(parts[0].plan.length, Endless):
        steps = steps or getattr(x, "_feedline_steps", None)
    job = Job(parts, probe_for(model, None), epochs=epochs, steps_per_epoch=steps)
    job.validation_steps = validation_steps or getattr(data["validation"], "_feedline_steps", None)
    job.class_weight, job.model_line = given["class_weight"], getattr(model, "_feedline_line", None)
    for part in parts:
        _take_for_batches(part, model, job)
    return job


def _steps(value: Any) -> int | None:
    return None if value is None or value <= 0 else int(value)


def _are_arrays(x: Any) -> bool:
    first = leaves(with_tuples(x))[0]
    return isinstance(first, list) or hasattr(first, "shape")


def _rows(x: Any, y: Any = None, weights: Any = None) -> Any:
    def on_host(array: Any) -> Any:
        return array.detach().cpu() if is_instance(array, "torch", "Tensor") else array

    members = (x,) if y is None else (x, y) if weights is None else (x, y, weights)
    return map_leaves(on_host, with_tuples(members))


def _arrays(rows: Any, title: str) -> Node:
    counts = [len(array) if isinstance(array, list) else array.shape[0] for array in leaves(rows)]
    if len(set(counts)) > 1:
        stop_at(
            "shape-mismatch",
            f"There are {' and '.join(f'{count:,}' for count in counts)} rows in {title}.",
            "Rows go along the first axis. Is one array transposed, or was only one filtered?",
        )
    try:
        return named_arrays(rows, title)
    except PlanError:
        for path, array in fields(rows):
            if (found := _objects_in(array)) is not None:
                stop_at(
                    "dtype-mismatch",
                    f"In {title}, {field_name(path)} holds {found}, which Keras cannot convert.",
                    'Encode text, pad rows to one length, and convert it with astype("float32").',
                )
        raise


def _objects_in(array: Any) -> str | None:
    if is_instance(array, "pandas", "DataFrame"):
        others = array.select_dtypes(exclude=["number", "bool"]).dtypes
        return next((f"the {kind} column {name!r}" for name, kind in others.items()), None)
    return "Python objects" if str(getattr(array, "dtype", "")) == "object" else None


def _sliced(rows: Any, start: int, stop: int) -> Any:
    return map_leaves(lambda array: getattr(array, "iloc", array)[start:stop], rows)


def _in_batches(name: str, plan: Node, size: int | None, steps: int | None, shuffles: Any) -> Part:
    rows = Dataset(plan).shuffle(seed=0) if shuffles else Dataset(plan)
    # Given steps and no batch size, Keras divides the rows among the steps.
    size = size or (math.ceil(len(rows) / steps) if steps else 0) or _DEFAULT_BATCH_SIZE
    return Part(name, rows.batch(size)._plan, library="plain")


def _prepared(name: str, data: Any, most: int | None) -> Any:
    """A generator may be used up here, since the script ends."""
    if is_instance(data, "keras.utils", "PyDataset"):
        if not hasattr(data, "_feedline_cursor"):
            data.on_epoch_begin()  # Many shuffle there.
        return data
    if not isinstance(data, Iterator):
        return data
    rest, first = islice(data, most), list[Any]()

    def read() -> Iterator[Any]:
        yield from first[:]
        for element in rest:
            if len(first) < _REPLAYED:
                first.append(own(with_tuples(element)))
            yield element

    function = getattr(data, "__name__", type(data).__name__)
    plan = generator_plan(read, function, getattr(data, "gi_code", None), depth=1)
    return Part(name, plan, library="plain", is_one_shot=True)


def _take_for_batches(part: Part, model: Any, job: Job) -> None:
    """`fit` takes each element of tf.data for a batch, whether or not it is one."""
    if part.library != "tf" or part.plan.batch_depth or part.plan.spec_is_observed:
        return
    declared = getattr(model, "inputs", None) or []
    shape = input_fields(part.plan.spec)[0][1].shape
    is_row = bool(declared) and shape == tuple(declared[0].shape[1:]) and shape[-1:] != (1,)
    if is_row or any(not spec.shape for spec in leaves(part.plan.spec)):
        message = f"{part.name} gives single rows, from {part.plan.label}, and fit takes batches."
        job.report.add("shape-mismatch", True, message, "End that chain with .batch(32).")
    else:
        plans: Any = (part.plan, part.one_pass)
        part.plan, part.one_pass = (plan and replace(plan, depth=1) for plan in plans)


def watch_tensorflow(tf: Any) -> None:
    wrap(tf.GradientTape, "gradient", _stop_at_gradients)
    wrap(tf.compat.v1.train.Optimizer, "compute_gradients", _stop_at_gradients)
    wrap(sys.modules["tensorflow.python.data.ops.dataset_ops"].DatasetV2, "__init__", _note_call)


def watch_jax(jax: Any) -> None:
    def stop_when_called(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        gradient = original(*arguments, **keywords)
        return lambda *given, **named: _stop_at_gradients(gradient, *given, **named)

    wrap(jax, "grad", stop_when_called)
    wrap(jax, "value_and_grad", stop_when_called)


def _stop_at_gradients(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if not is_checking():
        stop_unchecked("takes gradients in a loop that feedline check does not know")
    return original(*arguments, **keywords)


def _note_call(original: Any, dataset: Any, /, *arguments: Any, **keywords: Any) -> None:
    """One call of the script's, such as `image_dataset_from_directory`, may make many steps."""
    original(dataset, *arguments, **keywords)
    called = function_called().removesuffix("V2")
    vars(dataset).update(_feedline_line=script_line(), _feedline_call=called)
