"""Checks of the arguments that many steps share."""

import math
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from feedline._core.origin import here
from feedline._core.positions import LONGEST
from feedline.errors import PlanError


def whole_number(value: Any, name: str, step: str, *, least: int = 1, most: int = LONGEST) -> int:
    """`value` as an int, or a `PlanError` that names `step` and the user's line."""
    hint = ""
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        if least <= (number := operator.index(value)) <= most:
            return number
        if number > most:
            raise PlanError(f"{here(step)} needs {name} to be at most {most:,}, not {number:,}.")
    elif isinstance(value, (float, np.floating)):
        hint = "\n  If it comes from a division, use // or round()."
    bound = f" of at least {least}" if least > -LONGEST else ""
    raise PlanError(f"{here(step)} needs {name} to be a whole number{bound}, not {value!r}.{hint}")


def number(
    value: Any, name: str, step: str, least: float = -math.inf, most: float = math.inf
) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        checked = float(value)
        if math.isfinite(checked) and least <= checked <= most:
            return checked
    bounds = f" from {least:g}" * (least > -math.inf) + f" to {most:g}" * (most < math.inf)
    raise PlanError(f"{here(step)} needs {name} to be a number{bounds}, not {value!r}.")


def flag(value: Any, name: str, step: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise PlanError(f"{here(step)} needs {name} to be True or False, not {value!r}.")
    return bool(value)


def one_of(value: Any, name: str, step: str, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = " or ".join(map(repr, choices))
        raise PlanError(f"{here(step)} needs {name} to be {listed}, not {value!r}.")
    return value


def function(value: Any, step: str) -> Callable[..., Any]:
    if not callable(value):
        raise PlanError(
            f"{here(step)} needs a function, but got {type(value).__name__}.\n"
            f"  Pass the function itself, not its result: {step}(fn) rather than {step}(fn())."
        )
    return value  # type: ignore[no-any-return]


def function_name(fn: Callable[..., Any]) -> str:
    inner = getattr(fn, "func", fn)
    return str(getattr(inner, "__name__", type(inner).__name__))


def positive_seconds(value: Any, name: str, step: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise PlanError(f"{here(step)} needs {name} to be a number above 0, not {value!r}.")
    return float(value)
