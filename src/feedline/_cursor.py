"""Where a dataset stands: its next epoch, and what its caller has received."""

from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from feedline._core.chainable import Chainable
from feedline._core.node import Node
from feedline._core.origin import warn
from feedline._core.randomness import random_steps_that_place_rows
from feedline._core.row_mapping import Kind
from feedline._core.seeds import Seed
from feedline._core.world import require_same_world
from feedline._planner.passes import optimised, pin_seeds, rewrite
from feedline._runtime import saved_state
from feedline._runtime.run import Progress, blocks_left
from feedline._runtime.skips import Skips
from feedline.errors import PlanError

_RESTARTS_BEFORE_WARNING = 3
_restarts: WeakKeyDictionary[Node, Counter[tuple[Any, ...]]] = WeakKeyDictionary()


class Cursor:
    def __init__(self, plan: Node) -> None:
        self.written = plan
        self.next_epoch = 0
        self.next_batch = 0
        self.skips = Skips()
        self.moves = 0
        """Counts the changes of place other than deliveries, so that an adapter notices them."""
        self._loaded: Progress | None = None
        self._delivered: Progress | None = None
        self._started: Progress | None = None
        self._untouched = True
        self._parent: Cursor | None = None
        self._iterated_instead: str | None = None
        self._prepared: tuple[list[int], Node, Node] | None = None

    def derive_from(self, parent: "Cursor") -> None:
        self._parent, lost = parent, parent._loaded
        if lost is not None and (lost.epoch or lost.position):
            warn(
                f"{self.written.label} makes a new dataset, which starts at epoch 0, from one with "
                f"a loaded state (epoch {lost.epoch}, position {lost.position:,}).\n"
                "  Build the whole pipeline first, and load the state into the dataset that you "
                "iterate."
            )

    @cached_property
    def _seeds(self) -> list[Seed]:
        return [node.seed for node in self.written.walk() if node.seed is not None]

    def prepared(self) -> tuple[Node, Node]:
        """The plan with today's seeds pinned, and the form of it that runs."""
        seeds = [seed.value for seed in self._seeds]
        if self._prepared is None or self._prepared[0] != seeds:
            pinned = rewrite(self.written, pin_seeds)
            self._prepared = seeds, pinned, optimised(pinned)
        return self._prepared[1:]

    def upcoming(self) -> tuple[Node, Progress]:
        """What the next iteration would run, and from where."""
        if self._loaded is not None:
            return optimised(self._loaded.plan), replace(self._loaded, skips=Skips())
        pinned, runnable = self.prepared()
        return runnable, Progress(pinned, self.next_epoch)

    def iterate(self, finish: Callable[[Node], Node] | None = None) -> Generator[Any, None, None]:
        """The next epoch. An adapter's `finish` may convert the elements, but not move them."""
        self._refuse_if_ranks_may_differ()
        plan, progress = self.upcoming()
        if self._untouched:
            self._warn_if_restarted()
        if self._parent is not None:
            self._tell_parents()
        self._move_to(progress.epoch + 1, None)
        self._started = self._delivered = progress
        self.skips = progress.skips
        try:
            with closing(blocks_left(finish(plan) if finish else plan, progress)) as blocks:
                for block in blocks:
                    for element in block:
                        progress.position += 1
                        self._delivered = progress
                        yield element
            progress.exhausted = True
        finally:
            progress.skips.report()

    def _tell_parents(self) -> None:
        parent, self._parent = self._parent, None
        while parent is not None:
            parent._iterated_instead, parent = self.written.label, parent._parent

    def set_epoch(self, epoch: int) -> None:
        keeps = self._loaded is not None and self._loaded.epoch == epoch
        self._move_to(epoch, self._loaded if keeps else None)

    def _move_to(self, epoch: int, loaded: Progress | None) -> None:
        self.next_epoch, self._loaded = epoch, loaded
        self._started = self._delivered = None
        self._untouched = False
        self.moves += 1

    def place(self) -> Progress:
        """A copy of where the caller stands."""
        progress = self._delivered or self.upcoming()[1]
        if progress.exhausted:
            return Progress(progress.plan, progress.epoch + 1)
        return Progress(progress.plan, progress.epoch, progress.position, progress.stream)

    def report(self, place: Progress) -> None:
        """For an adapter that reads ahead: its own caller stands here, until the next delivery."""
        self._delivered = place

    def go_to(self, place: Progress) -> None:
        """The next iteration starts here."""
        self._move_to(place.epoch, place if place.position else None)

    def save(self, place: Progress | None = None) -> dict[str, Any]:
        if self._iterated_instead and self._untouched and not self.next_batch:
            warn(
                "This state is at the start of epoch 0, for this dataset has not been iterated: "
                f"{self._iterated_instead}, which was made from it, has.\n"
                "  Call state_dict() on the dataset that you iterate."
            )
        return saved_state.save(place or self.place(), self.next_batch)

    def load(self, state: Any) -> None:
        progress, self.next_batch = saved_state.load(state, self.written)
        progress.plan = self.prepared()[0]
        self._move_to(progress.epoch, progress)

    def _refuse_if_ranks_may_differ(self) -> None:
        if (world := self.written.world) is not None:
            sharer = next(node for node in self.written.walk() if node.world is not None)
            require_same_world(world, f"{sharer.name} at {sharer.origin}")
        last = self._started
        if last is None or last.exhausted or last.position == self.written.length:
            return
        for node in self.written.walk():
            if node.splits_among_ranks and (cause := _reshuffle_before(node)):
                raise PlanError(
                    f"Epoch {last.epoch} was left after {last.position:,} {self.written.unit}, "
                    f"and {node.label} follows {cause.label}, which may change every epoch.\n"
                    "  If only this rank left it, the ranks would now be in different epochs "
                    "and share rows.\n"
                    "  To look at a batch, use ds.peek(). To go on, call ds.set_epoch(epoch) on "
                    "every rank."
                )

    def _warn_if_restarted(self) -> None:
        steps = list(self.written.walk())
        for node in steps:
            if node.seed is None or not node.row_mapping.by_epoch:
                continue
            # Counted on the source, since the loop may build the random step anew each time.
            starts = _restarts.setdefault(steps[0], Counter())
            key = (node.label, tuple(step.label for step in steps))
            starts[key] += 1
            if starts[key] == _RESTARTS_BEFORE_WARNING:
                warn(
                    f"{node.label} has started at epoch 0 {starts[key]} times, with the same "
                    f"result each time: {self.written.label} makes a new dataset whenever that "
                    "line runs.\n  Build the dataset once, before the loop over epochs, or call "
                    "set_epoch(epoch) on it."
                )
                return


class Positioned(Chainable):
    """The little that an adapter needs to know of a `Dataset`."""

    _cursor: Cursor


def _reshuffle_before(node: Node) -> Node | None:
    steps = random_steps_that_place_rows(node)
    known = (step for step in steps if step.row_mapping.by_epoch)
    return next(chain(known, (step for step in node.walk() if _hides_steps(step))), None)


def _hides_steps(node: Node) -> bool:
    return bool(node.inputs) and node.row_mapping.kind is Kind.UNKNOWN
