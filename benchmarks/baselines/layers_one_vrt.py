"""One `WarpedVRT` over the whole ground, and a window of it for each chip, on every core."""

from concurrent.futures import ProcessPoolExecutor

import framed
import numpy as np
import rasterio
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

SIZE = 32
seq, west, north = framed.corners(SIZE)
rows, cols = ((north.max() - north) / 10).astype(int), ((west - west.min()) / 10).astype(int)
grid = {
    "crs": framed.CRS,
    "transform": rasterio.Affine(10, 0, west.min(), 0, -10, north.max()),
    "height": int(rows.max()) + SIZE,
    "width": int(cols.max()) + SIZE,
}


def cut(places: np.ndarray) -> list[np.ndarray]:
    found = []
    for name, how in ("dem", Resampling.bilinear), ("cover", Resampling.nearest):
        with (
            rasterio.open(framed.folder / f"{name}.tif") as file,
            WarpedVRT(file, resampling=how, **grid) as vrt,
        ):
            windows = (((rows[n], rows[n] + SIZE), (cols[n], cols[n] + SIZE)) for n in places)
            found.append(np.stack([vrt.read(1, window=window) for window in windows]))
    return found


if __name__ == "__main__":
    with ProcessPoolExecutor(framed.CORES) as pool:
        shares = list(pool.map(cut, np.array_split(np.arange(len(seq)), framed.CORES)))
    dem, cover = (np.concatenate(each) for each in zip(*shares, strict=True))
    np.savez(framed.out, seq=seq, dem=dem, cover=cover)
