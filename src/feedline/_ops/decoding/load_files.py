"""`load_files`."""

import glob
import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from feedline._core.blocks import mapped
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node
from feedline._core.opened_files import stamp_of
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.spec import Spec
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.values import UnfitValue
from feedline._ops.decoding.decoder import UnreadFile, one_field, raising_or_skipping
from feedline._ops.field_step import FieldStep, NeverSkipped, SkipsUnfitRows
from feedline._ops.named_fields import Place, values_at
from feedline._runtime.looking import large_blocks
from feedline._runtime.run import Iteration, iteration_of
from feedline._storage.files import File, Unavailable
from feedline._storage.listing import URL, local_path
from feedline._storage.paths import remote_file
from feedline._storage.random_access import Read, read_all, read_local, remote_content
from feedline.errors import PlanError, printable, redacted

_MOST_NOTED = 4096


def load_files(
    self: D,
    field: Place = None,
    *,
    root: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    on_error: str = "raise",
) -> D:
    """Replaces a field of paths or URLs with the files' bytes, each when its row is read.

    Relative paths start at `root`, which is a folder or a URL, and by default the working
    directory as it is now. A file that is missing is a `DataError`. `on_error="skip"` leaves its
    row out, counts it in `ds.skipped`, and makes a stream.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.bin").write_bytes(b"abc")
    ...     fl.from_arrays({"file": ["a.bin"]}).load_files("file", root=folder).peek()
    {'file': b'abc'}
    """
    name, plan = "load_files", self._plan
    if not isinstance(root, (str, os.PathLike, type(None))):
        raise PlanError(f"{here(name)} needs root to be a folder, not {redacted(repr(root))[:80]}.")
    shown = start = "" if root is None else os.fsdecode(root)
    if not URL.match(shown) and not os.path.isdir(start := os.path.realpath(local_path(shown))):
        raise PlanError(
            f"{here(name)} found no folder {shown!r}.\n  The working directory is {os.getcwd()}."
        )
    kind = raising_or_skipping(plan, on_error, name, LoadFiles, _LoadOrSkip)
    node = kind(plan, one_field(field, name, "a path"), shown, start, storage_options)
    return self._then(node.checked())


