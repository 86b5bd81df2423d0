import os
import sys
import tracemalloc

import pytest

import feedline as fl
from feedline._ops import extras
from feedline._runtime.limits import usable_cores
from tests.contract.checks import check_contract
from tests.ops.decoding.recordings import sound
from tests.storage.web_server import web_server

PIXEL = b"P6 1 1 255 abc"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files/sub").mkdir(parents=True)
    for name in ("a.ppm", "b.ppm", "sub/c.ppm"):
        (tmp_path / "files" / name).write_bytes(PIXEL + name.encode())
    return tmp_path / "files"


def table(*names):
    return fl.from_arrays({"file": list(names), "n": range(len(names))})


def test_a_table_of_names_keeps_the_contract(folder):
    names = ["a.ppm", "sub/c.ppm", "sub\\c.ppm", str(folder / "b.ppm")]
    found = check_contract(lambda: table(*names).load_files("file", root=folder))
    assert [row["file"][len(PIXEL) :] for row in found] == [b"a.ppm", *[b"sub/c.ppm"] * 2, b"b.ppm"]
    check_contract(lambda: table(*names).batch(3).load_files("file", root=folder))


def test_only_the_rows_and_fields_in_use_are_read(folder):
    files = table("a.ppm", "gone").load_files("file", root=folder)
    assert len(list(files.take(1))) == 1
    assert files.select("n").to_numpy()["n"].tolist() == [0, 1]


def test_a_later_change_of_directory_changes_nothing(folder, monkeypatch):
    monkeypatch.chdir(folder)
    files = table("a.ppm").load_files("file")
    monkeypatch.chdir("sub")
    assert files.peek()["file"].endswith(b"a.ppm")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gone.ppm", "files/gone.ppm', which cannot be read(.|\n)*root="),
        ("a", "ends in '.ppm'"),
        (" a.ppm", "Strip the spaces"),
        ("sub", "a folder, a pipe"),
        ("pipe", "a folder, a pipe"),
        ("huge", "a row may have 2 GiB"),
        (None, "is missing"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_or_counted(folder, name, words):
    os.mkfifo(folder / "pipe")
    with open(folder / "huge", "wb") as sparse:
        sparse.truncate(3 << 30)
    with pytest.raises(fl.DataError, match=f"row 1 (.|\n)*{words}"):
        list(table("a.ppm", name).load_files("file", root=folder))
    kept = table("a.ppm", name).load_files("file", root=folder, on_error="skip")
    with pytest.warns(fl.FeedlineWarning):
        assert (len(list(kept)), kept.skipped) == (1, 1)


def test_a_list_of_names_is_no_path(folder):
    rows = fl.from_sequence([{"frames": ["a.ppm", "a.ppm"]}])
    for data in (rows, rows.batch(1), rows.filter(bool)):
        with pytest.raises(fl.DataError, match="where a path is needed"):
            list(data.load_files("frames", root=folder))


def test_mistakes_at_the_line_that_makes_them(folder):
    with pytest.raises(fl.PlanError, match="found no folder"):
        table("a.ppm").load_files("file", root=folder / "gone")
    with pytest.raises(fl.PlanError, match="is int64, where a path is needed"):
        table("a.ppm").load_files("n")


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_decoder_names_the_file(folder, shuffles):
    (folder / "b.ppm").write_bytes(b"no image")
    files = table("a.ppm", "b.ppm").load_files("file", root=folder)
    files = files.shuffle(seed=0).map(lambda row: row) if shuffles else files
    with pytest.raises(fl.DataError, match=r"row 1 of .*files/b.ppm"):
        list(files.decode_image("file"))


def test_a_decoder_names_the_file_in_a_stream(folder):
    (folder / "b.ppm").write_bytes(b"no image")
    files = table("a.ppm", "b.ppm").filter(lambda _: True).load_files("file", root=folder)
    with pytest.raises(fl.DataError, match=r"row 1 of .*files/b.ppm"):
        list(files.decode_image("file"))


def test_a_cache_on_disk_notices_a_changed_file(folder, tmp_path):
    def contents():
        files = table("a", "b").map(lambda row: f"{row['file']}.ppm").load_files(root=folder)
        return list(files.cache(tmp_path / "cache"))

    assert contents()[1].endswith(b"b.ppm")
    (folder / "b.ppm").write_bytes(b"new")
    assert contents()[1] == b"new"


def test_urls_are_fetched_and_their_secrets_stay_hidden():
    with web_server() as server:
        server.files |= {"d/a.bin": b"abc", "d/empty": b""}
        root = f"http://{server.host}/d?token=topsecret99"
        names = ["a.bin", f"http://{server.host}/d/a.bin", "empty", "gone"]
        files = table(*names).load_files("file", root=root)
        assert [row["file"] for row in files.take(3)] == [b"abc", b"abc", b""]
        with pytest.raises(fl.DataError, match="d/gone") as caught:
            list(files)
        assert "topsecret" not in str(caught.value) + files.explain() + str(files.state_dict())
        server.refusal = 403
        with pytest.raises(fl.DataError, match="403"):
            list(table(*names).load_files("file", root=root, on_error="skip"))


@pytest.mark.parametrize(("module", "extra"), [("soxr", "audio"), ("av", "video")])
def test_a_missing_extra_is_named(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    extras.library.cache_clear()
    options = {"frames": 1} if extra == "video" else {}
    with pytest.raises(fl.PlanError, match=f"{extra} extra: pip install .*{module}"):
        getattr(table(b"a"), f"decode_{extra}")("file", **options)


@pytest.mark.parametrize("from_table", [False, True])
def test_a_batch_of_clips_does_not_hold_its_files(tmp_path, from_table):
    (tmp_path / "0").write_bytes(content := sound(30))
    for number in range(1, 48):
        (tmp_path / str(number)).hardlink_to(tmp_path / "0")
    files = fl.read_files(tmp_path).select("data")
    if from_table:
        files = fl.from_arrays({"data": list(map(str, tmp_path.iterdir()))}).load_files("data")
    clips = files.shuffle(seed=0).decode_audio("data", duration=0.01, sample_rate=16_000).batch(48)
    tracemalloc.start()
    (batch,) = clips
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch["data"].shape == (48, 160)
    assert peak < (usable_cores() + 4) * len(content)


def test_a_decoder_that_skips_does_not_skip_a_missing_file(tmp_path):
    sounds = table("gone").load_files("file", root=tmp_path)
    with pytest.raises(fl.DataError, match="gone', which cannot be read"):
        list(sounds.decode_audio("file", sample_rate=8000, on_error="skip"))
