"""Windows over a materialized stream stop wherever its rows do not follow each other."""

import warnings

import numpy as np
import pytest

import feedline as fl


def generated():
    return fl.from_generator(lambda: range(10))


def not_four(x):
    return x != 4


AROUND_FOUR = [0, 1, 2, 5, 6, 7, 8]
STREAMS = {
    "filter": (lambda: fl.range(10).filter(not_four), AROUND_FOUR),
    "generator": (lambda: generated().filter(not_four).map(abs, 2).prefetch(), AROUND_FOUR),
    "skipped": (
        lambda: fl.range(10).map(lambda x: x + 0 // int(x - 4), on_error="skip"),
        AROUND_FOUR,
    ),
    "cached": (lambda: generated().filter(not_four).cache().filter(bool), AROUND_FOUR[1:]),
    "twice": (lambda: generated().filter(not_four).materialize().filter(bool), AROUND_FOUR[1:]),
    "joined": (lambda: fl.range(3).concatenate(fl.range(3, 6)).filter(bool), [1, 3, 4]),
    "the ends": (lambda: generated().skip(2).filter(lambda x: x < 6), [2, 3, 4]),
    "none dropped": (generated, list(range(9))),
}


@pytest.mark.parametrize(("build", "starts"), STREAMS.values(), ids=STREAMS)
def test_a_dropped_row_breaks_the_series_cold_and_warm(build, starts, tmp_path):
    for path in (None, tmp_path, tmp_path):
        with warnings.catch_warnings(action="ignore", category=fl.FeedlineWarning):
            windows = build().materialize(path).windows(2)
        assert windows.to_numpy().tolist() == [[start, start + 1] for start in starts]


@pytest.mark.parametrize(
    "stream",
    [
        generated().shuffle(4, seed=0).filter(not_four),
        fl.range(10).shuffle(seed=0).filter(not_four),
        fl.range(3).flat_map(lambda _: fl.from_arrays(np.arange(4))),
    ],
)
def test_a_stream_in_another_order_is_no_series(stream):
    with pytest.raises(fl.PlanError, match="after (shuffle|flat_map)"):
        stream.materialize().windows(2)
