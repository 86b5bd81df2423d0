"""The sources and operators of the core, each beside its list model."""

from dataclasses import replace
from itertools import groupby

import numpy as np
from hypothesis import strategies as st

import feedline as fl
from tests.contract import seed_reference as reference
from tests.contract.model import (
    Of,
    Pipeline,
    map_forms,
    operator,
    shapes,
    source,
    stacked,
    total,
    unstacked,
)

sizes = st.sampled_from([0, 1, 2, 5, 7, 8, 12, 13, 20])
seeds = st.integers(0, 3)


@source
def a_range(draw):
    n = draw(sizes)
    return Pipeline(f"range({n})", lambda: fl.range(n), lambda _: list(range(n)))


@source
def arrays(draw):
    n = draw(sizes)
    x, y = np.arange(3 * n, dtype=np.float32).reshape(n, 3), np.arange(n, dtype=">i2")
    rows = list(zip(x.tolist(), y.tolist(), strict=True))
    return Pipeline(
        f"arrays({n})", lambda: fl.from_arrays(x, y), lambda _: rows, form=Of(((3,), ()))
    )


@source
def a_dict(draw):
    n = draw(sizes)
    table = {"a": np.arange(2 * n)[::2], "b": np.arange(2 * n).reshape(2, n).T}
    rows = unstacked({key: column.tolist() for key, column in table.items()})
    form = Of({"a": (), "b": (2,)})
    return Pipeline(f"dict({n})", lambda: fl.from_arrays(table), lambda _: rows, form=form)


@source
def a_sequence(draw):
    n = draw(sizes.filter(bool))
    items = [np.array([i, -i * i]) for i in range(n)]
    rows = [item.tolist() for item in items]
    return Pipeline(f"sequence({n})", lambda: fl.from_sequence(items), lambda _: rows, form=(2,))


@source
def a_generator(draw):
    n, declares = draw(sizes.filter(bool)), draw(st.booleans())
    return Pipeline(
        f"generator({n}, declares={declares})",
        lambda: fl.from_generator(lambda: range(n), length=n if declares else None),
        lambda _: list(range(n)),
        indexed=False,
    )


@operator
def shuffle(p, draw):
    seed, size, reshuffle = draw(seeds), draw(st.integers(1, 9)), draw(st.booleans())

    def model(items, epoch):
        keyed = epoch if reshuffle else 0
        if p.passes is None:
            passes = [(0, keyed)] * len(items)
        else:
            # A stream's passes may differ in length from one epoch to the next.
            passes = p.passes(keyed if p.indexed else epoch)
        out = []
        for (number, pass_epoch), pairs in groupby(zip(passes, items, strict=True), lambda x: x[0]):
            rows = [row for _, row in pairs]
            if p.indexed:
                out += reference.shuffled(rows, seed, p.shuffles, pass_epoch)
            else:
                out += reference.buffered(rows, size, seed, p.shuffles, keyed, number)
        return out

    return p.then(
        f"shuffle({size}, seed={seed}, reshuffle={reshuffle})",
        lambda ds: ds.shuffle(size, seed=seed, reshuffle_each_iteration=reshuffle),
        model,
        shuffles=p.shuffles + 1,
        in_order=False,
        passes=p.passes,
    )


@operator
def repeat(p, draw):
    count = draw(st.sampled_from([0, 1, 2, 2, 3]))

    def passes(epoch):
        out = []
        for number in range(count):
            inner = epoch * count + number
            marks = [(0, inner)] * len(p.model(inner)) if p.passes is None else p.passes(inner)
            if not p.indexed:
                out += [(reference.key_of(own, number), inner) for own, _ in marks]
            elif getattr(p.passes, "whole", False):
                out += [(number * p.passes.count + own, read) for own, read in marks]
            else:
                out += [(number, inner)] * len(marks)
        return out

    whole = getattr(p.passes, "whole", False)
    passes.whole, passes.count = True, count * (p.passes.count if whole else 1)
    return replace(
        p,
        text=f"{p.text}.repeat({count})",
        build=lambda: p.build().repeat(count),
        model=lambda epoch: [x for n in range(count) for x in p.model(epoch * count + n)],
        in_order=False,
        passes=passes,
    )


def _sliced(p, text, step, cut):
    passes = None
    if p.passes is not None and (cut.step is None or not p.indexed):

        def passes(epoch):
            return p.passes(epoch)[cut]

        untouched = not cut.start and len(p.model(0)[cut]) == len(p.model(0))
        passes.whole = untouched and getattr(p.passes, "whole", False)
        passes.count = getattr(p.passes, "count", None)
    return p.then(text, step, lambda items, _: items[cut], passes=passes)


