"""A source with chunks of any sizes, which notes what is fetched from it."""

from dataclasses import dataclass, field

import numpy as np

import feedline as fl
from feedline._core.blocks import Columns
from feedline._core.chunks import Chunks
from feedline._core.node import Source
from feedline._core.positions import offsets_of

ROW_BYTES = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Chunked(Source):
    """Its rows are their numbers, from `first` on, and each claims to take `ROW_BYTES`."""

    rows: list
    first: int = 0
    on_fetch: object = None
    fetched: list = field(default_factory=list)
    scattered: list = field(default_factory=list)

    name = "chunked"
    spec = fl.Spec((), "int64")

    @property
    def length(self):
        return sum(self.rows)

    def chunks(self, size):
        rows = np.array(self.rows, np.int64)
        return Chunks(offsets_of(rows), rows * ROW_BYTES)

    def read(self, at, run):
        self.scattered.append(len(at))
        return Columns(at.index + self.first, len(at))

    def read_chunk(self, start, stop, run):
        self.fetched.append(range(start, stop))
        if self.on_fetch:
            self.on_fetch(start)
        return Columns(np.arange(start, stop) + self.first, stop - start)

    @property
    def times_fetched(self):
        return sum(map(len, self.fetched)) / self.length


def chunked(rows, **options):
    """The dataset, and its source."""
    source = Chunked(list(rows), **options)
    return fl.Dataset(source), source


def bytes_of(chunks, rows_each):
    return chunks * rows_each * ROW_BYTES


def uneven(count, mean, seed=0):
    return np.random.default_rng(seed).integers(1, 2 * mean, count).tolist()
