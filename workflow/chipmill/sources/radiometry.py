"""Finding each band's offset and quantification in options, STAC items, metadata and tags."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import PurePosixPath

from chipmill.errors import ChipmillError, InputError, ReadError
from chipmill.io.files import verify
from chipmill.model.bands import ESA_OFFSET, STANDARD_SCALE
from chipmill.model.scene import OffsetBasis, Raster
from chipmill.sources import names
from chipmill.sources.dates import time_in
from chipmill.sources.metadata import Metadata, read_metadata
from chipmill.sources.product import Asset, Product

_OFFSET_FLAGS = (
    "--offset -1000 if the pixels are as ESA made them, or --offset 0 if they are corrected"
)
_ASSUMED, _UNSTATED = "assumed", "no metadata"
_FIRST_BASELINE_WITH_OFFSET = "04.00"
# Baselines from this one on are ESA's test products, which may or may not have an offset.
_FIRST_TEST_BASELINE = "90.00"
_FIRST_DAY_WITH_OFFSET = datetime(2022, 1, 25, tzinfo=UTC)


@dataclass(frozen=True, slots=True, kw_only=True)
class Radiometry:
    """Reflectance is `(raw + offset) / quantification`."""

    offsets: Mapping[str, float] = field(default_factory=dict)
    quantifications: Mapping[str, float] = field(default_factory=dict)
    source: str = ""
    scale_source: str = ""
    offset_basis: OffsetBasis = OffsetBasis.CERTAIN
    scale_is_certain: bool = False
    scale_doubt: str = ""
    metadata: Metadata | None = None
    warnings: tuple[str, ...] = ()


def radiometry(
    product: Product,
    assets: Sequence[Asset],
    *,
    rasters: Mapping[str, Raster] = {},
    override: int | None = None,
    quantification: float | None = None,
) -> Radiometry:
    """Decide from the flags, the STAC item, the metadata, the tags and the sensor, in that order.

    Raises `InputError` where an offset is needed and nothing states it, and `ReadError` for a
    SAFE whose metadata is damaged.
    """
    metadata, failure = None, None
    warnings: list[str] = []
    offset_is_unknown = override is None and not all(map(_is_stated, assets))
    if offset_is_unknown or not product.is_item:
        try:
            metadata = _own_metadata(product, warnings)
        except (InputError, ReadError) as error:
            if offset_is_unknown and not product.is_item:
                raise
            failure = error
    offsets: dict[str, float] = {}
    quantifications, sources, scale_sources = {}, [], []
    for asset in assets:
        raster = rasters.get(asset.band)
        try:
            stated_unit, scale_source = _scale(product, asset, metadata, raster)
        except InputError:
            if quantification is None:
                raise
            stated_unit = math.nan
        unit = quantifications[asset.band] = quantification or stated_unit
        scale_sources.append("--quantification" if quantification else scale_source)
        # An offset in reflectance belongs to the scale that was stated with it.
        overruled = not math.isclose(unit, stated_unit, rel_tol=1e-4)
        offsets[asset.band], source = (
            (override, "--offset")
            if override is not None
            else _offset(product, asset, metadata, raster, 0 if overruled else stated_unit)
        )
        sources.append(source)
    is_standard = set(quantifications.values()) == {STANDARD_SCALE}
    if product.is_item and _UNSTATED in sources and STANDARD_SCALE in quantifications.values():
        _require_old_baseline(product, failure)
    if failure is not None:
        warnings.append(f"{failure} The run goes on without this metadata.")
    is_jp2 = bool(rasters) and all(each.is_jp2 for each in rasters.values())
    basis = OffsetBasis.CERTAIN
    if override is None and is_standard:
        basis = _offset_basis(product, assets, sources, metadata, is_jp2)
    if basis is OffsetBasis.PRESUMED and _UNSTATED in sources:
        offsets, sources = dict.fromkeys(offsets, ESA_OFFSET), ["ESA's file names"]
    is_assumed = _ASSUMED in scale_sources
    is_usual = is_assumed or product.sensor.name in scale_sources
    return Radiometry(
        offsets=offsets,
        quantifications=quantifications,
        source=", ".join(dict.fromkeys(sources)),
        scale_source=", ".join(dict.fromkeys(scale_sources)),
        offset_basis=basis,
        # A catalog serves a provider's own files, and only ESA writes bands as JPEG 2000.
        scale_is_certain=not is_usual or is_jp2 or (product.is_item and product.remote),
        scale_doubt=product.sensor.doubt if is_assumed else "",
        metadata=metadata,
        warnings=tuple(warnings),
    )


def is_since_offset(acquired: datetime | None) -> bool:
    """Tell whether a scene was taken after ESA began to add its offset."""
    return acquired is not None and acquired >= _FIRST_DAY_WITH_OFFSET


def _offset_basis(
    product: Product,
    assets: Sequence[Asset],
    sources: Sequence[str],
    metadata: Metadata | None,
    is_jp2: bool,
) -> OffsetBasis:
    baseline = product.baseline
    if bases := {asset.offset_basis for asset in assets if asset.offset_basis}:
        return OffsetBasis.PRESUMED if OffsetBasis.PRESUMED in bases else OffsetBasis.CERTAIN
    if product.sensor.offset is not None or (baseline and baseline < _FIRST_BASELINE_WITH_OFFSET):
        return OffsetBasis.CERTAIN
    if _UNSTATED not in sources:
        # A product with its offset removed is saved as GeoTIFF, not JP2, and nobody adds an offset.
        lists_none = metadata is not None and not metadata.offsets
        return OffsetBasis.CERTAIN if is_jp2 or lists_none else OffsetBasis.STATED
    has_baseline = baseline is not None and baseline < _FIRST_TEST_BASELINE
    is_recent = has_baseline or (baseline is None and is_since_offset(product.acquired))
    if is_jp2 and product.tile and is_recent:
        return OffsetBasis.PRESUMED
    return OffsetBasis.BASELINE if has_baseline else OffsetBasis.NONE


def _is_stated(asset: Asset) -> bool:
    return asset.offset_applied or asset.offset is not None


def _scale(
    product: Product, asset: Asset, metadata: Metadata | None, raster: Raster | None
) -> tuple[float, str]:
    # Writers put a scale of 1 when they do not know the scale.
    if asset.scale is not None and asset.scale != 1:
        return _inverse(product, asset.band, asset.scale), "STAC item"
    if metadata is not None:
        return metadata.quantification, PurePosixPath(str(metadata.file)).name
    if raster and raster.scale is not None and raster.scale != 1:
        return _inverse(product, asset.band, raster.scale), "the raster's tags"
    usual = product.sensor.quantification(raster.dtype if raster else "uint16")
    return (usual, product.sensor.name) if usual else (STANDARD_SCALE, _ASSUMED)


def _offset(
    product: Product, asset: Asset, metadata: Metadata | None, raster: Raster | None, unit: float
) -> tuple[float, str]:
    if asset.offset_applied:
        return 0, "STAC item (already applied)"
    if asset.offset is not None:
        return _raw(product, asset, unit, raster.dtype if raster else "uint16"), "STAC item"
    if metadata is not None:
        return metadata.offset(asset.band), PurePosixPath(str(metadata.file)).name
    if raster and raster.offset is not None:
        stated = replace(asset, scale=raster.scale, offset=raster.offset)
        return _raw(product, stated, unit, raster.dtype), "the raster's tags"
    if product.sensor.offset is not None:
        return product.sensor.offset * unit or 0, product.sensor.name
    return 0, _UNSTATED


def _inverse(product: Product, band: str, scale: float) -> float:
    if not 1e-9 < scale < 1:
        raise InputError(
            f"{product.source}: the scale of {band} is {scale}, but reflectance needs one between "
            "0 and 1, such as 0.0001. Correct it, or give --quantification."
        )
    exact = 1 / scale
    return float(round(exact)) if math.isclose(exact, round(exact), rel_tol=1e-6) else exact


def _raw(product: Product, asset: Asset, quantification: float, dtype: str) -> float:
    """Convert a stated offset to pixel values. Without a scale, -1000 needs no conversion."""
    stated = asset.offset or 0.0
    in_pixels = asset.scale in (None, 1) and abs(stated) >= 1
    raw = stated if in_pixels else stated * quantification
    if (not product.sensor.is_sentinel_2 or "float" in dtype) and abs(raw) <= 65_535:
        return raw or 0
    if not abs(raw) <= 65_535 or abs(raw - round(raw)) > 0.01:
        raise InputError(
            f"{product.source}: the offset of {asset.band} is {stated}, which is not a whole "
            "16-bit number of pixel values. Correct it, or give --offset."
        )
    return round(raw)


def _own_metadata(product: Product, warnings: list[str]) -> Metadata | None:
    """Read the product's metadata, skipping any in its folder that describes another product."""
    failure: ReadError | None = None
    others = []
    for file in product.metadata:
        try:
            metadata = read_metadata(file)
            verify(file)
        except ReadError as error:
            failure = failure or error
            continue
        if product.is_item or product.is_safe or _describes(metadata, product):
            return metadata
        others.append(metadata)
    if failure is not None:
        raise failure
    if others:
        warnings.append(
            f"{others[0].file}: not used for {product.id}, since it describes {others[0].name}."
        )
    return None


def _describes(metadata: Metadata, product: Product) -> bool:
    tile, time = names.tile_in(metadata.name), time_in(metadata.name)
    if tile and product.tile and tile != product.tile:
        return False
    # Only a provider's name, which includes the tile, is sure to hold the acquisition date.
    named = product.tile and time_in(f"{product.esa_name} {product.key}")
    return not (time and named and time.date() != named.date())


def _require_old_baseline(product: Product, failure: ChipmillError | None) -> None:
    """Refuse an item that states no offset, if its baseline is one that has an offset."""
    if product.baseline is not None and product.baseline >= _FIRST_BASELINE_WITH_OFFSET:
        missing = f"its product metadata failed ({failure})" if failure else "has no metadata asset"
        raise InputError(
            f"{product.source}: item {product.id} has baseline {product.baseline} but states no "
            f"offset, and {missing}. Add its MTD_MSIL2A.xml as an asset, or give {_OFFSET_FLAGS}."
        )
