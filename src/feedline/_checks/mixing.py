"""`weak-shuffle`."""

import numpy as np

from feedline._checks.labels import class_labels
from feedline._checks.part import Part
from feedline._checks.randomness import live_steps
from feedline._checks.report import Ledger
from feedline._core.node import Node, walk
from feedline._core.structure import Array, field_name
from feedline._ops.combining.zip import Zip
from feedline._ops.row_values import codes_of
from feedline._ops.shuffle import Shuffle

_SPREADING_STEPS = ("interleave", "flat_map", "unbatch", "windows")
_UNBATCHED_RUN = 32


def check_mixing(train: Part, ledger: Ledger) -> None:
    if train.is_loaded_by_others:
        ledger.not_checked.append("weak-shuffle: plain arrays are left to the framework's shuffle.")
        return
    shuffles, ordering = train.steps(Shuffle), _last_to_order(train.plan)
    if isinstance(ordering, Shuffle):
        ledger.proved.append("weak-shuffle: all rows of train are permuted.")
        return
    size = train.scan.rows_per_step if train.is_batched else _UNBATCHED_RUN
    size = size if size >= 4 else _UNBATCHED_RUN
    classes = class_labels(train)
    for path, labels in classes.items():
        if (found := _poor_mix(codes_of(labels), size)) is not None:
            live = [step for step in shuffles if step in live_steps(train.plan)]
            cause, fix = _cause(live or shuffles, ordering)
            message = (
                f"A batch of train has {found[0]:.1f} classes of {field_name(path)}, and its "
                f"commonest makes up {found[1]:.0%}. Shuffled, it would be {found[2]:.1f} and "
                f"{found[3]:.0%}: the labels are in order, and {cause}."
            )
            return ledger.add("weak-shuffle", False, message, fix)
    if not classes:
        ledger.not_checked.append("weak-shuffle: train has no class labels to judge by.")
    else:
        line = f"weak-shuffle: the classes of {train.scan.rows:,} rows of train are well mixed."
        is_one = all(len(set(labels[:100_000].tolist())) == 1 for labels in classes.values())
        if is_one and not train.scan.is_whole:
            ledger.not_checked.append("weak-shuffle: the rows that were read are all of one class.")
        else:
            ledger.cover(train.scan.is_whole, line)


def _poor_mix(codes: Array, size: int) -> tuple[float, float, float, float] | None:
    """Compares the batches with those of a true shuffle of the same rows."""
    count = min(len(codes) // size, 2000)
    if count < 3:
        return None
    batches = codes[: len(codes) // size * size].reshape(-1, size)
    chosen = np.linspace(0, len(batches) - 1, count).astype(int)
    mixed = np.random.default_rng(0).permutation(codes)[: count * size].reshape(count, size)
    (classes, top), (ideal_classes, ideal_top) = _variety(batches[chosen]), _variety(mixed)
    noise = 4 * ideal_top.std() / count**0.5 + 1 / size
    fewer = classes.mean() < 0.7 * ideal_classes.mean() - 4 * ideal_classes.std() / count**0.5
    if fewer or top.mean() - ideal_top.mean() > max(0.3 * (1 - ideal_top.mean()), 0.02) + noise:
        return classes.mean(), top.mean(), ideal_classes.mean(), ideal_top.mean()
    return None


def _variety(batches: Array) -> tuple[Array, Array]:
    """Each batch's number of classes, and the share of its commonest."""
    counts = [np.unique(batch, return_counts=True)[1] for batch in batches]
    return np.array(list(map(len, counts))), np.array(list(map(max, counts))) / batches.shape[1]


def _last_to_order(node: Node) -> Node:
    """The last shuffle of all rows, unless a later step joins datasets or spreads elements."""
    while len(node.inputs) == 1 and node.name not in _SPREADING_STEPS:
        if isinstance(node, Shuffle) and node.indexed and not node.batch_depth:
            break
        node = node.inputs[0]
    if isinstance(node, Zip):
        return _last_to_order(node.inputs[0])
    return node


def _cause(shuffles: list[Shuffle], ordering: Node) -> tuple[str, str]:
    on_rows = [step for step in shuffles if not step.batch_depth]
    if on_rows and on_rows[-1] in walk(ordering):
        return f"no shuffle comes after {ordering.label}", f"Shuffle after {ordering.name}."
    if on_rows:
        return (
            f"the buffer of {on_rows[-1].label} is too small for them",
            "Shuffle before the step that makes a stream, or call materialize() before shuffle.",
        )
    if shuffles:
        return f"{shuffles[-1].label} only moves whole batches", "Shuffle before batch."
    return "no shuffle mixes them", "Shuffle all rows before batching."
