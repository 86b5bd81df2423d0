"""Records how PyTorch's tensors are computed from a batch, so that it can be done to other batches.

A loop may flatten, scale or cast a batch before the model gets it, and squeeze the output before
the loss does. Checking the loader's batches against the bare model would then find false faults.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from feedline._checks.foreign import with_tuples
from feedline._core.structure import Path, fields
from feedline._script.hooks import is_checking, script_line

_numbers = count()
_ARRAYS = (torch.Tensor, np.ndarray)
_RESHAPES = (torch.Tensor.view, torch.Tensor.reshape)


@dataclass(eq=False)
class Batch:
    """What a loader gave, before the loop changed any of it."""

    loader: Any
    """None where the script has none. `arrays` then has what its model and its loss were given."""
    arrays: dict[Path, Any]

    @property
    def rows(self) -> int:
        return next((len(array) for array in self.arrays.values() if array.ndim), 0)


@dataclass(eq=False)
class Value:
    """A field of a batch, or one of the tensors that a call returned."""

    batch: Batch
    shape: tuple[int, ...]
    place: Any
    """The field's path, or the tensor's number among the call's results."""
    call: "Call | None" = None

    @property
    def is_learnt(self) -> bool:
        """Whether it depends on weights."""
        return self.call is not None and self.call.is_learnt


@dataclass(eq=False)
class Call:
    """A function, or a module as a whole. What came from the batch is a `Value` in `given`."""

    function: Any
    given: tuple[tuple[Any, ...], dict[str, Any]]
    operands: list[Value]
    has_weights: bool
    is_learnt: bool
    line: str
    results: list[Value] = field(default_factory=list)
    gave_one_tensor: bool = True
    number: int = field(default_factory=lambda: next(_numbers))


