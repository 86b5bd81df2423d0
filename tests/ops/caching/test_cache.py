"""What `cache` and `materialize` give, in memory and on disk, cold and warm."""

import json
import pickle
import warnings
from collections import namedtuple
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline._ops.caching import contents
from feedline._ops.caching.disk import open_rows
from tests.contract.checks import check_contract, epoch_of, plain, through_json

Pair = namedtuple("Pair", "left right")
SAMPLES = Path(__file__).parent / "samples"


class Tally:
    """Counts calls out of the fingerprint's sight, as a log file would."""

    def __init__(self):
        self.rows = []

    def __call__(self, x):
        self.rows.append(int(x))
        return x * 2

    def __getstate__(self):
        return None


def stream(dataset):
    return dataset.filter(lambda *_: True)


def indexed(dataset):
    return dataset


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


@pytest.fixture(params=[indexed, stream])
def kind(request):
    return request.param


@pytest.fixture(params=["one piece", "many pieces"])
def _pieces(request, monkeypatch):
    if request.param == "many pieces":
        monkeypatch.setattr(contents, "PIECE_BYTES", 700)


def made(fn, count=23, **options):
    return lambda: fl.range(count).map(fn, **options)


def words():
    text = np.array(["a", None, "é\0", "", "\udc80"] * 8, object)
    tokens = fl.Ragged(np.arange(60, dtype="i4"), [0, *np.cumsum([0, 1, 2, 3] * 10)])
    return fl.from_arrays({"text": text, 7: [b"\xff\0", b""] * 20, "tokens": tokens})


