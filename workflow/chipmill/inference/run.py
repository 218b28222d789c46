"""The driver's side of a prediction.

picks and frames ─ thresholds ─ one task for each region: cut, model, blend ─ parts ─ output
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from math import inf, prod
from pathlib import Path

import numpy as np
import pyarrow as pa

from chipmill.chips.run import Options
from chipmill.collector import Collector
from chipmill.convert.exporters.sample_tables import columns_as_bytes
from chipmill.errors import InputError
from chipmill.inference import map_output, table_output
from chipmill.inference.devices import parts_of_one_device
from chipmill.inference.gaps import Gaps
from chipmill.inference.models import Predictor
from chipmill.inference.plan import (
    RegionBuilder,
    chip_weight,
    divided,
    expected_regions,
    needed_layers,
)
from chipmill.inference.survey import Survey
from chipmill.inference.task import Prediction, PredictionResult, predict_region
from chipmill.inference.trial import Trial
from chipmill.model.arrays import Ints
from chipmill.model.fingerprint import fingerprint
from chipmill.model.scene import Raster
from chipmill.pipeline.costs import SECONDS_A_CHIP_BYTE, SMALL_REGION_BYTES
from chipmill.pipeline.cut.bundles import PendingTask
from chipmill.pipeline.cut.task import TaskResult
from chipmill.pipeline.journal import Journal
from chipmill.pipeline.layer_work import LayerWork
from chipmill.pipeline.parts import PartCache
from chipmill.pipeline.plan.choose import choose
from chipmill.pipeline.plan.plans import Plan
from chipmill.pipeline.region import CUT_VERSION, scene_stamp, shapes_key
from chipmill.runtime.session import Runtime
from chipmill.runtime.sharing import Shared
from chipmill.runtime.worker import Task
from chipmill.samples.areas import Area

# Raise this when the same chips and outputs would give other parts.
_VERSION = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class PredictionPlan:
    plan: Plan
    area: Area | None  # to map. Without one, the output is a table
    predictor: Predictor
    trial: Trial
    classes: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class _Job:
    title: str
    seq: Ints
    part: Path
    rasters: Sequence[Raster]
    raw_bytes: int

    @property
    def weight(self) -> float:
        return len(self.seq)


class PredictionRun(Collector[_Job]):
    """One attempt at a map or a table. A table's batches are also added to `kept`."""

    activity = "Predicting"

    def __init__(
        self,
        prediction: PredictionPlan,
        options: Options,
        runtime: Runtime,
        journal: Journal,
        kept: list[pa.Table] | None = None,
    ) -> None:
        super().__init__(options, runtime, journal)
        self._prediction, self._plan, self._kept = prediction, prediction.plan, kept
        self.noun = "map" if prediction.area else "table"
        self._layers = needed_layers(self._plan, prediction.predictor.fields)
        outputs = prediction.trial.outputs
        output_bytes = prod(outputs.shape) * np.dtype(outputs.dtype).itemsize
        self._chip_weight = chip_weight(self._plan, prediction.predictor.fields, output_bytes)
        self._part_cache = PartCache(self._parts, self._scratch, options.decoder, is_shared=False)
        index, count = options.part or (0, 1)
        self._share = index / count
        self._works: list[LayerWork] = []

    @cached_property
    def _method(self) -> str:
        """A fingerprint of all that turns chips into parts, so that two models never meet."""
        prediction, plan, area = self._prediction, self._plan, self._prediction.area
        outputs = prediction.trial.outputs
        outline = area and [area.crs, shapes_key(np.array([area.shape])), plan.frames.key]
        return fingerprint(
            [_VERSION, CUT_VERSION, self._options.decoder, plan.recipe.to_json()],
            [prediction.predictor.key, prediction.classes, outputs.shape, outputs.dtype],
            [plan.samples.stamp, outline],
        )

    def _key(self) -> str:
        """Fingerprint everything that can change the output, without reading a scene."""
        plan, samples = self._plan, self._plan.samples
        scenes = [[(scene_stamp(x), x.unreadable) for x in layer.scenes] for layer in self._layers]
        settled = [[asdict(x) for x in layer.settled.values()] for layer in self._layers]
        shapes = None if samples.shapes is None else shapes_key(samples.shapes)
        return fingerprint(
            [self._method, asdict(self._prediction.trial.outputs), scenes, settled, shapes],
            [layer.source and layer.source.classes for layer in self._layers],
            columns_as_bytes(samples),
            *(plan.slot_sums(x, np.arange(1, len(x.scenes) + 1)) for x in self._layers),
        )

    def _is_current(self) -> bool:
        kind = map_output if self._prediction.area else table_output
        key, _, signature = (kind.saved_key(self._out) or "").partition(" ")
        return key == self._key() and self._prediction.trial.signature.matches(signature)

    def _prepare(self) -> None:
        plan, frames = self._plan, self._plan.frames
        self._device = self._runtime.backend
        self._keep_plan(plan.evidence, (x for layer in self._layers for x in layer.scenes))
        for layer in self._layers:
            selection = choose(plan, layer, frames, self._part_cache, self._start, self._share)
            frames, work = selection.frames, LayerWork(plan, layer, selection, cached=False)
            # Scenes that lost the choice are checked only if they may stand in for a failed one.
            picks = selection.picks if self._options.skip_unreadable else work.picks_to_cut()
            numbers = np.unique(picks.scene).tolist()
            errors = self._verify([layer.scenes[number] for number in numbers])
            work.fail(np.zeros(0, int), {numbers[place]: text for place, text in errors.items()})
            self._works.append(work)

    def _start(self, tasks: int, seconds: float, paths: Iterable[Path] = ()) -> Runtime:
        # The first step that needs workers decides how many there are.
        tasks = max(tasks, expected_regions(self._plan, self._chip_weight))
        return super()._start(tasks, seconds, paths)

    @cached_property
    def _output(self) -> map_output.MapOutput | table_output.TableOutput:
        prediction, frames = self._prediction, self._works[0].selection.frames
        outputs, classes = prediction.trial.outputs, prediction.classes
        if prediction.area:
            return map_output.MapOutput(self._plan, prediction.area, outputs, classes=classes)
        return table_output.TableOutput(
            self._plan, frames, outputs, classes=classes, kept=self._kept
        )

    def _jobs(self) -> list[_Job]:
        for work in self._works:
            work.forget_failed()
            Survey(self._part_cache, self._send, self._share).settle(work)
            self._faults |= work.faults
        self._builder, jobs = RegionBuilder(self._plan, self._works), []
        groups = divided(self._works[0], self._plan.recipe.size, self._chip_weight)
        method = self._prediction.trial.signature.name_in(self._parts, self._method)
        for number, seq in enumerate(groups):
            region = self._builder.region(f"{self.noun} {number}", seq)
            job = _Job(
                title=region.title,
                seq=seq,
                part=self._parts / fingerprint(method, region.key),
                rasters=region.rasters,
                raw_bytes=sum(cut.region.raw_bytes for cut in region.cuts),
            )
            jobs.append(job)
        parts = parts_of_one_device([job.part for job in jobs], self._device)
        return [replace(job, part=part) for job, part in zip(jobs, parts, strict=True)]

    def _task(self, number: int, job: _Job) -> PendingTask:
        def task() -> Task[TaskResult]:
            region = self._builder.region(job.title, job.seq)
            arguments = number, region, self._for_workers, self._output.finisher(job.seq)
            return Task("predict", job.title, predict_region, arguments, job.weight)

        # Where there are GPUs, the model always runs on them, since its outputs may differ there.
        seconds = inf if self._device == "cuda" else len(job.seq) * self._prediction.trial.seconds
        seconds += job.raw_bytes * SECONDS_A_CHIP_BYTE
        is_small = max(job.raw_bytes, len(job.seq) * self._chip_weight) <= SMALL_REGION_BYTES
        return PendingTask(
            task, job.rasters, len(job.seq) if is_small else inf, job.weight, seconds
        )

    @cached_property
    def _for_workers(self) -> Shared[Prediction]:
        predictor = self._prediction.predictor
        predictor.feeding = replace(predictor.feeding, device=self._device)
        outputs, decoder = self._prediction.trial.outputs, self._options.decoder
        prediction = Prediction(predictor=predictor, outputs=outputs, decoder=decoder)
        return self._runtime.share(prediction)

    def _keep(self, job: _Job, result: PredictionResult) -> bool:
        if result.part is not None:
            result.gaps.save(job.part, self._scratch)
            result.part.save(job.part, self._scratch)
            return True
        self._builder.fail(job.seq, result.failed)
        for work in self._works:
            self._faults |= work.faults
        return False

    def _is_whole(self, part: Path) -> bool:
        return self._output.is_whole(part)

    def _write(self, jobs: Sequence[_Job]) -> str:
        if not jobs:
            raise InputError(
                f"{self._plan.samples.source} has no usable imagery, so there is nothing to "
                "predict. Check the dates and --max-cloud, and that its scenes can be read."
            )
        Gaps.of_parts(job.part for job in jobs).warn()
        # An output that lacks a scene which may yet be read is not up to date.
        known = {" ".join(x.unreadable) for layer in self._layers for x in layer.scenes}
        key = self._key() if known.issuperset(self._faults) else "incomplete"
        key = f"{key} {self._prediction.trial.signature}"
        about = {"key": key, "model": self._prediction.predictor.model.name}
        return self._output.write([job.part for job in jobs], self._out, about)
