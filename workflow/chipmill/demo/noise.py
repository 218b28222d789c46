"""Smooth random surfaces, and the few filters that shape them."""

from __future__ import annotations

import numpy as np
from PIL import Image

from chipmill.model.arrays import Floats

Shape = tuple[int, int]


def resize(values: Floats, shape: Shape) -> Floats:
    image = Image.fromarray(values.astype(np.float32, copy=False))
    return np.array(image.resize(shape[::-1], Image.Resampling.BICUBIC))


def shrink(values: Floats, factor: int) -> Floats:
    """Average squares of `factor` pixels a side."""
    return np.array(Image.fromarray(values.astype(np.float32, copy=False)).reduce(factor))


def blur(values: Floats, radius: int) -> Floats:
    height, width = values.shape
    return resize(resize(values, (height // radius, width // radius)), (height, width))


def fractal(rng: np.random.Generator, shape: Shape, size: int, roughness: float = 0.5) -> Floats:
    """Return noise of mean 0 and deviation 1, with features of about `size` pixels and less.

    Each halving of the size multiplies the strength by `roughness`.
    """
    total, strength, cell = np.zeros((1, 1), np.float32), 1.0, float(size)
    while cell >= 1.5:
        coarse = (int(shape[0] / cell) + 2, int(shape[1] / cell) + 2)
        total = resize(total, coarse) + strength * rng.standard_normal(coarse, np.float32)
        strength, cell = strength * roughness, cell / 1.9
    total = resize(total, shape)
    return (total - total.mean()) / total.std()


def ramp(values: Floats, start: float, end: float) -> Floats:
    """Rise smoothly from 0 at `start` to 1 at `end`, which may be the lower."""
    share = np.clip((values - start) / (end - start), 0, 1)
    return share * share * (3 - 2 * share)


def lit(heights: Floats) -> Floats:
    """Return how steeply the surface faces a morning sun in the south-east."""
    south, east = np.gradient(heights)
    return np.asarray(-0.8 * south - 0.6 * east)
