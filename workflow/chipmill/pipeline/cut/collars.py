"""Filling a raster's black collar (its all-zero border) from a later raster on another grid.

Files on one grid are a mosaic, whose reader applies the same rule to their own pixels.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from chipmill.model import codes
from chipmill.model.arrays import Array
from chipmill.model.scene import Raster, Scene
from chipmill.pipeline.parts import ChipSink

_STEP_VALUES = 2**22


def rasters_in_rounds(scene: Scene, sink: ChipSink) -> Iterator[dict[int, Raster]]:
    """Yield every band's first raster, then its second and so on, to fill the sink's gaps.

    If the files so far may have collars, a pixel that is 0 in every band becomes nodata before the
    next round. It is restored to 0 at the end if no later raster has filled it.
    """
    rounds = [
        {band: raster for band, raster in enumerate(by_band) if raster}
        for by_band in zip_longest(*(band.rasters for band in scene.bands))
    ]
    zero, chips = codes.code_of_zero(scene.work_dtype), sink.chips
    step = max(1, _STEP_VALUES // (len(chips) * chips.shape[2] ** 2))
    cleared: list[tuple[slice, Array]] = []
    may_have_collar = True
    for number, rasters in enumerate(rounds, 1):
        yield rasters
        may_have_collar &= all(file.collar_bands for x in rasters.values() for file in x.files)
        if not may_have_collar or number == len(rounds):
            continue
        for start in range(0, chips.shape[1], step):
            batch = slice(start, start + step)
            if (black := (chips[:, batch] == zero).all(axis=0)).any():
                chips[:, batch][:, black] = 0
                cleared.append((batch, np.packbits(black)))
            sink.release()
    for batch, bits in cleared:
        view = chips[:, batch]
        black = np.unpackbits(bits, count=view[0].size).reshape(view.shape[1:]).astype(bool)
        view[(view == 0) & black] = zero
        sink.release()
