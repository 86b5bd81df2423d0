"""A text file of numbers, from its path to the end of one shuffled pass."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Workload

ROWS, COLUMNS, BATCH = 100_000, 135, 100
FILE = "inputs.csv"
NAMES = [f"x{number}" for number in range(COLUMNS)]


def write(folder: Path) -> None:
    import polars

    values = np.random.default_rng(0).standard_normal((ROWS, COLUMNS))
    polars.DataFrame(values, NAMES).write_csv(folder / FILE, float_precision=6)


def arrow_table(path: Path, dtype: str) -> Any:
    import pyarrow.csv

    types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(NAMES, dtype))
    # Blocks of 4 MB suit so wide a table better than the default of 1 MB.
    blocks = pyarrow.csv.ReadOptions(block_size=4 << 20)
    return pyarrow.csv.read_csv(path, blocks, convert_options=types)


def polars_frame(path: Path, dtype: str) -> Any:
    import polars

    kind = polars.Float32 if dtype == "float32" else polars.Float64
    return polars.read_csv(path, schema=dict.fromkeys(NAMES, kind))


def arrow_matrix(path: Path) -> Any:
    batches = arrow_table(path, "float32").to_batches()
    return np.concatenate([batch.to_tensor().to_numpy() for batch in batches])


def polars_matrix(path: Path) -> Any:
    return polars_frame(path, "float32").to_numpy(order="c")


def arrow_columns(path: Path) -> dict[str, Any]:
    table = arrow_table(path, "float64")
    return {name: table[name].to_numpy() for name in NAMES}


def polars_columns(path: Path) -> dict[str, Any]:
    frame = polars_frame(path, "float64")
    return {name: frame[name].to_numpy() for name in NAMES}


def peer(read: Callable[[Path], Any], folder: Path) -> Epoch:
    def epoch() -> Iterator[Any]:
        data, order = read(folder / FILE), np.random.default_rng(0).permutation(ROWS)
        starts = range(0, ROWS, BATCH)
        if isinstance(data, dict):
            # One take for each column is far quicker than one for each column of each batch.
            data = {name: column.take(order) for name, column in data.items()}
            return ({name: c[at : at + BATCH] for name, c in data.items()} for at in starts)
        return (data.take(order[at : at + BATCH], 0) for at in starts)

    return epoch


def ours(read: Callable[[Path], fl.Dataset], folder: Path) -> Epoch:
    def epoch() -> fl.Dataset:
        shutil.rmtree(os.environ["FEEDLINE_CACHE_DIR"], ignore_errors=True)
        return read(folder / FILE).shuffle(seed=0).batch(BATCH)

    return epoch


def workload(reader: Any, with_arrow: Any, with_polars: Any, floor: float | None) -> Workload:
    contenders = [
        Contender("pyarrow.csv, told the types", partial(peer, with_arrow)),
        # The floor is set against pyarrow, so Polars is shown beside it and is no base of ratios.
        Contender("Polars, told the types", partial(peer, with_polars), False),
        Contender("Feedline", partial(ours, reader), False, floor),
    ]
    name = f"{reader.__name__}, {ROWS:,} x {COLUMNS} text, batch {BATCH}"
    return Workload(name, contenders, write, tolerance=1e-4, rounds=7)


WORKLOADS = [
    workload(fl.read_matrix, arrow_matrix, polars_matrix, 0.9),
    workload(fl.read_csv, arrow_columns, polars_columns, 0.9),
]
