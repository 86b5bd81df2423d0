"""`read_webdataset`: samples that are groups of files in tar shards."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, BinaryIO, ClassVar

import numpy as np

from feedline._core.arguments import flag, one_of
from feedline._core.blocks import Block, Columns, claim_bytes, claim_files
from feedline._core.cached import cached_property
from feedline._core.origin import here
from feedline._core.positions import offsets_of, sizes_of
from feedline._core.ragged import Column, Ragged
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._dataset import Dataset
from feedline._formats.file_stream import Damage, FileColumns, FileStream, Piece, scan_files
from feedline._formats.ranged import (
    RangedColumns,
    RunWriter,
    best_source,
    fetch_runs,
    index_of_runs,
)
from feedline._formats.reader_arguments import checked_schema, is_stream, likely_meant
from feedline._formats.tar_samples import (
    END_MARK,
    KEY,
    LAST_DOT,
    Misgrouped,
    Sample,
    SampleStats,
    check_schema,
    is_label,
    samples_in,
    value_of,
)
from feedline._storage.cached_reads import index_of_copies, local_copies
from feedline._storage.column_store import Store, Stored
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.compression import open_unpacked, skip_to
from feedline._storage.files import File, Files, listed
from feedline._storage.paths import Paths, resolve_paths
from feedline._storage.progress import Advance
from feedline._storage.random_access import read_pieces
from feedline.errors import DataError, PlanError

_READER = "read_webdataset"
PIECE_BYTES = 4 << 20
_SAMPLED, _SAMPLED_BYTES = 1000, 64 << 20
_INDEXED_AT_ONCE = 8192
_INDEX = {"key": Spec((), str), "file": Spec((), "int32"), "members": Spec((None, 3), "int64")}
"""Of local shards. Each member has the number of its field, its start and its size."""


def read_webdataset(
    paths: Paths,
    *,
    schema: Mapping[str, Any] | None = None,
    allow_missing: bool = False,
    key_ends: str | None = None,
    streaming: bool | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dict per sample of tar shards, plain or compressed.

    Neighbouring members whose names agree up to the first dot are one sample: `a/1.jpg` and
    `a/1.cls` give `{"__key__": "a/1", "jpg": ..., "cls": ...}`. Names such as `cat.1.jpg` are an
    error, unless `key_ends` is `"last_dot"` or `"first_dot"`. Values are bytes, except that
    `cls` is an int64 and `txt`, `text`, `transcript` and `json` are str. A member that a sample
    lacks is None, or NaN. `schema` chooses the fields and their types. One that is found in no
    sample is an error, unless `allow_missing=True`.

    `streaming=True` reads the shards in order, with no index. `on_error="skip"` does so too, and
    leaves out and counts damaged samples. `storage_options` go to fsspec.
    """
    step = here(_READER)
    given = checked_schema(schema, _READER)
    check_schema(given or {}, step)
    needed = [] if flag(allow_missing, "allow_missing", _READER) else list(given or ())
    if key_ends is not None:
        one_of(key_ends, "key_ends", _READER, "first_dot", "last_dot")
    elif any("." in name for name in given or ()):
        key_ends = "first_dot"
    files = resolve_paths(paths, step, kind="tar", storage_options=storage_options)
    call = _ReaderCall(files, given, needed, key_ends, step)
    if is_stream(streaming, on_error, _READER):
        return Dataset(call.stream(on_error))
    return Dataset(best_source(_READER, files, streaming, call.by_ranges, call.at_hand))


