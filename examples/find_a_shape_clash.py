"""A detector and its target encoder disagree on the anchors. `fl.check` says so before training."""

import numpy as np
import torch

import feedline as fl

GRIDS = (19, 10, 5, 3, 2, 1)


def boxes(anchors_per_cell: tuple[int, ...]) -> int:
    return sum(size**2 * anchors for size, anchors in zip(GRIDS, anchors_per_cell, strict=True))


predicted, encoded = boxes((4, 6, 6, 6, 6, 6)), boxes((6, 6, 6, 6, 4, 4))
model = torch.nn.Sequential(
    torch.nn.Flatten(), torch.nn.Linear(8 * 8 * 3, predicted * 4), torch.nn.Unflatten(1, (-1, 4))
)


def encode_targets(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return image, np.zeros((encoded, 4), np.float32)


images = np.random.default_rng(0).random((64, 8, 8, 3), dtype=np.float32)
train = fl.from_arrays(images).shuffle().map(encode_targets).batch(16)
try:
    fl.check(train, model=model, loss=torch.nn.SmoothL1Loss())
except fl.CheckError as error:
    print(error)
