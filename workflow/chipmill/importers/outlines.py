"""GeoJSON polygons as a mask."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from chipmill.errors import ReadError
from chipmill.importers.sources import read_json
from chipmill.model.arrays import Array
from chipmill.rasters.images import Header

# Clipping a building at a tile's edge can leave one of these, which cover no pixel.
_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")


def burn(path: str, image: Header) -> Array:
    """Return 1 for each pixel of a georeferenced image whose centre is inside a polygon."""
    from rasterio import Affine
    from rasterio.features import rasterize

    if (grid := image.grid) is None:
        raise ReadError(f"{path}: its image has no georeference.")
    document = read_json(path)
    project = _projection(path, _crs_name(document), image.epsg)
    polygons = [
        [np.column_stack(project(ring[:, 0], ring[:, 1])) for ring in rings]
        for rings in _read_polygons(path, document)
    ]
    mask = np.zeros(image.shape[:2], np.uint8)
    if not polygons:
        return mask
    corners = np.concatenate([rings[0] for rings in polygons])
    low, high = corners.min(axis=0), corners.max(axis=0)
    margin = np.array([grid.pixel_width, grid.pixel_height])
    if not (
        np.isfinite(corners).all()
        and (low - margin <= (grid.east, grid.north)).all()
        and (high + margin >= (grid.west, grid.south)).all()
    ):
        raise ReadError(f"{path}: its polygons lie outside the image. Check its name and its CRS.")
    shapes = [{"type": "Polygon", "coordinates": [r.tolist() for r in rings]} for rings in polygons]
    transform = Affine(*grid.transform)
    return rasterize(shapes, out=mask, transform=transform)


def _crs_name(document: dict[str, Any]) -> str:
    match document.get("crs"):
        case None:
            return "OGC:CRS84"
        case str(name) | {"properties": {"name": str(name)}}:
            return name
        case {"properties": {"code": code}}:
            return f"EPSG:{code}"
        case other:
            return repr(other)


def _projection(path: str, crs: str, epsg: int) -> Any:
    from pyproj.exceptions import ProjError

    try:
        return _transformer(crs, epsg).transform
    except ProjError as error:
        raise ReadError(f"{path}: its CRS, {crs[:100]}, is unknown or unusable.") from error


@lru_cache(maxsize=16)
def _transformer(crs: str, epsg: int) -> Any:
    from pyproj import Transformer

    return Transformer.from_crs(crs, epsg, always_xy=True)


def _read_polygons(path: str, document: dict[str, Any]) -> Iterator[list[Array]]:
    features = document.get("features", [document])
    if not isinstance(features, list):
        raise ReadError(f"{path}: its features are not a list.")
    for number, feature in enumerate(features, 1):
        try:
            yield from _polygons(dict(feature).get("geometry", feature))
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise ReadError(f"{path}, feature {number:,}: not a valid GeoJSON polygon.") from error


def _polygons(geometry: Any) -> Iterator[list[Array]]:
    if geometry is None or geometry["type"] in _WITHOUT_AREA:
        return
    if geometry["type"] == "GeometryCollection":
        for part in geometry["geometries"]:
            yield from _polygons(part)
        return
    coordinates = geometry["coordinates"]
    for polygon in {"Polygon": [coordinates], "MultiPolygon": coordinates}[geometry["type"]]:
        rings = [_ring(ring) for ring in polygon]
        if rings and len(rings[0]) > 3:
            yield [ring for ring in rings if len(ring) > 3]


def _ring(positions: Any) -> Array:
    ring = np.array([(x, y) for x, y, *_ in positions], np.float64).reshape(-1, 2)
    if not np.isfinite(ring).all():
        raise ValueError(positions)
    return ring if (ring[:1] == ring[-1:]).all() else np.concatenate([ring, ring[:1]])
