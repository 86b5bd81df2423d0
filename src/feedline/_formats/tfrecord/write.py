"""`write_tfrecord`, and the files that it writes."""

from __future__ import annotations

import os
import re
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import closing, contextmanager, suppress
from itertools import chain, groupby, repeat
from typing import Any

import numpy as np

from feedline._core.arguments import flag, one_of, whole_number
from feedline._core.blocks import Block, Columns, Items, joined
from feedline._core.origin import here
from feedline._core.positions import LONGEST, Endless
from feedline._core.ragged import column_bytes
from feedline._core.structure import Index
from feedline._core.values import UnfitValue, own
from feedline._dataset import Dataset
from feedline._formats.tfrecord.encode import FeatureConverter, Strings, examples, framed
from feedline._formats.tfrecord.scan import LONGEST_RECORD
from feedline._kernels.copying import Buffer
from feedline._runtime.looking import large_blocks
from feedline._storage.files import reason_for
from feedline._storage.listing import open_url
from feedline.errors import DataError, FeedlineError, PlanError

_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_SUFFIXES = re.compile(r"(\.(tfrecords?|tfrec|records?|tfr))?(\.(gz|gzip|zz|zlib))?$")

_Step = tuple[str | None, str]
"""A file to move, and its new name; or None, and a name to remove."""

_WRITER = "write_tfrecord"
_BLOCK_BYTES, _BYTES_A_FIELD, _MOST_ROWS = 4 << 20, 4 << 10, 4096
_JOINED_AT_ONCE = 32


