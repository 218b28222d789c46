"""A prediction as a map: each region is blended on its worker, and the driver joins the parts."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from chipmill.errors import InputError
from chipmill.inference.gaps import Imagery, percentage
from chipmill.inference.models import Outputs
from chipmill.inference.task import Finisher
from chipmill.maps.blending import Section
from chipmill.maps.layout import MapLayout
from chipmill.maps.legend import Legend, class_colour
from chipmill.maps.parts import MapPart
from chipmill.maps.tiles import MapBands, readable_nodata
from chipmill.maps.writing import write_map
from chipmill.model.arrays import Array, Ints
from chipmill.model.codes import fill_value_of, widened_dtype
from chipmill.pipeline.plan.plans import Plan
from chipmill.progress import counted
from chipmill.samples.areas import Area

log = logging.getLogger(__name__)

# Most maps lack a few pixels, so only a larger share of the area is worth a warning.
_NOTABLE_SHARE = 0.01
_TAG = "CHIPMILL_"
_MOST_NAMED = 2**16


class MapOutput:
    def __init__(self, plan: Plan, area: Area, outputs: Outputs, *, classes: bool) -> None:
        size, stride = plan.recipe.size, plan.recipe.stride or plan.recipe.size
        self._bands = _bands(outputs, classes=classes)
        self._narrow: MapBands | None = None
        # A model may return any integer, so the parts need a type with a value to spare.
        self._uses_all = outputs.nodata is None and np.dtype(outputs.dtype).kind != "f"
        if self._uses_all and np.dtype(outputs.dtype).itemsize < 8:
            self._narrow, wide = self._bands, widened_dtype(outputs.dtype)
            self._bands = replace(self._bands, dtype=wide, nodata=_nodata_of(wide))
        self._scores = [*outputs.codes] if self._bands.most_likely else []
        self._layout = MapLayout.of(
            plan.frames,
            size,
            overlap=size - stride,
            cell=cell_of(outputs, size),
            shapes=[(area.crs, area.shape)],
        )
        if (placement := self._layout.placement).factor < placement.cell:
            log.info(
                "Each output stands for %d × %d of the imagery's pixels, but the chips are %d "
                "apart, so each of the map's pixels covers %d × %d.",
                placement.cell,
                placement.cell,
                stride,
                placement.factor,
                placement.factor,
            )

    def finisher(self, seq: Ints) -> Finisher:
        section = self._layout.section(seq)
        return partial(_blended, section, self._bands, self._scores, self._uses_all)

    is_whole = staticmethod(MapPart.is_whole)

    def write(self, parts: Sequence[Path], out: Path, about: Mapping[str, str]) -> str:
        tags = {f"{_TAG}{name.upper()}": text for name, text in about.items()}
        missing = write_map(self._layout, self._bands, parts, out, tags, self._narrow)
        grid, bands = self._layout.grid, counted(self._bands.stored_count, "band")
        if missing:
            level = logging.WARNING if missing >= _NOTABLE_SHARE else logging.INFO
            log.log(level, "%s of the area has no value.", percentage(missing).capitalize())
        else:
            log.info("All of the area has values.")
        return f"Wrote {out}: {grid.width:,} × {grid.height:,} pixels in {bands}."


def saved_key(out: Path) -> str | None:
    """Return the key of the prediction that wrote a map."""
    import rasterio

    quiet = warnings.catch_warnings(action="ignore")
    with suppress(OSError, ValueError), quiet, rasterio.open(out, driver="GTiff") as dataset:
        return dataset.tags().get(f"{_TAG}KEY")
    return None


def cell_of(outputs: Outputs, size: int) -> int:
    """Return the side, in a chip's pixels, of the square that one of the outputs stands for."""
    return size // outputs.shape[0] if len(outputs.shape) > 1 else size


def _blended(
    section: Section,
    bands: MapBands,
    scores: list[int],
    uses_all: bool,
    values: Array,
    imagery: Imagery,
) -> MapPart:
    """`scores` are the only outputs that are classes, if not all are."""
    if uses_all and values.dtype == bands.dtype and (values == bands.nodata).any():
        raise InputError(
            f"The model returned {bands.nodata}, which marks nodata in a map of 64-bit integers. "
            "Have it return another number."
        )
    values = values[..., scores] if scores else values
    return section.blend(bands, values if values.ndim > 2 else values[:, None, None], imagery.clear)


def _nodata_of(dtype: str) -> int:
    return readable_nodata(int(fill_value_of(dtype)), dtype)


def _bands(outputs: Outputs, *, classes: bool) -> MapBands:
    count, are_scores = outputs.shape[-1], np.dtype(outputs.dtype).kind == "f"
    if are_scores and not classes:
        names = tuple(outputs.classes.get(n, "") for n in range(count)) if outputs.classes else ()
        return MapBands(count=count, dtype=outputs.dtype, nodata=np.nan, names=names)
    stored = outputs.most_likely() if are_scores else outputs
    named = [value for value in stored.classes if 0 <= value < _MOST_NAMED]
    names = tuple(stored.classes.get(n, "") for n in range(max(named, default=-1) + 1))
    # Classes without names still get a colour each.
    values = {*named, *outputs.codes.values(), *(outputs.class_codes if are_scores else ())}
    colours = {n: class_colour(n) for n in values if 0 <= n < _MOST_NAMED}
    colours |= {n: tuple(bytes.fromhex(text[1:])) for n, text in stored.colours.items()}
    return MapBands(
        count=len(outputs.class_codes) if are_scores else count,
        dtype=stored.dtype,
        nodata=_nodata_of(stored.dtype) if stored.nodata is None else stored.nodata,
        legend=Legend(classes=names, colours=colours),
        most_likely=are_scores,
        codes=outputs.class_codes if are_scores else (),
    )
