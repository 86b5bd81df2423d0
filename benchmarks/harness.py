"""Times contenders against each other: each in its own process, in interleaved rounds."""

import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Epoch = Callable[[], Iterable[Any]]
Setup = Callable[[Path], Epoch]
"""Gets the workload's folder, and returns what is timed: a function that gives one epoch."""


@dataclass(frozen=True)
class Contender:
    name: str
    setup: Setup
    """A module-level function, or a `partial` of one: it is sent to another process."""
    is_peer: bool = True
    """Ratios are against the fastest peer."""
    floor: float | None = None
    environment: dict[str, str] = field(default_factory=dict)


def totals(batch: Any) -> list[float]:
    """The rows of a batch, and the sum of all its numbers."""
    parts = batch.values() if isinstance(batch, dict) else batch
    arrays = [np.asarray(a) for a in (parts if isinstance(batch, (dict, tuple, list)) else [batch])]
    return [len(arrays[0]), sum(float(array.sum(dtype=np.float64)) for array in arrays)]


@dataclass(frozen=True)
class Workload:
    name: str
    contenders: list[Contender]
    prepare: Callable[[Path], None] | None = None
    """Writes the files that the contenders read."""
    fingerprint: Callable[[Any], list[float]] = totals
    """A batch's rows, and other numbers whose sums over an epoch all contenders must agree on."""
    tolerance: float = 1e-6
    rounds: int = 9


@dataclass
class Result:
    contender: Contender
    rows: int
    seconds: list[float]
    first_batch: list[float]
    peak_megabytes: float = 0


def _serve(pipe: Any, contender: Contender, fingerprint: Any, folder: Path) -> None:
    epoch = contender.setup(folder)
    pipe.send(np.sum([fingerprint(batch) for batch in epoch()], axis=0))
    while pipe.recv():
        began = time.perf_counter()
        batches = iter(epoch())
        next(batches)
        first = time.perf_counter() - began
        for _ in batches:
            pass
        pipe.send((time.perf_counter() - began, first))
    pipe.send(_peak_megabytes())


def _peak_megabytes() -> float:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, ru_maxrss carries the parent's peak over into the child.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _start(contender: Contender, workload: Workload, folder: Path) -> tuple[Any, Any]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, contender, workload.fingerprint, folder))
    before = dict(os.environ)
    os.environ.update(contender.environment, FEEDLINE_CACHE_DIR=str(folder / "feedline-cache"))
    process.start()
    os.environ.clear()
    os.environ.update(before)
    theirs.close()  # So that a contender's death is an error here, not a wait.
    return process, ours


def measure(workload: Workload) -> list[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder, running, results, agreed = Path(name), [], [], None
        if workload.prepare is not None:
            workload.prepare(folder)
        try:
            for contender in workload.contenders:
                running.append(_start(contender, workload, folder))
                sums = running[-1][1].recv()
                agreed = sums if agreed is None else agreed
                if sums[0] != agreed[0] or not np.allclose(sums, agreed, rtol=workload.tolerance):
                    raise RuntimeError(f"{contender.name} gives other data: {sums}, not {agreed}")
                results.append(Result(contender, int(sums[0]), [], []))
            turns = list(zip(running, results, strict=True))
            for number in range(workload.rounds):
                for (_, pipe), result in turns[:: -1 if number % 2 else 1]:
                    pipe.send(True)
                    seconds, first = pipe.recv()
                    result.seconds.append(seconds)
                    result.first_batch.append(first)
            for (process, pipe), result in turns:
                pipe.send(False)
                result.peak_megabytes = pipe.recv()
                process.join(30)
        finally:
            for process, _ in running:
                process.kill()
    return results


def table(workload: Workload, results: list[Result]) -> str:
    """Markdown. A ratio is the median, and the range, of each round's ratio to the best peer."""
    peers = [result for result in results if result.contender.is_peer]
    best = min(peers, key=lambda result: statistics.median(result.seconds))
    lines = [
        f"| {workload.name} | Rows/s | Ratio | Range | Floor | First batch | Peak memory |",
        "|---|---|---|---|---|---|---|",
    ]
    for result in results:
        ratios = [theirs / ours for theirs, ours in zip(best.seconds, result.seconds, strict=True)]
        ratio, floor = statistics.median(ratios), result.contender.floor
        verdict = "" if floor is None else f"{floor:g}x, {'met' if ratio >= floor else 'MISSED'}"
        lines.append(
            f"| {result.contender.name} | {result.rows / statistics.median(result.seconds):,.0f} "
            f"| {ratio:.2f}x | {min(ratios):.2f} to {max(ratios):.2f} | {verdict} "
            f"| {1000 * statistics.median(result.first_batch):.1f} ms "
            f"| {result.peak_megabytes:,.0f} MB |"
        )
    return "\n".join(lines)
