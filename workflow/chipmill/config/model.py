"""A run's settings, from a YAML file, flags or keyword arguments."""

from __future__ import annotations

import calendar
import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from chipmill.model.bands import INFRARED, RESOLUTIONS, SCL_CLASSES, band_name, spelled
from chipmill.model.layer import Layer, Scale
from chipmill.model.recipe import MAX_SIZE, Recipe
from chipmill.model.scene import Decoder
from chipmill.runtime.settings import ClusterSettings

_Factor = Annotated[float, Field(ge=0.001, le=1000)]
_Threshold = Annotated[float, Field(ge=1, le=1e6)]


class Config(BaseModel):
    """Each key is also a keyword of `chipmill.extract`, and most are flags of `chipmill run`."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    points: Path | None = Field(None, description="The table of points.")
    scenes: tuple[str, ...] = Field(
        (), description="Folders, files, globs or STAC URLs. A tile column can stand in for them."
    )
    out: Path | None = Field(None, description="The store to write.")
    x: str | None = Field(None, description="The column of eastings or longitudes.")
    y: str | None = Field(None, description="The column of northings or latitudes.")
    crs: str | None = Field(None, description="The points' CRS, such as EPSG:27700.")
    tile_column: str | None = Field(
        None, description="The column that names each point's scene, if not TCI_FILENAME."
    )
    sheet: str | None = Field(None, description="The sheet or layer of the table.")
    size: int = Field(16, description=f"The side of a chip in pixels, up to {MAX_SIZE:,}.")
    bands: tuple[str, ...] = Field(
        ("nir", "red", "green", "blue"),
        description="The bands in order, by colour or number. The default is B08, B04, B03, B02.",
    )
    scale: Scale = Field("percentile", description="How raw values become stored ones.")
    percentile: float = Field(
        99.5, ge=0, le=100, description="The percentile of the masked pixels."
    )
    factor: _Factor = Field(
        3.0, description="Multiplies the percentile, except for B06 to B09 and B8A."
    )
    band_factors: dict[str, _Factor] = Field({}, description="The factor of any single band.")
    fixed_thresholds: dict[str, _Threshold] = Field(
        {},
        description="A band's fixed threshold in reflectance × 10,000, in place of 6500 or 4500.",
    )
    clip: bool = Field(False, description="Limit the values to 0…1.")
    mask_classes: tuple[int, ...] = Field(
        (4,), description="The SCL classes that the percentile is taken over; 4 is vegetation."
    )
    thresholds: Literal["scene", "global"] = Field(
        "scene", description="Each scene's own thresholds, or one set for all."
    )
    offset: Literal["auto"] | int = Field(
        "auto", description="Added to every raw value; `auto` takes it from the metadata."
    )
    quantification: float | None = Field(
        None,
        ge=0.001,
        le=1e9,
        description="The raw value of a reflectance of 1, in place of what the scenes state.",
    )
    dtype: Literal["float32", "float16", "uint8"] | None = Field(
        None, description="The stored type; float32 by default, and the files' own for `raw`."
    )
    compat: Literal["notebook"] | None = Field(
        None, description="Reproduce the sat_cnn notebook's tensors, quirks included."
    )
    dates: tuple[date | None, date | None] | None = Field(
        None, description="Keep scenes taken FROM/TO, both included, as in 2023-06-01/2023-08."
    )
    allow_mixed_pixel_sizes: bool = Field(
        False, description="Accept scenes whose pixel sizes differ."
    )
    cache: Path | None = Field(
        None, description="Keep raw chips and histograms here, so a rescaling decodes nothing."
    )
    decoder: Decoder = Field(
        "auto", description="What decodes JPEG 2000. `openjpeg` is slow, and gives the same pixels."
    )
    skip_unreadable: bool = Field(
        False, description="Finish even if a scene cannot be read, marking its rows."
    )
    overwrite: bool = Field(False, description="Replace the store that is at `out`.")
    part: tuple[int, int] | None = Field(
        None, description="I/N: cut share I of N (I from 0) and stop. A plain run then merges."
    )
    cluster: ClusterSettings = Field(ClusterSettings(), description="Where the work runs.")

    @field_validator("size", "percentile", "factor", "offset", "quantification", mode="before")
    @classmethod
    def _is_no_boolean(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("give a number")
        return value

    @field_validator("size")
    @classmethod
    def _fits(cls, size: int) -> int:
        if not 1 <= size <= MAX_SIZE:
            raise ValueError(f"a chip's side must be from 1 to the limit of {MAX_SIZE:,} pixels")
        return size

    @field_validator("bands", "mask_classes", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        if isinstance(value, str | int):
            return [item for item in re.split(r"[\s,]+", str(value)) if item]
        return value

    @field_validator("bands")
    @classmethod
    def _known_bands(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        bands = tuple(spelled(name) or _band(name) for name in names)
        if not bands or len({band_name(band) or band for band in bands}) < len(bands):
            raise ValueError("name at least one band, and none twice")
        return bands

    @field_validator("band_factors", "fixed_thresholds")
    @classmethod
    def _by_known_band(cls, values: dict[str, float]) -> dict[str, float]:
        return {_band(name): value for name, value in values.items()}

    @field_validator("mask_classes")
    @classmethod
    def _known_classes(cls, classes: tuple[int, ...]) -> tuple[int, ...]:
        if not classes or not set(classes) <= set(SCL_CLASSES):
            raise ValueError("give SCL classes from 0 to 11, such as 4,5")
        return tuple(sorted(set(classes)))

    @field_validator("offset", mode="wrap")
    @classmethod
    def _is_an_offset(cls, value: Any, parse: Any) -> Any:
        try:
            offset = parse(value)
        except ValueError:
            offset = None
        if offset is None or (offset != "auto" and abs(offset) >= 2**16):
            raise ValueError("give auto, or a whole number of raw units such as -1000")
        return offset

    @field_validator("crs", mode="before")
    @classmethod
    def _crs_as_text(cls, value: Any) -> Any:
        return value.to_wkt() if hasattr(value, "to_wkt") else value

    @field_validator("dates", mode="before")
    @classmethod
    def _date_range(cls, value: Any) -> Any:
        if value is None:
            return None
        ends = list(value) if isinstance(value, list | tuple) else str(value).split("/")
        if len(ends) not in (1, 2):
            raise ValueError("write FROM/TO, as in 2023-06-01/2023-08-31")
        first, last = _day(ends[0], last=False), _day(ends[-1], last=True)
        if first and last and first > last:
            raise ValueError("FROM is after TO")
        return first, last

    @field_validator("part", mode="before")
    @classmethod
    def _one_of_several(cls, value: Any) -> Any:
        if value is None:
            return None
        text = "/".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        match = re.fullmatch(r"(\d+)/(\d+)", text)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError("write I/N with I from 0 to N - 1, as in 0/8")
        return match.groups()

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.dtype == "uint8" and self.scale in ("raw", "reflectance"):
            raise ValueError("--dtype uint8 needs thresholds: use --scale percentile or fixed")
        if self.scale == "raw" and (self.dtype or self.clip):
            raise ValueError("--scale raw stores values unchanged: leave out --dtype and --clip")
        if self.compat and self.offset not in ("auto", 0):
            raise ValueError("--compat notebook adds no offset: leave out --offset")
        return self

    def recipe(self, bands: tuple[str, ...]) -> Recipe:
        """`bands` are those of this config, under Sentinel-2's numbers."""
        factors = {b: 1.0 if b in INFRARED else self.factor for b in bands} | self.band_factors
        fixed = {b: 6500.0 if b in INFRARED else 4500.0 for b in bands} | self.fixed_thresholds
        first, last = (day.isoformat() if day else None for day in self.dates or (None, None))
        layer = Layer(
            bands=bands,
            scale=self.scale,
            percentile=self.percentile,
            factor={band: factors[band] for band in bands},
            fixed_thresholds={band: fixed[band] for band in bands},
            clip=self.clip,
            mask_classes=self.mask_classes,
            thresholds=self.thresholds,
            offset=None if self.offset == "auto" else self.offset,
            quantification=self.quantification,
            dtype="uint16" if self.scale == "raw" else self.dtype or "float32",
            compat=self.compat,
            dates=(first, last),
        )
        return Recipe(size=self.size, layer=layer)


def _band(text: str) -> str:
    if (name := band_name(text)) is None:
        raise ValueError(f"{text} is not a band. The bands are {', '.join(RESOLUTIONS)}")
    return name


def _day(value: Any, *, last: bool) -> date | None:
    """Read a day, or the first or last day of a month or a year. `..` is an open end."""
    text = value.isoformat()[:10] if isinstance(value, date) else str(value or "").strip()
    if text in ("", ".."):
        return None
    match = re.fullmatch(r"(\d{4})(?:-?(\d\d)(?:-?(\d\d))?)?", text)
    if not match:
        raise ValueError("write dates as YYYY-MM-DD, as in 2023-06-01/2023-08-31")
    year, month = int(match[1]), int(match[2] or (12 if last else 1))
    return date(year, month, int(match[3] or (calendar.monthrange(year, month)[1] if last else 1)))
