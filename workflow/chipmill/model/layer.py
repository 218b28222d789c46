"""A layer holds the settings that fill one field of a store."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from chipmill.model.bands import SCL_CLOUD
from chipmill.model.calendar import When
from chipmill.model.indices import Index
from chipmill.model.masks import named_mask

Scale = Literal["percentile", "fixed", "reflectance", "raw"]
Composite = Literal["best", "fill", "median", "medoid", "mean", "sum", "min", "max"]
Resampling = Literal["auto", "average", "mode", "nearest", "bilinear"]

REDUCTIONS = ("mean", "sum", "min", "max")
# These composites compute new values or compare distances, so they cannot be used on classes.
ARITHMETIC = ("median", "medoid", "mean", "sum")

TENSORS, OBSERVATIONS, FOOTPRINT = "tensors", "observations", "footprint"
# A source is finer than a frame if more than this many of its pixels fit in one of the frame's.
FINER = 1.1
# A frame's pixel may be averaged from up to this many source pixels a side.
MOST_SPAN = 1024
# The bilinear kernel widens, as in GDAL, once a pixel spans more source pixels than this.
WIDENING_SPAN = 1 / 0.95


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    """One layer's settings, named as in the config. Mappings have an entry for each band."""

    name: str = TENSORS
    bands: tuple[str, ...] = ()
    # Each index fills a further field. It is NAME=FORMULA, in the names of `bands`.
    indices: tuple[str, ...] = ()
    index_bands: tuple[str, ...] = ()  # the last of `bands`, which only the indices need
    scale: Scale = "percentile"
    percentile: float = 99.5
    factor: dict[str, float] = field(default_factory=dict)
    fixed_thresholds: dict[str, float] = field(default_factory=dict)  # reflectance × 10,000
    clip: bool = False
    mask_classes: tuple[int, ...] = (4,)
    thresholds: Literal["scene", "global"] = "scene"
    offset: int | None = None  # None takes each scene's own
    quantification: float | None = None  # None takes each scene's own
    dtype: str = "float32"
    compat: Literal["notebook"] | None = None
    resampling: Resampling = "nearest"
    timed: bool = False  # whether the layer chooses among dates, in each time step
    composite: Composite = "best"
    max_cloud: float | None = None
    cloud_classes: tuple[int, ...] = SCL_CLOUD
    cloud_mask: str | None = None  # BAND[:VALUES]; None takes the sensor's own
    cloud_buffer: float | None = None  # in metres
    where: tuple[str, ...] | None = None  # conditions on the properties of STAC items
    select: dict[str, str] | None = None  # a value on each of a cube's further axes
    label: bool = False
    measured: bool = False  # a raster label that has fractions, and so holds no classes
    column: str | None = None  # the column of a vector file whose values are burned
    background: float | None = 0  # of the ground that no shape covers; None stands for nodata
    nodata: float | None = 0  # as the field stores it; None stands for NaN
    # The files' values that the user names as missing. None takes the usual fills.
    stated_nodata: tuple[float, ...] | None = None
    stated_dtype: str | None = None
    crs: str | None = None  # of the files, as the user states it
    # Whether the files' scales and offsets are applied. None if they have none.
    units: Literal["physical", "packed"] | None = None
    # For each band of packed values: a physical value is `stored * scale + offset`.
    packed_scales: tuple[float, ...] | None = None
    packed_offsets: tuple[float, ...] | None = None
    white_level: float | None = None  # the files' full brightness, if the field's type is wider
    # Short phrases that say where "nodata", "units", "dates" and "resampling" came from. They are
    # saved for people to read, and are not a setting.
    origins: dict[str, str] = field(default_factory=dict, compare=False)
    # The files' colour table, as #rrggbb by value. It is saved for maps, and is not a setting.
    colours: dict[str, str] = field(default_factory=dict, compare=False)
    # Each band's unit, in one spelling, or "" if the files state none.
    unit_names: tuple[str, ...] = field(default=(), compare=False)
    # The unit of all the files, if the user states it, and whether the user left `composite` out.
    stated_unit: str | None = field(default=None, compare=False)
    composite_is_default: bool = field(default=False, compare=False)
    # What each of a cube's times stands for, if it has no bounds and the user says so.
    stated_period: Literal["day", "month", "year"] | None = field(default=None, compare=False)
    # The latest date in a mosaic, unless the user has said that its dates do not matter.
    latest: When | None = field(default=None, compare=False)

    @property
    def settings(self) -> dict[str, Any]:
        """All that can change the field's bytes, by name."""
        settings = {x.name: getattr(self, x.name) for x in fields(self) if x.compare}
        left_out = [] if self.indices else ["indices", "index_bands"]
        left_out += [] if self.select else ["select"]
        return {key: value for key, value in settings.items() if key not in left_out}

    @property
    def stored_bands(self) -> tuple[str, ...]:
        """The channels of the layer's own field."""
        return self.bands[: len(self.bands) - len(self.index_bands)]

    @property
    def index_fields(self) -> tuple[Index, ...]:
        return tuple(Index(*text.split("=")) for text in self.indices)

    @property
    def methods(self) -> tuple[str, str]:
        """How a source is resampled if it is finer than a frame, and how if it is not."""
        is_class = self.label and not self.measured
        if self.resampling == "mode" or (self.resampling == "auto" and is_class):
            return "mode", "nearest"
        if self.resampling == "auto":
            return "average", "nearest" if self.name == TENSORS else "bilinear"
        return self.resampling, self.resampling

    @property
    def scaled_units(self) -> str:
        """What the stored values are, in words, for any scale but `raw`."""
        what = self.scale if self.scale == "reflectance" else f"shares of {self.scale} thresholds"
        return f"{what} × 10,000" if self.dtype == "int16" else what

    @property
    def read_bands(self) -> tuple[str, ...]:
        """The bands, and then the one that `cloud_mask` names."""
        return (*self.bands, named_mask(self.cloud_mask)[0]) if self.cloud_mask else self.bands

    @property
    def needs_histogram(self) -> bool:
        return self.scale == "percentile"

    @property
    def pools_thresholds(self) -> bool:
        return self.needs_histogram and self.thresholds == "global"

    @property
    def blends(self) -> bool:
        """Whether several scenes may give pixels to one chip."""
        return self.composite != "best"

    @property
    def blends_by_band(self) -> bool:
        """Whether a gap in one band leaves the pixel's other bands in a composite.

        A scene's bands are one spectrum, and a medoid compares whole pixels.
        """
        return self.name != TENSORS and len(self.bands) > 1 and self.composite != "medoid"

    @property
    def counts_observations(self) -> bool:
        """Whether the layer also fills the field `observations`."""
        return self.name == TENSORS and self.timed

    @property
    def blank(self) -> float:
        """The fill value, which is stored where there is no data."""
        return float("nan") if self.nodata is None else self.nodata
