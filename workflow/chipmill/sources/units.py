"""How a raster layer's values are stored: their units, their type and their nodata value."""

from __future__ import annotations

import logging
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from chipmill.errors import InputError
from chipmill.model.codes import fill_value_of, holds, widened_dtype
from chipmill.model.layer import Layer
from chipmill.model.scene import Raster, Scene

log = logging.getLogger(__name__)

_UNPACKED = 1.0, 0.0
# Units that are known to differ, each with a pattern for its spellings.
_UNITS = {
    "K": r"k|kelvins?|deg(rees?)?[ _]?k(elvin)?",
    "°C": r"c|celsius|(°|deg(rees?)?)[ _]?c(elsius)?",
    "°F": r"f|fahrenheit|(°|deg(rees?)?)[ _]?f(ahrenheit)?",
    "mm": r"mm|millimet(re|er)s?",
    "cm": r"cm|centimet(re|er)s?",
    "m": r"m|met(re|er)s?",
    "km": r"km|kilomet(re|er)s?",
    "in": r"in|inch(es)?",
    "ft": r"ft|(us survey )?(foot|feet)",
    "Pa": r"pa|pascals?",
    "hPa": r"hpa|mbar|millibars?",
    "%": r"%|percent",
    "dB": r"db|decibels?",
    "1": r"1|linear|fraction",
}


def unpacking(raster: Raster, layer: Layer) -> Raster:
    """Have a band's own scale and offset applied as it is read, unless the layer stays packed."""
    packing = _packing(raster)
    if not all(map(math.isfinite, packing)) or packing[0] == 0:
        if layer.units == "packed":
            return replace(raster, scale=None, offset=None)
        raise InputError(
            f"{raster.file} states a scale of {packing[0]:g} and an offset of {packing[1]:g}, "
            f"which would leave no values. --layer {layer.name}.scale=raw takes the pixels as "
            "they are."
        )
    if packing == _UNPACKED or layer.units == "packed":
        return raster
    return replace(raster, packing=packing)


def _packing(raster: Raster) -> tuple[float, float]:
    return 1.0 if raster.scale is None else float(raster.scale), float(raster.offset or 0)


def work_dtype_of(layer: Layer, rasters: Sequence[Raster]) -> str:
    """Return the dtype in which a layer's files are combined. Only integers are rounded."""
    common = _common_dtype(rasters)
    if "float" in layer.dtype:
        common = np.result_type(common, "float32").name
    return widened_dtype(common)


def _common_dtype(rasters: Sequence[Raster]) -> str:
    floats = ["float32"] if any(raster.packing for raster in rasters) else []
    return np.result_type(*{raster.dtype for raster in rasters}, *floats).name


def with_storage(layer: Layer, tiles: Sequence[Mapping[int, Raster]]) -> Layer:
    """Give a layer the units, the dtype and the nodata value that suit its files' bands."""
    rasters = [raster for tile in tiles for raster in tile.values()]
    common = _common_dtype(rasters)
    dtype, nodata = layer.stated_dtype or common, _shared_mark(rasters)
    if layer.composite in ("mean", "sum"):
        # The result may have a fraction, outgrow the files' type, or equal their nodata value.
        common = np.result_type(common, "float32").name
        dtype, nodata = layer.stated_dtype or common, None
    if nodata is None or not holds(dtype, nodata) or "float" in (layer.stated_dtype or ""):
        # Every value of the files' type may be data, so nodata needs a wider type.
        if layer.stated_dtype is None:
            dtype = "uint16" if common == "uint8" else widened_dtype(common)
            dtype = common if common == "uint64" else dtype
        nodata = int(np.iinfo(dtype).min) if dtype.startswith("int") else fill_value_of(dtype)
    elif "float" in dtype:
        # A text header can state a value that the dtype holds only approximately.
        nodata = float(np.dtype(dtype).type(nodata))
    layer = replace(
        _with_units(layer, tiles), dtype=dtype, nodata=None if math.isnan(nodata) else nodata
    )
    if any(names := _unit_names(layer, tiles)):
        listed = ", ".join(list(dict.fromkeys(filter(None, names)))[:8])
        origins = layer.origins | {"units": f"{layer.origins['units']}, in {listed}"}
        layer = replace(layer, origins=origins, unit_names=tuple(map(_factors, names)))
    is_widened_picture = common == "uint8" and dtype != "uint8" and not layer.label
    return replace(layer, white_level=255) if is_widened_picture else layer


