"""Turns a block of records into columns, and says what is wrong with each that it leaves out."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.digest import digest
from feedline._core.positions import offsets_of
from feedline._core.ragged import Column, trusted_ragged
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._formats.arrays import only_keys
from feedline._formats.tfrecord.feature import Feature, checked_cast
from feedline._kernels.copying import Memory, join_spans, spans_as_bytes
from feedline._kernels.examples import ANY, Failure, Field, Kind, Parsed, Verdict, parse_examples
from feedline._kernels.framing import FRAME, HEADER, intact
from feedline.errors import PlanError

KIND_NAMES: dict[int, str] = {Kind.BYTES: "bytes", Kind.FLOAT: "float", Kind.INT: "int64"}
_MOST_VALUES = 2**31
MOST_NAMES = 100_000
READ_RAW = "If the file holds other payloads, read their bytes with parse=False."
SKIP = 'Copy the file again, or leave such records out with on_error="skip".'
_FROM_A_SAMPLE = (
    "A stream infers its schema from a sample. Give schema=, or leave out streaming=True, "
    "so that every record is looked at."
)

UNREADABLE: dict[int, str] = {
    Verdict.BAD_CHECKSUM: f"is damaged: its checksum does not match its content.\n  {SKIP}",
    Verdict.MALFORMED: (
        "is not an Example or a SequenceExample, or nests more than the limit of 100 levels deep."
        f"\n  {READ_RAW}"
    ),
    Verdict.TOO_MANY_NAMES: (
        f"takes the features past the limit of {MOST_NAMES:,} names.\n"
        "  Name those that you need with schema=."
    ),
}
"""Each completes a sentence that begins with a record's name."""


_Misfits = dict[int, str]
"""For each row with values that its field's spec cannot hold, what it has."""

# What `tf.io.serialize_tensor` writes: a `TensorProto`, header first.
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


