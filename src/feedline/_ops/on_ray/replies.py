"""Turns a worker's reply into elements, and its errors into what a local run would raise."""

import os
from dataclasses import replace
from typing import Any

from feedline._core.bases import Locate
from feedline._core.blocks import Columns, Items
from feedline._core.user_code import Skipped
from feedline._ops.on_ray.work import with_sources
from feedline._ops.on_ray.worker import Reply
from feedline._runtime.executors.remote_errors import PackedError
from feedline._runtime.executors.task import Failure
from feedline._storage.cache_folder import cache_root
from feedline._storage.files import Unavailable
from feedline.errors import DataError, PlanError, printable

_SHARE_FILES = (
    "Every node needs the files at the same absolute path, with the same size and time: use a "
    "shared file system, or copy them with rsync -a."
)


def elements_of(reply: Reply, locate: Locate, step: str) -> Columns | Items:
    """Raises if the worker could not take up the work; a row's own error becomes a `Failure`."""
    if reply.refusal is not None:
        raise _refusal(reply.refusal.unpacked(), reply.node, step)
    block: Columns | Items = reply.block()
    for row, (packed, is_skipped) in reply.errors.items():
        assert isinstance(block, Items)
        error: Any = _located(packed, locate)
        if isinstance(error, Unavailable) or _exists_here(error):
            # It is no fault of the row, so it is never skipped.
            block.items[row] = Failure(_unseen(error, reply.node, step))
        else:
            block.items[row] = Skipped(error) if is_skipped else Failure(error)
    return block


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
