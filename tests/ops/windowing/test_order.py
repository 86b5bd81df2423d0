"""Windows, and splits in order, go by where their rows came from."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl

START = np.datetime64("2023-12-01")


def values(rows, length=3, **options):
    return rows.windows(length, features=["v"], **options).to_numpy()[..., 0].astype(int)


def runs(*stretches, length=3):
    return [list(range(n, n + length)) for a, b in stretches for n in range(a, b - length + 1)]


def write(path, numbers, days=None, spelling="%Y-%m-%d"):
    path.parent.mkdir(exist_ok=True)
    if days is None:
        path.write_text("v,w\n" + "".join(f"{n},0\n" for n in numbers))
        return path
    dates = [(START + day).item().strftime(spelling) for day in days]
    path.write_text("date,v\n" + "".join(f"{d},{n}\n" for d, n in zip(dates, numbers, strict=True)))
    return path


def numbered(count=40):
    return fl.from_arrays({"v": np.arange(count)})


def test_windows_stop_at_rows_that_were_left_out():
    kept = numbered().subset(~np.isin(np.arange(40), [7, 20, 21]))
    wanted = runs((0, 7), (8, 20), (22, 40))
    assert values(kept).tolist() == wanted
    assert values(kept.materialize().skip(1)).tolist() == wanted[1:]
    assert values(fl.zip(kept, kept).map(lambda row, _: row)).tolist() == wanted
    assert len(values(kept.concatenate(kept))) == 2 * len(wanted)
    assert len(values(kept, order="as_is")) == len(values(kept, time=np.arange(37))) == 35


def test_every_third_row_is_a_series_with_holes_of_its_own():
    thirds = numbered(60).subset([n for n in range(0, 60, 3) if n != 30])
    assert values(thirds).tolist() == (3 * np.array(runs((0, 10), (11, 20)))).tolist()


def test_one_of_several_series_that_take_turns_unevenly_is_whole():
    day = np.repeat(np.arange(30), [2 + 3 * (n % 7 == 0) for n in range(30)])
    rows = fl.from_arrays({"date": START + day, "v": day})
    assert values(rows.subset(np.unique(day, return_index=True)[1])).tolist() == runs((0, 30))


def test_holes_that_would_cost_most_windows_are_refused():
    working_days = numbered(70).subset(np.arange(70) % 7 < 5)
    with pytest.raises(fl.PlanError, match=r'(?s)no window of 10 rows.*time=.*order="as_is"'):
        working_days.windows(10)
    assert len(working_days.windows(10, time="v", max_gap=3)) == 41


def test_a_state_from_windows_across_holes_names_the_argument_that_restores_it():
    kept = numbered().subset(np.arange(40) != 9)
    with pytest.raises(fl.StateError, match='order="as_is"'):
        kept.windows(3).load_state_dict(kept.windows(3, order="as_is").state_dict())


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%Y%m%d", "%d %b %Y"])
def test_dates_that_start_again_or_fall(tmp_path, spelling):
    stacked = write(tmp_path / "stacked.csv", range(80), [*range(40)] * 2, spelling)
    assert values(fl.read_csv(stacked)).tolist() == runs((0, 40), (40, 80))

    falling = fl.read_csv(write(tmp_path / "falling.csv", *[range(40)[::-1]] * 2, spelling))
    for step in (values, lambda rows, **o: rows.split(test=4, shuffle=False, **o)):
        with pytest.raises(fl.PlanError, match=r"(?s)dates in 'date'.*newest.*order=.dates"):
            step(falling)
        assert len(step(falling, order="as_is")) > 1
    assert values(falling, order="dates").tolist() == runs((0, 40))
    assert values(falling.subset(np.arange(len(falling))[::-1])).tolist() == runs((0, 40))
    assert len(falling.split(test=4).test) == 4


def test_dates_that_do_not_order_the_rows_are_ignored():
    joined = START - np.random.default_rng(0).integers(0, 5000, 40)
    rows = fl.from_arrays({"joined": joined, "born": START - np.arange(40), "v": np.arange(40)})
    assert values(rows).tolist() == runs((0, 40))
    dated = fl.from_arrays(
        {**rows.to_numpy(), "due": START - np.arange(40), "seen": START + np.arange(40)}
    )
    assert values(dated).tolist() == runs((0, 40))


@pytest.mark.parametrize("direction", [1, -1])
def test_dated_files_whose_names_do_not_sort_by_time(tmp_path, direction):
    for number, name in enumerate(["Jan", "Feb", "Mar", "Apr"]):
        days = range(30 * number, 30 * number + 30)[::direction]
        write(tmp_path / f"{name}.csv", days, days)
    rows = fl.read_csv(tmp_path)
    for step in (
        lambda: rows.windows(3),
        lambda: rows.windows(3, time="date"),
        lambda: rows.split(test=20, shuffle=False),
    ):
        with pytest.raises(fl.PlanError, match=r'(?s)(Apr.csv to .*Feb|newest).*order="dates"'):
            step()
    assert values(rows, order="dates").tolist() == runs((0, 120))
    test = rows.split(test=20, shuffle=False, order="dates").test
    assert test.to_numpy()["v"].tolist() == list(range(100, 120))


def test_a_series_that_was_shuffled_or_cut_beforehand():
    days = np.delete(np.arange(60), range(20, 30))
    assert values(fl.from_arrays({"t": START + days, "v": days})).tolist() == runs(
        (0, 20), (30, 60)
    )
    days = np.random.default_rng(0).permutation(40)
    shuffled = fl.from_arrays({"t": START + days, "v": days})
    with pytest.raises(fl.PlanError, match="are shuffled"):
        shuffled.windows(3)
    assert values(shuffled, order="dates").tolist() == runs((0, 40))
    assert len(shuffled.split(test=5, shuffle=False).test) == 5
    working_days = np.busday_offset(START, np.arange(40), "forward")
    assert values(fl.from_arrays({"t": working_days, "v": range(40)})).tolist() == runs((0, 40))
    with pytest.raises(fl.PlanError, match="no column of dates"):
        numbered().windows(3, order="dates")


def test_the_dates_of_a_stored_stream_count_too(tmp_path):
    def stored(path):
        return fl.read_csv(path, streaming=True).filter(lambda _: True).materialize()

    stacked = write(tmp_path / "stacked.csv", range(80), [*range(40)] * 2)
    assert values(stored(stacked)).tolist() == runs((0, 40), (40, 80))
    falling = stored(write(tmp_path / "falling.csv", *[range(40)[::-1]] * 2))
    with pytest.raises(fl.PlanError, match="newest"):
        falling.windows(3)
    assert values(falling, order="dates").tolist() == runs((0, 40))


def test_a_missing_month_is_a_seam(tmp_path):
    for name, days in {"12": range(31), "13": range(31, 62), "15": range(91, 122)}.items():
        write(tmp_path / f"{name}.csv", days, days)
    assert values(fl.read_csv(tmp_path)).tolist() == runs((0, 62), (91, 122))


@pytest.mark.parametrize(
    ("names", "is_one_series"),
    [
        (["apr", "feb"], False),
        (["ely-1", "hove-2"], False),
        (["02-2024", "12-2023"], False),
        (["2023-12", "2024-01"], True),
        (["part-00000-9f3a", "part-00001-c2b7e"], True),
        (["xaa", "xab"], True),
    ],
)
def test_files_without_dates_run_on_if_their_names_do(tmp_path, names, is_one_series):
    paths = [
        write(tmp_path / f"{name}.csv", range(9 * n, 9 * n + 9)) for n, name in enumerate(names)
    ]
    wanted = runs((0, 18)) if is_one_series else runs((0, 9), (9, 18))
    assert values(fl.read_csv(tmp_path)).tolist() == wanted
    assert values(fl.read_csv(paths)).tolist() == runs((0, 18))


@pytest.fixture(params=["files", "dated files", "partitions"])
def months(request, tmp_path):
    for month in range(1, 13):
        numbers = range(10 * month - 10, 10 * month)
        if request.param == "partitions":
            (folder := tmp_path / f"month={month}").mkdir()
            pq.write_table(pa.table({"v": numbers}), folder / f"{month * 7919:x}.parquet")
        else:
            write(
                tmp_path / f"m{month}.csv", numbers, None if request.param == "files" else numbers
            )
    return (fl.read_parquet if request.param == "partitions" else fl.read_csv)(tmp_path)


def test_files_that_sort_against_their_numbers(months):
    for step in (
        lambda: months.windows(3),
        lambda: months.windows(3, time="v"),
        lambda: months.split(test=20, shuffle=False),
        lambda: months.kfold(3, shuffle=False, gap=2),
    ):
        with pytest.raises(fl.PlanError, match=r'(?s)12.* before .*2.*order="file_numbers"'):
            step()
    assert values(months, order="file_numbers").tolist() == runs((0, 120))
    assert values(months, order="file_numbers", time="v").tolist() == runs((0, 120))
    kept = months.subset(months.to_numpy()["v"] != 95)
    assert values(kept, order="file_numbers").tolist() == runs((0, 95), (96, 120))
    train, test = months.split(test=20, shuffle=False, order="file_numbers")
    assert test.to_numpy()["v"].tolist() == list(range(100, 120))
    assert values(train).tolist() == runs((0, 100))
    assert len(values(months, order="as_is")) == 118
    assert len(months.split(test=20).test) == 20


def test_numbered_stations_need_no_order(tmp_path):
    for number in range(1, 13):
        write(tmp_path / f"station{number}.csv", range(20 * number, 20 * number + 20), range(20))
    rows = fl.read_csv(tmp_path)
    for found in (values(rows), values(rows, groups=rows.to_numpy()["v"] // 20)):
        assert len(found) == 12 * 18
        assert (np.diff(found) == 1).all()


@pytest.mark.parametrize("unit", ["M", "D", "h", "m", "s"])
@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_numbers_that_spell_times_run_across_the_new_year(unit, dtype):
    times = np.delete(np.datetime64("2024", unit) + np.arange(-10, 10), 15)
    numbers = np.array([int("".join(filter(str.isdigit, str(time)))) for time in times], dtype)
    assert len(numbered(19).windows(3, time=numbers)) == 13 + 2


@pytest.mark.parametrize("as_dates", [False, True])
@pytest.mark.parametrize("length", [2, 8])
def test_a_gap_is_not_guessed_between_events(as_dates, length):
    seconds = np.cumsum(1 + np.random.default_rng(1).geometric(0.02, 500))
    times = START + seconds.astype("timedelta64[s]") if as_dates else seconds
    with pytest.raises(fl.PlanError, match=r"(?s)keep only.*guess was max_gap=") as caught:
        numbered(500).windows(length, time=times)
    guess = eval(str(caught.value).rpartition("max_gap=")[2].rstrip("."))
    kept = f"{len(fl.range(500).windows(2, time=times, max_gap=guess)):,} of 499"
    assert length > 2 or kept in str(caught.value)
    assert len(numbered(500).windows(length, time=times, max_gap=100 * guess)) == 501 - length


def test_a_function_before_windows_is_said_to_run_many_times():
    doubled = fl.range(50).map(lambda n: 2 * n)
    with pytest.warns(fl.FeedlineWarning, match=r"(?s)12 times for each row.*materialize"):
        doubled.windows(12)
    assert len(doubled.materialize().windows(12)) == 39
    assert len(doubled.windows(12, step=12)) == 4


def test_order_is_checked():
    with pytest.raises(fl.PlanError, match="'numbers'"):
        numbered().windows(3, order="numbers")
    with pytest.raises(fl.PlanError, match="shuffle=False"):
        numbered().split(test=3, order="as_is")


@pytest.mark.parametrize(("spelling", "count"), [("%d/%m/%Y", 180), ("%d %b %Y", 400)])
def test_dates_that_were_sorted_as_text(tmp_path, spelling, count):
    days = sorted(range(count), key=lambda day: (START + day).item().strftime(spelling))
    rows = fl.read_csv(write(tmp_path / "sorted.csv", days, days, spelling))
    for step in (lambda: rows.windows(3), lambda: rows.split(test=9, shuffle=False)):
        with pytest.raises(fl.PlanError, match=r'(?s)sorted as text.*order="dates"'):
            step()
    assert values(rows, order="dates").tolist() == runs((0, count))


def test_sorting_by_dates_does_not_interleave_rows_of_one_date():
    days = np.r_[0:40, 39:60]
    with pytest.raises(fl.PlanError, match=r"(?s)rows 0 and 60 .* same date.*exports overlap"):
        fl.from_arrays({"t": START + np.roll(days, -40), "v": range(61)}).windows(3, order="dates")
    hours = np.roll(np.arange(120), 60)
    rows = fl.from_arrays({"t": START + hours // 6, "v": hours})
    assert values(rows, order="dates").tolist() == runs((0, 120))


def test_an_empty_subset_can_be_stored():
    assert len(numbered().subset([]).filter(bool).materialize()) == 0
