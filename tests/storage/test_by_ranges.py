"""Indexed sources that read remote files by ranges, as counted at the server."""

import gzip
import json
import os
import pickle
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline._core.structure import map_leaves
from feedline._formats import ranged, reader_arguments
from feedline._formats.file_stream import rows_in_a_run
from tests.storage.samples import ids_in, tar_bytes

ROWS, BUFFER = 4000, 1 << 20


def _texts(ids):
    return [np.random.default_rng(n).bytes(400 + n % 200).hex() for n in ids.tolist()]


def _matrix(ids):
    return ids[:, None] + np.arange(128) / 128


def _parquet(path, ids):
    table = pa.table({"cls": ids, "text": _texts(ids)})
    pq.write_table(table, path, row_group_size=50, write_statistics=["cls"])


def _tfrecord(path, ids):
    rows = zip(ids.tolist(), _texts(ids), strict=True)
    fl.write_tfrecord([{"cls": n, "text": t, "ids": [n] * (1 + n % 3)} for n, t in rows], path)


def _tar(path, ids):
    rows = zip(ids.tolist(), _texts(ids), strict=True)
    samples = [((f"{n}.cls", b"%d" % n), (f"{n}.txt", t.encode())) for n, t in rows]
    path.write_bytes(tar_bytes(member for sample in samples for member in sample))


def _csv(path, ids):
    rows = zip(ids.tolist(), _texts(ids), strict=True)
    path.write_text("cls,text\n" + "".join(f"{n},{t}\n" for n, t in rows))


def _jsonl(path, ids):
    rows = zip(ids.tolist(), _texts(ids), strict=True)
    records = [{"cls": n, "text": t, "more": {"ids": [n] * (n % 3)}} for n, t in rows]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


FORMATS = {
    "npy": (fl.read_numpy, lambda path, ids: np.save(path, _matrix(ids))),
    "parquet": (fl.read_parquet, _parquet),
    "tfrecord": (fl.read_tfrecord, _tfrecord),
    "tar": (fl.read_webdataset, _tar),
    "csv": (fl.read_csv, _csv),
    "jsonl": (fl.read_jsonl, _jsonl),
}
CHUNKS = {
    "npy": (23, [0, 195, 390]),
    "parquet": (21, [0, 200, 400]),
    "tfrecord": (25, [0, 176, 352]),
    "tar": (63, [0, 72, 144]),
    "csv": (23, [0, 192, 384]),
    "jsonl": (24, [0, 192, 384]),
}
"""How many there are of 200,000 bytes, and the first rows of the first three."""
SCANNED = ("tfrecord", "tar", "csv", "jsonl")


class Data:
    """The same files on a disk and on a server."""

    def __init__(self, suffix, paths, web):
        self.suffix, self.paths, self.web = suffix, paths, web
        self.read, self.urls = FORMATS[suffix][0], web.put_files(paths)
        self.size = sum(path.stat().st_size for path in paths)

    def local(self):
        return self.read(self.paths)

    def remote(self, **options):
        return self.read(self.urls, **options)

    def share_sent(self):
        """Since it was last asked."""
        share, self.web.sent = self.web.sent / self.size, 0
        return share


@pytest.fixture(scope="module", params=FORMATS)
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    for number, ids in enumerate(np.split(np.arange(ROWS), [900, 2100, 3000])):
        FORMATS[request.param][1](folder / f"{number}.{request.param}", ids)
    return request.param, sorted(folder.iterdir())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(written, web):
    return Data(*written, web)


def listed(batches):
    def values(column):
        is_ragged = isinstance(column, fl.Ragged)
        return (
            column.dtype,
            type(column),
            [r.tolist() for r in column] if is_ragged else column.tolist(),
        )

    return [map_leaves(values, batch) for batch in batches]


def by_chunks(rows):
    return rows.shuffle_chunks(BUFFER, seed=0).batch(64)


