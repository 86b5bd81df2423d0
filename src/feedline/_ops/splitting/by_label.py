"""Gives each row a part, by its class or its group. Parts are numbered; -1 is none."""

import numpy as np

from feedline._core.positions import offsets_of
from feedline._core.row_mapping import Footprint
from feedline._core.seeds import Seed
from feedline._core.structure import Index
from feedline._ops.splitting.parts import ranks
from feedline._ops.splitting.sizes import Sizes, apportion
from feedline.errors import PlanError

NO_PART = -1


def _order(count: int, seed: Seed | None) -> Index:
    """Each one's turn to be held out: random, or the last first."""
    rows = np.arange(count, dtype=np.int64)
    return rows[::-1] if seed is None else ranks(rows, count, seed)


def _by_class(classes: Index, seed: Seed | None) -> Index:
    """The rows, class by class, and within a class by their turn."""
    return np.lexsort((_order(len(classes), seed), classes))


def stratified(classes: Index, sizes: Sizes, seed: Seed | None, step: str) -> Index:
    """Numbers the parts as `sizes.held_out` does, with train last."""
    members = np.bincount(classes)
    if sizes.counts["train"] < len(members):
        raise PlanError(
            f"{step} cannot keep all {len(members):,} classes in the {sizes.counts['train']:,} "
            "rows of train.\n  If the labels are continuous, stratify by bins of them: "
            "stratify=np.digitize(y, edges)."
        )
    spare, shares = members - 1, []
    for name in sizes.held_out:
        shares.append(apportion(sizes.counts[name], members, spare))
        spare = spare - shares[-1]
    train = apportion(sizes.counts["train"], members, spare + 1)
    if not train.all():
        train = 1 + apportion(sizes.counts["train"] - len(members), members, spare)
    shares += [train, spare + 1 - train]
    numbers = np.tile([*range(len(shares) - 1), NO_PART], len(members))
    parts = np.empty(len(classes), np.int64)
    parts[_by_class(classes, seed)] = np.repeat(numbers, np.stack(shares, axis=1).reshape(-1))
    return parts


def stratified_folds(classes: Index, count: int, seed: Seed | None) -> Index:
    """Deals the rows out class by class, so that folds differ by one row of a class at most."""
    order = _by_class(classes, seed)
    dealt = np.arange(len(classes)) % count
    folds = np.empty(len(classes), np.int64)
    # Sorted within each class, so that without a seed a fold is a stretch of the class.
    folds[order] = dealt[np.lexsort((-dealt, classes[order]))]
    return folds


def grouped(groups: Index, sizes: Sizes, seed: Seed | None, step: str) -> Index:
    """Whole groups, as near to the sizes as they come. Numbers the parts as `stratified` does."""
    wanted = [sizes.counts[name] for name in (*sizes.held_out, "train")]
    assigner = _GroupAssigner(groups, sum(count > 0 for count in wanted), seed, step)
    for number, count in enumerate(wanted):
        if count:
            is_rest = sizes.train_is_rest and number == len(wanted) - 1
            assigner.assign(number, assigner.rows_left if is_rest else count)
    return assigner.parts[groups]


def grouped_folds(groups: Index, count: int, seed: Seed | None, step: str) -> Index:
    assigner = _GroupAssigner(groups, count, seed, step)
    # Without a seed the last groups are dealt first, and belong to the last fold.
    for number in reversed(range(count)):
        assigner.assign(number, assigner.rows_left // (number + 1))
    return assigner.parts[groups]


class _GroupAssigner:
    """Gives groups to parts, and keeps one back for each part that is still to come."""

    def __init__(self, groups: Index, part_count: int, seed: Seed | None, step: str) -> None:
        self.members = np.bincount(groups)
        if len(self.members) < part_count:
            raise PlanError(
                f"{step} needs at least {part_count} groups, one for each part, and found "
                f"{len(self.members)}."
            )
        self.to_come, self.may_skip = part_count, seed is not None
        self.waiting = np.argsort(_order(len(self.members), seed))
        self.parts = np.full(len(self.members), NO_PART, np.int64)

    @property
    def rows_left(self) -> int:
        return int(self.members[self.waiting].sum())

    def assign(self, number: int, wanted: int) -> None:
        self.to_come -= 1
        chosen = _nearest(self.members[self.waiting], wanted, skip=self.may_skip)
        chosen = chosen[: len(self.waiting) - self.to_come]
        self.parts[self.waiting[chosen]] = number
        self.waiting = np.delete(self.waiting, chosen)


def _nearest(members: Index, wanted: int, *, skip: bool) -> Index:
    """Takes each group in turn that brings the total nearer; with `skip`, past those that don't."""
    totals = offsets_of(members)
    fitting = int(np.searchsorted(totals, wanted, side="right")) - 1
    chosen, missing = list(range(fitting)), wanted - int(totals[fitting])
    for position, size in enumerate(members[fitting:].tolist(), fitting):
        if size < 2 * missing:
            chosen.append(position)
            missing -= size
        elif not skip or missing <= 0:
            break
    return np.array(chosen or [int(members.argmin()) if skip else 0], np.int64)


def drop_shared(parts: Index, marks: tuple[Footprint, ...]) -> Index:
    """Takes out the windows that share a row with a window of a part with a lower number."""
    parts = parts.copy()
    covers = [mark.cover(np.arange(len(parts), dtype=np.int64)) for mark in marks if mark.cover]
    for number in range(1, int(parts.max()) + 1):
        others = np.flatnonzero((parts != NO_PART) & (parts < number))
        for first, last, _ in covers if len(others) else ():
            reaching = np.searchsorted(last[others], first, side="left")
            beyond = np.searchsorted(first[others], last, side="right")
            parts[(parts == number) & (reaching < beyond)] = NO_PART
    return parts
