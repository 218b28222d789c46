"""The work that a worker does on one scene."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from chipmill.chips.cut.checksums import verifying
from chipmill.chips.cut.histograms import Histogram, as_arrays
from chipmill.chips.cut.pieces import Chips, Mask, class_table
from chipmill.chips.cut.radiometry import measure
from chipmill.chips.cut.scl import Scl
from chipmill.chips.cut.stream import Sweep, sweep_on_cpu
from chipmill.chips.parts import ChipSink, Shelf, TileJob
from chipmill.errors import ReadError
from chipmill.model.bands import SCL_CLOUD, SCL_NO_DATA
from chipmill.model.codes import is_narrow
from chipmill.model.records import SceneRecord
from chipmill.model.scene import Raster, Scene
from chipmill.rasters import files
from chipmill.rasters.blocks import BlockReader
from chipmill.runtime.worker import Monitor
from chipmill.store.writing import replacing

_SAMPLE_PIXELS = 2**18


@dataclass(frozen=True, slots=True, kw_only=True)
class Receipt:
    """What a task says of its scene. The pixels stay on disk."""

    number: int
    error: str | None = None
    record: SceneRecord | None = None  # with its own thresholds
    seconds: dict[str, float] = field(default_factory=dict)


def cut_tile(job: TileJob, shelf: Shelf, backend: str) -> Receipt:
    """Write a job's part, and find its thresholds. A scene that cannot be read is reported."""
    monitor, part = Monitor(), shelf.part(job)
    try:
        if not part.path.exists():
            _cut(job, shelf, backend, monitor)
    except ReadError as error:
        return Receipt(number=job.number, error=str(error))
    record = measure(job.recipe.layer, job.scene, part)
    return Receipt(number=job.number, record=record, seconds=dict(monitor.seconds))


def _cut(job: TileJob, shelf: Shelf, backend: str, monitor: Monitor) -> None:
    scene, recipe, order = job.scene, job.recipe, job.slot_order()
    chips = Chips(
        grid=scene.whole_grid,
        rows=job.rows[order],
        cols=job.cols[order],
        size=recipe.size,
        first_row=1 if recipe.layer.compat else 0,
    )
    arrays = {"seq": job.seq[order], "rows": chips.rows, "cols": chips.cols}
    with shelf.writer(job) as part:
        with verifying(scene.rasters, monitor), ExitStack() as stack:
            scl = mask = None
            if scene.scl:
                scl = Scl(stack.enter_context(BlockReader(scene.scl, shelf.decoder)), monitor)
            if scl and recipe.layer.needs_histogram:
                mask = Mask(scl=scl, grid=scl.grid, classes=class_table(recipe.layer.mask_classes))
            rasters = [band.raster for band in scene.bands]
            sweep = Sweep(
                rasters=rasters,
                chips=chips,
                mask=mask,
                sink=part.sink,
                decoder=shelf.decoder,
                keep_zeros=bool(recipe.layer.compat),
            )
            if backend == "cuda" and is_narrow(scene.held):
                from chipmill.chips.cut.device import sweep_on_gpu

                counts = sweep_on_gpu(sweep, monitor)
            else:
                counts = sweep_on_cpu(sweep, monitor)
            if scl:
                (arrays["cloud"],) = scl.tally(chips, [class_table(SCL_CLOUD)])
        _check_unchanged(scene.rasters)
        with monitor.stage("write"):
            sampled = _sample(part.sink, scene.held)
            part.finish(arrays | as_arrays("masked", counts) | as_arrays("sampled", sampled))


def _check_unchanged(rasters: tuple[Raster, ...]) -> None:
    """A part is named after the files as they were planned, so it must hold no later bytes."""
    for raster in (each for whole in rasters for each in whole.files):
        if not raster.file.remote and files.stamp(raster.file) != raster.stamp:
            raise ReadError(f"{raster.file} changed during the run. Run it again.")


def _sample(sink: ChipSink, held: str) -> list[Histogram]:
    """Histogram some chips, to hold the scale and the offset against where there is no mask."""
    _, count, size, _ = sink.chips.shape
    step = max(1, count * size**2 // _SAMPLE_PIXELS)
    found = []
    for chips in sink.chips:
        taken = []
        # In short stretches, since touching one page maps many of its neighbours.
        for stretch in np.array_split(np.arange(0, count, step), 16):
            taken.append(chips[stretch])
            sink.release()
        found.append(Histogram.of_codes(np.concatenate(taken), held))
    return found


def score_chips(number: int, scene: Scene, chips: Chips, target: Path, shelf: Shelf) -> Receipt:
    """Save how many of each chip's pixels hold data, and how many are cloud.

    SCL tells both. Without it, the band with the least data counts, and nothing is cloud.
    """
    monitor, rasters = Monitor(), (scene.scl,) if scene.scl else scene.rasters
    tables = ~class_table([SCL_NO_DATA]), class_table(SCL_CLOUD)
    try:
        if not target.exists():
            totals = []
            with verifying(rasters, monitor):
                for raster in rasters:
                    with BlockReader(raster, shelf.decoder) as reader:
                        layer = Scl(reader, monitor, is_band=not scene.scl)
                        totals.append(layer.tally(chips, tables))
            _check_unchanged(rasters)
            data, cloud = np.min(totals, axis=0)
            with replacing(target, shelf.scratch) as path, path.open("wb") as file:
                np.savez_compressed(file, data=data, cloud=cloud)
    except ReadError as error:
        return Receipt(number=number, error=str(error))
    return Receipt(number=number, seconds=dict(monitor.seconds))
