"""`from_sequence`: anything with a length and numbered items."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from feedline._core.blocks import Block, Columns, Mapped
from feedline._core.digest import digest, sample_rows
from feedline._core.length import Length
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.spec import declared
from feedline._core.stage import Run
from feedline._core.user_code import as_element, raise_with_context
from feedline._dataset import Dataset
from feedline._formats.user_source import UserSource
from feedline.errors import PlanError


def from_sequence(obj: Any, *, spec: Any = None) -> Dataset:
    """A dataset of `obj[0]` to `obj[len(obj) - 1]`, such as a list or a PyTorch dataset.

    Items are fetched when they are needed, on the calling thread, and copied. `spec` declares
    them, as in `map`.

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
        or (isinstance(obj, dict) and obj and 0 not in obj)
    ):
        raise PlanError(
            f"{step} reads obj[0], obj[1] and so on, and in a {kind} those are not the rows.\n"
            "  Use fl.from_arrays for columns, or pass a list."
        )
    return Dataset(Sequence(declared(spec, step), obj, len(obj)))


@dataclass(frozen=True, eq=False, repr=False)
class Sequence(UserSource):
    items: Any
    count: int

    name = "from_sequence"

    def arguments(self) -> str:
        return type(self.items).__name__

    @property
    def length(self) -> Length:
        return self.count

    def settings(self) -> dict[str, Any]:
        # A user's __getitem__ may be random or slow, so only plain containers are sampled.
        return {"content": self._content} if type(self.items) in (list, tuple) else {}

    @cached_property
    def _content(self) -> str:
        return digest(*(self._item(None, row) for row in sample_rows(self.count).tolist()))

    def _item(self, _: Any, row: int) -> Any:
        try:
            return as_element(self.items[row], self.declared_spec)
        except Exception as error:
            raise_with_context(error, self.label, f"row {row:,} of {self.count:,}")

    def read(self, at: Positions, run: Run) -> Block:
        return Mapped(Columns(at.index, len(at)), self._item, at.index.tolist())