@dataclass(frozen=True, eq=False, repr=False)
class LoadFiles(FieldStep):
    """Reads the file that each row names. It is a `LoadsFiles`."""

    shown_root: str = field(metadata={"affects_results": False})
    root: str = field(metadata={"affects_results": False})
    """Absolute, or a URL with its credentials. A cache goes by `file_versions` instead."""
    storage_options: Mapping[str, Any] | None = field(metadata={"affects_results": False})
    leaves_unread: bool = field(default=False, metadata={"affects_results": False})

    name = "load_files"

    def row_specs(self, specs: list[Spec]) -> list[Spec]:
        if specs[0].shape or specs[0].dtype != object:
            raise _no_path(str(specs[0]))
        return [Spec((), bytes)]

    def leaving_unread(self, key: Any) -> Node | None:
        is_ours = self.fields.places == ((key,),) and not self.row_mapping.by_content
        return replace(self, leaves_unread=True) if is_ours else None

    def compute(self, values: list[Any], rng: Any) -> list[Any]:
        name = _name(values[0])
        if self.leaves_unread and not URL.match(self._location(name)):
            # A decoder that skips damaged files must not skip missing ones.
            return [UnreadFile(partial(self._content, name, NeverSkipped))]
        return [self._content(name, UnfitValue)]

    def _content(self, name: str, refusal: type[UnfitValue], read: Read[Any] = read_all) -> Any:
        try:
            if URL.match(location := self._location(name)):
                return remote_content(self._remote(location))
            return read_local(location, read)[0]
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            advice = self._advice(name) if isinstance(error, FileNotFoundError) else ""
            raise refusal(
                f"names {self._shown(name)!r}, which cannot be read: {reason}.{advice}"
            ) from None

    def _location(self, name: str) -> str:
        if URL.match(name):
            return name
        if URL.match(self.root):
            return _within(self.root, name.replace("\\", "/"))
        location = os.path.join(self.root, name.removeprefix("file://"))
        if (name[0] == "~" or "\\" in name) and not os.path.lexists(location):
            # As it was typed, or written on Windows.
            return os.path.join(self.root, os.path.expanduser(name.replace("\\", "/")))
        return location

    def _remote(self, url: str) -> File:
        try:
            file = remote_file(url, self.label, self.storage_options)
        except PlanError as error:  # A store that is down or refuses is no reason to skip a row.
            raise Unavailable(str(error)) from None
        if file is None:
            raise FileNotFoundError(0, "the store has no such file")
        return file

    def _shown(self, name: str) -> str:
        is_whole = URL.match(name) or not self.shown_root
        return printable(redacted(name if is_whole else _within(self.shown_root, name)))

    def _advice(self, name: str) -> str:
        if URL.match(location := self._location(name)):
            return ""
        if longer := sorted(glob.glob(f"{glob.escape(location)}.*")):
            ending = longer[0].removeprefix(location)
            return f"\n  There is one that ends in {ending!r}. Add that to the names in a map."
        if name != name.strip() and os.path.exists(self._location(name.strip() or name)):
            return "\n  Strip the spaces around the names in a map."
        return f"\n  Relative paths start at {self.root}. Pass another folder as root=."

    @cached_property
    def _names_only(self) -> Node:
        """The input, without other fields where that is less work."""
        place = self.fields.places[0]
        narrow = place and isinstance(place[0], str) and self.input.narrowed(frozenset(place[:1]))
        return narrow or self.input

    def _names_in(self, element: Any) -> list[Any]:
        (value,) = values_at(element, self.fields.paths(element, self.label))
        return list(np.ravel(value)) if self.batch_depth else [value]

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        stage = super().open(run, epoch, state)
        if isinstance(stage, UnaryStage) and not self.batch_depth:
            latest = iteration_of(run).loaded_files.setdefault(self, {})
            stage.upstream = _NotingStage(self, stage.upstream, latest)
        return stage

    def shown_in(self, element: Any) -> str:
        """The file that a row names, for messages; "" if it names none."""
        with suppress(UnfitValue):
            return self._shown(_name(self._names_in(element)[0]))
        return ""

    def files_at(self, at: Positions) -> list[str]:
        if self.batch_depth:
            return []
        with closing(Iteration(only_looks=True)) as run:
            return list(filter(None, map(self.shown_in, self._names_only.read(at, run))))

    def file_versions(self) -> Iterator[object]:
        with closing(large_blocks(self._names_only, 0)) as blocks:
            for value in (v for block in blocks for row in block for v in self._names_in(row)):
                if not (isinstance(value, (str, bytes, os.PathLike)) and os.fspath(value)):
                    yield None
                elif not URL.match(location := self._location(os.fsdecode(value))):
                    yield location, stamp_of(location)
                elif (file := remote_file(location, self.label, self.storage_options)) is None:
                    yield None
                else:
                    yield file.identity, file.size, file.stamp, file.nonce


class _NotingStage(UnaryStage):
    """Notes the file of each row, since a stream cannot be asked again when a decoder fails."""

    def __init__(self, step: LoadFiles, upstream: Stage, latest: dict[bytes, str]) -> None:
        self.step, self.upstream, self.latest = step, upstream, latest

    def read(self, count: int) -> Chunk | None:
        if (chunk := self.upstream.read(count)) is None:
            return None
        latest, origins = self.latest, chunk.origins
        for key in list(latest)[:-_MOST_NOTED] if len(latest) > 2 * _MOST_NOTED else ():
            del latest[key]

        def noted(element: Any, i: int) -> Any:
            key, file = origins[i].tobytes(), self.step.shown_in(element)
            # Rows that were made from one row have one origin.
            latest[key] = file if latest.get(key, file) == file else ""
            return element

        rows = mapped(chunk.block, noted)
        return chunk.holding(rows.computed() if chunk.block.is_computed else rows)


def _within(folder: str, name: str) -> str:
    """A URL's query, and the archive that holds a folder, stay at the end."""
    mark = "::" if "::" in folder else "?" if folder.startswith("http") else "\0"
    inner, mark, outer = folder.partition(mark)
    return posixpath.join(inner, name) + mark + outer


def _name(value: Any) -> str:
    if value is None or (isinstance(value, str) and not value):
        raise UnfitValue("is missing.")
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise _no_path(type(value).__name__)
    if len(name := os.fsdecode(value)) > 1 << 14 or "\0" in name or not name:
        raise UnfitValue("is no path.\n  If it is a file's content already, leave out load_files.")
    return name


def _no_path(kind: str) -> UnfitValue:
    return UnfitValue(
        f"is {kind}, where a path is needed.\n"
        "  Make the path in a map, such as f\"{row['id']}.jpg\"."
    )


class _LoadOrSkip(LoadFiles, SkipsUnfitRows):
    """`load_files` with `on_error="skip"`."""
