"""The callback that checkpoints a Keras model together with its data's position."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import fsspec
import keras
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from feedline._adapters.keras.feed import Feed
from feedline._core.arguments import flag, whole_number
from feedline._core.world import World, found_world
from feedline._runtime.looking import first_elements
from feedline._runtime.run import Progress
from feedline._storage.files import reason_for
from feedline.errors import PlanError, StateError, redacted

_VERSION = 1
_FORMAT = "feedline-keras-checkpoint"
_POSITION = "feedline-position.json"
_MODEL_PREFIX = "feedline-model-"
_OTHER_VARIABLES = "other-variables.npz"
_BACKUP_FILES = ("latest.weights.h5", "training_metadata.json")


class DataCheckpoint(keras.callbacks.Callback):
    """What `data.callback()` gives. It makes Keras's epoch `k` the dataset's.

    With a `path`, it checkpoints the model and the position there, so that a killed `fit` goes on.
    """

    def __init__(
        self,
        feed: Feed,
        path: str | os.PathLike[str] | None = None,
        *,
        save_freq: str | int = "epoch",
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__()
        self._feed, self._folder = feed, None if path is None else _CheckpointFolder(path)
        by_epoch = save_freq == "epoch"
        self._every = None if by_epoch else whole_number(save_freq, "save_freq", "callback")
        self._deletes = flag(delete_checkpoint, "delete_checkpoint", "callback")

    def on_train_begin(self, logs: Any = None) -> None:
        self._restored: dict[str, Any] | None = None
        self._place: Progress | None = None
        self._epoch = self._done_before = self._done = self._unsaved = 0
        self._steps_at_once = self.model.steps_per_execution
        self._lead = 0
        """Steps that were taken beyond what Keras's epochs account for."""
        if self._folder is None:
            return
        world, own = found_world("callback"), self._feed.cursor.written.world
        if self._folder.open(own if own and world.size == 1 else world):
            self._restore(self._folder)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._forget_first_epoch()
        self._epoch, self._done_before, self._done = epoch, 0, 0
        if self._place is not None:
            return
        steps = self.params["steps"]
        if self._restored is None:
            self._place = self._feed.place_after(epoch, steps)
        else:
            self._place = self._feed.cursor.upcoming()[1]
            self._done_before, self._lead = self._restored["step"], self._restored["lead"]
        if steps == self._feed.steps:
            self._feed.go_to(self._place, self._done_before)
        else:
            # `fit` counts the steps itself, and will take them all in this resumed epoch too.
            self._lead, self._done_before = self._lead + self._done_before, 0
            self._feed.go_to(self._place, None)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._feed.begin_steps(self._steps_at_once)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        count, self._place = self._feed.end_steps(batch + 1 - self._done)
        if not count:
            raise PlanError("This callback belongs to other data than fit was given.")
        self._done += count
        self._unsaved += count
        step = self._done_before + self._done
        if self._lead and self._feed.steps is None:
            epochs_left = self.params["epochs"] - self._epoch
            self.model.stop_training |= step + self._lead >= epochs_left * self.params["steps"]
        # After an epoch's last step, the checkpoint waits for the end of the epoch.
        if self._every and self._unsaved >= self._every and step != self.params["steps"]:
            self._save(self._epoch, step)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._feed.begin_steps(0)  # The last one finds no batch, if the data runs out.
        self._save(epoch + 1, 0)

    def on_train_end(self, logs: Any = None) -> None:
        self._forget_first_epoch()
        if self._folder is not None and self._deletes:
            self._folder.delete()

    def _forget_first_epoch(self) -> None:
        """`BackupAndRestore` leaves it on the model, and the next `fit` would start there too."""
        if self._restored is not None:
            self.model._initial_epoch = None

    def _backup(self, folder: Path) -> Any:
        """Keras's own way to save weights and optimizer, and to tell `fit` its first epoch."""
        backup = keras.callbacks.BackupAndRestore(str(folder), delete_checkpoint=False)
        backup.set_model(self.model)
        return backup

    def _other_variables(self) -> list[Any]:
        """Such as the seeds of dropout, which `save_weights` leaves out."""
        saved = set(map(id, [*self.model.weights, *self.model.metrics_variables]))
        return [variable for variable in self.model.variables if id(variable) not in saved]

    def _save(self, epoch: int, step: int) -> None:
        if self._folder is None:
            return
        self._unsaved = 0

        def write_model(folder: Path) -> None:
            self._backup(folder).on_epoch_end(epoch - 1)
            others = map(keras.ops.convert_to_numpy, self._other_variables())
            np.savez(folder / _OTHER_VARIABLES, *others)

        position: dict[str, Any] = {"epoch": epoch, "step": step, "lead": self._lead}
        self._folder.save(write_model, position | {"data": self._feed.cursor.save(self._place)})

    def _restore(self, checkpoints: _CheckpointFolder) -> None:
        with checkpoints.latest() as (saved, folder):
            with checkpoints.reading():
                for name in (*_BACKUP_FILES, _OTHER_VARIABLES):
                    # `BackupAndRestore` would take a missing file for a first run.
                    if not (folder / name).is_file():
                        raise ValueError(f"{name} is missing")
                with np.load(folder / _OTHER_VARIABLES) as archive:
                    others = [archive[f"arr_{number}"] for number in range(len(archive))]
                state = saved["data"]
            self._feed.cursor.load(state)
            if not self.model.built:  # On TensorFlow, `fit` builds it only at the first step.
                (batch,) = first_elements(self._feed.cursor.prepared()[1], 1)
                self.model.predict_on_batch(batch[0] if isinstance(batch, tuple) else batch)
            with checkpoints.reading():
                self._backup(folder).on_train_begin()
        for variable, value in zip(self._other_variables(), others, strict=True):
            variable.assign(value)
        self._restored = saved


