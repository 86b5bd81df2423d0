"""`shuffle_chunks`: its memory as the data grows, and its planning for a million chunks."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import feedline as fl
from benchmarks.workloads import remote

# A trainer that is slower than the network lets the buffer fill. The peak is the kernel's own.
_MEASURE = """
import sys, time, psutil, feedline as fl
def peak():
    return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
batches = fl.read_parquet(sys.argv[2:]).shuffle_chunks(int(sys.argv[1]), seed=0).batch(256)
before = psutil.Process().memory_info().rss
for _ in batches:
    time.sleep(0.01)
print(peak() - before)
"""
_MEMORY_CASES = [(1, 32_000_000), (10, 32_000_000), (10, 512_000_000)]
_ROW_BYTES, _RANKS, _ROWS_FOR_A_RANK = 1 << 16, 1000, 32


def _memory(folder: Path) -> list[str]:
    remote.write_parquet(folder)
    for path in sorted((folder / "served").iterdir()):
        for copy in range(1, 10):
            path.with_name(f"copy{copy}-{path.name}").hardlink_to(path)
    urls = remote.served(folder)
    lines = ["| Parquet over HTTP | Buffer | Peak memory of an epoch |", "|---|---|---|"]
    for times, buffer in _MEMORY_CASES:
        command = [sys.executable, "-c", _MEASURE, str(buffer), *urls[: times * remote.FILES]]
        peak = int(subprocess.check_output(command))
        lines.append(f"| {256 * times:,} MB | {buffer // 10**6} MB | {peak / 1e6:.0f} MB |")
    return lines


def _planning(name: str, rows: fl.Dataset) -> str:
    began = time.perf_counter()
    shuffled = rows.shuffle_chunks(8 << 30, seed=0)
    share = shuffled.batch(_RANKS * _ROWS_FOR_A_RANK, True).distribute(rank=7, world_size=_RANKS)
    built = time.perf_counter()
    share.peek()
    return f"| {name} | {built - began:.2f} s | {time.perf_counter() - built:.2f} s |"


def planning() -> list[str]:
    """Every row is the same zeros, so that 8 TiB take no room. A chunk has 128 rows."""
    zeros = np.broadcast_to(np.zeros(_ROW_BYTES, np.uint8), (128_000_000, _ROW_BYTES))
    rows = fl.from_arrays(zeros)
    return [
        "| A million chunks of 8 MiB, one rank of 1,000 | Building | Order and first batch |",
        "|---|---|---|",
        _planning("All rows", rows),
        _planning("A part of a split in order", rows.split(test=0.1, shuffle=False).train),
    ]


def report() -> str:
    with tempfile.TemporaryDirectory() as folder:
        return "\n".join([*_memory(Path(folder)), "", *planning()])
