"""How many rows each part gets."""

from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from math import floor, isfinite
from typing import Any

import numpy as np

from feedline._core.structure import Index
from feedline.errors import PlanError


@dataclass(frozen=True)
class Sizes:
    counts: dict[str, int]
    """Train first, and then the parts that were asked for."""
    train_is_rest: bool
    train_is_count: bool

    @property
    def held_out(self) -> list[str]:
        """Test first, so that it stays the same when a validation part is added."""
        return [name for name in ("test", "validation") if name in self.counts]


def part_sizes(asked: dict[str, Any], total: int, unit: str, step: str) -> Sizes:
    asked = {name: value for name, value in asked.items() if value is not None}
    if not asked:
        raise PlanError(f"{step} was asked for no part.\n  For example: split(validation=0.2).")
    amounts = {name: _amount(name, value, step) for name, value in asked.items()}
    written = ", ".join(f"{name}={value}" for name, value in asked.items())
    shares = sum((a for a in amounts.values() if isinstance(a, Fraction)), Fraction(0))
    # Thirds do not add up to 1 in floats.
    whole = abs(shares - 1) < Fraction(1, 10**12)
    if shares > 1 and not whole:
        raise PlanError(
            f"{step} got shares that add up to {float(shares):g}, more than 1: {written}.\n"
            "  A float is a share and an int is a count. Leave train out, and it gets the rest."
        )
    counts = {
        name: floor(amount * total + Fraction(1, 2)) if isinstance(amount, Fraction) else amount
        for name, amount in amounts.items()
    }
    rest = total - sum(count for name, count in counts.items() if name != "train")
    train_is_count = isinstance(amounts.get("train"), int)
    all_shares = all(isinstance(amount, Fraction) for amount in amounts.values())
    train_is_rest = "train" not in counts or (all_shares and (whole or counts["train"] > rest))
    counts = {"train": rest if train_is_rest else counts["train"]} | {
        name: count for name, count in counts.items() if name != "train"
    }
    if counts["train"] > rest or rest < 0:
        raise PlanError(
            f"{step} asks for more than the {total:,} {unit} that there are: {written}."
        )
    for name, count in counts.items():
        if count == 0 and (name == "train" or amounts[name]):
            raise PlanError(
                f"{step} leaves {name} empty: {written} of {total:,} {unit}.\n"
                "  A float is a share and an int is a count."
            )
    return Sizes(counts, train_is_rest, train_is_count)


def _amount(name: str, value: Any, step: str) -> int | Fraction:
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool) and value >= 0:
        return int(value)
    if (
        isinstance(value, (float, np.floating, Decimal, Fraction))
        and isfinite(value)
        and value >= 0
    ):
        return Fraction(str(value))  # As it was written: 0.35 is a little less in binary.
    raise PlanError(
        f"{step} needs {name} to be a share such as 0.2 or a count such as 1000, not {value!r}."
    )


def apportion(total: int, weights: Index, most: Index) -> Index:
    """Shares `total` in proportion to `weights` by largest remainder, giving none above `most`."""
    full = np.zeros(len(weights), bool)
    shares = most.copy()
    while not full.all():
        free = weights[~full]
        left = total - int(most[full].sum())
        exact = free.astype(object if left * int(free.max()) >= 2**63 else np.int64) * left
        given, remainders = (exact // int(free.sum())).astype(np.int64), exact % int(free.sum())
        given[np.argsort(-remainders, kind="stable")[: left - int(given.sum())]] += 1
        shares[~full] = given
        if not (shares > most).any():
            break
        full |= shares > most
        shares = np.minimum(shares, most)
    return shares
