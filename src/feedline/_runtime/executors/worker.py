"""What a worker does, in a process or on Ray: it takes up work, runs tasks, and packs replies."""

from __future__ import annotations

import gc
import linecache
import os
import pickle
import random
import re
import sys
import traceback
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from time import monotonic, perf_counter, thread_time
from typing import Any, TypeVar

from feedline._core.bases import Locate
from feedline._core.blocks import Columns, Items
from feedline._core.introspection import is_library_module
from feedline._core.opened_files import Access, recorded
from feedline._core.stacking import stack_alike
from feedline._core.user_code import Skipped
from feedline._runtime.executors.base import Failure
from feedline._runtime.executors.packing import Unpacked
from feedline.errors import DataError, printable

T = TypeVar("T")

_SEEDERS: dict[str, Callable[[Any, int], object]] = {
    "random": lambda module, _: module.seed(),
    "numpy.random": lambda module, _: module.seed(),
    "torch": lambda module, seed: module.default_generator.manual_seed(seed),
    "cv2": lambda module, seed: module.setRNGSeed(seed % 2**31),
    "tensorflow": lambda module, seed: module.random.set_seed(seed),
}
_SMALL_ROW_BYTES = 8 << 10
_SECONDS_BETWEEN_COLLECTIONS = 2
_UNNAMED = re.compile(r"<element (\d+) of a task>")
_BARE_FRAME = re.compile(r'^  File "(.*)", line (\d+), in .*\n(?!    )', re.MULTILINE)


@dataclass
class Reply:
    """A worker's answer to one task."""

    block: Columns | Items = field(default_factory=lambda: Items([]))
    """The results, with a `PackedError` or an `Unpicklable` for each that is missing."""
    refusal: PackedError | None = None
    """Why this worker cannot do the work at all."""
    opened: list[Access] = field(default_factory=list)
    seconds: float = 0
    cpu_seconds: float = 0
    readings: list[tuple[float, int]] = field(default_factory=list)
    """In a profile, the seconds and the elements of each step."""

    def outcomes(self, locate: Locate, step: str) -> list[Any]:
        """In the parent: the results, with each error as a run without workers would give it."""
        made = list(self.block)
        for row, item in enumerate(made):
            if type(item) is PackedError:
                error: Any = item.unpacked(locate)
                made[row] = Skipped(error) if item.is_skipped else Failure(error)
            elif type(item) is Unpicklable:
                unfit = DataError(
                    f"The result for {locate(row)} cannot be pickled to leave a worker of {step} "
                    f"({item.reason}).\n  Return arrays, numbers and text."
                )
                made[row] = Failure(unfit)
        return made


@dataclass
class Unpicklable:
    """Stands in for a result that cannot leave its worker."""

    reason: str


def unnamed(row: int) -> str:
    """Names a task's row in a worker. Only the parent knows its source, and puts that in."""
    return f"<element {row} of a task>"


_next_collection = monotonic() + _SECONDS_BETWEEN_COLLECTIONS


def unpack(parts: list[Any], key: Hashable) -> Unpacked:
    """The work for a new epoch. `key` is that of earlier work only if `parts` are the same."""
    global _next_collection
    work = Unpacked(parts)
    if monotonic() > _next_collection:  # A cycle may hold a model that the last epoch has loaded.
        gc.collect()
        _next_collection = monotonic() + _SECONDS_BETWEEN_COLLECTIONS
    _reseeder.start(key)
    return work


def return_to(work: Unpacked) -> None:
    """Makes this worker ready for `work` again. Other work may have run in it since."""
    if work.restore_settings():
        _reseeder.start(None)


def answer(work: Unpacked, compute: Callable[[], Columns | Items], records_files: bool) -> Reply:
    """Runs one task. `compute` may be called twice, and gives errors in the place of their rows."""

    def measured() -> Reply:
        began, cpu = perf_counter(), thread_time()
        reply = Reply(compute(), seconds=perf_counter() - began, cpu_seconds=thread_time() - cpu)
        reply.readings = [meter.drained() for meter in work.meters]
        return reply

    with recorded(records_files) as opened:
        reply = _reseeder.run(measured)
    reply.opened = opened
    return reply


