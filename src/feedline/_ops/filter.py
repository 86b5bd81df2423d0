"""`filter`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import function, function_name
from feedline._core.bases import ByContent
from feedline._core.blocks import Block, Columns
from feedline._core.chainable import D
from feedline._core.node import most_at_once, unit_of
from feedline._core.ragged import Ragged
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.spec import describe
from feedline._core.stage import Chunk, Run, Stage, State, UnaryStage
from feedline._core.structure import map_leaves
from feedline._core.user_code import as_element, raise_with_context, watched
from feedline._core.values import UnfitValue, own
from feedline._ops.no_progress import NoProgressGuard


def filter(self: D, predicate: Callable[..., Any]) -> D:
    """Keeps the elements for which `predicate` is true. A tuple is unpacked into arguments.

    The predicate gets a copy, so it cannot change an element. The result is a stream of unknown
    length. If you have a mask, `subset` keeps the length.

    >>> fl.range(6).filter(lambda x: x % 2 == 0).to_numpy()
    array([0, 2, 4])
    """
    return self._then(Filter(self._plan, function(predicate, "filter")))


@dataclass(frozen=True, eq=False, repr=False)
class Filter(ByContent):
    """Keeps the elements that pass a user's test."""

    predicate: Callable[..., Any]

    name = "filter"
    calls_user_code: ClassVar[bool] = True

    @property
    def row_mapping(self) -> RowMapping:
        return RowMapping(
            Kind.SUBSET, by_content=True, ignores_order=True, predicate=self.predicate
        )

    def arguments(self) -> str:
        return function_name(self.predicate)

    def open(self, run: Run, epoch: int, state: State) -> Stage:
        return _FilterStage(self, run, run.open(self.input, epoch, state))


class _FilterStage(UnaryStage):
    """Reads on until an element passes."""

    def __init__(self, node: Filter, run: Run, upstream: Stage) -> None:
        self.node, self.run, self.upstream = node, run, upstream
        self.most, self.deed = most_at_once(node.input), f"rejected {{}} {unit_of(node)}"

    def read(self, count: int) -> Chunk | None:
        rejected = NoProgressGuard(self.node.input, self.run)
        while (chunk := self.upstream.read(min(count, self.most))) is not None:
            chunk = chunk.holding(chunk.block.computed())
            copies = _copies(chunk.block)
            kept = [i for i, element in enumerate(copies) if self._keeps(element, chunk, i)]
            if kept:
                return chunk if len(kept) == len(chunk) else chunk.take(np.array(kept, np.int64))
            rejected.add(chunk)
            fix = "Check the predicate. Filtering before repeat shows this at once."
            rejected.check(self.node, self.deed, fix)
        return None

    @watched(lambda at: (at.self.node.label, at.self.run.source_of(at.chunk.origins[at.i])))
    def _keeps(self, element: Any, chunk: Chunk, i: int) -> bool:
        predicate = self.node.predicate
        try:
            verdict = predicate(*element) if isinstance(element, tuple) else predicate(element)
            return bool(verdict) if isinstance(verdict, (bool, np.bool_)) else _truth(verdict)
        except Exception as error:
            raise_with_context(error, self.node.label, self.run.source_of(chunk.origins[i]))


def _copies(block: Block) -> Iterable[Any]:
    """Otherwise `x -= mean` in a predicate would reach the batch."""
    if isinstance(block, Columns) and len(block) > 1:
        return block.take(np.arange(len(block), dtype=np.int64))
    return (map_leaves(_copy, element) for element in block)


def _copy(leaf: Any) -> Any:
    return own(leaf) if isinstance(leaf, (np.ndarray, np.void, Ragged)) else leaf


def _truth(verdict: Any) -> bool:
    value = as_element(verdict)
    if isinstance(value, (np.ndarray, np.generic)) and value.size == 1:
        return bool(value)
    raise UnfitValue(f"it is {describe(value)}, where one True or False is needed")
