"""Epochs, seeds, and saving and loading."""

import json
import pickle
import re
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import check_contract, through_json


def shuffled(count=20):
    return fl.range(count).shuffle(seed=0)


def epoch(number, build=shuffled):
    ds = build()
    ds.set_epoch(number)
    return list(ds)


def after(ds, count):
    assert len(list(islice(ds, count))) == count
    return through_json(ds.state_dict())


def test_each_iteration_is_the_next_epoch():
    ds = shuffled()
    assert [list(ds) for _ in range(3)] == [epoch(0), epoch(1), epoch(2)]
    assert epoch(0) != epoch(1)
    assert ds.epoch == 3


def test_an_epoch_begins_with_its_first_element_not_with_iter():
    ds = shuffled()
    early, late = iter(ds), iter(ds)
    ds.set_epoch(4)
    assert (list(late), list(early)) == (epoch(4), epoch(5))


def test_looking_moves_nothing():
    ds = shuffled().map(lambda x: x)
    list(ds)
    _ = len(ds), ds.element_spec, ds.explain(), repr(ds), ds.state_dict()
    assert ds.peek() == epoch(1)[0]
    assert ds.to_numpy().tolist() == epoch(1) == list(ds)


def test_a_derived_dataset_starts_at_epoch_0():
    ds = shuffled()
    list(ds)
    assert list(ds.take(20)) == epoch(0)
    assert list(ds) == epoch(1)


def test_harmless_rebuilding_does_not_warn():
    source, firsts = fl.range(20), set()
    base, fixed = source.shuffle(seed=0), source.shuffle(seed=0, reshuffle_each_iteration=False)
    for number in range(5):
        steered = base.batch(10)
        steered.set_epoch(number)
        for ds in (steered, fixed.batch(10), source.shuffle().batch(10), source.batch(10)):
            firsts.add(bytes(next(iter(ds))))
    assert len(firsts) > 8


def test_passes_are_epochs_of_the_input():
    assert epoch(2, lambda: shuffled().repeat(3)) == epoch(6) + epoch(7) + epoch(8)


@pytest.mark.parametrize("streams", [False, True])
def test_each_iteration_of_an_endless_repeat_gets_fresh_passes(streams):
    ds = (shuffled().filter(lambda _: True) if streams else shuffled()).repeat()
    passes = np.reshape([list(islice(ds, 60)) for _ in range(3)], (9, 20))
    assert passes[:2].tolist() == [epoch(0), epoch(1)]
    assert len(set(map(bytes, passes))) == 9


@pytest.mark.parametrize(
    "build",
    [
        lambda: shuffled(7).repeat().batch(3),
        lambda: fl.range(7).repeat().shuffle(seed=0).batch(3).shuffle(4, seed=1),
        lambda: fl.from_generator(lambda: range(7)).repeat().shuffle(3, seed=0).batch(2),
        lambda: fl.range(2).concatenate(shuffled(5).repeat()).skip(1).enumerate().shard(2, 1),
        lambda: fl.zip(shuffled(3).repeat(), shuffled(5).filter(bool).repeat()),
        lambda: fl.range(6).repeat().windows(3).shuffle(seed=0),
    ],
)
def test_endless_pipelines_keep_the_contract(build):
    assert len(check_contract(build, limit=25)) == 25


@pytest.mark.slow
def test_a_plan_large_enough_for_threads_keeps_the_contract():
    x = np.arange(30_000 * 40, dtype=np.float32).reshape(-1, 40)
    check_contract(
        lambda: fl.from_arrays(x).split(test=0.1).train.shuffle(seed=0).repeat(2).batch(700),
        every=25,
    )


def test_every_occurrence_of_a_row_draws_afresh():
    def draw(_, rng):
        return rng.integers(2**62)

    before, behind = fl.range(5).random_map(draw).repeat(3), fl.range(5).repeat(3).random_map(draw)
    assert len({*before, *before}) == len({*behind, *behind}) == 30


