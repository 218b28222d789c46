"""A table of labelled points on the landscape."""

from __future__ import annotations

import numpy as np

from chipmill.demo.acquisitions import CRS, GRID
from chipmill.demo.landscape import Landscape
from chipmill.demo.materials import Cover
from chipmill.model.arrays import Ints

_SPACING, _JITTER = 20, 5  # in pixels, of the survey's grid
_EXTRA = {Cover.BUILT_UP: 620, Cover.SAND: 125}  # too rare for the grid alone to teach a model
_OFFSHORE = 10  # beyond every tile
_UNPLACED = 5  # with empty coordinates


def points_table(land: Landscape, seed: int) -> str:
    """Return a CSV of id, longitude, latitude and land cover, with a few rows of every fault."""
    from pyproj import Transformer

    rng = np.random.default_rng([seed, 0])
    pixels = _survey(rng, land.cover)
    rows, cols = np.divmod(pixels, GRID.width)
    rows = np.append(rows, rng.integers(0, GRID.height, _OFFSHORE))
    cols = np.append(cols, GRID.width + rng.integers(20, 70, _OFFSHORE))
    covers = np.append(land.cover.ravel()[pixels], [Cover.WATER] * _OFFSHORE)
    west, north = GRID.corners(rows, cols)
    inside = rng.uniform(0.1, 0.9, (2, len(rows))) * GRID.pixel_width
    to_degrees = Transformer.from_crs(CRS, "EPSG:4326", always_xy=True)
    lons, lats = to_degrees.transform(west + inside[0], north - inside[1])
    lines = [
        f"{lon:.6f},{lat:.6f},{Cover(cover).name.lower()}"
        for lon, lat, cover in zip(lons, lats, covers.tolist(), strict=True)
    ]
    lines += [f",,{Cover.BUILT_UP.name.lower()}"] * _UNPLACED
    order = rng.permutation(len(lines))
    body = "".join(f"SYN-{seq:04},{lines[index]}\n" for seq, index in enumerate(order))
    return f"id,lon,lat,land_cover\n{body}"


def _survey(rng: np.random.Generator, cover: Ints) -> Ints:
    """Choose pixels, by their flat index: one near each node of a grid, and more of rare covers."""
    # A label should describe the middle of its chip, not a hedge or a lane that crosses it.
    plain = np.ones(cover.shape, bool)
    for shift in ((0, 2), (0, -2), (2, 0), (-2, 0), (2, 2), (-2, -2), (2, -2), (-2, 2)):
        plain &= cover == np.roll(cover, shift, (0, 1))
    nodes = np.mgrid[_SPACING // 2 : GRID.height : _SPACING, _SPACING // 2 : GRID.width : _SPACING]
    tries = nodes.reshape(2, -1, 1) + rng.integers(-_JITTER, _JITTER, (2, nodes[0].size, 8))
    flat = tries[0] * GRID.width + tries[1]
    chosen = [flat[np.arange(len(flat)), plain.ravel()[flat].argmax(axis=1)]]
    for rare, count in _EXTRA.items():
        chosen.append(rng.choice(np.flatnonzero(plain & (cover == rare)), count, replace=False))
    return np.concatenate(chosen)
