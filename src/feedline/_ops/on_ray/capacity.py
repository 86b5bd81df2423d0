"""How many tasks a cluster can run at once."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from feedline._ops.on_ray.target import Target

_CONDITION = re.compile(r"(!?)(?:in\((.*)\)|(.*))", re.DOTALL)


def slots_on_nodes(target: Target) -> int:
    """On the nodes that the task's labels allow, less what placement groups have reserved."""
    import ray

    options = target.task_options
    fallbacks = options.get("fallback_strategy") or ()
    selectors = [choice.get("label_selector") or {} for choice in (options, *fallbacks)]
    free = {
        node["NodeID"]: Counter(node["Resources"])
        for node in ray.nodes()
        if node["Alive"] and any(_matches(node["Labels"], selector) for selector in selectors)
    }
    names_group = hasattr(options.get("scheduling_strategy"), "placement_group")
    for group in () if names_group else ray.util.placement_group_table().values():
        if group["state"] == "CREATED":
            for number, node in group["bundles_to_node_id"].items():
                free.get(node, Counter()).subtract(group["bundles"][number])
    return sum(_slots(has, target) for has in free.values())


def slots_in_own_group(target: Target) -> int:
    """In a Tune trial, the bundles after the first are reserved for the trial's tasks."""
    import ray

    if not ray.get_runtime_context().should_capture_child_tasks_in_placement_group:
        return 0
    group = ray.util.get_current_placement_group()
    return sum(_slots(bundle, target) for bundle in group.bundle_specs[1:]) if group else 0


def _slots(has: Mapping[str, Any], target: Target) -> int:
    if not (needs := target.needs):
        return max(1, int(has.get("CPU", 0)))
    return max(0, int(min(has.get(name, 0) / amount for name, amount in needs.items())))


def _matches(labels: dict[str, str], selector: dict[str, str]) -> bool:
    for key, condition in selector.items():
        parts = _CONDITION.fullmatch(condition)
        assert parts is not None
        values = [value.strip() for value in (parts[2] or parts[3]).split(",")]
        if (labels.get(key) in values) == bool(parts[1]):
            return False
    return True