class _TensorHeader(NamedTuple):
    """What a serialized tensor says of its values, and where they lie."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    """Where its values begin."""
    stop: int
    is_raw: bool
    """Whether they are plain little-endian numbers."""

    def __str__(self) -> str:
        packing = "" if self.is_raw else ", not held as raw numbers"
        return f"{self.dtype} and shape {self.shape}{packing}"


def _tensors_in(content: Array, sizes: Index) -> dict[int, _TensorHeader]:
    """By position, those of the strings laid end to end in `content` that are a tensor."""
    bounds, long = offsets_of(sizes), np.flatnonzero(sizes > 3)
    starts, found = bounds[long], {}
    for number in long[(content[starts] == 0x08) & (content[starts + 2] == 0x12)].tolist():
        match = _HEADER.match(content.data[bounds[number] : bounds[number + 1]])
        if match and (tensor := _parsed(match[0])) and tensor.stop == sizes[number]:
            found[number] = tensor
    return found


@lru_cache(maxsize=1024)
def _parsed(header: bytes) -> _TensorHeader | None:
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
    return _TensorHeader(dtype, shape, len(header), len(header) + size, is_raw)


def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))


@dataclass(frozen=True)
class FieldDecoder:
    """Turns one feature into one field: what the parser is asked, and what is made of that."""

    name: str
    """Of the feature in the file."""
    spec: Spec
    is_list: bool
    has_integers: bool = False
    """Whether the files were seen to hold nothing else, so that a float dtype converts them."""

    @cached_property
    def raw(self) -> bool:
        return isinstance(self.spec, Feature) and self.spec.raw

    @cached_property
    def shape(self) -> tuple[int | None, ...]:
        """Of one feature: in a feature list, of one step."""
        return self.spec.shape[self.is_list :]

    @cached_property
    def varies(self) -> bool:
        return None in self.shape

    @cached_property
    def _cell(self) -> tuple[int, ...]:
        """The axes that never vary."""
        return tuple(size for size in self.shape if size is not None)

    @cached_property
    def _default(self) -> Array | None:
        if not isinstance(self.spec, Feature) or self.spec.default is None:
            return None
        return np.broadcast_to(np.array(self.spec.default, self.spec.dtype), self._cell)

    def check(self, step: str) -> None:
        """Raises unless a feature can be read as this spec."""
        spec, problem = self.spec, None
        if spec.dtype.kind not in "biufO" and not self.raw:
            problem = "features hold bytes, text, floats or integers"
        elif self.is_list and not spec.shape:
            problem = "it is a feature list, whose first axis counts its steps, as in (None,)"
        elif None in self.shape[1:]:
            problem = "the file holds its values flat, so only their first axis may vary"
        elif not 0 < math.prod(self._cell) < _MOST_VALUES:
            problem = f"a feature's sizes must multiply to between 1 and {_MOST_VALUES - 1:,}"
        elif self.is_list and (spec.shape[0] or 0) >= _MOST_VALUES:
            problem = f"a feature list has fewer than {_MOST_VALUES:,} steps"
        else:
            try:
                if self._default is not None and self.varies:
                    problem = "a length that varies is 0 where values are absent; drop the default"
            except ValueError:
                problem = f"the default needs to be one value, or of shape {self._cell}"
        if problem:
            raise PlanError(f"{step} cannot read {self.name!r} as {spec!r}: {problem}.")

    @cached_property
    def field(self) -> Field:
        kind = Kind.FLOAT if self.spec.dtype.kind == "f" and not self.has_integers else Kind.INT
        if self.raw or self.spec.dtype.hasobject:
            kind = Kind.BYTES
        steps = self.spec.shape[0] if self.is_list else None
        field = Field(self.name.encode(), self.is_list, kind, steps=ANY if steps is None else steps)
        if self.raw:
            return field._replace(size=1, optional=self.varies or self._default is not None)
        if self.varies:
            return field._replace(multiple=math.prod(self._cell))
        return field._replace(size=math.prod(self._cell), optional=self._default is not None)

    def column(self, parsed: Parsed) -> Column | _Misfits:
        """The parser's flat values in their dtype and shape, unless some do not fit."""
        if isinstance(converted := self._values(parsed), dict):
            return converted
        values, offsets = converted
        cells = values.reshape(-1, *self._cell)
        column: Column = cells
        if offsets is not None and self.varies:
            size = math.prod(self._cell)
            column = trusted_ragged(cells, offsets if size == 1 else offsets // size)
        elif offsets is not None and len(cells) < len(offsets) - 1:
            column = np.empty((len(offsets) - 1, *self._cell), cells.dtype)
            column[...] = self._default
            column[offsets[1:] > offsets[:-1]] = cells
        if parsed.step_offsets is None:
            return column
        if self.field.steps == ANY or not isinstance(column, np.ndarray):
            return trusted_ragged(column, parsed.step_offsets)
        return column.reshape(len(parsed.step_offsets) - 1, self.field.steps, *self._cell)

    def _values(self, parsed: Parsed) -> tuple[Array, Index | None] | _Misfits:
        values, offsets = parsed.values, parsed.offsets
        if self.field.kind != Kind.BYTES:
            if values.dtype == self.spec.dtype:
                return values, offsets
            cast, kept = checked_cast(values, self.spec.dtype)
            if self.has_integers and cast.dtype.kind == "f":  # Rounding would merge identifiers.
                kept &= checked_cast(cast, values.dtype)[0] == values
            if not kept.all():
                return self._misfits(parsed, ~kept, "the value {}", values)
            return cast, offsets
        starts, sizes = values.reshape(-1, 2).T.copy()
        if self.raw:
            return self._tensors(parsed, starts, sizes)
        strings = spans_as_bytes(parsed.strings, starts, sizes)
        if self.spec.holds is not str:
            return np.fromiter(strings, object, len(strings)), offsets
        try:
            return np.fromiter(map(bytes.decode, strings), object, len(strings)), offsets
        except UnicodeDecodeError:
            broken = np.array([text.decode(errors="ignore").encode() != text for text in strings])
            return self._misfits(parsed, broken, "{:,} bytes that are not UTF-8", sizes)

    def _tensors(
        self, parsed: Parsed, starts: Index, sizes: Index
    ) -> tuple[Array, Index | None] | _Misfits:
        dtype = self.spec.dtype
        content = join_spans(parsed.strings, starts, sizes)
        if tensors := _tensors_in(content, sizes):
            headers, misfits = np.zeros_like(sizes), np.full(len(sizes), "", object)
            for number, tensor in tensors.items():
                headers[number] = tensor.start
                misfits[number] = "" if self._fits(tensor) else str(tensor)
            if (wrong := misfits != "").any():
                phrase = "a tensor from tf.io.serialize_tensor, of {}"
                return self._misfits(parsed, wrong, phrase, misfits)
            starts, sizes = starts + headers, sizes - headers
            content = join_spans(parsed.strings, starts, sizes)
        needed = math.prod(self._cell) * dtype.itemsize
        wrong = sizes % needed != 0 if self.varies else sizes != needed
        if wrong.any():
            wanted = f"a multiple of {needed:,}" if self.varies else f"{needed:,}"
            return self._misfits(parsed, wrong, f"{{:,}} bytes, not {wanted}", sizes)
        stored = content if dtype.kind == "b" else content.view(dtype.newbyteorder("<"))
        values = stored.astype(dtype, copy=False)
        if parsed.offsets is None:
            return values, None
        return values, offsets_of(sizes)[parsed.offsets] // dtype.itemsize

    def _fits(self, tensor: _TensorHeader) -> bool:
        """A flat field takes a tensor of any shape. Axes of size 1 do not affect the order."""
        ours, theirs = self._cell, tensor.shape
        if self.varies and len(theirs) > len(ours):
            theirs = theirs[len(theirs) - len(ours) :]
        axes = [[size for size in shape if size != 1] for shape in (ours, theirs)]
        is_flat = len(self.shape) <= 1 or len(tensor.shape) <= 1
        is_alike = tensor.is_raw and tensor.dtype == self.spec.dtype.name
        return is_alike and (is_flat or axes[0] == axes[1])

    def _misfits(self, parsed: Parsed, wrong: Array, phrase: str, shown: Array) -> _Misfits:
        which = np.flatnonzero(wrong)
        if parsed.offsets is None:
            rows = which // self.field.size
        else:
            rows = np.searchsorted(parsed.offsets, which, "right") - 1
        if parsed.step_offsets is not None:
            rows = np.searchsorted(parsed.step_offsets, rows, "right") - 1
        rows, first = np.unique(rows, return_index=True)
        phrases = map(phrase.format, shown[which[first]].tolist())
        return dict(zip(rows.tolist(), phrases, strict=True))


class Records(NamedTuple):
    """Payloads in a buffer, each followed by its checksum."""

    buffer: Memory
    starts: Index
    sizes: Index

    @classmethod
    def framed(cls, buffer: Memory, bounds: Index) -> Records:
        """From where each record starts, and where the last one ends."""
        return cls(buffer, bounds[:-1] + HEADER, np.diff(bounds) - FRAME)

    def pick(self, which: Any) -> Records:
        return Records(self.buffer, self.starts[which], self.sizes[which])


Decoded = tuple[Any, dict[int, str]]
"""The columns of the sound records, and what is wrong with each of the others."""


@dataclass(frozen=True)
class PayloadDecoder:
    """Gives each record's bytes, for `parse=False`."""

    spec = Spec((), bytes)

    def settings(self) -> dict[str, Any]:
        return {}

    def narrowed(self, keys: frozenset[str]) -> None:
        return None

    def decode(self, records: Records) -> Decoded:
        sound = intact(*records)
        payloads = spans_as_bytes(*records.pick(sound))
        damaged = np.flatnonzero(~sound).tolist()
        column = np.fromiter(payloads, object, len(payloads))
        return column, dict.fromkeys(damaged, UNREADABLE[Verdict.BAD_CHECKSUM])


@dataclass(frozen=True)
class ExampleDecoder:
    """Gives a column for each field of a schema."""

    decoders: dict[str, FieldDecoder]
    watched: tuple[Field, ...] = ()
    """Names that give no field: those that may occur, and those that must have no values."""
    closed: bool = False
    """Whether any other name contradicts the schema."""
    sampled: bool = False

    @cached_property
    def spec(self) -> dict[str, Spec]:
        return {key: decoder.spec for key, decoder in self.decoders.items()}

    def settings(self) -> dict[str, Any]:
        """What a spec's text leaves out, and a saved state depends on."""
        specs = sorted((key, repr(x)) for key, x in self.spec.items() if isinstance(x, Feature))
        return {"schema's options": digest(repr(specs))} if specs else {}

    def narrowed(self, keys: frozenset[str]) -> ExampleDecoder | None:
        if (kept := only_keys(self.decoders, keys)) is None:
            return None
        # Only a closed schema needs the dropped names, which must not count as new ones.
        dropped = [decoder.field for key, decoder in self.decoders.items() if key not in keys]
        known = [field._replace(kind=Kind.UNSET) for field in dropped if self.closed]
        return replace(self, decoders=kept, watched=(*self.watched, *known))

    @cached_property
    def _fields(self) -> list[Field]:
        return [*(decoder.field for decoder in self.decoders.values()), *self.watched]

    def decode(self, records: Records) -> Decoded:
        parsed, failures = parse_examples(*records, self._fields, True, self.closed)
        problems = {failure.record: self._problem(failure) for failure in failures}
        columns, unfit = {}, dict[int, str]()
        for (key, decoder), values in zip(self.decoders.items(), parsed, strict=False):
            columns[key] = column = decoder.column(values)
            if isinstance(column, dict):
                for row, found in column.items():
                    unfit.setdefault(row, self._against(decoder, f"has {found}"))
        if unfit:
            parsed_rows = np.delete(np.arange(len(records.starts)), list(problems))
            problems.update({int(parsed_rows[row]): problem for row, problem in unfit.items()})
            rest = np.delete(parsed_rows, list(unfit))
            # A field reports one kind of misfit at a time, so the rest may hold another.
            columns, more = self.decode(records.pick(rest))
            problems.update({int(rest[row]): problem for row, problem in more.items()})
        return columns, problems

    def _problem(self, failure: Failure) -> str:
        _, verdict, number, found, unexpected = failure
        if verdict in UNREADABLE:
            return UNREADABLE[verdict]
        if verdict == Verdict.UNEXPECTED:
            fix = _FROM_A_SAMPLE if self.sampled else READ_RAW
            name = unexpected[:100].decode(errors="replace")
            return f"has the feature {name!r}, which the schema lacks.\n  {fix}"
        if number >= len(self.decoders):
            name, is_list = self._fields[number].name.decode(), self._fields[number].is_list
            return (
                f"has {name!r} {'as a feature list' if is_list else 'in its context'}, where it "
                f"was not expected.\n  Say which is meant, as in schema={{{name!r}: "
                'fl.Feature(shape, dtype, part="feature_lists")}.'
            )
        decoder = list(self.decoders.values())[number]
        if verdict == Verdict.WRONG_KIND:
            fix = "Name the dtype that the file has."
            if found == Kind.BYTES:
                fix += " If the bytes are a tensor, use fl.Feature(shape, dtype, raw=True)."
            return self._against(decoder, f"has {KIND_NAMES[found]} values", fix)
        fix = "Give None for a length that varies."
        if decoder.field.size != ANY and found == 0:
            fix = "Give a default with fl.Feature(shape, dtype, default=...), or a None length."
        noun = "step" if verdict == Verdict.WRONG_STEPS else "value"
        what = f"has {found:,} {noun}{'s' * (found != 1)}"
        if verdict == Verdict.WRONG_COUNT and decoder.is_list:
            what += " in a step"
        return self._against(decoder, "is missing" if verdict == Verdict.MISSING else what, fix)

    def _against(self, decoder: FieldDecoder, what: str, fix: str = "") -> str:
        fix = _FROM_A_SAMPLE if self.sampled else fix or "Give a shape and dtype that hold it."
        return (
            f"contradicts the schema: feature {decoder.name!r} {what}, and the schema says "
            f"{decoder.spec}.\n  {fix}"
        )


Decoder = PayloadDecoder | ExampleDecoder
