"""Parquet and JSON Lines, from the path to the end of one shuffled pass."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow.json
import pyarrow.parquet

import feedline as fl
from benchmarks.harness import Contender, Epoch, Workload

BATCH = 512


def write(name: str, rows: int, folder: Path) -> None:
    rng = np.random.default_rng(0)
    floats = {f"x{i}": rng.random(rows).round(6) for i in range(14)}
    frame = pl.DataFrame(floats | {f"n{i}": rng.integers(0, 1000, rows) for i in range(6)})
    (frame.write_parquet if name.endswith("parquet") else frame.write_ndjson)(folder / name)


def by_hand(read: Callable[[Path], Any], name: str, folder: Path) -> Epoch:
    def epoch() -> Iterator[Any]:
        table = read(folder / name)
        columns = {
            key: table[key].to_numpy()
            for key in getattr(table, "column_names", None) or table.columns
        }
        order = np.random.default_rng(0).permutation(len(table))
        for start in range(0, len(order), BATCH):
            chosen = order[start : start + BATCH]
            yield {key: column.take(chosen) for key, column in columns.items()}

    return epoch


def feedline(read: Callable[[Path], fl.Dataset], name: str, folder: Path) -> Epoch:
    return lambda: read(folder / name).shuffle(seed=0).batch(BATCH)


def workload(name: str, rows: int, arrow: Any, polars: Any, ours: Any) -> Workload:
    contenders = [
        Contender("pyarrow and NumPy", partial(by_hand, arrow, name)),
        Contender("Polars and NumPy", partial(by_hand, polars, name)),
        Contender("Feedline", partial(feedline, ours, name), False),
    ]
    title = f"{rows:,} x 20 in {name}, batch {BATCH}"
    return Workload(title, contenders, partial(write, name, rows), rounds=5)


WORKLOADS = [
    workload("rows.parquet", 500_000, pyarrow.parquet.read_table, pl.read_parquet, fl.read_parquet),
    workload("rows.jsonl", 100_000, pyarrow.json.read_json, pl.read_ndjson, fl.read_jsonl),
]
