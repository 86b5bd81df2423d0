"""The base of the steps that call a user's function, and the spec that its results show."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from feedline._core.arguments import function_name
from feedline._core.bases import RowByRow
from feedline._core.cached import cached_property
from feedline._core.node import Unary
from feedline._core.ragged import Ragged
from feedline._core.row_mapping import Kind, RowMapping
from feedline._core.spec import Spec, reshaped, spec_of, variable_fields
from feedline._core.structure import Path, fields, leaves, map_fields
from feedline._core.user_code import Skipped
from feedline._runtime.executors.tuner import Tuner
from feedline._runtime.looking import observed_spec, sample


@dataclass(frozen=True)
class Observation:
    """What a function was seen to return for a few elements."""

    node: Unary
    results: list[Any]
    """The spec of each result."""
    batch_sizes: set[int | None]
    """The sizes of the batches that the function got, where the input's batch size varies."""
    ragged: frozenset[Path]

    @property
    def spec(self) -> Any:
        return map_fields(self._loosened, observed_spec(self.node, self.results))

    def _loosened(self, path: Path, spec: Spec) -> Spec:
        """A size that follows one that varies also varies, even if these few agree."""
        if not spec.shape or spec.shape[0] is None:
            return spec
        follows_batch = any(size and spec.shape[0] % size == 0 for size in self.batch_sizes)
        is_ragged_row = path in self.ragged and not self.node.batch_depth
        return reshaped(spec, (None, *spec.shape[1:])) if follows_batch or is_ragged_row else spec


def observe(node: Unary, marking: Unary | None = None) -> Observation:
    """For a step that skips, `marking` is its form with `Skipped` elements in place of gaps."""
    results = sample(marking or node)
    was_ragged = node.input.ragged_fields
    given = (
        [spec_of(element) for element in sample(node.input)]
        if node.batch_depth or was_ragged
        else []
    )
    if marking is not None:
        kept = [i for i, result in enumerate(results) if not isinstance(result, Skipped)]
        given = [given[i] for i in kept if i < len(given)]
        results = [results[i] for i in kept] or sample(node)
    specs = [spec_of(result) for result in results]
    batch_sizes: set[int | None] = set()
    if node.batch_depth and results and (None,) in {s.shape[:1] for s in leaves(node.input.spec)}:
        batch_sizes = {spec.shape[0] for batch in given for spec in leaves(batch) if spec.shape}
    ragged = {
        path for result in results for path, leaf in fields(result) if isinstance(leaf, Ragged)
    }
    if was_ragged and not node.batch_depth:
        ragged |= _same_lengths(given, specs, was_ragged)
    return Observation(node, specs, batch_sizes, frozenset(ragged))


def _same_lengths(given: list[Any], results: list[Any], was_ragged: frozenset[Path]) -> set[Path]:
    """The result's fields that are as long, row for row, as a variable field of the input."""
    before, after = _lengths(given), _lengths(results)
    variable = [before[path] for path in was_ragged if path in before]
    return {
        path
        for path, lengths in after.items()
        # Where the few lengths seen are all alike, only the field's name tells it from a fixed one.
        if lengths in variable and (len(set(lengths)) > 1 or path in was_ragged)
    }


def _lengths(specs: list[Any]) -> dict[Path, list[int | None]]:
    lengths: dict[Path, list[int | None]] = {}
    for element in specs:
        for path, spec in fields(element):
            if spec.shape:
                lengths.setdefault(path, []).append(spec.shape[0])
    return lengths


@dataclass(frozen=True, eq=False, repr=False)
class FunctionStep(RowByRow):
    """Each element is what a user's function returns for one of the input."""

    fn: Callable[..., Any]
    declared_spec: Any
    tuner: Tuner | None = field(default=None, metadata={"affects_results": False})

    name = "map"
    calls_user_code: ClassVar[bool] = True

    @property
    def row_mapping(self) -> RowMapping:
        by_epoch = self.seed is not None
        return RowMapping(Kind.IDENTITY, by_epoch=by_epoch, ignores_order=True, operation=self.fn)

    def arguments(self) -> str:
        return function_name(self.fn) + (f", {self.seed}" if self.seed else "")

    @property
    def spec_is_observed(self) -> bool:
        return self.declared_spec is None

    @cached_property
    def _observation(self) -> Observation:
        return observe(self)

    @cached_property
    def spec(self) -> Any:
        return self._observation.spec if self.declared_spec is None else self.declared_spec

    @property
    def ragged_fields(self) -> frozenset[Path]:
        if self.declared_spec is not None and not self.batch_depth:
            return variable_fields(self.declared_spec)
        return self._observation.ragged if self.input.ragged_fields else frozenset()
