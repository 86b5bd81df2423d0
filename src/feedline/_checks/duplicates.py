"""`duplicate-rows`: the same content in two parts, beyond chance."""

from math import log2, sqrt
from typing import Any

import numpy as np

from feedline._checks.hashes import joint_hashes, occurrences, row_hashes
from feedline._checks.overlap import holds_windows
from feedline._checks.report import Ledger, share
from feedline._checks.roles import content_fields
from feedline._checks.scan import Scan
from feedline._core.emptiness import SPLIT_FIRST
from feedline._core.ragged import Ragged
from feedline._core.structure import Array, leaves
from feedline._kernels.hashing import Keys

_LEAST_SHARE = 0.005
_FEW_ROWS = 20
_MOST_COLUMNS = 128
# Columns are not independent, so a row must carry twice the bits that a coincidence needs.
_BITS_MARGIN = 4
_BITS_OF_A_MEASUREMENT = 24


def check_duplicates(
    names: tuple[str, str], ours: Scan, theirs: Scan, same_source: bool, ledger: Ledger
) -> bool:
    """Returns whether it found any. `same_source`: the plans may hold the very same rows."""
    fitted, held = names
    ordered, wanted = np.sort(ours.all_hashes()), theirs.all_hashes()
    found = int(np.count_nonzero(occurrences(wanted, ordered)))
    is_whole = ours.is_whole and theirs.is_whole
    if found >= _LEAST_SHARE * len(wanted) and (
        _exceeds_repeats_within(found, len(wanted), ordered)
        or _are_distinctive(ours, theirs, ordered)
    ):
        ledger.add(
            "split-leak" if same_source else "duplicate-rows",
            2 * found >= len(wanted),
            f"{found:,} of {held}'s {len(wanted):,} rows{' that were read' * (not theirs.is_whole)}"
            f" ({share(found, len(wanted))}) have the same inputs as a row of {fitted}, which is "
            "more than chance gives.",
            SPLIT_FIRST.format(0.2)
            if same_source or 2 * found >= len(wanted)
            else "Remove repeated rows before splitting, or keep them together with "
            "split(groups=inputs).",
        )
        return True
    if not found and _form(ours) != _form(theirs):
        ledger.not_checked.append(f"duplicate-rows: {fitted} and {held} differ in form.")
        return False
    line = (
        f"duplicate-rows: {found:,} of {len(wanted):,} rows of {held} match one of "
        f"{len(ordered):,} in {fitted}"
    )
    if found >= _LEAST_SHARE * len(wanted):
        # The count is exact, but that chance explains it is a judgement.
        ledger.sampled.append(
            f"{line}. Inputs this coarse can agree by chance, so copies cannot be told apart."
        )
    else:
        ledger.cover(is_whole, line + (", which is too few to matter." if found else "."))
    return False


def periodic_share(ours: Scan, theirs: Scan, are_windows: bool) -> float:
    """Of the held-out windows, those that match just as windows recur within the fitted part."""
    if not (are_windows or ours.ends):
        return 0
    ordered, wanted = np.sort(ours.all_hashes()), theirs.all_hashes()
    counts = occurrences(wanted, ordered)
    counts = counts[counts > 0]
    if not len(counts) or np.median(counts) < 2:
        return 0
    if _exceeds_repeats_within(len(counts), len(wanted), ordered):
        return 0
    return len(counts) / len(wanted) if are_windows or holds_windows(ours) else 0


def _form(scan: Scan) -> list[Any]:
    return [(spec.dtype, len(spec.shape)) for _, spec in content_fields(scan.spec)]


def _exceeds_repeats_within(found: int, count: int, ordered: Keys) -> bool:
    """Coarse features repeat as often within a part as across two."""
    same = ordered[1:] == ordered[:-1]
    repeated = np.count_nonzero(np.append(same, False) | np.append(False, same))
    rate = (repeated + 1) / (len(ordered) + 2)
    spread = sqrt(rate * (1 - rate) * (2 / len(ordered) + 1 / count))
    is_copy = found == count and rate < 0.5
    return bool(found >= 5 and (is_copy or found / count > 2 * rate + 4 * spread))


def _are_distinctive(ours: Scan, theirs: Scan, ordered: Keys) -> bool:
    """Whether most of the matching rows are too detailed to agree by chance."""
    runs = [content_fields(run) for run in theirs.sample]
    hashes = np.concatenate([joint_hashes([column for _, column in run]) for run in runs])
    matches = occurrences(hashes, ordered) > 0
    if not matches.any():
        return False
    if len(matches) < _FEW_ROWS:  # Too few to show what is rare.
        runs += [content_fields(run) for run in ours.sample]
    bits = sum(_bits([column for _, column in same]) for same in zip(*runs, strict=True))
    needed = 2 * log2(len(ordered) * theirs.rows) + _BITS_MARGIN
    return bool(np.mean(np.asarray(bits)[np.flatnonzero(matches)] > needed) > 0.5)


def _bits(runs: list[Any]) -> Array:
    """How surprising each row's values of one field are, among these rows."""
    if any(
        isinstance(run, Ragged) or run.dtype == object or run.shape[1:] != runs[0].shape[1:]
        for run in runs
    ):
        sizes = np.array([sum(map(_size, leaves(row))) for run in runs for row in run])
        rarity, counts = _rarity(np.concatenate([row_hashes(run) for run in runs]))
        return rarity + np.where((counts <= 2) & (sizes >= 20), 2 * sizes, 0)
    table = np.concatenate(runs)
    table = table.reshape(len(table), table[:1].size)
    total = np.zeros(len(table))
    for column in table.T[:: -(-table.shape[1] // _MOST_COLUMNS) or 1]:
        rarity, counts = _rarity(column)
        is_measured = (
            column.dtype.kind == "f" and len(column) >= _FEW_ROWS and (counts == 1).mean() > 0.9
        )
        total += _BITS_OF_A_MEASUREMENT if is_measured else rarity
    return total


def _size(value: Any) -> int:
    return len(value) if hasattr(value, "__len__") else 0


def _rarity(values: Array) -> tuple[Array, Array]:
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.log2(len(values) / counts[which]), counts[which]
