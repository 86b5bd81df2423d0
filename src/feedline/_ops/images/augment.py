"""`augment`, and the base that it shares with `decode_image`, so that masks and boxes follow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from feedline._core.chainable import D
from feedline._core.node import Node, walk
from feedline._core.origin import here
from feedline._core.seeds import Seed
from feedline._core.spec import Spec, reshaped, spec_of
from feedline._core.structure import Path, field_name, fields
from feedline._ops.encoding.supervised import Supervised
from feedline._ops.field_step import FieldStep
from feedline._ops.images.geometry import check_image, checked_format
from feedline._ops.images.transforms import Transform, transformed
from feedline._ops.named_fields import NamedFields, Place, checked_place, resolved
from feedline.errors import PlanError


@dataclass(frozen=True)
class ImageFields(NamedFields):
    """The places of an image, then of its masks, then of its boxes if there is a `box_format`."""

    box_format: str
    unchanged: tuple[Path, ...] = field(default=(), compare=False)
    """Masks and boxes that the user leaves as they are."""
    unnamed: tuple[tuple[Path, str], ...] = field(default=(), metadata={"affects_results": False})
    """Places that an element must not have, each with the reason."""
    movable: tuple[tuple[Path, Path, str, str], ...] = field(
        default=(), metadata={"affects_results": False}
    )
    """What a function may have put elsewhere: an image, its follower, its argument, and a step."""

    @classmethod
    def of(
        cls, image: Any, mask: Any, boxes: Any, box_format: Any, unchanged: Any, step: str
    ) -> ImageFields:
        moved = [image, *_listed(mask), *([] if boxes is None else [boxes])]
        places = tuple(checked_place(p, step, "an image") for p in moved + _listed(unchanged))
        box_format = checked_format(box_format, boxes is not None, step)
        return cls(places[: len(moved)], box_format, places[len(moved) :])

    @property
    def resized(self) -> int:
        return len(self.places) - bool(self.box_format)

    @property
    def masks(self) -> range:
        """Their positions in `places`."""
        return range(1, self.resized)

    @property
    def followers(self) -> dict[Path, str]:
        """The places of the masks and the boxes, each with the argument that names it."""
        later = enumerate(self.places[1:], 1)
        return {place: "mask" if number in self.masks else "boxes" for number, place in later}

    def names(self, place: Path) -> bool:
        return place in self.places or place in self.unchanged

    def paths(self, holder: Any, step: str) -> list[Path]:
        paths = super().paths(holder, step)
        for place, reason in self.unnamed:
            if _found(place, holder) not in (None, *paths):
                raise PlanError(f"{step} {reason}")
        for image, place, argument, earlier in self.movable:
            if None in (_found(image, holder), _found(place, holder)) or place == paths[0]:
                named = {*paths, *(_found(other, holder) for other in self.unchanged)}
                if (path := _lookalike(holder, paths[0], named, argument)) is not None:
                    raise PlanError(
                        f"{step} moves the image's pixels, but not {field_name(path)}, which looks "
                        f"like the {argument} of {earlier}.\n  Name it in {argument}= here too, "
                        "or in unchanged= if it must stay as it is."
                    )
        return paths


def _found(place: Path, holder: Any) -> Path | None:
    try:
        return resolved(place, holder, "")
    except PlanError:
        return None


def _lookalike(holder: Any, place: Path, named: set[Path | None], argument: str) -> Path | None:
    """An unnamed field with the shape of a mask or of boxes, unless it may be another image's."""
    specs = {p: leaf if isinstance(leaf, Spec) else spec_of(leaf) for p, leaf in fields(holder)}
    image, found = specs[place], None
    is_encoded = image.dtype == object
    has_channels = len(image.shape) > 2 and image.shape[-1] in (1, 2, 3, 4)
    batch_axes = len(image.shape) - (0 if is_encoded else 2 + has_channels)
    size, is_colour = image.shape[batch_axes:][:2], has_channels and image.shape[-1] in (3, 4)
    for path in (path for path in specs if path not in named):
        spec, shape = specs[path], specs[path].shape[batch_axes:]
        if is_colour and spec.shape == image.shape and spec.dtype in (image.dtype, "uint8"):
            return None
        is_mask = spec.holds is bytes if is_encoded else size in (shape[:2], shape[1:])
        if is_mask if argument == "mask" else shape[1:] in ((4,), (5,)):
            found = found or path
    return found


