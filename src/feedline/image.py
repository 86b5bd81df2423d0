"""Transforms for `Dataset.augment`. Each can also be called on one image: `flip(image, rng)`."""

from feedline._ops.images.transforms import (
    CenterCrop,
    ColorJitter,
    Normalize,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    RandomRotation,
    Resize,
)

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Normalize",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "Resize",
]
