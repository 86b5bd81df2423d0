import gc
import gzip
import os
import shutil
import subprocess
import time

import numpy as np
import pytest

import feedline as fl
from feedline._storage import cache_folder
from feedline._storage.cache_folder import Entry
from feedline._storage.paths import resolve_paths
from tests.storage.samples import python


@pytest.fixture
def use(cache, tmp_path, monkeypatch):
    """Opens the entry of 1,000 bytes for a name. It is in use while the result is held."""
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "3500")

    def use(name):
        if not (source := tmp_path / name).exists():
            source.write_text(name)
        files = resolve_paths(source, "read")
        with Entry(files, "test", ()) as entry:
            if not entry.is_whole():
                (entry.start() / name).write_bytes(bytes(1000))
                entry.publish()
        return files

    return use


def kept(cache):
    return sorted(path.name for path in cache.glob("*/*/*") if not path.suffix)


def use_in_turn(use, names):
    for name in names:
        use(name)
        time.sleep(0.02)  # The times of folders are coarse.


def test_the_least_recently_used_entry_goes(cache, use):
    use_in_turn(use, "abcad")
    assert kept(cache) == ["a", "c", "d"]


def test_an_entry_in_use_stays_however_old(cache, use):
    held = use("a")
    use_in_turn(use, "bcde")
    assert kept(cache) == ["a", "d", "e"]
    del held


def test_another_process_keeps_its_entry_until_it_is_killed(cache, use, tmp_path):
    use("a")
    code = """
        import sys
        from feedline._storage.cache_folder import Entry
        from feedline._storage.paths import resolve_paths

        with Entry(files := resolve_paths(sys.argv[1], "read"), "test", ()) as entry:
            assert entry.is_whole()
        print(flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(code, tmp_path / "a"), **pipes) as other:
        other.stdout.readline()
        use_in_turn(use, "bcd")
        assert kept(cache) == ["a", "c", "d"]
        other.kill()
    use("e")
    assert kept(cache) == ["c", "d", "e"]


def test_a_reader_that_comes_during_a_removal_keeps_its_entry(cache, use, monkeypatch):
    use_in_turn(use, "abc")
    is_leased, held = cache_folder.is_leased, []

    def is_leased_and_then_used(folder):
        answer = is_leased(folder)
        if (folder / "a").exists() and not held:
            held.append(None)
            held.append(use("a"))
        return answer

    monkeypatch.setattr(cache_folder, "is_leased", is_leased_and_then_used)
    use("d")
    assert "a" in kept(cache)
    assert len(kept(cache)) == 3
    assert Entry(held[1], "test", ()).is_whole()


def test_room_is_made_before_an_entry_of_known_size_is_written(cache, use, tmp_path):
    use_in_turn(use, "abc")
    with Entry(resolve_paths(tmp_path / "c", "read"), "other", ()) as entry:
        entry.start(expected_bytes=2000)
        assert kept(cache) == ["c"]


def test_a_lower_limit_holds_for_a_run_that_builds_nothing(cache, use, monkeypatch):
    use_in_turn(use, "abc")
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "1500")
    use("a")
    assert kept(cache) == ["a"]


def test_many_entries_stay_within_the_limit_with_few_listings(cache, use, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "100000")
    listings, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(path) or listdir(path))
    for number in range(300):
        use(str(number))
    assert len(listings) < 100
    assert len(kept(cache)) == 100


def test_data_over_the_limit_is_read_whole_and_goes_afterwards(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "1000")
    path = tmp_path / "rows.csv.gz"
    path.write_bytes(gzip.compress(b"a,b\n" + b"".join(b"%d,1\n" % i for i in range(5000))))
    with pytest.warns(fl.FeedlineWarning, match="FEEDLINE_CACHE_BYTES is 1,000") as warned:
        ds = fl.read_csv(path)
    assert np.array_equal(next(iter(ds.batch(5000)))["a"], np.arange(5000))
    del ds, warned
    gc.collect()
    assert not list(cache.glob("*/*/*"))


def test_the_default_is_half_of_the_room_and_keeps_the_last_entries(cache, use, monkeypatch):
    monkeypatch.delenv("FEEDLINE_CACHE_BYTES")
    usage = shutil.disk_usage(cache)

    def small_disk(_):
        return usage._replace(free=5000 - 1000 * len(kept(cache)))

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    use_in_turn(use, "abcd")
    assert kept(cache) == ["c", "d"]
    held = [use(name) for name in "wxyz"]
    del held
    assert kept(cache) == ["w", "x", "y", "z"]


def test_a_limit_that_is_no_number_is_refused(use, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_BYTES", "10 GB")
    with pytest.raises(fl.PlanError, match="FEEDLINE_CACHE_BYTES must be a whole number"):
        use("a")
