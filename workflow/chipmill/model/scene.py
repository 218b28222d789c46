"""Scenes, as their headers and metadata describe them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import Enum, auto
from math import ceil, hypot, inf
from typing import Literal

import numpy as np

from chipmill.model.arrays import Array
from chipmill.model.bands import STANDARD_SCALE
from chipmill.model.calendar import Span, When
from chipmill.model.codes import widened_dtype
from chipmill.model.grid import Grid
from chipmill.model.masks import QualityMask

# What decodes JPEG 2000 on the CPU. `auto` is our own decoder, wherever it covers the file.
Decoder = Literal["auto", "openjpeg"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Checksum:
    """What a product's manifest lists for a file."""

    algorithm: str  # as hashlib names it
    hexdigest: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Access:
    """How remote files are reached."""

    # Takes a link, and the signed link that was just refused if there is one. Returns the link to
    # request.
    sign: Callable[[str, str | None], str] | None = None
    connections: int | None = None  # the limit for each host, across the whole run


@dataclass(frozen=True, slots=True, kw_only=True)
class FileVersion:
    """One version of a remote file, with the pages of it that describe the raster."""

    size: int
    version: str  # its ETag or modification date, or empty
    stamp: str
    pages: dict[int, bytes] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, kw_only=True)
class File:
    """Where some bytes are: a local file, a member of a local zip, or a URL."""

    # An absolute path or a URL. It may hold a token, so it is never printed or stored.
    location: str = field(repr=False)
    member: str | None = None
    checksum: Checksum | None = None
    any_kind: bool = False  # whether GDAL may open it with any of its drivers
    access: Access = field(default=Access(), compare=False, repr=False)
    pin: FileVersion | None = field(default=None, compare=False, repr=False)

    @property
    def remote(self) -> bool:
        return "://" in self.location

    def __str__(self) -> str:
        """Name the file without its credentials."""
        if not self.remote:
            return self.location if self.member is None else f"{self.location}/{self.member}"
        scheme, rest = self.location.split("://", 1)
        host, slash, path = rest.split("?")[0].split("#")[0].partition("/")
        return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Walk:
    """How a raster's rows or columns run along one axis of a cube, and wrap at its end."""

    axis: int
    first: int
    step: int  # 1 or -1
    period: int

    def stored(self, start: int, count: int) -> Array:
        """Return the positions on the axis of some of the raster's rows or columns."""
        return (self.first + self.step * np.arange(start, start + count)) % self.period


@dataclass(frozen=True, slots=True, kw_only=True)
class Selector:
    """The part of a cube that is one north-up raster: a variable, at one time and level."""

    variable: str
    position: tuple[int, ...]  # on each axis, with 0 for those of the rows and columns
    rows: Walk
    cols: Walk
    valid_range: tuple[float, float] | None = None  # stored values outside it are missing
    has_classes: bool = False
    calendar: str = ""  # cftime's name for the calendar of the cube's times
    reach: When | None = None  # the last date that went into it, if later than its own


