"""Runs at the start of each Python process under `feedline check`, the script's workers included.

It imports nothing, and installs the hooks for a framework when the script itself imports that.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

_HOOKS = {
    "jax": "keras_hooks.watch_jax",
    "keras": "keras_hooks.watch_keras",
    "lightning.pytorch.trainer.trainer": "torch_hooks.watch_lightning",
    "pytorch_lightning.trainer.trainer": "torch_hooks.watch_lightning",
    "tensorflow": "keras_hooks.watch_tensorflow",
    "torch": "torch_hooks.watch_torch",
    "transformers.modeling_utils": "torch_hooks.watch_pretrained",
    "transformers.trainer": "torch_hooks.watch_transformers",
}


class _AfterImport:
    """Lets the other finders find a module, and calls its hook once it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        specs = (f.find_spec(name, path, target) for f in sys.meta_path if f is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module: ModuleType) -> None:
            execute(module)
            file, function = _HOOKS[name].split(".")
            getattr(import_module(f"feedline._script.{file}"), function)(sys.modules[name])

        spec.loader.exec_module = execute_and_hook
        found: ModuleSpec = spec
        return found


if __name__ == "sitecustomize":
    os.environ.setdefault("FEEDLINE_CHECK_GROUP", str(os.getpgrp()))
    sys.meta_path.insert(0, _AfterImport())
    sys.path.remove(os.path.dirname(__file__))
    if (hidden := PathFinder.find_spec(__name__)) and hidden.loader:
        hidden.loader.exec_module(module_from_spec(hidden))
