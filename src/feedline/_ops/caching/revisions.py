"""What stands for Feedline's own code in a cache's fingerprint, in place of its source or version.

A step or a public class counts by its name and a number. A private class counts by its arguments,
so it may be moved and renamed.
"""

import inspect
import sys
from dataclasses import is_dataclass
from functools import cache

REVISIONS: dict[str, int] = {"as_causal_lm": 2, "encode": 2}
"""By the name of a step, or of a public class such as an image transform. Each starts at 1.

A change to what a step gives for the same settings must raise its number here, or caches go on
serving the old results. tests/ops/caching/test_revisions.py pins the results to these numbers.
"""


def revision_of(name: str) -> int:
    return REVISIONS.get(name, 1)


def is_private(kind: type) -> bool:
    """Whether it is one of Feedline's classes that users cannot name."""
    package = sys.modules["feedline"]
    return str(kind.__module__).startswith("feedline._") and all(
        getattr(module, kind.__name__, None) is not kind for module in (package, package.image)
    )


@cache
def tag_of(kind: type) -> str:
    """The names of a private class's arguments.

    Where another class in its module has the same, only their own names tell them apart.
    """
    arguments, module = _arguments(kind), kind.__module__
    classes = [value for value in vars(sys.modules[module]).values() if isinstance(value, type)]
    others = [other for other in classes if other.__module__ == module and other is not kind]
    has_twin = arguments in map(_arguments, others)
    return f"{kind.__qualname__ if has_twin else ''}({arguments})"


def _arguments(kind: type) -> str | None:
    try:
        parameters = inspect.signature(kind).parameters.values()
    except ValueError:  # Its constructor is a built-in one.
        return None
    # A dataclass may gain a field with a default, which refills no cache.
    counted = [p for p in parameters if p.default is p.empty or not is_dataclass(kind)]
    return ", ".join(sorted(parameter.name for parameter in counted))
