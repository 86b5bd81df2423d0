"""A cache on disk after a kill, a full disk, a race and a cut."""

import gc
import os
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

import feedline as fl

ROWS = 400
SCRIPT = f"""
import os, resource, signal, sys
import numpy as np
import feedline as fl
from feedline._ops.caching import contents

path, kind, fault = sys.argv[1:]
contents.PIECE_BYTES = 100_000

def pause(*_):
    print("paused", flush=True)
    sys.stdin.readline()

def widen(x):
    print("called", file=sys.stderr)
    return np.full(500, x)

if fault == "publishing":
    os.fsync = pause
if fault.isdecimal():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(fault), int(fault)))
rows = fl.range({ROWS}).map(widen)
rows = rows.filter(lambda _: True) if kind == "stream" else rows
seen = []
for row in rows.cache(path).shuffle(10):
    seen += set(row.tolist())
    if fault == "filling" and len(seen) == {ROWS} // 2:
        pause()
print(sorted(seen) == list(range({ROWS})))
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses signals and file limits")


@pytest.fixture(params=["indexed", "stream"])
def start(request, tmp_path):
    (script := tmp_path / "fill.py").write_text(SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with ExitStack() as running:

        def started(fault="none"):
            command = [sys.executable, script, tmp_path / "cache", request.param, fault]
            process = running.enter_context(subprocess.Popen(command, text=True, **pipes))
            running.callback(process.kill)
            return process

        yield started


def calls_of(process):
    """How often the function ran, in a run that gave all the data."""
    out, err = process.communicate("\n", timeout=120)
    assert out.split() == ["True"], err
    return err.count("called")


def names(tmp_path):
    return sorted(path.suffix or "entry" for path in (tmp_path / "cache").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["filling", "publishing"])
def test_a_kill(start, moment, tmp_path):
    process = start(moment)
    assert process.stdout.readline() == "paused\n"
    process.kill()
    process.wait()
    assert names(tmp_path) == [".part"]
    assert calls_of(start()) == ROWS
    assert names(tmp_path) == ["entry"]
    assert calls_of(start()) == 0


@pytest.mark.slow
@pytest.mark.parametrize("room", [50_000, 1_000_000], ids=["a piece", "the whole"])
def test_a_disk_that_takes_no_more(start, room, tmp_path):
    _, err = start(str(room)).communicate(timeout=120)
    assert "DataError: cache('cache') at fill.py" in err
    assert "File too large. Nothing was kept." in err
    assert names(tmp_path) == []
    assert calls_of(start()) == ROWS


@pytest.mark.slow
def test_two_processes_fill_at_once(start, tmp_path):
    both = [start("filling"), start("filling")]
    assert [process.stdout.readline() for process in both] == ["paused\n"] * 2
    assert names(tmp_path) == [".part", ".part"]
    for process in both:
        process.stdin.write("\n")
        process.stdin.flush()
    assert [calls_of(process) for process in both] == [ROWS, ROWS]
    assert names(tmp_path) == ["entry"]
    assert calls_of(start()) == 0


def build(path, k=1):
    return fl.range(3000).map(lambda x: (x + k, str(x))).cache(path)


def is_right(dataset, k=1):
    return list(dataset) == [(x + k, str(x)) for x in range(3000)]


@pytest.mark.parametrize("name", ["shared.bin", "columns.json"])
@pytest.mark.parametrize("damage", ["cut", "emptied", "deleted"])
def test_a_damaged_file_is_noticed_and_rebuilt(tmp_path, name, damage):
    assert is_right(earlier := build(tmp_path))
    (file,) = tmp_path.glob(f"*/{name}")
    size = file.stat().st_size
    file.unlink() if damage == "deleted" else os.truncate(file, (size - 1) * (damage == "cut"))
    assert is_right(earlier)
    assert is_right(build(tmp_path))
    assert file.stat().st_size == size


def test_a_file_cut_during_an_epoch_is_an_error(tmp_path):
    rows = iter(fl.from_arrays(np.zeros((3000, 100))).materialize(tmp_path))
    next(rows)
    os.truncate(*tmp_path.glob("*/shared.bin"), 10)
    with pytest.raises(fl.DataError, match="cut while in use"):
        list(rows)


def test_a_break_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline._ops.caching.contents.PIECE_BYTES", 20_000)
    for number, _ in enumerate(build(tmp_path)):
        if number == 2000:
            assert [path.suffix for path in tmp_path.iterdir()] == [".part"]
            break
    gc.collect()
    assert not list(tmp_path.iterdir())
    assert is_right(build(tmp_path))


def test_only_our_own_files_are_ever_removed(tmp_path):
    assert is_right(build(tmp_path))
    (entry,) = tmp_path.iterdir()
    (elsewhere := tmp_path / "data").mkdir()
    theirs = [entry / "notes.txt", tmp_path / "columns.json", elsewhere / "0.bin"]
    for file in theirs:
        file.write_text("mine")
    entry.with_name(entry.name[:-32] + "0" * 32).symlink_to(elsewhere)
    assert is_right(build(tmp_path, 2), 2)
    assert list(entry.iterdir()) == [entry / "notes.txt"]
    with pytest.raises(fl.DataError, match="not empty"):
        list(build(tmp_path))
    assert [file.read_text() for file in theirs] == ["mine"] * 3


def test_the_parts_of_a_split_share_a_folder(tmp_path):
    for part in fl.range(20).split(test=0.5):
        part.materialize(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_ctrl_c_while_a_row_is_kept_mixes_up_no_rows(monkeypatch):
    from feedline._ops.caching import contents

    weighed, weigh = [], contents.column_bytes

    def interrupting(leaf):
        weighed.append(leaf)
        if len(weighed) == 5:
            raise KeyboardInterrupt
        return weigh(leaf)

    monkeypatch.setattr(contents, "column_bytes", interrupting)
    rows = fl.range(20).map(abs).cache()
    with pytest.raises(KeyboardInterrupt):
        list(rows)
    for epoch in range(2):
        rows.set_epoch(epoch)
        assert list(rows) == list(range(20))
