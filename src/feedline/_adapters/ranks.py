"""Compares this rank's data with the next rank's, through `torch.distributed`'s key-value store.

A rank leaves a key, and looks now and then whether its neighbour has left one. It never waits, so
ranks that take different paths through a program cannot hang here. A key holds the number of
collective calls so far, which is the same on ranks that are at the same step.
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any

from feedline._core.digest import digest
from feedline._core.node import Node, walk
from feedline._core.randomness import random_steps_that_place_rows
from feedline._core.row_mapping import Kind
from feedline._core.world import World
from feedline._runtime import saved_state
from feedline._runtime.looking import first_elements
from feedline._runtime.run import Progress
from feedline.errors import PlanError

Elements = Generator[Any, None, None]

_uses: Counter[str] = Counter()
"""How often each key was used, so that datasets built by one line pair up in their order."""


def _group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    is_running = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed.group.WORLD if distributed and is_running else None


def _collective_calls() -> int | None:
    with suppress(AttributeError, RuntimeError):  # No group runs, or its backend keeps no count.
        return int(_group()._get_sequence_number_for_group())
    return None


class Exchange:
    """Leaves `value` for the rank before this one. `judge` gets the next rank's, once it is in."""

    def __init__(self, topic: str, value: Any, world: World, judge: Callable[[Any], None]) -> None:
        self._judge, self._store, calls = judge, None, _collective_calls()
        if calls is None:
            return
        # torchrun's store outlives the workers that it restarts.
        key = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{calls}/{topic}"
        _uses[key] += 1
        self._theirs = f"{key}/{_uses[key]}/{(world.rank + 1) % world.size}"
        with suppress(AttributeError, RuntimeError):
            store = _group().get_group_store()
            store.set(f"{key}/{_uses[key]}/{world.rank}", json.dumps(value))
            self._store = store

    def look(self) -> None:
        found = None
        with suppress(RuntimeError):  # The store ends with rank 0, which may have finished.
            if self._store is not None and self._store.check([self._theirs]):
                found = json.loads(self._store.get(self._theirs))
        if found is not None:
            self._store = None
            self._judge(found)

    def during(self, elements: Elements) -> Elements:
        """Looks before elements 1, 2, 4, 8 and so on, and after the last."""
        with closing(elements):
            for count, element in enumerate(elements, 1):
                if count.bit_count() == 1:
                    self.look()
                yield element
        self.look()


def _description(plan: Node, seeds: set[int]) -> list[dict[str, Any]]:
    """The steps as a saved state has them, without the seeds that are not among `seeds`."""
    steps: list[dict[str, Any]] = saved_state.save(Progress(plan, 0), 0)["steps"]
    return [{k: v for k, v in step.items() if k != "seed" or v in seeds} for step in steps]


def in_step_with_other_ranks(elements: Elements, start: Progress) -> Elements:
    """The elements of an iteration, which fails if the next rank is sharing out other batches."""
    world = start.plan.world
    if world is None or world.size == 1 or world.told_by is None or _group() is None:
        return elements
    if (_group().rank(), _group().size()) != (world.rank, world.size):
        return elements
    return _compared(elements, start, world)


def _compared(elements: Elements, start: Progress, world: World) -> Elements:
    calls = _collective_calls()
    with closing(elements):
        for element in elements:
            yield element
            # Only an iteration that spans a collective call is known to run on the others too.
            if _collective_calls() != calls:
                yield from _shared_batches(start, world).during(elements)
                return


def _shared_batches(start: Progress, world: World) -> Exchange:
    sharer = next(node for node in walk(start.plan) if node.world is not None)
    random = list(random_steps_that_place_rows(sharer))
    steps = _description(sharer, {node.seed.value for node in random if node.seed})
    epoch_matters = any(node.row_mapping.by_epoch for node in random)
    place = f"batch {start.position:,}" + f" of epoch {start.epoch}" * epoch_matters

    def judge(theirs: Any) -> None:
        if theirs["steps"] != steps:
            cause = _difference(steps, theirs["steps"])
            cure = "Give every rank the same data, steps and seeds."
        elif theirs["place"] != place:
            cause = f"this rank began at {place}, and that one at {theirs['place']}"
            cure = "Load the same state on every rank, and call set_epoch(epoch) in the loop."
        else:
            return
        raise PlanError(
            f"{sharer.label} shares out other batches than rank {(world.rank + 1) % world.size} "
            f"does, so rows would be repeated and missed: {cause}.\n  {cure} If they are meant to "
            "differ, pass rank= and world_size=."
        )

    return Exchange(sharer.origin, {"steps": steps, "place": place}, world, judge)


def _difference(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> str:
    for own, other in zip(ours, theirs, strict=False):
        keys = [key for key in own | other if own.get(key) != other.get(key)]
        if keys and own["step"] == other["step"]:
            return f"{own['step']} differs in its {' and '.join(keys)}"
    return "their steps differ"


def is_shared_out(plan: Node) -> bool:
    """Whether a step of `plan` gives each rank other rows."""
    return any(node.row_mapping.splits_among_ranks for node in walk(plan))


def expect_own_rows(
    plan: Node, step: str, world: World, sharder: str, escape: str
) -> Exchange | None:
    """For a framework whose ranks train together, and which cannot shard this plan.

    Ranks may well read files of their own, so only the same data on the next rank is an error.
    """
    if world.size == 1 or _group() is None or is_shared_out(plan):
        return None
    given = {node.seed.value for node in walk(plan) if node.seed and not node.seed.drawn}
    # A description does not show what a generator, or the function of a flat_map, gives.
    samples = [
        first
        for node in walk(plan)
        if node.calls_user_code and (not node.inputs or node.row_mapping.kind is Kind.UNKNOWN)
        for first in first_elements(node, 8)
    ]
    data = digest(json.dumps(_description(plan, given)), *samples)

    def judge(theirs: str) -> None:
        if theirs == data:
            raise PlanError(
                f"{step} gives each of the {world.size} ranks all of the same rows: {sharder} "
                "does not shard them.\n  End the pipeline with batch(global_size)"
                f".distribute(). If every rank should get every row, {escape}."
            )

    return Exchange(step, data, world, judge)
