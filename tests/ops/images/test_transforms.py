import colorsys
import pickle

import numpy as np
import pytest

import feedline as fl
from feedline import image as im
from tests.ops.images.pictures import box_around, distance, noise, smooth

GEOMETRIC = [
    im.RandomFlip(),
    im.RandomFlip(direction="vertical"),
    im.RandomFlip(direction="both"),
    im.RandomCrop((30, 40)),
    im.RandomCrop((70, 90), padding=20),
    im.CenterCrop((31, 20)),
    im.Resize((90, 50)),
    im.Resize(48, fit="crop"),
    im.Resize(120, fit="crop"),
    im.Resize(48, fit="pad"),
    im.RandomResizedCrop((48, 56), scale=(0.3, 1)),
    im.RandomRotation(180),
]
RNG = np.random.default_rng


def marked():
    mask = np.zeros((60, 80), np.int64)
    mask[16:36, 24:48] = 2**40 + 1
    return np.dstack([(mask > 0).astype(np.uint8) * 255] * 3), mask, np.array([[24.0, 16, 48, 36]])


@pytest.mark.parametrize("transform", GEOMETRIC, ids=repr)
def test_masks_and_boxes_follow_their_image(transform):
    image, mask, boxes = marked()
    for seed in range(25):
        new, region, box = transform(image, RNG(seed), mask=mask, boxes=boxes, box_format="xyxy")
        assert region.dtype == np.int64
        assert set(np.unique(region)) <= {0, 2**40 + 1}
        assert (new[..., 0][region > 0] > 40).all()
        assert (new[..., 0][region == 0] < 215).all()
        assert box[0] == pytest.approx(box_around(region), abs=1.25)
        assert (new == transform(image, RNG(seed))).all()
    assert all((a == b).all() for a, b in zip((image, mask, boxes), marked(), strict=True))


@pytest.mark.parametrize("transform", GEOMETRIC, ids=repr)
@pytest.mark.parametrize("channels", [(), (1,), (4,)])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
def test_the_spec_is_what_comes(transform, channels, dtype):
    rows = np.ones((2, 60, 80, *channels), dtype), np.ones((2, 60, 80, 7), bool)
    ds = fl.from_arrays(*rows).augment(0, transform, mask=1)
    assert tuple(fl.Spec(part.shape, part.dtype) for part in ds.peek()) == ds.element_spec


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(
    ("order", "before", "after"),
    [
        ("xyxy", [10, 4, 30, 12], [70, 4, 90, 12]),
        ("yxyx", [4, 10, 12, 30], [4, 70, 12, 90]),
        ("xywh", [10, 4, 20, 8], [70, 4, 20, 8]),
        ("center_xywh", [20, 8, 20, 8], [80, 8, 20, 8]),
    ],
)
def test_box_formats(order, before, after, relative):
    unit = np.array([40, 100] * 2 if order == "yxyx" else [100, 40] * 2) if relative else 1
    boxes = np.array([before / np.float32(unit), [-1] * 4, [0] * 4], np.float32)
    _, moved = im.RandomFlip(probability=1)(
        noise(40, 100), RNG(), boxes=boxes, box_format="rel_" * relative + order
    )
    assert moved.dtype == np.float32
    assert moved[0] * unit == pytest.approx(after)
    assert moved[1:].tolist() == [[-1] * 4, [0] * 4]


def test_a_box_that_leaves_becomes_zeros_and_stays_gone():
    boxes = np.array([[[0, 0, 5, 5], [5, 15, 25, 25]]], np.int32)
    steps = im.CenterCrop(20), im.RandomFlip(probability=1), im.Resize((20, 40), fit="pad")
    ds = fl.from_arrays(noise(40, 40)[None], boxes).augment(0, *steps, boxes=1, box_format="xyxy")
    assert ds.peek()[1].tolist() == [[0, 0, 0, 0], [15, 5, 30, 15]]
    assert ds.peek()[1].dtype == np.int32


