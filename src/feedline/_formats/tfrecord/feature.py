"""`fl.Feature`: what a TFRecord schema can say beyond a shape and a dtype."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline._core.arguments import flag, one_of
from feedline._core.origin import here
from feedline._core.spec import Spec
from feedline._core.structure import Array
from feedline.errors import PlanError

CONTEXT, LISTS = "context", "feature_lists"


class Feature(Spec):
    """An `fl.Spec` for `read_tfrecord(schema=...)` that also says how to read the field.

    `default` stands in where a record has no value. With `raw=True` the feature is one string
    of bytes that holds little-endian numbers, bare or from `tf.io.serialize_tensor`. `name` is the
    feature's name in the file, if the field has another.
    `part` is "context" or "feature_lists", for a name that is in both.
    It equals any `fl.Spec` of its shape and dtype.

    >>> fl.Feature((), "int64", default=-1)
    Feature((), 'int64', default=-1)
    >>> fl.Feature((28, 28), "uint8", raw=True) == fl.Spec((28, 28), "uint8")
    True
    """

    default: Any
    """What stands in where a record has no value. None gives no default."""
    raw: bool
    """Whether the feature is one string of bytes that holds little-endian numbers."""
    name: str | None
    """The feature's name in the file, if the field has another."""
    part: str | None
    """Either "context" or "feature_lists", for a name that a `SequenceExample` has in both."""

    def __init__(
        self,
        shape: Iterable[int | None],
        dtype: DTypeLike,
        *,
        default: Any = None,
        raw: bool = False,
        name: str | None = None,
        part: str | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        if flag(raw, "raw", "Feature") and (
            self.dtype.kind not in "biufc" or np.dtype(dtype).byteorder == ">"
        ):
            raise PlanError(
                f"{here('Feature')} reads a raw tensor as little-endian numbers, not as {dtype!r}."
                '\n  Name a dtype such as "uint8" or "float32".'
            )
        if name is not None and not isinstance(name, str):
            raise PlanError(f"{here('Feature')} needs name to be a str, not {name!r}.")
        if part is not None:
            one_of(part, "part", "Feature", CONTEXT, LISTS)
        options = {"default": default, "raw": bool(raw), "name": name, "part": part}
        if default is not None:
            options["default"] = _exact(default, self).tolist()
        vars(self).update(options)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A Feature cannot be changed; make another.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and (self.shape, self.dtype) == (other.shape, other.dtype)

    __hash__ = Spec.__hash__

    def __repr__(self) -> str:
        given = "".join(f", {key}={value!r}" for key, value in options_of(self).items())
        return f"Feature{super().__repr__().removeprefix('Spec')[:-1]}{given})"


def options_of(feature: Feature) -> dict[str, Any]:
    """What it says beyond a shape and a dtype."""
    options = {key: vars(feature)[key] for key in ("default", "raw", "name", "part")}
    if not feature.raw:
        del options["raw"]
    return {key: value for key, value in options.items() if value is not None}


def _exact(default: Any, spec: Spec) -> Array:
    """The default in the spec's dtype, which must hold it. Floats may be rounded."""
    try:
        if spec.dtype.hasobject:
            texts = np.array(default, dtype=object)
            if all(isinstance(text, spec.holds or bytes) for text in texts.flat):
                return texts
        elif (numbers := np.asarray(default)).dtype.kind in "biuf":
            cast, kept = checked_cast(numbers, spec.dtype)
            if kept.all():
                return cast
    except ValueError:
        pass
    raise PlanError(f"{here('Feature')} has the default {default!r}, which {spec} cannot hold.")


def checked_cast(numbers: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The numbers in `dtype`, and which of them it holds. A float may be rounded."""
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
    if dtype.kind in "fc":
        return cast, np.isfinite(cast) == np.isfinite(numbers)
    return cast, (cast == numbers) & ((cast < 0) == (numbers < 0))
