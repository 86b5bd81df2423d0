"""What `profile` suggests."""

from collections.abc import Iterator
from dataclasses import dataclass

from feedline._core.node import Node, walk
from feedline._core.parallelism import AUTOTUNE
from feedline._planner.placement import ON_RAY, is_prefetch, is_sender, tuner_of
from feedline._runtime.cores import usable_cores
from feedline._runtime.parallel.tuner import INLINE, PROCESSES, THREADS, Spell, Tuner

_CALL_OVERHEAD_SECONDS = 20e-6
_AFTER_BATCH = (
    "Its time goes into handling rows one by one: move the function after batch, where one call "
    "takes a whole batch."
)


@dataclass(frozen=True)
class Finding:
    node: Node
    elements: int
    seconds: float
    workers: str
    work: Spell
    """What its workers did, if it has any."""


def advice_for(slowest: Finding, findings: list[Finding], busy_cores: float) -> Iterator[str]:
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
    for finding in findings:
        if finding.workers != ON_RAY:
            yield from _why_so_placed(finding.node)
    is_prefetched = any(is_prefetch(f.node) for f in findings)
    if not is_prefetched and any(
        f.node.calls_user_code and f.workers == "calling thread" for f in findings
    ):
        yield "End with prefetch(), so that the pipeline works while your model does."


def _for_one_thread(slowest: Finding, busy_cores: float) -> str:
    node = slowest.node
    is_quick = slowest.seconds < _CALL_OVERHEAD_SECONDS * slowest.elements
    if node.name in ("map", "random_map") and is_quick and not node.batch_depth:
        return _AFTER_BATCH
    if node.name == "from_sequence" and is_quick:
        return "Items are fetched one by one. If they are arrays in memory, use fl.from_arrays."
    if node.name in ("map", "random_map", "from_sequence") and not is_quick:
        return f"Run it in parallel: pass num_parallel_calls=fl.AUTOTUNE to {node.name}."
    if node.name == "from_generator":
        return (
            "A generator runs on one thread. Let it yield only names or numbers, and do the work "
            "in a map with num_parallel_calls=fl.AUTOTUNE."
        )
    if node.name == "filter":
        return "Compute the mask once and use subset(mask), or filter before costly steps."
    if node.name == "batch" and any(step.calls_user_code for step in walk(node)):
        return _AFTER_BATCH
    if not node.inputs and not node.indexed:
        return "A stream is read on one thread. If the data fits on this disk, read it indexed."
    return _less_work(node, busy_cores)


def _for_workers(slowest: Finding, tuner: Tuner, busy_cores: float) -> Iterator[str]:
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