@operator
def take(p, draw):
    n = draw(st.integers(0, 25))
    return _sliced(p, f"take({n})", lambda ds: ds.take(n), slice(n))


@operator
def skip(p, draw):
    n = draw(st.integers(0, 6))
    return _sliced(p, f"skip({n})", lambda ds: ds.skip(n), slice(n, None))


@operator
def shard(p, draw):
    count = draw(st.integers(2, 3))
    i = draw(st.integers(0, count - 1))
    return _sliced(p, f"shard({count}, {i})", lambda ds: ds.shard(count, i), slice(i, None, count))


@operator
def batch(p, draw):
    if any(None in shape for shape in shapes(p.form)):
        return None
    size, drop = draw(st.integers(1, 5)), draw(st.booleans())

    def model(items, _):
        cuts = [items[i : i + size] for i in range(0, len(items), size)]
        return [stacked(cut) for cut in cuts if len(cut) == size or not drop]

    return p.then(
        f"batch({size}, {drop})",
        lambda ds: ds.batch(size, drop),
        model,
        form=map_forms(lambda shape: (size if drop else None, *shape), p.form),
        batched=True,
        in_order=False,
    )


@operator
def unbatch(p, draw):
    leading = {shape[:1] for shape in shapes(p.form)}
    if () in leading or len(leading) > 1:
        return None
    return p.then(
        "unbatch()",
        lambda ds: ds.unbatch(),
        lambda items, _: [row for item in items for row in unstacked(item)],
        form=map_forms(lambda shape: shape[1:], p.form),
        # Both kinds are right, and the model of a later shuffle must know which it is.
        indexed=p.build().unbatch()._plan.indexed,
        in_order=False,
    )


@operator
def a_map(p, draw):
    declared = fl.Spec((2,), "int64") if draw(st.booleans()) or not p.model(0) else None
    return p.then(
        f"map(spec={declared})",
        lambda ds: ds.map(lambda *x: np.array([total(x), 1], np.int64), spec=declared),
        lambda items, _: [[total(item), 1] for item in items],
        form=(2,) if declared or not p.batched else (None,),
        passes=p.passes,
    )


@operator
def random_map(p, draw):
    seed, spec = draw(seeds), fl.Spec((), "int64")

    def draws(epoch, count):
        """The same step over a bare range: the draws may depend on nothing else."""
        ds = fl.range(count)
        for _ in range(p.draws + 1):
            ds = ds.random_map(lambda _, rng: rng.integers(1000), seed=seed)
        ds.set_epoch(epoch)
        return ds.to_numpy().tolist() if count else []

    return p.then(
        f"random_map(seed={seed})",
        lambda ds: ds.random_map(
            lambda *x, rng: total(x) + rng.integers(1000), seed=seed, spec=spec
        ),
        lambda items, e: [total(x) + d for x, d in zip(items, draws(e, len(items)), strict=True)],
        form=(),
        draws=p.draws + 1,
        passes=p.passes,
    )


@operator
def a_filter(p, draw):
    k = draw(st.integers(2, 4))

    def passes(epoch):
        pairs = zip(p.passes(epoch), p.model(epoch), strict=True)
        return [mark for mark, item in pairs if total(item) % k]

    return p.then(
        f"filter(% {k})",
        lambda ds: ds.filter(lambda *x: total(x) % k != 0),
        lambda items, _: [item for item in items if total(item) % k],
        indexed=False,
        passes=p.passes and passes,
    )


@operator
def an_enumerate(p, draw):
    return p.then(
        "enumerate(5)",
        lambda ds: ds.enumerate(5),
        lambda items, _: list(enumerate(items, 5)),
        form=Of(((), p.form)),
        passes=p.passes,
    )


@operator
def select(p, draw):
    if not isinstance(p.form, Of):
        return None
    fields = p.form.fields
    by_key = isinstance(fields, dict)
    names = st.sampled_from(list(fields) if by_key else range(len(fields)))
    keys = draw(st.lists(names, min_size=1, unique=True))

    def chosen(x):
        return {key: x[key] for key in keys} if by_key else tuple(x[key] for key in keys)

    return p.then(
        f"select({keys})",
        lambda ds: ds.select(*keys),
        lambda items, _: [chosen(item) for item in items],
        form=Of(chosen(fields)),
        passes=p.passes,
    )