@runtime_checkable
class Annotates(Protocol):
    """A source or a step that may know of an image, and of masks or boxes beside it."""

    def image_fields(self) -> ImageFields | None: ...


def _listed(places: Any) -> list[Any]:
    return places if isinstance(places, list) else [] if places is None else [places]


@dataclass(frozen=True, eq=False, repr=False)
class ImageStep(FieldStep):
    """A step whose values are an image, its masks and its boxes."""

    fields: ImageFields

    def image_fields(self) -> ImageFields:
        return self.fields

    @property
    def moves_pixels(self) -> bool:
        return self.fixes_size

    @property
    def moves_channels(self) -> bool:
        return False

    def displaces(self, argument: str, box_format: str) -> bool:
        """Whether a "mask" or "boxes" that it is not given are sure to be wrong afterwards."""
        return self.moves_pixels


def augment(
    self: D,
    field: Place,
    *transforms: Transform,
    seed: int | None = None,
    mask: Place | list[Place] = None,
    boxes: Place = None,
    box_format: str | None = None,
    unchanged: Place | list[Place] = None,
) -> D:
    """Applies transforms from `fl.image` to a field's images, in order. It uses all cores.

    Every image draws afresh in every epoch, also after `batch`. `mask` names one field or a
    list of them, and `boxes` a field in `box_format`: they follow their image. Those that the
    source or another step names must be named wherever pixels move, or be listed in `unchanged`.
    `field` is None where the element is the image itself.

    >>> images = fl.from_arrays({"image": np.zeros((5, 32, 32, 3), np.uint8)})
    >>> images.augment("image", fl.image.RandomCrop(24), fl.image.Normalize()).element_spec
    {'image': Spec((24, 24, 3), 'float32')}
    """
    fields = ImageFields.of(field, mask, boxes, box_format, unchanged, "augment")
    drawn = Seed.of(seed, "augment")
    if not transforms:
        raise PlanError(f"{here('augment')} needs a transform, such as fl.image.RandomFlip().")
    for transform in transforms:
        if not isinstance(transform, Transform):
            advice = "For a function of your own or of another library, use random_map."
            if isinstance(transform, (list, tuple)):
                advice = "Spread a list: augment(field, *transforms)."
            elif isinstance(transform, type) and issubclass(transform, Transform):
                advice = f"Call it: fl.image.{transform.__name__}(...)."
            raise PlanError(
                f"{here('augment')} needs transforms from fl.image, not {repr(transform)[:80]}.\n"
                f"  {advice}"
            )
    # All other transforms take the channels last.
    transforms = tuple(sorted(transforms, key=lambda transform: transform._moves_channels))
    if sum(transform._moves_channels for transform in transforms) > 1:
        raise PlanError(f"{here('augment')} has ChannelsFirst twice.")
    draws = any(transform._random for transform in transforms)
    node = Augment(self._plan, fields, transforms, seed=drawn if draws else None)
    return self._then(with_followers_checked(node).checked())


@dataclass(frozen=True, eq=False, repr=False)
class Augment(ImageStep):
    """Applies transforms. With a seed, it has a generator for each image and epoch."""

    transforms: tuple[Transform, ...]

    name = "augment"
    keeps_sizes_alike = True

    def arguments(self) -> str:
        names = [type(transform).__name__ for transform in self.transforms]
        return ", ".join([str(self.fields), *names, *([str(self.seed)] if self.seed else [])])

    @property
    def fixes_size(self) -> bool:
        return any(transform._size for transform in self.transforms)

    @property
    def moves_pixels(self) -> bool:
        return any(transform._moves_pixels for transform in self.transforms)

    @property
    def moves_channels(self) -> bool:
        return self.transforms[-1]._moves_channels

    def row_specs(self, specs: list[Spec]) -> list[Spec]:
        image, pictures = specs[0], self.fields.resized
        check_image(image.shape, image.dtype, str(image))
        for transform in self.transforms:
            image = transform._result(image)
        size = image.shape[1:] if self.moves_channels else image.shape[:2]
        masks = [reshaped(mask, size + mask.shape[2:]) for mask in specs[1:pictures]]
        return [image, *masks, *specs[pictures:]]

    def compute(self, values: list[Any], rng: Any) -> list[Any]:
        return transformed(self.transforms, values, self.fields.box_format, rng)


