"""`augment`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from feedline._core.chainable import D
from feedline._core.origin import here
from feedline._core.seeds import Purpose, Seed
from feedline._core.spec import Spec, reshaped
from feedline._ops.images.annotations import AnnotatedImage, check_image
from feedline._ops.images.step import ImageFields, ImageStep, with_followers_checked
from feedline._ops.images.transforms import Transform
from feedline._ops.named_fields import Place
from feedline.errors import PlanError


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
    list of them, and `boxes` a field in `box_format`: they follow their image. Those that another
    step names must be named wherever pixels move, or be listed in `unchanged`. `field` is None
    where the element is the image itself.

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
    node = Augment(self._plan, fields, transforms)
    if any(transform._random for transform in transforms):
        node = _RandomAugment(self._plan, fields, transforms, seed=drawn)
    return self._then(with_followers_checked(node).checked())


@dataclass(frozen=True, eq=False, repr=False)
class Augment(ImageStep):
    """Applies transforms, none of which draws at random."""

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
        annotated = AnnotatedImage.of(values, self.fields.box_format)
        for transform in self.transforms:
            annotated = transform._apply(annotated, rng)
        return annotated.values(values, self.fields.box_format)


class _RandomAugment(Augment):
    """Applies transforms, with a generator for each image and epoch."""

    purpose: ClassVar[Purpose] = Purpose.DRAWS
    decides_order: ClassVar[bool] = True
