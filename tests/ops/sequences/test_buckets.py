import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline._ops.sequences.bucket_rules import best_widths
from tests.contract.checks import check_contract, plain, through_json
from tests.ops.sequences import reference

LENGTHS = [n * n % 11 + 1 for n in range(40)]


def numbered(lengths):
    """Row `i` is `i + 1`, as often as its length says."""
    values = np.repeat(np.arange(1, len(lengths) + 1), lengths)
    return fl.Ragged(values, np.cumsum([0, *lengths]))


def rows(lengths=LENGTHS):
    return fl.from_arrays(numbered(lengths))


def positions(batches):
    return [(batch[:, 0] - 1).tolist() for batch in batches]


@pytest.mark.parametrize("max_wait", [4, 7, 1000])
@pytest.mark.parametrize("kind", ["ragged", "list", "stream"])
def test_batches_leave_in_the_stated_order(kind, max_wait):
    def build():
        source = fl.from_sequence(list(numbered(LENGTHS))) if kind == "list" else rows()
        source = source.filter(lambda _: True) if kind == "stream" else source
        return source.bucket_by_sequence_length(None, [3, 6], [4, 3, 2], max_wait=max_wait)

    model = reference.bucketed(LENGTHS, [3, 6], [4, 3, 2], max_wait)
    assert positions(check_contract(build)) == [chosen for _, chosen in model]


def test_the_order_and_the_state_are_pinned():
    batches = rows([1, 5, 9, 1, 5, 1, 1, 5, 5, 1]).bucket_by_sequence_length(
        None, [3, 7], [3, 2, 2], max_wait=6
    )
    assert positions(batches) == [[1, 4], [0, 3, 5], [2], [7, 8], [6, 9]]
    state = batches.state_dict()
    assert state["steps"][-1] == {
        "step": "bucket_by_sequence_length",
        "length_of": None,
        "bucket_boundaries": [3, 7],
        "bucket_batch_sizes": [3, 2, 2],
        "max_tokens": None,
        "num_buckets": None,
        "pad_to_bucket_boundary": False,
        "pad_to_multiple_of": 1,
        "max_wait": 6,
        "drop_remainder": False,
    }
    batches.load_state_dict({**state, "position": 2, "stream": [2, 2, [6, 5], None]})
    assert positions(batches) == [[2], [7, 8], [6, 9]]


