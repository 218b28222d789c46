"""Reading a raster's header: its grid, bands, mask, scale and date, and whether it is whole."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from chipmill.errors import InputError
from chipmill.io import files
from chipmill.io.gdal import open_header, pinned
from chipmill.io.headers import crs_of, grid_of, place_of, raster_of, require_sane_jp2
from chipmill.io.jp2.header import is_cut
from chipmill.io.network import waiting_pool
from chipmill.io.sidecars import beside_gzipped, is_gzipped
from chipmill.model.calendar import Span
from chipmill.model.fingerprint import fingerprint
from chipmill.model.masks import SCL
from chipmill.model.scene import File, Raster
from chipmill.sources import names
from chipmill.sources.dates import time_in_tags
from chipmill.sources.mosaics import mosaic, require_no_overlap
from chipmill.sources.nodata import is_alpha, with_marks
from chipmill.sources.product import Asset
from chipmill.sources.sensors import ORIGINS, SENTINEL_2, Sensor
from chipmill.sources.source import SENSOR_RULES, Rules

# Reading the end of a zip member larger than this may mean inflating the whole member.
_MOST_INFLATED = 8 * 2**20
# Where openEO, GDAL's Sentinel-2 driver, xarray and others put a band's name.
_NAME_TAGS = ("description", "bandname", "band_name", "name", "long_name", "netcdf_varname")
# A band that is only called `mask` is not matched, because it could be a cloud mask.
_MASK_NAME = re.compile(r"data.?mask|fill.?mask|alpha", re.IGNORECASE)


# Takes a file's band names. Returns the numbers of the bands to read, each with its channel.
Chooser = Callable[[tuple[str, ...]], Mapping[int, int]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Header:
    rasters: dict[int, Raster]  # the chosen bands, by channel
    band_names: tuple[str, ...]  # of all the file's bands
    acquired: datetime | None = None
    span: Span | None = None
    date_origin: str = ""  # of a layer's file, such as "names"
    origin: str = ""
    palette: Mapping[int, tuple[int, ...]] | None = None  # the colour of each value
    # The last band, if it masks the others. It may be in doubt until `read_bands` returns.
    alpha: Raster | None = None
    alpha_is_in_doubt: bool = False
    cut_off: bool = False
    fault: str = ""  # set if this stands in for a STAC item that cannot be read

    @property
    def raster(self) -> Raster:
        return next(iter(self.rasters.values()))


def read_bands(asset: Asset, choose: Chooser, rules: Rules, crs: str | None = None) -> Header:
    """Describe some bands of an asset's file. A given `crs` replaces the file's own.

    Raises `InputError` for a raster that cannot be used, and `ReadError` for a damaged one.
    """
    if asset.raster:
        named, raster = (asset.band,), replace(asset.raster, file=asset.file)
        # A cube's classes have no colours, which black stands for.
        palette = {0: (0, 0, 0)} if raster.selector and raster.selector.has_classes else None
        rasters = dict.fromkeys(choose(named).values(), raster)
        return Header(rasters=rasters, band_names=named, palette=palette)
    if not asset.file.remote:
        return _with_alpha(_describe(asset, choose, rules, crs))
    # Many threads wait on servers, but only two call GDAL, because setting up PROJ costs 25 ms for
    # each thread.
    asset = replace(asset, file=pinned(asset.file))
    describing = waiting_pool("headers", 2).submit(_describe, asset, choose, rules, crs)
    return _with_alpha(describing.result())


def _with_alpha(header: Header) -> Header:
    """Mask the other bands by the last band, if that is indeed alpha."""
    if (alpha := header.alpha) is None or (header.alpha_is_in_doubt and not is_alpha(alpha)):
        return replace(header, alpha=None, alpha_is_in_doubt=False)
    rasters = {
        channel: raster if raster.index == alpha.index else replace(raster, mask=alpha.index)
        for channel, raster in header.rasters.items()
    }
    return replace(header, rasters=rasters, alpha_is_in_doubt=False)


def read_header(asset: Asset, sensor: Sensor = SENTINEL_2) -> Header:
    """Describe a sensor's band, which may be split into the pieces of an export."""
    headers = []
    for file in (asset.file, *asset.more):
        piece = replace(asset, file=file)
        header = read_bands(piece, lambda named: {_index(named, asset, sensor): 0}, SENSOR_RULES)
        raster = header.raster if asset.band == SCL else with_marks(header.raster, [asset.nodata])
        raster = _with_sensor_defaults(raster, asset.band, sensor)
        headers.append(replace(header, rasters={0: raster}))
    if not asset.more:
        return headers[0]
    _require_one_export(headers)
    return replace(headers[0], rasters={0: mosaic([header.raster for header in headers])})


