"""`from_sequence` and `from_generator`: sources whose rows come from a user's code."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from feedline._core.arguments import flag, function_name, whole_number
from feedline._core.blocks import Block, Columns, Items, listed
from feedline._core.cached import cached_property
from feedline._core.digest import digest, sample_rows
from feedline._core.node import Source
from feedline._core.origin import here
from feedline._core.parallelism import stop_if_abandoned
from feedline._core.positions import Length, Positions, Unknown
from feedline._core.randomness import draw_keys
from feedline._core.seeds import Purpose, Seed
from feedline._core.spec import declared, spec_of, variable_fields
from feedline._core.stage import Chunk, Run, Stage, State
from feedline._core.structure import Path
from feedline._core.user_code import Calls, as_element, raise_with_context, watched
from feedline._core.values import is_instance, is_sparse
from feedline._dataset import Dataset
from feedline._ops.global_seeds import call_seeded, seeding_tuner
from feedline._runtime.executors.tuner import Tuner, tuner_for
from feedline._runtime.looking import observed_spec, sample
from feedline._runtime.scheduler import worked_ahead
from feedline.errors import DataError, PlanError, StateError

_END = object()
_WEIGHED_EVERY, _BYTES_AT_ONCE = 64, 8 << 20
_START_ANEW = "The function must start anew on each call: open files and make iterators inside it."


def from_sequence(
    obj: Any,
    *,
    num_parallel_calls: int | None = None,
    workers: str | None = None,
    spec: Any = None,
    seed_globals: bool = False,
    seed: int | None = None,
) -> Dataset:
    """A dataset of `obj[0]` to `obj[len(obj) - 1]`, such as a list or a PyTorch dataset.

    Items are fetched when they are needed, on the calling thread, and copied; only a plain list
    of arrays under a padding step is read ahead. For a slow `__getitem__`, `num_parallel_calls`
    and `workers` work as in `map`, and so does `spec`.

    For a `__getitem__` with random transforms, `seed_globals=True` seeds the global generators as
    in `random_map`: from `seed`, the epoch and the row.

    >>> fl.from_sequence([{"word": "a", "count": 1}, {"word": "b", "count": 2}]).to_numpy()
    {'word': array(['a', 'b'], dtype=object), 'count': array([1, 2])}
    """
    step, kind = here("from_sequence"), type(obj).__name__
    if isinstance(obj, Dataset):
        raise PlanError(
            f"{step} got a Dataset, whose obj[i] would give the same epoch every time.\n"
            "  Use it as it is, and add the further steps to it."
        )
    if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise PlanError(
            f"{step} needs an object with __len__ and __getitem__, which {kind} lacks.\n"
            "  For something that can only be iterated, use fl.from_generator."
        )
    if (
        isinstance(obj, (str, bytes))
        or hasattr(obj, "iloc")
        or is_sparse(obj)
        or any(is_instance(obj, "pyarrow", name) for name in ("Table", "RecordBatch"))
        or (isinstance(obj, Mapping) and obj and 0 not in obj)
    ):
        raise PlanError(
            f"{step} reads obj[0], obj[1] and so on, and in a {kind} those are not the rows.\n"
            "  Use fl.from_table for a table and fl.from_arrays for columns, or pass a list."
        )
    tuner = tuner_for(num_parallel_calls, workers, "from_sequence")
    drawn = None
    if flag(seed_globals, "seed_globals", "from_sequence"):
        tuner, drawn = seeding_tuner(tuner, workers), Seed.of(seed, "from_sequence")
    elif seed is not None:
        raise PlanError(
            f"{step} uses seed= only with seed_globals=True.\n"
            "  For a random order, follow it with shuffle(seed=...)."
        )
    return Dataset(Sequence(declared(spec, step), obj, len(obj), tuner, seed=drawn))


def from_generator(
    fn: Callable[[], Iterable[Any]],
    *,
    length: int | None = None,
    spec: Any = None,
    check_replay: bool = True,
) -> Dataset:
    """A stream of what `fn()` yields, copied. `fn` is called anew for each epoch and each look.

    `length` declares how many elements it yields; another count is an error. `spec` declares
    them, as in `map`. Resuming replays the generator up to the saved position, and is a
    `StateError` if a sample of the rows differs. `check_replay=False` goes on all the same, for a
    generator that keeps its order and draws only values at random.

    >>> fl.from_generator(lambda: (i * i for i in range(4))).to_numpy()
    array([0, 1, 4, 9])
    """
    step = here("from_generator")
    if not callable(fn):
        raise PlanError(
            f"{step} needs a function, but got {type(fn).__name__}, which might serve only one "
            "epoch.\n  Pass the function without calling it: from_generator(rows), or "
            "from_generator(lambda: rows(path))."
        )
    if length is not None:
        length = whole_number(length, "length", "from_generator", least=0)
    checks = flag(check_replay, "check_replay", "from_generator")
    return Dataset(Generated(declared(spec, step), fn, length, checks))


@dataclass(frozen=True, eq=False, repr=False)
class UserSource(Source):
    """The base of sources whose spec is observed, unless the user declared it."""

    declared_spec: Any

    calls_user_code: ClassVar[bool] = True

    @property
    def spec_is_observed(self) -> bool:
        return self.declared_spec is None

    @cached_property
    def spec(self) -> Any:
        if self.declared_spec is not None:
            return self.declared_spec
        return observed_spec(self, [spec_of(element) for element in sample(self)])

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset() if self.declared_spec is None else variable_fields(self.declared_spec)


def _item_of(items: Any, _: Any, row: int) -> Any:
    return items[row]


def _seeded_item_of(items: Any, row: Any, _: Any) -> Any:
    return items[int(row)]


@dataclass(frozen=True, eq=False, repr=False)
class Sequence(UserSource):
    """The source of `from_sequence`."""

    items: Any
    count: int
    tuner: Tuner | None = field(default=None, metadata={"affects_results": False})

    name = "from_sequence"

    def arguments(self) -> str:
        return type(self.items).__name__ + (f", {self.seed}" if self.seed else "")

    @property
    def purpose(self) -> Purpose | None:  # type: ignore[override]
        return Purpose.DRAWS if self.seed else None

    @property
    def length(self) -> Length:
        return self.count

    @property
    def identity(self) -> Hashable:
        return id(self.items)

    def settings(self) -> dict[str, Any]:
        # A user's __getitem__ may be random or slow, so only plain containers are sampled.
        return {"content": self._content} if type(self.items) in (list, tuple) else {}

    @cached_property
    def _content(self) -> str:
        rows = sample_rows(self.count).tolist()
        return digest(*self._calls(rows).results(rows, range(len(rows))))

    def _calls(self, rows: list[int]) -> Calls:
        def locate(i: int) -> str:
            return f"row {rows[i]:,} of {self.count:,}"

        return Calls(partial(_item_of, self.items), self.declared_spec, rows, self.label, locate)

    def read(self, at: Positions, run: Run) -> Block:
        def numbers(rows: slice) -> Block:
            return Columns(at.index[rows], len(at.index[rows]))

        calls = self._calls(at.index.tolist())
        if self.seed is not None:
            calls.function = partial(call_seeded, partial(_seeded_item_of, self.items))
            calls.keys = draw_keys(self, at)
        if self.tuner is not None:
            return worked_ahead(run, self.tuner, self.label, numbers, calls)
        block = calls.on(Columns(at.index, len(at)))
        return listed(block, self.items, at.index, self.declared_spec)


@dataclass
class _History:
    """What earlier calls did, to catch a function that does not start anew."""

    has_yielded: bool = False
    last_iterator: Any = None

    def __reduce__(self) -> Any:
        return _History, ()


@dataclass(frozen=True, eq=False, repr=False)
class Generated(UserSource):
    """The source of `from_generator`."""

    fn: Callable[[], Iterable[Any]]
    declared_length: int | None
    checks_replay: bool = field(default=True, metadata={"affects_results": False})
    history: _History = field(default_factory=_History)

    name = "from_generator"
    indexed = False

    def arguments(self) -> str:
        return function_name(self.fn)

    @cached_property
    def length(self) -> Length:
        return Unknown(self.label) if self.declared_length is None else self.declared_length

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _GeneratorStage(self, run, epoch, state)


class _GeneratorStage(Stage):
    """Its state is its position, and a digest of row 0 and the rows so far at powers of two."""

    def __init__(self, node: Generated, run: Run, epoch: int, state: State) -> None:
        self.node, self.run, self.epoch = node, run, epoch
        position, self.expected = state if isinstance(state, list | tuple) else (state or 0, None)
        self.position, self.sample = int(position), self.expected
        # A buffer keeps the state from before row 0 while it gives later rows. That state gains
        # the digest of row 0 when the row is read, or nothing would be checked.
        self.at_start = [0, self.expected]
        self.iterator: Iterator[Any] | None = None
        self.ended = False

    def read(self, count: int) -> Chunk | None:
        iterator = self._start() if self.iterator is None else self.iterator
        start, items, size = self.position, list[Any](), 0
        while len(items) < count and not self.ended and size < _BYTES_AT_ONCE:
            item = self._next(iterator, self.position, keep=True)
            self.ended = item is _END
            if not self.ended:
                items.append(item)
                if not self.position & (self.position - 1):
                    self._sample(item, self.position)
                self.position += 1
                if not len(items) % _WEIGHED_EVERY:
                    size += Items([item]).nbytes() * _WEIGHED_EVERY
        self._check_count()
        if not items:
            return None
        return Chunk(Items(items), self.run.origins(self.node, self.epoch, start, self.position))

    def _sample(self, item: Any, row: int) -> None:
        if not self.node.checks_replay:
            return
        self.sample = digest(self.sample if row else "", item)
        if row == 0 == self.position:
            self._check_replay()
            self.at_start[1] = self.sample

    def _check_replay(self) -> None:
        if self.node.checks_replay and self.expected not in (None, self.sample):
            raise StateError(
                f"The generator of {self.node.label} yields other rows than it did before the "
                "state was saved, so resuming would repeat some rows and miss others.\n"
                "  Yield the same each time, and leave randomness to shuffle and random_map. If "
                "the order is the same and only values differ, pass check_replay=False."
            )

    @watched(lambda at: (at.self.node.label, "its call"))
    def _start(self) -> Iterator[Any]:
        node, history = self.node, self.node.history
        try:
            result = node.fn()
            self.iterator = iterator = iter(result)
        except Exception as error:
            raise_with_context(error, node.label, "its call, which must return an iterable")
        if isinstance(result, (dict, str, bytes)):
            raise DataError(
                f"{node.label} returned one {type(result).__name__}, whose keys or characters "
                "would pass for rows.\n  Use `yield` for each row, not `return`."
            )
        # A file or a class of the user's may have been rewound. Python's own iterators cannot be.
        if type(iterator).__module__ in ("builtins", "itertools"):
            if iterator is history.last_iterator:
                raise DataError(
                    f"{node.label} returned the iterator that it returned before, which is "
                    f"partly or wholly used up.\n  {_START_ANEW}"
                )
            history.last_iterator = iterator
        for row in range(self.position):
            stop_if_abandoned()
            is_sampled = not row & (row - 1)
            if (item := self._next(iterator, row, keep=is_sampled)) is _END:
                raise StateError(
                    f"{node.label} ended after {row:,} rows, but the state was saved after "
                    f"{self.position:,}."
                )
            if is_sampled:
                self._sample(item, row)
        if self.position:
            self._check_replay()
        return iterator

    @watched(lambda at: (at.self.node.label, f"row {at.row:,}"))
    def _next(self, iterator: Iterator[Any], row: int, *, keep: bool) -> Any:
        try:
            item = next(iterator, _END)
            return as_element(item, self.node.declared_spec) if keep and item is not _END else item
        except Exception as error:
            raise_with_context(error, self.node.label, f"row {row:,}")

    def _check_count(self) -> None:
        node, expected = self.node, self.node.declared_length
        if self.position:
            node.history.has_yielded = True
        elif node.history.has_yielded:
            raise DataError(f"{node.label} yielded rows before, and none now.\n  {_START_ANEW}")
        if expected is None:
            return
        if self.position > expected or (self.ended and self.position < expected):
            found = f"only {self.position:,}" if self.ended else f"more than {expected:,}"
            raise DataError(
                f"{node.label} yielded {found} rows, but was declared with length={expected}.\n"
                "  Correct the length, or leave it out."
            )

    def state(self) -> State:
        if not self.node.checks_replay or (self.position and self.sample is None):
            return self.position
        return (self.position, self.sample) if self.position else self.at_start

    def close(self) -> None:
        if isinstance(self.iterator, Generator):
            self.iterator.close()
