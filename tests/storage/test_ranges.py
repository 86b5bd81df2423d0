"""The range reader, against a web server on loopback."""

import gc
import threading
import time
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._storage import ranges, tasks
from feedline._storage.paths import resolve_paths
from tests.storage.samples import FORMATS, ids_in
from tests.storage.web_server import web_server

CONTENT = np.random.default_rng(0).bytes(3 << 20)


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 0.0002)


def file_on(web, content=CONTENT, **options):
    (file,) = resolve_paths(web.put("a.bin", content), "read", **options)
    web.requests.clear()
    return file


def in_turn(*troubles):
    turns = iter(troubles)
    return lambda request: next(turns, None)


def test_any_seeks_and_reads_give_the_bytes_of_the_file(monkeypatch):
    monkeypatch.setattr(ranges, "SMALLEST_BLOCK", 20_000)
    monkeypatch.setattr(ranges, "LARGEST_BLOCK", 100_000)
    sizes = st.integers(0, 400_000)
    with web_server() as web:
        file = file_on(web, content := CONTENT[:1_000_000])
        web.fail_one_in(10)

        @settings(max_examples=15)
        @given(st.lists(st.tuples(st.integers(-300_000, 300_000), sizes), max_size=6), sizes)
        def check(moves, held):
            position, spans = 0, []
            with file.holding([(0, held)]).open() as stream:
                for step, size in moves:
                    stream.seek(position := max(0, position + step))
                    assert stream.read(size) == content[position : position + size]
                    spans.append((position, position + size))
                    position = stream.tell()
            assert file.read_ranges(spans) == [content[start:stop] for start, stop in spans]

        check()


def test_neighbouring_ranges_are_one_request_and_distant_ones_are_not(web):
    file_on(web).read_ranges([(5000, 6000), (0, 1000), (1500, 2000), (900_000, 900_010)])
    asked = sorted(span for _, _, span in web.requests)
    assert asked == ["bytes=0-1999", "bytes=5000-5999", "bytes=900000-900009"]


def test_a_stream_has_requests_under_way_together_and_fetches_each_byte_once(web):
    file, together = file_on(web), threading.Barrier(3, timeout=20)
    turns = iter([together.wait] * 3)
    web.before = lambda request: next(turns, bool)()
    with file.open() as stream:
        assert stream.read(len(CONTENT) + 1) == CONTENT
    assert (web.sent, together.broken) == (len(CONTENT), False)


def test_a_look_at_the_start_fetches_little(web):
    with file_on(web).open() as stream:
        stream.read(100)
    assert web.sent <= 64 << 10


@pytest.mark.parametrize("trouble", [408, 429, 500, 502, 503, 504, "cut"])
def test_passing_failures_are_outlasted(web, trouble):
    file, web.retry_after = file_on(web), None
    web.trouble = in_turn(*[trouble] * 5)
    assert file.read_ranges([(10, 9000)]) == [CONTENT[10:9000]]
    assert len(web.requests) == 6


@pytest.mark.parametrize(("status", "tries"), [(403, 1), (404, 1), (503, tasks.TRIES)])
def test_a_lasting_failure_gives_its_status(web, status, tries):
    file, web.refusal = file_on(web), status
    with pytest.raises(fl.DataError, match=f"a.bin cannot be read: the server answered {status}"):
        file.head(10)
    assert len(web.requests) == tries


def test_pauses_double_unless_the_server_names_one(web, monkeypatch):
    now, times = [0.0], []
    clock = {"monotonic": lambda: now[0], "sleep": lambda s: now.append(now.pop() + s + 1e-9)}
    monkeypatch.setattr(tasks, "time", type("Clock", (), clock))
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 1)
    file, web.before = file_on(web), lambda request: times.append(now[0])
    web.trouble, web.retry_after = in_turn(503, 503, 503), None
    file.head(10)
    assert all(2**n / 2 <= pause <= 2**n + 0.01 for n, pause in enumerate(np.diff(times)))
    web.trouble, web.retry_after = in_turn(429), 7
    file.head(10)
    assert (len(times), round(times[-1] - times[-2])) == (6, 7)


