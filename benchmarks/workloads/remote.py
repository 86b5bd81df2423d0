"""One shuffled pass over 256 MB on a web server that is as slow as an object store.

The server is in a process of its own, with 30 ms to the first byte and 50 MB/s a connection. Every
loader gets 32 MB to shuffle in. Building the dataset is not timed, and so neither is Feedline's one
scan of the tar shards. No loader keeps data from one pass to the next. Peak memory counts the
server, which maps the files.
"""

import io
import subprocess
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Target, Workload

FIRST_BYTE, RATE = 0.03, 50e6
FILES, ROWS_IN_A_FILE, ROW_BYTES, ROWS_IN_A_GROUP = 8, 2000, 16_000, 64
BUFFER_BYTES, BATCH, WORKERS = 32_000_000, 256, 2
ROWS_FOR_A_WORKER = BUFFER_BYTES // ROW_BYTES // WORKERS
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_servers = []
"""Each ends when its standard input is closed, and so with this process."""


def shards(suffix: str, folder: Path) -> Iterator[tuple[Path, range, list[bytes]]]:
    (folder / "served").mkdir()
    rng = np.random.default_rng(0)
    for number in range(FILES):
        ids = range(number * ROWS_IN_A_FILE, (number + 1) * ROWS_IN_A_FILE)
        yield folder / "served" / f"{number}.{suffix}", ids, [rng.bytes(ROW_BYTES) for _ in ids]


def write_parquet(folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for path, ids, contents in shards("parquet", folder):
        pq.write_table(pa.table({"cls": ids, "bin": contents}), path, ROWS_IN_A_GROUP)


def write_tar(folder: Path) -> None:
    for path, ids, contents in shards("tar", folder):
        with tarfile.open(path, "w") as archive:
            for key, content in zip(ids, contents, strict=True):
                for name, value in ((f"{key}.bin", content), (f"{key}.cls", b"%d" % key)):
                    info = tarfile.TarInfo(name)
                    info.size = len(value)
                    archive.addfile(info, io.BytesIO(value))


def served(folder: Path) -> list[str]:
    """Starts a server, and returns the URLs of the shards."""
    program = Path(__file__).parents[2] / "tests" / "storage" / "web_server.py"
    command = [sys.executable, program, folder / "served", str(FIRST_BYTE), str(RATE)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    _servers.append(server := subprocess.Popen(command, text=True, **pipes))
    address = server.stdout.readline().strip()
    return [f"{address}/{path.name}" for path in sorted((folder / "served").iterdir())]


def identify(batch: Any) -> tuple[Any, Any]:
    return np.asarray(batch["cls"]), np.array([zlib.crc32(value) for value in batch["bin"]], float)


def with_feedline(read: Callable[[list[str]], fl.Dataset], folder: Path) -> Epoch:
    batches = read(served(folder)).shuffle_chunks(BUFFER_BYTES, seed=0).batch(BATCH)
    return lambda: batches


def loader_of(rows: Any) -> Epoch:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        rows, BATCH, num_workers=WORKERS, persistent_workers=True, multiprocessing_context="fork"
    )
    return lambda: loader


def with_datasets(folder: Path) -> Epoch:
    from datasets import load_dataset

    rows = load_dataset(
        "parquet", data_files=served(folder), split="train", streaming=True, cache_dir=folder / "hf"
    )
    # By default it mixes ten shards, which shuffles better and takes 1.7 times as long.
    return loader_of(rows.shuffle(seed=0, buffer_size=ROWS_FOR_A_WORKER, max_buffer_input_shards=1))


def with_webdataset(folder: Path) -> Epoch:
    from webdataset import WebDataset

    samples = WebDataset(served(folder), shardshuffle=FILES, seed=0).shuffle(ROWS_FOR_A_WORKER)
    return loader_of(samples.map(lambda sample: {"cls": int(sample["cls"]), "bin": sample["bin"]}))


def workload(title: str, write: Any, *contenders: Contender) -> Workload:
    name = f"{title} over HTTP, 256 MB, batch {BATCH}"
    return Workload(name, list(contenders), write, rounds=3, seconds=10, identify=identify)


WORKLOADS = [
    workload(
        "Parquet",
        write_parquet,
        Contender(
            "Feedline", partial(with_feedline, fl.read_parquet), False, Target(4), goal=Target(6)
        ),
        Contender("datasets", with_datasets, environment=OFFLINE, imports=("torch", "datasets")),
    ),
    workload(
        "Tar shards",
        write_tar,
        Contender("Feedline", partial(with_feedline, fl.read_webdataset), False),
        Contender("webdataset", with_webdataset, imports=("torch", "webdataset")),
    ),
]
