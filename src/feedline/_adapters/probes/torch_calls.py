"""Watches the functions that a PyTorch model calls, however its modules are arranged."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from feedline._adapters.probes.layers import Call, Calls, Role

_LOSSES = (
    *("cross_entropy", "nll_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "addmm", "einsum", "lstm_cell", "gru_cell")


class LossReached(BaseException):
    """Ends a user's code at the first of PyTorch's losses, before anything is logged or updated."""

    def __init__(self, loss: Any, output: Any, target: Any) -> None:
        self.loss, self.output, self.target = loss, output, target


class StopAtLoss(TorchFunctionMode):
    """Raises `LossReached`. A loss that is not reduced may yet be masked, so that one runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _LOSSES and len(args) == 2 and kwargs.get("reduction") != "none":
            raise LossReached(partial(func, **kwargs), *args)
        return func(*args, **kwargs)


class NoteCalls(TorchFunctionMode):
    """Notes each function that takes weights or normalises."""

    def __init__(
        self, model: Any, frozen: set[str], calls: Calls, to_numpy: Callable[[Any], Any]
    ) -> None:
        super().__init__()
        self.frozen, self.calls, self.to_numpy = frozen, calls, to_numpy
        self.owners = {
            id(tensor): title_of(name, module)
            for name, module in model.named_modules()
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = _tensors([*args, *kwargs.values()])
        data = next((tensor for tensor in tensors if id(tensor) not in self.owners), None)
        held = [tensor for tensor in tensors if id(tensor) in self.owners]
        if data is not None and not data.is_nested and (role := _role(name, held)) is not None:
            title = self.owners[id(held[0])] if held else name
            call = Call(title, role, tuple(data.shape), [t for t in held if t.requires_grad])
            call.is_frozen = title in self.frozen
            if role is Role.EMBEDDING:
                call.table_size = len(held[0])
            if name.startswith("conv") or role is Role.BATCH_NORM:
                call.channel_axis = 1
            # The last argument of these is batch_first, and a packed sequence has two axes.
            is_sequence = name == "multi_head_attention_forward" or name in _RECURRENT
            call.is_time_first = is_sequence and data.ndim == 3 and args[-1] is not True
            self.calls.add(call, partial(self.to_numpy, data))
        return func(*args, **kwargs)


def title_of(name: str, module: Any) -> str:
    return f"{type(module).__name__} {name!r}" if name else type(module).__name__


def _role(name: str, held: list[Any]) -> Role | None:
    if name == "batch_norm":
        return Role.BATCH_NORM
    if name in ("layer_norm", "group_norm", "instance_norm", "rms_norm"):
        return Role.NORM
    if name in ("embedding", "embedding_bag") and held:
        return Role.EMBEDDING
    if not any(isinstance(tensor, torch.nn.Parameter) for tensor in held):
        return None
    is_product = name in (*_PRODUCTS, *_RECURRENT) or name.startswith(("conv", "multi_head"))
    return Role.WEIGHTS if is_product else Role.OTHER


def _tensors(values: Any) -> list[Any]:
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, torch.Tensor) else []


class OnCpu(TorchFunctionMode):
    """On a GPU, a loss that refuses its values leaves the device unusable."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_on_cpu(args), **{key: _on_cpu(v) for key, v in (kwargs or {}).items()})


def _on_cpu(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_on_cpu, value))
    return value.cpu() if isinstance(value, torch.Tensor) else value
