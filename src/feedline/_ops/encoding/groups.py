"""Scaling that is learnt for each group of rows, such as each series of a table."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from feedline._core.cached import cached_property
from feedline._core.structure import Array, Index, field_name
from feedline._ops.encoding.rules import Groups, Numbers, Rule


@dataclass(frozen=True)
class GroupNumbers(Numbers):
    """Its lists have a row for each group, and then one for all of training together."""

    groups: Groups

    @cached_property
    def _tables(self) -> list[Array | None]:
        lists = self.center, self.scale, self.fill
        return [None if row is None else np.reshape(row, (-1, *self.shape)) for row in lists]

    def _learnt(self, codes: Index | None) -> list[Any]:
        return [None if table is None else table[codes] for table in self._tables]

    def describe(self) -> str:
        role = "" if self.is_feature else "a target, "
        count, name = len(self.groups.values), field_name(self.groups.path)
        return f"{role}scaled within each of the {count:,} groups of {name}"


def groups_of(rules: Iterable[Rule]) -> Groups | None:
    return next((rule.groups for rule in rules if isinstance(rule, GroupNumbers)), None)


class GroupMoments:
    """Running moments and extremes for each group and column, without the missing values."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._table = np.empty((5, 0, prod(shape)))

    def add(self, numbers: Array, codes: Index) -> None:
        if (size := int(codes.max()) + 1) > self._table.shape[1]:
            more = np.zeros((5, size, numbers.shape[1]))  # At least double, so growth is linear.
            more[3:] = np.nan
            self._table = np.concatenate([self._table, more], axis=1)
        order = np.argsort(codes, kind="stable")
        groups, starts, sizes = np.unique(codes[order], return_index=True, return_counts=True)
        numbers = numbers[order]
        count = np.add.reduceat(~np.isnan(numbers), starts, dtype=np.float64)
        mean = np.add.reduceat(np.nan_to_num(numbers), starts) / np.maximum(count, 1)
        squares = np.add.reduceat(np.nan_to_num(numbers - mean.repeat(sizes, 0)) ** 2, starts)
        old_count, old_mean, old_squares, low, high = self._table[:, groups]
        share, shift = count / np.maximum(old_count + count, 1), mean - old_mean
        self._table[:, groups] = (
            old_count + count,
            old_mean + shift * share,
            old_squares + squares + shift**2 * old_count * share,
            np.fmin(low, np.fmin.reduceat(numbers, starts)),
            np.fmax(high, np.fmax.reduceat(numbers, starts)),
        )

    def of(self, count: int) -> Array:
        """The count, mean, sum of squared deviations, lowest and highest of the first groups."""
        return self._table[:, :count]
