"""Finds the numbers in what `tf.io.serialize_tensor` gives: a `TensorProto`, header first."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from feedline._core.positions import offsets_of
from feedline._core.structure import Array, Index

_VARINT = rb"[\x80-\xff]{0,8}[\0-\x7f]"
_AXIS = re.compile(rb"\x12(?:\0|[\x02-\x0a]\x08(%s))" % _VARINT)
# The fields for the dtype and the shape; then, unless it is empty, the head of one with values.
_HEADER = re.compile(
    rb"\x08(?P<dtype>[\x01-\x21])\x12(?P<length>[\0-\x7f])(?P<shape>(?:%s)*)"
    rb"(?:(?P<tag>[\x22\x2a\x32\x3a\x42\x52\x5a\x6a])(?P<size>%s))?" % (_AXIS.pattern, _VARINT)
)
_CONTENT = b"\x22"
_DTYPES = {
    **{1: "float32", 2: "float64", 19: "float16", 14: "bfloat16", 8: "complex64", 18: "complex128"},
    **{6: "int8", 5: "int16", 3: "int32", 9: "int64", 10: "bool", 7: "string"},
    **{4: "uint8", 17: "uint16", 22: "uint32", 23: "uint64"},
}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    """Where its values begin."""
    stop: int
    is_raw: bool
    """Whether they are plain little-endian numbers."""


def tensors_in(content: Array, sizes: Index) -> dict[int, Tensor]:
    """By position, those of the strings laid end to end in `content` that are a tensor."""
    bounds, long = offsets_of(sizes), np.flatnonzero(sizes > 3)
    starts, found = bounds[long], {}
    for number in long[(content[starts] == 0x08) & (content[starts + 2] == 0x12)].tolist():
        match = _HEADER.match(content.data[bounds[number] : bounds[number + 1]])
        if match and (tensor := _parsed(match[0])) and tensor.stop == sizes[number]:
            found[number] = tensor
    return found


@lru_cache(maxsize=1024)
def _parsed(header: bytes) -> Tensor | None:
    match = _HEADER.match(header)
    assert match is not None
    shape = tuple(map(_number, _AXIS.findall(match["shape"])))
    size, dtype = _number(match["size"] or b""), _DTYPES.get(match["dtype"][0])
    if (
        dtype is None
        or match["length"][0] != len(match["shape"])
        or (math.prod(shape) and not size)
    ):
        return None
    is_raw = dtype != "string" and match["tag"] in (_CONTENT, None)
    return Tensor(dtype, shape, len(header), len(header) + size, is_raw)


def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))