def test_draws_follow_the_position_as_written():
    noisy = fl.range(30).random_map(lambda x, rng: (x, rng.random()), seed=5)
    assert sorted(noisy.shuffle().skip(0)) == list(noisy)
    second = noisy.random_map(lambda _, first, rng: (first, rng.random()), seed=5)
    assert all(first != other for first, other in second)


def test_the_generator_of_a_random_function_spawns_and_pickles():
    def use(_, rng):
        twin = pickle.loads(pickle.dumps(rng))
        return [rng.random(), twin.random(), *(child.random() for child in rng.spawn(2))]

    own, twin, *children = fl.range(1).random_map(use, seed=0).peek()
    assert own == twin
    assert len({own, *children}) == 3


def test_a_drawn_seed_shows_in_explain_and_repeats_the_run():
    ds = fl.range(50).shuffle()
    seed = int(re.search(r"seed=(\d+)", ds.explain())[1])
    assert list(fl.range(50).shuffle(seed=seed)) == list(ds) != list(fl.range(50).shuffle())


@pytest.mark.parametrize("streams", [False, True])
def test_loading_adopts_drawn_seeds(streams):
    def build():
        ds = fl.range(40).split(test=5, seed=None).train
        ds = ds.filter(bool) if streams else ds
        return ds.shuffle(8).random_map(lambda x, rng: x + rng.random())

    first, second = build(), build()
    rows = iter(first)
    next(rows)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(rows)
    assert list(second) == list(first)


def test_datasets_that_share_a_drawn_seed_stay_disjoint_after_one_loads():
    def build():
        fixed = fl.range(100).shuffle(reshuffle_each_iteration=False)
        return fixed.skip(20), fixed.take(20)

    train, validation = build()
    running = iter(validation)
    before = [validation.to_numpy().tolist(), [next(running)]]
    train.load_state_dict(build()[0].state_dict())
    assert before[1] + list(running) == before[0]
    assert sorted([*train, *validation]) == list(range(100))


def test_a_split_that_has_used_its_drawn_seed_names_the_saved_one():
    def build():
        return fl.range(40).split(test=10, seed=None, stratify=np.arange(40) % 2).train

    with pytest.raises(fl.StateError, match=r"its seed was \d+ and is now \d+"):
        build().load_state_dict(build().state_dict())


def test_a_state_after_the_last_element_gives_nothing_and_then_the_next_epoch():
    ds = shuffled()
    ds.load_state_dict(after(shuffled(), 20))
    assert (list(ds), list(ds)) == ([], epoch(1))


def test_set_epoch_keeps_a_loaded_position_in_its_own_epoch_only():
    state = after(shuffled(), 5)
    same, other = shuffled(), shuffled()
    for ds, number in ((same, 0), (other, 1)):
        ds.load_state_dict(state)
        ds.set_epoch(number)
    assert same.peek() == epoch(0)[5]
    assert (list(same), list(other)) == (epoch(0)[5:], epoch(1))


def test_the_state_follows_the_iterator_that_delivered_last():
    ds = shuffled()
    first, second = iter(ds), iter(ds)
    _ = next(first), next(second), next(first)
    assert (ds.state_dict()["epoch"], ds.state_dict()["position"]) == (0, 2)


