"""`map` and `random_map`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import function, function_name
from feedline._core.blocks import Block, Mapped
from feedline._core.chainable import D
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.rowwise import Locate, RowByRow
from feedline._core.seeds import Purpose, Seed
from feedline._core.spec import declared, variable_fields
from feedline._core.structure import Path
from feedline._core.user_code import as_element, raise_with_context
from feedline._kernels.hashing import combine_each
from feedline._ops.generators import generator_for
from feedline._ops.observation import Observation, observe


def map(self: D, fn: Callable[..., Any], *, spec: Any = None) -> D:
    """Replaces each element with what `fn` returns for it. A tuple is unpacked into arguments.

    After `batch`, `fn` gets whole batches, which is much faster. It may change what it gets in
    place. It should be pure: it may be called again for an element, or not at all.

    `spec` declares the result, so that it need not be observed. Numbers are converted to its
    dtypes, and a field whose first size is `None` batches into an `fl.Ragged`.

    >>> fl.from_arrays([1, 2], [10, 20]).map(lambda x, y: x + y).to_numpy()
    array([11, 22])
    """
    return self._then(Map(self._plan, function(fn, "map"), declared(spec, here("map"))))


def random_map(self: D, fn: Callable[..., Any], *, seed: int | None = None, spec: Any = None) -> D:
    """As `map`, and passes `rng=`, a NumPy generator of the element's own.

    Its draws depend on the seed, the epoch and the element's position, and on nothing else.

    >>> noisy = fl.range(3).random_map(lambda x, rng: x + rng.normal(), seed=0)
    >>> bool((noisy.to_numpy() == noisy.to_numpy()).all())
    True
    """
    fn, spec = function(fn, "random_map"), declared(spec, here("random_map"))
    return self._then(RandomMap(self._plan, fn, spec, seed=Seed.of(seed, "random_map")))


@dataclass(frozen=True, eq=False, repr=False)
class Map(RowByRow):
    fn: Callable[..., Any]
    declared_spec: Any

    name = "map"
    calls_user_code: ClassVar[bool] = True

    def arguments(self) -> str:
        return function_name(self.fn) + (f", {self.seed}" if self.seed else "")

    def _caller(self, at: Positions) -> Callable[[tuple[Any, ...], int], Any]:
        fn = self.fn
        return lambda arguments, _: fn(*arguments)

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        call, spec = self._caller(at), self.declared_spec

        def result(element: Any, i: int) -> Any:
            try:
                return as_element(
                    call(element if isinstance(element, tuple) else (element,), i), spec
                )
            except Exception as error:
                raise_with_context(error, self.label, locate(i))

        return Mapped(block, result, range(len(block)))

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


class RandomMap(Map):
    name = "random_map"
    purpose: ClassVar[Purpose] = Purpose.DRAWS
    decides_order: ClassVar[bool] = True

    def _caller(self, at: Positions) -> Callable[[tuple[Any, ...], int], Any]:
        assert self.seed is not None
        by_epoch = combine_each(self.seed.key(Purpose.DRAWS, self.earlier_alike), at.epochs)
        keys, fn = combine_each(by_epoch, at.index.view(np.uint64)), self.fn
        return lambda arguments, i: fn(*arguments, rng=generator_for(int(keys[i])))
