"""`chipmill mosaic`: a store's chips, or predictions for them, as one map."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from chipmill.errors import InputError, path_of
from chipmill.maps.cog import Place
from chipmill.maps.layout import MapLayout
from chipmill.maps.legend import Legend
from chipmill.maps.tiles import MapBands, TileIndex, readable_nodata
from chipmill.maps.writing import write_tiles
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.grid import Window
from chipmill.model.schema import Field, Status
from chipmill.store.adding import Entries
from chipmill.store.georef import band_titles, frames_of
from chipmill.store.publishing import output_file
from chipmill.store.reading import Store, as_store
from chipmill.store.status import share_without_gaps, warn_of_stale, with_imagery, with_pixels
from chipmill.store.verify import require_fields_intact


@dataclass(frozen=True, slots=True, kw_only=True)
class _Values:
    """The values to draw. Each row's entry has `shape`, which is (step, y, x, channel)."""

    entries: Entries
    shape: tuple[int, int, int, int]
    field: Field | None
    bands: MapBands

    def take(self, rows: Ints) -> Array:
        """Return (N, y, x, band) values, with the map's dtype and its nodata value."""
        stored = self.entries.take(rows).reshape(len(rows), *self.shape)
        values = stored.astype(self.bands.dtype, copy=False)
        if self.field and self.field.nodata is not None:
            values[self.field.is_missing(stored)] = self.bands.nodata
        return np.ascontiguousarray(np.moveaxis(values, 1, 3)).reshape(
            len(rows), *self.shape[1:3], -1
        )


def mosaic(
    store: Store | str | os.PathLike[str],
    field_or_array: str | Any,
    out: str | os.PathLike[str],
    trim: int = 0,
    *,
    overwrite: bool = False,
    masked: bool = True,
) -> Path:
    """Stitch the rows into a cloud-optimised GeoTIFF. Memory use is bounded.

    Give a field's name, or an array with an entry for each row: (y, x) or (y, x, channel) at the
    chips' size or a fraction of it, or one value or vector for the whole chip. Where chips overlap,
    floats are blended, and integers come from the chip whose centre is nearest.

    Args:
        trim: The pixels at each side of a chip that are used only where no other chip has them.
        masked: Whether an array or an added field is left out where the chips had no imagery.
    """
    store = as_store(store)
    if path_of(out, "out").resolve().is_relative_to(str(store.path)):
        raise InputError(f"{out} is inside the store. Choose another output.")
    frames, like = frames_of(store), next((f for f in store.fields.values() if f.is_picture), None)
    rows = np.flatnonzero(with_pixels(store) & (frames.system >= 0))
    if like is None or like.ragged or not len(rows):
        raise InputError(f"{store.path} has no georeferenced chips of one size to lay on a map.")
    size = like.picture[0] or 0, like.picture[1] or 0
    if (
        isinstance(trim, bool)
        or not isinstance(trim, int | np.integer)
        or not 0 <= 2 * trim < min(size)
    ):
        raise InputError(
            f"--trim is a whole number from 0 to {(min(size) - 1) // 2}, not {trim!r}."
        )
    values = _values(store, field_or_array, size)
    target = output_file(out, [".tif", ".tiff"], overwrite=overwrite)
    layout = MapLayout.of(
        frames[rows], size, trim=trim, cell=size[0] // values.shape[1], **_area(store)
    )
    imagery = _imagery(store, field_or_array) if masked else None
    is_partial, placement = store["status"][:] == Status.PARTIAL, layout.placement
    shares = share_without_gaps(store)
    step = min(values.entries.step, imagery[1].step) if imagery else values.entries.step

    def read(chips: Ints) -> Iterator[tuple[Ints, Ints, Array, Bools]]:
        for start in range(0, len(chips), step):
            batch = chips[start : start + step]
            valid = np.ones((len(batch), 1, 1), bool)
            if imagery and is_partial[rows[batch]].any():
                field, pixels = imagery[0], imagery[1].take(rows[batch])
                valid = placement.coarsened(with_imagery(field, pixels, shares[rows[batch]]))
                valid[~is_partial[rows[batch]]] = True
            yield batch, np.arange(len(batch)), values.take(rows[batch]), valid

    def draw(place: Place, window: Window) -> Array:
        return placement.blend(window, index.boxes_in(place), read, values.bands)[0]

    index = TileIndex(placement.boxes, layout.grid, values.bands.tile_side)
    write_tiles(layout, values.bands, index.places, draw, target, {})
    return target


