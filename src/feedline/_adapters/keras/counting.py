"""Counts the batches of a stream, since Keras must know an epoch's length before it starts."""

from contextlib import closing
from time import monotonic

from tqdm import tqdm

from feedline._core.emptiness import empty_error
from feedline._core.length import Unknown
from feedline._core.node import walk
from feedline._core.origin import warn
from feedline._cursor import Cursor
from feedline._runtime.run import Progress, blocks_left

GENERATOR_SECONDS = 5.0


def count_batches(cursor: Cursor, step: str) -> int | None:
    """None where a generator goes on for so long that it may never end."""
    plan, upcoming = cursor.upcoming()
    may_never_end = any(
        node.calls_user_code and not node.inputs and isinstance(node.length, Unknown)
        for node in walk(plan)
    )
    count, deadline = 0, monotonic() + GENERATOR_SECONDS
    blocks = blocks_left(plan, Progress(plan, upcoming.epoch))
    with (
        closing(blocks),
        tqdm(desc="Counting batches", disable=None, delay=1.5, leave=False) as bar,
    ):
        for block in blocks:
            count += len(block)
            bar.update(len(block))
            if may_never_end and monotonic() > deadline:
                warn(
                    f"{step} stopped counting after {count:,} batches, and takes the generator "
                    "to be endless, so fit needs steps_per_epoch.\n"
                    "  If it is, add repeat(). If it ends, declare from_generator(length=...)."
                )
                return None
    if count == 0:
        raise empty_error(cursor.written)
    return count
