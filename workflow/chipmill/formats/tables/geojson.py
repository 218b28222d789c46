"""GeoJSON, and JSON lists of records, whole or one to a line.

GDAL is not used here: it needs an extra, may order features by id, and fetches a linked CRS.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from chipmill.errors import InputError
from chipmill.formats.tables.cells import from_objects
from chipmill.formats.tables.geometry import with_other_shapes, with_points
from chipmill.formats.tables.table import Table

_BETWEEN = re.compile(r"[\s\x1e\ufeff]*")


def read_json(path: Path, source: str) -> Table:
    """Read features or records in file order. Raises UnicodeDecodeError unless it is UTF-8."""
    items = _documents(path.read_text(encoding="utf-8"), source)
    root = items[0] if len(items) == 1 else None
    crs = _stated_crs(root.get("crs") if isinstance(root, dict) else None, source)
    if isinstance(root, dict) and "features" in root:
        items = root["features"]
    elif isinstance(root, list):
        items = root
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{source} is neither GeoJSON nor a list of records. Save it as GeoJSON.")
    if items and "type" in items[0] and "coordinates" in items[0]:
        items = [{"geometry": item} for item in items]
    if not any("geometry" in item for item in items):
        return _records(items, source, "record")
    table = _records([_properties(item) for item in items], source, "feature")
    x, y = np.full((2, len(items)), np.nan)
    others: dict[int, str] = {}
    for row, item in enumerate(items):
        try:
            x[row], y[row] = _position(item.get("geometry"))
        except (TypeError, ValueError, LookupError, AttributeError):
            shape = item["geometry"]
            kind = shape.get("type", "Point") if isinstance(shape, dict) else "Point"
            others[row] = "malformed value" if kind == "Point" else kind
    if others:
        return with_other_shapes(table, np.array(list(others)), next(iter(others.values())))
    return with_points(table, "geometry", x, y, crs)


def _documents(text: str, source: str) -> list[Any]:
    decoder, documents, position = json.JSONDecoder(strict=False), [], 0
    try:
        while (gap := _BETWEEN.match(text, position)) and gap.end() < len(text):
            document, position = decoder.raw_decode(text, gap.end())
            documents.append(document)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source}, line {error.lineno:,}, column {error.colno:,}: not valid JSON "
            f"({error.msg}). Mend it there, or export the file again."
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{source} is not usable JSON ({error}). Export it again.") from error
    return documents


def _stated_crs(member: Any, source: str) -> str:
    """Read the `crs` member of GeoJSON from before 2016, which GDAL and QGIS still write."""
    match member:
        case None:
            return "OGC:CRS84"
        case str(name) | {"properties": {"name": str(name)}}:
            return name
        case {"properties": {"code": code}}:
            return f"EPSG:{code}"
    raise InputError(f"{source}: its crs member names no CRS. Remove it and give --crs.")


def _properties(feature: dict[str, Any]) -> dict[str, Any]:
    properties = feature.get("properties")
    identity = {"id": feature["id"]} if "id" in feature else {}
    return identity | properties if isinstance(properties, dict) else identity


def _position(shape: Any) -> tuple[float, float]:
    if not shape or not shape.get("coordinates", shape.get("geometries", True)):
        return np.nan, np.nan
    kind, position = shape["type"].casefold(), shape["coordinates"]
    if kind == "multipoint":
        (position,) = position
    elif kind != "point":
        raise ValueError(kind)
    if not isinstance(position, list):
        raise TypeError(position)
    return _number(position[0]), _number(position[1])


def _number(value: Any) -> float:
    try:
        return np.nan if value is None else float(value)
    except (ValueError, OverflowError):
        return np.nan


def _records(records: list[dict[str, Any]], source: str, word: str) -> Table:
    names = list(dict.fromkeys(name for record in records for name in record))
    columns = [from_objects([record.get(name) for record in records]) for name in names]
    return Table.build(source, names, columns, np.arange(1, len(records) + 1), word)
