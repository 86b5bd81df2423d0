"""The quick ways for a function's results keep the promises of the slow ones."""

import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._core import stacking
from feedline._core.randomness import generator_for
from feedline._core.structure import leaves
from feedline._kernels import backend
from feedline._kernels.hashing import combine


@pytest.fixture(params=["native", "twin"], autouse=True)
def kernels(request, monkeypatch):
    if request.param == "twin":
        monkeypatch.setattr(backend, "native", None)


def reusing(wrap):
    buffer = np.zeros(3)
    return lambda x: buffer.fill(x) or wrap(buffer)


def keeping_the_container():
    row = {"a": np.zeros(3)}
    return lambda x: row["a"].fill(x) or row


def keeping_weakly():
    cache = weakref.WeakValueDictionary()

    def hold(x):
        buffer = cache.setdefault("buffer", np.zeros(3))
        buffer.fill(x)
        return buffer

    return hold


def twice(x):
    array = np.full(3, x)
    return array, array, array[:]


def frozen(x):
    array = np.full(3, x)
    array.flags.writeable = False
    return array


SHARING = {
    "one buffer": lambda: reusing(lambda buffer: buffer),
    "a view of it": lambda: reusing(lambda buffer: buffer[:]),
    "its memory": lambda: reusing(lambda buffer: np.frombuffer(buffer.data)),
    "nested": lambda: reusing(lambda buffer: (buffer + 0, {"a": (buffer,)})),
    "one dict": keeping_the_container,
    "a weak cache": keeping_weakly,
    "one array in three fields": lambda: twice,
    "read-only": lambda: frozen,
    "by column": lambda: lambda x: np.full((3, 2), x, order="F"),
    "big-endian": lambda: lambda x: np.full(3, x, ">i4"),
}


@pytest.mark.parametrize("case", SHARING)
def test_every_result_is_the_callers_own(case):
    rows = [leaves(row) for row in fl.range(4).map(SHARING[case]())]
    for number, arrays in enumerate(rows):
        for array in arrays:
            assert (array == number).all()
            assert array.flags.c_contiguous
            assert array.dtype.isnative
            array[:] = -1


def test_a_result_that_nobody_else_holds_is_not_copied():
    places = []

    def fresh(_):
        array = np.zeros(1000)
        places.append(array.ctypes.data)
        return 0, {"a": array}

    given_places = [row[1]["a"].ctypes.data for row in list(fl.range(3).map(fresh))]
    assert (given_places[-1] == places[-1]) is fl.has_native()


@pytest.mark.parametrize("value", [None, (), {}, (1, ()), 2**70, (x for x in "ab")])
def test_an_unfit_result_is_an_error_in_its_place(value):
    seen = []
    with pytest.raises(fl.DataError, match="unfit value for row 2 of"):
        seen.extend(fl.range(5).map(lambda x: value if x == 2 else x))
    assert seen == [0, 1]


LEAVES = [
    *(np.dtype(code).type(3) for code in "?bilqLefdgD"),
    *(np.full(2, 3, code) for code in "?ilqfdD"),
    *(np.arange(4.0)[::2], np.ones(1), np.ones((2, 1)), np.ones(0), np.ones(2, "M8[s]")),
    *(np.ones(2, "M8[D]"), np.datetime64(1, "s"), np.datetime64(1, "D"), np.ones(2, object)),
    *("text", b"bytes", None),
]
LEAF = st.sampled_from(LEAVES)
ROW = LEAF | st.tuples(LEAF, LEAF) | st.dictionaries(st.sampled_from("ab"), LEAF, min_size=1)


def test_stacking_gives_what_the_general_way_does(monkeypatch):
    def outcome(rows):
        try:
            return repr(stacking.stack(rows, frozenset(), "batch"))
        except fl.DataError as error:
            return str(error)

    def check(rows):
        with monkeypatch.context() as general:
            general.setattr(stacking, "stack_alike", lambda _: None)
            expected = outcome(rows)
        assert outcome(rows) == expected

    for first in LEAVES:
        for other in LEAVES:
            check([first, first, other])
    nested = given(st.builds(lambda a, b, same: [a, a if same else b], ROW, ROW, st.booleans()))
    settings(max_examples=150)(nested(check))()


def test_a_generator_is_seeded_with_the_words_of_its_key():
    seed = generator_for(2**63 + 5).bit_generator.seed_seq
    for count in (2, 4, 7):
        words = [combine(2**63 + 5, word) for word in range(count)]
        assert seed.generate_state(count, np.uint64).tolist() == words
