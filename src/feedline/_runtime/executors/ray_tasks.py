"""A Ray task as the driver sees it: the rows that it sends, and the elements that come back."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from feedline._core.bases import Locate
from feedline._core.blocks import Block, Columns, Items
from feedline._core.positions import Positions
from feedline._core.user_code import Skipped
from feedline._runtime.executors.base import (
    Failure,
    Task,
    among_failures,
    block_of,
    outcomes,
    sound_rows,
)
from feedline._runtime.executors.ray_worker import with_sources
from feedline._runtime.executors.worker import PackedError, Reply, Unpicklable
from feedline._runtime.limits import stall_seconds
from feedline._storage.cache_folder import cache_root
from feedline._storage.files import Unavailable
from feedline.errors import DataError, PlanError, printable

_SHARE_FILES = (
    "Every node needs the files at the same absolute path, with the same size and time: use a "
    "shared file system, or copy them with rsync -a."
)


class Rows(NamedTuple):
    """The positions of a block's rows, and what names the source of each."""

    at: Positions
    locate: Locate


class WaitClock:
    """The times of the wait for one attempt at a task."""

    def __init__(self) -> None:
        self.began = self.had_room = time.monotonic()
        self.patience, self.has_ended = stall_seconds(), False


class RayTask(Task):
    """Consecutive elements for one worker. Those whose input has failed here are not sent."""

    def __init__(self, rows: Rows, inputs: Block, start: int) -> None:
        super().__init__(start, len(inputs))
        if not isinstance(inputs, Columns):
            inputs = Items(outcomes(inputs, Exception))
        self.at, self.sent = rows.at.pick(slice(start, self.stop)), inputs
        self.locate: Locate = lambda i: rows.locate(start + i)
        self._with_failures: Block | None = None
        if (sound := sound_rows(inputs)) is not None:
            chosen, self._with_failures = np.array(sound, np.int64), inputs
            self.at, self.sent = self.at.pick(chosen), inputs.take(chosen)
            self.locate = lambda i: rows.locate(start + sound[i])
        self.reference: Any = None
        self.clock: WaitClock | None = None
        self.losses = 0
        self._made: Columns | Items = Items([])

    @property
    def ready(self) -> int:
        return self.start + len(self._made)

    def row(self, row: int) -> RayTask:
        """A task for one of the rows that were sent."""
        return RayTask(Rows(self.at, self.locate), self.sent.slice(row, row + 1), row)

    def finish(self, made: Columns | Items) -> None:
        if self._with_failures is not None:
            made = Items(among_failures(self._with_failures, made))
        self._made, self.done = made, True
        self.sent, self._with_failures = Items([]), None

    def hand_over(self, start: int, stop: int) -> Block:
        part = self._made.slice(start - self.start, stop - self.start)
        return block_of(part.items) if isinstance(part, Items) else part


def elements_of(reply: Reply, locate: Locate, node: str, step: str) -> Columns | Items:
    """The reply's elements, with each error as a local run would raise it, in a `Failure`.

    Raises if the worker could not take up the work.
    """
    if reply.refusal is not None:
        raise _refusal(reply.refusal.unpacked(), node, step)
    items = reply.block.items if isinstance(reply.block, Items) else []
    for row, item in enumerate(items):
        if type(item) is Unpicklable:
            unfit = DataError(
                f"The result for {locate(row)} cannot be pickled to leave its worker "
                f"({item.reason}).\n  Return arrays, numbers and text."
            )
            items[row] = Failure(unfit)
        elif type(item) is PackedError:
            error: Any = _located(item, locate)
            if isinstance(error, Unavailable) or _exists_here(error):
                # It is no fault of the row, so it is never skipped.
                items[row] = Failure(_unseen(error, node, step))
            else:
                items[row] = Skipped(error) if item.is_skipped else Failure(error)
    return reply.block


def _located(packed: PackedError, locate: Locate) -> BaseException:
    def named(text: Any) -> Any:
        return with_sources(text, locate) if isinstance(text, str) else text

    error = replace(packed, trace=named(packed.trace)).unpacked()
    error.args = tuple(map(named, error.args))
    if hasattr(error, "__notes__"):
        error.__notes__ = list(map(named, error.__notes__))
    return error


def _exists_here(error: BaseException) -> bool:
    name = error.filename if isinstance(error, FileNotFoundError) else None
    return isinstance(name, (str, bytes, os.PathLike)) and os.path.exists(name)


def _unseen(error: BaseException, node: str, step: str) -> BaseException:
    advice = _SHARE_FILES
    if str(cache_root()) in str(error):
        advice = (
            "It is in the driver's cache folder. Set FEEDLINE_CACHE_DIR to a folder that all "
            "nodes share, before you build the dataset."
        )
    if isinstance(error, DataError):
        unseen = Unavailable(
            f"{step} cannot use a file on the Ray node {node}: "
            f"{str(error).splitlines()[0]}\n  {advice}"
        )
        unseen.__cause__ = error.__cause__
        return unseen
    note = f"The driver sees this file, and the Ray node {node} does not. {advice}"
    error.add_note(printable(note))
    return error


def _refusal(error: BaseException, node: str, step: str) -> BaseException:
    if isinstance(error, DataError) or _exists_here(error):
        return _unseen(error, node, step)
    refusal = PlanError(
        f"{step} cannot load the pipeline on the Ray node {node}: {error}.\n"
        "  Every node needs the driver's packages. Send modules of your own with "
        "ray.init(runtime_env={'py_modules': [...]}), which also keeps later edits from them."
    )
    refusal.__cause__ = error.__cause__
    return refusal
