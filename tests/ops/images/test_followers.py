"""A mask or boxes that one step names are not left behind by another."""

import numpy as np
import pytest

import feedline as fl
from tests.ops.images.pictures import box_around, encoded

MASK = np.zeros((8, 12), np.uint8)
MASK[1:4, :3] = 1
ROW = {"image": encoded(MASK * 255), "mask": encoded(MASK), "boxes": np.float32([[0, 1, 3, 4]])}
BOXES = {"boxes": "boxes", "box_format": "xyxy"}
FLIP = fl.image.RandomFlip(probability=1)


@pytest.fixture(params=["arrays", "sequence"])
def rows(request):
    if request.param == "sequence":
        return fl.from_sequence([ROW])
    return fl.from_arrays({name: [value] for name, value in ROW.items()})


@pytest.mark.parametrize(
    "between",
    [
        lambda ds: ds,
        lambda ds: ds.cache().shuffle(seed=0).batch(1),
        lambda ds: ds.map(lambda row: row),
        lambda ds: ds.concatenate(ds),
        lambda ds: ds.augment("image", fl.image.Normalize()),
    ],
)
@pytest.mark.parametrize(("named", "forgotten"), [({"mask": "mask"}, "boxes"), (BOXES, "mask")])
def test_what_was_named_must_be_named_again(rows, between, named, forgotten):
    ds = between(rows.decode_image("image", mask="mask", **BOXES))
    with pytest.raises(
        fl.PlanError, match=f"(?s)not field '{forgotten}'.*{forgotten}=.*unchanged="
    ):
        ds.augment("image", FLIP, **named).peek()
    row = ds.augment("image", FLIP, mask="mask", **BOXES).peek()
    assert row["boxes"].ravel().tolist() == box_around(row["mask"].squeeze()) == [9, 1, 12, 4]
    left = ds.augment("image", FLIP, unchanged=forgotten, **named).peek()
    assert np.array_equal(left[forgotten], ds.peek()[forgotten])


def test_a_mask_that_became_the_target(rows):
    pairs = rows.decode_image("image", mask="mask", **BOXES).as_supervised("mask", features="image")
    with pytest.raises(fl.PlanError, match="not field 1"):
        pairs.augment(0, FLIP).peek()
    image, mask = pairs.augment(0, FLIP, mask=1).peek()
    assert np.array_equal(image[..., 0] // 255, mask)


@pytest.mark.parametrize("then", [lambda ds: ds, lambda ds: ds.batch(1)])
@pytest.mark.parametrize(
    ("function", "image", "named"),
    [
        (lambda r: (r["image"], r["mask"]), 0, {"mask": 1}),
        (lambda r: (r["image"][..., 0], r["mask"]), 0, {"mask": 1}),
        (lambda r: {"image": r["image"], "y": r["mask"]}, "image", {"mask": "y"}),
        (lambda r: {"x": r["image"], "mask": r["mask"]}, "x", {"mask": "mask"}),
        (lambda r: (r["image"], {"b": r["boxes"]}), 0, {**BOXES, "boxes": (1, "b")}),
    ],
)
def test_what_a_function_has_put_elsewhere(rows, then, function, image, named):
    ds = then(rows.decode_image("image", mask="mask", **BOXES).map(function))
    argument, place = next(pair for pair in named.items() if pair[0] != "box_format")
    with pytest.raises(fl.PlanError, match=f"looks like the {argument}"):
        ds.augment(image, FLIP).peek()
    ds.augment(image, FLIP, **named).peek()
    ds.augment(image, FLIP, unchanged=place).peek()
    ds.augment(image, fl.image.Normalize()).peek()


@pytest.mark.parametrize(
    "target", [lambda r: np.stack([r["mask"]] * 2), lambda r: np.c_[r["boxes"], r["boxes"][:, :1]]]
)
def test_instance_masks_and_boxes_with_a_class_are_known_too(rows, target):
    ds = rows.decode_image("image", mask="mask", **BOXES).map(lambda r: (r["image"], target(r)))
    with pytest.raises(fl.PlanError, match="looks like the"):
        ds.augment(0, FLIP).peek()


def test_a_label_or_a_second_view_is_no_mask(rows):
    ds = rows.decode_image("image", mask="mask", **BOXES)
    for function in (lambda r: (r["image"], np.ones(4)), lambda r: (r["image"], r["image"])):
        assert box_around(ds.map(function).augment(0, FLIP).peek()[0][..., 0]) == [9, 1, 12, 4]


def test_fields_that_are_gone_or_belong_to_another_image_do_not_matter(rows):
    ds = rows.decode_image("image", mask="mask")
    other = ds.map(lambda row: {**row, "view": row["image"]})
    for flipped, name in [
        (ds.select("image"), "image"),
        (ds.map(lambda row: {"image": row["image"]}), "image"),
        (other, "view"),
    ]:
        assert box_around(flipped.augment(name, FLIP).peek()[name][..., 0]) == [9, 1, 12, 4]


def test_what_is_named_too_late(rows):
    small = rows.decode_image("image", size=(4, 6))
    flipped = rows.decode_image("image").augment("image", FLIP)
    for ds, named in [(small, BOXES), (flipped, BOXES), (flipped, {"mask": "mask"})]:
        with pytest.raises(fl.PlanError, match="has moved the pixels without it"):
            ds.augment("image", FLIP, **named)
    halved = small.map(lambda row: {**row, "boxes": row["boxes"] / 2})
    assert halved.augment("image", FLIP, **BOXES).peek()["boxes"].tolist() == [[4.5, 0.5, 6, 2]]
    fitting = rows.decode_image("image", size=(4, 6), unchanged="boxes")
    assert fitting.augment("image", FLIP, **BOXES).peek()["boxes"].tolist() == [[3, 1, 6, 4]]