@pytest.mark.parametrize(
    ("box", "box_format", "message"),
    [
        ([0.1, 0.1, 0.5, 0.5], "xyxy", "rel_xyxy"),
        ([4.0, 4, 9, 9], "rel_xyxy", "not shares"),
        ([10.0, 10, 5, 5], "xyxy", "ends before it begins"),
        ([1.0, 1, 5, 5, 3], "xyxy", "four numbers"),
    ],
)
def test_boxes_in_another_format_are_refused(box, box_format, message):
    with pytest.raises(fl.DataError, match=message):
        im.Resize(8)(noise(20, 20), boxes=np.array([box]), box_format=box_format)


def test_exact_geometry():
    image = noise(9, 9)
    assert (im.RandomFlip(probability=1)(image, RNG()) == image[:, ::-1]).all()
    assert (im.RandomFlip(direction="vertical", probability=1)(image, RNG()) == image[::-1]).all()
    assert (im.CenterCrop((3, 5))(image) == image[3:6, 2:7]).all()
    turned, mask = im.RandomRotation((90, 90))(image, RNG(), mask=image[..., 0])
    assert distance(turned, np.rot90(image)) == distance(mask, np.rot90(image[..., 0])) == 0
    turned, mask = im.RandomRotation((45, 45), fill=9, mask_fill=255)(image, RNG(), mask=image)
    assert (turned[0, 0].tolist(), mask[0, 0].tolist()) == ([9] * 3, [255] * 3)


def test_draws_cover_their_range():
    grid, rng = np.arange(16, dtype=np.uint8).reshape(4, 4), RNG(0)
    assert {im.RandomCrop(3)(grid, rng)[0, 0] for _ in range(100)} == {0, 1, 4, 5}
    padded = im.RandomCrop(4, padding=1, fill=99)
    assert len({padded(grid, rng).tobytes() for _ in range(200)}) == 9
    assert len({im.RandomFlip(direction="both")(grid, rng).tobytes() for _ in range(100)}) == 4
    flip = im.RandomFlip(probability=0.25)
    assert 200 < sum(flip(grid, rng)[0, 0] == 3 for _ in range(1000)) < 300


def test_random_resized_crop_keeps_to_its_scale_and_ratio():
    where, rng = np.indices((100, 100)).transpose(1, 2, 0), RNG(0)
    crop = im.RandomResizedCrop(100, scale=(0.2, 0.4), ratio=(1, 2))
    seen = [crop(noise(100, 100), rng, mask=where)[1] for _ in range(200)]
    high, wide = np.array([part[-1, -1] - part[0, 0] + 1 for part in seen]).T
    assert [(high * wide).min(), (high * wide).max()] == pytest.approx([2000, 4000], rel=0.05)
    assert [(wide / high).min(), (wide / high).max()] == pytest.approx([1, 2], rel=0.05)
    _, part = im.RandomResizedCrop(100, scale=(1, 1), ratio=(2, 2))(
        noise(100, 100), rng, mask=where
    )
    assert (part[0, 0].tolist(), part[-1, -1].tolist()) == ([25, 0], [74, 99])


