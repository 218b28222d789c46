"""From histograms to thresholds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chipmill.chips.cut.overlaps import BINS
from chipmill.model.arrays import Ints
from chipmill.model.layer import Layer

MIN_MASK_PIXELS = 1000


@dataclass(frozen=True, slots=True)
class Histogram:
    """`counts[i]` pixels have the value `first + i`."""

    first: int
    counts: Ints

    @classmethod
    def of_band(cls, raw_counts: Ints, offset: int, *, keep_zeros: bool = False) -> Histogram:
        """Take a band's valid pixels, with the offset added."""
        skip = 0 if keep_zeros else 1
        return cls(offset + skip, raw_counts[skip:])

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def __add__(self, other: Histogram) -> Histogram:
        first = min(self.first, other.first)
        end = max(part.first + len(part.counts) for part in (self, other))
        counts = np.zeros(end - first, np.int64)
        for part in (self, other):
            counts[part.first - first :][: len(part.counts)] += part.counts
        return Histogram(first, counts)

    def percentile(self, percent: float) -> float:
        """Return `np.percentile` of the pixels, to the last bit. There must be some."""
        running = np.cumsum(self.counts)
        last = int(running[-1]) - 1
        place = last * (percent / 100)
        below = math.floor(place)
        ranks = (below, min(below + 1, last))
        low, high = (self.first + int(np.searchsorted(running, r, side="right")) for r in ranks)
        share = place - below
        # NumPy interpolates from the nearer end.
        return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)


@dataclass(frozen=True, slots=True)
class Thresholds:
    values: tuple[float, ...]  # for each band; each is exactly a float32
    fallback: str | None = None  # why they are the fixed ones, if percentiles were asked for


def fixed_thresholds(layer: Layer, fallback: str | None = None) -> Thresholds:
    values = tuple(float(np.float32(layer.fixed_thresholds[band])) for band in layer.bands)
    return Thresholds(values, fallback)


def percentile_thresholds(layer: Layer, histograms: Sequence[Histogram]) -> Thresholds:
    """One band without a usable threshold sends all to the fixed ones, which keeps colours true."""
    least, values = 1 if layer.compat else MIN_MASK_PIXELS, []
    for band, histogram in zip(layer.bands, histograms, strict=True):
        if histogram.total < least:
            reason = f"the mask holds {histogram.total:,} of {band}'s pixels and needs {least:,}"
            return fixed_thresholds(layer, reason)
        value = histogram.percentile(layer.percentile) * layer.factor[band]
        value = float(np.float32(math.trunc(value) if layer.compat else value))
        if value <= 0 or (layer.compat and value >= BINS):
            return fixed_thresholds(layer, f"the threshold of {band} would be {value:g}")
        values.append(value)
    return Thresholds(tuple(values))
