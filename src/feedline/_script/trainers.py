"""Lets the trainers of Lightning and transformers reach a first step without their side effects."""

import inspect
from importlib import import_module
from typing import Any

from feedline._script.stop import protect_files, stop_unchecked, wrap
from feedline._script.torch_loop import held_out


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
