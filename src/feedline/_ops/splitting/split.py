"""`split`, `split_at` and `kfold`."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic

from feedline._core.arguments import flag, whole_number
from feedline._core.chainable import D
from feedline._core.node import unit_of
from feedline._core.origin import here
from feedline._ops.field_choice import Field
from feedline._ops.row_values import FieldOrValues
from feedline._ops.splitting.in_time import parts_at
from feedline._ops.splitting.sizes import part_sizes
from feedline._ops.splitting.splitter import Splitter, rows_to_split
from feedline._ops.windowing.order import Order
from feedline.errors import PlanError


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
    splitter = Splitter(
        "split", self._plan, seed, shuffle, stratify, groups, gap, order, allow_overlap
    )
    asked = {"train": train, "validation": validation, "test": test}
    parts = splitter.split(part_sizes(asked, splitter.total, unit_of(self._plan), splitter.step))
    return Splits({name: self._then(node) for name, node in parts.items()})


def split_at(
    self: D, field: FieldOrValues | Sequence[Field], *, validation: Any = None, test: Any = None
) -> Splits[D]:
    """Divides the rows at dates or values of `field`, which is as `time` in `windows`.

    Each part starts at its date or value, and train has all that is earlier. The rows may be in
    any order, and hold several series. Each part keeps their order. A window belongs to the part
    that has all of its rows, so those that cross a border are left out.

    >>> days = fl.from_arrays({"day": ["2024-03-01", "2024-01-31", "2024-02-01"]})
    >>> train, test = days.split_at("day", test="2024-02")
    >>> train.to_numpy()["day"].tolist(), len(test)
    (['2024-01-31'], 2)
    """
    step, asked = here("split_at"), {"validation": validation, "test": test}
    parts = parts_at(self._plan, rows_to_split(self._plan, step), field, asked, step)
    return Splits({name: self._then(node) for name, node in parts.items()})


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
    dates. Without any, later rows count as later times. Rows that look like several series, or
    like time running backwards, are then an error until you pass `time` or `order="as_is"`.

    >>> [fold.validation.to_numpy().tolist() for fold in fl.range(5).kfold(2, shuffle=False)]
    [[0, 1, 2], [3, 4]]
    """
    step, k = here("kfold"), whole_number(k, "k", "kfold", least=2)
    if flag(expanding, "expanding", "kfold"):
        if shuffle or stratify is not None or groups is not None:
            raise PlanError(
                f"{step} cuts expanding folds in time, so it takes no shuffle=True, "
                "stratify= or groups=.\n  To cut several series at the same times, pass time=."
            )
        shuffle = False
    elif time is not None:
        raise PlanError(f"{step} takes time= only with expanding=True.")
    if time is not None and order is not None:
        raise PlanError(f"{step} takes time= or order=, not both.")
    splitter = Splitter(
        "kfold", self._plan, seed, shuffle, stratify, groups, gap, order, allow_overlap, expanding
    )
    if k + expanding > (total := splitter.total):
        raise PlanError(f"{step} cannot make {k:,} folds of {total:,} {unit_of(self._plan)}.")
    parts_of = splitter.expanding_folds(k, time) if expanding else splitter.folds(k)
    if self._plan.series.footprints:  # A fold in the middle has two borders.
        splitter.refuse_heavy_loss(parts_of(k // 2, ""), total)
    if splitter.copies is not None:  # Before the first fold is trained on.
        for number in range(k):
            splitter.copies.refuse_apart(parts_of(number, "").values(), step)

    def fold(number: int) -> Splits[D]:
        parts = parts_of(number, f" {number + 1} of {k}")
        splitter.refuse_empty(parts, f" of fold {number + 1}")
        return Splits({name: self._then(parts[name]) for name in ("train", "validation")})

    return map(fold, range(k))
