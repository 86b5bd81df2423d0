"""Which rows `shuffle_chunks` gives, and in what order."""

import json
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._core.positions import Positions
from feedline._runtime.run import Iteration
from tests.contract import seed_reference as reference
from tests.contract.checks import check_contract, through_json, values
from tests.ops.chunking.chunked import ROW_BYTES, bytes_of, chunked, uneven

pytestmark = pytest.mark.filterwarnings("ignore:.*one chunk takes:feedline.FeedlineWarning")

chunk_rows = st.lists(st.sampled_from([0, 1, 2, 3, 3, 5, 8, 40]), min_size=1, max_size=30)


@settings(max_examples=150)
@given(chunk_rows.filter(sum), st.integers(1, 120), st.integers(0, 3), st.integers(0, 2))
def test_the_order_is_that_of_the_stored_format(rows, buffered, seed, epoch):
    data = chunked(rows)[0].shuffle_chunks(buffered * ROW_BYTES, seed=seed)
    data.set_epoch(epoch)
    kept = [n for n in rows if n]
    sizes = [n * ROW_BYTES for n in kept]
    expected = reference.shuffled_by_chunks(kept, sizes, buffered * ROW_BYTES, seed, epoch)
    assert values(data.to_numpy()) == expected
    assert sorted(expected) == list(range(sum(rows)))


def test_long_chunks_have_the_order_of_the_stored_format(kernels):
    rows = uneven(30, 300)
    data = chunked(rows)[0].shuffle_chunks(bytes_of(8, 400), seed=5)
    sizes = [n * ROW_BYTES for n in rows]
    assert values(data.to_numpy()) == reference.shuffled_by_chunks(
        rows, sizes, bytes_of(8, 400), 5, 0
    )


def other(count):
    return chunked(uneven(count, 4, seed=1), first=1000)[0]


def beside(data):
    """Paired with two sources whose chunks and join lie elsewhere."""
    parts = fl.range(5000, 5007).concatenate(fl.range(7000, 7000 + len(data) - 7))
    return fl.zip({"a": data, "b": parts})


BEFORE = {
    "nothing": lambda data: data,
    "a random part": lambda data: data.split(validation=0.3).train,
    "a small part": lambda data: data.split(validation=0.1).validation,
    "a part in order": lambda data: data.split(validation=0.3, shuffle=False).validation,
    "a stratified part": lambda data: data.split(test=0.4, stratify=np.arange(len(data)) % 2).test,
    "a fold": lambda data: list(data.kfold(3))[1].train,
    "slices": lambda data: data.skip(5).shard(2, 1).take(17),
    "a mask": lambda data: data.subset(np.arange(len(data)) % 7 < 3),
    "oversampled rows": lambda data: data.subset([1, 1, 1, 4, 20, 20, 21]),
    "no rows": lambda data: data.take(0),
    "map and select": lambda data: data.map(lambda n: {"n": n, "m": -n}).select("m"),
    "map on threads": lambda data: data.map(lambda n: n * n, 2, workers="threads").prefetch(2),
    "random_map": lambda data: data.random_map(lambda n, rng: n + rng.random(), seed=0),
    "enumerate": lambda data: data.skip(2).enumerate(),
    "concatenate": lambda data: data.concatenate(other(4).map(lambda n: -n)).skip(3),
    "one source twice": lambda data: data.skip(20).concatenate(data.take(25)),
    "zip": beside,
    "zip with itself": lambda data: fl.zip(data, data.skip(3), strict=False),
    "a part of a zip": lambda data: beside(data).split(test=0.5).test,
    "cache": lambda data: data.cache().concatenate(other(3)),
    "materialize": lambda data: data.map(lambda n: n + 1).materialize(),
}


@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
def test_after_other_steps_it_gives_their_rows_and_keeps_the_contract(before):
    def rows():
        return before(chunked(uneven(12, 4))[0])

    def build():
        return rows().shuffle_chunks(bytes_of(4, 5), seed=0)

    shuffled = [str(values(row)) for row in check_contract(build, every=9)]
    in_order = rows()
    in_order.set_epoch(1)
    expected = [str(values(row)) for row in in_order]
    assert sorted(shuffled) == sorted(expected)
    assert shuffled != expected or not expected


@pytest.mark.parametrize(
    "after",
    [
        lambda data: data.repeat(3).batch(7),
        lambda data: data.filter(lambda n: n % 3).shuffle(4, seed=0),
        lambda data: data.map(lambda n: n + 1, 2, workers="threads").batch(4).prefetch(2),
        lambda data: data.subset([40, 3, 3, 29, 0, 41]),
        lambda data: data.take(10).shuffle(seed=0),
        lambda data: data.cache().shuffle(seed=0),
        lambda data: fl.zip(data, data.skip(30), strict=False),
        lambda data: fl.mix([data, other(9).shuffle_chunks(bytes_of(2, 5), seed=1)], seed=0),
    ],
)
def test_later_steps_get_the_same_rows_as_without_a_buffer(after):
    def build():
        return chunked(uneven(12, 4))[0].shuffle_chunks(bytes_of(4, 5), seed=0)

    elements = check_contract(lambda: after(build()), epoch=0, every=9)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(build()._plan), "_has_buffered_sources", False)
        assert list(map(values, elements)) == list(map(values, after(build())))


