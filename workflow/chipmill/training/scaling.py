"""How a field's stored values are scaled, so that statistics are applied only to like values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from chipmill.model.arrays import Floats
from chipmill.model.layer import TENSORS
from chipmill.model.schema import Field
from chipmill.training.provenance import Packing, Provenance

# The settings that change the values of `tensors`, beside the scale itself.
_SETTINGS = {
    "percentile": ("percentile", "factor", "clip"),
    "fixed": ("fixed_thresholds", "clip"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Scaling:
    settings: dict[str, Any]  # those with which `tensors` was cut, or an index's formula
    packings: frozenset[Packing]  # of the scenes, if the values are raw
    white_levels: tuple[float, ...]
    units: tuple[str, ...] = ()  # of a layer's bands, where its files state them
    # Each band's threshold in reflectance × 10,000, if they are fixed or were pooled.
    thresholds: tuple[float, ...] = ()

    def difference(self, trained: Scaling, *, scaled: bool) -> str | None:
        """Return why statistics of `trained` do not fit these values, or None if they fit.

        `scaled` statistics are fractions of the white level, and so fit any bit depth.
        """
        # Equal thresholds give equal values, however they were arrived at.
        alike = self.thresholds and self.thresholds == trained.thresholds
        for name in ["clip"] if alike else dict.fromkeys([*self.settings, *trained.settings]):
            here, there = self.settings.get(name), trained.settings.get(name)
            if here != there and name == "scale":
                return f"its scale is {here} here and {there} there, so cut it with --scale {there}"
            if here != there:
                return f"its {name} is {here} here and {there} there"
        for here, there in zip(self.units, trained.units, strict=False):
            if here and there and here != there:
                return (
                    f"it is in {here} here and in {there} there (if these are two spellings of "
                    "one unit, give the layer's `unit`)"
                )
        if trained.packings and (others := self.packings - trained.packings):
            offsets, units = min(others)
            return (
                f"it holds raw values with offsets {list(offsets)} and quantification "
                f"{list(units)}, which no scene there has"
            )
        if scaled:
            fits = bool(self.white_levels)
        else:  # raw values are the same numbers in any type
            fits = self.white_levels == trained.white_levels or self.settings.get("scale") == "raw"
        if not fits:
            here, there = (_listed(scaling.white_levels) for scaling in (self, trained))
            return f"its white level is {here} here and {there} there"
        return None


def scaling_of(provenance: Provenance, field: Field, white_levels: Floats) -> Scaling:
    tensors, settings = provenance.layer(TENSORS), {}
    packings: frozenset[Packing] = frozenset()
    thresholds: tuple[float, ...] = ()
    stored = slice(len(field.channels))  # the other bands were read for indices
    if tensors and field.name == TENSORS:
        names = ("scale", *_SETTINGS.get(tensors.scale, ()))
        settings = {name: getattr(tensors, name) for name in names}
        thresholds = provenance.pooled[stored]
        if tensors.scale == "fixed":
            thresholds = tuple(tensors.fixed_thresholds[band] for band in tensors.stored_bands)
        if tensors.scale == "raw":
            packings = frozenset((add[stored], unit[stored]) for add, unit in provenance.packings)
    for index in tensors.index_fields if tensors else ():
        if index.name == field.name:
            settings = {"formula": index.formula}
    return Scaling(
        settings=settings,
        packings=packings,
        white_levels=tuple(np.unique(white_levels[np.isfinite(white_levels)]).tolist()),
        units=provenance.units.get(field.name, ()),
        thresholds=thresholds,
    )


def _listed(levels: tuple[float, ...]) -> str:
    return " or ".join(f"{level:,.0f}" for level in levels) or "none"
