"""What the members of a tar shard become: their schema, and their values."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline._core.spec import Spec
from feedline._formats.tar_samples import LAST_DOT, Sample
from feedline._storage.files import listed
from feedline.errors import DataError, PlanError

KEY = "__key__"
_LABELS = ("cls", "cls2")
_TEXTS = ("txt", "text", "transcript", "json")
_DOTTED_KEPT = 100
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
    dotted: list[Sample] = field(default_factory=list)
    """Some samples of which every field, or a label, has a dot, as "left.png" has."""

    def add(self, sample: Sample) -> None:
        self.samples += 1
        dotted = [name for name in sample.members if "." in name]
        is_doubtful = len(dotted) == len(sample.members) or any(map(is_label, dotted))
        if is_doubtful and len(self.dotted) < _DOTTED_KEPT:
            self.dotted.append(sample)
        for name, member in sample.members.items():
            self.present[name] += 1
            if is_label(name) and not _WHOLE_NUMBER.fullmatch(member.content or b""):
                self.worded.add(name)

    def doubt(self) -> str | None:
        """Why the first dot may have cut keys short, and made one sample of several."""
        for sample in self.dotted:
            if self._looks_merged(sample):
                names = [f"{sample.key}.{name}" for name in sample.members]
                return (
                    f"would make one sample {sample.key!r} of {listed(names)}, because a key ends "
                    f"at the first dot.\n  {LAST_DOT} If it is one sample, pass "
                    'key_ends="first_dot".'
                )
        return None

    def _looks_merged(self, sample: Sample) -> bool:
        parts = [name.rpartition(".") for name in sample.members]
        middles, endings = {part[0] for part in parts}, {part[2] for part in parts}
        is_odd = all(self.present[name] <= self.samples / 2 for name in sample.members)
        are_numbered = all(re.search(r"^\W*\d|\d{3}", middle) for middle in middles)
        # As in cat.0.jpg, cat.0.cls, cat.1.jpg, cat.1.cls.
        each_has_label = (
            len(parts) == len(middles) * len(endings) > len(middles) and "cls" in endings
        )
        is_many = len(middles) > 1 and (
            each_has_label or (are_numbered and len(middles) > self.samples)
        )
        return is_odd or is_many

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
