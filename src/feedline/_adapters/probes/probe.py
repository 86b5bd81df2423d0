"""A model and its loss, tried on NumPy arrays."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

from feedline._adapters.conversion import dense_numbers
from feedline._core.arguments import function_name
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._core.structure import Array, Path, map_leaves
from feedline._core.values import is_instance
from feedline.errors import PlanError


class LossKind(Enum):
    """What a loss takes its targets to be."""

    CLASSES = auto()
    DISTRIBUTION = auto()
    BINARY = auto()
    ELEMENTWISE = auto()
    OTHER = auto()
    NONE = auto()


@dataclass(frozen=True)
class Head:
    """One output, its targets and its loss."""

    path: Path
    output: Any
    target: Any
    loss: Callable[[Any, Any], Array] | None = None
    """Takes the output, and then the targets."""
    name: str = "the loss"
    kind: LossKind = LossKind.NONE
    class_axis: int = -1
    ignored: int | None = None


class Probe:
    """Runs a model and its loss on NumPy arrays. A subclass does so for a framework's models."""

    unusable: str | None = None
    given: str | None = "NumPy arrays"
    """What a plain function is called with. None for a framework's own model."""

    def __init__(self, model: Any, loss: Any) -> None:
        self.model, self.loss = model, loss
        self._kinds: set[LossKind] = set()

    def convert(self, value: Any) -> Any:
        return dense_numbers(value)

    def to_numpy(self, value: Any) -> Any:
        return np.asarray(value) if hasattr(value, "__array__") else value

    def declared_inputs(self, inputs: Any) -> list[Spec]:
        """What the model says that it takes, for each field of `inputs`; empty if it does not."""
        return []

    def forward(self, inputs: Any) -> Any:
        return self._as_numpy(self._call(self.model, map_leaves(self.convert, inputs)))

    def advice(self, inputs: Any, error: Exception) -> str:
        """What else may be behind an error of `forward`."""
        if not self.given or not re.search(r"(?i)ndarray|numpy|tensor|jax|ArrayImpl", str(error)):
            return ""
        return (
            f"A plain function as model= gets {self.given}. For PyTorch, pass a torch.nn.Module, "
            "which gets tensors."
        )

    def _call(self, model: Any, inputs: Any) -> Any:
        """Several inputs may be meant as several arguments, or as one."""
        if not isinstance(inputs, (tuple, dict)):
            return model(inputs)
        calls = [partial(model, inputs)]
        calls.insert(
            0, partial(model, *inputs) if isinstance(inputs, tuple) else partial(model, **inputs)
        )
        if len(inputs) == 1 and isinstance(inputs, dict):
            calls.append(partial(model, *inputs.values()))
        errors = []
        for call in calls:
            try:
                return call()
            except Exception as error:
                errors.append(error)
        raise next((error for error in errors if not isinstance(error, TypeError)), errors[0])

    def _as_numpy(self, outputs: Any) -> Any:
        if isinstance(outputs, dict):
            return {key: self._as_numpy(value) for key, value in outputs.items()}
        if isinstance(outputs, (list, tuple)):
            return tuple(map(self._as_numpy, outputs))
        return self.to_numpy(outputs)

    def heads(self, outputs: Any, targets: Any) -> list[Head]:
        """One for each output; or one for all, where a single function takes them together."""
        pairs = _paired(outputs, targets)
        takes_all = len(pairs) != 1 and self.loss is not None and self._takes_all_outputs()
        heads = (
            [self._head((), outputs, targets, self.loss)]
            if takes_all
            else [
                self._head(path, output, target, self._loss_for(path, number))
                for number, (path, output, target) in enumerate(pairs)
            ]
        )
        self._kinds |= {head.kind for head in heads}
        return heads

    def _takes_all_outputs(self) -> bool:
        return callable(self.loss)

    def _loss_for(self, path: Path, number: int) -> Any:
        if isinstance(self.loss, dict):
            return self.loss.get(path[0]) if path else next(iter(self.loss.values()))
        return self.loss[number] if isinstance(self.loss, (list, tuple)) else self.loss

    def _head(self, path: Path, output: Any, target: Any, loss: Any) -> Head:
        if loss is None:
            return Head(path, output, target)
        return Head(
            path, output, target, partial(self._run, loss), function_name(loss), LossKind.OTHER
        )

    def _run(self, loss: Any, output: Any, target: Any) -> Array:
        return np.asarray(loss(map_leaves(self.convert, output), map_leaves(self.convert, target)))

    @property
    def may_mask_targets(self) -> bool:
        """Whether the loss is the user's own, which may take NaN for a missing target."""
        return self.loss is not None

    @property
    def classifies(self) -> bool | None:
        """Known once `heads` has met a loss that tells."""
        if self._kinds & {LossKind.CLASSES, LossKind.DISTRIBUTION, LossKind.BINARY}:
            return True
        return False if self._kinds == {LossKind.ELEMENTWISE} else None


def _paired(outputs: Any, targets: Any) -> list[tuple[Path, Any, Any]]:
    if isinstance(outputs, tuple) and len(outputs) == 1 and not isinstance(targets, tuple):
        outputs = outputs[0]
    if isinstance(outputs, dict) and isinstance(targets, dict):
        return [((key,), outputs[key], targets[key]) for key in targets if key in outputs]
    if isinstance(outputs, tuple) and isinstance(targets, tuple) and len(outputs) == len(targets):
        return [((i,), *pair) for i, pair in enumerate(zip(outputs, targets, strict=True))]
    is_single = isinstance(outputs, np.ndarray) and not isinstance(targets, (tuple, dict))
    return [((), outputs, targets)] if is_single else []


def probe_for(model: Any, loss: Any) -> Probe:
    """Recognises the framework of a model without importing any."""
    # On its torch backend a Keras model is a torch module too, so Keras comes first.
    if is_instance(model, "keras", "Layer"):
        from feedline._adapters.probes.keras import KerasProbe

        return KerasProbe(model, loss)
    if not callable(model) or isinstance(loss, str):
        raise PlanError(
            f"{here('check')} needs model= to be a Keras model, a PyTorch module or a function of "
            "the inputs, and loss= to be a function.\n"
            "  In JAX: model=lambda x: apply(params, x)."
        )
    if is_instance(model, "torch.nn", "Module"):
        from feedline._adapters.probes.torch import TorchProbe

        return TorchProbe(model, loss)
    return JaxProbe(model, loss) if "jax" in sys.modules else Probe(model, loss)


class JaxProbe(Probe):
    """A plain function, in a program that has imported JAX."""

    given = "NumPy arrays, or JAX arrays once JAX is imported, as here"

    def convert(self, value: Any) -> Any:
        from feedline._adapters.jax import for_jax

        return sys.modules["jax"].numpy.asarray(for_jax(value))


def torch_random_state_kept() -> AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    if torch is None:
        return nullcontext()
    # Asking for the state of a GPU that is not in use would start it.
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    kept: AbstractContextManager[Any] = torch.random.fork_rng(devices)
    return kept
