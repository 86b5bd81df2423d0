"""`batch`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import flag, function, function_name, whole_number
from feedline._core.bases import Locate
from feedline._core.blocks import Batches, Block, Lazy
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import Node, Unary, source_of, unit_of
from feedline._core.origin import here
from feedline._core.positions import Length, Positions, expand_runs, offsets_of
from feedline._core.row_mapping import GROUP, Kind, RowMapping
from feedline._core.seeds import Purpose, Seed
from feedline._core.spec import Spec, reshaped, spec_of, with_leading_axis
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import Index, Path, WholeList, leaves, like, map_leaves
from feedline._core.user_code import Calls
from feedline._ops.global_seeds import seeding_tuner
from feedline._ops.map import RandomMap
from feedline._ops.streams import locator
from feedline._runtime.executors.tuner import Tuner
from feedline._runtime.looking import observed_spec, sample
from feedline.errors import PlanError


def batch(
    self: D,
    batch_size: int,
    drop_remainder: bool = False,
    *,
    collate: Callable[[list[Any]], Any] | None = None,
    seed_globals: bool = False,
    seed: int | None = None,
) -> D:
    """Stacks each `batch_size` elements along a new first axis.

    The last batch may be shorter, unless `drop_remainder` leaves it out. Rows that differ in
    shape or dtype are an error; a field declared variable in length becomes an `fl.Ragged`.

    `collate` makes each batch instead, from the list of its rows, as a `DataLoader`'s `collate_fn`
    does. Tensors that it returns become arrays. For one that draws, as in masked language
    modelling, `seed_globals=True` seeds the global generators for each batch, as in `random_map`.

    >>> list(fl.range(5).batch(2))
    [array([0, 1]), array([2, 3]), array([4])]
    >>> fl.range(5).batch(3, collate=lambda rows: rows[::-1]).peek()
    array([2, 1, 0])
    """
    size = whole_number(batch_size, "batch_size", "batch")
    drops = flag(drop_remainder, "drop_remainder", "batch")
    if collate is not None:
        function(collate, "batch")
    if flag(seed_globals, "seed_globals", "batch") and collate is not None:
        tuner, drawn = seeding_tuner(None, None), Seed.of(seed, "batch")
        return self._then(_SeededCollated(self._plan, size, drops, collate, tuner, seed=drawn))
    if seed_globals or seed is not None:
        raise PlanError(
            f"{here('batch')} uses seed= only with seed_globals=True, and that only with collate=."
            "\n  For a random order, put shuffle(seed=...) before it."
        )
    if collate is None:
        return self._then(Batch(self._plan, size, drops))
    return self._then(Collated(self._plan, size, drops, collate))


@dataclass(frozen=True, eq=False, repr=False)
class Grouping(Unary):
    """Makes a batch of each `size` consecutive elements."""

    size: int
    drop_remainder: bool
    own_rows: "Callable[[Grouping, Positions], tuple[Positions, Index]] | None" = field(
        default=None, kw_only=True, metadata={"affects_results": False}
    )
    """Set by `distribute`: in place of `all_rows`, those of each batch that are this rank's."""

    name = "batch"

    def made(self, rows: Block, offsets: Index, locate: Locate) -> Block:
        """Batch `i` is made of the rows from `offsets[i]` to `offsets[i + 1]`."""
        raise NotImplementedError

    @property
    def treats_rows_alone(self) -> bool:
        """Whether it makes of some rows of a batch what they would be in the whole batch."""
        return False

    @property
    def row_mapping(self) -> RowMapping:
        return GROUP

    def arguments(self) -> str:
        return f"{self.size}, drop_remainder=True" if self.drop_remainder else str(self.size)

    def notes(self) -> list[str]:
        rows = self.input.length
        if self.drop_remainder and isinstance(rows, int) and rows % self.size:
            return [f"Leaves out the last {rows % self.size:,} of {rows:,} {unit_of(self.input)}."]
        return []

    def settings(self) -> dict[str, Any]:
        return {"batch_size": self.size, "drop_remainder": self.drop_remainder}

    @cached_property
    def length(self) -> Length:
        rows = self.input.length
        if not isinstance(rows, int):
            return rows
        return rows // self.size if self.drop_remainder else -(-rows // self.size)

    @property
    def batch_depth(self) -> int:
        return self.input.batch_depth + 1

    def sizes(self, at: Positions) -> Index:
        rows = self.input.length
        if isinstance(rows, int):
            return np.minimum(self.size, rows - at.index * self.size)
        return np.full(len(at), self.size, np.int64)

    def all_rows(self, at: Positions) -> tuple[Positions, Index]:
        """The rows of these batches, and how many each has."""
        if (batches := at.as_range()) is None:
            sizes = self.sizes(at)
            return at.expanded(expand_runs(at.index * self.size, sizes), sizes), sizes
        # The same in far fewer calls, each of which is slow once a copy has emptied the cache.
        start, stop, end = batches.start * self.size, batches.stop * self.size, self.input.length
        missing = max(0, stop - end) if isinstance(end, int) else 0
        sizes = np.array([self.size] * (len(batches) - 1) + [self.size - missing], np.int64)
        return at.moved(np.arange(start, stop - missing, dtype=np.int64)), sizes

    def _rows(self, at: Positions) -> tuple[Positions, Index]:
        return self.all_rows(at) if self.own_rows is None else self.own_rows(self, at)

    def trace(self, at: Positions) -> list[tuple[Node, Positions]]:
        return [(self.input, self._rows(at)[0])]

    def read(self, at: Positions, run: Run) -> Block:
        rows, sizes = self._rows(at)
        block = self.input.read(rows, run)
        return self.made(block, offsets_of(sizes), lambda i: source_of(self.input, rows.pick([i])))

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _BatchStage(self, run, run.open(self.input, epoch, state))


