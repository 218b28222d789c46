"""Vector files and geodatabases, through GDAL."""

from __future__ import annotations

import io
import logging
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from chipmill.errors import InputError, require
from chipmill.model.arrays import Ints
from chipmill.samples.tables.drivers import SIGNATURE
from chipmill.samples.tables.geometry import with_geometry
from chipmill.samples.tables.sheets import choose_sheet
from chipmill.samples.tables.table import BATCH_ROWS, Table, Thin, thinned
from chipmill.samples.tables.unpack import first_bytes
from chipmill.text import linked_path, utf8_path

log = logging.getLogger(__name__)

# The WKB types from GeometryCollection to MultiSurface, which may hold arcs.
_CURVED = range(7, 13)
_SAMPLED_FEATURES = 1000
_ALL_LAYERS = "*"
# By default, GDAL fetches the schema that a GML links to, and takes a KML's pictures for polygons.
_GDAL_OPTIONS = {"GML_DOWNLOAD_SCHEMA": False, "LIBKML_READ_GROUND_OVERLAY": False}


def read_vector(
    path: Path, source: str, layer: str | None, thin: Thin | None = None, *, polygons: bool = False
) -> Table | None:
    """Read a layer, or return None if no driver recognises the file.

    Unless it is named, the layer is the only one of points, or with `polygons` the only one of
    polygons, or else the only one of shapes. The name "*" joins all of those.
    """
    pyogrio = require("pyogrio", "vector")
    if path.suffix.lower() == ".shp":
        _check_shapefile(path, source)
    faults = pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError

    def read(layer: str, encoding: str | None) -> tuple[Any, pa.Table, Ints | None]:
        if thin is None or len(layers) > 1:
            meta, cells = pyogrio.read_arrow(opened, layer=layer, encoding=encoding)
            return meta, cells, None
        with pyogrio.open_arrow(
            opened, layer=layer, encoding=encoding, batch_size=BATCH_ROWS, use_pyarrow=True
        ) as (meta, batches):
            return meta, *thinned(batches, batches.schema, lambda x: thin(_table(meta, x, source)))

    def checked(layer: str) -> tuple[Any, pa.Table, Ints | None]:
        meta, cells, lines = read(layer, None)
        if not _is_valid(cells):
            log.warning("%s does not state its encoding, and was read as Windows-1252.", source)
            meta, cells, lines = read(layer, "cp1252")
        if path.is_dir() or not SIGNATURE.match(first_bytes(path)):
            # The Arrow stream of most drivers ends in silence at a fault, but this call raises.
            fids = pyogrio.raw.read(
                opened, layer=layer, columns=[], read_geometry=False, return_fids=True
            )[1]
            if path.suffix.lower() == ".mif":
                _check_mif(path, source, len(fids))
        cells.validate(full=True)
        return meta, cells, lines

    try:
        with _for_gdal(path) as opened, warnings.catch_warnings(record=True) as remarks:
            warnings.simplefilter("always", RuntimeWarning)
            layers = _choose_layers(opened, layer, source, polygons)
            metas, parts, lines = zip(*map(checked, layers), strict=True)
    except (*faults, UnicodeError) as error:
        if "not recognized as" in str(error):
            return None
        raise InputError(f"{source} cannot be read ({error}). Copy or export it again.") from error
    for remark in dict.fromkeys(str(r.message) for r in remarks if r.category is RuntimeWarning):
        log.warning("%s: %s", source, remark)
    if len(layers) == 1:
        return _table(metas[0], parts[0], source, lines[0])
    if len({(meta["crs"], meta["geometry_name"]) for meta in metas}) > 1:
        raise InputError(
            f"{source}: its layers differ in their CRS or geometry column, so they cannot be "
            "joined. Name one layer in place of '*'."
        )
    table = _table(metas[0], pa.concat_tables(parts, promote_options="permissive"), source)
    return table.keep(thin(table)) if thin else table


@contextmanager
def _for_gdal(path: Path) -> Iterator[Path]:
    """Set `_GDAL_OPTIONS`, and give a path at which GDAL leaves no `.gfs` beside a user's GML."""
    pyogrio = require("pyogrio", "vector")
    before = {name: pyogrio.get_gdal_config_option(name) for name in _GDAL_OPTIONS}
    pyogrio.set_gdal_config_options(_GDAL_OPTIONS)
    reach = linked_path if path.suffix.lower() in (".gml", ".xml") else utf8_path
    try:
        with reach(path) as opened:
            yield opened
    finally:
        pyogrio.set_gdal_config_options(before)


def _table(meta: Any, cells: pa.Table, source: str, lines: Ints | None = None) -> Table:
    name, columns = meta["geometry_name"] or "wkb_geometry", cells.columns
    if meta["geometry_type"]:
        place = cells.column_names.index(name)
        columns[place] = _without_arcs(columns[place])
    table = Table.build(source, cells.column_names, columns, lines, line_word="feature")
    if not meta["geometry_type"]:
        return table
    crs = meta["crs"]
    # GeoPackage has stand-ins for a missing CRS.
    known = crs and "undefined" not in crs[:40].casefold()
    return with_geometry(table, name, crs if known else None)


