"""Damage is an error that names the file and the record, or is skipped and counted."""

import gzip
import os
import tracemalloc

import pytest

import feedline as fl
from feedline._storage.files import File
from tests.contract.checks import check_contract
from tests.formats.tfrecord.spelling import example, field, framed, header

PAYLOADS = [example(n=[n], text=[b"abc"]) for n in range(5)]
CONTENT = framed(PAYLOADS)
SIZE = len(CONTENT) // 5


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"


def flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def refused(path, message, **options):
    for streaming in (False, True):
        with pytest.raises(fl.DataError, match=message):
            list(fl.read_tfrecord(path, streaming=streaming, **options))


def survivors(path, **options):
    rows = fl.read_tfrecord(path, on_error="skip", **options)
    with pytest.warns(fl.FeedlineWarning, match="skipped"):
        return [int(row["n"]) for row in rows], rows.skipped


@pytest.mark.parametrize("record", [0, 2, 4])
def test_any_flipped_bit(path, kernels, record):
    for bit in range(8 * SIZE * record, 8 * SIZE * (record + 1), 7):
        path.write_bytes(flipped(CONTENT, bit))
        refused(path, f"Record {record} of .*data.tfrecord is damaged", parse=bit % 2 == 0)
        assert survivors(path) == ([n for n in range(5) if n != record], 1)


def test_any_cut(path, kernels):
    for left in range(1, SIZE):
        path.write_bytes(CONTENT[: 3 * SIZE + left])
        refused(path, "Record 3 of .*data.tfrecord is cut short")
        assert survivors(path) == ([0, 1, 2], 1)


def test_a_cut_gzip_file(path):
    path.write_bytes(gzip.compress(CONTENT, 0)[: 15 + 3 * SIZE])
    refused(path, "Record 3 of .*data.tfrecord cannot be read.*cut short")
    assert survivors(path) == ([0, 1, 2], 1)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("length", "message"), [(2**60, "claims .* limit"), (2**31 - 1, "is cut short")]
)
def test_a_huge_length_allocates_nothing(path, kernels, pack, length, message):
    path.write_bytes(pack(CONTENT + header(length) + bytes(100_000)))
    tracemalloc.start()
    try:
        refused(path, f"Record 5 of .*data.tfrecord {message}")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_records_inside_a_payload_are_not_taken_for_the_next_one(path):
    nested = example(n=[1], text=[framed([example(n=[99], text=[b""])])])
    path.write_bytes(flipped(framed([PAYLOADS[0], nested, PAYLOADS[2]]), 8 * SIZE + 1))
    assert survivors(path) == ([0, 2], 1)


def test_a_wiped_stretch_costs_the_rest_of_its_file_alone(path, tmp_path):
    path.write_bytes(CONTENT[:SIZE] + bytes(SIZE + 20) + CONTENT[2 * SIZE + 20 :])
    (tmp_path / "next").write_bytes(CONTENT)
    rows = fl.read_tfrecord([path, tmp_path / "next"], on_error="skip")
    with pytest.warns(fl.FeedlineWarning, match="rest of that file"):
        assert rows.to_numpy()["n"].tolist() == [0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (example(n=[1.0]), "'n' has float values"),
        (example(n=[1, 2]), "'n' has 2 values"),
        (example(n=[]), "'n' has 0 values"),
        (example(m=[1]), "'n' is missing"),
        (example(n=[256]), "'n' has the value 256"),
        (example(n=[1], t=[b"abc"]), "'t' has 3 bytes, not 4"),
        (b"\x0a\x7f", "is not an Example"),
        (b"\x7b" * 101 + b"\x7c" * 101, "limit of 100 levels"),
    ],
)
def test_a_record_that_contradicts_the_schema(path, kernels, odd, message):
    path.write_bytes(framed([*PAYLOADS[:2], odd, *PAYLOADS[2:], odd]))
    schema = {"n": "uint8", "t": fl.Feature((), "float32", raw=True, default=0)}
    refused(path, f"Record 2 of .*data.tfrecord .*{message}", schema=schema)
    assert survivors(path, schema=schema) == ([0, 1, 2, 3, 4], 2)


def test_two_kinds_of_misfit_in_one_field_are_both_counted(path):
    int32_tensor = b"\x08\x03\x12\x00\x22\x04" + bytes(4)
    strings = [bytes(4), int32_tensor, bytes(4), b"abc", bytes(4)]
    path.write_bytes(framed(example(n=[n], t=[string]) for n, string in enumerate(strings)))
    schema = {"n": "int64", "t": fl.Feature((), "float32", raw=True)}
    assert survivors(path, schema=schema) == ([0, 2, 4], 2)


def test_a_contradiction_is_found_before_training(path):
    path.write_bytes(framed([*PAYLOADS, example(n=[1, 2])]))
    with pytest.raises(fl.DataError, match="Record 5 "):
        fl.read_tfrecord(path, schema={"n": "int64"})


def test_two_kinds_under_one_name(path):
    path.write_bytes(framed([example(n=[0.5], text=[b""]), *PAYLOADS]))
    refused(path, "'n' has int64 values in record 1 of .*, but float values in record 0 of")
    assert survivors(path) == ([0, 1, 2, 3, 4], 1)


def test_too_many_names(path):
    names = b"".join(field(1, field(1, b"%d" % n)) for n in range(100_001))
    path.write_bytes(framed([PAYLOADS[0], field(1, names) + PAYLOADS[1]]))
    refused(path, "Record 1 .* limit of 100,000 names")
    assert fl.read_tfrecord(path, schema={"n": "int64"}).to_numpy()["n"].tolist() == [0, 1]


def test_another_format(path):
    path.write_text("name,age\nAda,36\nGrace,85\n")
    refused(path, "not a TFRecord file")


def test_damage_after_indexing(path, kernels, monkeypatch):
    # As in a large file, the flipped bit lies outside the parts that tell a replaced file.
    monkeypatch.setattr(File, "sample", lambda file: "unchanged")
    path.write_bytes(CONTENT)
    rows, before = fl.read_tfrecord(path), path.stat()
    with open(path, "r+b") as stream:
        stream.write(flipped(CONTENT, 8 * (3 * SIZE + 20)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    seen = []
    with pytest.raises(fl.DataError, match="Record 3 of .* is damaged"):
        seen.extend(rows)
    assert len(seen) == 3
    path.write_bytes(b"")
    with pytest.raises(fl.DataError, match="has changed"):
        list(rows)


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_resuming_among_damaged_records(path):
    path.write_bytes(flipped(flipped(CONTENT * 2, 8 * SIZE + 3), 8 * (6 * SIZE + 20))[:-1])
    rows = check_contract(lambda: fl.read_tfrecord(path, on_error="skip"))
    assert [row["n"] for row in rows] == [0, 2, 3, 4, 0, 2, 3]