@dataclass(frozen=True)
class _ReaderCall:
    """The arguments of one call, and the three sources that it may give."""

    files: Files
    given: dict[str, Spec] | None
    needed: list[str]
    """The members that some sample must have."""
    key_ends: str | None
    step: str

    def stream(self, on_error: str) -> TarStream:
        stats, is_whole = self._sampled(skips=on_error == "skip")
        self._refuse_doubt(stats)
        found, first = _specs(stats.types()), f"the first {stats.samples:,} samples"
        stream = partial(TarStream, self.files, key_ends=self.key_ends, on_error=on_error)
        if (given := self.given) is None:
            remarks = (f"The fields are those of {first}.", *stats.remarks())
            return stream(found, frozenset(found), remarks=remarks)
        others = [name for name in found if name not in given]
        for name in self.needed if stats.samples else ():
            # A member may be too rare for a sample, unless it stands for another or for all.
            is_mistaken = likely_meant(name, others) or not given.keys() & found.keys() - {KEY}
            if name not in found and (is_whole or is_mistaken):
                raise self._no_member(name, first, found)
        return stream(given, None)

    def at_hand(self) -> FileColumns:
        copies = local_copies(self.files)

        def fill(writer: ColumnWriter) -> dict[str, Any]:
            writer.declare(_INDEX)
            return self._scanned(copies, lambda *part: writer.append(_index_rows(*part)))

        index = index_of_copies(self.files, copies, "tar2", self.key_ends, fill)
        numbers = {name: number for number, name in enumerate(index.metadata["types"], -1)}
        columns: dict[str, Stored] = {}
        for name, spec in self._fields(index.metadata).items():
            column = _Members(copies, index.columns, numbers.get(name, -1), name, spec)
            columns[name] = index.columns["key"] if name == KEY else column
        rows, remarks = index.metadata["rows"], index.metadata["remarks"]
        sizes = [copy.size for copy in copies]
        return FileColumns(
            columns, _READER, self.files, rows, remarks, row_word="sample", unpacked_sizes=sizes
        )

    def by_ranges(self) -> RemoteSamples:
        def scan(runs: RunWriter) -> dict[str, Any]:
            def add(samples: list[Sample], number: int, _: SampleStats) -> None:
                runs.add(number, np.array([sample.offset for sample in samples], np.int64))

            return self._scanned(self.files, add)

        index = index_of_runs(self.files, "tar_runs1", self.key_ends, scan)
        return RemoteSamples(
            _READER,
            self.files,
            index.metadata["rows"],
            index.metadata["remarks"],
            row_word="sample",
            schema=self._fields(index.metadata),
            download=self.at_hand,
            index=index,
            key_ends=self.key_ends,
        )

    def _sampled(self, *, skips: bool) -> tuple[SampleStats, bool]:
        """Of the first samples, and whether they are all."""
        stats, failures = SampleStats(), list[DataError]()

        def scan(file: File, advance: Advance) -> Iterator[Sample]:
            with open_unpacked(file) as stream:
                yield from self._samples(stream, file, stats)

        on_damage = failures.append if skips else None
        with closing(scan_files(self.files, scan, on_damage=on_damage)) as samples:
            for _, sample in samples:
                stats.add(sample)
                if stats.samples == _SAMPLED or sample.offset > _SAMPLED_BYTES:
                    return stats, False
        if failures and not stats.samples:
            raise failures[0]
        return stats, not failures

    def _scanned(
        self, plain: Files, add: Callable[[list[Sample], int, SampleStats], object]
    ) -> dict[str, Any]:
        """What the shards hold. `add` is given their samples, with the number of their file."""
        stats, rows = SampleStats(), [0] * len(plain)

        def scan(file: File, advance: Advance) -> Iterator[Sample]:
            done = 0
            with file.open() as stream:
                for sample in self._samples(stream, file, stats):
                    _check_whole(sample, file)
                    advance(sample.offset - done)
                    done = sample.offset
                    yield sample
            advance(file.size - done)

        for number, of_file in groupby(scan_files(plain, scan, "Indexing"), itemgetter(0)):
            while samples := [sample for _, sample in islice(of_file, _INDEXED_AT_ONCE)]:
                for sample in samples:
                    stats.add(sample)
                if stats.samples >= _SAMPLED:  # Better now than after every shard.
                    self._refuse_doubt(stats)
                add(samples, number, stats)
                rows[number] += len(samples)
        self._refuse_doubt(stats)
        return {"rows": rows, "types": stats.types(), "remarks": stats.remarks()}

    def _samples(self, stream: BinaryIO, file: File, stats: SampleStats) -> Iterator[Sample]:
        return samples_in(stream, file.path, self.key_ends, is_label, stats.left_out.append)

    def _fields(self, facts: dict[str, Any]) -> dict[str, Spec]:
        """Those to give, by what `_scanned` found."""
        found = _specs(facts["types"])
        for name in self.needed if any(facts["rows"]) else ():
            if name not in found:
                raise self._no_member(name, "any sample", found)
        return self.given or found

    def _refuse_doubt(self, stats: SampleStats) -> None:
        if self.key_ends is None and (doubt := stats.doubt()):
            raise PlanError(f"{self.step} {doubt}")

    def _no_member(self, name: str, where: str, found: dict[str, Spec]) -> PlanError:
        members = listed([other for other in found if other != KEY], 20)
        return PlanError(
            f"{self.step} found no member {name!r} in {where}. There are {members}.\n"
            "  If these shards just lack it, pass allow_missing=True."
        )


def _specs(types: dict[str, str]) -> dict[str, Spec]:
    return {name: Spec((), kind) for name, kind in types.items()}


def _where(key: str, file: File) -> str:
    return f"Sample {key!r} of {file.path}"


def _check_whole(sample: Sample, file: File) -> None:
    if sample.flaw is not None:
        raise DataError(f"{_where(sample.key, file)} {sample.flaw}.")


def _values(sample: Sample, file: File, schema: dict[str, Spec]) -> list[Any]:
    where = _where(sample.key, file)
    contents = {name: member.content for name, member in sample.members.items()}
    return [
        sample.key if name == KEY else value_of(contents.get(name), name, spec, where)
        for name, spec in schema.items()
    ]


