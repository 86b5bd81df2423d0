"""`read_text`."""

import gzip

import pytest

import feedline as fl
from feedline._formats import text
from feedline._formats.ranged import RangedFiles
from tests.contract.checks import check_contract
from tests.storage.web_server import web_server

TEXT = '\n  "one", é\n\x0ctwo\u2028\x85 \x0b\x1c \n\n \t\nthree, naïve\n\n'
ROWS = {
    "line": ["", '  "one", é', "\x0ctwo\u2028\x85 \x0b\x1c ", "", " \t", "three, naïve", ""],
    "paragraph": ['  "one", é\n\x0ctwo\u2028\x85 \x0b\x1c ', "three, naïve"],
    "file": [TEXT],
}


@pytest.mark.parametrize("streaming", [None, True])
@pytest.mark.parametrize("unit", ROWS)
def test_contract(tmp_path, monkeypatch, unit, streaming):
    monkeypatch.setattr(text, "PIECE_BYTES", 9)
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "b.txt").write_bytes(b"")
    (tmp_path / "c.txt.gz").write_bytes(gzip.compress(b"no end"))
    (tmp_path / "README.md").write_bytes(b"Not data.")
    options = {"unit": unit, "streaming": streaming, "encoding": "utf-8"}
    rows = check_contract(lambda: fl.read_text(tmp_path, **options))
    assert rows == [*ROWS[unit], *[""] * (unit == "file"), "no end"]


@pytest.mark.parametrize("unit", ROWS)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_ends_wherever_the_pieces_are_cut(tmp_path, monkeypatch, unit, end):
    (path := tmp_path / "a.txt").write_bytes(TEXT.replace("\n", end).encode())
    for size in range(1, 12):
        monkeypatch.setattr(text, "PIECE_BYTES", size)
        assert list(fl.read_text(path, unit=unit, encoding="utf-8", streaming=True)) == ROWS[unit]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings_are_found(tmp_path, encoding):
    lines = ["Le café est très chaud.", "", "Où est la bibliothèque, s'il vous plaît ?"]
    (path := tmp_path / "a.txt").write_text("\n".join(lines), encoding)
    assert list(fl.read_text(path)) == lines


def test_a_pattern_reads_web_pages_and_code(tmp_path):
    (tmp_path / "a.html").write_text("<!DOCTYPE html>")
    (tmp_path / "b.py").write_text("pass\n")
    assert list(fl.read_text(tmp_path / "*.*", unit="file")) == ["<!DOCTYPE html>", "pass\n"]


@pytest.mark.parametrize("streaming", [None, True])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ééé\n".encode() * 5 + b"a\xffb\n", r"Line 6 of .*a\.txt is not UTF-8"),
        (gzip.compress(b"line\n" * 100)[:-9], r"a\.txt"),
        (bytes(range(256)) * 4, "binary"),
    ],
)
def test_damage(tmp_path, content, message, streaming):
    (path := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(fl.DataError, match=message):
        list(fl.read_text(path, streaming=streaming))


@pytest.mark.parametrize("unit", ROWS)
def test_remote_files_are_read_by_ranges(tmp_path, monkeypatch, unit):
    monkeypatch.setattr(text, "PIECE_BYTES", 300_000)
    content = "".join(f"{n} {'é' * 99}{TEXT}" for n in range(5000)).replace("\n", "\r\n")
    (path := tmp_path / "a.txt").write_bytes(content.encode("utf-8-sig"))
    (other := tmp_path / "b.txt").write_bytes(b"")
    local = fl.read_text([path, other], unit=unit)
    with web_server() as web:
        remote = fl.read_text(web.put_files([path, other]), unit=unit)
        assert isinstance(remote._plan, RangedFiles)
        assert remote.state_dict() == local.state_dict()
        here, there = (rows.shuffle_chunks(4 << 20, seed=0) for rows in (local, remote))
        assert list(here) == list(there)


def test_a_folder_gives_no_side_file_that_is_named_after_a_text(tmp_path):
    for name in ("a.txt", "a.txt.1", "a.txt.json", "a.txt.csv", "a.txt.idx"):
        (tmp_path / name).write_text(name)
    assert list(fl.read_text(tmp_path)) == ["a.txt", "a.txt.1"]
