"""Gathers statistics of the records' features, and decides from them how to read each."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from feedline._core.spec import Spec
from feedline._formats.file_stream import Damage, until_damage
from feedline._formats.reader_arguments import likely_meant
from feedline._formats.tfrecord.decode import (
    KIND_NAMES,
    MOST_NAMES,
    READ_RAW,
    UNREADABLE,
    ExampleDecoder,
    FieldDecoder,
    Records,
)
from feedline._formats.tfrecord.feature import CONTEXT, LISTS, Feature
from feedline._formats.tfrecord.scan import RecordChunk, checksum_error, record_error, scan
from feedline._kernels.examples import (
    ANY,
    FeatureStats,
    Field,
    Kind,
    Verdict,
    parse_examples,
    summarize_examples,
)
from feedline._storage.files import Files, listed
from feedline._storage.progress import progress_bar
from feedline.errors import DataError, PlanError

_RECORD_BITS = 40  # A place is one number: the file's in its high bits, and the record's in these.
_SAMPLE_BYTES, _SAMPLE_FILES, _SAMPLE_RECORDS_AT_LEAST = 8 << 20, 16, 256
_DTYPES: dict[int, type | str] = {Kind.BYTES: bytes, Kind.FLOAT: "float32", Kind.INT: "int64"}

ChosenSchema = tuple[ExampleDecoder, list[str]]
"""With notes for `explain`."""


@dataclass
class RecordStats:
    """What features the records seen so far have, and of what kinds and sizes."""

    files: Files
    features: dict[tuple[bytes, bool], FeatureStats] = field(default_factory=dict)
    records: int = 0
    """How many were parsed."""
    unparsed: tuple[int, int] | None = None
    """The place and the verdict of the first record that is sound and was not parsed."""
    whole: bool = True
    """Whether every record was looked at."""
    damage: DataError | None = None
    """The first that the sample of a stream passed over."""
    kept: list[Records] = field(default_factory=list)
    """Some of a stream's records, for a closer look."""

    def add(self, file: int, chunk: RecordChunk) -> list[int]:
        """Counts these records, and returns the numbers of those with a wrong checksum."""
        first = (file << _RECORD_BITS) + chunk.first
        features, failures = summarize_examples(*chunk.records, True, MOST_NAMES)
        self.records += len(chunk.records.starts) - len(failures)
        overflow = [f.record for f in failures if f.verdict == Verdict.TOO_MANY_NAMES]
        for feature in features:
            places = tuple(-1 if record < 0 else first + record for record in feature.first_with)
            key, feature = (feature.name, feature.is_list), feature._replace(first_with=places)
            if key in self.features:
                self.features[key] = self.features[key].joined(feature)
            elif len(self.features) < MOST_NAMES:
                self.features[key] = feature
            else:
                overflow.append(max(0, max(places) - first))
        if overflow and not self.overflowed:
            self.unparsed, self.whole = (first + overflow[0], Verdict.TOO_MANY_NAMES), False
        sound = (f for f in failures if f.verdict != Verdict.BAD_CHECKSUM)
        if self.unparsed is None and (failure := next(sound, None)):
            self.unparsed = (first + failure.record, failure.verdict)
        return [chunk.first + f.record for f in failures if f.verdict == Verdict.BAD_CHECKSUM]

    @property
    def overflowed(self) -> bool:
        return self.unparsed is not None and self.unparsed[1] == Verdict.TOO_MANY_NAMES

    def name_of(self, place: int) -> str:
        file, record = divmod(place, 1 << _RECORD_BITS)
        return f"record {record:,} of {self.files[file].path}"

    def why_unparsed(self) -> DataError:
        assert self.unparsed is not None
        file, record = divmod(self.unparsed[0], 1 << _RECORD_BITS)
        verdict = Verdict.TOO_MANY_NAMES if self.overflowed else Verdict.MALFORMED
        return record_error(self.files[file], record, UNREADABLE[verdict])

    def to_json(self) -> dict[str, Any]:
        features = [(feature.name.hex(), *feature[1:]) for feature in self.features.values()]
        summary = {"records": self.records, "unparsed": self.unparsed, "whole": self.whole}
        return {"tallies": features, **summary}

    @classmethod
    def from_json(cls, files: Files, saved: dict[str, Any]) -> RecordStats:
        features = [
            FeatureStats(bytes.fromhex(name), is_list, records, kinds, tuple(first), (a, b), (c, d))
            for name, is_list, records, kinds, first, (a, b), (c, d) in saved["tallies"]
        ]
        by_name = {(feature.name, feature.is_list): feature for feature in features}
        return cls(files, by_name, saved["records"], saved["unparsed"], saved["whole"])


