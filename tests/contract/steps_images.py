"""`decode_image` and `augment`, on images of one row whose pixels spell a number."""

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
