"""Cuts a recorded training step into what prepares a batch, the model, and the loss."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from feedline._adapters.probes.fields import targets_path
from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, mapped
from feedline._core.cached import cached_property
from feedline._core.positions import Positions
from feedline._core.spec import spec_of
from feedline._core.structure import Path, fields, leaves
from feedline._core.values import is_instance, own
from feedline._runtime.looking import observed_spec, sample
from feedline._script.recording import Batch, Call, Replay, Value, calls_behind

_SQUASHING = ("sigmoid", "softmax")
_LOSS_NAMES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")


class Unclear(Exception):
    """The step has no one model and loss that can be tried alone. Its text says why."""


@dataclass
class Step:
    """A model and a loss as `fl.check` takes them, and the values that make up their rows."""

    rows: Any
    model: Any
    loss: Any
    line: str

    def prepare(self, batch: Batch) -> "Preparation":
        sources = _fields_behind(leaves(self.rows))
        devices = {s.place: getattr(batch.arrays[s.place], "device", None) for s in sources}
        return Preparation(Replay(sources, self.rows), devices)

    def try_on_other_size(self, batch: Batch) -> None:
        """A tensor that the loop made for this batch, such as noise, fits no other."""
        chosen = list(range(batch.rows - 1 if batch.rows > 2 else 3))
        try:
            other = {
                path: array[[row % batch.rows for row in chosen]]
                for path, array in batch.arrays.items()
                if array.ndim
            }
            with torch.no_grad():
                self._run(self.prepare(batch).of_fields(other))
        except Exception as error:
            reason = "is made for one batch size, or needs training mode or autocast"
            raise Unclear(f"the step at {self.line} {reason}") from error

    def _run(self, rows: Any) -> None:
        inputs = rows if isinstance(rows, dict) else rows[0]
        arguments = inputs if isinstance(inputs, tuple) else (inputs,)
        model = self.model.eval()
        outputs = model(**inputs) if isinstance(inputs, dict) else model(*arguments)
        if isinstance(self.loss, list):
            for loss, output, target in zip(self.loss, outputs, rows[1], strict=True):
                loss(output, target)
        elif self.loss is not None:
            self.loss(outputs, rows[1])


@dataclass
class Preparation:
    """Does to a batch what the loop did to its first, before the model and the loss got it."""

    replay: Replay
    devices: dict[Path, Any]
    """Where the loader put each field that is used. A NumPy array stays one."""

    def of_fields(self, arrays: dict[Path, Any]) -> Any:
        return self.replay(
            *(
                torch.as_tensor(arrays[path], device=device)
                if isinstance(device, torch.device)
                else arrays[path]
                for path, device in self.devices.items()
            )
        )

    def __call__(self, element: Any, _: int = 0) -> Any:
        with torch.no_grad():
            return own(self.of_fields(dict(fields(element))))


@dataclass(frozen=True, eq=False, repr=False)
class Prepared(RowByRow):
    """The batches of a loader, as the model and the loss get them."""

    preparation: Preparation

    name = "step"
    spec_is_observed = True

    @property
    def label(self) -> str:
        return f"the training step at {self.origin}"

    @cached_property
    def spec(self) -> Any:
        return observed_spec(self, [spec_of(element) for element in sample(self)])

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return mapped(block, self.preparation)


def step_behind(last: Call) -> Step:
    """`last` gave the loss, or has failed."""
    calls = [*calls_behind(last.operands), last]
    models = [call for call in calls if call.has_weights]
    if not models:
        raise Unclear("no model was seen to take the batch")
    line, rows = models[0].line, last.operands[0].batch.rows
    losses = [call for call in calls if is_loss(call)]
    # A model that is given its labels computes its own loss, as those of transformers do.
    if not losses and len(models) == 1 and targets_path(named := _named_inputs(models[0])):
        return Step(named, models[0].function, None, line)
    if last.has_weights and not last.results:
        last.results.append(Value(last.operands[0].batch, (rows,), 0, last))
        inputs, model = _model_of(last.results[0], rows)
        return Step((inputs,), model, None, line)
    if losses and all(_stands_alone(call, rows) for call in losses):
        outputs, targets = zip(*(call.given[0][:2] for call in losses), strict=True)
        loss: Any = list(map(_loss_of, losses))
        if len(losses) == 1:
            (outputs,), (targets,), (loss,) = outputs, targets, loss
    else:
        outputs, targets, loss = _own_loss(calls, models[-1], rows)
    inputs, model = _model_of(outputs, rows)
    return Step((inputs, targets), model, loss, line)


def data_alone(batch: Batch, last: Call | None, line: str) -> Step:
    """The fields that the step uses. A loader may give labels that a GAN, say, never looks at."""
    if last is None:
        used, targets = [Value(batch, (), path) for path in batch.arrays], []
    else:
        losses = filter(is_loss, [*calls_behind(last.operands), last])
        used = _fields_behind(last.operands)
        targets = _fields_behind([v for call in losses for v in call.operands if not v.is_learnt])
    inputs = [value for value in used if value not in targets]
    if len(inputs) == len(targets) == 1:
        return Step((*inputs, *targets), None, None, line)
    return Step((used[0] if len(used) == 1 else tuple(used),), None, None, line)


def _fields_behind(values: list[Value], given: Sequence[Value] = ()) -> list[Value]:
    """Those of the batch from which `values` are computed, besides `given`."""
    used = [*values, *(value for call in calls_behind(values, given) for value in call.operands)]
    return list(dict.fromkeys(v for v in used if v.call is None and v not in given))


def is_loss(call: Call) -> bool:
    function, arguments = call.function, call.given[0]
    is_known = isinstance(function, torch.nn.modules.loss._Loss) or (
        getattr(function, "__module__", "").startswith("torch")
        and getattr(function, "__name__", "").endswith(_LOSS_NAMES)
    )
    return is_known and bool(arguments) and getattr(arguments[0], "is_learnt", False)


def _stands_alone(loss: Call, rows: int) -> bool:
    """Whether it takes an output and a target for each row, and nothing weighs its results."""
    pair = loss.given[0][:2]
    return (
        list(pair) == loss.operands
        and len(pair) == 2
        and not pair[1].is_learnt
        and all(value.shape[:1] == (rows,) for value in pair)
        and all(not value.shape for value in loss.results)
    )


def _loss_of(call: Call) -> Any:
    (_, _, *more), keywords = call.given
    if isinstance(call.function, torch.nn.Module):
        return call.function
    if more:
        names = list(inspect.signature(call.function).parameters)[2:]
        keywords = dict(zip(names, more, strict=False)) | keywords
    return partial(call.function, **keywords)


def _own_loss(calls: list[Call], model: Call, rows: int) -> tuple[Any, Any, Any]:
    """All that happens to the model's output is then the loss."""
    later = [call for call in calls if call.number > model.number and call.is_learnt]
    activation = _activation_after(model, later, rows)
    later = [call for call in later if call not in activation]
    outputs = [v for call in later for v in call.operands if v.is_learnt and v.call not in later]
    outputs, targets = list(dict.fromkeys(outputs)), _data_of(later, rows)
    # A mask that is made from the targets belongs to the loss.
    targets = [t for t in targets if not _fields_behind(targets, [t])][:1] or targets
    if len(targets) != 1 or not all(value.shape[:1] == (rows,) for value in outputs):
        raise Unclear(f"the loss at {calls[-1].line} does not compare an output with one target")
    last = calls[-1]
    replay = Replay([*outputs, *targets], Value(targets[0].batch, (), 0, last))

    def loss(output: Any, target: Any) -> Any:
        return replay(*leaves(output), target)

    loss.__name__ = f"the loss at {last.line}"
    return outputs[0] if len(outputs) == 1 else tuple(outputs), targets[0], loss


