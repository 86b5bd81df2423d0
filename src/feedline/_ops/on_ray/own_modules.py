"""The user's own modules, which go to workers by name, and must be the same code there."""

import importlib
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from feedline._core.digest import digest
from feedline._runtime.executors.module_state import own_module
from feedline.errors import PlanError

_first_seen: dict[str, tuple[Any, str]] = {}


def own_module_of(value: Any) -> ModuleType | None:
    """The module of a function or class, unless it is installed, ours or the main script."""
    if isinstance(value, (FunctionType, type)):
        # What has no importable name goes by value.
        return None if "<" in value.__qualname__ else own_module(value.__module__)
    return own_module(value.__name__) if isinstance(value, ModuleType) else None


def _on_disk(module: ModuleType) -> str:
    with suppress(OSError):
        return digest(Path(str(vars(module).get("__file__"))).read_bytes())
    return ""


def version_of(module: ModuleType) -> str:
    """A digest of its file as we first saw it. A reload, which makes a new spec, renews it."""
    spec, version = _first_seen.get(module.__name__, (module, ""))
    if spec is not module.__spec__:
        _, version = _first_seen[module.__name__] = module.__spec__, _on_disk(module)
    return version


def require_version(name: str, version: str) -> None:
    """A worker outlives an edit in a notebook, and then reloads the module as the driver has."""
    module = importlib.import_module(name)
    if version_of(module) != version and _on_disk(module) == version:
        importlib.reload(module)
    if version_of(module) != version:
        raise PlanError(f"{module.__file__} there is not the code that the driver has imported")
