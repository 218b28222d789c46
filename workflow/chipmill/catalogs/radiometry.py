"""Each band's offset and quantification, from whatever states them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import PurePosixPath

from chipmill.catalogs import names
from chipmill.catalogs.dates import time_in
from chipmill.catalogs.metadata import Metadata, read_metadata
from chipmill.catalogs.product import Asset, Product
from chipmill.errors import ChipmillError, InputError, ReadError
from chipmill.model.bands import STANDARD_SCALE
from chipmill.rasters.files import verify


@dataclass(frozen=True, slots=True)
class Stated:
    """What a band's own file says."""

    scale: float | None = None
    offset: float | None = None
    dtype: str = "uint16"


_ASSUMED = "assumed"
# These only ever lead to a warning or a refusal, never to an offset.
_FIRST_BASELINE_WITH_OFFSET = "04.00"
_FIRST_DAY_WITH_OFFSET = datetime(2022, 1, 25, tzinfo=UTC)
_REMEDY = "--offset -1000 if the pixels are as ESA made them, or --offset 0 if they are corrected"


@dataclass(frozen=True, slots=True, kw_only=True)
class Radiometry:
    """Reflectance is `(raw + offset) / quantification`."""

    offsets: Mapping[str, float] = field(default_factory=dict)
    quantifications: Mapping[str, float] = field(default_factory=dict)
    source: str = ""
    scale_source: str = ""
    scale_is_stated: bool = False
    metadata: Metadata | None = None
    warnings: tuple[str, ...] = ()


def radiometry(
    product: Product,
    assets: Sequence[Asset],
    *,
    tags: Mapping[str, Stated] | None = None,
    override: int | None = None,
    quantification: float | None = None,
) -> Radiometry:
    """Decide from the flags, the STAC item, the metadata, the tags and the family, in turn.

    Raises `InputError` where an offset is needed and nothing states it, and `ReadError` for a
    SAFE whose metadata is damaged.
    """
    metadata, failure = None, None
    warnings: list[str] = []
    open_question = override is None and not all(map(_is_stated, assets))
    if open_question or not product.is_item:
        try:
            metadata = _own_metadata(product, warnings)
        except ChipmillError as error:
            if open_question and not product.is_item:
                raise
            failure = error
    offsets: dict[str, float] = {}
    quantifications, sources, scale_sources = {}, [], []
    for asset in assets:
        tagged = (tags or {}).get(asset.band, Stated())
        try:
            own, scale_source = _scale(product, asset, metadata, tagged)
        except InputError:
            if quantification is None:
                raise
            own = math.nan
        unit = quantifications[asset.band] = quantification or own
        scale_sources.append("--quantification" if quantification else scale_source)
        # An offset in reflectance belongs to the scale that was stated with it.
        overruled = not math.isclose(unit, own, rel_tol=1e-4)
        offsets[asset.band], source = (
            (override, "--offset")
            if override is not None
            else _offset(product, asset, metadata, tagged, 0 if overruled else own)
        )
        sources.append(source)
    if product.family.doubt and _ASSUMED in scale_sources:
        warnings.append(f"{product.source}: {product.family.doubt}.")
    if "no metadata" in sources and STANDARD_SCALE in quantifications.values():
        warnings += _doubts(product, failure)
    elif failure is not None:
        warnings.append(f"{failure} The run goes on without it.")
    return Radiometry(
        offsets=offsets,
        quantifications=quantifications,
        source=", ".join(dict.fromkeys(sources)),
        scale_source=", ".join(dict.fromkeys(scale_sources)),
        scale_is_stated=not {_ASSUMED, product.family.name} & set(scale_sources),
        metadata=metadata,
        warnings=tuple(warnings),
    )


def _is_stated(asset: Asset) -> bool:
    return asset.offset_applied or asset.offset is not None


