"""Finds the row labels that pandas and R save as a first column without a name."""

import re
from itertools import takewhile
from typing import Any

from feedline._core.node import Node, walk
from feedline._core.spec import Spec
from feedline._ops.select import Select

# As read_csv, pandas and Polars name it. Each further round through pandas adds one.
_FIRST_UNNAMED = re.compile(r"column_0|Unnamed: 0(\.\d+)*|")
_UNNAMED = re.compile(r"(column_|Unnamed: )\d+")


def row_labels(plan: Node) -> frozenset[str]:
    """The fields of its sources that hold row labels, unless `select` has named them."""
    nodes = list(walk(plan))
    sources = (node for node in nodes if not node.inputs and not node.spec_is_observed)
    selected = {name for node in nodes if isinstance(node, Select) for name in node.fields}
    return frozenset(name for node in sources for name in _labels_in(node.spec)) - selected


def _labels_in(spec: Any) -> list[str]:
    names = list(spec) if isinstance(spec, dict) else []
    first = list(takewhile(lambda name: _FIRST_UNNAMED.fullmatch(str(name)), names))
    others = names[len(first) :]
    if not first or not others or any(_UNNAMED.fullmatch(str(name)) for name in others):
        return []  # In a file without a header, the first column is like any other.
    leaves = ((name, spec[name]) for name in first if isinstance(spec[name], Spec))
    # Fractions are measurements whose heading is missing.
    return [name for name, leaf in leaves if not leaf.shape and leaf.dtype.kind != "f"]
