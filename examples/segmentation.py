"""Labels each pixel, from a folder of images and a folder of masks with the classes 0, 1 and 2."""

from pathlib import Path

import numpy as np
from PIL import Image
from resumable_loop import fit, options_for
from torch import nn

import feedline as fl


def write_shapes(folder):
    """A red and a green rectangle on grey."""
    rng, colours = np.random.default_rng(0), np.array([[90, 90, 90], [200, 40, 40], [40, 200, 40]])
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number in range(80):
        mask = np.zeros((48, 64), np.uint8)
        for kind, (top, left) in enumerate(rng.integers(0, (24, 40), (2, 2)), 1):
            mask[top : top + 24, left : left + 24] = kind
        image = colours[mask] + rng.integers(-30, 30, (48, 64, 3))
        Image.fromarray(image.astype(np.uint8)).save(folder / f"images/{number}.jpg")
        Image.fromarray(mask).save(folder / f"masks/{number}_mask.png")


def batches(rows, *transforms):
    finish = fl.image.Normalize(mean=0.5, std=0.25), fl.image.ChannelsFirst()
    return (
        rows.decode_image("image", size=48, mask="mask")
        .augment("image", *transforms, *finish, mask="mask", seed=0)
        .as_supervised("mask", features="image")
        .batch(8)
        .map(lambda x, mask: (x, mask.astype(np.int64)))  # As PyTorch's loss wants them.
    )


options = options_for(__doc__, images="shapes/", masks="shapes/")
if options.images is None and not Path("shapes").exists():
    write_shapes(Path("shapes"))

images, masks = options.images or "shapes/images", options.masks or "shapes/masks"
train, validation = fl.read_image_folder(images, masks=masks, labels=False).split(validation=0.2)
train = batches(train.shuffle(seed=0), fl.image.RandomResizedCrop(48), fl.image.RandomFlip())
train.preview("segmentation.png")

model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))
fit(model, train, batches(validation), options, epochs=3)