def _without_arcs(wkb: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replace arcs, which shapely lacks, by short lines. pyogrio does so only outside Arrow."""
    cells = wkb.cast(pa.large_binary())
    heads = pc.binary_slice(cells, 0, 5)
    curved = [
        head
        for head in pc.unique(heads).drop_null().to_pylist()
        if int.from_bytes(head[1:], "little" if head[0] else "big") % 1000 in _CURVED
    ]
    if not curved:
        return wkb
    pyogrio, copy = require("pyogrio", "vector"), io.BytesIO()
    rows = pc.is_in(heads, pa.array(curved, heads.type)).combine_chunks()
    with warnings.catch_warnings(action="ignore"):
        pyogrio.write_arrow(
            pa.table({"shape": cells.filter(rows)}),
            copy,
            driver="GPKG",
            layer="curves",
            geometry_name="shape",
            geometry_type="Unknown",
        )
        straight = pa.array(pyogrio.raw.read(copy, force_2d=True)[2], cells.type)
    return pa.chunked_array([pc.replace_with_mask(cells.combine_chunks(), rows, straight)])


def has_shapes(path: Path) -> bool:
    """Tell whether a layer of a file has geometry."""
    pyogrio = require("pyogrio", "vector")
    try:
        with warnings.catch_warnings(action="ignore"), _for_gdal(path) as opened:
            kinds = {name: kind for name, kind in pyogrio.list_layers(opened) if kind}
            return any(kind != "Unknown" or _types_in(opened, name) for name, kind in kinds.items())
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, UnicodeError):
        return False


def _check_shapefile(path: Path, source: str) -> None:
    """Compare each of a Shapefile's files with its stated size.

    GDAL would silently read a truncated file as fewer points.
    """
    for suffix in (".shp", ".shx", ".dbf"):
        spellings = (path.with_suffix(suffix), path.with_suffix(suffix.upper()))
        file = next((file for file in spellings if file.exists()), None)
        if file is None and suffix == ".dbf":
            log.warning("%s has no .dbf beside it, so its points have no attributes.", source)
            continue
        if file is None:
            raise InputError(f"{source} has no {suffix} beside it. Copy all the Shapefile's parts.")
        head = first_bytes(file, 32).ljust(32, b"\xff")
        if suffix == ".dbf":
            records, start, length = struct.unpack_from("<IHH", head, 4)
            stated = start + records * length
        else:
            stated = 2 * struct.unpack_from(">I", head, 24)[0]
        if file.stat().st_size < stated:
            raise InputError(f"{source}: its {suffix} part is cut short. Copy or export it again.")


def _check_mif(path: Path, source: str, features: int) -> None:
    """Compare a MapInfo text file with its `.mid`, which has a line for each feature.

    GDAL would silently read a truncated file as fewer features, or with half of a last number.
    """
    spellings = path.with_suffix(".mid"), path.with_suffix(".MID")
    mid = next((file for file in spellings if file.exists()), None)
    if mid is None:
        return
    lines, last = 0, ""
    with mid.open(encoding="latin-1") as stream:
        for last in stream:
            lines += bool(last.strip("\n\x1a"))
    with path.open("rb") as stream:
        stream.seek(-1, io.SEEK_END)
        ends_amid_a_line = stream.read() not in b"\r\n\x1a)"
    # A writer that ends the last line of one file also ends that of the other.
    if features < lines or (ends_amid_a_line and last.endswith("\n")):
        raise InputError(
            f"{source} is cut short: it ends before the last of the {lines:,} features in "
            f"{mid.name}. Copy or export it again."
        )


def _is_valid(cells: pa.Table) -> bool:
    try:
        cells.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _choose_layers(path: Path, asked: str | None, source: str, polygons: bool) -> list[str]:
    layers = require("pyogrio", "vector").list_layers(path)
    names, kinds = [str(name) for name, _ in layers], {str(n): str(k) for n, k in layers if k}
    likely = list(kinds)
    if asked in (None, _ALL_LAYERS) and len(kinds) > 1:
        # KML states no type for its folders, and GPX has the same five layers whatever it holds.
        held = {name: _types_in(path, name) for name in kinds}
        word = "Polygon" if polygons else "Point"
        likely = [name for name in kinds if word in held[name]]
        likely = likely or [name for name in kinds if word in kinds[name]]
        likely = likely or [name for name in kinds if held[name]] or list(kinds)
        if polygons and len(likely) > 1 and asked is None:
            raise InputError(
                f"{source} has the layers {', '.join(likely)}. Name one: for a label with "
                "--label NAME.sheet=LAYER, and for an area with --sheet. '*' takes them all."
            )
    if asked == _ALL_LAYERS and likely:
        return likely
    return [choose_sheet(names, likely, asked, source, "layer")]


def _types_in(path: Path, layer: str) -> str:
    """Name the types of geometry that a layer's first features have."""
    import shapely

    read = require("pyogrio", "vector").raw.read
    wkb = read(path, layer=layer, columns=[], max_features=_SAMPLED_FEATURES, force_2d=True)[2]
    parts = shapely.get_parts(shapely.from_wkb(wkb, on_invalid="ignore"))
    return " ".join({part.geom_type for part in parts})
