"""A report lists as proved only what was traced or read."""

import numpy as np
import pytest

import feedline as fl

X = np.random.default_rng(0).normal(size=(60, 3))
Y = np.arange(60) % 3


def standing(code, *parts):
    report = fl.check(*(part.batch(5) for part in parts), raise_errors=False)
    lists = {
        "found": [finding.code for finding in report.findings],
        "proved": report.proved,
        "not checked": report.not_checked,
    }
    return [name for name, lines in lists.items() if any(line.startswith(code) for line in lines)]


def mixed(rows, seed):
    return fl.mix([rows.take(30), rows.skip(30)], seed=seed)


@pytest.mark.parametrize(
    ("ours", "theirs", "wanted"),
    [
        (lambda x: x.shard(2, 0), lambda y: y.shard(2, 1), "found"),
        (lambda x: mixed(x, 0), lambda y: mixed(y, 1), "found"),
        (lambda x: x.concatenate(x.shuffle(seed=0)), lambda y: y.concatenate(y), "found"),
        (lambda x: x.skip(1), lambda y: y.take(59), "not checked"),
        (lambda x: x.shuffle(seed=0).cache(), lambda y: y.shuffle(seed=0), "not checked"),
        (lambda x: x, lambda y: fl.from_generator(lambda: iter(Y)), "not checked"),
        (lambda x: x.shard(2, 1), lambda y: y.shard(2, 1), "proved"),
        (lambda x: mixed(x, 0), lambda y: mixed(y, 0), "proved"),
        (lambda x: x.map(np.abs).shuffle(seed=0), lambda y: y.shuffle(seed=0), "proved"),
    ],
)
def test_zips(ours, theirs, wanted):
    pairs = fl.zip(ours(fl.from_arrays(X)), theirs(fl.from_arrays(Y)))
    assert standing("misaligned-zip", pairs) == [wanted]


def test_parts_of_a_split_of_rows_that_cannot_be_traced():
    rows = fl.from_arrays(X, Y)
    parts = fl.range(2).flat_map(lambda _: rows).materialize().split(validation=0.25)
    assert standing("split-leak", *parts) == ["not checked"]
    assert "proved" not in standing("duplicate-rows", *parts)
    parts = (numbers.flat_map(lambda _: rows) for numbers in fl.range(4).split(validation=0.5))
    assert standing("split-leak", *parts) == ["not checked"]


def test_filtered_rows():
    rows = fl.from_arrays(X, Y)
    kept = [rows.filter(lambda x, _, n=n: x[n] > -1).materialize() for n in (0, 1)]
    assert "proved" not in standing("split-leak", kept[0].shuffle(seed=0), kept[1].skip(1))
    for shuffle in (True, False):
        parts = kept[0].split(validation=0.25, shuffle=shuffle)
        assert standing("split-leak", *parts) == ["proved"]


def test_copies_that_were_allowed_are_found():
    rows = fl.from_arrays(X, Y)
    parts = rows.concatenate(rows).split(validation=0.25, allow_overlap=True)
    assert standing("split-leak", *parts) == ["found"]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fn"])
def test_narrow_floats_are_searched_for_nan(name):
    x = X.astype(getattr(pytest.importorskip("ml_dtypes"), name))
    assert standing("non-finite", fl.from_arrays(x, Y)) == ["proved"]
    x[17, 1] = np.nan
    assert standing("non-finite", fl.from_arrays(x, Y)) == ["found"]


def test_a_report_spells_out_control_characters():
    rows = fl.from_arrays({"\x1b[2Jx": np.array([np.nan, 1.0])})
    report = fl.check(rows.map(lambda row: row).batch(2), raise_errors=False)
    assert "non-finite" in repr(report)
    assert "\x1b" not in repr(report) + report._repr_html_()


def test_windows_of_joined_series_that_overlap_are_not_proved_apart():
    windows = fl.from_arrays(X[:30]).concatenate(fl.from_arrays(X[30:])).windows(6)
    parts = [windows.subset(np.arange(start, 50, 2)) for start in (0, 1)]
    assert standing("overlapping-rows", *parts) == ["found"]
    assert standing("split-leak", *parts) == []


def test_labels_that_only_begin_with_a_range_are_no_counter():
    labels = fl.range(30).concatenate(fl.from_arrays(Y[30:]))
    pairs = fl.zip(fl.from_arrays(X).shuffle(seed=0), labels)
    assert standing("misaligned-zip", pairs) == ["not checked"]
