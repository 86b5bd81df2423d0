"""A model and its loss, tried on NumPy arrays, and what their layers are given meanwhile."""

import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from math import prod
from typing import Any

import numpy as np

from feedline._adapters.conversion import dense_numbers
from feedline._adapters.probes.clash import Clash
from feedline._adapters.probes.fields import inputs_and_targets, targets_path
from feedline._core.arguments import function_name
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._core.structure import Array, Path, map_leaves
from feedline._core.values import is_instance, own
from feedline.errors import FeedlineWarning, PlanError

# The data meets its first weights early, and later activations can be large.
_CALLS_KEPT, _MOST_VALUES = 48, 1 << 22
Weights = list[tuple[Any, Array]]
"""Variables of a model, each with the values that stand in for its own."""


class Role(Enum):
    """What a layer does with its input."""

    WEIGHTS = auto()
    EMBEDDING = auto()
    NORM = auto()
    BATCH_NORM = auto()
    OTHER = auto()
    """Any other use of variables, such as a learnt scale."""


@dataclass
class Call:
    """One call of a layer."""

    name: str
    role: Role
    shape: tuple[int, ...]
    """Of its input."""
    trained: list[Any]
    """The framework's own variables, of those that training would change."""
    table_size: int = 0
    """How many ids an embedding has."""
    channel_axis: int | None = None
    """Of a convolution or a batch normalisation."""
    is_time_first: bool = False
    """Whether it takes axis 0 for the steps of a sequence."""
    is_frozen: bool = False
    """Whether a batch normalisation keeps its statistics in training too."""
    values: Array | None = None


class BeyondEmbedding(BaseException):
    """Not an `Exception`, so that no model catches it and no framework rewords it."""

    def __init__(self, call: Call, found: float) -> None:
        self.call, self.found = call, found


@dataclass
class Calls:
    """The calls of one forward pass, in order."""

    keeps_values: bool = False
    made: list[Call] = field(default_factory=list)

    def add(self, call: Call, values: Callable[[], Array]) -> None:
        """Comes before the layer runs: JAX looks up a bad id in silence, and CUDA breaks on it."""
        is_early = len(self.made) < _CALLS_KEPT and prod(call.shape) <= _MOST_VALUES
        if call.role is Role.EMBEDDING or (self.keeps_values and is_early):
            call.values = np.array(values())
        self.made.append(call)
        if call.role is Role.EMBEDDING and call.values is not None and call.values.size:
            least, greatest = call.values.min(), call.values.max()
            if greatest >= call.table_size or least <= -1:
                raise BeyondEmbedding(call, greatest if greatest >= call.table_size else least)

    def given(self, value: float) -> list[Call]:
        """The calls whose input holds this value of the data, as it was."""
        return [
            call
            for call in self.made
            if call.values is not None and np.isclose(call.values, value, 1e-6, 0).any()
        ]

    def is_normalised(self, call: Call) -> bool:
        """Whether a normalisation comes straight after it."""
        at = next(i for i, other in enumerate(self.made) if other is call)
        return any(c.role in (Role.NORM, Role.BATCH_NORM) for c in self.made[at + 1 : at + 2])


class LossKind(Enum):
    """What one of a framework's own losses takes its targets to be."""

    CLASSES = auto()
    DISTRIBUTION = auto()
    BINARY = auto()
    ELEMENTWISE = auto()
    OTHER = auto()
    NONE = auto()


CLASS_LOSSES = (LossKind.CLASSES, LossKind.DISTRIBUTION, LossKind.BINARY)


@dataclass(frozen=True)
class Head:
    """One output, its targets and its loss."""

    path: Path | None
    """The field of the targets. None if the model made them itself."""
    output: Any
    target: Any
    loss: Callable[[Any, Any], Array] | None = None
    """Takes the output, and then the targets."""
    name: str = "the loss"
    kind: LossKind = LossKind.NONE
    class_axis: int = -1
    ignored: int | None = None
    has_weights: bool = False
    """Whether the loss was given weights, or leaves its values unreduced for some to follow."""
    is_inner: bool = False
    """Whether it is a framework's loss that the loss of another head calls."""
    is_swapped: bool = False
    """Whether the loss was given the targets in place of the output, and the other way round."""

    @property
    def is_dense(self) -> bool:
        return isinstance(self.output, np.ndarray) and isinstance(self.target, np.ndarray)

    @property
    def units(self) -> int:
        return int(self.output.shape[self.class_axis]) if self.output.ndim > 1 else 1

    @property
    def classes(self) -> int | None:
        """How many there are, if the targets have the shape of class numbers."""
        output, target = self.output, self.target
        if output.ndim < 2:
            return None
        axis = self.class_axis % output.ndim
        rest = output.shape[:axis] + output.shape[axis + 1 :]
        is_sparse = self.kind is LossKind.CLASSES or target.dtype.kind in "iu"
        return self.units if is_sparse and target.shape in (rest, (*rest, 1)) else None

    def clash(self, code: str, is_certain: bool, problem: str, fix: str) -> Clash:
        """`problem` is a sentence without its subject, which is the targets."""
        if self.path is None:
            problem = f"The target that the model hands to its loss {problem}"
        return Clash(code, is_certain, self.path, problem, fix)

    def score(self, output: Array, target: Array) -> float:
        """The mean loss on other values. NaN if it fails on them, or if there is no loss."""
        try:
            if self.loss is None:
                return np.nan
            given = output.astype(self.output.dtype), target.astype(self.target.dtype)
            return float(np.mean(self.loss(*given), dtype=np.float64))
        except Exception:
            return np.nan


