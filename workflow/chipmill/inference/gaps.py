"""What the chips of a prediction lacked, and the warnings that say so."""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from chipmill.model.arrays import Array, Bools, Floats
from chipmill.progress import counted
from chipmill.store.writing import replacing

log = logging.getLogger(__name__)

_NOTABLE_CLOUD = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class Imagery:
    """What is known of the imagery under each of a region's chips."""

    clear: Bools  # (chip, y, x), true where a time step has imagery that is not cloud
    has_cloud: Bools  # for each chip, whether any of its imagery is not clear
    valid_fraction: Floats  # the share of each chip that has imagery, cloudy or not
    cloud: Floats  # the share of each chip, or NaN without a cloud mask
    acquired: Array  # (chip[, step])


@dataclass(slots=True, kw_only=True)
class Gaps:
    """Counts over the chips that have imagery. They are saved beside a region's part."""

    chips: int = 0
    lacking: Counter[str] = field(default_factory=Counter)  # by layer, the chips with a gap in it
    steps: int = 0  # of all the pixels of `tensors`, if the model takes a series of it
    empty_steps: int = 0
    pixels: int = 0  # that have imagery
    cloudy_pixels: int = 0  # that are cloud in every time step

    def save(self, part: Path, scratch: Path) -> None:
        with replacing(part.with_suffix(".json"), scratch) as new:
            new.write_text(json.dumps({name: getattr(self, name) for name in self.__slots__}))

    @classmethod
    def of_parts(cls, parts: Iterable[Path]) -> Gaps:
        total = cls()
        for part in parts:
            with suppress(OSError, ValueError):
                saved = json.loads(part.with_suffix(".json").read_bytes())
                total.lacking.update(saved.pop("lacking"))
                for name, count in saved.items():
                    setattr(total, name, getattr(total, name) + count)
        return total

    def warn(self) -> None:
        for name, count in (+self.lacking).items():
            log.warning(
                "The layer %s is missing from all or part of %s of %s. The model gets missing "
                "values there, so check those predictions.",
                name,
                counted(count, "chip"),
                f"{self.chips:,}",
            )
        if self.empty_steps:
            log.warning(
                "Of the pixels' time steps, %s had no imagery, so the model got missing values "
                "there. A longer --every leaves fewer. If the model was trained on a store's "
                "zeros, give --like with that store.",
                percentage(self.empty_steps / self.steps),
            )
        if self.cloudy_pixels > _NOTABLE_CLOUD * self.pixels:
            log.warning(
                "Of the imagery, %s is cloud or its shadow, and has no prediction. "
                "--composite median takes those pixels from other dates. If the model is meant "
                "to see cloud, give --cloud-classes none.",
                percentage(self.cloudy_pixels / self.pixels),
            )


def percentage(share: float) -> str:
    """Write a share without rounding it to all or nothing."""
    return "under 0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"
