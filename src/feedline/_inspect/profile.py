"""`profile`: where a pipeline's time goes, and what to do about it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from time import perf_counter, process_time
from typing import NamedTuple

from feedline._core.arguments import positive_seconds
from feedline._core.chainable import Chainable
from feedline._core.node import Node, call_of, unit_of, walk
from feedline._core.parallelism import AUTOTUNE
from feedline._core.passes import optimised
from feedline._core.positions import length_text
from feedline._inspect.explain import table
from feedline._runtime.executors.tuner import INLINE, PROCESSES, THREADS, CallStats, Tuner
from feedline._runtime.limits import usable_cores
from feedline._runtime.metering import Meter, MeteredIteration, metered
from feedline._runtime.placement import ON_RAY, is_prefetch, is_sender, places, tuner_of
from feedline._runtime.run import Progress, blocks_left

_CALL_OVERHEAD_SECONDS = 20e-6
_AFTER_BATCH = (
    "Its time goes into handling rows one by one: move the function after batch, where one call "
    "takes a whole batch."
)


@dataclass(frozen=True)
class StepProfile:
    """One step's line in a `Profile`."""

    step: str
    where: str
    elements: int
    unit: str
    seconds: float
    """For how much of the run it was busy. Workers that run side by side count once."""
    workers: str

    @property
    def rate(self) -> float:
        """The elements per second that it could give if no other step held it up."""
        return self.elements / self.seconds if self.seconds else math.inf


@dataclass(frozen=True, repr=False)
class Profile:
    """What `profile` returns: the time of each step, the slowest one, and what to try."""

    steps: tuple[StepProfile, ...]
    slowest: StepProfile
    advice: tuple[str, ...]
    elements: int
    seconds: float

    @property
    def rate(self) -> float:
        """The elements per second that the whole pipeline gave."""
        return self.elements / self.seconds

    def __repr__(self) -> str:
        rows = [("", "step", "where", "time", "share", "could give", "workers", "")]
        for number, step in enumerate(self.steps, 1):
            time, share = f"{1000 * step.seconds:,.1f} ms", f"{step.seconds / self.seconds:.0%}"
            rate = f"{_figure(step.rate)} {step.unit}/s" if step.seconds and step.elements else "-"
            mark = "<- slowest" if step is self.slowest else ""
            rows.append((str(number), step.step, step.where, time, share, rate, step.workers, mark))
        unit = self.steps[-1].unit
        total = f"{length_text(self.elements, unit)} in {self.seconds:.3g} s: "
        total += f"{_figure(self.rate)} {unit}/s."
        slowest = f"The slowest step is {self.slowest.step} at {self.slowest.where}."
        return "\n".join([*table(rows), total, slowest, *(f"  {line}" for line in self.advice)])


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def profile(self: Chainable, *, time_budget: float = 2.0) -> Profile:
    """Runs the pipeline for `time_budget` seconds, or one epoch if shorter, and times each step.

    Print the result: it names the slowest step and says what to try. It moves no cursor.

    >>> import time
    >>> fl.range(5).map(lambda x: time.sleep(0.01) or x).batch(2).profile().slowest.step
    'map(<lambda>)'
    """
    seconds = positive_seconds(time_budget, "time_budget", "profile")
    plan = optimised(self._plan)
    timed, meters = metered(plan)
    before = {node: replace(tuner.total) for node in meters if (tuner := tuner_of(node))}
    began, cpu = perf_counter(), process_time()
    count, elapsed = _run(timed, began + seconds)
    elapsed, cpu = elapsed - began, process_time() - cpu
    where = places(plan)
    measurements = [
        _measurement(node, meters[node], before.get(node), where[node]) for node in meters
    ]
    steps = tuple(
        StepProfile(call_of(node), node.origin, elements, unit_of(node), seconds, workers)
        for node, elements, seconds, workers, _ in measurements
    )
    slowest = max(range(len(steps)), key=lambda i: steps[i].seconds)
    advice = _advice_for(measurements[slowest], measurements, cpu / elapsed)
    return Profile(steps, steps[slowest], tuple(advice), count, elapsed)


def _run(plan: Node, deadline: float) -> tuple[int, float]:
    """How many elements came, and when the last one did."""
    count = 0
    with closing(blocks_left(plan, Progress(plan, 0), MeteredIteration())) as blocks:
        for block in blocks:
            for _ in block:
                count += 1
                if (now := perf_counter()) > deadline:
                    return count, now
    return count, perf_counter()


class _Measurement(NamedTuple):
    """What the run showed of one step."""

    node: Node
    elements: int
    seconds: float
    workers: str
    work: CallStats
    """What its workers did, if it has any."""


