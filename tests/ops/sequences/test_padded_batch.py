import numpy as np
import pytest

import feedline as fl
from tests.contract.checks import check_contract, values
from tests.ops.sequences.reference import padded

ROWS = [[1, 2, 3], [], [4], [5, 6], [7, 8, 9, 10, 11], [12], [13, 14]]
TOKENS = fl.Spec((None,), "int32")


def arrays():
    return [np.array(row, np.int32) for row in ROWS]


def ragged():
    return fl.Ragged(np.concatenate(arrays()), np.cumsum([0, *map(len, ROWS)]))


SOURCES = {
    "list": lambda: fl.from_sequence(arrays()),
    "declared": lambda: fl.from_sequence(ROWS, spec=TOKENS),
    "ragged": lambda: fl.from_arrays(ragged()),
    "map": lambda: fl.range(len(ROWS)).map(lambda i: arrays()[i]),
    "generator": lambda: fl.from_generator(arrays),
    "filter": lambda: fl.from_arrays(ragged()).filter(lambda _: True),
    "concatenate": lambda: fl.from_arrays(np.array(ROWS[:1], np.int32)).concatenate(
        fl.from_arrays(ragged()).skip(1)
    ),
}


@pytest.fixture(params=SOURCES)
def rows(request):
    return SOURCES[request.param]


def listed(dataset):
    return [values(element) for element in dataset]


def test_each_batch_is_as_wide_as_its_longest_row(rows):
    batches = check_contract(lambda: rows().padded_batch(3))
    assert listed(batches) == [padded(ROWS[i : i + 3]) for i in (0, 3, 6)]
    assert batches[0].dtype == np.int32


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("truncate", [True, "left"])
def test_side_truncation_mask_and_lengths(rows, side, truncate):
    options = {"side": side, "truncate": truncate, "mask": True, "lengths": True}
    ((tokens, mask, lengths),) = check_contract(
        lambda: rows().padded_batch(7, None, -1, width=2, **options)
    )
    kept = [row[-2:] if truncate == "left" else row[:2] for row in ROWS]
    fills = [[-1] * (2 - len(row)) for row in kept]
    assert tokens.tolist() == [
        fill + row if side == "left" else row + fill for row, fill in zip(kept, fills, strict=True)
    ]
    assert mask.tolist() == (tokens != -1).tolist()
    assert lengths.tolist() == list(map(len, kept))


def test_a_multiple_rounds_each_batch_up(rows):
    batches = check_contract(lambda: rows().padded_batch(3, pad_to_multiple_of=4))
    assert listed(batches) == [padded(ROWS[:3], 4), padded(ROWS[3:6], 8), padded(ROWS[6:], 4)]


def test_a_row_beyond_a_fixed_width_is_named_after_the_batches_before_it(rows):
    seen = []
    with pytest.raises(fl.DataError, match=r"pads the array to 4, but it is 5 long in row 4 of"):
        seen.extend(rows().padded_batch(2, [4]))
    assert listed(seen) == [padded(ROWS[:2], 4), padded(ROWS[2:4], 4)]


def test_it_stays_indexed():
    batches = fl.from_sequence(arrays()).padded_batch(2, width=5, drop_remainder=True)
    assert (len(batches), batches.element_spec) == (3, fl.Spec((2, 5), "int32"))
    assert listed(batches.subset([2, 0])) == [padded(ROWS[4:6], 5), padded(ROWS[:2], 5)]
    assert "Leaves out the last 1 of 7 rows" in batches.explain()
    check_contract(lambda: SOURCES["map"]().repeat(3).padded_batch(2).shuffle(seed=0))


def test_unbatch_keeps_the_padding():
    assert listed(fl.from_arrays(ragged()).padded_batch(7).unbatch()) == padded(ROWS)
    assert listed(fl.from_arrays(ragged()).padded_batch(7, width=6).unbatch()) == padded(ROWS, 6)