def test_a_random_split_downloads_nothing(data):
    data.remote()
    data.share_sent()
    train, _ = data.remote().split(validation=0.1)[0].split(test=0.1)
    assert data.share_sent() < 0.4
    batches = listed(by_chunks(train))
    assert data.share_sent() > 0.9  # The chunks come by ranges, and not from a download.
    assert batches == listed(by_chunks(data.local().split(validation=0.1)[0].split(test=0.1)[0]))


def test_an_epoch_sends_the_data_once_and_gives_the_batches_of_the_disk(data, folder):
    data.remote()
    assert data.share_sent() < 0.05 + (data.suffix in SCANNED)
    rows = data.remote()
    assert len(rows) == ROWS
    assert data.share_sent() < 0.01
    assert listed(by_chunks(rows)) == listed(by_chunks(data.local()))
    assert 0.9 < data.share_sent() <= 1.15
    assert sum(p.stat().st_size for p in folder.rglob("*") if p.is_file()) < 0.05 * data.size


def test_one_failing_request_in_ten_changes_no_batch(data):
    data.web.fail_one_in(10)
    assert listed(by_chunks(data.remote())) == listed(by_chunks(data.local()))


def test_eight_ranks_fetch_little_more_than_one(data):
    data.remote()
    data.share_sent()
    parts = [by_chunks(data.remote()).distribute(rank=n, world_size=8) for n in range(8)]
    assert sorted(n for part in parts for b in part for n in ids_in(b)) == list(range(ROWS))
    assert data.share_sent() <= 1.25


def test_a_plain_shuffle_downloads_once(data):
    rows = data.remote().shuffle(seed=0).batch(64)
    assert listed(rows) == listed(data.local().shuffle(seed=0).batch(64))
    list(rows)
    assert data.share_sent() < 1.1
    assert len(data.web.requests) < ROWS / 20


def test_a_state_moves_between_the_disk_and_the_server(data):
    local, remote = by_chunks(data.local()), by_chunks(pickle.loads(pickle.dumps(data.remote())))
    assert remote.state_dict() == local.state_dict()
    rest = iter(local)
    for _ in range(50):
        next(rest)
    remote.load_state_dict(local.state_dict())
    data.share_sent()
    assert listed(remote) == listed(rest)
    assert data.share_sent() < 0.5


def test_large_data_is_read_in_order_by_ranges_and_is_not_shuffled_unasked(data, monkeypatch):
    monkeypatch.setattr(reader_arguments, "LARGE_REMOTE_BYTES", 10)
    monkeypatch.setattr(ranged, "_CHUNK_BYTES", 1 << 18)
    rows = data.remote()
    data.share_sent()
    assert listed([rows.batch(3).peek()]) == listed([data.local().batch(3).peek()])
    assert data.share_sent() < 0.1
    assert listed(rows.batch(70)) == listed(data.local().batch(70))
    assert data.share_sent() < 1.15
    with pytest.raises(fl.PlanError, match="Use shuffle_chunks(.|\n)*streaming=False"):
        list(rows.shuffle(seed=0).batch(32))
    shuffled = data.remote(streaming=False).shuffle(seed=0).to_numpy()
    assert ids_in(shuffled) == ids_in(data.local().shuffle(seed=0).to_numpy())


def test_a_look_at_a_function_of_the_rows_downloads_nothing(data):
    rows = data.remote().map(lambda row: len(row))
    data.share_sent()
    assert rows.element_spec == data.local().map(lambda row: len(row)).element_spec
    assert data.share_sent() < 0.1


def test_a_part_of_a_split_with_chosen_fields(data):
    def batches(rows):
        train, _ = rows.split(validation=0.2, seed=1)
        shuffled = train.shuffle_chunks(BUFFER, seed=0)
        is_dict = isinstance(rows.element_spec, dict)
        return listed((shuffled.select("cls") if is_dict else shuffled).batch(64))

    assert batches(data.remote()) == batches(data.local())


