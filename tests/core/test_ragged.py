import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from tests.contract.checks import check_contract, values

ROWS = [[1, 2], [], [3], [4, 5, 6], []]


def ragged(rows):
    flat = np.array([value for row in rows for value in row], np.int64)
    return fl.Ragged(flat, np.cumsum([0, *map(len, rows)]))


def test_length_and_indexing():
    rows = ragged(ROWS)
    assert (len(rows), rows.shape, rows.lengths.tolist()) == (5, (5, None), [2, 0, 1, 3, 0])
    assert [row.tolist() for row in rows] == [rows[i].tolist() for i in range(-5, 0)] == ROWS
    assert rows[[3, 0, 3]].to_list() == [ROWS[3], ROWS[0], ROWS[3]]
    assert rows[rows.lengths > 1].to_list() == [ROWS[0], ROWS[3]]
    assert rows[[]].to_list() == []
    assert pickle.loads(pickle.dumps(rows)).to_list() == ROWS
    for outside in (5, -6, [5], [True]):
        with pytest.raises(IndexError):
            rows[outside]
    with pytest.raises(TypeError, match="one index"):
        rows[0, 1]
    with pytest.raises(TypeError, match="to_padded"):
        np.asarray(rows)


@settings(max_examples=200)
@given(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=6), st.slices(8))
def test_it_slices_and_pads_as_lists_do(rows, cut):
    part, wanted = ragged(rows)[cut], rows[cut]
    width = max(map(len, wanted), default=0)
    assert part.to_list() == wanted
    assert part.to_padded(padding_value=-1).tolist() == [
        row + [-1] * (width - len(row)) for row in wanted
    ]


def test_padding():
    assert ragged(ROWS[:2]).to_padded(width=3).tolist() == [[1, 2, 0], [0, 0, 0]]
    assert fl.Ragged(["a"], [0, 1, 1]).to_padded().tolist() == [["a"], [""]]
    assert fl.Ragged([b"a\0"], [0, 1, 1]).to_padded().tolist() == [[b"a\0"], [b""]]
    assert fl.Ragged(np.ones((3, 2)), [0, 1, 3]).to_padded().shape == (2, 2, 2)
    nested = fl.Ragged(ragged(ROWS[:3]), [0, 2, 3])
    assert nested.to_padded(padding_value=9).tolist() == [[[1, 2], [9, 9]], [[3, 9], [9, 9]]]
    assert nested[1].to_list() == [[3]]
    with pytest.raises(fl.DataError, match="Row 3 has 3 values"):
        ragged(ROWS).to_padded(width=2)
    for unfit in (0.5, np.nan, "x"):
        with pytest.raises(fl.DataError, match="does not fit int64"):
            ragged(ROWS).to_padded(padding_value=unfit)


@pytest.mark.parametrize("offsets", [[], [1, 3], [0, 2], [0, 2, 1, 3], [0.0, 3.0], [[0, 3]]])
def test_wrong_offsets(offsets):
    with pytest.raises(fl.DataError, match="offsets"):
        fl.Ragged([1, 2, 3], offsets)


@pytest.mark.parametrize(
    ("steps", "wanted"),
    [
        (lambda ds: ds.batch(2), ROWS),
        (lambda ds: ds.map(lambda row: row * 2).batch(2), [[2 * v for v in r] for r in ROWS]),
        (lambda ds: ds.batch(2).map(lambda rows: rows), ROWS),
        (lambda ds: ds.batch(2).map(lambda rows: rows.lengths), [2, 0, 1, 3, 0]),
        (lambda ds: ds.batch(2).map(lambda rows: rows).unbatch().batch(3), ROWS),
        (lambda ds: ds.filter(lambda row: len(row) > 0).batch(2), [r for r in ROWS if r]),
        (lambda ds: ds.unbatch(), [1, 2, 3, 4, 5, 6]),
        (lambda ds: ds.concatenate(fl.from_arrays([[7, 8]])).batch(5), [*ROWS, [7, 8]]),
        (lambda ds: ds.take(0).batch(2), []),
    ],
)
def test_it_passes_through_operators(steps, wanted):
    check_contract(lambda: steps(fl.from_arrays(ragged(ROWS))), exact_spec=False)
    assert values(steps(fl.from_arrays(ragged(ROWS))).to_numpy()) == wanted
