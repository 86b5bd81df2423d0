"""Workers and prefetch change nothing, so their models are those of the plain steps."""

import numpy as np
from hypothesis import strategies as st

import feedline as fl
from tests.contract.model import Pipeline, operator, source, total

WORKERS = st.sampled_from([(3, None), (1, None), (fl.AUTOTUNE, None), (2, None), (2, "processes")])
SCALAR = fl.Spec((), "int64")


def summing():
    """`total` as a closure, which spares the worker processes importing this suite."""

    def add_up(element):
        if isinstance(element, dict):
            element = tuple(element.values())
        return sum(map(add_up, element)) if isinstance(element, tuple) else int(element.sum())

    return add_up


@source
def a_parallel_sequence(draw):
    n, (calls, workers) = draw(st.sampled_from([1, 5, 13])), draw(WORKERS)
    items = [np.array([i, i * i]) for i in range(n)]
    return Pipeline(
        f"sequence({n}, {calls}, {workers})",
        lambda: fl.from_sequence(items, num_parallel_calls=calls, workers=workers),
        lambda _: [item.tolist() for item in items],
        form=(2,),
    )


@operator
def parallel_map(p, draw):
    (calls, workers), add_up = draw(WORKERS), summing()
    return p.then(
        f"map({calls}, {workers})",
        lambda ds: ds.map(lambda *x: add_up(x) + 1, calls, workers=workers, spec=SCALAR),
        lambda items, _: [total(item) + 1 for item in items],
        form=(),
        passes=p.passes,
    )


@operator
def parallel_random_map(p, draw):
    (calls, workers), add_up = draw(WORKERS), summing()

    def model(items, epoch):
        ds = fl.range(len(items))
        for _ in range(p.draws + 1):
            ds = ds.random_map(lambda _, rng: rng.integers(1000), seed=1, spec=SCALAR)
        ds.set_epoch(epoch)
        return [total(item) + int(drawn) for item, drawn in zip(items, ds, strict=True)]

    def noisy(*x, rng):
        return add_up(x) + rng.integers(1000)

    return p.then(
        f"random_map({calls}, {workers})",
        lambda ds: ds.random_map(noisy, calls, seed=1, workers=workers, spec=SCALAR),
        model,
        form=(),
        draws=p.draws + 1,
        passes=p.passes,
    )


def skipping_map(p, draw):
    """It warns in every epoch, so it has chains of its own."""
    calls, workers = draw(st.just((None, None)) | WORKERS)
    add_up = summing()

    def fails_on_thirds(*x):
        return 30 // (add_up(x) % 3)

    def passes(epoch):
        pairs = zip(p.passes(epoch), p.model(epoch), strict=True)
        return [mark for mark, item in pairs if total(item) % 3]

    def step(ds):
        return ds.map(fails_on_thirds, calls, workers=workers, spec=SCALAR, on_error="skip")

    return p.then(
        f"map({calls}, {workers}, on_error='skip')",
        step,
        lambda items, _: [30 // (total(item) % 3) for item in items if total(item) % 3],
        form=(),
        indexed=False,
        passes=p.passes and passes,
    )


@operator
def prefetch(p, draw):
    size = draw(st.sampled_from([1, 3, fl.AUTOTUNE]))
    return p.then(
        f"prefetch({size})", lambda ds: ds.prefetch(size), lambda items, _: items, passes=p.passes
    )
