"""How the ranks share a batch that comes from `shuffle_chunks`: each takes whole slots."""

import numpy as np

from feedline._core.node import Node
from feedline._core.origin import warn
from feedline._core.positions import Positions, length_text
from feedline._core.structure import Array
from feedline._ops.chunking.shuffle_chunks import ShuffleChunks, chunk_shuffles
from feedline._ops.combining.tracing import trace_positions

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_MOST_BYTES_CHECKED = 1 << 30


def warn_of_few_slots(shuffle: ShuffleChunks, ranks: int, step: str) -> None:
    """Unless the data has too few chunks for a larger buffer to help."""
    slot_plan = shuffle.layout.slot_plan
    count, enough = slot_plan.slots.count, 8 * ranks * slot_plan.chunk_bytes
    if count < ranks <= len(slot_plan.chunks.sizes):
        warn(
            f"{step} has {ranks:,} ranks, and the buffer of {shuffle.label} holds "
            f"{length_text(count, 'chunks')}, so several ranks fetch each chunk.\n"
            f"  The buffer is the whole job's: try buffer_bytes={enough:_}."
        )


def too_much_for_one_rank(plan: Node) -> str | None:
    """Why a rank cannot read the global batches to check them, if it cannot."""
    is_shared = plan.world is not None and plan.world.size > 1
    for shuffle in chunk_shuffles(plan) if is_shared else ():
        if shuffle.layout.slot_plan.held_bytes > _MOST_BYTES_CHECKED:
            return (
                f"each rank would need the whole job's buffer of {shuffle.label}. Check it in one "
                "process, with a smaller buffer"
            )
    return None


def slot_fractions(plan: Node, at: Positions) -> Array:
    """For each row, where its slot lies among all, from 0 to 1. Any run of rows covers that evenly.

    Sorted by this and cut into equal parts, every batch gives a rank nearly the same slots.
    """
    fractions = np.arange(len(at)) * _GOLDEN_RATIO % 1  # For rows that come from no slot.
    for step, places, rows, _ in trace_positions(plan, at, lambda n: n.row_mapping.by_chunks):
        if isinstance(step, ShuffleChunks):
            slots = step.layout.slot_plan.slots
            fractions[places] = (slots.of(rows) + 0.5) / slots.count
    return fractions
