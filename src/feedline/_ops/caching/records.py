"""Elements that are not alike, each as a description in JSON and its bytes. See docs/formats.md."""

import json
import sys
from collections import namedtuple
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from math import prod
from typing import Any

import numpy as np

from feedline._core.positions import offsets_of
from feedline._core.ragged import Ragged, trusted_ragged
from feedline._core.structure import Array, Path, field_name
from feedline._core.values import UnfitValue
from feedline._storage.dtypes import dtype_from_json, dtype_to_json

_LINE = 64
"""A record is a whole number of lines, so that records are gathered as rows of one array."""
_ALIGNMENT = 16

_Reader = Callable[[Array], Any]


def encode(elements: Iterable[Any]) -> tuple[Array, Ragged]:
    """Each element's description, and its lines."""
    content, descriptions, sizes = bytearray(), [], []
    for element in elements:
        start = len(content)
        descriptions.append(json.dumps(_write(element, (), content, start), separators=(",", ":")))
        content += bytes(-len(content) % _LINE)
        sizes.append((len(content) - start) // _LINE)
    lines = np.frombuffer(content, np.uint8).reshape(-1, _LINE)
    offsets = offsets_of(np.array(sizes, np.int64))
    return np.array(descriptions, object), trusted_ragged(lines, offsets)


def decode(descriptions: Array, lines: Ragged) -> list[Any]:
    """The elements. Their arrays are views of `lines`."""
    return [_reader(text)(own.reshape(-1)) for text, own in zip(descriptions, lines, strict=True)]


def _write(value: Any, path: Path, content: bytearray, start: int) -> Any:
    def inner(item: Any, *key: Any) -> Any:
        return _write(item, (*path, *key), content, start)

    if value is None:
        return ["none"]
    if type(value) in (str, bytes):
        data = value if isinstance(value, bytes) else value.encode("utf-8", "surrogatepass")
        content += data
        return [type(value).__name__, len(content) - len(data) - start, len(data)]
    if isinstance(value, tuple):
        items, kind = [inner(item, i) for i, item in enumerate(value)], type(value)
        names = getattr(value, "_fields", None)
        return (
            ["named", kind.__module__, kind.__qualname__, names, items]
            if names
            else ["tuple", items]
        )
    if isinstance(value, dict):
        if odd := [key for key in value if type(key) not in (str, int)]:
            raise UnfitValue(f"the key {odd[0]!r} is neither a str nor an int")
        return ["dict", [[key, inner(item, key)] for key, item in value.items()]]
    if isinstance(value, Ragged):
        return ["ragged", inner(value.values), inner(value.offsets)]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return ["objects", value.shape, [inner(item) for item in value.flat]]
    if not isinstance(value, (np.ndarray, np.generic)) or value.dtype.hasobject:
        name = field_name(path) if path else "the element"
        raise UnfitValue(f"{name} holds a {type(value).__name__}")
    try:
        descr = dtype_to_json(value.dtype)
    except TypeError:
        raise UnfitValue(f"{field_name(path)} is {value.dtype}, which has no stored form") from None
    content += bytes(-len(content) % _ALIGNMENT)
    place = len(content) - start
    content += value.tobytes()
    return ["array", place, descr, value.shape]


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


def _named_tuple(module: str, name: str, names: tuple[str, ...]) -> Any:
    """The user's class if it is loaded. Reading a cache imports nothing."""
    found = reduce(lambda at, key: getattr(at, key, None), name.split("."), sys.modules.get(module))
    fits = isinstance(found, type) and issubclass(found, tuple)
    return found if fits and getattr(found, "_fields", None) == names else _stand_in(name, names)


@lru_cache(maxsize=64)
def _stand_in(name: str, names: tuple[str, ...]) -> Any:
    return namedtuple(name.rpartition(".")[2], names, rename=True)
