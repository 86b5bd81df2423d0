"""The loader that `to_torch` returns."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from feedline._adapters.callers import module_of
from feedline._adapters.converted import Finish, by_block, by_element, convert_fields, next_epoch
from feedline._adapters.loader import Loader
from feedline._adapters.ranks import Elements, Exchange, expect_own_rows
from feedline._adapters.torch.cuda import CudaCopier
from feedline._adapters.torch.resident import Resident
from feedline._adapters.torch.tensors import as_tensor, on_device
from feedline._adapters.torch.trainers import FABRIC, LightningLoops, sharding_asked_by
from feedline._adapters.torch.workers import refuse_copies_in_workers
from feedline._core.origin import warn
from feedline._cursor import Positioned
from feedline.errors import PlanError


class _Sampler(torch.utils.data.DistributedSampler):
    """For loops that call `loader.sampler.set_epoch`. Its class keeps Fabric from replacing it."""

    def __init__(self, dataset: Positioned, lightning: LightningLoops) -> None:
        self._loader, self._lightning = Loader(dataset, "sampler"), lightning

    @property
    def epoch(self) -> int:
        return self._loader.epoch

    def set_epoch(self, epoch: int) -> None:
        if module_of(sys._getframe(1)).startswith(FABRIC):
            self._lightning.announce_epoch()
        else:
            self._loader.set_epoch(epoch)


class TorchLoader(Loader, torch.utils.data.IterableDataset):
    batch_sampler = None

    def __init__(self, dataset: Positioned, device: Any, resident: bool, step: str) -> None:
        super().__init__(dataset, step)
        self._lightning = LightningLoops(self._cursor)
        self.sampler = _Sampler(dataset, self._lightning)
        # Fabric's wrapper takes over a loader's attributes, and not those of its class.
        self.__dict__.update(
            set_epoch=self.set_epoch,
            state_dict=self.state_dict,
            load_state_dict=self.load_state_dict,
        )
        self._device = _checked_device(device, step)
        self._own_rows: Exchange | None = None
        self._resident = None
        if resident:
            self._resident = Resident(self._cursor.prepared()[1], self._device, step)
            if (shortfall := self._resident.shortfall()) is not None:
                warn(f"{step} copies batches from the host after all: {shortfall}.")
                self._resident = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this, when a framework looks for a `DataLoader` to shard.

        Fabric takes nothing else. Other frameworks would rebuild a `DataLoader` from its parts.
        """
        frame = sys._getframe(1)
        if (sharding := sharding_asked_by(frame)) is not None:
            self._own_rows = expect_own_rows(self._cursor.written, self._step, *sharding)
        is_fabric = module_of(frame) in (f"{package}fabric" for package in FABRIC)
        return torch.utils.data.DataLoader if is_fabric else type(self)

    def __getattr__(self, name: str) -> Any:
        problem = f"This loader has no attribute {name!r}."
        if name == "dataset":  # Accelerate's `skip_first_batches` asks for it.
            problem += (
                "\n  To resume, use its state_dict and load_state_dict, or "
                "accelerator.register_for_checkpointing(loader)."
            )
        raise AttributeError(problem)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_own_rows": None}

    def __iter__(self) -> Iterator[Any]:
        refuse_copies_in_workers(self._cursor.written)
        return self._lightning.batches(sys._getframe(1), self._next_epoch)

    def _next_epoch(self) -> Elements:
        batches = next_epoch(self._cursor, self._finish())
        return batches if self._own_rows is None else self._own_rows.during(batches)

    def _finish(self) -> Finish:
        if self._resident is not None:
            return self._resident.finish
        if self._device.type == "cuda":
            return by_block(CudaCopier(self._device, self._step))
        convert = as_tensor if self._device.type == "cpu" else partial(on_device, self._device)
        return by_element(partial(convert_fields, convert, self._step))


def _checked_device(device: Any, step: str) -> Any:
    try:
        chosen = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise PlanError(f'{step} needs a device such as "cuda", not {device!r}: {error}') from None
    if chosen.type != "cuda":
        return chosen
    if not torch.cuda.is_available():
        raise PlanError(f"{step} was given {chosen}, but this PyTorch finds no CUDA device.")
    # The current device belongs to a thread, and blocks are copied by other threads.
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())
