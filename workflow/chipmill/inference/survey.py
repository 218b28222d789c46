"""Find a layer's thresholds before any chip is scaled.

A run scales its chips as it merges them. A prediction has no merge, so percentiles take a pass of
their own, over the same scenes that a run would count.
"""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chipmill.model.arrays import Array, Ints
from chipmill.model.scene import Decoder
from chipmill.pipeline.cut import radiometry
from chipmill.pipeline.cut.bundles import PendingTask
from chipmill.pipeline.cut.scenes import Machine
from chipmill.pipeline.cut.task import TaskResult, hold_region
from chipmill.pipeline.layer_work import LayerWork
from chipmill.pipeline.parts import HeldPart, PartCache
from chipmill.pipeline.region import Region
from chipmill.runtime.worker import Monitor, Task
from chipmill.store.writing import replacing

_KEPT = ("masked", "masked_values", "used")


@dataclass(frozen=True, slots=True, kw_only=True)
class SurveyResult(TaskResult):
    arrays: dict[str, Array] = field(default_factory=dict)


def survey_region(number: int, region: Region, decoder: Decoder) -> SurveyResult:
    """Return a scene's histograms, or which of a composite's picks give it pixels."""
    part, machine = HeldPart(), Machine(decoder=decoder, backend="cpu", monitor=Monitor())
    errors = hold_region(region, part, machine)
    arrays = {name: part[name][:] for name in _KEPT if name in part}
    return SurveyResult(number=number, errors=errors, arrays=arrays)


@dataclass(frozen=True, slots=True)
class Survey:
    """Finds thresholds and caches them. Drivers that share the cache start at their `share`."""

    cache: PartCache
    send: Callable[[str, Sequence[PendingTask]], Iterator[SurveyResult]]
    share: float = 0

    def settle(self, work: LayerWork) -> None:
        """Give the layer its records. A scene that fails is noted, and the next best is read."""
        while pending := [(_narrowed(region), lines) for region, lines in work.pending()]:
            unread = [(x, lines) for x, lines in pending if not self._finish(work, x, lines)]
            unread = unread[(first := int(self.share * len(unread))) :] + unread[:first]
            tasks = [
                PendingTask(partial(self._task, n, region), region.rasters, np.inf, region.weight)
                for n, (region, _) in enumerate(unread)
            ]
            for result in self.send("Finding the thresholds", tasks):
                region, lines = unread[result.number]
                if result.errors:
                    work.fail(lines, result.errors)
                    continue
                if result.arrays:
                    self._save(region, result.arrays)
                self._finish(work, region, lines)
            work.forget_failed()
        work.settle_thresholds()

    def _file(self, region: Region) -> Path:
        return self.cache.folder / f"survey-{'-'.join(region.name_parts)}.npz"

    def _save(self, region: Region, arrays: dict[str, Any]) -> None:
        with replacing(self._file(region), self.cache.scratch) as new, new.open("wb") as file:
            np.savez_compressed(file, **arrays)

    def _task(self, number: int, region: Region) -> Task[TaskResult]:
        if self._file(region).exists():  # another driver has just made it
            return Task("survey", region.title, partial(SurveyResult, number=number), ())
        arguments = number, region, self.cache.decoder
        return Task("survey", region.title, survey_region, arguments, region.weight)

    def _finish(self, work: LayerWork, region: Region, lines: Ints) -> bool:
        """Count a region as cut, unless it still has to be read."""
        part, blend = HeldPart(), region.blend
        # Which scenes a `fill` uses, and so pools, shows only in their pixels.
        if region.layer.needs_histogram and (not blend or region.layer.composite == "fill"):
            if not (arrays := _loaded(self._file(region))):
                return False
            part.finish(arrays)
        elif blend:
            part.finish({"used": blend.picks.wanted})
        record = None if blend else radiometry.measure(region.layer, region.scene, part)
        work.finish(region, lines, part, record)
        return True


def _narrowed(region: Region) -> Region:
    """Keep one chip of a scene's region, since the histograms are those of the whole scene."""
    if region.blend:
        return region
    return replace(region, seq=region.seq[:1], frames=region.frames[:1])


def _loaded(file: Path) -> dict[str, Array]:
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(file) as saved:
        return dict(saved)
    file.unlink(missing_ok=True)
    return {}
