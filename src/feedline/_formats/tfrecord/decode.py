"""Turns a block of records into columns, and says what is wrong with each that it leaves out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.digest import digest
from feedline._core.spec import Spec
from feedline._core.structure import Index
from feedline._formats.tfrecord.feature import Feature
from feedline._formats.tfrecord.layout import KIND_NAMES, Layout, UnfitValues
from feedline._kernels.copying import Memory, spans_as_bytes
from feedline._kernels.examples import ANY, Failure, Field, Kind, Verdict, parse_examples
from feedline._kernels.framing import intact

MOST_NAMES = 100_000
READ_RAW = "If the file holds other payloads, read their bytes with parse=False."
SKIP = 'Copy the file again, or leave such records out with on_error="skip".'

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


class Records(NamedTuple):
    """Payloads in a buffer, each followed by its checksum."""

    buffer: Memory
    starts: Index
    sizes: Index

    def pick(self, which: Any) -> Records:
        return Records(self.buffer, self.starts[which], self.sizes[which])


Decoded = tuple[Any, dict[int, str]]
"""The columns of the sound records, and what is wrong with each of the others."""


@dataclass(frozen=True)
class Payloads:
    """`parse=False`."""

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
class Examples:
    layouts: dict[str, Layout]
    watched: tuple[Field, ...] = ()
    """Names that give no field: those that may occur, and those that must have no values."""
    closed: bool = False
    """Whether any other name contradicts the schema."""
    sampled: bool = False

    @cached_property
    def spec(self) -> dict[str, Spec]:
        return {key: layout.spec for key, layout in self.layouts.items()}

    def settings(self) -> dict[str, Any]:
        """What a spec's text leaves out, and a saved state depends on."""
        specs = sorted((key, repr(x)) for key, x in self.spec.items() if isinstance(x, Feature))
        return {"schema's options": digest(repr(specs))} if specs else {}

    def narrowed(self, keys: frozenset[str]) -> Examples | None:
        if not keys <= self.layouts.keys():
            return None
        kept = {key: layout for key, layout in self.layouts.items() if key in keys}
        # Only a closed schema needs the dropped names, which must not count as new ones.
        dropped = [layout.field for key, layout in self.layouts.items() if key not in keys]
        known = [field._replace(kind=Kind.UNSET) for field in dropped if self.closed]
        return replace(self, layouts=kept, watched=(*self.watched, *known))

    @cached_property
    def _fields(self) -> list[Field]:
        return [*(layout.field for layout in self.layouts.values()), *self.watched]

    def decode(self, records: Records) -> Decoded:
        parsed, failures = parse_examples(*records, self._fields, True, self.closed)
        problems = {failure.record: self._problem(failure) for failure in failures}
        columns, unfit = {}, dict[int, str]()
        for (key, layout), values in zip(self.layouts.items(), parsed, strict=False):
            try:
                columns[key] = layout.column(values)
            except UnfitValues as error:
                unfit = {
                    i: self._against(layout, f"has {x}") for i, x in error.rows.items()
                } | unfit
        if unfit:
            parsed_rows = np.delete(np.arange(len(records.starts)), list(problems))
            problems.update({int(parsed_rows[row]): problem for row, problem in unfit.items()})
            columns, _ = self.decode(records.pick(np.delete(parsed_rows, list(unfit))))
        return columns, problems

    def _problem(self, failure: Failure) -> str:
        _, verdict, number, found, unexpected = failure
        if verdict in UNREADABLE:
            return UNREADABLE[verdict]
        if verdict == Verdict.UNEXPECTED:
            fix = _FROM_A_SAMPLE if self.sampled else READ_RAW
            name = unexpected[:100].decode(errors="replace")
            return f"has the feature {name!r}, which the schema lacks.\n  {fix}"
        if number >= len(self.layouts):
            name, is_list = self._fields[number].name.decode(), self._fields[number].is_list
            return (
                f"has {name!r} {'as a feature list' if is_list else 'in its context'}, where it "
                f"was not expected.\n  Say which is meant, as in schema={{{name!r}: "
                'fl.Feature(shape, dtype, part="feature_lists")}.'
            )
        layout = list(self.layouts.values())[number]
        if verdict == Verdict.WRONG_KIND:
            fix = "Name the dtype that the file has."
            if found == Kind.BYTES:
                fix += " If the bytes are a tensor, use fl.Feature(shape, dtype, raw=True)."
            return self._against(layout, f"has {KIND_NAMES[found]} values", fix)
        fix = "Give None for a length that varies."
        if layout.field.size != ANY and found == 0:
            fix = "Give a default with fl.Feature(shape, dtype, default=...), or a None length."
        noun = "step" if verdict == Verdict.WRONG_STEPS else "value"
        what = f"has {found:,} {noun}{'s' * (found != 1)}"
        if verdict == Verdict.WRONG_COUNT and layout.is_list:
            what += " in a step"
        return self._against(layout, "is missing" if verdict == Verdict.MISSING else what, fix)

    def _against(self, layout: Layout, what: str, fix: str = "") -> str:
        fix = _FROM_A_SAMPLE if self.sampled else fix or "Give a shape and dtype that hold it."
        return (
            f"contradicts the schema: feature {layout.name!r} {what}, and the schema says "
            f"{layout.spec}.\n  {fix}"
        )


_FROM_A_SAMPLE = (
    "A stream infers its schema from a sample. Give schema=, or leave out streaming=True, "
    "so that every record is looked at."
)

Decoder = Payloads | Examples
