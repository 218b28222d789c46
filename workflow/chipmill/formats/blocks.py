"""Rasters, read one block at a time."""

from __future__ import annotations

import math
from typing import Self

from chipmill.formats.files import open_raster
from chipmill.model.arrays import Array, Bools
from chipmill.model.grid import Window
from chipmill.model.scene import Raster

CELL = 16
_SIDE = 1024


def block_shape(raster: Raster) -> tuple[int, int]:
    """Return the height and width of the blocks that tile the raster from (0, 0)."""
    height, width = raster.block_height, raster.block_width
    if raster.driver.startswith("JP2"):
        return height, width
    width *= max(1, min(_SIDE // width, math.ceil(raster.grid.width / width)))
    return height * max(1, _SIDE**2 // (height * width)), width


class BlockReader:
    """Reads blocks of one raster, from any number of threads."""

    def __init__(self, raster: Raster) -> None:
        self._raster = raster

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def read(self, window: Window, wanted: Bools | None = None) -> Array:
        """Return one block. Only pixels in the wanted cells are sure to be right."""
        rows = window.row, window.row + window.height
        cols = window.col, window.col + window.width
        with open_raster(self._raster.file) as dataset:
            pixels = dataset.read(self._raster.index, window=(rows, cols))
        if self._raster.nodata:
            pixels[pixels == self._raster.nodata] = 0
        return pixels
