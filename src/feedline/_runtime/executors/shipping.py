"""Packs a function for other processes, once an epoch.

The pickle and every array in it lie in one file in memory. Workers map it copy-on-write, so they
share its arrays, and one that writes to them disturbs nobody.
"""

import hashlib
import io
import itertools
import marshal
import mmap
import os
import pickle
import sys
import weakref
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from feedline._core.values import is_instance
from feedline._runtime.executors.channel import nameless_file
from feedline._runtime.executors.module_state import ModuleScan, Place, Variable, install

_ALIGNMENT = 64
_COMPARED_AT_ONCE = 4 << 20
_numbers = itertools.count()
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class TooLarge(Exception):
    pass


class _Bounded(io.BytesIO):
    most: float

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.most:
            raise TooLarge(f"it pickles to more than {self.most / 2**20:,.0f} MB of objects")
        return super().write(data)


class _Pickled(NamedTuple):
    stream: bytes
    buffers: list[Any]

    def reader(self) -> pickle.Unpickler:
        return pickle.Unpickler(io.BytesIO(self.stream), buffers=self.buffers)


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles work for a worker. One with a `place` pickles that variable of a module."""

    def __init__(self, most: float, outer: "Packer | None" = None, place: Place = ()) -> None:
        self.file, self.place = _Bounded(), place
        self.file.most = most
        self.buffers: list[pickle.PickleBuffer] = []
        self.classes: dict[int, type] = outer.classes if outer else {}
        self.scan: ModuleScan = outer.scan if outer else ModuleScan()
        super().__init__(self.file, protocol=5, buffer_callback=self.buffers.append)

    def parts(self, work: Any) -> list[memoryview]:
        """A pickle and its buffers, from which `Unpacked` gets the work."""
        self.dump(work)
        variables = self.scan.variables(self.variable)
        self.dump(dict(self.classes))
        self.dump(self.extras())
        whole = variables, _Pickled(self.file.getvalue(), self.buffers), _torch_dtype()
        buffers: list[pickle.PickleBuffer] = []
        stream = pickle.dumps(whole, 5, buffer_callback=buffers.append)
        return [memoryview(stream), *(buffer.raw() for buffer in buffers)]

    def extras(self) -> Any:
        """What else must be in the same pickle as the work."""

    def variable(self, place: Place, value: Any) -> Variable | None:
        packer = Packer(self.file.most, self, place)
        try:
            packer.dump(value)
        except TooLarge:
            raise
        except Exception:
            return None
        digest = hashlib.sha256(stream := packer.file.getvalue())
        for buffer in packer.buffers:
            digest.update(buffer.raw())
        return Variable(place, digest.digest(), _Pickled(stream, packer.buffers))

    def reducer_override(self, value: Any) -> Any:
        self.scan.note(value)
        if self.place and (reduced := self.scan.reduced(value, self.place)):
            return reduced
        if isinstance(value, type):
            if value.__module__ == "__main__" or "<locals>" in value.__qualname__:
                _classes[id(value)] = self.classes[id(value)] = value
        elif isinstance(value, CodeType):
            # cloudpickle may drop the file's name, which a traceback needs. Version 2 of marshal
            # gives the same bytes each time, but lacks some kinds of constant.
            bare = value.replace(co_consts=(None,) * len(value.co_consts))
            return _code, (marshal.dumps(bare, 2), value.co_consts)
        elif type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return _reduced_array(value)
        elif is_instance(value, "torch", "Tensor") and _is_plain_tensor(value):
            return sys.modules["torch"].from_numpy, (value.numpy(),)
        return super().reducer_override(value)


def _code(marshalled: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(marshalled).replace(co_consts=constants)


def _torch_dtype() -> Any:
    """PyTorch's default dtype, if the program has changed it."""
    torch = sys.modules.get("torch")
    return dtype if torch and (dtype := torch.get_default_dtype()) != torch.float32 else None


