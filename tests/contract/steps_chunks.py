"""`shuffle_chunks`, as the start of a chain. tests/ops/chunking has the steps before it."""

from hypothesis import strategies as st

import feedline as fl
from tests.contract import seed_reference as reference
from tests.contract.model import Pipeline, source


@source
def shuffled_by_chunks(draw):
    n, each = draw(st.sampled_from([1, 5, 8, 13, 20])), draw(st.integers(1, 7))
    seed, buffer = draw(st.integers(0, 3)), 64 * 8 * each
    rows = [min(each, n - start) for start in range(0, n, each)]
    return Pipeline(
        f"range({n}).shuffle_chunks({buffer}, seed={seed})",
        lambda: fl.range(n).shuffle_chunks(buffer, seed=seed),
        lambda epoch: reference.shuffled_by_chunks(
            rows, [8 * n for n in rows], buffer, seed, epoch
        ),
        in_order=False,
        shuffles=1,
    )