class Probe:
    """Runs a model and its loss on NumPy arrays. A subclass does so for a framework's models."""

    framework = ""
    unusable: str | None = None
    given: str | None = "NumPy arrays"
    """What a plain function is called with. None for a framework's own model."""
    config: Any = None
    """Of a transformers model."""
    recovers_logits = False
    """Whether the framework hands its loss what came before the last activation."""

    def __init__(self, model: Any, loss: Any) -> None:
        self.model, self.loss = model, loss

    def cure(self, plain: str, *, keras: str = "", torch: str = "") -> str:
        """The advice for the model's framework."""
        return {"keras": keras, "torch": torch}.get(self.framework) or plain

    def convert(self, value: Any) -> Any:
        return dense_numbers(value)

    def to_numpy(self, value: Any) -> Any:
        return np.asarray(value) if hasattr(value, "__array__") else value

    def declared_inputs(self, inputs: Any) -> list[Spec]:
        """What the model says that it takes, for each field of `inputs`; empty if it does not."""
        return []

    def input_counts(self) -> range:
        """How many fields of a flat tuple the model may take as its inputs."""
        return range(1, 2)

    def trainable(self) -> list[Any]:
        """The framework's own variables, of those that training would change freely."""
        return []

    def forward(
        self, batch: Any, calls: Calls | None = None, weights: Weights | None = None
    ) -> Any:
        """The outputs. With `weights`, as in training, but with the normalisations as they are."""
        inputs = inputs_and_targets(own(batch))[0]
        return self._as_numpy(self._call(self.model, map_leaves(self.convert, inputs)))

    def advice(self, error: Exception) -> str:
        """A line on what else may be behind an error of `forward`, or nothing."""
        if not self.given or not re.search(r"(?i)ndarray|numpy|tensor|jax|ArrayImpl", str(error)):
            return ""
        return (
            f"\n  A plain function as model= gets {self.given}. For PyTorch, pass a "
            "torch.nn.Module, which gets tensors."
        )

    def excuse(self, error: Exception) -> str | None:
        """Why an error of `forward` may be no fault of the program, if so."""
        return None

    def _call(self, model: Any, inputs: Any) -> Any:
        """Several inputs may be meant as several arguments, or as one."""
        if not isinstance(inputs, (tuple, dict)):
            return model(inputs)
        spread = partial(model, *inputs) if isinstance(inputs, tuple) else partial(model, **inputs)
        calls = [spread, partial(model, inputs)]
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

    def heads(self, outputs: Any, batch: Any) -> list[Head]:
        """One for each output; or one for all, where a single function takes them together."""
        if (where := targets_path(batch)) is None:
            return []
        targets = batch[where[0]]
        pairs = _paired(outputs, targets)
        if len(pairs) != 1 and self.loss is not None and self._takes_all_outputs():
            return [self._head(where, outputs, targets, self.loss)]
        return [
            self._head((*where, *path), output, target, self._loss_for(path, number))
            for number, (path, output, target) in enumerate(pairs)
        ]

    def _takes_all_outputs(self) -> bool:
        return callable(self.loss)

    def _loss_for(self, path: Path, number: int) -> Any:
        if isinstance(self.loss, dict):
            return self.loss.get(path[0]) if path else next(iter(self.loss.values()))
        return self.loss[number] if isinstance(self.loss, (list, tuple)) else self.loss

    def _head(self, path: Path | None, output: Any, target: Any, loss: Any) -> Head:
        if loss is None:
            return Head(path, output, target)
        run = partial(self._run, loss)
        return Head(path, output, target, run, function_name(loss), LossKind.OTHER)

    def _run(self, loss: Any, output: Any, target: Any) -> Array:
        return np.asarray(loss(map_leaves(self.convert, output), map_leaves(self.convert, target)))

    @property
    def may_mask_targets(self) -> bool:
        """Whether the loss is the user's own, which may take NaN for a missing target."""
        return self.loss is not None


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


@contextmanager
def no_side_effects() -> Iterator[None]:
    """Users' functions and models may draw from the global generators, and may warn."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch_random_state_kept(), warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", UserWarning)
            warnings.simplefilter("ignore", FeedlineWarning)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def torch_random_state_kept() -> AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    if torch is None:
        return nullcontext()
    # Asking for the state of a GPU that is not in use would start it.
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    kept: AbstractContextManager[Any] = torch.random.fork_rng(devices)
    return kept
