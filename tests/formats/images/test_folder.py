import ast
import os
import re
import shutil
import unicodedata

import fsspec
import numpy as np
import pytest

import feedline as fl
from feedline._formats import file_rows
from tests.contract.checks import check_contract
from tests.ops.images.pictures import encoded, noise

NAMES = ["cat/1.png", "cat/2.PNG", "cat/more/[3].png", "dog/1.jpg", "dog/no_ending", "emu/1.png"]
LITTER = [
    ".ipynb_checkpoints/1.png",
    "__MACOSX/cat/._1.png",
    "@eaDir/1.png",
    ".DS_Store",
    "README.md",
    "cat/._1.png",
    "cat/.ipynb_checkpoints/1-checkpoint.png",
    "cat/1.xml",
    "dog/Thumbs.db",
]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoded(noise(4, 4, sum(os.fsencode(name)))))
    return folder


@pytest.fixture
def folder(tmp_path):
    return fill(tmp_path / "pets", NAMES + LITTER)


def test_the_real_folder(real_data, expected):
    ds = fl.read_image_folder(real_data / "images/folder").decode_image("image")
    assert (len(ds), ds.class_names) == (6, ["cat", "dog"])
    for row in ds:
        facts = expected[os.path.relpath(row["path"], real_data)]
        assert ds.class_names[row["label"]] == facts["label"]
        assert row["image"].mean((0, 1)) == pytest.approx(facts["mean_rgb"], abs=2)


def test_rows_and_litter(folder):
    rows = check_contract(lambda: fl.read_image_folder(folder))
    assert [row["path"] for row in rows] == [f"{folder}/{name}" for name in NAMES]
    assert [row["label"] for row in rows] == [0, 0, 0, 1, 1, 2]
    assert [row["image"] for row in rows] == [(folder / name).read_bytes() for name in NAMES]
    assert "Left out, as not images: .DS_Store" in fl.read_image_folder(folder).explain()


def test_a_url(folder):
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/pets/{name}": (folder / name).read_bytes() for name in NAMES + LITTER})
    try:
        remote, local = fl.read_image_folder("memory://pets"), fl.read_image_folder(folder)
        assert remote.class_names == local.class_names
        assert [(r["image"], r["label"]) for r in remote] == [
            (r["image"], r["label"]) for r in local
        ]
        remote.load_state_dict(local.state_dict())
        memory.rm("/pets/cat/1.png")
        with pytest.raises(fl.DataError, match="memory://pets/cat/1.png cannot be read"):
            remote.peek()
    finally:
        memory.rm("/pets", recursive=True)


def test_a_missing_class_shifts_no_label(folder, tmp_path):
    names = fl.read_image_folder(folder).class_names
    other = fl.read_image_folder(fill(tmp_path / "other", ["emu/1.png"]), class_names=names)
    assert (other.peek()["label"], other.class_names) == (2, ["cat", "dog", "emu"])
    with pytest.raises(fl.PlanError, match="class_names lacks: emu"):
        fl.read_image_folder(folder, class_names=["dog", "cat"])


def test_names_in_any_spelling(tmp_path):
    fill(tmp_path, [unicodedata.normalize("NFD", "é/1.png"), os.fsdecode(b"x/\xff.png")])
    ds = fl.read_image_folder(tmp_path, class_names=["x", "é"]).decode_image("image")
    assert ds.to_numpy()["label"].tolist() == [1, 0]
    assert ds.state_dict()


def test_only_what_is_used_is_read(folder, monkeypatch):
    fill(folder, ["emu/2.png"])
    read, content_of = [], file_rows.read_local
    monkeypatch.setattr(file_rows, "read_local", lambda *a: read.append(a) or content_of(*a))
    files = fl.read_image_folder(folder)
    for ds in (files, files.decode_image("image", size=4)):
        train, test = ds.split(test=3, stratify="label")
        assert sorted(test.select("label", "path").to_numpy()["label"]) == [0, 1, 2]
    assert (len(train), read) == (4, [])
    list(test)
    assert len(read) == 3


def test_without_labels(tmp_path):
    fill(tmp_path, ["b.png", "a/1.png"])
    rows = fl.read_image_folder(tmp_path, labels=False).to_numpy()
    assert (list(rows), len(rows["image"])) == (["image", "path"], 2)


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path):
    """Writes images, or other content, and gives their folder's path or URL."""
    memory = fsspec.filesystem("memory")

    def write(names, others=None):
        fill(tmp_path, names)
        for name, content in (others or {}).items():
            fill(tmp_path, [name]).joinpath(name).write_bytes(content)
        if request.param == "disk":
            return str(tmp_path)
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        memory.pipe({f"/data/{p.relative_to(tmp_path)}": p.read_bytes() for p in files})
        return "memory://data"

    yield write
    if memory.exists("/data"):
        memory.rm("/data", recursive=True)


