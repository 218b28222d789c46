"""Parts become one shard of the final array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from chipmill.chips.parts import Part
from chipmill.chips.thresholds import lookup_table
from chipmill.errors import WorkError
from chipmill.kernels import cpu
from chipmill.model.arrays import Array, Ints
from chipmill.model.arrow import from_numpy
from chipmill.model.recipe import Recipe
from chipmill.model.schema import Status
from chipmill.runtime.threads import in_threads
from chipmill.runtime.worker import Monitor
from chipmill.store.reading import Store
from chipmill.store.staging import Staging

_STEP_BYTES = 2**22
_TASK_BYTES = 2**28


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """A scene's part, and how to scale it."""

    part: Part
    offsets: tuple[int, ...]
    divisors: tuple[float, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class ShardJob:
    staging: Staging
    shard: int
    recipe: Recipe
    scene: Ints  # for each of the shard's rows; -1 for none
    sources: Mapping[int, Source | Store]  # a store is the earlier output, whose rows still hold


def shards_at_once(shard_bytes: int) -> int:
    """Writing a shard is mostly waiting, so small ones go side by side in one task."""
    return 1 << max(0, (_TASK_BYTES // shard_bytes).bit_length() - 1)


def merge_shards(jobs: Sequence[ShardJob]) -> dict[str, float]:
    """Write shards, noting each row's status and fractions. Return the time it took."""
    monitor = Monitor()
    if len(jobs) == 1:
        _merge(jobs[0], monitor)
    else:
        list(in_threads(lambda job: _merge(job, monitor), jobs))
    return dict(monitor.seconds)


def _merge(job: ShardJob, monitor: Monitor) -> None:
    shard = _Shard(job)
    with monitor.stage("scale"):
        for number, source in job.sources.items():
            if isinstance(source, Store):
                shard.copy(number, source)
            else:
                shard.scale(number, source)
    wrong = np.flatnonzero(shard.arrivals != (job.scene >= 0))
    if len(wrong):
        raise WorkError(
            f"SEQ {shard.span[wrong[0]]} arrived {shard.arrivals[wrong[0]]} times in the merge. "
            "The parts are damaged: delete the cache or the .partial folder, and run again."
        )
    with monitor.stage("write"), job.staging.writer(job.shard) as writer:
        writer.extend("tensors", shard.tensors)
        writer.commit({name: from_numpy(values) for name, values in shard.notes.items()})


class _Shard:
    def __init__(self, job: ShardJob) -> None:
        self._job = job
        self.span = job.staging.schema.shard_range(job.shard)
        count = len(self.span)
        self.tensors = np.zeros((count, *job.recipe.field.fixed_shape), job.recipe.dtype)
        self.arrivals = np.zeros(count, np.int64)
        self.notes: dict[str, Array] = {
            "status": np.zeros(count, np.uint8),
            "valid_fraction": np.zeros(count, np.float32),
            "cloud_fraction": np.full(count, np.nan, np.float32),
        }
        self._whole, self._some = np.zeros(count, np.int32), np.zeros(count, bool)

    def scale(self, number: int, source: Source) -> None:
        recipe, part = self._job.recipe, source.part
        slots, seq = part.slots_between(self.span.start, self.span.stop)
        # A reused part may hold chips that now come from another scene.
        ours = self._job.scene[seq - self.span.start] == number
        slots, places = slots[ours], seq[ours] - self.span.start
        chips = part["chips"]
        # As plain bits, since numba has no float16 on the CPU.
        bits = f"u{self.tensors.itemsize}"
        table = lookup_table(recipe, source.offsets, source.divisors).view(bits)
        raw, out = chips.shard(0), self.tensors.view(bits)
        step = max(1, _STEP_BYTES // recipe.raw_chip_bytes)

        def look_up(start: int) -> None:
            some = slice(start, start + step)
            cpu.scale(raw, slots[some], table, places[some], out, self._whole, self._some)
            chips.release()

        list(in_threads(look_up, range(0, len(slots), step)))
        np.add.at(self.arrivals, places, 1)
        whole, area = self._whole[places], recipe.size**2
        self.notes["status"][places] = np.select(
            [whole == area, self._some[places]], [Status.OK, Status.PARTIAL], Status.NO_DATA
        )
        self.notes["valid_fraction"][places] = whole / area
        if "cloud" in part:
            self.notes["cloud_fraction"][places] = part["cloud"][slots] / area

    def copy(self, number: int, store: Store) -> None:
        places = np.flatnonzero(self._job.scene == number)
        step = max(1, _STEP_BYTES // self._job.recipe.field.row_bytes)
        for start in range(0, len(places), step):
            some = places[start : start + step]
            self.tensors[some] = store["tensors"][some + self.span.start]
            store["tensors"].release()
        for name, values in self.notes.items():
            values[places] = store[name][places + self.span.start]
        self.arrivals[places] += 1
