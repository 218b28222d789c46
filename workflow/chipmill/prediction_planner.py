"""From the request for a prediction to its plan: a run's plan, and a trial of the model on it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from chipmill.config.model import Config
from chipmill.config.recipes import scale_of
from chipmill.config.rules import MAP_SUFFIXES
from chipmill.errors import ChipmillError, InputError, collecting
from chipmill.inference import map_output, table_output
from chipmill.inference.models import Feeding, Outputs, Predictor, open_model
from chipmill.inference.run import PredictionPlan
from chipmill.inference.seams import straddles_tiles
from chipmill.inference.trial import Trial, try_model
from chipmill.model.layer import TENSORS, Layer
from chipmill.model.samples import Samples
from chipmill.model.scene import Scene
from chipmill.pipeline.parts import PartCache
from chipmill.pipeline.plan.candidates import Candidates
from chipmill.pipeline.plan.layers import Source
from chipmill.pipeline.plan.locate import PointIndex
from chipmill.pipeline.plan.plans import Kept, Plan
from chipmill.planner import Planner
from chipmill.progress import ONCE
from chipmill.request import PredictionRequest
from chipmill.runtime.session import Runtime
from chipmill.samples.areas import Area
from chipmill.store.reading import work_folder

log = logging.getLogger(__name__)

_RUN_SIZE: int = Config.model_fields["size"].default
_FEEDING_KEYS = {"fields", "layout", "batch_size", "preset", "like", "classes"}


class PredictionPlanner(Planner):
    def __init__(self, request: PredictionRequest, model: Any) -> None:
        super().__init__(request)
        config, problems = self._config, list(request.problems)
        self._is_map = bool(config.out and config.out.suffix.lower() in MAP_SUFFIXES)
        kind, noun = (map_output, "map") if self._is_map else (table_output, "table")
        problems += self._output_problems(noun, kind.saved_key)
        with collecting(problems):
            feeding = Feeding(**config.model_dump(include=_FEEDING_KEYS))
            self._predictor = Predictor(open_model(model), feeding)
            if "size" not in config.model_fields_set and (side := self._predictor.fixed_side()):
                log.info("Using --size %d, which is the only one that the model takes.", side)
                config = config.model_copy(update={"size": side})
                self._config = request.config = request.finder.config = config
        request.problems = tuple(problems)
        self._area: Area | None = None
        # Plans again, with chips of another size, overlap and margin.
        self._replanned: Callable[[int, int, int], Plan]

    def plan_prediction(self, runtime: Runtime | None) -> PredictionPlan:
        """Make the plan, and try the model. An area's chips are laid to suit what it returns."""
        config = self._config
        plan = self.plan(runtime)
        self._check_scale(plan.recipe.tensors)
        plan, trial = self._tried(plan)
        outputs = trial.outputs
        if problems := self._overwritten(self._predictor.model.files):
            raise InputError(*problems)
        if config.classes and outputs.shape[-1] == 1 and np.dtype(outputs.dtype).kind == "f":
            raise InputError(
                "--classes takes the highest of several scores, but the model returns only one. "
                "Leave it out, or have the model return a score for each class."
            )
        if str(config.out).lower().endswith(".gpkg") and plan.samples.crs is None:
            raise InputError("A GeoPackage needs the CRS of the coordinates. Give --crs.")
        if self._area:
            size = plan.recipe.size
            overlap, margin = self._spacing(size, outputs)
            if (overlap, margin) != self._spacing(size, None):
                plan = self._replanned(size, overlap, margin)
            flags = {"size": size, "overlap": overlap}
            chosen = [f"--{x} {n}" for x, n in flags.items() if x not in config.model_fields_set]
            if chosen:
                log.info("Using %s, to suit the model.", " ".join(chosen))
        return PredictionPlan(
            plan=plan,
            area=self._area if self._is_map else None,
            predictor=self._predictor,
            trial=trial,
            classes=config.classes,
        )

    def _check_scale(self, layer: Layer | None) -> None:
        """Refuse an automatic scale that a map from the same settings would not have."""
        config = self._config
        is_stated = config.scale != "auto" or config.like or config.preset
        if not layer or is_stated or TENSORS not in self._predictor.fields:
            return
        if layer.scale != scale_of(config.model_copy(update={"area": "any"})):
            raise InputError(
                "Say which scale the model was trained with: give --scale, or --like with its "
                "training store. With these settings, `chipmill run` uses --scale percentile for "
                "points and --scale reflectance for an area."
            )
        log.warning(
            "The model gets %s, since no scale was given. Give the --scale that the model was "
            "trained with, such as --scale %s, or --like its training store.",
            layer.scaled_units,
            layer.scale,
        )

    def _tried(self, plan: Plan) -> tuple[Plan, Trial]:
        """Try the model. Without a size, an area has large chips only for an output of pixels.

        Any other model sees a whole chip, and gets the size that `chipmill run` would have cut.
        """
        options = self._request.options
        folder = work_folder(options.out.expanduser().absolute())
        # This cache stays empty, so that every attempt tries the model on the same chips.
        part_cache = PartCache(folder / "trial", folder / "tmp", options.decoder)

        def tried(plan: Plan) -> tuple[Plan, Trial]:
            return plan, try_model(plan, self._predictor, part_cache)

        def with_small_chips() -> tuple[Plan, Trial]:
            return tried(self._replanned(_RUN_SIZE, *self._spacing(_RUN_SIZE, None)))

        is_fixed = "size" in self._config.model_fields_set
        if not self._area or is_fixed or (self._config.overlap or 0) >= _RUN_SIZE:
            return tried(plan)
        try:
            plan, trial = tried(plan)
        except ChipmillError:
            with suppress(ChipmillError):
                return with_small_chips()
            raise
        return (plan, trial) if len(trial.outputs.shape) > 1 else with_small_chips()

    def _spacing(self, size: int, outputs: Outputs | None) -> tuple[int, int]:
        """Return the chips' overlap, and how far they reach beyond the area, in whole cells.

        Until the `outputs` are known, they are taken to be of pixels.
        """
        cell = map_output.cell_of(outputs, size) if outputs else 1
        overlap = self._config.overlap
        if overlap is None:
            has_seams = self._is_map and not self._predictor.model.per_pixel and 4 * cell <= size
            overlap = max(1, size // (8 * cell)) * 2 * cell if has_seams else 0
        return overlap, overlap // (2 * cell) * cell

    def _make_plan(
        self,
        points: Samples,
        index: PointIndex | None,
        opened: Candidates,
        sources: list[Source],
        *,
        area: Area | None = None,
        kept: Kept | None = None,
    ) -> Plan:
        make_plan = super()._make_plan
        if area is None or self._request.problems:
            return make_plan(points, index, opened, sources, area=area)

        def planned(size: int, overlap: int, margin: int) -> Plan:
            recipe = replace(opened.recipe, size=size, stride=size - overlap)
            candidates, widened = replace(opened, recipe=recipe), replace(area, margin=margin)
            plan = make_plan(points, index, candidates, sources, area=widened)
            layer = recipe.tensors
            if not (self._is_map and layer and not layer.blends and straddles_tiles(plan, area)):
                return plan
            recipe = replace(recipe, layers=(_filling(layer, plan.lead.scenes),))
            return make_plan(points, index, replace(opened, recipe=recipe), sources, area=widened)

        self._area, self._replanned = area, planned
        return planned(self._config.size, *self._spacing(self._config.size, None))


def _filling(layer: Layer, scenes: Sequence[Scene]) -> Layer:
    """Return the layer with a composite that takes each part of a chip from a tile that has it."""
    if layer.needs_histogram and not layer.pools_thresholds:
        raise InputError(
            "Some chips lie across the edge of a tile, and --thresholds scene cannot join two "
            "scenes in a chip. Leave it out, or map each tile by itself."
        )
    log.info("Using --composite fill, since some chips lie across the edge of a tile.", **ONCE)
    has_masks = all(scene.scl for scene in scenes if not scene.unreadable)
    clouds = layer.cloud_classes if has_masks else ()
    return replace(layer, composite="fill", timed=True, cloud_classes=clouds)
