"""Runs a task in a worker, in a process or on Ray, and packs the reply."""

from __future__ import annotations

import linecache
import pickle
import re
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import perf_counter, thread_time
from typing import Any

from feedline._core.blocks import Columns, Items
from feedline._core.opened_files import Access, recorded
from feedline._core.stacking import stack_alike
from feedline._core.user_code import Skipped
from feedline._runtime.executors.base import Failure
from feedline._runtime.executors.packing import Unpacked
from feedline._runtime.executors.reseeding import Reseeder

_SMALL_ROW_BYTES = 8 << 10
_BARE_FRAME = re.compile(r'^  File "(.*)", line (\d+), in .*\n(?!    )', re.MULTILINE)
_reseeder = Reseeder()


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


@dataclass
class Unpicklable:
    """Stands in for a result that cannot leave its worker."""

    reason: str


def activate(work: Unpacked, is_new: bool) -> None:
    """Makes this worker ready for `work`. Other work may have run in it since."""
    if is_new or work.restore_settings():
        _reseeder.start()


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
    return pickle.dumps(Reply(refusal=packed_error(error, work.dumps if work else pickle.dumps)))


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
    if not {Failure, Skipped, PackedError}.isdisjoint(map(type, block.items)):
        return Items([_with_error_packed(row, work) for row in block.items])
    if block.slice(0, 1).nbytes() >= _SMALL_ROW_BYTES:
        return block
    columns = stack_alike(block.items)
    return block if columns is None else Columns(columns, len(block))


def _with_error_packed(row: Any, work: Unpacked) -> Any:
    if type(row) not in (Failure, Skipped):
        return row
    return replace(packed_error(row.error, work.dumps), is_skipped=type(row) is Skipped)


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
    is_skipped: bool = False

    def unpacked(self) -> BaseException:
        error: BaseException = RuntimeError(self.summary)
        for form in self.forms:
            with suppress(Exception):
                error = pickle.loads(form)
                break
        trace = _BARE_FRAME.sub(_with_source, self.trace.rstrip())
        error.__cause__ = WorkerTraceback(f"in a worker process\n{trace}")
        return error


def _with_source(frame: re.Match[str]) -> str:
    """The text of a notebook's cell is known only in this process."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return frame[0] + (f"    {line}\n" if line else "")


def packed_error(error: BaseException, dumps: Callable[[Any], bytes]) -> PackedError:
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
    return PackedError(forms, summary, "".join(traceback.format_exception(error)))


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
