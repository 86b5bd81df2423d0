"""Random chains of the operators that we share with tf.data give tf.data's results."""

import gzip
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline import compat
from tests.contract.checks import plain

pytestmark = pytest.mark.slow


def first(*fields):
    """The first array of an element, whether of tensors or of NumPy's."""
    return first(*fields[0]) if isinstance(fields[0], tuple) else fields[0]


def row_steps(draw):
    n, k = draw(st.integers(-1, 9)), draw(st.integers(1, 4))
    index = draw(st.integers(0, k - 1))
    return {
        "take": lambda ds, _: ds.take(n),
        "skip": lambda ds, _: ds.skip(n),
        "shard": lambda ds, _: ds.shard(k, index),
        "repeat": lambda ds, _: ds.repeat(k - 1),
        "prefetch": lambda ds, _: ds.prefetch(k),
        "enumerate": lambda ds, _: ds.enumerate(n),
        "zip": lambda ds, kind: kind.zip((ds, ds)),
        "concatenate": lambda ds, _: ds.concatenate(ds.skip(k)),
        "cache": lambda ds, _: ds.cache(),
        "rebatch": lambda ds, _: ds.batch(k, n > 4).unbatch(),
        "map": lambda ds, _: ds.map(lambda *x: first(*x) * k + n),
        "filter": lambda ds, _: ds.filter(lambda *x: first(*x) % k != index),
        "flat_map": lambda ds, kind: ds.flat_map(lambda *x: kind.range(first(*x) % k)),
        "interleave": lambda ds, kind: ds.interleave(
            lambda *x: kind.range(first(*x) % 5), k, index + 1
        ),
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=150)
@given(st.data())
def test_chains(data):
    import tensorflow as tf

    steps = []
    for _ in range(data.draw(st.integers(1, 5))):
        choices = row_steps(data.draw)
        steps.append(choices[data.draw(st.sampled_from(sorted(choices)))])
    size, drop, count = data.draw(st.tuples(st.integers(0, 4), st.booleans(), st.integers(0, 14)))

    def build(kind):
        ds = kind.from_tensor_slices(np.arange(count) * 3)
        for step in steps:
            ds = step(ds, kind)
        return ds.batch(size, drop) if size else ds

    ours, theirs = build(compat.Dataset), build(tf.data.Dataset)
    assert list(map(plain, ours)) == list(map(plain, theirs.as_numpy_iterator()))
    if ours.cardinality() >= 0 and theirs.cardinality() >= 0:
        assert ours.cardinality() == theirs.cardinality()


def test_from_generator_takes_tensor_specs_and_records_are_bytes(tmp_path):
    import tensorflow as tf

    signature = (tf.TensorSpec([2], tf.float32), tf.TensorSpec([], tf.string))
    ds = compat.Dataset.from_generator(
        lambda n: [([n, 2], b"a")], args=(1,), output_signature=signature
    )
    assert plain(ds.peek()) == plain((np.float32([1, 2]), b"a"))
    with tf.io.TFRecordWriter(str(tmp_path / "r"), "GZIP") as writer:
        writer.write(b"payload")
    assert list(compat.TFRecordDataset(tmp_path / "r", "GZIP").as_numpy_iterator()) == [b"payload"]


def test_read_data_sets(real_data, expected, tmp_path):
    for kind, rank, size in (("images", 3, 784), ("labels", 1, 1)):
        source = real_data / f"other/t10k-{kind}-idx{rank}-ubyte.gz"
        (tmp_path / source.name).symlink_to(source)
        raw, start = gzip.decompress(source.read_bytes()), 4 + 4 * rank
        shorter = raw[:4] + struct.pack(">I", 600) + raw[8 : start + 600 * size]
        (tmp_path / f"train-{kind}.idx{rank}-ubyte").write_bytes(shorter)

    mnist = compat.read_data_sets(tmp_path, one_hot=True, validation_size=100)
    x, y = mnist.train.next_batch(50)
    assert (x.shape, x.dtype, y.shape, x.max()) == ((50, 784), np.float32, (50, 10), 1)
    assert [part.num_examples for part in mnist] == [500, 100, 10_000]
    assert np.array_equal(mnist.train.images, mnist.test.images[100:600])
    total = expected["other/t10k-labels-idx1-ubyte.gz"]["sum"]
    assert mnist.test.labels.argmax(axis=1).sum() == total
    with pytest.raises(fl.PlanError, match="would leave train empty"):
        compat.read_data_sets(tmp_path)
    with pytest.raises(fl.PlanError, match="finds no train-images-idx3-ubyte.gz"):
        compat.read_data_sets(tmp_path / "absent")
