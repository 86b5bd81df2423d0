"""The folder of a Keras checkpoint, which may be remote, and shared by several ranks."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import fsspec
from fsspec.implementations.local import LocalFileSystem

from feedline._core.world import World
from feedline._storage.files import reason_for
from feedline.errors import PlanError, StateError, redacted

VERSION = 1
_FORMAT = "feedline-keras-checkpoint"
_POSITION = "feedline-position.json"
_MODEL_PREFIX = "feedline-model-"


def _rank_of(model: str) -> int:
    suffix = model.rpartition(".")[2]
    return int(suffix) if suffix.isdecimal() else 0


class CheckpointFolder:
    """Each checkpoint's model gets a folder of its own, and replacing one small file then switches
    to it, so a kill at any moment leaves weights and a position that belong together.

    Ranks need no lock. Each deletes only folders that no other rank can switch to, and one that
    sees a lower rank at work here leaves the writing to it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._url = os.fspath(path)
        try:
            self._files, self._root = fsspec.core.url_to_fs(self._url, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise PlanError(
                f"callback cannot use {redacted(self._url)}: {reason_for(error, None, self._url)}."
                "\n  Give a local folder, or a URL whose fsspec package is installed."
            ) from None
        self._is_local = isinstance(self._files, LocalFileSystem)
        self._position = f"{self._root}/{_POSITION}"

    def open(self, world: World) -> bool:
        """Starts a `fit`, and says whether there is a checkpoint to go on from."""
        self._world, self._earlier, self._restored = world, self._models(), ""
        return bool(self._files.exists(self._position))

    @contextmanager
    def latest(self) -> Iterator[tuple[dict[str, Any], Path]]:
        """The position, and a local folder with the model's files."""
        with tempfile.TemporaryDirectory() as copy:
            with self.reading():
                saved = json.loads(self._files.cat_file(self._position))
                if (saved["format"], saved["version"]) != (_FORMAT, VERSION):
                    raise ValueError(f"it has version {saved['version']}, and we read {VERSION}")
                self._restored = saved["model"]
                folder = f"{self._root}/{self._restored}"
                for file in () if self._is_local else self._files.find(folder):
                    self._files.get_file(file, f"{copy}/{file.rpartition('/')[2]}")
            yield saved, Path(folder if self._is_local else copy)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, KeyError, TypeError, BadZipFile) as error:
            raise StateError(
                f"The checkpoint in {redacted(self._url)} cannot be read: "
                f"{reason_for(error, None, self._url)}.\n"
                "  To start afresh, choose another folder or empty this one."
            ) from (error if self._is_local else None)

    def save(self, write_model: Callable[[Path], None], position: dict[str, Any]) -> None:
        rank = self._world.rank
        if any(_rank_of(model) < rank for model in self._models() - self._earlier):
            # Reading the weights may be a collective call, which every rank must make.
            with tempfile.TemporaryDirectory() as discarded:
                write_model(Path(discarded))
        else:
            model = _MODEL_PREFIX + os.urandom(6).hex() + (f".{rank}" if rank else "")
            header = {"format": _FORMAT, "version": VERSION, "model": model}
            write = self._write_here if self._is_local else self._upload
            write(f"{self._root}/{model}", write_model, json.dumps(header | position))
        with suppress(FileNotFoundError):  # Another rank has not saved yet, or has ended the fit.
            self._remove_own(but=json.loads(self._files.cat_file(self._position))["model"])

    def _write_here(self, name: str, write_model: Callable[[Path], None], position: str) -> None:
        folder = Path(name)
        folder.mkdir(parents=True)
        write_model(folder)
        (folder / _POSITION).write_text(position)
        for written in folder.iterdir():
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        os.replace(folder / _POSITION, self._position)

    def _upload(self, name: str, write_model: Callable[[Path], None], position: str) -> None:
        with tempfile.TemporaryDirectory() as staged:
            write_model(Path(staged))
            self._files.makedirs(name, exist_ok=True)
            for file in Path(staged).iterdir():
                self._files.put_file(str(file), f"{name}/{file.name}")
        self._files.pipe_file(self._position, position.encode())

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(self._position)
        self._remove_own(but=None)
        if self._is_local and self._world.size == 1:  # Another rank may be about to write there.
            with suppress(OSError):  # It holds files that are not ours.
                os.rmdir(self._root)

    def _models(self) -> set[str]:
        self._files.invalidate_cache()
        try:
            paths = self._files.ls(self._root, detail=False)
        except FileNotFoundError:
            return set()
        names = (path.rstrip("/").rpartition("/")[2] for path in paths)
        return {name for name in names if name.startswith(_MODEL_PREFIX)}

    def _remove_own(self, *, but: str | None) -> None:
        """Also those of the checkpoint that was restored, and of ranks that a larger run had."""
        for model in self._models() - {but}:
            rank = _rank_of(model)
            is_left_over = model in self._earlier and rank >= self._world.size
            if rank == self._world.rank or model == self._restored or is_left_over:
                with suppress(FileNotFoundError):  # Several ranks may try.
                    self._files.rm(f"{self._root}/{model}", recursive=True)
