"""`bucket_by_sequence_length`."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import flag, function_name
from feedline._core.bases import ByContent
from feedline._core.blocks import Batches, Columns
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import walk
from feedline._core.origin import here
from feedline._core.spec import with_leading_axis
from feedline._core.stage import (
    MOST_AT_ONCE,
    Chunk,
    Run,
    Stage,
    State,
    UnaryStage,
    joined_chunks,
    resumed,
)
from feedline._core.structure import Index, Path, render
from feedline._ops.no_progress import NoProgressGuard
from feedline._ops.sequences.bucket_rules import (
    SAMPLED_ROWS,
    STEP,
    Bucket,
    BucketRules,
    LengthMeasure,
    best_widths,
    checked_rules,
)
from feedline._ops.sequences.columns import RowReader
from feedline._ops.sequences.options import NO_SEQUENCE, PadOptions, checked_options, round_up
from feedline._ops.sequences.padded_batch import Padder
from feedline._ops.streams import locator, stream_is_shorter
from feedline.errors import DataError, PlanError


def bucket_by_sequence_length(
    self: D,
    element_length_func: Callable[..., Any] | str | int | None = None,
    bucket_boundaries: Sequence[int] | None = None,
    bucket_batch_sizes: int | Sequence[int] | None = None,
    padded_shapes: Any = None,
    padding_values: Any = None,
    pad_to_bucket_boundary: bool | None = None,
    no_padding: bool = False,
    drop_remainder: bool = False,
    *,
    max_tokens: int | None = None,
    num_buckets: int | None = None,
    max_wait: int = 100_000,
    pad_to_multiple_of: int | None = None,
    side: str = "right",
    truncate: bool | str = False,
    mask: bool | str | int | Sequence[str | int] = False,
    lengths: bool | str | int | Sequence[str | int] = False,
) -> D:
    """Makes padded batches from rows of similar length. The result is a stream.

    A row's length is what `element_length_func` returns, or that of the field it names, or by
    default that of its longest varying field. Bucket `i` takes the lengths from boundary `i - 1`
    to just below boundary `i`. Without boundaries, `num_buckets` widths (8) are chosen from a
    sample of the data, and each batch is padded to one of them.

    A batch has `bucket_batch_sizes` rows, or as many as fit `max_tokens`, padding included. It
    leaves when it is full, when the input ends, or `max_wait` rows after its first row came in.
    The other options are those of `padded_batch`.

    >>> rows = fl.from_sequence([[1], [2, 2, 2], [3], [4, 4, 4, 4]])
    >>> [batch.tolist() for batch in rows.bucket_by_sequence_length(len, [2], [2, 2])]
    [[[1], [3]], [[2, 2, 2, 0], [4, 4, 4, 4]]]
    >>> [batch.shape for batch in rows.bucket_by_sequence_length(max_tokens=8, num_buckets=2)]
    [(2, 4), (2, 1)]
    """
    options = checked_options(
        STEP, padded_shapes, padding_values, side, pad_to_multiple_of, truncate, mask, lengths
    )
    pads = not flag(no_padding, "no_padding", STEP)
    if pad_to_bucket_boundary is None:
        pad_to_bucket_boundary = pads and bucket_boundaries is None
    to_boundary = flag(pad_to_bucket_boundary, "pad_to_bucket_boundary", STEP)
    if not pads and (to_boundary or not options.are_defaults):
        raise PlanError(
            f"{here(STEP)} got no_padding=True together with options for padding, which would "
            "have no effect.\n  Leave out the one or the others."
        )
    if options.truncate and not to_boundary and padded_shapes is None:
        raise PlanError(
            f"{here(STEP)} has nothing to truncate to.\n  Give pad_to_bucket_boundary=True as well."
        )
    measure = element_length_func
    if not (measure is None or callable(measure) or type(measure) in (str, int)):
        raise PlanError(
            f"{here(STEP)} needs element_length_func to be a function or a field, not "
            f"{measure!r}.\n  To measure the longest field, pass None first, or use keywords."
        )
    rules = checked_rules(
        bucket_boundaries,
        bucket_batch_sizes,
        max_tokens,
        num_buckets,
        to_boundary,
        options.multiple,
        max_wait,
    )
    drops = flag(drop_remainder, "drop_remainder", STEP)
    node = Bucketed(self._plan, measure, rules, options, pads, drops)
    node.check()
    return self._then(node)


@dataclass(frozen=True, eq=False, repr=False)
class Bucketed(ByContent):
    """Sorts rows into buckets by their length, and makes each batch from one bucket."""

    measure: Any
    rules: BucketRules
    options: PadOptions
    pads: bool
    drop_remainder: bool

    name = STEP
    calls_user_code: ClassVar[bool] = True

    def arguments(self) -> str:
        rules = self.rules
        count = rules.num_buckets if rules.boundaries is None else len(rules.boundaries) + 1
        parts = [f"{count} buckets"] + [f"max_tokens={rules.max_tokens}"] * bool(rules.max_tokens)
        if (measure := self.measure) is not None:
            parts.insert(0, function_name(measure) if callable(measure) else repr(measure))
        return ", ".join(parts)

    def notes(self) -> list[str]:
        notes = ["Leaves out the batches that are not full."] * self.drop_remainder
        if self.rules.boundaries is None:
            try:
                widths = str(self.chosen_widths)
            except Exception:  # Iterating raises it in full, and `explain` must not fail.
                widths = "unknown, for reading them failed"
            notes.append(f"The widths, chosen from up to {SAMPLED_ROWS:,} rows, are {widths}.")
        return notes

    def settings(self) -> dict[str, Any]:
        rules = self.rules
        return {
            "length_of": "a function" if callable(self.measure) else self.measure,
            "bucket_boundaries": rules.boundaries,
            "bucket_batch_sizes": rules.sizes,
            "max_tokens": rules.max_tokens,
            "num_buckets": rules.num_buckets,
            "pad_to_bucket_boundary": rules.to_boundary,
            "pad_to_multiple_of": rules.multiple,
            "max_wait": rules.max_wait,
            "drop_remainder": self.drop_remainder,
        }

    @cached_property
    def spec(self) -> Any:
        rules, size = self.rules, None
        sizes = set(rules.sizes) if isinstance(rules.sizes, tuple) else {rules.sizes}
        if self.drop_remainder and rules.max_tokens is None and len(sizes) == 1:
            (size,) = sizes
        if self.pads:
            return self.padder.spec(size, None)
        return with_leading_axis(self.input.spec, size)

    @property
    def batch_depth(self) -> int:
        return self.input.batch_depth + 1

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset() if self.pads else self.input.ragged_fields

    @cached_property
    def padder(self) -> Padder:
        # Plain text may be bucketed by a function, and tokenised a batch at a time afterwards.
        widest = self.rules.buckets(None)[-1].width
        return Padder(self.input, self.options, self.label, widest, needs_axis=False)

    @cached_property
    def length_measure(self) -> LengthMeasure:
        if callable(self.measure):
            return LengthMeasure(self.measure, [], self.label)
        paddings = self.padder.paddings
        if self.measure is None:
            axes = [(path, axis) for path, field in paddings.items() for axis in field.varying]
            if not axes:
                raise PlanError(f"{self.label} has no length to go by, for {NO_SEQUENCE}")
        elif (path := (self.measure,)) in paddings and paddings[path].fixed:
            axes = [(path, axis) for axis in paddings[path].varying or (0,)]
        else:
            raise PlanError(
                f"{self.label} measures field {self.measure!r}, but its input has no such field "
                f"with an axis: it is {render(self.input.spec)}.\n"
                "  Name an array, or pass a function that returns a row's length."
            )
        unfixed = [(path, axis) for path, axis in axes if paddings[path].fixed[axis] is None]
        return LengthMeasure(None, unfixed or axes, self.label)

    def check(self) -> None:
        self.padder.check()
        if not self.input.spec_is_observed:
            _ = self.length_measure

    @cached_property
    def chosen_widths(self) -> list[int]:
        assert self.rules.num_buckets is not None
        sampled = np.maximum(self.length_measure.sample(self.input), 1)
        found = np.minimum(round_up(sampled, self.options.multiple), self.rules.widest)
        return best_widths(found, self.rules.num_buckets) if len(found) else []

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _BucketStage(self, run, epoch, state)


class _BucketStage(UnaryStage):
    """Reads rows into the queues until a batch is due."""

    def __init__(self, node: Bucketed, run: Run, epoch: int, state: State) -> None:
        self.node, self.run = node, run
        position, mark, given, widths = resumed(state, 0, None, (), None)
        self.place = int(position), mark, tuple(map(int, given))
        self.widths = None if widths is None else tuple(map(int, widths))
        self.upstream = run.open(node.input, epoch, mark)
        self.reader, self.ended = RowReader(self.upstream), False
        functions = (step.calls_user_code and step.inputs for step in walk(node.input))
        self.has_function = callable(node.measure) or any(functions)

    @cached_property
    def buckets(self) -> list[Bucket]:
        if self.node.rules.boundaries is None and self.widths is None:
            self.widths = tuple(self.node.chosen_widths)
        return self.node.rules.buckets(list(self.widths or ()))

    @cached_property
    def queues(self) -> _Queues:
        position, _, given = self.place
        sizes = [bucket.size for bucket in self.buckets]
        return _Queues(sizes, self.node.rules.max_wait, position, list(given))

    @cached_property
    def at_once(self) -> int:
        """About a batch, so that a user's function does not run far ahead."""
        return min(max(bucket.size for bucket in self.buckets), MOST_AT_ONCE)

    def read(self, count: int) -> Chunk | None:
        node, dropped = self.node, NoProgressGuard(self.node.input, costly=True)
        while (found := self._next_batch()) is not None:
            bucket, rows = self.buckets[found[0]], found[1]
            if len(rows) == bucket.size or not node.drop_remainder:
                self.place = self.queues.place()
                return self._batch(rows, bucket)
            self._drop(rows, bucket, dropped)
        return None

    def _next_batch(self) -> tuple[int, Chunk] | None:
        while (found := self.queues.pop(self.ended)) is None and not self.ended:
            if (read := self.reader.read(self.at_once)) is not None:
                self._sort(*read)
            elif self.queues.position < max(self.queues.given):
                raise stream_is_shorter()
            else:
                self.ended = True
        return found

    def _sort(self, mark: State, chunk: Chunk) -> None:
        if isinstance(chunk.block, Columns) and not self.has_function:
            self.at_once = min(8 * self.at_once, MOST_AT_ONCE)
        lengths, error = self.node.length_measure.lengths(chunk, self.run)
        numbers = np.searchsorted([bucket.longest for bucket in self.buckets], lengths)
        is_beyond = numbers == len(self.buckets)
        if self.node.options.truncate and self.node.rules.to_boundary:
            numbers[is_beyond] -= 1
        elif is_beyond.any():
            row = int(is_beyond.argmax())
            error = self._too_long(int(lengths[row]), self.run.source_of(chunk.origins[row]))
            numbers = numbers[:row]
        if error is not None:
            chunk = self.reader.up_to(error, chunk, len(numbers))
        self.queues.add(mark, chunk, numbers)

    def _too_long(self, length: int, source: str) -> DataError:
        rules = self.node.rules
        cause, fix = f"max_tokens={rules.max_tokens}", "Raise max_tokens"
        if rules.boundaries is not None and rules.to_boundary:
            cause, fix = f"padding to below the boundary {rules.boundaries[-1]}", "Add a boundary"
        cut = "truncate=True" + ("" if rules.to_boundary else " and pad_to_bucket_boundary=True")
        return DataError(
            f"{self.node.label} got a length of {length:,} from {source}, and {cause} allows "
            f"{self.buckets[-1].longest:,}.\n  {fix}, filter such rows out, or cut them with {cut}."
        )

    def _batch(self, rows: Chunk, bucket: Bucket) -> Chunk:
        node, cuts = self.node, np.array([0, len(rows)], np.int64)
        if node.pads:
            block = node.padder.padded(rows.block, cuts, locator(rows, self.run), bucket.width)
        else:
            block = Batches(rows.block, cuts, node.ragged_fields, node.label)
        return Chunk(block, rows.origins[:1])

    def _drop(self, rows: Chunk, bucket: Bucket, dropped: NoProgressGuard) -> None:
        if not self.queues.ran_out:
            return
        cause = (
            f"Only {len(rows):,} of the {bucket.size:,} rows of a batch came within "
            f"max_wait={self.node.rules.max_wait} rows of {self.run.source_of(rows.origins[0])}, "
            "and drop_remainder=True leaves them out.\n  Raise max_wait, or use fewer buckets."
        )
        dropped.note(1, rows.pass_id, rows.origins[0])
        dropped.check(self.node, "left out {} batches", cause)
        self.run.skipped(self.node, DataError(cause), len(rows))

    def state(self) -> State:
        return (*self.place, self.widths)


