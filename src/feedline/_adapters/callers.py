"""Finds out why a framework is calling, where none of its hooks says so.

This is all the code of the adapters that looks at a caller's frame. It depends on private names in
Keras, PyTorch, Lightning, Fabric and Accelerate, reads what it needs from them, and changes nothing
there. "Its caller" below is whoever called the adapter's method that asks.
"""

import sys
import warnings
from types import FrameType
from typing import Any, NamedTuple

from feedline._core.world import World
from feedline.errors import FeedlineWarning, printable

FABRIC = ("lightning.fabric.", "lightning_fabric.")
_TRAINER = ("lightning.pytorch.", "pytorch_lightning.")
REBUILD_LOADERS = ("accelerate.", *FABRIC, *_TRAINER)
_KERAS_LOOPS = ("fit", "evaluate", "predict")
_NO_SAMPLER = "pass use_distributed_sampler=False"


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _nearest(modules: str | tuple[str, ...], *functions: str) -> FrameType | None:
    """The nearest call of one of `functions`, or of any, in a module whose name begins so."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_wanted = not functions or frame.f_code.co_name in functions
        if is_wanted and _module_of(frame).startswith(modules):
            return frame
        frame = frame.f_back
    return None


def called_within(modules: str | tuple[str, ...]) -> bool:
    """Whether any call in progress is in a module whose name begins so."""
    return _nearest(modules) is not None


def is_keras_own(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("keras.")


def called_from(modules: str | tuple[str, ...]) -> bool:
    """Whether its caller is in a module whose name begins so."""
    return _module_of(sys._getframe(2)).startswith(modules)


class KerasCall(NamedTuple):
    """A call of `fit`, `evaluate` or `predict` that is looking at what data it was given."""

    method: str
    model: Any
    arguments: dict[str, Any]
    caller: FrameType

    def warn(self, message: str) -> None:
        """At the user's line, which lies beyond those of Keras and its libraries."""
        shown = self.caller.f_globals.setdefault("__warningregistry__", {})
        place = self.caller.f_code.co_filename, self.caller.f_lineno, _module_of(self.caller)
        warnings.warn_explicit(printable(message), FeedlineWarning, *place, shown)


def keras_call() -> KerasCall | None:
    """The call that its caller works for, if that is Keras asking whether data is an array.

    Keras asks that of all data before anything else, by looking for `__array__`.
    """
    if not _module_of(sys._getframe(2)).startswith("keras.src.trainers.data_adapters."):
        return None
    running = _nearest("keras.src.backend.", *_KERAS_LOOPS)
    if running is None or _nearest("keras.src.trainers.data_adapters", "get_data_adapter") is None:
        return None
    arguments, caller = dict(running.f_locals), running
    while caller.f_back is not None and _module_of(caller).startswith("keras."):
        caller = caller.f_back
    return KerasCall(running.f_code.co_name, arguments["self"], arguments, caller)


def keras_is_building() -> bool:
    """Whether Keras only wants a batch's shapes.

    A peek usually shows by stopping after one batch. When one step takes all of a tiny dataset,
    nothing in Keras's calls tells it from an epoch, and only the name of the caller is left.
    """
    return _nearest("keras.", "_symbolic_build", "_maybe_symbolic_build") is not None


def keras_is_reading() -> bool:
    """Whether Keras is reading an epoch's batches, perhaps through a user's own `PyDataset`."""
    return called_within("keras.src.trainers.") and not keras_is_building()


def keras_is_evaluating() -> bool:
    return _nearest("keras.", "evaluate", "predict") is not None


def keras_is_in_batch_hook() -> bool:
    return _nearest("keras.", "on_train_batch_begin", "on_train_batch_end") is not None


def keras_steps_one_by_one() -> bool:
    """Whether Keras's own loop is asking, and takes one batch in Python for each step."""
    running = _nearest("keras.src.backend.", *_KERAS_LOOPS)
    if running is None or not _module_of(sys._getframe(2)).endswith("trainers.epoch_iterator"):
        return False
    model = running.f_locals["self"]
    makers = (getattr(model, f"make_{kind}_function") for kind in ("train", "test", "predict"))
    return all(map(is_keras_own, makers)) and model.steps_per_execution == 1


