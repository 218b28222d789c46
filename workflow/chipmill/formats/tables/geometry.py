"""Turn a column of geometries into two columns of coordinates."""

from __future__ import annotations

import struct
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chipmill.formats.tables.table import Geometry, Table
from chipmill.model.arrays import Floats, Ints
from chipmill.model.arrow import from_numpy, to_numpy

_PLAIN_POINT = np.dtype([("order", "u1"), ("kind", "<u4"), ("x", "<f8"), ("y", "<f8")])
_KINDS = {
    2: "LineString",
    3: "Polygon",
    4: "MultiPoint",
    5: "MultiLineString",
    6: "MultiPolygon",
    7: "GeometryCollection",
}
_HAS_SRID = 0x20000000


def with_points(table: Table, name: str, x: Floats, y: Floats, crs: str | None) -> Table:
    """Add the columns `<name>_x` and `<name>_y`, as the table's geometry."""
    wider = Table.build(
        table.source,
        [*table.columns.column_names, f"{name}_x", f"{name}_y"],
        [*table.columns.columns, from_numpy(x), from_numpy(y)],
    )
    x_name, y_name = wider.columns.column_names[-2:]
    return replace(
        table,
        columns=wider.columns,
        header=(*table.header, x_name, y_name),
        geometry=Geometry(x=x_name, y=y_name, crs=crs),
    )


def other_shapes(table: Table, rows: Ints, kind: str) -> str:
    return (
        f"{table.where(rows)}: the geometry is a {kind}, not one point. Give one point for each "
        "chip (such as the centroid), or name coordinate columns with --x and --y."
    )


def with_other_shapes(table: Table, rows: Ints, kind: str) -> Table:
    return replace(table, geometry=Geometry(problem=other_shapes(table, rows, kind)))


def with_geometry(table: Table, name: str, crs: str | None) -> Table:
    """Decode the column `name`, of WKB or GeoArrow points. Heights are ignored."""
    column = table.columns[name]
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.cast(column.type.storage_type)
    if pa.types.is_struct(column.type):
        x, y = (to_numpy(pc.struct_field(column, axis), np.float64, np.nan) for axis in "xy")
    elif pa.types.is_nested(column.type):
        return with_other_shapes(table, np.arange(len(table)), "line, polygon or set of points")
    else:
        x, y, kinds = _decode(column.cast(pa.large_binary()))
        if len(others := np.flatnonzero(kinds != 1)):
            return with_other_shapes(table, others, _KINDS.get(kinds[others[0]], "shape"))
    index = table.columns.column_names.index(name)
    header = table.header[:index] + table.header[index + 1 :]
    rest = replace(table, columns=table.columns.remove_column(index), header=header)
    return with_points(rest, "geometry", x, y, crs)


def _decode(column: pa.ChunkedArray) -> tuple[Floats, Floats, Ints]:
    x, y = np.full((2, len(column)), np.nan)
    kinds = np.ones(len(column), np.int64)
    sizes = to_numpy(pc.binary_length(column), np.int64)
    rows = np.flatnonzero(sizes == _PLAIN_POINT.itemsize)
    pending = sizes > 0
    if len(rows):
        packed = column.take(from_numpy(rows)).combine_chunks().buffers()[2]
        points = np.frombuffer(packed, _PLAIN_POINT, len(rows))
        x[rows], y[rows] = points["x"], points["y"]
        pending[rows] = (points["order"] != 1) | (points["kind"] != 1)
    rows = np.flatnonzero(pending)
    for row, shape in zip(rows, column.take(from_numpy(rows)).to_pylist(), strict=True):
        try:
            x[row], y[row], kinds[row] = _decode_one(shape)
        except struct.error:
            kinds[row] = 0
    return x, y, kinds


def _decode_one(shape: bytes) -> tuple[float, float, int]:
    """Return x, y and kind 1 for a point, a set of one point, or anything empty."""
    order = "<" if shape[:1] == b"\1" else ">"
    (code,) = struct.unpack_from(f"{order}I", shape, 1)
    kind, start = (code & 0xFFFF) % 1000, 9 if code & _HAS_SRID else 5
    if kind == 1:
        x, y = struct.unpack_from(f"{order}dd", shape, start)
        return x, y, 1
    (parts,) = struct.unpack_from(f"{order}I", shape, start)
    if kind == 4 and parts == 1:
        return _decode_one(shape[start + 4 :])
    return np.nan, np.nan, kind if parts else 1
