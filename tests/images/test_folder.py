import os
import shutil
import unicodedata

import fsspec
import numpy as np
import pytest

import feedline as fl
from feedline._formats import image_files
from tests.contract.checks import check_contract
from tests.images.pictures import encoded, noise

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
    read, content_of = [], image_files._content_of
    monkeypatch.setattr(image_files, "_content_of", lambda p: read.append(p) or content_of(p))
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


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/1.png", "loose.png"], "in no class folder: loose.png"),
        (["cat/1.png", "notes/a.txt"], "without images as classes: notes"),
        (["train/cat/1.png", "val/cat/1.png"], "look like parts"),
    ],
)
def test_doubtful_folders_warn(tmp_path, names, message):
    with pytest.warns(fl.FeedlineWarning, match=message):
        fl.read_image_folder(fill(tmp_path, names))


def test_unknown_files_warn_and_damaged_ones_are_named(folder):
    (folder / "dog/1.jpg").write_bytes(b"")
    with pytest.raises(fl.DataError, match=r"pets/dog/1.jpg is no image.*it is empty"):
        list(fl.read_image_folder(folder).decode_image("image"))
    (folder / "cat/4.heic").write_bytes(b"\0\0\0\x18ftypheic")
    os.mkfifo(folder / "cat/pipe.png")
    with pytest.warns(fl.FeedlineWarning, match="known format: cat/4.heic, cat/pipe.png"):
        assert len(fl.read_image_folder(folder)) == 6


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
