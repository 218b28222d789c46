"""Each scene's scaling, and the record of it that the store keeps."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from chipmill.chips.cut.thresholds import (
    MIN_MASK_PIXELS,
    Histogram,
    Thresholds,
    fixed_thresholds,
    percentile_thresholds,
)
from chipmill.chips.parts import Part
from chipmill.model.layer import Layer
from chipmill.model.records import CoarseHistogram, SceneRecord
from chipmill.model.scene import Scene

log = logging.getLogger(__name__)

_USUAL_OFFSET = -1000
_DARK_BANDS = ("B04", "B02", "B03")
_COARSE_STEP, _COARSE_BINS = 100, 128


def measure(layer: Layer, scene: Scene, part: Part) -> SceneRecord:
    """Return a scene's record, with the thresholds of its own pixels."""
    record = SceneRecord.of(scene)
    masked = _histograms(layer, scene, part, "masked") if layer.needs_histogram else []
    enough = masked and min(band.total for band in masked) >= MIN_MASK_PIXELS
    if layer.offset is None and not layer.compat:
        _check_offset(scene, masked if enough else _histograms(layer, scene, part, "sampled"))
    if layer.scale == "fixed":
        return _with(fixed_thresholds(layer), record)
    if not masked:
        return record
    histogram = CoarseHistogram(step=_COARSE_STEP, counts=[_coarse(band) for band in masked])
    record = replace(record, mask_pixels=[band.total for band in masked], histogram=histogram)
    return _with(percentile_thresholds(layer, masked), record)


def pooled(
    layer: Layer,
    records: Mapping[int, SceneRecord],
    scenes: Sequence[Scene],
    parts: Mapping[int, Part],
) -> dict[int, SceneRecord]:
    """Give all the scenes the thresholds of their histograms together."""
    total = [Histogram(0, np.zeros(0, np.int64))] * len(layer.bands)
    for number, part in parts.items():
        own = _histograms(layer, scenes[number], part, "masked")
        total = [a + b for a, b in zip(total, own, strict=True)]
    found = percentile_thresholds(layer, total)
    return {number: _with(found, record) for number, record in records.items()}


def _with(found: Thresholds, record: SceneRecord) -> SceneRecord:
    return replace(record, thresholds=list(found.values), fallback=found.fallback)


def warn_of_fallbacks(records: Iterable[SceneRecord]) -> None:
    for record in records:
        if record.fallback:
            log.warning(
                "%s uses the fixed fallback thresholds (%s), because %s. --mask-classes or "
                "--thresholds global may give it better ones.",
                record.id,
                ", ".join(f"{value:g}" for value in record.thresholds or ()),
                record.fallback,
            )


def _histograms(layer: Layer, scene: Scene, part: Part, name: str) -> list[Histogram]:
    return [
        Histogram.of_band(counts, band.offset, keep_zeros=bool(layer.compat))
        for band, counts in zip(scene.bands, part[name][:], strict=True)
    ]


def _coarse(histogram: Histogram) -> list[int]:
    values = histogram.first + np.arange(len(histogram.counts))
    bins = np.clip(values // _COARSE_STEP, 0, _COARSE_BINS - 1)
    return np.bincount(bins, histogram.counts).astype(np.int64).tolist()


def _check_offset(scene: Scene, histograms: Sequence[Histogram]) -> None:
    """Warn when the darkest pixels are not where the offset says that they should be."""
    seen = {b.name: (b, h) for b, h in zip(scene.bands, histograms, strict=True) if h.total >= 200}
    for name, (band, histogram) in seen.items():
        # Dark water is corrected to a little below zero, but a tenth of a scene never is by much.
        if band.offset < 0 and (low := histogram.percentile(10)) < -200:
            log.warning(
                "%s: the offset %d (from %s) takes a tenth of %s to %.0f or less, so it seems to "
                "be applied already. If so, pass --offset 0.",
                *(scene.id, band.offset, scene.offset_source, name, low),
            )
            return
    dark = next((name for name in _DARK_BANDS if name in seen), None)
    if dark is None or any(band.offset for band in scene.bands):
        return
    lows = {name: histogram.percentile(1) for name, (_, histogram) in seen.items()}
    # Bare ground and cloud are brighter than this, and plants and water far darker.
    if min(lows.values()) > -_USUAL_OFFSET - 100 and lows[dark] < -_USUAL_OFFSET + 600:
        log.warning(
            "%s: the offset is 0 (from %s), but the darkest pixels of %s are near %.0f, as if "
            "they still held ESA's offset. If so, pass --offset %d.",
            *(scene.id, scene.offset_source, dark, lows[dark], _USUAL_OFFSET),
        )


def warn_of_mixed_units(layer: Layer, scenes: Sequence[Scene]) -> None:
    """Warn when equal stored values would mean different reflectances."""
    offsets = {tuple(band.offset for band in scene.bands): scene.id for scene in scenes}
    if layer.scale == "raw" and len(offsets) > 1:
        examples = ", ".join(f"{name} has {min(values)}" for values, name in offsets.items())
        log.warning(
            "The scenes' offsets differ (%s), and --scale raw does not add them, so their values "
            "cannot be compared. Use --scale reflectance.",
            examples,
        )
    units = {tuple(band.quantification for band in scene.bands) for scene in scenes}
    per_scene = layer.needs_histogram and layer.thresholds == "scene"
    if len(units) > 1 and layer.scale != "reflectance" and not per_scene:
        log.warning(
            "The scenes' quantification values differ, so their values cannot be compared. "
            "Use --scale reflectance."
        )
