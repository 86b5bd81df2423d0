"""`feedline verify`: reads everything, and names what is damaged."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from feedline._cli.source import Source
from feedline._core.stage import MOST_AT_ONCE
from feedline._dataset import Dataset
from feedline._formats.npy import arrays_in_archive
from feedline._runtime.run import Iteration
from feedline._runtime.skips import Skips
from feedline._storage.cache_folder import cache_root
from feedline.errors import DataError, PlanError


@dataclass
class Findings(Skips):
    rows: int = 0
    damage: list[str] = field(default_factory=list)

    def add(self, step: str, error: Exception, count: int) -> None:
        self.damage.append(
            " ".join([str(error).partition("\n")[0], *getattr(error, "__notes__", ())])
        )


def read_through(dataset: Dataset, findings: Findings | None) -> int:
    """Reads and counts every row. What is skipped goes to `findings`."""
    rows = 0
    with closing(Iteration(findings)) as run, closing(run.open(dataset._plan, 0, None)) as stage:
        while (chunk := stage.read(MOST_AT_ONCE)) is not None:
            rows += len(chunk.block.computed())
    return rows


def verified(source: Source) -> Findings:
    with _empty_cache():
        if source.format in ("npy", "npz", "idx"):
            return _arrays(source)
        if source.format == "images":
            return _images(source)
        return _records(source.listed(source.files))


def _records(source: Source) -> Findings:
    findings = Findings()
    try:
        findings.rows = read_through(source.read(on_error="skip"), findings)
    except DataError as error:
        findings.add("", error, 1)
        if len(source.files) > 1:  # One file must not keep the others from being read.
            each = [_records(one) for one in _each_file(source)]
            findings.rows = sum(one.rows for one in each)
            named = [*findings.damage, *(line for one in each for line in one.damage)]
            findings.damage = list(dict.fromkeys(named))
    if not findings.damage:
        return findings
    # A stream takes its schema from the first rows, which a sound file may contradict later.
    try:
        return Findings(rows=read_through(source.read(), None))
    except (DataError, PlanError):
        return findings


def _each_file(source: Source) -> Iterator[Source]:
    return (source.listed([file]) for file in source.files)


def _arrays(source: Source) -> Findings:
    findings = Findings()
    for one in _each_file(source):
        try:
            parts = [one]
            if source.format == "npz" and "columns" not in source.options:
                arrays = arrays_in_archive(one.files[0])
                parts = [one.given(columns=[name]) for name, a in arrays.items() if a.shape]
            findings.rows += max(map(_rows_of_array, parts), default=0)
        except DataError as error:
            findings.add("", error, 1)
    return findings


def _rows_of_array(source: Source) -> int:
    try:
        return read_through(source.read(streaming=True), None)
    except PlanError:  # Fortran order.
        return read_through(source.read(streaming=False), None)


def _images(source: Source) -> Findings:
    findings = Findings()
    decoded = source.read().decode_image("image", size=(8, 8), on_error="skip")
    findings.rows = read_through(decoded, findings)
    return findings


@contextmanager
def _empty_cache() -> Iterator[None]:
    """A cached copy would hide damage that left the file's size and time as they were."""
    root, before = cache_root(), os.environ.get("FEEDLINE_CACHE_DIR")
    with tempfile.TemporaryDirectory(dir=root if os.access(root, os.W_OK) else None) as folder:
        os.environ["FEEDLINE_CACHE_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["FEEDLINE_CACHE_DIR"]
            os.environ.update({} if before is None else {"FEEDLINE_CACHE_DIR": before})
