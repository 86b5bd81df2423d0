import gzip
import os
import tarfile
import threading

import numpy as np
import pytest

import feedline as fl
from feedline._formats import webdataset
from tests.contract.checks import check_contract, plain, values
from tests.storage.samples import PACKERS, tar_bytes


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(webdataset, "PIECE_BYTES", 5000)
    monkeypatch.setattr(webdataset, "_INDEXED_AT_ONCE", 3)


@pytest.fixture(params=[None, True], ids=["indexed", "streaming"])
def streaming(request):
    return request.param


@pytest.fixture(params=["memory", "disk"])
def either_place(request, monkeypatch, tmp_path_factory):
    if request.param == "disk":
        monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path_factory.mktemp("own-cache")))
        monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "0")


def numbered(numbers):
    return [m for n in numbers for m in [(f"{n}.jpg", bytes([n]) * n), (f"{n}.cls", b"%d\n" % n)]]


@pytest.fixture
def shard(tmp_path):
    def write(members, name="a.tar", **options):
        content = members if isinstance(members, bytes) else tar_bytes(members, **options)
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


def test_shards_too_large_for_memory_are_scanned_once(shard, monkeypatch, tmp_path):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "10000")  # Their index would fit.
    path = shard(numbered(range(20)))
    first = values(fl.read_webdataset(path).to_numpy())
    monkeypatch.setattr(webdataset, "samples_in", None)
    assert values(fl.read_webdataset(path).to_numpy()) == first


def test_the_real_shard(real_data, expected, streaming, either_place):
    answer = expected["other/wds_sample.tgz"]
    data = fl.read_webdataset(real_data / "other/wds_sample.tgz", streaming=streaming).to_numpy()
    keys = data["__key__"].tolist()
    assert (len(keys), keys[0], keys[-1]) == (90, answer["first_key"], answer["last_key"])
    assert data["cls"].sum() == answer["fields"]["cls"]["sum"]
    assert sum(map(len, data["png"])) == answer["fields"]["png"]["bytes"]


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_keys_and_members(shard, streaming, form):
    key, folder = "v1.0/" + "é" * 60 + "/" + "x" * 60, tarfile.TarInfo("v1.0")
    folder.type = tarfile.DIRTYPE
    members = [
        (folder, b""),
        ("README", b"no sample"),
        (f"{key}.left.PNG", b"\xff"),
        ("v1.0/._litter.png", b""),
        (f"{key}.txt", "é".encode()),
        (f"{key}.json", b"{}"),
        (f"{key}.cls", b"7"),
    ]
    dataset = fl.read_webdataset(shard(members, form=form), streaming=streaming)
    assert [values(row) for row in dataset] == [
        {"__key__": key, "left.png": b"\xff", "txt": "é", "json": "{}", "cls": 7}
    ]
    assert "README" in dataset.explain()


def test_shards_keep_the_contract(shard, tmp_path, streaming, either_place):
    shard(numbered(range(7)))
    shard([], "b.tar")
    shard(gzip.compress(tar_bytes(numbered(range(7, 12)))), "c.tgz")
    batches = check_contract(
        lambda: fl.read_webdataset(tmp_path, streaming=streaming).shuffle(4, seed=0).batch(2)
    )
    rows = [row for batch in batches for row in zip(batch["cls"], batch["jpg"], strict=True)]
    assert sorted(rows) == [(n, bytes([n]) * n) for n in range(12)]


@pytest.mark.parametrize("kind", PACKERS)
def test_compressed_and_concatenated(shard, streaming, kind):
    path = shard(PACKERS[kind](tar_bytes(numbered([1])) + tar_bytes(numbered([2]))))
    assert fl.read_webdataset(path, streaming=streaming).to_numpy()["cls"].tolist() == [1, 2]


def test_a_missing_member(shard, streaming):
    path = shard([("0.jpg", b""), ("1.cls", b"1")])
    dataset = fl.read_webdataset(path, streaming=streaming)
    data = dataset.to_numpy()
    assert data["jpg"].tolist() == [b"", None]
    assert plain(data["cls"]) == plain(np.array([np.nan, 1]))
    assert "'jpg' is missing from 1 of 2 samples" in dataset.explain()
    with pytest.raises(fl.DataError, match="Sample '0' of .*a.tar lacks 'cls'"):
        fl.read_webdataset(path, schema={"cls": int}, streaming=streaming).to_numpy()


