"""Everything, besides the inputs, that changes the bytes of a store of chips."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from chipmill.model.arrays import Floats, Ints
from chipmill.model.grid import Grid
from chipmill.model.schema import Field

MAX_SIZE = 2048

Scale = Literal["percentile", "fixed", "reflectance", "raw"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """The names are those of the config. Mappings have an entry for each band."""

    size: int
    bands: tuple[str, ...]
    scale: Scale
    percentile: float
    factor: dict[str, float]
    fixed_thresholds: dict[str, float]
    clip: bool
    mask_classes: tuple[int, ...]
    thresholds: Literal["scene", "global"]
    offset: int | None  # None takes each scene's own
    dtype: str
    compat: Literal["notebook"] | None
    dates: tuple[str | None, str | None]  # ISO dates, both included

    @property
    def needs_histogram(self) -> bool:
        return self.scale == "percentile"

    @property
    def field(self) -> Field:
        shape = (self.size, self.size, len(self.bands))
        return Field(name="tensors", dtype=self.dtype, shape=shape, channels=self.bands, nodata=0)

    @property
    def raw_chip_bytes(self) -> int:
        return self.size**2 * len(self.bands) * 2

    def origins(self, grid: Grid, x: Floats, y: Floats) -> tuple[Ints, Ints]:
        rule = grid.notebook_origins if self.compat else grid.chip_origins
        return rule(x, y, self.size)
