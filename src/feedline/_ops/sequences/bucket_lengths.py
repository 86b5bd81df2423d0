"""The length by which a row is put in a bucket."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from feedline._core.blocks import Columns
from feedline._core.node import Node
from feedline._core.positions import Positions
from feedline._core.ragged import Ragged
from feedline._core.spec import describe
from feedline._core.stage import Chunk, Run
from feedline._core.structure import Index, Path, field_name, fields
from feedline._core.user_code import as_element, raise_with_context, watched
from feedline._core.values import UnfitValue
from feedline._ops.sequences.bucket_rules import LONGEST_ROW
from feedline._ops.sequences.bucket_widths import SAMPLED_ROWS
from feedline._ops.sequences.columns import extents
from feedline._ops.sequences.intake import Intake
from feedline._runtime.run import Iteration

_SAMPLED_AT_ONCE = 64


class Ruler:
    """Measures with the user's function, or else takes the longest of some axes."""

    def __init__(
        self, fn: Callable[..., Any] | None, axes: list[tuple[Path, int]], step: str
    ) -> None:
        self.fn, self.axes, self.step = fn, axes, step

    def lengths(self, chunk: Chunk, run: Run) -> tuple[Index, Exception | None]:
        """The rows' lengths, as far as the first error."""
        block = chunk.block
        if self.fn is None and isinstance(block, Columns):
            columns = dict(fields(block.data))
            if all(len(getattr(columns.get(p), "shape", ())) > a + 1 for p, a in self.axes):
                each = [extents(columns[path])[:, axis] for path, axis in self.axes]
                return np.max(each, axis=0), None
        found: list[int] = []
        try:
            try:
                for row in block:
                    found.append(self._length(row))
            except Exception as error:
                raise_with_context(error, self.step, run.source_of(chunk.origins[len(found)]))
        except Exception as explained:
            return np.array(found, np.int64), explained
        return np.array(found, np.int64), None

    @watched(lambda at: (at.self.step, "one row"))
    def _length(self, row: Any) -> int:
        if self.fn is None:
            values = dict(fields(row))
            return max(_size(values.get(path), path, axis) for path, axis in self.axes)
        length = self.fn(*row) if isinstance(row, tuple) else self.fn(row)
        if type(length) is not int:
            value = as_element(length)
            if not isinstance(value, np.integer):
                raise UnfitValue(f"its length is {describe(value)}, where one integer is needed")
            length = int(value)
        if not 0 <= length <= LONGEST_ROW:
            raise UnfitValue(f"its length is {length:,}")
        return length

    def sample(self, source: Node) -> Index:
        """The lengths of some rows of epoch 0. Reading them counts towards no iteration."""
        found = [np.empty(0, np.int64)]
        with closing(Iteration()) as run:
            for chunk in _sampled(source, run):
                lengths, error = self.lengths(chunk, run)
                if error is not None:
                    raise error
                found.append(lengths)
        return np.concatenate(found)


def _size(value: Any, path: Path, axis: int) -> int:
    if not isinstance(value, (np.ndarray, Ragged)) or len(value.shape) <= axis:
        raise UnfitValue(f"{field_name(path)} has no axis {axis} to measure")
    return value.shape[axis] or (int(extents([value])[0, axis]) if len(value) else 0)


def _sampled(source: Node, run: Iteration) -> Iterator[Chunk]:
    total = source.length
    if source.indexed and isinstance(total, int) and total > SAMPLED_ROWS:
        rows = [(total - 1) * i // (SAMPLED_ROWS - 1) for i in range(SAMPLED_ROWS)]
        for start in range(0, SAMPLED_ROWS, _SAMPLED_AT_ONCE):
            some = rows[start : start + _SAMPLED_AT_ONCE]
            origins = np.concatenate([run.origins(source, 0, row, row + 1) for row in some])
            yield Chunk(source.read(Positions.of(some), run).computed(), origins)
        return
    with closing(run.open(source, 0, None)) as stage:
        intake, left = Intake(stage), SAMPLED_ROWS
        while left and (read := intake.read(min(left, _SAMPLED_AT_ONCE))) is not None:
            left -= len(read[1])
            yield read[1]
