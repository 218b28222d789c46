"""Where each row of a store lies."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from chipmill.model.arrays import Array, Floats, Ints
from chipmill.model.grid import Grid


@dataclass(frozen=True, slots=True, kw_only=True)
class Frames:
    """Each row's CRS and pixel grid, by SEQ. They are fixed before any pixel is cut."""

    epsg: Ints  # 0 without a frame, or if its CRS has no code
    west: Floats  # NaN without a frame
    north: Floats
    pixel_width: Floats
    pixel_height: Floats

    @classmethod
    def blank(cls, rows: int) -> Frames:
        west, north, width, height = np.full((4, rows), np.nan)
        epsg = np.zeros(rows, np.int32)
        return cls(epsg=epsg, west=west, north=north, pixel_width=width, pixel_height=height)

    def lay(self, seq: Ints, epsg: int, grid: Grid, rows: Ints, cols: Ints) -> None:
        """Start some rows' frames at these pixels of a grid."""
        self.epsg[seq] = epsg
        self.west[seq], self.north[seq] = grid.corners(rows, cols)
        self.pixel_width[seq], self.pixel_height[seq] = grid.pixel_width, grid.pixel_height

    def origins_on(self, grid: Grid, seq: Ints) -> tuple[Ints, Ints]:
        """Return the first row and column of frames that lie on a grid's lattice."""
        return grid.pixels_at(self.west[seq], self.north[seq])

    @property
    def columns(self) -> dict[str, Array]:
        """The arrays, under the names that a store gives them."""
        return {each.name: getattr(self, each.name) for each in fields(self)}
