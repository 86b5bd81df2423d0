"""`fl.mix`: its order, its length, its state and its errors."""

import json
import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._ops.combining.mix_order import Shares
from tests.contract.checks import check_contract
from tests.ops.combining import reference


def ranges(*sizes):
    return [fl.range(1000 * i, 1000 * i + size) for i, size in enumerate(sizes)]


def stream(dataset):
    return dataset.filter(lambda *_: True)


def rows(dataset, limit=None):
    return [int(row) for row in islice(dataset, limit)]


sources = st.tuples(st.integers(1, 150), st.sampled_from([0, 0.05, 1, 1, 1, 2, 3.7, 40]))


@pytest.mark.slow
@settings(max_examples=120)
@given(
    st.lists(sources, min_size=1, max_size=6).filter(lambda s: any(w for _, w in s)),
    st.sampled_from(["all", "first"]),
    st.integers(0, 3),
    st.sampled_from([1, 7, 200]),
)
def test_indexed_inputs_and_streams_give_the_documented_order(sources, stop, epoch, batch):
    sizes, weights = zip(*sources, strict=True)
    wanted = reference.mixed(map(rows, ranges(*sizes)), weights, 5, epoch, stop)
    assert len(fl.mix(ranges(*sizes), weights, stop=stop)) == len(wanted)
    for parts in (ranges(*sizes), map(stream, ranges(*sizes))):
        mixed = fl.mix(parts, weights, seed=5, stop=stop).batch(batch)
        mixed.set_epoch(epoch)
        assert mixed.to_numpy().tolist() == wanted


def test_the_order_for_a_seed_never_changes():
    small = [2000, 1000, 0, 1, 1001, 1002, 2, 3, 2001, 1003, 1004, 1005]
    assert rows(fl.mix(ranges(4, 6, 2), [2, 2, 1], seed=0)) == small
    huge = fl.mix([fl.range(i * 10**12, (i + 1) * 10**12) for i in range(3)], [5, 3, 2], seed=1)
    huge = huge.skip(10**11)
    huge.set_epoch(2)
    assert rows(huge, 4) == [50000000003, 1030000000002, 50000000004, 2019999999995]


@pytest.mark.parametrize("stop", ["all", "first", "never"])
@pytest.mark.parametrize("streams", [(), (1,), (0, 1, 2)])
def test_contract(stop, streams):
    def build():
        parts = [part.shuffle(seed=1) for part in ranges(70, 30, 9)]
        parts = [stream(part) if i in streams else part for i, part in enumerate(parts)]
        return fl.mix(parts, [7, 2, 1], seed=3, stop=stop)

    check_contract(build, limit=140 if stop == "never" else None, every=1 if streams else 9)


@pytest.mark.parametrize("size", [5, 70])
def test_contract_of_filter_buffered_shuffle_mix_and_batch(size):
    def build():
        parts = [p.filter(lambda x: x % 3 > 0).shuffle(8, seed=0) for p in ranges(150, 90, 20)]
        return fl.mix(parts, [3, 2, 1], seed=0).shuffle(10, seed=2).batch(size)

    given = np.concatenate(check_contract(build)).tolist()
    assert sorted(given) == [x for part in ranges(150, 90, 20) for x in rows(part) if x % 3]


def test_contract_of_functions_text_and_batches():
    def build():
        words = fl.from_arrays({"w": ["a", "bb", "c"], "n": fl.Ragged([1, 2, 3], [0, 2, 2, 3])})
        made = fl.range(5).map(lambda i: {"w": f"x{i}", "n": np.arange(2) + i})
        return fl.mix([words, made], seed=0).batch(3)

    assert isinstance(check_contract(build)[0]["n"], fl.Ragged)
    check_contract(lambda: fl.mix([stream(p).batch(4) for p in ranges(9, 14)], seed=0))


def test_every_stretch_has_the_weights_and_every_shard_too():
    weights = np.array([0.6, 0.25, 0.1, 0.0499, 0.0001])
    parts = [fl.from_arrays([i]) for i in range(5)]
    drawn = fl.mix(parts, weights, seed=0, stop="never").take(640_000).to_numpy()
    assert abs(np.bincount(drawn) - 640_000 * weights).max() <= 2
    for start in range(0, 6400, 640):
        assert abs(np.bincount(drawn[start : start + 640], minlength=5) - 640 * weights).max() <= 3
    assert abs((drawn.reshape(-1, 64) == 0).mean(axis=0) - 0.6).max() < 0.025


def test_the_others_keep_their_proportions_when_one_ends():
    drawn = fl.mix(ranges(10, 900, 900), [5, 1, 2], seed=0).to_numpy() // 1000
    assert abs(np.bincount(drawn[100:1000]) - [0, 300, 600]).max() < 20


def test_epochs_and_seeds_change_the_order_and_not_the_length():
    mixed = fl.mix(ranges(50, 200), [1, 3], seed=0, stop="first")
    orders = [rows(mixed), rows(mixed), rows(fl.mix(ranges(50, 200), [1, 3], seed=1, stop="first"))]
    assert len(set(map(tuple, orders))) == 3
    assert {tuple(sorted(order)) for order in orders} == {(*range(50), *range(1000, 1150))}


@pytest.mark.parametrize("classes", [2, 3, 7, 10])
def test_classes_are_balanced_exactly(classes):
    y = np.repeat(np.arange(classes), 21 + 13 * np.arange(classes))
    parts = [fl.from_arrays(y).subset(y == c).shuffle(seed=c) for c in range(classes)]
    for members in (parts, map(stream, parts)):
        assert set(np.bincount(fl.mix(members, stop="first").to_numpy())) == {21}
    over = fl.mix([*(part.repeat() for part in parts[:-1]), parts[-1]], stop="first")
    assert set(np.bincount(over.to_numpy())) == {len(parts[-1])}


