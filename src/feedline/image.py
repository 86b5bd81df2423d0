"""Transforms for `Dataset.augment`. Each can also be called on one image: `flip(image, rng)`."""

from feedline._ops.images.transforms import (
    CenterCrop,
    ChannelsFirst,
    ColorJitter,
    Normalize,
    RandAugment,
    RandomCrop,
    RandomErasing,
    RandomFlip,
    RandomResizedCrop,
    RandomRotation,
    Resize,
)

__all__ = [
    "CenterCrop",
    "ChannelsFirst",
    "ColorJitter",
    "Normalize",
    "RandAugment",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "Resize",
]