def refusal(error: BaseException, work: Unpacked | None = None) -> bytes:
    """The pickled reply of a worker that cannot take up a task."""
    return pickle.dumps(Reply(refusal=_packed_error(error, work.dumps if work else pickle.dumps)))


def pickled(reply: Reply, work: Unpacked, keep_apart: Callable[[Any], bool] | None = None) -> bytes:
    """`keep_apart` is pickle's `buffer_callback`. The pickle may not use what it was given."""
    try:
        return work.dumps(replace(reply, block=_compact(reply.block, work)), keep_apart)
    except Exception:
        rows = [_sendable(row, work) for row in reply.block]
        return work.dumps(replace(reply, block=Items(rows)))


def _compact(block: Columns | Items, work: Unpacked) -> Columns | Items:
    """Small rows go by column, since pickling costs microseconds for each array or NumPy number."""
    if isinstance(block, Columns) or not block.items:
        return block
    if not {Failure, Skipped}.isdisjoint(map(type, block.items)):
        return Items([_with_error_packed(row, work) for row in block.items])
    if block.slice(0, 1).nbytes() >= _SMALL_ROW_BYTES:
        return block
    columns = stack_alike(block.items)
    return block if columns is None else Columns(columns, len(block))


def _with_error_packed(row: Any, work: Unpacked) -> Any:
    if type(row) not in (Failure, Skipped):
        return row
    return replace(_packed_error(row.error, work.dumps), is_skipped=type(row) is Skipped)


def _sendable(row: Any, work: Unpacked) -> Any:
    row = _with_error_packed(row, work)
    try:
        work.dumps(row)
    except Exception as error:
        return Unpicklable(str(error))
    return row


class WorkerTraceback(Exception):
    """Shown as the cause, since a traceback cannot leave its process."""


@dataclass
class PackedError:
    """An exception that keeps its type and its traceback, even if it does not pickle."""

    forms: list[bytes]
    """Pickles, from the most faithful to the least."""
    summary: str
    trace: str
    notes: list[str]
    """Some exceptions pickle without them."""
    is_skipped: bool = False

    def unpacked(self, locate: Locate = unnamed) -> BaseException:
        error: BaseException = RuntimeError(self.summary)
        for form in self.forms:
            with suppress(Exception):
                error = pickle.loads(form)
                break
        named = partial(_UNNAMED.sub, lambda found: printable(locate(int(found[1]))))
        error.args = tuple(named(part) if type(part) is str else part for part in error.args)
        if self.notes:
            error.__notes__ = list(map(named, self.notes))
        trace = _BARE_FRAME.sub(_with_source, named(self.trace).rstrip())
        error.__cause__ = WorkerTraceback(f"in a worker process\n{trace}")
        return error


