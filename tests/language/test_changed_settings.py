"""`load_state_dict(strict=False)`."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import through_json, values

STORED = Path(__file__).parents[1] / "package/stored/changed-settings-1.json"


def flat(batches):
    return [int(row) for batch in batches for row in np.ravel(batch)]


def saved(dataset, count):
    """The first elements, and the state after them."""
    return list(islice(dataset, count)), through_json(dataset.state_dict())


def rest(build, state, limit=None):
    """After a change. A state from each of its first positions loads strictly, to the same."""
    dataset = build()
    dataset.load_state_dict(state, strict=False)
    states, elements = [dataset.state_dict()], []
    for element in islice(dataset, limit):
        elements.append(element)
        states.append(dataset.state_dict())
    for at in {0, 1, len(elements) // 2, len(elements)} & set(range(len(states))):
        again = build()
        again.load_state_dict(through_json(states[at]))
        more = islice(again, limit and len(elements) - at)
        assert list(map(values, more)) == list(map(values, elements[at:]))
    return elements


def rows():
    return fl.range(23).shuffle(seed=0)


BATCHED = {
    "indexed": lambda n: rows().batch(n).map(abs).prefetch(),
    "repeated before": lambda n: rows().repeat(2).batch(n),
    "repeated after": lambda n: rows().batch(n).repeat(2),
    "stream": lambda n: rows().filter(lambda _: True).batch(n).repeat(2),
    "counted stream": lambda n: fl.from_generator(lambda: range(23), length=23).batch(n),
    "padded": lambda n: rows().map(lambda x: [x]).padded_batch(n),
    "collated": lambda n: rows().batch(n, collate=np.array),
    "causal": lambda n: (
        rows().map(lambda x: [x]).padded_batch(n).as_causal_lm().map(lambda b: b["input_ids"])
    ),
}


@pytest.mark.parametrize("size", [2, 7, 30])
@pytest.mark.parametrize("kind", BATCHED)
def test_another_batch_size(kind, size):
    build = BATCHED[kind]
    whole = flat(build(4))
    for count in range(len(list(build(4))) + 1):
        head, state = saved(build(4), count)
        tail = rest(lambda: build(size), state)
        assert flat(head) + flat(tail) == whole
        assert sum(len(batch) != size for batch in tail) <= 2  # The last of each pass.


def test_the_next_epoch_is_an_ordinary_one():
    changed, plain = rows().batch(7), rows().batch(7)
    changed.load_state_dict(saved(rows().batch(4), 1)[1], strict=False)
    assert len(flat(changed)) == 19
    plain.set_epoch(1)
    assert changed.state_dict() == plain.state_dict()
    assert list(map(values, changed)) == list(map(values, plain))


def test_changes_in_a_row_of_an_endless_epoch():
    seen, state = [], None
    for size in (4, 7, 7, 3, 10):
        batches = rows().repeat().batch(size)
        if state:
            batches.load_state_dict(state, strict=False)
        head, state = saved(batches, 3)
        seen += flat(head)
    assert seen == flat(rows().repeat().take(93))


@pytest.mark.parametrize("drops", [False, True])
def test_other_ranks_and_derived_datasets(drops):
    head, state = saved(rows().batch(4, drops), 1)
    parts = []
    for rank in range(2):
        batches = rows().batch(6, drops)
        batches.load_state_dict(state, strict=False)
        own = iter(batches.distribute(rank=rank, world_size=2, remainder="pad").to_torch())
        first, again = next(own), rows().batch(6, drops)
        again.load_state_dict(batches.state_dict())
        assert flat(again)[0] == flat(rows())[10]
        parts.append([data[mask].tolist() for data, mask in (first, *own)])
    tail = [row for one, other in zip(*parts, strict=True) for row in one + other]
    assert flat(head) + tail == flat(rows())[: 22 if drops else None]


@pytest.mark.parametrize("option", ["max_tokens", "bucket_batch_sizes"])
def test_buckets(option):
    def build(size):
        sequences = fl.range(1, 60).map(lambda n: [n] * (1 + n % 4))
        return sequences.bucket_by_sequence_length(num_buckets=2, **{option: size})

    for count in range(1, 6):
        head, state = saved(build(8), count)
        batches = head + rest(lambda: build(13), state)
        assert sorted(flat(batch[:, 0] for batch in batches)) == list(range(1, 60))


SIZES = (150, 200, 90)


def mixed(weights, stop, is_stream):
    parts = [fl.range(1000 * n + 1, 1000 * n + 1 + size) for n, size in enumerate(SIZES)]
    parts = [part.filter(lambda _: True) if is_stream else part for part in parts]
    return fl.mix(parts, weights, seed=0, stop=stop)


def assert_each_in_turn(seen):
    """Each dataset has given its own rows in order, from its first on."""
    for number, size in enumerate(SIZES):
        own = [row % 1000 - 1 for row in seen if row // 1000 == number]
        assert own == [i % size for i in range(len(own))]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("stop", ["all", "first", "never"])
@pytest.mark.parametrize("weights", [[1, 6, 1], [0, 1, 1]])
def test_other_weights(weights, stop, is_stream):
    for count in (1, 16, 21, 40, 49 if stop == "first" else 87):
        head, state = saved(mixed([3, 1, 0], stop, is_stream).batch(4), count)
        limit = 90 if stop == "never" else None
        tail = flat(rest(lambda: mixed(weights, stop, is_stream).batch(7), state, limit))
        seen = flat(head) + tail
        assert_each_in_turn(seen)
        if count < 30:
            shares = np.bincount(np.array(tail[:64]) // 1000, minlength=3) / 64
            np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
        if stop == "all" and all(weights):
            assert len(seen) == sum(SIZES)
        if stop == "first":
            assert {150, 1200, 2090} & set(seen)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_dataset_that_was_left_out_for_a_time_goes_on(is_stream):
    seen, state = [], None
    for weights in ([1, 1, 1], [0, 1, 1], [0, 1, 1], [5, 1, 0], [1, 1, 1]):
        dataset = mixed(weights, "never", is_stream)
        if state:
            dataset.load_state_dict(state, strict=False)
        head, state = saved(dataset, 130)
        seen += flat(head)
    assert_each_in_turn(seen)


def packed(dataset):
    sequences = dataset.map(lambda n: [n] * (1 + n % 3)).pack(8, buffer_packs=4).prefetch()
    return sequences.batch(2).map(lambda b: b["tokens"][(b["positions"] == 0) & (b["tokens"] > 0)])


FOLLOWERS = {
    "pack": packed,
    "buffer": lambda ds: ds.filter(lambda _: True).shuffle(30, seed=0).batch(5),
    "shuffle": lambda ds: ds.shuffle(500, seed=0).batch(5),
    "repeat": lambda ds: ds.repeat(2).filter(lambda _: True).shuffle(30, seed=0).batch(5),
    "columns": lambda ds: ds.map(abs, batch_size=50).batch(5),
}


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("kind", FOLLOWERS)
def test_steps_that_hold_rows_back(kind, is_stream):
    def build(weights):
        return FOLLOWERS[kind](mixed(weights, "all", is_stream))

    whole = sorted(flat(build([3, 1, 1])))
    for count in (1, 9, 30, len(list(build([3, 1, 1]))) - 1):
        head, state = saved(build([3, 1, 1]), count)
        assert sorted(flat(head) + flat(rest(lambda: build([1, 1, 9]), state))) == whole


def test_all_else_is_still_checked_and_a_refusal_changes_nothing():
    state = saved(fl.range(23).shuffle().batch(4), 2)[1]
    with pytest.raises(fl.StateError, match="pass strict=False"):
        fl.range(23).shuffle().batch(5).load_state_dict(state)
    with pytest.raises(fl.StateError, match="does not fit range"):
        fl.range(24).shuffle().batch(5).load_state_dict(state, strict=False)
    state = saved(fl.range(23).batch(4).shuffle(), 2)[1]
    batches = fl.range(23).batch(5).shuffle()
    before = batches.state_dict()
    with pytest.raises(fl.StateError, match=r"shuffle.* follows it"):
        batches.load_state_dict(state, strict=False)
    assert batches.state_dict() == before


@pytest.mark.parametrize("history", [[0], "ab", [[0, 5]], [[0, 5, [1]]], [0, -3], [], [0, 1.5]])
def test_a_damaged_history(history):
    for build in (BATCHED["indexed"], lambda n: mixed([n, 1, 1], "all", False)):
        dataset = build(7)
        dataset.load_state_dict(saved(build(4), 3)[1], strict=False)
        state = dataset.state_dict()
        state["steps"][-1]["history"] = history
        with pytest.raises(fl.StateError):
            build(7).load_state_dict(state)


def test_a_stored_state_with_a_history_resumes():
    for sample in json.loads(STORED.read_text()):
        batches = mixed([1, 6, 1], "first", sample["is_stream"]).batch(7)
        batches.load_state_dict(sample["state"])
        assert flat(batches) == sample["rest"]


def test_a_loader_takes_another_batch_size():
    first, second = (fl.range(10).batch(size).to_torch() for size in (3, 4))
    next(batches := iter(first))
    second.load_state_dict(first.state_dict(), strict=False)
    batches.close()
    assert [batch.tolist() for batch in second] == [[3, 4, 5, 6], [7, 8, 9]]
