"""What an element looks like, without its values."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline._core.digest import digest
from feedline._core.ragged import Ragged
from feedline._core.structure import Path, fields, map_leaves, merge_leaves, render
from feedline.errors import PlanError


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The shape and dtype of one field. `None` stands for a size that varies.

    Text and binary fields take `str` or `bytes` for a dtype. They are batched as object arrays,
    so their `dtype` is `object`, and `holds` tells which of the two they are.

    >>> fl.Spec((None, 3), "float32")
    Spec((None, 3), 'float32')
    """

    shape: tuple[int | None, ...]
    """The size of each axis."""
    dtype: np.dtype[Any]
    """The NumPy dtype."""
    holds: type | None = field(compare=False)
    """`str` or `bytes` for a text or binary field, and otherwise None."""

    def __init__(self, shape: Iterable[int | None], dtype: DTypeLike) -> None:
        try:
            sizes = tuple(None if size is None else operator.index(size) for size in shape)
            resolved = np.dtype(dtype)
        except TypeError as error:
            raise PlanError(
                f"Spec({shape!r}, {dtype!r}) needs a tuple of sizes and a NumPy dtype: {error}.\n"
                '  For example fl.Spec((None, 3), "float32"), or fl.Spec((), str) for text.'
            ) from None
        if any(size is not None and size < 0 for size in sizes):
            raise PlanError(f"Spec({shape!r}, ...) has a negative size. Use None where it varies.")
        holds = {"U": str, "T": str, "S": bytes}.get(resolved.kind)
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", np.dtype(object) if holds else resolved.newbyteorder("="))
        object.__setattr__(self, "holds", holds)

    def __str__(self) -> str:
        sizes = ", ".join(map(str, self.shape))
        return f"{_type_name(self)}[{sizes}]" if self.shape else _type_name(self)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {_type_name(self)!r})"


def _type_name(spec: Spec) -> str:
    return spec.holds.__name__ if spec.holds else str(spec.dtype)


def kind_of(dtype: np.dtype[Any]) -> str:
    """`dtype.kind`, also for the numbers that ml_dtypes adds, such as bfloat16 and int4."""
    if dtype.kind != "V" or dtype.names or issubclass(dtype.type, np.void):
        return dtype.kind
    casts = (("u", np.uint64), ("i", np.int64), ("f", np.float64), ("c", np.complex128))
    return next((kind for kind, wide in casts if np.can_cast(dtype, wide)), "V")


def reshaped(spec: Spec, shape: Iterable[int | None]) -> Spec:
    return Spec(shape, spec.holds or spec.dtype)


def with_leading_axis(specs: Any, size: int | None) -> Any:
    return map_leaves(lambda spec: reshaped(spec, (size, *spec.shape)), specs)


def without_leading_axis(specs: Any) -> Any:
    return map_leaves(lambda spec: reshaped(spec, spec.shape[1:]), specs)


def shape_fits(shape: tuple[int | None, ...], spec: Spec) -> bool:
    return len(shape) == len(spec.shape) and all(
        wanted in (None, size) for size, wanted in zip(shape, spec.shape, strict=True)
    )


def spec_of(element: Any) -> Any:
    return map_leaves(_leaf_spec, element)


def describe(element: Any) -> str:
    return render(spec_of(element))


def _leaf_spec(value: Any) -> Spec:
    if isinstance(value, Ragged):
        return reshaped(_leaf_spec(value.values), value.shape)
    if not isinstance(value, (np.ndarray, np.generic)):
        return Spec((), _text_type(value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return Spec(value.shape, _text_type(next((v for v in value.flat if v is not None), None)))
    return Spec(value.shape, value.dtype)


def _text_type(value: Any) -> type:
    return str if isinstance(value, str) else bytes if isinstance(value, bytes) else object


class SpecMismatch(Exception):
    """Two specs that no single spec covers."""


def common_spec(specs: list[Any]) -> Any:
    """The tightest spec that covers all of these. Raises `SpecMismatch` or `StructureMismatch`."""
    return merge_leaves(_common_leaf, specs)


def _common_leaf(path: Path, specs: list[Spec]) -> Spec:
    first = specs[0]
    holds = {spec.holds for spec in specs if spec.holds}
    if len(holds) > 1 or any(
        spec.dtype != first.dtype or len(spec.shape) != len(first.shape) for spec in specs
    ):
        raise SpecMismatch(path)
    axes = zip(*(spec.shape for spec in specs), strict=True)
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
    return Spec(shape, holds.pop() if holds else first.dtype)


def declared(specs: Any, step: str) -> Any:
    """A user's `spec=`, checked."""
    if specs is not None and not all(isinstance(leaf, Spec) for _, leaf in fields(specs)):
        raise PlanError(
            f"{step} needs spec= to be an fl.Spec, or a tuple or dict of them, not {specs!r}.\n"
            '  For example spec=(fl.Spec((3,), "float32"), fl.Spec((), "int64")).'
        )
    return specs


def variable_fields(specs: Any, axis: int = 0) -> frozenset[Path]:
    """The fields whose length, which is on `axis`, varies while what it counts does not."""
    return frozenset(
        path
        for path, spec in fields(specs)
        if spec.shape[axis : axis + 1] == (None,) and None not in spec.shape[axis + 1 :]
    )


def spec_text(specs: Any) -> str:
    """For a saved state: the same whatever the order of a dict's keys, and never long."""

    def ordered(tree: Any) -> Any:
        if isinstance(tree, dict):
            return {key: ordered(tree[key]) for key in sorted(tree, key=str)}
        return tuple(map(ordered, tree)) if isinstance(tree, tuple) else tree

    text = render(ordered(specs))
    return text if len(text) <= 400 else f"{text[:360]}... ({digest(text)})"
