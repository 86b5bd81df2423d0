"""What datasets know of those that they were derived from, and of those derived from them.

A dataset holds its parents. What it keeps of a derived dataset holds neither its plan nor its
cursor, so that one is freed as soon as the program drops it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count
from typing import Any

from feedline._runtime.conversion import Link, Place, before
from feedline._runtime.run import Progress
from feedline.errors import StateError

_MOST_SITES = 64

now = count(1).__next__
"""Orders events: each call gives a higher number."""


@dataclass
class Request:
    """What `set_epoch` or `load_state_dict` asked of a dataset, and so of those derived from it."""

    label: str
    epoch: int
    place: Place | None
    """A loaded position within that epoch."""
    is_load: bool
    time: int = field(default_factory=now)
    resumed: tuple[Progress, int] | None = None
    """The iteration that went on from `place`, and its own position at the start."""

    @property
    def is_used_up(self) -> bool:
        """Whether the rest of the loaded epoch has been read, for more than a look."""
        if self.resumed is None:
            return False
        progress, start = self.resumed
        return progress.exhausted or progress.position > start + 1


class Weight(IntEnum):
    """How likely an iteration is to be the loop that a checkpoint is about."""

    LOOK = 0
    TAKE = 1
    WHOLE = 2
    OPEN = 3


@dataclass
class Usage:
    """How a dataset has been iterated."""

    label: str
    cursor: Callable[[], Any]
    """A weak reference."""
    built: int
    length: int | None
    links: Sequence[Link] = ()
    began: int = 0
    began_before: int = 0
    """When the iteration before the latest began, of this dataset or of one built alike."""
    first_epoch: int = 0
    start: int = 0
    last: Place = field(default_factory=lambda: Place(0, 0, None, False))
    current: Callable[[], Progress] | None = None
    """Set while an iteration is open."""
    request_time: int = 0
    is_counted: bool = False
    """Whether the program asked for its epoch before iterating it, to count from there."""
    is_saved: bool = False
    replays: int = 0
    """How many datasets built alike have given the same one epoch before it."""

    @property
    def place(self) -> Place:
        return self.last if self.current is None else Place.of(self.current())

    @property
    def received(self) -> Place:
        """As `place`, less what a framework has fetched ahead."""
        cursor = self.cursor()
        trained = cursor.received() if cursor is not None and cursor.received else None
        return self.place if trained is None else Place.of(trained)

    @property
    def is_finished(self) -> bool:
        place = self.place
        return place.exhausted or place.position == self.length or place[:2] == self._following

    @property
    def _following(self) -> tuple[int, int]:
        return self.first_epoch + 1, 0

    @property
    def is_look(self) -> bool:
        return not self.is_finished and self.place.position <= self.start + 1

    @property
    def was_one_epoch(self) -> bool:
        place = self.place
        return not self.is_look and (
            place.epoch == self.first_epoch or place[:2] == self._following
        )

    @property
    def weight(self) -> Weight:
        if self.current is not None:
            return Weight.OPEN
        if self.is_look:
            return Weight.LOOK
        return Weight.TAKE if any(link.is_take for link in self.links) else Weight.WHOLE


@dataclass
class Site:
    """A step as one place in the program adds it. Each time that place runs, it builds alike."""

    key: int = 0
    functions: list[Any] | None = None
    latest: Usage | None = None
    _next: dict[tuple[int, str], Site] = field(default_factory=dict)

    def followed_by(self, key: int, call: str) -> Site:
        site = self._next[key, call] = self._next.pop((key, call), None) or Site(key)
        if len(self._next) > _MOST_SITES:
            self._next = dict(list(self._next.items())[1:])
        return site


Reader = tuple[Usage, int | None]
"""A derived dataset, and how many steps it adds, if they are a simple chain."""


def received_through(readers: Sequence[Reader], label: str) -> Place:
    """Where a dataset stands whose elements went to these datasets that were derived from it."""
    places = []
    for usage, added in readers:
        if added is None or added > len(usage.links):
            raise _no_position(label, f"{usage.label} instead, whose position says too little")
        place = before(usage.received, usage.links[:added])
        places.append(Place(place.epoch + 1, 0, None, False) if place.exhausted else place)
    if len({place[:2] for place in places}) > 1:
        both = " and ".join(usage.label for usage, _ in readers)
        raise _no_position(label, f"{both} instead, which stand at different places")
    return places[0]


def _no_position(label: str, cause: str) -> StateError:
    return StateError(
        f"state_dict() cannot tell where {label} stands: the program iterates {cause}.\n"
        "  Save and load the dataset that you iterate. For a state at the start of an epoch, call "
        "set_epoch(epoch) first."
    )