@pytest.mark.parametrize("streams", [False, True])
def test_a_state_taken_after_an_error_resumes_at_the_failed_batch(streams):
    def build(bad):
        ds = fl.range(20).filter(lambda _: True) if streams else fl.range(20)
        return ds.map(lambda x: x + 0 // (int(x) - bad)).batch(4)

    broken, mended = build(bad=10), build(bad=-1)
    with pytest.raises(ZeroDivisionError):
        list(broken)
    mended.load_state_dict(broken.state_dict())
    assert np.concatenate(list(mended)).tolist() == list(range(8, 20))


def test_an_indexed_plan_replays_nothing():
    seen = []

    def build():
        return fl.range(10**9).map(lambda x: seen.append(x) or x).batch(10)

    ds = build()
    ds.load_state_dict({**build().state_dict(), "position": 10**8 - 1})
    assert len(list(ds)) == 1
    assert len(seen) == 10


def test_a_buffer_saves_no_rows_and_replays_only_its_recent_past():
    seen = []

    def build():
        return fl.range(50_000).filter(lambda x: not seen.append(x)).shuffle(500, seed=0).batch(100)

    first, second = build(), build()
    batches = iter(first)
    _ = list(islice(batches, 400))
    state, following = first.state_dict(), next(batches)
    seen.clear()
    second.load_state_dict(state)
    assert np.array_equal(second.peek(), following)
    assert len(json.dumps(state)) < 500
    assert len(seen) < 6000


def test_a_state_resumes_in_another_process():
    build = "fl.range(99).filter(lambda x: x % 3).shuffle(10).batch(4)"
    ds = eval(build)
    batches = iter(ds)
    next(batches)
    code = f"import feedline as fl; ds = {build}; ds.load_state_dict({ds.state_dict()})\n"
    out = subprocess.check_output([sys.executable, "-c", code + "print([b.tolist() for b in ds])"])
    assert json.loads(out) == [batch.tolist() for batch in batches]


def test_maps_may_come_and_go_between_save_and_load():
    def stream():
        return fl.range(30).filter(bool)

    ds = stream().map(lambda x: -x).shuffle(5, seed=0)
    ds.load_state_dict(after(stream().shuffle(5, seed=0), 7))
    assert [-x for x in ds] == list(stream().shuffle(5, seed=0))[7:]


def rows(x=None):
    return fl.from_arrays(np.arange(100) if x is None else x)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: rows().batch(10), "saved from from_arrays > shuffle > batch, and this one is"),
        (lambda: rows().shuffle(seed=1).batch(10), "its seed was 0 and is now 1"),
        (lambda: rows().shuffle(seed=0).batch(20), "its batch_size was 10 and is now 20"),
        (lambda: rows(np.arange(101)).shuffle(seed=0).batch(10), "length was 100 and is now 101"),
        (lambda: rows(np.arange(100.0)).shuffle(seed=0).batch(10), "was int64 and is now float64"),
        (lambda: rows(np.arange(100)[::-1]).shuffle(seed=0).batch(10), "its content differs"),
    ],
)
def test_a_state_from_another_pipeline_says_what_differs_and_changes_nothing(other, message):
    ds = other()
    before = ds.state_dict()
    with pytest.raises(fl.StateError, match=message):
        ds.load_state_dict(after(rows().shuffle(seed=0).batch(10), 3))
    assert ds.state_dict() == before


def test_the_state_of_one_part_or_shard_does_not_fit_another():
    train, test = rows().split(test=0.5)
    for ours, theirs in ((train, test), (rows().shard(2, 0), rows().shard(2, 1))):
        with pytest.raises(fl.StateError, match="does not fit"):
            ours.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"format": None}, "not a state"),
        ({"epoch": -1}, "its epoch is -1"),
        ({"position": "3"}, "its position is '3'"),
        ({"steps": None}, "steps is missing"),
        ({"stream": None}, "no position for this stream"),
        ({"stream": [1, 2]}, "stream does not fit"),
        ({"stream": [0, 99, 0, 1]}, "has no position 99"),
    ],
)
def test_a_damaged_state_is_refused(change, message):
    ds = fl.range(20).filter(bool).shuffle(4, seed=0)
    with pytest.raises(fl.StateError, match=message):
        ds.load_state_dict({**after(ds, 3), **change})


def test_a_generator_that_has_shrunk_does_not_resume_quietly():
    ds = fl.from_generator(lambda: range(3))
    ds.load_state_dict(after(fl.from_generator(lambda: range(9)), 5))
    with pytest.raises(fl.StateError, match="ended after 3 rows"):
        list(ds)


