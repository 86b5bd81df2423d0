"""`map` with `batch_size`: the function takes and returns columns, and the dataset stays rows."""

import threading
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Batches, Block, Columns, Items, Lazy, zipped
from feedline._core.node import Unary, source_of
from feedline._core.positions import Positions, offsets_of, sizes_of
from feedline._core.ragged import trusted_ragged
from feedline._core.spec import describe, with_leading_axis
from feedline._core.stacking import stack
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import Index, WholeList, field_name, fields, leaves, like, map_leaves
from feedline._core.user_code import Calls
from feedline._core.values import UnfitValue, conform, own
from feedline._ops.function_step import FunctionStep
from feedline._ops.streams import SplittingStage
from feedline._runtime.run import iteration_of
from feedline._runtime.scheduler import parallel_stage, worked_ahead
from feedline.errors import DataError


@dataclass(frozen=True, eq=False, repr=False)
class BatchedMap(FunctionStep):
    """Calls a user's function on groups of the rows that are read together."""

    size: int = field(kw_only=True)

    @property
    def decides_order(self) -> bool:  # type: ignore[override]
        """A stream's state counts the rows that have been given of a group."""
        return not self.indexed

    def arguments(self) -> str:
        return f"{super().arguments()}, batch_size={self.size}"

    def calls(self, locate: Locate) -> Calls:
        """Each takes a group's columns and a tag, and gives the results with that tag."""
        call = partial(_on_columns, self.fn, self.declared_spec)
        return Calls(call, None, None, self.label, lambda i: f"the batch of {locate(i)}")

    def read(self, at: Positions, run: Run) -> Block:
        cuts = np.append(np.arange(0, len(at), self.size), len(at))
        calls = self.calls(lambda i: source_of(self.input, at.pick(slice(*cuts[i : i + 2]))))

        def groups(chosen: slice) -> Block:
            start, stop, _ = chosen.indices(len(cuts) - 1)
            rows = self.input.read(at.pick(slice(cuts[start], cuts[stop])), run)
            offsets = cuts[start : stop + 1] - cuts[start]
            return _tagged(self, rows, offsets, Columns(offsets[1:], stop - start))

        if self.tuner is None:
            results = calls.on(groups(slice(None)))
        else:
            results = worked_ahead(run, self.tuner, self.label, groups, calls)
        row_bytes = results.nbytes() // max(1, len(at))
        return Lazy(None, range(len(at)), _Results(results, self.size).rows, row_bytes)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        calling = _OnGroups(_Groups(self.input, self), self)
        return SplittingStage(replace(self, input=calling), _rows_of_group, run, epoch, state)


def _tagged(step: BatchedMap, rows: Block, offsets: Index, tags: Block) -> Block:
    return zipped((_UnevenBatches(rows, offsets, step.input.ragged_fields, step.label), tags))


class _UnevenBatches(Batches):
    """A field whose rows differ in length is `Ragged`, also where no spec declares that."""

    def _stacked(self, rows: Block) -> Any:
        if isinstance(rows, Columns):
            return super()._stacked(rows)
        listed = list(rows)
        with suppress(DataError):
            return stack(listed, self.ragged, self.step)
        lengths = {(p, getattr(v, "shape", ())[:1]) for row in listed for p, v in fields(row)}
        uneven = {path for path, count in Counter(p for p, _ in lengths).items() if count > 1}
        return stack(listed, self.ragged | uneven, self.step)


def _on_columns(fn: Callable[..., Any], spec: Any, batch: Any, tag: Any) -> tuple[Any, Any]:
    count, given = len(leaves(batch)[0]), map_leaves(_text_as_list, batch)
    result = fn(*given) if isinstance(given, tuple) else fn(given)
    if result is None:
        raise UnfitValue("it is None; is a `return` missing?")
    if isinstance(result, list) and any(isinstance(row, Mapping) for row in result):
        columns = np.fromiter(map(own, result), object, len(result))  # They are rows.
    else:
        columns = own_columns(result)
    for path, column in fields(columns):
        if getattr(column, "shape", ())[:1] != (count,):
            raise UnfitValue(
                f"{field_name(path)} is {describe(column)}, and needs one entry for each of the "
                f"{count:,} rows; to change the number of rows, use batch, map and unbatch"
            )
    return columns if spec is None else conform(columns, with_leading_axis(spec, None)), tag


