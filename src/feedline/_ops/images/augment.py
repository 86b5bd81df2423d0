"""`augment`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from feedline._core.chainable import D
from feedline._core.origin import here
from feedline._core.seeds import Purpose, Seed
from feedline._core.spec import Spec, reshaped
from feedline._ops.images.followers import with_followers_checked
from feedline._ops.images.parts import Parts, Place
from feedline._ops.images.scene import Scene, check_image
from feedline._ops.images.step import ImageStep
from feedline._ops.images.transform import Transform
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
    parts = Parts.of(field, mask, boxes, box_format, unchanged, "augment")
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
    node = Augment(self._plan, parts, transforms)
    if any(transform._random for transform in transforms):
        node = _RandomAugment(self._plan, parts, transforms, seed=drawn)
    return self._then(with_followers_checked(node).checked())


@dataclass(frozen=True, eq=False, repr=False)
class Augment(ImageStep):
    transforms: tuple[Transform, ...]

    name = "augment"

    def arguments(self) -> str:
        names = [type(transform).__name__ for transform in self.transforms]
        return ", ".join([str(self.parts), *names, *([str(self.seed)] if self.seed else [])])

    @property
    def fixes_size(self) -> bool:
        return any(transform._size for transform in self.transforms)

    @property
    def moves_pixels(self) -> bool:
        return any(transform._moves_pixels for transform in self.transforms)

    def row_specs(self, specs: list[Spec]) -> list[Spec]:
        image, pictures = specs[0], self.parts.masks.stop
        check_image(image.shape, image.dtype, str(image))
        for transform in self.transforms:
            image = transform._result(image)
        masks = [reshaped(mask, image.shape[:2] + mask.shape[2:]) for mask in specs[1:pictures]]
        return [image, *masks, *specs[pictures:]]

    def work(self, values: list[Any], rng: Any) -> list[Any]:
        scene = Scene.of(values, self.parts.box_format)
        for transform in self.transforms:
            scene = transform._apply(scene, rng)
        return scene.values(values, self.parts.box_format)


class _RandomAugment(Augment):
    purpose: ClassVar[Purpose] = Purpose.DRAWS
    decides_order: ClassVar[bool] = True
