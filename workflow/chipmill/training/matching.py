"""Finding a store's rows in another store of the same samples."""

from __future__ import annotations

import numpy as np

from chipmill.model.arrays import Floats, Ints
from chipmill.model.projection import units
from chipmill.store.places import centres_of, frames_of
from chipmill.store.reading import Store

_METRES_A_DEGREE = 111_195
# A chip's middle lies within a pixel's diagonal of its sample, in either store.
_PIXELS_APART = 1.5


def same_rows(store: Store, old: Store) -> Ints:
    """Return each row's SEQ in `old`, or -1.

    That is the row with the same cells in all the shared columns, unless it lies elsewhere, or
    else the nearest one within a pixel or so.
    """
    import pandas as pd

    shared = [name for name in store.table_columns if name in old.table_columns]
    found = pd.Index(_identities(old, shared)).get_indexer(_identities(store, shared))
    here, there = _on_map(store), _on_map(old)
    reach = _PIXELS_APART * max(_pixel_metres(store), _pixel_metres(old))

    def are_apart(rows: Ints) -> Ints:
        gaps = np.hypot(*(here[rows, :2] - there[found[rows], :2]).T) * here[rows, 2]
        return rows[gaps > reach]

    found[are_apart(np.flatnonzero(found >= 0))] = -1
    lost = np.flatnonzero((found < 0) & ~np.isnan(here[:, 0]))
    if len(lost) and len(placed := np.flatnonzero(~np.isnan(there[:, 0]))):
        import shapely

        spots, first = np.unique(there[placed, :2], axis=0, return_index=True)
        nearest = shapely.STRtree(shapely.points(spots)).nearest(shapely.points(here[lost, :2]))
        found[lost] = placed[first[nearest]]
        found[are_apart(lost)] = -1
    return found


def _identities(store: Store, columns: list[str]) -> Ints:
    """Hash each row's cells, with how many equal rows came before it."""
    import pandas as pd

    cells = pd.Series(np.zeros(len(store), np.uint64))
    if columns:
        text = store.table(columns).to_pandas(integer_object_nulls=True).astype(str)
        cells = pd.util.hash_pandas_object(text, index=False)
    both = pd.DataFrame({"cells": cells, "turn": cells.groupby(cells).cumcount()})
    return pd.util.hash_pandas_object(both, index=False).to_numpy()


def _on_map(store: Store) -> Floats:
    """Return each row's place in Mercator's degrees, and how many metres one is there."""
    lon, lat = centres_of(store)
    lat = np.radians(lat.clip(-89.99, 89.99))
    north = np.degrees(np.arcsinh(np.tan(lat)))
    return np.column_stack([lon, north, _METRES_A_DEGREE * np.cos(lat)])


def _pixel_metres(store: Store) -> float:
    frames = frames_of(store)
    sides = np.fmax(frames.pixel_width, frames.pixel_height)
    return max((sides[these].max() * units(crs)[1] for crs, these in frames.by_system()), default=0)
