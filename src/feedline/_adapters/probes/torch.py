"""Tries a PyTorch module on a copy: a pass on fake tensors can move a real BatchNorm counter."""

import copy
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from feedline._adapters.probes.probe import Head, LossKind, Probe
from feedline._adapters.torch.tensors import as_tensor, moved
from feedline._core.structure import Array, Path, leaves, map_leaves

_KINDS = {
    LossKind.CLASSES: ("crossentropy", "nll"),
    LossKind.BINARY: ("bce", "bcewithlogits", "binarycrossentropy", "binarycrossentropywithlogits"),
    LossKind.ELEMENTWISE: ("mse", "l1", "smoothl1", "huber"),
}


class TorchProbe(Probe):
    """A copy of a PyTorch module, in evaluation mode."""

    def __init__(self, model: Any, loss: Any) -> None:
        # Its forward pass would wait for the other ranks, which may not be checking.
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        super().__init__(model, loss)
        tensors = chain(model.parameters(), model.buffers())
        self.device = next((tensor.device for tensor in tensors), torch.device("cpu"))
        try:
            self.model = copy.deepcopy(model).eval()
            self.loss = copy.deepcopy(loss) if isinstance(loss, torch.nn.Module) else loss
        except Exception as error:
            self.unusable = f"the model cannot be copied ({type(error).__name__}: {error})"

    def convert(self, value: Any) -> Any:
        return moved(as_tensor(value), self.device)

    def to_numpy(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()

    def forward(self, inputs: Any) -> Any:
        with torch.no_grad():
            return super().forward(inputs)

    def advice(self, inputs: Any, error: Exception) -> str:
        shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in leaves(inputs)]
        channels_last = any(len(shape) == 4 and shape[3] <= 4 < shape[1] for shape in shapes)
        if not channels_last or not any(
            isinstance(layer, torch.nn.Conv2d) for layer in self.model.modules()
        ):
            return ""
        return (
            "These images have their channels last, and Conv2d takes them first: begin forward "
            "with x.permute(0, 3, 1, 2), unless it does so already."
        )

    def _takes_all_outputs(self) -> bool:
        return callable(self.loss) and _kind_of(self.loss) is LossKind.OTHER

    def _head(self, path: Path, output: Any, target: Any, loss: Any) -> Head:
        head = super()._head(path, output, target, loss)
        if loss is None:
            channels_first = np.ndim(output) > 2 and np.shape(target)[1:] == np.shape(output)[2:]
            return replace(head, class_axis=1 if channels_first else -1)
        kind = _kind_of(loss)
        if kind is not LossKind.CLASSES:
            return replace(head, kind=kind)
        if np.shape(target) == np.shape(output) and target.dtype.kind == "f":
            kind = LossKind.DISTRIBUTION
        keywords = getattr(loss, "keywords", {})
        ignored = getattr(loss, "ignore_index", keywords.get("ignore_index", -100))
        return replace(head, kind=kind, class_axis=1, ignored=ignored)

    def _run(self, loss: Any, output: Any, target: Any) -> Array:
        def learnable(array: Any) -> Any:
            tensor = self.convert(array)
            is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
            return tensor.clone().requires_grad_() if is_float else tensor

        outputs = map_leaves(learnable, output)
        with torch.enable_grad():
            value = loss(outputs, map_leaves(self.convert, target))
            # Some mismatches of dtype fail only on the way back.
            if getattr(outputs, "requires_grad", False) and getattr(value, "requires_grad", False):
                torch.autograd.grad(value.sum(), outputs, allow_unused=True)
        return np.asarray(self.to_numpy(value))

    @property
    def may_mask_targets(self) -> bool:
        return self.loss is not None and _kind_of(self.loss) is LossKind.OTHER


def _kind_of(loss: Any) -> LossKind:
    inner = getattr(loss, "func", loss)
    owner = inner if hasattr(inner, "__name__") else type(inner)
    name = owner.__name__.lower().replace("_", "").removesuffix("loss")
    if not str(owner.__module__).startswith("torch."):
        return LossKind.OTHER
    return next((kind for kind, names in _KINDS.items() if name in names), LossKind.OTHER)
