"""Keeps workers from repeating each other's random numbers.

Every worker starts with equal copies of the generators that a function or its modules hold.
"""

import gc
import os
import pickle
import random
import sys
from collections.abc import Callable
from itertools import compress
from typing import Any, TypeVar

from feedline._core.introspection import is_library_module

T = TypeVar("T")

_SEEDERS: dict[str, Callable[[Any, int], object]] = {
    "random": lambda module, _: module.seed(),
    "numpy.random": lambda module, _: module.seed(),
    "torch": lambda module, seed: module.default_generator.manual_seed(seed),
    "cv2": lambda module, seed: module.setRNGSeed(seed % 2**31),
    "tensorflow": lambda module, seed: module.random.set_seed(seed),
}


class Reseeder:
    """Seeds the global generators at once, and the others once a task has drawn from one.

    That task is then run again. So a function that only reads a generator, or builds a table from
    it at its first call, gets the same in every worker.
    """

    def __init__(self) -> None:
        self._states: list[tuple[Any, bytes]] = []
        self._modules: set[str] = set()
        self._is_first_task = False

    def start(self) -> None:
        """To be called after anything has been unpickled or imported."""
        _seed_globals()
        self._states = []
        self._states = [(generator, _state(generator)) for generator in _generators()]
        self._modules, self._is_first_task = set(sys.modules), True

    def run(self, task: Callable[[], T]) -> T:
        result = task()
        has_drawn = any(_state(generator) != state for generator, state in self._states)
        if not (has_drawn or self._is_first_task or len(sys.modules) != len(self._modules)):
            return result
        # The function may have made a generator, or imported a module that seeds one.
        imported = set(sys.modules) - self._modules
        known, generators = {id(generator) for generator, _ in self._states}, _generators()
        has_drawn |= self._is_first_task and any(id(found) not in known for found in generators)
        has_drawn |= any(name in _SEEDERS or not is_library_module(name) for name in imported)
        self._modules, self._is_first_task = set(sys.modules), False
        _seed_globals()
        if not has_drawn:
            return result
        self._states = []
        for generator in generators:
            _reseed(generator)
        return task()


def _seed_globals() -> None:
    for name, seed in _SEEDERS.items():
        if name in sys.modules and is_library_module(name):
            seed(sys.modules[name], int.from_bytes(os.urandom(7)))


def _generators() -> list[Any]:
    """All of this process but the global ones. A NumPy `Generator` is its bit generator."""
    objects, bases = gc.get_objects(), [random.Random]
    shared = [vars(random)["_inst"]]
    if numpy := sys.modules.get("numpy.random"):
        bases += [numpy.BitGenerator, numpy.RandomState]
        shared += [numpy.mtrand._rand, numpy.get_bit_generator()]
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, tuple(bases))}
    found = _of_type(objects, {kind for kind in kinds if not issubclass(kind, random.SystemRandom)})
    if torch := sys.modules.get("torch"):
        shared.append(torch.default_generator)
        # The collector lists neither these, nor a dict or a tuple that holds nothing else.
        while objects := gc.get_referents(*objects):
            found += _of_type(objects, {torch.Generator})
            objects = [held for held in _of_type(objects, {dict, tuple}) if not gc.is_tracked(held)]
    return list({id(one): one for one in found if id(one) not in map(id, shared)}.values())


def _of_type(objects: list[Any], kinds: set[type]) -> list[Any]:
    return list(compress(objects, map(kinds.__contains__, map(type, objects))))


def _state(generator: Any) -> bytes:
    if hasattr(generator, "manual_seed"):
        return bytes(generator.get_state().numpy())
    return pickle.dumps(generator.__getstate__())


def _reseed(generator: Any) -> None:
    if hasattr(generator, "manual_seed"):
        generator.seed()
    elif isinstance(generator, random.Random):
        random.Random.seed(generator)
    elif hasattr(generator, "random_raw"):
        generator.__setstate__(type(generator)().__getstate__())
    else:  # A `RandomState` keeps a normal number in hand, besides its bit generator.
        generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
