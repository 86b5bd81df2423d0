"""Keeps a loader in step with Lightning, Fabric and Accelerate.

They are written for `DataLoader`, and have no hook for another loader. So the loader finds the
object that is calling it, and reads from it what it needs. It changes nothing there.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from types import FrameType
from typing import Any

from feedline._adapters.callers import caller, module_of
from feedline._adapters.ranks import Elements
from feedline._core.world import World
from feedline._cursor import Cursor
from feedline._runtime.run import Progress

_TRAINER = ("lightning.pytorch.", "pytorch_lightning.")
FABRIC = ("lightning.fabric.", "lightning_fabric.")
_NO_SAMPLER = "pass use_distributed_sampler=False"

Sharding = tuple[World, str, str]
"""The ranks, the call that was asked to shard a loader among them, and how to tell it not to."""


def _of_trainer(*modules: str) -> tuple[str, ...]:
    return tuple(package + module for package in _TRAINER for module in modules)


def _sampler_world(strategy: Any) -> World:
    """The data-parallel ranks, which under tensor parallelism are fewer than the processes."""
    numbers = getattr(strategy, "distributed_sampler_kwargs", None)
    return World(numbers["rank"], numbers["num_replicas"]) if numbers else World(0, 1)


def sharding_asked_by(frame: FrameType) -> Sharding | None:
    """What `frame` wants, if it is a framework that asks whether it has a `DataLoader` to shard."""
    module, function = module_of(frame), frame.f_code.co_name
    if (module, function) == ("accelerate.accelerator", "_prepare_one"):
        accelerator = frame.f_locals["self"]
        world = World(accelerator.process_index, accelerator.num_processes)
        if getattr(accelerator, "parallelism_config", None) is None:
            return world, "Accelerate's prepare", "leave the loader out of prepare"
    elif module.startswith(FABRIC) and (setup := caller(FABRIC, "setup_dataloaders")):
        if setup.f_locals["use_distributed_sampler"]:
            world = _sampler_world(setup.f_locals["self"].strategy)
            return world, "Fabric", f"{_NO_SAMPLER} to setup_dataloaders"
    elif module.startswith(_TRAINER) and function == "_prepare_dataloader":
        trainer = frame.f_locals["self"].trainer
        # Evaluating every row on every rank is slow, but right.
        if frame.f_locals["mode"] == "train" and (
            trainer._accelerator_connector.use_distributed_sampler
        ):
            return _sampler_world(trainer.strategy), "Lightning", f"{_NO_SAMPLER} to Trainer"
    return None


def _start_of(cursor: Cursor, epoch: int) -> Progress:
    """A position that was loaded for that epoch is kept."""
    start = cursor.upcoming()[1]
    return start if start.epoch == epoch else Progress(start.plan, epoch)


class LightningFit:
    """One epoch of `Trainer.fit`: where the loader starts, and what training has had of it."""

    def __init__(self, cursor: Cursor, loop: Any, fetcher: Any) -> None:
        self._cursor, self._status = cursor, loop.trainer.state
        self._steps, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.current
        self._fetches_batches = hasattr(fetcher, "batches")
        """False where `training_step` takes the iterator itself."""
        steps, start = self._steps.current, cursor.upcoming()[1]
        is_over = self._steps.is_last_batch and steps.processed == steps.ready
        is_resumed = loop.restarting and steps.ready and not is_over
        epoch = epochs.processed + (is_over and epochs.started > epochs.processed)
        if not (is_resumed and (start.epoch or start.position)):
            start = _start_of(cursor, epoch)
        self._has_cycled, self._iterations = start.epoch > epoch, 0
        self._places = deque([(-1, start)], maxlen=4)
        """The latest steps, each with where the loader stands after it."""
        self._moves = cursor.moves
        self.announced_at: int | None = None
        """The cursor's `moves` when Lightning announced the epoch, before its hooks ran."""
        cursor.received = self.received

    def batches(self, next_epoch: Callable[[], Elements], fetcher: Any) -> Iterator[Any]:
        """The first iteration, and each one by which `max_size_cycle` goes round again."""
        self._iterations += 1
        if self._has_cycled and self._iterations == 1:
            return  # Lightning ends an epoch once each loader has ended, and does not save which.
        if self._iterations == 1 and self.announced_at not in (None, self._cursor.moves):
            self._places[0] = -1, self._cursor.upcoming()[1]  # A hook has called `set_epoch`.
        last = self._places[-1][1]
        if self._iterations == 1 + self._has_cycled:
            self._cursor.go_to(last)  # Validation may have read the dataset in the meantime.
        else:
            self._cursor.go_to(Progress(last.plan, last.epoch + 1))
        with closing(next_epoch()) as batches:
            for batch in batches:
                step = fetcher.fetched or self._steps.current.processed
                self._places.append((step, self._cursor.place()))
                self._moves = self._cursor.moves
                yield batch
        if self._has_cycled and self._places[-1][1] is last:  # It was saved at the end of a round.
            yield from self.batches(next_epoch, fetcher)

    def received(self) -> Progress | None:
        """Without a length, Lightning holds back one batch to see the end coming."""
        is_fitting = self._status.status == "running" and self._status.fn == "fit"
        if not is_fitting and self._moves != self._cursor.moves:
            return None
        done = self._steps.current.processed
        trained = (at for step, at in reversed(self._places) if step < done)
        return next(trained, self._places[0][1]) if self._fetches_batches else self._places[-1][1]


class LightningLoops:
    """Chooses the epoch for each iteration that one of `Trainer`'s loops starts."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._fit: LightningFit | None = None
        self._announced_at: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    def announce_epoch(self) -> None:
        """Fabric counts from 0 even after a state was loaded, and `Trainer` may be too late."""
        self._announced_at = self._cursor.moves
        if self._fit is not None:
            self._fit.announced_at = self._announced_at

    def batches(self, frame: FrameType, next_epoch: Callable[[], Elements]) -> Iterator[Any]:
        if not module_of(frame).startswith(_of_trainer("utilities.combined_loader")):
            return next_epoch()
        running = caller(_of_trainer("loops."), "setup_data", "run")
        fetching = caller(_of_trainer("loops.fetchers"))
        if running is None or fetching is None:
            return next_epoch()
        trainer, fetcher = running.f_locals["self"].trainer, fetching.f_locals["self"]
        goes_round = fetching.f_code.co_name == "__next__" and frame.f_code.co_name == "__next__"
        if trainer.training:
            if self._fit is None or not goes_round:
                self._fit = LightningFit(self._cursor, trainer.fit_loop, fetcher)
                if running.f_code.co_name == "run":
                    self._fit.announced_at = self._announced_at
            return self._fit.batches(next_epoch, fetcher)
        # Every rank leaves an evaluation at the same batch, so none is an epoch ahead.
        in_fit = trainer.state.fn == "fit" and not goes_round
        epoch = trainer.current_epoch if in_fit else self._cursor.next_epoch
        self._cursor.go_to(_start_of(self._cursor, epoch))
        return next_epoch()
