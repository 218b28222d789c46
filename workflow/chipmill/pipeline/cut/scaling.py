"""Converting codes to stored values.

A lookup table is used where one fits, so that a new scaling needs no change to a kernel. Data is
never stored as the field's nodata value: an integer moves by one, and a pixel of floats that is 0
in every band becomes the least positive float.
"""

from __future__ import annotations

import numpy as np

from chipmill.compiling import kernel
from chipmill.errors import InputError
from chipmill.model import codes
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.bands import STANDARD_SCALE
from chipmill.model.layer import TENSORS, Layer
from chipmill.model.records import SceneRecord


def stored(layer: Layer, record: SceneRecord, encoded: Array) -> Array:
    """Return the stored values of a scene's codes, given as (band or 1, pixel)."""
    raw = codes.decode(encoded, record.dtype)
    if layer.stated_dtype:
        _require_fit(layer, raw[encoded != 0])
    values = converted(layer, record, raw)
    values = np.where(encoded == 0, np.array(layer.blank, layer.dtype), values)
    return np.ascontiguousarray(np.broadcast_to(values, (len(layer.bands), encoded.shape[1])))


def finished(layer: Layer, scale: SceneRecord, composite: Array, valid: Bools) -> Array:
    """Return the stored values of a composite, whose first axis is the band."""
    if layer.stated_dtype:
        _require_fit(layer, composite[np.broadcast_to(valid, composite.shape)])
    values = converted(layer, scale, composite.reshape(len(composite), -1))
    values = np.where(valid, values.reshape(composite.shape), np.array(layer.blank, layer.dtype))
    if least := least_value(layer):
        np.copyto(values, least, where=valid & ~values.any(axis=0))
    return values


def least_value(layer: Layer) -> float:
    """Return the value to store for a float pixel that holds data but is 0 in every band."""
    # Unclipped float32 percentiles are the original scaling, whose stored bytes must not change.
    is_original = layer.scale == "percentile" and layer.dtype == "float32" and not layer.clip
    if "float" not in layer.dtype or layer.blank != 0 or is_original or not _is_computed(layer):
        return 0
    # Some processors read a float32 below `tiny` as 0, but every float16 is above that.
    return float(max(np.finfo(layer.dtype).smallest_subnormal, np.finfo("float32").tiny))


def _is_computed(layer: Layer) -> bool:
    """Tell whether stored values are computed, and so may happen to equal the nodata value."""
    return not layer.compat and (layer.scale != "raw" or (layer.blends and layer.name != TENSORS))


def _require_fit(layer: Layer, values: Array) -> None:
    """Refuse data that the requested dtype would change by more than rounding."""
    is_float = "float" in layer.dtype
    limits = np.finfo(layer.dtype) if is_float else np.iinfo(layer.dtype)
    values = values if is_float or values.dtype.kind != "f" else np.rint(values)
    for value in (values.min(), values.max()) if values.size else ():
        if not float(limits.min) <= float(value) <= float(limits.max):
            raise InputError(
                f"The layer {layer.name} has the value {value:g}, which {layer.dtype} cannot hold. "
                f"Give a wider --layer {layer.name}.dtype, or leave it out."
            )
    if not is_float and (values == layer.blank).any():
        raise InputError(
            f"The layer {layer.name} has the value {layer.blank:g}, which marks nodata in its "
            f"{layer.dtype}. Give a wider --layer {layer.name}.dtype, or name an unused value "
            f"with --layer {layer.name}.nodata."
        )


def converted(layer: Layer, record: SceneRecord, raw: Array) -> Array:
    """Scale (band or 1, pixel) values, and convert them to the stored dtype."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = raw if layer.scale == "raw" else _scaled(layer, record, raw)
        if values.dtype.kind == "f" and np.dtype(layer.dtype).kind != "f":
            values = np.rint(values)
        values = values.astype(layer.dtype, copy=False)
    if values.dtype.kind == "f" or not _is_computed(layer):
        return values
    next_to_nodata = layer.blank - 1 if layer.blank > 0 else layer.blank + 1
    return np.where(values == layer.blank, np.array(next_to_nodata, layer.dtype), values)


def _scaled(layer: Layer, record: SceneRecord, raw: Array) -> Array:
    corrected = raw + np.array(record.offsets, float)[:, None] if any(record.offsets) else raw
    # Exact for whole numbers under 2 ** 24.
    corrected = corrected.astype(np.float32, copy=False)
    divisor = np.array(record.thresholds or record.quantification, float)[:, None]
    if layer.dtype == "uint8":
        return np.floor(np.clip(corrected * (256 / divisor), 0, 255))
    if layer.dtype == "int16":
        limits = (0, STANDARD_SCALE) if layer.clip else (-(2**15), 2**15 - 1)
        return np.clip(corrected * (STANDARD_SCALE / divisor), *limits)
    # Multiplying by the reciprocal would change a quarter of the values.
    values = corrected / divisor.astype(np.float32)
    limit = float(np.finfo(layer.dtype).max)
    return values.clip(0, 1, values) if layer.clip else values.clip(-limit, limit, values)


@kernel
def scale(raw: Array, slots: Ints, table: Array, places: Ints, out: Array) -> None:
    """Look raw (band, slot, y, x) chips up in a table, into (place, y, x, band)."""
    bands, _, size, _ = raw.shape
    for k in range(len(slots)):
        slot, chip = slots[k], out[places[k]]
        for i in range(size):
            for j in range(size):
                for band in range(bands):
                    chip[i, j, band] = table[band, raw[band, slot, i, j]]


@kernel
def lift_zeros(raw: Array, slots: Ints, least: Array, places: Ints, out: Array) -> None:
    """Where all bits of a pixel in `out` are 0, write `least` to the bands that have data."""
    bands, _, size, _ = raw.shape
    for k in range(len(slots)):
        slot, chip = slots[k], out[places[k]]
        for i in range(size):
            for j in range(size):
                zeros = 0
                while zeros < bands and chip[i, j, zeros] == 0:
                    zeros += 1
                if zeros == bands:
                    for band in range(bands):
                        if raw[band, slot, i, j] != 0:
                            chip[i, j, band] = least[0]