def _activation_after(model: Call, later: list[Call], rows: int) -> list[Call]:
    """The calls up to the last sigmoid or softmax that the whole of the model's output passes.

    They count as the model's, since the bounds of an output show a fault that a loss's do not.
    """
    chain, end = [model], 1
    while len(users := [call for call in later if {*call.operands} & {*chain[-1].results}]) == 1:
        (call,) = users
        if len(call.operands) > 1 or not call.results:
            break
        chain.append(call)
        name = getattr(call.function, "__name__", type(call.function).__name__)
        if name.lower().rstrip("_") in _SQUASHING and call.results[0].shape[:1] == (rows,):
            end = len(chain)
    return chain[1:end]


def _data_of(calls: Iterable[Call], rows: int) -> list[Value]:
    """What these calls take from the batch, at the last point where it had a row for each row."""
    found, waiting = [], [v for call in calls for v in call.operands if not v.is_learnt]
    while waiting:
        value = waiting.pop(0)
        if value.call is None or value.shape[:1] == (rows,):
            found.append(value)
        else:
            waiting[:0] = value.call.operands
    return list(dict.fromkeys(found))


def _model_of(outputs: Any, rows: int) -> tuple[Any, Any]:
    """The model's inputs, and the user's own module if nothing else stands between the two."""
    calls = [call for call in calls_behind(leaves(outputs)) if call.is_learnt]
    inputs, first = _data_of(calls, rows), calls[0]
    is_module = isinstance(first.function, torch.nn.Module)
    if is_module and first.given[1] and list((named := _named_inputs(first)).values()) == inputs:
        return named, Replay(named, outputs)
    is_whole = len(calls) == 1 and first.gave_one_tensor and first.results == [outputs]
    is_plain = is_module and not is_instance(first.function, "keras", "Layer")
    if is_whole and is_plain and first.given == (tuple(inputs), {}):
        model = first.function
    else:
        model = Replay(inputs, outputs)
    return inputs[0] if len(inputs) == 1 else tuple(inputs), model


def _named_inputs(call: Call) -> dict[str, Value]:
    try:
        names = inspect.signature(call.function.forward).parameters
    except (AttributeError, ValueError):  # It is a function, or TorchScript.
        return {}
    given = dict(zip(names, call.given[0], strict=False)) | call.given[1]
    return {name: v for name, v in given.items() if isinstance(v, Value) and v.shape}
