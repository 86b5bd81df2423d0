"""No row is in two parts unasked: not as a copy, and not by cutting an order that changes."""

import numpy as np
import pytest

import feedline as fl

X = np.arange(200.0).reshape(100, 2)


def rows_of(dataset):
    return set(np.reshape(dataset.to_numpy(), (-1, 2))[:, 0].tolist())


def is_rare(row):
    return row[0] < 40


def table(folder, name, first):
    (folder / name).write_text("a,b\n" + "".join(f"{first + n},1\n" for n in range(30)))
    return folder / name


WITH_COPIES = {
    "indices drawn with replacement": lambda ds: ds.subset(np.arange(150) % 100),
    "a part added again": lambda ds: ds.concatenate(ds.take(30)),
    "an augmented copy": lambda ds: ds.concatenate(ds.map(lambda row: row + 0)),
    "a second source on one array": lambda ds: ds.concatenate(fl.from_arrays(X)),
    "through a cache": lambda ds: ds.concatenate(ds.skip(60)).materialize(),
    "filtered rows added": lambda ds: ds.concatenate(ds.filter(is_rare).materialize()),
    "filtered rows added to a stream": lambda ds: ds.concatenate(ds.filter(is_rare)).materialize(),
    "filtered afterwards": lambda ds: ds.concatenate(ds).filter(is_rare).materialize(),
}


@pytest.mark.parametrize("name", WITH_COPIES)
@pytest.mark.parametrize("stratify", [False, True])
def test_copies_are_not_split_apart(name, stratify):
    rows = WITH_COPIES[name](fl.from_arrays(X))
    options = {"stratify": np.arange(len(rows)) % 2} if stratify else {}
    with pytest.raises(fl.PlanError, match=r"(?s)copies of.*allow_overlap=True"):
        rows.split(validation=0.3, **options)
    with pytest.raises(fl.PlanError, match="copies of"):
        rows.kfold(3, **options)
    train, validation = rows.split(validation=0.3, allow_overlap=True, **options)
    assert rows_of(train) & rows_of(validation)


def test_zipped_copies_and_a_file_that_is_listed_twice(tmp_path):
    drawn = np.arange(150) % 100
    pairs = fl.zip(fl.from_arrays(X).subset(drawn), fl.range(100).subset(drawn))
    one, other = table(tmp_path, "a.csv", 0), table(tmp_path, "b.csv", 30)
    listed, joined = fl.read_csv([one, other, one]), fl.read_csv(tmp_path)
    for rows in (pairs, listed, joined.concatenate(fl.read_csv(other))):
        with pytest.raises(fl.PlanError, match="copies of"):
            rows.split(validation=0.3)
    assert len(fl.read_csv(one).concatenate(fl.read_csv(other)).split(test=6).test) == 6


def test_copies_that_stay_together_are_split():
    drawn = np.arange(150) % 100
    train, validation = fl.from_arrays(X).subset(drawn).split(validation=0.3, groups=drawn)
    assert not rows_of(train) & rows_of(validation)
    early = fl.from_arrays(X).subset(np.append([0, 0, 1], np.arange(100)))
    assert len(early.split(validation=10, shuffle=False).validation) == 10


def test_rows_that_only_look_like_copies_are_split():
    ds, numbers, weights = fl.from_arrays(X), fl.range(50), np.ones(50)
    first, second = ds.split(validation=0.5)
    looked_up = fl.zip(fl.from_arrays(X).subset(np.arange(100) % 5), fl.from_arrays(X + 1))
    sides = ds.filter(is_rare), ds.filter(lambda row: not is_rare(row))
    for rows in (
        first.concatenate(second),
        looked_up,
        numbers.map(lambda n: X[n]).concatenate(numbers.map(lambda n: X[50 + n])),
        fl.from_arrays(weights, X[:50]).concatenate(fl.from_arrays(weights, X[50:])),
        sides[0].concatenate(sides[1]).materialize(),
    ):
        assert [len(part) for part in rows.split(validation=0.2)] == [80, 20]


