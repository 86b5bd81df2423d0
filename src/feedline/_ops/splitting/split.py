"""`split` and `kfold`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from feedline._core.arguments import flag, whole_number
from feedline._core.chainable import D
from feedline._core.node import Node, unit_of
from feedline._core.origin import here, warn
from feedline._ops.field_choice import Field
from feedline._ops.row_values import FieldOrValues
from feedline._ops.splitting.by_label import grouped, grouped_folds, stratified, stratified_folds
from feedline._ops.splitting.in_time import expanding_masks, known_spans, time_part
from feedline._ops.splitting.parts import RandomPart
from feedline._ops.splitting.request import SplitPlan, checked_split
from feedline._ops.splitting.sizes import Sizes, fold_start, part_sizes
from feedline._ops.windowing.order import Order, refuse_misordered_files
from feedline.errors import PlanError

# A held-out part may miss its size by this share of that size before a warning.
_WIDE_MISS = 0.5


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


def split(
    self: D,
    *,
    train: float | None = None,
    validation: float | None = None,
    test: float | None = None,
    seed: int | None = 0,
    shuffle: bool | None = None,
    stratify: FieldOrValues | None = None,
    groups: FieldOrValues | None = None,
    gap: int = 0,
    order: Order = None,
    allow_overlap: bool = False,
) -> Splits[D]:
    """Divides the rows into parts that share none. Each part keeps the rows' order.

    A float is a share and an int is a count. Train is the rest, unless it is given.

    The split is random, and fixed by `seed` and the number of rows. With `shuffle=False`, and
    over windows, it is in order: train, validation, test. Then `gap` rows are left out between
    parts, as are windows that would share a row across them. Rows that are ready-made overlapping
    windows are an error that gives their `gap`, unless you pass `shuffle` or `groups`.

    `stratify` gives each part the same mix of classes, and `groups` keeps each group within one
    part. Both are a field, a column or an array.

    Copies of a row in different parts are an error, unless `allow_overlap` is true. So is a split
    in order of rows that are out of time by their dates or their files' numbers, until you pass
    `order`, which is as in `windows`.

    >>> train, validation = fl.range(10).split(validation=0.2, shuffle=False, gap=1)
    >>> train.to_numpy(), validation.to_numpy()
    (array([0, 1, 2, 3, 4, 5, 6]), array([8, 9]))
    """
    request = checked_split(
        "split",
        self._plan,
        seed=seed,
        shuffle=shuffle,
        stratify=stratify,
        groups=groups,
        gap=gap,
        order=order,
        allow_overlap=allow_overlap,
    )
    asked = {"train": train, "validation": validation, "test": test}
    sizes = part_sizes(asked, request.total, unit_of(self._plan), request.step)
    nodes = _parts(request, sizes)
    request.refuse_heavy_loss(nodes, sum(sizes.counts.values()))
    for name, count in sizes.counts.items():
        if count:
            request.refuse_empty(name, nodes[name])
    if request.copies is not None:
        request.copies.refuse_apart(nodes.values(), request.step)
    _report_misses(request, sizes, nodes)
    return Splits({name: self._then(nodes[name]) for name in sizes.counts})


def _parts(request: SplitPlan, sizes: Sizes) -> dict[str, Node]:
    names = [*sizes.held_out, "train"]
    if request.classes is not None:
        parts = stratified(request.classes, sizes, request.seed, request.step)
        return request.from_numbers(parts, names)
    if request.groups is not None:
        parts = grouped(request.groups, sizes, request.seed, request.step)
        return request.from_numbers(parts, names)
    if request.seed is None:
        return request.from_ranges(request.timeline.split(sizes))
    nodes: dict[str, Node] = {}
    start, left_out = 0, request.total - sum(sizes.counts.values())
    for name in names:
        window = range(start, start + sizes.counts[name])
        nodes[name] = RandomPart(
            request.plan, request.title(name, left_out), window, seed=request.seed
        )
        start = window.stop
    return nodes


def _report_misses(request: SplitPlan, sizes: Sizes, nodes: dict[str, Node]) -> None:
    unit = unit_of(request.plan)
    by_ranges = request.groups is None and request.classes is None
    if by_ranges and sizes.train_is_count and nodes["train"].length != sizes.counts["train"]:
        raise PlanError(
            f"{request.step} has room for {nodes['train'].length:,} {unit} in train, not "
            f"{sizes.counts['train']:,}, once the parts are kept apart.\n"
            "  Leave train out, and it gets the rest."
        )
    for name in sizes.counts if request.groups is not None else sizes.held_out:
        found, wanted = nodes[name].length, sizes.counts[name]
        if isinstance(found, int) and abs(found - wanted) > _WIDE_MISS * wanted:
            cause = "groups stay whole, and they are few or uneven"
            if request.groups is None:
                cause = "windows that share rows with another part are left out"
            warn(f"{request.step} gives {name} {found:,} {unit}, not {wanted:,}: {cause}.")


def kfold(
    self: D,
    k: int,
    *,
    expanding: bool = False,
    time: FieldOrValues | Sequence[Field] | None = None,
    seed: int | None = 0,
    shuffle: bool | None = None,
    stratify: FieldOrValues | None = None,
    groups: FieldOrValues | None = None,
    gap: int = 0,
    order: Order = None,
    allow_overlap: bool = False,
) -> Iterator[Splits[D]]:
    """Yields `k` splits into train and validation. Each row is in validation once.

    The options are those of `split`. In order, train lies on both sides of validation.

    With `expanding`, train is all that comes before validation, but for a `gap` of so many steps.
    The validation parts are equally long, and the last ends with the data. All series are cut at
    the same times: those of `time`, which is as in `windows`, of the windows, or of a column of
    dates. Without any, and with `order="as_is"`, later rows count as later times.

    >>> [fold.validation.to_numpy().tolist() for fold in fl.range(5).kfold(2, shuffle=False)]
    [[0, 1, 2], [3, 4]]
    """
    k = whole_number(k, "k", "kfold", least=2)
    if flag(expanding, "expanding", "kfold"):
        if shuffle or stratify is not None or groups is not None:
            raise PlanError(
                f"{here('kfold')} cuts expanding folds in time, so it takes no shuffle=True, "
                "stratify= or groups=.\n  To cut several series at the same times, pass time=."
            )
        shuffle = False
    elif time is not None:
        raise PlanError(f"{here('kfold')} takes time= only with expanding=True.")
    if time is not None and order is not None:
        raise PlanError(f"{here('kfold')} takes time= or order=, not both.")
    request = checked_split(
        "kfold",
        self._plan,
        seed=seed,
        shuffle=shuffle,
        stratify=stratify,
        groups=groups,
        gap=gap,
        order=order,
        allow_overlap=allow_overlap,
        by_time=expanding,
    )
    if k + expanding > request.total:
        raise PlanError(
            f"{request.step} cannot make {k:,} folds of {request.total:,} {unit_of(self._plan)}."
        )
    nodes_of = _expanding_folds(request, k, time, order) if expanding else _folds(request, k)
    if request.plan.series.footprints:  # A fold in the middle has two borders.
        request.refuse_heavy_loss(nodes_of(k // 2, ""), request.total)
    if request.copies is not None:  # Before the first fold is trained on.
        for number in range(k):
            request.copies.refuse_apart(nodes_of(number, "").values(), request.step)

    def fold(number: int) -> Splits[D]:
        nodes = nodes_of(number, f" {number + 1} of {k}")
        for name, node in nodes.items():
            request.refuse_empty(f"{name} of fold {number + 1}", node)
        return Splits({name: self._then(nodes[name]) for name in ("train", "validation")})

    return map(fold, range(k))


def _expanding_folds(
    request: SplitPlan, k: int, time: Any, order: Order
) -> Callable[[int, str], dict[str, Node]]:
    plan, total, step = request.plan, request.total, request.step
    times = None if order == "as_is" else known_spans(plan, total, time, step)
    if times is None:
        if order is None and not plan.series.footprints:
            refuse_misordered_files(plan, total, step)
        timeline = request.timeline
        return lambda n, suffix: request.from_ranges(timeline.expanding_fold(n, k), suffix)
    masks = expanding_masks(times, k, request.gap, step)
    return lambda number, suffix: {
        name: time_part(plan, replace(request.title(name + suffix), how="in time"), mask)
        for name, mask in masks(number).items()
    }


def _folds(request: SplitPlan, k: int) -> Callable[[int, str], dict[str, Node]]:
    starts = [int(fold_start(np.array(request.total), number, k)) for number in range(k + 1)]
    if request.classes is not None:
        folds = stratified_folds(request.classes, k, request.seed)
    elif request.groups is not None:
        folds = grouped_folds(request.groups, k, request.seed, request.step)
    elif request.seed is None:
        timeline = request.timeline
        return lambda number, suffix: request.from_ranges(timeline.fold(number, k), suffix)
    else:
        return lambda number, suffix: {
            name: RandomPart(
                request.plan,
                request.title(name + suffix),
                range(starts[number], starts[number + 1]),
                inverted=name == "train",
                seed=request.seed,
            )
            for name in ("train", "validation")
        }
    return lambda number, suffix: request.from_numbers(
        (folds != number).astype(np.int64), ["validation", "train"], suffix
    )
