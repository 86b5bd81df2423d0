"""`describe`, and `Encoder.fit` with dates, groups and rare categories, on a generated stream."""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np

import feedline as fl

PIECE = 10_000


def passes_of(call: Callable[[fl.Dataset, int], object], rows: int) -> float:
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

    spec = fl.from_generator(pieces).element_spec
    made = 0
    call(fl.from_generator(pieces, spec=spec).unbatch(), rows)
    return made / rows


def fit(data: fl.Dataset, rows: int) -> None:
    new = {"ids": "id", "dates": "parts", "groups": "shop", "min_count": rows // 1000}
    fl.Encoder.fit(data, target="sales", scale_target=True, **new)


CALLS = {"describe": lambda data, _: data.describe(), "Encoder.fit": fit}


def report() -> str:
    lines = ["| Call | Rows | Passes | Rows/s | Peak allocated |", "|---|---|---|---|---|"]
    for (name, call), rows in product(CALLS.items(), (100_000, 1_000_000)):
        began = time.perf_counter()
        passes = passes_of(call, rows)
        rate = rows / (time.perf_counter() - began) // 1e4 * 1e4
        tracemalloc.start()
        passes_of(call, rows)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        lines.append(f"| `{name}` | {rows:,} | {passes:.2f} | {rate:,.0f} | {peak / 1e6:.0f} MB |")
    return "\n".join(lines)
