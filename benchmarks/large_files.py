"""Large files of numbered rows, and a shuffled epoch over one in a process of its own."""

import json
import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl

READERS = {"tfrecord": fl.read_tfrecord, "csv": fl.read_csv, "parquet": fl.read_parquet}
_BLOCK_BYTES = 8 << 20


def _blocks(rows: int, text_bytes: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    size = _BLOCK_BYTES // text_bytes
    letters = rng.integers(ord("g"), ord("z"), (size, text_bytes), np.uint8)
    text = letters.view(f"S{text_bytes}")[:, 0].astype(object)
    for start in range(0, rows, size):
        ids = np.arange(start, min(start + size, rows))
        yield {"id": ids, "double": ids * 2, "text": text[: len(ids)]}


def write(path: Path, rows: int, text_bytes: int) -> None:
    """The suffix picks the format. Nothing is compressed."""
    blocks = _blocks(rows, text_bytes)
    if path.suffix == ".tfrecord":
        fl.write_tfrecord(fl.from_generator(lambda: _blocks(rows, text_bytes)).unbatch(), path)
    elif path.suffix == ".csv":
        with open(path, "wb") as stream:
            stream.write(b"id,double,text\n")
            for block in blocks:
                lines = zip(*(column.tolist() for column in block.values()), strict=True)
                stream.writelines(map(b"%d,%d,%s\n".__mod__, lines))
    else:
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pa.schema({"id": pa.int64(), "double": pa.int64(), "text": pa.binary()})
        with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
            for block in blocks:
                writer.write_table(pa.table(block, schema=schema))


def epoch_in_new_process(path: Path, cache: Path, cap: int = 0, budget: int = -1) -> dict[str, Any]:
    """`cap` is a limit on the process's data that the system enforces."""
    environment = {**os.environ, "FEEDLINE_CACHE_DIR": str(cache), "OPENBLAS_NUM_THREADS": "1"}
    environment.pop("FEEDLINE_MEMORY_BYTES", None)
    environment.update({"FEEDLINE_MEMORY_BYTES": str(budget)} if budget >= 0 else {})
    if cap:  # Arrow's allocator would reserve 128 MB at once, which count even if never used.
        environment["MIMALLOC_ARENA_RESERVE"] = "32MiB"
    command = [sys.executable, __file__, str(path), str(cap)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    if done.returncode:
        raise RuntimeError(f"The epoch ended with status {done.returncode}:\n{done.stderr}")
    return dict(json.loads(done.stdout))


def _own_memory() -> int:
    """Without the pages of mapped files, which the system takes back when it needs them."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def _epoch(path: Path) -> dict[str, Any]:
    peak = 0

    def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, _own_memory())
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    dataset = READERS[path.suffix[1:]](path)
    seen, rows, text, distance = np.zeros(len(dataset), bool), 0, 0, 0
    for batch in dataset.shuffle(seed=0).batch(256):
        ids = batch["id"]
        seen[ids[batch["double"] == ids * 2]] = True
        distance += int(abs(ids - np.arange(rows, rows + len(ids))).sum())
        rows, text = rows + len(ids), text + sum(map(len, batch["text"]))
    return {
        "seconds": time.perf_counter() - began,
        "peak": peak,
        "rows": rows,
        "distinct": int(seen.sum()),
        "text": text,
        "moved": distance / rows**2,
    }


if __name__ == "__main__":
    if limit := int(sys.argv[2]):
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    print(json.dumps(_epoch(Path(sys.argv[1]))))
