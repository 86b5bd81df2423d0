"""`profile`: where a pipeline's time goes."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from time import perf_counter, process_time

from feedline._core.chainable import Chainable
from feedline._core.durations import positive_seconds
from feedline._core.length import length_text
from feedline._core.node import Node, call_of, unit_of
from feedline._ops.profile_advice import Finding, advice_for
from feedline._planner.explain import table
from feedline._planner.passes import optimised
from feedline._planner.placement import ON_RAY, is_prefetch, places, tuner_of
from feedline._runtime.metering import Meter, MeteredIteration, metered
from feedline._runtime.parallel.tuner import Spell
from feedline._runtime.run import Progress, blocks_left


@dataclass(frozen=True)
class StepProfile:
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
    findings = [_finding(node, meters[node], before.get(node), where[node]) for node in meters]
    steps = tuple(
        StepProfile(
            call_of(f.node), f.node.origin, f.elements, unit_of(f.node), f.seconds, f.workers
        )
        for f in findings
    )
    slowest = max(range(len(steps)), key=lambda i: steps[i].seconds)
    advice = advice_for(findings[slowest], findings, cpu / elapsed)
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


def _finding(node: Node, meter: Meter, before: Spell | None, place: str) -> Finding:
    # The time of a prefetch is all spent in waiting for the steps before it.
    seconds = 0.0 if is_prefetch(node) else max(meter.seconds.values(), default=0.0)
    work = Spell()
    if place != ON_RAY and (tuner := tuner_of(node)) is not None:
        work = tuner.total.since(before or Spell())
        seconds = max(seconds - work.waited, work.occupied, 0.0)
        place = str(tuner.settled)
    return Finding(node, meter.elements, seconds, place, work)