def test_a_refused_object_is_an_error_where_the_source_is_built(data):
    data.remote()
    data.web.trouble = lambda request: 403 if request.command == "GET" else None
    with pytest.raises(fl.FeedlineError, match="answered 403"):
        data.remote()


def test_a_replaced_object_is_an_error_and_is_then_indexed_anew(data):
    rows = by_chunks(data.remote())
    data.web.files[data.paths[0].name] = data.paths[1].read_bytes()
    with pytest.raises(fl.DataError, match=f"0.{data.suffix} has changed"):
        list(rows)
    assert len(data.remote()) == ROWS + 300


def test_a_local_file_among_remote_ones_is_watched_too(data, tmp_path):
    (own := tmp_path / f"own.{data.suffix}").write_bytes(content := data.paths[0].read_bytes())
    os.utime(own, (0, 0))
    rows = by_chunks(data.read([own, *data.urls[1:]]))
    assert rows.element_spec
    own.write_bytes(content[:5000] + b"1" * 8 + content[5008:])
    with pytest.raises(fl.DataError, match=f"own.{data.suffix} has changed"):
        list(rows)


def test_a_job_without_a_cache_folder_reads_by_ranges_too(data, folder):
    folder.write_text("A file is in the way.")
    assert sorted(ids_in(by_chunks(data.remote()).to_numpy())) == list(range(ROWS))


@pytest.mark.parametrize("how", ["compressed", "without ranges", "without stamps"])
def test_what_cannot_be_read_by_ranges_is_downloaded_once(data, how, monkeypatch):
    if how == "compressed":
        if data.suffix == "parquet":
            pytest.skip("is compressed within")
        data.web.put(data.paths[1].name, gzip.compress(data.paths[1].read_bytes(), 0))
    data.web.has_ranges, data.web.has_etags = how != "without ranges", how != "without stamps"
    rows = by_chunks(data.remote())
    assert sorted(ids_in(rows.to_numpy())) == list(range(ROWS))
    data.web.refusal = 500
    assert len(list(rows)) == len(rows)
    data.web.refusal = None
    monkeypatch.setattr(reader_arguments, "LARGE_REMOTE_BYTES", 10)
    with pytest.raises(fl.PlanError, match="would first download(.|\n)*streaming=True"):
        data.remote()


@pytest.mark.parametrize("how", ["columns=", "select", "streaming", "downloaded"])
def test_the_columns_of_parquet_that_are_not_used_are_not_fetched(web, tmp_path, how):
    table = {f"c{n}": np.random.default_rng(n).random(40_000) for n in range(10)}
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=5000)
    (url,) = web.put_files([tmp_path / "a.parquet"])
    options = (
        {"columns": ["c2", "c7"]}
        if how == "columns="
        else {"streaming": how == "streaming" or None}
    )
    rows = fl.read_parquet(url, **options)
    rows = rows.shuffle_chunks(BUFFER) if how in ("columns=", "select") else rows
    found = rows.select("c2", "c7").to_numpy()
    assert sorted(found["c7"] if isinstance(found, dict) else found[1]) == sorted(table["c7"])
    assert web.sent < 0.22 * len(web.files["a.parquet"])


def _lines(form, count=600):
    return "".join(form.format(n=n, text=f"wörd {n} " * 12) for n in range(count))


