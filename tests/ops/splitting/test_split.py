"""`split` and `kfold`."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

import feedline as fl
from feedline._ops.splitting import parts as part_nodes
from tests.contract.checks import check_contract


def members(splits):
    return [part.to_numpy().tolist() for part in splits]


def assert_partition(parts, count):
    assert sorted(row for part in parts for row in part) == list(range(count))
    assert all(part == sorted(part) for part in parts)


@pytest.mark.parametrize(
    ("count", "asked", "sizes"),
    [
        (100, {"test": 0.2}, [80, 20]),
        (10, {"test": 0.25}, [7, 3]),
        (10, {"test": 0.35}, [6, 4]),
        (100, {"test": 0.285}, [71, 29]),
        (10, {"test": np.float32(0.35)}, [6, 4]),
        (100, {"test": 1, "validation": 0.1}, [89, 10, 1]),
        (5, {"train": 0.5, "test": 0.5}, [2, 3]),
        (100, {"train": 1 / 3, "validation": 1 / 3, "test": 1 / 3}, [34, 33, 33]),
        (10, {"train": 0.7, "validation": 0.2, "test": 0.1}, [7, 2, 1]),
        (10, {"validation": 0, "test": 2}, [8, 0, 2]),
    ],
)
@pytest.mark.parametrize("shuffle", [True, False])
def test_sizes(count, asked, sizes, shuffle):
    parts = members(fl.range(count).split(**asked, shuffle=shuffle))
    assert list(map(len, parts)) == sizes
    assert_partition(parts, count)


def test_a_given_train_leaves_the_rest_out_and_says_so():
    splits = fl.range(10).split(train=5, test=2, shuffle=False, gap=1)
    assert members(splits) == [[0, 1, 2, 3, 4], [6, 7]]
    assert "3 of 10 rows are in no part" in splits.train.explain()


def test_parts_by_name():
    splits = fl.range(10).split(test=2, validation=3, shuffle=False)
    assert members(splits) == members([splits.train, splits.validation, splits.test])
    assert members(splits) == [[0, 1, 2, 3, 4], [5, 6, 7], [8, 9]]
    with pytest.raises(AttributeError, match="no validation part, only train and test"):
        _ = fl.range(10).split(test=2).validation


def test_membership_is_fixed_by_the_seed_and_the_count():
    test = members(fl.range(500).split(test=50))[1]
    assert members(fl.range(500).map(lambda x: x).split(validation=9, test=50))[2] == test
    assert members(fl.range(500).split(test=50, seed=1))[1] != test
    part = fl.range(500).split(test=50).test
    assert list(part) == list(part) == test


def test_every_row_is_as_likely_to_be_held_out():
    held = np.concatenate(
        [fl.range(300).split(test=60, seed=s).test.to_numpy() for s in range(200)]
    )
    assert stats.chisquare(np.bincount(held)).pvalue > 1e-3


def test_a_huge_split_knows_its_lengths_and_rows_without_listing_them():
    train, test = fl.range(10**12).split(test=0.25)
    assert (len(train), len(test)) == (750 * 10**9, 250 * 10**9)
    assert "250,000,000,000 rows" in test.shuffle().batch(5).explain()
    assert test.state_dict()["position"] == 0
    rows = np.arange(10**12 - 4000, 10**12)
    assert (train._plan.holds(rows) != test._plan.holds(rows)).all()
    assert 900 < test._plan.holds(rows).sum() < 1100


@pytest.mark.parametrize("count", [63, 64, 65, 70_001])
def test_the_compact_index_of_huge_splits_gives_the_same_rows(monkeypatch, count):
    listed = members(fl.range(count).split(test=0.02))
    monkeypatch.setattr(part_nodes, "LARGEST_LISTED", 0)
    assert members(fl.range(count).split(test=0.02)) == listed


def test_a_gap_comes_out_of_train():
    parts = members(fl.range(20).split(validation=3, test=3, shuffle=False, gap=2))
    assert parts == [list(range(10)), [12, 13, 14], [17, 18, 19]]


def test_stratifying_fixes_the_total_and_shares_it_by_largest_remainder():
    labels = np.repeat(["a", "b", "c"], [55, 33, 12])
    _, test = fl.from_arrays(labels).split(test=0.1, stratify=labels)
    assert sorted(test) == ["a"] * 6 + ["b"] * 3 + ["c"]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.booleans(), st.data())
def test_stratified_parts_have_their_sizes_and_train_has_every_class(counts, shuffle, data):
    labels, spare = np.repeat(np.arange(len(counts)), counts), sum(counts) - len(counts)
    assume(spare >= 2)
    test = data.draw(st.integers(1, spare - 1))
    validation = data.draw(st.integers(1, spare - test))
    train = data.draw(st.none() | st.integers(len(counts), len(labels) - test - validation))
    parts = members(
        fl.range(len(labels)).split(
            train=train, validation=validation, test=test, stratify=labels, shuffle=shuffle
        )
    )
    assert list(map(len, parts)) == [train or len(labels) - test - validation, validation, test]
    assert len({row for part in parts for row in part}) == sum(map(len, parts))
    assert set(labels[parts[0]]) == set(labels)


def test_labels_may_be_a_field_a_column_an_array_or_one_hot():
    rows, labels = np.arange(60), np.arange(60) % 3
    wanted = fl.range(60).split(test=12, stratify=labels).test.to_numpy()
    for ds, stratify, pick in [
        (fl.from_arrays({"row": rows, "y": labels}), "y", lambda out: out["row"]),
        (fl.from_arrays(rows, labels[:, None]), 1, lambda out: out[0]),
        (fl.from_arrays(np.c_[rows, labels]), -1, lambda out: out[:, 0]),
        (fl.from_arrays(rows, np.eye(3)[labels]), 1, lambda out: out[0]),
        (fl.range(60).map(lambda x: (x, f"class {2 - x % 3}")), 1, lambda out: out[0]),
    ]:
        assert np.array_equal(pick(ds.split(test=12, stratify=stratify).test.to_numpy()), wanted)


@pytest.mark.parametrize("shuffle", [True, False])
def test_groups_stay_whole_and_near_their_share(shuffle):
    groups = np.random.default_rng(0).integers(0, 60, 1000)
    parts = members(fl.range(1000).split(validation=0.2, test=0.1, groups=groups, shuffle=shuffle))
    assert_partition(parts, 1000)
    assert sum(len(set(groups[part])) for part in parts) == 60
    assert np.allclose(list(map(len, parts)), [700, 200, 100], atol=20)


def test_a_grouped_split_that_misses_widely_warns():
    with pytest.warns(fl.FeedlineWarning, match="gives test 50 rows, not 10: groups stay whole"):
        fl.range(100).split(test=0.1, groups=np.arange(100) // 50)


LABELS = np.arange(103) % 7


@pytest.mark.parametrize("options", [{}, {"stratify": LABELS}, {"groups": LABELS}])
@pytest.mark.parametrize("shuffle", [True, False])
def test_each_row_validates_in_exactly_one_fold(options, shuffle):
    folds = [members(fold) for fold in fl.range(103).kfold(5, shuffle=shuffle, **options)]
    assert_partition([validation for _, validation in folds], 103)
    for train, validation in folds:
        assert_partition([train, validation], 103)
        if "groups" in options:
            assert not set(LABELS[train]) & set(LABELS[validation])
        else:
            assert len(validation) in (20, 21)
        if "stratify" in options:
            assert set(np.bincount(LABELS[validation])) <= {2, 3}


def test_an_ordered_fold_has_a_gap_on_both_sides():
    fold = list(fl.range(12).kfold(3, shuffle=False, gap=1))[1]
    assert members(fold) == [[0, 1, 2, 9, 10, 11], [4, 5, 6, 7]]


@pytest.mark.parametrize(
    "options", [{"stratify": LABELS}, {"groups": LABELS}, {"shuffle": False, "gap": 3}]
)
def test_parts_keep_the_contract(options):
    check_contract(lambda: fl.range(103).split(test=0.3, **options).test.shuffle(seed=0).batch(4))
    check_contract(lambda: next(fl.range(103).kfold(3, **options)).train.shuffle(seed=0).batch(9))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: ds.shuffle().split(test=1), "comes after shuffle.*trade rows"),
        (lambda ds: ds.repeat(2).map(abs).split(test=1), r"comes after repeat\(2\)"),
        (lambda ds: ds.batch(2).kfold(2), r"comes after batch\(2\).*of batches, not of rows"),
        (lambda ds: ds.filter(bool).split(test=1), r"(?s)makes a stream.*subset\(mask\)"),
        (lambda ds: ds.split(validation=0.6, test=0.5), "add up to 1.1, more than 1"),
        (lambda ds: ds.split(test=20.0), "add up to 20, more than 1"),
        (lambda ds: ds.split(test=11), "more than the 10 rows"),
        (lambda ds: ds.split(train=9, test=0.2), "more than the 10 rows"),
        (lambda ds: ds.split(test=1.0), "leaves train empty"),
        (lambda ds: ds.split(test=0.01), "leaves test empty"),
        (lambda ds: ds.split(test=-0.1), "a share such as 0.2 or a count"),
        (lambda ds: ds.split(test=float("nan")), "a share such as 0.2 or a count"),
        (lambda ds: ds.split(test=True), "a share such as 0.2 or a count"),
        (lambda ds: ds.split(), "asked for no part"),
        (lambda ds: ds.take(0).split(test=0.2), "no rows to split"),
        (lambda ds: ds.split(test=1, gap=2), "(?s)got gap=2.*shuffle=False"),
        (lambda ds: ds.split(test=1, gap=9, shuffle=False), "leaves train empty"),
        (lambda ds: ds.split(train=8, test=1, gap=2, shuffle=False), "room for 7 rows in train"),
        (lambda ds: ds.split(test=1, stratify=[0, 1]), "each of the 10 rows, but got 2 values"),
        (lambda ds: ds.split(test=1, stratify=np.arange(10) / 3), "cannot keep all 10 classes"),
        (lambda ds: ds.split(test=1, groups=[0] * 10), "at least 2 groups"),
        (lambda ds: ds.split(test=1, groups=[0] * 10, stratify=[0] * 10), "not both"),
        (lambda ds: ds.kfold(11), "cannot make 11 folds of 10 rows"),
        (lambda ds: ds.kfold(1), "k to be a whole number of at least 2"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(fl.PlanError, match=message) as caught:
        build(fl.range(10))
    assert " at test_split.py:" in str(caught.value)
