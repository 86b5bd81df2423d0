"""`join` of many rows to a lookup table, from building the step to the end of one pass."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Target, Workload, numbered_by, scalable

ROWS, KEYS, BATCH = 4_000_000, 100_000, 4096
Columns = dict[str, Any]


def tables(rows: int) -> tuple[Columns, Columns]:
    """The keys are scattered over a wide range, as real ids are."""
    rng = np.random.default_rng(0)
    keys = rng.choice(10**9, KEYS, replace=False)
    sales = {"id": np.arange(rows), "item": rng.choice(keys, rows), "units": rng.random(rows)}
    items = {"item": keys, "price": rng.random(KEYS), "weight": rng.random(KEYS)}
    return sales, items | {"aisle": rng.integers(0, 100, KEYS)}


def in_batches(columns: Columns, rows: int) -> Any:
    for start in range(0, rows, BATCH):
        yield {name: column[start : start + BATCH] for name, column in columns.items()}


def with_feedline(rows: int, _: Path) -> Epoch:
    sales, items = map(fl.from_arrays, tables(rows))
    return lambda: sales.join(items, on="item").batch(BATCH)


def with_polars(rows: int, _: Path) -> Epoch:
    import polars

    sales, items = map(polars.DataFrame, tables(rows))

    def epoch() -> Any:
        both = sales.join(items, on="item", how="left", maintain_order="left")
        return in_batches({column.name: column.to_numpy() for column in both}, rows)

    return epoch


def with_pandas(rows: int, _: Path) -> Epoch:
    import pandas

    sales, items = map(pandas.DataFrame, tables(rows))

    def epoch() -> Any:
        both = sales.merge(items, on="item", how="left")
        return in_batches({name: both[name].to_numpy() for name in both}, rows)

    return epoch


def lookup(scale: float) -> Workload:
    rows = int(ROWS * scale)
    contenders = [
        Contender("Feedline", partial(with_feedline, rows), False, Target(0.8, "Polars")),
        Contender("Polars", partial(with_polars, rows)),
        Contender("pandas", partial(with_pandas, rows)),
    ]
    name = f"Join, {rows:,} rows to {KEYS:,}, batch {BATCH}"
    return Workload(name, contenders, seconds=3, identify=numbered_by("id"), shuffled=False)


WORKLOADS = [scalable(lookup)]
