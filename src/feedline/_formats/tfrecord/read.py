"""`read_tfrecord`, and its sources: of mapped files, of byte ranges, and in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import flag
from feedline._core.blocks import Block, Columns, claim_bytes, claim_files
from feedline._core.cached import cached_property
from feedline._core.node import Node
from feedline._core.origin import here
from feedline._core.positions import Positions, offsets_of
from feedline._core.spec import Spec
from feedline._core.stage import MOST_AT_ONCE, Run
from feedline._core.structure import Index, leaves
from feedline._dataset import Dataset
from feedline._formats.file_stream import (
    Damage,
    FileStream,
    IndexedFiles,
    Piece,
    are_counts,
    scan_files,
)
from feedline._formats.ranged import RangedFiles, RunWriter, best_source, fetch_runs, index_of_runs
from feedline._formats.reader_arguments import checked_schema, is_stream
from feedline._formats.tfrecord.decode import READ_RAW, Decoder, PayloadDecoder, Records
from feedline._formats.tfrecord.feature import Feature
from feedline._formats.tfrecord.scan import (
    LONGEST_RECORD,
    RecordChunk,
    checksum_error,
    record_error,
    records_compression,
    scan,
)
from feedline._formats.tfrecord.schema import (
    ChosenSchema,
    RecordStats,
    contradicts,
    given_schema,
    inferred_schema,
    stats_for_stream,
)
from feedline._kernels.copying import Scattered
from feedline._kernels.framing import HEADER, intact, record_bounds
from feedline._storage.cached_reads import index_of_copies, local_copies
from feedline._storage.column_store import Store
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import File, Files, Unavailable
from feedline._storage.paths import Paths, resolve_paths
from feedline._storage.random_access import mapped
from feedline._storage.tasks import AT_ONCE, concurrently
from feedline.errors import DataError, PlanError

_CHECKED_AT_ONCE = 16 << 20

_Schema = Callable[[RecordStats], ChosenSchema]
_READER = "read_tfrecord"


def read_tfrecord(
    paths: Paths,
    *,
    schema: Mapping[str, Any] | Spec | None = None,
    allow_missing: bool = False,
    parse: bool = True,
    streaming: bool | None = None,
    on_error: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """A dict for each `Example` or `SequenceExample`; with `parse=False`, each record's bytes.

    `paths` is a file, a folder, a glob, a URL or a list. Compression is told from the content,
    and checksums are always verified. A feature that always has one value is a scalar, and one
    that varies or is sometimes absent batches into `fl.Ragged`. `schema` names the fields to read
    instead, each with a dtype, an `fl.Spec` or an `fl.Feature`; another dataset's `element_spec`
    serves as one. A name in it that looks mistyped is an error, unless `allow_missing=True`.

    The call reads the files once, for a length and a true shuffle. `streaming=True` reads them in
    order instead, as does `on_error="skip"`, which leaves out damaged records and counts them.

    >>> rows = [{"label": 3, "ids": [7, 8]}, {"label": 5, "ids": [9]}]
    >>> paths = fl.write_tfrecord(rows, "memory://example/rows.tfrecord")
    >>> fl.read_tfrecord(paths).batch(2).peek()
    {'ids': Ragged([[7, 8], [9]], dtype=int64), 'label': array([3, 5])}
    """
    step = here(_READER)
    if not flag(parse, "parse", _READER):
        if schema is not None and not (isinstance(schema, Spec) and schema == PayloadDecoder.spec):
            raise PlanError(f"{step} got schema= with parse=False, which gives plain bytes.")
        schema = None
    fields = checked_schema(schema, _READER, Feature)
    allows = flag(allow_missing, "allow_missing", _READER)
    applied = (
        None if fields is None else partial(given_schema, fields, step=step, allow_missing=allows)
    )
    files = resolve_paths(paths, step, kind="tfrecord", storage_options=storage_options)
    if is_stream(streaming, on_error, _READER):
        return Dataset(_stream(files, applied, parse, bool(streaming), on_error))
    call = (files, applied, parse)
    by_ranges, at_hand = partial(_by_ranges, *call), partial(_at_hand, *call)
    return Dataset(best_source(_READER, files, streaming, by_ranges, at_hand))


def _at_hand(files: Files, schema: _Schema | None, parse: bool) -> Node:
    copies = _unpacked(files)

    def fill(writer: ColumnWriter) -> dict[str, Any]:
        writer.declare(Spec((2,), "<i8"))
        stats, rows, bases = RecordStats(files), [0] * len(files), _bases(copies)
        for number, (records, offset, _) in _verified(copies, stats, parse):
            writer.append(np.stack([records.starts + bases[number] + offset, records.sizes], 1))
            rows[number] += len(records.starts)
        return {"rows": rows, "census": stats.to_json()}

    index = index_of_copies(files, copies, "tfrecord1", parse, fill)
    decoder, notes, is_doubtful = _decoder(files, index, schema, parse)
    source = IndexedRecords(
        _READER,
        files,
        index.metadata["rows"],
        notes,
        row_word="record",
        unpacked_sizes=[copy.size for copy in copies],
        copies=copies,
        index=index,
        decoder=decoder,
    )
    if is_doubtful:
        source.check_every_record()
    return source


def _by_ranges(files: Files, schema: _Schema | None, parse: bool) -> Node:
    def scan_all(runs: RunWriter) -> dict[str, Any]:
        stats = RecordStats(files)
        for number, (records, offset, _) in _verified(files, stats, parse):
            runs.add(number, offset + records.starts - HEADER)
        return {"census": stats.to_json()}

    index = index_of_runs(files, "tfrecord_runs1", parse, scan_all, records_compression)
    decoder, notes, is_doubtful = _decoder(files, index, schema, parse)
    source = RemoteRecords(
        _READER,
        files,
        index.metadata["rows"],
        notes,
        decoder.settings(),
        row_word="record",
        schema=decoder.spec,
        download=partial(_at_hand, files, schema, parse),
        index=index,
        decoder=decoder,
    )
    if is_doubtful:
        source.check_every_record()
    return source


def _decoder(
    files: Files, index: Store, schema: _Schema | None, parse: bool
) -> tuple[Decoder, Sequence[str], bool]:
    """With its notes, and whether a record may not fit it: better now than an hour in."""
    if not parse:
        return PayloadDecoder(), (), False
    stats = RecordStats.from_json(files, index.metadata["census"])
    if schema is None:
        return *inferred_schema(stats, streams=False, skips=False), False
    decoder, notes = schema(stats)
    is_doubtful = stats.unparsed or any(contradicts(stats, x) for x in decoder.decoders.values())
    return decoder, notes, bool(is_doubtful)


def _stream(
    files: Files, schema: _Schema | None, parse: bool, asked_for: bool, on_error: str
) -> Node:
    if not parse:
        return StreamedRecords(files, PayloadDecoder.spec, PayloadDecoder(), on_error=on_error)
    # Under a sample's schema, sound records could be skipped as odd ones.
    whole = schema is None and not asked_for and all(file.is_local for file in files)
    stats = stats_for_stream(files, whole=whole)
    if schema is None:
        decoder, notes = inferred_schema(stats, streams=True, skips=on_error == "skip")
    else:
        decoder, notes = schema(stats)
    return StreamedRecords(files, decoder.spec, decoder, on_error=on_error, remarks=notes)


def _unpacked(files: Files) -> Files:
    try:
        return local_copies(files, compression=records_compression)
    except Unavailable:
        raise
    except DataError as error:
        if isinstance(error.__cause__, OSError):
            raise
        failure = error
    # Unpacking knows the file, and reading it in order knows the record too.
    for file in files:
        if file.path in str(failure):
            deque(scan(file), 0)
    raise failure


def _verified(files: Files, stats: RecordStats, parse: bool) -> Iterator[tuple[int, RecordChunk]]:
    """The records of plain files, with their file's number. `stats` counts them."""
    chunks = scan_files(files, lambda file, bar: scan(file, advance=bar, unpacked=True), "Indexing")
    for number, chunk in chunks:
        damaged = stats.add(number, chunk) if parse and not stats.overflowed else []
        if not parse or stats.overflowed:
            damaged = (chunk.first + np.flatnonzero(~intact(*chunk.records))).tolist()
        if damaged:
            raise checksum_error(files[number], damaged[0])
        yield number, chunk