@pytest.mark.parametrize(
    "unseeded",
    [
        lambda: fl.range(9).shuffle(),
        lambda: fl.range(9).split(test=2, seed=None).train,
        lambda: fl.range(9).random_map(lambda x, rng: rng.random()).filter(lambda x: x < 0.5),
    ],
)
def test_sharding_needs_seeds_on_what_places_rows(unseeded):
    with pytest.raises(fl.PlanError, match=r"shard at test_state.py:\d+ follows .* has no seed"):
        unseeded().shard(2, 0)


def test_sharding_allows_randomness_that_places_no_rows():
    ds = fl.range(9).random_map(lambda x, rng: x).shard(2, 0).shuffle()
    next(iter(ds))
    assert sorted(ds) == [0, 2, 4, 6, 8]


def test_a_rank_that_left_an_epoch_must_say_where_to_go_on():
    ds = shuffled().shard(2, 0)
    next(iter(ds))
    with pytest.raises(fl.PlanError, match=r"(?s)left after 1 row.*peek\(\).*set_epoch"):
        list(ds)
    ds.set_epoch(0)
    assert list(islice(ds, 10)) == epoch(0)[::2]
    assert list(ds) == epoch(1)[::2]


def test_next_batch_follows_a_shuffled_repeat_and_resumes():
    data = fl.range(10)
    given = [data.next_batch(size) for size in (4, 4, 3, 25)]
    assert np.concatenate(given).tolist() == list(islice(shuffled(10).repeat(), 36))
    assert (data.epochs_completed, data.num_examples) == (3, 10)
    resumed = fl.range(10)
    resumed.load_state_dict(data.state_dict())
    assert np.array_equal(resumed.next_batch(7), data.next_batch(7))
    assert list(data) == list(range(10))


def test_a_dataset_pickles_with_its_place():
    ds = fl.from_arrays(np.arange(30)).split(test=5).train.shuffle().batch(4)
    list(ds)
    assert np.array_equal(pickle.loads(pickle.dumps(ds)).to_numpy(), ds.to_numpy())


def self_shuffling():
    rng = np.random.default_rng(1)
    return lambda: ({"id": n, "text": str(n)} for n in rng.permutation(200))


@pytest.mark.parametrize("received", [1, 12, 150])
@pytest.mark.parametrize(
    "steps",
    [
        lambda ds: ds,
        lambda ds: ds.shuffle(50, seed=0),
        lambda ds: ds.batch(20).unbatch().prefetch(),
        lambda ds: ds.map(lambda row: row, 2, workers="threads").repeat(),
    ],
)
def test_a_generator_that_yields_other_rows_is_not_resumed(steps, received):
    rows = self_shuffling()
    second = steps(fl.from_generator(rows))
    state = after(steps(fl.from_generator(rows)), received)
    second.load_state_dict(state)
    with pytest.raises(fl.StateError, match=r"(?s)yields other rows.*check_replay=False"):
        next(iter(second))
    assert second.state_dict() == state


def test_a_generator_that_differs_only_late_is_not_resumed():
    ds = fl.from_generator(lambda: [*range(100), *range(101, 300)])
    ds.load_state_dict(after(fl.from_generator(lambda: range(300)), 200))
    with pytest.raises(fl.StateError, match="yields other rows"):
        list(ds)


def test_a_generator_that_draws_only_values_resumes_when_it_says_so():
    rng = np.random.default_rng(0)

    def noisy():
        return ((n, rng.random()) for n in range(20))

    ds = fl.from_generator(noisy, check_replay=False)
    ds.load_state_dict(after(fl.from_generator(noisy), 15))
    assert [n for n, _ in ds] == [15, 16, 17, 18, 19]


def test_a_generators_state_without_a_digest_resumes_and_gains_one():
    def build():
        return fl.from_generator(lambda: range(20))

    ds = build()
    ds.load_state_dict({**after(build(), 9), "stream": 9})
    assert after(ds, 3) == after(build(), 12)
