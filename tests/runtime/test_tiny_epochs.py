"""Epochs of tiny data are read many at once, and nobody can tell."""

import copy
import pickle

import numpy as np
import pytest

import feedline as fl
from feedline._formats.arrays import Arrays
from feedline._runtime import read_ahead, run
from tests.contract.checks import arrays_in, epoch_of, plain, through_json

EPOCHS = 30


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """The count of rows in each read of arrays. A busy machine makes no epoch less tiny here."""
    for module in (read_ahead, run):
        monkeypatch.setattr(module, "TINY_SECONDS", 1000)
    counts, read = [], Arrays.read
    monkeypatch.setattr(Arrays, "read", lambda *given: counts.append(len(given[1])) or read(*given))
    return counts


def table():
    return np.arange(600, dtype=np.float32).reshape(150, 4), np.arange(150)


def batches(x, y):
    return fl.from_arrays(x, y).shuffle(seed=0).batch(32)


PIPELINES = {
    "batches": batches,
    "rows": lambda x, y: fl.from_arrays(x, y).shuffle(seed=0),
    "dicts": lambda x, y: batches(x[:, ::2], {"y": y, "name": y.astype("U3")}),
    "split": lambda x, y: fl.from_arrays(x, y).split(test=0.2).train.shuffle(seed=1).batch(8, True),
    "repeat": lambda x, y: fl.from_arrays(x, y).repeat(3).shuffle(seed=0).batch(64),
    "windows": lambda x, _: fl.from_arrays(x).windows(5, horizon=2).shuffle(seed=0).batch(32),
    "joined": lambda x, y: batches(x, y).concatenate(batches(x[:40], y[:40])).shuffle(seed=2),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_each_epoch_is_what_it_is_when_read_alone(kernels, name, reads):
    ds, found = PIPELINES[name](*table()), []
    for _ in range(EPOCHS):
        found.append([])
        for element in ds:
            found[-1].append(plain(element))
            for array in arrays_in(element):
                assert array.flags.c_contiguous
                array[...] = np.ones((), array.dtype)
    assert len(reads) < EPOCHS
    assert found == [epoch_of(PIPELINES[name](*table()), epoch) for epoch in range(EPOCHS)]


@pytest.mark.parametrize("name", PIPELINES)
def test_an_array_that_changes_between_epochs_is_read_afresh(name):
    x, y = table()
    ds = PIPELINES[name](x, y)
    for epoch in range(EPOCHS):
        if epoch in (8, 9, 20):
            x[:, 0] = -x[:, 0] - epoch
        assert list(map(plain, ds)) == epoch_of(PIPELINES[name](x, y), epoch)


@pytest.mark.parametrize("kind", ["objects", "ragged", "large"])
def test_so_is_one_that_has_no_snapshot(kind):
    values = np.zeros(100_000 if kind == "large" else 8)
    values = values.astype(str).astype(object) if kind == "objects" else values
    ds = fl.from_arrays(fl.Ragged(values, np.arange(9)) if kind == "ragged" else values).take(1)
    for epoch in range(EPOCHS):
        values[0] = str(epoch)
        assert [int(np.ravel(row)[0]) for row in ds] == [epoch]


def test_a_table_from_a_file_is_read_ahead_too(tmp_path, reads):
    lines = [f"{i},{i / 2},{i / 4},{i / 8},{i / 16},name{i % 3}" for i in range(150)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,c,d,e,f", *lines]))

    def build():
        return fl.read_csv(tmp_path / "t.csv").shuffle(seed=0).batch(32)

    ds = build()
    found = [list(map(plain, ds)) for _ in range(EPOCHS)]
    assert 0 < len(reads) < EPOCHS / 2
    assert found[-1] == epoch_of(build(), EPOCHS - 1)


def test_jumps_breaks_states_and_copies_are_exact():
    def wanted(epoch):
        return epoch_of(batches(*table()), epoch)

    ds = batches(*table())
    for epoch in [*range(9), 8, 8, 9, 10, 2, 3, 4, 2**63 - 2, 2**63 - 1, *range(9)]:
        assert epoch_of(ds, epoch) == wanted(epoch)
    assert epoch_of(ds, 9, limit=2) == wanted(9)[:2]
    state = through_json(ds.state_dict())
    for other in (copy.deepcopy(ds), pickle.loads(pickle.dumps(ds)), ds):
        assert list(map(plain, other)) == wanted(10)
        other.load_state_dict(state)
        assert list(map(plain, other)) == wanted(9)[2:]
    first, second = iter(ds), iter(ds)
    assert [plain(next(first)), plain(next(second))] == [wanted(10)[0], wanted(11)[0]]
    assert list(map(plain, first)) == wanted(10)[1:]


def test_a_seed_that_is_loaded_takes_effect():
    ds, other = (fl.from_arrays(np.arange(50)).shuffle().batch(50) for _ in range(2))
    for _ in range(9):
        list(ds), list(other)
    ds.load_state_dict(other.state_dict())
    assert list(map(plain, ds)) == list(map(plain, other))


def test_a_function_is_never_called_ahead():
    calls = []
    ds = fl.from_arrays(np.arange(5)).map(lambda x: calls.append(x) or x)
    for epoch in range(EPOCHS):
        list(ds)
        assert len(calls) == 5 * (epoch + 1)


def test_an_error_in_a_later_epoch_comes_in_its_place(monkeypatch):
    read = Arrays.read

    def failing(self, at, run):
        if ((at.epochs == 12) & (at.index == 3)).any():
            raise OSError("epoch 12")
        return read(self, at, run)

    monkeypatch.setattr(Arrays, "read", failing)
    ds, found = fl.from_arrays(np.arange(5)), []
    with pytest.raises(OSError, match="epoch 12"):
        found.extend(row for _ in range(EPOCHS) for row in ds)
    assert found == [0, 1, 2, 3, 4] * 12 + [0, 1, 2]
