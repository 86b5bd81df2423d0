"""Padding, bucketing and packing, each beside its list model.

Each first turns its input into rows of varying length, so that it can follow any other step.
"""

from itertools import groupby

import numpy as np
from hypothesis import strategies as st

import feedline as fl
from tests.contract.model import Of, operator, total
from tests.ops.sequences import reference

TOKENS = fl.Spec((None,), "int64")


def tokens_of(element):
    number = int(total(element))
    return [number % 100 + i for i in range(number % 5)]


def tokenised(ds):
    return ds.map(lambda *element: np.array(tokens_of(element), np.int64), spec=TOKENS)


@operator
def padded_batch(p, draw):
    size, drop = draw(st.integers(1, 5)), draw(st.booleans())
    width = draw(st.sampled_from([None, 4]))

    def model(items, _):
        cuts = [list(map(tokens_of, items[i : i + size])) for i in range(0, len(items), size)]
        return [reference.padded(cut, width, -1) for cut in cuts if len(cut) == size or not drop]

    return p.then(
        f"tokenised.padded_batch({size}, [{width}], -1, {drop})",
        lambda ds: tokenised(ds).padded_batch(size, [width], -1, drop),
        model,
        form=(size if drop else None, width),
        batched=True,
        in_order=False,
    )


@operator
def bucket_by_sequence_length(p, draw):
    sizes = draw(st.lists(st.integers(1, 3), min_size=3, max_size=3))
    max_wait = draw(st.sampled_from([3, 5, 1000]))

    def model(items, _):
        rows = list(map(tokens_of, items))
        batches = reference.bucketed(map(len, rows), [2, 4], sizes, max_wait)
        return [reference.padded([rows[i] for i in chosen]) for _, chosen in batches]

    return p.then(
        f"tokenised.bucket_by_sequence_length(len, [2, 4], {sizes}, max_wait={max_wait})",
        lambda ds: tokenised(ds).bucket_by_sequence_length(len, [2, 4], sizes, max_wait=max_wait),
        model,
        form=(None, None),
        indexed=False,
        batched=True,
        in_order=False,
    )


@operator
def pack(p, draw):
    if p.build()._plan.batch_depth:
        return None
    length, window, whole = draw(st.integers(4, 7)), draw(st.integers(1, 3)), draw(st.booleans())
    drop = not whole and draw(st.booleans())

    def marked_packs(epoch):
        rows = list(map(tokens_of, p.model(epoch)))
        marks = [None] * len(rows) if p.passes is None else p.passes(epoch)
        out = []
        for mark, pairs in groupby(zip(marks, rows, strict=True), lambda pair: pair[0]):
            examples = [row for _, row in pairs]
            if whole:
                packs = reference.packed_whole(examples, length, window)
            else:
                packs = reference.packed_cut(examples, length, drop)
            out += [(mark, reference.as_pack(segments, length)) for segments in packs]
        return out

    return p.then(
        f"tokenised.pack({length}, whole={whole}, drop_remainder={drop}, buffer_packs={window})",
        lambda ds: tokenised(ds).pack(
            length, whole=whole, drop_remainder=drop, buffer_packs=window
        ),
        lambda _, epoch: [element for _, element in marked_packs(epoch)],
        form=Of(dict.fromkeys(["tokens", "segment_ids", "positions"], (length,))),
        indexed=False,
        in_order=False,
        passes=p.passes and (lambda epoch: [mark for mark, _ in marked_packs(epoch)]),
    )
