"""The benchmark gives no figure to a contender that does another job."""

from functools import partial

import numpy as np
import pytest

from benchmarks.agreement import Delivery, difference, disorder, numbered_by
from benchmarks.harness import Contender, Workload, measure, table
from benchmarks.peers import on_arrays

ORDER = np.random.default_rng(0).permutation(1000)


def delivery(numbers, inputs_of=None, is_whole=True):
    x, y = on_arrays.rows(1000, 3)
    batch = x[numbers if inputs_of is None else inputs_of], y[numbers]
    found, values = numbered_by(1)(batch)
    return Delivery(len(numbers), 1, is_whole, numbers=found, values=values)


@pytest.mark.parametrize(
    ("found", "complaint"),
    [
        (delivery(ORDER[::-1]), None),
        (delivery(ORDER[:100], is_whole=False), None),
        (delivery(ORDER[:-1]), "gives other data: 999 rows, not 1,000"),
        (delivery(np.array([5, 9, 5]), is_whole=False), "gives other data: row 5 comes too often"),
        (
            delivery(np.array([7, 2]), inputs_of=[2, 7], is_whole=False),
            "gives other data: 2 rows differ, as 7 does",
        ),
    ],
)
def test_rows_are_compared_one_by_one(found, complaint):
    assert difference(found, delivery(ORDER), 1e-6) == complaint


def test_only_a_shuffle_of_single_rows_counts():
    whole_batches = np.random.default_rng(0).permutation(np.arange(1000).reshape(-1, 10)).ravel()
    strided = np.arange(1000).reshape(-1, 10).T.ravel()
    assert disorder(delivery(ORDER)) is None
    for order in (np.arange(1000), whole_batches, strided):
        assert disorder(delivery(order)).startswith("is not shuffled")


@pytest.mark.slow
def test_a_wrong_or_failing_contender_is_named_and_the_rest_are_timed():
    def over(rows, width=3):
        return partial(on_arrays.numpy_copy, partial(on_arrays.rows, rows, width), 10)

    contenders = [
        Contender("Right", over(1000)),
        Contender("Other", over(1000, width=4)),
        Contender("Broken", over(-1)),
    ]
    workload = Workload("Rows", contenders, rounds=2, identify=numbered_by(1))
    right, other, broken = results = measure(workload)
    assert (right.problem, len(right.seconds)) == (None, 2)
    assert other.seconds == broken.seconds == []
    assert "| Other | **gives other data: 1,000 rows differ" in table(workload, results)
    assert "| Broken | **failed: ValueError" in table(workload, results)
