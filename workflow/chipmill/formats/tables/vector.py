"""GeoPackage, Shapefile and FlatGeobuf, through GDAL."""

from __future__ import annotations

import logging
import warnings
from pathlib import Path
from typing import Any

from chipmill.errors import InputError, require
from chipmill.formats.tables.geometry import with_geometry
from chipmill.formats.tables.sheets import choose_sheet
from chipmill.formats.tables.table import Table

log = logging.getLogger(__name__)


def read_vector(path: Path, source: str, layer: str | None) -> Table:
    """Read the named layer, or the only one of points."""
    pyogrio = require("pyogrio", "vector")
    errors = pyogrio.errors
    try:
        with warnings.catch_warnings(record=True) as remarks:
            warnings.simplefilter("always", RuntimeWarning)
            layer = _choose_layer(pyogrio.list_layers(path), layer, source)
            meta, cells = pyogrio.read_arrow(path, layer=layer)
            expected = pyogrio.read_info(path, layer=layer)["features"]
        cells.validate(full=True)
    except (errors.DataSourceError, errors.DataLayerError, ValueError, OSError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{source} cannot be read ({error}). Copy or export it again.") from error
    for remark in dict.fromkeys(str(remark.message) for remark in remarks):
        log.warning("%s: %s", source, remark)
    if cells.num_rows < expected:
        log.warning(
            "%s lists %d features, but %d are deleted or lost",
            source,
            expected,
            expected - len(cells),
        )
    table = Table.build(source, cells.column_names, cells.columns, line_word="feature")
    if not meta["geometry_type"]:
        return table
    crs = meta["crs"]
    # GeoPackage has stand-ins for a missing CRS.
    known = crs and "undefined" not in crs[:40].casefold()
    return with_geometry(table, meta["geometry_name"] or "wkb_geometry", crs if known else None)


def _choose_layer(layers: Any, asked: str | None, source: str) -> str:
    kinds = {str(name): str(kind) for name, kind in layers}
    points = [name for name, kind in kinds.items() if "Point" in kind or kind == "Unknown"]
    return choose_sheet(list(kinds), points, asked, source, "layer")
