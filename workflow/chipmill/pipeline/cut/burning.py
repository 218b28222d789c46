"""Rasterising (burning) shapes into chips."""

from __future__ import annotations

import numpy as np

from chipmill.io import burn
from chipmill.model import codes
from chipmill.model.arrays import Array
from chipmill.model.frames import Frames
from chipmill.model.layer import Layer
from chipmill.model.scene import Features
from chipmill.pipeline.parts import ChipSink
from chipmill.runtime.worker import Monitor

_BURNS_BETWEEN_RELEASES = 1024


def burn_chips(
    features: Features, layer: Layer, frames: Frames, sink: ChipSink, monitor: Monitor
) -> dict[str, Array]:
    """Burn shapes. Return which chips a shape has `marked`, and which it extends `over`."""
    work_dtype, size = codes.widened_dtype(layer.dtype), sink.chips.shape[-1]

    def encode(values: Array) -> Array:
        return codes.encode(values, ~np.isnan(values) & (values != layer.blank), work_dtype)

    (chips,) = sink.chips
    marked, over = np.zeros((2, len(frames)), bool)
    if features.by_row:
        batches = burn.burn_own(features.shapes, features.crs, frames, size)
        for slots, burned, outside in batches:
            chips[slots], marked[slots] = encode(burned), burned.any(axis=(1, 2))
            over[slots] = outside
            sink.release()
            monitor.progress(slots[-1] / len(chips))
        return {"marked": marked, "over": over}
    background = layer.blank if layer.background is None else layer.background
    table = encode(np.append(np.array([background], layer.dtype), features.values))
    marks = table != table[0]
    chips[:] = table[0]
    for count, (slot, window, burned) in enumerate(burn.burn_features(features, frames, size)):
        chips[slot][window] = table[burned]
        marked[slot] |= marks[burned].any()
        if count % _BURNS_BETWEEN_RELEASES == 0:
            sink.release()
            monitor.progress(0)
    return {"marked": marked}
