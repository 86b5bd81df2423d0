"""Finds elements that are copies of one row, so that a split never puts them in two parts."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from feedline._core.node import Node, files_of, identity_of, source_of, sources_of, unit_of, walk
from feedline._core.positions import Positions
from feedline._core.row_mapping import Kind
from feedline._core.spec import Spec
from feedline._core.structure import Index
from feedline._kernels.hashing import MASK, Keys, combine_each
from feedline._ops.combining.tracing import Traced, trace_rows
from feedline.errors import PlanError

_MOST_TRACED = 1 << 27
_CURE = (
    "Split first, and then oversample or augment train alone. If the parts may share rows, pass "
    "allow_overlap=True."
)


@dataclass(frozen=True)
class Copies:
    """For each element of a plan, a number that only the copies of its row share."""

    plan: Node
    ids: Keys

    def refuse_apart(self, parts: Iterable[Node], step: str) -> None:
        for one, other in combinations(map(_rows_of, parts), 2):
            shared = one[np.isin(self.ids[one], self.ids[other])]
            if len(shared):
                raise PlanError(
                    f"{step} would put copies of {len(np.unique(self.ids[shared])):,} rows in "
                    f"different parts. One is {source_of(self.plan, Positions.of(shared[:1]))}."
                    f"\n  {_CURE}"
                )


def find_copies(plan: Node, count: int, is_grouped: bool, step: str) -> Copies | None:
    """None if there are none. It refuses those that it knows of, but cannot place."""
    if not may_hold_copies(plan):
        return None
    if count > _MOST_TRACED and not is_grouped:
        raise PlanError(
            f"{step} follows steps that may give a row twice, and {count:,} {unit_of(plan)} are "
            f"too many to trace.\n  {_CURE}"
        )
    for node in () if is_grouped else walk(plan):
        if node.row_mapping.kind is not Kind.IDENTITY and (maker := _untraced_copies(node)):
            raise PlanError(
                f"{step} follows {maker.label}, which gives copies of rows, and it cannot tell "
                f"where they are after {node.label}.\n  {_CURE}"
            )
    ids = _ids(plan, count)
    return Copies(plan, ids) if _has_repeats(ids) else None


def may_hold_copies(plan: Node) -> bool:
    """False if the plan's steps and sources show that it gives no row twice."""
    steps = list(walk(plan))
    kinds = {node.row_mapping.kind for node in steps if node.inputs}
    if Kind.REPEAT in kinds:
        return True
    is_joined = any(map(_joins, steps))
    keys = [key for source in sources_of(plan) for key in _keys(source, is_joined)]
    return len(set(keys)) < len(keys)


def _joins(node: Node) -> bool:
    return len(node.inputs) > 1 and node.row_mapping.kind is not Kind.IDENTITY


def _keys(source: Node, is_joined: bool) -> list[Hashable]:
    """One for each file, or for the whole. Alone, only a list of files can name one twice."""
    files = files_of(source)
    if files is None:
        return [identity_of(source)] if is_joined else []
    if not (is_joined or files.is_listed):
        return []
    # One file may hold several tables, and a reader may skip some of its rows.
    kind, sizes = (source.name, repr(source.spec)), np.diff(files.offsets).tolist()
    return [(kind, *pair) for pair in zip(files.locations(), sizes, strict=True)]


def _ids(plan: Node, count: int) -> Keys:
    """After `zip`, two elements are copies if all of their members are."""
    ids = np.zeros(count, np.uint64)
    for traced in trace_rows(plan, count):
        ids[traced.places] = combine_each(ids[traced.places], _row_ids(traced))
    return ids


def _row_ids(traced: Traced) -> Keys:
    source, _, rows, function = traced
    # Functions that are given mere numbers may each load other data.
    is_numbers = not source.spec_is_observed and _is_integer(source.spec)
    loader = id(function) if is_numbers else 0
    keys = np.array([hash((key, loader)) & MASK for key in _keys(source, True)], np.uint64)
    if (files := files_of(source)) is not None:
        numbers = files.file_of(rows)
        keys, rows = keys[numbers], rows - files.offsets[numbers]
    return combine_each(keys, rows.view(np.uint64))


def _is_integer(spec: object) -> bool:
    return isinstance(spec, Spec) and not spec.shape and spec.dtype.kind in "iu"


def _untraced_copies(node: Node) -> Node | None:
    """The step that made copies which `node`, a filter or a join of filtered rows, passes on."""
    if node.row_mapping.kind is Kind.SUBSET and node.row_mapping.by_content:
        rows = node.inputs[0]
        return rows if _has_repeats(_all_ids([rows])) else None
    if not _joins(node):
        return None
    whole = _all_ids(node.inputs)
    for part in node.inputs:
        rows = _before_filters(part)
        if rows is not part and len(ids := _all_ids([rows])) and np.isin(ids, whole).all():
            return node
    return None


def _before_filters(part: Node) -> Node:
    """The last step before the first that goes by content, if only rows are left out after it."""
    found = node = part
    while len(node.inputs) == 1 and node.row_mapping.kind in (Kind.IDENTITY, Kind.SUBSET):
        found = node.inputs[0] if node.row_mapping.by_content else found
        node = node.inputs[0]
    return found


def _all_ids(plans: Iterable[Node]) -> Keys:
    known = (_ids(p, p.length) for p in plans if p.indexed and isinstance(p.length, int))
    return np.concatenate([np.empty(0, np.uint64), *known])


def _has_repeats(ids: Keys) -> bool:
    return len(np.unique(ids)) < len(ids)


def _rows_of(part: Node) -> Index:
    assert isinstance(part.length, int)
    ((_, rows),) = part.trace(Positions.between(0, part.length))
    return rows.index
