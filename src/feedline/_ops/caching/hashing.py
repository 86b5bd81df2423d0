"""Hashes any Python value by what it holds and does, alike in every process."""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import hashlib
import importlib
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from feedline._core.chainable import Chainable
from feedline._core.introspection import (
    environment_names,
    facts_of,
    is_library_file,
    is_library_module,
    library_version,
)
from feedline._core.node import Node
from feedline._core.opened_files import stamp_of
from feedline._core.values import is_instance
from feedline._ops.caching.revisions import REVISIONS, is_private, revision_of, tag_of
from feedline._storage.files import File, Files

_SLAB_BYTES = 16 << 20
_GLANCED = 256
_DEEPEST = 120
"""Within Python's limit on recursion, at up to six calls a level."""
_SCALARS = frozenset({float, bool, complex, type(None), type(...), type(NotImplemented), range})
_NO_EFFECT = (type(threading.Lock()), type(threading.RLock()), logging.Logger)
_RUNS_UNSEEN_CODE = ("eval", "exec", "globals", "__import__")
_WHERE_AND_HOW = ("origin", "process", "tuner", "notes", "remarks")
"""The fields that say where a step was built, on how many workers it runs, and what it tells."""
_AT_LINE = re.compile(r" at ((?:(?! at )[^:])+:\d+)")
_LONGEST_PATH = 1024
_CLASS_BOOKKEEPING = re.compile(
    r"__(dict|weakref|module|doc|firstlineno|slotnames|annotat\w+|orig_bases|parameters"
    r"|dataclass_\w+|classdict\w*)__|_abc_impl|_value2member_map_"
)


