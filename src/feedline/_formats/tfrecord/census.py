"""What features some records have, and of what kinds and sizes."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from feedline._formats.tfrecord.decode import MOST_NAMES, UNREADABLE, Records
from feedline._formats.tfrecord.scan import Stretch, record_error, scan
from feedline._kernels.examples import FeatureStats, Verdict, summarize_examples
from feedline._storage.files import Files, Unavailable
from feedline._storage.progress import progress_bar
from feedline.errors import DataError

_RECORD_BITS = 40  # A place is one number: the file's in its high bits, and the record's in these.
_SAMPLE_BYTES, _SAMPLE_FILES, _SAMPLE_RECORDS_AT_LEAST = 8 << 20, 16, 256


@dataclass
class Census:
    files: Files
    tallies: dict[tuple[bytes, bool], FeatureStats] = field(default_factory=dict)
    records: int = 0
    """How many were parsed."""
    unparsed: tuple[int, int] | None = None
    """The place and the verdict of the first record that is sound and was not parsed."""
    whole: bool = True
    """Whether every record was looked at."""
    damage: DataError | None = None
    """The first that a survey for a stream passed over."""
    kept: list[Records] = field(default_factory=list)
    """Some of a stream's records, for a closer look."""

    def add(self, file: int, stretch: Stretch) -> list[int]:
        """Counts these records, and returns the numbers of those with a wrong checksum."""
        first = (file << _RECORD_BITS) + stretch.first
        tallies, failures = summarize_examples(*stretch.records, True, MOST_NAMES)
        self.records += len(stretch.records.starts) - len(failures)
        overflow = [f.record for f in failures if f.verdict == Verdict.TOO_MANY_NAMES]
        for tally in tallies:
            places = tuple(-1 if record < 0 else first + record for record in tally.first_with)
            key, tally = (tally.name, tally.is_list), tally._replace(first_with=places)
            if key in self.tallies:
                self.tallies[key] = self.tallies[key].joined(tally)
            elif len(self.tallies) < MOST_NAMES:
                self.tallies[key] = tally
            else:
                overflow.append(max(0, max(places) - first))
        if overflow and not self.overflowed:
            self.unparsed, self.whole = (first + overflow[0], Verdict.TOO_MANY_NAMES), False
        sound = (f for f in failures if f.verdict != Verdict.BAD_CHECKSUM)
        if self.unparsed is None and (failure := next(sound, None)):
            self.unparsed = (first + failure.record, failure.verdict)
        return [stretch.first + f.record for f in failures if f.verdict == Verdict.BAD_CHECKSUM]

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
        tallies = [(tally.name.hex(), *tally[1:]) for tally in self.tallies.values()]
        summary = {"records": self.records, "unparsed": self.unparsed, "whole": self.whole}
        return {"tallies": tallies, **summary}

    @classmethod
    def from_json(cls, files: Files, saved: dict[str, Any]) -> Census:
        tallies = [
            FeatureStats(bytes.fromhex(name), is_list, records, kinds, tuple(first), (a, b), (c, d))
            for name, is_list, records, kinds, first, (a, b), (c, d) in saved["tallies"]
        ]
        by_name = {(tally.name, tally.is_list): tally for tally in tallies}
        return cls(files, by_name, saved["records"], saved["unparsed"], saved["whole"])


def census_for_stream(files: Files, *, whole: bool) -> Census:
    """Of every record, or of the first few MB of a few files. Damage is left to the reading."""
    census = Census(files)
    filled = [number for number, file in enumerate(files) if file.size]
    chosen = filled if whole else filled[:: max(1, -(-len(filled) // _SAMPLE_FILES))]
    census.whole = len(chosen) == len(filled)
    share, kept, picked = _SAMPLE_BYTES // max(1, len(chosen)), 0, set(chosen)
    with progress_bar("Finding the schema", files.size if whole else 0) as advance:
        for number in chosen + [number for number in filled if number not in picked]:
            if number not in picked and census.records:
                break
            try:
                with closing(scan(files[number], mend=True, advance=advance)) as items:
                    for item in items:
                        if not isinstance(item, Stretch):
                            census.damage = census.damage or item.error
                            continue
                        if not whole and _is_past_sample(item, share):
                            census.whole = False
                            break
                        for record in census.add(number, item)[:1]:
                            problem = UNREADABLE[Verdict.BAD_CHECKSUM]
                            error = record_error(files[number], record, problem)
                            census.damage = census.damage or error
                        if kept < _SAMPLE_BYTES // 4:
                            census.kept.append(item.records)
                            kept += int(item.records.sizes.sum())
            except Unavailable:
                raise
            except DataError as error:
                census.damage = census.damage or error
    return census


def _is_past_sample(stretch: Stretch, share: int) -> bool:
    enough = stretch.first >= _SAMPLE_RECORDS_AT_LEAST or stretch.offset >= 8 * share
    return enough and stretch.offset >= share
