"""Publish a map: its tiles, clipped to its area, and its legend."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chipmill.errors import InputError
from chipmill.maps.cog import CogProfile, Place, write_cog
from chipmill.maps.layout import MapLayout
from chipmill.maps.parts import merged, places_in, read_patch
from chipmill.maps.tiles import MapBands, TileIndex
from chipmill.model.arrays import Array, Bools
from chipmill.model.grid import Window
from chipmill.runtime.threads import in_threads
from chipmill.store.publishing import publishing


def write_map(
    layout: MapLayout,
    bands: MapBands,
    parts: Sequence[Path],
    target: Path,
    tags: Mapping[str, str] | None = None,
    narrow: MapBands | None = None,
) -> float:
    """Merge the regions' saved parts into a map. Return the share of its area that has no value.

    The map has the type and the nodata value of `narrow`, unless a pixel has that value.
    """
    parts_at = defaultdict[Place, list[Path]](list)
    for part in parts:
        for place in places_in(part):
            parts_at[place].append(part)

    def holds(value: float, place: Place) -> bool:
        return any((read_patch(part, place).pixels == value).any() for part in parts_at[place])

    stored = bands
    if narrow and not any(in_threads(partial(holds, narrow.nodata), list(parts_at))):
        stored = narrow

    def draw(place: Place, window: Window) -> Array:
        patches = (read_patch(part, place) for part in parts_at[place])
        pixels = merged(patches, (window.height, window.width), bands)
        if stored is not bands:
            pixels[pixels == bands.nodata] = stored.nodata
        return pixels.astype(stored.dtype, copy=False)

    places, side = sorted(parts_at), bands.tile_side
    filled = write_tiles(layout, stored, places, draw, target, tags or {}, may_be_empty=False)
    every = TileIndex(layout.placement.boxes, layout.grid, side).places
    windows = [layout.grid.block(*place, (side, side)) for place in every]
    outside = sum(int(mask.sum()) for mask in layout.outside(windows) if mask is not None)
    return 1 - filled / (sum(window.height * window.width for window in windows) - outside)


def write_tiles(
    layout: MapLayout,
    bands: MapBands,
    places: Sequence[Place],
    draw: Callable[[Place, Window], Array],
    target: Path,
    tags: Mapping[str, str],
    *,
    may_be_empty: bool = True,
) -> int:
    """Write a map in which `draw` gives the (y, x, band) pixels of the tiles at `places`.

    Return the number of pixels that have a value.
    """
    filled: list[int] = []

    def describe(dataset: Any) -> None:
        dataset.update_tags(**tags)
        if bands.names:
            dataset.descriptions = bands.names
        bands.legend.describe(dataset)

    def clipped(place: Place, window: Window, outside: Bools | None) -> Array:
        pixels = draw(place, window)
        if outside is not None:
            pixels[outside] = bands.nodata
        has_value = ~np.isnan(pixels) if np.isnan(bands.nodata) else pixels != bands.nodata
        filled.append(int(np.count_nonzero(has_value.any(axis=-1))))
        return pixels

    profile = CogProfile(
        grid=layout.grid,
        crs=layout.placement.crs,
        count=bands.stored_count,
        dtype=bands.dtype,
        nodata=bands.nodata,
        tile_side=bands.tile_side,
        averaged=np.dtype(bands.dtype).kind == "f",
        describe=describe,
    )
    windows = [layout.grid.block(*place, (bands.tile_side,) * 2) for place in places]
    tiles = (
        (place, partial(clipped, place, window, outside))
        for place, window, outside in zip(places, windows, layout.outside(windows), strict=True)
    )
    with publishing(target) as path:
        write_cog(path, profile, tiles, "Stitching", len(places))
        if not any(filled) and not may_be_empty:
            raise InputError(
                "No pixel of the area got a value, so no map is written. Every date may be "
                "cloudy or unreadable there, or each of the map's pixels may lack some imagery. "
                "Widen --dates, and check that the model does not return NaN, as it may where a "
                "layer has gaps or a time step is empty. If the model is meant to see cloud, give "
                "--cloud-classes none."
            )
        # The names go first, so that a map that exists is complete.
        bands.legend.save_names(target, bands.stored_count)
    return sum(filled)