def as_floats(layer: Layer, scenes: Sequence[Scene]) -> tuple[Layer, tuple[Scene, ...]]:
    """Store a layer of integers as floats, and read its files so, to keep a mean's fraction."""
    dtype = np.result_type(*{x.dtype for scene in scenes for x in scene.band_rasters}, "f4").name

    def floated(raster: Raster) -> Raster:
        return replace(raster, work_dtype=dtype, pieces=tuple(map(floated, raster.pieces)))

    white_level = 255 if layer.dtype == "uint8" else layer.white_level
    float_scenes = tuple(
        replace(x, bands=tuple(replace(b, rasters=tuple(map(floated, b.rasters))) for b in x.bands))
        for x in scenes
    )
    return replace(layer, dtype=dtype, nodata=None, white_level=white_level), float_scenes


def _unit_names(layer: Layer, tiles: Sequence[Mapping[int, Raster]]) -> list[str]:
    """Return each band's stated unit, and refuse files whose units differ in one band."""
    by_channel: dict[int, dict[str, tuple[str, Raster]]] = {}
    for channel, raster in (item for tile in tiles for item in tile.items()):
        if name := _unit_name(layer.stated_unit or raster.unit or ""):
            by_channel.setdefault(channel, {}).setdefault(_factors(name), (name, raster))
    for units in (each for each in by_channel.values() if len(each) > 1):
        (_, one), (_, other), *_ = units.values()
        raise InputError(
            f"{one.file} is in {one.unit}, but {other.file} is in {other.unit}, so their values "
            "cannot share a layer. Make a layer of each, with a glob. If these are two spellings "
            f"of one unit, give it with --layer {layer.name}.unit=UNIT."
        )
    names = {channel: next(iter(units.values()))[0] for channel, units in by_channel.items()}
    return [names.get(channel, "") for channel in range(max(names, default=-1) + 1)]


@cache
def _unit_name(text: str) -> str:
    return next((name for name, x in _UNITS.items() if re.fullmatch(x, text.lower())), text)


@cache
def _factors(unit: str) -> str:
    """Spell a compound unit in one way: `W/m^2`, `W m**-2` and `W.m-2` all become `W m-2`."""
    plain = re.sub(r"\*\*|\^", "", unicodedata.normalize("NFKC", unit).replace("−", "-"))
    plain = re.sub(r"\s*/\s*([^\W\d]+)(\d*)", lambda m: f" {m[1]}-{m[2] or 1}", plain)
    return " ".join(re.split(r"[\s*·]+|(?<=\w)\.(?=\D)", plain))


def _shared_mark(rasters: Sequence[Raster]) -> float | None:
    """Return a value that is missing in every file, and so cannot be mistaken for data."""
    if any(raster.packing for raster in rasters):
        return None
    kinds = {(raster.dtype, raster.missing_values) for raster in rasters}
    # NaN suits floats better than a fill that no file states.
    stated = (raster for raster in rasters if "int" in raster.dtype or raster.nodata != math.inf)
    for mark in dict.fromkeys(mark for raster in stated for mark in raster.missing_values):
        if all(mark in marks or not holds(dtype, mark) for dtype, marks in kinds):
            return mark
    return None


def _with_units(layer: Layer, tiles: Sequence[Mapping[int, Raster]]) -> Layer:
    packings = {_packing(raster) for tile in tiles for raster in tile.values()}
    if packings == {_UNPACKED}:
        return replace(layer, units=None, origins=layer.origins | {"units": "the files' values"})
    origin = "each file's own scale and offset"
    if len(packings) == 1:
        origin = "the files' scale of {:g} and offset of {:g}".format(*packings.pop())
    if layer.units != "packed":
        return replace(layer, origins=layer.origins | {"units": f"physical, by {origin}"})
    firsts: dict[int, Raster] = {}
    for channel, raster in (item for tile in tiles for item in tile.items()):
        if _packing(first := firsts.setdefault(channel, raster)) != _packing(raster):
            one, other = (
                "{} has a scale of {:g} and an offset of {:g}".format(x.file, *_packing(x))
                for x in (first, raster)
            )
            raise InputError(
                f"{one}, but {other}, so their raw values cannot share a layer. Leave out "
                "scale=raw."
            )
    scales, offsets = zip(*(_packing(firsts[channel]) for channel in sorted(firsts)), strict=True)
    origins = layer.origins | {"units": f"packed (scale: raw), without {origin}"}
    return replace(layer, packed_scales=scales, packed_offsets=offsets, origins=origins)


def sensor_units_origin(layer: Layer, scenes: Sequence[Scene]) -> str:
    """Say what the values of `tensors` are, and what gave the scenes' offsets and scales."""
    if layer.scale == "raw":
        return "the files' values (--scale raw)"
    offsets = sorted({scene.offset_source for scene in scenes if scene.bands})
    scales = sorted({scene.quantification_source for scene in scenes if scene.bands})
    return (
        f"{layer.scaled_units} (offset: {', '.join(offsets[:3])}; scale: {', '.join(scales[:3])})"
    )
