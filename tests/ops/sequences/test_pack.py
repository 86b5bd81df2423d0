from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from tests.contract.checks import check_contract, plain, through_json, values
from tests.ops.sequences import reference

TOKENS = fl.Spec((None,), "int64")


def examples(lengths):
    ends = np.cumsum(lengths, dtype=np.int64).tolist()
    return [list(range(end - n + 1, end + 1)) for end, n in zip(ends, lengths, strict=True)]


EXAMPLES = examples([n * n % 7 + n % 3 for n in range(18)])


def ragged(rows):
    flat = np.array([token for row in rows for token in row], np.int64)
    return fl.Ragged(flat, np.cumsum([0, *map(len, rows)]))


SOURCES = {
    "ragged": lambda: fl.from_arrays(ragged(EXAMPLES)),
    "arrays": lambda: fl.from_sequence(list(ragged(EXAMPLES))),
    "generator": lambda: fl.from_generator(lambda: EXAMPLES, spec=TOKENS),
}


def listed(packs):
    return [values(pack) for pack in packs]


@pytest.mark.parametrize("window", [2, 128])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_the_contract_holds(source, window):
    whole = check_contract(lambda: source().pack(8, buffer_packs=window, padding_values=-1))
    model = reference.packed_whole(EXAMPLES, 8, window)
    assert listed(whole) == [reference.as_pack(pack, 8, -1) for pack in model]
    cut = check_contract(lambda: source().pack(4, buffer_packs=window, whole=False))
    assert listed(cut) == [reference.as_pack(p, 4) for p in reference.packed_cut(EXAMPLES, 4)]


@given(st.lists(st.integers(0, 9), max_size=80), st.integers(1, 5), st.booleans())
def test_packs_are_those_of_the_stated_rule(lengths, window, drop):
    rows = examples(lengths)
    source = fl.from_arrays(ragged(rows))
    model = reference.packed_whole(rows, 9, window)
    assert listed(source.pack(9, buffer_packs=window)) == [reference.as_pack(p, 9) for p in model]
    cut = source.pack(4, buffer_packs=window, whole=False, drop_remainder=drop)
    assert listed(cut) == [reference.as_pack(p, 4) for p in reference.packed_cut(rows, 4, drop)]


def test_the_order_and_the_state_are_pinned():
    rows = [[n] * size for n, size in enumerate([2, 4, 1, 3, 2, 5, 1, 3], 1)]
    packs = fl.from_arrays(ragged(rows)).pack(6, buffer_packs=2)
    expected = [[1, 1, 2, 2, 2, 2], [3, 4, 4, 4, 5, 5], [6, 6, 6, 6, 6, 7], [8, 8, 8, 0, 0, 0]]
    assert packs.to_numpy()["tokens"].tolist() == expected
    state = packs.state_dict()
    settings = {"pack_length": 6, "whole": True, "drop_remainder": False, "window": 2}
    assert state["steps"][-1] == {"step": "pack", **settings}
    packs.load_state_dict({**state, "position": 3, "stream": [3, 5, 1]})
    assert [pack["tokens"].tolist() for pack in packs] == expected[3:]


def test_fields_are_packed_alike():
    def example(n):
        return {"ids": np.full(n, n), "audio": np.ones((n, 2), np.float32), "weight": n / 2}

    def build():
        return fl.from_sequence([example(2), example(1)]).pack(4, padding_values={"ids": -100})

    assert listed(check_contract(build)) == [
        {
            "ids": [2, 2, 1, -100],
            "audio": [[1, 1]] * 3 + [[0, 0]],
            "weight": [1, 1, 0.5, 0],
            "segment_ids": [1, 1, 2, 0],
            "positions": [0, 1, 0, 0],
        }
    ]


def test_tuples_words_and_rows_of_one_length():
    pack = fl.from_sequence([(["a"], [1]), (["b", "c"], [2, 3])]).pack(4).peek()
    assert values(pack["tokens"]) == (["a", "b", "c", ""], [1, 2, 3, 0])
    packs = fl.from_arrays(np.arange(1, 7).reshape(3, 2)).pack(5).to_numpy()
    assert packs["tokens"].tolist() == [[1, 2, 3, 4, 0], [5, 6, 0, 0, 0]]


def test_an_empty_list_among_integers_adds_nothing():
    assert fl.from_sequence([[1], [], [], [2], []]).pack(2).peek()["tokens"].tolist() == [1, 2]