def _area(store: Store) -> dict[str, Any]:
    """Return the overlap and the shapes of a store that covers an area."""
    if not store.manifest.area:
        return {}
    import shapely

    recipe = store.manifest.recipe
    shapes = [(each["crs"], shapely.box(*each["bounds"])) for each in store.manifest.area]
    return {"overlap": recipe.size - (recipe.stride or recipe.size), "shapes": shapes}


def _imagery(store: Store, given: Any) -> tuple[Field, Entries] | None:
    """Return the store's first image, unless `given` was cut with it and has gaps of its own."""
    if isinstance(given, str) and given not in store.manifest.added:
        return None
    own = (spec for spec in store.fields.values() if spec.name not in store.manifest.added)
    field = next((spec for spec in own if spec.role == "image" and spec.is_picture), None)
    return (field, Entries(store[field.name], field.name)) if field else None


def _values(store: Store, given: Any, size: tuple[int, int]) -> _Values:
    field = store.fields.get(given) if isinstance(given, str) else None
    if isinstance(given, str) and given not in (*store.fields, *store.columns):
        raise InputError(f"{store.path} has no field {given!r}. It has: {', '.join(store.fields)}.")
    if field:
        warn_of_stale(store, [field.name])
        require_fields_intact(store, [field.name], "no map is made")
    entries = Entries(store[given] if isinstance(given, str) else given, "What to lay on a map")
    if entries.count != len(store):
        raise InputError(
            f"There are {entries.count:,} entries for {len(store):,} rows. Give one for each, or "
            "save those of some rows with store.add_field(name, values, rows=…)."
        )
    shape = _entry_shape(entries.shape, field, size)
    dtype, nodata = _map_type(entries, field)
    bands = MapBands(
        count=shape[0] * shape[3],
        dtype=dtype,
        nodata=nodata,
        names=tuple(band_titles(store, field)) if field else (),
        legend=Legend.of(store, given, shape[0]) if isinstance(given, str) else Legend(),
    )
    return _Values(entries=entries, shape=shape, field=field, bands=bands)


def _entry_shape(
    shape: tuple[int, ...], field: Field | None, size: tuple[int, int]
) -> tuple[int, int, int, int]:
    """Return an entry's shape as (step, y, x, channel)."""
    timed = field.steps > 0 if field else len(shape) == 4
    steps, rest = (shape[0], shape[1:]) if timed else (1, shape)
    if len(rest) < 2:
        return steps, 1, 1, (*rest, 1)[0]
    height, width, channels = (*rest, 1)[:3]
    cell = size[0] // height
    if len(rest) > 3 or (height * cell, width * cell) != size:
        raise InputError(
            f"An entry has the shape {shape}, and a chip has {size}. Give (y, x) or (y, x, "
            "channel), with channels last and sides that divide the chip's, or one value or vector "
            "for a whole chip."
        )
    return steps, height, width, channels


def _map_type(entries: Entries, field: Field | None) -> tuple[str, float]:
    """Return the map's dtype and nodata value."""
    if entries.dtype.kind == "f":
        return np.result_type(entries.dtype, "float32").name, np.nan
    if field is None or field.nodata is None:
        dtype, nodata = entries.with_blank()
    else:
        dtype, nodata = entries.dtype.name, field.nodata
    return dtype, readable_nodata(int(nodata), dtype, entries.pieces())