UNTIDY = {
    "mark, returns and no last end": ("\ufeffa,b\r\n" + _lines("{n},{text}\r\n")[:-2], {}),
    "returns alone": ("a,b\r" + _lines("{n},{text}\r"), {}),
    "cells of many lines": ("a,b\n" + _lines('{n},"{text}\n7,""x""\n\n#y"\n'), {}),
    "comments and gaps": ("# title\na,b\n" + _lines("{n},{text}\n\n# note\n"), {}),
    "text that starts as a comment": ("b,a\n" + _lines("#{text},{n}\n"), {}),
    "the header again": (_lines("a,b\n{n},{text}\n"), {}),
    "a footer": ("a,b,c\n" + _lines("{n},{text},1\n") + "\nTotal,,600\n", {"skip_footer": 1}),
    "a footer that is found": ("a,b\n" + _lines("{n},{text}\n") + "(600 rows)\n\x1a", {}),
    "skipped lines": ("a,b\n" + _lines("{n},{text}\n"), {"skip_lines": [5, 300, 601]}),
    "decimal commas and dates": ("a;b;c;d\n" + _lines("{n},5;{text};2024-01-31;true\n"), {}),
    "a late gap": ("a,b\n" + _lines("{n},{text}\n") + ",last\n", {}),
    "chosen types": ("a,b\n" + _lines("{n},{text}\n"), {"schema": {"b": bytes, "a": "int16"}}),
    "jsonl mark and gaps": ("\ufeff" + _lines('{{"a": {n}, "b": "{text}"}}\r\n\r\n')[:-4], {}),
    "jsonl late keys": (_lines('{{"a": {n}, "b": "{text}"}}\n') + '{"c": [{"d": true}]}\n', {}),
}


@pytest.mark.parametrize("case", UNTIDY)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_untidy_text_gives_the_rows_of_the_disk(web, tmp_path, monkeypatch, case, encoding):
    monkeypatch.setattr(ranged, "SMALLEST_BY_RANGES", 0)
    (text, options), read = UNTIDY[case], fl.read_jsonl if "jsonl" in case else fl.read_csv
    paths = [tmp_path / name for name in "ab"]
    for path in paths:
        path.write_bytes((text if encoding == "utf-8" else text.lstrip("\ufeff")).encode(encoding))
    local, remote = read(paths, **options), read(web.put_files(paths), **options)
    assert isinstance(remote._plan, ranged.RangedFiles) == (encoding == "utf-8")
    assert (remote.element_spec, remote.state_dict()) == (local.element_spec, local.state_dict())
    ours, theirs = (rows.shuffle_chunks(100_000, seed=0).batch(500) for rows in (remote, local))
    assert repr(listed(ours)) == repr(listed(theirs))


def test_files_with_other_column_orders_and_with_no_rows(web, tmp_path, monkeypatch):
    monkeypatch.setattr(ranged, "SMALLEST_BY_RANGES", 0)
    texts = ["", "a,b\n1,x\n2,y\n", "a,b\n", "B,A\nz,3\nw,4\n", ""]
    urls = [web.put(f"{n}.csv", text.encode()) for n, text in enumerate(texts)]
    rows = fl.read_csv(urls).shuffle_chunks(BUFFER).to_numpy()
    assert sorted(zip(rows["a"], rows["b"], strict=True)) == list(enumerate("xyzw", 1))


def test_a_record_that_does_not_fit_a_given_schema_is_named_at_once(web, tmp_path, monkeypatch):
    monkeypatch.setattr(ranged, "SMALLEST_BY_RANGES", 0)
    fl.write_tfrecord([{"x": [1] * (1 + (n == 2900))} for n in range(3000)], tmp_path / "a")
    with pytest.raises(fl.DataError, match="Record 2,900 of http://"):
        fl.read_tfrecord(web.put_files([tmp_path / "a"]), schema={"x": "int64"})


def test_a_scan_needs_no_room_in_the_temporary_folder(web, tmp_path, monkeypatch):
    _jsonl(path := tmp_path / "a.jsonl", np.arange(1500))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert ids_in(fl.read_jsonl(web.put_files([path])).to_numpy()) == list(range(1500))


def test_the_chunks_of_each_format_are_a_stored_format(written):
    suffix, paths = written
    chunks = FORMATS[suffix][0](paths)._plan.chunks(200_000)
    assert (len(chunks.sizes), chunks.offsets[:3].tolist()) == CHUNKS[suffix]


def test_the_rows_in_a_run_are_a_stored_format():
    cases = [(0, 0), (1, 10**9), (1000, 100), (1000, 10**6), (10**6, 10**9), (10**9, 10**11)]
    assert [rows_in_a_run(*case) for case in cases] == [1, 1, 1024, 32, 512, 8192]
