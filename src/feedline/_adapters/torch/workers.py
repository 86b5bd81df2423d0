"""Notices a dataset that is iterated inside the workers of a PyTorch `DataLoader`."""

import os
import sys

from feedline._core.node import Node, walk
from feedline.errors import PlanError


def refuse_copies_in_workers(plan: Node) -> None:
    """A worker may read a source that it opened itself, or its own shard of an inherited one."""
    data = sys.modules.get("torch.utils.data")  # Recognised, never imported.
    worker = None if data is None else data.get_worker_info()
    if data is None or worker is None or not isinstance(worker.dataset, data.IterableDataset):
        return
    steps = list(walk(plan))
    inherited = any(node.process != os.getpid() for node in steps)
    # A rank that was looked up is the same in each of that rank's workers.
    own = [
        n for n in steps if n.row_mapping.splits_among_ranks and not (n.world and n.world.told_by)
    ]
    if inherited and not any(node.process == os.getpid() for node in own):
        raise PlanError(
            f"This dataset is being iterated in a DataLoader with {worker.num_workers} workers. "
            "Each has a copy of it, and would give every row, in the same order in every epoch.\n"
            "  Use ds.to_torch() in place of the DataLoader. For parallel work, use "
            "map(fn, num_parallel_calls=fl.AUTOTUNE)."
        )
