"""rasterio windows in block order, a file on each core. GDAL's cache decodes each block once."""

import os
from concurrent.futures import ThreadPoolExecutor

import job
import numpy as np
import rasterio

tiles, tensors, out = job.start()


def cut(tile: job.Tile, number: int) -> None:
    with (
        rasterio.Env(GDAL_NUM_THREADS=1, GDAL_CACHEMAX=256 * 2**20),
        rasterio.open(tile.files[job.BANDS[number]]) as dataset,
    ):
        for seq, row, col in zip(tile.seq, tile.rows, tile.cols, strict=True):
            window = (row, row + job.SIZE), (col, col + job.SIZE)
            tensors[seq, :, :, number] = dataset.read(1, window=window)


with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    for future in [pool.submit(cut, tile, n) for tile in tiles for n in range(len(job.BANDS))]:
        future.result()
np.savez(out, tensors=tensors)
