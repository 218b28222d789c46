"""Turn a column of geometries into two columns of coordinates."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chipmill.model.arrays import Array, Bools, Floats, Ints
from chipmill.model.arrow import from_numpy, to_numpy
from chipmill.samples.tables.table import Geometry, Table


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
        import shapely

        cells = column.cast(pa.large_binary()).to_numpy()
        shapes = shapely.from_wkb(cells, on_invalid="ignore")
        return with_shapes(_without(table, name), shapes, cells.astype(bool), crs, otherwise=table)
    return with_points(_without(table, name), "geometry", x, y, crs)


def with_shapes(
    table: Table, shapes: Array, given: Bools, crs: str | None, otherwise: Table
) -> Table:
    """Take shapely's points, or sets of one. A shape that was `given` but is None is malformed."""
    import shapely

    parts = shapely.get_num_coordinates(shapes)
    kinds = shapely.GeometryType.POINT, shapely.GeometryType.MULTIPOINT
    others = (parts > 1) | (given & shapely.is_missing(shapes))
    others |= (parts == 1) & ~np.isin(shapely.get_type_id(shapes), kinds)
    if len(rows := np.flatnonzero(others)):
        return with_other_shapes(
            otherwise, rows, getattr(shapes[rows[0]], "geom_type", "malformed value")
        )
    x, y = np.full((2, len(shapes)), np.nan)
    x[parts == 1], y[parts == 1] = shapely.get_coordinates(shapes).T
    return with_points(table, "geometry", x, y, crs)


def _without(table: Table, name: str) -> Table:
    index = table.columns.column_names.index(name)
    header = table.header[:index] + table.header[index + 1 :]
    return replace(table, columns=table.columns.remove_column(index), header=header)
