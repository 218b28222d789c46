"""Decode one JP2 band on one thread, from the file to pixels, with our decoder and OpenJPEG's."""

from __future__ import annotations

from pathlib import Path
from time import perf_counter

import imagecodecs
import numpy as np

from chipmill.rasters.images import read_image


def time_band(path: Path) -> tuple[float, float]:
    """Return the seconds of each. Their pixels must be the same."""
    start = perf_counter()
    ours = read_image(str(path))[0][..., 0]
    middle = perf_counter()
    theirs = imagecodecs.jpeg2k_decode(path.read_bytes(), numthreads=1)
    end = perf_counter()
    if not np.array_equal(ours, theirs):
        raise SystemExit(f"The decoders differ on {path}.")
    return middle - start, end - middle