def with_followers_checked(step: ImageStep) -> ImageStep:
    """The step, ready to refuse elements that still hold a mask or boxes which it does not move.

    Whether they do is not known here, for a user's function may have dropped the field.
    """
    ours, unnamed, movable = step.fields, {}, []
    follows_function = any(node.calls_user_code for node in walk(step.input) if node.inputs)
    for earlier, theirs, is_direct in _earlier_steps(step):
        image, is_source = theirs.places[0], not earlier.inputs
        for place, argument in theirs.followers.items() if follows_function else ():
            lacks = (
                len(ours.masks) < len(theirs.masks) if argument == "mask" else not ours.box_format
            )
            if lacks and not is_direct and step.displaces(argument, theirs.box_format):
                movable.append((image, place, argument, earlier.label))
        if image != ours.places[0]:
            is_mask = is_source and theirs.followers.get(ours.places[0]) == "mask"
            if is_mask and step.moves_pixels and not (ours.unchanged or ours.names(image)):
                raise PlanError(
                    f"{step.label} treats the masks of {earlier.label} as images of their own, "
                    "which blends their classes or parts them from their images.\n  Name them in "
                    "mask= of the images' step. If you mean it, list the images in unchanged=."
                )
            continue
        if is_direct:
            _check_continues(step, earlier, theirs)
        for place, argument in theirs.followers.items():
            if step.displaces(argument, theirs.box_format) and not ours.names(place):
                origin = f"gives as its {argument}" if is_source else f"names in {argument}="
                unnamed[place] = (
                    f"moves the image's pixels, but not {field_name(place)}, which "
                    f"{earlier.label} {origin}.\n  Name it in {argument}= here too, or "
                    "in unchanged= if it must stay as it is."
                )
    guarded = replace(ours, unnamed=tuple(unnamed.items()), movable=tuple(movable))
    return replace(step, fields=guarded)


def _check_continues(step: ImageStep, earlier: Node, theirs: ImageFields) -> None:
    """For two steps on one image, between which nothing can have made or mended a field."""
    ours = step.fields
    formats = {ours.box_format, theirs.box_format} - {""}
    if len(formats) > 1 and ours.places[-1] == theirs.places[-1]:
        raise PlanError(
            f"{step.label} has box_format={ours.box_format!r}, but the boxes of {earlier.label} "
            f"are {theirs.box_format!r}.\n  Pass that, or convert them in a map."
        )
    if not isinstance(earlier, ImageStep):
        return
    if earlier.moves_channels:
        raise PlanError(
            f"{step.label} needs channels last, but {earlier.label} has put them first.\n"
            "  Move ChannelsFirst to the last augment."
        )
    for place, argument in ours.followers.items():
        if earlier.displaces(argument, ours.box_format) and not theirs.names(place):
            raise PlanError(
                f"{step.label} takes {field_name(place)} to match the image, but "
                f"{earlier.label} has moved the pixels without it.\n  Name it there too: in "
                f"{argument}=, or in unchanged= if it fits that step's result already."
            )


def _earlier_steps(step: ImageStep) -> Iterator[tuple[Node, ImageFields, bool]]:
    """Each that has images, its fields where they are now, and if no function or join follows."""
    waiting: list[tuple[Node, tuple[Supervised, ...], bool]] = [(step.input, (), True)]
    seen: set[Node] = set()
    while waiting:
        node, supervised, is_direct = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        if isinstance(node, Supervised):
            supervised = (node, *supervised)
        is_direct = is_direct and len(node.inputs) <= 1 and not node.calls_user_code
        waiting += [(earlier, supervised, is_direct) for earlier in node.inputs]
        fields = node.image_fields() if isinstance(node, Annotates) else None
        if fields is not None:
            for later in supervised:
                places = tuple(_after(later, place, fields) for place in fields.places)
                unchanged = tuple(_after(later, place, fields) for place in fields.unchanged)
                fields = replace(fields, places=places, unchanged=unchanged)
            yield node, fields, is_direct


def _after(step: Supervised, place: Path, fields: ImageFields) -> Path:
    """Where `as_supervised` puts a field. One that it drops gets a place that no element has."""
    if place[:1] == (step.target,):
        return (1, *place[1:])
    is_x = place == fields.places[0] if step.features is None else place[:1] == (step.features,)
    return (0, *place[1:]) if is_x else (2, *place)
