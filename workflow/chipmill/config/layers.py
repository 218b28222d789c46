"""The settings of further layers, from a config's `layers` or from --layer and --label."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, field_validator, model_validator

from chipmill.config.filters import CloudBuffer, CloudMask, Where
from chipmill.config.nodata import Nodata
from chipmill.errors import InputError
from chipmill.model.layer import ARITHMETIC, Composite, Layer, Resampling

# A column follows the last colon, unless that colon is part of a URL, a drive or a folder's name.
_WITH_COLUMN = re.compile(r"(?P<source>.+):(?P<column>[^:/\\]+)")
_WITH_VARIABLES = re.compile(
    r"(?i)(?P<source>.*(\.(nc4?|cdf|netcdf)|\bzarr([-_]?v?\d)?/?)):(?P<bands>[^:\\]+)"
)
_WITH_COLLECTION = re.compile(
    r"(?P<source>earth-search|planetary-computer|cdse|nasa|usgs):(?P<collection>[^/\\]+)"
    r"|(?P<api>https?://[^?]+)/collections/(?P<named>[^/?]+)(/items)?/?(?P<query>\?.*)?"
)
_Dtype = Literal[
    "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "float16", "float32", "float64"
]


class LayerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    source: str = Field(
        description="Read the layer from this raster, cube, vector file, folder, glob or STAC "
        "source."
    )
    collection: str | None = Field(
        None, description="Search this collection. The source is then a STAC API, as for `stac`."
    )
    where: Where = Field(
        None,
        description="Keep only the STAC items that meet a condition, such as "
        "sat:orbit_state=ascending.",
    )
    label: bool = Field(
        False, description="Treat the values as classes, which are never interpolated."
    )
    column: str | None = Field(None, description="Rasterise this attribute of a vector file.")
    sheet: str | None = Field(
        None, description="Read this layer of a vector file that has several."
    )
    background: FiniteFloat | Literal["auto", "none"] = Field(
        "auto",
        description="Give this value to ground that no shape covers, or make it nodata with "
        "`none`. The default is 0, but `none` if 0 is a class or the column is a measurement.",
    )
    bands: tuple[str, ...] = Field(
        (),
        description="Read these bands. Name them by description, by number from 1, or by a word "
        "in the files' names. For a cube, name its variables.",
    )
    select: dict[str, str] = Field(
        {}, description="Choose one value on each extra axis of a cube, as in {depth: 0.5}."
    )
    resampling: Resampling = Field(
        "auto",
        description="Choose how the layer is resampled. By default a finer source is averaged, "
        "and a coarser one is interpolated bilinearly. A label, or a raster with a colour table, "
        "takes the mode or the nearest pixel.",
    )
    timed: bool | None = Field(
        None,
        description="Use only the files in the run's range of dates, and give the layer the run's "
        "steps. This is the default for a series of files with `every`. Otherwise the date "
        "nearest to the range is used.",
    )
    nodata: Nodata = Field(
        None,
        description="Treat these values of the files as nodata. Give `none` to keep common fill "
        "values as data.",
    )
    crs: str | None = Field(
        None,
        description="Use this coordinate reference system if the files state none, or a wrong one.",
    )
    unit: str | None = Field(
        None,
        description="Use this unit if the files spell theirs in different ways. No value is "
        "converted.",
    )
    period: Literal["day", "month", "year"] | None = Field(
        None,
        description="Let each of a cube's times stand for this period, if it has no time bounds.",
    )
    dtype: _Dtype | None = Field(
        None,
        description="Store the values in this data type. The default is one that holds all the "
        "files' values.",
    )
    scale: Literal["physical", "raw"] = Field(
        "physical",
        description="Choose between applying each file's own scale and offset, and keeping the "
        "raw values.",
    )
    composite: Composite = Field(
        "best",
        description="Choose how the dates of a step are combined into one image. With a "
        "`cloud_mask`, the default is `fill`.",
    )
    cloud_mask: CloudMask = Field(
        None, description="Take cloud from this band, with its values written as for scenes."
    )
    cloud_buffer: CloudBuffer = Field(
        None, description="Widen the layer's cloud mask by this many metres."
    )

    @model_validator(mode="before")
    @classmethod
    def _masks_cloud(cls, keys: Any) -> Any:
        """`best` would keep the cloud, so a layer that names its mask is filled by default."""
        has_mask = isinstance(keys, Mapping) and keys.get("cloud_mask")
        return {"composite": "fill", **keys} if has_mask else keys

    @field_validator("bands", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        if isinstance(value, str | int):
            return [item.strip() for item in str(value).split(",") if item.strip()]
        return value

    @field_validator("background", mode="wrap")
    @classmethod
    def _is_a_background(cls, value: Any, parse: Any) -> Any:
        try:
            return parse(value)
        except ValueError:
            raise ValueError("give a number, none or auto") from None

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        blends = self.resampling in ("bilinear", "average")
        if self.label and (blends or self.composite in ARITHMETIC):
            raise ValueError(
                "classes are never interpolated: use mode or nearest, and best or fill"
            )
        if self.composite != "best" and self.timed is False:
            raise ValueError("a composite combines dates, so leave out timed=false")
        if self.composite == "sum" and self.scale == "raw":
            raise ValueError("packed values cannot be summed, so leave out scale=raw")
        if len({band.casefold() for band in self.bands}) < len(self.bands):
            raise ValueError("it names a band twice")
        if self.cloud_mask and not self.bands:
            raise ValueError("`cloud_mask` needs `bands`, which names the bands to keep")
        if self.cloud_buffer and not self.cloud_mask:
            raise ValueError("`cloud_buffer` needs `cloud_mask`, which names the band of cloud")
        return self

    def layer(self, name: str) -> Layer:
        """Return the layer. Its dtype, band names and nodata come later, from its files."""
        return Layer(
            name=name,
            bands=self.bands,
            scale="raw",
            resampling=self.resampling,
            timed=bool(self.timed) or self.composite != "best",
            composite=self.composite,
            label=self.label,
            column=self.column,
            cloud_mask=self.cloud_mask,
            cloud_buffer=self.cloud_buffer,
            where=self.where,
            select=self.select or None,
            stated_nodata=self.nodata,
            stated_dtype=self.dtype,
            crs=self.crs,
            stated_unit=self.unit,
            stated_period=self.period,
            composite_is_default="composite" not in self.model_fields_set,
            units="packed" if self.scale == "raw" else "physical",
        )


def combined_layers(layers: Any, layer: Any, label: Any) -> Any:
    """Join `layers` with the NAME=SOURCE and NAME.KEY=VALUE of --layer and --label."""
    if not isinstance(layers, Mapping):
        return layers
    found = {str(name): _long_form(entry) for name, entry in layers.items()}
    keys = []
    for flag, given in (("layer", layer), ("label", label)):
        for name, source in _pairs(flag, given):
            if re.match(r"[\w-]+\.[\w-]+(\.|$)", name):
                keys.append((flag, name, source))
                continue
            if name in found:
                raise InputError(f"--{flag} {name}: two layers have this name. Rename one.")
            found[name] = _long_form(source) | ({"label": True} if flag == "label" else {})
    for flag, path, value in keys:
        _set_key(found, flag, path, value)
    return found


def _set_key(layers: dict[str, Any], flag: str, path: str, value: Any) -> None:
    """Set NAME.KEY, or NAME.KEY.ENTRY of a mapping. The settings check the value later."""
    *parents, key = path.split(".", 2)
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:
            value = yaml.safe_load(value)
        except (yaml.YAMLError, ValueError, RecursionError):
            raise InputError(f"--{flag} {path}: write [a, b] or {{key: value}}.") from None
    section = layers
    for parent in parents:
        inner = section.get(parent, {})
        if not isinstance(inner, Mapping):
            raise InputError(f"--{flag} {path}: {parent} is set twice. Keep one.")
        section[parent] = section = dict(inner)
    if key in section:
        raise InputError(f"--{flag} {path} is set twice. Keep one.")
    section[key] = os.fspath(value) if isinstance(value, os.PathLike) else value


def _long_form(entry: Any) -> dict[str, Any]:
    if isinstance(entry, Mapping):
        return {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in entry.items()}
    return {"source": os.fspath(entry) if isinstance(entry, os.PathLike) else entry}


def with_collection(entry: dict[str, Any]) -> dict[str, Any]:
    """Take PROVIDER:COLLECTION, or the address of an API's collection, apart."""
    found = _WITH_COLLECTION.fullmatch(str(entry.get("source")))
    if not found or entry.get("collection") or str(found["named"]).endswith("json"):
        return entry
    return entry | {
        "source": found["source"] or found["api"] + (found["query"] or ""),
        "collection": found["collection"] or found["named"],
    }


