"""Each band's offset and quantification, from whatever states them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import PurePosixPath

from chipmill.catalogs import names
from chipmill.catalogs.metadata import Metadata, read_metadata
from chipmill.catalogs.product import Asset, Product
from chipmill.errors import ChipmillError, InputError, ReadError
from chipmill.rasters.files import verify

Stated = tuple[float | None, float | None]  # scale and offset

_QUANTIFICATION = 10_000.0
# These only ever lead to a warning or a refusal, never to an offset.
_FIRST_BASELINE_WITH_OFFSET = "04.00"
_FIRST_DAY_WITH_OFFSET = datetime(2022, 1, 25, tzinfo=UTC)
_REMEDY = "--offset -1000 if the pixels are as ESA made them, or --offset 0 if they are corrected"


@dataclass(frozen=True, slots=True, kw_only=True)
class Radiometry:
    """Reflectance is `(raw + offset) / quantification`."""

    offsets: Mapping[str, int] = field(default_factory=dict)
    quantifications: Mapping[str, float] = field(default_factory=dict)
    source: str = ""
    metadata: Metadata | None = None
    warnings: tuple[str, ...] = ()


def radiometry(
    product: Product,
    assets: Sequence[Asset],
    *,
    tags: Mapping[str, Stated] | None = None,
    override: int | None = None,
) -> Radiometry:
    """Decide from `--offset`, the STAC item, the product metadata and the files' tags, in turn.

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
    offsets, quantifications, sources = {}, {}, []
    for asset in assets:
        tagged = (tags or {}).get(asset.band, (None, None))
        offset, quantification, source = _decide(product, asset, metadata, tagged, override)
        offsets[asset.band], quantifications[asset.band] = offset, quantification
        sources.append(source)
    if "no metadata" in sources:
        warnings += _doubts(product, failure)
    elif failure is not None:
        warnings.append(f"{failure} The run goes on without it.")
    return Radiometry(
        offsets=offsets,
        quantifications=quantifications,
        source=", ".join(dict.fromkeys(sources)),
        metadata=metadata,
        warnings=tuple(warnings),
    )


def _is_stated(asset: Asset) -> bool:
    return asset.offset_applied or asset.offset is not None


def _decide(
    product: Product, asset: Asset, metadata: Metadata | None, tagged: Stated, override: int | None
) -> tuple[int, float, str]:
    if metadata is not None and asset.scale in (None, 1):
        quantification = metadata.quantification
    else:
        quantification = _quantification(product, asset.band, asset.scale, tagged[0])
    if override is not None:
        return override, quantification, "--offset"
    if asset.offset_applied:
        return 0, quantification, "STAC item (already applied)"
    if asset.offset is not None:
        return _raw(product, asset, quantification), quantification, "STAC item"
    if metadata is not None:
        name = PurePosixPath(str(metadata.file)).name
        return metadata.offset(asset.band), quantification, name
    if tagged[1] is not None:
        stated = replace(asset, scale=tagged[0], offset=tagged[1])
        return _raw(product, stated, quantification), quantification, "the raster's tags"
    return 0, quantification, "no metadata"


def _quantification(product: Product, band: str, *scales: float | None) -> float:
    # A scale of 1 is what writers put when they know none.
    scale = next((scale for scale in scales if scale not in (None, 1)), None)
    if scale is None:
        return _QUANTIFICATION
    if not 1e-9 < scale < 1:
        raise InputError(
            f"{product.source}: the scale of {band} is {scale}, but reflectance needs one between "
            "0 and 1, such as 0.0001. Correct it."
        )
    exact = 1 / scale
    return float(round(exact)) if math.isclose(exact, round(exact), rel_tol=1e-6) else exact


def _raw(product: Product, asset: Asset, quantification: float) -> int:
    """Turn a stated offset into pixel values. Without a scale, -1000 already is one."""
    stated = asset.offset or 0.0
    in_pixels = asset.scale in (None, 1) and abs(stated) >= 1
    raw = stated if in_pixels else stated * quantification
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
    tile, time = names.tile_in(metadata.name), names.time_in(metadata.name)
    if tile and product.tile and tile != product.tile:
        return False
    return not (time and product.acquired and time.date() != product.acquired.date())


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
