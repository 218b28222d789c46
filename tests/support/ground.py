"""One small piece of ground, for tests that save it in many ways and cut it."""

import numpy as np
from rasterio.transform import Affine

import chipmill
from support.imagery import NORTH, WEST
from support.tiles import write_csv

SIDE, SIZE = 96, 8
BANDS = ("B08", "B04", "B03", "B02")
_RNG = np.random.default_rng(5)
DN = _RNG.integers(100, 6000, (4, SIDE, SIDE)).astype("uint16")
SCL = _RNG.choice(np.uint8([4, 4, 4, 5, 9]), (SIDE, SIDE))
ROWS, COLS = np.r_[_RNG.integers(4, SIDE - 4, (2, 30)).T, [[48, 48], [10, 47], [49, 80]]].T


def grid(row=0, col=0, metres=10):
    return Affine(metres, 0, WEST + col * metres, 0, -metres, NORTH - row * metres)


def chips(image):
    """Return the points' chips of a (band, y, x) image, as a store has them."""
    half, image = SIZE // 2, np.moveaxis(np.asarray(image), 0, -1)
    return np.stack(
        [image[r - half : r + half, c - half : c + half] for r, c in zip(ROWS, COLS, strict=True)]
    )


def cutter(folder, client):
    """Return a function that cuts the points from `folder / "scenes"`, into a new store."""

    def cut(scale="reflectance", *, scenes="scenes", metres=10, **settings):
        x, y = WEST + (COLS + 0.2) * metres, NORTH - (ROWS + 0.2) * metres
        points = write_csv(folder / "points.csv", x=x, y=y)
        out = folder / f"{len(list(folder.glob('*.zarr*')))}.zarr"
        settings = {"crs": "EPSG:32630", "size": SIZE, "scale": scale, **settings}
        return chipmill.extract(points, scenes and folder / scenes, out, client=client, **settings)

    return cut
