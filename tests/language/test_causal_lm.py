"""`as_causal_lm`."""

import numpy as np
import pytest
import torch

import feedline as fl
from tests.contract.checks import check_contract, values
from tests.language.tiny_models import examples, loss_one_by_one, tiny_model

ROWS = examples(23)
BATCHINGS = {
    "packed": lambda ds: ds.pack(32).batch(3),
    "packed with -1": lambda ds: ds.pack(32, padding_values={"input_ids": -1}).batch(3),
    "padded": lambda ds: ds.padded_batch(4),
    "padded left": lambda ds: ds.padded_batch(4, side="left", width=16).prefetch(),
    "with a mask": lambda ds: ds.padded_batch(4, padding_values={"input_ids": -100}, mask=True),
    "bucketed": lambda ds: ds.bucket_by_sequence_length(max_tokens=40, num_buckets=3),
}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_loss_is_that_of_the_examples_one_by_one(name, attention):
    model = tiny_model(name, attn_implementation=attention)
    for learn in (None, "answer"):
        expected, tokens = loss_one_by_one(model, ROWS, learn)
        for how, batched in BATCHINGS.items():
            batches = list(batched(fl.from_sequence(ROWS)).as_causal_lm(learn=learn).to_torch())
            with torch.no_grad():
                total = sum(model(**batch, num_items_in_batch=1).loss.item() for batch in batches)
            assert total == pytest.approx(expected, rel=1e-6), (how, learn)
            assert sum((batch["labels"] != -100).sum() for batch in batches) == tokens


@pytest.mark.parametrize("how", BATCHINGS)
def test_contract(how):
    rows = fl.from_sequence(ROWS[:9])
    check_contract(lambda: BATCHINGS[how](rows.shuffle(seed=0)).as_causal_lm(), exact_spec=False)


def first(rows, batched, **options):
    return values(batched(fl.from_sequence(rows)).as_causal_lm(**options).peek())


def test_packs():
    assert first([[5, 0, 7], [0, 9]], lambda ds: ds.pack(6).batch(1)) == {
        "input_ids": [[5, 0, 7, 0, 9, 0]],
        "labels": [[-100, 0, 7, -100, 9, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 0]],
        "use_cache": False,
    }


def test_rows_that_were_packed_elsewhere_keep_their_examples_apart():
    rows = [{"input_ids": [5, 1, 7, 2, 9, 0, 0], "position_ids": [0, 1, 2, 0, 1, 0, 0]}]
    assert first(rows, lambda ds: ds.batch(1)) == {
        "input_ids": [[5, 1, 7, 2, 9, 0, 0]],
        "labels": [[-100, 1, 7, -100, 9, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 0, 0]],
        "use_cache": False,
    }


def test_pack_keeps_the_borders_within_its_rows():
    rows = [{"input_ids": [4, 5, 6, 7], "position_ids": [0, 1, 0, 1]}]
    rows += [{"input_ids": [8, 9], "position_ids": [2, 3]}]
    batch = fl.from_sequence(rows).pack(7).batch(1).as_causal_lm().peek()
    assert batch["labels"].tolist() == [[-100, 5, -100, 7, -100, 9, -100]]
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 0, 1, 0]]


def test_the_mask_of_rows_that_were_padded_earlier_marks_their_padding():
    padded = fl.from_sequence(ROWS).select("input_ids").padded_batch(23, side="left", mask=True)
    stored = fl.from_arrays(padded.peek()).batch(23)
    assert values(stored.as_causal_lm().peek()) == values(padded.as_causal_lm().peek())


def test_a_batch_with_nothing_to_learn_is_reported_once():
    rows = fl.from_sequence([{"input_ids": [1] * 8, "answer": [False] * 6 + [True] * 2}] * 6)
    with pytest.warns(fl.FeedlineWarning, match="without a token to learn(?s:.*)'left'") as caught:
        list(rows.pack(4, truncate=True).batch(2).as_causal_lm(learn="answer"))
    assert len(caught) == 1
    list(rows.pack(4, truncate="left").batch(2).as_causal_lm(learn="answer"))


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize(
    "batched",
    [
        lambda ds: ds.padded_batch(7),
        lambda ds: ds.padded_batch(7, width=16),
        lambda ds: ds.pack(32).batch(4),
    ],
)
def test_rows_that_only_fill_up_a_ranks_part_have_no_labels(batched, shift):
    def learnt(batches):
        return sum((batch[1 if shift else "labels"] != -100).sum() for batch in batches)

    batches = batched(fl.from_sequence(ROWS)).as_causal_lm(shift=shift)
    parts = [batches.distribute(rank=rank, world_size=3, remainder="pad") for rank in range(3)]
    assert learnt(part.data for own in parts for part in own) == learnt(batches)


@pytest.mark.parametrize("dtype", ["uint16", "int32", "uint32", "int8"])
def test_shift_at_every_width(dtype, kernels):
    limits = np.iinfo(dtype)
    for width in range(1, 40):
        rows = np.random.default_rng(width).integers(limits.min, limits.max, (3, width), dtype)
        pair = fl.from_arrays(rows).batch(3).as_causal_lm(shift=True).peek()
        assert values(pair) == (rows[:, :-1].tolist(), rows[:, 1:].tolist())


def test_shift():
    rows = np.array([[1, 2, 3], [65535, 0, 6]], np.uint16)
    ((inputs, targets),) = check_contract(
        lambda: fl.from_arrays(rows).batch(2).as_causal_lm(shift=True)
    )
    assert (inputs.dtype, targets.dtype) == (np.int64, np.int64)
    assert (inputs.tolist(), targets.tolist()) == ([[1, 2], [65535, 0]], [[2, 3], [0, 6]])
    packed = first([[5, 0, 7], [8, 9]], lambda ds: ds.pack(6).batch(1), shift=True)
    assert packed == ([[5, 0, 7, 8, 9]], [[0, 7, -100, 9, -100]])


