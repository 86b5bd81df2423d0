"""How a derived dataset relates to the epoch and the state of the one that it was made from."""

import copy
import gc
import pickle
import weakref
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import through_json, values


def indexed():
    return fl.range(30).shuffle(seed=3)


def stream():
    return fl.from_generator(lambda: range(30)).shuffle(7, seed=3)


def sized_stream():
    return fl.from_generator(lambda: range(30), length=30).shuffle(7, seed=3)


def listed(elements):
    return [values(element) for element in elements]


def epochs(ds, count):
    return [listed(ds) for _ in range(count)]


def loaded(build, count, epoch=0):
    first, second = build(), build()
    first.set_epoch(epoch)
    assert len(list(islice(first, count))) == count
    second.load_state_dict(through_json(first.state_dict()))
    return second


SOURCES = pytest.mark.parametrize("source", [indexed, stream, sized_stream])
REPLAYS = pytest.mark.filterwarnings("ignore:.*has started at epoch:feedline.FeedlineWarning")
STEPS = {
    "prefetch": lambda ds: ds.prefetch(),
    "map": lambda ds: ds.map(lambda x: x * 2, 2, workers="threads"),
    "batch": lambda ds: ds.batch(4),
    "chain": lambda ds: ds.map(np.negative).batch(2).prefetch(2).batch(4),
    "padded": lambda ds: ds.map(lambda x: np.arange(x + 1)).padded_batch(4),
    "dropping": lambda ds: ds.batch(4, drop_remainder=True).distribute(rank=1, world_size=2),
}


