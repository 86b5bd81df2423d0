"""A text file of numbers, from its path to the end of one shuffled pass, with a cold cache.

The peers are told the types.
"""

import io
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Target, Workload, numbered_by, scalable
from benchmarks.peers import by_index, from_files, ray_data, tf_data

ROWS, COLUMNS, BATCH = 100_000, 135, 100
FILE = "inputs.csv"
NAMES = [f"x{number}" for number in range(COLUMNS)]


def write(rows: int, folder: Path) -> None:
    """The first column numbers the rows. The others repeat, which saves a parser nothing."""
    block = io.BytesIO()
    np.savetxt(block, np.random.default_rng(0).standard_normal((2003, COLUMNS - 1)), "%.6f", ",")
    lines = zip(range(rows), cycle(block.getvalue().splitlines()))
    with open(folder / FILE, "wb", buffering=1 << 20) as stream:
        stream.write(",".join(NAMES).encode() + b"\n")
        stream.writelines(map(b"%d.0,%s\n".__mod__, lines))


def arrow_options(dtype: str) -> dict[str, Any]:
    import pyarrow.csv

    return {
        "convert_options": pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(NAMES, dtype)),
        # Blocks of 4 MB suit so wide a table better than the default of 1 MB.
        "read_options": pyarrow.csv.ReadOptions(block_size=4 << 20),
    }


def with_arrow(dtype: str, path: Path) -> Any:
    import pyarrow.csv

    return pyarrow.csv.read_csv(path, **arrow_options(dtype))


def with_polars(dtype: str, path: Path) -> Any:
    import polars

    return polars.read_csv(path, schema=dict.fromkeys(NAMES, getattr(polars, dtype.title())))


def with_pandas(dtype: str, path: Path) -> Any:
    import pandas

    return pandas.read_csv(path, dtype=dtype, engine="pyarrow")


def arrow_matrix(table: Any) -> Any:
    return np.concatenate([batch.to_tensor().to_numpy() for batch in table.to_batches()])


_MATRICES: dict[str, Callable[[Path], Any]] = {
    "pyarrow": lambda path: arrow_matrix(with_arrow("float32", path)),
    "Polars": lambda path: with_polars("float32", path).to_numpy(order="c"),
    "pandas": lambda path: np.ascontiguousarray(with_pandas("float32", path).to_numpy()),
    "NumPy, loadtxt": lambda path: np.loadtxt(path, np.float32, delimiter=",", skiprows=1),
}


def matrix_by_hand(library: str, folder: Path) -> Epoch:
    def epoch() -> Any:
        matrix = _MATRICES[library](folder / FILE)
        return (matrix.take(rows, 0) for rows in by_index.index_batches(len(matrix), BATCH))

    return epoch


def matrix_with_tf_data(folder: Path) -> Epoch:
    """It shuffles only within a buffer of 20 batches."""
    import tensorflow as tf

    def parse(lines: Any) -> Any:
        return tf.stack(tf.io.decode_csv(lines, [0.0] * COLUMNS, use_quote_delim=False), 1)

    lines = tf.data.TextLineDataset(str(folder / FILE), buffer_size=1 << 20).skip(1)
    blocks = lines.shuffle(20 * BATCH).batch(10 * BATCH).map(parse, tf_data.CORES)
    batches = tf_data.tuned(blocks.rebatch(BATCH))
    return lambda: batches


def matrix_with_ray(data: Any, folder: Path) -> Epoch:
    def epoch() -> Any:
        rows = data.read_csv(str(folder / FILE), **arrow_options("float32"))
        return ray_data.shuffled(rows, BATCH, arrow_matrix)

    return epoch


def workload(reader: Any, peers: list[Contender], numbered: str | None, scale: float) -> Workload:
    rows, ours = int(ROWS * scale), partial(from_files.cold, reader, FILE, BATCH)
    feedline = Contender("Feedline", ours, False, Target(1, "Polars"), goal=Target(1.5, "Polars"))
    return Workload(
        f"{reader.__name__}, {rows:,} x {COLUMNS}, batch {BATCH}",
        [feedline, *peers],
        partial(write, rows),
        tolerance=1e-4,
        seconds=10,
        identify=numbered_by(numbered),
        patience=0.5,
    )


def as_matrix() -> list[Contender]:
    return [
        ray_data.contender(matrix_with_ray),
        *(
            Contender(name, partial(matrix_by_hand, name), quick=name in ("pyarrow", "Polars"))
            for name in _MATRICES
        ),
        Contender("tf.data", matrix_with_tf_data, quick=False),
    ]


def as_columns() -> list[Contender]:
    """Ray Data and tf.data lose even more time on 135 arrays a batch than on one."""
    ways = {"pyarrow": with_arrow, "Polars": with_polars, "pandas": with_pandas}
    return [
        Contender(
            name,
            partial(from_files.by_hand, partial(read, "float64"), FILE, BATCH),
            quick=name != "pandas",
        )
        for name, read in ways.items()
    ]


WORKLOADS = [
    scalable(workload, fl.read_matrix, as_matrix(), None),
    scalable(workload, fl.read_csv, as_columns(), NAMES[0]),
]
