"""`decode_image`, `augment` and `mixup`, on images of one row whose pixels spell a number."""

import numpy as np
from hypothesis import strategies as st

import feedline as fl
from tests.contract.model import operator, total


def _encoded(*fields):
    return b"P5 2 1 255 " + bytes([total(fields) % 256, 7])


@operator
def decode_image(p, draw):
    if p.batched:
        return None
    size = draw(st.sampled_from([None, (1, 2)]))

    def step(ds):
        images = ds.map(_encoded, spec=fl.Spec((), bytes)).decode_image(size=size)
        whole = images.augment(None, fl.image.CenterCrop((1, 2)))
        return whole.map(lambda image: image[0, :, 0], spec=fl.Spec((2,), np.int64))

    return p.then(
        f"decode_image(size={size})",
        step,
        lambda items, _: [[total(x) % 256, 7] for x in items],
        form=(2,),
        passes=p.passes,
    )


@operator
def augment(p, draw):
    if p.batched:
        return None
    seed = draw(st.integers(0, 3))

    def flips(epoch, count):
        ds = fl.range(count)
        for _ in range(p.draws + 1):
            ds = ds.random_map(lambda _, rng: rng.random() < 0.5, seed=seed)
        ds.set_epoch(epoch)
        return [-1 if flipped else 1 for flipped in ds]

    def step(ds):
        images = ds.map(lambda *x: [[total(x) % 256, 7]], spec=fl.Spec((1, 2), np.uint8))
        flipped = images.augment(None, fl.image.RandomFlip(), seed=seed)
        return flipped.map(lambda image: image[0], spec=fl.Spec((2,), np.int64))

    return p.then(
        f"augment(seed={seed})",
        step,
        lambda items, epoch: [
            [total(x) % 256, 7][::way]
            for x, way in zip(items, flips(epoch, len(items)), strict=True)
        ],
        form=(2,),
        draws=p.draws + 1,
        passes=p.passes,
    )


@operator
def mixup(p, draw):
    if p.batched:
        return None
    size, seed = draw(st.integers(1, 4)), draw(st.integers(0, 3))

    def shares(epoch, count):
        """Two rows are each other's partners, which takes no draw."""
        ds = fl.range(count)
        for _ in range(p.draws + 1):
            ds = ds.random_map(lambda _, rng: rng.beta(1, 1), seed=seed)
        ds.set_epoch(epoch)
        return list(ds)

    def step(ds):
        pairs = ds.map(lambda *x: total(x), spec=fl.Spec((), np.int64)).batch(size)
        pairs = pairs.map(lambda n: (np.uint8([0, 200]), np.float64([n.sum() % 99] * 2) + 0.5))
        mixed = pairs.mixup(1, seed=seed)
        return mixed.map(lambda x, y: [int(x[0]), int(y[0])], spec=fl.Spec((2,), np.int64))

    def model(items, epoch):
        sums = [sum(map(total, items[i : i + size])) for i in range(0, len(items), size)]
        return [
            [round(200 * s), n % 99] for s, n in zip(shares(epoch, len(sums)), sums, strict=True)
        ]

    text = f"batch({size}).mixup(seed={seed})"
    return p.then(text, step, model, form=(2,), draws=p.draws + 1, batched=True, in_order=False)
