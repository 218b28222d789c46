"""Each scene's scaling, and the record of it that the store keeps."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from chipmill.chips.parts import Part
from chipmill.chips.thresholds import (
    MIN_MASK_PIXELS,
    Histogram,
    fixed_thresholds,
    percentile_thresholds,
)
from chipmill.model.recipe import Recipe
from chipmill.model.scene import Scene

log = logging.getLogger(__name__)

_USUAL_OFFSET = -1000
_DARK_BANDS = ("B04", "B02", "B03")
_COARSE_STEP, _COARSE_BINS = 100, 128


def describe(scene: Scene) -> dict[str, Any]:
    """A scene's entry in the root attributes, before any pixel is known."""
    return {
        "id": scene.id,
        "source": scene.source,
        "acquired": scene.acquired and scene.acquired.isoformat(),
        "crs": scene.crs,
        "grid": scene.grid and asdict(scene.grid),
        "offsets": [band.offset for band in scene.bands],
        "offset_source": scene.offset_source,
        "quantification": [band.quantification for band in scene.bands],
        "thresholds": None,
        "fallback": None,
        "mask_pixels": None,
        "histogram": None,
        "error": None,
    }


def measure(
    recipe: Recipe, scenes: Sequence[Scene], parts: Mapping[int, Part]
) -> dict[int, dict[str, Any]]:
    """Return the entry of each scene that has a part, with its thresholds."""
    entries: dict[int, dict[str, Any]] = {}
    pooled = [Histogram(0, np.zeros(0, np.int64))] * len(recipe.bands)
    for number, part in sorted(parts.items()):
        scene = scenes[number]
        entry = entries[number] = describe(scene)
        masked = _histograms(recipe, scene, part, "masked") if recipe.needs_histogram else []
        enough = masked and min(band.total for band in masked) >= MIN_MASK_PIXELS
        if recipe.offset is None and not recipe.compat:
            _check_offset(scene, masked if enough else _histograms(recipe, scene, part, "sampled"))
        if masked:
            entry["mask_pixels"] = [band.total for band in masked]
            entry["histogram"] = {"step": _COARSE_STEP, "counts": [_coarse(h) for h in masked]}
            found = percentile_thresholds(recipe, masked)
            entry |= {"thresholds": list(found.values), "fallback": found.fallback}
            pooled = [a + b for a, b in zip(pooled, masked, strict=True)]
        elif recipe.scale == "fixed":
            entry["thresholds"] = list(fixed_thresholds(recipe).values)
    if recipe.needs_histogram and recipe.thresholds == "global":
        found = percentile_thresholds(recipe, pooled)
        for entry in entries.values():
            entry |= {"thresholds": list(found.values), "fallback": found.fallback}
    for entry in entries.values():
        if entry["fallback"]:
            log.warning(
                "%s uses the fixed fallback thresholds (%s), because %s. --mask-classes or "
                "--thresholds global may give it better ones.",
                entry["id"],
                ", ".join(f"{value:g}" for value in entry["thresholds"]),
                entry["fallback"],
            )
    return entries


def _histograms(recipe: Recipe, scene: Scene, part: Part, name: str) -> list[Histogram]:
    return [
        Histogram.of_band(counts, band.offset, keep_zeros=bool(recipe.compat))
        for band, counts in zip(scene.bands, part[name][:], strict=True)
    ]


def _coarse(histogram: Histogram) -> list[int]:
    """Counts from 0 up in even steps, for the report; the end bins take what lies beyond."""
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


def warn_of_mixed_units(recipe: Recipe, scenes: Sequence[Scene]) -> None:
    """Warn when equal stored values would mean different reflectances."""
    offsets = {tuple(band.offset for band in scene.bands): scene.id for scene in scenes}
    if recipe.scale == "raw" and len(offsets) > 1:
        examples = ", ".join(f"{name} has {min(values)}" for values, name in offsets.items())
        log.warning(
            "The scenes' offsets differ (%s), and --scale raw does not add them, so their values "
            "cannot be compared. Use --scale reflectance.",
            examples,
        )
    units = {tuple(band.quantification for band in scene.bands) for scene in scenes}
    per_scene = recipe.needs_histogram and recipe.thresholds == "scene"
    if len(units) > 1 and recipe.scale != "reflectance" and not per_scene:
        log.warning(
            "The scenes' quantification values differ, so their values cannot be compared. "
            "Use --scale reflectance."
        )
