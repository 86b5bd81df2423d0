"""Parquet and JSON Lines, from the path to the end of one shuffled pass, with a cold cache.

The table has 20 columns of numbers and one of text.
"""

import importlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Target, Workload, numbered_by, scalable
from benchmarks.peers import from_files, ray_data

ROWS, BATCH = 400_000, 512
PARQUET, JSON_LINES = "rows.parquet", "rows.jsonl"


def write(file: str, rows: int, folder: Path) -> None:
    import polars

    rng = np.random.default_rng(0)
    columns = {"id": np.arange(rows)} | {f"n{i}": rng.integers(0, 1000, rows) for i in range(5)}
    columns |= {f"x{i}": rng.random(rows).round(6) for i in range(14)}
    frame = polars.DataFrame(
        columns | {"user": [f"user {n}" for n in rng.integers(0, 10**5, rows)]}
    )
    (frame.write_parquet if file == PARQUET else frame.write_ndjson)(folder / file)


def by_hand(function: str, options: dict[str, Any], file: str, folder: Path) -> Epoch:
    module, _, name = function.rpartition(".")
    read = partial(getattr(importlib.import_module(module), name), **options)
    return from_files.by_hand(read, file, BATCH, folder)


def feedline(reader: Any, file: str, goal: float) -> Contender:
    cold = partial(from_files.cold, reader, file, BATCH)
    return Contender("Feedline", cold, False, Target(0.9, "Polars"), goal=Target(goal, "Polars"))


def identify(batch: Any) -> tuple[Any, Any]:
    """The text counts as the number in it."""
    users = np.array([int(user.removeprefix("user ")) for user in batch["user"]])
    return numbered_by("id")({**batch, "user": users})


def workload(title: str, file: str, rows: int, contenders: list[Contender]) -> Workload:
    name, prepare = f"{title}, {rows:,} x 21, batch {BATCH}", partial(write, file, rows)
    return Workload(name, contenders, prepare, seconds=3, identify=identify, patience=0.5)


def parquet(scale: float) -> Workload:
    contenders = [
        feedline(fl.read_parquet, PARQUET, goal=1.5),
        ray_data.contender(partial(from_files.with_ray, "read_parquet", PARQUET, BATCH)),
        Contender("Polars", partial(by_hand, "polars.read_parquet", {}, PARQUET)),
        Contender("pyarrow", partial(by_hand, "pyarrow.parquet.read_table", {}, PARQUET)),
        Contender("pandas", partial(by_hand, "pandas.read_parquet", {}, PARQUET), quick=False),
        Contender("Grain", with_grain, quick=False),
    ]
    return workload("Parquet", PARQUET, int(ROWS * scale), contenders)


def with_grain(folder: Path) -> Epoch:
    from grain.experimental import ParquetIterDataset, WindowShuffleIterDataset

    rows = ParquetIterDataset(str(folder / PARQUET))
    batches = WindowShuffleIterDataset(rows, window_size=4 * BATCH, seed=0).batch(BATCH)
    return lambda: batches


def json_lines(scale: float) -> Workload:
    with_arrow = {"lines": True, "engine": "pyarrow"}
    contenders = [
        feedline(fl.read_jsonl, JSON_LINES, goal=1.2),
        ray_data.contender(partial(from_files.with_ray, "read_json", JSON_LINES, BATCH)),
        Contender("Polars", partial(by_hand, "polars.read_ndjson", {}, JSON_LINES)),
        Contender("pyarrow", partial(by_hand, "pyarrow.json.read_json", {}, JSON_LINES)),
        Contender(
            "pandas", partial(by_hand, "pandas.read_json", with_arrow, JSON_LINES), quick=False
        ),
    ]
    return workload("JSON Lines", JSON_LINES, int(ROWS * scale), contenders)


WORKLOADS = [scalable(parquet), scalable(json_lines)]