@pytest.mark.parametrize("whole", [True, False])
def test_no_pack_spans_two_passes(whole):
    packs = check_contract(
        lambda: fl.from_sequence([[1, 2], [3]]).repeat().pack(8, whole=whole), limit=5
    )
    assert [pack["tokens"].tolist() for pack in packs] == [[1, 2, 3, 0, 0, 0, 0, 0]] * 5


def test_a_later_shuffle_keeps_the_passes_apart():
    packs = fl.from_arrays(np.arange(10)[:, None]).repeat(3).pack(1).shuffle(50, seed=0)
    assert np.sort(packs.to_numpy()["tokens"].reshape(3, 10)).tolist() == [list(range(10))] * 3


def test_a_long_example_is_an_error_after_the_windows_before_it():
    rows, seen = fl.from_sequence([[1, 2], [3, 4], [5, 6, 7]]), []
    with pytest.raises(fl.DataError, match=r"(?s)3 tokens from row 2 of .*holds 2.*truncate=True"):
        seen.extend(rows.pack(2, buffer_packs=1))
    assert [pack["tokens"].tolist() for pack in seen] == [[1, 2], [3, 4]]
    assert rows.pack(2, truncate=True).to_numpy()["tokens"][-1].tolist() == [5, 6]
    assert rows.pack(2, truncate="left").to_numpy()["tokens"][-1].tolist() == [6, 7]


def test_a_late_resume_reads_about_one_window():
    read = []

    def build():
        source = fl.range(10**9).map(lambda i: read.append(i) or np.full(i % 7 + 1, i), spec=TOKENS)
        return source.pack(16, buffer_packs=8)

    first = build()
    packs = iter(first)
    assert len(list(islice(packs, 500))) == 500
    resumed = build()
    resumed.load_state_dict(through_json(first.state_dict()))
    read.clear()
    pack = next(iter(resumed))
    assert len(read) < 4 * 32
    assert plain(pack) == plain(next(packs))


def test_a_stream_that_has_become_shorter_is_noticed():
    def build(count):
        rows = fl.from_sequence(EXAMPLES, spec=TOKENS).enumerate().filter(lambda i, _: i < count)
        rows = rows.map(lambda _, row: row, spec=TOKENS)
        return rows.pack(8, buffer_packs=2), rows.bucket_by_sequence_length(len, [3], 2)

    for saved, shorter in zip(build(30), build(4), strict=True):
        assert len(list(islice(saved, 6))) == 6
        shorter.load_state_dict(saved.state_dict())
        with pytest.raises(fl.StateError, match="shorter"):
            list(shorter)


def test_an_endless_input_that_fills_no_pack_is_an_error():
    with pytest.raises(fl.PlanError, match="filled no pack in 1,000 passes"):
        fl.from_sequence([[1]]).repeat().pack(2, whole=False, drop_remainder=True).peek()
    with pytest.raises(fl.PlanError, match="1,000 empty examples in a row"):
        fl.from_arrays(ragged([[]])).repeat().pack(2).peek()


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (["text"], fl.PlanError, "Turn text into an array of tokens"),
        ([{"ids": [1], "text": "a"}], fl.PlanError, "cannot pack field 'text'"),
        ([{"positions": [1]}], fl.PlanError, "has already"),
        ([([1], [1]), ([1], [1, 2])], fl.DataError, "row 1 .* field 0 has 1 and field 1 has 2"),
        ([([1], [1]), ([], [1])], fl.DataError, "field 0 has 0 and field 1 has 1"),
        ([[1], [1.5]], fl.DataError, "int64.* in row 0 .*float64.* in row 1"),
        ([[[1]], [[1, 2]]], fl.DataError, r"int64\[None, 2\] in row 1"),
        ([[[1]], [[1]], [[1, 2]]] * 30, fl.DataError, "later one|do not go together"),
        ([{"a": [1]}, {"b": [1]}], fl.DataError, "different fields"),
    ],
)
def test_examples_that_cannot_be_packed(rows, error, message):
    with pytest.raises(error, match=message):
        list(fl.from_sequence(rows).pack(4))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda ds: ds.pack(0), "at least 1"),
        (lambda ds: ds.pack(4, buffer_packs=0), "at least 1"),
        (lambda ds: ds.pack(4, drop_remainder=True), "add whole=False"),
        (lambda ds: ds.pack(4, whole=False, truncate=True), "one of the two"),
        (lambda ds: ds.pack(4, padding_values=0.5), "cannot pad"),
        (lambda ds: ds.batch(2).pack(4), "before batch"),
    ],
)
def test_wrong_options_are_refused_where_they_are_written(step, message):
    with pytest.raises(fl.PlanError, match=message):
        step(SOURCES["ragged"]())
