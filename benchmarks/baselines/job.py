"""What every baseline starts from. None of them imports chipmill.

Each is run as `python SCRIPT TILES POINTS OUT percentile|raw`.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio

BANDS = ("B08", "B04", "B03", "B02")
FACTORS = {"B08": 1, "B04": 3, "B03": 3, "B02": 3}
SIZE = 16


@dataclass(frozen=True)
class Tile:
    """A tile's files, and the origins of its chips in the order of their 1024-pixel blocks."""

    files: dict[str, Path]
    seq: np.ndarray
    rows: np.ndarray
    cols: np.ndarray


def tiles(folder: Path, points: pd.DataFrame, size: int = SIZE) -> Iterator[Tile]:
    for name, group in points.groupby("TCI_FILENAME"):
        stem = str(name).split("TCI")[0]
        files = {band: next(folder.rglob(f"{stem}{band}_*")) for band in (*BANDS, "SCL")}
        with rasterio.open(files["B04"]) as dataset:
            west, north = dataset.transform.c, dataset.transform.f
        rows = np.floor((north - group.UTM_Y.to_numpy()) / 10 - size / 2 + 0.5).astype(int)
        cols = np.floor((group.UTM_X.to_numpy() - west) / 10 - size / 2 + 0.5).astype(int)
        order = np.lexsort((cols // 1024, rows // 1024))
        yield Tile(files, group.SEQ.to_numpy()[order], rows[order], cols[order])


def start() -> tuple[list[Tile], np.ndarray, Path]:
    """Return the tiles, an empty array of tensors, and where to save it."""
    folder, table, out, scale = sys.argv[1:]
    points = pd.read_csv(table)
    dtype = np.uint16 if scale == "raw" else np.float32
    tensors = np.zeros((len(points), SIZE, SIZE, len(BANDS)), dtype)
    return list(tiles(Path(folder), points)), tensors, Path(out)


def vegetation(scl: np.ndarray) -> np.ndarray:
    return (scl == 4).repeat(2, 0).repeat(2, 1)


def scaled_chips(tile: Tile, band: str, pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Cut the chips from a whole band, and divide only them by its threshold."""
    percentile = np.percentile(pixels[mask & (pixels > 0)], 99.5, overwrite_input=True)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (SIZE, SIZE))
    return windows[tile.rows, tile.cols].astype(np.float32) / np.float32(percentile * FACTORS[band])
