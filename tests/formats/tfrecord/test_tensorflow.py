"""TensorFlow is the oracle, both ways."""

import random

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import values
from tests.formats.tfrecord import spelling
from tests.formats.tfrecord.spelling import BYTES, FLOAT, INT

pytestmark = pytest.mark.slow

LISTS = {BYTES: "bytes_list", FLOAT: "float_list", INT: "int64_list"}


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


def random_records(seed):
    rng = random.Random(seed)
    forms = spelling.random_forms(rng, with_lists=seed % 2)
    records = [spelling.random_record(rng, forms) for _ in range(rng.choice([1, 5, 40]))]
    return rng, forms, [({"n": (INT, [n]), **a}, b) for n, (a, b) in enumerate(records)]


def serialised_by(tf, context, lists):
    def fill(feature, kind, items):
        feature.SetInParent()
        if kind:
            getattr(feature, LISTS[kind]).SetInParent()
            getattr(feature, LISTS[kind]).value.extend(items)

    message = tf.train.SequenceExample() if lists else tf.train.Example()
    for name, pair in context.items():
        fill((message.context if lists else message.features).feature[name], *pair)
    for name, pairs in lists.items():
        steps = message.feature_lists.feature_list[name]
        for pair in pairs:
            fill(steps.feature.add(), *pair)
    return message.SerializeToString()


def parsed_by(tf, payload):
    """The names that have values or steps."""

    def items(feature):
        kind = feature.WhichOneof("kind")
        return list(getattr(feature, kind).value) if kind else []

    message = tf.train.SequenceExample.FromString(payload)
    found = {name: items(feature) for name, feature in message.context.feature.items()}
    for name, steps in message.feature_lists.feature_list.items():
        found[name] = list(map(items, steps.feature))
    return {name: value for name, value in found.items() if value}


def as_lists(row, forms):
    def listed(value):
        return value if isinstance(value, list) else [value]

    found = {name: listed(value) for name, value in values(row).items()}
    found |= {name: list(map(listed, found.get(name, []))) for name in forms if forms[name][0]}
    return {name: value for name, value in found.items() if value}


def model(context, lists):
    found = {name: items for name, (_, items) in context.items()}
    found |= {name: [items for _, items in pairs] for name, pairs in lists.items()}
    return {name: value for name, value in found.items() if value}


@pytest.mark.parametrize("seed", range(30))
def test_we_read_what_it_writes(tf, tmp_path, kernels, seed):
    rng, forms, records = random_records(seed)
    path = str(tmp_path / "data")
    with tf.io.TFRecordWriter(path, rng.choice(["", "GZIP", "ZLIB"])) as writer:
        for record in records:
            writer.write(serialised_by(tf, *record))
    for streaming in (False, True):
        rows = fl.read_tfrecord(path, streaming=streaming)
        assert [as_lists(row, forms) for row in rows] == [model(*record) for record in records]


@pytest.mark.parametrize("seed", range(40))
def test_every_spelling_means_what_protobuf_says(tf, tmp_path, kernels, seed):
    rng, forms, records = random_records(seed)
    payloads = [spelling.Dialect(rng, rng.choice([0.1, 0.5])).record(*x) for x in records]
    (tmp_path / "data").write_bytes(spelling.framed(payloads))
    theirs = [parsed_by(tf, payload) for payload in payloads]
    assert theirs == [model(*record) for record in records]
    assert [as_lists(row, forms) for row in fl.read_tfrecord(tmp_path / "data")] == theirs


@pytest.mark.parametrize("seed", range(30))
def test_it_reads_what_we_write(tf, tmp_path, kernels, seed):
    rng, _, records = random_records(seed)
    rows = [model(*record) for record in records]
    compression = rng.choice(["none", "gzip", "zlib"])
    paths = fl.write_tfrecord(rows, tmp_path / "data", shard_size=7, compression=compression)
    payloads = tf.data.TFRecordDataset(paths, compression.upper().replace("NONE", ""))
    assert [parsed_by(tf, payload) for payload in payloads.as_numpy_iterator()] == rows


