"""Which source gives each element of a mix. It is a stored format: see docs/formats.md.

How many elements each source gives to a window of 64 follows from the weights alone, and the seed
only arranges each window. So a mix's length depends on neither seed nor epoch, any position can be
answered by itself, and a stream needs to look no further ahead than its window.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline._core.positions import LONGEST
from feedline._core.structure import Index
from feedline._kernels.hashing import Keys, combine_each

WINDOW = 64
_WHOLE, _HALF = 1 << 32, 1 << 31


class Shares:
    """Deals elements out by weight, down a binary tree with a source at each leaf.

    Node 1 is the root, and node `n` has the children `2n` and `2n + 1`.
    """

    def __init__(self, weights: NDArray[np.float64]) -> None:
        self.sources = len(weights)
        level = np.zeros(1 << (self.sources - 1).bit_length())
        level[: len(weights)] = weights / weights.max()
        self.left = np.zeros(len(level), np.int64)
        """Of each node's elements, the part that goes left, in 2**-32."""
        while len(level) > 1:
            left, right = level[::2], level[1::2]
            level = left + right
            share = np.rint(left / np.where(level > 0, level, 1) * _WHOLE).astype(np.int64)
            self.left[len(level) : 2 * len(level)] = np.clip(share, left > 0, _WHOLE - (right > 0))
        self.rates = np.ones(1)
        """Each leaf's part of the whole."""
        while len(self.rates) < len(self.left):
            part = self.left[len(self.rates) : 2 * len(self.rates)] / _WHOLE
            self.rates = np.stack([self.rates * part, self.rates * (1 - part)], 1).reshape(-1)

    def counts(self, total: int) -> Index:
        """How many of the first `total` elements each source gives."""
        return _dealt(total, self.left)[: self.sources]

    def end(self, sizes: Mapping[int, int]) -> int:
        """How many elements there are until one of the sources of these sizes is used up."""
        return self.first_end(np.array(list(sizes), np.int64), np.array(list(sizes.values())))

    def first_end(self, sources: Index, sizes: Index) -> int:
        if not len(sources):
            return LONGEST
        likeliest = int((sizes / self.rates[sources]).argmin())
        bound = self.end_of(int(sources[likeliest]), int(sizes[likeliest]))
        # Only the few that have given all by then can end sooner.
        done = self.counts(bound)[sources] >= sizes
        return min([bound, *map(self.end_of, sources[done].tolist(), sizes[done].tolist())])

    def end_of(self, source: int, size: int) -> int:
        """After its last element, before its next turn, and as near as can be to its fair share."""
        fair = round(size / float(self.rates[source]))
        return min(max(fair, self._most(source, size - 1) + 1), self._most(source, size), LONGEST)

    def _most(self, source: int, count: int) -> int:
        """The largest total of which `source` gives no more than `count`."""
        node = len(self.left) + source
        while node > 1:
            share = int(self.left[node // 2])
            if node % 2:
                count = (count * _WHOLE + _HALF) // (_WHOLE - share)
            else:
                count = (count * _WHOLE + _HALF - 1) // share
            node //= 2
        return count


def _dealt(total: int, shares: Index) -> Index:
    """How many elements reach each leaf, given `Shares.left`."""
    level = np.array([total], np.int64)
    while len(level) < len(shares):
        left = _dealt_left(level, shares[len(level) : 2 * len(level)])
        level = np.stack([left, level - left], 1).reshape(-1)
    return level


def _dealt_left(count: Index, share: Index) -> Index:
    """`count * share / 2**32`, rounded half up, with no product wider than 64 bits."""
    low = ((count & (_WHOLE - 1)) * share + _HALF).view(np.uint64) >> np.uint64(32)
    return (count >> 32) * share + low.view(np.int64)


@dataclass(frozen=True)
class Phases:
    """Stretches of an epoch, in each of which the same sources take part. One row for each."""

    starts: Index
    sizes: Index
    left: Index
    """`Shares.left`."""
    given: Index
    """How many elements each source has given in earlier phases."""

    @classmethod
    def single(cls, shares: Shares, start: int, size: int) -> Phases:
        given = np.zeros((1, shares.sources), np.int64)
        return cls(np.array([start]), np.array([size]), shares.left[None], given)

    def window_before(self, position: int) -> tuple[int, Index]:
        """The last start of a window up to `position`, and what each source has given by then."""
        phase = np.searchsorted(self.starts, position, side="right") - 1
        within = int(position - self.starts[phase]) // WINDOW * WINDOW
        dealt = _dealt(within, self.left[phase])[: self.given.shape[1]]
        return int(self.starts[phase]) + within, self.given[phase] + dealt

    def locate(self, index: Index, keys: Keys) -> tuple[Index, Index]:
        """Each position's source, and its position in that source. `keys` are the epochs'."""
        phase: Any = 0
        if len(self.starts) > 1:
            phase = np.searchsorted(self.starts, index, side="right") - 1
        within = index - self.starts[phase]
        slot = within & (WINDOW - 1)
        before = within - slot
        size = np.minimum(self.sizes[phase] - before, WINDOW)
        orders, below = _patterns()
        hashed = combine_each(keys, (index - slot).view(np.uint64))
        pattern = (hashed >> np.uint64(52)).view(np.int64)
        if len(short := np.flatnonzero(size < WINDOW)):
            used = np.cumsum(orders[pattern[short]] < size[short, None], axis=1, dtype=np.uint8)
            slot[short] = (used <= slot[short, None]).sum(axis=1)
        ticket = orders.take(pattern * WINDOW + slot)

        # A source holds consecutive tickets of the window: `size` of them, from `low` on.
        leaves = self.left.shape[1]
        node, low = np.ones(len(index), np.int64), np.zeros(len(index), np.int64)
        for _ in range(leaves.bit_length() - 1):
            share = self.left.take(phase * leaves + node)
            left_before = _dealt_left(before, share)
            left_size = _dealt_left(before + size, share) - left_before
            right = ticket >= low + left_size
            low += right * left_size
            before = left_before + right * (before - 2 * left_before)
            size = left_size + right * (size - 2 * left_size)
            node += node + right
        source, first = node - leaves, pattern * (WINDOW + 1) + low
        slots = below.take(first + size) ^ below.take(first)
        earlier = np.bitwise_count(slots & ((np.uint64(1) << slot.view(np.uint64)) - np.uint64(1)))
        return source, self.given.take(phase * self.given.shape[1] + source) + before + earlier


class AllPhases:
    """The phases of a mix that goes on until all its sources have ended.

    Each phase costs as much as there are sources, so they are worked out as they are reached.
    """

    def __init__(self, weights: Sequence[float], sizes: Mapping[int, int]) -> None:
        """`sizes` has each source that has a weight and an end."""
        self._weights = np.array(weights, np.float64)
        self._sizes = np.full(len(weights), -1, np.int64)
        self._sizes[list(sizes)] = list(sizes.values())
        given = np.zeros(len(weights), np.int64)
        first, given = self._phase(0, given)
        self._known = Phases(*(np.array([part], np.int64) for part in first)), given

    def _phase(self, start: int, given: Index) -> tuple[tuple[Any, ...], Index]:
        """A row of `Phases`, and what each source has given by its end."""
        shares = Shares(self._weights * (given != self._sizes))
        ending = np.flatnonzero(given < self._sizes)
        size = min(shares.first_end(ending, (self._sizes - given)[ending]), LONGEST - start)
        return (start, size, shares.left, given), given + shares.counts(size)

    def up_to(self, position: int) -> Phases:
        """Safe on any thread: at worst two work out the same phases."""
        phases, given = self._known
        end, rows = int(phases.starts[-1]) + int(phases.sizes[-1]), list[tuple[Any, ...]]()
        if end > position:
            return phases
        # As many again as are known, so that copying those stays a small part of the work.
        while end <= position or len(rows) < len(phases.starts):
            if end >= LONGEST or not self._weights[given != self._sizes].any():
                break
            row, given = self._phase(end, given)
            rows.append(row)
            end += row[1]
        known = phases.starts, phases.sizes, phases.left, phases.given
        added = zip(known, zip(*rows, strict=True), strict=True)
        phases = Phases(*(np.concatenate([old, np.array(new, np.int64)]) for old, new in added))
        self._known = phases, given
        return phases


@cache
def _patterns() -> tuple[NDArray[np.uint8], Keys]:
    """For each of 4,096 patterns: each slot's ticket; and the slots below each ticket, as bits.

    Each of 64 permutations comes with its 64 rotations, so that every slot is as likely as any
    other to hold a given source, and a later `shard` favours none.
    """
    steps = np.arange(WINDOW, dtype=np.uint64)
    bases = combine_each(steps[:, None], steps).argsort(axis=1)
    orders = ((bases[:, None, :] + np.arange(WINDOW)[:, None]) % WINDOW).reshape(-1, WINDOW)
    below = np.zeros((len(orders), WINDOW + 1), np.uint64)
    np.put_along_axis(below, orders + 1, np.uint64(1) << steps[None], axis=1)
    return orders.astype(np.uint8), np.cumsum(below, axis=1, dtype=np.uint64)
