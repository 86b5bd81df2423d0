"""The source's contract, its schema, and its kernels."""

import gzip
import os
import pickle
import random
import zlib
from collections import Counter

import google.protobuf
import numpy as np
import pytest

import feedline as fl
from feedline._formats.tfrecord import read as reader
from feedline._formats.tfrecord import schema as schemas
from feedline._kernels.copying import Scattered, join_spans, spans_as_bytes
from feedline._kernels.examples import Field, Verdict, parse_examples
from feedline._kernels.framing import checksums
from tests.contract.checks import check_contract, twins, values
from tests.formats.tfrecord import fuzz, spelling
from tests.formats.tfrecord.spelling import entry, example, feature, field, framed


@pytest.fixture
def write(tmp_path):
    def write(*payloads, name="data"):
        (tmp_path / name).write_bytes(framed(payloads))
        return tmp_path / name

    return write


@pytest.fixture
def shards(tmp_path):
    rows = [
        {"n": n, "x": [n / 2] * 2, "words": ["a" * n] * (n % 3), "steps": [[n] * (n % 2), [1]]}
        for n in range(14)
    ]
    first = fl.write_tfrecord(rows[:9], tmp_path / "a", num_shards=2)
    empty = fl.write_tfrecord([], tmp_path / "b")
    return first + empty + fl.write_tfrecord(rows[9:], tmp_path / "c.gz")


@pytest.mark.parametrize(
    "options", [{}, {"streaming": True}, {"on_error": "skip"}, {"parse": False}], ids=str
)
@pytest.mark.parametrize(
    "steps",
    [lambda d: d, lambda d: d.shuffle(5, seed=0).batch(4).repeat(2)],
    ids=["rows", "batches"],
)
def test_contract(shards, options, steps):
    assert len(check_contract(lambda: steps(fl.read_tfrecord(shards, **options)))) in (14, 8)


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_stream_resumes_inside_a_long_file(tmp_path, compression):
    rows = ({"n": n, "blob": os.urandom(9000)} for n in range(60))
    paths = fl.write_tfrecord(rows, tmp_path / "a", compression=compression)
    found = check_contract(lambda: fl.read_tfrecord(paths, streaming=True).select("n"), every=9)
    assert [row["n"] for row in found] == list(range(60))


def test_a_large_source_keeps_its_index_in_the_cache(shards, monkeypatch):
    small = values(fl.read_tfrecord(shards).to_numpy())
    monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "0")
    assert values(fl.read_tfrecord(shards).to_numpy()) == small
    monkeypatch.setattr(reader, "_verified", None)
    again = fl.read_tfrecord(shards)
    assert values(again.to_numpy()) == small
    assert values(fl.Dataset(pickle.loads(pickle.dumps(again._plan))).to_numpy()) == small


def test_inferred_shapes(shards):
    assert type(fl.read_tfrecord(shards).peek()["n"]) is np.int64
    assert fl.read_tfrecord(shards).element_spec == {
        "n": fl.Spec((), "int64"),
        "steps": fl.Spec((None, None), "int64"),
        "words": fl.Spec((None,), bytes),
        "x": fl.Spec((2,), "float32"),
    }


@pytest.mark.parametrize("streaming", [False, True])
def test_only_the_fields_in_use_are_parsed(write, streaming):
    path = write(example(n=[1], text=[b"\xff"]))
    rows = fl.read_tfrecord(path, schema={"n": "int64", "text": str}, streaming=streaming)
    assert values(rows.shuffle(2, seed=0).batch(2).select("n").peek()) == {"n": [1]}
    with pytest.raises(fl.DataError, match="Record 0 of .*data.*'text'.*not UTF-8"):
        rows.peek()


def test_defaults_shapes_and_dtypes(write, kernels):
    tensor = np.arange(6, dtype="<i2").tobytes()
    path = write(example(a=[1, 2, 3, 4], b=[1.5], t=[tensor], u=[tensor]), example(b=[], c=[b"x"]))
    schema = {
        "a": fl.Feature((2, 2), "uint8", default=[8, 9]),
        "b": fl.Feature((), "float64", default=-1),
        "c": fl.Feature((), bytes, default=b"no\0"),
        "t": fl.Feature((None, 3), "int16", raw=True),
        "u": fl.Feature((6,), "int16", raw=True, default=7),
    }
    rows = fl.read_tfrecord(path, schema=schema)
    assert values(rows.to_numpy()) == {
        "a": [[[1, 2], [3, 4]], [[8, 9], [8, 9]]],
        "b": [1.5, -1],
        "c": [b"no\0", b"x"],
        "t": [[[0, 1, 2], [3, 4, 5]], []],
        "u": [[0, 1, 2, 3, 4, 5], [7] * 6],
    }
    check_contract(lambda: fl.read_tfrecord(path, schema=rows.element_spec).batch(2))


