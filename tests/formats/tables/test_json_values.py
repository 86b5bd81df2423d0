"""`types={name: object}`."""

import json

import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import check_contract

CALL = {"name": "f", "arguments": {"x": [1, "two", None], "big": 2**70, "é": {}}}
VALUES = [
    [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "calls": [CALL]}],
    [{"role": "user", "content": [{"type": "text", "text": '"a": NaN \\'}]}],
    *({"a": 1}, {"b": [0.5, float("inf")]}, {}, [], [1, 2.0, True], [float("nan")]),
    *("[1]", "", "\ud800 \\\ud800", 0, 1.5, False, None),
]
HOW = pytest.mark.parametrize("how", ["memory", "cache", "stream"])


@pytest.fixture
def path(tmp_path):
    lines = [json.dumps({"id": i, "v": value}) for i, value in enumerate(VALUES)]
    (tmp_path / "t.jsonl").write_text("\n".join([*lines, f'{{"id": {len(VALUES)}}}']))
    return tmp_path / "t.jsonl"


@pytest.fixture
def read(path, how, monkeypatch):
    if how == "cache":
        monkeypatch.setenv("FEEDLINE_MEMORY_BYTES", "0")
    return lambda: fl.read_jsonl(path, types={"v": object}, streaming=how == "stream")


def check(ids, values):
    assert sorted(ids) == list(range(len(VALUES) + 1))
    assert repr(list(values)) == repr([[*VALUES, None][i] for i in ids])


@HOW
def test_values_are_those_of_json_loads(read, kernels):
    assert repr(read().element_spec["v"]) == "Spec((), 'object')"
    check(*zip(*((row["id"], row["v"]) for row in read()), strict=True))
    batches = list(read().shuffle(5, seed=0).batch(3))
    assert all(batch["v"].shape == batch["id"].shape for batch in batches)
    check(*(np.concatenate([batch[name] for batch in batches]) for name in ("id", "v")))


@HOW
def test_contract(read):
    seen = check_contract(lambda: read().shuffle(4, seed=0).map(lambda row: json.dumps(row["v"])))
    assert sorted(seen) == sorted(map(json.dumps, [*VALUES, None]))


@HOW
@pytest.mark.parametrize("workers", [None, 2])
def test_lists_and_dicts_pass_through_a_map_whole(read, workers):
    rows = read().take(8).map(lambda row: {**row, "n": len(row["v"])}, workers)
    assert repr(rows.batch(8).peek()["v"].tolist()) == repr(VALUES[:8])


@pytest.mark.parametrize("step", [lambda ds: ds, fl.Dataset.cache, fl.Dataset.materialize])
def test_changing_a_value_changes_no_later_epoch(path, step):
    rows = step(fl.read_jsonl(path, types={"v": object}).take(2))
    for row in [*rows, *rows]:
        row["v"][0].pop("role")
    assert [row["v"] for row in rows] == VALUES[:2]


def test_a_spec_gives_the_same_for_any_fields_and_order(path):
    spec = fl.read_jsonl(path, types={"v": object}).element_spec
    rows = fl.read_jsonl(path, schema=spec)
    assert rows.peek()["v"] == VALUES[0]
    assert rows.select("id").to_numpy()["id"].tolist() == list(range(len(VALUES) + 1))
    data = rows.shuffle_chunks(1 << 20, seed=0).to_numpy()
    check(data["id"], data["v"])


def test_damage_is_found_when_the_file_is_read(path):
    path.write_text('{"v": [1]}\n{"v": [1}\n')
    with pytest.raises(fl.DataError, match="line 2 of"):
        fl.read_jsonl(path, types={"v": object})
    with pytest.warns(fl.FeedlineWarning, match="skipped 1"):
        assert list(fl.read_jsonl(path, types={"v": object}, on_error="skip")) == [{"v": [1]}]


def test_only_read_jsonl_has_the_type(path):
    with pytest.raises(fl.PlanError, match="a dtype or an"):
        fl.read_csv(path, types={"v": object})
