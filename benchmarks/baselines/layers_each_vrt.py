"""For each chip a `WarpedVRT` on its own frame, in block order, on every core."""

from concurrent.futures import ProcessPoolExecutor

import framed
import numpy as np
import rasterio
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

SIZE = 32
seq, west, north = framed.corners(SIZE)


def cut(places: np.ndarray) -> list[np.ndarray]:
    found, crs = [], rasterio.CRS.from_string(framed.CRS)
    for name, how in ("dem", Resampling.bilinear), ("cover", Resampling.nearest):
        with rasterio.open(framed.folder / f"{name}.tif") as file:
            found.append(np.empty((len(places), SIZE, SIZE), file.dtypes[0]))
            for chip, n in zip(found[-1], places, strict=True):
                grid = {"transform": rasterio.Affine(10, 0, west[n], 0, -10, north[n]), "crs": crs}
                with WarpedVRT(file, resampling=how, width=SIZE, height=SIZE, **grid) as vrt:
                    vrt.read(1, out=chip)
    return found


if __name__ == "__main__":
    with ProcessPoolExecutor(framed.CORES) as pool:
        shares = list(pool.map(cut, np.array_split(np.arange(len(seq)), framed.CORES)))
    dem, cover = (np.concatenate(each) for each in zip(*shares, strict=True))
    np.savez(framed.out, seq=seq, dem=dem, cover=cover)
