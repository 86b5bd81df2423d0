"""Copies blocks to a CUDA device, through pinned memory and on a side stream."""

from collections.abc import Iterator
from typing import Any

import torch

from feedline._adapters.converted import convert_fields, each_element
from feedline._adapters.torch.tensors import as_tensor, moved
from feedline._adapters.torch.whole_blocks import OnDevice, layout_of
from feedline._core.blocks import Block
from feedline._core.structure import leaves, map_leaves


class CudaCopier:
    """We keep no buffer ourselves.

    PyTorch's pinned allocator notes each asynchronous copy, and does not hand a buffer out again
    before that copy has ended. `record_stream` does the same for the device's memory.
    """

    def __init__(self, device: Any, step: str) -> None:
        self.device, self.step = device, step
        self.stream = torch.cuda.Stream(device)

    def __call__(self, block: Block) -> Block:
        layout = layout_of(block)
        if layout is None:
            return each_element(lambda element: self._received(*self._sent(element)), block)
        # This runs on a read-ahead thread, so the copy overlaps with earlier steps.
        tensors, arrival = self._sent(layout.columns)

        def elements() -> Iterator[Any]:
            return layout.cut(self._received(tensors, arrival))

        return OnDevice(elements, len(block), block.nbytes())

    def _sent(self, arrays: Any) -> tuple[Any, Any]:
        tensors = convert_fields(as_tensor, self.step, arrays)
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            return map_leaves(self._send, tensors), self.stream.record_event()

    def _send(self, value: Any) -> Any:
        return value.pin_memory().to(self.device, non_blocking=True) if _is_dense(value) else value

    def _received(self, tensors: Any, arrival: Any) -> Any:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(arrival)
        for tensor in filter(_is_dense, leaves(tensors)):
            tensor.record_stream(consumer)
        return map_leaves(lambda value: moved(value, self.device), tensors)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested
