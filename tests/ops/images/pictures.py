"""Makes and compares pictures."""

import io

import numpy as np
import pytest
from PIL import Image

import feedline as fl

AVIF = pytest.param(
    "AVIF",
    marks=pytest.mark.skipif(".avif" not in Image.registered_extensions(), reason="an old Pillow"),
)


def encoded(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    content = io.BytesIO()
    image.save(content, format, **options)
    return content.getvalue()


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def smooth(height, width, seed=0):
    """Soft colours with no symmetry, which JPEG and resizing keep well."""
    coarse = Image.fromarray(noise(3, 4, seed))
    return np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))


def decoded(content, **options):
    return fl.from_arrays([content]).decode_image(**options).peek()


def distance(one, other):
    """The mean difference, in grey levels."""
    assert np.shape(one) == np.shape(other)
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


def box_around(region):
    ys, xs = np.nonzero(region)
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1] if len(xs) else [0, 0, 0, 0]
