"""Building everything in a store of chips except its pixels: columns, tables and attributes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from chipmill.chips.scene_list import SceneList
from chipmill.chips.slots import Slots, keep_earlier
from chipmill.chips.tables import picks_table, shapes_table, user_table
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.fingerprint import fingerprint
from chipmill.model.frames import Frames
from chipmill.model.layer import TENSORS
from chipmill.model.samples import Samples
from chipmill.model.schema import Status
from chipmill.model.steps import seconds
from chipmill.pipeline.layer_work import LayerWork
from chipmill.pipeline.part_index import PartIndex
from chipmill.pipeline.plan.plans import Plan
from chipmill.pipeline.region import CUT_VERSION
from chipmill.progress import counted
from chipmill.store.reading import Store
from chipmill.store.staging import Contents
from chipmill.store.status import has_pixels, read_every_file, status_of

log = logging.getLogger(__name__)

_LINES_SHOWN = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class CutLayer:
    """A layer whose regions are all cut."""

    work: LayerWork
    index: PartIndex
    first_step: Ints  # by SEQ; the previous store has the steps before it
    slots: Slots  # both those that were cut and those that were kept
    stamps: Sequence[str]  # of its scenes

    @property
    def name(self) -> str:
        return self.work.layer.name

    @property
    def has_data(self) -> Bools:
        return self.slots["valid"].max(axis=1) >= 0

    def valid_fraction(self, size: int) -> Array:
        valid = self.slots["valid"]
        return valid.clip(min=0).sum(axis=1) / (size**2 * valid.shape[1])


@dataclass(frozen=True, slots=True, kw_only=True)
class Description:
    """Describes a finished cut as `Contents`. `previous` is the store of the kept rows, if any."""

    plan: Plan
    frames: Frames
    layers: Sequence[CutLayer]
    previous: Store | None
    appends: bool
    appended: list[int]  # the number of rows before each append

    def contents(self) -> Contents:
        plan, lead, size = self.plan, self.layers[0], self.plan.recipe.size
        status = self._status()
        valid_fraction = lead.valid_fraction(size).astype(np.float32)
        columns = {"status": status, "valid_fraction": self._kept("valid_fraction", valid_fraction)}
        scenes = SceneList(lead.work, lead.stamps, self.previous, appends=self.appends)
        picks, records = self._picks(scenes), []
        if lead.name == TENSORS:
            columns |= self._scene_columns(scenes)
            records = scenes.counted(self._uses(scenes, picks, columns["scene"]))
        columns |= self.frames.columns | {"acquired": self._acquired()}
        columns["center_lon"], columns["center_lat"] = self.frames.centres(size, size)
        run = self._run_record(status) | {"scene_stamps": scenes.stamps if records else {}}
        return Contents(
            columns=columns,
            time=_time(plan),
            table=user_table(plan.samples),
            shapes=shapes_table(plan.samples),
            picks=picks,
            attributes={"scenes": list(map(asdict, records))} | self._attributes(status),
            run=run,
            recut=self._recut(),
            records={f"{x.name}.{name}": v for x in self.layers for name, v in x.slots.items()},
        )

    @property
    def _extended(self) -> Store | None:
        """The store that is being appended to."""
        return self.previous if self.appends else None

    def _recut(self) -> Bools | None:
        """Mark the old rows of an append that have new inputs in a step which the store had."""
        if (old := self._extended) is None:
            return None
        recut = np.zeros(len(old), bool)
        for layer in (layer for layer in self.layers if layer.name in old.fields):
            steps = old.manifest.recipe.steps_of(layer.work.layer)
            is_cut = np.arange(steps) >= layer.first_step[: len(old), None]
            is_cut &= layer.slots["valid"][: len(old), :steps] >= 0
            if (keys := old.record(f"{layer.name}.keys")) is not None:
                is_cut &= keys != layer.slots["keys"][: len(old), :steps]
            recut |= is_cut.any(axis=1)
        if recut.any():
            log.warning("This append changed the earlier steps of %s.", counted(recut.sum(), "row"))
        return recut

    def _kept(self, name: str, values: Array) -> Array:
        """Copy a column's previous values, in place, into the rows that the first layer keeps."""
        if self.previous is None:
            return values
        lead = self.layers[0]
        is_whole = lead.first_step == lead.slots["valid"].shape[1]
        return keep_earlier(values, self.previous[name][:], is_whole)

    def _status(self) -> Array:
        samples, lead, recipe = self.plan.samples, self.layers[0], self.plan.recipe
        if lead.name == TENSORS:
            covered = lead.slots["candidates"].any(axis=1)
        else:
            # A vector layer covers every frame, since shapes are burned onto 0.
            under = samples.by_seq(lead.work.plan.under, False) | ("marked" in lead.slots)
            covered = (self.frames.system >= 0) & (under | lead.has_data)
        status = status_of(lead.valid_fraction(recipe.size), lead.has_data)
        status[~covered] = Status.UNCOVERED
        if lead.name != TENSORS:
            for layer in self.layers[1:]:
                if "marked" not in layer.slots:  # which only vector layers have
                    status[~covered & layer.has_data] = Status.PARTIAL
        if samples.dates is not None:
            status[samples.seq[np.isnat(samples.dates)]] = Status.NO_DATE
        status[samples.seq[np.isnan(samples.x)]] = Status.NO_COORDINATES
        status[~samples.by_seq(np.ones(len(samples.seq), bool), False)] = Status.UNUSED
        if series := lead.work.selection.series:
            status[series.cloudy & (lead.work.selection.scene < 0) & ~lead.has_data] = Status.CLOUDY
        if self.previous is not None:
            # A row that gains no pixels from its new steps keeps the reason for having none.
            old = self.previous["status"][:]
            explained = (
                np.isin(old, (Status.CLOUDY, Status.READ_ERROR)) & ~lead.has_data[: len(old)]
            )
            keep_earlier(status, old, explained & (lead.first_step[: len(old)] > 0))
        self._kept("status", status)
        for layer in self.layers:
            # In a time series, a failed scene is not an error for a row that has other scenes.
            excused = layer.has_data & layer.work.layer.timed
            status[layer.work.unread_rows() & ~excused] = Status.READ_ERROR
        return status

    def _scene_columns(self, scenes: SceneList) -> dict[str, Array]:
        lead, pixels = self.layers[0], self.plan.recipe.size**2
        selection, cloud = lead.work.selection, lead.slots["cloud"]
        # A step without a scene or a mask is not known to be clear, so it does not count.
        with np.errstate(invalid="ignore"):
            fraction = cloud.clip(min=0).sum(axis=1) / (pixels * (cloud >= 0).sum(axis=1))
        scene, choice = scenes.of_new[selection.scene], selection.reason.copy()
        if self.previous is not None:
            # A row that gains steps keeps the scene that gave it its frame.
            old = scenes.of_old[self.previous["scene"][:]]
            is_kept = (lead.first_step[: len(old)] > 0) & (old >= 0)
            keep_earlier(scene, old, is_kept)
            keep_earlier(choice, self.previous["choice"][:], is_kept)
        candidates = lead.slots["candidates"].sum(axis=1).clip(max=2**16 - 1)
        return {
            "cloud_fraction": self._kept("cloud_fraction", fraction.astype(np.float32)),
            "scene": scene,
            "choice": choice,
            "candidates": candidates.astype(np.uint16),
        }

    def _acquired(self) -> Array:
        """Return the time of each slot's best scene, in the first layer that has time."""
        layer = next((each for each in self.layers if each.work.layer.timed), self.layers[0])
        work = layer.work
        times = np.array([seconds(scene.acquired) for scene in work.plan.scenes], "M8[s]")
        acquired = np.full(layer.slots["valid"].shape, "NaT", "M8[s]")
        best = work.selection.picks[work.best()]
        acquired[best.seq, best.step] = times[best.scene]
        if self.previous is not None and layer.first_step.any():
            old = np.asarray(self.previous.column("acquired"))
            keep_earlier(acquired, old.reshape(len(old), -1), layer.first_step)
        return acquired if self.plan.recipe.output(work.layer).steps else acquired[:, 0]

    def _picks(self, scenes: SceneList) -> pa.Table | None:
        old = None if self.previous is None else self.previous.picks()
        tables, recorded = [], [] if old is None else old["layer"].unique().to_pylist()
        for layer in self.layers:
            source = layer.work.plan.source
            is_series = source.is_series if source else layer.name in recorded
            if not (layer.work.layer.timed or is_series):
                continue
            names, renamed = [scene.id for scene in layer.work.plan.scenes], {}
            if layer.name == TENSORS:
                names = [scenes.records[n].id for n in scenes.of_new[:-1]]
                renamed = scenes.renamed()
            tables.append(picks_table(layer.work, names, old, renamed, layer.first_step))
        return pa.concat_tables(tables) if tables else None

    def _uses(self, scenes: SceneList, picks: pa.Table | None, scene_column: Ints) -> Ints:
        """Return a scene's position in the list for each slot that it gives pixels to."""
        if picks is None or not self.layers[0].work.layer.timed:
            return scene_column
        names, used = picks["scene"].chunk(0), picks["used"].chunk(0).to_numpy(False)
        numbers = {record.id: number for number, record in enumerate(scenes.records)}
        table = np.array([numbers[name] for name in names.dictionary.to_pylist()], np.int32)
        return table[names.indices.to_numpy()[used]]

    def _attributes(self, status: Array) -> dict[str, Any]:
        plan, samples, old = self.plan, self.plan.samples, self._extended
        sources = [layer.source for layer in plan.layers if layer.source]
        layers = {s.layer.name: {"source": s.name, "files": len(s.files)} for s in sources}
        for source in (source for source in sources if any(source.layer.unit_names)):
            layers[source.layer.name]["units"] = list(source.layer.unit_names)
        classes = {s.layer.name: ["", *s.classes] for s in sources if s.classes}
        origins = {layer.name: layer.origins for layer in plan.recipe.layers if layer.origins}
        colours = {layer.name: layer.colours for layer in plan.recipe.layers if layer.colours}
        transformations, area = list(plan.transformations), plan.area
        if old is not None:
            earlier = old.manifest.points.transformations
            transformations = earlier + [each for each in transformations if each not in earlier]
            layers, classes = layers | old.manifest.layers, old.manifest.classes | classes
            colours |= old.manifest.colours
            origins, area = origins | old.manifest.origins, old.manifest.area
        cover = {layer.name: self._cover(layer, has_pixels(status)) for layer in self.layers}
        optional = {
            "crs": self.frames.systems if "frame_crs" in self.frames.columns else [],
            "area": area,
            "layers": layers,
            "classes": classes,
            "colours": colours,
            "origins": origins,
            "cover": {name: counts for name, counts in cover.items() if counts},
            "appended": self.appended,
        }
        points = {"x": samples.x_name, "y": samples.y_name, "crs": samples.crs}
        return {"points": points | {"transformations": transformations}} | {
            name: value for name, value in optional.items() if value
        }

    def _cover(self, layer: CutLayer, usable: Bools) -> dict[str, int]:
        """Count how many usable rows a layer fills wholly, partly or not at all."""
        counts, recipe = {}, self.plan.recipe
        if layer.name != TENSORS:
            status = status_of(layer.valid_fraction(recipe.size), layer.has_data)[usable]
            kinds = {"whole": Status.OK, "partial": Status.PARTIAL, "none": Status.NO_DATA}
            counts = {kind: int((status == code).sum()) for kind, code in kinds.items()}
        if recipe.output(layer.work.layer).steps:
            valid = layer.slots["valid"][usable]
            counts |= {"steps": valid.size, "empty_steps": int((valid < 0).sum())}
        if "marked" in layer.slots:
            counts["marked"] = int(layer.slots["marked"][usable].sum())
            seq = layer.index.picks.seq
            if len(oversized := seq[(layer.index.from_parts("over", 0) > 0) & usable[seq]]):
                log.warning(
                    "%s %s beyond the chip, the first being SEQ %d. A larger --size would hold "
                    "more.",
                    counted(len(oversized), "shape"),
                    "reaches" if len(oversized) == 1 else "reach",
                    oversized[0],
                )
        return counts

    def _run_record(self, status: Array) -> dict[str, Any]:
        stamps, files, old = {}, {}, self._extended
        for layer in self.layers:
            if source := layer.work.plan.source:
                stamps[layer.name] = fingerprint(layer.stamps)
                files[layer.name] = list(source.files)
        complete, version = not any(layer.work.errors for layer in self.layers), CUT_VERSION
        may_be_dark = any(scene.zero_may_be_dark for scene in self.plan.lead.scenes)
        if old is not None:
            may_be_dark |= old.run.get("zero_may_be_dark", True)
            stamps |= old.run.get("layer_stamps", {})
            for name, earlier in old.run.get("layer_files", {}).items():
                files[name] = sorted({*earlier, *files.get(name, ())})
            complete, version = complete and read_every_file(old), old.run.get("cut_version", 0)
        return {
            "cut_version": version,
            "layer_stamps": stamps,
            "layer_files": files,
            "lines": _lines_without_chips(self.plan.samples, status),
            "complete": complete,
            "zero_may_be_dark": may_be_dark,
        }


def _time(plan: Plan) -> Array | None:
    steps = plan.recipe.steps
    if not any(field.steps for field in plan.recipe.outputs):
        return None
    is_relative = steps.by_row or steps.numbered
    return steps.starts if is_relative else steps.starts.astype("M8[D]").astype("M8[s]")


def _lines_without_chips(samples: Samples, status: Array) -> dict[str, str]:
    """Name the first few table lines that have no chip, for each reason."""
    named, by_line = {}, status[samples.seq]
    for code in (Status.NO_COORDINATES, Status.NO_DATE, Status.UNCOVERED):
        if len(lines := samples.lines[by_line == code]):
            word = samples.line_word if len(lines) == 1 else f"{samples.line_word}s"
            more = ", …" if len(lines) > _LINES_SHOWN else ""
            named[code.name.lower()] = f"{word} {', '.join(map(str, lines[:_LINES_SHOWN]))}{more}"
    return named
