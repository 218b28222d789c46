"""Where each row of a store lies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from chipmill.model.arrays import Array, Bools, Floats, Ints
from chipmill.model.fingerprint import fingerprint
from chipmill.model.grid import Grid
from chipmill.model.projection import WGS84, project
from chipmill.model.scene import epsg_of

GRID_COLUMNS = ("west", "north", "pixel_width", "pixel_height")
# Of a pixel: a frame that is this near a lattice is on it.
_SLACK = 1e-6


@dataclass(frozen=True, slots=True, kw_only=True)
class Frames:
    """Each row's CRS and pixel grid, by SEQ. They are fixed before any pixel is cut."""

    system: Ints  # a place in `systems`, or -1 without a frame
    west: Floats  # NaN without a frame
    north: Floats
    pixel_width: Floats
    pixel_height: Floats
    systems: list[str] = field(default_factory=list)  # such as "EPSG:32630", or WKT

    @classmethod
    def blank(cls, rows: int) -> Frames:
        west, north, width, height = np.full((4, rows), np.nan)
        system = np.full(rows, -1, np.int16)
        return cls(system=system, west=west, north=north, pixel_width=width, pixel_height=height)

    def __len__(self) -> int:
        return len(self.system)

    def __getitem__(self, rows: Ints | Bools | slice) -> Frames:
        arrays = {name: getattr(self, name)[rows] for name in ("system", *GRID_COLUMNS)}
        return Frames(**arrays, systems=self.systems)

    def lay(self, seq: Ints, crs: str, grid: Grid, rows: Ints, cols: Ints) -> None:
        """Start some rows' frames at these pixels of a grid."""
        if not len(seq):
            return
        if crs not in self.systems:
            self.systems.append(crs)
        self.system[seq] = self.systems.index(crs)
        self.west[seq], self.north[seq] = grid.corners(rows, cols)
        self.pixel_width[seq], self.pixel_height[seq] = grid.pixel_width, grid.pixel_height

    def by_system(self) -> Iterator[tuple[str, Ints]]:
        """Yield each CRS that is used, with the places of its frames."""
        for number in np.flatnonzero(np.bincount(self.system + 1)[1:]):
            yield self.systems[number], np.flatnonzero(self.system == number)

    def lie_on(self, crs: str | None, grid: Grid, size: int) -> Bools:
        """Tell which frames' pixels are pixels of a grid's lattice."""
        found = self.system == (self.systems.index(crs) if crs in self.systems else -2)
        west, north = grid.corners(*self.origins_on(grid))
        for edge, on_grid, pixel, its in (
            (self.west, west, self.pixel_width, grid.pixel_width),
            (self.north, north, self.pixel_height, grid.pixel_height),
        ):
            found &= np.abs(edge - on_grid) + size * np.abs(pixel - its) < _SLACK * its
        return found

    def origins_on(self, grid: Grid) -> tuple[Ints, Ints]:
        """Return the first row and column of frames that lie on a grid's lattice."""
        return grid.pixels_at(np.nan_to_num(self.west), np.nan_to_num(self.north))

    def places(self, crs: str, down: Floats, across: Floats) -> tuple[Floats, Floats]:
        """Return x and y in a CRS, as (frame, place), so many pixels from each frame's corner."""
        x = self.west[:, None] + self.pixel_width[:, None] * across
        y = self.north[:, None] - self.pixel_height[:, None] * down
        for own, these in self.by_system():
            if own != crs:
                some = x[these], y[these]
                project(own, crs, some[0].reshape(-1), some[1].reshape(-1))
                x[these], y[these] = some
        return x, y

    def centres(self, height: float, width: float) -> tuple[Floats, Floats]:
        """Return longitudes and latitudes, with NaN where there are none."""
        lon, lat = np.full((2, len(self)), np.nan)
        for _, these in self.by_system():
            try:
                x, y = self[these].places(WGS84, np.array([height / 2]), np.array([width / 2]))
            except ValueError:  # a local grid has no place on the globe
                continue
            lon[these], lat[these] = x[:, 0], y[:, 0]
        lost = ~(np.isfinite(lon) & (np.abs(lat) <= 90))
        lon[lost] = lat[lost] = np.nan
        return lon, lat

    @property
    def key(self) -> str:
        """A name for these frames, whatever other rows there are."""
        systems = [fingerprint(crs, these) for crs, these in self.by_system()]
        return fingerprint(sorted(systems), *(getattr(self, name) for name in GRID_COLUMNS))

    @property
    def columns(self) -> dict[str, Array]:
        """The arrays, under the names that a store gives them."""
        codes = np.array([*map(epsg_of, self.systems), 0], np.int32)
        found = {"epsg": codes[self.system]} | {name: getattr(self, name) for name in GRID_COLUMNS}
        return found if codes[:-1].all() else found | {"frame_crs": self.system}
