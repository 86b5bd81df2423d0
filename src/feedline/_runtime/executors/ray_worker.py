"""The work that goes to Ray's workers: what it is, how it is packed, and how a task runs it.

It is packed anew for each epoch, as a function's variables or a source's arrays may have changed.
A worker unpacks it once, and keeps it for that epoch's later tasks.
"""

from __future__ import annotations

import importlib
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from feedline._core.bases import RowByRow
from feedline._core.blocks import Block, Columns, Items
from feedline._core.digest import digest
from feedline._core.node import Node, earlier_alike
from feedline._core.opened_files import is_recorded
from feedline._core.positions import Positions
from feedline._core.structure import Array
from feedline._runtime.executors import worker
from feedline._runtime.executors.base import Failure, outcomes, raising
from feedline._runtime.executors.packing import Packer, Unpacked, mapped_again, reload_module
from feedline._runtime.executors.ray_cluster import environment_set
from feedline._runtime.metering import Meter, meter_of, with_meter
from feedline._runtime.run import Iteration
from feedline._storage.files import Unavailable
from feedline.errors import PlanError

# What a worker keeps stays in its node's store, so old epochs of one plan go first.
_PLANS_KEPT, _EPOCHS_KEPT = 8, 2
_COPIED_BYTES = 32 << 20
_APART_BYTES = 16 << 10
_SET_BY_RAY = ("RAY_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
_OWN_OBJECT_BYTES = 1 << 20

_loaded: dict[tuple[str, str], tuple[Manifest, Unpacked]] = {}
_first_seen: dict[str, tuple[Any, str]] = {}


Work = Node | list[tuple[RowByRow, Meter | None]]
"""An indexed plan, of which a task needs only positions; or steps whose input comes with it."""


@dataclass(frozen=True, eq=False, repr=False)
class _Absent(Node):
    """Stands in for the input that stays on the driver."""

    batch_axes: int

    name = "input"

    @property
    def batch_depth(self) -> int:
        return self.batch_axes


def detached(step: RowByRow) -> tuple[RowByRow, Meter | None]:
    """The step without its input, and its meter."""
    alone = replace(step, input=_Absent(step.input.batch_depth, origin=step.origin))
    vars(alone)["earlier_alike"] = earlier_alike(step)  # Its random draws depend on it.
    return alone, meter_of(step)


@dataclass(frozen=True)
class Manifest:
    """What a worker must know before it unpickles the work."""

    version: str
    folder: str
    search_path: list[str]
    maps: dict[str, tuple[int, int]]
    """The files of memory-mapped arrays, which go by name."""
    modules: dict[str, str]
    """The version of each module of the user's that the work can reach."""
    named: list[str]
    """Those that its pickle names."""
    records_files: bool
    host: str
    environment: dict[str, str | None]
    owners: list[int]
    """The stored object that holds each buffer."""


def _file_state(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class RayPacker(Packer):
    """Pickles `work`, and notes the steps, the modules and the mapped files that are in it."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.maps: dict[str, tuple[int, int]] = {}
        self.steps: set[str] = set()
        self.stream, *self.arrays = self.parts(work)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Meter):
            self.meters.append(value)
            return Meter, ()
        if isinstance(value, Node) and value.calls_user_code:
            self.steps.add(value.label)
        if isinstance(value, Node) and (meter := meter_of(value)) is not None:
            return with_meter, (replace(value), meter)
        reduced = super().reducer_override(value)
        if isinstance(reduced, tuple) and reduced[0] is mapped_again:
            self.maps[str(reduced[1][0])] = _file_state(reduced[1][0])
        return reduced

    def contents(self, environment: dict[str, str | None]) -> list[list[Array]]:
        """What to store: the manifest with the pickle; the small buffers; each large one."""
        groups: list[list[Any]] = [[], []]
        owners = []
        for buffer in self.arrays:
            owners.append(len(groups) if len(buffer) >= _OWN_OBJECT_BYTES else 1)
            if owners[-1] == len(groups):
                groups.append([])
            groups[owners[-1]].append(buffer)
        version, search_path = sys.modules["feedline"].__version__, map(os.path.abspath, sys.path)
        manifest = Manifest(
            version,
            os.getcwd(),
            list(search_path),
            self.maps,
            {name: version_of(sys.modules[name]) for name in sorted(self.scan.modules)},
            sorted(self.named),
            is_recorded(self.steps),
            socket.gethostname(),
            environment,
            owners,
        )
        groups[0] = [pickle.dumps(manifest), self.stream]
        return [[np.frombuffer(part, np.uint8) for part in group] for group in groups]


class Envelope(NamedTuple):
    """What a task returns: its machine, a pickled `Reply`, and the large arrays of that."""

    node: str
    stream: bytes
    buffers: list[Array]

    def reply(self) -> worker.Reply:
        """Ray's arrays are read-only views of its store, so they are copied."""
        buffers = [part.copy() for part in self.buffers]
        reply: worker.Reply = pickle.loads(self.stream, buffers=buffers)
        return reply


def run_task(key: tuple[str, str], objects: list[Any], at: Positions, given: bytes) -> Envelope:
    """In a worker: the elements at `at`, by the work that `objects` hold.

    `key` names the part of a plan that this work is, and the iteration.
    """
    node = socket.gethostname()
    try:
        manifest, plan = _loaded[key] = _loaded.pop(key) if key in _loaded else _load(objects)
        with _as_on_driver(manifest):
            worker.return_to(plan)
    except Exception as error:
        return Envelope(node, worker.refusal(error), [])
    epochs = [other for other in _loaded if other[0] == key[0]]
    for old in {*epochs[:-_EPOCHS_KEPT], *list(_loaded)[:-_PLANS_KEPT]}:
        del _loaded[old]
    buffers: list[Array] = []

    def stays_within(buffer: pickle.PickleBuffer) -> bool:
        if is_small := buffer.raw().nbytes < _APART_BYTES:
            return is_small
        buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    with _as_on_driver(manifest):
        reply = worker.answer(plan, lambda: _elements(plan.work, at, given), manifest.records_files)
        return Envelope(node, worker.pickled(reply, plan, stays_within), buffers)


def _elements(work: Work, at: Positions, given: bytes) -> Columns | Items:
    def read(start: int, stop: int) -> Block:
        rows, block = at.pick(slice(start, stop)), inputs.slice(start, stop)
        if isinstance(work, Node):
            return work.read(rows, run)
        for step, meter in work:
            apply = partial(step.apply_in, run, block, rows, lambda i: worker.unnamed(start + i))
            block = apply() if meter is None else meter.watched(meter.timed(apply))
        return block

    inputs = raising(pickle.loads(given))
    with closing(_OnOneCore(only_looks=True)) as run:
        return _computed(read, 0, len(at))


def _computed(read: Callable[[int, int], Block], start: int, stop: int) -> Columns | Items:
    """These elements, with a `Failure` for each one that could not be read or made."""
    try:
        block = read(start, stop)
    except Exception as error:
        if stop - start == 1:
            return Items([Failure(error)])
    else:
        return outcomes(block)
    middle = (start + stop) // 2
    return Items([*_computed(read, start, middle), *_computed(read, middle, stop)])


class _OnOneCore(Iteration):
    """The run of a task, to which Ray has given one core. The others serve other tasks."""

    def each(self, fn: Callable[[int, int], object], count: int) -> None:
        if count:
            fn(0, count)


@contextmanager
def _as_on_driver(manifest: Manifest) -> Iterator[None]:
    """The worker may serve the user's other tasks too, so it goes back afterwards.

    Another machine keeps the variables that it has, such as its own scratch folder.
    """
    is_same_host = manifest.host == socket.gethostname()
    wanted = {
        name: text
        for name, text in manifest.environment.items()
        if (is_same_host or name not in os.environ) and not name.startswith(_SET_BY_RAY)
    }
    in_folder = chdir(manifest.folder) if os.path.isdir(manifest.folder) else nullcontext()
    with environment_set(wanted), in_folder:
        yield


def _load(objects: list[Any]) -> tuple[Manifest, Unpacked]:
    import ray

    groups = ray.get(objects)
    manifest: Manifest = pickle.loads(groups[0][0])
    _require_fit(manifest)
    sys.path += [path for path in manifest.search_path if path not in sys.path]
    if sum(map(len, groups[1])) <= _COPIED_BYTES:  # A function may write to its small arrays.
        groups[1] = [buffer.copy() for buffer in groups[1]]
    sources = list(map(iter, groups))
    buffers = [next(sources[owner]) for owner in manifest.owners]
    importlib.invalidate_caches()
    with _as_on_driver(manifest):
        for name, version in manifest.modules.items():
            # Of the others, the work may need nothing, and gets the driver's functions if it does.
            with nullcontext() if name in manifest.named else suppress(Exception):
                _require_version(name, version)
        content = tuple(reference.hex() for reference in objects)
        return manifest, worker.unpack([groups[0][1], *buffers], content)


def _require_fit(manifest: Manifest) -> None:
    if (version := sys.modules["feedline"].__version__) != manifest.version:
        raise PlanError(f"it has Feedline {version}, and the driver has {manifest.version}")
    for path, state in manifest.maps.items():
        try:
            if _file_state(path) != state:
                raise Unavailable(f"{path} has another size or time there than on the driver.")
        except OSError as error:
            raise Unavailable(f"{path} cannot be read: {error.strerror}.") from None


def _on_disk(module: ModuleType) -> str:
    with suppress(OSError):
        return digest(Path(str(vars(module).get("__file__"))).read_bytes())
    return ""


def version_of(module: ModuleType) -> str:
    """A digest of its file as we first saw it. A reload, which makes a new spec, renews it."""
    spec, version = _first_seen.get(module.__name__, (module, ""))
    if spec is not module.__spec__:
        _, version = _first_seen[module.__name__] = module.__spec__, _on_disk(module)
    return version


def _require_version(name: str, version: str) -> None:
    """A worker outlives an edit in a notebook, and then reloads the module as the driver has."""
    module = importlib.import_module(name)
    if version_of(module) != version and _on_disk(module) == version:
        reload_module(module)
    if version_of(module) != version:
        raise PlanError(f"{module.__file__} there is not the code that the driver has imported")
