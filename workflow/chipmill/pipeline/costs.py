"""Rough estimates of what reading costs. They only decide where and when tasks run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from chipmill.model.scene import Raster

_SECONDS_A_PIXEL, _SECONDS_A_JP2_PIXEL = 1.2e-8, 4e-8
_SECONDS_A_REQUEST = 0.002
# About this many pixels are decoded for one chip. Any format but JPEG 2000 decodes whole blocks.
_PIXELS_A_CHIP = 2**17
# Warping, compositing and scaling, for each byte of raw chips.
SECONDS_A_CHIP_BYTE = 2e-8
# A region with more bytes of chips than this holds too much memory to run beside many others.
SMALL_REGION_BYTES = 2**23


def reading_seconds(reads: Iterable[tuple[Raster, float]]) -> float:
    """Estimate the seconds to read some rasters, each given with the number of its chips.

    A count of infinity stands for the whole raster.
    """
    chips: dict[Raster, float] = defaultdict(float)
    for raster, count in reads:
        chips[raster] += count
    return sum(_seconds(raster, count) for raster, count in chips.items())


def _seconds(raster: Raster, chips: float) -> float:
    block = raster.block_height * raster.block_width
    pixels = min(raster.grid.area, chips * max(_PIXELS_A_CHIP, 0 if raster.is_jp2 else block))
    requests = 1 + pixels / max(_PIXELS_A_CHIP, block) if raster.file.remote else 0
    rate = _SECONDS_A_JP2_PIXEL if raster.is_jp2 else _SECONDS_A_PIXEL
    return pixels * rate + requests * _SECONDS_A_REQUEST
