"""A cache on disk, as docs/formats.md defines it. Its folder may also hold files that are not ours.

An entry is a subfolder named feedline-v2-SLOT-FINGERPRINT. It is written elsewhere, and gets that
name when it is whole. Processes that fill the same cache never wait for each other, since each
may be the rank that the other is training with. Whoever reads an entry has a lease in it.
"""

from __future__ import annotations

import gc
import json
import os
import re
import sys
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, reduce
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns, Items
from feedline._core.positions import offsets_of
from feedline._core.ragged import Ragged, trusted_ragged
from feedline._core.structure import (
    Array,
    Index,
    WholeDict,
    WholeList,
    field_name,
    leaves,
    map_leaves,
)
from feedline._core.structure import Path as FieldPath
from feedline._core.values import UnfitValue
from feedline._ops.caching.fingerprint import Dependencies
from feedline._ops.caching.rows import Pieces, Rows, as_columns, next_count
from feedline._storage.atomic_folder import (
    LEASE_FILE,
    Lease,
    StagingDir,
    host,
    is_abandoned,
    is_leased,
    publish,
)
from feedline._storage.column_store import Store, dtype_from_json, dtype_to_json, open_store
from feedline._storage.column_writer import ColumnWriter
from feedline.errors import DataError

FORMAT = "feedline-cache"
VERSION = 2
_BLOCK_BYTES = 8 << 20
_PREFIX = f"feedline-v{VERSION}-"
_ANY_PREFIX = f"feedline-v[1-{VERSION}]-"
_ENTRY = re.compile(_ANY_PREFIX + r"(?P<slot>[0-9a-f]{16})-[0-9a-f]{32}")
_STAGING = re.compile(_ANY_PREFIX + r"(?P<host>[0-9a-f]{16})-[0-9a-f]{16}\.part")
_OUR_FILE = re.compile(rf"(\d+|shared)\.bin|columns\.json|(new-)?lock|{LEASE_FILE.pattern}")
_PLAN_DIGITS, _FILES_DIGITS = 20, 12
_LINE = 64
"""A record is a whole number of lines, so that records are gathered as rows of one array."""
_ALIGNMENT = 16

_Reader = Callable[[Array], Any]


class Entry:
    """Finds and publishes one cache in `home`.

    Its fingerprint has two parts: of the plan, and of the files that the functions read.
    """

    def __init__(self, home: Path, slot: str, fingerprint: str, dependencies: Dependencies) -> None:
        self.home, self.slot, self.dependencies = home, slot, dependencies
        self._stem = f"{_PREFIX}{slot}-{fingerprint[:_PLAN_DIGITS]}"

    def find(self) -> StoredRows | None:
        """None also for an entry that is damaged. Publishing replaces it."""
        for folder, _ in _named(self.home, _ENTRY):
            if folder.name.startswith(self._stem) and (rows := _opened(folder)) is not None:
                state = self.dependencies.digest_now(rows.store.metadata["files"])
                if folder == self._folder(state):
                    return rows
        return None

    def _folder(self, state: str) -> Path:
        return self.home / f"{self._stem}{state[:_FILES_DIGITS]}"

    def publish(self, written: StoredRows, state: str) -> StoredRows:
        """Gives the finished store its name, and removes what it replaces."""
        source, folder = written.store.folder, self._folder(state)
        assert source is not None
        if sys.platform == "win32":  # A folder of mapped files cannot be renamed there.
            vars(written).clear()
        publish(source, folder, lambda: _opened(folder) is not None, _remove)
        found = _opened(folder)
        for path, match in _named(self.home, _ENTRY):
            if match["slot"] == self.slot and path != folder and not _is_in_use(path):
                _remove(path)
        # Another process may have replaced it already. Our maps outlive their files.
        return written if found is None else found


def _opened(folder: Path) -> StoredRows | None:
    """The entry's rows, which nobody removes while they exist."""
    lease = Lease(lock_inside=True)
    lease.put_in(folder)
    with suppress(DataError):
        rows = open_rows(folder)
        if isinstance(rows.store.metadata.get("files"), dict):
            lease.tie_to(rows)
            return rows
    lease.release()
    return None


def _is_in_use(folder: Path) -> bool:
    if not is_leased(folder):
        return False
    gc.collect()  # The reader may be a dataset that has been dropped.
    return is_leased(folder)


def staging_dir(home: Path) -> StagingDir:
    """Where one filling writes. Those that killed processes have left are removed first."""
    for path, match in _named(home, _STAGING):
        if match["host"] == host() and is_abandoned(path):
            _remove(path)
    folder = home / f"{_PREFIX}{host()}-{os.urandom(8).hex()}.part"
    return StagingDir(folder, _remove, lock_inside=True)


