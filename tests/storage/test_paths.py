import json
import os
import pickle
from contextlib import closing

import fsspec
import numpy as np
import pytest

import feedline as fl
from feedline._runtime.run import Iteration
from feedline._storage.paths import resolve_paths
from tests.storage.samples import FORMATS, output_of


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def names(paths, **options):
    return [file.name for file in resolve_paths(paths, "read", **options)]


def test_a_list_keeps_its_order_and_matches_are_sorted(tmp_path):
    touch(tmp_path, "b", "a", "c")
    assert names([tmp_path / "c", str(tmp_path / "a")]) == ["c", "a"]
    for paths in (tmp_path, tmp_path / "*", f"file://{tmp_path}", tmp_path.glob("*")):
        assert names(paths) == ["a", "b", "c"]
    assert names({tmp_path / name for name in "cab"}) == ["a", "b", "c"]


@pytest.mark.parametrize("pattern", ["", "*"])
def test_litter_is_left_out_and_reported(tmp_path, pattern):
    touch(tmp_path, "_part", "_SUCCESS", "_part.crc", ".DS_Store", "~$book.csv")
    files = resolve_paths(tmp_path / pattern, "read")
    assert [file.name for file in files] == ["_part"]
    assert "_SUCCESS" in files.notes()[0]
    assert names(tmp_path / "_SUCCESS") == ["_SUCCESS"]


def test_data_may_lie_below_a_hidden_folder(tmp_path):
    touch(tmp_path, ".data/a", ".data/sub/b", ".data/.git/c")
    assert names(tmp_path / ".data/**") == ["a", "sub/b"]


def test_subfolders_are_not_dropped_in_silence(tmp_path):
    touch(tmp_path, "a", "train/b")
    with pytest.raises(fl.PlanError, match="subfolders, such as train/b"):
        names(tmp_path)
    assert names(tmp_path / "*") == ["a"]
    assert names(tmp_path, recursive=True) == ["a", "train/b"]


def test_a_literal_name_wins_over_a_pattern(tmp_path):
    touch(tmp_path, "run[1]/a*", "run[1]/ab", "run1/other")
    assert names(tmp_path / "run[1]/a*") == ["a*"]
    assert names(tmp_path / "run[1]/a?") == ["a*", "ab"]
    assert names(tmp_path / "run[0-9]/*") == ["other"]


def test_dots_after_a_link_mean_what_they_mean_to_the_system(tmp_path):
    touch(tmp_path, "real/inner/x", "real/data", "data")
    (tmp_path / "link").symlink_to(tmp_path / "real/inner")
    assert resolve_paths(f"{tmp_path}/link/../data", "read")[0].head(99) == b"real/data"


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("trian.csv", "Did you mean 'train.csv'"),
        ("*.npy", "no file that matches"),
        ("empty", "holds nothing"),
        ("pipe", "pipe or a device"),
        ([], "empty list"),
        ("", "needs a file"),
        (3, "but got 3"),
        ("nowhere://a", "cannot open nowhere://a"),
        ("memory://absent", "no file or folder"),
    ],
)
def test_bad_paths(tmp_path, monkeypatch, paths, message):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, "train.csv")
    os.mkdir("empty")
    os.mkfifo("pipe")
    with pytest.raises(fl.PlanError, match=message):
        resolve_paths(paths, "read")


def test_a_later_chdir_does_no_harm(tmp_path, monkeypatch, streaming):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", [1, 2])
    dataset = fl.read_numpy("a.npy", streaming=streaming)
    monkeypatch.chdir("/")
    assert dataset.to_numpy().tolist() == [1, 2]


def test_urls(tmp_path):
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{root}/{n}": n.encode() for n in ("b", "a", "_SUCCESS")})
    assert names(root) == names(f"{root}/") == names(f"{root}/*") == ["a", "b"]
    files = pickle.loads(pickle.dumps(resolve_paths(root, "read")))
    assert (files[1].head(9), files.left_out) == (b"b", ("_SUCCESS",))


def test_local_paths_load_nothing_heavy(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    code = """
        import sys, feedline as fl
        fl.read_numpy(sys.argv[1]).to_numpy()
        print(sorted({"fsspec", "pyarrow", "tqdm"} & sys.modules.keys()))
    """
    assert output_of(code, tmp_path) == "[]\n"


def test_a_state_survives_a_move_and_says_what_differs(tmp_path, streaming):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    for number in range(200):
        np.save(old / f"{number:03}.npy", [number])
    state = fl.read_numpy(old, streaming=streaming).state_dict()
    assert len(json.dumps(state)) < 600
    old.rename(new)
    fl.read_numpy(new, streaming=streaming).load_state_dict(state)
    for change, difference in [
        (lambda: np.save(new / "000.npy", [-1]), "content differs"),
        (lambda: np.save(new / "077.npy", [1, 2]), "size in bytes was"),
        (lambda: (new / "033.npy").rename(new / "033b.npy"), "list of files was"),
        ((new / "050.npy").unlink, "number of files was 200 and is now 199"),
    ]:
        change()
        with pytest.raises(fl.StateError, match=difference):
            fl.read_numpy(new, streaming=streaming).load_state_dict(state)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_stream_refuses_a_position_that_it_never_gave(tmp_path, suffix):
    (read, write), path = FORMATS[suffix], tmp_path / f"data.{suffix}"
    write(path, np.arange(20))
    plan = read(path, streaming=True)._plan
    for token in (-1, "3", [1.5, 2], [0, 1, "no encoding"]):
        with closing(Iteration(None)) as run, pytest.raises(fl.StateError, match="is damaged"):
            run.open(plan, 0, (0, token, 0, 0)).read(1)
