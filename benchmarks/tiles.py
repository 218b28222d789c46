"""The whole tiles and the tables of points that the cases read. Each is made once and kept."""

from __future__ import annotations

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio

from chipmill.demo.safe import Granule, write_safe
from chipmill.model.arrays import Array

BANDS = ("B08", "B04", "B03", "B02")
_LAND = (4, 5)
_NAMES = ("30UUD", "30UVD", "30UWD", "30UXD")


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """What the tiles are made from."""

    side: int
    scene: Path | None  # a folder of B02, B03, B04, B08 and SCL files to mirror
    cloudy_scl: Path | None

    @property
    def key(self) -> str:
        names = [path and path.name for path in (self.scene, self.cloudy_scl)]
        return f"{self.side}-{hashlib.sha256(repr(names).encode()).hexdigest()[:8]}"


def make_tiles(work: Path, recipe: Recipe, kind: str, count: int) -> Path:
    """Return a folder of `count` tiles of a kind: `clear` or `cloudy` (JP2), or `geotiff`."""
    folder = work / f"tiles-{recipe.key}" / kind
    done = folder.with_suffix(".done")
    if not done.exists():
        folder.mkdir(parents=True, exist_ok=True)
        source = read_scene(recipe.scene) if recipe.scene else invent_scene()
        for number in range(count):
            print(f"Making {kind} tile {number + 1} of {count}", file=sys.stderr)
            pixels = {name: mirror(name, source[name], recipe.side, number) for name in source}
            if kind == "cloudy":
                _cloud_over(pixels, recipe)
            if kind == "geotiff":
                write_geotiffs(folder, _product(number), pixels)
            else:
                write_safe(folder, _product(number), pixels)
        done.touch()
    return folder


def make_points(tiles: Path, total: int) -> Path:
    """Return a table as the notebook reads it, spread evenly over the tiles in shuffled order.

    Points are uniform over a clear tile and on the land of a cloudy one, with whole chips.
    """
    import pyarrow as pa
    from pyarrow import csv

    path = tiles.with_name(f"{tiles.name}-{total}.csv")
    if path.exists():
        return path
    random = np.random.default_rng(total)
    files = sorted(tiles.rglob("*_SCL_20m.*"), key=lambda file: file.name)
    tile = random.permutation(total) % len(files)
    x, y = np.empty(total), np.empty(total)
    for number, file in enumerate(files):
        with rasterio.open(file) as dataset:
            scl, transform = dataset.read(1), dataset.transform
        allowed = np.isin(scl, _LAND) if tiles.name == "cloudy" else np.ones(scl.shape, bool)
        allowed[:5] = allowed[-5:] = allowed[:, :5] = allowed[:, -5:] = False
        here = tile == number
        rows, cols = np.divmod(random.choice(np.flatnonzero(allowed), here.sum()), scl.shape[1])
        x[here] = transform.c + cols * 20 + random.integers(0, 20, len(cols))
        y[here] = transform.f - rows * 20 - random.integers(0, 20, len(rows))
    names = pa.array([file.name.replace("SCL_20m", "TCI_10m") for file in files])
    table = {"SEQ": np.arange(total), "UTM_X": x, "UTM_Y": y, "TCI_FILENAME": names.take(tile)}
    csv.write_csv(pa.table(table), path.with_suffix(".new"), csv.WriteOptions(quoting_style="none"))
    return path.with_suffix(".new").rename(path)


def _product(number: int) -> Granule:
    west = 300_000.0 + number * 109_800
    return Granule(tile=_NAMES[number], west=west, baseline="02.14", offset=None)


def read_scene(folder: Path) -> dict[str, Array]:
    source = {}
    for name in (*BANDS, "SCL"):
        metres = 20 if name == "SCL" else 10
        files = sorted(
            [*folder.rglob(f"*{name}_{metres}m.tif"), *folder.rglob(f"*{name}_{metres}m.jp2")]
        )
        if not files:
            raise SystemExit(f"{folder} has no *{name}_{metres}m.tif or .jp2 file.")
        with rasterio.open(files[0]) as dataset:
            source[name] = dataset.read(1).astype(np.uint8 if name == "SCL" else np.uint16)
    return source


def invent_scene() -> dict[str, Array]:
    """Return fields under sensor noise, which take about as many bits a pixel as real land."""
    random = np.random.default_rng(0)
    classes = random.choice(np.array([4, 4, 4, 5], np.uint8), (40, 50))
    source = {"SCL": np.kron(classes, np.ones((9, 9), np.uint8))}
    for name in BANDS:
        fields = np.kron(random.uniform(600, 3000, classes.shape), np.ones((18, 18)))
        source[name] = random.normal(fields, 60).astype(np.uint16)
    return source


def mirror(name: str, pixels: Array, side: int, number: int) -> Array:
    """Fill a tile with reflections of the source, which start elsewhere in each tile."""
    step = 2 if name == "SCL" else 1
    skip, side = 150 * number // step, side // step
    more = [(0, max(0, side + skip - length)) for length in pixels.shape]
    whole = np.pad(pixels, more, mode="symmetric")
    return np.ascontiguousarray(whole[skip : skip + side, skip : skip + side])


def _cloud_over(pixels: dict[str, Array], recipe: Recipe) -> None:
    if recipe.cloudy_scl:
        with rasterio.open(recipe.cloudy_scl) as dataset:
            scl = dataset.read(1)
    else:
        scl = np.random.default_rng(1).choice(np.array([4, 6, 9, 9], np.uint8), (24, 24))
        scl[:, :9] = 0
    rows, cols = (np.arange(recipe.side // 2) * n // (recipe.side // 2) for n in scl.shape)
    pixels["SCL"] = scl[np.ix_(rows, cols)]
    empty = (pixels["SCL"] == 0).repeat(2, 0).repeat(2, 1)
    for name in BANDS:
        pixels[name][empty] = 0


def write_geotiffs(folder: Path, product: Granule, pixels: dict[str, Array]) -> None:
    for name, band in pixels.items():
        grid = product.grid(name, band)
        path = folder / product.tile / f"{Path(product.image(name)).name}.tif"
        path.parent.mkdir(exist_ok=True)
        block = 512 if name == "SCL" else 1024
        with rasterio.open(
            path,
            "w",
            driver="GTiff",
            width=grid.width,
            height=grid.height,
            count=1,
            dtype=band.dtype,
            crs=product.crs,
            transform=rasterio.Affine(*grid.transform),
            nodata=0,
            tiled=True,
            blockxsize=block,
            blockysize=block,
            compress="deflate",
            predictor=2,
        ) as dataset:
            dataset.write(band, 1)
