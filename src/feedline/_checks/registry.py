"""The checks in the order in which they run, and the codes in the order of the report."""

from feedline._checks import (
    alignment,
    amounts,
    duplicates,
    encodings,
    leaks,
    models,
    randomness,
    shapes,
    values,
)

# Causes run before what they may cause, which they can then silence. Neighbours of one scope run
# together, part by part.
BEFORE_READING = (
    alignment.check_zips,
    amounts.check_ends,
    amounts.check_counts,
    leaks.check_leak,
)
AFTER_READING = (
    models.note_missing_model,
    values.check_finite,
    shapes.note_unsure_rows,
    shapes.check_form,
    models.check_model,
    duplicates.check_copies,
    values.check_meanings,
    values.check_classes,
    amounts.check_steps,
    amounts.check_reached,
    randomness.check_frozen,
    randomness.check_mixing,
    amounts.check_dropped,
    randomness.check_evaluation,
    alignment.check_series,
    encodings.check_encodings,
    randomness.check_rank_order,
)

_CAUSES_FIRST = (
    "empty-dataset",
    "unreadable-data",
    "misaligned-zip",
    "mixed-series",
    "ranks-disagree",
    "split-leak",
    "overlapping-rows",
    "duplicate-rows",
    "endless-epoch",
    "runs-out-of-data",
    "encoding-mismatch",
    "shape-mismatch",
    "dtype-mismatch",
    "model-failed",
    "degenerate-loss",
    "silent-broadcast",
    "label-range",
    "non-finite",
    "missing-class",
    "frozen-randomness",
    "weak-shuffle",
    "random-evaluation",
    "unused-data",
)
_FOUND = (code for one in (*BEFORE_READING, *AFTER_READING) for code in one.finds)
CODES = tuple(dict.fromkeys([*_CAUSES_FIRST, *_FOUND]))
"""In the order of the report. A code that has no place among the causes comes last."""
