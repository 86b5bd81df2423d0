"""`from_sequence`: anything with a length and numbered items."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from feedline._core.blocks import Block, Columns, listed
from feedline._core.cached import cached_property
from feedline._core.digest import digest, sample_rows
from feedline._core.length import Length
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.spec import declared
from feedline._core.stage import Run
from feedline._core.user_code import Calls
from feedline._core.values import is_instance, is_sparse
from feedline._dataset import Dataset
from feedline._formats.user_source import UserSource
from feedline._runtime.executors.lanes import worked_ahead
from feedline._runtime.executors.tuner import Tuner, tuner_for
from feedline.errors import PlanError


def from_sequence(
    obj: Any,
    *,
    num_parallel_calls: int | None = None,
    workers: str | None = None,
    spec: Any = None,
) -> Dataset:
    """A dataset of `obj[0]` to `obj[len(obj) - 1]`, such as a list or a PyTorch dataset.

    Items are fetched when they are needed, on the calling thread, and copied; only a plain list
    of arrays under a padding step is read ahead. For a slow `__getitem__`, `num_parallel_calls`
    and `workers` work as in `map`, and so does `spec`.

    >>> fl.from_sequence([{"word": "a", "count": 1}, {"word": "b", "count": 2}]).to_numpy()
    {'word': array(['a', 'b'], dtype=object), 'count': array([1, 2])}
    """
    step, kind = here("from_sequence"), type(obj).__name__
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
    return Dataset(Sequence(declared(spec, step), obj, len(obj), tuner))


def _item_of(items: Any, _: Any, row: int) -> Any:
    return items[row]


@dataclass(frozen=True, eq=False, repr=False)
class Sequence(UserSource):
    items: Any
    count: int
    tuner: Tuner | None = field(default=None, metadata={"affects_results": False})

    name = "from_sequence"

    def arguments(self) -> str:
        return type(self.items).__name__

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
        if self.tuner is not None:
            return worked_ahead(run, self.tuner, self.label, numbers, calls)
        block = calls.on(Columns(at.index, len(at)))
        return listed(block, self.items, at.index, self.declared_spec)
