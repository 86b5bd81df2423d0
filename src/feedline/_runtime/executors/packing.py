"""Pickles a step's work for a worker, in a process or on Ray, with its arrays kept apart.

A worker imports a module by name, and so would miss a variable that was set at run time, and run
a file that has been edited since the parent read it. The parent therefore also sends each variable,
function and class member that the work can reach. The worker replaces those that differ from its
own, and leaves the others as its import made them.

It does so for each epoch, and forgets what the work has loaded on first use. The parent may have
reset such a value, and nothing shows that: it is then as it was before.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import io
import marshal
import math
import mmap
import os
import pickle
import sys
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from importlib.util import resolve_name
from operator import attrgetter
from types import CellType, CodeType, FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from feedline._core.introspection import CodeFacts, facts_of, is_library_file, is_library_module
from feedline._core.values import is_instance
from feedline._runtime.metering import Meter

Place = tuple[str, ...]
"""A module's name, and the attributes or keys that lead from it to a value."""

_MEMOIZED = type(functools.cache(abs))
_DEEPEST = 6
_ABSENT = object()
_LIBRARY_SETTINGS = (("PIL.Image", "MAX_IMAGE_PIXELS"), ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"))
# With these, code can look up a name that it has only as text.
_FINDS_GLOBALS = frozenset({"globals", "eval", "exec"})
_FINDS_ATTRIBUTES = frozenset({"getattr", "vars", "__dict__", "attrgetter"})
_FINDS_MODULES = frozenset({"modules", "import_module", "__import__"})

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


class _Variable(NamedTuple):
    """A pickled variable, function or class member of one of the user's modules."""

    place: Place
    digest: bytes
    pickled: _Pickled


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles work for a worker. One with a `place` pickles that variable of a module."""

    def __init__(
        self, most: float = math.inf, outer: Packer | None = None, place: Place = ()
    ) -> None:
        self.file, self.place = _Bounded(), place
        self.file.most = most
        self.buffers: list[pickle.PickleBuffer] = []
        self.meters: list[Meter] = []
        self.classes: dict[int, type] = outer.classes if outer else {}
        self.scan: _ModuleScan = outer.scan if outer else _ModuleScan()
        self.named: set[str] = set()
        """The modules of the user's without which this pickle cannot be loaded."""
        self._whole_globals: set[int] = set()
        super().__init__(self.file, protocol=5, buffer_callback=self.buffers.append)

    def parts(self, work: Any) -> list[memoryview]:
        """A pickle and its buffers, from which `Unpacked` gets the work."""
        self.dump(work)
        variables = self.scan.variables(self.variable)
        self.dump(dict(self.classes))
        self.dump(list(self.meters))  # In one pickle with the work, so they are those of its steps.
        pickled = _Pickled(self.file.getvalue(), self.buffers)
        whole = pickled, variables, list(self.scan.holders), self.scan.assigned, _torch_dtype()
        buffers: list[pickle.PickleBuffer] = []
        stream = pickle.dumps(whole, 5, buffer_callback=buffers.append)
        return [memoryview(stream), *(buffer.raw() for buffer in buffers)]

    def variable(self, place: Place, value: Any) -> _Variable | None:
        packer = Packer(self.file.most, self, place)
        if not packer._has_dumped(value):
            return None
        digest = hashlib.sha256(stream := packer.file.getvalue())
        for buffer in packer.buffers:
            digest.update(buffer.raw())
        return _Variable(place, digest.digest(), _Pickled(stream, packer.buffers))

    def _has_dumped(self, value: Any) -> bool:
        try:
            self.dump(value)
        except TooLarge:
            raise
        except Exception:
            return False
        return True

    def reducer_override(self, value: Any) -> Any:
        if module := self.scan.note(value):
            self.named.add(module)
        if self.place and (reduced := self.scan.reduced(value, self.place)):
            return reduced
        if isinstance(value, type):
            if value.__module__ == "__main__" or "<locals>" in value.__qualname__:
                _classes[id(value)] = self.classes[id(value)] = value
        elif isinstance(value, _MEMOIZED) and not self._goes_by_name(value):
            self.scan.memoized.append(value)
            return _memoized, (value.__wrapped__, value.cache_parameters())
        elif isinstance(value, CodeType):
            # cloudpickle may drop the file's name, which a traceback needs. Version 2 of marshal
            # gives the same bytes each time, but lacks some kinds of constant.
            bare = value.replace(co_consts=(None,) * len(value.co_consts))
            return _code, (marshal.dumps(bare, 2), value.co_consts)
        elif type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return _reduced_array(value)
        elif is_instance(value, "torch", "Tensor") and _is_plain_tensor(value):
            return sys.modules["torch"].from_numpy, (value.numpy(),)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            return self._with_all_globals(value, reduced)
        return reduced

    def _goes_by_name(self, memoized: Any) -> bool:
        """Not if a worker could not import it, or it is a variable's and must be compared."""
        module, name = memoized.__module__, getattr(memoized, "__qualname__", "")
        with suppress(AttributeError):
            if attrgetter(name)(sys.modules.get(module)) is memoized:
                return module != "__main__" and not (self.place and own_module(module))
        return False

    def _with_all_globals(self, fn: FunctionType, reduced: Any) -> Any:
        """cloudpickle sends only those that the code names, and `globals()` may find any."""
        known = fn.__globals__
        if "globals" not in facts_of(fn.__code__).globals or id(known) in self._whole_globals:
            return reduced
        self._whole_globals.add(id(known))
        others = {}
        for name, value in list(known.items()):
            trial = Packer(self.file.most)
            trial._whole_globals = set(self._whole_globals)
            if not name.startswith("__") and trial._has_dumped(value):
                others[name] = value
        make, arguments, state, *_, set_state = reduced
        return make, arguments, (set_state, state, others), None, None, _fill_globals


def _fill_globals(fn: FunctionType, whole_state: Any) -> None:
    set_state, state, others = whole_state
    set_state(fn, state)
    fn.__globals__.update(others)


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


def own_module(name: Any) -> ModuleType | None:
    """The module, if it is the user's and goes to workers by name."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    if module is None or name in ("__main__", "__mp_main__") or is_library_module(name):
        return None
    by_value = tuple(f"{other}." for other in cloudpickle.list_registry_pickle_by_value())
    is_importable = vars(module).get("__spec__") is not None
    return module if is_importable and not f"{name}.".startswith(by_value) else None


def _place_of(value: Any) -> Place | None:
    """Where a function or a class is found in a module of the user's."""
    if own_module(value.__module__) is None:
        return None
    place = (value.__module__, *getattr(value, "__qualname__", "").split("."))
    found = _value_at(place)
    return place if value is (found.__func__ if type(found) is staticmethod else found) else None


def _members(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})


