"""The loader that `to_torch` returns, and how it keeps in step with Lightning's loops."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch

from feedline._adapters import callers
from feedline._adapters.conversion import Converted, Finish, by_element, convert_fields
from feedline._adapters.entry import (
    Loader,
    batch_settings,
    next_epoch,
    one_ahead,
    refuse_copies_in_workers,
)
from feedline._adapters.ranks import Elements, Exchange, expect_own_rows
from feedline._adapters.torch.resident import ResidentRows
from feedline._adapters.torch.tensors import Arrival, CudaCopier, as_tensor, on_device, sent
from feedline._core.node import Node
from feedline._core.origin import warn
from feedline._core.row_mapping import Kind
from feedline._cursor import Cursor, Positioned
from feedline._runtime.run import Progress
from feedline.errors import PlanError


class TorchLoader(Loader, torch.utils.data.IterableDataset):
    """What `to_torch` returns. It has the parts of a `DataLoader` that training loops use."""

    batch_sampler = None

    def __init__(self, dataset: Positioned, device: Any, resident: bool, step: str) -> None:
        super().__init__(dataset, step)
        self._lightning = _LightningLoops(self._cursor)
        self.sampler = _Sampler(dataset, self._lightning)
        settings = batch_settings(dataset._plan)
        self.batch_size: int | None = settings.get("batch_size")
        self.drop_last: bool = settings.get("drop_remainder", False)
        if self.batch_size is not None and (world := dataset._plan.world) is not None:
            self.batch_size = -(-self.batch_size // world.size)
        rows = _rows_of(dataset._plan)
        # Fabric's wrapper takes over a loader's attributes, and not those of its class.
        self.__dict__.update(
            dataset=None if rows is None else type(dataset)(rows),
            set_epoch=self.set_epoch,
            state_dict=self.state_dict,
            load_state_dict=self.load_state_dict,
        )
        self._device = _checked_device(device, step)
        self._own_rows: Exchange | None = None
        self._resident = ResidentRows(self._cursor.prepared()[1], step) if resident else None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this, when a framework looks for a `DataLoader` to shard.

        Fabric takes nothing else. Other frameworks would rebuild a `DataLoader` from its parts.
        """
        if (sharding := callers.sharding_wanted()) is not None:
            self._own_rows = expect_own_rows(self._cursor.written, self._step, *sharding)
        is_fabric = callers.called_from(("lightning.fabric.fabric", "lightning_fabric.fabric"))
        return torch.utils.data.DataLoader if is_fabric else type(self)

    @property
    def dataset(self) -> Any:
        """The rows before batching, over all ranks, as a dataset that moves nothing here."""
        rows = vars(self)["dataset"]
        # Given one, they would build a `DataLoader` of their own around it.
        if callers.called_from(callers.REBUILD_LOADERS):
            raise AttributeError(
                "This loader cannot be rebuilt from its dataset.\n  To resume, use its state_dict "
                "and load_state_dict, or accelerator.register_for_checkpointing(loader)."
            )
        if rows is None:
            raise AttributeError(
                f"This loader has no dataset of rows, since {self._dataset._plan.label} leaves "
                "other batches than were made.\n  Count the rows in your loop, or move that step "
                "before batch."
            )
        return rows

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_own_rows": None}

    def __iter__(self) -> Iterator[Any]:
        refuse_copies_in_workers(self._cursor.written)
        # No error: a loop may take the new axis off again, or want groups of batches.
        if self._cursor.written.batch_depth and callers.data_loader_stacks():
            warn(
                f"A DataLoader is batching the batches of {self._step} again, so each field gets "
                "another axis.\n  Use the loader in its place, or give it batch_size=None."
            )
        loop = callers.lightning_loop()
        return self._batches() if loop is None else self._lightning.batches(loop, self._batches)

    def _batches(self) -> Elements:
        device = self._device
        if device.type == "cuda" and device.index is None:
            # Not before: a launcher may call `set_device` after the loader was made.
            device = torch.device("cuda", torch.cuda.current_device())
        if self._resident is not None and not self._resident.move_to(device):
            self._resident = None
        batches = self._on_cuda(device) if device.type == "cuda" else self._on_other(device)
        return batches if self._own_rows is None else self._own_rows.during(batches)

    def _on_other(self, device: Any) -> Elements:
        convert_field = as_tensor if device.type == "cpu" else partial(on_device, device)
        convert = partial(convert_fields, convert_field, self._step)
        if self._resident is None:
            return next_epoch(self._cursor, by_element(convert))
        finish = partial(self._resident.finish, lambda numbers: partial(convert, numbers))
        return _arrived(next_epoch(self._cursor, finish))

    def _on_cuda(self, device: Any) -> Elements:
        """One batch ahead, so that even one made on this thread is copied during a step."""
        with closing(CudaCopier(device)) as copier:

            def send(arrays: Any) -> Arrival:
                return copier.send(convert_fields(as_tensor, self._step, arrays))

            finish: Finish = partial(Converted, convert_block=partial(sent, send, 0))
            if self._resident is not None:
                finish = partial(self._resident.finish, send)
            yield from _arrived(one_ahead(self._cursor, next_epoch(self._cursor, finish)))


