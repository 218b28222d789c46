"""Reading one scene into chips, by copying its pixels, warping them or burning its shapes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from chipmill.io.blocks import BlockReader
from chipmill.io.warp import Warp
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.codes import is_narrow
from chipmill.model.frames import Chips, Frames
from chipmill.model.layer import Layer
from chipmill.model.scene import Decoder, Raster, Scene
from chipmill.pipeline.cut.block_plans import Mask
from chipmill.pipeline.cut.histograms import Histogram
from chipmill.pipeline.cut.kept_classes import classes_file, kept_classes
from chipmill.pipeline.cut.scl import Scl, tally_chips
from chipmill.pipeline.cut.stream import ReadPass, read_on_cpu
from chipmill.pipeline.cut.warping import read_warped
from chipmill.pipeline.parts import ChipSink
from chipmill.runtime.worker import Monitor

_CACHED_WARPS = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Machine:
    """The decoder and backend that a task reads with, and the monitor that it reports to."""

    decoder: Decoder
    backend: str
    monitor: Monitor
    kept: Path | None = None  # the folder of the `kept_classes` cache, if the task can see one


@dataclass(frozen=True, slots=True, kw_only=True)
class SceneReader:
    scene: Scene
    layer: Layer
    size: int
    frames: Chips | Frames
    machine: Machine
    _warps: dict[object, Warp] = field(default_factory=dict)

    def _warp(self, frames: Frames, raster: Raster) -> Warp:
        place = raster.crs, raster.transform, raster.grid
        if place not in self._warps:
            if len(self._warps) == _CACHED_WARPS:
                del self._warps[next(iter(self._warps))]
            with self.machine.monitor.stage("warp"):
                self._warps[place] = Warp(frames, self.size, *place, self.layer.methods)
        return self._warps[place]

    @contextmanager
    def scl(self) -> Iterator[Scl | None]:
        if self.scene.scl is None:
            yield None
            return
        with BlockReader(self.scene.scl, self.machine.decoder) as reader:
            yield Scl(reader, self.machine.monitor)

    def _kept_classes(self) -> Array | None:
        file = classes_file(self.machine.kept, self.scene, self.frames)
        return kept_classes(file, self.frames) if file and isinstance(self.frames, Chips) else None

    def read_classes(self, scl: Scl, sink: ChipSink) -> None:
        """Fill a (chip, y, x) sink with the scene's classes."""
        if (kept := self._kept_classes()) is not None:
            sink.chips[:] = kept
            return
        frames = self.frames
        scl.gather(frames if isinstance(frames, Chips) else self._warp(frames, scl.raster), sink)

    def count_classes(self, scl: Scl, among: Bools, sink: ChipSink | None) -> Ints:
        """Count each chip's pixels whose class is marked in `among`, which must exclude nodata.

        Warped chips need a sink for their classes.
        """
        if sink is None and isinstance(self.frames, Chips):
            if (kept := self._kept_classes()) is not None:
                return among[kept].sum(axis=(1, 2), dtype=np.int32)
            return scl.tally(self.frames, [among])[0]
        assert sink is not None
        self.read_classes(scl, sink)
        return tally_chips(sink, [among])[0]

    def read_bands(self, sink: ChipSink, mask: Mask | None = None) -> list[Histogram]:
        """Fill a (band, chip, y, x) sink, and return each band's histogram under the mask."""
        scene, frames, machine = self.scene, self.frames, self.machine
        if isinstance(frames, Frames):
            return read_warped(
                scene,
                self.layer,
                lambda raster: self._warp(frames, raster),
                sink,
                mask,
                machine.decoder,
                machine.monitor,
            )
        read_pass = ReadPass(
            rasters=scene.band_rasters,
            chips=frames,
            mask=mask,
            sink=sink,
            decoder=machine.decoder,
            keep_zeros=bool(self.layer.compat),
        )
        if machine.backend == "cuda" and is_narrow(scene.work_dtype):
            from chipmill.pipeline.cut.device import read_on_gpu

            return read_on_gpu(read_pass, machine.monitor)
        return read_on_cpu(read_pass, machine.monitor)

    def burn(self, sink: ChipSink) -> dict[str, Array]:
        """Burn the scene's shapes, if it has any, and return the flags from `burn_chips`."""
        if not (self.scene.features and isinstance(self.frames, Frames)):
            return {}
        from chipmill.pipeline.cut.burning import burn_chips

        monitor = self.machine.monitor
        with monitor.stage("burn"):
            return burn_chips(self.scene.features, self.layer, self.frames, sink, monitor)