def _measurement(node: Node, meter: Meter, before: CallStats | None, place: str) -> _Measurement:
    # The time of a prefetch is all spent in waiting for the steps before it.
    seconds = 0.0 if is_prefetch(node) else max(meter.seconds.values(), default=0.0)
    work = CallStats()
    if place != ON_RAY and (tuner := tuner_of(node)) is not None:
        work = tuner.total.since(before or CallStats())
        seconds = max(seconds - work.waited, work.occupied, 0.0)
        place = str(tuner.settled)
    return _Measurement(node, meter.elements, seconds, place, work)


def _advice_for(
    slowest: _Measurement, measurements: list[_Measurement], busy_cores: float
) -> Iterator[str]:
    node = slowest.node
    tuner = tuner_of(node)
    if slowest.workers == ON_RAY:
        yield "It runs on Ray: add nodes to the cluster, or make it cheaper."
    elif is_sender(node):
        yield (
            "Sending and receiving set the pace: batch before on_ray, and return fewer bytes, "
            "such as uint8 rather than floats."
        )
    elif tuner is not None and tuner.settled != INLINE:
        yield from _for_workers(slowest, tuner, busy_cores)
    else:
        yield _for_one_thread(slowest, busy_cores)
    for measured in measurements:
        if measured.workers != ON_RAY:
            yield from _why_so_placed(measured.node)
    is_prefetched = any(is_prefetch(m.node) for m in measurements)
    if not is_prefetched and any(
        m.node.calls_user_code and m.workers == "calling thread" for m in measurements
    ):
        yield "End with prefetch(), so that the pipeline works while your model does."


def _for_one_thread(slowest: _Measurement, busy_cores: float) -> str:
    node = slowest.node
    is_quick = slowest.seconds < _CALL_OVERHEAD_SECONDS * slowest.elements
    mapping = node.row_mapping
    is_map = node.calls_user_code and mapping.transforms_rows
    is_sequence = node.calls_user_code and not node.inputs and node.indexed
    if is_map and is_quick and not node.batch_depth:
        return _AFTER_BATCH
    if is_sequence and is_quick:
        return "Items are fetched one by one. If they are arrays in memory, use fl.from_arrays."
    if (is_map or is_sequence) and not is_quick:
        return f"Run it in parallel: pass num_parallel_calls=fl.AUTOTUNE to {node.name}."
    if node.calls_user_code and not node.inputs:
        return (
            "A generator runs on one thread. Let it yield only names or numbers, and do the work "
            "in a map with num_parallel_calls=fl.AUTOTUNE."
        )
    if mapping.predicate is not None:
        return "Compute the mask once and use subset(mask), or filter before costly steps."
    if mapping.batch_size and any(step.calls_user_code for step in walk(node)):
        return _AFTER_BATCH
    if not node.inputs and not node.indexed:
        return "A stream is read on one thread. If the data fits on this disk, read it indexed."
    return _less_work(node, busy_cores)


def _for_workers(slowest: _Measurement, tuner: Tuner, busy_cores: float) -> Iterator[str]:
    work, (kind, count) = slowest.work, tuner.settled
    if kind == PROCESSES:
        busy_cores += work.load
    if tuner.short_of_memory:
        yield (
            f"At {tuner.row_bytes / 1e6:,.1f} MB a call, the memory budget keeps workers idle: "
            "raise FEEDLINE_IN_FLIGHT_BYTES, or return smaller results."
        )
    elif tuner.calls != AUTOTUNE and busy_cores < 0.75 * usable_cores():
        if kind == THREADS and count > 1 and 0.7 < work.load < 1.2:
            yield (
                f"Its {count} threads use one core between them, so it holds the GIL: pass "
                'num_parallel_calls=fl.AUTOTUNE, or workers="processes".'
            )
        else:
            yield "Cores are idle: pass a larger num_parallel_calls, or fl.AUTOTUNE."
    else:
        yield _less_work(slowest.node, busy_cores)


def _less_work(node: Node, busy_cores: float) -> str:
    cores = usable_cores()
    full = f"All {cores} usable cores are busy. " if busy_cores > 0.75 * cores > 1 else ""
    if any(step.row_mapping.by_epoch and step.calls_user_code for step in walk(node)):
        return f"{full}Make it cheaper, or move what is not random into a step that you cache()."
    if not node.inputs and not node.calls_user_code:
        return f"{full}The source sets the pace. Read fewer fields with select, or a faster disk."
    return f"{full}If its results are the same in every epoch, keep them with cache()."


def _why_so_placed(node: Node) -> Iterator[str]:
    tuner = tuner_of(node)
    if tuner is None or tuner.kind is not None or tuner.settled.kind == PROCESSES:
        return
    if tuner.settled == INLINE:
        reason = "a call is too quick to be worth handing over"
        yield f"{node.label} stays on the calling thread, because {reason}."
    else:
        reason = tuner.why_not_processes or "it has not been seen to be held back by the GIL"
        yield f"{node.label} stays on threads, because {reason}."