def _is_plain_tensor(tensor: Any) -> bool:
    try:
        return type(tensor) is sys.modules["torch"].Tensor and tensor.numpy() is not None
    except (RuntimeError, TypeError):
        return False


def _reduced_array(array: Any) -> Any:
    """NumPy itself would copy a mapped, strided or date array into the pickle."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if _is_whole_file_map(whole) and array.size:
        offset = array.ctypes.data - whole.ctypes.data
        place = (whole.filename, whole.offset, whole.nbytes, offset)
        return mapped_again, (*place, array.shape, array.strides, array.dtype)
    array = np.asarray(array)
    if array.dtype.kind in "mM":
        return np.ndarray.view, (array.view(np.int64), array.dtype)
    return (array if array.flags.forc else array.copy()).__reduce_ex__(5)


def _is_whole_file_map(array: Any) -> bool:
    if not isinstance(array, np.memmap) or array.mode == "c" or array.filename is None:
        return False
    return isinstance(array.base, mmap.mmap) and os.path.exists(array.filename)


def mapped_again(path: str, start: int, size: int, offset: int, *layout: Any) -> Any:
    shape, strides, dtype = layout
    memory = np.memmap(path, np.uint8, "r", start, (size,))
    return np.ndarray(shape, dtype, memory, offset, strides)


def original_class(key: int) -> type:
    """A class that went to a worker by value comes back as itself, not as a copy."""
    return _classes[key]


class SharedPickle:
    def __init__(self, parts: list[Any]) -> None:
        self.number = next(_numbers)
        self.spans, size = [], 0
        for part in parts:
            self.spans.append((size, size + len(part)))
            size += -(-len(part) // _ALIGNMENT) * _ALIGNMENT
        self.descriptor = nameless_file(size)
        weakref.finalize(self, os.close, self.descriptor)
        with open(self.descriptor, "wb", closefd=False) as file:
            for (start, _), part in zip(self.spans, parts, strict=True):
                file.seek(start)
                file.write(part)

    def holds(self, parts: list[Any]) -> bool:
        if [stop - start for start, stop in self.spans] != list(map(len, parts)):
            return False
        for (start, _), part in zip(self.spans, parts, strict=True):
            for at in range(0, len(part), _COMPARED_AT_ONCE):
                piece = bytes(part[at : at + _COMPARED_AT_ONCE])
                if os.pread(self.descriptor, len(piece), start + at) != piece:
                    return False
        return True


def packed(
    value: Any, earlier: SharedPickle | None, most_pickled: float, most_shared: float
) -> SharedPickle:
    """`value` as it is now: `earlier`, if it has not changed since then."""
    parts = Packer(most_pickled).parts(value)
    if (shared := sum(map(len, parts[1:]))) > most_shared:
        raise TooLarge(f"it holds {shared / 2**20:,.0f} MB of arrays, which would be copied once")
    return earlier if earlier is not None and earlier.holds(parts) else SharedPickle(parts)


def mapped_parts(descriptor: int, spans: list[tuple[int, int]]) -> list[memoryview]:
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    return [memory[start:stop] for start, stop in spans]


class Unpacked:
    """Work that has arrived in a worker."""

    def __init__(self, parts: list[Any]) -> None:
        self._variables, pickled, self._dtype = pickle.loads(parts[0], buffers=parts[1:])
        self.restore_settings()
        reader = pickled.reader()
        self.work = reader.load()
        self.classes = {id(kind): key for key, kind in reader.load().items()}
        """For each class that came by value, its key in the parent."""
        self.extras = reader.load()

    def restore_settings(self) -> bool:
        """Other work may have brought other settings since. Whether any variable was new."""
        if self._dtype or _torch_dtype():
            sys.modules["torch"].set_default_dtype(self._dtype or sys.modules["torch"].float32)
        pack = Packer(float("inf")).variable
        return install(self._variables, pack, lambda pickled: pickled.reader().load())