class Recorder(torch.overrides.TorchFunctionMode):
    """Sees each operation outside modules, and each module that no other one calls."""

    def __init__(self, on_failure: Callable[[Call, Exception], None]) -> None:
        super().__init__()
        self.values = WeakIdKeyDictionary()
        self.latest: Batch | None = None
        self.is_paused = False
        self._on_failure = on_failure

    def add_batch(self, loader: Any, element: Any) -> None:
        if self.is_paused:
            return
        arrays = {p: a for p, a in fields(with_tuples(element)) if isinstance(a, _ARRAYS)}
        # The loop may change them in place.
        copies = {
            p: a.copy() if isinstance(a, np.ndarray) else a.clone() for p, a in arrays.items()
        }
        if not self.has_loader:
            self.values.clear()
        self.latest = Batch(loader, copies)
        for path, array in arrays.items():
            self.values[array] = Value(self.latest, tuple(array.shape), path)

    @property
    def has_loader(self) -> bool:
        return self.latest is not None and self.latest.loader is not None

    def _adopt(self, function: Any, arrays: list[Any]) -> None:
        """Without a loader, the batch is what a model is given, and what then meets its output."""
        batch = next((self.values[array].batch for array in arrays if array in self.values), None)
        is_model = isinstance(function, torch.nn.Module) and bool(list(function.parameters()))
        if batch is None and is_model and torch.is_grad_enabled() and not is_checking():
            batch = self.latest = Batch(None, {})
        if batch is None:
            return
        for array in arrays:
            is_data = array not in self.values and not getattr(array, "requires_grad", True)
            if is_data and array.ndim and batch.rows in (0, len(array)):
                path = (len(batch.arrays),)
                batch.arrays[path] = array
                self.values[array] = Value(batch, tuple(array.shape), path)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(function, function, args, kwargs or {})

    def run(self, original: Any, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Calls `original`, and notes it as a call of `function`."""
        if self.is_paused or (self.latest is None and not isinstance(function, torch.nn.Module)):
            return original(*arguments, **keywords)
        self.is_paused, call = True, None
        try:
            call = self._call_of(function, arguments, keywords)
            result = original(*arguments, **keywords)
            if call is not None:
                self._add_results(call, arguments[0] if _changes_first(function) else result)
        except Exception as error:
            if call is not None:
                self._on_failure(call, error)
            raise
        finally:
            self.is_paused = False
        return result

    def _call_of(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Call | None:
        given = (tuple(arguments), dict(keywords))
        arrays = [leaf for leaf in tree_leaves(given) if isinstance(leaf, _ARRAYS)]
        if not self.has_loader:
            self._adopt(function, arrays)
        known = [self.values[array] for array in arrays if array in self.values]
        if not known:
            return None
        operands = [value for value in known if value.batch is known[0].batch]

        def noted(leaf: Any) -> Any:
            if isinstance(leaf, _ARRAYS) and self.values.get(leaf) in operands:
                return self.values[leaf]
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                return torch.nn.Parameter(leaf.detach()) if leaf.ndim else leaf.detach()
            return leaf

        given = tree_map(noted, given)
        held = function.parameters() if isinstance(function, torch.nn.Module) else ()
        has_weights = any(isinstance(t, torch.nn.Parameter) for t in (*held, *tree_leaves(given)))
        is_learnt = has_weights or any(value.is_learnt for value in operands)
        return Call(function, given, operands, has_weights, is_learnt, script_line())

    def _add_results(self, call: Call, result: Any) -> None:
        call.gave_one_tensor = isinstance(result, torch.Tensor)
        for place, leaf in enumerate(tree_leaves(result)):
            if isinstance(leaf, torch.Tensor):
                self.values[leaf] = Value(call.operands[0].batch, tuple(leaf.shape), place, call)
                call.results.append(self.values[leaf])
        if call.function in _RESHAPES and call.results:
            _free_batch_size(call)


def _changes_first(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    in_place = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
    return name in in_place or (name.endswith("_") and not name.endswith("__"))


def _free_batch_size(call: Call) -> None:
    """Where the script wrote `x.view(x.size(0), -1)`, we saw a number."""
    source, *sizes = call.given[0]
    if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):
        sizes = list(sizes[0])
    if not (isinstance(source, Value) and sizes and all(isinstance(n, int) for n in sizes)):
        return
    keeps_rows = sizes[:1] == list(source.shape[:1])
    if keeps_rows or -1 not in sizes:
        call.function = _reshaped_rows if keeps_rows else torch.reshape
        call.given = (source, tuple(sizes[1:]) if keeps_rows else (-1, *sizes[1:])), {}


def _reshaped_rows(tensor: Any, sizes: tuple[int, ...]) -> Any:
    return tensor.reshape(len(tensor), *sizes)


def calls_behind(values: Iterable[Value], given: Sequence[Value] = ()) -> list[Call]:
    """Those that compute `values` from `given` and the batch, in the order in which they ran."""
    found, waiting = set[Call](), list(values)
    while waiting:
        value = waiting.pop()
        if value.call is not None and value.call not in found and value not in given:
            found.add(value.call)
            waiting += value.call.operands
    return sorted(found, key=lambda call: call.number)


@dataclass(frozen=True)
class _Slot:
    """Stands for a `Value`, without keeping its batch and loader."""

    call: int | None
    place: Any


def _slot(leaf: Any) -> Any:
    if not isinstance(leaf, Value):
        return leaf
    return _Slot(leaf.call.number if leaf.call else None, leaf.place)


class Replay(torch.nn.Module):
    """Computes `outputs`, a structure of values, from tensors in the place of `inputs`."""

    def __init__(self, inputs: Sequence[Value] | dict[str, Value], outputs: Any) -> None:
        super().__init__()
        given = list(inputs.values() if isinstance(inputs, dict) else inputs)
        calls = calls_behind(tree_leaves(outputs), given)
        self._inputs = tree_map(_slot, inputs if isinstance(inputs, dict) else given)
        self._outputs = tree_map(_slot, outputs)
        self._steps = [(call.number, call.function, tree_map(_slot, call.given)) for call in calls]
        used = [leaf for call in calls for leaf in (call.function, *tree_leaves(call.given))]
        self.parts = torch.nn.ModuleList({m: 0 for m in used if isinstance(m, torch.nn.Module)})
        self.weights = torch.nn.ParameterList(w for w in used if isinstance(w, torch.nn.Parameter))

    def forward(self, *tensors: Any, **named: Any) -> Any:
        if isinstance(self._inputs, dict):
            known = {slot: named[name] for name, slot in self._inputs.items()}
        else:
            known = dict(zip(self._inputs, tensors, strict=True))

        def filled(tree: Any) -> Any:
            return tree_map(lambda leaf: known[leaf] if isinstance(leaf, _Slot) else leaf, tree)

        for number, function, given in self._steps:
            arguments, keywords = filled(given)
            if changes := _changes_first(function):
                arguments = (arguments[0].clone(), *arguments[1:])
            result = function(*arguments, **keywords)
            results = tree_leaves(arguments[0] if changes else result)
            known |= {_Slot(number, place): leaf for place, leaf in enumerate(results)}
        return filled(self._outputs)
