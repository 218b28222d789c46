"""What a rerun may keep of the whole store that the same job wrote before."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
import pyarrow as pa

from chipmill.chips.columns import user_table
from chipmill.chips.parts import TileJob, scene_key
from chipmill.chips.plan import Plan
from chipmill.errors import InputError, bullets
from chipmill.model.arrays import Array
from chipmill.model.fingerprint import fingerprint
from chipmill.model.recipe import Recipe
from chipmill.model.scene import Scene
from chipmill.model.schema import Split, Status
from chipmill.store.reading import Store

log = logging.getLogger(__name__)

_REMEDY = "Choose another output, or pass --overwrite to replace it."


def scene_stamp(scene: Scene, recipe: Recipe) -> str:
    """Name all of a scene that can change the store."""
    meaning = [(band.offset, band.quantification) for band in scene.bands]
    return fingerprint(scene_key(scene, recipe), meaning, scene.crs, str(scene.acquired))


def scene_stamps(plan: Plan) -> dict[str, str]:
    return {scene.id: scene_stamp(scene, plan.recipe) for scene in plan.scenes}


class Earlier:
    """Refuses, on being made, a rerun that would drop rows or columns that the store has."""

    def __init__(self, store: Store, plan: Plan) -> None:
        self.store, self._plan = store, plan
        self._entries = {entry["id"]: entry for entry in store.attributes["scenes"]}
        self._stamps, self._now = store.run.get("scene_stamps", {}), scene_stamps(plan)
        if changed := _changed_columns(store.table(), user_table(plan)):
            raise InputError(
                f"{store.path} was made from other points: the columns {', '.join(changed)} "
                f"differ. {_REMEDY}"
            )
        if gone := [
            name for name in self._entries if self.has_pixels(name) and name not in self._now
        ]:
            raise InputError(
                f"{store.path} has chips of scenes that are now absent:\n{bullets(gone)}\n"
                + _REMEDY
            )

    def has_pixels(self, scene_id: str) -> bool:
        entry = self._entries.get(scene_id)
        return bool(entry and entry["rows"] and not entry["error"])

    @property
    def is_current(self) -> bool:
        return self._stamps == self._now and not any(e["error"] for e in self._entries.values())

    def entry_for(self, job: TileJob) -> dict[str, Any] | None:
        """Return the scene's entry, if the store's rows are just what the job would give."""
        name, recipe, store = job.scene.id, job.recipe, self.store
        pooled = recipe.needs_histogram and recipe.thresholds == "global"
        if pooled or not self.has_pixels(name) or self._stamps.get(name) != self._now[name]:
            return None
        west, north = job.scene.whole_grid.corners(job.rows, job.cols)
        expected = {"scene": list(self._entries).index(name), "west": west, "north": north}
        if all((store[column][job.seq] == values).all() for column, values in expected.items()):
            return self._entries[name]
        return None

    def split(self, status: Array) -> tuple[Array, dict[str, Any]] | None:
        """Carry the split over, less any rows that no longer have pixels."""
        if self.store.attributes["statistics"]:
            log.warning("The saved statistics are dropped, as rows changed. Run `chipmill stats`.")
        if "split" not in self.store:
            return None
        log.warning(
            "The split is kept, and rows that had no pixels before are in none. Run "
            "`chipmill split` to make it anew."
        )
        codes = np.where(status <= Status.PARTIAL, self.store["split"][:], Split.LEFT_OUT)
        return codes, self.store.attributes["splits"].get(self.store.split_id, {})


def _changed_columns(before: pa.Table, after: pa.Table) -> list[str]:
    names = dict.fromkeys(before.column_names + after.column_names)
    shared = set(before.column_names) & set(after.column_names)
    return [name for name in names if name not in shared or not _same(before[name], after[name])]


def _same(before: pa.ChunkedArray, after: pa.ChunkedArray) -> bool:
    # Arrow holds NaN unequal to itself, and Parquet widens a few types, so text has the last word.
    return before.equals(after) or all(
        str(a) == str(b)
        for start in range(0, len(before), 2**16)
        for a, b in zip(*(c.slice(start, 2**16).to_pylist() for c in (before, after)), strict=True)
    )
