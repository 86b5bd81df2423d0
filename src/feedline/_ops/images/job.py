"""Does an image step's work for a block: on all cores, and into one array where it can."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns, Items, Mapped
from feedline._core.ragged import Column, Ragged, ragged_from_rows
from feedline._core.rowwise import Locate
from feedline._core.spec import describe
from feedline._core.stacking import stack
from feedline._core.stage import Run
from feedline._core.structure import Array, Index
from feedline._kernels.hashing import Keys, combine_each
from feedline._kernels.memory import allocate
from feedline._ops.images.parts import Parts, replaced, values_at
from feedline.errors import DataError

# Quicker rows are mostly Python, so that threads would only wait for each other.
_WORTH_THREADS_SECONDS = 100e-6
_LAZY_ROWS_AT_ONCE = 64

Failures = dict[int, DataError]


class Failed(Exception):
    """A row that a step refuses, before it is known where the row came from."""

    def __init__(self, culprit: str, why: str, within: str = "") -> None:
        super().__init__(why)
        self.culprit, self.why, self.within = culprit, why, within

    def located(self, source: str) -> DataError:
        return DataError(f"{self.culprit} of {self.within}{source} {self.why}")


@dataclass(frozen=True)
class Job:
    run: Run
    label: str
    parts: Parts
    work: Callable[[list[Any], int], list[Array]]
    """From the values of one row's parts, and its key, to their new values. Raises `Failed`."""
    fixes_size: bool
    depth: int
    keys: Keys
    locate: Locate

    def done(self, block: Block, tags: Sequence[int]) -> tuple[Block, Failures]:
        """The result, in which a failed row holds rubbish. `tags` index `keys` and `locate`."""
        keys = self.keys[np.asarray(tags)]
        result: Block | None = None
        if isinstance(block, Columns) and not self.depth:
            paths = self.parts.paths(block.data, self.label)
            columns = values_at(block.data, paths)
            if self._is_uniform(columns):
                columns, failed = self._into_columns(columns, keys, 0)
                result = Columns(replaced(block.data, paths, columns), len(block))
        if result is None:
            result, failed = self._one_by_one(list(block), keys)
        return result, {i: failed[i].located(self.locate(tags[i])) for i in sorted(failed)}

    def raising_in_order(self, block: Block, tags: Sequence[int]) -> Block:
        """A bad image is an error only when its turn comes, however the rows were cut up."""
        result, failures = self.done(block, tags)

        def checked(element: Any, i: int) -> Any:
            if i in failures:
                raise failures.pop(i)
            return element

        return Mapped(result, checked, range(len(result))) if failures else result

    def _is_uniform(self, columns: list[Column]) -> bool:
        """Whether the new images and masks are sure to be of one size."""
        pictures = columns[: self.parts.masks.stop]
        return self.fixes_size or all(
            isinstance(column, np.ndarray) and column.dtype != object for column in pictures
        )

    def _one_by_one(self, elements: list[Any], keys: Keys) -> tuple[Block, dict[int, Failed]]:
        def one(i: int) -> None:
            paths = self.parts.paths(elements[i], self.label)
            values = self._values(values_at(elements[i], paths), int(keys[i]), self.depth)
            elements[i] = replaced(elements[i], paths, list(map(_owned, values)))

        return Items(elements), self._each(one, len(elements))

    def _values(self, values: list[Any], key: int, depth: int) -> list[Any]:
        """For one row, or for a batch, each of whose rows draws on its own."""
        if not depth:
            return self.work(values, key)
        sizes = {len(v) if isinstance(v, Ragged) or np.ndim(v) else None for v in values}
        if len(sizes) > 1 or (count := sizes.pop()) is None:
            raise Failed(f"{self.label}: the data", f"is {describe(tuple(values))}, not a batch.")
        keys = combine_each(key, np.arange(count, dtype=np.uint64))
        if self._is_uniform(values):
            columns, failed = self._into_columns(values, keys, depth - 1)
        else:
            rows = [tuple(row) for row in zip(*values, strict=True)]
            whole = replace(self.parts, places=tuple((n,) for n in range(len(values))))
            done, failed = replace(self, parts=whole, depth=depth - 1)._one_by_one(rows, keys)
            ragged = frozenset((n,) for n, v in enumerate(values) if isinstance(v, Ragged))
            columns = values if failed or not count else list(stack(list(done), ragged, self.label))
        if failed:
            first = failed[min(failed)]
            within = f"{first.within}row {min(failed)} of the batch from "
            raise Failed(first.culprit, first.why, within)
        return columns

    def _into_columns(
        self, columns: list[Column], keys: Keys, depth: int
    ) -> tuple[list[Column], dict[int, Failed]]:
        count, dense = len(keys), self.parts.masks.stop
        outputs: list[Any] = []
        # Boxes keep their shape, so a failed row keeps those that it had.
        boxes = list(columns[-1]) if self.parts.box_format else []

        def one(i: int) -> None:
            values = self._values([column[i] for column in columns], int(keys[i]), depth)
            if not outputs:  # No other thread has started yet.
                outputs.extend(allocate((count, *v.shape), v.dtype) for v in values[:dense])
            for output, value in zip(outputs, values, strict=False):
                output[i] = value
            if boxes:
                boxes[i] = values[-1]

        failed = self._each(one, count)
        if not outputs:
            return columns, failed
        if boxes:
            ragged = isinstance(columns[-1], Ragged)
            outputs.append(ragged_from_rows(boxes) if ragged else np.stack(boxes))
        return outputs, failed

    def _each(self, one: Callable[[int], None], count: int) -> dict[int, Failed]:
        """Works alone until a row succeeds, and then on all cores if that row took long enough."""
        failed: dict[int, Failed] = {}

        def some(start: int, stop: int) -> None:
            for i in range(start, stop):
                try:
                    one(i)
                except Failed as failure:
                    # A copy has no traceback, which would keep the whole block alive.
                    failed[i] = Failed(failure.culprit, failure.why, failure.within)

        alone, began = 0, perf_counter()
        while alone < count and len(failed) == alone:
            some(alone, alone + 1)
            alone += 1
        if count - alone < 2 or perf_counter() - began < _WORTH_THREADS_SECONDS:
            some(alone, count)
        else:
            self.run.each(lambda start, stop: some(alone + start, alone + stop), count - alone)
        return failed