def _text_as_list(column: Any) -> Any:
    return column.tolist() if isinstance(column, np.ndarray) and column.dtype == object else column


def own_columns(result: Any) -> Any:
    """As `own`, but a list may hold rows of different lengths."""
    if isinstance(result, Mapping) and result:
        return {key: own_columns(value) for key, value in result.items()}
    if isinstance(result, tuple) and result:
        return like(result, [own_columns(item) for item in result])
    if isinstance(result, list) and any(isinstance(row, WholeList) for row in result):
        return np.fromiter(result, object, len(result))
    if not (isinstance(result, list) and result and all(map(_is_sequence, result))):
        return own(result)
    if isinstance(result[0], list):
        values = _joined_lists(result)
    else:
        values = np.concatenate([own(row) for row in result if len(row)] or result[:1])
    sizes = sizes_of(result)
    if isinstance(values, np.ndarray) and (sizes == sizes[0]).all():
        return values.reshape(len(sizes), sizes[0], *values.shape[1:])
    return trusted_ragged(values, offsets_of(sizes))


def _joined_lists(rows: list[Any]) -> Any:
    if type(next(chain.from_iterable(rows), 0)) is int:  # So are lists that are all empty.
        # Twice as fast as NumPy for a tokeniser's ids, and it refuses what is no integer.
        with suppress(TypeError, OverflowError):
            numbers = array("q")
            for row in rows:
                numbers.fromlist(row)
            return np.frombuffer(numbers, np.int64)
    return own_columns(list(chain.from_iterable(rows)))


def _is_sequence(row: Any) -> bool:
    return type(row) is list or getattr(row, "ndim", 0) > 0


class _Results:
    """The rows of a block's groups. A group is computed when the first of its rows is wanted."""

    def __init__(self, groups: Block, size: int) -> None:
        self.groups, self.size = groups, size
        self.computed: dict[int, dict[int, Any]] = {}
        self.lock = threading.Lock()

    def rows(self, _: None, wanted: Sequence[int]) -> Iterator[Any]:
        for row in wanted:
            number, within = divmod(row, self.size)
            with self.lock:
                if number not in self.computed:
                    ((columns, _),) = self.groups.slice(number, number + 1)
                    self.computed[number] = dict(enumerate(_rows_of(columns)))
            yield self.computed[number].pop(within)


def _rows_of(columns: Any) -> Columns:
    return Columns(columns, len(leaves(columns)[0]))


@dataclass(frozen=True, eq=False, repr=False)
class _Groups(Unary):
    """A stream's rows in groups, each tagged with its rows' origins. None spans two passes."""

    step: BatchedMap

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _GroupsStage(self.step, run.open(self.input, epoch, state))


class _GroupsStage(UnaryStage):
    """Gives what one read of its input gives as a group."""

    def __init__(self, step: BatchedMap, upstream: Stage) -> None:
        self.step, self.upstream = step, upstream

    def read(self, count: int) -> Chunk | None:
        if (rows := self.upstream.read(self.step.size)) is None:
            return None
        group = _tagged(self.step, rows.block, np.array([0, len(rows)]), Items([rows.origins]))
        return Chunk(group, rows.origins[:1], rows.pass_id)


@dataclass(frozen=True, eq=False, repr=False)
class _OnGroups(RowByRow):
    """The calls of `step` on a stream of groups."""

    step: BatchedMap

    @property
    def label(self) -> str:
        return self.step.label

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        return self.step.calls(locate).on(block)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        tuner, calls = self.step.tuner, self.step.calls
        if tuner is None or iteration_of(run).only_looks:
            return super().open(run, epoch, state)
        return parallel_stage(self, tuner, lambda _, locate: calls(locate), run, epoch, state)


def _rows_of_group(group: Chunk) -> Chunk:
    ((columns, origins),) = group.block
    return Chunk(Items(list(_rows_of(columns))), origins, group.pass_id)
