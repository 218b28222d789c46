"""Where each row's chip waits for the merge."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from chipmill.chips.merge.shards import ShardJob
from chipmill.chips.parts import Part
from chipmill.errors import WorkError
from chipmill.model.arrays import Floats, Ints
from chipmill.model.recipe import Recipe
from chipmill.model.records import SceneRecord
from chipmill.store.reading import Store
from chipmill.store.staging import Staging


@dataclass(frozen=True, slots=True, kw_only=True)
class Routes:
    """Its arrays are by SEQ. Each part is looked into once, however many shards draw on it."""

    recipe: Recipe
    scene: Ints  # -1 where there is nothing to merge
    slot: Ints
    cloud_fraction: Floats
    parts: Mapping[int, tuple[Part, SceneRecord]]
    earlier: Store | None

    @classmethod
    def find(
        cls,
        recipe: Recipe,
        scene: Ints,
        parts: Mapping[int, Part],
        records: Mapping[int, SceneRecord],
        earlier: Store | None,
    ) -> Routes:
        """Rows of a scene that has no part are taken from `earlier`."""
        slot, cloud = np.full(len(scene), -1, np.int32), np.full(len(scene), np.nan, np.float32)
        for number, part in parts.items():
            seq = part["seq"][:]
            # A reused part may hold chips that now come from another scene, or of other rows.
            ours = np.flatnonzero((seq < len(scene)) & (scene.take(seq, mode="clip") == number))
            slot[seq[ours]] = ours
            if "cloud" in part:
                cloud[seq[ours]] = part["cloud"][:][ours] / recipe.size**2
        partless = np.flatnonzero((scene >= 0) & (slot < 0))
        lost = partless[np.isin(scene[partless], list(parts))] if earlier else partless
        if len(lost):
            raise WorkError(
                f"SEQ {lost[0]} is missing from its scene's part. The parts are damaged: delete "
                "the cache or the .partial folder, and run again."
            )
        if earlier:
            cloud[partless] = earlier["cloud_fraction"][partless]
        # A task has no use for the histograms, and thousands of them would weigh it down.
        both = {n: (part, replace(records[n], histogram=None)) for n, part in parts.items()}
        return cls(
            recipe=recipe, scene=scene, slot=slot, cloud_fraction=cloud, parts=both, earlier=earlier
        )

    def job(self, staging: Staging, shard: int) -> ShardJob:
        span = staging.schema.shard_range(shard)
        scene, slot = self.scene[span.start : span.stop], self.slot[span.start : span.stop]
        return ShardJob(
            staging=staging,
            shard=shard,
            recipe=self.recipe,
            scene=scene,
            slot=slot,
            parts={number: self.parts[number] for number in np.unique(scene[slot >= 0]).tolist()},
            earlier=self.earlier if ((scene >= 0) & (slot < 0)).any() else None,
        )
