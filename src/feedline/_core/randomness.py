"""The random draws of a step, and the random steps on which ranks must agree."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from feedline._core.node import Node, earlier_alike, walk
from feedline._core.positions import Positions
from feedline._core.seeds import Purpose
from feedline._kernels.hashing import GOLDEN, Keys, combine, combine_each, mix
from feedline.errors import PlanError

# The half of `combine(key, word)` that does not depend on the key, for the words that PCG64 takes.
_MIXED_WORDS = [mix(word + GOLDEN) for word in range(4)]


def draw_keys(node: Node, at: Positions) -> Keys:
    """A key for each position. After `distribute`, ranks have like positions for unlike rows."""
    assert node.seed is not None
    key = node.seed.key(Purpose.DRAWS, earlier_alike(node))
    if node.world is not None and node.world.rank:
        key = combine(key, node.world.rank)
    return combine_each(combine_each(key, at.epochs), at.index.view(np.uint64))


def random_steps_that_place_rows(node: Node, content_decides: bool = False) -> Iterator[Node]:
    """Shuffles, random splits, and the random functions by whose results a later step chooses."""
    if node.seed is not None and (content_decides or node.purpose is not Purpose.DRAWS):
        yield node
    content_decides = (
        content_decides or node.row_mapping.by_content or node.row_mapping.needs_same_values
    )
    for source in node.inputs:
        yield from random_steps_that_place_rows(source, content_decides)


def require_agreement(step: Node) -> None:
    """Refuses a new step by which the ranks would come to differ in their rows or their steps."""
    if step.world is None and not step.row_mapping.splits_among_ranks:
        return
    if step.world is not None and step.row_mapping.by_content:
        raise PlanError(
            f"{step.label} follows distribute, and goes by the values that this rank has. Ranks "
            "would take different numbers of steps, and wait for each other for ever.\n"
            "  Move it before batch and distribute."
        )
    sharer = next(node for node in walk(step) if node.row_mapping.splits_among_ranks)
    for node in random_steps_that_place_rows(step):
        if node.seed is not None and node.seed.drawn:
            raise PlanError(
                f"{sharer.name} at {sharer.origin} {'precedes' if node is step else 'follows'} "
                f"{node.name} at {node.origin}, which has no seed. Each process would draw its "
                "own, so the parts would share some rows and miss others.\n"
                f"  Give every process the same one: {node.name}(seed=0)."
            )


def generator_for(key: int) -> "np.random.Generator":
    return np.random.Generator(np.random.PCG64(_seed_type()(key)))


@cache
def _seed_type() -> Callable[[int], Any]:
    # Defined on first use, because importing numpy.random is a third of importing Feedline.
    class HashedSeed(np.random.bit_generator.ISpawnableSeedSequence):
        """The key is hashed already; `SeedSequence` would spend ten microseconds on it again."""

        def __init__(self, key: int) -> None:
            self.key, self.spawned = key, 0

        def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
            words = [mix(self.key ^ mixed) for mixed in _MIXED_WORDS[:n_words]]
            for word in range(len(words), n_words):
                words.append(combine(self.key, word))
            return np.array(words, np.uint64).astype(dtype, copy=False)

        def spawn(self, n_children: int) -> Any:
            parent = np.random.SeedSequence(self.key, n_children_spawned=self.spawned)
            self.spawned += n_children
            return parent.spawn(n_children)

        def __reduce__(self) -> Any:
            return np.random.SeedSequence, (self.key,)

    return HashedSeed
