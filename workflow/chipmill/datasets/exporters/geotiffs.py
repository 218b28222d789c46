"""A georeferenced GeoTIFF for each image of each chosen row."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from chipmill.datasets.exporters.selection import Selection
from chipmill.errors import InputError
from chipmill.model.arrays import Array
from chipmill.model.records import scene_record
from chipmill.model.schema import Field
from chipmill.progress import phase
from chipmill.store.reading import Store

FILE_NAMES = r"\d{6,}(_.+)?\.tif(\.aux\.xml)?"

_GRID = ("west", "north", "pixel_width", "pixel_height")


def write_geotiffs(selection: Selection, folder: Path) -> None:
    """Write `SEQ.tif`, or `SEQ_FIELD.tif` where a row has several images.

    A row's grid is that of the store's first field. Its other images cover the same ground.
    """
    store = selection.store
    images = [f for f in store.schema.fields if f.role != "data" and len(f.shape) == 3]
    chosen = [spec for spec in images if spec.name in selection.names]
    if not chosen or (selection.named and len(chosen) < len(selection.names)):
        raise InputError(
            f"A GeoTIFF holds an image or a mask. {store.path} has: "
            f"{', '.join(spec.name for spec in images) or 'none'}."
        )
    grids = _grids(selection)
    with phase("Exporting", len(selection.rows)) as advance:
        for seq, (west, north, width, height) in zip(selection.rows, grids, strict=True):
            rows, cols, _ = store[images[0].name][seq].shape
            for spec in chosen:
                pixels = store[spec.name][seq]
                x, y = width * (cols / pixels.shape[1]), height * (rows / pixels.shape[0])
                name = f"{seq:06d}.tif" if len(images) == 1 else f"{seq:06d}_{spec.name}.tif"
                data = _encode(pixels, spec, _crs(store, seq), (x, 0, west, 0, -y, north))
                (folder / name).write_bytes(data)
                if not spec.ragged:
                    store[spec.name].release()
            advance(1)


def _grids(selection: Selection) -> Array:
    store = selection.store
    if any(name not in store for name in ("epsg", *_GRID)):
        raise InputError(f"{store.path} has no georeference. Export it to .npz or TFRecords.")
    grids = np.column_stack([store[name][selection.rows] for name in _GRID])
    if (unplaced := selection.rows[np.isnan(grids).any(axis=1)]).size:
        raise InputError(
            f"{store.path}: row {unplaced[0]} has no georeference. Choose others with --rows."
        )
    return grids


def _crs(store: Store, seq: int) -> str:
    if epsg := store["epsg"][seq]:
        return f"EPSG:{epsg}"
    if "scene" not in store:
        raise InputError(f"{store.path}: the CRS of row {seq} has no EPSG code, so it is unknown.")
    return str(scene_record(store.attributes, store["scene"][seq]).crs)


def _encode(pixels: Array, spec: Field, crs: str, transform: tuple[Any, ...]) -> bytes:
    """Encode in memory, since GDAL may only log a full disk."""
    from rasterio import Affine, MemoryFile

    # Few programs read these two from a TIFF, and the wider types hold them exactly.
    dtype = {"float16": "float32", "bool": "uint8"}.get(spec.dtype, spec.dtype)
    height, width, count = pixels.shape
    with MemoryFile() as memory:
        with memory.open(
            driver="GTiff",
            height=height,
            width=width,
            count=count,
            dtype=dtype,
            crs=crs,
            transform=Affine(*transform),
            nodata=spec.nodata,
            compress="deflate",
            # Left alone, GDAL would call the last of four 8-bit bands alpha.
            photometric="RGB" if spec.channels == ("red", "green", "blue") else "MINISBLACK",
        ) as dataset:
            dataset.write(np.moveaxis(pixels, -1, 0).astype(dtype))
            if spec.channels:
                dataset.descriptions = spec.channels
        return memory.read()