def _arrived(arrivals: Elements) -> Elements:
    with closing(arrivals):
        for arrival in arrivals:
            yield arrival()


def _rows_of(node: Node) -> Node | None:
    """The plan before batching, if each of its batches reaches the loader once."""
    while node.batch_depth:
        if len(node.inputs) != 1:
            return None
        keeps_all = node.row_mapping.kind in (Kind.IDENTITY, Kind.PERMUTATION)
        if node.inputs[0].batch_depth == node.batch_depth and not keeps_all:
            return None
        node = node.inputs[0]
    return node


def _checked_device(device: Any, step: str) -> Any:
    try:
        chosen = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise PlanError(f'{step} needs a device such as "cuda", not {device!r}: {error}') from None
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise PlanError(f"{step} was given {chosen}, but this PyTorch finds no CUDA device.")
    return chosen


class _Sampler(torch.utils.data.DistributedSampler):
    """For loops that call `loader.sampler.set_epoch`. Its class keeps Fabric from replacing it."""

    def __init__(self, dataset: Positioned, lightning: _LightningLoops) -> None:
        self._loader, self._lightning = Loader(dataset, "sampler"), lightning

    def __len__(self) -> int:
        """The rows of an epoch on this rank, rounded up as a `DistributedSampler` has them."""
        plan = self._loader._dataset._plan
        if (rows := _rows_of(plan)) is None or not isinstance(rows.length, int):
            raise TypeError("This sampler has no length: the number of rows is unknown.")
        return -(-rows.length // (plan.world.size if plan.world else 1))

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        return self._loader.epoch

    def set_epoch(self, epoch: int) -> None:
        if callers.called_from(callers.FABRIC):
            self._lightning.announce_epoch()
        else:
            self._loader.set_epoch(epoch)


class _LightningLoops:
    """Chooses the epoch for each iteration that one of `Trainer`'s loops starts."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._fit: _LightningFit | None = None
        self._announced_at: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fit": None}

    def announce_epoch(self) -> None:
        """Fabric counts from 0 even after a state was loaded, and `Trainer` may be too late."""
        self._announced_at = self._cursor.moves
        if self._fit is not None:
            self._fit.announced_at = self._announced_at

    def batches(self, loop: callers.LightningLoop, iterate: Callable[[], Elements]) -> Elements:
        trainer = loop.trainer
        if trainer.training:
            if self._fit is None or not loop.goes_round:
                self._fit = _LightningFit(self._cursor, trainer.fit_loop, loop.fetcher)
                if loop.is_running:
                    self._fit.announced_at = self._announced_at
            return self._fit.batches(iterate, loop.fetcher)
        # Every rank leaves an evaluation at the same batch, so none is an epoch ahead.
        in_fit = trainer.state.fn == "fit" and not loop.goes_round
        epoch = trainer.current_epoch if in_fit else self._cursor.next_epoch
        self._cursor.go_to(_start_of(self._cursor, epoch))
        return iterate()


class _LightningFit:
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

    def batches(self, iterate: Callable[[], Elements], fetcher: Any) -> Elements:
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
        with closing(iterate()) as batches:
            for batch in batches:
                step = fetcher.fetched or self._steps.current.processed
                self._places.append((step, self._cursor.place()))
                self._moves = self._cursor.moves
                yield batch
        if self._has_cycled and self._places[-1][1] is last:  # It was saved at the end of a round.
            yield from self.batches(iterate, fetcher)

    def received(self) -> Progress | None:
        """Without a length, Lightning holds back one batch to see the end coming."""
        is_fitting = self._status.status == "running" and self._status.fn == "fit"
        if not is_fitting and self._moves != self._cursor.moves:
            return None
        done = self._steps.current.processed
        trained = (at for step, at in reversed(self._places) if step < done)
        return next(trained, self._places[0][1]) if self._fetches_batches else self._places[-1][1]


def _start_of(cursor: Cursor, epoch: int) -> Progress:
    """A position that was loaded for that epoch is kept."""
    start = cursor.upcoming()[1]
    return start if start.epoch == epoch else Progress(start.plan, epoch)
