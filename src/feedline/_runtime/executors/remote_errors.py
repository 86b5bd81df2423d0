"""Carries an exception out of a worker with its type and traceback, even if it does not pickle."""

import linecache
import pickle
import re
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_BARE_FRAME = re.compile(r'^  File "(.*)", line (\d+), in .*\n(?!    )', re.MULTILINE)


class WorkerTraceback(Exception):
    """Shown as the cause, since a traceback cannot leave its process."""


@dataclass
class PackedError:
    forms: list[bytes]
    """Pickles, from the most faithful to the least."""
    summary: str
    trace: str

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