def with_column(entry: dict[str, Any]) -> dict[str, Any]:
    """Take SOURCE:COLUMN apart, or a cube's SOURCE:VARIABLES."""
    source = entry.get("source")
    if not isinstance(source, str) or os.path.lexists(source):
        return entry
    # A colon in a link's query may be part of its token.
    if "?" not in source.partition("://")[2] and (found := _WITH_VARIABLES.fullmatch(source)):
        if entry.get("bands"):
            raise InputError(
                f"The source names the variables {found['bands']}, and `bands` is set too. "
                "Keep one."
            )
        return entry | found.groupdict()
    found = None if entry.get("column") or "://" in source else _WITH_COLUMN.fullmatch(source)
    return entry | found.groupdict() if found else entry


def _pairs(flag: str, given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return [(str(name), source) for name, source in given.items()]
    pairs = []
    for text in given if isinstance(given, list | tuple) else [given]:
        name, equals, source = str(text).partition("=")
        if not (equals and name.strip() and source.strip()) or "://" in name:
            example = "cover=fields.gpkg:crop" if flag == "label" else "dem=dem.tif"
            raise InputError(
                f"--{flag} takes NAME=SOURCE, as in --{flag} {example}, or NAME.KEY=VALUE."
            )
        pairs.append((name.strip(), source.strip()))
    return pairs