class Hasher:
    """Unless it is `thorough`, it reads only the start of large arrays and collections."""

    def __init__(self, *, thorough: bool) -> None:
        self.limit = None if thorough else _GLANCED
        self.unknown: list[str] = []
        """What could not be hashed, in words."""
        self.words: set[str] = set()
        """The names that the user's code mentions, where it may run."""
        self._all_words: set[str] = set()
        self.uses_feedline = False
        self._texts: dict[str | None, set[str]] = {}
        """What that code holds, by the key or attribute under which it was found."""
        self._key: str | None = None
        self._origins: set[str] = set()
        self._sha = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._namespaces: dict[Any, set[str]] = {}
        """The user's modules and classes, each with the members that have been hashed."""
        self._trail: list[str] = []
        self._depth = 0
        self._may_run, self._in_users_step = True, False

    def hexdigest(self) -> str:
        """Of a module, the members count that some code mentions.

        Of a class all count, but the others only after those: nothing in them is an obstacle.
        """
        self._in_users_step = True
        self._members(lambda holder, name: _may_be_used(holder, name, self.words))
        texts = {text for group in self._texts.values() for text in group}
        for name in environment_names(self.words, texts, os.environ):
            self.add((name, os.environ[name]))
        self._may_run = False
        self._members(
            lambda holder, name: (
                isinstance(holder, type) or _may_be_used(holder, name, self._all_words)
            )
        )
        if self.uses_feedline:  # A function may build steps of its own.
            self.add(sorted(item for item in REVISIONS.items() if item[0] in self._all_words))
        return self._sha.hexdigest()

    def texts(self) -> set[str]:
        """Those that the code has, or can get by a key or an attribute that it mentions."""
        keys = {None, *self.words, *self._texts.get(None, ())}
        return {text for key in keys & self._texts.keys() for text in self._texts[key]}

    def _members(self, is_wanted: Callable[[Any, str], bool]) -> None:
        while pending := [
            (holder, name)
            for holder in sorted(self._namespaces, key=lambda holder: holder.__name__)
            for name in sorted(vars(holder).keys() - self._namespaces[holder], key=str)
            if is_wanted(holder, name)
        ]:
            for holder, name in pending:
                self._namespaces[holder].add(name)
                if not (isinstance(holder, type) and _CLASS_BOOKKEEPING.fullmatch(name)):
                    self._named(f"{holder.__name__}.{name}", vars(holder)[name])

    def _note_texts(self, *texts: str) -> None:
        if self._in_users_step and self._may_run:
            self._texts.setdefault(self._key, set()).update(texts)

    def _note_words(self, *words: str) -> None:
        self._all_words.update(words)
        if self._may_run:
            self.words.update(words)

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind is str or kind is bytes:
            if kind is str and " at " in value and not self._in_users_step:
                value = self._without_lines(value)
            content = value if kind is bytes else value.encode("utf-8", "surrogatepass")
            self._sha.update(b"%b%d:%b" % (b"b" if kind is bytes else b"s", len(content), content))
            if kind is str and len(value) < _LONGEST_PATH:
                self._note_texts(value)
        elif kind is int or kind in _SCALARS:
            self._tag(hex(value) if kind is int else repr(value))
        elif kind is tuple:
            self._each("tuple", value)
        elif isinstance(value, np.generic):
            self._array(np.asarray(value), "scalar")
        elif isinstance(value, Node) and value.row_mapping.passes_through:
            self.add(value.inputs[0])
        elif id(value) in self._seen:
            self._tag(f"again {self._seen[id(value)][0]}")
        elif self._depth > _DEEPEST:
            self._cannot("holds objects that are nested too deeply")
        else:
            self._seen[id(value)] = (len(self._seen), value)  # Kept, so that its id is not reused.
            self._depth += 1
            self._composite(value)
            self._depth -= 1

    def _tag(self, text: str) -> None:
        self._sha.update(text.encode("utf-8", "surrogatepass") + b"\0")

    def _each(self, tag: str, items: Any) -> None:
        self._tag(f"{tag} {len(items)}")
        for item in items if self.limit is None else islice(items, self.limit):
            self.add(item)

    def _named(self, name: str, value: Any) -> None:
        self._tag(name)
        self._trail.append(name)
        self._under(None, value)
        self._trail.pop()

    def _under(self, key: str | None, value: Any) -> None:
        outer, self._key = self._key, key
        self.add(value)
        self._key = outer

    def _cannot(self, what: str) -> None:
        self._tag("unknown")
        if self._may_run:
            self.unknown.append(" > ".join(self._trail[-4:]) + f" {what}")

    def _composite(self, value: Any) -> None:
        kind = type(value)
        if kind is list:
            self._each("list", value)
        elif kind in (dict, MappingProxyType):
            self._tag(f"dict {len(value)}")
            for key, item in islice(value.items(), self.limit):
                self._under("", key)
                self._under(key if type(key) is str else self._key, item)
        elif isinstance(value, PurePath):
            self._each("path", (str(value),))
        elif value is os.environ or value is os.getenv:
            self._note_words("environ")  # The variables that the code names are hashed at the end.
        elif isinstance(value, (set, frozenset)):
            self._set(value)
        elif kind in (np.ndarray, np.memmap):
            self._array(value, "array")
        elif kind in (bytearray, memoryview):
            self.add(bytes(value))
        elif isinstance(value, Chainable):
            self.add(value._plan)
        elif isinstance(value, Files):
            self._each("files", value)  # What else lies in their folder does not count.
        elif isinstance(value, File):
            self._file(value)
        elif isinstance(value, ModuleType):
            self._module(value)
        elif isinstance(value, type):
            self._class(value)
        elif kind is FunctionType:
            self._function(value)
        elif _is_own_record(value):
            self._own_record(value)
        elif (parts := _parts_of(value)) is not None:
            self._each(kind.__name__, parts)
        else:
            self._by_pickle_protocol(value)

    def _set(self, items: Any) -> None:
        """Its order differs from one process to the next."""
        self.add(type(items))
        if {*map(type, items)} in ({str}, {bytes}, {int}):
            return self._each("set", sorted(items))
        outer, seen, digests = self._sha, self._seen, []
        for item in items:
            self._sha, self._seen = hashlib.sha256(), dict(seen)
            self.add(item)
            digests.append(self._sha.digest())
        self._sha, self._seen = outer, seen
        return self._each("set", sorted(digests))

    def _array(self, array: Any, tag: str) -> None:
        self._tag(f"{tag} {array.dtype} {array.shape}")
        rows = np.atleast_1d(array)[: self.limit]
        if array.dtype.names:  # The padding between a record's fields is not content.
            for name in array.dtype.names:
                self._array(rows[name], name)
        elif array.dtype.hasobject:
            self._each("objects", rows.reshape(-1).tolist())
        elif rows.size:
            step = max(1, _SLAB_BYTES // max(1, rows[:1].nbytes))
            for start in range(0, len(rows) if self.limit is None else 1, step):
                slab = np.ascontiguousarray(rows[start : start + step])
                self._sha.update(slab.reshape(-1).view(np.uint8).data)

    def _file(self, file: File) -> None:
        if not file.stamp and file.content is None:
            self._cannot(f"holds {file.path}, whose server tells no time of change")
        self._each("file", (file.identity, file.size, file.stamp, file.touched, file.content))
        self.add(file.archive)

    def _own_record(self, record: Any) -> None:
        """A step, or a part of one: its name and fields, and not what it has worked out from them.

        A field counts only where it is not at its default, so adding one refills no cache.
        """
        outer = self._trail, self._in_users_step
        if isinstance(record, Node):
            self._origins.add(record.origin)
            self._in_users_step = False
            # Two forms of a step may have the same fields, and differ in their settings.
            settings = record.settings() if record.inputs else None
            self.add((record.inputs, record.name, revision_of(record.name), settings))
            self._trail, self._in_users_step = [record.label], record.calls_user_code
        else:
            self.add(type(record))
        state = record.__getstate__()  # Without what it has loaded, if it says so.
        state = state if isinstance(state, dict) else {}
        for field in sorted(dataclasses.fields(record), key=lambda field: field.name):
            value = state.get(field.name, getattr(record, field.name))
            counts = field.metadata.get("affects_results", True) and not _is_default(value, field)
            if counts and field.name not in _WHERE_AND_HOW:
                self._named(field.name, value)
        self._trail, self._in_users_step = outer

    def _without_lines(self, text: str) -> str:
        """A step may keep its own label, or an earlier step's, for its messages."""
        return _AT_LINE.sub(lambda at: "" if at[1] in self._origins else at[0], text)

    def _library(self, module: str, name: str = "") -> None:
        package = module.partition(".")[0]
        if package == "feedline":  # Neither where it is written counts, nor how.
            if self._in_users_step:
                self.uses_feedline |= not name[:1].isupper()
                self._note_words(name)
            self._tag(f"feedline {name} {revision_of(name)}")
        else:
            self._note_words(package, name)
            self._tag(f"{module}.{name} {library_version(module)}")

    def _module(self, module: ModuleType) -> None:
        if is_library_module(module.__name__):
            self._library(module.__name__)
        else:
            self._tag(f"module {module.__name__}")
            self._namespaces.setdefault(module, set())

    def _class(self, kind: type) -> None:
        members = vars(kind)
        if not is_library_module(str(kind.__module__)) or any(map(_is_users, members.values())):
            self._each(f"class {kind.__name__}", (type(kind), *kind.__bases__))
            self._namespaces.setdefault(kind, set())
        elif is_private(kind):
            self._tag(f"feedline {tag_of(kind)}")
        else:
            self._library(str(kind.__module__), kind.__qualname__)

    def _function(self, fn: FunctionType) -> None:
        code = fn.__code__
        if code.co_filename == functools.__file__ and hasattr(fn, "registry"):
            self.add(fn.registry)  # All else in a `singledispatch` is its memo.
            return
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # Not assigned yet.
                value = ...
            self._named(name, value)
        if is_library_file(code.co_filename):
            self._library(str(fn.__globals__.get("__name__")), code.co_qualname)
            if "<locals>" in code.co_qualname:
                self.add((fn.__defaults__, fn.__kwdefaults__, vars(fn).get("__wrapped__")))
            return
        facts = facts_of(code)
        self._note_words(*facts.words)
        outer, self._key = self._key, None
        self._note_texts(*facts.texts)
        self._tag(f"{sys.implementation.cache_tag} {facts.digest}")
        self.add((fn.__defaults__, fn.__kwdefaults__, dict(vars(fn))))
        self._key = outer
        for name in sorted(facts.globals):
            if name in fn.__globals__:
                self._named(name, fn.__globals__[name])
            elif name in _RUNS_UNSEEN_CODE:
                self._cannot(f"calls {name}()")
        if "import_module" in facts.words:
            self._cannot("calls import_module()")
        for name, level, wanted in facts.imports:
            self._import("." * level + name, fn.__globals__.get("__package__"), wanted)

    def _import(self, name: str, package: str | None, wanted: Iterable[str]) -> None:
        """Runs an `import` that stands inside a function, to see what it would get."""
        # The statement may never run. If it does, the function gets the error itself.
        try:
            module = importlib.import_module(name, package)
        except (Exception, SystemExit):
            return self._tag("missing")
        for attribute in wanted:
            with suppress(Exception, SystemExit):
                if not hasattr(module, attribute):
                    importlib.import_module(f"{module.__name__}.{attribute}")
        return self.add((module, sys.modules.get(module.__name__.partition(".")[0])))

    def _by_pickle_protocol(self, value: Any) -> None:
        """Any other object says what it is made of. Nothing is pickled."""
        kind = type(value)
        self.add(kind)
        wrapped = None
        with suppress(Exception):  # A dict with attributes raises KeyError.
            wrapped = value.__wrapped__ if callable(value) else None
        self.add(wrapped)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            reduced = None
        if isinstance(reduced, tuple):
            items = [None if part is None else list(part) for part in reduced[3:5]]
            self._each("object", (*reduced[:3], *items))
        elif isinstance(reduced, str) and reduced.replace(".", "_").isidentifier():
            self._each("global", (reduced, getattr(value, "__dict__", None)))
        elif wrapped is None or not is_library_module(kind.__module__):
            self._cannot(f"holds a {kind.__name__}")


def _is_own_record(value: Any) -> bool:
    """One with a `__reduce__` of its own has fields that are only notes on its past use."""
    kind: Any = type(value)
    ours = dataclasses.is_dataclass(value) and kind.__module__.startswith("feedline.")
    return ours and (isinstance(value, Node) or kind.__reduce__ is object.__reduce__)


def _is_default(value: Any, field: dataclasses.Field[Any]) -> bool:
    """Text or a number that has come through JSON or pickle is equal, but another object."""
    is_plain = type(value) is type(field.default) and type(value) in (str, int, float)
    return value is field.default or (is_plain and value == field.default)


def _may_be_used(holder: Any, name: str, words: set[str]) -> bool:
    """By code with these words; or in a class, by Python or by a library's base class."""
    if not isinstance(holder, type):
        return name in words or ("getattr" in words and not name.startswith("__"))
    return (
        name in words
        or name.startswith("__")
        or any(
            name in vars(base) and is_library_module(str(base.__module__))
            for base in holder.__mro__
        )
    )


def _is_users(value: Any) -> bool:
    if not isinstance(value, FunctionType):
        return False
    return not is_library_module(str(value.__globals__.get("__name__")))


def _parts_of(value: Any) -> tuple[Any, ...] | None:
    """For objects that the pickle protocol refuses, or describes anew in each process."""
    if isinstance(value, (*_NO_EFFECT, GetSetDescriptorType, MemberDescriptorType)):
        return ()
    if value is sys.stdout or value is sys.stderr:
        return ()
    if isinstance(value, MethodType):
        return (value.__func__, value.__self__)
    if isinstance(value, BuiltinFunctionType):
        return (value.__qualname__, value.__self__, sys.modules.get(value.__module__))
    if isinstance(value, property):
        return (value.fget, value.fset)
    if isinstance(value, (staticmethod, classmethod)):
        return (value.__func__,)
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, np.dtype):
        return (str(value),)
    if isinstance(value, np.vectorize):
        return (value.pyfunc, value.otypes, value.excluded, value.signature)
    if is_instance(value, "torch", "Tensor") and value.layout == sys.modules["torch"].strided:
        flat = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
        return (str(value.dtype), tuple(value.shape), flat.numpy())
    if is_instance(value, "h5py", "Dataset") and (stamp := stamp_of(value.file.filename)):
        return (value.name, stamp)
    return None