def cures(path, argument):
    """The values that the error offers for this argument."""
    with pytest.raises(fl.PlanError) as caught:
        fl.read_image_folder(path)
    lists = re.findall(rf"{argument}=(\[.*?'\])", str(caught.value))
    assert lists, caught.value
    return [{argument: ast.literal_eval(text)} for text in lists]


def labels_of(path, **options):
    return fl.read_image_folder(path, **options).to_numpy()["label"].tolist()


@pytest.mark.parametrize(
    "classes",
    [
        ["train/cat", "valid/cat"],
        ["Testing/a", "Training/a", "extra/a"],
        ["seg_test/a", "seg_train/a"],
        ["train2017", "val2017"],
        ["PetImages/cat", "PetImages/dog"],
    ],
)
def test_folders_above_the_classes_are_refused(place, classes):
    path = place([f"{name}/1.png" for name in classes])
    (cure,) = cures(path, "class_names")
    assert len(labels_of(path, **cure)) == len(fl.read_image_folder(path, labels=False))


@pytest.mark.parametrize(
    "classes",
    [
        ["bus", "car", "train"],
        ["invalid", "valid"],
        ["bullet train", "freight train", "test tube"],
        ["cat/indoor", "cat/outdoor", "dog/indoor", "dog/outdoor"],
        ["n01/images", "n02/images"],
        ["test"],
    ],
)
def test_classes_that_only_resemble_those_are_read(place, classes):
    found = fl.read_image_folder(place([f"{name}/1.png" for name in classes])).class_names
    assert found == sorted({name.partition("/")[0] for name in classes})


@pytest.mark.parametrize(
    ("whole", "lacking"),
    [("train", "val"), ("test", "train"), ("x_train", "x_test"), ("train", "b")],
)
def test_a_split_that_lacks_a_class_of_the_one_beside_it(place, whole, lacking):
    root = place([f"{whole}/{c}/1.png" for c in "abc"] + [f"{lacking}/{c}/1.png" for c in "ac"])
    shared, own = cures(f"{root}/{lacking}/", "class_names")
    assert labels_of(f"{root}/{whole}") == [0, 1, 2]
    assert labels_of(f"{root}/{lacking}", **shared) == [0, 2]
    assert labels_of(f"{root}/{lacking}", **own) == [0, 1]


@pytest.mark.parametrize(
    ("beside", "classes"),
    [("train", "bd"), ("train", "bde"), ("train", "abc"), ("birds", "abcd"), ("train_2", "abcd")],
)
def test_other_folders_beside_it_do_not_matter(place, beside, classes):
    root = place([f"{beside}/{c}/1.png" for c in classes] + ["val/b/1.png", "val/d/1.png"])
    assert labels_of(f"{root}/val") == [0, 1]


def test_images_in_no_class(place):
    path = place(["cat/1.png", "cat/2.png", "cover.png"])
    with pytest.warns(fl.FeedlineWarning, match="in no class folder: cover.png"):
        assert labels_of(path) == [0, 0]
    assert labels_of(path, exclude="cover.png") == [0, 0]
    (cure,) = cures(place(["3.png"]), "class_names")
    with pytest.warns(fl.FeedlineWarning, match="in no class folder"):
        assert labels_of(path, **cure) == [0, 0]


def test_a_folder_of_other_files_shifts_no_label(place):
    path = place(["cat/1.png", "dog/1.png"], {"annotations/1.xml": b"<a/>"})
    (cure,) = cures(path, "class_names")
    assert labels_of(path, **cure) == [0, 1]