def detections():
    shapes = [(2, 3, 1), (4, 1, 0), (1, 2, 3)]
    return [
        {
            "image": np.full((height, width, 3), 9, np.uint8),
            "boxes": np.ones((boxes, 4), np.float32),
            "name": f"image {height}",
            "label": np.uint8(width),
        }
        for height, width, boxes in shapes
    ]


def test_images_and_boxes_vary_on_their_own_axes():
    options = {"padding_values": {"boxes": -1}, "mask": True, "lengths": True}
    (batch,) = check_contract(
        lambda: fl.from_sequence(detections()).padded_batch(3, pad_to_multiple_of=2, **options)
    )
    assert batch["image"].shape == (3, 4, 4, 3)
    assert batch["image_length"].tolist() == [[2, 3], [4, 1], [1, 2]]
    assert (batch["image"] == 9 * batch["image_mask"][..., None]).all()
    assert batch["image_mask"][0].tolist() == [[1, 1, 1, 0]] * 2 + [[0] * 4] * 2
    assert batch["boxes"].shape == (3, 4, 4)
    assert (batch["boxes"] == np.where(batch["boxes_mask"], 1, -1)[..., None]).all()
    assert batch["boxes_length"].tolist() == [1, 0, 3]
    assert batch["name"].tolist() == ["image 2", "image 4", "image 1"]
    assert batch["label"].tolist() == [3, 1, 2]


def test_time_may_be_the_last_axis():
    clips = [np.ones((2, n), np.float32) for n in (3, 1)]
    padded_clips, lengths = fl.from_sequence(clips).padded_batch(2, width=4, lengths=True).peek()
    assert padded_clips.sum(axis=1).tolist() == [[2, 2, 2, 0], [2, 0, 0, 0]]
    assert lengths.tolist() == [3, 1]


@pytest.mark.parametrize("lazy", [False, True])
def test_lists_of_lists(lazy):
    def build():
        nested = fl.from_arrays(
            fl.Ragged(fl.Ragged([1, 2, 3, 4, 5, 6], [0, 1, 4, 6]), [0, 2, 2, 3])
        )
        return (nested.map(lambda row: row) if lazy else nested).padded_batch(3, mask=True)

    ((batch, mask),) = check_contract(build)
    assert batch.tolist() == [[[1, 0, 0], [2, 3, 4]], [[0] * 3] * 2, [[5, 6, 0], [0] * 3]]
    assert mask.tolist() == (batch != 0).tolist()


def test_text_is_padded_with_text_of_its_kind():
    words = fl.from_sequence([(["a", "b"], [b"x"]), (["c"], [b"y", b"z"])])
    assert listed(words.padded_batch(2)) == [([["a", "b"], ["c", ""]], [[b"x", b""], [b"y", b"z"]])]
    assert listed(words.padded_batch(2, None, ("<pad>", None)))[0][0][1] == ["c", "<pad>"]
    nothing = fl.from_sequence([[]], spec=fl.Spec((None,), bytes))
    assert listed(nothing.padded_batch(1, [1])) == [[[b""]]]
    for value in (0, "text"):
        with pytest.raises(fl.PlanError, match="is not a value of"):
            list(words.padded_batch(2, None, value))


def test_a_mask_sits_beside_the_chosen_field():
    pairs = fl.from_arrays(ragged(), ragged(), np.arange(7)).padded_batch(2, mask=0)
    mask = fl.Spec((None, None), bool)
    batch = fl.Spec((None, None), "int32")
    assert pairs.element_spec == ((batch, mask), batch, fl.Spec((None,), "int64"))


def test_a_fixed_field_is_left_alone_by_a_width():
    rows = fl.from_arrays({"tokens": ragged(), "features": np.ones((7, 3))})
    batch = rows.padded_batch(7, width=6, mask=True).peek()
    shapes = {key: value.shape for key, value in batch.items()}
    assert shapes == {"tokens": (7, 6), "tokens_mask": (7, 6), "features": (7, 3)}