def _bases(copies: Files) -> Index:
    """Where each file starts, if all are laid end to end."""
    return offsets_of(np.array([copy.size for copy in copies], np.int64))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class IndexedRecords(IndexedFiles):
    """Reads any records from the mapped files, where an index says."""

    copies: Files
    """The files, local and unpacked."""
    index: Store
    """For each record, its payload's start in all the copies laid end to end, and its size."""
    decoder: Decoder

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), **self.decoder.settings()}

    @property
    def spec(self) -> Any:
        return self.decoder.spec

    @cached_property
    def _first_bytes(self) -> Index:
        return _bases(self.copies)

    def read(self, at: Positions, run: Run) -> Block:
        return self._read(at.index)

    def _read(self, rows: Index) -> Block:
        starts, sizes = self.index.columns.take(rows).T.copy()
        claim_bytes(int(sizes.sum()))
        if len(rows) >= 64 * len(self.copies):  # Checking every file is then the quicker way.
            used = np.flatnonzero(self.rows_per_file)
        else:
            used = np.unique(self.locate(rows)[0])
        claim_files(len(used))
        with ExitStack() as maps:
            parts = [maps.enter_context(mapped(self.copies[file])) for file in used.tolist()]
            memory = Scattered(parts, self._first_bytes[used].tolist())
            columns, problems = self.decoder.decode(Records(memory, starts, sizes))
        if problems:
            (number,), (within,) = self.locate(rows[[min(problems)]])
            raise record_error(self.files[number], within, problems[min(problems)])
        return Columns(columns, len(rows))

    def check_every_record(self) -> None:
        """Raises for the first that cannot be read."""
        start, count = 0, len(self.index)
        while start < count:
            rows = np.arange(start, min(start + MOST_AT_ONCE, count), dtype=np.int64)
            ends = self.index.columns.take(rows)[:, 1].cumsum()
            start += len(self._read(rows[: np.searchsorted(ends, _CHECKED_AT_ONCE) + 1]))

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        decoder = self.decoder.narrowed(keys)
        return None if decoder is None else replace(self, decoder=decoder)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RemoteRecords(RangedFiles):
    """Reads runs of records by ranges, where an index says."""

    index: Store = field(metadata={"affects_results": False})
    decoder: Decoder

    def narrowed(self, keys: frozenset[str]) -> Node | None:
        decoder = self.decoder.narrowed(keys)
        return None if decoder is None else replace(self, decoder=decoder, schema=decoder.spec)

    def rows_of(self, number: int, start: int, stop: int) -> Block:
        runs = fetch_runs(self.index, self.files[number], number, start, stop)
        buffer = np.frombuffer(runs.content, np.uint8)
        records = Records.framed(buffer, record_bounds(buffer, LONGEST_RECORD)[0])
        runs.check_rows(len(records.starts))
        wanted = records.pick(slice(start - runs.first_row, stop - runs.first_row))
        columns, problems = self.decoder.decode(wanted)
        if problems:
            raise record_error(runs.file, start + min(problems), problems[min(problems)])
        return Columns(columns, stop - start)

    def check_every_record(self) -> None:
        """Raises for the first that cannot be read."""
        bounds = pairwise(self.chunks(_CHECKED_AT_ONCE // AT_ONCE).offsets.tolist())
        deque(concurrently(lambda pair: self.between(*pair), bounds), 0)


@dataclass(frozen=True, eq=False, repr=False)
class StreamedRecords(FileStream):
    """Reads the files in order. A token is a record's offset in the unpacked file, and number."""

    decoder: Decoder

    name = "read_tfrecord"
    row_word: ClassVar[str] = "record"

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), **self.decoder.settings()}

    @cached_property
    def _narrow_decoder(self) -> Decoder:
        keys = frozenset(self.schema) if isinstance(self.schema, dict) else frozenset()
        return self.decoder.narrowed(keys) or self.decoder

    def is_token(self, token: Any) -> bool:
        return are_counts(token, 2)

    def read_file(self, file: File, token: Any) -> Iterator[Piece | Damage]:
        offset, number = token or (0, 0)
        with closing(scan(file, offset, number, mend=self.on_error == "skip")) as items:
            for item in items:
                yield from self._pieces(file, item) if isinstance(item, RecordChunk) else [item]

    def _pieces(self, file: File, chunk: RecordChunk) -> Iterator[Piece | Damage]:
        records, offset, first = chunk
        data, problems = self._narrow_decoder.decode(records)
        count = len(records.starts)
        if not leaves(data):
            featureless = dict.fromkeys(range(count), f"has no features.\n  {READ_RAW}")
            problems = featureless | problems
        rows, start = Columns(data, count - len(problems)), 0
        for left_out, stop in enumerate([*sorted(problems), count]):
            if start < stop:
                token = (offset + int(records.starts[start]) - HEADER, first + start)
                yield Piece(rows.slice(start - left_out, stop - left_out).data, token)
            if stop < count:
                yield Damage(record_error(file, first + stop, problems[stop]))
            start = stop + 1