def test_an_empty_folder_is_a_class(tmp_path):
    (fill(tmp_path, ["dog/1.png"]) / "cat").mkdir()
    with pytest.warns(fl.FeedlineWarning, match="without images as classes: cat"):
        assert labels_of(tmp_path) == [1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("IMG_1.HEIC", b""),
        ("a.b.jxl", b"\xff\x0a"),
        ("DSC_2.NEF", encoded(noise(2, 2), "TIFF")),
        ("2.tga", encoded(noise(2, 2), "TGA")),
        ("[2]", b"\0\0\0\x18ftypheic"),
        ("IM0001", bytes(128) + b"DICM"),
    ],
)
def test_images_that_cannot_be_decoded_are_not_lost(place, name, content):
    path = place(["cat/1.png"], {f"cat/{name}": content})
    (include,), (exclude,) = cures(path, "include"), cures(path, "exclude")
    assert content in fl.read_image_folder(path, **include).to_numpy()["image"].tolist()
    assert labels_of(path, **exclude) == [0]
    assert labels_of(place([f"cat/{os.path.splitext(name)[0]}.png"])) == [0, 0]


def test_backups_and_other_files_are_no_rows(place):
    others = {"cat/1.mov": b"\0\0\0\x14ftypqt  ", "cat/LICENSE": b"", "logo.svg": b"<svg/>"}
    path = place(["cat/1.png", "cat/1.png.bak", "cat/1.png~"], others)
    assert labels_of(path) == [0]
    assert "include=['*.png.bak', '*.png~']" in fl.read_image_folder(path).explain()
    assert labels_of(path, include=["*.png.bak", "*.png~"]) == [0, 0, 0]


def test_dead_links_and_damaged_files_are_named(folder):
    (folder / "dog/1.jpg").write_bytes(b"")
    with pytest.raises(fl.DataError, match=r"pets/dog/1.jpg is no image.*it is empty"):
        list(fl.read_image_folder(folder).decode_image("image"))
    os.mkfifo(folder / "cat/pipe.png")
    (folder / "bee").symlink_to("unmounted")
    assert cures(folder, "exclude") == [{"exclude": ["bee", "cat/pipe.png"]}]
    assert len(labels_of(folder, exclude=["bee", "cat/pipe.png"])) == 6


def test_an_image_that_is_rewritten_is_never_served_or_skipped(place):
    ds = fl.read_image_folder(place(["cat/1.png"])).decode_image("image", on_error="skip")
    place([], {"cat/1.png": encoded(noise(9, 9))})
    with pytest.raises(fl.DataError, match="cat/1.png.* has changed"):
        list(ds)


def test_a_rewrite_that_keeps_the_size_is_noticed(tmp_path):
    file = fill(tmp_path, ["cat/1.png"]) / "cat/1.png"
    os.utime(file, (0, 0))
    ds = fl.read_image_folder(tmp_path)
    file.chmod(0o600)
    assert ds.peek()["image"] == file.read_bytes()
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(fl.DataError, match="it has changed"):
        ds.peek()


def test_a_file_that_is_gone_is_never_skipped(folder):
    ds = fl.read_image_folder(folder).decode_image("image", on_error="skip")
    (folder / "dog/1.jpg").unlink()
    with pytest.raises(fl.DataError, match="pets/dog/1.jpg cannot be read"):
        list(ds)


def test_links(folder, tmp_path):
    (folder / "fox").symlink_to(fill(tmp_path / "elsewhere", ["1.png"]))
    assert fl.read_image_folder(folder).to_numpy()["label"][-1] == 3
    (folder / "cat/loop").symlink_to(folder)
    with pytest.raises(fl.PlanError, match="cat/loop is a link"):
        fl.read_image_folder(folder)


def test_a_state_survives_a_move_but_no_change(folder, tmp_path):
    state, moved = fl.read_image_folder(folder).state_dict(), tmp_path / "moved"
    shutil.move(folder, moved)
    fl.read_image_folder(moved).load_state_dict(state)
    with pytest.raises(fl.StateError, match="class_names"):
        fl.read_image_folder(moved, class_names=["dog", "cat", "emu"]).load_state_dict(state)
    (moved / "cat/2.PNG").write_bytes(encoded(np.zeros((9, 9), np.uint8)))
    with pytest.raises(fl.StateError, match="size in bytes"):
        fl.read_image_folder(moved).load_state_dict(state)


def test_mistakes(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    for path, options, message in [
        (folder / "emu", {}, "labels=False"),
        (tmp_path / "pest", {}, "Did you mean"),
        (tmp_path / "empty", {}, "holds nothing"),
        (folder / "emu/1.png", {}, "needs one folder"),
        ([folder], {}, "concatenate"),
        (folder, {"class_names": {"cat", "dog", "emu"}}, "a list"),
        (folder, {"class_names": ["cat", "cat"]}, "twice"),
    ]:
        with pytest.raises(fl.PlanError, match=message):
            fl.read_image_folder(path, **options)
