"""Small image files whose pixels the tests know."""

import imagecodecs
import numpy as np


def picture(seed=0, shape=(6, 8, 3), dtype=np.uint8):
    return np.random.default_rng(seed).integers(1, np.iinfo(dtype).max, shape, dtype)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(imagecodecs.png_encode(pixels))
