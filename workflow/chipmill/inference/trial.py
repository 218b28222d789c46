"""Try the model on a few real chips in the driver, before any cluster starts."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

import numpy as np

from chipmill.errors import InputError
from chipmill.inference.models import Chips, Outputs, Predictor
from chipmill.inference.plan import RegionBuilder, needed_layers
from chipmill.inference.reading import ChipReader
from chipmill.inference.signature import Signature
from chipmill.inference.survey import Survey
from chipmill.model.arrays import Bools
from chipmill.pipeline.layer_work import LayerWork
from chipmill.pipeline.parts import PartCache
from chipmill.pipeline.plan.choose import choose
from chipmill.pipeline.plan.plans import Plan

_CHIPS = 2
_ATTEMPTS = 12
_GOLDEN_STEP = 0.618034


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    outputs: Outputs
    seconds: float  # of one core, for one chip
    signature: Signature


def try_model(plan: Plan, predictor: Predictor, part_cache: PartCache) -> Trial:
    """Find out what the model returns. Raises if it fails, or returns what cannot be written."""
    predictor.choose_fields(plan.recipe)
    fields = [spec.name for spec in plan.recipe.outputs]
    if unknown := [name for name in predictor.fields if name not in fields]:
        raise InputError(
            f"The model is to get the field {unknown[0]}, but these settings give only "
            f"{', '.join(fields)}. Name the model's fields with --fields, or add that one."
        )
    chips = _some_chips(plan, predictor, part_cache)
    outputs = predictor.trial(chips)
    start = time.process_time()  # The model is loaded by now.
    values = predictor.predict(chips)
    seconds = (time.process_time() - start) / len(chips)
    return Trial(outputs=outputs, seconds=seconds, signature=Signature.of(predictor, chips, values))


def _some_chips(plan: Plan, predictor: Predictor, part_cache: PartCache) -> Chips:
    """Look for imagery at a few places and dates, and use synthetic chips if there is none."""
    covered = np.flatnonzero(plan.lead.candidates)
    example = Chips.example(plan.recipe)
    for attempt in range(_ATTEMPTS if len(covered) else 0):
        first = int((0.5 + attempt * _GOLDEN_STEP) % 1 * max(1, len(covered) - 1))
        rows = np.zeros(len(plan.samples.seq), bool)
        rows[covered[first : first + _CHIPS]] = True
        works = _quick_works(plan, predictor, rows, attempt, part_cache)
        if not len(seq := np.unique(works[0].selection.picks.seq)):
            continue
        region = RegionBuilder(plan, works).region("trial", seq)
        reader = ChipReader(region, predictor.fields, _CHIPS, part_cache.decoder)
        if (groups := list(reader.groups())) and not reader.errors:
            return groups[0][1]
        example = Chips.example(plan.recipe, region.chips.packings)
    return example


def _quick_works(
    plan: Plan, predictor: Predictor, rows: Bools, rank: int, part_cache: PartCache
) -> list[LayerWork]:
    """Plan some table rows with one scene for each step, and without a pass over any scene."""
    frames, works = plan.frames, []
    for layer in needed_layers(plan, predictor.fields):
        layer = layer.only(plan.samples, rows)
        selection = choose(plan, layer, frames, part_cache, [])
        frames, starts = selection.frames, selection.picks.starts
        picks = selection.picks[starts[:-1] + rank % np.diff(starts)]
        selection = replace(selection, picks=replace(picks, wanted=picks.seq >= 0), series=None)
        if layer.layer.needs_histogram:
            layer = replace(layer, layer=replace(layer.layer, scale="fixed"))
        works.append(work := LayerWork(plan, layer, selection, cached=False))
        Survey(part_cache, lambda label, tasks: iter(())).settle(work)
    return works