def stats_for_stream(files: Files, *, whole: bool) -> RecordStats:
    """Of every record, or of the first few MB of a few files. Damage is left to the reading."""
    stats = RecordStats(files)
    filled = [number for number, file in enumerate(files) if file.size]
    chosen = filled if whole else filled[:: max(1, -(-len(filled) // _SAMPLE_FILES))]
    stats.whole = len(chosen) == len(filled)
    share, kept, picked = _SAMPLE_BYTES // max(1, len(chosen)), 0, set(chosen)
    with progress_bar("Finding the schema", files.size if whole else 0) as advance:
        for number in chosen + [number for number in filled if number not in picked]:
            if number not in picked and stats.records:
                break
            file = files[number]
            items = until_damage(file, partial(scan, file, mend=True, advance=advance))
            with closing(items):
                for item in items:
                    if isinstance(item, Damage):
                        stats.damage = stats.damage or item.error
                        continue
                    if not whole and _is_past_sample(item, share):
                        stats.whole = False
                        break
                    if damaged := stats.add(number, item):
                        stats.damage = stats.damage or checksum_error(file, damaged[0])
                    if kept < _SAMPLE_BYTES // 4:
                        stats.kept.append(item.records)
                        kept += int(item.records.sizes.sum())
    return stats


def _is_past_sample(chunk: RecordChunk, share: int) -> bool:
    enough = chunk.first >= _SAMPLE_RECORDS_AT_LEAST or chunk.offset >= 8 * share
    return enough and chunk.offset >= share


def inferred_schema(stats: RecordStats, *, streams: bool, skips: bool) -> ChosenSchema:
    """A stream's stats may have passed over bad records: reading them will raise, or skip."""
    features = [feature for feature in stats.features.values() if _is_feature(feature)]
    _check_examples(stats, features, streams, skips)
    decoders, known, untyped, optional = {}, [], [], []
    for feature in sorted(features):
        name = feature.name.decode()
        if _feature_named(stats, name, None) is not feature:
            known.append(Field(feature.name, feature.is_list, Kind.UNSET))
            continue
        kind = _kind(stats, feature, skips)
        untyped += [name] * (kind == Kind.UNSET)
        least, most = feature.sizes
        fixed = least == most > 0 and (feature.is_list or feature.records == stats.records)
        optional += [name] * (most == 1 and not fixed and not feature.is_list)
        shape = (None,) * feature.is_list + ((None,) if not fixed else (most,) * (most > 1))
        decoders[name] = FieldDecoder(
            name, Spec(shape, _DTYPES.get(kind, "float32")), feature.is_list
        )
    which = "all" if stats.whole else "a sample of"
    notes = [f"The schema is inferred from {which} {stats.records:,} records."]
    if optional:
        notes.append(
            f"Lists, as some records have no value: {listed(optional)}. For single values, give "
            "schema= an fl.Feature((), dtype, default=...) for each."
        )
    if untyped:
        notes.append(f"Empty float32, as no record gives them a type: {listed(untyped)}.")
    return ExampleDecoder(decoders, tuple(known), streams, not stats.whole), notes


def _is_feature(feature: FeatureStats) -> bool:
    """Another message may parse by accident. Its parts then pass for names, with no kind."""
    try:
        name = feature.name.decode()
    except UnicodeDecodeError:
        return False
    return _is_typed(feature) or (name != "" and min(name) >= " ")


def _is_typed(feature: FeatureStats) -> bool:
    return feature.kinds > 1 << Kind.UNSET


def _check_examples(
    stats: RecordStats, features: list[FeatureStats], streams: bool, skips: bool
) -> None:
    if stats.unparsed and (stats.overflowed or not (streams and features)):
        raise stats.why_unparsed()
    odd = [feature.name for feature in stats.features.values() if not _is_feature(feature)]
    if (odd and not streams) or (stats.records and not features):
        found = f"a feature would be named {odd[0][:40]!r}" if odd else "no record has a feature"
        more = f" (and {len(stats.files) - 1:,} more)" * (len(stats.files) > 1)
        raise DataError(
            f"{stats.files[0].path}{more} does not hold Example or SequenceExample records: "
            f"read as such, {found}.\n  {READ_RAW}"
        )
    if stats.damage and not (features or skips):
        raise stats.damage


def _feature_named(stats: RecordStats, name: str, part: str | None) -> FeatureStats | None:
    """What `name` means. Where it has no type in one part, it means the other."""
    sides = (False, True) if part is None else (part == LISTS,)
    found = [feature for side in sides if (feature := stats.features.get((name.encode(), side)))]
    typed = list(filter(_is_typed, found))
    if len(typed) > 1:
        raise DataError(
            f"{name!r} is both in the context and among the feature lists of "
            f"{stats.files[0].path}{' or the files after it' * (len(stats.files) > 1)}, and the "
            "two share one dict.\n  Give each a field of its own: schema={"
            f"{name!r}: fl.Feature(shape, dtype, part={CONTEXT!r}), {name + '_steps'!r}: "
            f"fl.Feature(shape, dtype, name={name!r}, part={LISTS!r})}}."
        )
    return (typed or found)[-1] if found else None


def _kind(stats: RecordStats, feature: FeatureStats, skips: bool) -> int:
    firsts = sorted((place, kind) for kind, place in enumerate(feature.first_with, 1) if place >= 0)
    if not firsts:
        return next((kind for kind in _DTYPES if feature.kinds >> kind & 1), Kind.UNSET)
    if len(firsts) == 1:
        return firsts[0][1]
    if skips:  # The odd records are left out, and the very first may be one of them.
        return min((kind for _, kind in firsts), key=lambda kind: _misfits(stats, feature, kind))
    (place, kind), (other_place, other) = firsts[:2]
    raise DataError(
        f"Feature {feature.name.decode()!r} has {KIND_NAMES[other]} values in "
        f"{stats.name_of(other_place)}, but {KIND_NAMES[kind]} values in {stats.name_of(place)}."
        '\n  Leave the feature out with schema=, or the odd records with on_error="skip".'
    )


def _misfits(stats: RecordStats, feature: FeatureStats, kind: int) -> int:
    fields = [Field(feature.name, feature.is_list, kind)]
    return sum(len(parse_examples(*records, fields, False, False)[1]) for records in stats.kept)


def given_schema(
    schema: dict[str, Spec], stats: RecordStats, step: str, allow_missing: bool
) -> ChosenSchema:
    decoders, strays, absent = {}, [], []
    for key, spec in schema.items():
        name, part = (spec.name, spec.part) if isinstance(spec, Feature) else (None, None)
        name = key if name is None else name
        feature = _feature_named(stats, name, part)
        if part is None and (feature is None or not _is_typed(feature)):
            # Only a feature list can vary along its second axis.
            is_list = None in spec.shape[1:] or bool(feature and feature.is_list)
            strays.append(Field(name.encode(), not is_list, Kind.INT, 0))
        else:
            is_list = feature.is_list if feature else part == LISTS
        absent += [name] * (feature is None)
        kinds = feature.kinds & ~(1 << Kind.UNSET) if feature else 0
        decoders[key] = FieldDecoder(name, spec, is_list, has_integers=kinds == 1 << Kind.INT)
        decoders[key].check(step)
    used = Counter(decoder.field[:2] for decoder in decoders.values())
    if twice := [name.decode() for (name, _), count in used.items() if count > 1]:
        raise PlanError(f"{step} reads {twice[0]!r} twice.\n  Copy the field in a map.")
    names = {name for name, _ in used}
    others = sorted({n.decode(errors="replace") for n, _ in stats.features if n not in names})
    notes = [f"Features that schema= leaves out: {listed(others)}."] * bool(others)
    if absent and stats.records:
        notes.append(f"In none of {stats.records:,} records: {listed(absent)}.")
        if not allow_missing:
            _refuse_mistaken_names(decoders, absent, others, step)
    watched = tuple(field for field in strays if not stats.whole and field[:2] not in used)
    return ExampleDecoder(decoders, watched), notes


def _refuse_mistaken_names(
    decoders: dict[str, FieldDecoder], absent: list[str], others: list[str], step: str
) -> None:
    """A mistyped name, or a file of other messages, would give empty rows and defaults alone."""
    lacking = set(absent)
    optional = [x.name for x in decoders.values() if x.name in lacking and not x.field.required]
    for name in optional:
        meant = likely_meant(name, others)
        if meant or len(optional) == len(decoders):
            hint = f"Did you mean {meant!r}?" if meant else "No other field was found either."
            raise PlanError(
                f"{step} found no record with the feature {name!r}, so it would have no values. "
                f"{hint}\n  If these files just lack it, pass allow_missing=True."
            )


def contradicts(stats: RecordStats, decoder: FieldDecoder) -> bool:
    """Whether the stats of every record show that some record does not fit."""
    field = decoder.field
    feature = stats.features.get(field[:2])
    if field.required and stats.records > (feature.records if feature else 0):
        return True
    if feature is None:
        return False
    kinds = {kind for kind, place in enumerate(feature.first_with, 1) if place >= 0}
    steps = {field.steps} if field.steps == ANY or not field.is_list else set(feature.steps)
    sizes = feature.sizes if feature.steps[1] else ()
    return bool(kinds - {field.kind}) or steps != {field.steps} or not all(map(field.allows, sizes))
