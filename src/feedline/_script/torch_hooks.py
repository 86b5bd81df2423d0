"""Follows a PyTorch script from a loader's batch to its first `backward`, and stops it there.

The trainers of Lightning and transformers get there without their side effects.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from importlib import import_module
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from feedline._adapters.probes.clash import quoted
from feedline._adapters.probes.probe import no_side_effects, probe_for
from feedline._adapters.probes.trial import try_batch
from feedline._checks.context import Part
from feedline._checks.foreign import as_parts
from feedline._core.chainable import Chainable
from feedline._core.positions import Endless
from feedline._core.values import own
from feedline._cursor import Cursor
from feedline._dataset import Dataset
from feedline._runtime.looking import first_elements
from feedline._script.hooks import (
    Job,
    check_and_stop,
    is_checking,
    note_line,
    protect_files,
    script_line,
    script_variables,
    stop_at,
    stop_unchecked,
    wrap,
)
from feedline._script.recording import Batch, Call, Recorder
from feedline._script.torch_step import Prepared, Unclear, data_alone, is_loss, step_behind

_HELD_OUT = {
    "validation": re.compile(r"(?<![a-z])(e?val(id(ation)?)?|dev)(loader|data|dl|(?![a-z]))"),
    "test": re.compile(r"(?<![a-z])test"),
}
_FAILURES = ("shape-mismatch", "dtype-mismatch", "model-failed")
held_out: dict[str, Callable[[], Any]] = {}
"""A trainer's hook puts here how to get its loaders. A plain loop's are found by their names."""


def _on_failure(call: Call, error: Exception) -> None:
    """A model or a loss that fails is what the check is for. Other errors the script may expect."""
    is_step = call.has_weights or is_loss(call) or (call.is_learnt and len(call.operands) > 1)
    is_fault = not isinstance(error, (torch.OutOfMemoryError, TypeError))
    # Without a loader, the script may be trying its model on made-up inputs.
    is_step = is_step and (_recorder.has_loader or is_loss(call))
    if is_step and is_fault and torch.is_grad_enabled() and not is_checking():
        failure = f"The first training step fails at {call.line}.\n  {quoted(error)}"
        _stop(call.operands[0].batch, call, failure)


_recorder = Recorder(_on_failure)


def watch_torch(_: Any) -> None:
    _recorder.__enter__()
    wrap(torch.nn.Module, "__call__", _call_module)
    wrap(torch, "from_numpy", lambda original, a: _recorder.run(original, original, (a,), {}))
    wrap(torch.autograd, "backward", _backward)
    register_optimizer_step_pre_hook(_step)
    for kind in (DataLoader, TensorDataset):
        wrap(kind, "__init__", note_line)
    wrap(DataLoader, "__iter__", _iterate_loader)
    wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", _next_batch)
    wrap(Cursor, "iterate", _iterate_dataset)
    protect_files(torch, "save", 1, "f", writes=True)
    protect_files(torch, "load", 0, "f", writes=False)


def _call_module(original: Any, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    def call(*given: Any, **named: Any) -> Any:
        return original(module, *given, **named)

    # On several ranks, Lightning passes its whole `training_step` off as the module's `forward`.
    is_step = hasattr(module, "training_step") and "forward" in vars(module)
    if is_step or isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return call(*arguments, **keywords)
    return _recorder.run(call, module, arguments, keywords)


def _iterate_loader(original: Any, loader: Any) -> Any:
    iterator = original(loader)
    iterator._feedline_loader = loader
    return iterator


def _next_batch(original: Any, iterator: Any) -> Any:
    batch = original(iterator)
    if hasattr(iterator, "_feedline_loader"):
        _recorder.add_batch(iterator._feedline_loader, batch)
    return batch


def _iterate_dataset(original: Any, cursor: Cursor, *arguments: Any) -> Iterator[Any]:
    dataset = Dataset(cursor.written)
    with closing(original(cursor, *arguments)) as elements:
        for element in elements:
            if cursor.written.batch_depth:
                _recorder.add_batch(dataset, element)
            yield element


def _backward(original: Any, tensors: Any, *arguments: Any, **keywords: Any) -> Any:
    if is_checking():
        return original(tensors, *arguments, **keywords)
    _recorder.is_paused = True
    tensor = tensors if isinstance(tensors, torch.Tensor) else tensors[0]
    if getattr(tensor, "grad_fn", True) is None:
        stop_at(
            "degenerate-loss",
            f"The loss at {script_line()} has no gradient for any weight.",
            "Compute it from the model's output without argmax, a comparison, detach, item, NumPy "
            "or no_grad, and leave some weights unfrozen. Setting its requires_grad hides this.",
            # A loop may make up such a loss for a batch that has nothing to learn from.
            is_certain=not tensor.requires_grad or tensor in _recorder.values,
        )
    loss = _recorder.values.get(tensor)
    _stop(_recorder.latest if loss is None else loss.batch, loss and loss.call)


def _step(optimizer: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    """For gradients that came another way. A closure has its `backward` still to come."""
    if not (any(map(callable, (*arguments[1:], *keywords.values()))) or is_checking()):
        _stop(_recorder.latest, None)


def _stop(batch: Batch | None, last: Call | None, failure: str | None = None) -> NoReturn:
    _recorder.is_paused = True
    if batch is not None and batch.loader is not None:
        check_and_stop(lambda: _job(batch, last, failure))
    job = Job([], failure=failure)
    if not _try_first_batch(last, job, "they come from no DataLoader"):
        stop_unchecked("trains on tensors that came from no DataLoader")
    job.report.not_checked.append("The data.")
    check_and_stop(lambda: job)


def _try_first_batch(last: Call | None, job: Job, reason: str) -> bool:
    """For a step that cannot be done to other batches. Says whether it could be tried."""
    if last is None:
        return False
    try:
        with no_side_effects():
            step, batch = step_behind(last), last.operands[0].batch
            rows = own(step.prepare(batch).of_fields(batch.arrays))
            trial = try_batch(probe_for(step.model, step.loss), rows)
    except Exception:
        return False
    # Where the script's own step got through, a failure is that of the trial.
    fails = any(clash.code in _FAILURES for clash in trial.clashes)
    if not trial.is_taken or (fails and job.failure is None):
        return False
    for clash in trial.clashes:
        message = f"{clash.message('the first batch')}\n  The model comes from {step.line}."
        job.report.add(clash.code, clash.is_certain, message, clash.fix)
    job.report.not_checked.append(f"The model on other batches: {reason}.")
    job.caveat = "tried the model on the first batch alone"
    return True


def _job(batch: Batch, last: Call | None, failure: str | None) -> Job:
    parts = as_parts(_loaders(batch.loader))
    job = Job(parts, failure=failure)
    # The loop itself decides when an endless loader's epoch is over.
    job.steps_per_epoch = sys.maxsize if isinstance(parts[0].plan.length, Endless) else None
    job.validation_steps = sys.maxsize
    if len(parts) == 1:
        job.report.not_checked.append("Leaks: no loader for validation or test was found.")
    if isinstance(getattr(batch.loader, "sampler", None), DistributedSampler):
        job.report.not_checked.append("The rows that the loaders give to other ranks.")
    try:
        if last is None:
            raise Unclear("the batch could not be followed to the loss")
        step = step_behind(last)
        if failure is None:
            step.try_on_other_size(batch)
    except Unclear as unclear:
        if not _try_first_batch(last, job, str(unclear)):
            job.report.not_checked.append(f"The model and the loss: {unclear}.")
        if not batch.arrays:
            return job
        step, job.may_mask = data_alone(batch, last, script_line()), True
    job.probe = None if step.model is None else probe_for(step.model, step.loss)
    job.model_line, job.parts = step.line, []
    for part in parts:
        prepared = replace(part, plan=Prepared(part.plan, step.prepare(batch), origin=step.line))
        if part.is_train or _can_be_prepared(part, prepared):
            job.parts.append(prepared)
        else:
            job.report.not_checked.append(f"{part.name}: its batches are not like those of train.")
    return job


def _loaders(train: Any) -> dict[str, Any]:
    validation = held_out.get("validation", lambda: None)()
    validation = _loader_named("validation") if validation is None else validation
    test = _loader_named("test")
    # A trainer is often given the `test_loader` to validate on, and may have wrapped it.
    if _rows_of(test) is _rows_of(validation):
        test = None
    found = {"train": train, "validation": validation, "test": test}
    return {name: loader for name, loader in found.items() if loader is not None}


def _rows_of(loader: Any) -> Any:
    return loader.dataset if isinstance(loader, DataLoader) else loader


def _can_be_prepared(part: Part, prepared: Part) -> bool:
    """A part without labels cannot. One that cannot be read at all stays, and is reported."""
    with suppress(Exception):
        first_elements(prepared.plan, 1)
        return True
    with suppress(Exception):
        first_elements(part.plan, 1)
        return False
    return True


def _loader_named(part: str) -> Any:
    """The nearest whose name says that it is that part: `val_loader`, or `loaders["test"]`."""
    found: list[Any] = []
    for name, value in script_variables():
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
        if _HELD_OUT[part].search(words) and "train" not in words:
            # Fabric wraps a loader in an object of its own.
            found += filter(_is_loader, [value, getattr(value, "__dict__", {}).get("_dataloader")])
    return min(found, key=lambda loader: isinstance(loader, Chainable), default=None)


def _is_loader(value: Any) -> bool:
    if isinstance(value, Chainable):
        return bool(value._plan.batch_depth)
    return isinstance(value, DataLoader) or "_feedline_cursor" in getattr(value, "__dict__", ())


def watch_lightning(module: Any) -> None:
    package = module.__name__.removesuffix(".trainer.trainer")

    def fit(original: Any, trainer: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # Loggers make folders and start remote runs, and callbacks write checkpoints.
        trainer.loggers = [import_module(f"{package}.loggers.logger").DummyLogger()]
        trainer.callbacks, trainer.num_sanity_val_steps = [], 0
        held_out["validation"] = lambda: _validation_of(trainer)
        call = inspect.signature(original).bind(trainer, *arguments, **keywords)
        call.arguments.pop("ckpt_path", None)  # A finished run would take no step.
        return original(*call.args, **call.kwargs)

    wrap(module.Trainer, "fit", fit)


def _validation_of(trainer: Any) -> Any:
    if not trainer.enable_validation:
        return None
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    loaders = trainer.val_dataloaders
    if isinstance(loaders, (dict, list, tuple)):
        return next(iter(loaders.values() if isinstance(loaders, dict) else loaders), None)
    return loaders


def watch_pretrained(module: Any) -> None:
    protect_files(module.PreTrainedModel, "save_pretrained", 1, "save_directory", writes=True)


def watch_transformers(module: Any) -> None:
    wrap(module.Trainer, "train", _train)


def _train(_: Any, trainer: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Its own `train` would first call the callbacks, which start remote runs."""
    if (validation := trainer.eval_dataset) is not None:
        name = next(iter(validation)) if isinstance(validation, dict) else None
        held_out["validation"] = lambda: trainer.get_eval_dataloader(name)
    for batch in trainer.get_train_dataloader():
        with trainer.compute_loss_context_manager():
            loss = trainer.compute_loss(trainer.model.train(), trainer._prepare_inputs(batch))
        loss.backward()
    stop_unchecked("has a Trainer whose train_dataset gives no batch")
