"""The callback that checkpoints a Keras model together with its data's position."""

import os
from pathlib import Path
from typing import Any

import keras
import numpy as np

from feedline._adapters.keras.checkpoints import CheckpointFolder
from feedline._adapters.keras.feed import Feed
from feedline._core.arguments import flag, whole_number
from feedline._core.world import found_world
from feedline._runtime.looking import first_elements
from feedline._runtime.run import Progress
from feedline.errors import PlanError

_OTHER_VARIABLES = "other-variables.npz"
_BACKUP_FILES = ("latest.weights.h5", "training_metadata.json")


class DataCheckpoint(keras.callbacks.Callback):
    """Makes Keras's epoch `k` the dataset's, and with a `path` lets a killed `fit` go on."""

    def __init__(
        self,
        feed: Feed,
        path: str | os.PathLike[str] | None = None,
        *,
        save_freq: str | int = "epoch",
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__()
        self._feed, self._folder = feed, None if path is None else CheckpointFolder(path)
        self._every = (
            None if save_freq == "epoch" else whole_number(save_freq, "save_freq", "callback")
        )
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

    def _restore(self, checkpoints: CheckpointFolder) -> None:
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