def test_colour_jitter_changes_what_it_names():
    image, luma = smooth(20, 20) // 3 + 60, np.array([0.299, 0.587, 0.114])
    grey = (image @ luma)[..., None]
    for name, centre in {"brightness": 0.0, "contrast": grey.mean(), "saturation": grey}.items():
        factors = []
        for seed in range(60):
            new = im.ColorJitter(**{name: 0.5})(image, RNG(seed))
            factors.append(
                ((new - centre) * (image - centre)).sum() / ((image - centre) ** 2).sum()
            )
            assert distance(new, centre + factors[-1] * (image - centre)) < 0.5
        assert [min(factors), max(factors)] == pytest.approx([0.5, 1.5], abs=0.06)
    red = np.array([[[160, 100, 100]]], np.uint8)
    turned = [im.ColorJitter(hue=0.25)(red, RNG(seed))[0, 0] for seed in range(100)]
    hues = [(colorsys.rgb_to_hsv(*pixel / 255)[0] + 0.5) % 1 - 0.5 for pixel in turned]
    assert [min(hues), max(hues)] == pytest.approx([-0.25, 0.25], abs=0.02)
    assert np.array(turned) @ luma == pytest.approx(float(red[0, 0] @ luma), abs=0.6)


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 1), (4, 4, 3)])
def test_colour_jitter_saturates_and_keeps_the_shape(shape):
    image = np.full(shape, 250, np.uint8)
    image[0] = 0
    for seed in range(10):
        new = im.ColorJitter(contrast=0.5, saturation=0.5)(image, RNG(seed))
        assert new.shape == shape
        assert new[0].max() < 100 < 215 < new[1:].min()


def test_normalize():
    image, mean, std = noise(5, 6), np.array([0.485, 0.456, 0.406]), (0.229, 0.224, 0.225)
    result = im.Normalize(mean=mean, std=std)(image)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, (image / 255 - mean) / std, atol=1e-6)
    np.testing.assert_allclose(im.Normalize()(image[..., :1]), image[..., :1] / 255, atol=1e-6)


def test_a_result_is_never_the_argument():
    image = noise(4, 4)
    for transform in (im.RandomFlip(probability=0), im.Resize(4), im.CenterCrop(2)):
        assert not np.shares_memory(pickle.loads(pickle.dumps(transform))(image, RNG()), image)


def augmented(*transforms, images=None, **options):
    images = np.zeros((2, 8, 8, 3), np.uint8) if images is None else images
    return fl.from_arrays(images).augment(None, *transforms, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: im.RandomFlip(direction="left"), "'horizontal' or"),
        (lambda: im.RandomFlip(probability=50), "from 0 to 1"),
        (lambda: im.RandomResizedCrop(8, scale=(1, 0.5)), "lowest, highest"),
        (lambda: im.RandomRotation(float("nan")), "degrees"),
        (lambda: im.ColorJitter(), "would change nothing"),
        (lambda: im.Normalize(mean=127.5, std=127.5), "Divide it by 255"),
        (lambda: im.Normalize(mean=(0.5, 0.5), std=(1, 1, 1)), "for every channel"),
        (lambda: im.Normalize(std=0), "above 0"),
        (lambda: im.RandomFlip()(noise(4, 4)), "needs a NumPy generator"),
        (lambda: augmented(), "needs a transform"),
        (lambda: augmented(im.RandomFlip), "Call it"),
        (lambda: augmented([im.RandomFlip()]), "Spread a list"),
        (lambda: augmented(np.fliplr), "use random_map"),
        (lambda: fl.range(2).augment(im.RandomFlip()), "the field is None"),
        (lambda: augmented(im.RandomCrop(9)), "too small"),
        (lambda: augmented(im.Normalize(), im.Normalize()), "comes last"),
        (lambda: augmented(im.Normalize(), im.ColorJitter(hue=0.1)), "comes last"),
        (lambda: augmented(im.RandomFlip(), boxes=1), "box_format"),
        (lambda: augmented(im.RandomFlip(), images=[b"x"]), "decode_image first"),
        (lambda: augmented(im.RandomFlip(), images=np.zeros((2, 3, 8, 8))), "last axis"),
    ],
)
def test_mistakes_are_refused_at_their_line(build, message):
    with pytest.raises(fl.PlanError, match=f"(?s)at test_transforms.py.*{message}"):
        build()


def test_a_fill_that_would_wrap_is_refused():
    with pytest.raises(fl.DataError, match="mask is uint8, which cannot hold the fill value -1"):
        im.RandomRotation(30, mask_fill=-1)(noise(8, 8), RNG(), mask=noise(8, 8))
