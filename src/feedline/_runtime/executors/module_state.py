"""Gives the user's modules in a worker the code and the values that they have in the parent.

A worker imports a module by name, and so would miss a variable that was set at run time, and run
a file that has been edited since the parent read it. The parent therefore sends each variable,
function and class member that the work can reach. The worker replaces those that differ from its
own, and leaves the others as its import made them.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from feedline._core.introspection import facts_of, is_library_file, is_library_module

Place = tuple[str, ...]
"""A module's name, and the attributes or keys that lead from it to a value."""

_MEMOIZED = type(functools.cache(abs))
_DEEPEST = 6
_ABSENT = object()
_LIBRARY_SETTINGS = (("PIL.Image", "MAX_IMAGE_PIXELS"), ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"))


class Variable(NamedTuple):
    """A pickled variable, function or class member of one of the user's modules."""

    place: Place
    digest: bytes
    pickled: Any


Pack = Callable[[Place, Any], Variable | None]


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


class ModuleScan:
    """Finds what the pickled code can reach in the user's modules."""

    def __init__(self) -> None:
        self.words: set[str] = set()
        self.texts: set[str] = set()
        self.modules: set[str] = set()
        self._held: set[str] = set()
        """The modules that the code has as values, and so may take any attribute of."""
        self._assigned: set[str] = set()
        self._seen: set[Place] = set()
        self._listings: dict[str, tuple[dict[str, int], dict[int, str]]] = {}
        self._waiting: deque[Place] = deque(_LIBRARY_SETTINGS)

    def note(self, value: Any) -> None:
        """To be called with each object that is pickled."""
        if isinstance(value, ModuleType):
            self._note_module(vars(value).get("__name__"))
        elif isinstance(value, (type, FunctionType, _MEMOIZED)) and (place := _place_of(value)):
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
        if isinstance(value, FunctionType) and not is_library_file(value.__code__.co_filename):
            self._note_code(value)

    def _note_module(self, name: Any) -> None:
        if own_module(name) is not None:
            self.modules.add(name)
            self._held.add(name)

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
        self.texts.update(facts.texts, (value for value in held if type(value) is str))
        if fn.__name__ not in ("__init__", "__post_init__"):
            self._assigned |= facts.assigned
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
            for name in sorted(facts_of(fn.__code__).globals):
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
        if isinstance(value, _MEMOIZED) and own_module(value.__module__):
            return _memoized, (value.__wrapped__, value.cache_parameters())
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

    def variables(self, pack: Pack) -> list[Variable]:
        """`pack` notes what it meets, and gives None for what does not pickle."""
        packed: list[Variable] = []
        made_on_first_use = set()
        for place, value in self._values():
            if (variable := pack(place, value)) is not None:
                packed.append(variable)
                continue
            if place[-1] in self._assigned:
                made_on_first_use.add(place[:-1])
            if len(place) < _DEEPEST and _is_namespace(value):
                self.note(type(value))
                for name in list(_members(value)):
                    self._want((*place, name))
        # Without the connection that a function has opened, a flag must not say that it is open.
        return [
            variable
            for variable in sorted(packed, key=lambda variable: self._order(variable.place))
            if variable.place[:-1] not in made_on_first_use
            or variable.place[-1] not in self._assigned
        ]

    def _values(self) -> Iterator[tuple[Place, Any]]:
        while self._waiting:
            place = self._waiting.popleft()
            if (value := _value_at(place)) is not _ABSENT and value is not os.environ:
                yield place, value
            for module in () if self._waiting else sorted(self._held):
                for name in list(vars(sys.modules[module])):
                    if {name, "getattr"} & self.words and not name.startswith("__"):
                        self._want((module, name))


def _is_namespace(value: Any) -> bool:
    """Whether its parts may be sent one by one, which a library's object may not survive."""
    if isinstance(value, (dict, SimpleNamespace, Namespace, functools.cached_property)):
        return True
    return own_module(type(value).__module__) is not None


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


_received: dict[Place, tuple[Any, bytes]] = {}
"""The digest that each variable last came with, beside the spec that a reload would replace."""


def install(
    variables: list[Variable],
    pack: Pack,
    unpickle: Callable[[Any], Any],
) -> bool:
    """In a worker. Whether anything was new."""
    is_new = is_changed = False
    for place, digest, pickled in variables:
        try:
            received = importlib.import_module(place[0]).__spec__, digest
        except Exception:  # If the work needs the module, it will say so itself.
            continue
        earlier = _received.get(place, (None, b""))
        # After a change, a variable that is the same may still hold the object that was replaced.
        if earlier[0] is received[0] and earlier[1] == digest and not is_changed:
            continue
        holder, value = _value_at(place[:-1]), _value_at(place)
        ours = None if value is _ABSENT else pack(place, value)
        has_holder = holder is not None and holder is not _ABSENT
        if has_holder and (ours is None or ours.digest != digest):
            try:
                _assign(holder, place[-1], unpickle(pickled))
            except Exception as error:
                raise ImportError(f"{'.'.join(map(str, place))} cannot be set: {error}") from error
            is_changed = True
        _received[place], is_new = received, True
    for variable in variables if is_changed else ():
        if isinstance(memoized := _value_at(variable.place), _MEMOIZED):
            memoized.cache_clear()
    return is_new


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, type):
        type.__setattr__(holder, name, value)
    else:
        _members(holder)[name] = value