CUTS = {
    "rows": lambda s, **o: (s.skip(20, **o), s.take(20)),
    "batches": lambda s, **o: (s.batch(10).skip(2, **o), s.batch(10).take(2)),
    "rows and batches": lambda s, **o: (s.batch(10).skip(2, **o), s.take(20).batch(5)),
    "the outer two of three": lambda s, **o: (s.take(70, **o), s.skip(70).skip(15)),
    "two held-out parts": lambda s, **o: (s.skip(70).take(15, **o), s.skip(70).skip(15)),
    "one of them cached": lambda s, **o: (s.skip(20, **o).shuffle(9), s.take(20).cache()),
    "after repeat": lambda s, **o: (
        s.repeat(2).skip(50, **o).cache(),
        s.repeat(2).take(50).cache(),
    ),
}


@pytest.mark.parametrize("name", CUTS)
@pytest.mark.parametrize("is_stream", [False, True])
def test_reading_both_cuts_of_a_reshuffle_is_refused(name, is_stream):
    def shuffled():
        rows = fl.from_arrays(X)
        return (rows.filter(lambda _: True) if is_stream else rows).shuffle(100, seed=0)

    train, validation = CUTS[name](shuffled())
    validation.peek()
    list(train)
    for read in (list, fl.Dataset.to_numpy):
        with pytest.raises(fl.PlanError, match=r"(?s)trade rows.*split\(.*allow_overlap=True"):
            read(validation)
    train, validation = CUTS[name](shuffled(), allow_overlap=True)
    train.set_epoch(1)
    assert len(rows_of(train)) + len(rows_of(validation)) >= 30


@pytest.mark.parametrize("is_held_out", [np.arange(100) >= 80, np.arange(100) % 5 == 0])
def test_subsets_of_a_reshuffle_are_refused_too(is_held_out):
    shuffled = fl.from_arrays(X).shuffle(seed=0)
    list(shuffled.subset(~is_held_out))
    with pytest.raises(fl.PlanError, match="trade rows"):
        list(shuffled.subset(is_held_out))
    assert len(list(shuffled.subset(is_held_out, allow_overlap=True))) == 20


def test_a_shuffle_that_is_written_twice_is_one_shuffle():
    rows = fl.from_arrays(X)
    list(rows.shuffle(seed=1).skip(20))
    with pytest.raises(fl.PlanError, match="trade rows"):
        list(rows.shuffle(seed=1).take(20))


@pytest.mark.parametrize(
    "cut",
    [
        lambda ds: ds.shuffle(seed=0, reshuffle_each_iteration=False),
        lambda ds: ds.shuffle(seed=0).cache(),
        lambda ds: ds,
    ],
)
def test_cuts_of_a_fixed_order_stay_apart(cut):
    fixed = cut(fl.from_arrays(X))
    train, validation = fixed.skip(20).shuffle(), fixed.take(20)
    for _ in range(3):
        list(train)
        assert len(rows_of(train) | rows_of(validation)) == 100


def test_other_uses_of_take_and_skip_after_a_shuffle():
    def shuffled():
        return fl.from_arrays(X).shuffle(seed=0)

    both = shuffled()
    assert not rows_of(both.take(20).cache()) & rows_of(both.skip(20).cache())
    both = shuffled()
    assert len(rows_of(both.take(20).concatenate(both.skip(20)))) == 100
    batches = shuffled().batch(2)
    assert [len(list(ds)) for ds in (batches.take(1), batches.skip(3), batches)] == [1, 47, 50]
    samples = shuffled()
    assert rows_of(samples.take(5)) < rows_of(samples.take(10))


def test_the_argument_that_allows_overlap_is_no_part_of_a_state():
    first, second = (fl.range(9).shuffle(seed=0).skip(2, allow_overlap=b) for b in (False, True))
    assert first.state_dict() == second.state_dict()
