"""Puts work in Ray's object store, where each node's workers share one copy of its arrays.

It is packed anew for each epoch, as a function's variables or a source's arrays may have changed.
Only the parcels whose bytes differ are put again, also across datasets.
"""

from __future__ import annotations

import os
import pickle
import socket
import sys
import threading
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

import numpy as np

from feedline._core.node import Node
from feedline._core.opened_files import is_recorded
from feedline._core.structure import Array
from feedline._ops.on_ray.own_modules import own_module_of, version_of
from feedline._ops.on_ray.verdicts import WithVerdicts
from feedline._ops.on_ray.work import Work
from feedline._runtime.executors.shipping import Packer, mapped_again
from feedline._runtime.metering import Meter, meter_of, with_meter

_OWN_PARCEL_BYTES = 1 << 20
_COMPARED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Label:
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
    """The parcel that holds each buffer."""


def file_state(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class Packed(Packer):
    def __init__(self, work: Work) -> None:
        super().__init__(float("inf"))
        self.meters: list[Meter] = []
        self.maps: dict[str, tuple[int, int]] = {}
        self.named: set[str] = set()
        self.steps: set[str] = set()
        self.stream, *self.arrays = self.parts(work)

    def extras(self) -> Any:
        return list(self.meters)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Meter):
            self.meters.append(value)
            return Meter, ()
        if isinstance(value, Node) and value.calls_user_code:
            self.steps.add(value.step if isinstance(value, WithVerdicts) else value.label)
        if isinstance(value, Node) and (meter := meter_of(value)) is not None:
            return with_meter, (replace(value), meter)
        if (module := own_module_of(value)) is not None:
            self.named.add(module.__name__)
        reduced = super().reducer_override(value)
        if isinstance(reduced, tuple) and reduced[0] is mapped_again:
            self.maps[str(reduced[1][0])] = file_state(reduced[1][0])
        return reduced

    def contents(self, environment: dict[str, str | None]) -> list[list[Array]]:
        """The label and the pickle; then the small buffers; then each large one."""
        groups: list[list[Any]] = [[], []]
        owners = []
        for buffer in self.arrays:
            owners.append(len(groups) if len(buffer) >= _OWN_PARCEL_BYTES else 1)
            if owners[-1] == len(groups):
                groups.append([])
            groups[owners[-1]].append(buffer)
        version, search_path = sys.modules["feedline"].__version__, map(os.path.abspath, sys.path)
        label = Label(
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
        groups[0] = [pickle.dumps(label), self.stream]
        return [[np.frombuffer(part, np.uint8) for part in group] for group in groups]


@dataclass(eq=False)
class StoredObject:
    connection: str
    sizes: list[int]
    reference: Any


_stored: WeakSet[StoredObject] = WeakSet()
_storing = threading.Lock()


def parcel_of(parts: list[Array], connection: str) -> StoredObject:
    import ray

    sizes = list(map(len, parts))
    with _storing:
        for parcel in list(_stored):
            is_alike = (parcel.connection, parcel.sizes) == (connection, sizes)
            if is_alike and all(map(_same, parts, ray.get(parcel.reference))):
                return parcel
        parcel = StoredObject(connection, sizes, ray.put(parts))
        _stored.add(parcel)
    return parcel


def _same(ours: Array, theirs: Array) -> bool:
    pieces = (slice(at, at + _COMPARED_AT_ONCE) for at in range(0, len(ours), _COMPARED_AT_ONCE))
    return all(np.array_equal(ours[piece], theirs[piece]) for piece in pieces)
