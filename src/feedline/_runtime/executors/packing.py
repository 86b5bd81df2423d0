"""Pickles a step's work for a worker, in a process or on Ray, with its arrays kept apart."""

import hashlib
import io
import marshal
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from feedline._core.values import is_instance
from feedline._runtime.executors.module_state import ModuleScan, Place, Variable, install
from feedline._runtime.metering import Meter

_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class TooLarge(Exception):
    """The work is larger than the caller is willing to send."""


class _Bounded(io.BytesIO):
    """A file that refuses to grow past `most` bytes."""

    most: float

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.most:
            raise TooLarge(f"it pickles to more than {self.most / 2**20:,.0f} MB of objects")
        return super().write(data)


class _Pickled(NamedTuple):
    """A pickle, and the buffers that were kept out of it."""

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
        self.meters: list[Meter] = []
        self.classes: dict[int, type] = outer.classes if outer else {}
        self.scan: ModuleScan = outer.scan if outer else ModuleScan()
        super().__init__(self.file, protocol=5, buffer_callback=self.buffers.append)

    def parts(self, work: Any) -> list[memoryview]:
        """A pickle and its buffers, from which `Unpacked` gets the work."""
        self.dump(work)
        variables = self.scan.variables(self.variable)
        self.dump(dict(self.classes))
        self.dump(list(self.meters))  # In one pickle with the work, so they are those of its steps.
        whole = variables, _Pickled(self.file.getvalue(), self.buffers), _torch_dtype()
        buffers: list[pickle.PickleBuffer] = []
        stream = pickle.dumps(whole, 5, buffer_callback=buffers.append)
        return [memoryview(stream), *(buffer.raw() for buffer in buffers)]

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


def _original_class(key: int) -> type:
    """A class that went to a worker by value comes back as itself, not as a copy."""
    return _classes[key]


class Unpacked:
    """Work that has arrived in a worker."""

    def __init__(self, parts: list[Any]) -> None:
        self._variables, pickled, self._dtype = pickle.loads(parts[0], buffers=parts[1:])
        self.restore_settings()
        reader = pickled.reader()
        self.work = reader.load()
        self.classes = {id(kind): key for key, kind in reader.load().items()}
        """For each class that came by value, its key in the parent."""
        self.meters: list[Meter] = reader.load()

    def dumps(self, value: Any, keep_apart: Callable[[Any], bool] | None = None) -> bytes:
        """Pickles something for the way back."""
        file = io.BytesIO()
        pickler = _ReplyPickler(file, protocol=5, buffer_callback=keep_apart)
        pickler.classes = self.classes
        pickler.dump(value)
        return file.getvalue()

    def restore_settings(self) -> bool:
        """Other work may have brought other settings since. Whether any variable was new."""
        if self._dtype or _torch_dtype():
            sys.modules["torch"].set_default_dtype(self._dtype or sys.modules["torch"].float32)
        pack = Packer(float("inf")).variable
        return install(self._variables, pack, lambda pickled: pickled.reader().load())


class _ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles each of `classes` as its key in the parent."""

    classes: dict[int, int]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.classes:
            return _original_class, (self.classes[id(value)],)
        return super().reducer_override(value)