def _named(home: Path, pattern: re.Pattern[str]) -> list[tuple[Path, re.Match[str]]]:
    names = os.listdir(home) if home.is_dir() else []
    return [(home / name, match) for name in names if (match := pattern.fullmatch(name))]


def _remove(folder: Path) -> None:
    """Deletes the files that we write, and then the folder if nobody else has put any there."""
    if folder.is_symlink():
        return
    with suppress(OSError):
        for path in list(folder.iterdir()):
            if path.name.isdecimal():
                _remove(path)
            elif _OUR_FILE.fullmatch(path.name):
                path.unlink(missing_ok=True)
        folder.rmdir()


@dataclass(eq=False)
class StoredRows:
    """Elements in the `Stored` columns of a folder: their own fields, or records."""

    store: Store

    def __post_init__(self) -> None:
        self.by_column = self.store.metadata["layout"] == "columns"

    def __len__(self) -> int:
        return len(self.store)

    def take(self, rows: Index) -> Block:
        data = map_leaves(lambda column: column.take(rows), self.store.columns)
        return Columns(data, len(rows)) if self.by_column else Items(_decode_records(*data))


def open_rows(folder: Path) -> StoredRows:
    """Raises `DataError` unless the folder holds a whole cache of a known version."""
    store = open_store(folder)
    about = store.metadata if isinstance(store.metadata, dict) else {}
    if (
        about.get("format") != FORMAT
        or about.get("version") not in (1, VERSION)
        or about.get("layout") not in ("columns", "records")
        or {len(column) for column in leaves(store.columns)} != {about.get("elements")}
    ):
        raise DataError(f"{folder} holds no {FORMAT} of version {VERSION}.")
    return StoredRows(store)


def write_rows(
    rows: Rows, ragged: frozenset[FieldPath], folder: Path, about: dict[str, Any]
) -> StoredRows:
    """Fills an empty folder. Raises `UnfitValue` for what would need pickling."""
    writer, layout = ColumnWriter(lambda: folder), "columns"
    if not (len(rows) and _is_by_column(rows) and _write_columns(rows, ragged, writer)):
        writer.clear()
        layout = "records"
        writer.append(encode_records([]))
        for block in _blocks(rows):
            writer.append(encode_records(block))
    described = {"format": FORMAT, "version": VERSION, "layout": layout, "elements": len(rows)}
    return StoredRows(writer.finish({**described, **about}))


def _is_by_column(rows: Rows) -> bool:
    if isinstance(rows, Pieces):
        return all(map(_is_by_column, rows.pieces))
    return rows.by_column if isinstance(rows, StoredRows) else isinstance(rows, Columns)


def _write_columns(rows: Rows, ragged: frozenset[FieldPath], writer: ColumnWriter) -> bool:
    # The writer refuses a block that is unlike the first, and a mixture of str and bytes.
    with suppress(DataError):
        for block in _blocks(rows):
            table = as_columns(block, ragged)
            if table is None or not _fits_columns(table.data):
                return False
            writer.append(table.data)
        return True
    return False


def _fits_columns(data: Any) -> bool:
    """Whether a column store gives this structure back as it is."""
    if isinstance(data, tuple):
        return type(data) is tuple and all(map(_fits_columns, data))
    if isinstance(data, dict):
        return {*map(type, data)} <= {str, int} and all(map(_fits_columns, data.values()))
    if data.dtype == object:
        return 0 not in data.shape[1:]
    try:
        encode_records([np.empty(0, data.dtype)])
    except UnfitValue:
        return False
    return True


def _blocks(rows: Rows) -> Iterator[Block]:
    start, count = 0, 1
    while start < len(rows):
        block = rows.take(np.arange(start, min(start + count, len(rows)), dtype=np.int64))
        start += len(block)
        count = next_count(block, _BLOCK_BYTES)
        yield block