def test_a_server_that_falls_silent_is_asked_again(web, monkeypatch):
    monkeypatch.setattr(ranges, "_SILENT_SECONDS", 0.2)
    file, over = file_on(web), threading.Event()
    turns = iter([over.wait])
    web.before = lambda request: next(turns, bool)()
    assert file.head(10) == CONTENT[:10]
    over.set()


def test_building_outlasts_a_busy_server(web):
    urls = [web.put(f"{number}.bin", b"abc") for number in range(3)]
    web.trouble = in_turn(*[503] * 9)
    assert [file.size for file in resolve_paths(urls, "read")] == [3, 3, 3]


def test_storage_options_reach_every_request(web):
    web.trouble = lambda request: None if request.headers["X-Key"] == "right" else 401
    file = file_on(web, storage_options={"headers": {"X-Key": "right"}})
    assert file.read_ranges([(7, 70)]) == [CONTENT[7:70]]


@pytest.mark.parametrize("other", [CONTENT[::-1], CONTENT[:100]], ids=["as long", "shorter"])
def test_another_version_is_an_error(web, other):
    file, web.files["a.bin"] = file_on(web), other
    with pytest.raises(fl.DataError, match="a.bin has changed since the dataset was built"):
        file.read_ranges([(5000, 6000)])


def test_a_server_without_ranges_sends_a_file_once_for_any_ranges(web):
    web.has_ranges = False
    file = file_on(web)
    for start in range(2_000_000, 0, -100_000):
        assert file.read_ranges([(start, start + 9)]) == [CONTENT[start : start + 9]]
    assert len(web.requests) == 2


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("server", ["failing", "without ranges", "with an archive"])
def test_every_format_is_read_from_a_poor_server(web, tmp_path, cache, suffix, streaming, server):
    read, write = FORMATS[suffix]
    for number, ids in enumerate(np.arange(600).reshape(3, -1)):
        write(tmp_path / f"{number}.{suffix}", ids)
    paths = sorted(tmp_path.iterdir())
    urls, web.has_ranges = web.put_files(paths), server != "without ranges"
    if server == "with an archive":
        with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in paths:
                archive.write(path, path.name)
        urls = f"zip://*.{suffix}::{web.put_files([tmp_path / 'all.zip'])[0]}"
    else:
        web.fail_one_in(3)
    assert ids_in(read(urls, streaming=streaming).to_numpy()) == list(range(600))


def test_leaving_a_loop_ends_the_wait_for_a_busy_server(web, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3000, 1000)))
    batches = iter(fl.read_numpy(web.put_files([tmp_path / "a.npy"]), streaming=True).batch(100))
    web.retry_after = 100
    web.trouble = lambda request: (
        503 if int(request.headers["Range"][6:].split("-")[0]) > 9e6 else None
    )
    for _ in range(6):
        next(batches)
    batches.close()
    del batches
    gc.collect()
    deadline = time.monotonic() + 60
    while any(thread.name.startswith("feedline") for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def stock_server(tmp_path):
    """The URL at which Python's own server has `tmp_path`, with its lists of files."""

    class Requests(SimpleHTTPRequestHandler):
        extensions_map: ClassVar = {".txt": "text/html"}

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Requests, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_pattern_finds_the_files_that_a_web_server_lists(stock_server, tmp_path):
    (tmp_path / "data").mkdir()
    for number, ids in enumerate(np.arange(6).reshape(3, 2)):
        FORMATS["parquet"][1](tmp_path / f"data/part {number}.parquet", ids)
    assert ids_in(fl.read_parquet(f"{stock_server}/data/*.parquet").to_numpy()) == [*range(6)]
    for folder in ("data", "data/"):
        with pytest.raises(fl.PlanError, match="(?s)got a web page.*for a folder a pattern"):
            fl.read_parquet(f"{stock_server}/{folder}")


def test_a_login_page_is_no_data(stock_server, tmp_path):
    for name in ("a.txt", "a.html"):
        (tmp_path / name).write_text("<!DOCTYPE html>Please sign in")
    (tmp_path / "b.txt").write_text("plain")
    with pytest.raises(fl.PlanError, match=r"got a web page from http://.*a\.txt"):
        fl.read_text(f"{stock_server}/a.txt")
    rows = fl.read_text(f"{stock_server}/{{a.html,b.txt}}")
    assert list(rows) == ["<!DOCTYPE html>Please sign in", "plain"]
