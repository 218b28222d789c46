"""Writing JPEG 2000 files with ESA's layout, for the demo and the GPU self-check."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from chipmill.model.arrays import Array
from chipmill.model.grid import Grid

# The sides of a tile, a code block and a precinct, by pixel size in metres.
_LAYOUTS = {10: (1024, 64, 256), 20: (640, 8, 128), 60: (192, 4, 64)}
_LEVELS = 4
_BAND_BITS = 15


def write_jp2(
    path: Path, pixels: Array, grid: Grid, crs: str, resolution: int, *, tlm: bool = False
) -> None:
    """Write uint16 (a band) or uint8 (SCL) pixels losslessly, as ESA does at 10, 20 or 60 m.

    That is reversible 5/3, LRCP, one layer, four levels and PLT markers. Only ESA's newest
    files have the `tlm` marker. A band has 15 bits, or 16 if its values need them. A raster
    under 16 pixels a side gets fewer levels.
    """
    import rasterio

    if pixels.shape != (grid.height, grid.width) or pixels.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"{path}: {pixels.dtype} pixels of shape {pixels.shape} do not fit {grid}")
    tile, code_block, precinct = _LAYOUTS[resolution]
    resolutions = min(_LEVELS + 1, min(pixels.shape).bit_length())
    fits = pixels.dtype == np.uint16 and pixels.max() < 2**_BAND_BITS
    # BLOCKSIZE_STRICT keeps the tile size on a small raster. GDAL obeys it but does not list it.
    with (
        rasterio.Env(GDAL_PAM_ENABLED="NO", GDAL_VALIDATE_CREATION_OPTIONS="NO"),
        rasterio.open(
            path,
            "w",
            driver="JP2OpenJPEG",
            width=grid.width,
            height=grid.height,
            count=1,
            dtype=pixels.dtype,
            crs=crs,
            transform=rasterio.Affine(*grid.transform),
            codec="JP2",
            quality=100,
            reversible=True,
            progression="LRCP",
            resolutions=resolutions,
            blockxsize=tile,
            blockysize=tile,
            blocksize_strict=True,
            codeblock_width=code_block,
            codeblock_height=code_block,
            precincts=",".join([f"{{{precinct},{precinct}}}"] * resolutions),
            plt=True,
            tlm=tlm,
            **({"nbits": _BAND_BITS} if fits else {}),
        ) as file,
    ):
        file.write(pixels, 1)
