"""What the synthetic ground is made of."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from chipmill.model.arrays import Floats

BANDS = ("B02", "B03", "B04", "B08", "B8A", "B11", "B12")


class Cover(IntEnum):
    CROPLAND = 0
    GRASSLAND = 1
    FOREST = 2
    BUILT_UP = 3
    SAND = 4
    WATER = 5


def _spectrum(*percent: float) -> Floats:
    return np.array(percent, np.float32) / 100


# Typical surface reflectances, in the order of BANDS.
GREEN_CROP = _spectrum(2.6, 6.2, 2.8, 49, 51, 17, 8)
RIPE_CROP = _spectrum(7.6, 14.0, 17.5, 34, 36, 30, 18)
RAPESEED = _spectrum(3.6, 15.0, 14.5, 50, 52, 16, 8)
STUBBLE = _spectrum(12.0, 17.0, 21.0, 33, 34, 40, 29)
SOIL = _spectrum(6.6, 9.4, 13.0, 21, 22, 31, 27)
GRASS = _spectrum(3.8, 8.8, 5.4, 42, 44, 22, 11)
HEATH = _spectrum(4.2, 6.6, 7.4, 24, 26, 21, 12)
BROADLEAF = _spectrum(2.0, 4.6, 2.3, 35, 37, 15, 6.5)
CONIFER = _spectrum(1.7, 3.1, 1.7, 20, 21, 8.5, 4)
ASPHALT = _spectrum(9.5, 10.5, 11.0, 15, 15, 17, 15)
CONCRETE = _spectrum(17, 19, 20.5, 25, 26, 28, 25)
ROOF_TILE = _spectrum(9.0, 12.0, 20.0, 26, 27, 34, 30)
METAL = _spectrum(34, 36, 36, 37, 37, 38, 34)
SAND = _spectrum(18, 25, 30, 36, 37, 44, 38)
DEEP_WATER = _spectrum(4.6, 3.0, 0.9, 0.5, 0.4, 0.3, 0.2)
SHALLOW_WATER = _spectrum(11.5, 14.0, 3.6, 1.0, 0.9, 0.4, 0.3)
RIVER_WATER = _spectrum(7.4, 7.6, 3.2, 2.2, 2.0, 0.8, 0.5)
CLOUD = _spectrum(56, 55, 55, 59, 59, 45, 33)
# The share of light that still reaches a cloud's shadow, most of it from the blue sky.
SHADE = _spectrum(62, 47, 40, 30, 30, 24, 23)
