"""`Splits`: the parts of a split, by name."""

from collections.abc import Iterator
from typing import Generic

from feedline._core.chainable import D
from feedline._core.node import unit_of


class Splits(Generic[D]):
    """What `split` and `kfold` give. It unpacks into train and the parts that were asked for.

    >>> parts = fl.range(10).split(test=0.2)
    >>> train, test = parts
    >>> len(train), len(parts.test)
    (8, 2)
    """

    def __init__(self, parts: dict[str, D]) -> None:
        self._parts = parts

    @property
    def train(self) -> D:
        """The rows to learn from."""
        return self._part("train")

    @property
    def validation(self) -> D:
        """The rows to tune on. An `AttributeError` unless this part was asked for."""
        return self._part("validation")

    @property
    def test(self) -> D:
        """The rows for the final score. An `AttributeError` unless this part was asked for."""
        return self._part("test")

    def _part(self, name: str) -> D:
        if name not in self._parts:
            raise AttributeError(
                f"This split has no {name} part, only {' and '.join(self._parts)}. "
                f"Ask for one with split({name}=0.1)."
            )
        return self._parts[name]

    def __iter__(self) -> Iterator[D]:
        return iter(self._parts.values())

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, position: int) -> D:
        return list(self._parts.values())[position]

    def __repr__(self) -> str:
        plans = {name: part._plan for name, part in self._parts.items()}
        sizes = ", ".join(
            f"{name}: {plan.length:,} {unit_of(plan)}" for name, plan in plans.items()
        )
        return f"<Splits {sizes}>"