def _value_at(place: Place) -> Any:
    value: Any = sys.modules.get(place[0], _ABSENT)
    for name in place[1:]:
        value = _members(value).get(name, _ABSENT)
    return value


class _ModuleScan:
    """Finds what the pickled code can reach in the user's modules."""

    def __init__(self) -> None:
        self.words: set[str] = set()
        self.texts: set[str] = set()
        self.modules: set[str] = set()
        self.holders: dict[Place, None] = {}
        """The modules, classes and objects whose members it can reach, outermost first."""
        self.memoized: list[Any] = []
        self._held: set[str] = set()
        """The modules that the code has as values, and so may take any attribute of."""
        self._functions: list[tuple[str, CodeFacts]] = []
        """The name and the facts of each function, other than a constructor."""
        self._seen: set[Place] = set()
        self._listings: dict[str, tuple[dict[str, int], dict[int, str]]] = {}
        self._waiting: deque[Place] = deque(_LIBRARY_SETTINGS)

    @property
    def assigned(self) -> list[str]:
        """The globals, attributes and keys that the code sets while it runs."""
        return sorted({name for _, facts in self._functions for name in facts.assigned})

    def note(self, value: Any) -> str | None:
        """To be called with each object that is pickled. Gives the user's module that it needs."""
        if isinstance(value, FunctionType) and not is_library_file(value.__code__.co_filename):
            self._note_code(value)
        if isinstance(value, ModuleType):
            return self._note_module(vars(value).get("__name__"))
        if not (isinstance(value, (type, FunctionType, _MEMOIZED)) and (place := _place_of(value))):
            return None
        self.modules.add(place[0])
        self._want(place[:2])
        if isinstance(value, type):
            self._note_class(value, place)
        else:  # A library's decorator goes by name, and hides what it wraps.
            known = vars(value)
            for inner in (known.get("__wrapped__"), *dict(known.get("registry", {})).values()):
                if isinstance(inner, FunctionType) and own_module(inner.__module__):
                    self._note_code(inner)
                    self._want_globals(inner)
        return place[0]

    def _note_module(self, name: Any) -> str | None:
        if own_module(name) is None:
            return None
        self.modules.add(name)
        self._held.add(name)
        return str(name)

    def _note_class(self, kind: type, place: Place) -> None:
        for base in kind.__bases__:
            self.note(base)
        for name, member in list(vars(kind).items()):
            is_pythons = name.endswith("_") and name.startswith("_") and not callable(member)
            if not is_pythons and not (isinstance(member, Enum) and type(member) is kind):
                self._want((*place, name))

    def _note_code(self, fn: FunctionType) -> None:
        facts = facts_of(fn.__code__)
        self.words |= facts.words
        held = [*(fn.__defaults__ or ()), *map(fn.__globals__.get, facts.globals)]
        with suppress(ValueError):
            held += [cell.cell_contents for cell in fn.__closure__ or ()]
        texts = facts.texts | {value for value in held if type(value) is str}
        self.texts |= texts
        if fn.__name__ not in ("__init__", "__post_init__"):
            self._functions.append((fn.__name__, facts))
        if facts.words & _FINDS_MODULES:
            for text in texts:
                self._note_module(text)
        for name, level, _ in facts.imports:
            with suppress(ImportError):
                name = resolve_name("." * level + name, fn.__globals__.get("__package__"))
                self._note_module(name)
                self._note_module(name.partition(".")[0])

    def _want(self, place: Place) -> None:
        if place not in self._seen:
            self._seen.add(place)
            self._waiting.append(place)

    def _want_globals(self, fn: FunctionType) -> None:
        if (module := own_module(fn.__globals__.get("__name__"))) is not None:
            self.modules.add(module.__name__)
            names = facts_of(fn.__code__).globals
            for name in _variables_of(module.__name__) if names & _FINDS_GLOBALS else sorted(names):
                self._want((module.__name__, name))

    def _order(self, place: Place) -> int:
        """Where its variable stands in its module."""
        return self._listing(place[0])[0].get(place[1], 0)

    def _listing(self, module: str) -> tuple[dict[str, int], dict[int, str]]:
        """The number of each variable, and the first name of each value."""
        if module not in self._listings:
            known = dict(vars(sys.modules[module]))
            names = {id(value): name for name, value in reversed(known.items())}
            self._listings[module] = {name: i for i, name in enumerate(known)}, names
        return self._listings[module]

    def reduced(self, value: Any, within: Place) -> Any:
        """For what is in a variable. A function goes as its code, and keeps its module's globals.

        An object that an earlier variable holds goes by that name, so that `is` still finds it.
        """
        owner = within[0]
        if type(value) is object or own_module(type(value).__module__):
            place = (owner, self._listing(owner)[1].get(id(value), ""))
            if _value_at(place) is value and self._order(place) < self._order(within):
                self._want(place)
                return _value_at, (place,)
        if not isinstance(value, FunctionType):
            return None
        name = value.__globals__.get("__name__")
        module = own_module(name)
        if module is None or vars(module) is not value.__globals__:
            return None
        if name != owner and "<" in value.__qualname__:  # Its module need not be imported.
            return None
        self._want_globals(value)
        names = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__")
        attributes = {**vars(value), **{name: getattr(value, name) for name in names}}
        state = attributes, value.__closure__ or ()
        return _empty_function, (module.__name__, value.__code__), state, None, None, _fill_function

    def variables(self, pack: Callable[[Place, Any], _Variable | None]) -> list[_Variable]:
        """`pack` notes what it meets, and gives None for what does not pickle."""
        packed, unfit = list[_Variable](), list[Place]()
        for place, value in self._values():
            if (variable := pack(place, value)) is not None:
                packed.append(variable)
                continue
            unfit.append(place)
            if len(place) < _DEEPEST and _is_namespace(value):
                self.note(type(value))
                for name in list(_members(value)):
                    self._want((*place, name))
        # Without the connection that a function has opened, a flag must not say that it is open.
        made_on_first_use = set(self.assigned)
        withheld = {
            (*place[:-1], name)
            for place in unfit
            if place[-1] in made_on_first_use
            for name in self._assigned_with(place[-1])
        }
        packed.sort(key=lambda variable: self._order(variable.place))
        return [variable for variable in packed if variable.place not in withheld]

    def _assigned_with(self, name: str) -> Iterator[str]:
        """All that is set by the functions that set `name`, and by those that call them."""
        setters = {function for function, facts in self._functions if name in facts.assigned}
        for _, facts in self._functions:
            if name in facts.assigned or setters & facts.words:
                yield from facts.assigned

    def _values(self) -> Iterator[tuple[Place, Any]]:
        while self._waiting:
            place = self._waiting.popleft()
            if (value := _value_at(place)) is not _ABSENT and value is not os.environ:
                self.holders[place[:-1]] = None
                yield place, value
            for module in () if self._waiting else sorted(self._held):
                for name in _variables_of(module):
                    if name in self.words or _FINDS_ATTRIBUTES & self.words:
                        self._want((module, name))