def _columns(rows: list[list[Any]], schema: dict[str, Spec]) -> dict[str, Array]:
    columns = zip(schema.items(), zip(*rows, strict=True), strict=True)
    return {name: np.fromiter(values, spec.dtype, len(rows)) for (name, spec), values in columns}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RemoteSamples(RangedColumns):
    """Reads runs of samples by ranges, where an index says."""

    index: Store = field(metadata={"affects_results": False})
    key_ends: str | None

    def rows_of(self, number: int, start: int, stop: int) -> Block:
        file = self.files[number]
        runs = fetch_runs(self.index, file, number, start, stop)
        archive = io.BytesIO(runs.content + END_MARK)
        samples = list(samples_in(archive, file.path, self.key_ends, self.schema.__contains__))
        runs.check_rows(len(samples))
        wanted = samples[start - runs.first_row : stop - runs.first_row]
        rows = [_values(sample, file, self.schema) for sample in wanted]
        return Columns(_columns(rows, self.schema), len(rows))


def _index_rows(samples: list[Sample], file_number: int, stats: SampleStats) -> dict[str, Column]:
    numbers = {name: number for number, name in enumerate(stats.present)}
    members = [(numbers[name], *m[:2]) for s in samples for name, m in s.members.items()]
    offsets = offsets_of(sizes_of(sample.members for sample in samples))
    return {
        "key": np.array([sample.key for sample in samples], object),
        "file": np.full(len(samples), file_number, np.int32),
        "members": Ragged(np.array(members, np.int64).reshape(-1, 3), offsets),
    }


@dataclass(eq=False)
class _Members(Stored):
    """One field, read from the shards where the index says."""

    files: Files
    index: dict[str, Any]
    number: int
    name: str
    wanted: Spec

    def __len__(self) -> int:
        return len(self.index["file"])

    @cached_property
    def spec(self) -> Spec:
        return self.wanted

    def take(self, rows: Index) -> Column:
        members, which = self.index["members"].take(rows), self.index["file"].take(rows)
        ours = members.values[:, 0] == self.number
        present = np.repeat(np.arange(len(rows)), members.lengths)[ours]
        claim_bytes(int(members.values[ours, 2].sum()))
        claim_files(len(set(which.tolist())))
        contents = np.full(len(rows), None, object)
        contents[present] = read_pieces(self.files, which[present], *members.values[ours, 1:].T)
        if self.spec.holds is bytes:
            return contents
        places = map(_where, self.index["key"].take(rows), (self.files[n] for n in which.tolist()))
        values = [
            value_of(c, self.name, self.spec, at) for c, at in zip(contents, places, strict=True)
        ]
        return np.fromiter(values, self.spec.dtype, len(rows))


@dataclass(frozen=True, eq=False, repr=False)
class TarStream(FileStream):
    """Reads the shards in order. A token is a sample's offset in the unpacked shard."""

    known: frozenset[str] | None
    """The fields that were inferred. None if the user chose them, and so leaves out any others."""
    key_ends: str | None

    name = "read_webdataset"
    row_word: ClassVar[str] = "sample"

    def read_file(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        rows: list[tuple[int, list[Any]]] = []

        def flushed() -> Iterator[Piece]:
            if rows:
                piece = Piece(_columns([values for _, values in rows], self.schema), rows[0][0])
                rows.clear()
                yield piece

        try:
            with open_unpacked(file) as stream:
                skip_to(stream, token or 0)
                for sample in samples_in(
                    stream, file.path, self.key_ends, self.schema.__contains__
                ):
                    if rows and sample.offset - rows[0][0] >= PIECE_BYTES:
                        yield from flushed()
                    try:
                        rows.append((sample.offset, self._row(sample, file)))
                    except DataError as error:
                        yield from flushed()
                        yield Damage.of(error)
        except DataError:
            yield from flushed()
            raise
        yield from flushed()

    def _has_dotted_key(self, sample: Sample) -> bool:
        fields = self.known or self.schema
        endings = (name.rpartition(".")[2] for name in sample.members)
        return sample.members.keys().isdisjoint(fields) and any(end in fields for end in endings)

    def _row(self, sample: Sample, file: File) -> list[Any]:
        _check_whole(sample, file)
        where = _where(sample.key, file)
        if self.key_ends is None and self._has_dotted_key(sample):
            raise Misgrouped(
                f"{where} has only members such as {next(iter(sample.members))!r}, because a key "
                f'ends at the first dot.\n  {LAST_DOT} If not, pass key_ends="first_dot".'
            )
        if self.known is not None and (new := sorted(sample.members.keys() - self.known)):
            raise DataError(
                f"{where} has {new[0]!r}, which the first samples lack.\n"
                "  Pass schema= with the fields that you want."
            )
        return _values(sample, file, self.schema)
