"""How long `fl.check` takes to name each mistake in 1,462,161 ready-made windows."""

import statistics
import time

import numpy as np

import feedline as fl
from benchmarks.workloads.arrays import STEPS, WINDOWS, ready_made_windows


def report() -> str:
    series = np.random.default_rng(0).random((WINDOWS + 2 * STEPS - 1, 1), dtype=np.float32)
    windows = fl.from_arrays(*ready_made_windows(series))
    once, thrice = (ds.batch(500, True) for ds in (windows.shuffle(), windows.shuffle().repeat(3)))

    def split(**options: object) -> tuple[fl.Dataset, fl.Dataset]:
        train, validation = windows.split(validation=0.2, **options)
        return train.shuffle().batch(500, True), validation.batch(500)

    ways = {
        "Counts of rows on batches": lambda: (
            thrice.skip(292432).cache(),
            thrice.take(292432).cache(),
        ),
        "Batches divided after `repeat`": lambda: (
            thrice.skip(1754).cache(),
            thrice.take(1754).cache(),
        ),
        "Batches divided after `shuffle`": lambda: (once.skip(584), once.take(584)),
        "A random split": lambda: split(shuffle=True),
        "In order, with a gap": lambda: split(shuffle=False, gap=59),
    }
    lines = ["| Pipeline | Finding | Median seconds (under 2) | Slowest |", "|---|---|---|---|"]
    for name, build in ways.items():
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            found = fl.check(*build(), raise_errors=False).findings
            seconds.append(time.perf_counter() - began)
        codes = ", ".join(f"`{finding.code}`" for finding in found) or "None"
        lines.append(
            f"| {name} | {codes} | {statistics.median(seconds):.2f} | {max(seconds):.2f} |"
        )
    return "\n".join(lines)
