"""What every hook needs: wrapping a function, finding the script's line, checking, and stopping.

The script is killed and not unwound, so that no `except`, `finally` or exit handler of its own can
go on to train or to save a checkpoint.
"""

import functools
import inspect
import json
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from feedline._adapters.callers import called_within
from feedline._adapters.probes.probe import Probe, no_side_effects
from feedline._checks.check import examine
from feedline._checks.context import Context, is_users_file
from feedline._checks.findings import Finding, Report, ReportBuilder
from feedline._checks.reading import Clock
from feedline._checks.registry import CODES
from feedline._script.command import SETTINGS
from feedline.errors import FeedlineError, printable

_set_aside: dict[str, str] = {}
"""For each file that the script would have overwritten: where it was saved instead."""
_DECORATORS = ("error_handler", "new_func", "wrapper")


@dataclass
class Job(Context):
    """What a script is about to train. Its hook may add to the report."""

    probe: Probe | None = None
    expect: Any = None
    epochs: int | None = None
    steps_per_epoch: int | None = None
    clock: Clock = field(default_factory=lambda: Clock(0))
    report: ReportBuilder = field(default_factory=lambda: ReportBuilder(_ignored()))
    failure: str | None = None
    """How its first step failed, for a report that finds no cause of that."""
    may_mask: bool = False
    """Whether the loop may deal with NaN in a way that was not seen."""
    caveat: str = ""
    """For the headline, if the hook checked less than a reader would think."""


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Has `owner.name(...)` call `hook(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return hook(original, *arguments, **keywords)

    setattr(owner, name, wrapped)


def note_line(original: Any, thing: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """A hook for a method, which notes on its object the line that called it."""
    vars(thing)["_feedline_line"] = script_line()
    return original(thing, *arguments, **keywords)


def protect_files(owner: Any, name: str, position: int, keyword: str, *, writes: bool) -> None:
    """Has a function that saves or loads use a spare file, in place of one that exists."""

    def elsewhere(path: Any) -> Any:
        if not isinstance(path, (str, os.PathLike)):
            return path
        key = os.path.realpath(path)
        if writes and key not in _set_aside and os.path.exists(key):
            folder = tempfile.mkdtemp(dir=_settings()["folder"])
            _set_aside[key] = os.path.join(folder, os.path.basename(path))
        return _set_aside.get(key, path)

    def hook(original: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if keyword in keywords:
            keywords[keyword] = elsewhere(keywords[keyword])
        arguments = tuple(elsewhere(a) if i == position else a for i, a in enumerate(arguments))
        return original(*arguments, **keywords)

    wrap(owner, name, hook)


def check_and_stop(describe: Callable[[], Job]) -> NoReturn:
    answer = {"problem": "Checking was interrupted.", "is_unknown": False}
    try:
        with no_side_effects():
            report = _report_on(describe())
        answer = {
            "line": script_line(),
            "text": str(report),
            "json": report.to_json(),
            "has_errors": bool(report.errors),
        }
    except FeedlineError as error:
        answer["problem"] = f"The data of {script_line()} cannot be checked.\n  {error}"
    except Exception as error:
        traceback.print_exc()
        kind = type(error).__name__
        answer["problem"] = f"Checking {script_line()} failed with the {kind} above."
    finally:
        _stop(answer)


def stop_at(code: str, message: str, fix: str, is_certain: bool = True) -> NoReturn:
    """For a fault that leaves nothing else to check."""
    job = Job([], caveat="could not check the data or the model")
    job.report.add(code, is_certain, message, fix)
    job.report.not_checked.append("Everything else, until this is mended.")
    check_and_stop(lambda: job)


def stop_unchecked(what: str) -> NoReturn:
    problem = f"{script_line()} {what}. It was stopped there, and nothing was checked."
    _stop({"problem": problem, "is_unknown": True})


def _report_on(job: Job) -> Report:
    job.clock = Clock(_settings()["time_budget"])
    report = examine(job) if job.parts else job.report.build(CODES)
    findings = [
        replace(found, severity="warning") if job.may_mask and found.code == "non-finite" else found
        for found in report.findings
    ]
    if job.failure and not any(found.severity == "error" for found in findings):
        fix = "Run the script to see the traceback."
        findings.append(Finding("model-failed", "error", printable(job.failure), fix))
    lacks_model = any(line.startswith("The model and the loss") for line in report.not_checked)
    return replace(
        report,
        _caveat=report._caveat or job.caveat or "could not try the model" * lacks_model,
        findings=sorted(findings, key=lambda found: found.severity),
        # Without a model, the hook has said why.
        not_checked=[line for line in report.not_checked if "no model= was given" not in line],
    )


def _settings() -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(os.environ[SETTINGS])
    return settings


def _ignored() -> frozenset[str]:
    return frozenset(_settings()["ignore"])


def _stop(answer: dict[str, Any]) -> NoReturn:
    try:
        folder = Path(_settings()["folder"])
        # Several ranks may get here at once.
        ours = folder / f"{os.getpid()}.json"
        ours.write_text(json.dumps(answer), "utf-8")
        ours.replace(folder / "answer.json")
    finally:
        # A launcher may have given this process a group of its own. Ours goes last.
        groups = dict.fromkeys([int(os.environ[f"{SETTINGS}_GROUP"]), os.getpgrp()])
        for group in groups:
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        os._exit(1)


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _is_users(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return is_users_file(path) or path == getattr(sys.modules["__main__"], "__file__", None)


def script_line() -> str:
    """The innermost line in the user's own files."""
    frame = next(filter(_is_users, _frames()), None)
    if frame is None:
        return os.path.basename(sys.argv[0])
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def function_called() -> str:
    """The library's function or class that this line has called."""
    codes = (frame.f_code for frame in takewhile(lambda frame: not _is_users(frame), _frames()))
    outermost = [code for code in codes if code.co_name not in _DECORATORS][-1]
    return outermost.co_qualname.removesuffix(".__init__").rpartition(".")[2]


def script_variables() -> Iterator[tuple[str, Any]]:
    """Innermost first, with the members of its dicts and of its own objects."""
    for frame in filter(_is_users, _frames()):
        for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]:
            yield name, value
            is_own = type(value).__module__ == frame.f_globals.get("__name__")
            members = getattr(value, "__dict__", None) if is_own else value
            if type(members) is dict:
                yield from ((key, item) for key, item in members.items() if isinstance(key, str))


def is_checking() -> bool:
    """Whether a check is calling, ours or the script's own `fl.check`, and so no training."""
    return called_within(("feedline._checks.", "feedline._script.torch_step"))