def _describe(asset: Asset, choose: Chooser, rules: Rules, crs: str | None) -> Header:
    file, stamp, cut_off = asset.file, files.stamp(asset.file), False
    with (
        files.open_bytes(file) as source,
        open_header(file, with_sidecar=rules.tracks_sidecars) as dataset,
    ):
        named, colours = band_names(dataset), [colour.name for colour in dataset.colorinterp]
        if not rules.by_sensor:
            named = tuple(
                name or (colour if colour in ("red", "green", "blue") else str(number))
                for number, (name, colour) in enumerate(zip(named, colours, strict=True), 1)
            )
        try:
            _require_plain_raster(dataset)
            channels = choose(named)
            if not rules.by_sensor:
                crs = crs or crs_of(dataset, file)
            cut_off = rules.checks_length and _is_cut(dataset, file, max(channels), source)
            grid, affine = (
                (grid_of(dataset), None) if rules.north_up_only else place_of(dataset, crs)
            )
            require_sane_jp2(dataset, source)
            if any("complex" in dtype for dtype in dataset.dtypes):
                raise InputError("its pixels are complex numbers. Save their magnitude instead.")
        except InputError as error:
            if cut_off:
                raise files.damaged(file, "it is cut off") from None
            raise InputError(f"{file}: {error}") from None
        alpha = None
        if not rules.by_sensor and _may_end_in_alpha(dataset):
            alpha = raster_of(dataset, file, dataset.count, grid, source.size, stamp)
        sidecar_version = _sidecar_version(dataset, file) if rules.tracks_sidecars else ""
        rasters = {}
        for index, channel in channels.items():
            raster = raster_of(dataset, file, index, grid, source.size, stamp)
            flags = _mask_flags(dataset, index)
            if "per_dataset" in flags and "alpha" not in flags:
                raster = replace(raster, mask=0)
            elif rules.by_sensor:
                raster = _with_mask_band(raster, named, colours, alone=asset.index is None)
            if not rules.by_sensor:
                raster = with_marks(raster, _tagged_fills(dataset, index))
            if crs:
                raster = replace(raster, crs=crs)
            scale, offset = _scale_and_offset(dataset, index)
            if unit := dataset.units[index - 1] or dataset.tags(index).get("units"):
                raster = replace(raster, unit=unit.strip())
            rasters[channel] = replace(
                raster, affine=affine, scale=scale, offset=offset, sidecar_version=sidecar_version
            )
        return Header(
            rasters=rasters,
            band_names=named,
            acquired=time_in_tags(dataset.tags()),
            origin=origin_of(dataset),
            palette=dataset.colormap(1) if colours[0] == "palette" else None,
            alpha=alpha,
            alpha_is_in_doubt=dataset.count == 4 and not dataset.descriptions[-1],
            cut_off=cut_off,
        )


def _require_plain_raster(dataset: Any) -> None:
    if not dataset.count:
        raise InputError(
            "it holds several rasters. Choose one with `gdal_translate -of VRT`, from: "
            f"{', '.join(dataset.subdatasets[:5])}."
        )
    if dataset.count > 1 and dataset.driver == "netCDF":
        raise InputError(
            "it is a NetCDF cube, whose dates or levels would be taken for bands. Unpack "
            "it if it is gzipped, and give it a name that ends in .nc."
        )


def _sidecar_version(dataset: Any, file: File) -> str:
    # The pixels of a VRT, and of some other formats, are in separate files.
    other_files = [] if file.remote else dataset.files[1:]
    if is_gzipped(file):
        other_files = list(map(str, beside_gzipped(file)))
    stamps = [files.stamp(File(location=x)) for x in other_files if os.path.isfile(x)]  # noqa: PTH113
    return fingerprint(stamps) if stamps else ""


def origin_of(dataset: Any) -> str:
    """Return what a raster's tags say of its satellite or its product."""
    tags = dataset.tags()
    return "\n".join(tags[name] for name in ORIGINS if name in tags)


def band_names(dataset: Any) -> tuple[str, ...]:
    """Return each band's description, or else a tag of the band that names a layer."""

    def name(index: int, description: str | None) -> str:
        if described_layer(description or ""):
            return description or ""
        tags = {key.lower(): text for key, text in dataset.tags(index).items()}
        texts = [tags[key] for key in _NAME_TAGS if key in tags]
        return next(filter(described_layer, texts), description or next(iter(texts), ""))

    return tuple(name(*pair) for pair in enumerate(dataset.descriptions, 1))


def described_layer(description: str) -> str | None:
    layer = names.layer_name(re.sub(r"\W", " ", description)).layer
    return None if layer in names.SIDE_LAYERS else layer


def _index(named: tuple[str, ...], asset: Asset, sensor: Sensor) -> int:
    if asset.index is not None:
        if asset.index > len(named):
            raise InputError(
                f"{asset.band} should be its band {asset.index}, but it has only {len(named)}. "
                "Correct the STAC item's list of bands."
            )
        return asset.index
    if len(named) == 1:
        return 1
    layers = [sensor.layers(described_layer(name) or "") for name in named]
    described = [index for index, band_layers in enumerate(layers, 1) if asset.band in band_layers]
    if len(described) == 1:
        return described[0]
    if len(named) == 2 and not any(layers):
        return 1  # the second band is assumed to be a mask
    raise InputError(
        f"it has {len(named)} bands, and its descriptions do not say which is "
        f"{asset.band}. Set the band descriptions, or save each band as a file of its own."
    )


