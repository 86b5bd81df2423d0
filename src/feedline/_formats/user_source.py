"""The base for sources whose rows come from a user's code."""

from dataclasses import dataclass
from typing import Any, ClassVar

from feedline._core.cached import cached_property
from feedline._core.node import Source
from feedline._core.spec import spec_of, variable_fields
from feedline._core.structure import Path
from feedline._runtime.looking import observed_spec, sample


@dataclass(frozen=True, eq=False, repr=False)
class UserSource(Source):
    declared_spec: Any

    calls_user_code: ClassVar[bool] = True

    @property
    def spec_is_observed(self) -> bool:
        return self.declared_spec is None

    @cached_property
    def spec(self) -> Any:
        if self.declared_spec is not None:
            return self.declared_spec
        return observed_spec(self, [spec_of(element) for element in sample(self)])

    @property
    def ragged_fields(self) -> frozenset[Path]:
        return frozenset() if self.declared_spec is None else variable_fields(self.declared_spec)
