"""The main job: a plan becomes a store.

    samples, catalogs ─ picks and frames ─ one task for each scene ─ one task for each shard ─ store

This is the driver's side. The workers' sides are `cut.task.cut_tile` and `merge.shards`.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from chipmill.chips.cut import radiometry
from chipmill.chips.cut.plausibility import warn_of_mixed_units
from chipmill.chips.cut.task import cut_tile
from chipmill.chips.earlier import Earlier, scene_stamps
from chipmill.chips.journal import Journal
from chipmill.chips.merge import columns
from chipmill.chips.merge.routes import Routes
from chipmill.chips.merge.shards import merge_shards, shards_at_once
from chipmill.chips.parts import Part, Shelf, TileJob, find_part
from chipmill.chips.plan.choose import Chosen, choose
from chipmill.chips.plan.covers import Plan
from chipmill.errors import InputError, WorkError, bullets
from chipmill.model.arrays import Array
from chipmill.model.arrow import to_numpy
from chipmill.model.codes import held_type
from chipmill.model.fingerprint import fingerprint
from chipmill.model.recipe import Recipe
from chipmill.model.records import SceneRecord
from chipmill.model.scene import Decoder
from chipmill.progress import counted
from chipmill.runtime.session import Runtime
from chipmill.runtime.worker import Task
from chipmill.store.build import Build
from chipmill.store.reading import Store
from chipmill.store.staging import Contents, Staging
from chipmill.store.writing import check_space, discard

log = logging.getLogger(__name__)

# A merge smaller than this is over before a cluster would have started.
_LIGHT_MERGE_BYTES = 2**30
_COLUMN_BYTES = 52


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """How to go about a run. None of it changes the pixels."""

    out: Path
    cache: Path | None = None
    decoder: Decoder = "auto"
    overwrite: bool = False
    skip_unreadable: bool = False
    part: tuple[int, int] | None = None  # this driver's number from 0, and how many there are


def disk_need(plan: Plan) -> tuple[int, int]:
    """Return the bytes of the store, and of the parts that it is merged from."""
    store = plan.schema.rows * (plan.recipe.output.row_bytes + _COLUMN_BYTES)
    chip_bytes = plan.recipe.raw_chip_bytes(held_type(*{scene.held for scene in plan.scenes}))
    parts = int(np.count_nonzero(plan.candidates)) * (chip_bytes + 20)
    return store + plan.samples.columns.nbytes // 2, parts


def open_build(plan: Plan, options: Options) -> tuple[Build, Earlier | None]:
    """Check the output against the job, changing nothing."""
    points = plan.samples
    inputs = {
        "points' positions or SEQ": fingerprint(points.x, points.y, points.seq),
        "points' CRSs": fingerprint(points.crs),
    }
    build = Build(
        options.out,
        kind="chips",
        recipe=plan.recipe.to_json(),
        defaults=Recipe().to_json(),
        inputs=inputs,
        overwrite=options.overwrite,
    )
    cache = options.cache
    if cache and any(cache.is_relative_to(folder) for folder in (build.out, build.work)):
        raise InputError(f"--cache {cache} lies inside the output. Keep it elsewhere.")
    if cache and cache.exists() and not cache.is_dir():
        raise InputError(f"--cache {cache} is not a folder.")
    return build, None if build.previous is None else Earlier(build.previous, plan)


def run(plan: Plan, options: Options, runtime: Runtime, journal: Journal) -> Store | None:
    """Return the store, or None after one part's share of the tiles."""
    build, earlier = open_build(plan, options)
    if earlier and earlier.is_current():
        log.info("All is done: %s is up to date.", build.out)
        if options.part is None:
            build.tidy()
        return earlier.store
    store_bytes, part_bytes = disk_need(plan)
    if options.cache:
        build.make_room(_cache_scratch(options.cache, build), part_bytes)
    build.require_space(store_bytes + (0 if options.cache or earlier else part_bytes))
    return build.run(_Run(plan, options, build, earlier, runtime, journal).work)


def _cache_scratch(cache: Path, build: Build) -> Path:
    return cache / f"tmp-{fingerprint(str(build.out))}"


