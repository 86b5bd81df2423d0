import pytest

import feedline as fl
from tests.contract.checks import check_contract
from tests.storage.web_server import web_server

NAMES = ["no/1.wav", "no/deep/2.wav", "yes/3.wav"]


def made(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(name.encode())
    return folder


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return made(tmp_path / "words", *NAMES, ".DS_Store", "yes/._3.wav", "yes/3.wav.bak")


@pytest.mark.parametrize(
    "paths", ["words", "words/", "words/**/*.wav", [f"words/{name}" for name in NAMES]], ids=str
)
def test_a_folder_a_pattern_and_a_list_give_the_same(words, paths):
    found = check_contract(lambda: fl.read_files(paths, labels=True))
    assert found == [
        {"data": name.encode(), "label": int(name > "x"), "path": f"words/{name}"} for name in NAMES
    ]
    assert fl.read_files(paths, labels=True).class_names == ["no", "yes"]
    assert list(fl.read_files(paths).element_spec) == ["data", "path"]


def test_one_file_and_the_order_of_a_list(words):
    assert list(fl.read_files("words/no/1.wav")) == [
        {"data": b"no/1.wav", "path": "words/no/1.wav"}
    ]
    mixed = fl.read_files(["words/yes/3.wav", words / "no/1.wav"], labels=True).to_numpy()
    assert mixed["label"].tolist() == [1, 0]
    assert mixed["path"].tolist() == [str(words / "yes/3.wav"), str(words / "no/1.wav")]


def test_a_part_of_the_classes_keeps_its_labels(words):
    part = fl.read_files("words/yes/*.wav", labels=True, class_names=["no", "yes"])
    assert [(row["label"], row["path"]) for row in part] == [(1, "words/yes/3.wav")]


def test_a_readme_beside_the_classes_is_left_out_and_a_sound_there_is_told(words):
    made(words, "README.md", "LICENSE", "list.txt")
    assert "README.md" in fl.read_files(words, labels=True).explain()
    assert len(fl.read_files(words)) == 6
    with pytest.warns(fl.FeedlineWarning, match="loose.wav"):
        assert len(fl.read_files(made(words, "loose.wav"), labels=True)) == 3


def test_folders_that_are_no_classes(tmp_path):
    with pytest.raises(fl.PlanError, match="look like the splits"):
        fl.read_files(made(tmp_path / "a", "train/x/1.wav", "test/x/2.wav"), labels=True)
    with pytest.raises(fl.PlanError, match="none in a class folder"):
        fl.read_files(made(tmp_path / "b", "1.wav"), labels=True)
    with pytest.raises(fl.PlanError, match=r"found no files .* only .DS_Store"):
        fl.read_files(made(tmp_path / "c", ".DS_Store"))


def test_files_are_read_when_needed_and_a_change_is_an_error(words):
    files = fl.read_files("words")
    (words / "yes/3.wav").write_bytes(b"other")
    assert len(list(files.select("path"))) == 3
    with pytest.raises(fl.DataError, match="words/yes/3.wav cannot be read: it has changed"):
        list(files)


def test_signed_urls_and_a_change_at_the_same_size():
    with web_server() as server:
        server.files |= {"d/no/1": b"abc", "d/yes/2": b"def"}
        urls = [f"http://{server.host}/{name}?token=topsecret99" for name in server.files]
        files = fl.read_files(urls, labels=True)
        rows = list(files)
        assert [(row["data"], row["label"]) for row in rows] == [(b"abc", 0), (b"def", 1)]
        assert [path for _, path, _ in server.requests if "topsecret" not in path] == []
        assert "topsecret" not in f"{rows}{files.explain()}{files.state_dict()}"
        server.files["d/yes/2"] = b"xyz"
        with pytest.raises(fl.DataError, match="yes/2 has changed"):
            list(files)
