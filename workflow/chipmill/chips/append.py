"""The rules of `--append`: what the store keeps, and what the new job must share with the old."""

from __future__ import annotations

import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa

from chipmill.chips.previous import require_fields, sample_stamps
from chipmill.chips.tables import changed_columns, first_change, user_table
from chipmill.errors import InputError, bullets
from chipmill.model.fingerprint import fingerprint
from chipmill.model.grid import Grid
from chipmill.model.layer import FOOTPRINT, TENSORS, WIDENING_SPAN
from chipmill.model.projection import projected
from chipmill.model.recipe import STORAGE, Recipe
from chipmill.model.records import SceneRecord
from chipmill.model.samples import Samples
from chipmill.model.schema import Status
from chipmill.pipeline.plan.agreement import mixed_levels
from chipmill.pipeline.plan.layers import Source
from chipmill.pipeline.plan.plans import Kept, Plan
from chipmill.pipeline.region import CUT_VERSION, scene_stamp
from chipmill.progress import counted
from chipmill.store.georef import frames_of
from chipmill.store.reading import Store
from chipmill.store.update import other_settings
from chipmill.store.verify import require_files
from chipmill.text import class_key

log = logging.getLogger(__name__)

_DERIVED = ("center_lon", "center_lat")


def require_appendable(store: Store) -> None:
    if not store.manifest.is_chips:
        raise InputError(
            f"{store.path} was imported, and --append is for stores of chips. To add to it, "
            "import the whole dataset again."
        )
    require_fields(store)
    # The columns and tables are copied under new checksums, so they must be intact.
    not_copied = {
        *store.fields,
        *_DERIVED,
        *(axis for f in store.fields.values() for axis in f.axes),
    }
    names = {name for name in store.checksums if name.partition("/")[0] not in not_copied}
    require_files(store, names, "nothing is added")


def kept_by(store: Store, samples: Samples, stated: Recipe, named: Collection[str]) -> Kept:
    """Check that a job extends the store, and return what is kept. `named` are the job's layers."""
    old = store.manifest.recipe
    if old.stride and sample_stamps(samples) != store.manifest.inputs:
        raise InputError(
            f"{store.path} covers another area than this command gives. You can append layers and "
            "time steps to an --area store, but not rows. Give the same --area as before, or "
            "choose another output."
        )
    is_new = samples.seq >= len(store)
    _check_old_rows(store, samples.only(~is_new), user_table(samples))
    check_settings(store, stated)
    if is_new.any() and np.isnan(samples.x[is_new]).all():
        raise InputError(
            f"{samples.source}: none of the new rows has a position. Check their coordinates."
        )
    steps = old.steps.shared_with(stated.steps) or 0
    lacking = [layer.name for layer in old.layers if layer.name not in (*named, TENSORS, FOOTPRINT)]
    if lacking and (is_new.any() or stated.steps != old.steps):
        what = "rows" if is_new.any() else "steps"
        raise InputError(
            f"The new {what} need the layer {lacking[0]} too. Give the same --layer or --label as "
            "when the store was made."
        )
    taken = {name.casefold() for name in (*store.fields, *(e.name for e in store.path.iterdir()))}
    new_names = set(named) - {layer.name for layer in old.layers}
    if clashes := sorted(name for name in new_names if name.casefold() in taken):
        raise InputError(
            *(
                (f"The layer {n!r}: that name is taken in {store.path}. Choose another name.")
                for n in clashes
            )
        )
    # A later end date adds at least one step to those that are kept. The plan may count more.
    count = max(len(old.steps), steps if stated.steps == old.steps else steps + 1)
    recipe = replace(old, steps=replace(stated.steps, count=count))
    return Kept(recipe=recipe, frames=frames_of(store), steps=steps)


