"""Rows that are the arrays of a plain list. Steps that want them by column get them at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.blocks import Block, Columns
from feedline._core.ragged import trusted_ragged
from feedline._core.spec import Spec
from feedline._core.structure import Array, Index
from feedline._kernels.listed import join_listed


def listed(block: Block, items: Any, rows: Index, spec: Any) -> Block:
    """`block`, whose elements are copies of `items[row]` that fit `spec` if there is one."""
    is_plain = type(items) in (list, tuple) and len(items) > 0 and type(items[0]) is np.ndarray
    return Listed(block, items, rows, spec) if is_plain else block


@dataclass(slots=True)
class Listed(Block):
    general: Block
    """The same elements, fetched one by one."""
    items: Sequence[Any]
    rows: Index
    spec: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.general)

    def take(self, rows: Index) -> Listed:
        return Listed(self.general.take(rows), self.items, self.rows[rows], self.spec)

    def slice(self, start: int, stop: int) -> Listed:
        return Listed(self.general.slice(start, stop), self.items, self.rows[start:stop], self.spec)

    def nbytes(self) -> int:
        return self.general.nbytes()

    def as_columns(self) -> Columns | None:
        """The rows as one `Ragged`, or None if any of them needs converting or reporting."""
        if len(self.rows) == 0 or self.rows[0] >= len(self.items):
            return None
        model = self.items[self.rows[0]]
        if type(model) is not np.ndarray or not _needs_only_copying(model, self.spec):
            return None
        joined = join_listed(self.items, self.rows, model)
        return None if joined is None else Columns(trusted_ragged(*joined), len(self.rows))


def _needs_only_copying(model: Array, spec: Any) -> bool:
    """Whether that holds for every array that differs from `model` in its length alone."""
    if model.ndim == 0 or model.dtype.kind not in "biufc" or not model.dtype.isnative:
        return False
    if spec is None:
        return True
    return (
        isinstance(spec, Spec)
        and (spec.dtype, len(spec.shape), spec.shape[:1]) == (model.dtype, model.ndim, (None,))
        and all(a in (None, b) for a, b in zip(spec.shape, model.shape, strict=True))
    )