@pytest.mark.parametrize("count", [32, 53, 240, 245, 256, 272])
def test_a_batch_of_sorted_data_holds_nearly_a_class_for_each_chunk_of_the_buffer(count):
    data = chunked([200] * count)[0].shuffle_chunks(bytes_of(32, 200), seed=0)
    classes = [len(set(batch // 200)) for batch in data.batch(256, drop_remainder=True)]
    assert min(classes) >= 22
    assert np.mean(classes) > 28


def test_every_batch_draws_on_all_parts_of_sorted_data():
    data = chunked([100] * 320)[0].shuffle_chunks(bytes_of(32, 100), seed=0)
    for batch in data.batch(64):
        assert np.bincount(batch // 3200, minlength=10).min() >= 4


def test_rows_and_chunks_get_other_neighbours_in_each_epoch():
    data = chunked([100] * 128)[0].shuffle_chunks(bytes_of(16, 100), seed=0).batch(16)
    first, second = (np.stack(list(data)) for _ in range(2))

    def pairs(batches):
        return {(a, b) for batch in batches.tolist() for a in batch for b in batch if a < b}

    assert len(pairs(first) & pairs(second)) < 0.01 * len(pairs(first))
    assert len(pairs(first // 100) & pairs(second // 100)) < 0.25 * len(pairs(first // 100))


def test_a_million_chunks_have_a_small_state_and_are_not_fetched_to_plan():
    data, source = chunked([1000] * 1_000_000)
    batches = data.shuffle_chunks(bytes_of(16, 1000), seed=0).batch(100)
    assert (len(batches), source.fetched) == (10_000_000, [])
    assert len(set(next(iter(batches)) // 1000)) == 16
    assert len(json.dumps(batches.state_dict())) < 600
    assert len(source.fetched) < 100


def test_a_state_brings_the_seeds_of_the_split_and_the_shuffle():
    def build():
        train = chunked([20] * 30)[0].split(test=0.5, seed=None).train
        return train.shuffle_chunks(bytes_of(4, 20)).batch(10)

    saved, loaded = build(), build()
    own, expected = iter(loaded), values(loaded.to_numpy())
    begun = values(next(own))
    batches = iter(saved)
    next(batches)
    loaded.load_state_dict(through_json(saved.state_dict()))
    assert begun + values(np.concatenate(list(own))) == expected, "the epoch that was running"
    loaded.load_state_dict(through_json(saved.state_dict()))
    assert list(map(values, loaded)) == list(map(values, batches))


def test_a_state_is_refused_for_another_buffer_or_other_chunks():
    state = chunked([10] * 6)[0].shuffle_chunks(40_000, seed=0).state_dict()
    with pytest.raises(fl.StateError, match="buffer_bytes was 40000 and is now 50000"):
        chunked([10] * 6)[0].shuffle_chunks(50_000, seed=0).load_state_dict(state)
    with pytest.raises(fl.StateError, match="digest of chunks"):
        chunked([15] * 4)[0].shuffle_chunks(40_000, seed=0).load_state_dict(state)


def test_choosing_fields_leaves_the_order_as_it_is():
    rows = fl.from_arrays({"id": np.arange(3000), "x": np.zeros((3000, 30))})
    ids = rows.shuffle_chunks(100_000, seed=0).to_numpy()["id"]
    assert (rows.select("id").shuffle_chunks(100_000, seed=0).to_numpy()["id"] == ids).all()
    assert (rows.shuffle_chunks(100_000, seed=0).select("id").to_numpy()["id"] == ids).all()


def test_observing_a_spec_leaves_a_later_cache_with_the_shuffled_rows():
    shuffled = chunked([10] * 16)[0].shuffle_chunks(bytes_of(4, 10), seed=0)
    cached = shuffled.cache().map(abs)
    assert cached.element_spec.shape == ()
    assert values(cached.to_numpy()) == values(shuffled.to_numpy())


def test_rows_that_a_step_with_workers_reads_again_are_as_they_were():
    def negated_in_place(row):
        row *= -1
        return row

    rows = fl.from_arrays(np.arange(400).reshape(200, 2))
    shuffled = rows.map(negated_in_place, 2, workers="threads").shuffle_chunks(800, seed=0)
    expected = values(-rows.shuffle_chunks(800, seed=0).to_numpy())
    with closing(Iteration()) as run:
        block = shuffled._plan.read(Positions.between(0, 200), run)
        for start, stop in [(50, 120), (10, 90), (0, 200)]:
            assert list(map(values, block.slice(start, stop))) == expected[start:stop]
