"""A field step that has nothing to do with images gets all that they have."""

import numpy as np
import pytest

import feedline as fl
from feedline._core.values import UnfitValue
from feedline._ops.field_step import FieldStep, SkipsUnfitRows
from feedline._ops.named_fields import NamedFields


class Trim(FieldStep):
    """Its results differ in length, though its inputs do not."""

    name = "trim"

    def row_specs(self, specs):
        return [fl.Spec((None,), spec.dtype) for spec in specs]

    def compute(self, values, rng):
        for position, value in enumerate(values):
            if not value.any():
                raise UnfitValue("is silent.", field=(position,))
        return [np.trim_zeros(value) for value in values]


class TrimOrSkip(SkipsUnfitRows, Trim):
    pass


def trimmed(rows, step=Trim):
    return rows._then(step(rows._plan, NamedFields((("left",), ("right",)))).checked())


def sounds(right):
    return fl.from_arrays({"left": np.ones((3, 3), int), "right": np.array(right), "n": [0, 1, 2]})


BEFORE = {
    "indexed": lambda rows: rows,
    "function": lambda rows: rows.map(dict),
    "stream": lambda rows: rows.filter(bool),
}


@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
def test_results_keep_their_own_shapes(before):
    rows = trimmed(before(sounds([[1, 2, 3], [0, 4, 0], [5, 6, 0]])))
    assert [row["right"].tolist() for row in rows] == [[1, 2, 3], [4], [5, 6]]
    assert rows.element_spec["right"] == fl.Spec((None,), int)


@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
def test_a_refused_row_is_an_error_in_its_turn(before):
    rows = iter(trimmed(before(sounds([[1, 2, 3], [0, 0, 0], [5, 6, 0]]))))
    assert next(rows)["n"] == 0
    with pytest.raises(
        fl.DataError, match=r"trim\('left'\) at .*'right' of row 1 of .* is silent\."
    ):
        next(rows)


def test_refused_rows_can_be_skipped():
    rows = trimmed(sounds([[1, 2, 3], [0, 0, 0], [5, 6, 0]]), TrimOrSkip)
    with pytest.warns(fl.FeedlineWarning, match="is silent"):
        assert [row["n"] for row in rows] == [0, 2]
    assert rows.skipped == 1
