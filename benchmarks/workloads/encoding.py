"""`Encoder.fit` with dates, groups and rare categories, on a generated stream."""

import time
import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np

import feedline as fl

PIECE = 10_000


def fit(rows: int) -> float:
    """Returns how many times the rows were read."""
    rng, made = np.random.default_rng(0), 0
    words = np.array([f"item {number}" for number in range(2000)], object)

    def pieces() -> Iterator[dict[str, Any]]:
        nonlocal made
        for start in range(0, rows, PIECE):
            made, ids = made + PIECE, np.arange(start, start + PIECE)
            yield {
                "id": ids,
                "date": (ids * 60).astype("datetime64[s]"),
                "shop": ids % 1000,
                "item": words[rng.zipf(1.5, PIECE) % len(words)],
                "price": rng.random(PIECE),
                "sales": rng.random(PIECE),
            }

    new = {"ids": "id", "dates": "parts", "groups": "shop", "min_count": rows // 1000}
    spec = fl.from_generator(pieces).element_spec
    made = 0
    fl.Encoder.fit(
        fl.from_generator(pieces, spec=spec).unbatch(), target="sales", scale_target=True, **new
    )
    return made / rows


def report() -> str:
    lines = ["| Rows | Passes | Rows/s | Peak allocated |", "|---|---|---|---|"]
    for rows in (400_000, 4_000_000):
        began = time.perf_counter()
        passes = fit(rows)
        rate = rows / (time.perf_counter() - began)
        tracemalloc.start()
        fit(rows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        lines.append(
            f"| {rows:,} | {passes:.2f} | {rate // 1e4 * 1e4:,.0f} | {peak / 1e6:.0f} MB |"
        )
    return "\n".join(lines)
