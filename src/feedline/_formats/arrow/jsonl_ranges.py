"""Remote JSON Lines, read by ranges after one scan."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from feedline._core.blocks import Block, Columns, joined
from feedline._core.structure import leaves
from feedline._formats.arrow.jsonl import JsonLines
from feedline._formats.file_format import Schema, stored_source, warn_of
from feedline._formats.file_stream import Damage
from feedline._formats.ranged import RangedColumns
from feedline._formats.runs import (
    NotByRanges,
    RunWriter,
    cached_index,
    check_plain,
    fetch_runs,
    spec_from_json,
    spec_to_json,
)
from feedline._storage.column_store import Store
from feedline._storage.column_writer import ColumnWriter
from feedline._storage.files import Files
from feedline._storage.progress import ignore


def remote_lines(form: JsonLines, files: Files) -> RemoteLines:
    kind = f"{form.cache_kind}_runs1"
    index = cached_index(files, kind, form.cache_key(), partial(_fill, form, files))
    facts = index.metadata
    warn_of(form, facts["warnings"])
    return RemoteLines(
        form.name,
        files,
        facts["rows"],
        facts["remarks"],
        row_word=form.row_word,
        schema=spec_from_json(facts["spec"]),
        download=partial(stored_source, form, files, warns=False),
        form=form,
        as_found=spec_from_json(facts["as_found"]),
        index=index,
    )


def _fill(form: JsonLines, files: Files, writer: ColumnWriter) -> dict[str, Any]:
    check_plain(files)
    runs, keys = RunWriter(files, writer), form.accumulator(files)
    with closing(form.scan_all(files, "Indexing")) as parts:
        for number, part in parts:
            if part.offsets is None:
                raise NotByRanges
            keys.add(part, files[number])
            runs.add(number, part.offsets, part.lines)
    schema = keys.finish(is_sample=False)
    types = {"spec": spec_to_json(schema.spec), "as_found": spec_to_json(schema.details)}
    return {"rows": runs.finish(), "remarks": schema.remarks, "warnings": schema.warnings, **types}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RemoteLines(RangedColumns):
    """Reads runs of lines by ranges, where an index says."""

    form: JsonLines
    as_found: Any
    index: Store = field(metadata={"affects_results": False})

    def rows_of(self, number: int, start: int, stop: int) -> Block:
        runs = fetch_runs(self.index, self.files[number], number, start, stop)
        excerpt = replace(runs.file, content=runs.content, size=len(runs.content))
        schema, blocks = Schema(self.schema, details=self.as_found), []
        for part in self.form.scan(excerpt, [0, runs.first_line], ignore):
            items = [part] if isinstance(part, Damage) else self.form.convert(part, excerpt, schema)
            for item in items:
                if isinstance(item, Damage):
                    raise item.error
                blocks.append(Columns(item.data, len(leaves(item.data)[0])))
        runs.check_rows(sum(map(len, blocks)))
        return joined(blocks).slice(start - runs.first_row, stop - runs.first_row)
