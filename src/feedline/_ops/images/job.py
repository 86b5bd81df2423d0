"""Does an image step's work for a block: on all cores, and into one array where it can."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from feedline._core.bases import Locate
from feedline._core.blocks import Block, Columns, Items, Mapped, claim_bytes
from feedline._core.ragged import Column, Ragged, column_bytes, ragged_from_rows
from feedline._core.randomness import generator_for
from feedline._core.spec import describe
from feedline._core.stacking import stack
from feedline._core.stage import Run
from feedline._kernels.hashing import Keys, combine_each
from feedline._kernels.memory import allocate
from feedline._ops.images.parts import Parts, replaced, values_at
from feedline._ops.images.resampled import Resampled, owned
from feedline.errors import DataError

# Quicker rows are mostly Python, so that threads would only wait for each other.
_WORTH_THREADS_SECONDS = 100e-6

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
    work: Callable[[list[Any], Any], list[Any]]
    """From the values of one row's parts, and its generator, to new values. Raises `Failed`."""
    is_random: bool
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
        work, draws = self._work_at(self.depth, keys)
        reading = copy_context()  # For the other threads to claim from this block's budget.

        def one(i: int) -> None:
            paths = self.parts.paths(elements[i], self.label)
            values = work(values_at(elements[i], paths), draws[i])
            values = list(map(owned, values))
            reading.copy().run(claim_bytes, column_bytes(values[0]))
            elements[i] = replaced(elements[i], paths, values)

        return Items(elements), self._each(one, len(elements))

    def _work_at(self, depth: int, keys: Keys) -> tuple[Callable[..., list[Any]], list[Any]]:
        """What does one element, and what each element passes it beside its values."""
        if depth:
            return partial(self._batch, depth), keys.tolist()
        # Made between two decodings, which empty the caches, each would take five times as long.
        draws = map(generator_for, keys.tolist()) if self.is_random else [None] * len(keys)
        return self.work, list(draws)

    def _batch(self, depth: int, values: list[Any], key: int) -> list[Any]:
        """Each of its rows draws on its own."""
        sizes = {len(v) if isinstance(v, Ragged) or np.ndim(v) else None for v in values}
        if len(sizes) > 1 or (count := sizes.pop()) is None:
            raise Failed(f"{self.label}: the data", f"is {describe(tuple(values))}, not a batch.")
        keys = combine_each(key, np.arange(count, dtype=np.uint64))
        if self._is_uniform(values):
            columns, failed = self._into_columns(values, keys, depth - 1)
        else:
            rows = [tuple(row) for row in zip(*values, strict=True)]
            whole = Parts(tuple((n,) for n in range(len(values))), self.parts.box_format)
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
        work, draws = self._work_at(depth, keys)
        outputs: list[Any] = []
        # Boxes keep their shape, so a failed row keeps those that it had.
        boxes = list(columns[-1]) if self.parts.box_format else []

        def one(i: int) -> None:
            values = work([column[i] for column in columns], draws[i])
            if not outputs:  # No other thread has started yet.
                outputs.extend(allocate((count, *v.shape), v.dtype) for v in values[:dense])
            for output, value in zip(outputs, values, strict=False):
                if isinstance(value, Resampled):
                    value.write_to(output[i])
                else:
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