def _check_old_rows(old: Store, kept: Samples, table: pa.Table) -> None:
    prefix = (
        f"--append needs the table that made {old.path}, with any new rows added at its end, but "
    )
    stamps = old.manifest.inputs
    if len(kept.seq) < (old_count := int((old["status"][:] != Status.UNUSED).sum())):
        raise InputError(
            f"{prefix}it has only {len(kept.seq):,} of those {counted(old_count, 'row')}."
        )
    if len(kept.seq) > old_count:
        raise InputError(f"{prefix}it has new rows whose SEQ is under {len(old):,}.")
    before, now = old.table(), table.slice(0, len(old))
    if gone := [name for name in before.column_names if name not in now.column_names]:
        raise InputError(f"{prefix}it lacks the column {gone[0]}.")
    if changed := changed_columns(before, now.select(before.column_names)):
        seq = first_change(before[changed[0]], now[changed[0]])
        was, cell = (each[changed[0]][seq].as_py() for each in (before, now))
        raise InputError(f"{prefix}{changed[0]} of SEQ {seq} was {was!r} and is now {cell!r}.")
    if kept.shapes is not None and FOOTPRINT not in old.fields:
        raise InputError(
            f"{old.path} was made from points alone, so it has no {FOOTPRINT} for the table's "
            "shapes. Give their centres as points, or cut all the rows again into a new store."
        )
    now_stamps = sample_stamps(kept)
    if differing := [key for key in stamps | now_stamps if stamps.get(key) != now_stamps.get(key)]:
        raise InputError(
            f"{prefix}in its old rows the {' and the '.join(differing)} differ. They must be in "
            "their old order too, even with a SEQ column."
        )


def check_settings(store: Store, now: Recipe) -> None:
    """Refuse a setting that differs from the store's. Only the end of a series may be later."""
    old = store.manifest.recipe
    if old.steps.shared_with(now.steps) is not None:
        now = replace(now, steps=old.steps)
    before, after = old.to_json(), now.to_json()
    old_layers = {layer["name"]: layer for layer in before.pop("layers")}
    changes = [
        (layer["name"], fault)
        for layer in after.pop("layers")
        for fault in other_settings(old_layers.get(layer["name"], layer), layer)
    ]
    faults = other_settings(before, after) + [f"in the layer {n}, {fault}" for n, fault in changes]
    remedy = "Give them as before, or choose another output."
    if len(faults) == len(changes) and all(fault.split()[0] in STORAGE for _, fault in changes):
        remedy = (
            "New rows would be stored unlike the old ones. First run the command that made the "
            "store again without --append, with the layer as it is now, and then append."
        )
    if faults:
        raise InputError(
            f"--append needs the settings that made {store.path}, but:\n{bullets(faults)}\n{remedy}"
        )


def check_source(store: Store, source: Source, *, may_gain_files: bool) -> None:
    """Compare the source of a layer that the store already has with what it was."""
    name = source.layer.name
    if bool(source.classes) != (name in store.manifest.classes):
        was, now = ("numbers", "classes") if source.classes else ("class ids", "numbers")
        raise InputError(
            f"The layer {name} holds {was} in the store, but its column is now read as {now}. "
            "First run the command that made the store again without --append, and then append."
        )
    old_units = store.manifest.layers.get(name, {}).get("units", ())
    for was, now in zip(old_units, source.layer.unit_names, strict=False):
        if was and now and was != now:
            raise InputError(
                f"The layer {name} is in {was} in the store, but its files are now in {now}. If "
                f"these are two spellings of one unit, give --layer '{name}.unit={was}'."
            )
    # Stamps from another cut version differ even for the same files.
    if store.run.get("cut_version") == CUT_VERSION and not may_gain_files:
        stamp = fingerprint(list(map(scene_stamp, source.scenes)))
        if store.run.get("layer_stamps", {}).get(name) != stamp:
            log.warning(
                "The files of the layer %s have changed. The old rows keep the pixels that they "
                "have.",
                name,
            )


def check_plan(store: Store, plan: Plan, *, allow_mixed_pixel_sizes: bool) -> None:
    """Check that what is new has the store's settings, pixel size and units."""
    check_settings(store, plan.recipe)
    if plan.lead.scenes and (problems := mixed_levels(plan.lead.scenes, store.manifest.scenes)):
        raise InputError(*problems)
    if not (allow_mixed_pixel_sizes or plan.recipe.resolution or plan.recipe.stride):
        _check_pixels(store, plan)
    if plan.lead.layer.name == TENSORS and plan.lead.layer.scale == "raw":
        _check_units(store, plan)
    if store.run.get("cut_version") != CUT_VERSION:
        _check_earlier_rules(store, plan)
    if plan.lead.layer.timed:
        _warn_of_absent_scenes(store, plan)