def _may_end_in_alpha(dataset: Any) -> bool:
    """Tell whether GDAL calls the last band alpha, and the band has no name that says otherwise."""
    name = (dataset.descriptions[-1] or "alpha").lower()
    is_named_so = "alpha" in name or "mask" in name
    return dataset.count > 1 and dataset.colorinterp[-1].name == "alpha" and is_named_so


def _mask_flags(dataset: Any, index: int) -> set[str]:
    return {flag.name for flag in dataset.mask_flag_enums[index - 1]}


def _with_mask_band(
    raster: Raster, named: tuple[str, ...], colours: list[str], *, alone: bool
) -> Raster:
    """Find a mask among the bands that no sensor has. `alone` means the file names its band."""
    spare = [index for index, name in enumerate(named, 1) if not described_layer(name)]
    spare = [index for index in spare if index != raster.index]
    # If no band has a name, the STAC item names the bands, and the last band may hold data.
    is_extra = alone or len(spare) < len(named) - 1
    for index in spare:
        alpha = is_extra and colours[index - 1] == "alpha"
        if alpha or _MASK_NAME.fullmatch(named[index - 1].strip()):
            return replace(raster, mask=index)
    if alone and len(named) == 2 and spare == [2]:
        return replace(raster, mask=2, mask_is_unnamed=True)
    return raster


def _with_sensor_defaults(raster: Raster, band: str, sensor: Sensor) -> Raster:
    """Add the sensor's nodata value, which the file of a band need not state."""
    lacking = band != SCL and raster.nodata is None and raster.work_dtype != "uint16"
    return replace(raster, nodata=sensor.nodata) if lacking else raster


def _require_one_export(headers: list[Header]) -> None:
    def kind(header: Header) -> tuple[object, ...]:
        x = header.raster
        return header.band_names, x.crs, x.index, x.dtype, x.scale, x.offset

    first = headers[0].raster
    for header in headers:
        if header.cut_off:
            raise files.damaged(header.raster.file, "it is cut off")
        if kind(header) != kind(headers[0]) or not first.grid.shares_lattice(header.raster.grid):
            raise InputError(
                f"{header.raster.file}: it is named as a piece of the same export as "
                f"{first.file}, but its bands, type, CRS or pixels differ. Rename one of the two "
                "files."
            )
    require_no_overlap([header.raster for header in headers])


def _tagged_fills(dataset: Any, index: int) -> Iterator[float]:
    """Yield the nodata values that a conversion from NetCDF or HDF has left as plain tags."""
    tags = dataset.tags() | dataset.tags(index)
    # Such tags also stay on floats that have been unpacked, where they no longer apply.
    is_stale = "float" in dataset.dtypes[index - 1] and "scale_factor" in tags
    if is_stale:
        return
    for name in ("_FillValue", "missing_value"):
        with suppress(KeyError, ValueError):
            yield float(tags[name])


def _scale_and_offset(dataset: Any, index: int) -> tuple[float | None, float | None]:
    scale, offset = dataset.scales[index - 1], dataset.offsets[index - 1]
    if (scale, offset) != (1, 0):
        return scale, offset
    # GDAL's Sentinel-2 driver leaves this tag on the bands that it exports.
    tags = dataset.tags(index)
    # xarray leaves the CF attributes as tags, also on floats that it has already scaled.
    packed = dataset.tags() | tags if "int" in dataset.dtypes[index - 1] else {}
    with suppress(KeyError, ValueError):
        if 0 < (scale := float(packed["scale_factor"])) < 1:
            return scale, float(packed["add_offset"]) if "add_offset" in packed else None
    tags = dataset.tags() | tags
    text = tags.get("BOA_ADD_OFFSET") or tags.get("RADIO_ADD_OFFSET") or ""
    return None, int(text) if re.fullmatch(r"-?\d{1,5}", text) else None


def _is_cut(dataset: Any, file: File, index: int, source: Any) -> bool:
    if dataset.driver != "GTiff":
        return is_cut(source, read_tail=file.member is None or source.size <= _MOST_INFLATED)
    # A band's last block is written last.
    block_height, block_width = dataset.block_shapes[index - 1]
    block = f"{(dataset.width - 1) // block_width}_{(dataset.height - 1) // block_height}"
    offset = dataset.get_tag_item(f"BLOCK_OFFSET_{block}", "TIFF", bidx=index)
    length = dataset.get_tag_item(f"BLOCK_SIZE_{block}", "TIFF", bidx=index)
    return int(offset or 0) + int(length or 0) > source.size
