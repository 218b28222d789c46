"""Divide a run's plan into the regions of a prediction.

The division depends on the data and on the size of the model's outputs, but not on the machine. So
any cluster can resume a prediction, and gives the model the same batches.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from chipmill.chips.shards import fields_of
from chipmill.inference.cells import cells_under
from chipmill.inference.models import Chips, level_of
from chipmill.inference.region import Cut, PredictionRegion
from chipmill.model.arrays import Array, Floats, Ints
from chipmill.model.layer import TENSORS
from chipmill.model.picks import Picks, grouped, ranges
from chipmill.model.projection import units
from chipmill.model.steps import seconds
from chipmill.pipeline.layer_work import LayerWork
from chipmill.pipeline.plan.plans import LayerPlan, Plan
from chipmill.pipeline.plan.regions import Divider, first_tiles, neighbours
from chipmill.pipeline.region import Region

# The bytes of a region's chips and outputs. It may have more if it lies on one block of its files,
# which would otherwise be decoded twice.
_USUAL_BYTES, _MOST_BYTES = 3 * 2**27, 600 * 10**6
_FEW_CHIPS, _MOST_CHIPS = 2**8, 2**14


def needed_layers(plan: Plan, fields: Collection[str]) -> list[LayerPlan]:
    """Return the first layer, which says where there is imagery, and those of the fields."""
    return [x for x in plan.layers if x is plan.lead or set(fields_of(x.layer)) & set(fields)]


def chip_weight(plan: Plan, fields: Collection[str], output_bytes: int) -> float:
    """Return the memory that one chip takes. Its outputs are copied as they are blended."""
    names = {name for layer in needed_layers(plan, fields) for name in fields_of(layer.layer)}
    pixels = sum(spec.row_bytes for spec in plan.recipe.outputs if spec.name in names)
    # A large region of an area hands on its first chips long before it begins the last.
    if plan.recipe.stride and pixels * _FEW_CHIPS <= _USUAL_BYTES:
        pixels //= 2
    return max(pixels + output_bytes, 2 * output_bytes, _USUAL_BYTES / _MOST_CHIPS)


def expected_regions(plan: Plan, weight: float) -> int:
    """Return about how many regions there will be, before any scene is chosen."""
    tiles = len({(scene.crs, scene.grid) for scene in plan.lead.scenes})
    return max(tiles, int(2 * len(plan.samples.seq) * weight / _USUAL_BYTES) + 1)


def divided(lead: LayerWork, size: int, weight: float) -> Iterator[Ints]:
    """Yield the SEQs of each region, in ascending order. A row without a scene is in none."""
    picks, scenes = lead.selection.picks, lead.plan.scenes
    if not len(picks):
        return
    seq, starts = np.unique(picks.seq, return_index=True)
    for tile, rows in grouped(np.minimum.reduceat(first_tiles(scenes)[picks.scene], starts)):
        frames, weights = lead.selection.frames[seq[rows]], np.full(len(rows), weight)
        most = min(_MOST_BYTES, _MOST_CHIPS * weight)
        for places in neighbours(frames, size, scenes[tile], weights, _USUAL_BYTES, most):
            yield seq[rows[places]]


class RegionBuilder:
    """Builds regions from the layers' picks, once their thresholds are settled."""

    def __init__(self, plan: Plan, works: Sequence[LayerWork]) -> None:
        self._plan, self._works = plan, works
        self._frames = works[0].selection.frames
        self._picks = [work.picks_to_cut() for work in works]
        self._scales = [work.blend_scale() for work in works]
        self._records = [work.common_record() for work in works]
        self._dated = next((work for work in works if work.layer.timed), works[0])
        self._best = self._dated.selection.picks[self._dated.best()]
        self._times = np.array([seconds(x.acquired) for x in self._dated.plan.scenes], "M8[s]")
        self._cloud = _cloud_fractions(plan, works[0])
        names = {name for work in works for name in fields_of(work.layer)}
        self._fields = {spec.name: spec for spec in plan.recipe.outputs if spec.name in names}
        scenes = plan.lead.scenes if plan.lead.layer.name == TENSORS else ()
        self._level = level_of(plan.lead.scenes)
        self._packings = frozenset(
            (tuple(x.offset for x in scene.bands), tuple(x.quantification for x in scene.bands))
            for scene in scenes
            if scene.bands
        )

    def region(self, title: str, seq: Ints) -> PredictionRegion:
        cuts = [cut for number in range(len(self._works)) for cut in self._cuts(number, seq)]
        return PredictionRegion(
            title=title,
            seq=seq,
            chips=self._described(seq),
            cloud=self._cloud[seq],
            layers=[work.layer for work in self._works],
            cuts=sorted(cuts, key=lambda cut: cut.chips.min()),
        )

    def fail(self, seq: Ints, errors: Mapping[str, Mapping[int, str]]) -> None:
        """Note the scenes of each layer that a region could not read."""
        for work in self._works:
            if own := errors.get(work.layer.name):
                work.fail(_lines_of(work.selection.picks, seq), own)

    def _described(self, seq: Ints) -> Chips:
        recipe, frames = self._plan.recipe, self._frames[seq]
        lon, lat = frames.centres(recipe.size, recipe.size)
        metres = np.array([units(crs)[1] for crs in frames.systems])[frames.system]
        return Chips(
            arrays={},
            fields=self._fields,
            recipe=recipe,
            packings=self._packings,
            level=self._level,
            acquired=self._acquired(seq),
            lon=lon,
            lat=lat,
            pixel_metres=frames.pixel_height * metres,
        )

    def _acquired(self, seq: Ints) -> Array:
        """Return the time of each slot's best scene, in the first layer that has time."""
        layer, best = self._dated.layer, self._best[_lines_of(self._best, seq)]
        acquired = np.full((len(seq), self._plan.recipe.steps_of(layer)), "NaT", "M8[s]")
        acquired[np.searchsorted(seq, best.seq), best.step] = self._times[best.scene]
        return acquired if self._fields[layer.name].steps else acquired[:, 0]

    def _cuts(self, number: int, seq: Ints) -> Iterator[Cut]:
        work, recipe = self._works[number], self._plan.recipe
        if not len(picks := self._picks[number][_lines_of(self._picks[number], seq)]):
            return
        placed = replace(picks, seq=np.searchsorted(seq, picks.seq))
        slots, cells = placed[placed.is_first], None
        if recipe.stride:
            frames = self._frames[seq]
            cells = cells_under(work.layer, work.plan.scenes, frames, recipe.size, placed)
        if cells is None:
            divider = Divider(self._plan, work.plan, self._frames, picks, surveyed=True)
        else:
            # The files near a cell are not known, and a scene that is copied has few.
            plan, picks = replace(self._plan, recipe=replace(recipe, size=cells.size)), cells.picks
            layer = replace(work.plan, near={})
            divider = Divider(plan, layer, cells.frames, picks, surveyed=True)
        for region, lines in self._regions(number, divider, picks):
            record = self._records[number]
            if not region.blend:
                record = work.scene_record(next(iter(region.scenes)), region.scene.work_dtype)
            own = picks[lines][picks[lines].is_first]
            chips: Ints
            if cells is None:
                squares, chips, steps, corners = (
                    own.seq,
                    np.searchsorted(seq, own.seq),
                    own.step,
                    None,
                )
            else:
                copies = ranges(*(cells.cells.searchsorted(own.seq, x) for x in ("left", "right")))
                targets, squares = slots[cells.slots[copies]], cells.cells[copies]
                chips, steps, corners = targets.seq, targets.step, cells.corners[copies]
            yield Cut(
                layer=work.layer,
                region=region,
                record=record,
                seq=squares,
                chips=chips,
                steps=steps,
                corners=corners,
            )

    def _regions(
        self, number: int, divider: Divider, picks: Picks
    ) -> Iterator[tuple[Region, Ints]]:
        work, everything = self._works[number], np.ones(len(picks), bool)
        if work.layer.blends:
            scale = self._scales[number]
            yield from divider.of_composites(everything, picks.wanted, scale, work.is_final)
            return
        for scene, lines in picks.by_scene(everything):
            yield from divider.of_scene(scene, lines)


def _cloud_fractions(plan: Plan, lead: LayerWork) -> Floats:
    """Return, by SEQ, the cloud in the best scenes of a timed layer's steps, as a store has it."""
    picks, series, rows = lead.selection.picks, lead.selection.series, plan.samples.rows
    if series is None or lead.layer.name != TENSORS:
        return np.full(rows, np.nan)
    has_mask = np.array([scene.scl is not None for scene in lead.plan.scenes], bool)
    counted = lead.best() & has_mask[picks.scene]
    cloud, steps = (np.bincount(picks.seq[counted], x, rows) for x in (series.cloud[counted], None))
    with np.errstate(invalid="ignore"):
        return np.asarray(cloud / (steps * plan.recipe.size**2))


def _lines_of(picks: Picks, seq: Ints) -> Ints:
    seq = seq.astype(picks.seq.dtype)  # Otherwise NumPy would convert all the picks.
    return ranges(picks.seq.searchsorted(seq, "left"), picks.seq.searchsorted(seq, "right"))