@dataclass(frozen=True, slots=True, kw_only=True)
class Raster:
    """One band of one file, or of a mosaic of files whose pixels line up."""

    file: File  # the first, if there are several
    index: int = 1  # GDAL's band number
    selector: Selector | None = None  # in a cube
    crs: str = ""  # "EPSG:32630", or WKT where there is no code
    grid: Grid
    # The affine transform of a raster that is not north-up, in rasterio's order. The grid of such a
    # raster, and those of its files, are in pixels.
    affine: tuple[float, ...] | None = None
    block_height: int  # the unit that the file is stored in
    block_width: int
    driver: str
    dtype: str
    work_dtype: str = "uint16"  # a reader returns the codes of this dtype
    nodata: float | None = None  # infinity stands for NaN, which equals nothing
    fills: tuple[float, ...] = ()  # further values that are missing
    # The number of bands, if the file has neither nodata nor a mask. A pixel that is 0 in all of
    # them may be part of a black collar, so an overlapping file's pixel is used instead.
    collar_bands: int = 0
    # The number of a band that is 0 where there is no data. 0 selects GDAL's own mask band.
    mask: int | None = None
    mask_is_unnamed: bool = False  # if so, the band's values must show that it is a mask
    quality: QualityMask | None = None  # what the values mean, if this is a scene's cloud mask
    # A value is `raw * scale + offset`, as the file's tags or a layer's STAC item state them. Bands
    # that differ only in these are still read together, since readers apply only `packing`.
    scale: float | None = field(default=None, compare=False)
    offset: float | None = field(default=None, compare=False)
    unit: str = field(default="", compare=False)  # of that value, as the file writes it
    packing: tuple[float, float] | None = None  # a scale and an offset, for a float work dtype
    nbytes: int
    stamp: str  # differs whenever the file's bytes may have changed
    # Differs whenever other files that the raster depends on may have changed.
    sidecar_version: str = ""
    pieces: tuple[Raster, ...] = ()

    @property
    def files(self) -> tuple[Raster, ...]:
        """The single-file rasters that this raster is made of."""
        return self.pieces or (self,)

    @property
    def is_jp2(self) -> bool:
        return self.driver.startswith("JP2")

    @property
    def marks_nothing(self) -> bool:
        return self.nodata is None and self.mask is None

    @property
    def missing_values(self) -> tuple[float, ...]:
        """The finite values that stand for nodata."""
        if self.nodata is None or self.nodata == inf:
            return self.fills
        return (self.nodata, *self.fills)

    @property
    def transform(self) -> tuple[float, ...]:
        """The affine transform from the raster's pixels to its CRS, in rasterio's order."""
        return self.affine or self.grid.transform

    @property
    def is_rotated(self) -> bool:
        a, b, _, d, *_ = self.transform
        return abs(b) + abs(d) >= 1e-10 * abs(a)

    def only(self, files: Sequence[Raster]) -> Raster:
        """Keep only these files of a mosaic, without changing its grid."""
        if not self.pieces:
            return self
        return replace(
            files[0], index=self.index, grid=self.grid, affine=self.affine, pieces=tuple(files)
        )

    def footprint(self, file: Raster) -> Grid:
        """Return a north-up grid that covers one of the raster's files, with its pixel size."""
        extent = file.grid
        if self.affine is None:
            return extent
        a, b, c, d, e, f = self.affine
        corners = [
            (col, -row)
            for col in (extent.west, extent.east)
            for row in (extent.north, extent.south)
        ]
        x, y = zip(*((a * j + b * i + c, d * j + e * i + f) for j, i in corners), strict=True)
        width, height = hypot(a, d), hypot(b, e)
        return Grid(
            west=min(x),
            north=max(y),
            pixel_width=width,
            pixel_height=height,
            width=ceil((max(x) - min(x)) / width - 1e-6),
            height=ceil((max(y) - min(y)) / height - 1e-6),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Band:
    """A band's pixels and what they mean: reflectance is `(raw + offset) / quantification`."""

    name: str
    # Where the rasters overlap, the first with data is used. A sensor's band has exactly one.
    rasters: tuple[Raster, ...]
    offset: float = 0
    quantification: float = STANDARD_SCALE

    @property
    def raster(self) -> Raster:
        return self.rasters[0]


@dataclass(frozen=True, slots=True, kw_only=True)
class Features:
    """Shapes to burn, in order."""

    crs: str
    shapes: Array  # shapely geometries
    values: Array
    # Each table row has a shape of its own, which is burned into that row's frame alone.
    by_row: bool = False
    stamp: str = ""  # a fingerprint of all the features of the files, of which these may be some
    counts: tuple[int, ...] = ()  # how many of the shapes came from each file
    lacks_shapes: bool = False  # whether the shapes near the samples are still to be read


class OffsetBasis(Enum):
    """The evidence for a scene's offset, which decides whether its pixels may overrule it."""

    CERTAIN = auto()  # --offset, ESA's own product, or a provider whose practice is known
    STATED = auto()  # metadata, an item or a tag, which may predate a change to the pixels
    PRESUMED = auto()  # such files usually hold ESA's offset, so the scene is given it
    BASELINE = auto()  # nothing states one, but the name has a baseline of 04.00 or later
    NONE = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Scene:
    """What a layer shows at one time: a product, a mosaic of files, or shapes to burn.

    Its bands are those that the layer asked for, in that order. A scene with `problems` or
    `unreadable` files cannot be cut. It lists the bands that did open, and has a grid and a CRS if
    any of its rasters gave them.
    """

    id: str
    source: str = ""  # the product's path or URL, without credentials
    acquired: datetime | None = None  # in UTC
    span: Span | None = None  # if it stands for several days, as a yearly map does
    # A product's CRS, and the grid of the finest band asked for. The rasters of a mosaic may each
    # have their own.
    crs: str | None = None
    grid: Grid | None = None
    bands: tuple[Band, ...] = ()
    scl: Raster | None = None  # the cloud mask, of any kind, which is read as SCL classes
    is_sentinel_2: bool = False
    level: str = ""  # "L1C", "L2A" for any surface reflectance, or empty if nothing says
    features: Features | None = None
    offset_source: str = ""  # such as "MTD_MSIL2A.xml", "--offset" or "no metadata"
    quantification_source: str = ""
    offset_basis: OffsetBasis = OffsetBasis.CERTAIN
    # The bands, by name, whose pixels show the offset: red and blue, and near infrared without SCL.
    offset_witnesses: dict[str, Raster] = field(default_factory=dict, hash=False)
    # Whether the scale of 16-bit integers is known, and not just the sensor's or the default.
    scale_is_certain: bool = False
    scale_doubt: str = ""  # why the scene's name makes the assumed scale unlikely, and what to do
    no_scl_reason: str = ""  # such as "it is a Level-1C product, which has no SCL"
    problems: tuple[str, ...] = ()  # bad input, such as a missing band; whole messages
    unreadable: tuple[str, ...] = ()  # damaged or unreachable files; whole messages
    warnings: tuple[str, ...] = ()  # shown only if the scene is used

    @property
    def zero_may_be_dark(self) -> bool:
        """Whether 0 in one band is likely to be a value, as in the shadows of an aerial photo."""
        # Any file whose bands are named by colour is read as Sentinel-2's, so that says little.
        is_product = self.is_sentinel_2 and bool(self.level or self.scl)
        return any(
            x.dtype == "uint8"
            or (x.nodata is None and "int" in x.dtype and not (is_product or x.is_jp2))
            for x in self.band_rasters
        )

    @property
    def epsg(self) -> int:
        return epsg_of(self.crs)

    @property
    def work_dtype(self) -> str:
        """The dtype that holds the values of all the scene's bands."""
        if self.features:
            return widened_dtype(self.features.values.dtype.name)
        return self.band_rasters[0].work_dtype if self.band_rasters else "uint16"

    @property
    def whole_grid(self) -> Grid:
        """The grid of a scene that is known to have one."""
        if self.grid is None:
            raise ValueError(f"{self.id} has no grid")
        return self.grid

    @property
    def mask_shows_land(self) -> bool:
        """Whether the scene has a mask whose classes can select the pixels of a percentile."""
        return self.scl is not None and (self.scl.quality or QualityMask()).shows_land

    @property
    def mask_shows_gaps(self) -> bool:
        """Whether the scene has a mask that tells, without the bands, where they have data."""
        return self.scl is not None and (self.scl.quality or QualityMask()).shows_gaps

    @property
    def band_rasters(self) -> tuple[Raster, ...]:
        return tuple(raster for band in self.bands for raster in band.rasters)

    @property
    def selectors(self) -> list[Selector]:
        """The parts of cubes that the scene's bands are read from."""
        return [x.selector for raster in self.band_rasters for x in raster.files if x.selector]

    @property
    def rasters(self) -> tuple[Raster, ...]:
        return self.band_rasters + ((self.scl,) if self.scl else ())


def epsg_of(crs: str | None) -> int:
    """Return the EPSG code that a CRS goes by, or 0."""
    return int(crs[5:]) if crs and crs.startswith("EPSG:") else 0
