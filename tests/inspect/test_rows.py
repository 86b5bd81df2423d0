import tracemalloc

import numpy as np
import pytest

import feedline as fl


def noisy():
    return fl.range(10).shuffle(seed=0).random_map(lambda n, rng: n + rng.random(), seed=0)


def test_looking_shows_the_next_epoch_and_moves_nothing():
    data = noisy()
    for _ in range(2):
        state = data.state_dict()
        indexed, head, numbers = [data[i] for i in range(-10, 0)], data.head(3), data.row_numbers()
        highest = data.describe()["max"]
        assert data.state_dict() == state
        assert (epoch := list(data)) == indexed
        assert (head["value"], highest) == (epoch[:3], [max(epoch)])
        assert numbers.tolist() == list(map(int, epoch))


def test_indices_that_do_not_fit():
    data = fl.range(5).batch(2)
    assert (data[np.int8(-1)].tolist(), fl.range(3).repeat()[10**12]) == ([4], 1)
    for index in (3, -4):
        with pytest.raises(IndexError, match="3 batches"):
            data[index]
    for index in ("age", slice(2), [0], np.array([0, 1]), 1.0, True):
        with pytest.raises(TypeError, match="one whole number"):
            data[index]
    with pytest.raises(fl.PlanError, match="makes a stream"):
        fl.range(5).filter(bool)[0]


def test_numpy_and_the_sources_take_a_dataset_for_one_object():
    data, other = noisy(), noisy()
    assert np.asarray(data).shape == ()
    assert np.array([data, other], dtype=object).tolist() == [data, other]
    assert np.random.default_rng(0).choice([data, data]) is data
    for source in (fl.from_arrays, fl.from_sequence, fl.from_table):
        with pytest.raises(fl.PlanError):
            source(data)
    assert data.epoch == 0


@pytest.mark.slow
def test_loaders_that_index_are_refused():
    tools = pytest.importorskip("torch.utils.data")
    data = noisy()
    for given in (data, tools.Subset(data, [0, 1]), tools.ConcatDataset([data, data])):
        for size in (None, 2):
            with pytest.raises(fl.PlanError, match="to_torch"):
                list(tools.DataLoader(given, batch_size=size))


def test_row_numbers_put_folds_back():
    values = np.random.default_rng(0).normal(size=23)
    back = np.zeros(23)
    for _, held in fl.from_arrays(values).kfold(4):
        back[held.batch(4).row_numbers()] = held.to_numpy()
    assert back.tolist() == values.tolist()


@pytest.mark.parametrize(
    "data",
    [
        fl.range(5).concatenate(fl.range(5, 9)).shuffle(seed=0).batch(2, drop_remainder=True),
        (part := fl.range(9)).skip(6).concatenate(part.take(2)),
        fl.zip(fl.range(9), fl.range(9)).map(lambda a, _: a).shard(2, 1).materialize(),
        fl.range(9).skip(1).windows(3, step=2).shuffle(seed=0).map(lambda steps: steps[0]),
        fl.range(9).resample(balance=np.arange(9) > 6, seed=0).repeat(2),
        fl.mix([fl.range(4), fl.range(4, 9)], seed=0),
        fl.range(9).take(0),
    ],
)
def test_row_numbers_are_the_sources(data):
    assert data.row_numbers().tolist() == data.to_numpy().tolist()


@pytest.mark.parametrize(
    "data",
    [
        fl.range(9).filter(bool),
        fl.range(9).filter(bool).materialize(),
        fl.zip(fl.range(3), fl.range(4).skip(1)),
        fl.range(8).batch(4).distribute(rank=1, world_size=2),
    ],
)
def test_row_numbers_are_never_guessed(data):
    with pytest.raises(fl.PlanError, match="row_numbers"):
        data.row_numbers()


def described(data):
    table = data.describe()
    return {name: [c[i] for c in table.values()][1:] for i, name in enumerate(table["field"])}


@pytest.mark.parametrize(
    "then", [lambda d: d, lambda d: d.batch(3), lambda d: d.map(dict), lambda d: d.filter(bool)]
)
def test_describe(then):
    days = np.array(["2024-03-01", "NaT", "2024-01-01", "2024-03-01"], "datetime64[D]")
    columns = {"id": 2**60 + np.arange(4), "x": [1.5, np.nan, np.inf, 1.5], "day": days}
    columns |= {"town": ["Ely", None, "Ely", "Rye"], "v": np.arange(8).reshape(4, 2)}
    assert described(then(fl.from_arrays(columns))) == {
        "id": ["int64", 0, 2**60, 2**60 + 3, 4, {}],
        "x": ["float64", 1, 1.5, np.inf, 2, {1.5: 2}],
        "day": ["datetime64[D]", 1, days[2], days[0], 2, {days[0]: 2}],
        "town": ["str", 1, None, None, 2, {"Ely": 2}],
        "v": ["int64[2]", 0, 0, 7, None, {}],
    }


def test_rows_of_different_shapes_and_no_rows():
    images = fl.from_sequence([np.full((n, n), n) for n in (1, 2, 3)])
    assert described(images)["value"][1:4] == [0, 1, 3]
    assert "int64[3, 3]" in repr(images.head())
    empty = fl.from_arrays({"a": [1]}).take(0)
    assert (empty.head(), described(empty)["a"][:3]) == ({"a": []}, ["int64", 0, None])
    with pytest.raises(fl.PlanError, match="take"):
        images.repeat().describe()
    assert len(images.repeat().head(7)["value"]) == 7


def test_a_marker_shows_among_many_values_in_constant_memory():
    values = np.random.default_rng(0).normal(size=4_000_000)
    values[::100] = -999
    peaks = []
    for rows in (1_000_000, 4_000_000):
        tracemalloc.start()
        table = fl.from_arrays(values[:rows]).describe()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert 36_000 <= table["commonest"][0][-999] <= 40_000
    assert ">1,000" in repr(table)
    assert "-999 (>=" in repr(table)
    assert peaks[1] < peaks[0] + values.nbytes / 4


def test_users_text_stays_text():
    data = fl.from_arrays({"<b>": ["<script>\x1b[2J\n"] * 2})
    for table in (data.head(), data.describe()):
        page = table._repr_html_()
        assert "&lt;script&gt;" in page
        assert "<b>" not in page
        assert "\x1b" not in page + repr(table)
        assert len(repr(table).splitlines()) <= 4


def test_a_password_stays_hidden_where_a_cell_is_cut_short():
    data = fl.from_arrays({"url": [f"https://me:{'secret' * 9}@example.com/a.png"] * 2})
    for shown in (data.head(), data.describe(), data.preview()):
        assert "me:***@" in repr(shown)
        assert "secret" not in repr(shown) + shown._repr_html_()


@pytest.mark.parametrize(
    ("first", "last", "span"),
    [
        ("2024-03-01", "2023-12-31", ["2023-12-31", "2024-03-01"]),
        ("01/02/2024", "13/01/2024", ["2024-01-13", "2024-02-01"]),
        ("01/02/2024", "03/04/2024", ["None", "None"]),
        ("2024-03-01", "soon", ["None", "None"]),
        ("1999", "2024", ["None", "None"]),
    ],
)
def test_text_has_a_range_if_it_is_surely_dates(first, last, span):
    rows = fl.from_arrays([first] * 20_000 + [None, last])
    assert list(map(str, described(rows)["value"][2:4])) == span