def test_chosen_widths_are_pinned():
    lengths = [n * n * 7919 % 997 // (1 + n % 5) + 1 for n in range(10_000)]
    batches = rows(lengths).bucket_by_sequence_length(None, None, 16, num_buckets=4)
    assert "are [127, 261, 495, 997]" in batches.explain()


@given(st.lists(st.integers(1, 12), min_size=1), st.integers(1, 4))
def test_chosen_widths_leave_the_least_padding(lengths, count):
    widths = best_widths(np.array(lengths), count)
    assert len(widths) <= count
    slots = sum(min(width for width in widths if width >= length) for length in lengths)
    assert slots == reference.least_slots(lengths, count)


@pytest.mark.parametrize(
    "options",
    [
        {"num_buckets": 3},
        {"num_buckets": 3, "pad_to_multiple_of": 4},
        {"num_buckets": 3, "pad_to_bucket_boundary": False},
        {"bucket_boundaries": [3]},
        {"bucket_boundaries": [], "pad_to_multiple_of": 5},
        {"bucket_boundaries": [4, 12], "pad_to_bucket_boundary": True, "bucket_batch_sizes": 4},
    ],
)
def test_no_batch_exceeds_the_budget(options):
    batches = check_contract(
        lambda: rows().shuffle(seed=0).bucket_by_sequence_length(max_tokens=24, **options)
    )
    assert max(batch.size for batch in batches) <= 24
    assert all(batch.shape[1] % options.get("pad_to_multiple_of", 1) == 0 for batch in batches)
    assert sorted(n for batch in batches for n in batch[batch > 0]) == list(
        numbered(LENGTHS).values
    )


def test_rows_longer_than_any_sampled_get_doubled_widths():
    stream = rows([2] * 5000 + [3, 7]).filter(lambda _: True)
    shapes = [batch.shape for batch in stream.bucket_by_sequence_length(max_tokens=5000)]
    assert shapes == [(2500, 2), (2500, 2), (1, 4), (1, 8)]


def test_every_epoch_has_the_same_widths():
    lengths = np.random.default_rng(0).integers(1, 300, 6000).tolist()
    batches = rows(lengths).shuffle(seed=0).bucket_by_sequence_length(max_tokens=4096)
    assert len({batch.shape[1] for _ in range(3) for batch in batches}) == 8


def test_a_length_comes_from_a_function_a_field_or_the_longest_field():
    pairs = fl.from_arrays({"a": numbered([1, 5, 1, 5]), "b": numbered([1, 1, 5, 5])})
    for measure, expected in [
        ("a", [[0, 2], [1, 3]]),
        (lambda row: np.int32(len(row["b"])), [[0, 1], [2, 3]]),
        (None, [[1, 2], [0], [3]]),
    ]:
        for source in (pairs, pairs.map(dict)):
            batches = source.bucket_by_sequence_length(measure, [3], 2)
            assert positions(batch["a"] for batch in batches) == expected


def test_a_field_is_never_cut_to_the_bucket_of_another():
    pairs = fl.from_arrays({"a": numbered([1, 5]), "b": numbered([4, 2])})
    with pytest.raises(fl.DataError, match=r"(?s)field 'b' to 1, .*row 0 .*Measure the longest"):
        list(pairs.bucket_by_sequence_length("a", None, 2, truncate=True))
    fixed = pairs.bucket_by_sequence_length(None, None, 2, {"b": [4]})
    assert [(batch["a"].shape, batch["b"].shape) for batch in fixed] == [
        ((1, 1), (1, 4)),
        ((1, 5), (1, 4)),
    ]


def test_images_go_by_their_longer_side():
    images = fl.from_sequence([np.ones((h, w, 3)) for h, w in [(1, 6), (2, 1), (5, 2)]])
    batches = images.bucket_by_sequence_length(None, None, 2, num_buckets=2)
    assert [batch.shape for batch in batches] == [(2, 6, 6, 3), (1, 2, 2, 3)]


def test_plain_text_can_be_bucketed_before_it_is_tokenised():
    words = fl.from_arrays(["a", "long", "b", "word"])
    batches = words.bucket_by_sequence_length(len, max_tokens=8)
    assert [batch.tolist() for batch in batches] == [["long", "word"], ["a", "b"]]


def test_no_padding_gives_ragged_batches():
    batches = check_contract(lambda: rows().bucket_by_sequence_length(len, [4], 3, no_padding=True))
    model = reference.bucketed(LENGTHS, [4], [3, 3])
    assert [batch.to_list() for batch in batches] == [
        [[i + 1] * LENGTHS[i] for i in chosen] for _, chosen in model
    ]


def test_a_rare_bucket_bounds_neither_the_wait_nor_the_replay():
    read = []

    def build():
        def example(i):
            read.append(i)
            return np.full(50 if i == 3 else 1, i)

        source = fl.range(10**9).map(example, spec=fl.Spec((None,), "int64"))
        return source.bucket_by_sequence_length(None, [10], 8, max_wait=200)

    first, states, batches = build(), [], []
    for batch in islice(first, 100):
        states.append(first.state_dict())
        batches.append(plain(batch))
    assert [batch[1] for batch in batches].index((1, 50)) == 25
    for at in (23, 24, 25, 90):
        resumed = build()
        resumed.load_state_dict(through_json(states[at]))
        read.clear()
        assert plain(next(iter(resumed))) == batches[at + 1]
        assert len(read) <= (200 if at < 25 else 8) + 2 * 8
    assert max(len(json.dumps(state["stream"])) for state in states) < 40


def test_rows_dropped_for_waiting_too_long_are_counted():
    source = rows([9, 1, 1, 1, 1, 1, 1, 1])
    batches = source.bucket_by_sequence_length(None, [5], 2, drop_remainder=True, max_wait=4)
    with pytest.warns(fl.FeedlineWarning, match="skipped 1 .*max_wait=4"):
        assert positions(batches) == [[1, 2], [3, 4], [5, 6]]
    assert batches.element_spec == fl.Spec((2, None), "int64")


def test_an_endless_input_that_fills_no_batch_is_an_error():
    endless = rows([1, 9]).repeat()
    batches = endless.bucket_by_sequence_length(None, [5], 2, drop_remainder=True, max_wait=2)
    with pytest.warns(fl.FeedlineWarning), pytest.raises(fl.PlanError, match="look for ever"):
        next(iter(batches))


def test_an_endless_input_resumes():
    check_contract(
        lambda: rows().shuffle(seed=1).repeat().bucket_by_sequence_length(len, [5], 4), limit=25
    )


def test_nothing_gives_nothing():
    assert list(rows().filter(lambda _: False).bucket_by_sequence_length(max_tokens=9)) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 8}, "max_tokens=8 allows 8"),
        ({"bucket_boundaries": [9], "pad_to_bucket_boundary": True}, "boundary 9 allows 8"),
    ],
)
def test_a_row_beyond_every_bucket_is_an_error_unless_cut(options, message):
    source, seen = rows([8, 9]), []
    with pytest.raises(fl.DataError, match=f"length of 9 from row 1 of .*{message}"):
        seen.extend(source.bucket_by_sequence_length(bucket_batch_sizes=1, **options))
    assert positions(seen) == [[0]]
    cut = source.bucket_by_sequence_length(bucket_batch_sizes=1, truncate=True, **options)
    assert [batch.tolist() for batch in cut] == [[[1] * 8], [[2] * 8]]


