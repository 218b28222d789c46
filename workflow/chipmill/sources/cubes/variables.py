"""Describing a cube's variables as rasters, one for each time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chipmill.errors import InputError
from chipmill.io.cubes.choice import is_netcdf, open_cube, reading
from chipmill.io.cubes.protocol import Variable
from chipmill.io.headers import MAX_SIDE
from chipmill.model.calendar import When
from chipmill.model.codes import work_dtype_for
from chipmill.model.layer import TENSORS, Layer
from chipmill.model.scene import File, Raster, Selector
from chipmill.sources.cubes import axes
from chipmill.sources.cubes.axes import Axis, listed
from chipmill.sources.cubes.places import Place, place_of
from chipmill.sources.cubes.times import Entry, times_of
from chipmill.sources.nodata import usual_fills, with_marks

_BLOCK_SIDE = 1024
# NetCDF leaves 9.97e36 in the floats that were never written.
_BELOW_UNWRITTEN = 9.9e36


@dataclass(frozen=True, slots=True)
class CubeBand:
    """A variable with rows and columns, or one entry along its axis of bands."""

    name: str
    variable: Variable
    entry: tuple[str, int] | None = None  # that axis, and the position on it


@dataclass(frozen=True, slots=True, kw_only=True)
class Stack:
    """A band at all its times."""

    name: str
    first: Raster
    times: Mapping[int, Entry]  # by position on the axis of time
    time_axis: int | None
    level: str  # the height or depth of its file, if that has only one

    def at(self, position: int, reach: When | None = None) -> Raster:
        selector = self.first.selector
        assert selector
        places = (position if n == self.time_axis else x for n, x in enumerate(selector.position))
        calendar = self.times[position].calendar
        selector = replace(selector, position=tuple(places), calendar=calendar, reach=reach)
        return replace(self.first, selector=selector)


@contextmanager
def described(file: File, layer: Layer) -> Iterator[Variables]:
    """Open a cube. Every error in the `with` block names the file."""
    try:
        with reading(file):
            yield Variables(file, layer)
    except InputError as error:
        if str(file) in str(error):
            raise
        raise InputError(f"{file}: {error}") from None


class Variables:
    """Reads each of a cube's coordinates once, however many variables share it."""

    def __init__(self, file: File, layer: Layer) -> None:
        self.cube, self._layer = open_cube(file), layer
        self._places: dict[tuple[object, ...], Place] = {}
        self._times: dict[str, dict[int, Entry]] = {}

    def bands(self, paths: list[str]) -> list[CubeBand]:
        """Return the bands among some variables, leaving out coordinates and their bounds."""
        bands = []
        for variable in filter(None, map(self.cube.variable, paths)):
            if len(variable.shape) < 2 or variable.dtype.kind not in "biuf":
                continue
            own = axes.axes_of(self.cube, variable)
            is_coordinate = Axis(0, variable.name, 0, variable).is_in_degrees
            if is_coordinate or not {"x", "y"} <= {axis.role for axis in own}:
                continue
            stacked = next((x for x in own if x.name in ("band", "bands") and x.length > 1), None)
            if stacked is None or stacked.name in (self._layer.select or {}):
                bands.append(CubeBand(variable.path, variable))
            else:
                labels = enumerate(axes.labels_of(self.cube, stacked))
                bands += [CubeBand(label, variable, (stacked.name, n)) for n, label in labels]
        return bands

    def stack(self, band: CubeBand) -> Stack:
        variable, own = band.variable, axes.axes_of(self.cube, band.variable)
        axes.require_small_chunks(variable)
        y, x = (next(axis for axis in own if axis.role == role) for role in "yx")
        if not 0 < min(y.length, x.length) <= max(y.length, x.length) <= 2 * MAX_SIDE:
            raise InputError(
                f"{variable.path} has {x.length:,} × {y.length:,} pixels, and a side must have "
                f"from 1 to {2 * MAX_SIDE:,}. Save another part of the cube."
            )
        chosen = self._layer.select or {}
        time = next((x for x in own if x.role == "time" and x.name not in chosen), None)
        position = tuple(0 if axis in (y, x, time) else self._position(band, axis) for axis in own)
        place = self._place(variable, y, x)
        selector = Selector(
            variable=variable.path, position=position, rows=place.rows, cols=place.cols
        )
        return Stack(
            name=band.name,
            first=self._raster(variable, place, selector),
            times=self._times_of(variable, time),
            time_axis=time.number if time else None,
            level=axes.levels_of(self.cube, variable),
        )

    def _place(self, variable: Variable, y: Axis, x: Axis) -> Place:
        stated = (repr(variable.attributes.get(key)) for key in ("grid_mapping", "proj:transform"))
        key = variable.groups[0], variable.axes, variable.shape, *stated
        if key not in self._places:
            place = place_of(self.cube, variable, y, x, self._layer.crs)
            self._places[key] = place.wrapped() if self._layer.methods[1] == "bilinear" else place
        return self._places[key]

    def _times_of(self, variable: Variable, axis: Axis | None) -> dict[int, Entry]:
        """Without an axis of time, a variable may still name its one time as a coordinate."""
        named = axes.named_coordinates(self.cube, variable)
        single = [x for x in named if not x.shape and axes.holds_times(x)]
        single.sort(key=lambda x: x.attributes.get("standard_name") != "time")
        if (coordinate := axis.coordinate if axis else next(iter(single), None)) is None:
            return {0: Entry()}
        if coordinate.path not in self._times:
            self._times[coordinate.path] = times_of(self.cube, coordinate)
        if not self._times[coordinate.path] and math.prod(coordinate.shape) != 1:
            raise InputError(f"its axis {coordinate.name} holds no valid time. Correct it.")
        return self._times[coordinate.path] or {0: Entry()}

    def _position(self, band: CubeBand, axis: Axis) -> int:
        """Return the position that the user chose on a further axis."""
        if band.entry and band.entry[0] == axis.name:
            return band.entry[1]
        wanted = (self._layer.select or {}).get(axis.name)
        if wanted is None and axis.length == 1:
            return 0
        labels = axes.labels_of(self.cube, axis)
        if wanted in labels:
            return labels.index(str(wanted))
        with suppress(ValueError):
            return labels.index(f"{float(str(wanted)):.7g}")
        if self._layer.name == TENSORS:
            raise InputError(
                f"{band.name} also has the axis {axis.name}. Cut it with --layer NAME=PATH, and "
                f"choose with --layer NAME.select.{axis.name}=VALUE."
            )
        fault = (
            f"also has the axis {axis.name}" if wanted is None else f"has no {axis.name} {wanted}"
        )
        flag = f"--layer {self._layer.name}.select.{axis.name}=VALUE"
        raise InputError(f"{band.name} {fault}. Choose with {flag}, from: {listed(labels)}.")

    def _limits(self, stated: Mapping[str, Any], variable: Variable) -> tuple[float, float] | None:
        """Return the valid range. One whose units are in doubt gives way to the user's nodata."""
        limits, name = _valid_range(stated, variable), self._layer.name
        if not (limits and _may_be_unpacked(limits, stated, variable)):
            return limits
        if self._layer.stated_nodata is not None:
            return None
        flag = "--nodata " if name == TENSORS else f"--layer {name}.nodata="
        raise InputError(
            f"the valid range of {variable.name}, from {limits[0]} to {limits[1]}, may be of its "
            "packed or of its unpacked values. To leave the range unused, name the stored values "
            f"that are missing with {flag}VALUES, or give {flag}none."
        )

    def _raster(self, variable: Variable, place: Place, selector: Selector) -> Raster:
        stated, dtype, file = variable.attributes, _dtype(variable), self.cube.file
        if "int" in dtype:
            # EOPF keeps these notes also on floats that it has already unpacked.
            stated = {**stated.get("_eopf_attrs", {}), **stated}
        limits = self._limits(stated, variable)
        has_classes = _has_classes(stated, variable, limits)
        if "float" in dtype and is_netcdf(file):
            low, high = limits or (-math.inf, math.inf)
            limits = low, min(high, _BELOW_UNWRITTEN)
        scale, offset = (
            float(stated[key]) if key in stated else None for key in ("scale_factor", "add_offset")
        )
        raster = Raster(
            file=file,
            selector=replace(selector, valid_range=limits, has_classes=has_classes),
            crs=place.crs,
            grid=place.grid,
            block_height=min(variable.chunks[place.rows.axis], _BLOCK_SIDE),
            block_width=min(variable.chunks[place.cols.axis], _BLOCK_SIDE),
            driver="cube",
            dtype=dtype,
            work_dtype=work_dtype_for(dtype),
            scale=scale,
            offset=offset,
            unit=str(stated.get("units", "")).strip(),
            nbytes=place.grid.area * variable.dtype.itemsize // 2,
            stamp=self.cube.stamp,
            sidecar_version=self.cube.chunks_version(variable) or "",
        )
        keys = "_FillValue", "missing_value", "fill_value", "nodata"
        marks = (x for key in keys for x in _numbers(stated.get(key), variable))
        raster, layer = with_marks(raster, marks), self._layer
        # xarray gives all floats a fill of NaN, whatever else marks their gaps.
        is_unmarked = raster.nodata == math.inf and not raster.fills
        if is_unmarked and layer.name != TENSORS and layer.stated_nodata is None:
            return replace(raster, fills=usual_fills(dtype))
        return raster