def _with_source(frame: re.Match[str]) -> str:
    """The text of a notebook's cell is known only in this process."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return frame[0] + (f"    {line}\n" if line else "")


def _packed_error(error: BaseException, dumps: Callable[[Any], bytes]) -> PackedError:
    def or_repr(value: Any) -> Any:
        try:
            dumps(value)
        except Exception:
            return repr(value)
        return value

    forms, text = [], ""
    with suppress(Exception):
        text = str(error)
        # Unpickling calls __init__ with `args`, which for many classes fails or garbles the text.
        if str(pickle.loads(pickle.dumps(error))) == text:
            forms.append(dumps(error))
    arguments = tuple(map(or_repr, error.args))
    attributes = {name: or_repr(value) for name, value in vars(error).items()}
    summary = f"{type(error).__name__}: {text}"
    for kind in type(error).__mro__[:-2]:
        with suppress(Exception):
            same = kind is type(error)
            forms.append(dumps(_Rebuilt(kind, arguments if same else (summary,), attributes)))
    notes = list(map(str, getattr(error, "__notes__", ())))
    return PackedError(forms, summary, "".join(traceback.format_exception(error)), notes)


@dataclass
class _Rebuilt:
    """Unpickles as an exception, without a call of its `__init__`."""

    kind: type
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> Any:
        return _without_init, (self.kind, self.arguments, self.attributes)


def _without_init(kind: Any, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error


class _Reseeder:
    """Keeps workers from repeating each other's random numbers.

    Every worker starts with equal copies of the generators that a function or its modules hold.
    This seeds the global ones at once, and the others once a task has drawn from one. That task is
    then run again. So a function that only reads a generator, or builds a table from it at its
    first call, gets the same in every worker.
    """

    def __init__(self) -> None:
        self._states: list[tuple[Any, bytes]] = []
        self._modules: set[str] = set()
        self._is_first_task = False
        self._key: Hashable = None
        self._without_generators: set[Hashable] = set()
        """The keys of work that had none after its first task. Looking for them takes long."""

    def start(self, key: Hashable) -> None:
        """To be called after anything has been unpickled or imported."""
        _seed_globals()
        self._key, self._is_first_task = key, key not in self._without_generators
        if self._is_first_task:
            self._states = []
            self._states = [(generator, _state(generator)) for generator in _generators()]
            self._modules = set(sys.modules)

    def run(self, task: Callable[[], T]) -> T:
        result = task()
        has_drawn = any(_state(generator) != state for generator, state in self._states)
        if not (has_drawn or self._is_first_task or len(sys.modules) != len(self._modules)):
            return result
        # The function may have made a generator, or imported a module that seeds one.
        imported = set(sys.modules) - self._modules
        known, generators = {id(generator) for generator, _ in self._states}, _generators()
        has_drawn |= self._is_first_task and any(id(found) not in known for found in generators)
        has_drawn |= any(name in _SEEDERS or not is_library_module(name) for name in imported)
        self._modules, self._is_first_task = set(sys.modules), False
        if generators:
            self._without_generators.discard(self._key)
        elif self._key is not None:
            self._without_generators.add(self._key)
        _seed_globals()
        if not has_drawn:
            return result
        self._states = []
        for generator in generators:
            _reseed(generator)
        return task()


def _seed_globals() -> None:
    for name, seed in _SEEDERS.items():
        if name in sys.modules and is_library_module(name):
            seed(sys.modules[name], int.from_bytes(os.urandom(7)))


def _generators() -> list[Any]:
    """All of this process but the global ones. A NumPy `Generator` is its bit generator."""
    objects, bases = gc.get_objects(), [random.Random]
    shared = [vars(random)["_inst"]]
    if numpy := sys.modules.get("numpy.random"):
        bases += [numpy.BitGenerator, numpy.RandomState]
        shared += [numpy.mtrand._rand, numpy.get_bit_generator()]
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, tuple(bases))}
    found = _of_type(objects, {kind for kind in kinds if not issubclass(kind, random.SystemRandom)})
    if torch := sys.modules.get("torch"):
        shared.append(torch.default_generator)
        # The collector lists neither these, nor a dict or a tuple that holds nothing else.
        while objects := gc.get_referents(*objects):
            found += _of_type(objects, {torch.Generator})
            objects = [held for held in _of_type(objects, {dict, tuple}) if not gc.is_tracked(held)]
    return list({id(one): one for one in found if id(one) not in map(id, shared)}.values())


def _of_type(objects: list[Any], kinds: set[type]) -> list[Any]:
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))


def _state(generator: Any) -> bytes:
    if hasattr(generator, "manual_seed"):
        return bytes(generator.get_state().numpy())
    return pickle.dumps(generator.__getstate__())


def _reseed(generator: Any) -> None:
    if hasattr(generator, "manual_seed"):
        generator.seed()
    elif isinstance(generator, random.Random):
        random.Random.seed(generator)
    elif hasattr(generator, "random_raw"):
        generator.__setstate__(type(generator)().__getstate__())
    else:  # A `RandomState` keeps a normal number in hand, besides its bit generator.
        generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})


_reseeder = _Reseeder()
