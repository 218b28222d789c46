"""A plan becomes a store: choose scenes, cut tiles, merge shards, publish."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from chipmill.chips import columns, radiometry
from chipmill.chips.choose import Choices, choose
from chipmill.chips.earlier import Earlier, scene_stamps
from chipmill.chips.journal import Journal
from chipmill.chips.merge import ShardJob, Source, merge_shards, shards_at_once
from chipmill.chips.parts import Part, Shelf, TileJob, find_part
from chipmill.chips.plan import Plan
from chipmill.chips.task import Receipt, cut_tile
from chipmill.errors import InputError, WorkError, bullets
from chipmill.model.fingerprint import fingerprint
from chipmill.model.scene import Decoder
from chipmill.progress import counted
from chipmill.runtime.session import Runtime, Task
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
    store = plan.schema.rows * (plan.recipe.field.row_bytes + _COLUMN_BYTES)
    parts = int(np.count_nonzero(plan.candidates)) * (plan.recipe.raw_chip_bytes + 20)
    return store + plan.points.columns.nbytes // 2, parts


def open_build(plan: Plan, options: Options) -> tuple[Build, Earlier | None]:
    """Check the output against the job, changing nothing."""
    points = plan.points
    inputs = {
        "points' positions or SEQ": fingerprint(points.x, points.y, points.seq),
        "points' CRSs": fingerprint(points.crs),
    }
    build = Build(
        options.out,
        kind="chips",
        recipe=asdict(plan.recipe),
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
    if earlier and earlier.is_current:
        log.info("All is done: %s is up to date.", build.out)
        if options.part is None:
            build.tidy()
        return earlier.store
    store_bytes, part_bytes = disk_need(plan)
    needed = store_bytes + (0 if options.cache or earlier else part_bytes)
    check_space(build.out, needed - build.work_bytes())
    return build.run(_Run(plan, options, build, earlier, runtime, journal).work)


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
            self._places = options.cache, options.cache / f"tmp-{fingerprint(str(build.out))}"
        self._shelf = Shelf.inside(*self._places, options.decoder)
        # What has become of each scene, by its number.
        self._parts: dict[int, Part] = {}
        self._kept: dict[int, dict[str, Any]] = {}
        self._errors: dict[int, str] = {}

    def work(self) -> Store | None:
        for folder in (*self._places, self._shelf.folder):
            folder.mkdir(parents=bool(self._options.cache), exist_ok=True)
        for scene in self._plan.scenes:
            for fault in scene.unreadable:
                log.warning("%s", fault)
        index, count = self._options.part or (0, 1)
        with self._journal.phase("choose"):
            choices = choose(self._plan, self._shelf, self._start, share=index / count)
        jobs = _jobs(self._plan, choices)
        self._errors = choices.errors | {
            number: " ".join(scene.unreadable)
            for number, scene in enumerate(self._plan.scenes)
            if scene.unreadable and (scene.grid is None or number in jobs)
        }
        with self._journal.phase("cut"):
            self._cut(_share(list(jobs.values()), index, count))
        self._refuse_errors()
        if self._options.part:
            log.info("Part %d/%d is done. Run the command without --part to merge.", index, count)
            return None
        return self._finish(choices, jobs)

    def _start(self, tasks: int) -> Runtime:
        rasters = (raster for scene in self._plan.scenes for raster in scene.rasters)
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
            if self._earlier and (entry := self._earlier.entry_for(job)):
                self._kept[job.number] = entry
            elif part := find_part(catalogue, job):
                self._parts[job.number] = part
            else:
                todo.append(job)
        if done := len(self._kept) + len(self._parts):
            log.info("Already cut: %s. To cut: %d.", counted(done, "tile"), len(todo))
        if not todo:
            return
        chips = sum(len(job.seq) for job in todo)
        check_space(self._shelf.folder, chips * self._plan.recipe.raw_chip_bytes)
        runtime, by_number = self._start(len(todo)), {job.number: job for job in todo}
        if runtime.backend == "cuda":
            from chipmill.chips.selfcheck import check_workers

            check_workers(runtime)
        tasks: Iterator[Task[Receipt]] = (
            Task("tile", job.scene.id, cut_tile, (job, self._shelf, runtime.backend), job.weight)
            for job in todo
        )
        label, total = f"Cutting {counted(len(todo), 'tile')}", sum(job.weight for job in todo)
        for receipt in runtime.run(label, tasks, total=total):
            job = by_number[receipt.number]
            if receipt.error:
                self._errors[job.number] = receipt.error
            else:
                self._parts[job.number] = self._shelf.part(job)
                self._journal.stage_seconds[job.scene.id] = receipt.seconds

    def _refuse_errors(self) -> None:
        if not self._errors:
            return
        errors = [error for _, error in sorted(self._errors.items())]
        lead = f"{counted(len(errors), 'tile')} could not be read:\n{bullets(errors)}\n"
        names = (self._plan.scenes[number].id for number in self._errors)
        if self._earlier and any(map(self._earlier.has_pixels, names)):
            raise WorkError(
                f"{lead}{self._build.out} has good chips from before, so it is left as it is."
            )
        if not self._options.skip_unreadable:
            raise WorkError(
                f"{lead}The other tiles are cut and kept. Repair the files and run the same "
                "command again, or add --skip-unreadable to finish with those rows marked."
            )
        log.warning("%sTheir rows are marked read_error. A rerun tries them again.", lead)

    def _finish(self, choices: Choices, jobs: Mapping[int, TileJob]) -> Store:
        plan, recipe = self._plan, self._plan.recipe
        entries = self._kept | radiometry.measure(recipe, plan.scenes, self._parts)
        radiometry.warn_of_mixed_units(recipe, [plan.scenes[number] for number in entries])
        with self._journal.phase("merge"):
            staging = self._merge(choices, entries)
        scenes = [
            (entries.get(number) or radiometry.describe(scene))
            | {
                "rows": len(jobs[number].seq) if number in jobs else 0,
                "error": self._errors.get(number),
            }
            for number, scene in enumerate(plan.scenes)
        ]
        values = columns.row_columns(plan, choices, self._errors, staging.notes())
        points = plan.points
        about = {"x": points.x_name, "y": points.y_name, "crs": points.crs}
        lacking = {"no_coordinates": np.isnan(points.x)}
        lacking["uncovered"] = (choices.scene < 0) & ~lacking["no_coordinates"]
        contents = Contents(
            columns=values,
            table=columns.user_table(plan),
            attributes={
                "scenes": scenes,
                "points": about | {"transformations": plan.transformations},
            },
            run=self._journal.record()
            | {
                "backend": self._runtime.backend,
                "scene_stamps": scene_stamps(plan),
                "lines": {k: columns.first_lines(points, v) for k, v in lacking.items() if v.any()},
            },
            split=self._earlier.split(values["status"]) if self._earlier else None,
        )
        store = self._build.publish(staging, contents)
        if self._options.cache:
            with suppress(OSError):
                discard(self._shelf.scratch)
        return store

    def _merge(self, choices: Choices, entries: Mapping[int, dict[str, Any]]) -> Staging:
        plan, schema = self._plan, self._plan.schema
        scene = columns.by_seq(plan, choices.scene, -1)
        scene[np.isin(scene, list(self._errors))] = -1
        sources: dict[int, Source | Store] = {
            number: Source(
                part=part,
                offsets=tuple(entries[number]["offsets"]),
                divisors=tuple(entries[number]["thresholds"] or entries[number]["quantification"]),
            )
            for number, part in self._parts.items()
        }
        if self._earlier:
            sources |= dict.fromkeys(self._kept, self._earlier.store)
        key = fingerprint(scene, scene_stamps(plan), plan.transformations)
        staging = self._build.stage(schema, key)
        pending = staging.pending()

        def job(shard: int) -> ShardJob:
            rows = scene[shard * schema.shard_rows :][: schema.shard_rows]
            its = {number: sources[number] for number in np.unique(rows[rows >= 0]).tolist()}
            return ShardJob(
                staging=staging, shard=shard, recipe=plan.recipe, scene=rows, sources=its
            )

        shard_bytes = schema.shard_rows * plan.recipe.field.row_bytes
        step = shards_at_once(shard_bytes)
        groups = [pending[start : start + step] for start in range(0, len(pending), step)]
        tasks = (
            Task("merge", f"shard{some[0]}", merge_shards, (list(map(job, some)),), len(some))
            for some in groups
        )
        light = len(pending) * shard_bytes < _LIGHT_MERGE_BYTES
        if not light:
            self._start(len(groups))
        seconds: Counter[str] = Counter()
        label = f"Merging {counted(len(pending), 'shard')}"
        for spent in self._runtime.run(label, tasks, total=len(pending), light=light):
            seconds.update(spent)
        self._journal.merge_seconds = dict(seconds)
        return staging


def _jobs(plan: Plan, choices: Choices) -> dict[int, TileJob]:
    jobs = {}
    for number, (scene, cover) in enumerate(zip(plan.scenes, plan.covers, strict=True)):
        cover = cover.only(choices.scene[cover.points] == number)
        if len(cover.points):
            seq = plan.points.seq[cover.points].astype(np.int32)
            jobs[number] = TileJob(
                number=number,
                scene=scene,
                recipe=plan.recipe,
                seq=seq,
                rows=cover.rows,
                cols=cover.cols,
            )
    return jobs


def _share(jobs: Sequence[TileJob], index: int, count: int) -> list[TileJob]:
    """Return one driver's jobs, largest first. Every driver reckons the same shares."""
    ordered = sorted(jobs, key=lambda job: (-job.weight, job.number))
    # Dealt forth and back, so that no share always gets the larger of each round.
    turns = (index, 2 * count - 1 - index)
    return [job for place, job in enumerate(ordered) if place % (2 * count) in turns]
