"""Computing the thresholds for scaling from histograms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chipmill.model.bands import STANDARD_SCALE
from chipmill.model.layer import Layer
from chipmill.pipeline.cut.block_views import BINS
from chipmill.pipeline.cut.histograms import Histogram

MIN_MASK_PIXELS = 1000


@dataclass(frozen=True, slots=True)
class Thresholds:
    values: tuple[float, ...]  # for each band; each is exactly a float32
    fallback: str | None = None  # why the fixed thresholds were used instead of percentiles


def fixed_thresholds(
    layer: Layer, units: Sequence[float], fallback: str | None = None
) -> Thresholds:
    """`units` has, for each band, the value that stands for a reflectance of 1."""
    pairs = zip(layer.bands, units, strict=True)
    values = (layer.fixed_thresholds[band] * (unit / STANDARD_SCALE) for band, unit in pairs)
    return Thresholds(tuple(float(np.float32(value)) for value in values), fallback)


def percentile_thresholds(
    layer: Layer, histograms: Sequence[Histogram], units: Sequence[float]
) -> Thresholds:
    """Return percentile thresholds, or the fixed ones if any band has no usable percentile.

    All bands fall back together, which keeps the colours true.
    """
    least = 1 if layer.compat else MIN_MASK_PIXELS
    values: list[float] = []
    for band, histogram in zip(layer.bands, histograms, strict=True):
        if band in layer.index_bands:  # it is never scaled, so it must not cause a fallback
            values.append(fixed_thresholds(layer, units).values[len(values)])
            continue
        if histogram.total < least:
            reason = f"the mask holds {histogram.total:,} of {band}'s pixels and needs {least:,}"
            return fixed_thresholds(layer, units, reason)
        value = histogram.percentile(layer.percentile) * layer.factor[band]
        value = float(np.float32(math.trunc(value) if layer.compat else value))
        if value <= 0 or (layer.compat and value >= BINS):
            return fixed_thresholds(layer, units, f"the threshold of {band} would be {value:g}")
        values.append(value)
    return Thresholds(tuple(values))