def test_first_rows_of_one_length_do_not_hide_that_it_varies():
    items = [np.ones(3)] * 9 + [np.ones(1), np.ones(3)]
    batches = check_contract(lambda: fl.from_sequence(items).padded_batch(2, mask=True))
    assert batches[4][1].tolist() == [[1, 1, 1], [1, 0, 0]]
    pairs = fl.from_sequence([(item, np.ones(i)) for i, item in enumerate(items)])
    with pytest.raises(fl.DataError, match=r"(?s)fixed one of 3.* is 1 in row 9 .*spec="):
        list(pairs.padded_batch(2, mask=True))
    assert len(list(pairs.padded_batch(2, ([None], None), mask=True))) == 6


def test_a_function_runs_one_batch_ahead_at_most():
    calls = []
    batches = fl.range(100).map(lambda i: calls.append(i) or np.ones(i)).padded_batch(4)
    for number, _ in enumerate(batches, 1):
        assert len(calls) == 4 * number


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", -1),
        ("int8", 200),
        ("int32", 0.5),
        ("int32", np.nan),
        ("int64", 2**63),
        ("int64", 2**70),
        ("uint64", -1),
        ("bool", 2),
        ("float16", 1e6),
        ("float32", "0"),
        ("float32", 1j),
        ("float32", [0, 0]),
        ("datetime64[D]", np.datetime64("2020-01-01T12")),
    ],
)
def test_a_value_that_does_not_fit_is_an_error(dtype, value):
    column = fl.Ragged(np.zeros(3, dtype), [0, 1, 3])
    with pytest.raises(fl.PlanError, match="cannot pad the array with"):
        fl.from_arrays(column).padded_batch(2, None, value)
    with pytest.raises(fl.PlanError, match="cannot pad the array with"):
        list(fl.from_sequence(list(column)).padded_batch(1, None, value))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float32", np.nan), ("float16", -np.inf), ("int8", -1.0), ("bool", 1), ("uint64", 2**64 - 1)],
)
def test_a_value_that_fits_is_kept(dtype, value):
    batch = fl.from_arrays(fl.Ragged(np.zeros(1, dtype), [0, 0, 1])).padded_batch(2, None, value)
    np.testing.assert_array_equal(batch.peek(), np.array([[value], [0]], dtype), strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padded_shapes": {"tokens": [None, 5]}}, "has 1 axis in each row"),
        ({"padded_shapes": {"tokens": [2.5]}}, "Give a size or None"),
        ({"padded_shapes": [5]}, "needs a dict with some of the keys"),
        ({"padding_values": {"token": 1}}, r"keys \['tokens', 'tokens_length'\]"),
        ({"mask": "token"}, "no such field"),
        ({"lengths": True}, "has already"),
        ({"truncate": True}, "nothing to truncate to"),
        ({"truncate": "end", "width": 4}, "'right' or 'left'"),
        ({"side": "pre"}, "'right' or 'left'"),
        ({"width": 6, "pad_to_multiple_of": 4}, "not a multiple"),
        ({"width": 0}, "at least 1"),
    ],
)
def test_wrong_options_are_refused_where_they_are_written(options, message):
    rows = fl.from_arrays({"tokens": ragged(), "tokens_length": np.arange(7)})
    with pytest.raises(fl.PlanError, match=message) as raised:
        rows.padded_batch(2, **options)
    assert "test_padded_batch.py" in str(raised.value)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ([], "An empty list counts as float64"),
        ([[1]], r"int64\[1, 1\] in row 3"),
        ({"a": [1]}, "different fields: row 2 .* row 3"),
    ],
)
def test_rows_that_do_not_go_together_are_named(odd, message):
    with pytest.raises(fl.DataError, match=message):
        list(fl.from_sequence([[1], [2], [3], odd]).padded_batch(2))


@pytest.mark.parametrize("options", [{"mask": True}, {"width": 8}, {"pad_to_multiple_of": 8}])
def test_text_that_was_not_tokenised_is_an_error(options):
    with pytest.raises(fl.PlanError, match="Turn text into an array of tokens"):
        fl.from_arrays(["one", "three"]).padded_batch(2, **options)
