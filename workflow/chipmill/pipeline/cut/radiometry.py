"""Computing each scene's scaling, and the `SceneRecord` that the store keeps."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from chipmill.model.bands import STANDARD_SCALE
from chipmill.model.layer import Layer
from chipmill.model.records import CoarseHistogram, SceneRecord
from chipmill.model.scene import Scene
from chipmill.pipeline.cut.histograms import Histogram, saved_histograms
from chipmill.pipeline.cut.thresholds import Thresholds, fixed_thresholds, percentile_thresholds
from chipmill.pipeline.parts import AnyPart

log = logging.getLogger(__name__)

_COARSE_STEP, _COARSE_BINS = 100, 128


def measure(layer: Layer, scene: Scene, part: AnyPart | None = None) -> SceneRecord:
    """Return a scene's record, with the thresholds of the pixels that its part counted."""
    record = SceneRecord.of(scene)
    masked = saved_histograms(part) if part and layer.needs_histogram else []
    units = record.quantification
    if layer.scale == "fixed":
        return _with_thresholds(fixed_thresholds(layer, units), record)
    if not masked:
        return record
    standard = _corrected(scene, masked, [STANDARD_SCALE] * len(units))
    histogram = CoarseHistogram(step=_COARSE_STEP, counts=[_coarse(band) for band in standard])
    record = replace(record, mask_pixels=[band.total for band in masked], histogram=histogram)
    return _with_thresholds(
        percentile_thresholds(layer, _corrected(scene, masked, units), units), record
    )


def pooled(
    layer: Layer,
    records: Mapping[int, SceneRecord],
    scenes: Sequence[Scene],
    parts: Mapping[int, AnyPart],
) -> dict[int, SceneRecord]:
    """Give every scene the thresholds of all the scenes' pooled histograms."""
    scales = {tuple(record.quantification) for record in records.values()}
    units = scales.pop() if len(scales) == 1 else (STANDARD_SCALE,) * len(layer.bands)
    total = [Histogram()] * len(layer.bands)
    for number, part in parts.items():
        raw = saved_histograms(part)
        total = [a + b for a, b in zip(total, _corrected(scenes[number], raw, units), strict=True)]
    thresholds = percentile_thresholds(layer, total, units)

    def in_record_units(record: SceneRecord) -> Thresholds:
        values = np.float32(thresholds.values * (np.array(record.quantification) / units))
        return replace(thresholds, values=tuple(np.asarray(values).tolist()))

    # A scene that was not cut may still be a row's first, whose thresholds the row is read with.
    uncut = {n: SceneRecord.of(s) for n, s in enumerate(scenes) if layer.timed and not s.unreadable}
    return {
        n: _with_thresholds(in_record_units(record), record)
        for n, record in (uncut | dict(records)).items()
    }


def like_earlier(new: SceneRecord, earlier: Sequence[SceneRecord]) -> SceneRecord:
    """Give a new scene the global thresholds that were computed from earlier scenes."""
    if alike := next((r for r in earlier if r.quantification == new.quantification), None):
        return replace(new, thresholds=alike.thresholds, fallback=alike.fallback)
    scale = np.array(new.quantification) / STANDARD_SCALE
    values = (earlier[0].standard_thresholds * scale).astype(np.float32)
    return replace(new, thresholds=values.tolist(), fallback=earlier[0].fallback)


def common_scale(records: Iterable[SceneRecord]) -> SceneRecord:
    """Return the scale to which a composite converts its scenes: the finest, without offsets."""
    finest = max(records, key=lambda record: tuple(record.quantification), default=SceneRecord())
    return SceneRecord(quantification=finest.quantification, thresholds=finest.thresholds)


def _corrected(scene: Scene, raw: Sequence[Histogram], units: Sequence[float]) -> list[Histogram]:
    """Add each band's offset, and rescale so that the band's unit is a reflectance of 1."""
    return [
        histogram.converted(band.offset, unit / band.quantification)
        for band, histogram, unit in zip(scene.bands, raw, units, strict=True)
    ]


def _with_thresholds(thresholds: Thresholds, record: SceneRecord) -> SceneRecord:
    return replace(record, thresholds=list(thresholds.values), fallback=thresholds.fallback)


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


def warn_of_mixed_units(layer: Layer, scenes: Sequence[Scene]) -> None:
    """Warn when equal stored values would mean different reflectances."""
    if layer.scale != "raw":
        return
    offsets = {tuple(band.offset for band in scene.bands): scene.id for scene in scenes}
    if len(offsets) > 1:
        examples = ", ".join(f"{name} has {min(values):g}" for values, name in offsets.items())
        log.warning(
            "The scenes' offsets differ (%s), and --scale raw does not add them, so their values "
            "cannot be compared. Use --scale reflectance.",
            examples,
        )
    if len({tuple(band.quantification for band in scene.bands) for scene in scenes}) > 1:
        log.warning(
            "The scenes' quantification values differ, so their values cannot be compared. "
            "Use --scale reflectance."
        )


def _coarse(histogram: Histogram) -> list[int]:
    bins = np.clip(histogram.values // _COARSE_STEP, 0, _COARSE_BINS - 1).astype(np.int64)
    return np.bincount(bins, histogram.counts).astype(np.int64).tolist()
