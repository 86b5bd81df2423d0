"""The one rule for folders and patterns, on a disk and behind a URL."""

import gzip
import io
import json
import os
import re
import zipfile

import fsspec
import numpy as np
import pytest

import feedline as fl
from feedline._storage.listing import list_folder
from feedline._storage.paths import resolve_paths


@pytest.fixture(params=["disk", "url"])
def root(request, tmp_path):
    return str(tmp_path / "data") if request.param == "disk" else f"memory://{tmp_path.name}"


def put(root, *names, content=None):
    for name in names:
        filesystem, path = fsspec.core.url_to_fs(root)
        filesystem.makedirs(os.path.dirname(f"{path}/{name}"), exist_ok=True)
        filesystem.pipe_file(f"{path}/{name}", name.encode() if content is None else content)


def names(paths, kind="csv"):
    return [file.name for file in resolve_paths(paths, "read", kind=kind)]


@pytest.mark.parametrize("pattern", ["", "/*"])
@pytest.mark.parametrize(
    ("kind", "data", "others"),
    [
        ("csv", "a.csv b.txt c.dat", "a.csv.bak a.csv.orig #a.csv# d.csv.part a.csv.2.tmp run.log"),
        ("csv", "a.tsv license.csv", "README README.txt LICENSE a.tsv.md5 plot.png b.parquet"),
        ("csv", "0.part 1.part", "_SUCCESS .0.part.crc"),
        ("csv", "a.log a.log.1 b.txt", "README.md"),
        ("jsonl", "a.jsonl b.json metadata.jsonl", "metadata.json a.jsonl.idx sample.csv"),
        ("jsonl", "manifest.json state.json", "dataset_info.json"),
        ("parquet", "000000_0 a.snappy.parquet", "README DONE a.csv schema.json a.parquet~"),
        ("tfrecord", "a.csv.tfrecord b", "features.json labels.txt b.idx a.csv.tfrecord.index"),
        ("tar", "0.tar 1.tgz", "0.tar.idx 0.parquet 0_stats.json 0.tar.sha256"),
        ("numpy", "a.npy b.npy.gz", "a.npy.lock a.npy.json"),
        ("idx", "a-idx3-ubyte b.idx", "README.md"),
    ],
)
def test_only_the_data_is_read(root, pattern, kind, data, others):
    put(root, *data.split(), *others.split())
    assert names(root + pattern, kind) == data.split()
    assert names(f"{root}/{others.split()[0]}", kind) == others.split()[:1]


def test_a_pattern_may_ask_for_what_is_usually_not_data(root):
    put(root, "a.csv", "a.csv.bak", "b.log")
    assert names(f"{root}/*.bak") + names(f"{root}/*.log") == ["a.csv.bak", "b.log"]


def zipped(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("copy", "pack"),
    [("a.csv.gz", gzip.compress), ("a.gz", gzip.compress), ("a.zip", zipped)]
    + [(name, bytes) for name in ("a - Copy.csv", "a copy 2.csv", "a_backup.csv", "Copy of a.csv")],
)
def test_a_copy_is_left_out_and_a_different_file_is_refused(root, copy, pack):
    put(root, "a.csv", content=b"n\n1\n2\n")
    for earlier in (b"n\n1\n2\n", b"n\n1\n"):
        put(root, copy, content=pack(earlier))
        assert names(root) == ["a.csv"]
    put(root, copy, content=pack(b"n\n1\n2\n3\n"))
    with pytest.raises(fl.PlanError, match=f"{re.escape(copy)} beside a.csv(.|\n)*as a list"):
        names(root)
    assert len(fl.read_csv([f"{root}/a.csv", f"{root}/{copy}"])) == 5


def test_a_second_download_counts_only_if_it_differs(root):
    put(root, "export.csv", "export (1).csv", content=b"n\n1\n")
    put(root, "export (2).csv", content=b"n\n2\n")
    assert names(root) == ["export (2).csv", "export.csv"]


def test_a_link_to_a_file_that_is_read_anyway_is_left_out(tmp_path):
    put(str(tmp_path), "data/2024/a.csv", "elsewhere.csv")
    (tmp_path / "data/latest").symlink_to("2024")
    (tmp_path / "data/b.csv").symlink_to("../elsewhere.csv")
    assert names(tmp_path / "data/**") == ["2024/a.csv", "b.csv"]


def test_subfolders(root):
    put(root, "a.csv", "images/1.png", "docs/README.txt", "backup/a.csv", "_old/a.csv")
    assert names(root) == names(f"{root}/**") == ["a.csv"]
    put(root, "2023/12/b.csv.gz")
    with pytest.raises(fl.PlanError, match="2023/12/b") as caught:
        names(root)
    deep, flat = re.findall(r"'(\S+)'", str(caught.value))
    assert (names(deep), names(flat)) == (["2023/12/b.csv.gz", "a.csv"], ["a.csv"])


