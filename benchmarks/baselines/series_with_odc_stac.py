"""odc-stac loads each month's scenes on Dask's threads; the median is of the chips alone."""

from datetime import UTC, datetime
from pathlib import Path

import dask
import framed
import numpy as np
import odc.stac
import pystac
import rasterio
from pystac.extensions.projection import ProjectionExtension


def item(day: int, files: dict[str, Path]) -> pystac.Item:
    made = pystac.Item(str(day), None, None, datetime(2023, 1, day, tzinfo=UTC), {})
    for band, path in files.items():
        made.add_asset(
            band,
            asset := pystac.Asset(str(path), media_type=pystac.MediaType.GEOTIFF, roles=["data"]),
        )
        with rasterio.open(path) as dataset:
            ProjectionExtension.ext(asset, add_if_missing=True).apply(
                epsg=dataset.crs.to_epsg(),
                shape=list(dataset.shape),
                transform=dataset.transform[:6],
            )
    return made


dask.config.set(scheduler="threads", num_workers=framed.CORES)
seq, west, north = framed.corners(16)
months = framed.scenes_by_month()
tensors = np.zeros((len(seq), len(months), 16, 16, 4), np.float32)
for step, scenes in enumerate(months):
    items = [item(day, files) for day, files in enumerate(scenes, 1)]
    options = {"dtype": "uint16", "nodata": 0, "chunks": {"x": 1024, "y": 1024}}
    cube, scl = (
        odc.stac.load(items, bands, **options).compute() for bands in (framed.BANDS, ["SCL"])
    )
    rows, cols = (
        ((cube.y.values[0] + 5 - north) / 10).astype(int),
        ((west - cube.x.values[0] + 5) / 10).astype(int),
    )
    stack = [
        framed.clear_chips(
            [cube[band].values[n] for band in framed.BANDS], scl["SCL"].values[n], rows, cols
        )
        for n in range(len(items))
    ]
    tensors[seq, step] = framed.median(stack)
np.savez(framed.out, tensors=tensors)