def _has_classes(
    stated: Mapping[str, Any], variable: Variable, limits: tuple[float, float] | None
) -> bool:
    """Tell whether a variable holds classes. Flags outside its valid range do not count."""
    flags = _numbers(stated.get("flag_values", stated.get("flag_masks")), variable)
    low, high = limits or (-math.inf, math.inf)
    return stated.get("scale_factor", 1) == 1 and any(low <= flag <= high for flag in flags)


def _is_marked_unsigned(variable: Variable) -> bool:
    return (
        variable.dtype.kind == "i" and str(variable.attributes.get("_Unsigned")).lower() == "true"
    )


def _dtype(variable: Variable) -> str:
    dtype = variable.dtype
    if dtype.kind == "b" or _is_marked_unsigned(variable):
        return f"uint{8 * dtype.itemsize}"
    return "float32" if dtype.name == "float16" else dtype.name


def _numbers(value: Any, variable: Variable) -> list[float]:
    """Return the numbers in an attribute. Those of an `_Unsigned` variable are stored signed."""
    numbers = []
    for each in value if isinstance(value, list) else [value]:
        with suppress(TypeError, ValueError):
            numbers.append(each if isinstance(each, int) else float(each))
    turn = 2 ** (8 * variable.dtype.itemsize) if _is_marked_unsigned(variable) else 0
    return [x + turn if -turn // 2 <= x < 0 else x for x in numbers]


def _valid_range(stated: Mapping[str, Any], variable: Variable) -> tuple[float, float] | None:
    """Return the limits of stored values. Those of another type are often of other units."""
    ends = stated.get("valid_range") or [stated.get("valid_min"), stated.get("valid_max")]
    kind = float if variable.dtype.kind == "f" else int
    is_packed_float = kind is float and stated.get("scale_factor", 1) != 1
    if is_packed_float or not isinstance(ends, list) or len(ends) != 2:
        return None
    low, high = (_numbers(end, variable) if isinstance(end, kind) else [] for end in ends)
    return (min(low, default=-math.inf), max(high, default=math.inf)) if low or high else None


def _may_be_unpacked(
    limits: tuple[float, float], stated: Mapping[str, Any], variable: Variable
) -> bool:
    """Tell whether the valid range of packed integers also makes sense in unpacked units.

    CF's range has the variable's own type and is packed, but xarray keeps an unpacked range when it
    packs. Zarr's attributes have no type.
    """
    scale, offset = float(stated.get("scale_factor", 1)), float(stated.get("add_offset", 0))
    if variable.dtype.kind not in "iu" or (scale, offset) == (1, 0) or not scale:
        return False
    keys = stated.keys() & {"valid_range", "valid_min", "valid_max"}
    types = (variable.attribute_types.get(key) for key in keys)
    if all(x is not None and x.itemsize == variable.dtype.itemsize for x in types):
        return False
    held, ends = np.iinfo(_dtype(variable)), [end for end in limits if math.isfinite(end)]
    packed = [round((end - offset) / scale) for end in ends]
    # A packing that was fitted to the range may miss its ends by one.
    return packed != ends and all(held.min - 1 <= end <= held.max + 1 for end in packed)
