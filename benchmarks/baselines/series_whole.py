"""Whole bands, fancy indexing, and `np.nanmedian` on the chips alone, a month on each core."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import framed
import numpy as np
import rasterio

seq, west, north = framed.corners(16)
months = framed.scenes_by_month()
with rasterio.open(months[0][0]["B04"]) as first:
    rows, cols = (
        ((first.bounds.top - north) / 10).astype(int),
        ((west - first.bounds.left) / 10).astype(int),
    )
tensors = np.zeros((len(seq), len(months), 16, 16, 4), np.float32)


def read(path: Path) -> np.ndarray:
    with rasterio.open(path) as dataset:
        return dataset.read(1)


def composite(step: int) -> None:
    stack = [
        framed.clear_chips(
            [read(files[band]) for band in framed.BANDS], read(files["SCL"]), rows, cols
        )
        for files in months[step]
    ]
    tensors[seq, step] = framed.median(stack)


with ThreadPoolExecutor(framed.CORES) as pool:
    list(pool.map(composite, range(len(months))))
np.savez(framed.out, tensors=tensors)
