"""`kfold`."""

from collections.abc import Callable, Iterator

import numpy as np

from feedline._core.arguments import whole_number
from feedline._core.chainable import D
from feedline._core.node import Node, unit_of
from feedline._ops.row_values import FieldOrValues
from feedline._ops.series_order import Order
from feedline._ops.splitting.by_label import grouped_folds, stratified_folds
from feedline._ops.splitting.in_order import fold_start
from feedline._ops.splitting.parts import RandomPart
from feedline._ops.splitting.request import Request, checked_request
from feedline._ops.splitting.splits import Splits
from feedline.errors import PlanError


def kfold(
    self: D,
    k: int,
    *,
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

    >>> [fold.validation.to_numpy().tolist() for fold in fl.range(5).kfold(2, shuffle=False)]
    [[0, 1, 2], [3, 4]]
    """
    k = whole_number(k, "k", "kfold", least=2)
    request = checked_request(
        "kfold",
        self._plan,
        seed=seed,
        shuffle=shuffle,
        stratify=stratify,
        groups=groups,
        gap=gap,
        order=order,
        allow_overlap=allow_overlap,
    )
    if k > request.total:
        raise PlanError(
            f"{request.step} cannot make {k:,} folds of {request.total:,} {unit_of(self._plan)}."
        )
    nodes_of = _folds(request, k)
    if request.copies is not None:  # Before the first fold is trained on.
        for number in range(k):
            request.copies.refuse_apart(nodes_of(number, "").values(), request.step)

    def fold(number: int) -> Splits[D]:
        nodes = nodes_of(number, f" {number + 1} of {k}")
        for name, node in nodes.items():
            request.refuse_empty(f"{name} of fold {number + 1}", node)
        return Splits({name: self._then(nodes[name]) for name in ("train", "validation")})

    return map(fold, range(k))


def _folds(request: Request, k: int) -> Callable[[int, str], dict[str, Node]]:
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
