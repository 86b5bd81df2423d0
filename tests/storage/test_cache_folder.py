import gzip
import io
import os
import platform
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import feedline as fl
from feedline._storage import progress
from feedline._storage.cached_reads import cached_columns
from feedline._storage.paths import resolve_paths
from tests.storage.samples import FORMATS, ids_in, idx_bytes, output_of, python

BUILDER = """
    import sys, time, numpy as np
    from feedline._storage.cached_reads import cached_columns
    from feedline._storage.paths import resolve_paths

    def fill(writer):
        writer.append(np.arange(5))
        print("building", flush=True)
        time.sleep(float(sys.argv[2]))
        writer.append(np.arange(5))

    print(len(cached_columns(resolve_paths(sys.argv[1], "read"), "test", (), fill)))
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_bytes(b"abc")
    return tmp_path / "source"


def load(path, options=()):
    """The file's bytes, and whether they had to be read."""
    calls = []

    def fill(writer):
        calls.append(path)
        writer.append(np.frombuffer(path.read_bytes(), np.uint8))

    store = cached_columns(resolve_paths(path, "read"), "test", options, fill)
    return store.columns.take(np.arange(len(store))).tobytes(), bool(calls)


def entries(cache):
    return [path for path in cache.glob("*/*") if path.is_dir()]


def test_an_entry_is_reused_for_the_same_options_only(cache, source):
    assert [load(source), load(source), load(source, 1)] == [
        (b"abc", True),
        (b"abc", False),
        (b"abc", True),
    ]


def test_small_data_needs_no_disk(cache, source, monkeypatch):
    monkeypatch.delenv("FEEDLINE_MEMORY_BYTES")
    assert load(source) == (b"abc", True)
    assert not list(cache.iterdir())


def test_an_edit_that_keeps_size_and_time_is_noticed(cache, source):
    source.write_bytes(bytes(100_000))
    load(source)
    before, edited = source.stat(), bytes(20_000) + b"!" + bytes(79_999)
    while source.stat().st_ctime_ns == before.st_ctime_ns:
        source.write_bytes(edited)
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(source) == (edited, True)
    assert len(entries(cache)) == 1


@pytest.mark.parametrize("name", ["shared.bin", "columns.json", "entry.json"])
@pytest.mark.parametrize(
    "harm",
    [os.unlink, lambda path: os.truncate(path, 1)],
    ids=["deleted", "cut"],
)
def test_a_damaged_entry_is_rebuilt(cache, source, name, harm):
    load(source)
    harm(entries(cache)[0] / name)
    assert [load(source), load(source)] == [(b"abc", True), (b"abc", False)]


def test_the_folder_may_be_deleted_and_others_files_stay(cache, source):
    load(source)
    theirs = entries(cache)[0].parent / "thesis.part"
    theirs.mkdir()
    source.write_bytes(b"abcd")
    load(source)
    assert theirs.exists()
    shutil.rmtree(cache)
    assert load(source) == (b"abcd", True)


def test_a_source_that_changes_while_it_is_read_leaves_no_entry(cache, source):
    def fill(writer):
        writer.append(np.arange(3))
        source.write_bytes(b"longer")

    with pytest.raises(fl.DataError, match="has changed"):
        cached_columns(resolve_paths(source, "read"), "test", (), fill)
    assert not entries(cache)


def test_nothing_is_written_beside_the_data(cache, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(idx_bytes(np.arange(3, dtype="u1"), 8)))
    tmp_path.chmod(0o555)
    assert fl.read_idx(tmp_path).to_numpy().tolist() == [0, 1, 2]
    assert os.listdir(tmp_path) == ["a.gz"]
    tmp_path.chmod(0o755)


def test_an_unusable_folder_is_a_clear_error(cache, source, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(source / "below-a-file"))
    with pytest.raises(fl.DataError, match="set FEEDLINE_CACHE_DIR to another folder"):
        load(source)


@pytest.mark.slow
def test_several_processes_build_once(cache, source):
    builders = [
        subprocess.Popen(python(BUILDER, source, 0.5), stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    outputs = sorted(builder.communicate(timeout=120)[0] for builder in builders)
    assert outputs == ["10\n"] * 3 + ["building\n10\n"]
    assert len(entries(cache)) == 1


def test_a_killed_builder_blocks_nobody_and_its_litter_goes(cache, source):
    with subprocess.Popen(python(BUILDER, source, 100), stdout=subprocess.PIPE) as builder:
        builder.stdout.readline()
        load(source, "while it lives")
        assert len(list(cache.glob("*/*.part"))) == 1
        builder.kill()
    load(source, "another entry")
    assert not list(cache.glob("*/*.part"))
    assert load(source) == (b"abc", True)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["npz", "tar", "csv", "jsonl", "parquet", "tfrecord"])
def test_a_full_disk_leaves_nothing_to_serve(cache, tmp_path, suffix):
    (reader, write), path = FORMATS[suffix], tmp_path / f"data.{suffix}"
    write(path, np.arange(3000))
    if suffix in ("npz", "tfrecord"):  # As they are, these need no copy.
        if suffix == "npz":
            np.savez_compressed(path, cls=np.arange(3000))
        else:
            path.write_bytes(gzip.compress(path.read_bytes()))
    code = """
        import resource, sys, feedline as fl
        sys.dont_write_bytecode = True  # The limit would cut those files too.
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        try:
            getattr(fl, sys.argv[1])(sys.argv[2]).to_numpy()
        except fl.DataError as error:
            print(error)
    """
    assert "cannot take what was read from" in output_of(code, reader.__name__, path)
    assert not entries(cache)
    assert ids_in(reader(path).to_numpy()) == list(range(3000))


@pytest.mark.parametrize("on_terminal", [True, False])
def test_progress_is_a_bar_on_a_terminal_and_rare_lines_elsewhere(
    tmp_path, monkeypatch, on_terminal
):
    class Screen(io.StringIO):
        def isatty(self):
            return on_terminal

    (tmp_path / "a").write_bytes(gzip.compress(idx_bytes(np.zeros(2 << 20, "u1"), 8), 0))
    monkeypatch.setattr(sys, "stderr", Screen())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    fl.read_idx(tmp_path)
    assert ("Fetching" in sys.stderr.getvalue()) == on_terminal
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    fl.read_idx(tmp_path)
    assert ("Fetching: 2 of 2 MB\n" in sys.stderr.getvalue()) != on_terminal


def test_what_another_machine_wrote_stays_for_a_day(cache, source, monkeypatch):
    """It may have its own copy of the files under the same path, or locks that we cannot see."""
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(platform, "node", lambda: "another machine")
        load(source)
    (theirs,) = entries(cache)
    building = shutil.copytree(theirs, f"{theirs}.0123.part")
    source.write_bytes(b"ours")
    assert load(source) == (b"ours", True)
    assert theirs.exists()
    assert os.path.exists(building)
    tomorrow = time.time() + 25 * 60 * 60
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    source.write_bytes(b"newer")
    assert load(source) == (b"newer", True)
    assert len(entries(cache)) == 1
    assert not os.path.exists(building)
