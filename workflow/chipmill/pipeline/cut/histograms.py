"""Histograms of pixel values, and exact percentiles from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from chipmill.model import codes
from chipmill.model.arrays import Array, Floats, Ints
from chipmill.pipeline.cut.block_views import BINS
from chipmill.pipeline.parts import AnyPart

# With more distinct values than this, fractional values are rounded to `_KEPT_BITS` bits.
_MOST_VALUES = 2**18
_KEPT_BITS = 14
_LARGEST_WHOLE = 2**22


@dataclass(frozen=True, slots=True)
class Histogram:
    """`counts[i]` pixels have the value `values[i]`, and the values ascend."""

    values: Floats = field(default_factory=lambda: np.zeros(0))
    counts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    rounded: bool = False

    @classmethod
    def of_bins(cls, bins: Ints, work_dtype: str, *, keep_zeros: bool = False) -> Histogram:
        """Convert a kernel's counts of 16-bit codes. Nodata is left out, or counted as 0."""
        used = np.flatnonzero(bins[1:]) + 1
        histogram = cls(codes.decode(used, work_dtype).astype(float), bins[used])
        return histogram + cls(np.zeros(1), bins[:1]) if keep_zeros and bins[0] else histogram

    @classmethod
    def of_codes(cls, pixels: Array, work_dtype: str) -> Histogram:
        if codes.is_narrow(work_dtype):
            return cls.of_bins(np.bincount(pixels.reshape(-1), minlength=BINS), work_dtype)
        decoded = codes.decode(pixels[pixels != 0], work_dtype)
        values, counts = np.unique(decoded, return_counts=True)
        return cls() + cls(values.astype(float), counts)

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def converted(self, offset: float = 0, factor: float = 1) -> Histogram:
        return replace(self, values=(self.values + offset) * factor)

    def __add__(self, other: Histogram) -> Histogram:
        """Add two histograms. A sum of several is the same in any order, even if rounded."""
        values = np.concatenate((self.values, other.values))
        counts = np.concatenate((self.counts, other.counts))
        rounded = self.rounded or other.rounded
        distinct, places = np.unique(_rounded(values) if rounded else values, return_inverse=True)
        summed = np.bincount(places, counts, len(distinct)).astype(np.int64)
        if len(distinct) > _MOST_VALUES and not rounded:
            return Histogram(distinct, summed) + Histogram(rounded=True)
        return Histogram(distinct, summed, rounded)

    def percentile(self, percent: float) -> float:
        """Return exactly what `np.percentile` gives. The histogram must not be empty."""
        running = np.cumsum(self.counts)
        last = int(running[-1]) - 1
        position = last * (percent / 100)
        below = math.floor(position)
        ranks = np.array([below, min(below + 1, last)])
        low, high = self.values[np.searchsorted(running, ranks, side="right")].tolist()
        fraction = position - below
        # NumPy interpolates from the nearer end.
        if fraction < 0.5:
            return low + (high - low) * fraction
        return high - (high - low) * (1 - fraction)


def _rounded(values: Floats) -> Floats:
    fraction, exponent = np.frexp(values)
    near = np.ldexp(np.rint(fraction * 2**_KEPT_BITS), exponent - _KEPT_BITS)
    return np.where((values == np.rint(values)) & (np.abs(values) < _LARGEST_WHOLE), values, near)


def as_arrays(bands: Sequence[Histogram]) -> dict[str, Array]:
    """Pack the bands' histograms into (band, bin) arrays for a part."""
    shape = len(bands), max(1, *(len(band.values) for band in bands))
    values, counts = np.zeros(shape), np.zeros(shape, np.int64)
    for number, band in enumerate(bands):
        values[number, : len(band.values)] = band.values
        counts[number, : len(band.counts)] = band.counts
    return {"masked": counts, "masked_values": values}


def saved_histograms(part: AnyPart) -> list[Histogram]:
    pairs = zip(part["masked_values"][:], part["masked"][:], strict=True)
    return [Histogram(values[counts > 0], counts[counts > 0]) for values, counts in pairs]
