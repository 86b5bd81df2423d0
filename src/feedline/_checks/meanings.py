"""Parts that are alike in form, but whose columns or labels stand for different things."""

from feedline._checks.part import Part
from feedline._checks.report import Ledger
from feedline._core.node import walk
from feedline._ops.combining.meanings import SAME_NAMES, label_conflict
from feedline._ops.encoding.supervised import Supervised


def check_meanings(train: Part, held: Part, ledger: Ledger) -> None:
    """For parts that have been read, so that their specs can be observed."""
    if conflict := label_conflict([train.plan, held.plan]):
        # A function may number them anew.
        is_certain = not any(n.calls_user_code for part in (train, held) for n in walk(part.plan))
        message = f"The labels of train and {held.name} mean different things: {conflict}."
        ledger.add("missing-class", is_certain, message, SAME_NAMES)
    for ours, theirs in zip(_supervising(train), _supervising(held), strict=False):
        wanted, found = ours.feature_keys, theirs.feature_keys
        if wanted != found and set(wanted) == set(found):
            at = next(i for i, key in enumerate(wanted) if key != found[i])
            ledger.add(
                "shape-mismatch",
                True,
                f"The features of {held.name} are in another order: {theirs.label} puts "
                f"{found[at]!r} where train has {wanted[at]!r}.",
                "Give both parts the same features=, or encode both with one encoder.",
            )


def _supervising(part: Part) -> list[Supervised]:
    return [step for step in walk(part.readable()) if isinstance(step, Supervised)]
