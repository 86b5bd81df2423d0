"""The same positional arguments give the same batches as in tf.data."""

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import plain

pytestmark = pytest.mark.slow
rng = np.random.default_rng(0)
ROWS = [
    (
        rng.integers(1, 99, rng.integers(0, 12), dtype=np.int32),
        {"image": rng.random((*rng.integers(1, 5, 2), 3), np.float32), "label": np.int64(i)},
    )
    for i in range(53)
]


@pytest.fixture(scope="module")
def both():
    tf = pytest.importorskip("tensorflow")
    signature = (
        tf.TensorSpec([None], tf.int32),
        {"image": tf.TensorSpec([None, None, 3], tf.float32), "label": tf.TensorSpec([], tf.int64)},
    )
    theirs = tf.data.Dataset.from_generator(lambda: ROWS, output_signature=signature)
    return tf, theirs, fl.from_sequence(ROWS)


def assert_same(theirs, ours):
    expected = [plain(batch) for batch in theirs.as_numpy_iterator()]
    assert expected
    assert [plain(batch) for batch in ours] == expected


SHAPES = ([12], {"image": [None, 6, 4], "label": []})
VALUES = (-1, {"image": 0.5, "label": np.int64(0)})


@pytest.mark.parametrize(
    "arguments",
    [
        (8,),
        (1,),
        (8, SHAPES),
        (8, None, VALUES, True),
        (5, ([-1], {"image": (None, None, None), "label": ()}), VALUES),
        (5, (20, {"image": [4, 4, 3], "label": []})),
    ],
)
def test_padded_batch(both, arguments):
    _, theirs, ours = both
    assert_same(theirs.padded_batch(*arguments), ours.padded_batch(*arguments))


def test_one_value_for_all_fields_and_shapes_of_tensorflow(both):
    tf, theirs, ours = both
    arguments = 4, (tf.TensorShape([None]), tf.TensorShape([13])), 7
    twice = (ds.map(lambda tokens, _: (tokens, tokens)) for ds in (theirs, ours))
    assert_same(*(ds.padded_batch(*arguments) for ds in twice))


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize(
    "arguments",
    [
        ([3, 7], [4, 3, 2]),
        ([1, 2, 30], [5, 5, 7, 1], SHAPES, VALUES),
        ([5, 8, 13], [4, 3, 5, 2], None, None, True),
        ([5, 13], [4, 3, 2], ([None], {"image": [4, 4, 3], "label": []}), VALUES, True),
        ([3, 7], [4, 3, 5], None, None, False, False, True),
    ],
)
def test_bucket_by_sequence_length(both, arguments, passes):
    tf, theirs, ours = both
    assert_same(
        theirs.repeat(passes).bucket_by_sequence_length(lambda x, _: tf.shape(x)[0], *arguments),
        ours.repeat(passes).bucket_by_sequence_length(lambda x, _: len(x), *arguments),
    )


def test_no_padding(both):
    tf, numbers = both[0], np.arange(23, dtype=np.int32)
    arguments = (lambda number: number % 5, [2], [3, 4], None, None, False, True)
    sources = tf.data.Dataset.from_tensor_slices(numbers), fl.from_arrays(numbers)
    assert_same(*(source.bucket_by_sequence_length(*arguments) for source in sources))
