"""Blocks whose columns move to a device whole, and are cut into elements there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feedline._core.blocks import Batches, Block, Columns
from feedline._core.structure import Index, leaves, map_leaves, transpose


@dataclass(frozen=True)
class Layout:
    columns: Any
    sizes: list[int] | None
    """Each batch's rows, or None if the elements are the rows themselves."""

    def cut(self, tensors: Any) -> Iterator[Any]:
        """Copies: views would share a version counter, and `torch.save` would write the block."""
        return transpose(map_leaves(self._pieces, tensors))

    def _pieces(self, tensor: Any) -> list[Any]:
        if self.sizes is None:
            return list(torch.unbind_copy(tensor))
        row = tensor.shape[1:]
        pieces = [tensor.new_empty((size, *row)) for size in self.sizes]
        torch.split_with_sizes_copy(tensor, self.sizes, out=pieces)  # One kernel on a GPU.
        return pieces


def layout_of(block: Block) -> Layout | None:
    """None for a block that is not just dense numbers, ready to be cut."""
    sizes = None
    if isinstance(block, Batches) and not block.ragged:
        sizes = np.diff(block.offsets).tolist()
        block = block.rows
    if not isinstance(block, Columns):
        return None
    dense = all(type(c) is np.ndarray and c.dtype.kind in "biufc" for c in leaves(block.data))
    return Layout(block.data, sizes) if dense else None


@dataclass(slots=True)
class OnDevice(Block):
    """The plan's last block. `elements` is called on the consumer's thread."""

    elements: Callable[[], Iterator[Any]]
    count: int
    size: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return self.elements()

    def take(self, rows: Index) -> Block:
        return self.computed().take(rows)

    def nbytes(self) -> int:
        return self.size