def write_tfrecord(
    data: Dataset | Iterable[Mapping[str, Any]] | Iterable[bytes],
    path: str | os.PathLike[str],
    *,
    num_shards: int | None = None,
    shard_size: int | None = None,
    compression: str | None = None,
    round_floats: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Writes a record for each dict (or `bytes`) of `data`, in order, and returns the files' paths.

    `num_shards` files of equal length, or files of `shard_size` records, are named as in
    train-00000-of-00004.tfrecord. `compression` is "gzip", "zlib" or "none"; by default gzip if
    the name ends in .gz. Files get their names only once all are whole, and replace those of an
    earlier write only with `overwrite=True`.

    Features hold bytes, int64 or float32, so a float that float32 would change is an error unless
    `round_floats=True`. An array is written flat, and a list of lists as a feature list.

    >>> rows = fl.from_arrays({"x": np.ones((5, 2, 3), "float32"), "name": list("abcde")})
    >>> paths = fl.write_tfrecord(rows, "memory://example/train.tfrecord", num_shards=2)
    >>> fl.read_tfrecord(paths, schema=rows.element_spec).peek()["x"].shape
    (2, 3)
    """
    step = here(_WRITER)
    _check_data(data, step)
    if not isinstance(path, (str, os.PathLike)) or not (path := os.fspath(path)):
        raise PlanError(f"{step} needs the data first and then a path, not {repr(path)[:80]}.")
    if compression is None:
        compression = "gzip" if path.endswith((".gz", ".gzip")) else "none"
    one_of(compression, "compression", _WRITER, "gzip", "zlib", "none")
    sizes, least = _shard_sizes(data, num_shards, shard_size, step)
    converter = FeatureConverter(step, flag(round_floats, "round_floats", _WRITER))
    overwrite = flag(overwrite, "overwrite", _WRITER)
    with (
        ShardWriter(path, compression, storage_options or {}, overwrite, step) as files,
        closing(_blocks(data)) as blocks,
    ):
        room = 0
        for buffer, bounds in _encoded(blocks, converter, step):
            while len(bounds) > 1:
                if room == 0:
                    files.begin()
                    room = next(sizes)
                count = min(room, len(bounds) - 1)
                files.write(buffer[bounds[0] : bounds[count]])
                bounds, room = bounds[count:], room - count
        while len(files.unfinished) < least:
            files.begin()
        return files.publish(numbered=num_shards is not None or shard_size is not None)


def _check_data(data: Any, step: str) -> None:
    if isinstance(data, Dataset):
        if data._plan.batch_depth:
            raise PlanError(
                f"{step} got batches, each of which would become one record.\n"
                "  Write the dataset before batch(), or add unbatch()."
            )
        if isinstance(length := data._plan.length, Endless):
            raise PlanError(f"{step} needs an end, and {length.step} has none.\n  Add take(n).")
    elif isinstance(data, (str, bytes, Mapping)) or not isinstance(data, Iterable):
        raise PlanError(
            f"{step} needs a dataset or an iterable of dicts, and then a path, but got "
            f"{type(data).__name__} first.\n  For a dict of columns, pass fl.from_arrays(columns)."
        )


def _shard_sizes(
    data: Any, num_shards: int | None, shard_size: int | None, step: str
) -> tuple[Iterator[int], int]:
    """The most records in each file, and the least number of files."""
    if num_shards is None:
        size = LONGEST if shard_size is None else whole_number(shard_size, "shard_size", _WRITER)
        return repeat(size), 1
    count = whole_number(num_shards, "num_shards", _WRITER, most=1_000_000)
    if shard_size is not None:
        raise PlanError(f"{step} got both num_shards= and shard_size=. Give one of them.")
    known = (
        isinstance(data._plan.length, int) if isinstance(data, Dataset) else isinstance(data, Sized)
    )
    if not known and count > 1:
        raise PlanError(
            f"{step} cannot cut data of unknown length into {count:,} equal shards.\n"
            "  Say how many records each should hold, as in shard_size=10_000."
        )
    size, larger = divmod(len(data) if known else 0, count)
    sizes = [size + (number < larger) for number in range(count - 1)]
    return chain(filter(None, sizes), [LONGEST]), count


def _blocks(data: Any) -> Generator[Block, None, None]:
    if not isinstance(data, Dataset):
        yield from _in_blocks(map(_snapshot, data))
        return
    plan, progress = data._cursor.upcoming()
    with closing(large_blocks(plan, progress.epoch)) as blocks:
        for are_columns, run in groupby(blocks, lambda block: isinstance(block, Columns)):
            yield from (_gathered if are_columns else _regrouped)(run)


def _regrouped(blocks: Iterator[Block]) -> Iterator[Block]:
    return _in_blocks(chain.from_iterable(blocks))


def _gathered(blocks: Iterator[Block]) -> Iterator[Block]:
    """Small blocks joined, so that they share the cost that each field has in each block."""
    waiting: list[Block] = []
    held = 0
    for block in blocks:
        waiting.append(block)
        held += block.nbytes()
        if held >= _block_bytes(getattr(block, "data", None)):
            yield joined(waiting)
            waiting, held = [], 0
        elif len(waiting) == _JOINED_AT_ONCE:
            waiting = [joined(waiting)]
    yield joined(waiting) if waiting else Items([])


def _block_bytes(row: Any) -> int:
    return max(_BLOCK_BYTES, _BYTES_A_FIELD * len(row) if isinstance(row, dict) else 0)


def _snapshot(value: Any) -> Any:
    """A generator may fill one dict, list or array again for each row."""
    if isinstance(value, (str, bytes, int, float, np.generic)):
        return value
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_snapshot, value))
    try:
        return own(value)
    except UnfitValue:
        return value  # The converter refuses it, and names the field and the record.


def _in_blocks(rows: Iterator[Any]) -> Iterator[Block]:
    """Each row is weighed, for large ones may follow small ones."""
    items, held = [], 0
    for row in rows:
        items.append(row)
        held += _bytes_in(row)
        if len(items) == _MOST_ROWS or (held >= _BLOCK_BYTES and held >= _block_bytes(row)):
            yield Items(items)
            items, held = [], 0
    yield Items(items)


def _bytes_in(value: Any) -> int:
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list):
        return 8 + column_bytes(value)
    elif value and type(value[0]) in (int, float):
        return 16 * len(value)
    return sum([16 if type(item) in (int, float) else _bytes_in(item) for item in value])


def _encoded(
    blocks: Iterator[Block], converter: FeatureConverter, step: str
) -> Iterator[tuple[Buffer, Index]]:
    first, raw = 0, None
    for block in filter(len, blocks):
        if isinstance(block, Columns) and isinstance(block.data, dict) and not raw:
            raw, payloads = False, examples(converter.of_columns(block.data, first), len(block))
        else:
            rows = list(block)
            raw = isinstance(rows[0], bytes) if raw is None else raw
            for number, row in enumerate(rows, first):
                if not isinstance(row, bytes if raw else Mapping):
                    raise DataError(
                        f"{step} needs every element to be a dict, or every one to be bytes, and "
                        f"element {number:,} is {type(row).__name__}.\n"
                        '  Name the fields first, as in map(lambda x, y: {"x": x, "y": y}).'
                    )
            payloads = (
                Strings.of(rows) if raw else examples(converter.of_rows(rows, first), len(rows))
            )
        if (longest := int(payloads.sizes.max())) > LONGEST_RECORD:
            raise DataError(
                f"{step} cannot write record {first + int(payloads.sizes.argmax()):,}: it has "
                f"{longest:,} bytes, and the limit is {LONGEST_RECORD:,}.\n  Cut it into several."
            )
        yield framed(payloads)
        first += len(block)


class ShardWriter:
    """Writes the files of one call, which get their names only once all of them are whole.

    Leaving the `with` block removes whatever was not published.
    """

    def __init__(
        self, path: str, compression: str, options: Mapping[str, Any], overwrite: bool, step: str
    ) -> None:
        self.compression, self.overwrite, self.step = compression, overwrite, step
        self.filesystem, location = open_url(path, step, options)
        self.is_local = "file" in self.filesystem.protocol
        self.path = path
        with self._errors_reworded():
            is_folder = path.endswith(("/", os.sep)) or self.filesystem.isdir(location)
        if is_folder:
            raise PlanError(
                f"{step} needs the name of a file, and {path} is a folder.\n"
                f"  Try {path.rstrip('/') + '/train.tfrecord'!r}; shards are named after it."
            )
        name = location.rpartition("/")[2]
        self.folder, self.shown_folder = location.removesuffix(name), path.removesuffix(name)
        self.stem = _SUFFIXES.sub("", name)
        self.suffix = name[len(self.stem) :]
        self.unfinished: list[str] = []
        self._stream: Any = None
        self._packer: Any = None
        self._mark = os.urandom(6).hex()
        with self._errors_reworded():
            self._earlier_files()
        if self.is_local:
            os.makedirs(self.folder, exist_ok=True)

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *failure: Any) -> None:
        if self._stream is not None:
            with suppress(Exception):
                self._stream.close()
        for location in self.unfinished:
            with suppress(Exception):
                self.filesystem.rm_file(location)

    @contextmanager
    def _errors_reworded(self) -> Iterator[None]:
        """A store's own errors quote URLs and headers, with their credentials."""
        try:
            yield
        except Exception as error:
            if self.is_local or isinstance(error, FeedlineError):
                raise
            raise DataError(
                f"{self.step} cannot write {self.path}: {self._reason(error)}."
            ) from None

    def _reason(self, error: Exception) -> str:
        return reason_for(error, self.filesystem.storage_options, self.path)

    def _earlier_files(self) -> list[str]:
        """Those of any earlier write to this path: left beside ours, they would be read with it."""
        ours = re.compile(
            rf"{re.escape(self.stem)}(-\d{{5,}}-of-\d{{5,}})?{re.escape(self.suffix)}"
        )
        self.filesystem.invalidate_cache()
        try:
            found = self.filesystem.ls(self.folder or "/", detail=False)
        except FileNotFoundError:
            return []
        names = sorted(filter(ours.fullmatch, (path.rpartition("/")[2] for path in found)))
        if names and not self.overwrite:
            raise PlanError(
                f"{self.step} would replace {self.shown_folder}{names[0]}"
                f"{f' and {len(names) - 1:,} more' * (len(names) > 1)}.\n"
                "  Pass overwrite=True, or choose another name."
            )
        return names

    def begin(self) -> None:
        """Ends the current shard and starts the next. Readers pass over its hidden name."""
        self._end()
        hidden = f".{self.stem[:100]}.{self._mark}.{len(self.unfinished):05}.part"
        self.unfinished.append(self.folder + hidden)
        with self._errors_reworded():
            self._stream = self.filesystem.open(self.unfinished[-1], "wb")
        bits = _WINDOW_BITS.get(self.compression)
        self._packer = bits and zlib.compressobj(wbits=bits)

    def write(self, content: Buffer) -> None:
        with self._errors_reworded():
            self._stream.write(self._packer.compress(content) if self._packer else content.data)

    def _end(self) -> None:
        if self._stream is None:
            return
        with self._errors_reworded():
            if self._packer:
                self._stream.write(self._packer.flush())
            if self.is_local:  # After a power cut, a file may have its name and not its content.
                self._stream.flush()
                os.fsync(self._stream.fileno())
            self._stream.close()
        self._stream = None

    def publish(self, numbered: bool) -> list[str]:
        self._end()
        count = len(self.unfinished)
        marks = [f"-{number:05}-of-{count:05}" * numbered for number in range(count)]
        names = [self.stem + mark + self.suffix for mark in marks]
        with self._errors_reworded():
            old = self._earlier_files()
        # Stopped anywhere, this order leaves an incomplete set, which readers refuse: never a full
        # set that is part old and part new, and never a folder in which the data is just absent.
        steps: deque[_Step] = deque((None, name) for name in old[1:])
        steps.append((self.unfinished[0], names[0]))
        steps += [(None, name) for name in old[:1] if name != names[0]]
        steps += zip(self.unfinished[1:], names[1:], strict=True)
        self.unfinished = []  # From here on they may be the only whole version, so they are kept.
        try:
            self._carry_out(steps)
        except Exception:
            self._finish(steps)
        except BaseException:
            self._finish(steps)
            raise
        return [self.shown_folder + name for name in names]

    def _carry_out(self, steps: deque[_Step]) -> None:
        while steps:
            source, name = steps[0]
            if source is None:
                self.filesystem.rm_file(self.folder + name)
            else:
                (os.replace if self.is_local else self.filesystem.mv)(source, self.folder + name)
            steps.popleft()

    def _finish(self, steps: deque[_Step]) -> None:
        """Goes on after Ctrl-C or a failure, which may have come just after a step was done."""
        try:
            self.filesystem.invalidate_cache()
            if steps and not self.filesystem.exists(steps[0][0] or self.folder + steps[0][1]):
                steps.popleft()
            self._carry_out(steps)
        except Exception as error:  # Each store has error types of its own.
            reason = self._reason(error)
            raise DataError(
                f"{self.step} cannot replace {self.shown_folder}{steps[0][1]}: {reason}.\n"
                "  Every new shard is whole. Those without their name yet are kept, numbered, as "
                f"{self.shown_folder}.{self.stem[:100]}.{self._mark}.*.part. Rename them, or write "
                "again."
            ) from None
