"""Forwards to where these names are now."""

from functools import partial

from feedline._formats.file_stream import BYTES_PER_OBJECT
from feedline._formats.ranged import (
    NotByRanges,
    RunWriter,
    check_plain,
    fetch_runs,
    spec_from_json,
    spec_to_json,
)
from feedline._storage.cached_reads import cached_columns

__all__ = [
    "BYTES_PER_OBJECT",
    "NotByRanges",
    "RunWriter",
    "check_plain",
    "fetch_runs",
    "spec_from_json",
    "spec_to_json",
]
cached_index = partial(cached_columns, keep=True)