def test_another_default_does_not_load_a_state(write):
    path = write(example(a=[1]), example(b=[1]))
    one, two = (
        fl.read_tfrecord(path, schema={"a": fl.Feature((), int, default=n)}) for n in (1, 2)
    )
    with pytest.raises(fl.StateError, match="schema"):
        two.load_state_dict(one.state_dict())


def test_an_element_spec_makes_files_agree(write):
    train = fl.read_tfrecord(write(example(n=[1], ids=[1, 2]), example(n=[2], tag=[b"x"])))
    other = write(example(n=[3], ids=[5], extra=[1.0]), name="other")
    validation = fl.read_tfrecord(other, schema=train.element_spec)
    assert values(validation.to_numpy()) == {"ids": [[5]], "n": [3], "tag": [[]]}
    assert "leaves out: extra" in validation.explain()


@pytest.mark.parametrize("streaming", [False, True])
def test_a_mistyped_name_is_not_read_as_empty(write, streaming):
    path = write(example(**{"tokens": [1], "a/lable": [2], "a/object/area": [3], "age_1": [4]}))
    ids = fl.Spec((None,), "int64")

    def read(*names, **options):
        schema = dict.fromkeys(names, ids)
        return values(fl.read_tfrecord(path, schema=schema, streaming=streaming, **options).peek())

    for names, message in [
        (["token"], "Did you mean 'tokens'"),
        (["tokens", "a/label"], "Did you mean 'a/lable'"),
        (["words"], "No other field"),
    ]:
        with pytest.raises(fl.PlanError, match=f"(?s){message}.*allow_missing=True"):
            read(*names)
        assert read(*names, allow_missing=True)[names[-1]] == []
    assert read("tokens", "a/object/mask", "age_2") == {
        "tokens": [1],
        "a/object/mask": [],
        "age_2": [],
    }


@pytest.mark.parametrize("window", range(9, 16))
def test_zlib_of_any_window(tmp_path, window):
    packer = zlib.compressobj(wbits=window)
    (tmp_path / "a").write_bytes(packer.compress(spelling.framed([b"x", b"yz"])) + packer.flush())
    for streaming in (False, True):
        rows = fl.read_tfrecord(tmp_path / "a", parse=False, streaming=streaming)
        assert list(rows) == [b"x", b"yz"]


def test_a_name_in_both_parts(write):
    path = write(example(a=[1]) + field(2, entry("a", field(1, feature(spelling.FLOAT, [2.0])))))
    for schema in (None, {"a": "int64"}):
        with pytest.raises(fl.DataError, match=r"(?s)'a' is both in the context.*part="):
            fl.read_tfrecord(path, schema=schema)
    schema = {
        "a": fl.Feature((), "int64", part="context"),
        "steps": fl.Feature((1,), "float32", name="a", part="feature_lists"),
    }
    assert values(fl.read_tfrecord(path, schema=schema).peek()) == {"a": 1, "steps": [2.0]}


@pytest.mark.parametrize(
    ("late", "message"),
    [(example(a=[1, 2]), "has 2 values"), (example(a=[1], b=[2]), "has the feature 'b'")],
)
def test_a_stream_raises_at_the_first_record_unlike_its_sample(write, monkeypatch, late, message):
    monkeypatch.setattr(schemas, "_SAMPLE_BYTES", 1000)
    path, seen = write(*[example(a=[1])] * 5000, late), []
    with pytest.raises(fl.DataError, match=f"(?s)Record 5,000 of .*{message}.*sample"):
        seen.extend(fl.read_tfrecord(path, streaming=True).select("a"))
    assert len(seen) == 5000
    assert len(list(fl.read_tfrecord(path, on_error="skip"))) == len(fl.read_tfrecord(path)) == 5001