def test_a_parquet_folder_keeps_its_partitions_and_drops_its_backups(root):
    put(root, "_day=1/a.parquet", "_day=1/_old/a.parquet", "_day=2/a.parquet", "x.bak/a.parquet")
    assert names(root, "parquet") == ["_day=1/a.parquet", "_day=2/a.parquet"]


def test_a_spark_stream_gives_only_its_committed_files(root):
    put(root, "a.parquet", "b.parquet", "c.parquet", "failed.parquet")
    for batch, files in {"8": "a", "9.compact": "ab", "10": "c"}.items():
        entries = [json.dumps({"path": f"s3://moved/{name}.parquet"}) for name in files]
        put(root, f"_spark_metadata/{batch}", content="\n".join(["v1", *entries]).encode())
    for paths in (root, f"{root}/*.parquet"):
        assert names(paths, "parquet") == ["a.parquet", "b.parquet", "c.parquet"]


@pytest.mark.parametrize("pattern", ["", "/*.parquet"])
def test_a_delta_table_is_refused(root, pattern):
    put(root, "a.parquet", "_delta_log/0.json")
    with pytest.raises(fl.PlanError, match="Delta Lake"):
        names(root + pattern, "parquet")


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ("x-00001-of-00003 x-00002-of-00003", "x-00000-of-00003 is missing"),
        ("x-00001-of-00003 x-00003-of-00003", "x-00002-of-00003 is missing"),
        ("x-00000-of-00002-0123456789abcdef.csv", "only 1 of 2"),
        ("part_1_of_3.csv part_3_of_3.csv", "part_2_of_3.csv is missing"),
        ("x-000-of-001 x-000-of-002 x-001-of-002", "two different sets"),
        ("a/x-000-of-002 a/x-001-of-002 b/x-000-of-002", "b/x-001-of-002 is missing"),
    ],
)
def test_an_incomplete_set_is_refused_unless_it_is_listed(root, files, problem):
    put(root, *files.split())
    with pytest.raises(fl.PlanError, match=problem):
        names(f"{root}/**")
    assert names([f"{root}/{name}" for name in files.split()]) == files.split()


@pytest.mark.parametrize(
    "files",
    [
        "x-00001-of-00002 x-00002-of-00002",
        "x-000-of-002-0123456789abcdef.csv x-001-of-002-fedcba9876543210.csv",
        "a/x-000-of-002 b/x-001-of-002",
        "top_10_of_2024.csv top_20_of_2024.csv",
        "part-00000 part-00002",
        "test_results.csv train_delays.csv",
        "contest.csv contrain.csv",
        "test_1.csv test_2.csv",
    ],
)
def test_near_misses_are_read(root, files):
    put(root, *files.split())
    assert names(f"{root}/**") == files.split()


def test_a_pattern_may_pick_some_shards(root):
    put(root, *(f"x-{n:05}-of-00020" for n in range(20)))
    assert len(names(f"{root}/x-0000?-of-*")) == 10
    assert len(names(f"{root}/x-0001[0-3]*")) == 4


@pytest.mark.parametrize(
    "files",
    [
        "test.csv train.csv",
        "train-0-of-2.csv train-1-of-2.csv validation-0-of-1.csv.gz",
        "X_test.csv X_train.csv",
        "test_matched.csv validation_matched.csv",
        "split=test/a.csv split=train/a.csv",
        "en/dev/a.csv en/train/b.csv",
        "TestData.csv TrainingData.csv",
        "train_10B.csv val_5M.csv",
        "test_5M.csv train_10B.csv",
        "owt_test.csv wiki_train.csv",
        "test_public.csv train.csv",
        "test_final.csv train_data.csv",
        "shard_0.csv shard_1.csv val.csv",
    ],
)
def test_splits_are_joined_only_as_a_list(root, files):
    put(root, *files.split())
    with pytest.raises(fl.PlanError, match="several splits"):
        names(f"{root}/**")
    assert len(names([f"{root}/{name}" for name in files.split()])) == len(files.split())


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{08..10}", "08 09 10"),
        ("{10..8}", "10 9 8"),
        ("{8..10..2}", "8 10"),
        ("{b,a}{1..2}", "b1 b2 a1 a2"),
        ("{b1,a{2,1}}", "b1 a2 a1"),
        ("{b,a}*", "b1 b2 a1 a2"),
        ("{x}", "{x}"),
    ],
)
def test_braces(root, pattern, expected):
    put(root, "08", "09", "10", "8", "9", "a1", "a2", "b1", "b2", "{x}")
    assert names(f"{root}/{pattern}") == expected.split()


