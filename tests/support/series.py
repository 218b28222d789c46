"""Scenes of many dates, and their composites in plain NumPy."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
from rasterio import Affine

from support import warping

WEST, NORTH = 500_000.0, 5_900_000.0
BANDS = ("B08", "B04")


@dataclass
class Shot:
    id: str
    time: datetime
    bands: np.ndarray  # (band, y, x) raw values, with 0 for no data
    scl: np.ndarray
    transform: Affine
    scl_transform: Affine
    crs: str = "EPSG:32630"
    offset: int = 0

    def write(self, folder):
        options = {"tiled": True, "blockxsize": 16, "blockysize": 16, "compress": "deflate"}
        for name, pixels in zip(BANDS, self.bands, strict=True):
            path = folder / self.id / f"{name}.tif"
            warping.write(path, pixels, self.transform, self.crs, **options)
            with warping.rasterio.open(path, "r+") as file:
                file.scales, file.offsets = [1e-4], [self.offset / 1e4]
        warping.write(
            folder / self.id / "SCL.tif", self.scl, self.scl_transform, self.crs, **options
        )

    def on(self, store):
        """Return (row, y, x, band) corrected values with NaN for no data, and the SCL."""
        places = warping.places(store, self.transform, self.crs)
        images = np.where(self.bands == 0, np.nan, self.bands + float(self.offset))
        values = np.stack([warping.nearest(image, *places) for image in images], axis=-1)
        places = warping.places(store, self.scl_transform, self.crs)
        return values, np.nan_to_num(warping.nearest(self.scl.astype(float), *places))


def random_shots(seed, count=9, side=48, levels=3000, holes=0.002):
    """Patchy cloud, swath edges, two offsets, and now and then a second tile of the same pass."""
    rng, shots = np.random.default_rng(seed), []
    for number in range(count):
        twin = number and rng.random() < 0.3
        time = datetime(2023, 3, 1, 11) + timedelta(
            days=int(rng.choice([0, 31, 92]) + rng.integers(28))
        )
        time = shots[-1].time + timedelta(seconds=14) if twin else time
        scl = np.kron(rng.choice([4, 4, 5, 9, 9, 3, 1], (side // 8,) * 2), np.ones((4, 4))).astype(
            "uint8"
        )
        scl[:, : rng.choice([0, 0, 7])] = 0
        offset = int(rng.choice([0, -1000]))
        bands = (rng.integers(1, levels + 1, (2, side, side)) * (3000 // levels) - offset).astype(
            "uint16"
        )
        bands *= np.kron(scl != 0, np.ones((2, 2), bool)) & (rng.random(bands.shape) > holes)
        transform = Affine(10, 0, WEST + 200 * bool(twin), 0, -10, NORTH)
        name = f"s{number:02}_{time:%Y%m%dT%H%M%S}"
        shots.append(
            Shot(name, time, bands, scl, transform, transform @ Affine.scale(2), offset=offset)
        )
    return shots


def composites(store, shots, step_of, steps, method, max_cloud=1, clouds=(3, 8, 9, 10)):
    """Return values with NaN for no data, observations, and each step's first time.

    `step_of(row, shot)` gives a step, or None if the shot is no candidate.
    """
    seen = [shot.on(store) for shot in shots]
    rows, size, _, bands = seen[0][0].shape
    out = np.full((rows, steps, size, size, bands), np.nan)
    counts = np.zeros(out.shape[:-1], np.uint8)
    first = np.full((rows, steps), "NaT", "datetime64[s]")
    for row, step in np.ndindex(rows, steps):
        ranked = []
        for shot, (values, scl) in zip(shots, seen, strict=True):
            data, cloud = (scl[row] != 0).sum(), np.isin(scl[row], clouds).sum()
            fits = cloud / size**2 <= max_cloud and (data or method == "best")
            if step_of(row, shot) == step and fits:
                key = -data, cloud, -shot.time.timestamp(), shot.id
                ranked.append((key, shot.time, values[row], scl[row]))
        ranked.sort(key=lambda each: each[0])
        stack, had = [], []
        for _, time, values, scl in ranked:
            data = ~np.isnan(values).any(axis=-1) & (scl != 0)
            clear = data & ~np.isin(scl, (1, *clouds))
            for other, hides in had:
                clear &= ~hides | (abs((other - time).total_seconds()) > 600)
            had.append((time, data))
            stack.append(np.where(clear[..., None], values, np.nan))
        if not ranked:
            continue
        first[row, step] = ranked[0][1]
        if method == "best":
            out[row, step], counts[row, step] = ranked[0][2], ~np.isnan(stack[0][..., 0])
            continue
        for y, x in np.ndindex(size, size):
            clear = np.array([each[y, x] for each in stack if not np.isnan(each[y, x, 0])])
            if len(clear):
                out[row, step, y, x] = _pixel(clear, method)
                counts[row, step, y, x] = 1 if method == "fill" else len(clear)
    return out, counts, first


def _pixel(clear, method):
    if method == "median":
        return np.median(clear, axis=0)
    if method == "fill":
        return clear[0]
    sums = np.linalg.norm(clear[:, None] - clear, axis=2).sum(axis=1)
    return clear[np.isclose(sums, sums.min(), rtol=1e-13, atol=0).argmax()]
