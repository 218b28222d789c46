"""What the store says about each row, in SEQ order."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from chipmill.chips.plan.choose import Chosen
from chipmill.chips.plan.covers import Plan
from chipmill.model.arrays import Array, Ints
from chipmill.model.arrow import to_numpy
from chipmill.model.samples import Samples
from chipmill.model.schema import Choice, Status

_LINES_SHOWN = 5


def by_seq(plan: Plan, values: Array, unused: Any) -> Array:
    """Reorder a value for each table row."""
    out = np.full(plan.schema.rows, unused, values.dtype)
    out[plan.samples.seq] = values
    return out


def planned_columns(plan: Plan, chosen: Chosen) -> dict[str, Array]:
    """Return the columns that say where each row comes from, which a rerun compares."""
    picks, rows = chosen.picks, plan.schema.rows
    return {
        "scene": picks.of_rows(picks.scene, rows, -1),
        "choice": picks.of_rows(picks.reason, rows, Choice.NONE),
        "candidates": by_seq(plan, np.minimum(plan.candidates, 2**16 - 1).astype(np.uint16), 0),
        **chosen.frames.columns,
    }


def row_status(plan: Plan, scene: Ints, unreadable: Iterable[int], merged: pa.Table) -> Array:
    """Join what the merge found in the pixels with what the plan knows of every row."""
    sceneless = np.where(np.isnan(plan.samples.x), Status.NO_COORDINATES, Status.UNCOVERED)
    status = by_seq(plan, sceneless.astype(np.uint8), Status.UNUSED)
    np.copyto(status, to_numpy(merged["status"], np.uint8), where=scene >= 0)
    status[np.isin(scene, list(unreadable))] = Status.READ_ERROR
    return status


def user_table(plan: Plan) -> pa.Table:
    """Return the user's columns in SEQ order; unused rows are null."""
    places = by_seq(plan, np.arange(len(plan.samples.seq)), -1)
    table = plan.samples.columns.replace_schema_metadata()
    if np.array_equal(places, np.arange(len(table))):
        return table
    used = pa.py_buffer(np.packbits(places >= 0, bitorder="little"))
    return table.take(pa.Array.from_buffers(pa.int64(), len(places), [used, pa.py_buffer(places)]))


def lines_without_chips(plan: Plan) -> dict[str, str]:
    """Name the first few table rows of each kind as a person would look for them."""
    lost = np.isnan(plan.samples.x)
    kinds = {"no_coordinates": lost, "uncovered": (plan.candidates == 0) & ~lost}
    return {kind: _first_lines(plan.samples, rows) for kind, rows in kinds.items() if rows.any()}


def _first_lines(points: Samples, rows: Array) -> str:
    lines = points.lines[rows]
    shown = ", ".join(str(line) for line in lines[:_LINES_SHOWN])
    plural = "s" if len(lines) > 1 else ""
    return f"{points.line_word}{plural} {shown}{', …' if len(lines) > _LINES_SHOWN else ''}"
