"""The driver's side of cutting: send regions to the workers and collect the parts they write."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from chipmill.model.arrays import Ints
from chipmill.model.frames import Chips
from chipmill.pipeline.costs import SECONDS_A_CHIP_BYTE, SMALL_REGION_BYTES
from chipmill.pipeline.cut import radiometry
from chipmill.pipeline.cut.bundles import PendingTask, seconds_of, send
from chipmill.pipeline.cut.task import TaskResult, cut_region
from chipmill.pipeline.journal import Journal
from chipmill.pipeline.layer_work import LayerWork
from chipmill.pipeline.parts import PartCache, find_part
from chipmill.pipeline.region import Region
from chipmill.progress import counted
from chipmill.runtime.session import Runtime
from chipmill.runtime.worker import Task
from chipmill.store.writing import check_space

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Job:
    work: LayerWork
    region: Region
    lines: Ints


class Cutter:
    """Cuts the layers' regions. `start(tasks, seconds)` returns the runtime to cut them on."""

    def __init__(
        self,
        layers: Sequence[LayerWork],
        part_cache: PartCache,
        start: Callable[[int, float], Runtime],
        journal: Journal,
    ) -> None:
        self._layers, self._part_cache = layers, part_cache
        self._start, self._journal = start, journal

    def cut_share(self, index: int, count: int) -> bool:
        """Cut share number `index` of `count` of the regions left. Tell whether any were left."""
        jobs = [_Job(work, *pending) for work in self._layers for pending in work.pending()]
        jobs.sort(key=lambda job: -job.region.weight)
        # Deal the jobs forwards and then backwards, so that no share always gets the larger job.
        turns = (index, 2 * count - 1 - index)
        self._run([job for place, job in enumerate(jobs) if place % (2 * count) in turns])
        for work in self._layers:
            work.forget_failed()
        return bool(jobs)

    def cut_all(self, *, skip_unreadable: bool) -> None:
        """Cut until nothing is left. With `skip_unreadable`, other scenes replace failed ones."""
        while self.cut_share(0, 1):
            if not skip_unreadable and any(work.errors for work in self._layers):
                return

    def _run(self, jobs: Sequence[_Job]) -> None:
        if not jobs:
            return
        parts, pending = self._part_cache.index_of_parts(), []
        scenes = (scene for job in jobs for scene in job.region.scenes.values())
        self._journal.warn_of_many(warning for scene in scenes for warning in scene.warnings)
        for job in jobs:
            region = job.region
            if part := find_part(parts, region):
                record = (
                    None if region.blend else radiometry.measure(region.layer, region.scene, part)
                )
                job.work.finish(region, job.lines, part, record)
            else:
                pending.append(job)
        if done := len(jobs) - len(pending):
            log.info("Already cut: %s. To cut: %d.", counted(done, "region"), len(pending))
        if pending:
            check_space(self._part_cache.folder, sum(job.region.part_bytes for job in pending))
            self._send(pending)

    def _send(self, jobs: Sequence[_Job]) -> None:
        def task(number: int, region: Region) -> Task[TaskResult]:
            arguments = number, region, self._part_cache, "cuda" if on_gpu[number] else "cpu"
            return Task("region", region.title, cut_region, arguments, region.weight)

        regions = [job.region for job in jobs]
        tasks = [
            PendingTask(
                partial(task, number, region),
                region.rasters,
                _chips_read(region),
                region.weight,
                region.raw_bytes * SECONDS_A_CHIP_BYTE,
            )
            for number, region in enumerate(regions)
        ]
        runtime = self._start(len(tasks), seconds_of(tasks))
        on_gpu = [runtime.backend == "cuda" and _suits_gpu(region) for region in regions]
        if any(on_gpu):
            from chipmill.pipeline.cut.selfcheck import check_workers

            check_workers(runtime, self._part_cache.decoder)
        tasks = [replace(each, is_alone=alone) for each, alone in zip(tasks, on_gpu, strict=True)]
        results = send(runtime, f"Cutting {counted(len(jobs), 'region')}", tasks)
        for result in sorted(results, key=lambda result: result.number):
            job = jobs[result.number]
            if result.errors:
                job.work.fail(job.lines, result.errors)
                continue
            job.work.finish(job.region, job.lines, self._part_cache.part(job.region), result.record)
            self._journal.stage_seconds[job.region.title] = result.seconds


def _suits_gpu(region: Region) -> bool:
    """Tell whether a region is for the GPU, which reads one scene at a time.

    Remote scenes mostly wait for the network, so the CPU's threads read many of them at once. Only
    whole JPEG 2000 bands take longer to decode than to fetch.
    """
    remote = [raster for raster in region.rasters if raster.file.remote]
    is_whole = region.layer.needs_histogram and not region.blend
    if remote and not (is_whole and any(raster.is_jp2 for raster in remote)):
        return False
    return region.blend is not None or isinstance(region.frames, Chips)


def _chips_read(region: Region) -> float:
    """Return how many chips a region reads, or infinity if it is too large to share a bundle."""
    reads_all = region.layer.needs_histogram and not region.blend
    return np.inf if reads_all or region.raw_bytes > SMALL_REGION_BYTES else len(region.seq)
