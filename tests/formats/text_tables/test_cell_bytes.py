"""What is told from the bytes of Arrow text is what Python tells from its cells."""

import re

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from feedline._formats.text_tables import conversion

SIGNS = "0017-+.xeNA? \u00a0\u2013"
CELL = st.text(SIGNS, max_size=4) | st.integers(-20, 20).map(str) | st.sampled_from(["NA", "0x1F"])


@st.composite
def columns(draw, cell=CELL):
    """With cells before and after it in its buffers."""
    before, cells, after = (draw(st.lists(cell, max_size=size)) for size in (9, 12, 2))
    return pa.array([*before, *cells, *after], pa.string()).slice(len(before), len(cells))


@given(columns(CELL | st.none()), st.lists(CELL, max_size=4))
def test_marks_are_found_and_blanked(column, marks):
    cells, found = column.to_pylist(), conversion.among(column, marks)
    assert found.tolist() == [cell in marks for cell in cells]
    blanked = conversion.blanked(column, found)
    blanked.validate(full=True)
    assert blanked.to_pylist() == [None if cell in marks else cell for cell in cells]
    assert conversion.trimmed(column).to_pylist() == [cell and cell.strip() for cell in cells]


@given(columns(st.from_regex(r"[-+]?(0x)?[017]{1,3}", fullmatch=True)) | columns())
def test_codes_are_no_plain_integers(column):
    cells, values = column.to_pylist(), conversion.plain_integers(column)
    if all(re.fullmatch("-?(0|[1-9][0-9]*)", cell) for cell in cells):
        assert values.tolist() == list(map(int, cells))
    else:
        assert values is None
    codes = [bool(re.fullmatch("[-+]?0[0-9]+", cell)) for cell in cells]
    assert np.array_equal(conversion.Numbers(column, ".").codes, codes)