def _owned(value: Any) -> Any:
    """A crop must not be a view that keeps its whole picture alive."""
    if isinstance(value, Ragged) or (value.base is None and value.flags.c_contiguous):
        return value
    return value.copy()


@dataclass(slots=True)
class Deferred(Block):
    """The work for elements that still wait for a user's function.

    A slice is what a batch asks for, all of which is wanted now. So its images are done many at
    a time, on all cores, and the function still runs at most one batch ahead.
    """

    job: Job
    inner: Block
    tags: Sequence[int]
    at_once: int = 1

    def __len__(self) -> int:
        return len(self.tags)

    def __iter__(self) -> Iterator[Any]:
        elements = iter(self.inner)
        for start in range(0, len(self), self.at_once):
            group: list[Any] = []
            try:
                group.extend(islice(elements, self.at_once))
            except Exception:
                yield from self._finished(group, start)
                raise
            yield from self._finished(group, start)

    def _finished(self, group: list[Any], start: int) -> Block:
        tags = self.tags[start : start + len(group)]
        return self.job.raising_in_order(Items(group), tags) if group else Items([])

    def take(self, rows: Index) -> Deferred:
        return replace(self, inner=self.inner.take(rows), tags=[self.tags[i] for i in rows])

    def slice(self, start: int, stop: int) -> Deferred:
        at_once = 1 if self.job.depth else _LAZY_ROWS_AT_ONCE
        return Deferred(self.job, self.inner.slice(start, stop), self.tags[start:stop], at_once)

    def nbytes(self) -> int:
        return self.inner.nbytes()