class _CheckpointFolder:
    """The folder of a checkpoint, which may be remote, and shared by several ranks.

    Each checkpoint's model gets a folder of its own, and replacing one small file then switches
    to it, so a kill at any moment leaves weights and a position that belong together.

    Ranks need no lock. Each deletes only folders that no other rank can switch to, and one that
    sees a lower rank at work here leaves the writing to it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._url = os.fspath(path)
        try:
            self._files, self._root = fsspec.core.url_to_fs(self._url, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise PlanError(
                f"callback cannot use {redacted(self._url)}: {reason_for(error, None, self._url)}."
                "\n  Give a local folder, or a URL whose fsspec package is installed."
            ) from None
        self._is_local = isinstance(self._files, LocalFileSystem)
        self._position = f"{self._root}/{_POSITION}"

    def open(self, world: World) -> bool:
        """Starts a `fit`, and says whether there is a checkpoint to go on from."""
        self._world, self._earlier, self._restored = world, self._models(), ""
        return bool(self._files.exists(self._position))

    @contextmanager
    def latest(self) -> Iterator[tuple[dict[str, Any], Path]]:
        """The position, and a local folder with the model's files."""
        with tempfile.TemporaryDirectory() as copy:
            with self.reading():
                saved = json.loads(self._files.cat_file(self._position))
                if (saved["format"], saved["version"]) != (_FORMAT, _VERSION):
                    raise ValueError(f"it has version {saved['version']}, and we read {_VERSION}")
                self._restored = saved["model"]
                folder = f"{self._root}/{self._restored}"
                for file in () if self._is_local else self._files.find(folder):
                    self._files.get_file(file, f"{copy}/{file.rpartition('/')[2]}")
            yield saved, Path(folder if self._is_local else copy)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, KeyError, TypeError, BadZipFile) as error:
            raise StateError(
                f"The checkpoint in {redacted(self._url)} cannot be read: "
                f"{reason_for(error, None, self._url)}.\n"
                "  To start afresh, choose another folder or empty this one."
            ) from (error if self._is_local else None)

    def save(self, write_model: Callable[[Path], None], position: dict[str, Any]) -> None:
        rank = self._world.rank
        if any(_rank_of(model) < rank for model in self._models() - self._earlier):
            # Reading the weights may be a collective call, which every rank must make.
            with tempfile.TemporaryDirectory() as discarded:
                write_model(Path(discarded))
        else:
            model = _MODEL_PREFIX + os.urandom(6).hex() + (f".{rank}" if rank else "")
            header = {"format": _FORMAT, "version": _VERSION, "model": model}
            write = self._write_here if self._is_local else self._upload
            write(f"{self._root}/{model}", write_model, json.dumps(header | position))
        with suppress(FileNotFoundError):  # Another rank has not saved yet, or has ended the fit.
            self._remove_own(but=json.loads(self._files.cat_file(self._position))["model"])

    def _write_here(self, name: str, write_model: Callable[[Path], None], position: str) -> None:
        folder = Path(name)
        folder.mkdir(parents=True)
        write_model(folder)
        (folder / _POSITION).write_text(position)
        for written in folder.iterdir():
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        os.replace(folder / _POSITION, self._position)

    def _upload(self, name: str, write_model: Callable[[Path], None], position: str) -> None:
        with tempfile.TemporaryDirectory() as staged:
            write_model(Path(staged))
            self._files.makedirs(name, exist_ok=True)
            for file in Path(staged).iterdir():
                self._files.put_file(str(file), f"{name}/{file.name}")
        self._files.pipe_file(self._position, position.encode())

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(self._position)
        self._remove_own(but=None)
        if self._is_local and self._world.size == 1:  # Another rank may be about to write there.
            with suppress(OSError):  # It holds files that are not ours.
                os.rmdir(self._root)

    def _models(self) -> set[str]:
        self._files.invalidate_cache()
        try:
            paths = self._files.ls(self._root, detail=False)
        except FileNotFoundError:
            return set()
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return {name for name in names if name.startswith(_MODEL_PREFIX)}

    def _remove_own(self, *, but: str | None) -> None:
        """Also those of the checkpoint that was restored, and of ranks that a larger run had."""
        for model in self._models() - {but}:
            rank = _rank_of(model)
            is_left_over = model in self._earlier and rank >= self._world.size
            if rank == self._world.rank or model == self._restored or is_left_over:
                with suppress(FileNotFoundError):  # Several ranks may try.
                    self._files.rm(f"{self._root}/{model}", recursive=True)


def _rank_of(model: str) -> int:
    suffix = model.rpartition(".")[2]
    return int(suffix) if suffix.isdecimal() else 0
