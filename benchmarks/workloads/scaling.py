"""Time and memory at ten times the rows: from a path, with an empty cache, through one epoch."""

import tempfile
from pathlib import Path

from benchmarks.large_files import READERS, epoch_in_new_process, write

ROWS, TEXT_BYTES = 200_000, 100
# Both sizes must take the path of data that is too large for memory.
BUDGET = 8 << 20


def report() -> str:
    lines = [
        "| Shuffled epoch, empty cache | Rows | File | Seconds | Own memory |",
        "|---|---|---|---|---|",
    ]
    for suffix in READERS:
        for rows in (ROWS, 10 * ROWS):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"data.{suffix}")
                write(path, rows, TEXT_BYTES)
                found = epoch_in_new_process(path, Path(folder, "cache"), budget=BUDGET)
                if found["distinct"] != rows:
                    raise RuntimeError(f"{path.name} gave other rows: {found}")
                lines.append(
                    f"| {suffix} | {rows:,} | {path.stat().st_size / 1e6:,.0f} MB "
                    f"| {found['seconds']:.2f} | {found['peak'] / 1e6:,.0f} MB |"
                )
    return "\n".join(lines)