def _check_earlier_rules(store: Store, plan: Plan) -> None:
    """Refuse to add to a field whose old rows were cut by a rule that has since changed."""
    for planned in plan.layers:
        name = planned.layer.name
        if name not in store.fields or not plan.pending(planned).any():
            continue
        classes = store.manifest.classes.get(name, ())
        if planned.layer.resampling == "bilinear" and planned.span > WIDENING_SPAN:
            change = "sampled a finer source, which bilinear now averages"
        elif len(set(map(class_key, classes))) < len(classes):
            change = "have several spellings of a class, which now make one class"
        elif planned.source and planned.source.is_series and not planned.layer.timed:
            change = "are a mosaic of several dates, of which the nearest is now taken"
        elif any(map(plan.calendar.moves, planned.scenes, (x.points for x in planned.covers))):
            change = "placed each scene on one day in UTC, not on its solar day or its span"
        else:
            continue
        raise InputError(
            f"An earlier version of chipmill made {store.path}. The old rows of {name} {change}. "
            "First run the command that made the store again without --append, and then append."
        )


def _warn_of_absent_scenes(store: Store, plan: Plan) -> None:
    """Warn if new rows lie on scenes of the store that are gone, which leaves their steps empty."""
    samples, present = plan.samples, {scene.id for scene in plan.lead.scenes}
    new = (samples.seq >= len(store)) & ~np.isnan(samples.x)
    if samples.crs is None or plan.recipe.steps.by_row or not new.any():
        return

    @cache
    def holds_new_rows(crs: str, grid: Grid) -> bool:
        return bool(
            grid.contains(*projected(str(samples.crs), crs, samples.x[new], samples.y[new])).any()
        )

    records = (r for r in store.manifest.scenes if r.gave_pixels and r.scene_id not in present)
    if gone := [r.scene_id for r in records if r.crs and r.grid and holds_new_rows(r.crs, r.grid)]:
        log.warning(
            "The new rows lie on %s of %s that this run does not have, such as %s. The new rows "
            "get no pixels from those scenes.",
            counted(len(gone), "scene"),
            store.path,
            gone[0],
        )


def _check_pixels(store: Store, plan: Plan) -> None:
    """Refuse new rows whose pixel size none of the old rows has."""
    old_widths = np.unique(plan.frames.pixel_width[: len(store)])
    widths = [s.grid.pixel_width for s in plan.lead.scenes if s.grid and not s.unreadable]
    if not plan.frames_follow_scenes:
        widths = np.unique(plan.frames.pixel_width[plan.frames.system >= 0]).tolist()
    if other := [width for width in widths if not np.isclose(width, old_widths, 1e-6, 0).any()]:
        raise InputError(
            f"The pixels of {store.path} are {old_widths[0]:g} wide, and those under its new rows "
            f"{other[0]:g}. Leave those scenes out, or set `allow_mixed_pixel_sizes: true`."
        )


def _check_units(store: Store, plan: Plan) -> None:
    """Check that new raw values have the offset and scale of some scene of the store."""
    records = [record for record in store.manifest.scenes if record.gave_pixels]
    old_units = [(record.offsets, record.quantification) for record in records]
    new = (SceneRecord.of(scene) for scene in plan.lead.scenes if not scene.unreadable)
    other = next((r for r in new if (r.offsets, r.quantification) not in old_units), None)
    if other and plan.recipe.steps != store.manifest.recipe.steps:
        raise InputError(
            f"{other.id} has another offset or scale than the scenes of {store.path}, so their "
            "raw values cannot be mixed in one time series. Cut a new store with --dtype int16."
        )
    if other:
        log.warning(
            "%s has another offset or scale than the scenes of %s, so with --scale raw the same "
            "ground has other values in the new rows.",
            other.id,
            store.path,
        )
