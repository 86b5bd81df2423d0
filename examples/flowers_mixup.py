"""Classifies JPEG photographs in TFRecord shards, with RandAugment, mixup and CutMix.

Each record has an "image" and a "class".
"""

from pathlib import Path

from photos import write_flowers
from resumable_loop import fit, options_for
from torch import nn

import feedline as fl

options = options_for(__doc__, shards="flowers/")
if options.shards is None and not Path("flowers").exists():
    Path("flowers").mkdir()
    write_flowers(Path("flowers"), kinds=2, each=100)

records = fl.read_tfrecord(options.shards or "flowers")
classes = 1 + int(records.select("class").to_numpy()["class"].max())
train, validation = records.split(validation=0.2, stratify="class")

distort = fl.image.RandomResizedCrop(32, scale=(0.6, 1)), fl.image.RandAugment()
finish = fl.image.Normalize(mean=0.5, std=0.25), fl.image.ChannelsFirst()
train = (
    train.decode_image("image", size=64)
    .augment("image", *distort, *finish, fl.image.RandomErasing(probability=0.25), seed=0)
    .as_supervised("class", features="image")
    .repeat(2)
    .shuffle(1777, seed=0)
    .batch(32)
    .mixup(0.2, cutmix=1.0, classes=classes, seed=0)
    .prefetch(fl.AUTOTUNE)
)
validation = (
    validation.decode_image("image", size=32, fit="crop")
    .augment("image", *finish)
    .as_supervised("class", features="image")
    .batch(32)
)

pooling = nn.AdaptiveMaxPool2d(1), nn.Flatten()
model = nn.Sequential(nn.Conv2d(3, 16, 3, stride=2), nn.ReLU(), *pooling, nn.Linear(16, classes))
fit(model, train, validation, options, epochs=3)