@pytest.mark.parametrize("make", [lambda ds: ds, stream])
def test_a_restarted_source_reads_fresh_passes(make):
    small, large = ranges(20, 500)
    mixed = fl.mix([make(small.shuffle(seed=0)), large], seed=0, stop="never")
    passes = [[x for x in rows(mixed, 256) if x < 1000][:100] for _ in range(2)]
    passes = np.reshape(passes, (10, 20))
    assert (np.sort(passes) == np.arange(20)).all()
    assert len(np.unique(passes, axis=0)) == 10


def test_a_finite_source_drops_out_beside_an_endless_one():
    for make in (lambda ds: ds, stream):
        few, many = ranges(5, 3)
        drawn = rows(fl.mix([make(few), many.repeat()], seed=0), 100)
        assert [x for x in drawn if x < 1000] == [0, 1, 2, 3, 4]


def test_billions_of_rows_need_no_memory():
    tracemalloc.start()
    mixed = fl.mix([fl.range(3 * 10**9), fl.range(-(10**9), 0)], [3, 1], seed=0)
    last = mixed.skip(4 * 10**9 - 64).to_numpy()
    anywhere = mixed.shuffle(seed=0).batch(1000).peek()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(mixed) == 4 * 10**9
    assert sorted(last) == [*range(-16, 0), *range(3 * 10**9 - 48, 3 * 10**9)]
    assert 200 < (anywhere < 0).sum() < 300
    assert peak < 16e6


def test_hundreds_of_sources():
    sizes = [1 + i * 7 % 90 for i in range(300)]
    drawn = fl.mix(ranges(*sizes), seed=0).shuffle(seed=0).to_numpy()
    assert sorted(drawn) == [1000 * i + row for i, size in enumerate(sizes) for row in range(size)]


@pytest.mark.parametrize("make", [lambda ds: ds, stream])
def test_the_end_of_each_phase_is_sought_among_few_sources(make, monkeypatch):
    asked, end_of = [], Shares.end_of
    monkeypatch.setattr(Shares, "end_of", lambda *given: asked.append(0) or end_of(*given))
    sizes = [1 + i * 7 % 23 for i in range(200)]
    assert len(fl.mix(map(make, ranges(*sizes)), seed=0).to_numpy()) == sum(sizes)
    assert len(asked) < 3 * len(sizes)


def test_a_drawn_seed_is_adopted():
    first, second = (fl.mix(ranges(50, 80), [1, 1.3], stop="first").batch(4) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert np.concatenate(list(second)).tolist() == np.concatenate(list(batches)).tolist()


def test_other_weights_refuse_a_state():
    with pytest.raises(fl.StateError, match="weights was"):
        fl.mix(ranges(5, 5), [1, 2]).load_state_dict(fl.mix(ranges(5, 5)).state_dict())


@pytest.mark.parametrize("make", [lambda ds: ds, stream])
def test_an_error_names_the_source_row(make):
    mixed = fl.mix(map(make, ranges(5, 5)), seed=0).map(lambda x: 1 // (int(x) - 1003))
    with pytest.raises(ZeroDivisionError) as caught:
        list(mixed)
    assert "row 3 of range(1000, 1005" in caught.value.__notes__[0]


def test_explain_says_what_is_left_out_and_how_long_the_weights_hold():
    assert "Leaves out the last 90 rows" in fl.mix(ranges(10, 100), stop="first").explain()
    assert "The weights hold for 20 rows" in fl.mix(ranges(10, 100)).explain()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.mix([]), "needs a list of datasets, but got a list of nothing"),
        (lambda: fl.mix(*ranges(3, 3)), "needs a list of datasets, but got Dataset"),
        (lambda: fl.mix([np.arange(3)]), "but got a list of ndarray"),
        (lambda: fl.mix(ranges(3, 0)), r"test_mix.py:\d+ cannot draw from dataset 1, which is em"),
        (lambda: fl.mix(ranges(3, 3), [1, -1]), "not negative, but weight 1 is -1"),
        (lambda: fl.mix(ranges(3, 3), [1, np.nan]), "weight 1 is nan"),
        (lambda: fl.mix(ranges(3, 3), [0, 0]), "every weight is zero"),
        (lambda: fl.mix(ranges(3, 3), [1, 2, 3]), "3 weights for 2 datasets"),
        (lambda: fl.mix(ranges(3, 3), {0: 1, 1: 2}), "list of numbers"),
        (lambda: fl.mix(ranges(3, 3), [1, 1e-12]), "as far apart as"),
        (lambda: fl.mix(ranges(3, 3), stop="last"), "'all' or 'first' or 'never'"),
        (lambda: fl.mix([fl.range(3), fl.from_arrays([0.5])]), "int64 and float64, from"),
        (lambda: fl.mix([fl.range(3), fl.range(3).batch(2)]), "would join rows to batches"),
        (lambda: fl.mix(ranges(9, 9), seed=0).split(test=0.5), "trade rows"),
        (lambda: fl.mix(ranges(9, 9), seed=0).windows(2), "mix"),
        (lambda: fl.mix(ranges(9, 9)).shard(2, 0), "has no seed"),
        (lambda: fl.mix(ranges(9, 9), stop="never").shuffle(), "needs a buffer_size"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(fl.PlanError, match=message):
        build()


@pytest.mark.parametrize("stop", ["all", "first", "never"])
def test_an_empty_stream_is_an_error_before_the_first_element(stop):
    mixed = fl.mix([fl.range(500), fl.range(5).filter(lambda x: x < 0)], [999, 1], stop=stop)
    with pytest.raises(fl.PlanError, match=r"mix\(.*empty.*filter"):
        next(iter(mixed))
