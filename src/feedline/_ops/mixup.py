"""`mixup`, and CutMix."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from feedline._core.arguments import number, whole_number
from feedline._core.bases import Locate, RowByRow
from feedline._core.blocks import Block, mapped
from feedline._core.cached import cached_property
from feedline._core.chainable import D
from feedline._core.node import class_names_of, unit_of
from feedline._core.origin import here
from feedline._core.positions import Positions
from feedline._core.randomness import draw_keys, generator_for
from feedline._core.seeds import Purpose, Seed
from feedline._core.spec import Spec, kind_of, spec_of
from feedline._core.structure import Array, Index, like, render
from feedline._core.values import UnfitValue
from feedline.errors import DataError, PlanError

_VALUES_AT_ONCE = 1 << 16  # The sums then stay in the CPU's cache.
_SAY_CLASSES = "Pass classes=, the number of classes; or classes=1 to blend the number itself."


def mixup(
    self: D,
    alpha: float = 0.2,
    *,
    cutmix: float = 0.0,
    classes: int | None = None,
    seed: int | None = None,
) -> D:
    """Mixes each row of a batch of `(x, y)` with another row, and its label by the same share.

    Mixup blends the two, by a share from Beta(`alpha`, `alpha`). CutMix pastes in a rectangle,
    whose share of the area is from Beta(`cutmix`, `cutmix`). 0 turns one off. With both, each
    batch gets one of them. With neither, as for validation, only the labels' form changes.

    `x` keeps its dtype. Class numbers become float32 rows of `classes` shares, which by default
    are as many as `class_names`. One-hot and soft labels keep their shape. In `(x, y, weight)`,
    the weights are blended too, and each label counts by its own row's weight.

    >>> batches = fl.from_arrays(np.float32([[0], [1]]), [0, 1]).batch(2)
    >>> x, y = batches.mixup(1.0, classes=2, seed=0).peek()
    >>> y.shape, bool(np.allclose(x[:, 0], y[:, 1]))
    ((2, 2), True)
    """
    plan, name = self._plan, "mixup"
    alpha, cutmix = number(alpha, "alpha", name, 0), number(cutmix, "cutmix", name, 0)
    if plan.batch_depth != 1:
        given = "batches of batches" if plan.batch_depth else unit_of(plan)
        raise PlanError(
            f"{here(name)} mixes the rows of a batch, but its input gives {given}.\n"
            "  Put it after batch."
        )
    if classes is not None:
        classes = whole_number(classes, "classes", name)
    drawn = Seed.of(seed, name)
    node = Mixup(plan, alpha, cutmix, classes, seed=drawn if alpha or cutmix else None)
    if not plan.spec_is_observed:
        _ = node.spec
    return self._then(node)


@dataclass(frozen=True, eq=False, repr=False)
class Mixup(RowByRow):
    """Mixes each batch with itself, turned round by some rows."""

    alpha: float
    cutmix: float
    classes: int | None

    name = "mixup"
    decides_order: ClassVar[bool] = True

    @property
    def purpose(self) -> Purpose | None:  # type: ignore[override]
        return Purpose.DRAWS if self.seed else None

    def arguments(self) -> str:
        cutmix = f", cutmix={self.cutmix:g}" * bool(self.cutmix)
        return f"{self.alpha:g}{cutmix}, {self.seed}" if self.seed else "0"

    @cached_property
    def spec(self) -> Any:
        try:
            return self._result(self.input.spec)
        except UnfitValue as unfit:
            raise PlanError(f"{self.label} {unfit.reason}") from None

    @cached_property
    def _named_classes(self) -> int | None:
        return len(class_names_of(self) or ()) or None

    def _result(self, batch: Any) -> Any:
        """The spec of a mixed batch, given that of a batch."""
        parts = batch if isinstance(batch, tuple) and not self.input.ragged_fields else ()
        if len(parts) not in (2, 3) or not all(isinstance(p, Spec) and p.shape for p in parts):
            raise UnfitValue(
                "needs (x, y) or (x, y, weight), arrays with rows of one size, but got "
                f'{render(batch)}.\n  Make them with as_supervised("label", features="image"). '
                'Put mixup before distribute(remainder="pad").'
            )
        x, y, *weights = parts
        if any(kind_of(w.dtype) not in "biuf" or w.shape[1:] not in ((), (1,)) for w in weights):
            raise UnfitValue(
                f"takes a third field for weights, one number a row, but it is {weights[0]}.\n"
                "  Leave it out."
            )
        # Wider integers are ids far more often than levels.
        if kind_of(x.dtype) != "f" and not (x.dtype.kind in "iu" and x.dtype.itemsize <= 2):
            raise UnfitValue(
                f"needs x to be floats, or levels of 8 or 16 bits, not {x}.\n"
                "  Decode it, or convert it to float32. Token ids cannot be blended."
            )
        if self.cutmix and len(x.shape) < 3:
            raise UnfitValue(f"needs images for cutmix=, but x is {x}.\n  Leave cutmix= out.")
        return like(batch, [x, self._labels(y), *map(_as_floats, weights)])

    def _labels(self, y: Spec) -> Spec:
        if kind_of(y.dtype) not in "biuf" or len(y.shape) > 2:
            raise UnfitValue(
                f"needs y to be class numbers, or one-hot or soft labels, not {y}.\n"
                "  Number text labels with fl.Encoder. Masks and boxes cannot be mixed."
            )
        if y.shape[1:] not in ((), (1,)):
            if self.classes is not None and y.shape[1] not in (None, self.classes):
                raise UnfitValue(f"has classes={self.classes}, but y is {y}.\n  Leave it out.")
            return _as_floats(y)
        classes = self.classes or (self._named_classes if y.dtype.kind in "iu" else 1)
        if classes is None:
            raise UnfitValue(f"needs to know what y, {y}, counts up to.\n  {_SAY_CLASSES}")
        return _as_floats(y) if classes == 1 else Spec((y.shape[0], classes), np.float32)

    def apply(self, block: Block, at: Positions, locate: Locate) -> Block:
        keys = draw_keys(self, at).tolist() if self.seed else [0] * len(at)

        def mixed(batch: Any, i: int) -> Any:
            try:
                return self._mixed(batch, generator_for(keys[i]))
            except UnfitValue as unfit:
                where = f"on the batch from {locate(i)}"
                raise DataError(f"{self.label}, {where}, {unfit.reason}") from None

        return mapped(block, mixed)

    def _mixed(self, batch: Any, rng: Any) -> Any:
        wanted = self._result(spec_of(batch))
        x, y = batch[0], self._soft(batch[1], wanted[1])
        weights = [batch[2].astype(wanted[2].dtype)] if len(batch) > 2 else []
        for name, part in zip(("y", "weights"), (y, *weights), strict=False):
            if len(x) != len(part):
                raise UnfitValue(f"got {len(x):,} rows of x, and {len(part):,} of {name}.")
        if len(x) < 2 or self.seed is None:
            return like(batch, [x, y, *weights])
        partners = np.roll(np.arange(len(x)), rng.integers(1, len(x)))
        if self.cutmix and (not self.alpha or rng.random() < 0.5):
            window = _rectangle(x.shape, rng.beta(self.cutmix, self.cutmix), rng)
            pasted = x[window][partners]
            x[window] = pasted
            share = pasted.size / max(x.size, 1)  # What the image's edges have left of it.
        else:
            share = rng.beta(self.alpha, self.alpha)
            x = _blended(x, partners, share)
        if weights:
            return like(batch, [x, *_weighted(y, weights[0], partners, share)])
        return like(batch, [x, _blended(y, partners, share)])

    def _soft(self, y: Array, wanted: Spec) -> Array:
        """Labels that can be blended. A blend of two class numbers would be a third class."""
        is_whole = y == np.round(y.astype(np.float64))
        if wanted.shape == y.shape:
            is_beyond = (y < 0) | (y > 1)
            if self.classes is None and is_whole.all() and is_beyond.any():
                cure = f"If they are quantities to blend, pass classes={y[0].size}."
                cure = _SAY_CLASSES if y.size == len(y) else cure
                raise UnfitValue(f"got the label {y[is_beyond][0]}, which is no share.\n  {cure}")
            return y.astype(wanted.dtype)
        classes = wanted.shape[1] or 0
        if (wrong := ~is_whole | (y < 0) | (y >= classes)).any():
            raise UnfitValue(
                f"got the label {y[wrong][0]}, where the classes are 0 to {classes - 1}.\n"
                "  Number them from 0, and pass their count as classes=."
            )
        one_hot: Array = y.reshape(-1, 1) == np.arange(classes)
        return one_hot.astype(wanted.dtype)


def _as_floats(spec: Spec) -> Spec:
    return spec if kind_of(spec.dtype) == "f" else Spec(spec.shape, np.float32)


def _rectangle(shape: tuple[int, ...], share: float, rng: Any) -> tuple[Any, ...]:
    """An index of all rows and channels. Its centre is anywhere, so an edge may cut it."""
    has_channels_last = shape[-1] <= shape[1] if len(shape) == 4 else len(shape) > 4 >= shape[-1]
    sides = []
    for size in shape[-3:-1] if has_channels_last else shape[-2:]:
        centre, half = rng.random() * size, math.sqrt(share) * size / 2
        sides.append(slice(max(0, round(centre - half)), round(centre + half)))
    return (..., *sides, slice(None)) if has_channels_last else (..., *sides)


def _weighted(y: Array, weights: Array, partners: Index, share: float) -> tuple[Array, Array]:
    """Labels and weights whose cross-entropy is the blend of the two rows' weighted ones.

    A plain blend of the labels would teach a label whose weight is 0.
    """
    own = weights.astype(np.float64).reshape(len(y), *[1] * (y.ndim - 1))
    theirs = share * own[partners]
    total = (1 - share) * own + theirs
    shares = np.divide(theirs, total, out=np.full_like(total, share), where=total != 0)
    labels = (1 - shares) * y + shares * y[partners]
    return labels.astype(y.dtype), total.astype(weights.dtype).reshape(weights.shape)


def _blended(values: Array, partners: Index, share: float) -> Array:
    """`share` of each row's partner, and the rest of its own. Whole numbers are rounded."""
    result = np.empty_like(values, order="C")
    exact = np.float64 if values.itemsize > 4 else np.float32
    step = max(1, _VALUES_AT_ONCE // max(1, values[0].size))
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        sums = np.multiply(values[rows], 1 - share, dtype=exact)
        sums += np.multiply(values[partners[rows]], share, dtype=exact)
        result[rows] = np.rint(sums, out=sums) if values.dtype.kind in "iu" else sums
    return result