class Batch(Grouping):
    """Stacks the rows as they are, on which other steps rely."""

    treats_rows_alone = True

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(Kind.GROUP, batch_size=self.size)

    @cached_property
    def spec(self) -> Any:
        return with_leading_axis(self.input.spec, self.size if self.drop_remainder else None)

    def made(self, rows: Block, offsets: Index, locate: Locate) -> Block:
        return Batches(rows, offsets, *self._stacking)

    @cached_property
    def _stacking(self) -> tuple[frozenset[Path], str]:
        return self.input.ragged_fields, self.label


@dataclass(frozen=True, eq=False, repr=False)
class Collated(Grouping):
    """Has a user's function make each batch from the list of its rows."""

    collate: Callable[[list[Any]], Any]

    ragged_fields = frozenset[Path]()
    calls_user_code: ClassVar[bool] = True
    spec_is_observed = True

    def arguments(self) -> str:
        return f"{super().arguments()}, collate={function_name(self.collate)}"

    @cached_property
    def spec(self) -> Any:
        # A few batches may agree by chance on a size that depends on their rows.
        rows_vary = any(None in spec.shape or spec.holds for spec in leaves(self.input.spec))
        varies = (not self.drop_remainder, rows_vary)

        def loosened(spec: Spec) -> Spec:
            sizes = [None if v else size for size, v in zip(spec.shape, varies, strict=False)]
            return reshaped(spec, (*sizes, *spec.shape[2:]))

        return map_leaves(loosened, observed_spec(self, list(map(spec_of, sample(self)))))

    def made(self, rows: Block, offsets: Index, locate: Locate) -> Block:
        call = partial(_collated, self.collate)
        calls = Calls(call, None, None, self.label, lambda i: f"the batch of {locate(i)}")
        return lazy_batches(rows, offsets, calls.results)


@dataclass(frozen=True, eq=False, repr=False)
class _SeededCollated(Collated):
    """Is read as a `random_map` over lists of rows, which seeds the global generators."""

    tuner: Tuner | None = field(metadata={"affects_results": False})

    purpose: ClassVar[Purpose] = Purpose.DRAWS
    row_mapping = RowMapping(Kind.GROUP, by_epoch=True)

    def arguments(self) -> str:
        return f"{super().arguments()}, {self.seed}"

    @cached_property
    def _calling(self) -> Node:
        lists = _RowLists(self.input, self.size, self.drop_remainder, origin=self.origin)
        call = partial(_collated, self.collate)
        return _CollatingMap(
            lists, call, None, self.tuner, seeds_globals=True, seed=self.seed, origin=self.origin
        )

    def read(self, at: Positions, run: Run) -> Block:
        return self._calling.read(at, run)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return self._calling.open(run, epoch, state)


class _RowLists(Grouping):
    """Gives each batch as the list of its rows."""

    def made(self, rows: Block, offsets: Index, locate: Locate) -> Block:
        return lazy_batches(rows, offsets, lambda lists, _: map(WholeList, lists))


class _CollatingMap(RandomMap):
    """In messages, it is the `batch` that the user wrote."""

    @property
    def label(self) -> str:
        return self.input.label


def _collated(collate: Callable[[list[Any]], Any], rows: list[Any]) -> Any:
    return _with_fields_of(rows[0], collate(list(rows)))


def lazy_batches(
    rows: Block, offsets: Index, make: Callable[[Iterator[list[Any]], Sequence[int]], Iterator[Any]]
) -> Block:
    """Once batches are asked for, `make` gets the list of each one's rows, and where it starts."""

    def compute(groups: Batches, firsts: Sequence[int]) -> Iterator[Any]:
        each = iter(groups.rows)
        return make((list(islice(each, size)) for size in np.diff(groups.offsets).tolist()), firsts)

    return Lazy(Batches(rows, offsets, frozenset(), ""), offsets[:-1].tolist(), compute)


def _with_fields_of(row: Any, batch: Any) -> Any:
    """PyTorch's collator gives a list for a tuple of fields, and a tuple for a column of text."""
    if isinstance(row, tuple) and isinstance(batch, list) and len(batch) == len(row):
        if any(np.isscalar(item) for item in batch):  # One value for each row.
            return batch
        return like(row, list(map(_with_fields_of, row, batch)))
    if isinstance(row, dict) and isinstance(batch, dict):
        return {key: _with_fields_of(row.get(key), value) for key, value in batch.items()}
    is_text = isinstance(batch, tuple) and all(isinstance(item, (str, bytes)) for item in batch)
    return list(batch) if is_text else batch


class _BatchStage(UnaryStage):
    """Cuts a stream into groups of rows, and has its step make a batch of each."""

    def __init__(self, node: Grouping, run: Run, upstream: Stage) -> None:
        self.node, self.run, self.upstream = node, run, upstream
        upstream.expect_groups_of(node.size)

    def read(self, count: int) -> Chunk | None:
        rows = self.upstream.read_fully(self.node.size)
        if rows is None or (self.node.drop_remainder and len(rows) < self.node.size):
            return None
        offsets, locate = np.array([0, len(rows)], np.int64), locator(rows, self.run)
        return Chunk(self.node.made(rows.block, offsets, locate), rows.origins[:1])
