"""What `Dataset` calls of the adapters, and the loader that they return.

Each `to_*` imports its framework when it is called.
"""

import importlib
import os
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NoReturn

from feedline._adapters import callers
from feedline._adapters.conversion import Finish
from feedline._adapters.ranks import Elements, in_step_with_other_ranks
from feedline._core.arguments import flag, whole_number
from feedline._core.emptiness import empty_error
from feedline._core.node import Node, walk
from feedline._core.origin import here
from feedline._core.positions import no_length_reason
from feedline._cursor import Cursor, Positioned
from feedline._runtime.run import Progress
from feedline.errors import PlanError

_END = object()


def to_keras(self: Positioned, *, steps_per_epoch: int | None = None, check: bool = True) -> Any:
    """The batches for Keras's `fit`, `evaluate` and `predict`, on any backend.

    Elements must be `x`, `(x, y)` or `(x, y, sample_weights)`. Each Keras epoch is the dataset's
    next epoch; with `steps_per_epoch`, it is the next that many batches, across epochs. A stream
    of unknown length is otherwise read once, now, to count its batches.

    Unless `check` is off, `fit` raises before its first step if the batches clash with the model
    or the loss, or an epoch would run out of data or never end.

    The result's `callback(path)` checkpoints the model together with the data's position.
    """
    if steps_per_epoch is not None:
        steps_per_epoch = whole_number(steps_per_epoch, "steps_per_epoch", "to_keras")
    check = flag(check, "check", "to_keras")
    _require("keras", self, "to_keras")
    from feedline._adapters.keras.datasets import keras_data

    return keras_data(self._cursor, steps_per_epoch, check, here("to_keras"))


def to_torch(self: Positioned, device: Any = None, *, resident: bool = False) -> Any:
    """A loader of tensors, in place of a `DataLoader`. It shares this dataset's position.

    On a CPU, tensors share the batches' memory. For a CUDA `device`, blocks are copied ahead on a
    side stream. With `resident=True`, the rows are moved to the device once and gathered there.
    """
    resident = flag(resident, "resident", "to_torch")
    _require("torch", self, "to_torch")
    from feedline._adapters.torch.loader import TorchLoader

    return TorchLoader(self, device, resident, here("to_torch"))


def to_jax(self: Positioned, device: Any = None) -> Any:
    """A loader of JAX arrays, on a device or a sharding. It shares this dataset's position.

    Each batch is sent one step ahead. An integer that JAX's 32 bits cannot hold is an error.
    """
    _require("jax", self, "to_jax")
    from feedline._adapters.jax import JaxLoader

    return JaxLoader(self, device, here("to_jax"))


def to_tf(self: Positioned) -> Any:
    """A `tf.data.Dataset`, with its signature and cardinality. Each iteration is the next epoch."""
    _require("tensorflow", self, "to_tf")
    from feedline._adapters.tensorflow import epochs_as_tf

    return epochs_as_tf(self._cursor, here("to_tf"))


@property  # type: ignore[misc]
def refuse_keras(self: Any) -> NoReturn:
    """As the `__array__` of a dataset or a loader, for which Keras's own error gives no cure."""
    if (call := callers.keras_call()) is not None:
        raise without_to_keras(call.method, self)
    raise AttributeError("__array__")


def without_to_keras(method: str, data: Any) -> PlanError:
    return PlanError(
        f"Keras's {method} cannot take {data!r} as it is.\n  End the pipeline with to_keras(): "
        f"model.{method}(ds.batch(32).to_keras())."
    )


def _require(module: str, dataset: Positioned, method: str) -> None:
    if dataset._plan.length == 0:
        raise empty_error(dataset._plan)
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        fix = f"pip install {module}"
        if module == "keras":
            fix += ", and tensorflow, jax or torch, chosen with KERAS_BACKEND"
        raise ModuleNotFoundError(
            f"{method}() needs {error.name or module}, which is not installed.\n  Run: {fix}",
            name=error.name,
        ) from error


def refuse_copies_in_workers(plan: Node) -> None:
    """Raises if `plan` is iterated in the workers of a PyTorch `DataLoader`.

    A worker may read a source that it opened itself, or its own shard of an inherited one.
    """
    data = sys.modules.get("torch.utils.data")  # Recognised, never imported.
    worker = None if data is None else data.get_worker_info()
    if data is None or worker is None or not isinstance(worker.dataset, data.IterableDataset):
        return
    steps = list(walk(plan))
    inherited = any(node.process != os.getpid() for node in steps)
    # A rank that was looked up is the same in each of that rank's workers.
    shards = (node for node in steps if node.row_mapping.splits_among_ranks)
    own = any(n.process == os.getpid() and not (n.world and n.world.told_by) for n in shards)
    if inherited and not own:
        raise PlanError(
            f"This dataset is being iterated in a DataLoader with {worker.num_workers} workers. "
            "Each has a copy of it, and would give every row, in the same order in every epoch.\n"
            "  Use ds.to_torch() in place of the DataLoader. For parallel work, use "
            "map(fn, num_parallel_calls=fl.AUTOTUNE)."
        )


class Loader:
    """Iterates a dataset for a framework. Its epoch and position are the dataset's own."""

    __array__ = refuse_keras

    def __init__(self, dataset: Positioned, step: str) -> None:
        self._dataset, self._step = dataset, step
        self._cursor = self._feedline_cursor = dataset._cursor

    def __len__(self) -> int:
        length = self._dataset._plan.length
        if not isinstance(length, int):
            raise TypeError(f"This loader has no length: {no_length_reason(length)}.")
        return length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._dataset!r}>"

    @property
    def epoch(self) -> int:
        """As `Dataset.epoch`."""
        return self._cursor.next_epoch

    def set_epoch(self, epoch: int) -> None:
        """As `Dataset.set_epoch`."""
        self._cursor.set_epoch(whole_number(epoch, "epoch", "set_epoch", least=0))

    def state_dict(self) -> dict[str, Any]:
        """As `Dataset.state_dict`."""
        return self._cursor.save()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """As `Dataset.load_state_dict`."""
        self._cursor.load(state, strict)


def batch_settings(plan: Node) -> dict[str, Any]:
    """Those of the first step that makes batches."""
    return next((step.settings() for step in walk(plan) if step.batch_depth), {})


def next_epoch(cursor: Cursor, finish: Finish) -> Elements:
    """As `cursor.iterate`, but a whole epoch of nothing is an error."""
    start = cursor.upcoming()[1]
    is_empty = start.position == 0
    with closing(in_step_with_other_ranks(cursor.iterate(finish), start)) as elements:
        for element in elements:
            is_empty = False
            yield element
    if is_empty:
        raise empty_error(cursor.written)


def one_ahead(cursor: Cursor, elements: Elements) -> Elements:
    """Fetches each element before handing over the one before it. The state does not show it."""
    received = cursor.upcoming()[1]

    def fetch() -> tuple[Any, Progress, Exception | None]:
        try:
            return next(elements, _END), cursor.place(), None
        except Exception as error:
            return _END, received, error
        finally:
            cursor.report(received)

    with closing(elements):
        element, place, failure = fetch()
        while element is not _END:
            following = fetch()
            cursor.report(received := place)
            yield element
            element, place, failure = following
        if failure is not None:
            raise failure
        cursor.report(Progress(received.plan, received.epoch + 1))