class _Run:
    def __init__(
        self,
        plan: Plan,
        options: Options,
        build: Build,
        earlier: Earlier | None,
        runtime: Runtime,
        journal: Journal,
    ) -> None:
        self._plan, self._options, self._build, self._earlier = plan, options, build, earlier
        self._runtime, self._journal = runtime, journal
        self._places = build.work / "parts", build.scratch
        if options.cache:
            self._places = options.cache, _cache_scratch(options.cache, build)
        self._shelf = Shelf.inside(*self._places, options.decoder)
        # What has become of each scene, by its number. One with a record and no part keeps the
        # rows that the earlier store has.
        self._parts: dict[int, Part] = {}
        self._records: dict[int, SceneRecord] = {}
        self._errors: dict[int, str] = {}

    def work(self) -> Store | None:
        index, count = self._options.part or (0, 1)
        for folder in (*self._places, self._shelf.folder):
            folder.mkdir(parents=bool(self._options.cache), exist_ok=True)
        with self._journal.phase("choose"):
            chosen = self._choose(share=index / count)
        with self._journal.phase("cut"):
            self._cut(_share(_jobs(self._plan, chosen), index, count))
        self._refuse_errors()
        if self._options.part:
            log.info("Part %d/%d is done. Run the command without --part to merge.", index, count)
            return None
        self._settle_thresholds()
        planned = columns.planned_columns(self._plan, chosen)
        with self._journal.phase("merge"):
            staging, routes = self._merge(planned)
        return self._publish(staging, routes, planned)

    def _choose(self, share: float) -> Chosen:
        scenes = self._plan.scenes
        for fault in (fault for scene in scenes for fault in scene.unreadable):
            log.warning("%s", fault)
        chosen = choose(self._plan, self._shelf, self._start, share)
        picked = dict(chosen.picks.by_scene())
        self._errors = chosen.errors | {
            number: " ".join(scene.unreadable)
            for number, scene in enumerate(scenes)
            if scene.unreadable and (scene.grid is None or number in picked)
        }
        return chosen

    def _start(self, tasks: int) -> Runtime:
        rasters = (each for s in self._plan.scenes for whole in s.rasters for each in whole.files)
        files = {Path(raster.file.location) for raster in rasters if not raster.file.remote}
        self._runtime.start(
            tasks=tasks, paths=[self._build.work, self._shelf.folder, *sorted(files)]
        )
        return self._runtime

    def _cut(self, jobs: Sequence[TileJob]) -> None:
        catalogue, todo = self._shelf.catalogue(), []
        jobs = [job for job in jobs if job.number not in self._errors]
        self._journal.warn_of_many(warning for job in jobs for warning in job.scene.warnings)
        for job in jobs:
            if self._earlier and (record := self._earlier.record_for(job)):
                self._records[job.number] = record
            elif part := find_part(catalogue, job):
                self._parts[job.number] = part
                self._records[job.number] = radiometry.measure(job.recipe.layer, job.scene, part)
            else:
                todo.append(job)
        if self._records:
            log.info("Already cut: %s. To cut: %d.", counted(len(self._records), "tile"), len(todo))
        if not todo:
            return
        needed = sum(len(job.seq) * job.recipe.raw_chip_bytes(job.scene.held) for job in todo)
        check_space(self._shelf.folder, needed)
        runtime, by_number = self._start(len(todo)), {job.number: job for job in todo}
        if runtime.backend == "cuda":
            from chipmill.chips.cut.selfcheck import check_workers

            check_workers(runtime)
        tasks = (
            Task("tile", job.scene.id, cut_tile, (job, self._shelf, runtime.backend), job.weight)
            for job in todo
        )
        label, total = f"Cutting {counted(len(todo), 'tile')}", sum(job.weight for job in todo)
        for receipt in runtime.run(label, tasks, total=total):
            job = by_number[receipt.number]
            if receipt.record:
                self._parts[job.number] = self._shelf.part(job)
                self._records[job.number] = receipt.record
                self._journal.stage_seconds[job.scene.id] = receipt.seconds
            else:
                self._errors[job.number] = str(receipt.error)

    def _refuse_errors(self) -> None:
        if not self._errors:
            return
        errors = [error for _, error in sorted(self._errors.items())]
        lead = f"{counted(len(errors), 'tile')} could not be read:\n{bullets(errors)}\n"
        names = (self._plan.scenes[number].id for number in self._errors)
        if self._earlier and any(map(self._earlier.drew_on, names)):
            raise WorkError(
                f"{lead}{self._build.out} has good chips from before, so it is left as it is."
            )
        if not self._options.skip_unreadable:
            raise WorkError(
                f"{lead}The other tiles are cut and kept. Repair the files and run the same "
                "command again, or add --skip-unreadable to finish with those rows marked."
            )
        log.warning("%sTheir rows are marked read_error. A rerun tries them again.", lead)

    def _settle_thresholds(self) -> None:
        layer, scenes = self._plan.recipe.layer, self._plan.scenes
        if layer.pools_thresholds:
            self._records = radiometry.pooled(layer, self._records, scenes, self._parts)
        radiometry.warn_of_fallbacks(self._records[number] for number in sorted(self._parts))
        warn_of_mixed_units(layer, [scenes[number] for number in sorted(self._records)])

    def _merge(self, planned: dict[str, Array]) -> tuple[Staging, Routes]:
        plan, schema = self._plan, self._plan.schema
        scene = np.where(np.isin(planned["scene"], list(self._errors)), -1, planned["scene"])
        earlier = self._earlier.store if self._earlier else None
        routes = Routes.find(plan.recipe, scene, self._parts, self._records, earlier)
        key = fingerprint(scene, planned["west"], planned["north"], scene_stamps(plan))
        staging = self._build.stage(schema, key)
        pending, shard_bytes = staging.pending(), schema.shard_rows * plan.recipe.output.row_bytes
        step = shards_at_once(shard_bytes)
        groups = [pending[start : start + step] for start in range(0, len(pending), step)]

        def task(shards: list[int]) -> Task[dict[str, float]]:
            jobs = [routes.job(staging, shard) for shard in shards]
            return Task("merge", f"shard{shards[0]}", merge_shards, (jobs,), len(shards))

        light = len(pending) * shard_bytes < _LIGHT_MERGE_BYTES
        if not light:
            self._start(len(groups))
        seconds: Counter[str] = Counter()
        label = f"Merging {counted(len(pending), 'shard')}"
        for spent in self._runtime.run(label, map(task, groups), total=len(pending), light=light):
            seconds.update(spent)
        self._journal.merge_seconds = dict(seconds)
        return staging, routes

    def _publish(self, staging: Staging, routes: Routes, planned: dict[str, Array]) -> Store:
        plan, samples, merged = self._plan, self._plan.samples, staging.notes()
        rows = np.bincount(planned["scene"] + 1, minlength=len(plan.scenes) + 1)[1:].tolist()
        records = [
            replace(
                self._records.get(number) or SceneRecord.of(scene),
                rows=rows[number],
                error=self._errors.get(number),
            )
            for number, scene in enumerate(plan.scenes)
        ]
        about = {"x": samples.x_name, "y": samples.y_name, "crs": samples.crs}
        contents = Contents(
            columns={
                "status": columns.row_status(plan, planned["scene"], self._errors, merged),
                "valid_fraction": to_numpy(merged["valid_fraction"], np.float32),
                "cloud_fraction": routes.cloud_fraction,
                **planned,
            },
            table=columns.user_table(plan),
            attributes={
                "scenes": list(map(asdict, records)),
                "points": about | {"transformations": plan.transformations},
            },
            run=self._journal.record()
            | {
                "backend": self._runtime.backend,
                "scene_stamps": scene_stamps(plan),
                "lines": columns.lines_without_chips(plan),
            },
        )
        store = self._build.publish(staging, contents)
        if self._options.cache:
            with suppress(OSError):
                discard(self._shelf.scratch)
        return store


def _jobs(plan: Plan, chosen: Chosen) -> list[TileJob]:
    jobs = []
    for number, seq in chosen.picks.by_scene():
        if grid := (scene := plan.scenes[number]).grid:
            rows, cols = chosen.frames.origins_on(grid, seq)
            job = TileJob(
                number=number, scene=scene, recipe=plan.recipe, seq=seq, rows=rows, cols=cols
            )
            jobs.append(job)
    return jobs


def _share(jobs: Sequence[TileJob], index: int, count: int) -> list[TileJob]:
    """Return one driver's jobs, largest first. Every driver reckons the same shares."""
    ordered = sorted(jobs, key=lambda job: (-job.weight, job.number))
    # Dealt forth and back, so that no share always gets the larger of each round.
    turns = (index, 2 * count - 1 - index)
    return [job for place, job in enumerate(ordered) if place % (2 * count) in turns]
