"""Finds masks and boxes that one image step names, and another would leave behind."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from feedline._core.node import Node
from feedline._core.structure import Path, field_name
from feedline._ops.encoding.supervised import Supervised
from feedline._ops.images.parts import Parts
from feedline._ops.images.step import ImageStep
from feedline.errors import PlanError

Step = TypeVar("Step", bound=ImageStep)


def with_followers_checked(step: Step) -> Step:
    """The step, ready to refuse elements that still hold a mask or boxes which it does not move.

    Whether they do is not known here, for a user's function may have dropped the field.
    """
    ours, unnamed = step.parts, {}
    for earlier, theirs, is_direct in _earlier_steps(step):
        for place, argument in theirs.followers.items():
            if step.moves_pixels and not ours.names(place):
                unnamed[place] = (
                    f"moves the image's pixels, but not {field_name(place)}, which "
                    f"{earlier.label} names in {argument}=.\n  Name it in {argument}= here too, or "
                    "in unchanged= if it must stay as it is."
                )
        for place, argument in ours.followers.items():
            left_behind = earlier.displaces(argument, ours.box_format) and not theirs.names(place)
            # Elsewhere the field may have been made, or put right, in between.
            if left_behind and is_direct:
                raise PlanError(
                    f"{step.label} takes {field_name(place)} to match the image, but "
                    f"{earlier.label} has moved the pixels without it.\n  Name it there too: in "
                    f"{argument}=, or in unchanged= if it fits that step's result already."
                )
    return replace(step, parts=replace(ours, unnamed=tuple(unnamed.items())))


def _earlier_steps(step: ImageStep) -> Iterator[tuple[ImageStep, Parts, bool]]:
    """Each on the same image, its parts where they are now, and if no function or join follows."""
    waiting: list[tuple[Node, tuple[Supervised, ...], bool]] = [(step.input, (), True)]
    seen: set[Node] = set()
    while waiting:
        node, supervised, is_direct = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        if isinstance(node, Supervised):
            supervised = (node, *supervised)
        is_direct = is_direct and len(node.inputs) == 1 and not node.calls_user_code
        waiting += [(earlier, supervised, is_direct) for earlier in node.inputs]
        if isinstance(node, ImageStep):
            parts = node.parts
            for later in supervised:
                places = tuple(_after(later, place, parts) for place in parts.places)
                unchanged = tuple(_after(later, place, parts) for place in parts.unchanged)
                parts = replace(parts, places=places, unchanged=unchanged)
            if parts.places[0] == step.parts.places[0]:
                yield node, parts, is_direct


def _after(step: Supervised, place: Path, parts: Parts) -> Path:
    """Where `as_supervised` puts a field. One that it drops gets a place that no element has."""
    if place[:1] == (step.target,):
        return (1, *place[1:])
    is_x = place == parts.places[0] if step.features is None else place[:1] == (step.features,)
    return (0, *place[1:]) if is_x else (2, *place)
