"""Tiny scenes in each layout that people keep them in."""

import json
import zipfile

import numpy as np
import rasterio
from rasterio.transform import Affine

from chipmill.demo.safe import Granule, write_safe

WEST, NORTH = 500_000, 5_900_000


def noise(side=24, seed=0, dtype="uint16"):
    return np.random.default_rng(seed).integers(1, 5000, (side, side)).astype(dtype)


def write_tif(path, pixels=None, *, metres=10, names=(), **profile):
    pixels = noise() if pixels is None else pixels
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    profile = {
        "driver": "GTiff",
        "crs": "EPSG:32630",
        "transform": Affine(metres, 0, WEST, 0, -metres, NORTH),
        **profile,
    }
    count, height, width = pixels.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(
        path, "w", count=count, height=height, width=width, dtype=pixels.dtype, **profile
    ) as dataset:
        for index, name in enumerate(names, 1):
            dataset.set_band_description(index, name)
        dataset.write(pixels)
    return path


def write_flat(folder, pattern="{}.tif", bands=("B04", "B08", "SCL"), *, seed=0, side=24, **more):
    for number, band in enumerate(bands):
        if band.upper() == "SCL":
            pixels, metres = np.full((side // 2, side // 2), 4, "uint8"), 20
        else:
            pixels, metres = noise(side, seed * 100 + number), 10
        write_tif(folder / pattern.format(band), pixels, metres=metres, **more)
    return folder


def make_safe(folder, *, seed=0, side=24, **facts):
    """Write B04, B08, B8A and SCL, with an offset of -1000 unless told otherwise."""
    bands = {
        "B04": noise(side, seed),
        "B08": noise(side, seed + 1),
        "B8A": noise(side // 2, seed + 2),
        "SCL": np.full((side // 2, side // 2), 4, "uint8"),
    }
    return write_safe(folder, Granule(west=WEST, north=NORTH, **facts), bands)


def zipped(folder, path, compression=zipfile.ZIP_DEFLATED, *, top=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, file.relative_to(folder.parent if top else folder))
    return path


def item(name="item", link=str, *, offset=-0.1, properties=None, assets=None):
    """Return a STAC item for what `write_flat` writes; `link` turns a file's name into an href."""
    stated = {} if offset is None else {"raster:bands": [{"scale": 0.0001, "offset": offset}]}
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "id": name,
        "geometry": None,
        "bbox": [-3.01, 53.1, -2.8, 53.26],
        "properties": {"datetime": "2023-06-14T11:21:19Z", **(properties or {})},
        "links": [],
        "assets": {
            "red": {"href": link("B04.tif"), **stated},
            "nir": {"href": link("B08.tif"), **stated},
            "scl": {"href": link("SCL.tif")},
            **(assets or {}),
        },
    }


def write_json(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))
    return path


def cut(path, share):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    return path
