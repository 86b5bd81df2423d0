"""Where a dataset stands: its next epoch, and what its caller has received.

A derived dataset counts its own epochs, from 0. Two rules tie it to those that it was made from:

1. It follows their `set_epoch` and `load_state_dict`, before it is built or after.
2. The state of a dataset that is read through a derived one is what that one has delivered.

Where a position has no counterpart in the other plan, either is a `StateError`.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, ref

from feedline._core.arguments import flag
from feedline._core.cached import cached_property
from feedline._core.chainable import Chainable
from feedline._core.node import Node, unit_of, walk
from feedline._core.origin import warn
from feedline._core.passes import optimised, pin_seeds, rewrite
from feedline._core.randomness import random_steps_that_place_rows
from feedline._core.row_mapping import Kind
from feedline._core.seeds import Seed
from feedline._core.world import require_same_world
from feedline._ops import resuming
from feedline._ops.splitting.cuts import refuse_traded_rows
from feedline._runtime import saved_state
from feedline._runtime.run import Progress, Skips, TinyEpochs
from feedline._runtime.saved_state import Link, Place, is_within_epoch
from feedline.errors import PlanError, StateError

_RESTARTS_BEFORE_WARNING = 3
_restarts: WeakKeyDictionary[Node, dict[tuple[str, ...], tuple[int, int]]] = WeakKeyDictionary()
"""For each source and chain of steps: the epoch that they last started at, and how often."""
_request_numbers = count(1)


@dataclass
class _Seek:
    """What `set_epoch` or `load_state_dict` asked of a dataset, and so of those derived from it."""

    number: int
    label: str
    is_load: bool
    epoch: int
    place: Place | None
    """A loaded position within that epoch, until the dataset itself goes on from it."""
    finished_by: str | None = None
    """The derived dataset that has read from `place` to the end of the epoch."""


@dataclass(eq=False)
class _Reader:
    """A derived dataset, as its ancestors know it. It keeps neither plan nor cursor alive."""

    label: str
    cursor: "ref[Cursor]"
    links: list[Link]
    last: Place

    @property
    def is_open(self) -> bool:
        cursor = self.cursor()
        return cursor is not None and cursor._open > 0

    def place(self) -> Place:
        cursor = self.cursor()
        progress = cursor and (cursor._trained() or cursor._delivered)
        return Place.of(progress) if progress else self.last


class Cursor:
    """The epoch and position of one dataset."""

    _latest_request: ClassVar[int] = 0
    """The number of the last request to any dataset, which saves looking for a new one."""

    def __init__(self, plan: Node) -> None:
        self.written = plan
        self.next_batch = 0
        self.skips = Skips()
        self.received: Callable[[], Progress | None] | None = None
        """Set by an adapter whose framework fetches ahead: where training stands, if not here."""
        self.parents: Sequence[Cursor] = ()
        self._next_epoch = self._moves = self._iterations = self._open = 0
        self._loaded: Progress | None = None
        self._delivered: Progress | None = None
        self._started: Progress | None = None
        self._prepared: tuple[list[int], Node, Node] | None = None
        self._request: _Seek | None = None
        self._inherited: tuple[_Seek, int | None] | None = None
        """An ancestor's request that the next iteration starts from, and the steps added since."""
        self._requests_seen = 0
        self._readers: dict[_Reader, int | None] = {}
        """The derived datasets that were iterated since this one moved, and the steps they add."""
        self._as_reader: _Reader | None = None
        self._tiny_epochs = TinyEpochs()

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps its place, and none of its ties to other datasets."""
        self._follow()
        untied = {"parents": (), "received": None, "_as_reader": None, "_open": 0}
        return {**vars(self), **untied, "_ancestors": [], "_readers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._request is not None:  # Its number may be from another process.
            self._request.number = Cursor._latest_request = next(_request_numbers)

    @property
    def next_epoch(self) -> int:
        self._follow()
        return self._next_epoch

    @property
    def moves(self) -> int:
        """Counts the changes of place other than deliveries, so that an adapter notices them."""
        self._follow()
        return self._moves

    @cached_property
    def _seeds(self) -> list[Seed]:
        return [node.seed for node in walk(self.written) if node.seed is not None]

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
        if (loaded := self._loaded or self._inherited_place(required=True)) is not None:
            return optimised(loaded.plan), replace(loaded, skips=Skips())
        pinned, runnable = self.prepared()
        return runnable, Progress(pinned, epoch)

    def iterate(self, finish: Callable[[Node], Node] | None = None) -> Generator[Any, None, None]:
        """The next epoch. An adapter's `finish` may convert the elements, but not move them."""
        plan, progress = self.upcoming()
        self._refuse_if_ranks_may_differ()
        if self._started is None:
            refuse_traded_rows(self.written)
        if self._iterations < 2:
            self._warn_if_restarted(progress.epoch)
        self._tell_ancestors(progress)
        inherited = self._inherited
        self._move_to(progress.epoch + 1, None, progress)
        self._iterations, self.skips = self._iterations + 1, progress.skips
        if self._request is not None:
            self._request.place = None
        try:
            self._open += 1
            finished = finish(plan) if finish else plan
            with closing(self._tiny_epochs.blocks_left(finished, progress)) as blocks:
                for block in blocks:
                    elements = block if plan.indexed else list(block)
                    # A stream's block is one element. From here to `yield` there is no call at
                    # which Python could raise KeyboardInterrupt, so its state moves with it.
                    progress.stream = progress.stream_after_block
                    for element in elements:
                        progress.position += 1
                        self._delivered = progress
                        yield element
            progress.exhausted = True
            if inherited is not None and not self._takes:
                inherited[0].finished_by = self.written.label
        finally:
            self._open, self._readers = self._open - 1, {}
            if self._delivered is not None:
                self.report(self._delivered)
            progress.skips.report()

    def set_epoch(self, epoch: int) -> None:
        keeps = self.next_epoch == epoch and not (self._request and self._request.finished_by)
        loaded = (self._loaded or self._inherited_place(required=False)) if keeps else None
        self._ask(epoch, loaded, is_load=False)

    def _ask(self, epoch: int, loaded: Progress | None, *, is_load: bool) -> None:
        self._move_to(epoch, loaded)
        number = next(_request_numbers)
        place = Place.of(loaded) if loaded and is_within_epoch(loaded) else None
        self._request = _Seek(number, self.written.label, is_load, epoch, place)
        self._requests_seen = Cursor._latest_request = number

    def _move_to(self, epoch: int, loaded: Progress | None, begun: Progress | None = None) -> None:
        self._next_epoch, self._loaded, self._inherited = epoch, loaded, None
        self._started = self._delivered = begun
        self._moves, self._readers = self._moves + 1, {}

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
        if self._as_reader is not None and not self._open:
            self._as_reader.last = Place.of(place)

    def go_to(self, place: Progress) -> None:
        """The next iteration starts here."""
        self._follow()
        is_loaded = place.epoch == self._next_epoch and is_within_epoch(place)
        self._move_to(place.epoch, place if place.position or is_loaded else None)

    def _trained(self) -> Progress | None:
        return None if self.received is None else self.received()

    def save(self, place: Progress | None = None) -> dict[str, Any]:
        self._follow()
        place = place or self._trained() or self._place_of_reader() or self.place()
        return saved_state.save(place, self.next_batch)

    def load(self, state: Any, strict: bool = True) -> None:
        strict = flag(strict, "strict", "load_state_dict")
        progress, self.next_batch = resuming.load(state, self.written, strict=strict)
        is_written = progress.plan is self.written
        progress.plan = self.prepared()[0] if is_written else rewrite(progress.plan, pin_seeds)
        self._ask(progress.epoch, progress, is_load=True)

    @cached_property
    def _ancestors(self) -> list[tuple["Cursor", int | None]]:
        """Each with the number of steps added since, if those are a simple chain."""
        found: dict[Cursor, int | None] = {}
        waiting: list[tuple[Cursor, int | None]] = [(self, 0)]
        while waiting:
            child, added = waiting.pop()
            for parent in child.parents:
                if parent not in found:
                    is_chain = child.written.inputs == (parent.written,)
                    found[parent] = added + 1 if is_chain and added is not None else None
                    waiting.append((parent, found[parent]))
        return list(found.items())

    @cached_property
    def _takes(self) -> list[int | None]:
        """The counts of the `take` steps in the plan. A `take(1)` only looks."""
        mappings = (node.row_mapping for node in walk(self.written))
        return [mapping.counted for mapping in mappings if mapping.keeps == "first"]

    # Rule 1.

    def _follow(self) -> None:
        """Takes up the latest request to an ancestor, unless it has seen that one."""
        seen, self._requests_seen = self._requests_seen, Cursor._latest_request
        if seen == self._requests_seen:
            return
        asked = [(c._request, added) for c, added in self._ancestors if c._request is not None]
        request, added = max(asked, key=lambda pair: pair[0].number, default=(None, None))
        if request is None or request.number <= seen:
            return
        if self._loaded is not None and (request.is_load or self._loaded.epoch == request.epoch):
            return  # The state that was loaded into this very dataset says more.
        if self._open:
            self._next_epoch = request.epoch
        else:
            self._move_to(request.epoch, None)
        self._inherited = request, added

    def _inherited_place(self, *, required: bool) -> Progress | None:
        """The position that was loaded into an ancestor, as one of this plan."""
        if self._inherited is None or (place := self._inherited[0].place) is None:
            return None
        request, added = self._inherited
        if request.finished_by is not None:
            cause = f"{request.finished_by} has already read the rest of epoch {request.epoch}"
        elif (converted := saved_state.place_after(place, self.prepared()[0], added)) is not None:
            return converted
        else:
            cause = f"the steps added since have no such position within epoch {request.epoch}"
        if not required or 1 in self._takes:  # A look may as well show the epoch's first element.
            return None
        raise StateError(
            f"{self.written.label} cannot go on from the state that was loaded into "
            f"{request.label}: {cause}.\n  Build the whole pipeline once, and save and load the "
            "dataset that you iterate. For a whole epoch, call set_epoch(epoch) on the new one."
        )

    # Rule 2.

    def _tell_ancestors(self, progress: Progress) -> None:
        if not self.parents or 1 in self._takes:
            return
        if (reader := self._as_reader) is None or is_within_epoch(progress) or reader.last.changed:
            links = saved_state.links(progress.plan)
            reader = _Reader(self.written.label, ref(self), links, Place.of(progress))
        self._as_reader = reader
        for ancestor, added in self._ancestors:
            if added is not None:
                ancestor._follow()  # Now, since following forgets the readers.
            if reader in ancestor._readers:
                continue
            others = [pair for pair in ancestor._readers.items() if pair[0].label != reader.label]
            # Of those that have ended, one is enough to show that there were several.
            kept = [pair for pair in others if pair[0].is_open or pair is others[-1]]
            ancestor._readers = dict([*kept, (reader, added)])

    def _place_of_reader(self) -> Progress | None:
        """None for a dataset that is iterated itself: what is derived from it are side readings."""
        if self._open or self.next_batch:
            return None
        running = [reader for reader in self._readers if reader.is_open]
        readers = running or ([] if self._started else list(self._readers))
        if not readers:
            return None
        reader, added = readers[0], self._readers[readers[0]]
        is_sole = len(readers) == 1 and (reader.is_open or not self._iterations)
        if not is_sole or added is None or added > len(reader.links):
            raise StateError(
                f"state_dict() cannot tell where {self.written.label} stands: it has been read "
                f"through {' and '.join(other.label for other in readers)}.\n  Call it on the "
                "dataset that you iterate. For the start of an epoch, call set_epoch(epoch) first."
            )
        place = saved_state.place_before(reader.place(), reader.links[:added])
        if place.exhausted:
            return Progress(self.prepared()[0], place.epoch + 1)
        plan = place.changed or self.prepared()[0]
        return Progress(plan, place.epoch, place.position, place.stream)

    def _refuse_if_ranks_may_differ(self) -> None:
        if (world := self.written.world) is not None:
            sharer = next(node for node in walk(self.written) if node.world is not None)
            require_same_world(world, f"{sharer.name} at {sharer.origin}")
        last = self._started
        if last is None or last.exhausted or last.position == self.written.length:
            return
        for node in walk(self.written):
            if node.row_mapping.splits_among_ranks and (cause := _reshuffle_before(node)):
                raise PlanError(
                    f"Epoch {last.epoch} was left after {last.position:,} {unit_of(self.written)}, "
                    f"and {node.label} follows {cause.label}, which may change every epoch.\n"
                    "  If only this rank left it, the ranks would now be in different epochs "
                    "and share rows.\n"
                    "  To look at a batch, use ds.peek(). To go on, call ds.set_epoch(epoch) on "
                    "every rank."
                )

    def _warn_if_restarted(self, epoch: int) -> None:
        """Of a loop that builds a dataset anew each time, and reads the same one epoch of it."""
        steps = list(walk(self.written))
        node = next((s for s in steps if s.seed is not None and s.row_mapping.by_epoch), None)
        if node is None or self._request is not None or 1 in self._takes:
            return
        # Counted on the source, since the loop may build the random step anew each time.
        starts, key = _restarts.setdefault(steps[0], {}), tuple(step.label for step in steps)
        earlier, times = starts.pop(key, (epoch, 0))
        repeats = any(s.row_mapping.repeats_passes and s.settings()["count"] for s in steps)
        if self._iterations or repeats:  # It serves several epochs, as a trial of a sweep does.
            return
        times = times + 1 if earlier == epoch else 1
        starts[key] = epoch, times
        if times == _RESTARTS_BEFORE_WARNING:
            warn(
                f"{node.label} has started at epoch {epoch} {times} times, with the same result "
                f"each time: {self.written.label} makes a new dataset whenever that line runs.\n"
                "  Build the dataset once, before the loop over epochs, or call set_epoch(epoch) "
                "in that loop."
            )


class Positioned(Chainable):
    """The little that an adapter needs to know of a `Dataset`."""

    _cursor: Cursor


def _reshuffle_before(node: Node) -> Node | None:
    known = (step for step in random_steps_that_place_rows(node) if step.row_mapping.by_epoch)
    hiding = (step for step in walk(node) if step.inputs and step.row_mapping.kind is Kind.UNKNOWN)
    return next(chain(known, hiding), None)
