"""How the time of wide or many-part jobs grows at ten times the size."""

import json
import tempfile
import time
from collections.abc import Callable
from functools import reduce
from pathlib import Path

import numpy as np

import feedline as fl

_ROWS, _ROUNDS, _MOST = 200, 3, 15

Job = Callable[[], object]


def _wide_rows(width: int) -> list[dict[str, float]]:
    values = np.random.default_rng(0).random((_ROWS, width), np.float32).tolist()
    return [{f"f{column}": value for column, value in enumerate(row)} for row in values]


def _writing_features(folder: Path, width: int) -> Job:
    rows = _wide_rows(width)
    return lambda: fl.write_tfrecord(rows, folder / "wide.tfrecord")


def _reading_columns(folder: Path, width: int) -> Job:
    (folder / "wide.jsonl").write_text("".join(json.dumps(row) + "\n" for row in _wide_rows(width)))
    return lambda: list(fl.read_jsonl(folder / "wide.jsonl").shuffle(seed=0).batch(32))


def _reading_shards(folder: Path, count: int) -> Job:
    rows = fl.from_arrays({"n": np.arange(20 * count)})
    fl.write_tfrecord(rows, folder / "part.tfrecord.gz", num_shards=count)
    return lambda: list(fl.read_tfrecord(folder).shuffle(seed=0).batch(32))


def _splitting_series(folder: Path, count: int) -> Job:
    series = np.random.default_rng(0).random((count, 500, 2))

    def job() -> object:
        parts = (fl.from_arrays(rows).windows(24, horizon=6) for rows in series)
        splits = reduce(fl.Dataset.concatenate, parts).split(validation=0.2)
        return [part.batch(32).peek() for part in splits]

    return job


_JOBS = [
    ("`write_tfrecord`, 200 rows", "features", 500, _writing_features),
    ("`read_jsonl`, 200 rows, a shuffled epoch", "columns", 500, _reading_columns),
    ("`read_tfrecord` of gzip, a shuffled epoch", "shards", 200, _reading_shards),
    ("`split` of concatenated `windows`", "series", 40, _splitting_series),
]


def _seconds(prepare: Callable[[Path, int], Job], size: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        job = prepare(Path(folder), size)
        began = time.perf_counter()
        job()
        return time.perf_counter() - began


def report() -> str:
    lines = [
        f"| Job | Size | Seconds | At ten times | Ratio (at most {_MOST}) | Range |",
        "|---|---|---|---|---|---|",
    ]
    for name, unit, size, prepare in _JOBS:
        _seconds(prepare, size)  # Imports would flatter the ratio.
        rounds = [(_seconds(prepare, size), _seconds(prepare, 10 * size)) for _ in range(_ROUNDS)]
        small, large = np.median(rounds, axis=0)
        # Rounded up, since less is better here.
        low, ratio, high = sorted(np.ceil(10 * b / a) / 10 for a, b in rounds)
        lines.append(
            f"| {name} | {size:,} {unit} | {small:.3f} | {large:.2f} | {ratio} | {low} to {high} |"
        )
    return "\n".join(lines)