def test_schema(shard, streaming):
    path = shard([("0.cls", b"cat"), ("0.score", b"0.5"), ("0.txt", b"\xff")])

    def read(schema):
        return values(fl.read_webdataset(path, schema=schema, streaming=streaming).peek())

    assert read({"score": "float32", "txt": bytes}) == {"score": 0.5, "txt": b"\xff"}
    inferred = fl.read_webdataset(path, streaming=streaming).select("cls", "__key__")
    assert read(inferred.element_spec) == values(inferred.peek()) == {"cls": "cat", "__key__": "0"}
    for schema in ({"score": int}, {"txt": str}):
        with pytest.raises(fl.DataError, match="Sample '0' .* which is not"):
            read(schema)
    for schema in ({"txt": fl.Spec((3,), "f4")}, {"txt": "flot"}, {"txt": None}, ["txt"], {}):
        with pytest.raises(fl.PlanError, match="schema="):
            read(schema)
    with pytest.raises(fl.PlanError, match="(?s)no member 'jpeg'.*allow_missing=True"):
        read({"jpeg": bytes})
    lacking = fl.read_webdataset(
        path, schema={"jpeg": bytes}, allow_missing=True, streaming=streaming
    )
    assert lacking.peek() == {"jpeg": None}


def test_a_stream_tells_a_rare_member_from_a_mistyped_one(shard, monkeypatch):
    monkeypatch.setattr(webdataset, "_SAMPLED", 2)
    path = shard([*numbered(range(3)), ("2.txt", b"late")])
    rare = fl.read_webdataset(path, schema={"cls": int, "txt": str}, streaming=True)
    assert [row["txt"] for row in rare] == [None, None, "late"]
    with pytest.raises(fl.PlanError, match="no member 'jpeg'"):
        fl.read_webdataset(path, schema={"cls": int, "jpeg": bytes}, streaming=True)


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        ([f"{kind}.{n}" for kind in "abcde" for n in range(2)], ["jpg", "cls"]),
        ([f"{kind}.{n}" for kind in ("ant", "bee") for n in range(9)], ["jpg"]),
        ([f"{n}_jpg.rf.{chr(97 + n) * 8}" for n in range(9)], ["jpg", "txt"]),
        (["pug 1", "pug 2", "St. Bernard 1", "whippet 1"], ["jpg", "json"]),
        (["1", "1.5", "2", "3"], ["jpg", "cls"]),
        (["scan.2024.01.a", "scan.2024.02.a"], ["png", "json"]),
    ],
)
def test_dots_in_keys_merge_no_samples(shard, streaming, keys, fields):
    path = shard([(f"{key}.{name}", b"%d" % n) for n, key in enumerate(keys) for name in fields])
    for schema in (None, {fields[0]: bytes}):
        with pytest.raises(fl.PlanError, match='(?s)first dot.*key_ends="last_dot"'):
            fl.read_webdataset(path, schema=schema, streaming=streaming)
    rows = list(fl.read_webdataset(path, key_ends="last_dot", streaming=streaming))
    assert [(row["__key__"], int(row[fields[0]])) for row in rows] == [
        (key, n) for n, key in enumerate(keys)
    ]
    merged = fl.read_webdataset(path, key_ends="first_dot", streaming=streaming)
    assert {row["__key__"] for row in merged} == {key.partition(".")[0] for key in keys}


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize(
    "fields",
    [
        ["left.png", "right.png"],
        ["cam0.jpg", "cam0.json", "cam1.jpg", "cam1.json"],
        ["0.jpg", "1.jpg", "2.jpg", "cls"],
        ["input.png", "coarse.cls", "fine.cls"],
        ["image.nii.gz", "label.nii.gz"],
    ],
)
def test_dots_in_fields_are_ordinary(shard, streaming, fields, count):
    path = shard([(f"s{n}.{name}", b"1") for n in range(count) for name in fields])
    rows = list(fl.read_webdataset(path, streaming=streaming))
    assert [list(row) for row in rows] == [["__key__", *fields]] * count


@pytest.mark.parametrize(
    "options", [{}, {"on_error": "skip"}, {"streaming": True, "schema": {"jpg": bytes}}]
)
def test_a_late_key_with_a_dot_is_not_lost(shard, monkeypatch, options):
    monkeypatch.setattr(webdataset, "_SAMPLED", 2)
    path = shard([*numbered(range(9)), ("v1.2.jpg", b""), ("v1.2.cls", b"1")])
    with pytest.raises(fl.FeedlineError, match="last_dot"):
        list(fl.read_webdataset(path, **options))


def test_a_stream_refuses_a_member_that_its_sample_lacked(shard, monkeypatch):
    monkeypatch.setattr(webdataset, "_SAMPLED", 2)
    path = shard([*numbered(range(3)), ("2.txt", b"late")])
    with pytest.raises(fl.DataError, match="Sample '2' .* has 'txt'"):
        list(fl.read_webdataset(path, streaming=True))


@pytest.mark.parametrize("options", [{}, {"streaming": True}, {"on_error": "skip"}])
def test_members_that_lie_apart_are_refused(shard, options):
    with pytest.raises(fl.DataError, match="has 1.jpg apart from 1.cls"):
        fl.read_webdataset(shard(sorted(numbered([1, 2]), key=lambda m: m[0][-1])), **options)


