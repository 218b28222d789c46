"""Bare GDAL: decode every block of every file on all cores, and keep nothing."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rasterio


def decode(path: Path, share: int, shares: int) -> None:
    with rasterio.Env(GDAL_NUM_THREADS=1, GDAL_CACHEMAX=32 * 2**20), rasterio.open(path) as dataset:
        for _, window in list(dataset.block_windows(1))[share::shares]:
            dataset.read(1, window=window)


cores = len(os.sched_getaffinity(0))
paths = sorted(Path(sys.argv[1]).rglob("*.jp2"), key=lambda path: -path.stat().st_size)
with ThreadPoolExecutor(cores) as pool:
    for future in [pool.submit(decode, path, n, cores) for path in paths for n in range(cores)]:
        future.result()
