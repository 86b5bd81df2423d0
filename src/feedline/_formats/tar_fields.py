"""What the members of a tar shard become: their schema, and their values."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline._core.spec import Spec
from feedline._formats.tar_samples import Sample
from feedline._storage.files import listed
from feedline.errors import DataError, PlanError

KEY = "__key__"
_LABELS = ("cls", "cls2")
_TEXTS = ("txt", "text", "transcript", "json")
_WHOLE_NUMBER = re.compile(rb"\s*[-+]?(0|[1-9]\d{0,14})\s*")


def is_label(name: str) -> bool:
    return name.rpartition(".")[2] in _LABELS


@dataclass
class Census:
    """Counts the fields of some samples, whose labels were loaded."""

    samples: int = 0
    present: Counter[str] = field(default_factory=Counter)
    worded: set[str] = field(default_factory=set)
    left_out: list[str] = field(default_factory=list)

    def add(self, sample: Sample) -> None:
        self.samples += 1
        for name, member in sample.members.items():
            self.present[name] += 1
            if is_label(name) and not _WHOLE_NUMBER.fullmatch(member.content or b""):
                self.worded.add(name)

    def types(self) -> dict[str, str]:
        if self.left_out and not self.samples:
            raise DataError(
                f"The archive has no member named KEY.FIELD, only {listed(self.left_out)}.\n"
                "  A sample's files need a suffix, as in 001.jpg and 001.cls."
            )
        return {KEY: "str", **{name: self._type(name) for name in self.present}}

    def _type(self, name: str) -> str:
        if is_label(name) and name not in self.worded:
            return "int64" if self.present[name] == self.samples else "float64"
        return "str" if is_label(name) or name.rpartition(".")[2] in _TEXTS else "bytes"

    def remarks(self) -> list[str]:
        remarks = [
            f"{name!r} is missing from {self.samples - count:,} of {self.samples:,} samples."
            for name, count in self.present.items()
            if count < self.samples
        ]
        if self.left_out:
            remarks.append(f"Left out, as part of no sample: {listed(self.left_out)}.")
        return remarks


def check_schema(schema: dict[str, Spec], step: str) -> None:
    if KEY in schema and schema[KEY].holds is not str:
        raise PlanError(f"{step} gives {KEY!r} as str, but schema= has {schema[KEY]}.")
    for name, spec in schema.items():
        if spec.shape or not (spec.holds or spec.dtype.kind in "iuf"):
            raise PlanError(
                f"{step} can give a member as bytes, str or a single number, but schema= has "
                f"{name!r}: {spec}.\n  Take it as bytes, and decode it with map."
            )


def value_of(content: bytes | None, name: str, spec: Spec, where: str) -> Any:
    """One member's value. `where` names its sample."""
    if spec.holds is bytes or (spec.holds and content is None):
        return content
    if content is None:
        if spec.dtype.kind == "f":
            return np.nan
        raise DataError(
            f"{where} lacks {name!r}, and {spec} cannot be missing.\n"
            f"  Pass schema= with {name!r}: 'float64' to get NaN there, or on_error='skip'."
        )
    try:
        if spec.holds is str:
            return content.decode("utf-8-sig")
        if spec.dtype.kind == "f":
            with np.errstate(over="raise"):
                return spec.dtype.type(float(content))
        if np.iinfo(spec.dtype).min <= (number := int(content)) <= np.iinfo(spec.dtype).max:
            return number
    except (ValueError, FloatingPointError):
        pass
    raise DataError(
        f"{where} has {content[:40]!r} for {name!r}, which is not "
        f"{'UTF-8 text' if spec.holds else spec}.\n  Pass schema= with {name!r}: bytes."
    )
