"""Where a dataset stands: its next epoch, and what its caller has received.

A derived dataset counts its own epochs, so iterating it never changes what another one gives. It
is tied to the datasets that it was made from in three ways:

- It follows their `set_epoch` and `load_state_dict`, before it is built or after.
- The state of a dataset that is read through a derived one is what that one has delivered.
- One that a loop builds anew for each epoch goes on with the next epoch, as if it were built once.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar
from weakref import ref

from feedline._core.chainable import Chainable
from feedline._core.node import Node
from feedline._core.origin import warn
from feedline._core.randomness import random_steps_that_place_rows
from feedline._core.row_mapping import Kind
from feedline._core.seeds import Seed
from feedline._core.world import require_same_world
from feedline._ops.cuts import refuse_traded_rows
from feedline._planner.passes import optimised, pin_seeds, rewrite
from feedline._runtime import conversion, saved_state
from feedline._runtime.call_sites import call_site, functions_of
from feedline._runtime.conversion import Place
from feedline._runtime.lineage import Reader, Request, Site, Usage, Weight, now, received_through
from feedline._runtime.run import Progress, blocks_left
from feedline._runtime.skips import Skips
from feedline.errors import PlanError, StateError

_REPLAYS_BEFORE_WARNING = 2


class Cursor:
    _latest_request: ClassVar[int] = 0
    """The time of the last request to any dataset, which saves looking for a new one."""

    def __init__(self, plan: Node) -> None:
        self.written = plan
        self.next_batch = 0
        self.skips = Skips()
        self._next_epoch = self._moves = 0
        self._loaded: Progress | None = None
        self._delivered: Progress | None = None
        self._started: Progress | None = None
        self._prepared: tuple[list[int], Node, Node] | None = None
        self._request: Request | None = None
        self._inherited: tuple[Request, int | None] | None = None
        """An ancestor's loaded position that is still to be used, and the steps added since."""
        self._stand_alone()

    def _stand_alone(self) -> None:
        self.received: Callable[[], Progress | None] | None = None
        """Set by an adapter whose framework fetches ahead: where training stands, if not here."""
        self._parents: Sequence[Cursor] = ()
        self._site, self._built = Site(), now()
        self._has_other_functions = self._is_look = self._is_counted = False
        self._replayed: Usage | None = None
        self._usage: Usage | None = None
        self._linked: Node | None = None
        self._readers: dict[int, Reader] = {}
        self._open = self._moved_at = self._request_time = self._checked_at = 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps its place, and none of its ties to other datasets."""
        self._follow()
        copy = object.__new__(Cursor)
        vars(copy).update(vars(self))
        vars(copy).pop("_ancestors", None)
        copy._stand_alone()
        return vars(copy)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _built=now())
        if self._request is not None:
            self._request.time = Cursor._latest_request = now()

    # Derived datasets.

    def derive_from(self, parents: Sequence["Cursor"]) -> None:
        node, self._parents = self.written, parents
        takes_one = node.name == "take" and node.row_mapping.counted == 1
        self._is_look = takes_one or parents[0]._is_look
        site = self._site = parents[0]._site.followed_by(call_site(), node.call)
        functions = functions_of(node)
        self._has_other_functions, site.functions = site.functions != functions, functions
        if site.latest is not None and site.latest.was_one_epoch and not self._is_look:
            self._go_on_from(site.latest)

    def _go_on_from(self, earlier: Usage) -> None:
        """The same calls have built a dataset before, and the program has read one epoch of it.

        That is a loop over epochs, unless the steps that it builds look like a whole run: they
        repeat, or hold all the seeds, or have other functions, or the program counts the epochs.
        """
        family = [self, *(cursor for cursor, _ in self._ancestors)]
        rebuilt = [cursor for cursor in family if cursor._built > earlier.built]
        steps = {cursor.written for cursor in rebuilt}
        random = {node for node in self.written.walk() if node.row_mapping.by_epoch}
        holds_seeds = bool(random) and random <= steps
        repeats = any(node.name == "repeat" for node in steps)
        differs = any(cursor._has_other_functions for cursor in rebuilt)
        is_counted = earlier.is_counted or (earlier.is_saved and not earlier.is_finished)
        if not (holds_seeds or repeats or differs or is_counted):
            self._next_epoch, self._request_time = earlier.first_epoch + 1, earlier.request_time
        elif not (holds_seeds and repeats):
            self._replayed = earlier

    @cached_property
    def _ancestors(self) -> list[tuple["Cursor", int | None]]:
        """Each with the number of steps added since, if those are a simple chain."""
        found: dict[Cursor, int | None] = {}
        waiting: list[tuple[Cursor, int | None]] = [(self, 0)]
        while waiting:
            child, added = waiting.pop()
            for parent in child._parents:
                if parent not in found:
                    is_chain = child.written.inputs == (parent.written,)
                    found[parent] = added + 1 if is_chain and added is not None else None
                    waiting.append((parent, found[parent]))
        return list(found.items())

    def _follow(self) -> None:
        """Takes up the latest request to an ancestor, if it is newer than the last one."""
        if self._checked_at == Cursor._latest_request:
            return
        self._checked_at = Cursor._latest_request
        asked = [(c._request, added) for c, added in self._ancestors if c._request is not None]
        request, added = max(asked, key=lambda pair: pair[0].time, default=(None, None))
        if request is None or request.time <= self._request_time:
            return
        self._request_time = request.time
        # A state that was loaded into this very dataset says more than an ancestor's.
        if self._loaded is not None and (request.is_load or self._loaded.epoch == request.epoch):
            return
        self._next_epoch, self._loaded = request.epoch, None
        self._inherited = None if request.place is None else (request, added)
        if not self._open:
            self._started = self._delivered = None
            self._moves, self._moved_at = self._moves + 1, request.time

    def _inherited_place(self) -> Progress | None:
        """None unless an ancestor's loaded position applies, and converts to one of this plan."""
        if self._inherited is None:
            return None
        request, added = self._inherited
        if request.place is None or request.is_used_up:
            return None
        return conversion.after(request.place, self.prepared()[0], added)

    def _tell_ancestors(self, progress: Progress) -> Usage:
        earlier = self._site.latest
        if (usage := self._usage) is None:
            length = self.written.length if isinstance(self.written.length, int) else None
            usage = self._usage = Usage(self.written.label, ref(self), self._built, length)
            usage.first_epoch, usage.is_counted = progress.epoch, self._is_counted
            self._warn_if_replayed(usage)
        if self._parents and self._linked is not progress.plan:
            usage.links, self._linked = conversion.links(progress.plan), progress.plan
        usage.began, usage.began_before = now(), earlier.began if earlier else 0
        usage.start, usage.last = progress.position, Place.of(progress)
        usage.request_time, self._site.latest = self._request_time, usage
        if not self._is_look:
            for ancestor, added in self._ancestors:
                ancestor._readers[self._site.key] = usage, added
        request = self._request if self._inherited is None else self._inherited[0]
        if request is not None and progress.position and not request.is_used_up:
            added = 0 if self._inherited is None else self._inherited[1]
            if not any(link.is_take for link in usage.links[:added]):
                request.resumed = progress, progress.position
        return usage

    def _warn_if_replayed(self, usage: Usage) -> None:
        earlier, self._replayed = self._replayed, None
        if earlier is None or earlier.first_epoch != usage.first_epoch or self._request is not None:
            return
        usage.replays = earlier.replays + 1
        node = next((node for node in self.written.walk() if node.row_mapping.by_epoch), None)
        if node is not None and usage.replays == _REPLAYS_BEFORE_WARNING:
            warn(
                f"{node.label} has started at epoch {usage.first_epoch} {usage.replays + 1} times, "
                f"with the same result each time: {usage.label} makes a new dataset whenever that "
                "line runs.\n  Build the dataset once, before the loop over epochs, or call "
                "set_epoch(epoch) on it."
            )

    def _derived_readers(self) -> list[Reader]:
        """The derived datasets whose position is this one's. Its own loop comes before them."""
        if self._open or self.next_batch:
            return []
        readers = [pair for pair in list(self._readers.values()) if pair[0].began > self._moved_at]
        most = max((usage.weight for usage, _ in readers), default=0)
        readers = [pair for pair in readers if pair[0].weight == most]
        if self._usage is None or most == Weight.OPEN:
            return readers
        if self._started is None or self._usage.is_look:
            return readers if most == Weight.WHOLE else []
        # After an epoch of its own they are evaluations, unless they go on to later epochs.
        later = [pair for pair in readers if pair[0].place.epoch >= self._next_epoch]
        return [pair for pair in later if pair[0].began_before > self._moved_at]

    # Its own place.

    @property
    def next_epoch(self) -> int:
        self._follow()
        return self._next_epoch + (self._inherited is not None and self._inherited[0].is_used_up)

    @property
    def moves(self) -> int:
        """Counts the changes of place other than deliveries, so that an adapter notices them."""
        self._follow()
        return self._moves

    def epoch_for_user(self) -> int:
        """`next_epoch`, for a program that may count its epochs from there."""
        self._is_counted = True
        return self.next_epoch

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
        epoch = self.next_epoch
        if (loaded := self._loaded or self._inherited_place()) is not None:
            return optimised(loaded.plan), replace(loaded, skips=Skips())
        if self._inherited and not self._inherited[0].is_used_up and not self._is_look:
            raise StateError(
                f"{self.written.label} cannot go on from the state that was loaded into "
                f"{self._inherited[0].label}: that is within epoch {epoch}, and the steps added "
                "since have no such position.\n  Build the whole pipeline first, and save and load "
                f"the dataset that you iterate. To start the epoch anew, call set_epoch({epoch}) "
                "on that one."
            )
        pinned, runnable = self.prepared()
        return runnable, Progress(pinned, epoch)

    def iterate(self, finish: Callable[[Node], Node] | None = None) -> Generator[Any, None, None]:
        """The next epoch. An adapter's `finish` may convert the elements, but not move them."""
        plan, progress = self.upcoming()
        self._refuse_if_ranks_may_differ()
        if self._started is None:
            refuse_traded_rows(self.written)
        usage = self._tell_ancestors(progress)
        self._move_to(progress.epoch + 1, None, progress)
        self.skips = progress.skips
        try:
            usage.current, self._open = lambda: self._delivered or progress, self._open + 1
            with closing(blocks_left(finish(plan) if finish else plan, progress)) as blocks:
                for block in blocks:
                    stream = progress.stream_after_block
                    for element in block:
                        # Python raises KeyboardInterrupt only at calls and loops, so not in here.
                        progress.position += 1
                        progress.stream = stream
                        self._delivered = progress
                        yield element
            progress.exhausted = True
        finally:
            self._open -= 1
            if not self._open:
                usage.last, usage.current = Place.of(self._delivered or progress), None
            self._moved_at = now()
            progress.skips.report()

    def set_epoch(self, epoch: int) -> None:
        loaded = None
        if self.next_epoch == epoch and not (self._request and self._request.is_used_up):
            loaded = self._loaded or self._inherited_place()
        self._ask(epoch, loaded, is_load=False)

    def _ask(self, epoch: int, loaded: Progress | None, *, is_load: bool) -> None:
        self._move_to(epoch, loaded)
        place = Place.of(loaded) if loaded is not None and loaded.position else None
        self._request = Request(self.written.label, epoch, place, is_load)
        self._request_time = Cursor._latest_request = self._request.time

    def _move_to(self, epoch: int, loaded: Progress | None, begun: Progress | None = None) -> None:
        self._moves, self._moved_at = self._moves + 1, now()
        self._next_epoch, self._loaded, self._inherited = epoch, loaded, None
        self._started = self._delivered = begun

    def place(self) -> Progress:
        """A copy of where the caller stands."""
        self._follow()
        progress = self._delivered or self.upcoming()[1]
        if progress.exhausted:
            return Progress(self.prepared()[0], progress.epoch + 1)
        return Progress(progress.plan, progress.epoch, progress.position, progress.stream)

    def report(self, place: Progress) -> None:
        """For an adapter that reads ahead: its own caller stands here, until the next delivery."""
        self._delivered = place
        if not self._open and self._usage is not None:
            self._usage.last = Place.of(place)

    def go_to(self, place: Progress) -> None:
        """The next iteration starts here."""
        self._follow()
        self._move_to(place.epoch, place if place.position else None)

    def save(self, place: Progress | None = None) -> dict[str, Any]:
        self._follow()
        place = place or (self.received() if self.received else None)
        if place is None and (readers := self._derived_readers()):
            epoch, position, stream, _ = received_through(readers, self.written.label)
            place = Progress(self.prepared()[0], epoch, position, stream)
        if self._usage is not None:
            self._usage.is_saved = True
        return saved_state.save(place or self.place(), self.next_batch)

    def load(self, state: Any) -> None:
        progress, self.next_batch = saved_state.load(state, self.written)
        progress.plan = self.prepared()[0]
        self._ask(progress.epoch, progress, is_load=True)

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


class Positioned(Chainable):
    """The little that an adapter needs to know of a `Dataset`."""

    _cursor: Cursor


def _reshuffle_before(node: Node) -> Node | None:
    steps = random_steps_that_place_rows(node)
    known = (step for step in steps if step.row_mapping.by_epoch)
    return next(chain(known, (step for step in node.walk() if _hides_steps(step))), None)


def _hides_steps(node: Node) -> bool:
    return bool(node.inputs) and node.row_mapping.kind is Kind.UNKNOWN
