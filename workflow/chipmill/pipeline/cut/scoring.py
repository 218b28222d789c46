"""The worker's task of scoring a scene's chips, so that the driver can choose among scenes."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chipmill.errors import ReadError, WorkError
from chipmill.io.blocks import BlockReader
from chipmill.io.warp import Warp
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.bands import SCL_NO_DATA
from chipmill.model.fingerprint import fingerprint
from chipmill.model.frames import Chips, Frames
from chipmill.model.scene import Decoder, Raster, Scene
from chipmill.pipeline.cut.block_plans import class_table, clear_table
from chipmill.pipeline.cut.checksums import check_unchanged, verifying
from chipmill.pipeline.cut.kept_classes import classes_file, packed_classes
from chipmill.pipeline.cut.scl import Scl, tally_chips
from chipmill.pipeline.cut.task import TaskResult
from chipmill.pipeline.parts import ChipSink, MemorySink, PartCache, draft_chips
from chipmill.pipeline.region import CUT_VERSION, raster_key
from chipmill.runtime.worker import Monitor
from chipmill.store.writing import replacing


@dataclass(frozen=True, slots=True, kw_only=True)
class Scores(TaskResult):
    """A scene's counts return through Dask, so that choosing needs no shared disk."""

    packed: bytes = b""  # the contents of the file of scores
    classes: bytes = b""  # the contents of the scene's `classes_file`, if it has one

    def save(self, file: Path, classes_file: Path | None, scratch: Path) -> None:
        for target, contents in ((classes_file, self.classes), (file, self.packed)):
            if target and contents:
                with replacing(target, scratch) as path:
                    path.write_bytes(contents)


@dataclass(frozen=True, slots=True, kw_only=True)
class Scoring:
    """Counts how many of each chip's pixels hold `data`, are `cloud` and are `clear`.

    The cloud mask gives all three counts. If the mask does not show nodata, `data` and `clear` are
    also limited by the band with the least data, or with `by_band`, by the mean of the bands.
    Without a mask, nothing is cloud.
    """

    number: int
    scene: Scene
    cloud_classes: tuple[int, ...]
    size: int
    frames: Chips | Frames
    by_band: bool = False

    @property
    def _bands(self) -> list[tuple[Raster, ...]]:
        scene = self.scene
        bands = [] if scene.mask_shows_gaps else [band.rasters for band in scene.bands]
        return [(scene.scl,), *bands] if scene.scl else bands

    @property
    def rasters(self) -> list[Raster]:
        return [raster for band in self._bands for raster in band]

    def file(self, part_cache: PartCache) -> Path:
        rasters = [list(map(raster_key, band)) for band in self._bands]
        settings = self.size, self.cloud_classes, self.by_band
        key = fingerprint(CUT_VERSION, rasters, self.frames.key, *settings)
        return part_cache.folder / f"scores-{key}.npz"

    def classes_file(self, part_cache: PartCache) -> Path | None:
        folder = part_cache.folder if part_cache.is_shared else None
        return classes_file(folder, self.scene, self.frames)

    def count(self, decoder: Decoder, scratch: Path | None, keeps_classes: bool) -> Scores:
        monitor, rasters, frames = Monitor(), self.rasters, self.frames
        kept = MemorySink((len(frames), self.size, self.size), "uint8") if keeps_classes else None
        try:
            with verifying(rasters, monitor):
                counts = [self._count(x, decoder, scratch, monitor, kept) for x in self._bands]
            check_unchanged(rasters)
        except ReadError as error:
            return Scores(number=self.number, errors={self.number: str(error)})
        masks = int(self.scene.scl is not None)
        if self.by_band and len(counts) > masks:
            counts[masks:] = [np.ceil(np.mean(counts[masks:], axis=0)).astype(np.int32)]
        (data, _, clear), cloud = np.min(counts, axis=0), counts[0][1]
        np.savez_compressed(packed := io.BytesIO(), data=data, cloud=cloud, clear=clear)
        classes = packed_classes(frames, kept.chips) if kept and isinstance(frames, Chips) else b""
        return Scores(number=self.number, packed=packed.getvalue(), classes=classes)

    def _tables(self, is_band: bool) -> tuple[Bools, ...]:
        data = ~class_table([SCL_NO_DATA])
        if is_band:
            return data, class_table([]), data
        return data, class_table(self.cloud_classes), clear_table(self.cloud_classes)

    def _count(
        self,
        band: Sequence[Raster],
        decoder: Decoder,
        scratch: Path | None,
        monitor: Monitor,
        kept: ChipSink | None,
    ) -> Ints:
        frames, size, is_band = self.frames, self.size, self.scene.scl not in band
        if isinstance(frames, Chips):
            with BlockReader(band[0], decoder) as reader:
                scl = Scl(reader, monitor, is_band=is_band)
                return scl.tally(frames, self._tables(is_band), None if is_band else kept)
        with draft_chips((len(frames), size, size), scratch) as sink:
            for raster in band:
                warp = Warp(frames, size, raster.crs, raster.transform, raster.grid)
                with BlockReader(raster, decoder) as reader:
                    Scl(reader, monitor, is_band=is_band).gather(warp, sink)
            return tally_chips(sink, self._tables(is_band))


def saved_scores(file: Path, *names: str) -> list[Array]:
    try:
        with np.load(file) as saved:
            return [saved[name] for name in names]
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        file.unlink(missing_ok=True)
        raise WorkError(f"{file} was damaged and has been removed. Run again.") from error