def encode_records(elements: Iterable[Any]) -> tuple[Array, Ragged]:
    """For elements that are not alike: each one's description in JSON, and its bytes in lines."""
    content, descriptions, sizes = bytearray(), [], []
    for element in elements:
        start = len(content)
        descriptions.append(json.dumps(_write(element, (), content, start), separators=(",", ":")))
        content += bytes(-len(content) % _LINE)
        sizes.append((len(content) - start) // _LINE)
    lines = np.frombuffer(content, np.uint8).reshape(-1, _LINE)
    offsets = offsets_of(np.array(sizes, np.int64))
    return np.array(descriptions, object), trusted_ragged(lines, offsets)


def _decode_records(descriptions: Array, lines: Ragged) -> list[Any]:
    """The elements. Their arrays are views of `lines`."""
    return [_reader(text)(own.reshape(-1)) for text, own in zip(descriptions, lines, strict=True)]


def _write(value: Any, path: FieldPath, content: bytearray, start: int) -> Any:
    def inner(item: Any, *key: Any) -> Any:
        return _write(item, (*path, *key), content, start)

    if value is None:
        return ["none"]
    if type(value) in (str, bytes):
        data = value if isinstance(value, bytes) else value.encode("utf-8", "surrogatepass")
        content += data
        return [type(value).__name__, len(content) - len(data) - start, len(data)]
    if type(value) in (WholeList, WholeDict, int, float, bool):
        _require_json(value, path)
        return ["json", inner(json.dumps(value, separators=(",", ":")))]
    if isinstance(value, tuple):
        items, kind = [inner(item, i) for i, item in enumerate(value)], type(value)
        if names := getattr(value, "_fields", None):
            return ["named", kind.__module__, kind.__qualname__, names, items]
        return ["tuple", items]
    if isinstance(value, dict):
        if odd := [key for key in value if type(key) not in (str, int)]:
            raise UnfitValue(f"the key {odd[0]!r} is neither a str nor an int")
        return ["dict", [[key, inner(item, key)] for key, item in value.items()]]
    if isinstance(value, Ragged):
        return ["ragged", inner(value.values), inner(value.offsets)]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return ["objects", value.shape, [inner(item) for item in value.flat]]
    if not isinstance(value, (np.ndarray, np.generic)) or value.dtype.hasobject:
        raise _unstorable(path, type(value).__name__)
    try:
        descr = dtype_to_json(value.dtype)
    except TypeError:
        raise UnfitValue(f"{field_name(path)} is {value.dtype}, which has no stored form") from None
    content += bytes(-len(content) % _ALIGNMENT)
    place = len(content) - start
    content += value.tobytes()
    return ["array", place, descr, value.shape]


def _require_json(value: Any, path: FieldPath) -> None:
    """`json` would make a list of a tuple, and text of a key, in silence."""
    if type(value) in (dict, WholeDict):
        if odd := [key for key in value if type(key) is not str]:
            raise _unstorable(path, f"dict with the key {odd[0]!r}")
        value = list(value.values())
    if type(value) in (list, WholeList):
        for item in value:
            _require_json(item, path)
    elif type(value) not in (str, int, float, bool, type(None)):
        raise _unstorable(path, f"{type(value).__name__} within a list or a dict")


def _unstorable(path: FieldPath, kind: str) -> UnfitValue:
    return UnfitValue(f"{field_name(path) if path else 'the element'} holds a {kind}")


@lru_cache(maxsize=2048)
def _reader(description: str) -> _Reader:
    return _reader_of(json.loads(description))


def _reader_of(description: list[Any]) -> _Reader:
    match description:
        case ["array", place, descr, shape]:
            dtype = dtype_from_json(descr)
            if dtype.hasobject:
                raise ValueError("a record cannot hold objects")
            cut = slice(place, place + prod(shape) * dtype.itemsize)
            return lambda data: np.ndarray(shape, dtype, data[cut])[()]
        case ["str", place, size]:
            return lambda data: str(data[place : place + size].data, "utf-8", "surrogatepass")
        case ["bytes", place, size]:
            return lambda data: data[place : place + size].tobytes()
        case ["json", text]:
            return _group([text], lambda texts: _whole(json.loads(*texts)))
        case ["none"]:
            return lambda _: None
        case ["ragged", *parts]:
            return _group(parts, lambda pair: trusted_ragged(*pair))
        case ["objects", shape, items]:
            return _group(items, lambda values: np.fromiter(values, object).reshape(shape))
        case ["tuple", items]:
            return _group(items, tuple)
        case ["named", module, name, names, items]:
            return _group(items, lambda values: _named_tuple(module, name, (*names,))._make(values))
        case ["dict", pairs]:
            keys, items = zip(*pairs, strict=True)
            return _group(items, lambda values: dict(zip(keys, values, strict=True)))
    raise ValueError(f"no value is described as {description!r}")


def _group(descriptions: Iterable[Any], make: Callable[[list[Any]], Any]) -> _Reader:
    readers = list(map(_reader_of, descriptions))
    return lambda data: make([read(data) for read in readers])


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return WholeList(value)
    return WholeDict(value) if isinstance(value, dict) else value


def _named_tuple(module: str, name: str, names: tuple[str, ...]) -> Any:
    """The user's class if it is loaded. Reading a cache imports nothing."""
    found = reduce(lambda at, key: getattr(at, key, None), name.split("."), sys.modules.get(module))
    fits = isinstance(found, type) and issubclass(found, tuple)
    return found if fits and getattr(found, "_fields", None) == names else _stand_in(name, names)


@lru_cache(maxsize=64)
def _stand_in(name: str, names: tuple[str, ...]) -> Any:
    return namedtuple(name.rpartition(".")[2], names, rename=True)
