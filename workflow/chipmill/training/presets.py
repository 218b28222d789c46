"""The inputs of the foundation models Prithvi-EO-2.0, Clay and TerraMind 1.0.

The means and deviations are those of each model's pretraining, as its makers publish them. All are
of reflectance without the offset that ESA has added since 2022.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from chipmill.errors import InputError
from chipmill.model.arrays import Array
from chipmill.model.bands import RESOLUTIONS
from chipmill.model.layer import TENSORS
from chipmill.model.recipe import Recipe
from chipmill.model.schema import Field
from chipmill.training.batch import Transform
from chipmill.training.geometry import Crop, Resize, as_size
from chipmill.training.standardize import Modality, Standardize
from chipmill.training.whereabouts import Whereabouts, clay_coordinates, prithvi_coordinates

IMAGE = "image"
# Clay multiplies `gsd` with a tensor on the CPU, wherever the model itself is.
ON_HOST = ("gsd",)


@dataclass(frozen=True, kw_only=True)
class Preset:
    """What a model takes."""

    name: str
    layout: Literal["NCHW", "NCTHW"] = "NCHW"
    optical: tuple[Modality, ...]  # `tensors` is the last of these whose bands it has
    band_names: tuple[str, ...] = ()  # the bands to cut, if not by Sentinel-2's numbers
    # A model that has these takes a dict of images, in which further layers may appear.
    others: tuple[Modality, ...] = ()
    coordinates: Callable[[Whereabouts], dict[str, Array]] | None = None
    constants: Mapping[str, tuple[float, ...]] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        """The config keys that cut chips which fit."""
        bands = self.band_names or self.optical[0].bands
        return {"bands": list(bands), "scale": "reflectance", "dtype": "int16"}

    @property
    def remedy(self) -> str:
        settings = self.settings | {"bands": ",".join(self.settings["bands"])}
        flags = " ".join(f"--{name} {value}" for name, value in settings.items())
        return (
            f"To cut chips that fit, run your `chipmill run` command again with `{flags}` and a "
            "new output" + ("." if "T" in self.layout else ", and without --every.")
        )

    def for_level_1c(self) -> Preset:
        """Return the preset for Level-1C scenes, which must not be taken for Level-2A."""
        return replace(self, optical=self.optical[-1:])

    def fit(
        self, fields: Mapping[str, Field], recipe: Recipe | None, before: Iterable[Transform] = ()
    ) -> FittedPreset:
        """Choose the fields that the model takes, or refuse chips that it cannot take.

        `fields` must not hold a target. `before` are the transforms that precede the preset's.
        """
        if fault := self._fault(fields, recipe):
            raise InputError(f"These chips do not fit {self.name}: {fault}. {self.remedy}")
        tensors = fields[TENSORS]
        chosen = {TENSORS: [x for x in self.optical if not x.missing_from(tensors.channels)][-1]}
        for name, spec in fields.items():
            if name == TENSORS or not (modality := self._modality_of(spec)):
                continue
            if twin := next((other for other in chosen if chosen[other] == modality), None):
                raise InputError(
                    f"Both {twin} and {name} could be the {modality.name} of {self.name}. Name the "
                    "fields to use, as in fields=['tensors', 'dem']."
                )
            if spec.steps:
                raise InputError(
                    f"These chips do not fit {self.name}: {name} is a series. {self.remedy}"
                )
            chosen[name] = modality
        return FittedPreset(self, chosen, _pixel_growth(tensors, before))

    def _fault(self, fields: Mapping[str, Field], recipe: Recipe | None) -> str | None:
        layer, tensors = recipe.tensors if recipe else None, fields.get(TENSORS)
        if layer is None or tensors is None:
            return "they have no field `tensors` that was cut from scenes"
        faults = []
        if missing := self.optical[0].missing_from(tensors.channels):
            faults.append(f"they lack {', '.join(missing)}")
        if layer.scale not in ("reflectance", "raw"):
            faults.append(f"they hold {layer.scaled_units} instead of reflectance")
        if tensors.steps and "T" not in self.layout:
            faults.append("they are a series, but the model takes one date")
        return "; ".join(faults)

    def _modality_of(self, spec: Field) -> Modality | None:
        """Recognise a layer by its name, such as `dem`, or else by its bands."""
        if spec.role != "image" or not spec.is_picture:
            return None
        for modality in sorted(self.others, key=lambda each: each.name != spec.name.upper()):
            if modality.bands and not modality.missing_from(spec.channels):
                return modality
            if not modality.bands and modality.name == spec.name.upper():
                return modality
        return None


@dataclass(frozen=True)
class FittedPreset:
    """A preset, with the modality that each field of some chips provides."""

    preset: Preset
    modalities: Mapping[str, Modality]
    pixel_growth: float  # how many times wider the transforms make a pixel

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(self.modalities)

    @property
    def steps(self) -> tuple[Transform, ...]:
        """The transforms that follow all others."""
        return tuple(
            Standardize(field=name, modality=modality, remedy=self.preset.remedy)
            for name, modality in self.modalities.items()
        )

    def inputs(self, batch: Mapping[str, Array], chips: Whereabouts) -> dict[str, Any]:
        """Return the model's first argument under "image", beside its keyword arguments.

        `batch` has been through `steps`, and has the preset's layout.
        """
        preset, images = self.preset, {x.name: batch[name] for name, x in self.modalities.items()}
        chips = replace(chips, pixel_metres=chips.pixel_metres * self.pixel_growth)
        further = {**(preset.coordinates(chips) if preset.coordinates else {}), **preset.constants}
        return {
            IMAGE: images if preset.others else batch[TENSORS],
            **{key: np.asarray(values, np.float32) for key, values in further.items()},
        }


def _pixel_growth(tensors: Field, steps: Iterable[Transform]) -> float:
    side, growth = tensors.picture[0] or 1, 1.0
    for step in steps:
        if isinstance(step, Crop | Resize):
            old, side = side, as_size(type(step).__name__, step.size)[0]
            growth *= old / side if isinstance(step, Resize) else 1
    return growth


def _sentinel2(*left_out: str) -> tuple[str, ...]:
    return tuple(band for band in RESOLUTIONS if band not in left_out)


# fmt: off
_PRITHVI = Preset(
    name="prithvi",
    layout="NCTHW",
    optical=(
        Modality(
            name="HLS",
            bands=("B02", "B03", "B04", "B8A", "B11", "B12"),
            mean=(1087, 1342, 1433, 2734, 1958, 1363),
            std=(2248, 2179, 2178, 1850, 1242, 1049),
        ),
    ),
    # Landsat and HLS have these bands under other numbers.
    band_names=("blue", "green", "red", "nir08", "swir16", "swir22"),
    coordinates=prithvi_coordinates,
)
_CLAY = Preset(
    name="clay",
    optical=(
        Modality(
            name="sentinel-2-l2a",
            bands=_sentinel2("B01", "B09", "B10"),
            mean=(1105, 1355, 1552, 1887, 2422, 2630, 2743, 2785, 2388, 1835),
            std=(1809, 1757, 1888, 1870, 1732, 1697, 1742, 1648, 1470, 1379),
        ),
    ),
    coordinates=clay_coordinates,
    # Each band's wavelength in micrometres.
    constants={"waves": (0.493, 0.56, 0.665, 0.704, 0.74, 0.783, 0.842, 0.865, 1.61, 2.19)},
)
_TERRAMIND = Preset(
    name="terramind",
    optical=(
        Modality(
            name="S2L2A",
            bands=_sentinel2("B10"),
            mean=(1390.458, 1503.317, 1718.197, 1853.91, 2199.1, 2779.975, 2987.011, 3083.234,
                  3132.22, 3162.988, 2424.884, 1857.648),
            std=(2106.761, 2141.107, 2038.973, 2134.138, 2085.321, 1889.926, 1820.257, 1871.918,
                 1753.829, 1797.379, 1434.261, 1334.311),
        ),
        Modality(
            name="S2L1C",
            bands=_sentinel2(),
            mean=(2357.089, 2137.385, 2018.788, 2082.986, 2295.651, 2854.537, 3122.849, 3040.56,
                  3306.481, 1473.847, 506.07, 2472.825, 1838.929),
            std=(1624.683, 1675.806, 1557.708, 1833.702, 1823.738, 1733.977, 1732.131, 1679.732,
                 1727.26, 1024.687, 442.165, 1331.411, 1160.419),
        ),
    ),
    others=(
        Modality(name="S1RTC", quantity="backscatter", bands=("VV", "VH"),
                 mean=(-10.93, -17.329), std=(4.391, 4.459)),
        Modality(name="S1GRD", quantity="backscatter", bands=("VV", "VH"),
                 mean=(-12.599, -20.293), std=(5.195, 5.890)),
        Modality(name="DEM", quantity="height", mean=(670.665,), std=(951.272,)),
    ),
)
# fmt: on
PRESETS = {preset.name: preset for preset in (_PRITHVI, _CLAY, _TERRAMIND)}


def preset_named(name: str) -> Preset:
    if not isinstance(name, str) or name.lower() not in PRESETS:
        raise InputError(f"There is no preset {name!r}. The presets are {', '.join(PRESETS)}.")
    return PRESETS[name.lower()]