def test_its_parsing_ops_take_our_columns(tf, tmp_path):
    rng = np.random.default_rng(0)
    steps = fl.Ragged(fl.Ragged(np.arange(6), [0, 2, 2, 6]), [0, 2, 2, 3])
    columns = {
        "matrix": rng.random((3, 2, 4), np.float32),
        "id": np.array([-(2**63), 0, 2**63 - 1]),
        "name": np.array(["", "é", "x" * 300], object),
        "ids": fl.Ragged([5, 6, 7], [0, 0, 1, 3]),
        "steps": steps,
    }
    paths = fl.write_tfrecord(fl.from_arrays(columns), tmp_path / "data")
    payloads = next(iter(tf.data.TFRecordDataset(paths).batch(3)))
    features = {
        "matrix": tf.io.FixedLenFeature([2, 4], tf.float32),
        "id": tf.io.FixedLenFeature([], tf.int64),
        "name": tf.io.FixedLenFeature([], tf.string),
        "ids": tf.io.RaggedFeature(tf.int64),
    }
    lists = {"steps": tf.io.RaggedFeature(tf.int64)}
    context, sequences, _ = tf.io.parse_sequence_example(payloads, features, lists)
    for found in (context, tf.io.parse_example(payloads, features)):
        assert found["matrix"].numpy().tolist() == columns["matrix"].tolist()
        assert found["id"].numpy().tolist() == columns["id"].tolist()
        assert [name.decode() for name in found["name"].numpy()] == columns["name"].tolist()
        assert found["ids"].to_list() == [[], [5], [6, 7]]
    assert sequences["steps"].to_list() == steps.to_list()


def serialized(tf, tmp_path, arrays, shape, dtype):
    rows = [{"x": tf.io.serialize_tensor(array).numpy()} for array in arrays]
    paths = fl.write_tfrecord(rows, tmp_path / "tensors", overwrite=True)
    rows = fl.read_tfrecord(paths, schema={"x": fl.Feature(shape, dtype, raw=True)})
    return [row["x"] for row in rows]


@pytest.mark.parametrize(
    "dtype", ["uint8", "int16", "int64", "float16", "float64", "bool", "complex64"]
)
def test_serialized_tensors(tf, tmp_path, dtype):
    numbers = np.random.default_rng(0).integers(0, 100, (300, 2, 3)).astype(dtype)
    for arrays, shape in [
        ([numbers, numbers[::-1]], (300, 2, 3)),
        ([numbers[:0], numbers[:1], numbers], (None, 2, 3)),
        ([numbers[0, 0, 0], numbers[0, 0, 1]], ()),
    ]:
        found = serialized(tf, tmp_path, arrays, shape, dtype)
        assert [a.tolist() for a in found] == [a.tolist() for a in arrays]
    assert (
        serialized(tf, tmp_path, [numbers], (None,), dtype)[0].tolist() == numbers.ravel().tolist()
    )


@pytest.mark.parametrize(
    ("array", "shape", "dtype"),
    [
        (np.ones((2, 3), "int32"), (2, 3), "float32"),
        (np.ones((2, 3), "float32"), (3, 2), "float32"),
        (np.ones((2, 3), "float32"), (None, 2), "float32"),
        (np.ones(5, "float32"), (None,), "uint8"),
    ],
)
def test_a_serialized_tensor_that_does_not_fit_is_described(tf, tmp_path, array, shape, dtype):
    with pytest.raises(fl.DataError, match=f"serialize_tensor, of {array.dtype} and shape"):
        serialized(tf, tmp_path, [array], shape, dtype)
    assert (serialized(tf, tmp_path, [array], array.shape, array.dtype)[0] == array).all()


def test_bare_numbers_may_begin_like_a_serialized_tensor(tf, tmp_path):
    content = tf.io.serialize_tensor(np.arange(9, dtype="uint8")).numpy() + b"more"
    paths = fl.write_tfrecord([{"x": content}], tmp_path / "a")
    row = fl.read_tfrecord(paths, schema={"x": fl.Feature((None,), "uint8", raw=True)}).peek()
    assert row["x"].tobytes() == content
