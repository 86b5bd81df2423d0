"""The task that Ray's workers run. A worker unpacks a plan once, and keeps it for later tasks."""

from __future__ import annotations

import importlib
import io
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns, Items
from feedline._core.opened_files import Access, recorded
from feedline._core.positions import Positions
from feedline._core.structure import Array
from feedline._core.user_code import Skipped
from feedline._ops.on_ray.own_modules import require_version
from feedline._ops.on_ray.parcels import Label, file_state
from feedline._ops.on_ray.work import computed
from feedline._runtime.executors.remote_errors import PackedError, packed_error
from feedline._runtime.executors.reseeding import Reseeder
from feedline._runtime.executors.shipping import Unpacked
from feedline._runtime.executors.task import Failure
from feedline._runtime.executors.worker import Replier, compact
from feedline._runtime.run import Iteration
from feedline._storage.files import Unavailable
from feedline.errors import DataError, PlanError

# What a worker keeps stays in its node's store, so old forms of one plan go first.
_PLANS_KEPT, _FORMS_KEPT = 8, 2
_COPIED_BYTES = 32 << 20
_APART_BYTES = 16 << 10
_SET_BY_RAY = ("RAY_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")


@dataclass
class Reply:
    node: str
    stream: bytes = b""
    """A pickled block, with None for each element that has an error."""
    buffers: list[Array] = field(default_factory=list)
    errors: dict[int, tuple[PackedError, bool]] = field(default_factory=dict)
    """By row: the error, and whether it is one to skip."""
    refusal: PackedError | None = None
    """Why this worker cannot do the work at all."""
    opened: list[Access] = field(default_factory=list)
    seconds: float = 0
    readings: list[tuple[float, int]] = field(default_factory=list)

    def block(self) -> Any:
        """Ray's arrays are read-only views of its store, so they are copied."""
        return pickle.loads(self.stream, buffers=[buffer.copy() for buffer in self.buffers])


class _OnOneCore(Iteration):
    """Ray has given the task one core, and the others to other tasks."""

    def each(self, fn: Callable[[int, int], object], count: int) -> None:
        if count:
            fn(0, count)


_loaded: dict[tuple[str, ...], tuple[Label, Unpacked]] = {}
_reseeder = Reseeder()


def run_task(name: str, parcels: list[Any], at: Positions, given: bytes | None) -> Reply:
    reply, key = Reply(socket.gethostname()), (name, *(parcel.hex() for parcel in parcels))
    try:
        is_new = key not in _loaded
        label, plan = _loaded[key] = _load(parcels) if is_new else _loaded.pop(key)
        with _as_on_driver(label):
            if is_new or plan.restore_settings():
                _reseeder.start()
    except Exception as error:
        reply.refusal = packed_error(error, pickle.dumps)
        return reply
    forms = [other for other in _loaded if other[0] == name]
    for old in {*forms[:-_FORMS_KEPT], *list(_loaded)[:-_PLANS_KEPT]}:
        del _loaded[old]

    def made() -> Block:
        began = perf_counter()
        with closing(_OnOneCore(only_looks=True)) as run:
            inputs = None if given is None else pickle.loads(given)

            def read(start: int, stop: int) -> Any:
                part = None if inputs is None else inputs.slice(start, stop)
                return plan.work.block(at.pick(slice(start, stop)), part, start, run)

            block = computed(read, 0, len(at))
        reply.seconds = perf_counter() - began
        reply.readings = [meter.drained() for meter in plan.extras]
        return block

    with _as_on_driver(label), recorded(label.records_files) as reply.opened:
        _pack(_reseeder.run(made), plan.classes, reply)
    return reply


@contextmanager
def _as_on_driver(label: Label) -> Iterator[None]:
    """The worker may serve the user's other tasks too, so it goes back afterwards.

    Another machine keeps the variables that it has, such as its own scratch folder.
    """
    is_same_host = label.host == socket.gethostname()
    wanted = {
        name: text
        for name, text in label.environment.items()
        if (is_same_host or name not in os.environ) and not name.startswith(_SET_BY_RAY)
    }
    before = {name: os.environ.get(name) for name in wanted}
    _set_environment(wanted)
    try:
        with chdir(label.folder) if os.path.isdir(label.folder) else nullcontext():
            yield
    finally:
        _set_environment(before)


def _set_environment(variables: dict[str, str | None]) -> None:
    for name, text in variables.items():
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text


def _load(parcels: list[Any]) -> tuple[Label, Unpacked]:
    import ray

    groups = ray.get(parcels)
    label: Label = pickle.loads(groups[0][0])
    _require_fit(label)
    sys.path += [path for path in label.search_path if path not in sys.path]
    if sum(map(len, groups[1])) <= _COPIED_BYTES:  # A function may write to its small arrays.
        groups[1] = [buffer.copy() for buffer in groups[1]]
    sources = list(map(iter, groups))
    buffers = [next(sources[owner]) for owner in label.owners]
    importlib.invalidate_caches()
    with _as_on_driver(label):
        for name, version in label.modules.items():
            # Of the others, the work may need nothing, and gets the driver's functions if it does.
            with nullcontext() if name in label.named else suppress(Exception):
                require_version(name, version)
        return label, Unpacked([groups[0][1], *buffers])


def _require_fit(label: Label) -> None:
    if (version := sys.modules["feedline"].__version__) != label.version:
        raise PlanError(f"it has Feedline {version}, and the driver has {label.version}")
    for path, state in label.maps.items():
        try:
            if file_state(path) != state:
                raise Unavailable(f"{path} has another size or time there than on the driver.")
        except OSError as error:
            raise Unavailable(f"{path} cannot be read: {error.strerror}.") from None


def _pack(block: Block, classes: dict[int, int], reply: Reply) -> None:
    def dumps(value: Any, keep_apart: Any = None) -> bytes:
        file = io.BytesIO()
        pickler = Replier(file, protocol=5, buffer_callback=keep_apart)
        pickler.classes = classes
        pickler.dump(value)
        return file.getvalue()

    def stays_within(buffer: pickle.PickleBuffer) -> bool:
        if is_small := buffer.raw().nbytes < _APART_BYTES:
            return is_small
        reply.buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    if isinstance(block, Items):
        for row, item in enumerate(block.items):
            if type(item) in (Failure, Skipped):
                reply.errors[row] = packed_error(item.error, dumps), type(item) is Skipped
                block.items[row] = None
        if not reply.errors and isinstance(columns := compact(block.items), Columns):
            block = columns
    try:
        reply.stream = dumps(block, stays_within)
    except Exception:
        reply.buffers = []
        reply.stream = dumps(Items([_sendable(*row, dumps, reply) for row in enumerate(block)]))


def _sendable(row: int, element: Any, dumps: Callable[[Any], bytes], reply: Reply) -> Any:
    try:
        dumps(element)
    except Exception as error:
        unfit = DataError(
            f"The result for <element {row} of a Ray task> cannot be pickled to leave its worker "
            f"({error}).\n  Return arrays, numbers and text."
        )
        reply.errors[row] = packed_error(unfit, dumps), False
        return None
    return element
