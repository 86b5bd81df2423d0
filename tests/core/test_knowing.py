"""What a dataset knows before it runs, and what it says of mistakes."""

import re
import subprocess
import sys

import numpy as np
import pytest

import feedline as fl
from feedline._core.node import walk


def test_len_names_the_step_that_took_it_away():
    with pytest.raises(TypeError, match=r"filter\(bool\) at test_knowing.py:\d+ makes it unknown"):
        len(fl.range(5).filter(bool).batch(2).take(1))
    with pytest.raises(TypeError, match=r"repeat\(\) at test_knowing.py:\d+ makes it endless"):
        len(fl.range(5).repeat().batch(2))
    assert len(fl.range(5).repeat().batch(2).take(7)) == 7
    assert len(fl.range(5).batch(2).unbatch()) == 5
    assert fl.range(0)
    assert fl.range(5).filter(bool)


def test_explain():
    ds = fl.from_arrays(np.zeros((1000, 4), "f4"), np.zeros(1000, int)).split(test=0.2).train
    ds = ds.shuffle(seed=3).batch(64, drop_remainder=True)
    ds = ds.map(lambda x, y: x).skip(20)
    text = re.sub(r"test_knowing.py:\d+", "HERE", ds.explain())
    assert [re.split(r"\s{2,}", line) for line in text.splitlines()[1:-1]] == [
        ["1", "from_arrays()", "HERE", "1,000 rows", "(float32[4], int64)", "indexed, read ahead"],
        [
            "2",
            "split(train, random, seed=0)",
            "HERE",
            "800 rows",
            "(float32[4], int64)",
            "indexed, read ahead",
        ],
        ["3", "shuffle(seed=3)", "HERE", "800 rows", "(float32[4], int64)", "indexed, read ahead"],
        [
            "4",
            "batch(64, drop_remainder=True)",
            "HERE",
            "12 batches",
            "(float32[64, 4], int64[64])",
            "indexed, read ahead",
        ],
        ["5", "map(<lambda>)", "HERE", "12 batches", "float32[64, 4]", "indexed, calling thread"],
        ["6", "skip(20)", "HERE", "0 batches", "float32[64, 4]", "indexed, calling thread"],
        ["4: Leaves out the last 32 of 800 rows."],
        ["6: Leaves nothing: it counts batches, and there are 12."],
    ]


def test_explain_survives_a_function_that_fails():
    text = fl.range(3).map(lambda x: {}["key"]).batch(2).explain()
    assert text.count("could not be observed. KeyError: 'key'") == 1


def test_repr():
    ds = fl.zip(fl.range(5), fl.from_arrays(list("abcde"))).shuffle(seed=1).batch(5)
    assert repr(ds) == (
        "<Dataset zip(range(5), from_arrays()).shuffle(seed=1).batch(5): "
        "1 batch of (int64[None], str[None])>"
    )


def test_to_numpy_of_nothing_has_the_right_form():
    x, y = fl.from_arrays(np.zeros((3, 4), "f4"), list("abc")).batch(5, True).to_numpy()
    assert (x.shape, x.dtype, y.shape, y.dtype) == ((0, 4), np.float32, (0,), object)


@pytest.mark.slow
def test_many_datasets_concatenate():
    ds = fl.range(1)
    for start in range(1, 1100):
        ds = ds.concatenate(fl.range(start, start + 1))
    assert sorted(ds.shuffle().to_numpy()) == list(range(1100))


def test_select_keeps_the_source_from_reading_other_fields():
    from feedline._core.passes import optimised

    def source_fields(ds):
        return list(next(walk(optimised(ds._plan))).spec)

    table = fl.from_arrays({"a": [1, 2], "b": [3, 4]})
    assert source_fields(table.shuffle().batch(2).select("b")) == ["b"]
    assert source_fields(table.filter(lambda row: row["a"] > 1).select("b")) == ["a", "b"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ds: ds.batch(0), "batch_size to be a whole number of at least 1, not 0"),
        (lambda ds: ds.batch(2.5), r"(?s)not 2.5.*use //"),
        (lambda ds: ds.batch(True), "not True"),
        (lambda ds: ds.batch(2, "yes"), "drop_remainder to be True or False"),
        (lambda ds: ds.take(-2), "not -2"),
        (lambda ds: ds.shuffle(0), "buffer_size to be a whole number"),
        (lambda ds: ds.shuffle(seed=-1), "seed to be a whole number of at least 0"),
        (lambda ds: ds.shard(1, 4), r"(?s)got index 4.*shard\(num_shards, index\)"),
        (lambda ds: ds.skip(99).repeat(), r"empty dataset for ever: skip\(99\)"),
        (lambda ds: ds.repeat(2**62), r"more than 2\*\*63"),
        (lambda ds: ds.map(3), "needs a function, but got int"),
        (lambda ds: ds.map(abs, spec=(3,)), "spec= to be an fl.Spec"),
        (lambda ds: ds.subset([10]), "index 10, but there are 10 rows"),
        (lambda ds: ds.subset([True, False]), "mask of 2 values for 10 rows"),
        (lambda ds: ds.subset([0.5]), "integers or of booleans"),
        (lambda ds: ds.select(0), "single arrays"),
        (lambda ds: fl.zip({"label": ds}).select("lable"), "Did you mean 'label'"),
        (lambda ds: fl.zip(ds, ds).select(1, -1), "names a field twice"),
        (lambda ds: ds.unbatch(), "needs a first axis"),
        (lambda ds: ds.concatenate(fl.from_arrays([0.5])), "int64 and float64"),
        (lambda ds: ds.concatenate(ds.batch(2)), "join rows to batches"),
        (lambda ds: ds.repeat().concatenate(ds), "never reach"),
        (lambda ds: ds.repeat().to_numpy(), "needs an end"),
        (lambda ds: ds.batch(2).next_batch(2), "has made them batches"),
        (lambda ds: ds.set_epoch(-1), "epoch to be a whole number"),
        (lambda ds: fl.range(0, 5, 0), "a step other than 0"),
    ],
)
def test_mistakes_are_named_at_their_line(build, message):
    with pytest.raises(fl.PlanError, match=message) as caught:
        build(fl.range(10))
    assert f"at test_knowing.py:{build.__code__.co_firstlineno}" in str(caught.value)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    "ds",
    [
        fl.range(5).filter(lambda _: False).repeat(),
        fl.range(5000).repeat().filter(lambda _: False),
        fl.from_generator(lambda: range(5000)).repeat().filter(lambda _: False),
    ],
)
def test_an_endless_pipeline_that_gives_nothing_does_not_hang(ds):
    with pytest.raises(fl.PlanError, match="for ever"):
        next(iter(ds.batch(1000)))


def test_importing_loads_numpy_and_nothing_else_heavy():
    code = (
        "import sys, numpy; before = set(sys.modules); import feedline\n"
        "print({name.split('.')[0] for name in set(sys.modules) - before}"
        " - sys.stdlib_module_names - {'numpy'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'feedline'}\n"


@pytest.mark.slow
def test_a_type_checker_follows_a_chain(tmp_path):
    (tmp_path / "use.py").write_text(
        "import feedline as fl\n"
        "parts = fl.zip(fl.range(9), fl.range(9)).split(test=0.2)\n"
        "reveal_type(parts.train.shuffle().map(max).batch(2))\n"
        "parts.train.batch('2')\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "use.py"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert 'Revealed type is "feedline._dataset.Dataset"' in out
    assert re.findall(r"use.py:(\d): error", out) == ["4"]
