import json

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from tests.contract.checks import check_contract
from tests.ops.images.pictures import AVIF


def document():
    return {
        "info": {"name": "x"},
        "images": [
            {"id": 9, "file_name": "a.png"},
            {"id": 4, "file_name": "sub\\b.png"},
            {"id": 5, "file_name": "./c.png"},
        ],
        "categories": [{"id": 90, "name": "cup"}, {"id": 3, "name": "car"}, {"id": 7, "name": "x"}],
        "annotations": [
            {"id": 1, "image_id": 5, "category_id": 90, "bbox": [2, 4, 6, 8], "iscrowd": 1},
            {"id": 2, "image_id": 9, "category_id": 3, "bbox": [2, 4, 6, 8], "segmentation": [[]]},
            {"id": 3, "image_id": "5", "category_id": 3, "bbox": [0.5, 1, 2, 3]},
        ],
    }


@pytest.fixture
def read(tmp_path):
    (tmp_path / "images/sub").mkdir(parents=True)
    pixels = np.zeros((20, 30, 3), np.uint8)
    pixels[4:12, 2:8] = 255
    for name in ("a.png", "sub/b.png", "c.png"):
        Image.fromarray(pixels).save(tmp_path / "images" / name)

    def read(content, encoding="utf-8", root=tmp_path / "images", **options):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "coco.json").write_text(text, encoding)
        return fl.read_coco(tmp_path / "coco.json", root=root, **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_boxes_and_labels_stay_with_their_images(read, encoding):
    a, b, c = check_contract(lambda: read(document(), encoding))
    assert read(document()).class_names == ["car", "x", "cup"]
    assert (a["image_id"], a["boxes"].tolist(), a["labels"].tolist()) == (9, [[2, 4, 6, 8]], [0])
    assert (b["boxes"].shape, b["boxes"].dtype, b["labels"].shape) == ((0, 4), np.float32, (0,))
    assert b["path"].endswith("images/sub/b.png")
    assert c["boxes"].tolist() == [[2, 4, 6, 8], [0.5, 1, 2, 3]]
    assert (c["labels"].tolist(), c["crowd"].tolist()) == ([2, 0], [True, False])


def test_boxes_stay_on_their_objects_up_to_the_batch(read):
    named = {"boxes": "boxes", "box_format": "xywh"}
    images = read(document()).decode_image("image", size=(40, 60), **named)
    flipped = images.augment("image", fl.image.RandomFlip(probability=1.0), seed=0, **named)
    batch = flipped.padded_batch(3).peek()
    assert batch["boxes"].shape == (3, 2, 4)
    x, y, width, height = batch["boxes"][0, 0].astype(int)
    bright = np.argwhere(batch["image"][0, :, :, 0] > 127)
    assert (*bright.min(axis=0), *bright.max(axis=0) + 1) == (y, x, y + height, x + width)


@pytest.mark.parametrize("spelt", [str, float])
def test_numbers_as_text_or_with_a_point_give_the_same(read, spelt):
    clean = document()
    clean["categories"][2]["id"] = 100
    other = json.loads(json.dumps(clean), parse_int=spelt, parse_float=spelt)
    assert read(other).class_names == read(clean).class_names == ["car", "cup", "x"]
    for ours, theirs in zip(read(other), read(clean), strict=True):
        assert str(ours["image_id"]) == str(theirs["image_id"])
        assert all(np.array_equal(ours[key], theirs[key]) for key in ("boxes", "labels", "crowd"))


def test_a_test_set_has_no_annotations(read):
    content = document()
    del content["annotations"]
    assert [row["boxes"].shape for row in read(content)] == [(0, 4)] * 3


@pytest.mark.parametrize(
    ("part", "key", "value", "words"),
    [
        ("annotations", "image_id", 77, "id 1 has the image_id 77, which is not listed"),
        ("annotations", "category_id", 0, "category_id 0, which is not listed"),
        ("annotations", "bbox", None, 'id 1 has no "bbox"'),
        ("annotations", "bbox", [1, 2, 3], "x, y, width and height"),
        ("annotations", "bbox", [1, 2, 3, float("nan")], "x, y, width and height"),
        ("images", "id", 4, "more than one image has the id 4"),
        ("images", "file_name", None, 'has no "file_name"'),
        ("categories", "id", [1], "all whole numbers"),
    ],
)
def test_a_wrong_record_is_named(read, part, key, value, words):
    content = document()
    content[part][0][key] = value
    with pytest.raises(fl.DataError, match=f"coco.json is not a COCO file.*{words}"):
        read(content)


def test_other_files_and_folders(read, tmp_path):
    with pytest.raises(fl.DataError, match="is not JSON, or is cut short"):
        read(json.dumps(document())[:-9])
    with pytest.raises(fl.DataError, match='no list of "images"'):
        read([{"image_id": 1}])
    with pytest.raises(fl.PlanError, match=r"(?s)found no a.png.*images/a.png.*root="):
        read(document(), root=tmp_path)


def test_a_state_notices_other_annotations(read):
    state, content = read(document()).state_dict(), document()
    content["annotations"][0]["category_id"] = 7
    with pytest.raises(fl.StateError, match="annotations"):
        read(content).load_state_dict(state)


def test_boxes_are_not_left_behind_or_misread(read):
    rows, flip = read(document()), fl.image.RandomFlip()
    for forgets in (
        lambda **more: rows.decode_image("image", size=8, **more),
        lambda **more: rows.decode_image("image").augment("image", flip, **more),
    ):
        with pytest.raises(fl.PlanError, match=r"(?s)not field 'boxes'.*read_coco.*unchanged="):
            forgets()
        assert forgets(unchanged="boxes").peek()["boxes"].tolist() == [[2, 4, 6, 8]]
        with pytest.raises(fl.PlanError, match="are 'xywh'"):
            forgets(boxes="boxes", box_format="xyxy")
    assert rows.select("image").decode_image("image", size=8).peek()["image"].shape == (8, 8, 3)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP", AVIF])
def test_an_image_has_the_size_that_its_boxes_are_for(read, tmp_path, format):
    content, exif = document(), Image.Exif()
    for image in content["images"]:
        image |= {"height": 20, "width": "30"}
    content["images"][1]["height"] = 99  # It has no boxes.
    assert len(list(read(content))) == 3
    exif[0x0112] = 6
    for size, options, words in [((60, 40), {}, "40 high"), ((30, 20), {"exif": exif}, "EXIF")]:
        Image.new("RGB", size).save(tmp_path / "images/c.png", format, **options)
        with pytest.raises(fl.DataError, match=f"(?s)c.png is .*{words}.* 20 by 30.*check_sizes="):
            list(read(content))
        assert len(list(read(content, check_sizes=False))) == 3


@pytest.mark.parametrize("format", ["BMP", "GIF", "PPM", "JPEG2000"])
def test_the_size_is_checked_in_formats_without_exif(read, tmp_path, format):
    content = document()
    Image.new("RGB", (30, 20)).save(tmp_path / "images/a.png", format)
    content["images"][0] |= {"height": 20, "width": 30}
    assert len(list(read(content))) == 3
    content["images"][0]["height"] = "40.0"
    with pytest.raises(fl.DataError, match=r"a\.png is 20 high and 30 wide"):
        list(read(content))


@pytest.mark.parametrize("name", ["{}/images/a.png", "../images/a.png", "sub//../a.png"])
def test_any_spelling_of_a_file_within_the_root(read, tmp_path, name):
    content = document()
    content["images"][0]["file_name"] = name.format(tmp_path)
    assert read(content).peek()["path"] == f"{tmp_path}/images/a.png"


def test_a_second_file_takes_class_names_that_hold_one_twice(read):
    content = document()
    content["categories"][2]["name"] = "car"
    first = read(content)
    second = read(content, class_names=first.class_names)
    assert second.class_names == ["car", "car", "cup"]
    assert [row["labels"].tolist() for row in second] == [[0], [], [2, 0]]
    with pytest.raises(fl.PlanError, match="a name twice"):
        read(content, class_names=["cup", "car", "car"])


def test_class_names_number_the_categories(read):
    rows = read(document(), class_names=["cup", "new", "x", "car"])
    assert rows.class_names == ["cup", "new", "x", "car"]
    assert [row["labels"].tolist() for row in rows] == [[3], [], [0, 3]]
    with pytest.raises(fl.PlanError, match="class_names lacks: x"):
        read(document(), class_names=["car", "cup"])