def test_a_feature_list_that_the_sample_lacks_is_not_read_as_empty(write, monkeypatch):
    monkeypatch.setattr(schemas, "_SAMPLE_BYTES", 1000)
    late = example(a=[1]) + field(2, entry("b", field(1, feature(spelling.INT, [2]))))
    schema = {"a": "int64", "b": fl.Spec((None,), "int64")}
    rows = fl.read_tfrecord(write(*[example(a=[1])] * 5000, late), schema=schema, streaming=True)
    with pytest.raises(fl.DataError, match="Record 5,000 .* 'b' as a feature list"):
        rows.to_numpy()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fl.Feature((), "uint8", default=-1), "cannot hold"),
        (lambda: fl.Feature((), "int64", default=0.5), "cannot hold"),
        (lambda: fl.Feature((), bytes, default="text"), "cannot hold"),
        (lambda: fl.Feature((2,), ">f4", raw=True), "little-endian"),
        (lambda: fl.Feature((None,), "int64", default=0), "drop the default"),
        (lambda: fl.Feature((2,), "int64", default=[1, 2, 3]), "of shape"),
        (lambda: fl.Spec((2, None), "int64"), "first axis"),
        (lambda: fl.Spec((), "datetime64[s]"), "features hold"),
    ],
)
def test_schemas_that_cannot_be_read(write, make, message):
    with pytest.raises(fl.PlanError, match=message):
        fl.read_tfrecord(write(example(a=[1, 2])), schema={"a": make()})


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78])
def test_a_plain_file_that_begins_like_a_compressed_one(write, tmp_path, length):
    path = write(bytes(length))
    (tmp_path / "packed").write_bytes(gzip.compress(path.read_bytes()) * 2)
    assert list(fl.read_tfrecord([path, tmp_path / "packed"], parse=False)) == [bytes(length)] * 3


def test_checksums_match_the_definition(kernels):
    def by_bits(content):
        crc = 0xFFFFFFFF
        for byte in content:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
        return crc ^ 0xFFFFFFFF

    assert by_bits(b"123456789") == 0xE3069283
    content, sizes = random.Random(0).randbytes(5000), np.array([*range(70), 1024, 4099])
    crcs = [by_bits(content[3 : 3 + size]) for size in sizes]
    found = checksums(np.frombuffer(content, np.uint8), np.full(len(sizes), 3), sizes)
    assert found.tolist() == [((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 for crc in crcs]


@pytest.mark.parametrize(
    ("start", "size"), [(-1, 1), (0, 9), (4, -1), (9, 0), (7, 14), (2**62, 2**62)]
)
def test_kernels_refuse_a_span_outside_their_buffers(kernels, start, size):
    memory = Scattered([np.zeros(8, np.uint8)] * 2, [0, 20])
    for kernel in (
        checksums,
        join_spans,
        spans_as_bytes,
        lambda *x: parse_examples(*x, [], False, False),
    ):
        with pytest.raises(IndexError):
            kernel(memory, np.array([start]), np.array([size]))


@pytest.mark.skipif(not fl.has_native(), reason="the native module is absent")
def test_the_installed_kernels_agree_with_the_twins_on_mutated_records():
    rng, verdicts = random.Random(-1), Counter()
    for _ in range(200):
        case = fuzz.random_case(rng)
        found = fuzz.results(case, verdicts)
        with twins():
            assert found == fuzz.results(case, Counter()), case
    assert set(verdicts) == {"SOUND", *Verdict.__members__} - {"TOO_MANY_NAMES"}


@pytest.mark.parametrize("level", range(6))
@pytest.mark.parametrize(
    "extra",
    [
        *(b"\x7b" * depth + b"\x7c" * depth for depth in (99, 100, 101)),
        *(spelling.varint(15 << 3, padding) + b"\0" for padding in (4, 5, 9)),
        *(field(15, b"", padding) for padding in (4, 5, 9)),
    ],
    ids=lambda extra: f"{extra[:1].hex()}-{len(extra)}",
)
def test_both_parsers_have_the_same_limits_at_each_level(level, extra):
    if extra[0] == 0x7A and len(extra) > 6 and int(google.protobuf.__version__.split(".")[0]) < 7:
        pytest.skip("protobuf accepts a size of more than five bytes before version 7")
    record = field(1, b"\x07")
    for depth, (number, name) in enumerate([(3, b""), (1, b""), (2, b"a"), (1, b""), (2, b"")]):
        record = field(1, name) * bool(name) + field(number, record + extra * (depth == level))
    record += extra * (level == 5)
    case = fuzz.Case(False, True, 9, 9, [Field(b"a", True, spelling.INT)], [record], b"")
    found = fuzz.results(case, verdicts := Counter())
    with twins():
        assert found == fuzz.results(case, Counter())
    assert verdicts["SOUND"] == (len(extra) in (6, 198) or (len(extra) == 200 and level > 0))


@pytest.mark.parametrize("streaming", [False, True])
def test_integers_with_gaps_are_read_as_floats_that_hold_them(write, streaming):
    path = write(example(n=[2**24 + 1]), example(other=[1]))
    assert "some records have no value: n, other" in fl.read_tfrecord(path).explain()

    def read(dtype):
        schema = {"n": fl.Feature((), dtype, default=np.nan)}
        return fl.read_tfrecord(path, schema=schema, streaming=streaming).to_numpy()["n"]

    np.testing.assert_array_equal(read("float64"), [2**24 + 1, np.nan])
    with pytest.raises(fl.DataError, match="Record 0 .* the value 16777217"):
        read("float32")
