"""Photographs as JPEG in TFRecord shards: decoded, augmented, shuffled and batched.

    python examples/photos.py                   # on flowers that it draws itself
    python examples/photos.py "train/*.tfrec"   # on records with an "image" and a "class"

The steps stand in the order that is usual with tf.data, where a shuffle after repeat misses rows,
keeps a buffer of decoded images, and hardly mixes shards that are sorted by class. Here each pass
is a permutation of all the records, and no buffer exists.
"""

import sys
import tempfile
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import simplejpeg

import feedline as fl

crop = fl.image.RandomResizedCrop(192, scale=(0.6, 1.0))
flip = fl.image.RandomFlip()


def augment(row, rng):
    return {**row, "image": flip(crop(row["image"], rng), rng)}


def write_flowers(folder, kinds=8, each=48):
    """One shard for each kind of flower, which has its own colour and number of petals."""
    rng, records = np.random.default_rng(0), []
    y, x = np.mgrid[-1:1:256j, -1:1:256j]
    for kind in range(kinds):
        flower = np.full((256, 256, 3), (40, 90, 40), np.uint8)
        petals = np.hypot(x, y) < 0.55 + 0.2 * np.cos((kind + 3) * np.arctan2(y, x))
        flower[petals], flower[np.hypot(x, y) < 0.12] = rng.integers(90, 256, 3), (250, 210, 40)
        for shift in rng.integers(-30, 30, (each, 2)):
            content = simplejpeg.encode_jpeg(np.roll(flower, shift, (0, 1)))
            records.append({"image": content, "class": kind, "id": f"photo{len(records)}"})
    return fl.write_tfrecord(records, folder / "train.tfrec", num_shards=kinds)


def main(shards):
    records = fl.read_tfrecord(shards)
    ds = (
        records.decode_image("image", size=(192, 192))
        .random_map(augment, num_parallel_calls=fl.AUTOTUNE)
        .repeat()
        .shuffle(1777)
        .batch(128)
        .prefetch(fl.AUTOTUNE)
    )
    print(ds.explain())

    steps = -(-len(records) // 128)
    classes = [batch["class"].tolist() for batch in islice(ds, steps)]
    first_pass = [label for batch in classes for label in batch][: len(records)]
    stored = Counter(records.select("class").to_numpy()["class"].tolist())
    assert Counter(first_pass) == stored
    print(f"The first {steps} batches hold each class as often as the {len(records):,} records do.")
    print(f"The first batch holds {len(set(classes[0]))} of the {len(stored)} classes.")

    ds.preview("photos.png")
    print("Drew the start of the next batch in photos.png.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1:] or write_flowers(Path(name)))