def test_every_cut_is_an_error(shard, streaming):
    whole = tar_bytes(numbered([1, 2]), form=tarfile.PAX_FORMAT)
    for size in range(0, 8 * 512 + 1, 128):
        with pytest.raises(fl.DataError, match=r"a.tar"):
            fl.read_webdataset(shard(whole[:size]), streaming=streaming).to_numpy()


def test_damaged_headers(shard, streaming):
    whole, huge, link = (
        tar_bytes(numbered([1, 2])),
        tarfile.TarInfo("3.jpg"),
        tarfile.TarInfo("3.jpg"),
    )
    huge.size, link.type = 2**60, tarfile.LNKTYPE
    for content, message in [
        (whole[:2048] + b"3" + whole[2049:], "byte 2,048 of .*a.tar, after 1.cls, is damaged"),
        (whole[:2048] + huge.tobuf(tarfile.GNU_FORMAT), "claims 1,152,921,504,606,846,976 bytes"),
        (tar_bytes([(link, b"")]), "3.jpg as a link"),
        (tar_bytes(numbered([1, 1])), "twice"),
        (tar_bytes([("image", b"")]), "no member named KEY.FIELD, only image"),
        (b"a,b\n" * 999, "not a tar archive"),
    ]:
        with pytest.raises(fl.DataError, match=message):
            fl.read_webdataset(shard(content), streaming=streaming).to_numpy()


def test_a_damaged_pax_record_splits_no_sample(shard, streaming):
    whole = tar_bytes([("é.jpg", b""), ("é.cls", b"1")], form=tarfile.PAX_FORMAT)
    with pytest.raises(fl.DataError, match="header at byte 0 of .*a.tar is damaged"):
        fl.read_webdataset(shard(whole[:512] + b"x" + whole[513:]), streaming=streaming)


def test_the_times_in_an_incremental_archive_are_no_part_of_a_key(shard, streaming):
    def member(name, read_at):
        header = bytearray(tarfile.TarInfo(name).tobuf(tarfile.GNU_FORMAT))
        header[345:356], header[148:156] = b"%011o" % read_at, b" " * 8
        header[148:155] = b"%06o\0" % sum(header)
        return bytes(header)

    path = shard(member("1.jpg", 10**9) + member("1.png", 10**9 + 1) + bytes(1024))
    rows = fl.read_webdataset(path, streaming=streaming)
    assert list(rows) == [{"__key__": "1", "jpg": b"", "png": b""}]


def test_skipping_counts_and_resumes(shard, tmp_path):
    shard([*numbered([1, 2]), ("3.cls", b"three"), *numbered([4])])
    shard(tar_bytes(numbered([5, 6, 7]))[:5200], "b.tar")
    shard(numbered([8]), "c.tar")

    def build():
        return fl.read_webdataset(tmp_path, schema={"cls": int}, on_error="skip")

    with pytest.warns(fl.FeedlineWarning, match="skipped 2 in this epoch.*Sample '3'"):
        assert build().to_numpy()["cls"].tolist() == [1, 2, 4, 5, 6, 8]
    with pytest.warns(fl.FeedlineWarning, match="skipped"):
        check_contract(build)
    with pytest.raises(fl.PlanError, match="which makes a stream"):
        fl.read_webdataset(tmp_path, on_error="skip", streaming=False)


@pytest.fixture
def stream(shard, tmp_path):
    for number in range(6):
        shard(numbered(range(number * 10, number * 10 + 10)), f"{number}.tar")
    return lambda: fl.read_webdataset(tmp_path, streaming=True).select("cls")


def test_a_shuffle_reorders_the_files_each_epoch(stream):
    dataset = stream().shuffle(1, seed=0)
    first, second = ([int(row["cls"]) for row in dataset] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(60))


def test_resuming_reads_no_earlier_file(stream, tmp_path):
    dataset, resumed = stream(), stream()
    for row in dataset:
        if row["cls"] == 34:
            break
    resumed.load_state_dict(dataset.state_dict())
    for number in range(3):
        (tmp_path / f"{number}.tar").unlink()
    assert [row["cls"] for row in resumed] == list(range(35, 60))


def test_a_vanished_file_is_not_skipped_as_damage(stream, tmp_path):
    dataset = fl.read_webdataset(tmp_path, on_error="skip")
    (tmp_path / "3.tar").unlink()
    with pytest.raises(fl.DataError, match="3.tar cannot be read"):
        list(dataset)


def test_leaving_early_ends_the_thread(stream):
    before, rows = set(threading.enumerate()), iter(stream())
    for _ in range(15):
        next(rows)
    assert set(threading.enumerate()) - before
    del rows
    assert not set(threading.enumerate()) - before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_without_disturbing_its_parent(stream):
    rows = iter(stream())
    for _ in range(15):
        next(rows)
    if (child := os.fork()) == 0:
        try:
            os._exit([row["cls"] for row in rows] != list(range(15, 60)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert [row["cls"] for row in rows] == list(range(15, 60))
