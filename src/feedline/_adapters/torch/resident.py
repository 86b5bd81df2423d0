"""Keeps the rows on a device. The plan then runs on row numbers, and the device gathers."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np
import torch

from feedline._adapters.conversion import Converted, convert_fields
from feedline._adapters.torch.tensors import Arrival, Send, as_tensor, on_device, sent
from feedline._core.blocks import Block, Columns
from feedline._core.cached import cached_property
from feedline._core.node import Node, walk
from feedline._core.origin import warn
from feedline._core.padded import Padded
from feedline._core.positions import Length, Positions
from feedline._core.spec import Spec
from feedline._core.stacking import stack
from feedline._core.stage import Run
from feedline._core.structure import field_name, fields, map_leaves
from feedline._runtime.run import Progress, blocks_left
from feedline.errors import PlanError

# One gather for many batches hides the launch of its kernels: 60 MB where the host takes 6.
_LARGER_BLOCKS = 10
# The rest of the device's free memory is left to the model.
_SHARE_OF_FREE_MEMORY = 0.5
# `index_select` lacks the unsigned dtypes, and only moves bits.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass(frozen=True, eq=False, repr=False)
class _RowNumbers(Node):
    """Stands in for the rows that are on the device, and gives their numbers."""

    count: int

    name = "rows"
    spec = Spec((), "int64")

    @property
    def length(self) -> Length:
        return self.count

    def read(self, at: Positions, run: Run) -> Block:
        return Columns(np.array(at.index), len(at))


def _is_fixed(node: Node) -> bool:
    """Whether it gives the same rows, once each, in every epoch."""
    mappings = (step.row_mapping for step in walk(node))
    return not any(mapping.makes_epochs or mapping.by_epoch for mapping in mappings)


class ResidentRows:
    """Holds a plan's rows on a device, and rewrites the plan to gather its batches there."""

    def __init__(self, plan: Node, step: str) -> None:
        self.step = step
        self.device: Any = None
        self.rows = _rows_of(plan)
        blocker = next((node for node in walk(self.rows) if node.calls_user_code), None)
        if self.rows.batch_depth or not _is_fixed(self.rows) or not plan.indexed:
            blocker = self.rows
        if blocker is not None or not isinstance(self.rows.length, int):
            raise PlanError(
                f"{step} can keep rows on the device only if the steps after them just choose and "
                f"batch rows, unlike {(blocker or self.rows).label}.\n"
                "  Do that work in the training step, or first, followed by materialize()."
            )
        self.count = self.rows.length
        self.row_bytes = 0
        for path, spec in fields(self.rows.spec):
            if spec.dtype.kind in "OMm" or spec.dtype.names or None in spec.shape:
                raise PlanError(
                    f"{step} can keep only numbers of one shape on the device, and "
                    f"{field_name(path)} is {spec}.\n  Drop it with select."
                )
            self.row_bytes += prod(spec.shape) * spec.dtype.itemsize

    def move_to(self, device: Any) -> bool:
        """Whether the rows fit there. They are copied when the first batch is asked for."""
        if device == self.device:
            return True
        vars(self).pop("_tensors", None)
        self.device, needed = device, self.count * self.row_bytes
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else inf
        if needed > free * _SHARE_OF_FREE_MEMORY:
            warn(
                f"{self.step} copies batches from the host after all: the rows take "
                f"{needed / 1e9:.1f} GB, over half of the {free / 1e9:.1f} GB free."
            )
            return False
        return True

    @cached_property
    def _tensors(self) -> Any:
        def empty(spec: Spec) -> Any:
            return np.empty((0, *spec.shape), spec.dtype)

        send = partial(on_device, self.device)
        no_rows = convert_fields(send, self.step, map_leaves(empty, self.rows.spec))
        tensors = map_leaves(lambda field: field.new_empty((self.count, *field.shape[1:])), no_rows)
        start = 0
        with closing(blocks_left(self.rows, Progress(self.rows, 0))) as blocks:
            for block in blocks:
                if not isinstance(block, Columns):
                    block = Columns(stack(list(block), frozenset(), self.step), len(block))
                parts = dict(fields(convert_fields(as_tensor, self.step, block.data)))
                for path, whole in fields(tensors):
                    whole[start : start + len(block)].copy_(parts[path])
                start += len(block)
        return tensors

    def finish(self, send: Send, plan: Node) -> Node:
        """The plan on row numbers, which `send` moves. Its elements are `Arrival`s of the rows."""
        if _seeds(rows := _rows_of(plan)) != _seeds(self.rows):  # A loaded state brought its own.
            self.rows = rows
            vars(self).pop("_tensors", None)

        def send_numbers(numbers: Any) -> Arrival:
            arrival = send(numbers)
            return lambda: _gathered(self._tensors, arrival())

        convert = partial(sent, send_numbers, self.row_bytes // _LARGER_BLOCKS)
        return Converted(self._on_row_numbers(plan), convert)

    def _on_row_numbers(self, node: Node) -> Node:
        if _rows_of(node) is node:
            return _RowNumbers(self.count)
        inner = self._on_row_numbers(node.inputs[0])
        return inner if node.row_mapping.passes_through else node.with_inputs([inner])


def _gathered(tensors: Any, numbers: Any) -> Any:
    if isinstance(numbers, Padded):
        return Padded(_gathered(tensors, numbers.data), numbers.mask)

    def take(whole: Any) -> Any:
        bits = whole.view(_SIGNED.get(whole.dtype, whole.dtype))
        taken = bits.index_select(0, numbers.reshape(-1))
        return taken.view(whole.dtype).view((*numbers.shape, *whole.shape[1:]))

    return map_leaves(take, tensors)


def _seeds(plan: Node) -> list[int]:
    return [node.seed.value for node in walk(plan) if node.seed is not None]


def _rows_of(node: Node) -> Node:
    """The plan without the steps at its end that choose rows anew in each epoch, or batch them."""
    while len(node.inputs) == 1:
        mapping = node.row_mapping
        places_rows = mapping.keeps_fields or mapping.splits_among_ranks
        runs_each_epoch = places_rows and (node.batch_depth or not _is_fixed(node))
        if not (mapping.passes_through or runs_each_epoch):
            break
        node = node.inputs[0]
    return node
