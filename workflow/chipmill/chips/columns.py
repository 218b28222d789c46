"""What the store says about each row, in SEQ order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from chipmill.chips.choose import Choices
from chipmill.chips.plan import Plan
from chipmill.model.arrays import Array
from chipmill.model.arrow import to_numpy
from chipmill.model.points import Points
from chipmill.model.schema import Status

_LINES_SHOWN = 5


def by_seq(plan: Plan, values: Array, unused: Any) -> Array:
    """Reorder a value for each table row."""
    out = np.full(plan.schema.rows, unused, values.dtype)
    out[plan.points.seq] = values
    return out


def row_columns(
    plan: Plan, choices: Choices, unreadable: Iterable[int], merged: pa.Table
) -> dict[str, Array]:
    """Join what the merge found in the pixels with what the plan knows of every row."""
    scene = by_seq(plan, choices.scene, -1)
    sceneless = np.where(np.isnan(plan.points.x), Status.NO_COORDINATES, Status.UNCOVERED)
    status = by_seq(plan, sceneless.astype(np.uint8), Status.UNUSED)
    np.copyto(status, to_numpy(merged["status"], np.uint8), where=scene >= 0)
    status[np.isin(scene, list(unreadable))] = Status.READ_ERROR
    return {
        "status": status,
        "valid_fraction": to_numpy(merged["valid_fraction"], np.float32),
        "cloud_fraction": to_numpy(merged["cloud_fraction"], np.float32),
        "scene": scene,
        "choice": by_seq(plan, choices.reason, 0),
        "candidates": by_seq(plan, np.minimum(plan.candidates, 2**16 - 1).astype(np.uint16), 0),
        **_georeference(plan, choices),
    }


def _georeference(plan: Plan, choices: Choices) -> Mapping[str, Array]:
    epsg = np.zeros(plan.schema.rows, np.int32)
    west, north, width, height = np.full((4, plan.schema.rows), np.nan)
    for number, (scene, cover) in enumerate(zip(plan.scenes, plan.covers, strict=True)):
        if scene.grid is not None:
            cover = cover.only(choices.scene[cover.points] == number)
            seq = plan.points.seq[cover.points]
            epsg[seq] = scene.epsg
            west[seq], north[seq] = scene.grid.corners(cover.rows, cover.cols)
            width[seq], height[seq] = scene.grid.pixel_width, scene.grid.pixel_height
    return {
        "epsg": epsg,
        "west": west,
        "north": north,
        "pixel_width": width,
        "pixel_height": height,
    }


def user_table(plan: Plan) -> pa.Table:
    """Return the user's columns in SEQ order; unused rows are null."""
    places = by_seq(plan, np.arange(len(plan.points.seq)), -1)
    table = plan.points.columns.replace_schema_metadata()
    if np.array_equal(places, np.arange(len(table))):
        return table
    used = pa.py_buffer(np.packbits(places >= 0, bitorder="little"))
    return table.take(pa.Array.from_buffers(pa.int64(), len(places), [used, pa.py_buffer(places)]))


def first_lines(points: Points, rows: Array) -> str:
    """Name the first few of some table rows as a person would look for them."""
    lines = points.lines[rows]
    shown = ", ".join(str(line) for line in lines[:_LINES_SHOWN])
    plural = "s" if len(lines) > 1 else ""
    return f"{points.line_word}{plural} {shown}{', …' if len(lines) > _LINES_SHOWN else ''}"
