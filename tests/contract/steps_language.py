"""`map(batch_size=)`, `batch(collate=)` and `as_causal_lm`, each beside its list model."""

import numpy as np
from hypothesis import strategies as st

import feedline as fl
from tests.contract.model import Of, operator, shapes, total, unstacked
from tests.contract.steps_sequences import tokenised, tokens_of


@operator
def map_on_columns(p, draw):
    if p.build()._plan.batch_depth or any(None in shape for shape in shapes(p.form)):
        return None
    size, calls = draw(st.integers(1, 5)), draw(st.sampled_from([None, 2]))

    def totals(*columns):
        return [[int(total(row)), 1] for row in unstacked(columns)]

    return p.then(
        f"map(batch_size={size}, num_parallel_calls={calls})",
        lambda ds: ds.map(totals, calls, batch_size=size, spec=fl.Spec((2,), "int64")),
        lambda items, _: [[total(item), 1] for item in items],
        form=(2,),
        passes=p.passes,
    )


@operator
def collated_batch(p, draw):
    size, drop = draw(st.integers(1, 5)), draw(st.booleans())
    if min(len(p.model(epoch)) for epoch in (0, 1)) < size:  # Its spec is observed.
        return None

    def model(items, _):
        cuts = [list(map(total, items[i : i + size])) for i in range(0, len(items), size)]
        return [cut for cut in cuts if len(cut) == size or not drop]

    return p.then(
        f"batch({size}, {drop}, collate=totals)",
        lambda ds: ds.batch(size, drop, collate=lambda rows: np.int64(list(map(total, rows)))),
        model,
        form=(size if drop else None,),
        batched=True,
        in_order=False,
    )


@operator
def as_causal_lm(p, draw):
    if p.build()._plan.batch_depth or "tokenised" in p.text:  # Earlier padding would be lost.
        return None
    size = draw(st.integers(1, 4))

    def arguments(items):
        rows = [(row, 4 - len(row)) for row in map(tokens_of, items)]
        return {
            "input_ids": [row + [0] * gap for row, gap in rows],
            "labels": [[-100, *row[1:]][: len(row)] + [-100] * gap for row, gap in rows],
            "attention_mask": [[1] * len(row) + [0] * gap for row, gap in rows],
        }

    return p.then(
        f"tokenised.padded_batch({size}, width=4).as_causal_lm()",
        lambda ds: tokenised(ds).padded_batch(size, width=4).as_causal_lm(),
        lambda items, _: [arguments(items[i : i + size]) for i in range(0, len(items), size)],
        form=Of(dict.fromkeys(["input_ids", "labels", "attention_mask"], (None, 4))),
        batched=True,
        in_order=False,
    )
