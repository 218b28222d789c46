"""Columns of N or S and of E or W, which give unsigned degrees their sign."""

from __future__ import annotations

import logging
import re

import numpy as np

from chipmill.errors import InputError
from chipmill.model.arrays import Bools, Floats
from chipmill.samples.tables import Table
from chipmill.samples.tables.cells import is_empty, is_text, matches, plain
from chipmill.samples.tables.table import name_key

log = logging.getLogger(__name__)

# For each axis, east and then north: the columns' names, and the positive and negative cells.
_SIDE = r"(hem\w*|dir(ection)?|ref(erence)?|sign|side|ind(icator)?|card\w*|ns|ew|sn|we)"
_NAMES = (
    re.compile(rf"(ew|we|eorw|east(or)?west|westeast){_SIDE}?|\w*(lon\w*|lng|x){_SIDE}"),
    re.compile(rf"(ns|sn|nors|north(or)?south|southnorth){_SIDE}?|\w*(lat\w*|y){_SIDE}"),
)
_CELLS = (("e|east", "w|west"), ("n|north", "s|south"))
_EITHER = re.compile(r"hemi\w*")


def is_hemisphere_name(name: str) -> bool:
    return any(pattern.fullmatch(name_key(name)) for pattern in _NAMES)


def apply_hemispheres(table: Table, names: tuple[str, str], axes: tuple[Floats, Floats]) -> None:
    """Give the coordinates their signs, in place."""
    header = table.columns.column_names
    following = [header[header.index(name) + 1 :][:1] for name in names]
    # Loggers put each letter right after its number, under any name.
    paired = all(after and _fits(table, after[0], axis) for axis, after in enumerate(following))
    for axis, (name, values) in enumerate(zip(names, axes, strict=True)):
        keys = {column: name_key(column) for column in header if column not in names}
        named = [c for c, key in keys.items() if _NAMES[axis].fullmatch(key) or _EITHER.search(key)]
        found = following[axis] if paired else [c for c in named if _has_sides(table, c, axis)]
        if table.differ(found):
            raise InputError(
                f"{table.source}: {' and '.join(found)} could each sign {name}. Keep one."
            )
        if found:
            _apply(table, name, found[0], axis, values)


def _sides(table: Table, column: str, axis: int) -> list[Bools]:
    cells = plain(table.columns[column])
    if not is_text(cells):
        return [np.zeros(len(cells), bool)] * 2
    return [matches(cells, rf"(?i)^\s*({words})\.?\s*$") for words in _CELLS[axis]]


def _has_sides(table: Table, column: str, axis: int) -> bool:
    return any(side.any() for side in _sides(table, column, axis))


def _fits(table: Table, column: str, axis: int) -> bool:
    cells = plain(table.columns[column])
    if not is_text(cells) or not matches(cells.slice(0, 100), r"(?i)^\s*[nsew]").any():
        return False
    known = np.logical_or(*_sides(table, column, axis))
    return bool(known.any() and (known | is_empty(cells)).all())


def _apply(table: Table, name: str, column: str, axis: int, values: Floats) -> None:
    positive, negative = _sides(table, column, axis)
    if len(rows := np.flatnonzero(positive & (values < 0))):
        raise InputError(
            f"{table.where(rows)}: {name} is {table.cell(name, rows[0])}, but {column} is "
            f"{table.cell(column, rows[0])}. Correct one of them, or remove {column}."
        )
    if len(rows := np.flatnonzero(~positive & ~negative & (values > 0))):
        log.warning(
            "%s: %s is %r, which gives %s no sign, so the row has no position.",
            *(table.where(rows), column, table.cell(column, rows[0]), name),
        )
        values[rows] = np.nan
    values[negative] = -np.abs(values[negative])
    log.info("%s: the sign of %s from %s", table.source, name, column)
