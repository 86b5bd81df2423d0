import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import feedline as fl
from feedline.cli import main
from tests.storage.samples import FORMATS, ids_in, tar_bytes

NAMES = {"tar": "webdataset", "txt": "csv"}


@pytest.fixture
def run(capsys):
    def command(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return command


@pytest.fixture
def inspected(run):
    def findings(*arguments):
        status, output = run("inspect", "--json", *arguments)
        assert status == 0, output
        return json.loads(output)

    return findings


def written(folder, suffix, count=30):
    """Under a name that tells nothing."""
    FORMATS[suffix][1](folder / f"a.{suffix}", np.arange(count))
    return (folder / f"a.{suffix}").rename(folder / "data")


@pytest.mark.parametrize(
    ("suffix", "packed"),
    [(s, p) for s in FORMATS for p in (False, True) if not (p and s in ("npz", "parquet"))],
)
def test_the_format_is_told_by_content(run, inspected, tmp_path, suffix, packed):
    path = written(tmp_path, suffix)
    if packed:
        path.write_bytes(gzip.compress(path.read_bytes()))
    found = inspected(path)
    assert (found["format"], found["rows"]) == (NAMES.get(suffix, suffix), 30)
    assert (found["compression"], len(found["sample"])) == ("gzip" if packed else None, 3)
    assert len(eval(found["python"], {"fl": fl})) == 30
    assert run("verify", path) == (0, f"Read 30 rows as {found['format']}: no damage.\n")


@pytest.mark.slow
def test_every_real_file(run, inspected, real_data, expected):
    for name, answer in expected.items():
        if answer["format"] == "image" or answer.get("ambiguous"):
            continue
        found = inspected(real_data / name)
        assert found["format"] == answer["format"].replace("table", "csv"), name
        rows = answer.get("rows", answer.get("records", answer.get("samples", found["rows"])))
        assert found["rows"] == len(eval(found["python"], {"fl": fl})) == rows, name
        assert run("verify", real_data / name)[0] == 0, name


def test_the_text_and_the_json(run, inspected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", x=np.full((2, 9), np.nan, "f4"), y=["a", "b"], other=[1])
    assert run("inspect", "a.npz", "--rows", 1)[1].splitlines() == [
        "format  npz",
        f"size    1 file, {os.path.getsize('a.npz')} bytes",
        "rows    2",
        "schema",
        "  x  float32[9]",
        "  y  str",
        "first rows",
        "  {'x': [None, None, None, None, None, None, None, None, '...'], 'y': 'a'}",
        "notes",
        "  Its other arrays have other lengths: other (1,).",
        "python",
        """  fl.read_numpy("a.npz", columns=['x', 'y'])""",
    ]
    assert inspected("a.npz")["schema"][0] == {"name": "x", "dtype": "float32", "shape": [9]}


def test_a_large_file_is_counted_without_a_copy(inspected, tmp_path, cache, monkeypatch):
    monkeypatch.setattr("feedline.cli.LARGE_REMOTE_BYTES", 10)
    assert inspected(written(tmp_path, "csv"))["rows"] == 30
    assert not list(cache.iterdir())


def test_options_reach_the_reader(run, inspected, tmp_path):
    path = written(tmp_path, "txt")
    found = inspected(path, "--format", "matrix", "-o", "dtype=float64")
    assert found["schema"] == [{"name": None, "dtype": "float64", "shape": [2]}]
    assert ids_in(eval(found["python"], {"fl": fl}).to_numpy()) == list(range(30))
    status, output = run("inspect", path, "-o", "headr=False")
    assert (status, "no argument 'headr'" in output) == (2, True)


def test_what_cannot_be_read(run, tmp_path):
    (tmp_path / "noise").write_bytes(bytes(range(256)))
    for path, status, words in [("noise", 1, "no format that"), ("absent", 2, "no file or")]:
        for command in ("inspect", "verify"):
            result = run(command, tmp_path / path)
            assert (result[0], words in result[1]) == (status, True)


@pytest.mark.parametrize("suffix", sorted(FORMATS.keys() - {"csv", "txt"}))
def test_verify_names_each_cut_file_and_goes_on(run, tmp_path, suffix):
    paths = [tmp_path / f"{number}.{suffix}" for number in range(4)]
    for path in paths:
        FORMATS[suffix][1](path, np.arange(31))
    for path in paths[::2]:
        os.truncate(path, path.stat().st_size // 2 + 3)
    status, output = run("verify", tmp_path)
    assert status == 1
    assert [path.name in output for path in paths] == [True, False, True, False]


def test_verify_names_each_damaged_record(run, tmp_path):
    path = tmp_path / "a.tfrecord"
    fl.write_tfrecord([{"word": b"word %02d" % n} for n in range(20)], path)
    path.write_bytes(path.read_bytes().replace(b"d 00", b"d X0").replace(b"d 11", b"d X1"))
    status, output = run("verify", path)
    lines = [line.lower() for line in output.splitlines()]
    assert (status, "record 0 " in lines[0], "record 11 " in lines[1]) == (1, True, True)
    assert lines[2] == "read 18 rows as tfrecord: damage in 2 places."


@pytest.mark.parametrize(
    ("content", "places"),
    [
        (b"a,b\n" + b"1,2\n" * 50 + b"3\n" + b"1,2\n" * 50 + b"4\n1,2\n", ["ine 52 ", "ine 103 "]),
        (b'{"a": 1}\n{"a": \n{"a": 3}\nnonsense\n', ["ine 2 ", "ine 4 "]),
        (tar_bytes([("1.txt", b"\xff"), ("2.txt", b""), ("3.txt", b"\xfe")]), ["'1'", "'3'"]),
    ],
    ids=["csv", "jsonl", "tar"],
)
def test_verify_names_each_damaged_line(run, tmp_path, content, places):
    (tmp_path / "data").write_bytes(content)
    status, output = run("verify", tmp_path / "data")
    *lines, _ = output.splitlines()
    assert status == 1
    assert [place in line for place, line in zip(places, lines, strict=True)] == [True, True]


def test_a_late_field_is_not_damage(run, tmp_path):
    members = [(f"{number}.jpg", b"") for number in range(1100)]
    (tmp_path / "a.tar").write_bytes(tar_bytes([*members, ("1099.txt", b"late")]))
    assert run("verify", tmp_path) == (0, "Read 1,100 rows as webdataset: no damage.\n")


def test_a_folder_of_images(run, inspected, tmp_path):
    from PIL import Image

    for name in ("cat/1.png", "dog/1.png", "dog/2.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (9, 9)).save(tmp_path / name)
    found = inspected(tmp_path)
    assert (found["format"], found["rows"]) == ("images", 3)
    os.truncate(tmp_path / "dog/1.png", 45)
    status, output = run("verify", tmp_path)
    assert (status, "dog/1.png" in output, "Read 2 rows" in output) == (1, True, True)


def test_as_a_module(tmp_path):
    path = written(tmp_path, "npy")
    os.truncate(path, 200)
    command = [sys.executable, "-m", "feedline", "verify", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr, "9 of 30 rows" in done.stdout) == (1, "", True)


@pytest.mark.parametrize("suffix", ["csv", "npy", "tfrecord"])
def test_verify_reads_every_split_of_a_folder_and_no_side_file(tmp_path, capsys, suffix):
    for split in ("train", "test"):
        FORMATS[suffix][1](tmp_path / f"{split}.{suffix}", np.arange(50))
    (tmp_path / "README.md").write_text("Notes")
    assert main(["verify", str(tmp_path)]) == 0
    assert "Read 100 rows" in capsys.readouterr().out