@operator
def subset(p, draw):
    n = len(p.model(0))
    if not p.indexed or not n:
        return None
    rows = draw(st.lists(st.integers(-n, n - 1), max_size=12))
    return p.then(
        f"subset({rows})",
        lambda ds: ds.subset(rows),
        lambda x, _: [x[i] for i in rows],
        # A split refuses to put copies of a row in different parts.
        in_order=p.in_order and len({row % n for row in rows}) == len(rows),
    )


@operator
def concatenate(p, draw):
    n, streams = draw(st.integers(0, 4)), draw(st.booleans())

    def step(ds):
        other = p.build().skip(n)
        return ds.concatenate(other.filter(lambda *_: True) if streams else other)

    return p.then(
        f"concatenate(itself.skip({n}), streams={streams})",
        step,
        lambda items, _: items + items[n:],
        indexed=p.indexed and not streams,
        in_order=False,
    )


@operator
def a_zip(p, draw):
    n = draw(st.none() | sizes)
    if n is None:
        return p.then(
            "zip(itself)",
            lambda ds: fl.zip({"left": ds, "right": p.build()}),
            lambda items, _: [{"left": item, "right": item} for item in items],
            form=Of({"left": p.form, "right": p.form}),
        )
    return p.then(
        f"zip(range({n}), strict=False)",
        lambda ds: fl.zip(fl.range(n), ds, strict=False),
        lambda items, _: list(zip(range(n), items, strict=False)),
        form=Of(((), p.form)),
    )


@operator
def split(p, draw):
    n = len(p.model(0))
    if not (p.indexed and p.in_order) or n < 3:
        return None
    test, seed, is_random = draw(st.integers(1, n - 1)), draw(seeds), draw(st.booleans())
    part = draw(st.sampled_from(["train", "test"]))
    ranks = reference.split_ranks(n, seed) if is_random else range(n)[::-1]
    return p.then(
        f"split(test={test}, seed={seed}, shuffle={is_random}).{part}",
        lambda ds: getattr(ds.split(test=test, seed=seed, shuffle=is_random), part),
        lambda x, _: [x[i] for i in range(n) if (ranks[i] < test) == (part == "test")],
        in_order=not is_random,
    )


@operator
def kfold(p, draw):
    n = len(p.model(0))
    if not (p.indexed and p.in_order) or n < 3:
        return None
    number, is_random = draw(st.integers(0, 2)), draw(st.booleans())
    part = draw(st.sampled_from(["train", "validation"]))
    ranks = reference.split_ranks(n, 0) if is_random else range(n)
    held = set(np.array_split(range(n), 3)[number])
    return p.then(
        f"kfold(3, shuffle={is_random})[{number}].{part}",
        lambda ds: getattr(list(ds.kfold(3, shuffle=is_random))[number], part),
        lambda x, _: [x[i] for i in range(n) if (ranks[i] in held) == (part == "validation")],
        in_order=False,
    )


@operator
def split_at(p, draw):
    n = len(p.model(0))
    if not (p.indexed and p.in_order) or n < 2:
        return None
    times = np.array(draw(st.permutations(range(n))))
    border, part = draw(st.integers(1, n - 1)), draw(st.sampled_from(["train", "test"]))
    return p.then(
        f"split_at({times.tolist()}, test={border}).{part}",
        lambda ds: getattr(ds.split_at(times, test=border), part),
        lambda x, _: [x[i] for i in range(n) if (times[i] >= border) == (part == "test")],
        in_order=False,
    )


@operator
def windows(p, draw):
    length, step, dilation = (draw(st.integers(1, most)) for most in (3, 3, 2))
    horizon, reach = draw(st.integers(0, 2)), (length - 1) * dilation + 1
    if not (p.indexed and p.in_order) or len(p.model(0)) < reach + horizon:
        return None

    def model(items, _):
        out = []
        for start in range(0, len(items) - reach - horizon + 1, step):
            inputs = stacked(items[start : start + reach : dilation])
            targets = items[start + reach : start + reach + horizon]
            out.append((inputs, stacked(targets)) if horizon else inputs)
        return out

    inputs, targets = (map_forms(lambda s, n=n: (n, *s), p.form) for n in (length, horizon))
    return p.then(
        f"windows({length}, step={step}, dilation={dilation}, horizon={horizon})",
        lambda ds: ds.windows(length, step=step, dilation=dilation, horizon=horizon),
        model,
        form=Of((inputs, targets)) if horizon else inputs,
        in_order=False,
    )
