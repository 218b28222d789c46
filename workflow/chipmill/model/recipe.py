"""Everything, besides the inputs, that changes the bytes of a store of chips."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from chipmill.model.arrays import Floats, Ints
from chipmill.model.grid import Grid
from chipmill.model.layer import Layer
from chipmill.model.schema import Field

MAX_SIZE = 2048


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """The frames' size, and the layer that fills them."""

    size: int = 16
    layer: Layer = field(default_factory=Layer)

    def to_json(self) -> dict[str, Any]:
        """Return it as a store records it, with the settings of `tensors` at the top."""
        settings = asdict(self.layer)
        del settings["name"]
        return {"size": self.size, **settings}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Recipe:
        known = {each.name: saved[each.name] for each in fields(Layer) if each.name in saved}
        settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in known.items()
        }
        return cls(size=saved.get("size", cls().size), layer=Layer(**settings))

    @property
    def output(self) -> Field:
        layer = self.layer
        shape = (self.size, self.size, len(layer.bands))
        return Field(
            name=layer.name, dtype=layer.dtype, shape=shape, channels=layer.bands, nodata=0
        )

    def raw_chip_bytes(self, held: str) -> int:
        return self.size**2 * len(self.layer.bands) * np.dtype(held).itemsize

    def origins(self, grid: Grid, x: Floats, y: Floats) -> tuple[Ints, Ints]:
        rule = grid.notebook_origins if self.layer.compat else grid.chip_origins
        return rule(x, y, self.size)


def tensors_layer(attributes: Mapping[str, Any]) -> Layer | None:
    """Read the layer from a store's root attributes. An imported store has none."""
    saved = attributes["recipe"]
    return Recipe.from_json(saved).layer if "scale" in saved else None
