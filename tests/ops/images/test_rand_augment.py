"""`RandAugment` against Pillow, which torchvision calls; `RandomErasing`; `ChannelsFirst`."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import feedline as fl
from feedline import image as im
from feedline._ops.images.geometry import AnnotatedImage
from feedline._ops.images.transforms import OPERATIONS
from tests.checks.asking import only

PIXELS = np.random.default_rng(0).integers(30, 200, (61, 83, 3), np.uint8)


def with_pillow(image, name, s):
    def moved(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix)

    if hasattr(ImageEnhance, name):
        return getattr(ImageEnhance, name)(image).enhance(1 + 0.9 * s)
    return {
        "Identity": lambda: image,
        "ShearX": lambda: moved(1, 0.3 * s, 0, 0, 1, 0),
        "ShearY": lambda: moved(1, 0, 0, 0.3 * s, 1, 0),
        "TranslateX": lambda: moved(1, 0, -int(150 / 331 * image.width * s), 0, 1, 0),
        "TranslateY": lambda: moved(1, 0, 0, 0, 1, -int(150 / 331 * image.height * s)),
        "Rotate": lambda: image.rotate(30 * s),
        "Posterize": lambda: ImageOps.posterize(image, 8 - round(4 * abs(s))),
        "Solarize": lambda: ImageOps.solarize(image, 255 - 255 * abs(s)),
        "AutoContrast": lambda: ImageOps.autocontrast(image),
        "Equalize": lambda: ImageOps.equalize(image),
    }[name]()


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_agrees_with_pillow(name):
    for pixels in (PIXELS, PIXELS[..., 0].copy(), np.full((9, 9, 3), 7, np.uint8)):
        for strength in (0, 0.3, -0.3, 0.7, -1):
            got = im.RandAugment()._operate(AnnotatedImage.of([pixels], ""), name, strength).pixels
            wanted = np.array(with_pillow(Image.fromarray(pixels), name, strength), int)
            assert (abs(got - wanted) > 2).mean() < 0.005


def test_every_operation_is_drawn_with_both_signs():
    transform, rng = im.RandAugment(1), np.random.default_rng(0)
    assert len({transform(PIXELS, rng).tobytes() for _ in range(400)}) == 5 + 2 * 9


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 5, 1), (5, 2), (1, 7, 3)])
def test_tiny_and_grey_images_keep_their_shape(shape):
    image, rng = PIXELS.ravel()[: np.prod(shape)].reshape(shape)[::-1], np.random.default_rng(0)
    assert im.RandAugment(100, 30)(image, rng).shape == shape


def test_masks_and_boxes_stay_on_their_object():
    mask = np.zeros((200, 60, 80), np.uint8)
    mask[:, 20:36, 30:55] = 1
    boxes = np.tile(np.float32([[30, 20, 55, 36]]), (200, 1, 1))
    rows = fl.from_arrays(
        {"image": 100 * mask[..., None].repeat(3, 3), "mask": mask, "boxes": boxes}
    )
    named = {"mask": "mask", "boxes": "boxes", "box_format": "xyxy"}
    ds = rows.augment("image", im.ChannelsFirst(), im.RandAugment(1, 15), seed=0, **named)
    assert ds.element_spec["mask"].shape == (60, 80)
    for row in ds:
        shown, (ys, xs) = row["image"][0], row["mask"].nonzero()
        assert ((shown > int(shown.max()) / 2 + int(shown.min()) / 2) != row["mask"]).sum() <= 2
        assert np.allclose(row["boxes"], [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.5)
    assert len(np.unique(ds.to_numpy()["boxes"], axis=0)) == 11


def test_erasing_covers_one_rectangle_and_leaves_the_rest():
    rng, shares = np.random.default_rng(0), []
    for _ in range(300):
        image, mask = im.RandomErasing()(PIXELS, rng, mask=PIXELS[..., 0])
        ys, xs = (image != PIXELS).any(axis=2).nonzero()
        assert (mask == PIXELS[..., 0]).all()
        if len(ys):
            assert not image[ys.min() : ys.max() + 1, xs.min() : xs.max() + 1].any()
            shares.append(len(ys) / mask.size)
    assert 120 < len(shares) < 180
    assert 0.018 < min(shares) < 0.04 < 0.3 < max(shares) < 0.34
    noise = im.RandomErasing(probability=1, scale=(0.3, 0.3), fill="random")
    floats, levels = (noise(np.zeros((80, 80, 3), dtype), rng) for dtype in ("float32", "uint8"))
    assert (floats[floats != 0].std(), levels.max()) == (pytest.approx(1, abs=0.05), 255)


@pytest.mark.parametrize("shape", [(8, 6, 3), (8, 4, 3), (8, 6)])
def test_channels_first_may_stand_anywhere(shape):
    rows = fl.from_arrays(PIXELS.ravel()[: 5 * np.prod(shape)].reshape(5, *shape))
    others = im.RandomFlip(), im.Normalize(), im.RandomErasing()
    wanted = rows.augment(None, *others, seed=0).to_numpy().reshape(5, *shape[:2], -1)
    for place in range(4):
        ds = rows.augment(None, *others[:place], im.ChannelsFirst(), *others[place:], seed=0)
        assert ds.element_spec.shape == (wanted.shape[3], *shape[:2])
        assert np.array_equal(ds.batch(2).to_numpy(), wanted.transpose(0, 3, 1, 2))
        assert ds.peek().flags.c_contiguous


def test_a_later_step_does_not_misread_channels_first():
    first = fl.from_arrays({"image": PIXELS[None, :, :4]}).augment("image", im.ChannelsFirst())
    with pytest.raises(fl.PlanError, match="Move ChannelsFirst to the last augment"):
        first.batch(1).augment("image", im.RandomFlip())
    with pytest.raises(fl.DataError, match="ChannelsFirst comes last"):
        im.CenterCrop(2)(im.ChannelsFirst()(PIXELS))
    with pytest.raises(fl.PlanError, match="twice"):
        fl.from_arrays(PIXELS[None]).augment(None, im.ChannelsFirst(), im.ChannelsFirst())
    with pytest.raises(fl.PlanError, match="comes last"):
        fl.from_arrays(PIXELS[None]).augment(None, im.Normalize(), im.RandAugment())


def test_check_only_warns_of_validation_at_another_size():
    rows = fl.from_arrays(PIXELS.reshape(-1, 3)[:5000].reshape(50, 10, 10, 3), np.arange(50) % 2)
    parts = (
        part.shuffle(seed=0)
        .augment(0, im.Resize(size), im.Normalize(), im.ChannelsFirst())
        .batch(5)
        for part, size in zip(rows.split(validation=0.2), (8, 12), strict=True)
    )
    assert "size 12 on axis 2" in only("shape-mismatch", "warning", *parts)
