"""`join` and `resample`, each beside its list model."""

import numpy as np
from hypothesis import strategies as st

import feedline as fl
from tests.contract.model import Of, operator
from tests.contract.seed_reference import key_of, permutation
from tests.contract.steps_tables import as_records


@operator
def join(p, draw):
    # It refuses a key that was encoded on one side.
    if p.batched or "encode" in p.text:
        return None
    table = fl.from_arrays({"b": [2, 0, 1], "c": [[5, 6], [7, 8], [9, 10]]})
    added = {2: [5, 6], 0: [7, 8], 1: [9, 10]}
    return as_records(p).then(
        "join(...)",
        lambda ds: ds.join(table, on="b"),
        lambda items, _: [{**row, "c": added[row["b"]]} for row in items],
        form=Of({"a": (), "b": (), "c": (2,)}),
        passes=p.passes,
    )


@operator
def resample(p, draw):
    if p.batched or not (p.indexed and p.in_order) or not (size := len(p.model(0))):
        return None
    labels, count = np.arange(size) % 5 // 3, draw(st.sampled_from([1, 5, 14]))
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]

    def model(items, epoch):
        order, deal, within = (key_of(8, 3, 0, part, epoch) for part in range(3))
        rows = []
        for ticket in permutation(count, order):
            turn, seat = divmod(ticket, len(classes))
            members = classes[label := permutation(len(classes), deal)[seat]]
            number, place = divmod(turn, len(members))
            rows.append(members[permutation(len(members), key_of(within, label, number))[place]])
        return [items[row] for row in rows]

    return p.then(
        f"resample(count={count})",
        lambda ds: ds.resample(balance=labels, count=count, seed=3),
        model,
        in_order=False,
    )
