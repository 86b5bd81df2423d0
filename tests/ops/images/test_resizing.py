import cv2
import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline import image as im
from feedline._kernels import backend
from feedline._kernels.resample import resample
from tests.ops.images.pictures import decoded, distance, encoded, noise, smooth


def sharp(height, width, channels=3, seed=0):
    """Black and white noise, on which rounding errors and overflows are largest."""
    return np.random.default_rng(seed).integers(0, 2, (height, width, channels), np.uint8) * 255


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_the_twin_gives_the_same_pixels(channels, monkeypatch):
    if not fl.has_native():
        pytest.skip("only the twin is present")
    rng, cases = np.random.default_rng(channels), []
    for number in range(150):
        height, width, *size = rng.integers(1, (6, 50, 150)[number % 3], 4).tolist()
        image = sharp(height + 2, width + 2, channels, number)[1:-1, 1:-1]
        # Crops, mirrored rows, and pixels that are not side by side.
        image = (image, image[::-1], image[:, ::-1], np.asfortranarray(image))[number % 4]
        steps = im.Resize(size), im.RandomFlip(direction="both")
        cases.append((image, steps))

    def results():
        rows = (fl.from_arrays(image[None]).augment(None, *steps, seed=0) for image, steps in cases)
        return [ds.peek() for ds in rows] + [steps[0](image) for image, steps in cases]

    native = results()
    monkeypatch.setattr(backend, "native", None)
    for ours, twins in zip(native, results(), strict=True):
        np.testing.assert_array_equal(ours, twins, strict=True)


@pytest.mark.parametrize("start", [-1, 3, 2**31 - 3])
@pytest.mark.parametrize("twin", [False, True])
def test_a_tap_outside_the_image_is_refused(start, twin, monkeypatch):
    if twin:
        monkeypatch.setattr(backend, "native", None)
    inside, outside = (np.int32([[first, 128, 128]]) for first in (2, start))
    for rows, columns in ((inside, outside), (outside, inside)):
        with pytest.raises(IndexError, match="outside the image"):
            resample(noise(4, 4), rows, columns, np.empty((1, 1, 3), np.uint8))


@pytest.mark.parametrize("size", [(224, 192), (128, 129), (256, 300), (700, 77), (16, 17)])
def test_it_is_pillows_bilinear(size):
    image = sharp(256, 256)
    reference = Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR)
    assert np.abs(im.Resize(size)(image) - np.asarray(reference, int)).max() <= 3


@pytest.mark.parametrize("size", [(1, 1), (2, 40), (3, 500)])
def test_shrinking_far_takes_in_every_pixel(size):
    image = noise(30, 9000)
    image[:, ::7] = 255
    reference = Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR)
    assert distance(im.Resize(size)(image), reference) < 1
    for level in (0, 1, 254, 255):
        assert (im.Resize(size)(np.full_like(image, level)) == level).all()


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize("size", [200, 100, 30])
def test_deeper_images_do_not_alias(dtype, size):
    stripes = np.tile(127.5 + 127 * np.cos(2 * np.pi * np.arange(512) / 2.2), (512, 1))
    assert im.Resize(size)(stripes.astype(dtype))[:, 2:-2].std() < 13
    picture = smooth(300, 300)
    assert distance(im.Resize(size)(picture.astype(dtype)), im.Resize(size)(picture)) < 1


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
@pytest.mark.parametrize(
    "last",
    [
        im.RandomCrop(20),
        im.RandomCrop(4, padding=60),
        im.RandomResizedCrop(25),
        im.RandomRotation(30),
        im.Normalize(),
    ],
    ids=repr,
)
def test_one_pass_gives_what_each_step_in_turn_would(format, fit, last):
    steps = im.RandomFlip(direction="both"), im.CenterCrop((35, 41)), last
    images = fl.from_arrays([encoded(noise(101, 150), format)] * 8)
    images = images.decode_image(size=(40, 45), fit=fit)

    def in_turn(image, rng):
        for step in steps:
            image = step(image, rng)
        return image

    at_once = images.augment(None, *steps, seed=1).to_numpy()
    np.testing.assert_array_equal(at_once, images.random_map(in_turn, seed=1).to_numpy())


@pytest.mark.parametrize("transform", [im.Resize(9), im.CenterCrop(9), im.CenterCrop((4, 9))])
def test_a_call_returns_arrays_of_their_own(transform):
    image, mask = noise(9, 9), noise(9, 9)[..., 0].copy()
    for new, old in zip(transform(image, mask=mask), (image, mask), strict=True):
        assert not np.shares_memory(new, old)


@pytest.mark.parametrize("factor", [0x111111, 0x211111, 0x121111, 0x221111, 0x411111])
def test_each_subsampling_of_the_colours(factor):
    picture = smooth(96, 128)
    content = cv2.imencode(".jpg", picture[..., ::-1], [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])
    assert distance(decoded(bytes(content[1])), picture) < 3
    assert distance(decoded(bytes(content[1]), size=40), im.Resize(40)(picture)) < 4
