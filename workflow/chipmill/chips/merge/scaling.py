"""Raw values become stored ones, through a table. So a new scaling changes no kernel."""

from __future__ import annotations

import numpy as np

from chipmill.compiling import kernel
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.layer import Layer
from chipmill.model.records import SceneRecord


def lookup_table(layer: Layer, record: SceneRecord, count: int) -> Array:
    """Return the stored value of each of a scene's first `count` raw values, as (band, raw)."""
    raw = np.arange(count, dtype=np.float32)
    if layer.scale == "raw":
        return np.tile(raw.astype(np.uint16), (len(record.offsets), 1))
    corrected = raw + np.array(record.offsets, np.float32)[:, None]  # exact, being under 2 ** 24
    divisor = np.array(record.thresholds or record.quantification, float)[:, None]
    table: Array
    if layer.dtype == "uint8":
        table = np.floor(np.clip(corrected * (256 / divisor), 0, 255))
    else:
        # Multiplying by the reciprocal would change a quarter of the values.
        table = corrected / divisor.astype(np.float32)
        limit = float(np.finfo(layer.dtype).max)
        table = table.clip(0, 1) if layer.clip else table.clip(-limit, limit)
    table[:, 0] = 0
    return table.astype(layer.dtype, copy=False)


@kernel
def scale(
    raw: Array, slots: Ints, table: Array, places: Ints, out: Array, whole: Ints, some: Bools
) -> None:
    """Look raw (band, slot, y, x) chips up in a table, into (place, y, x, band).

    Also count each chip's pixels that are valid in every band, and note if any value is valid.
    """
    bands, _, size, _ = raw.shape
    for k in range(len(slots)):
        slot, chip = slots[k], out[places[k]]
        complete = seen = 0
        for i in range(size):
            for j in range(size):
                valid = 0
                for band in range(bands):
                    value = raw[band, slot, i, j]
                    valid += value != 0
                    chip[i, j, band] = table[band, value]
                complete += valid == bands
                seen += valid
        whole[places[k]] = complete
        some[places[k]] = seen > 0