@pytest.mark.parametrize("in_map", [False, True])
def test_an_error_comes_after_the_batches_before_it(in_map):
    def fails(row):
        return 1 // (5 - int(row[0]))

    source = rows([1] * 9).map(lambda row: row + 0 * fails(row)) if in_map else rows([1] * 9)
    seen = []
    with pytest.raises(ZeroDivisionError) as raised:
        seen.extend(source.bucket_by_sequence_length(len if in_map else fails, [9], [2, 50]))
    assert positions(seen) == [[0, 1], [2, 3]]
    assert "row 4 of" in raised.value.__notes__[0]


@pytest.mark.parametrize("length", [-1, 2.0, None, (1, 2), True])
def test_a_length_must_be_a_count(length):
    with pytest.raises(fl.DataError, match="unfit value for row 0"):
        list(rows().bucket_by_sequence_length(lambda _: length, [3], 2))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((len, [3, 3], 2), {}, "that rise"),
        ((len, 8, 2), {}, "num_buckets="),
        ((len, [3], [2]), {}, "1 boundaries make 2 buckets"),
        ((len, [3], [2, 0]), {}, "at least 1"),
        ((len, [3]), {}, "how large a batch is"),
        ((len, None, [2, 2]), {}, "no bucket_boundaries"),
        (([3], [2, 2]), {}, "a function or a field"),
        (("tokens", [3], 2), {}, "no such field"),
        ((len, [3], 2), {"num_buckets": 2}, "both"),
        ((len, [30]), {"max_tokens": 8}, "fits max_tokens=8"),
        ((len, [3], 20), {"max_wait": 10}, "never fill"),
        ((len, [3], 2), {"no_padding": True, "mask": True}, "no effect"),
        ((len, [3], 2), {"truncate": True}, "nothing to truncate to"),
        ((len, [3], 2), {"padding_values": 0.5}, "cannot pad"),
    ],
)
def test_wrong_options_are_refused_where_they_are_written(arguments, options, message):
    with pytest.raises(fl.PlanError, match=message):
        rows().bucket_by_sequence_length(*arguments, **options)


def test_ranks_need_the_seed_of_a_function_that_decides_lengths():
    cropped = rows().random_map(lambda row, rng: row[: rng.integers(1, 9)])
    for step in (cropped.bucket_by_sequence_length(len, [3], 2), cropped.pack(16)):
        with pytest.raises(fl.PlanError, match="has no seed"):
            step.shard(2, 0)
