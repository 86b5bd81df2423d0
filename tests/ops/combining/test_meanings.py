"""Datasets that are zipped or joined mean the same thing at each place."""

import sys
from functools import reduce

import numpy as np
import pytest

import feedline as fl
from tests.ops.images.pictures import encoded


def folder(path, names):
    """Each picture is as bright as the number in its name."""
    for name in names:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        shade = int("0" + "".join(filter(str.isdigit, name)))
        (path / name).write_bytes(encoded(np.full((2, 2), shade, np.uint8), "PNG"))
    return path


def pictures(path, spelling, numbers=range(1, 13)):
    return fl.read_image_folder(folder(path, map(spelling.format, numbers)), labels=False)


def are_paired(pairs):
    return all(one["image"] == other["image"] for one, other in pairs)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("{}.png", "{}_mask.png"), ("img{}.png", "seg_{:03}.png"), ("a/{}.png", "a/{}_gt.png")],
)
def test_files_whose_names_sort_differently(tmp_path, ours, theirs):
    images, masks = pictures(tmp_path / "images", ours), pictures(tmp_path / "masks", theirs)
    for change in (lambda ds: ds, lambda ds: ds.shuffle(seed=0), lambda ds: ds.batch(2)):
        with pytest.raises(fl.PlanError, match=r'(?s)would pair.*pair_by="name"'):
            fl.zip(change(images), change(masks))
    assert are_paired(fl.zip(images, masks, pair_by="name").shuffle())
    assert not fl.check(fl.zip(images, masks, pair_by="name").shuffle().batch(2)).findings
    assert not are_paired(fl.zip(images, masks, pair_by="position"))


def test_a_file_without_a_partner_is_named(tmp_path):
    images = pictures(tmp_path / "images", "{}.png", [1, 2, 3, 4, 5])
    masks = pictures(tmp_path / "masks", "{}.png", [1, 3, 4, 5, 6])
    with pytest.raises(fl.PlanError, match=r"pair .*images/2.png with .*masks/3.png"):
        fl.zip(images, masks)
    with pytest.raises(fl.PlanError, match=r"no partner for .*images/2.png"):
        fl.zip(images, masks, pair_by="name")


def test_files_of_rows_are_paired_by_name(tmp_path):
    for side, name in (("x", "{}.npy"), ("y", "{}_labels.npy")):
        (tmp_path / side).mkdir()
        for number in (1, 2, 10):
            np.save(tmp_path / side / name.format(number), np.full(number, number))
    sides = [fl.read_numpy(tmp_path / side) for side in "xy"]
    with pytest.raises(fl.PlanError, match="would pair"):
        fl.zip(*sides)
    assert np.array_equal(*fl.zip(*sides, pair_by="name").to_numpy())


def test_folders_that_pair_rightly_or_not_at_all_are_zipped(tmp_path):
    images, masks = pictures(tmp_path / "a", "{:02}.png"), pictures(tmp_path / "b", "m{:02}_x.png")
    others = pictures(tmp_path / "c", "{}.png", range(50, 62))
    unsorted = pictures(tmp_path / "d", "{}.png")
    assert are_paired(fl.zip(images, masks))
    assert len(fl.zip(images, others)) == 12
    assert len(fl.zip(images, images.skip(1), strict=False)) == 11
    assert len(fl.zip(images.shuffle(seed=0), unsorted.shuffle(seed=1))) == 12


def test_a_random_step_that_is_zipped_with_itself_is_said_to_be_the_same():
    def noisy(seed):
        return fl.range(4).random_map(lambda n, rng: rng.random(), seed=seed)

    view = noisy(0)
    with pytest.warns(fl.FeedlineWarning, match="both sides are the same"):
        fl.zip(view.batch(2), view.batch(2))
    assert not np.array_equal(*fl.zip(view, noisy(1)).to_numpy())
    assert len(fl.zip(view, view.map(np.negative))) == 4


JOINS = [fl.Dataset.concatenate, lambda *parts, **options: fl.mix(parts, seed=0, **options)]


@pytest.mark.parametrize("join", JOINS)
def test_labels_that_mean_different_things_are_not_joined(tmp_path, join):
    one = folder(tmp_path / "x" / "one", ["ant/1.png", "bee/2.png", "fly/3.png"])
    other = folder(tmp_path / "y" / "other", ["ant/1.png", "fly/3.png"])
    sides = fl.read_image_folder(one), fl.read_image_folder(other)

    def as_pair(row):
        return row["image"], row["label"]

    for change in (lambda ds: ds, lambda ds: ds.map(as_pair), lambda ds: ds.batch(2)):
        with pytest.raises(fl.PlanError, match=r"(?s)1 is 'bee'.*class_names=.*check_names=False"):
            join(*map(change, sides))
    named = fl.read_image_folder(other, class_names=sides[0].class_names)
    assert sorted(join(sides[0], named).to_numpy()["label"]) == [0, 0, 1, 2, 2]
    assert len(join(*sides, check_names=False)) == 5
    assert len(join(*(side.select("image") for side in sides))) == 5
    renumbered = sides[1].map(lambda row: {**row, "label": 2 * row["label"]})
    assert sorted(join(sides[0], renumbered).to_numpy()["label"]) == [0, 0, 1, 2, 2]


@pytest.mark.parametrize("join", JOINS)
def test_features_in_another_order_are_not_joined(join):
    def matrix(names, **options):
        table = fl.from_arrays({name: np.full(2, float(ord(name))) for name in names})
        return table.as_supervised("y", **options).shuffle(seed=0)

    with pytest.raises(fl.PlanError, match=r"(?s)puts 'a' where.*features=.*check_names=False"):
        join(join(matrix("aby"), matrix("ayb")), matrix("bay"))
    x, _ = join(matrix("aby"), matrix("bay", features=["a", "b"])).to_numpy()
    assert x.tolist() == [[97, 98]] * 4
    assert len(join(matrix("aby"), matrix("bay"), check_names=False)) == 4
    assert len(join(matrix("aby"), matrix("cdy"))) == 4


def calls_in(action):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("groups", [None, np.arange(40) // 20])
def test_joining_and_splitting_many_series_grows_as_their_number(groups):
    def work(count):
        series = (fl.from_arrays(np.arange(40) + 100 * n) for n in range(count))
        parts = [rows.windows(4, groups=groups) for rows in series]
        train, validation = reduce(fl.Dataset.concatenate, parts).split(validation=0.21)
        assert not set(train.to_numpy().flat) & set(validation.to_numpy().flat)

    assert calls_in(lambda: work(200)) < 12 * calls_in(lambda: work(20))
