"""What a raster's own header says: its grid, its CRS, its scale, and whether it is whole."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from chipmill.catalogs import names
from chipmill.catalogs.product import Asset
from chipmill.errors import InputError
from chipmill.model.scene import Raster
from chipmill.rasters import files
from chipmill.rasters.gdal import open_header
from chipmill.rasters.headers import crs_name, grid_of, raster_of
from chipmill.rasters.jp2.header import is_cut

# Reaching the end of a larger member of a zip may mean inflating all of it.
_MOST_INFLATED = 8 * 2**20


@dataclass(frozen=True, slots=True, kw_only=True)
class RasterHeader:
    raster: Raster
    crs: str
    scale: float | None  # as the file's own tags state them
    offset: float | None
    cut_off: bool


def read_header(asset: Asset) -> RasterHeader:
    """Raises `InputError` for a raster that cannot be used, and `ReadError` for a damaged one."""
    file = asset.file
    stamp = files.stamp(file)
    with files.open_bytes(file) as source, open_header(file) as dataset:
        index = _index(dataset, asset)
        if dataset.driver == "GTiff":
            cut_off = _tiff_is_cut(dataset, index, source.size)
        else:
            cheap = file.member is None or source.size <= _MOST_INFLATED
            cut_off = is_cut(source, read_tail=cheap)
        try:
            grid = grid_of(dataset)
            _check_dtype(dataset.dtypes[index - 1])
        except InputError as error:
            if cut_off:
                raise files.damaged(file, "it is cut off") from None
            raise InputError(f"{file}: {error}") from None
        raster = raster_of(dataset, file, index, grid, source.size, stamp)
        scale, offset = _scale_and_offset(dataset, index)
        crs = crs_name(dataset.crs.to_wkt())
    return RasterHeader(raster=raster, crs=crs, scale=scale, offset=offset, cut_off=cut_off)


def described_bands(dataset: Any) -> list[tuple[int, str]]:
    """Return the number and name of each band whose description names one."""
    bands = []
    for index, description in enumerate(dataset.descriptions, 1):
        layer = names.layer_name(re.sub(r"\W", " ", description or "")).layer
        if layer is not None and layer not in names.SIDE_LAYERS:
            bands.append((index, layer))
    return bands


def _index(dataset: Any, asset: Asset) -> int:
    if asset.index is not None:
        if asset.index > dataset.count:
            raise InputError(
                f"{asset.file}: {asset.band} should be its band {asset.index}, but it has only "
                f"{dataset.count}. Correct the STAC item's list of bands."
            )
        return asset.index
    if dataset.count == 1:
        return 1
    described = [index for index, band in described_bands(dataset) if band == asset.band]
    if len(described) == 1:
        return described[0]
    if dataset.count == 2 and dataset.colorinterp[1].name == "alpha":
        return 1
    raise InputError(
        f"{asset.file}: it has {dataset.count} bands, and its descriptions do not say which is "
        f"{asset.band}. Set the band descriptions, or save each band as a file of its own."
    )


def _check_dtype(dtype: str) -> None:
    if dtype not in ("uint8", "uint16"):
        raise InputError(
            f"its pixels are {dtype}, not the uint16 of a Sentinel-2 product. Use the original "
            "files, or convert it to uint16 with 0 for no data."
        )


def _scale_and_offset(dataset: Any, index: int) -> tuple[float | None, float | None]:
    scale, offset = dataset.scales[index - 1], dataset.offsets[index - 1]
    if (scale, offset) != (1, 0):
        return scale, offset
    # GDAL's Sentinel-2 driver leaves this tag on the bands that it exports.
    tags = dataset.tags(index)
    text = tags.get("BOA_ADD_OFFSET") or tags.get("RADIO_ADD_OFFSET") or ""
    return None, int(text) if re.fullmatch(r"-?\d{1,5}", text) else None


def _tiff_is_cut(dataset: Any, index: int, size: int) -> bool:
    """Tell whether the band's last block, which writers put last, ends past the file's end."""
    block_height, block_width = dataset.block_shapes[index - 1]
    block = f"{(dataset.width - 1) // block_width}_{(dataset.height - 1) // block_height}"
    offset = dataset.get_tag_item(f"BLOCK_OFFSET_{block}", "TIFF", bidx=index)
    length = dataset.get_tag_item(f"BLOCK_SIZE_{block}", "TIFF", bidx=index)
    return int(offset or 0) + int(length or 0) > size
