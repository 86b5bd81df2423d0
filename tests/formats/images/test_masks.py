import numpy as np
import pytest
from PIL import Image

import feedline as fl
from tests.contract.checks import check_contract


def made(folder, names):
    """Each picture holds the number in its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        number = int("".join(filter(str.isdigit, name)))
        Image.fromarray(np.full((4, 4), number, np.uint8)).save(folder / name, "PNG")
    return folder


def pairs(dataset):
    decoded = dataset.decode_image("image", mask="mask")
    return [(int(row["image"][0, 0, 0]), int(row["mask"][0, 0])) for row in decoded]


@pytest.mark.parametrize(
    ("images", "masks", "names"),
    [
        ("x", "y", ["x/1.png", "x/10.png", "y/1.png", "y/10.png"]),
        ("x", "y", ["x/1.jpg", "x/10.JPG", "y/1_mask.png", "y/10-MASK.png"]),
        ("x", "y", ["x/IMG1.jpg", "x/img10.jpg", "y/img1.png", "y/IMG10_mask.gif"]),
        ("x", "y", ["x/a/1.png", "x/b/10.png", "y/1.png", "y/10.png"]),
        ("x", "y", ["x/a1/p.png", "x/b10/p.png", "y/a1/p.png", "y/b10/p.png"]),
        ("x", "y", ["x/1_mask.png", "x/10.png", "y/1_mask.png", "y/10_mask.png"]),
        ("x", "y", ["x/img_1_rgb.png", "x/img_10_rgb.png", "y/seg1.png", "y/seg10.png"]),
        ("x", "y", ["x/1_training.tif", "x/10_training.tif", "y/1_manual.png", "y/10_manual.png"]),
        ("x", "y", ["x/1.png", "x/10.png", "y/001.png", "y/010.png"]),
        ("x", "x", ["x/1.png", "x/10.png", "x/1_mask.png", "x/10_mask.png"]),
        ("x", "x/y", ["x/1.png", "x/10.png", "x/y/1.png", "x/y/10.png"]),
    ],
)
def test_masks_pair_by_name(tmp_path, images, masks, names):
    made(tmp_path, names)
    dataset = fl.read_image_folder(tmp_path / images, labels=False, masks=tmp_path / masks)
    assert sorted(pairs(dataset)) == [(1, 1), (10, 10)]


def test_masks_beside_labels_keep_the_contract(tmp_path):
    made(tmp_path, ["x/cat/1.png", "x/dog/2.png", "x/masks/1.png", "x/masks/2.png"])

    def build():
        return fl.read_image_folder(tmp_path / "x", masks=tmp_path / "x/masks")

    assert list(check_contract(build)[0]) == ["image", "mask", "label", "path"]
    assert build().class_names == ["cat", "dog"]
    state = build().state_dict()
    Image.new("RGB", (40, 4), 9).save(tmp_path / "x/masks/2.png")
    with pytest.raises(fl.StateError, match="masks"):
        build().load_state_dict(state)


@pytest.mark.parametrize(
    ("names", "words", "cure"),
    [
        (["x/2.png"], "no mask in .* for 2.png", "2.png"),
        (["y/2.png"], "no image in .* for the masks 2.png", "2.png"),
        (["y/1_mask.png"], "whether 1.png or 1_mask.png is the mask of 1.png", "*_mask.png"),
        (["x/1.jpg"], "whether 1.png is the mask of 1.jpg or of 1.png", "*.jpg"),
    ],
)
def test_a_missing_or_doubtful_partner_is_named(tmp_path, names, words, cure):
    made(tmp_path, ["x/1.png", "y/1.png", *names])
    asked = {"labels": False, "masks": tmp_path / "y"}
    with pytest.raises(fl.PlanError, match=words):
        fl.read_image_folder(tmp_path / "x", **asked)
    assert pairs(fl.read_image_folder(tmp_path / "x", exclude=cure, **asked)) == [(1, 1)]


@pytest.mark.parametrize(
    ("image", "mask"),
    [("train_{}", "val_{}"), ("patientA_s{}", "patientB_s{}_mask"), ("{}_p1_img", "{}_p2_seg")],
)
def test_names_of_other_pictures_do_not_pair(tmp_path, image, mask):
    made(tmp_path, [name.format(n) for name in (f"x/{image}.png", f"y/{mask}.png") for n in (1, 2)])
    with pytest.raises(fl.PlanError, match="found no mask"):
        fl.read_image_folder(tmp_path / "x", labels=False, masks=tmp_path / "y")


def test_masks_in_a_step_of_their_own_stay_with_their_images(tmp_path):
    made(tmp_path, ["x/1.png", "y/1.png"])
    rows = fl.read_image_folder(tmp_path / "x", labels=False, masks=tmp_path / "y")
    apart, flip = rows.decode_image("image").decode_image("mask", channels=1), fl.image.RandomFlip()
    with pytest.raises(fl.PlanError, match="not field 'mask'"):
        apart.augment("image", flip)
    for attempt in (lambda: apart.augment("mask", flip), lambda: rows.decode_image("mask", size=2)):
        with pytest.raises(fl.PlanError, match="(?s)images of their own.*mask=.*unchanged="):
            attempt()
    assert apart.augment("image", fl.image.Resize(2), mask="mask").peek()["mask"].shape == (2, 2, 1)
    assert rows.decode_image("mask", size=2, unchanged="image").peek()["mask"].shape == (2, 2, 3)