def test_a_tokenisers_own_padding_and_labels_are_kept_to():
    rows = [{"input_ids": [1, 1, 4, 5, 6], "attention_mask": [0, 0, 1, 1, 1]}]
    batch = first(rows, lambda ds: ds.batch(1))
    assert batch["labels"] == [[-100, -100, -100, 5, 6]]
    assert batch["position_ids"] == [[0, 0, 0, 1, 2]]
    assert batch["attention_mask"] == [[0, 0, 1, 1, 1]]
    rows = [{"input_ids": [4, 5, 6], "labels": [-100, -100, 6]}]
    assert first(rows, lambda ds: ds.pack(4).batch(1))["labels"] == [[-100, -100, 6, -100]]


def test_learn_may_be_one_flag_for_a_row_and_fields_may_be_positions():
    rows = [([1, 2, 3], True), ([4, 5], False)]
    batch = first(rows, lambda ds: ds.padded_batch(2, mask=True), field=0, learn=1)
    assert batch["labels"] == [[-100, 2, 3], [-100] * 3]


def test_truncated_rows():
    batch = first([[1, 2, 3], [4]], lambda ds: ds.padded_batch(2, width=2, truncate="left"))
    assert batch["labels"] == [[-100, 3], [-100, -100]]


@pytest.mark.parametrize("how", ["packed", "padded"])
def test_on_either_side_of_distribute(how):
    batches = BATCHINGS[how](fl.from_sequence(ROWS))
    share = {"world_size": 2, "remainder": "pad"}
    before = [values(batch) for batch in batches.as_causal_lm().distribute(rank=1, **share)]
    after = [values(batch) for batch in batches.distribute(rank=1, **share).as_causal_lm()]
    for (early, mask), (late, _) in zip(before, after, strict=True):
        assert early["input_ids"] == late["input_ids"]
        for real, one, other in zip(mask, early["labels"], late["labels"], strict=True):
            assert other == (one if real else [-100] * len(one))


RAGGED = fl.from_sequence([[1, 2], [3]], spec=fl.Spec((None,), "int64"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: RAGGED.pack(4), "needs batches of rows"),
        (lambda: RAGGED.batch(2), "Use padded_batch"),
        (lambda: RAGGED.padded_batch(2).map(lambda x: x), "straight after padded_batch"),
        (lambda: RAGGED.padded_batch(2).unbatch().batch(2), "straight after padded_batch"),
        (lambda: RAGGED.pack(4).select("tokens").batch(2), "needs the fields segment_ids"),
        (lambda: fl.from_arrays(["a"]).batch(1), "sequence of integers"),
        (lambda: fl.from_arrays([[1]], [[2]]).batch(1), "name the field"),
        (
            lambda: RAGGED.padded_batch(2).concatenate(RAGGED.padded_batch(2, side="left")),
            "different sides",
        ),
    ],
)
def test_unfit_plans(build, message):
    with pytest.raises(fl.PlanError, match=message):
        build().as_causal_lm().peek()


def test_shift_refuses_padding_on_the_left():
    with pytest.raises(fl.PlanError, match="Pad on the right"):
        RAGGED.padded_batch(2, side="left").as_causal_lm(shift=True)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"keep": [True]}, r"row 1 of .*'keep' has 1 values for 2 tokens"),
        ({"keep": [1, 2]}, "'keep' is not boolean"),
        ({"labels": [5, 0]}, "other than the tokens"),
    ],
)
def test_unfit_fields(other, message):
    good = {"input_ids": [1, 2, 3], "keep": [1, 1, 1], "labels": [1, 2, 3]}
    bad = {"input_ids": [4, 5], "keep": [1, 1], "labels": [4, 5], **other}
    bad["keep"] = list(map(int, bad["keep"]))
    with pytest.raises(fl.DataError, match=message):
        first([good, bad], lambda ds: ds.padded_batch(2), learn="keep")


def test_the_flag_of_packed_batches_does_not_hide_their_rows():
    packs = fl.from_sequence([[n, n + 1, n + 2] for n in range(14)]).pack(6).batch(3).as_causal_lm()
    whole = packs.to_numpy()
    assert values(whole["input_ids"]) == [row for b in packs for row in values(b["input_ids"])]
    assert values(whole["use_cache"]) == [False] * 7
    assert "none in 7 rows" in str(fl.check(packs))
    assert values(packs.unbatch().to_numpy()) == values(whole)
    assert len(packs.head(7)["labels"]) == 7


def test_a_single_value_of_an_indexed_batch_goes_to_each_row():
    packs = fl.from_sequence([[n, n + 1] for n in range(12)]).pack(4).to_numpy()
    batches = fl.from_arrays(packs).batch(3, drop_remainder=True).as_causal_lm()
    assert len(batches.unbatch()) == 6
    assert values(batches.unbatch().to_numpy()) == values(batches.to_numpy())


def test_the_positions_of_packs_are_not_taken_for_windows_that_leak():
    rng = np.random.default_rng(0)
    rows = fl.from_sequence([rng.integers(1, 500, n) for n in rng.integers(25, 45, 150)])
    train, held = rows.split(validation=0.15)
    packs = [part.pack(128).batch(3) for part in (train.shuffle(seed=0), held)]
    assert fl.check(*packs).findings == []
    assert fl.check(*(part.as_causal_lm() for part in packs)).findings == []