class _Queues:
    """The rows that wait in buckets, and the order in which they leave: see docs/formats.md.

    That order follows from each row's position and bucket alone, however far the input has been
    read. So the state needs no rows: only how far each bucket has been given, and the input's
    state from before the oldest row that waits. `max_wait` bounds how much is read again.
    """

    def __init__(self, sizes: list[int], max_wait: int, position: int, given: list[int]) -> None:
        self.sizes, self.max_wait = sizes, max_wait
        self.position = position
        """Of the next row to be read."""
        self.given = given + [0] * (len(sizes) - len(given))
        """For each bucket, the position after the last row that it has given."""
        self.used = len(given)
        self.ran_out = False
        """Whether the last batch left before the input's end, and so by its wait if it is short."""
        self.waiting: dict[int, _Queue] = {}
        self.marks: deque[tuple[int, State]] = deque()

    def add(self, mark: State, chunk: Chunk, buckets: Index) -> None:
        self.marks.append((self.position, mark))
        for number in np.unique(buckets).tolist():
            rows = np.flatnonzero(buckets == number)
            rows = rows[rows >= self.given[number] - self.position]
            if len(rows):
                queue = self.waiting.setdefault(number, _Queue())
                queue.positions += (rows + self.position).tolist()
                # A copy, so that a few waiting rows do not keep a large block alive.
                queue.chunks.append(chunk.take(rows))
        self.position += len(chunk)

    def pop(self, ended: bool) -> tuple[int, Chunk] | None:
        """The next batch and its bucket, or None if that takes more rows to know."""
        if not self.waiting:
            return None
        due, number = min((min(self._due(n), self.position), n) for n in self.waiting)
        if due == self.position and not ended:
            return None
        self.ran_out = due < self.position
        queue = self.waiting[number]
        count = bisect_right(queue.positions, due)
        self.given[number] = queue.positions[count - 1] + 1
        self.used = max(self.used, number + 1)
        rows = queue.pop(count)
        if not queue.positions:
            del self.waiting[number]
        return number, rows

    def _due(self, number: int) -> int:
        """The position of the row that fills a bucket, or with which its wait runs out."""
        positions, size = self.waiting[number].positions, self.sizes[number]
        deadline = positions[0] + self.max_wait - 1
        return min(positions[size - 1], deadline) if len(positions) >= size else deadline

    def place(self) -> tuple[int, State, tuple[int, ...]]:
        """Where to read from again, the input's state there, and how far each bucket has given."""
        oldest = min((queue.positions[0] for queue in self.waiting.values()), default=self.position)
        while len(self.marks) > 1 and self.marks[1][0] <= oldest:
            self.marks.popleft()
        return (*self.marks[0], tuple(self.given[: self.used]))


class _Queue:
    """The rows that wait in one bucket, and their positions in the input."""

    def __init__(self) -> None:
        self.positions: list[int] = []
        self.chunks: deque[Chunk] = deque()

    def pop(self, count: int) -> Chunk:
        del self.positions[:count]
        parts = []
        while count:
            chunk = self.chunks.popleft()
            if len(chunk) > count:
                self.chunks.appendleft(chunk.slice(count, len(chunk)))
                chunk = chunk.slice(0, count)
            parts.append(chunk)
            count -= len(chunk)
        return joined_chunks(parts)
