"""Times contenders against each other: each in its own process, in interleaved rounds."""

import math
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.agreement import Delivery, difference, disorder, numbered_by, totals
from benchmarks.declarations import Contender, Epoch, Setup, Target, Workload, listed, scalable
from benchmarks.figures import Result, fastest, figures
from benchmarks.pages import details
from benchmarks.process import ContenderError, ContenderProcess
from feedline._runtime.limits import usable_cores

__all__ = [
    "Contender",
    "Epoch",
    "Result",
    "Setup",
    "Target",
    "Workload",
    "measure",
    "numbered_by",
    "scalable",
    "table",
    "totals",
]

# After so many rounds, a peer leaves if its best round took so many times the best peer's median.
_OUTRUN = {1: 4, 2: 2}


@dataclass
class _Entrant:
    result: Result
    process: ContenderProcess
    patience: float
    is_standard: bool = False
    delivery: Delivery | None = None
    spent: float = 0
    batches: float = 0
    """In a whole epoch."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except ContenderError as error:
            self.result.problem = str(error)
            self.process.end()

    @property
    def is_running(self) -> bool:
        return not self.process.pipe.closed

    def deliver(self, workload: Workload) -> None:
        self.delivery = self.process.check(
            workload, math.inf if self.is_standard else self.patience
        )

    def take_turn(self) -> None:
        seconds, first, cut_at = self.process.time(self.patience)
        self.spent += seconds
        if cut_at is not None and cut_at < self.batches:
            # The wait for the first batch counts once, as it would in a whole epoch.
            seconds = first + (seconds - first) * (self.batches - 1) / (cut_at - 1)
            self.result.part = min(self.result.part, cut_at / self.batches)
        self.result.seconds.append(seconds)
        if self.batches > 1:
            self.result.first_batch.append(first)


def _set_up(workload: Workload, folder: Path, stack: ExitStack) -> list[_Entrant]:
    """Side by side. Those that are not `quick` also give their untimed epoch now."""
    standard = next((each for each in workload.contenders if not each.is_limit), None)

    def enter(contender: Contender) -> _Entrant:
        may_be_cut = contender.role == "peer" and workload.identify is not None
        patience = workload.patience if may_be_cut and workload.patience else math.inf
        entrant = _Entrant(Result(contender), ContenderProcess(contender, folder), patience)
        entrant.is_standard = contender is standard
        stack.callback(entrant.process.end)
        with entrant.attempt():
            entrant.process.answer()
            if not contender.quick:
                entrant.deliver(workload)
        return entrant

    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(enter, workload.contenders))


def _complaint(workload: Workload, entrant: _Entrant, standard: _Entrant) -> str | None:
    found, agreed = entrant.delivery, standard.delivery
    if entrant.result.contender.is_limit:
        complaint = found.rows != agreed.rows and f"gives {found.rows:,} rows, not {agreed.rows:,}"
    elif workload.identify and workload.shuffled and (complaint := disorder(found)):
        return complaint
    else:
        complaint = difference(found, agreed, workload.tolerance)
    return f"{complaint} (against {standard.result.contender.name})" if complaint else None


def _check(workload: Workload, entrants: list[_Entrant]) -> None:
    """The first that delivers a sound, whole epoch is the standard. Limits come last."""
    standard = None
    for entrant in sorted(entrants, key=lambda entrant: entrant.result.contender.is_limit):
        if not entrant.is_running:
            continue
        with entrant.attempt():
            entrant.is_standard = standard is None
            if entrant.delivery is None or (entrant.is_standard and not entrant.delivery.is_whole):
                entrant.deliver(workload)
            if complaint := _complaint(workload, entrant, standard or entrant):
                raise ContenderError(complaint)
            standard, found = standard or entrant, entrant.delivery
            entrant.result.rows = standard.delivery.rows
            entrant.batches = found.batches * entrant.result.rows / found.rows


def _drop_the_outrun(entrants: list[_Entrant], factor: float) -> None:
    """A peer stays while it may be the best of all, or of those that a floor or goal names."""
    results = [entrant.result for entrant in entrants]
    groups = {()} | {
        target.against
        for result in results
        for target in (*listed(result.contender.floor), *listed(result.contender.goal))
    }
    for entrant in entrants:
        result = entrant.result
        if entrant.is_running and result.contender.role == "peer":
            leaders = [fastest(results, names) for names in groups if result.is_among(names)]
            if all(min(result.seconds) > factor * leader.median for leader in leaders):
                entrant.process.end()


def _race(workload: Workload, entrants: list[_Entrant]) -> None:
    for done in range(1, workload.rounds + 1):
        for entrant in entrants[:: 1 if done % 2 else -1]:
            if entrant.is_running:
                with entrant.attempt():
                    entrant.take_turn()
        if done in _OUTRUN:
            _drop_the_outrun(entrants, _OUTRUN[done])
        # Those that have left do not count, or they would cost the close race its rounds.
        spent = sum(entrant.spent for entrant in entrants if entrant.is_running)
        after_one_more = spent * (done + 1) / done
        if done >= workload.least_rounds and after_one_more > (workload.seconds or math.inf):
            break


def measure(workload: Workload) -> list[Result]:
    """A contender that fails, or delivers other data, has a `problem` and no figures."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if workload.prepare is not None:
            workload.prepare(folder)
        entrants = _set_up(workload, folder, stack)
        _check(workload, entrants)
        _race(workload, entrants)
    for entrant in entrants:
        entrant.result.peak_megabytes = entrant.process.peak_megabytes
    return [entrant.result for entrant in entrants]


def table(workload: Workload, results: list[Result]) -> str:
    """Markdown."""
    return details(figures(workload, results))
