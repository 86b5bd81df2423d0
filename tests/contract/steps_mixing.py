"""`mix`, `flat_map` and `interleave`, each beside its list model."""

from hypothesis import strategies as st

import feedline as fl
from tests.contract.model import operator, total
from tests.ops.combining import reference


@operator
def mix(p, draw):
    skipped, streams, seed = draw(st.integers(0, 3)), draw(st.booleans()), draw(st.integers(0, 3))
    weights = [draw(st.sampled_from([0.2, 1, 3])), 1]
    stop = draw(st.sampled_from(["all", "first"]))
    # After a filter, an epoch that is empty may turn up only under a later repeat.
    varies = "filter" in p.text or "flat_map" in p.text or "interleave" in p.text
    if min(len(p.model(epoch)) for epoch in range(12 if varies else 1)) <= skipped + 2 * varies:
        return None
    earlier = p.text.count(".mix(")

    def step(ds):
        other = p.build().skip(skipped)
        other = other.filter(lambda *_: True) if streams else other
        return fl.mix([ds, other], weights, seed=seed, stop=stop)

    return p.then(
        f"mix(itself.skip({skipped}), {weights}, {seed}, {stop}, streams={streams})",
        step,
        lambda x, epoch: reference.mixed([x, x[skipped:]], weights, seed, epoch, stop, earlier),
        indexed=p.indexed and not streams,
        in_order=False,
    )


def _inner_bounds(element):
    number = int(total(element))
    return number, number + number % 4


def _nested(p, text, step, cycle_length, block_length):
    if not p.model(0):
        return None
    return p.then(
        text,
        lambda ds: step(ds, lambda *x: fl.range(*_inner_bounds(x))),
        lambda items, _: reference.interleaved(
            [range(*_inner_bounds(item)) for item in items], cycle_length, block_length
        ),
        indexed=False,
        form=(),
        batched=False,
        in_order=False,
    )


@operator
def flat_map(p, draw):
    return _nested(p, "flat_map()", lambda ds, fn: ds.flat_map(fn), 1, 1)


@operator
def interleave(p, draw):
    shape = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    calls = draw(st.sampled_from([None, None, 2]))
    text = f"interleave({shape}, {calls})"
    return _nested(p, text, lambda ds, fn: ds.interleave(fn, *shape, calls), *shape)
