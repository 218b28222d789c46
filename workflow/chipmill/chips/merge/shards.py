"""Parts become shards of the final array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from chipmill.chips.cut.overlaps import BINS
from chipmill.chips.merge import scaling
from chipmill.chips.parts import Part
from chipmill.model.arrays import Ints
from chipmill.model.arrow import from_numpy
from chipmill.model.codes import is_narrow
from chipmill.model.recipe import Recipe
from chipmill.model.records import SceneRecord
from chipmill.runtime.threads import in_threads
from chipmill.runtime.worker import Monitor
from chipmill.store.reading import Store
from chipmill.store.staging import Staging
from chipmill.store.status import status_of

_STEP_BYTES = 2**22
_TASK_BYTES = 2**28


@dataclass(frozen=True, slots=True, kw_only=True)
class ShardJob:
    """Its arrays have an entry for each of the shard's rows."""

    staging: Staging
    shard: int
    recipe: Recipe
    scene: Ints  # -1 for none
    slot: Ints  # in that scene's part
    parts: Mapping[int, tuple[Part, SceneRecord]]
    earlier: Store | None  # the last output, whose rows still hold for any scene without a part


def shards_at_once(shard_bytes: int) -> int:
    """Writing a shard is mostly waiting, so small ones go side by side in one task."""
    return 1 << max(0, (_TASK_BYTES // shard_bytes).bit_length() - 1)


def merge_shards(jobs: Sequence[ShardJob]) -> dict[str, float]:
    """Write shards, noting each row's status and valid fraction. Return the time it took."""
    monitor = Monitor()
    list(in_threads(lambda job: _merge(job, monitor), jobs))
    return dict(monitor.seconds)


def _merge(job: ShardJob, monitor: Monitor) -> None:
    shard, order = _Shard(job), np.lexsort((job.slot, job.scene))
    with monitor.stage("scale"):
        for places in np.split(order, np.flatnonzero(np.diff(job.scene[order])) + 1):
            number = int(job.scene[places[0]])
            if number in job.parts:
                shard.scale(places, *job.parts[number])
            elif number >= 0 and job.earlier:
                shard.copy(places, job.earlier)
    with monitor.stage("write"), job.staging.writer(job.shard) as writer:
        writer.extend(job.recipe.layer.name, shard.tensors)
        writer.commit(
            {"status": from_numpy(shard.status), "valid_fraction": from_numpy(shard.valid)}
        )


class _Shard:
    def __init__(self, job: ShardJob) -> None:
        self._job, count, output = job, len(job.scene), job.recipe.output
        self.tensors = np.zeros((count, *output.fixed_shape), output.dtype)
        self.status, self.valid = np.zeros(count, np.uint8), np.zeros(count, np.float32)
        self._whole, self._some = np.zeros(count, np.int32), np.zeros(count, bool)

    def scale(self, places: Ints, part: Part, record: SceneRecord) -> None:
        recipe, slots, chips = self._job.recipe, self._job.slot[places], part["chips"]
        raw, layer = chips.shard(0), recipe.layer
        step = max(1, _STEP_BYTES // recipe.raw_chip_bytes(record.dtype))
        # Of thousands of scenes each has a few chips here, for which a table is too dear.
        tabled = is_narrow(record.dtype) and len(slots) * recipe.size**2 >= BINS
        if tabled:
            # As plain bits, since numba has no float16 on the CPU.
            out = self.tensors.view(f"u{self.tensors.itemsize}")
            table = scaling.stored(layer, record, np.arange(BINS)[None]).view(out.dtype)

        def convert(start: int) -> None:
            these, to = slots[start : start + step], places[start : start + step]
            if tabled:
                scaling.scale(raw, these, table, to, out, self._whole, self._some)
            else:
                some = raw[:, these]
                values = scaling.stored(layer, record, some.reshape(len(some), -1))
                self.tensors[to] = np.moveaxis(values.reshape(some.shape), 0, -1)
                self._whole[to] = some.all(axis=0).sum(axis=(1, 2))
                self._some[to] = some.any(axis=(0, 2, 3))
            chips.release()

        list(in_threads(convert, range(0, len(slots), step)))
        self.valid[places] = self._whole[places] / recipe.size**2
        self.status[places] = status_of(self.valid[places], self._some[places])

    def copy(self, places: Ints, store: Store) -> None:
        job = self._job
        rows = places + job.staging.schema.shard_range(job.shard).start
        tensors = store[job.recipe.layer.name]
        step = max(1, _STEP_BYTES // job.recipe.output.row_bytes)
        for start in range(0, len(places), step):
            self.tensors[places[start : start + step]] = tensors[rows[start : start + step]]
            tensors.release()
        self.status[places] = store["status"][rows]
        self.valid[places] = store["valid_fraction"][rows]
