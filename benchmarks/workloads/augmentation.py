"""The usual ImageNet recipe on a folder of JPEG files, against a DataLoader with torchvision.

Each image is decoded, cropped to 224 x 224, flipped, put through RandAugment, normalised to float32
with its channels first, and perhaps partly erased. The draws differ, so rows are compared by their
numbers and their size alone.

torchvision must match PyTorch's build, so no extra installs it. To use one from another
environment, name that environment's site-packages in the variable TORCHVISION_PATH.
"""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl
from benchmarks.harness import Contender, Epoch, Workload, scalable
from benchmarks.workloads.images import photographs

SIDE, BATCH, DISTINCT = 224, 64, 64
LEVELS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def write_photos(count: int, folder: Path) -> None:
    contents = list(photographs(DISTINCT))
    for row in range(count):
        (folder / f"{row:06}.jpg").write_bytes(contents[row % DISTINCT])


def feedline(folder: Path) -> Epoch:
    transforms = (
        fl.image.RandomResizedCrop(SIDE),
        fl.image.RandomFlip(),
        fl.image.RandAugment(),
        fl.image.Normalize(**LEVELS),
        fl.image.RandomErasing(probability=0.25),
        fl.image.ChannelsFirst(),
    )
    photos = fl.read_image_folder(folder, labels=False).shuffle(seed=0).decode_image("image")
    batches = photos.augment("image", *transforms, seed=0).batch(BATCH)
    return lambda: (([int(Path(p).stem) for p in b["path"]], b["image"]) for b in batches)


class Photos:
    """A dataset in the style of PyTorch, which works on Pillow's images or on tensors."""

    def __init__(self, folder: Path, with_pillow: bool) -> None:
        import torch
        from torchvision import datasets, io
        from torchvision.transforms import v2

        self.paths = sorted(map(str, folder.glob("*.jpg")))
        self.load = datasets.folder.pil_loader if with_pillow else io.decode_image
        steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.RandAugment()]
        steps += [v2.PILToTensor()] if with_pillow else []
        steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(**LEVELS, inplace=True)]
        self.transform = v2.Compose([*steps, v2.RandomErasing(0.25, inplace=True)])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> tuple[int, Any]:
        return row, self.transform(self.load(self.paths[row]))


def data_loader(with_pillow: bool, folder: Path) -> Epoch:
    if elsewhere := os.environ.get("TORCHVISION_PATH"):
        sys.path.insert(0, elsewhere)
    from torch.utils.data import DataLoader

    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Photos(folder, with_pillow), BATCH, shuffle=True, **options)
    return lambda: loader


def identify(batch: Any) -> tuple[Any, Any]:
    rows, images = map(np.asarray, batch)
    return rows, np.full(len(rows), images[0].nbytes + len(images[0]))


def recipe(scale: float = 1) -> Workload:
    peers = [
        Contender(
            f"DataLoader, two workers, torchvision on {name}",
            partial(data_loader, name == "Pillow"),
            imports=("numpy",),  # Not yet PyTorch, which may have to come from elsewhere.
        )
        for name in ("Pillow", "tensors")
    ]
    return Workload(
        "ImageNet's recipe with RandAugment",
        [Contender("Feedline", feedline, is_peer=False, floor=1.5), *peers],
        partial(write_photos, 2 * BATCH * max(1, round(4 * scale))),
        seconds=15,
        identify=identify,
    )


WORKLOADS = [scalable(recipe)]
