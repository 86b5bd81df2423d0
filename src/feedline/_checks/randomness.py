"""`frozen-randomness` and `random-evaluation`."""

from contextlib import suppress

from feedline._checks.clock import OutOfTime
from feedline._checks.part import Part
from feedline._checks.report import Ledger
from feedline._core.bases import RowByRow
from feedline._core.digest import digest
from feedline._core.node import Node, walk
from feedline._core.seeds import Purpose
from feedline._formats.generator import Generated
from feedline._formats.sequence import Sequence
from feedline._ops.caching.cache import Cache
from feedline._ops.repeat import Repeat
from feedline._ops.shuffle import Shuffle
from feedline._ops.slicing import Shard, Skip, Take
from feedline._runtime.looking import first_elements


def live_steps(node: Node) -> list[Node]:
    """The steps that run again in each epoch: all but those behind a cache."""
    if isinstance(node, Cache):
        return []
    return [*(step for source in node.inputs for step in live_steps(source)), node]


def check_frozen(train: Part, epochs: int | None, ledger: Ledger) -> None:
    if epochs == 1 and not train.steps(Repeat):
        return
    live = live_steps(train.plan)
    reshuffles = any(isinstance(step, Shuffle) and step.row_mapping.by_epoch for step in live)
    # A fixed order that is then cut is a way to split.
    is_cut = {n for cut in train.steps((Take, Skip, Shard)) for n in walk(cut.input)}
    for cache in train.steps(Cache):
        for step in walk(cache.input):
            is_shuffle = isinstance(step, Shuffle) and step.row_mapping.by_epoch
            if step.purpose is Purpose.DRAWS or (is_shuffle and not reshuffles):
                return _report_cached(cache, step, ledger)
        if (function := _hidden_randomness(train, cache.input)) is not None:
            return _report_cached(cache, function, ledger)
    for step in train.steps(Shuffle):
        if not (step.row_mapping.by_epoch or reshuffles or step in is_cut):
            return ledger.add(
                "frozen-randomness",
                False,
                f"{step.label} gives train the same batches in every epoch.",
                "Leave out reshuffle_each_iteration=False.",
            )
    for step in walk(train.plan):
        if isinstance(step, Generated) or step.name in ("interleave", "flat_map"):
            return ledger.not_checked.append(f"frozen-randomness: the steps within {step.label}.")
    ledger.proved.append("frozen-randomness: no random step of train repeats in every epoch.")


def _report_cached(cache: Node, step: Node, ledger: Ledger) -> None:
    what = "order" if isinstance(step, Shuffle) else "draws"
    ledger.add(
        "frozen-randomness",
        False,
        f"{cache.label} keeps the first epoch of {step.label}, so every epoch of train has the "
        f"same {what}.",
        f"Move {step.name} after {cache.name}.",
    )


def check_evaluation(held: Part, ledger: Ledger) -> None:
    step = next(iter(held.random_functions), None) or _hidden_randomness(held, held.plan)
    if step is None:
        ledger.sampled.append(f"random-evaluation: no random step was seen in {held.name}.")
        return
    ledger.add(
        "random-evaluation",
        False,
        f"{held.name} goes through {step.label}, which is random, so its score is not that of "
        "the real data.",
        "Augment train alone, after the split.",
    )


def _hidden_randomness(part: Part, plan: Node) -> Node | None:
    """The first function that answers differently when asked twice, as with `np.random`."""
    for step in walk(plan) if part.unreadable is None and part.scan.first is not None else ():
        if not step.calls_user_code:
            continue
        if not isinstance(step, (RowByRow, Sequence)):
            return None  # A generator may rightly give new data each time.
        with suppress(OutOfTime):
            count = 2 if step.batch_depth else 12
            one, two = (digest(*first_elements(part.readable(step), count)) for _ in range(2))
            if one != two:
                return step
    return None