def keras_fits_with_ddp() -> bool:
    """Whether `fit` on PyTorch is reading, for a model that several ranks train together."""
    running = _nearest("keras.src.backend.torch.", *_KERAS_LOOPS)
    if running is None or running.f_code.co_name != "fit" or keras_is_building():
        return False
    return getattr(running.f_locals["self"], "ddp_model", None) is not None


def data_loader_stacks() -> bool:
    """Whether its caller works for a `DataLoader` that will stack what it gets in a new axis."""
    frame = sys._getframe(2)
    if _module_of(frame) != "torch.utils.data._utils.fetch":
        return False
    default = sys.modules["torch.utils.data"].default_collate
    return bool(frame.f_locals.get("auto_collation")) and frame.f_locals["collate_fn"] is default


class Sharding(NamedTuple):
    """A framework's wish to share a loader among ranks."""

    world: World
    sharder: str
    """The call that was asked to shard it."""
    escape: str
    """How to tell that call not to."""


def sharding_wanted() -> Sharding | None:
    """What its caller wants, if that is a framework that looks for a `DataLoader` to shard."""
    frame = sys._getframe(2)
    module, function = _module_of(frame), frame.f_code.co_name
    if (module, function) == ("accelerate.accelerator", "_prepare_one"):
        accelerator = frame.f_locals["self"]
        world = World(accelerator.process_index, accelerator.num_processes)
        if getattr(accelerator, "parallelism_config", None) is None:
            return Sharding(world, "Accelerate's prepare", "leave the loader out of prepare")
    elif module.startswith(FABRIC) and (setup := _nearest(FABRIC, "setup_dataloaders")):
        if setup.f_locals["use_distributed_sampler"]:
            world = _sampler_world(setup.f_locals["self"].strategy)
            return Sharding(world, "Fabric", f"{_NO_SAMPLER} to setup_dataloaders")
    elif module.startswith(_TRAINER) and function == "_prepare_dataloader":
        trainer = frame.f_locals["self"].trainer
        is_training = frame.f_locals["mode"] == "train"
        # Evaluating every row on every rank is slow, but right.
        if is_training and trainer._accelerator_connector.use_distributed_sampler:
            world = _sampler_world(trainer.strategy)
            return Sharding(world, "Lightning", f"{_NO_SAMPLER} to Trainer")
    return None


def _sampler_world(strategy: Any) -> World:
    """The data-parallel ranks, which under tensor parallelism are fewer than the processes."""
    numbers = getattr(strategy, "distributed_sampler_kwargs", None)
    return World(numbers["rank"], numbers["num_replicas"]) if numbers else World(0, 1)


class LightningLoop(NamedTuple):
    """The loop of a Lightning `Trainer` that is starting an iteration of a loader."""

    trainer: Any
    fetcher: Any
    is_running: bool
    """False while the loop only sets up its data."""
    goes_round: bool
    """Whether `max_size_cycle` is starting the loader again within an epoch."""


def lightning_loop() -> LightningLoop | None:
    """The loop that its caller works for, if that is Lightning's `CombinedLoader`."""
    frame = sys._getframe(2)
    if not _module_of(frame).startswith(_in_trainer("utilities.combined_loader")):
        return None
    running = _nearest(_in_trainer("loops."), "setup_data", "run")
    fetching = _nearest(_in_trainer("loops.fetchers"))
    if running is None or fetching is None:
        return None
    trainer, fetcher = running.f_locals["self"].trainer, fetching.f_locals["self"]
    goes_round = fetching.f_code.co_name == frame.f_code.co_name == "__next__"
    return LightningLoop(trainer, fetcher, running.f_code.co_name == "run", goes_round)


def _in_trainer(module: str) -> tuple[str, ...]:
    return tuple(package + module for package in _TRAINER)
