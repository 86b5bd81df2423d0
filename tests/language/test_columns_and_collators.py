"""`map(batch_size=)` and `batch(collate=)`."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import feedline as fl
from tests.contract.checks import check_contract, values

TEXTS = [" ".join("abc"[(i + j) % 3] for j in range(i % 5)) for i in range(1, 24)]
SOURCES = {
    "indexed": lambda: fl.from_arrays({"text": TEXTS}),
    "stream": lambda: fl.from_arrays({"text": TEXTS}).filter(lambda row: True),
}


@pytest.fixture(scope="module")
def tokeniser():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2, "c": 3}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")


@pytest.mark.parametrize("calls", [None, 2])
@pytest.mark.parametrize("source", SOURCES)
def test_a_fast_tokeniser_on_columns(tokeniser, source, calls):
    spec = dict.fromkeys(tokeniser("a"), fl.Spec((None,), "int32"))

    def build():
        rows = SOURCES[source]()
        return rows.map(lambda rows: tokeniser(rows["text"]), calls, batch_size=4, spec=spec)

    assert list(map(values, check_contract(build))) == [dict(tokeniser(text)) for text in TEXTS]
    assert isinstance(build().batch(3).peek()["input_ids"], fl.Ragged)


@pytest.mark.parametrize("source", SOURCES)
def test_rows_of_varying_length_go_on_to_another_function(tokeniser, source):
    def ended(rows):
        return [[*ids, 9] for ids in rows["input_ids"]]

    def build():
        rows = SOURCES[source]().map(lambda rows: tokeniser(rows["text"]), batch_size=4)
        return rows.map(ended, batch_size=3)

    expected = [[*tokeniser(text)["input_ids"], 9] for text in TEXTS]
    assert list(map(values, check_contract(build))) == expected


@pytest.mark.parametrize("source", ["indexed", "stream"])
def test_the_calls_are_few_whatever_follows(source):
    sizes = []

    def doubled(x):
        sizes.append(len(x))
        return 2 * x

    rows = fl.range(20_000) if source == "indexed" else fl.range(20_000).filter(lambda x: True)
    batches = rows.map(doubled, batch_size=100).shuffle(1000, seed=0).batch(7)
    assert sorted(np.concatenate(list(batches))) == list(range(0, 40_000, 2))
    assert max(sizes) == 100
    assert sum(sizes) == 20_000
    assert len(sizes) < 400


def test_it_stays_indexed_and_takes_tuples_apart():
    rows = fl.from_arrays([1, 2, 3], [4, 5, 6]).map(lambda x, y: (x + y, x), batch_size=2)
    assert len(rows) == 3
    assert values(rows.subset([2, 0]).to_numpy()) == ([9, 5], [3, 1])


def test_in_processes():
    rows = fl.range(50).map(np.negative, 2, batch_size=8, workers="processes")
    assert rows.to_numpy().tolist() == [-i for i in range(50)]


def test_columns_of_arrays_and_of_nested_lists():
    def columns(x):
        return [np.arange(n, dtype=np.int8) for n in x], [[(1, 2)] * n for n in x]

    rows = list(fl.from_arrays([2, 1, 2, 2]).map(columns, batch_size=4))
    assert values(rows[1]) == ([0], [[1, 2]])
    assert {(ids.dtype.name, pairs.shape[1]) for ids, pairs in rows} == {("int8", 2)}


@pytest.mark.parametrize("fn", [lambda x: np.tile(x, 2), lambda x: x.sum(), lambda x: (x, "a")])
def test_another_number_of_rows_is_an_error(fn):
    with pytest.raises(fl.DataError, match="one entry for each"):
        list(fl.range(9).map(fn, batch_size=4))


@pytest.mark.parametrize("source", SOURCES)
def test_an_error_names_its_batch(source):
    with pytest.raises(KeyError) as raised:
        list(SOURCES[source]().map(lambda rows: rows["txt"], batch_size=4))
    assert "the batch of row 0" in raised.value.__notes__[0]


def test_unfit_arguments():
    with pytest.raises(fl.PlanError, match="works on rows"):
        fl.range(9).batch(2).map(abs, batch_size=4)
    with pytest.raises(fl.PlanError, match="which row to skip"):
        fl.range(9).map(abs, batch_size=4, on_error="skip")


@pytest.mark.parametrize("source", SOURCES)
def test_a_collator_of_transformers(tokeniser, source):
    collate = transformers.DataCollatorWithPadding(tokeniser)
    rows = SOURCES[source]().filter(lambda row: row["text"] != "")
    rows = rows.map(lambda row: tokeniser(row["text"]))
    batches = check_contract(lambda: rows.batch(4, collate=collate))
    texts = list(filter(None, TEXTS))
    assert values(batches[1]) == dict(tokeniser(texts[4:8], padding=True))


@pytest.mark.parametrize("size", [2, 3])
def test_the_collator_of_pytorch(size):
    rows = fl.from_arrays(np.eye(5), np.arange(5), list("abcde"))
    collated = check_contract(lambda: rows.batch(size, collate=torch.utils.data.default_collate))
    assert list(map(values, collated)) == list(map(values, rows.batch(size)))


def test_later_steps_see_what_the_collator_made():
    batches = fl.range(8).batch(4, collate=lambda rows: rows[::-1])
    assert list(batches.unbatch()) == [3, 2, 1, 0, 7, 6, 5, 4]
    assert list(map(values, batches.distribute(rank=0, world_size=2))) == [[3, 2], [7, 6]]


@pytest.mark.parametrize("source", SOURCES)
def test_a_collator_that_draws_resumes_with_seeded_globals(source):
    def collate(rows):
        assert type(rows) is list
        return {"size": [len(row["text"]) for row in rows], "mask": torch.rand(len(rows))}

    def build(seed=0):
        return SOURCES[source]().batch(4, collate=collate, seed_globals=True, seed=seed)

    before = torch.get_rng_state()
    batches = check_contract(build, epoch=0)
    assert (torch.get_rng_state() == before).all()
    data = build()
    draws = np.concatenate([batch["mask"] for ds in (data, data, build(1)) for batch in ds])
    assert len(set(draws)) == 3 * len(TEXTS)
    own = build().take(5).distribute(rank=1, world_size=2)
    assert [values(part["mask"]) for part in own] == [values(b["mask"][2:]) for b in batches[:5]]
    with pytest.raises(fl.PlanError, match=r"batch\(seed=0\)"):
        build(None).distribute(rank=0, world_size=2, remainder="pad")


@pytest.mark.parametrize("options", [{"seed": 0, "collate": list}, {"seed_globals": True}])
def test_a_seed_that_nothing_would_use(options):
    with pytest.raises(fl.PlanError, match="only with seed_globals=True"):
        fl.range(4).batch(2, **options)


@pytest.mark.parametrize("make", [lambda ds: ds, lambda ds: ds.filter(lambda _: True)])
def test_ranks_do_not_cut_a_collated_batch_along_time(make):
    def part(collate, later=lambda ds: ds):
        rows = make(fl.from_arrays(np.arange(48).reshape(8, 6)))
        return later(rows.batch(4, collate=collate)).distribute(rank=1, world_size=2).peek()

    with pytest.raises(fl.DataError, match="puts the rows along the second"):
        part(lambda rows: np.stack(rows, 1))
    assert part(lambda rows: np.stack(rows, 1), lambda ds: ds.map(np.transpose)).shape == (2, 6)
    assert part(lambda rows: np.stack(rows * 2)).shape == (4, 6)
    assert part(lambda rows: np.stack(rows)[:, :4]).shape == (2, 4)


def test_offsets_of_blank_lines_are_padded_in_any_groups(tokeniser):
    def offsets(texts):
        return tokeniser(texts, return_offsets_mapping=True)["offset_mapping"]

    for size in (1, 2, 3):
        rows = fl.from_arrays(["", "", "a b"]).map(offsets, batch_size=size)
        assert values(rows.padded_batch(3).peek()) == [[[0, 0]] * 2] * 2 + [[[0, 1], [2, 3]]]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("value", [True, 0.5, "a"])
def test_blank_lines_take_the_dtype_of_their_batch_in_any_groups(value, size):
    rows = fl.from_arrays([0, 0, 2]).map(lambda x: [[value] * n for n in x], batch_size=size)
    assert rows.padded_batch(3).peek().tolist() == [[type(value)()] * 2] * 2 + [[value] * 2]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", [dict, transformers.BatchEncoding])
def test_a_list_of_dicts_is_a_list_of_rows(tokeniser, kind, source):
    rows = SOURCES[source]().filter(lambda row: row["text"] != "")
    rows = rows if source == "stream" else rows.materialize()
    each = rows.map(lambda rows: [kind(tokeniser(text)) for text in rows["text"]], batch_size=4)
    expected = tokeniser(list(filter(None, TEXTS)), padding=True)
    assert values(each.padded_batch(100).peek()) == dict(expected)


def test_a_collators_error_names_its_batch():
    with pytest.raises(ZeroDivisionError) as raised:
        list(fl.range(8).batch(4, collate=lambda rows: [1 / (4 - int(rows[0]))]))
    assert "the batch of row 4" in raised.value.__notes__[0]


def test_chats_and_blank_lines_come_through_in_any_groups(tmp_path):
    chats = [[{"a": 1}, {"b": [2]}], [], [{"c": "x"}]]
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"chat": c}) for c in chats))

    def columns(rows):
        return rows["chat"], [[7] * len(chat) for chat in rows["chat"]]

    for size in (1, 3):
        rows = list(fl.read_jsonl(path, types={"chat": object}).map(columns, batch_size=size))
        assert [chat for chat, _ in rows] == chats
        assert {ids.dtype.name for _, ids in rows} == {"int64"}
