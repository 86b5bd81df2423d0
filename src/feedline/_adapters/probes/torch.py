"""Tries a PyTorch module on a copy: a pass on fake tensors can move a real BatchNorm counter."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from feedline._adapters.probes.clash import code_for, quoted
from feedline._adapters.probes.fields import inputs_and_targets, target_fields, targets_path
from feedline._adapters.probes.probe import (
    Call,
    Calls,
    Head,
    LossKind,
    Probe,
    Role,
    Weights,
    torch_random_state_kept,
)
from feedline._adapters.torch.tensors import as_tensor, moved
from feedline._core.structure import Array, Path, map_leaves
from feedline._core.values import is_instance, own

_KINDS = {
    LossKind.CLASSES: ("crossentropy", "nll"),
    LossKind.BINARY: ("bce", "bcewithlogits", "binarycrossentropy", "binarycrossentropywithlogits"),
    LossKind.ELEMENTWISE: ("mse", "l1", "smoothl1", "huber"),
}
_LOSSES = (
    *("cross_entropy", "nll_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "addmm", "einsum", "lstm_cell", "gru_cell")


class _LossReached(BaseException):
    """Ends a user's code at the first of PyTorch's losses, before anything is logged or updated."""

    def __init__(self, loss: Any, first: Any, second: Any) -> None:
        is_learnt = [getattr(given, "requires_grad", False) for given in (first, second)]
        self.loss, self.is_swapped = loss, is_learnt == [False, True]
        self.output, self.target = (second, first) if self.is_swapped else (first, second)


class TorchProbe(Probe):
    """A copy of a PyTorch module. Without a loss, one that computes its own is left to do so."""

    framework = "torch"
    given = None

    def __init__(self, model: Any, loss: Any) -> None:
        model = getattr(model, "_orig_mod", model)  # Compiling the copy would take minutes.
        # Its forward pass would wait for the other ranks, which may not be checking.
        if isinstance(model, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)):
            model = model.module
        super().__init__(model, loss)
        tensors = chain(model.parameters(), model.buffers())
        self.device = next((tensor.device for tensor in tensors), torch.device("cpu"))
        modules = model.named_modules() if model.training else ()
        self.frozen = {_title_of(name, module) for name, module in modules if not module.training}
        config = getattr(model, "config", None)
        self.config = config if hasattr(config, "is_encoder_decoder") else None
        self.has_training_step = loss is None and any(
            is_instance(model, package, "LightningModule")
            for package in ("lightning.pytorch", "pytorch_lightning")
        )
        try:
            self.model = copy.deepcopy(model).eval()
            self.loss = copy.deepcopy(loss) if isinstance(loss, torch.nn.Module) else loss
        except Exception as error:
            self.unusable = f"the model cannot be copied ({type(error).__name__}: {error})"
        if self.has_training_step and not model.automatic_optimization:
            self.unusable = "its training_step needs the optimizers"

    def convert(self, value: Any) -> Any:
        return moved(as_tensor(value), self.device)

    def to_numpy(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (value.float() if value.dtype == torch.bfloat16 else value).detach().cpu().numpy()

    def _parameters(self) -> list[inspect.Parameter]:
        try:
            return list(inspect.signature(self.model.forward).parameters.values())
        except ValueError:  # TorchScript has no signature.
            return []

    def input_counts(self) -> range:
        named = [p for p in self._parameters() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if self.has_training_step or not named:
            return super().input_counts()
        return range(max(1, sum(p.default is p.empty for p in named)), len(named) + 1)

    def trainable(self) -> list[Any]:
        is_lazy = torch.nn.parameter.is_lazy
        return [p for p in self.model.parameters() if p.requires_grad and not is_lazy(p)]

    def forward(
        self, batch: Any, calls: Calls | None = None, weights: Weights | None = None
    ) -> Any:
        step = self._own_step(batch)
        watch = _NoteCalls(self, calls or Calls())
        training = nullcontext() if weights is None else self._training_with(weights)
        try:
            with torch.enable_grad(), torch_random_state_kept(), training, watch:
                if step is None:
                    return super().forward(batch)
                with _StopAtLoss():
                    return self._as_numpy(step())
        except _LossReached as reached:
            return self._own_head(reached, batch)

    @contextmanager
    def _training_with(self, weights: Weights) -> Iterator[None]:
        """A model may apply its softmax in evaluation alone."""
        kept = [(parameter, parameter.data) for parameter, _ in weights]
        try:
            for module in self.model.modules():
                is_users = not type(module).__module__.startswith("torch.")
                module.training = is_users or isinstance(module, torch.nn.Dropout)
            for parameter, values in weights:
                parameter.data = torch.as_tensor(values).to(parameter.data)
            yield
        finally:
            self.model.eval()
            for parameter, data in kept:
                parameter.data = data

    def excuse(self, error: Exception) -> str | None:
        if self.has_training_step and code_for(error) == "model-failed":
            return f"its training_step does not run without a Trainer ({quoted(error)})"
        return None

    def _own_step(self, batch: Any) -> Callable[[], Any] | None:
        """The call in which the model gets its targets too, if it takes them."""
        if self.has_training_step:
            return partial(self._training_step, batch)
        where = targets_path(batch)
        if self.loss is not None or where is None or not isinstance(batch, dict):
            return None
        key = where[0] if self.config is None else "labels"
        is_wrapper = self.config is not None and hasattr(self.model, "peft_config")
        if not (is_wrapper or any(parameter.name == key for parameter in self._parameters())):
            return None
        inputs, targets = inputs_and_targets(map_leaves(self.convert, own(batch)))
        return partial(self.model, **inputs, **{key: targets})

    def _training_step(self, batch: Any) -> None:
        model, tensors = self.model, map_leaves(self.convert, own(batch))
        tensors = model.on_after_batch_transfer(model.on_before_batch_transfer(tensors, 0), 0)
        takes_number = len(inspect.signature(model.training_step).parameters) > 1
        model.training_step(tensors, *[0] * takes_number)

    def _own_head(self, reached: _LossReached, batch: Any) -> Head:
        output, target = self.to_numpy(reached.output), self.to_numpy(reached.target)
        # transformers shifts the labels of a causal model, and leaves their values alone.
        paths = (
            path
            for path, values in target_fields(batch)
            if self.config is not None or np.array_equal(np.ravel(values), target.ravel())
        )
        head = self._head(next(paths, None), output, target, reached.loss)
        if reached.is_swapped and head.kind is not LossKind.ELEMENTWISE:  # Those are symmetric.
            return Head(head.path, output, target, name=head.name, is_swapped=True)
        return head

    def heads(self, outputs: Any, batch: Any) -> list[Head]:
        if isinstance(outputs, Head):
            return [outputs]
        heads = [] if self._own_step(batch) else super().heads(outputs, batch)
        for head in list(heads):
            try:
                with suppress(Exception), _StopAtLoss():
                    if head.kind is LossKind.OTHER and head.loss is not None:
                        head.loss(head.output, head.target)
            except _LossReached as reached:
                heads.append(replace(self._own_head(reached, batch), is_inner=True))
        return heads

    def _takes_all_outputs(self) -> bool:
        return callable(self.loss) and _kind_of(self.loss) is LossKind.OTHER

    def _head(self, path: Path | None, output: Any, target: Any, loss: Any) -> Head:
        head, kind = super()._head(path, output, target, loss), _kind_of(loss)
        if kind is LossKind.OTHER:
            is_deep = head.is_dense and output.ndim > 2
            has_channels = is_deep and target.shape[1:] == output.shape[2:]
            return replace(head, class_axis=1 if has_channels else -1)
        has_weights = _setting(loss, "weight") is not None or _setting(loss, "reduction") == "none"
        head = replace(head, kind=kind, has_weights=has_weights)
        if kind is not LossKind.CLASSES:
            return head
        if np.shape(target) == np.shape(output) and target.dtype.kind == "f":
            kind = LossKind.DISTRIBUTION
        return replace(head, kind=kind, class_axis=1, ignored=_setting(loss, "ignore_index", -100))

    def _run(self, loss: Any, output: Any, target: Any) -> Array:
        def learnable(array: Any) -> Any:
            tensor = as_tensor(array)
            is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
            return tensor.clone().requires_grad_() if is_float else tensor

        outputs = map_leaves(learnable, output)
        with torch.enable_grad(), _OnCpu():
            value = loss(outputs, map_leaves(as_tensor, target))
            # Some mismatches of dtype fail only on the way back.
            if getattr(outputs, "requires_grad", False) and getattr(value, "requires_grad", False):
                torch.autograd.grad(value.sum(), outputs, allow_unused=True)
        return np.asarray(self.to_numpy(value))

    @property
    def may_mask_targets(self) -> bool:
        if self.loss is None:
            return self.has_training_step
        return _kind_of(self.loss) is LossKind.OTHER


def _setting(loss: Any, name: str, default: Any = None) -> Any:
    """Of a module, or of a function with its keywords bound."""
    return getattr(loss, name, getattr(loss, "keywords", {}).get(name, default))


def _kind_of(loss: Any) -> LossKind:
    inner = getattr(loss, "func", loss)
    owner = inner if hasattr(inner, "__name__") else type(inner)
    name = owner.__name__.lower().replace("_", "").removesuffix("loss")
    if not str(owner.__module__).startswith("torch."):
        return LossKind.OTHER
    return next((kind for kind, names in _KINDS.items() if name in names), LossKind.OTHER)


class _StopAtLoss(TorchFunctionMode):
    """Raises `_LossReached`. A loss that is not reduced may yet be masked, so that one runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _LOSSES and len(args) == 2 and kwargs.get("reduction") != "none":
            raise _LossReached(partial(func, **kwargs), *args)
        return func(*args, **kwargs)