def _scale(
    product: Product, asset: Asset, metadata: Metadata | None, tagged: Stated
) -> tuple[float, str]:
    # A scale of 1 is what writers put when they know none.
    if asset.scale is not None and asset.scale != 1:
        return _inverse(product, asset.band, asset.scale), "STAC item"
    if metadata is not None:
        return metadata.quantification, PurePosixPath(str(metadata.file)).name
    if tagged.scale is not None and tagged.scale != 1:
        return _inverse(product, asset.band, tagged.scale), "the raster's tags"
    usual = product.family.quantification(tagged.dtype)
    return (float(usual), product.family.name) if usual else (STANDARD_SCALE, _ASSUMED)


def _offset(
    product: Product, asset: Asset, metadata: Metadata | None, tagged: Stated, unit: float
) -> tuple[float, str]:
    if asset.offset_applied:
        return 0, "STAC item (already applied)"
    if asset.offset is not None:
        return _raw(product, asset, unit, tagged.dtype), "STAC item"
    if metadata is not None:
        return metadata.offset(asset.band), PurePosixPath(str(metadata.file)).name
    if tagged.offset is not None:
        stated = replace(asset, scale=tagged.scale, offset=tagged.offset)
        return _raw(product, stated, unit, tagged.dtype), "the raster's tags"
    if product.family.offset is not None:
        return product.family.offset * unit or 0, product.family.name
    return 0, "no metadata"


def _inverse(product: Product, band: str, scale: float) -> float:
    if not 1e-9 < scale < 1:
        raise InputError(
            f"{product.source}: the scale of {band} is {scale}, but reflectance needs one between "
            "0 and 1, such as 0.0001. Correct it, or give --quantification."
        )
    exact = 1 / scale
    return float(round(exact)) if math.isclose(exact, round(exact), rel_tol=1e-6) else exact


def _raw(product: Product, asset: Asset, quantification: float, dtype: str) -> float:
    """Turn a stated offset into pixel values. Without a scale, -1000 already is one."""
    stated = asset.offset or 0.0
    in_pixels = asset.scale in (None, 1) and abs(stated) >= 1
    raw = stated if in_pixels else stated * quantification
    if (not product.family.is_sentinel_2 or "float" in dtype) and abs(raw) <= 65_535:
        return raw or 0
    if not abs(raw) <= 65_535 or abs(raw - round(raw)) > 0.01:
        raise InputError(
            f"{product.source}: the offset of {asset.band} is {stated}, which is not a whole "
            "16-bit number of pixel values. Correct it, or give --offset."
        )
    return round(raw)


def _own_metadata(product: Product, warnings: list[str]) -> Metadata | None:
    """Read the product's metadata, passing over any in its folder that is another product's."""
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
    # Only a provider's name, with its tile, is sure to hold the date of the acquisition.
    named = product.tile and time_in(f"{product.esa_name} {product.key}")
    return not (time and named and time.date() != named.date())


def _doubts(product: Product, failure: ChipmillError | None) -> list[str]:
    """Say why an offset of 0 may be wrong. For a STAC item that is likely to have one, refuse."""
    baseline = product.baseline
    likely = baseline is not None and baseline >= _FIRST_BASELINE_WITH_OFFSET
    if product.is_item and likely:
        missing = f"its product metadata failed ({failure})" if failure else "has no metadata asset"
        raise InputError(
            f"{product.source}: item {product.id} has baseline {baseline} but states no offset, "
            f"and {missing}. Give {_REMEDY}."
        )
    if likely:
        clue = f"its name has baseline {baseline}"
    elif baseline is None and product.acquired and product.acquired >= _FIRST_DAY_WITH_OFFSET:
        clue = f"it dates from {product.acquired:%Y-%m-%d}"
    else:
        return [f"{failure} The offset is taken as 0."] if failure else []
    return [
        f"{product.source}: no metadata states an offset, so it is 0. But {clue}, and such "
        f"products have one. Keep MTD_MSIL2A.xml beside the bands, or give {_REMEDY}."
    ]