RECORD = np.dtype([("a", "i2"), ("b", "f4", (2,))])
SOURCES = {
    "arrays": lambda: fl.from_arrays(np.arange(120.0).reshape(40, 3), np.arange(40) % 2 == 0),
    "text and ragged": words,
    "batches of text and ragged": lambda: words().batch(7),
    "equal batches of ragged": lambda: words().batch(8),
    "batches": lambda: fl.range(23).batch(5),
    "nested": made(lambda i: ({"a": i, "b": (f"x{i}", np.full((2, 2), i, "f2"))}, i / 2)),
    "images": made(lambda i: np.full((1 + i % 3, 2 + i % 2, 3), i, "u1")),
    "the last differs": made(lambda i: np.arange(2 + i // 22)),
    "declared ragged": made(lambda i: np.arange(i % 4), spec=fl.Spec((None,), "int32")),
    "fields and dtypes differ": made(lambda i: [{"a": i}, (i / 2, None), b"x", "y"][i % 4]),
    "str and bytes": made(lambda i: "a" if i < 20 else b"a"),
    "no width": made(lambda i: (np.zeros((0, 2)), np.empty(0, object))),
    "named": made(lambda i: Pair(i, {"z": Pair("a", 1j)})),
    "dates and records": made(lambda i: (np.datetime64(int(i), "D"), np.ones(2, RECORD)[0])),
    "empty": lambda: fl.range(0),
}


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_elements_come_back_as_they_were(source, path, kind):
    def typed(dataset):
        return [(type(element), plain(element)) for element in dataset]

    wanted, cached = typed(source()), kind(source()).cache(path)
    assert typed(cached.shuffle(50, seed=0)) == typed(kind(source()).shuffle(50, seed=0))
    assert typed(cached) == wanted
    assert typed(kind(source()).materialize(path)) == wanted


@pytest.mark.parametrize("name", ["text and ragged", "batches", "images", "declared ragged"])
@pytest.mark.parametrize("step", ["cache", "materialize"])
def test_contract(name, step, path, kind):
    def build():
        return getattr(kind(SOURCES[name]()), step)(path).shuffle(5, seed=0)

    check_contract(build, every=6, exact_spec=False)


@pytest.mark.usefixtures("_pieces")
def test_contract_while_it_is_cold(tmp_path, kind):
    numbers = count()

    def build():
        rows = kind(fl.range(12).shuffle(seed=1).map(lambda i: (i, str(i))))
        return rows.cache(tmp_path / str(next(numbers))).shuffle(4, seed=0).repeat(2).batch(5)

    check_contract(build)


def test_a_later_batch_acts_alike_cold_and_warm(path, kind):
    uneven = kind(SOURCES["images"]()).cache(path)
    ragged = kind(made(lambda i: np.arange(2), spec=fl.Spec((None,), "int64"))()).cache(path)
    for _ in range(2):
        with pytest.raises(fl.DataError, match="differ in shape"):
            list(uneven.batch(4))
        assert all(isinstance(batch, fl.Ragged) for batch in ragged.batch(4))
        list(uneven)


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("later", [indexed, lambda ds: ds.batch(7), lambda ds: ds.prefetch(3)])
def test_a_function_is_called_once_a_row_in_a_random_order(path, later):
    tally = Tally()
    cached = fl.range(60).map(tally).cache(path)
    epochs = later(cached.shuffle(seed=0).repeat(3))
    wanted = (fl.range(60).shuffle(seed=0).repeat(3).to_numpy() * 2).tolist()
    assert len(cached) == 60
    assert np.hstack(list(epochs)).tolist() == wanted
    assert tally.rows == [x // 2 for x in wanted[:60]]


@pytest.mark.parametrize("workers", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_parallel_maps_on_either_side(workers, path, kind):
    doubled = kind(fl.range(300)).map(lambda x: 2 * x, 2, workers=workers).cache(path)
    rows = doubled.shuffle(400, seed=0).repeat(2).map(lambda x: x + 1, 2, workers="threads")
    list(islice(rows, 30))
    assert sorted(rows.batch(16).to_numpy()) == sorted([*range(1, 600, 2)] * 2)


@pytest.mark.usefixtures("_pieces")
def test_rows_that_are_never_read_do_not_keep_the_others_from_being_served(path):
    tally = Tally()
    train, _ = fl.range(50).map(tally).cache(path).split(test=0.2)
    assert list(train) == list(train)
    assert len(tally.rows) == 40


def test_a_warm_disk_cache_calls_nothing(tmp_path, kind):
    tally = Tally()
    for _ in range(2):
        assert list(kind(fl.range(9)).map(tally).cache(tmp_path)) == list(range(0, 18, 2))
        assert len(kind(fl.range(9)).map(tally).materialize(tmp_path)) == 9
    assert len(tally.rows) == 9


def test_looking_and_leaving_serve_no_part_for_the_whole(path, kind):
    def build():
        return kind(fl.range(40).map(lambda x: x + 1)).cache(path)

    cached = build()
    cached.peek(), cached.explain(), cached.map(abs).element_spec, list(cached.take(39))
    for _ in cached:
        break
    assert list(build()) == list(cached) == list(range(1, 41))


def test_a_function_that_failed_leaves_no_gap(path, kind, tmp_path):
    (broken := tmp_path / "broken").touch()
    cached = kind(fl.range(9)).map(lambda x: 1 // int(x != 5 or not broken.exists())).cache(path)
    with pytest.raises(ZeroDivisionError):
        list(cached)
    broken.unlink()
    assert list(cached) == list(cached) == [1] * 9


def test_the_input_is_read_at_epoch_zero(path, kind):
    def source():
        return kind(fl.range(20).shuffle(seed=0).random_map(lambda x, rng: rng.random(), seed=0))

    cached = source().cache(path)
    assert epoch_of(cached, 3) == epoch_of(cached, 4) == epoch_of(source(), 0)
    assert "Keeps epoch 0 of shuffle" in cached.explain()


def test_states_do_not_tell_cold_from_warm(tmp_path, kind):
    def states():
        rows = kind(fl.range(30).repeat(2)).cache(tmp_path).shuffle(8, seed=0).batch(4)
        return [(batch.tolist(), rows.state_dict()) for batch in rows]

    assert states() == states()


@pytest.mark.parametrize("step", ["cache", "materialize"])
def test_a_loaded_seed_replaces_what_was_kept(step, kind):
    first, second = (getattr(kind(fl.range(30).shuffle()), step)() for _ in range(2))
    list(second)
    rows = iter(first)
    next(rows)
    second.load_state_dict(through_json(first.state_dict()))
    assert list(second) == list(rows)


def test_a_cache_may_be_added_between_saving_and_loading():
    first, second = fl.range(9).shuffle(seed=0), fl.range(9).cache().shuffle(seed=0)
    rows = iter(first)
    next(rows)
    second.load_state_dict(first.state_dict())
    assert list(second) == list(rows)


def test_objects_in_memory_are_the_callers_own(kind):
    cached = kind(fl.range(20).map(lambda i: {int(i)})).cache()
    for _ in range(3):
        assert [element.pop() for element in cached] == list(range(20))


def test_two_iterators_fill_one_cache(path, kind):
    cached = kind(fl.range(50).map(lambda x: -x)).cache(path)
    assert [a - b for a, b in fl.zip(cached.skip(1), cached.take(49))] == [-1] * 49
    assert list(cached) == list(range(0, -50, -1))


def test_what_was_skipped_is_reported_when_it_is_warm_too(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": 1}\n{"x": \n{"x": 3}\n')
    for step in ("cache", "cache", "materialize"):
        rows = fl.read_jsonl(tmp_path / "a.jsonl", on_error="skip")
        with pytest.warns(fl.FeedlineWarning, match="skipped 1.*line 2"):
            assert [row["x"] for row in getattr(rows, step)(tmp_path / "cache")] == [1, 3]


def test_a_materialized_stream_can_be_split_and_shuffled_as_a_whole(path):
    rows = fl.range(100).filter(lambda x: x % 2 == 0).materialize(path)
    train, test = rows.split(test=0.2)
    assert (len(train), len(test)) == (40, 10)
    assert sorted([*train.shuffle(), *test]) == list(range(0, 100, 2))
    with pytest.raises(fl.PlanError, match="filter"):
        rows.windows(3)
    series = fl.from_generator(lambda: range(4)).materialize(path)
    assert series.windows(3).to_numpy().tolist() == [[0, 1, 2], [1, 2, 3]]


def test_a_split_sees_windows_through_a_cache():
    train, test = fl.range(30).windows(5).cache().split(test=5)
    assert train.to_numpy().max() < test.to_numpy().min()


def test_a_cache_travels_to_another_process(path):
    rows = fl.range(9).map(np.negative).materialize(path)
    assert list(fl.Dataset(pickle.loads(pickle.dumps(rows._plan)))) == list(rows)


def sample_of(layout):
    return words().take(5) if layout == "columns" else words().take(5).batch(3).enumerate()


@pytest.mark.parametrize("layout", ["columns", "records"])
@pytest.mark.parametrize("version", ["", "-2"])
def test_a_stored_cache_is_still_read(layout, version):
    stored, wanted = open_rows(SAMPLES / f"{layout}{version}"), list(sample_of(layout))
    assert stored.store.metadata["layout"] == layout
    assert list(map(plain, stored.take(np.arange(len(stored))))) == list(map(plain, wanted))


JSON_VALUES = [
    [{"role": "user", "text": "é\udc80"}, {}],
    {"a": "b"},
    {},
    [],
    2**70,
    1,
    0.5,
    True,
    None,
]


def chats(folder, values=JSON_VALUES):
    lines = (json.dumps({"n": n, "messages": value}) for n, value in enumerate(values))
    (file := folder / "chats.jsonl").write_text("\n".join(lines))
    return fl.read_jsonl(file, types={"messages": object})


def with_types(rows):
    return [(type(row["messages"]), repr(row["messages"])) for row in rows]


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("values", [JSON_VALUES * 5, [1, 2] * 20, [{"a": "b"}] * 40])
def test_json_values_come_back_as_they_were(path, kind, tmp_path, values):
    rows = kind(chats(tmp_path, values))
    for data in (rows, rows.batch(4)):
        cached = data.cache(path)
        for again in (cached, cached, data.cache(path)):
            assert with_types(again) == with_types(data)


def test_stored_json_values_are_still_read(tmp_path):
    stored = open_rows(SAMPLES / "json-2")
    assert with_types(stored.take(np.arange(len(stored)))) == with_types(chats(tmp_path))


@pytest.mark.parametrize(("added", "words"), [((1, 2), "tuple within"), ({1: 2}, "the key 1")])
def test_what_json_would_change_is_refused(tmp_path, added, words):
    rows = chats(tmp_path).take(1).map(lambda row: row["messages"].append(added) or row)
    with pytest.raises(fl.DataError, match=f"field 'messages' holds a .*{words}"):
        list(rows.cache(tmp_path / "cache"))


@pytest.mark.parametrize("step", ["cache", "materialize"])
def test_bad_input(step, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for dataset, arguments, message in [
        (fl.range(3).repeat(), {}, r"repeat\(\) at test_cache.py.* endless"),
        (fl.mix([fl.range(3)], stop="never"), {}, "mix.* endless"),
        (fl.range(3), {"path": tmp_path / "notes.txt"}, "notes.txt is a file"),
        (fl.range(3), {"path": "s3://bucket/cache"}, "local folder"),
        (fl.range(3), {"path": 3}, "local folder"),
        (fl.range(3), {"path": tmp_path, "version": 1.5}, "text or a whole number"),
        (fl.range(3).shuffle(), {"path": tmp_path}, "shuffle at .* has no seed"),
    ]:
        with pytest.raises(fl.PlanError, match=message):
            getattr(dataset, step)(**arguments)
    with pytest.raises(fl.DataError, match="field 'p' holds a PosixPath"):
        getattr(fl.range(99).map(lambda _: {"p": Path()}), step)(tmp_path).peek()
    with pytest.raises(fl.DataError, match="notes.txt is a file"):
        getattr(fl.range(3), step)(tmp_path / "notes.txt" / "cache").peek()
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "int4"])
@pytest.mark.parametrize("size", [1, 2], ids=["columns", "records"])
def test_the_dtypes_of_ml_dtypes_are_stored(name, size, tmp_path):
    values = np.arange(3).astype(getattr(pytest.importorskip("ml_dtypes"), name))
    for _ in range(2):
        stored = np.concatenate(list(fl.from_arrays(values).batch(size).cache(tmp_path)))
        assert (stored.dtype, stored.tobytes()) == (values.dtype, values.tobytes())


@pytest.mark.parametrize("kind", [indexed, stream])
def test_a_frozen_random_step_is_warned_of_once_in_the_second_epoch(kind):
    rows = kind(fl.range(6))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for frozen in (rows.shuffle(6, seed=0), rows.random_map(lambda x, rng: x, seed=0)):
            cached, before = frozen.cache().batch(2), len(caught)
            for warned in (0, 1, 1):
                list(cached)
                assert len(caught) == before + warned
            assert "repeats the first epoch of" in str(caught[-1].message)
        for meant in (
            frozen.materialize(),
            rows.cache().shuffle(6, seed=0),
            rows.shuffle(6, seed=0).take(3).cache(),
            rows.shuffle(6, seed=0, reshuffle_each_iteration=False).cache(),
        ):
            list(meant.repeat(2))
        assert len(caught) == 2