def test_splits_that_become_a_column_are_read(root):
    put(root, "split=test/a.parquet", "split=train/a.parquet")
    assert len(names(root, "parquet")) == 2


def test_only_a_suffix_in_braces_may_match_nothing(root):
    put(root, "train-0.csv")
    assert names(f"{root}/*.{{tsv,csv}}") == ["train-0.csv"]
    for pattern in ("{train,test}-*", "*.{tsv,txt}"):
        with pytest.raises(fl.PlanError, match="no file that matches"):
            names(f"{root}/{pattern}")


def test_the_url_of_each_file_in_a_chain_opens_that_file(tmp_path):
    put(inner := f"memory://{tmp_path.name}", "a.csv")
    put(inner, "all.zip", content=zipped(b"a.csv"))
    for url in (f"simplecache::{inner}/*.csv", f"zip://*::{inner}/all.zip"):
        with resolve_paths(resolve_paths(url, "read")[0].url, "read")[0].open() as stream:
            assert stream.read() == b"a.csv"


def test_a_brace_range_needs_each_of_its_files(root):
    put(root, "0", "2")
    with pytest.raises(fl.PlanError, match="no file or folder '.*/1'"):
        names(f"{root}/{{0..99999999999}}")


def test_braces_in_an_existing_name_are_that_name(tmp_path):
    put(str(tmp_path), "{a,b}/{1..2}", "{a,b}/1", "{a,b}/2", "a/1")
    assert names(tmp_path / "{a,b}/{1..2}") == ["{1..2}"]
    assert names(tmp_path / "{a,b}/{2,1}") == ["2", "1"]


def test_whether_the_order_is_the_users(root):
    put(root, "2", "10")
    each = [f"{root}/2", f"{root}/10"]
    for paths in (each, f"{root}/{{2,10}}"):
        assert resolve_paths(paths, "read").is_listed
    for paths in (root, f"{root}/*", [root], set(each), iter(each)):
        assert not resolve_paths(paths, "read").is_listed


def test_listing_a_folder(root):
    put(root, "cat/1.png", "cat/young/2.png", "_dog/3.png", "cat/.DS_Store")
    listing = list_folder(root, "read", None)
    assert sorted(listing.files) == ["_dog/3.png", "cat/1.png", "cat/young/2.png"]
    assert sorted(listing.folders) == ["_dog", "cat", "cat/young"]
    assert listing.litter == ["cat/.DS_Store"]
    assert list_folder(f"{root}/cat/1.png", "read", None) is None


def test_a_reader_follows_the_rule_and_says_what_it_left_out(tmp_path):
    np.save(tmp_path / "a.npy", [1, 2])
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress((tmp_path / "a.npy").read_bytes()))
    rows = fl.read_numpy(tmp_path)
    assert rows.to_numpy().tolist() == [1, 2]
    assert "Left out, as not data: a.npy.gz" in rows.explain()


def test_a_folder_that_may_be_a_backup_or_one_of_several_is_asked_about(root):
    put(root, "backup/a.csv", "mail/a.csv", "web/a.csv")
    with pytest.raises(fl.PlanError, match="whether backup/"):
        names(f"{root}/*/*.csv")
    assert names(f"{root}/[mw]*/*.csv") == ["mail/a.csv", "web/a.csv"]


def test_splits_in_camel_case(root):
    put(root, "KDDTrain.csv", "KDDTest.csv")
    with pytest.raises(fl.PlanError, match="several splits"):
        names(root)


@pytest.mark.parametrize(
    "files",
    [
        "train_10B.bin val_5M.bin",
        "books.bin test_owt.bin train_wiki.bin",
        "shard_0.bin shard_1.bin val.bin",
        "owt.bin owt_test.bin",
        "owt.bin val_5M.bin",
    ],
)
def test_held_out_tokens_are_not_joined_to_others(root, files):
    put(root, *files.split())
    with pytest.raises(fl.PlanError, match="several splits"):
        names(root, "tokens")


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ("train_1.csv value_1.csv", "csv"),
        ("data_1.csv test_tube.csv", "csv"),
        ("control_1.csv test_1.csv", "csv"),
        ("dev.csv sales.csv", "csv"),
        ("a_test.txt emma.txt night_train.txt", "text"),
        ("beaker.bin test_tube.bin value_1.bin", "tokens"),
        ("python.bin web_dev.bin", "tokens"),
        ("books.bin train_wiki.bin", "tokens"),
        ("val_owt.bin val_wiki.bin", "tokens"),
    ],
)
def test_words_that_name_no_second_split(root, files, kind):
    put(root, *files.split())
    assert names(root, kind) == files.split()
