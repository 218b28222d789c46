"""odc-stac on Dask's threads, on each tile's own grid, in chunks that match the files' blocks."""

import os
from datetime import UTC, datetime

import dask
import job
import numpy as np
import odc.stac
import pystac
import rasterio
from pystac.extensions.projection import ProjectionExtension


def load(tile: job.Tile, band: str) -> dask.array.Array:
    item = pystac.Item("tile", None, None, datetime(2023, 6, 14, tzinfo=UTC), {})
    asset = pystac.Asset(str(tile.files[band]), media_type=pystac.MediaType.GEOTIFF, roles=["data"])
    item.add_asset(band, asset)
    with rasterio.open(tile.files[band]) as dataset:
        ProjectionExtension.ext(asset, add_if_missing=True).apply(
            epsg=dataset.crs.to_epsg(), shape=list(dataset.shape), transform=dataset.transform[:6]
        )
        side, dtype = dataset.block_shapes[0][0], dataset.dtypes[0]
    cube = odc.stac.load([item], bands=[band], dtype=dtype, nodata=0, chunks={"x": side, "y": side})
    return cube[band].data[0]


tiles, tensors, out = job.start()
dask.config.set(scheduler="threads", num_workers=len(os.sched_getaffinity(0)))
for tile in tiles:
    if tensors.dtype == np.uint16:
        for number, band in enumerate(job.BANDS):
            lazy = load(tile, band)
            origins = zip(tile.rows, tile.cols, strict=True)
            chips = [lazy[row : row + job.SIZE, col : col + job.SIZE] for row, col in origins]
            tensors[tile.seq, :, :, number] = dask.array.stack(chips).compute()
    else:
        mask = job.vegetation(load(tile, "SCL").compute())
        for number, band in enumerate(job.BANDS):
            pixels = load(tile, band).compute()
            tensors[tile.seq, :, :, number] = job.scaled_chips(tile, band, pixels, mask)
np.savez(out, tensors=tensors)
