"""`split`."""

from feedline._core.chainable import D
from feedline._core.node import Node, unit_of
from feedline._core.origin import warn
from feedline._ops.row_values import FieldOrValues
from feedline._ops.series_order import Order
from feedline._ops.splitting.by_label import grouped, stratified
from feedline._ops.splitting.parts import RandomPart
from feedline._ops.splitting.request import Request, checked_request
from feedline._ops.splitting.sizes import Sizes, part_sizes
from feedline._ops.splitting.splits import Splits
from feedline.errors import PlanError

# A held-out part may miss its size by this share of that size before a warning.
_WIDE_MISS = 0.5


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
    parts, as are windows that would share a row across them.

    `stratify` gives each part the same mix of classes, and `groups` keeps each group within one
    part. Both are a field, a column or an array.

    Copies of a row in different parts are an error, unless `allow_overlap` is true. So is a split
    in order of rows that are out of time by their dates or their files' numbers, until you pass
    `order`, which is as in `windows`.

    >>> train, validation = fl.range(10).split(validation=0.2, shuffle=False, gap=1)
    >>> train.to_numpy(), validation.to_numpy()
    (array([0, 1, 2, 3, 4, 5, 6]), array([8, 9]))
    """
    request = checked_request(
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
    for name, count in sizes.counts.items():
        if count:
            request.refuse_empty(name, nodes[name])
    if request.copies is not None:
        request.copies.refuse_apart(nodes.values(), request.step)
    _report_misses(request, sizes, nodes)
    return Splits({name: self._then(nodes[name]) for name in sizes.counts})


def _parts(request: Request, sizes: Sizes) -> dict[str, Node]:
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


def _report_misses(request: Request, sizes: Sizes, nodes: dict[str, Node]) -> None:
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
