"""`read_tfrecord`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from feedline._core.arguments import flag
from feedline._core.node import Node
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._dataset import Dataset
from feedline._formats.reader_arguments import checked_schema, reads_in_order
from feedline._formats.tfrecord.census import Census, census_for_stream
from feedline._formats.tfrecord.decode import Payloads
from feedline._formats.tfrecord.feature import Feature
from feedline._formats.tfrecord.index import IndexedRecords, index_of
from feedline._formats.tfrecord.schema import Decided, contradicts, given, inferred
from feedline._formats.tfrecord.stream import StreamedRecords
from feedline._storage.files import Files
from feedline._storage.paths import Paths, resolve_paths
from feedline.errors import PlanError

_READER = "read_tfrecord"
_Schema = Callable[[Census], Decided]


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
        if schema is not None and not (isinstance(schema, Spec) and schema == Payloads.spec):
            raise PlanError(f"{step} got schema= with parse=False, which gives plain bytes.")
        schema = None
    fields = checked_schema(schema, _READER, Feature)
    allows = flag(allow_missing, "allow_missing", _READER)
    applied = None if fields is None else partial(given, fields, step=step, allow_missing=allows)
    files = resolve_paths(paths, step, kind="tfrecord", storage_options=storage_options)
    if reads_in_order(files, streaming, on_error, _READER):
        return Dataset(_stream(files, applied, parse, bool(streaming), on_error))
    return Dataset(_indexed(files, applied, parse))


def _indexed(files: Files, schema: _Schema | None, parse: bool) -> Node:
    index = index_of(files, parse)
    if not parse:
        return IndexedRecords(index, Payloads())
    census = index.census()
    if schema is None:
        decoder, notes = inferred(census, streams=False, skips=False)
        return IndexedRecords(index, decoder, tuple(notes))
    decoder, notes = schema(census)
    node = IndexedRecords(index, decoder, tuple(notes))
    # Better now than an hour into training.
    if census.unparsed or any(contradicts(census, x) for x in decoder.layouts.values()):
        node.check_every_record()
    return node


def _stream(
    files: Files, schema: _Schema | None, parse: bool, asked_for: bool, on_error: str
) -> Node:
    if not parse:
        return StreamedRecords(files, Payloads.spec, Payloads(), on_error=on_error)
    # Under a sample's schema, sound records could be skipped as odd ones.
    whole = schema is None and not asked_for and all(file.is_local for file in files)
    census = census_for_stream(files, whole=whole)
    if schema is None:
        decoder, notes = inferred(census, streams=True, skips=on_error == "skip")
    else:
        decoder, notes = schema(census)
    return StreamedRecords(files, decoder.spec, decoder, on_error=on_error, remarks=tuple(notes))