class _NoteCalls(TorchFunctionMode):
    """Notes each function that takes weights or normalises, however the modules are arranged."""

    def __init__(self, probe: TorchProbe, calls: Calls) -> None:
        super().__init__()
        self.probe, self.calls = probe, calls
        self.owners = {
            id(tensor): _title_of(name, module)
            for name, module in probe.model.named_modules()
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        data = next((tensor for tensor in tensors if id(tensor) not in self.owners), None)
        held = [tensor for tensor in tensors if id(tensor) in self.owners]
        if data is not None and not data.is_nested and (role := _role(name, held)) is not None:
            title = self.owners[id(held[0])] if held else name
            call = Call(title, role, tuple(data.shape), [t for t in held if t.requires_grad])
            call.is_frozen = title in self.probe.frozen
            if role is Role.EMBEDDING:
                call.table_size = len(held[0])
            if name.startswith("conv") or role is Role.BATCH_NORM:
                call.channel_axis = 1
            # The last argument of these is batch_first, and a packed sequence has two axes.
            is_sequence = name == "multi_head_attention_forward" or name in _RECURRENT
            call.is_time_first = is_sequence and data.ndim == 3 and args[-1] is not True
            self.calls.add(call, partial(self.probe.to_numpy, data))
        return func(*args, **kwargs)


def _title_of(name: str, module: Any) -> str:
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


class _OnCpu(TorchFunctionMode):
    """On a GPU, a loss that refuses its values leaves the device unusable."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs or {}))
        return func(*args, **kwargs)
