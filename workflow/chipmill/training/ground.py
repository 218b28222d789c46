"""Where rows lie on the Earth, and which of them share ground, whatever their CRS."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from chipmill.compiling import kernel
from chipmill.model.arrays import Array, Bools, Floats, Ints
from chipmill.model.bands import RESOLUTIONS
from chipmill.model.frames import Frames
from chipmill.runtime import limits
from chipmill.store.places import frames_of
from chipmill.store.reading import Store

_EARTH = 6_371_000.0
_ROWS_AT_ONCE = 2**18
_BITS = 21  # of a cell's number along each of three axes
# Room for a footprint's curvature, for float32 positions, and for datums that PROJ only estimates.
_SPARE_SHARE, _SPARE_METRES = 1.05, 2.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprints:
    """The rows that have a place, ordered by cells of space that no overlap reaches across."""

    rows: Ints
    cells: Ints
    balls: Floats  # x, y and z from the Earth's centre, and a radius that holds the row, in metres
    boxes: Floats  # the centre's x and y, and half the width and height, in the row's own CRS
    crs: Ints

    def touching(self, these: Bools, those: Bools) -> Bools:
        """Mark each of `these` that shares ground with one of `those`.

        In one CRS that is exact. Across two, rows that merely come close are marked too.
        """
        found = np.zeros(len(self.rows), bool)
        mine, theirs = np.flatnonzero(these), np.flatnonzero(those)
        _touching(found, mine, theirs, self.cells, self.balls, self.boxes, self.crs)
        return found

    def blocks(self, metres: float) -> Ints:
        """Number each row's block: belts of latitude, each cut into a whole number of squares."""
        x, y, z = (self.balls[:, axis].astype(np.float64) for axis in range(3))
        belts = np.floor(np.arctan2(z, np.hypot(x, y)) * _EARTH / metres)
        middles = np.clip((belts + 0.5) * metres / _EARTH, -np.pi / 2, np.pi / 2)
        around = np.maximum(1, np.rint(2 * np.pi * _EARTH * np.cos(middles) / metres))
        places = np.floor((np.arctan2(y, x) / (2 * np.pi) + 0.5) * around) % around
        return belts.astype(np.int64) * 2**32 + places.astype(np.int64)


def footprints(store: Store, rows: Ints) -> Footprints:
    """Place these rows. Those without a georeference are passed over."""
    field = next((field for field in store.fields.values() if field.is_picture), None)
    frames = frames_of(store)[rows := rows if field else rows[:0]]
    boxes: Floats = np.empty((0, 4))
    if field:
        sizes = store[field.name].shapes[rows] if field.ragged else np.array([field.picture])
        coarsest = max((RESOLUTIONS.get(band, 0) for band in field.channels), default=0)
        boxes = _boxes(frames, sizes, coarsest if "scene" in store else 0)
    crs = frames.system.astype(np.int32)
    balls = np.full((len(rows), 4), np.nan, np.float32)
    for system, chosen in frames.by_system():
        _place(balls, boxes, chosen, system)
    placed = np.flatnonzero(np.isfinite(balls).all(axis=1))
    cell = max(2.0 * float(balls[placed, 3].max(initial=0)), 2.1 * _EARTH / 2**_BITS)
    cells = np.zeros(len(placed), np.int64)
    for axis in range(3):
        steps = np.floor(balls[placed, axis].astype(np.float64) / cell).astype(np.int64)
        cells = (cells << _BITS) + steps + 2 ** (_BITS - 1)
    order = np.argsort(cells)
    cells, order = cells[order], placed[order]
    return Footprints(
        rows=rows[order], cells=cells, balls=balls[order], boxes=boxes[order], crs=crs[order]
    )


def _boxes(frames: Frames, sizes: Ints, coarsest: float) -> Floats:
    boxes = np.empty((len(frames), 4))
    for axis, (edge, step, way) in enumerate(
        ((frames.west, frames.pixel_width, 1), (frames.north, frames.pixel_height, -1))
    ):
        half = step * sizes[:, 1 - axis] / 2
        boxes[:, axis] = edge + way * half
        # Chips that only come near each other can still hold the same pixel of a coarser band.
        beyond = np.where(step >= 1, np.maximum(coarsest - step, 0), 0) / 2
        # Edges that meet do not overlap, however their coordinates were rounded.
        boxes[:, 2 + axis] = np.abs(half) + beyond - np.abs(step) * 1e-6
    return boxes


def _place(balls: Floats, boxes: Floats, chosen: Ints, system: Any) -> None:
    import pyproj

    try:
        transformer = pyproj.Transformer.from_crs(system, 4326, always_xy=True)
    except pyproj.exceptions.ProjError:
        return  # such as a local grid with no tie to the Earth

    def place(some: Ints) -> None:
        x, y, across, down = boxes[some].T
        with np.errstate(invalid="ignore"):
            first, opposite, third = (
                _on_sphere(*transformer.transform(x + east * across, y + north * down))
                for east, north in ((-1, 1), (1, -1), (1, 1))
            )
            centre = (first + opposite) / 2
            reach = np.maximum(*(np.linalg.norm(c - centre, axis=0) for c in (first, third)))
        balls[some, :3] = centre.T
        balls[some, 3] = reach * _SPARE_SHARE + _SPARE_METRES

    pieces = np.array_split(chosen, 1 + len(chosen) // _ROWS_AT_ONCE)
    if len(pieces) == 1:  # each thread would have to build the transformer again
        place(chosen)
        return
    with ThreadPoolExecutor(limits.cores()) as pool:
        list(pool.map(place, pieces))


def _on_sphere(longitude: Floats, latitude: Floats) -> Floats:
    longitude, latitude = np.radians(longitude), np.radians(latitude)
    out = np.cos(latitude)
    return _EARTH * np.stack([out * np.cos(longitude), out * np.sin(longitude), np.sin(latitude)])


@kernel
def _touching(
    found: Bools, mine: Ints, theirs: Ints, cells: Ints, balls: Array, boxes: Array, crs: Ints
) -> None:
    """The 27 cells around one are nine runs of numbers. Both lists are in order: one sweep each."""
    for run in (4, 0, 1, 2, 3, 5, 6, 7, 8):
        shift = ((run // 3 - 1) << (2 * _BITS)) + ((run % 3 - 1) << _BITS)
        first = 0
        for a in mine:
            middle = cells[a] + shift
            while first < len(theirs) and cells[theirs[first]] < middle - 1:
                first += 1
            place = first
            while not found[a] and place < len(theirs) and cells[theirs[place]] <= middle + 1:
                b, place = theirs[place], place + 1
                apart = 0.0
                for axis in range(3):
                    apart += (np.float64(balls[a, axis]) - balls[b, axis]) ** 2
                if apart <= (balls[a, 3] + balls[b, 3]) ** 2:
                    gap_x, gap_y = abs(boxes[a, 0] - boxes[b, 0]), abs(boxes[a, 1] - boxes[b, 1])
                    wide, high = boxes[a, 2] + boxes[b, 2], boxes[a, 3] + boxes[b, 3]
                    # Close on the ground yet far apart in the CRS: its seam runs between them.
                    seam = gap_x + gap_y > 10 * (wide + high)
                    found[a] = crs[a] != crs[b] or seam or (gap_x < wide and gap_y < high)