@SOURCES
@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
def test_a_program_that_saves_and_loads_the_parent_resumes_at_every_step(source, steps):
    def train(state):
        ds, given = source(), []
        ds.load_state_dict(through_json(state))
        for epoch in range(ds.epoch, 2):
            ds.set_epoch(epoch)
            given += [(values(batch), ds.state_dict()) for batch in steps(ds)]
            given.append(("end", ds.state_dict()))
        return given

    whole = train(source().state_dict())
    first, second = epochs(steps(source()), 2)
    assert [batch for batch, _ in whole] == [*first, "end", *second, "end"]
    for done, (_, state) in list(enumerate(whole, 1))[:: 1 + len(whole) // 20]:
        assert [batch for batch, _ in train(state)] == [batch for batch, _ in whole[done:]]


@pytest.mark.parametrize("source", [indexed, stream])
def test_a_position_passes_through_a_filter(source):
    def odd(ds):
        return ds.filter(lambda x: x % 2).batch(2)

    first, second = source(), source()
    batches = iter(odd(first))
    _ = next(batches), next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert listed(odd(second)) == listed(batches) != []


def test_a_random_function_added_after_loading_draws_as_in_an_unbroken_run():
    def noisy(ds):
        return ds.random_map(lambda x, rng: x + rng.random(), seed=1)

    assert listed(noisy(loaded(indexed, 5, epoch=1))) == epochs(noisy(indexed()), 2)[1][5:]


@SOURCES
def test_take_gives_the_next_elements_of_a_loaded_dataset_and_moves_nothing(source):
    ds, rest = loaded(source, 9), listed(source())[9:]
    assert listed(ds.take(1)) == rest[:1]
    assert ds.state_dict()["position"] == 9
    assert listed(ds.take(4)) == rest[:4]
    assert listed(ds.prefetch()) == rest


@SOURCES
def test_a_run_that_takes_its_remaining_steps_resumes(source):
    def build():
        return source().repeat().batch(4)

    state, given = build().state_dict(), []
    for stop in (5, 11, 20):
        ds = build()
        ds.load_state_dict(state)
        for batch in ds.take(stop - len(given)):
            given.append(batch.tolist())
        state = through_json(ds.state_dict())
    assert given == listed(islice(build(), 20))


def test_a_dataset_built_earlier_follows_a_load_and_counts_on():
    ds = indexed()
    batches = ds.batch(5)
    ds.load_state_dict(loaded(indexed, 10, epoch=2).state_dict())
    whole = epochs(indexed().batch(5), 4)
    assert batches.epoch == 2
    batches.set_epoch(2)
    assert epochs(batches, 2) == [whole[2][2:], whole[3]]


def test_the_rest_of_a_loaded_epoch_does_not_pass_for_a_second_epoch():
    ds = loaded(indexed, 10)
    assert len(list(ds.prefetch())) == 20
    again = ds.prefetch()
    with pytest.raises(fl.StateError, match=r"(?s)already read the rest of epoch 0.*set_epoch"):
        list(again)
    again.set_epoch(0)
    assert listed(again) == listed(indexed())


def test_an_evaluation_gets_a_whole_epoch_once_the_loaded_dataset_has_gone_on():
    ds = loaded(indexed, 10)
    evaluation = ds.map(abs)
    assert len(list(ds)) == 20
    assert sorted(evaluation) == list(range(30))


def test_a_state_of_its_own_comes_before_an_ancestors():
    ds = indexed()
    batches = ds.batch(5)
    batches.load_state_dict(loaded(lambda: indexed().batch(5), 1).state_dict())
    ds.load_state_dict(loaded(indexed, 20).state_dict())
    assert len(list(batches)) == 5


@pytest.mark.parametrize(
    "steps",
    [
        lambda ds: ds.batch(4),
        lambda ds: ds.shuffle(seed=1),
        lambda ds: ds.skip(2).batch(2),
        lambda ds: ds.repeat(2),
        lambda ds: fl.mix([ds, fl.range(3)], seed=0),
    ],
)
def test_steps_without_such_a_position_are_refused_until_an_epoch_is_set(steps):
    derived = steps(loaded(indexed, 6))
    assert listed(derived.take(1)) == listed(steps(indexed()))[:1]
    with pytest.raises(fl.StateError, match=r"(?s)loaded into shuffle.*set_epoch"):
        list(derived)
    derived.set_epoch(0)
    assert listed(derived) == listed(steps(indexed()))


def test_any_step_follows_a_state_from_between_two_epochs():
    first, second = indexed(), indexed()
    list(first)
    second.load_state_dict(first.state_dict())
    assert listed(second.skip(3).repeat(2)) == epochs(indexed().skip(3).repeat(2), 2)[1]


@SOURCES
@pytest.mark.parametrize("built_once", [False, True])
def test_set_epoch_reaches_derived_datasets(source, built_once):
    ds, whole = source(), epochs(source().skip(1).batch(4), 5)
    batches = ds.skip(1).batch(4)
    for epoch in (3, 0, 4, 4):
        ds.set_epoch(epoch)
        assert listed(batches if built_once else ds.skip(1).batch(4)) == whole[epoch]


def test_set_epoch_of_an_ancestor_does_not_move_an_open_iteration():
    ds = indexed()
    batches = ds.batch(4)
    running = iter(batches)
    next(running)
    ds.set_epoch(5)
    assert (batches.state_dict()["epoch"], batches.state_dict()["position"]) == (0, 1)
    assert listed(running) == listed(indexed().batch(4))[1:]


@pytest.mark.parametrize(
    "trial",
    [
        lambda rows, ds: epochs(rows.shuffle(seed=0).batch(4), 2),
        lambda rows, ds: epochs(ds.batch(4), 2),
        lambda rows, ds: listed(ds.repeat(3).batch(4)),
        lambda rows, ds: [listed(data) for data in [rows.batch(4)] for _ in range(data.epoch, 1)],
        lambda rows, ds: listed(ds.batch(4).take(1)),
        lambda rows, ds: values(ds.batch(4).to_numpy()),
    ],
)
def test_each_trial_of_a_sweep_gets_the_same(trial):
    rows, ds = fl.range(30), indexed()
    first, *others = [trial(rows, ds) for _ in range(5)]
    assert others == [first] * 4
    assert first


@REPLAYS
def test_equal_pipelines_give_equal_results():
    ds = indexed()

    def build():
        return ds.batch(4)

    assert listed(ds.batch(4)) == listed(ds.batch(4))
    assert listed(build()) == listed(build())
    first, second = (build() for _ in range(2))
    assert epochs(first, 2) == epochs(second, 2)
    assert list(ds.map(np.negative)) == [-x for x in ds]


def test_train_and_validation_of_one_source_count_their_own_epochs():
    def parts():
        train, validation = fl.range(30).split(validation=10)
        return train.shuffle(seed=0).batch(4), validation.shuffle(seed=0).batch(4)

    train, validation = parts()
    found = [(listed(train), listed(validation)) for _ in range(3)]
    assert found == list(zip(*(epochs(part, 3) for part in parts()), strict=True))


@pytest.mark.parametrize("anew", [False, True])
def test_a_loop_that_replays_one_epoch_gets_it_and_a_warning(anew):
    rows = fl.range(20)
    ds = rows.shuffle(seed=0)
    with pytest.warns(fl.FeedlineWarning, match="started at epoch 0 3 times") as caught:
        found = [listed((rows.shuffle(seed=0) if anew else ds).batch(10)) for _ in range(5)]
    assert [warning.filename for warning in caught] == [__file__]
    assert found == [listed(ds.batch(10))] * 5


def place(ds):
    state = ds.state_dict()
    return state["epoch"], state["position"]


@REPLAYS
def test_looks_and_evaluations_do_not_show_in_the_state_of_a_dataset_that_is_iterated():
    ds = indexed().batch(5)
    list(ds.take(1))
    assert place(ds) == (0, 0)
    for epoch in range(2):
        for step, _ in enumerate(ds, 1):
            _ = list(ds.take(2)), list(ds.map(abs)), list(ds.unbatch())
            assert place(ds) == (epoch, step)
        _ = list(ds.take(2)), list(ds.unbatch())
        assert place(ds) == (epoch + 1, 0)


@pytest.mark.parametrize("earlier", [lambda ds: next(iter(ds)), list, lambda ds: list(ds.take(3))])
@REPLAYS
def test_the_state_is_that_of_the_loop_whatever_was_read_before_and_within(earlier):
    ds = indexed().batch(5)
    earlier(ds)
    for step, _ in enumerate(ds.prefetch(), 1):
        list(ds.take(2))
        assert place(ds) == (0, step)


def test_a_state_that_cannot_be_told_is_refused_until_an_epoch_is_set():
    rows = fl.range(30)
    list(islice(rows.shuffle(seed=0).batch(4), 2))
    with pytest.raises(fl.StateError, match=r"(?s)through batch\(4\).*set_epoch"):
        rows.state_dict()
    rows.set_epoch(0)
    assert place(rows) == (0, 0)
    one = iter(rows.batch(2))
    other = iter(rows.batch(3))
    _ = next(one), next(other)
    with pytest.raises(fl.StateError, match=r"batch\(2\) .* and batch\(3\)"):
        rows.state_dict()


def test_a_parent_does_not_keep_a_derived_dataset_alive():
    ds = indexed()
    derived = ds.map(abs).batch(4)
    list(islice(derived, 2))
    plan = weakref.ref(derived._plan)
    gc.disable()
    try:
        del derived
        assert plan() is None
    finally:
        gc.enable()
    assert place(ds) == (0, 8)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda ds: pickle.loads(pickle.dumps(ds))])
def test_a_copy_keeps_an_inherited_position_and_follows_no_more(copied):
    ds = loaded(indexed, 8, epoch=1)
    batches, parent = copied(ds.batch(4)), copied(ds)
    ds.set_epoch(7)
    assert listed(batches) == listed(parent.batch(4)) == epochs(indexed().batch(4), 2)[1][2:]
