"""Blend overlapping chips into a map's pixels.

A float is the weighted mean of the chips that have the pixel. An integer, which may be a class,
comes from the chip with the greatest weight. Weights fall smoothly towards a chip's edge.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from chipmill.compiling import kernel
from chipmill.maps.parts import NEGLIGIBLE, MapPart, Patch, finished
from chipmill.maps.tiles import MapBands, TileIndex
from chipmill.model.arrays import Array, Bools, Floats, Ints
from chipmill.model.frames import Frames
from chipmill.model.grid import Grid, Window
from chipmill.model.projection import projected

# The weight of a chip's margin, along each axis. It is so small that it counts only where no other
# chip has the pixel.
_MARGIN_WEIGHT = 2.0**-300

# Yields batches of some chips: their indexes, the place of each in the two arrays, (N, h, w, K)
# values, and an (N, y, x) mask, at any resolution, of where the chips had imagery.
ReadChips = Callable[[Ints], Iterator[tuple[Ints, Ints, Array, Bools]]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    """Some chips on a map's grid."""

    grid: Grid
    crs: str
    frames: Frames
    boxes: Ints  # each chip's top, left, bottom and right, in the map's pixels
    size: tuple[int, int]
    overlap: int | None  # None if the chips follow no stride
    trim: int
    factor: int  # how many of a chip's pixels make a side of a map's pixel
    cell: int  # and how many make a side of the square that one value stands for

    def __getitem__(self, chips: Ints) -> Placement:
        return replace(self, frames=self.frames[chips], boxes=self.boxes[chips])

    def coarsened(self, valid: Bools) -> Bools:
        """Reduce an area's (N, y, x) masks to the cells that have imagery on all their ground."""
        return valid if self.overlap is None else covered(valid, self.cell)

    def weights(self, side: int, cells: int, *, averaged: bool) -> Floats:
        """Return the weight of each of the `side` pixels along a chip, which has `cells` values."""
        centres = np.arange(side) + 0.5
        if averaged:
            centres = (centres // (side // cells) + 0.5) * (side // cells)
        from_edge = np.minimum(centres, side - centres)
        margin = max(self.trim, (self.overlap or 0) / 4)
        ramp = from_edge  # so that an integer comes from the chip whose centre is nearest
        if averaged:
            # The ramps of two neighbours add up to 1.
            length = side / 2 - margin if self.overlap is None else self.overlap - 2 * margin
            ramp = np.sin(np.pi / 2 * ((from_edge - margin) / max(length, 1)).clip(0, 1)) ** 2
        return np.where(from_edge > margin, ramp, _MARGIN_WEIGHT * from_edge)

    def blend(
        self, window: Window, chips: Ints, read: ReadChips, bands: MapBands
    ) -> tuple[Array, Floats]:
        """Return the (y, x, K) values of a window, and their weights, which are 0 without data."""
        dtype, nodata = ("float32", np.nan) if bands.most_likely else (bands.dtype, bands.nodata)
        means = np.full((window.height, window.width, bands.count), nodata, dtype)
        weights, averaged = np.zeros(means.shape), means.dtype.kind == "f"
        rows = window.row + np.arange(window.height) + 0.5
        cols = window.col + np.arange(window.width) + 0.5
        centres = np.meshgrid(*self.grid.corners(rows, cols))
        for crs, members in self.frames[chips].by_system():
            x, y = centres if crs == self.crs else projected(self.crs, crs, *centres)
            for batch, places, values, valid in read(chips[members]):
                frames = self.frames[batch]
                _add_chips(
                    (values, valid, places, np.array([nodata], dtype)),
                    (frames.west, frames.north, frames.pixel_width, frames.pixel_height),
                    self.boxes[batch] - (window.row, window.col) * 2,
                    self.weights(self.size[0], values.shape[1], averaged=averaged),
                    self.weights(self.size[1], values.shape[2], averaged=averaged),
                    averaged,
                    (x, y, means, weights),
                )
        return means, weights


@dataclass(frozen=True, slots=True)
class Section:
    """The chips of one region, and the boxes of the other regions' chips near them."""

    placement: Placement
    other_boxes: Ints

    def blend(self, bands: MapBands, values: Array, valid: Bools) -> MapPart:
        """Blend (N, h, w, K) values. `valid` is (N, y, x), and true where there was imagery."""
        placement, side = self.placement, bands.tile_side
        values = np.ascontiguousarray(values, "float32" if bands.most_likely else bands.dtype)
        valid = placement.coarsened(valid)
        own, others = (
            TileIndex(x, placement.grid, side) for x in (placement.boxes, self.other_boxes)
        )
        part = MapPart()
        for place in own.places:
            tile, chips = placement.grid.block(*place, (side, side)), own.boxes_in(place)
            window = _spanned(tile, placement.boxes[chips])
            means, weights = placement.blend(
                window, chips, lambda chips: iter([(chips, chips, values, valid)]), bands
            )
            is_shared = np.zeros(means.shape[:2], bool)
            boxes = self.other_boxes[others.boxes_in(place)] - (window.row, window.col) * 2
            for top, left, bottom, right in boxes.clip(0).tolist():
                is_shared[top:bottom, left:right] = True
            is_shared[is_shared] = weights[is_shared].any(axis=1)
            patch = Patch(
                corner=np.array([window.row - tile.row, window.col - tile.col]),
                is_shared=is_shared,
                shared_means=means[is_shared],
                shared_weights=weights[is_shared],
                pixels=finished(means, bands),
            )
            part.add(place, patch)
        return part


def covered(valid: Bools, side: int) -> Bools:
    """Mark the squares of (N, y, x) masks that are true throughout."""
    if side == 1:
        return valid
    count, height, _ = valid.shape
    return np.asarray(valid.reshape(count, height // side, side, -1, side).all(axis=(2, 4)))


def _spanned(tile: Window, boxes: Ints) -> Window:
    """Return the part of a tile that some boxes span."""
    top, left = np.maximum(boxes[:, :2].min(axis=0), (tile.row, tile.col)).tolist()
    ends = tile.row + tile.height, tile.col + tile.width
    bottom, right = np.minimum(boxes[:, 2:].max(axis=0), ends).tolist()
    return Window(row=top, col=left, height=bottom - top, width=right - left)


@kernel
def _add_chips(
    chips: tuple[Array, Bools, Ints, Array],
    frames: tuple[Floats, Floats, Floats, Floats],
    boxes: Ints,
    row_weights: Floats,
    col_weights: Floats,
    averaged: bool,
    window: tuple[Floats, Floats, Array, Floats],
) -> None:
    """Update a window's running means and weights. `x` and `y` are its pixels in the chips' CRS."""
    values, valid, places, nodata = chips
    west, north, pixel_width, pixel_height = frames
    x, y, means, weights = window
    height, width = len(row_weights), len(col_weights)
    value_rows, valid_rows = [
        np.arange(height) * n // height for n in (values.shape[1], valid.shape[1])
    ]
    value_cols, valid_cols = [
        np.arange(width) * n // width for n in (values.shape[2], valid.shape[2])
    ]
    for k, place in enumerate(places):
        for i in range(max(0, boxes[k, 0]), min(boxes[k, 2], x.shape[0])):
            for j in range(max(0, boxes[k, 1]), min(boxes[k, 3], x.shape[1])):
                down = (north[k] - y[i, j]) / pixel_height[k]
                across = (x[i, j] - west[k]) / pixel_width[k]
                if not (0 <= down < height and 0 <= across < width):
                    continue
                row, col = int(down), int(across)
                if not valid[place, valid_rows[row], valid_cols[col]]:
                    continue
                weight = row_weights[row] * col_weights[col]
                for band in range(means.shape[2]):
                    value = values[place, value_rows[row], value_cols[col], band]
                    before = weights[i, j, band]
                    if value != value or value == nodata[0]:  # only NaN differs from itself
                        continue
                    if before < weight * (NEGLIGIBLE if averaged else 1):
                        means[i, j, band], weights[i, j, band] = value, weight
                    elif averaged and weight > before * NEGLIGIBLE:
                        share = weight / (before + weight)
                        means[i, j, band] = means[i, j, band] * (1 - share) + value * share
                        weights[i, j, band] = before + weight
