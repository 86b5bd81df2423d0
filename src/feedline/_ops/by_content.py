"""The base for steps that look at values to decide what leaves them, and so make a stream."""

from dataclasses import dataclass

from feedline._core.cached import cached_property
from feedline._core.length import Length, Unknown
from feedline._core.node import Unary
from feedline._core.row_mapping import Kind, RowMapping


@dataclass(frozen=True, eq=False, repr=False)
class ByContent(Unary):
    indexed = False
    row_mapping = RowMapping(Kind.GROUP, by_content=True)

    @cached_property
    def length(self) -> Length:
        count = self.input.length
        return Unknown(self.label) if isinstance(count, int) and count else count