def _variables_of(module: str) -> list[str]:
    return [name for name in list(vars(sys.modules[module])) if not name.startswith("__")]


def _is_namespace(value: Any) -> bool:
    """Whether its parts may be sent one by one, which a library's object may not survive."""
    kinds = dict, SimpleNamespace, Namespace, functools.cached_property  # noqa: TID251
    return isinstance(value, kinds) or own_module(type(value).__module__) is not None


def _memoized(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _empty_function(module: str, code: CodeType) -> FunctionType:
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(fn: FunctionType, state: tuple[dict[str, Any], tuple[CellType, ...]]) -> None:
    for name, value in state[0].items():
        setattr(fn, name, value)
    for ours, theirs in zip(fn.__closure__ or (), state[1], strict=True):
        with suppress(ValueError):  # It is empty.
            ours.cell_contents = theirs.cell_contents


_received: dict[Place, bytes] = {}
"""In a worker: the digest that each variable last came with."""
_first_members: dict[str, dict[Place, dict[str, Any]]] = {}
"""In a worker, by module: what it and its classes and objects held before any work ran."""


def reload_module(module: ModuleType) -> None:
    _first_members.pop(module.__name__, None)
    importlib.reload(module)


class Unpacked:
    """One epoch's work, which has arrived in a worker."""

    def __init__(self, parts: list[Any]) -> None:
        whole = pickle.loads(parts[0], buffers=parts[1:])
        pickled, variables, holders, assigned, self._dtype = whole
        modules = {place[0] for place in holders if _imports(place[0])}
        self._variables = [variable for variable in variables if variable.place[0] in modules]
        for place in holders:
            if place[0] in modules:
                _unset(place, assigned)
        _received.clear()
        self.restore_settings()
        reader = pickled.reader()
        self.work = reader.load()
        self._classes = {id(kind): key for key, kind in reader.load().items()}
        """For each class that came by value, its key in the parent."""
        self.meters: list[Meter] = reader.load()

    def dumps(self, value: Any, keep_apart: Callable[[Any], bool] | None = None) -> bytes:
        """Pickles something for the way back."""
        file = io.BytesIO()
        pickler = _ReplyPickler(file, protocol=5, buffer_callback=keep_apart)
        pickler.classes = self._classes
        pickler.dump(value)
        return file.getvalue()

    def restore_settings(self) -> bool:
        """Other work may have brought other settings since. Whether any variable was new."""
        if self._dtype or _torch_dtype():
            sys.modules["torch"].set_default_dtype(self._dtype or sys.modules["torch"].float32)
        if all(_received.get(place) == digest for place, digest, _ in self._variables):
            return False
        packer = Packer()
        for variable in self._variables:
            _install(variable, packer)
            _received[variable.place] = variable.digest
        for memoized in packer.scan.memoized:
            memoized.cache_clear()
        return True


def _imports(module: str) -> bool:
    with suppress(Exception):  # If the work needs the module, it will say so itself.
        return bool(importlib.import_module(module))
    return False


def _install(variable: _Variable, packer: Packer) -> None:
    place, digest, pickled = variable
    holder, value = _value_at(place[:-1]), _value_at(place)
    if holder is None or holder is _ABSENT:
        return
    ours = None if value is _ABSENT else packer.variable(place, value)
    if ours is None or ours.digest != digest:
        try:
            _assign(holder, place[-1], value := pickled.reader().load())
        except Exception as error:
            raise ImportError(f"{'.'.join(map(str, place))} cannot be set: {error}") from error
    if _is_namespace(value):
        _first_members.setdefault(place[0], {})[place] = dict(_members(value))


def _unset(place: Place, names: list[str]) -> None:
    """Takes back what earlier work has made on first use, and the flags that say so.

    If such a value does not pickle, the parent has no other to send in its place.
    """
    members = _members(holder := _value_at(place))
    first = _first_members.setdefault(place[0], {}).setdefault(place, dict(members))
    for name in members.keys() & names:
        value = first.get(name, _ABSENT)
        was_unset = value is _ABSENT or isinstance(value, (NoneType, int, str))
        if was_unset and not isinstance(members[name], ModuleType):
            _assign(holder, name, value)


def _assign(holder: Any, name: str, value: Any) -> None:
    if value is _ABSENT and isinstance(holder, type):
        type.__delattr__(holder, name)
    elif value is _ABSENT:
        del _members(holder)[name]
    elif isinstance(holder, type):
        type.__setattr__(holder, name, value)
    else:
        _members(holder)[name] = value


def _original_class(key: int) -> type:
    """A class that went to a worker by value comes back as itself, not as a copy."""
    return _classes[key]


class _ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles each of `classes` as its key in the parent."""

    classes: dict[int, int]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.classes:
            return _original_class, (self.classes[id(value)],)
        return super().reducer_override(value)
