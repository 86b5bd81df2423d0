"""Sources that change, and jobs that share a cache folder."""

import gc
import gzip
import io
import os
import shutil
import signal
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl
from feedline._kernels import backend
from feedline._storage import ranges
from feedline._storage.paths import resolve_paths
from feedline._storage.random_access import mapped
from tests.storage.samples import FORMATS, ids_in, output_of, python

needs_guard = pytest.mark.skipif(not hasattr(backend.native, "guard_map"), reason="is native")


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def entries(cache):
    gc.collect()
    return [path for path in cache.glob("*/*") if path.is_dir()]


def change_mode(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.chmod(before.st_mode)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("put", [os.replace, shutil.copy2], ids=["renamed", "in place"])
def test_a_file_of_the_same_size_and_time_is_told_from_a_new_mode(tmp_path, suffix, put):
    (read, write), path = FORMATS[suffix], tmp_path / f"a.{suffix}"
    write(path, np.arange(10, 20))
    rows = read(path, streaming=True)
    change_mode(path)
    os.link(path, tmp_path / "link")
    assert ids_in(rows.to_numpy()) == list(range(10, 20))
    (other := tmp_path / "other").write_bytes(path.read_bytes()[::-1])
    shutil.copystat(path, other)
    put(other, path)
    with pytest.raises(fl.DataError, match="has changed since the dataset was built"):
        rows.to_numpy()


@needs_guard
def test_a_file_that_is_cut_under_its_map_is_an_error(tmp_path):
    (path := tmp_path / "a").write_bytes(b"\1" * 100_000)
    (file,) = resolve_paths(path, "read")

    def total():
        with mapped(file) as content:
            os.truncate(path, 10)
            return content.sum()

    with pytest.raises(fl.DataError, match="it had 100,000 bytes and has 10"):
        total()


@needs_guard
def test_the_zeros_of_a_failed_map_are_never_served(tmp_path):
    (path := tmp_path / "a").write_bytes(b"\1" * 100_000)
    (file,), before = resolve_paths(path, "read"), path.stat()

    def total(interrupted):
        with mapped(file) as content:
            if interrupted:
                os.truncate(path, 0)
                content.sum()
                path.write_bytes(b"\1" * 100_000)
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            return content.sum()

    with pytest.raises(fl.DataError, match="was cut, or its disk has failed"):
        total(interrupted=True)
    assert total(interrupted=False) == 100_000


@needs_guard
@pytest.mark.slow
def test_a_bus_error_elsewhere_still_ends_the_process(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(100_000))
    code = """
        import os, resource, sys, numpy as np, feedline as fl
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        rows = fl.read_numpy(sys.argv[1])
        rows.peek()
        own = np.load(sys.argv[1], mmap_mode="r")
        os.truncate(sys.argv[1], 0)
        own.sum()
    """
    done = subprocess.run(python(code, tmp_path / "a.npy"), timeout=60, check=False)
    assert done.returncode == -signal.SIGBUS


@pytest.mark.slow
def test_an_entry_stays_while_another_job_lives_and_goes_when_that_is_killed(cache, tmp_path):
    (path := tmp_path / "a.npy.gz").write_bytes(gzip.compress(npy([1, 2])))
    code = """
        import sys, feedline as fl
        rows = fl.read_numpy(sys.argv[1])
        while print(rows.to_numpy().tolist(), flush=True) or input():
            pass
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(python(code, path), **pipes) as job:
        assert job.stdout.readline() == "[1, 2]\n"
        path.write_bytes(gzip.compress(npy([3])))
        assert fl.read_numpy(path).to_numpy().tolist() == [3]
        print("again", file=job.stdin, flush=True)
        assert job.stdout.readline() == "[1, 2]\n"
        assert len(entries(cache)) == 2
        job.kill()
    change_mode(path)
    fl.read_numpy(path)
    assert len(entries(cache)) == 1


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "tar", "tfrecord"])
@pytest.mark.parametrize("kept", [99, 2], ids=["growing", "sliding"])
def test_the_entries_of_earlier_days_do_not_pile_up(cache, tmp_path, suffix, kept):
    (read, write), counts = FORMATS[suffix], []
    for day in range(5):
        write(tmp_path / f"{day}.{suffix}", np.arange(10))
        (tmp_path / f"{day - kept}.{suffix}").unlink(missing_ok=True)
        assert len(ids_in(read(sorted(tmp_path.iterdir())).to_numpy())) == 10 * min(day + 1, kept)
        counts.append(len(entries(cache)))
    assert counts == [counts[0]] * 5


def test_a_part_of_the_files_keeps_its_entry_until_it_is_long_unused(cache, tmp_path, monkeypatch):
    read, write = FORMATS["jsonl"]
    for name in "abc":
        write(tmp_path / name, np.arange(10))
    for names in ("ab", "a", "bc"):
        read([tmp_path / name for name in names])
        found = entries(cache)
    assert len(found) == 3
    later = time.time() + 31 * 24 * 60 * 60
    monkeypatch.setattr(time, "time", lambda: later)
    read(tmp_path / "c")
    assert len(entries(cache)) == 1


def test_the_work_of_unpacking_grows_as_the_number_of_files(cache, tmp_path, monkeypatch):
    for number in range(200):
        (tmp_path / f"{number}.npy").write_bytes(gzip.compress(npy([number])))
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(got := listdir(path)) or got)
    assert len(fl.read_numpy(tmp_path)) == 200
    assert len(listed) < 25 * 200


def test_a_download_without_a_stamp_is_neither_reused_nor_kept(web, cache):
    web.has_etags, numbers = False, np.zeros(9000, np.int64)
    for value in range(3):
        numbers[2000] = value
        web.files["a.npy"] = npy(numbers)
        assert fl.read_numpy(f"http://{web.host}/a.npy").to_numpy().sum() == value
        assert len(entries(cache)) == 1


def write_tar(path, arrays):
    with tarfile.open(path, "w") as archive:
        for number, array in enumerate(arrays):
            member = tarfile.TarInfo(f"{number}.npy")
            member.size, member.mtime = len(npy(array)), 1
            archive.addfile(member, io.BytesIO(npy(array)))


def test_a_member_of_a_rewritten_tar_archive_is_read_anew(cache, tmp_path):
    for value in (1, 2):
        write_tar(tmp_path / "a.tar", [np.where(np.arange(9000) == 2000, value, 0)])
        change_mode(tmp_path / "a.tar")
        assert fl.read_numpy(f"tar://0.npy::{tmp_path}/a.tar").to_numpy().sum() == value


def test_an_archive_that_is_rewritten_under_a_stream_is_an_error(tmp_path):
    write_tar(tmp_path / "a.tar", [np.zeros(9000)])
    rows = fl.read_numpy(f"tar://0.npy::{tmp_path}/a.tar", streaming=True)
    write_tar(tmp_path / "a.tar", [np.ones(9000), np.ones(9000)])
    with pytest.raises(fl.DataError, match="a.tar has changed"):
        rows.to_numpy()


@pytest.mark.slow
def test_a_forked_child_has_its_own_archives_and_connections(web, tmp_path):
    write_tar(tmp_path / "a.tar", [np.arange(50_000)])
    web.files["a.npy"] = npy(np.arange(50_000))
    code = """
        import os, sys, numpy as np, feedline as fl
        from feedline._storage import ranges
        ranges.SMALLEST_BLOCK = ranges.LARGEST_BLOCK = 20_000
        sources = [fl.read_numpy(url, streaming=True) for url in sys.argv[1:]]
        child = os.fork()
        right = all((rows.to_numpy() == np.arange(50_000)).all() for rows in sources * 3)
        if not child:
            os._exit(not right)
        print(right, os.waitpid(child, 0)[1])
    """
    urls = f"tar://0.npy::{tmp_path}/a.tar", f"http://{web.host}/a.npy"
    assert output_of(code, *urls) == "True 0\n"


def test_threads_that_share_an_archive_get_their_own_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "LARGEST_BLOCK", 512)
    arrays = np.arange(80_000).reshape(4, -1)
    write_tar(tmp_path / "a.tar", arrays)

    def content(file):
        with file.open() as stream:
            return stream.read()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(content, resolve_paths(f"tar://*::{tmp_path}/a.tar", "read")))
    assert found == [npy(array) for array in arrays]


@pytest.mark.parametrize("size", [4000, 10], ids=["as long", "shorter"])
def test_an_object_that_is_replaced_between_two_blocks_is_an_error(
    web, monkeypatch, streaming, size
):
    def replace(request):
        if (request.headers["Range"] or "").startswith("bytes=10"):
            web.files["a.npy"] = npy(np.ones(size))

    monkeypatch.setattr(ranges, "LARGEST_BLOCK", 10_000)
    web.files["a.npy"], web.before = npy(np.zeros(4000)), replace
    with pytest.raises(fl.DataError, match="a.npy has changed"):
        fl.read_numpy(f"http://{web.host}/a.npy", streaming=streaming).to_numpy()
