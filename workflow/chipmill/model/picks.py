"""Which scene fills what: a run's plan, its provenance, and what a rerun compares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from chipmill.model.arrays import Array, Ints


@dataclass(frozen=True, slots=True, kw_only=True)
class Picks:
    """A table with a line for each chip to cut, in order of scene.

    It says that, of the scenes for row `seq` in one time `step` of a `layer`, `scene` is the one of
    this `rank`. Scenes go by their place in the plan.
    """

    seq: Ints
    layer: Ints
    step: Ints
    rank: Ints
    scene: Ints
    reason: Ints  # the `Choice` that put it ahead of the next

    @classmethod
    def firsts(cls, seqs: Sequence[Ints], reasons: Sequence[Ints]) -> Picks:
        """Take, for each scene, the rows whose first choice it is, in one layer without steps."""
        seq = np.concatenate(seqs)
        scene = np.repeat(np.arange(len(seqs), dtype=np.int32), [len(some) for some in seqs])
        zeros = np.broadcast_to(np.uint16(0), len(seq))
        reason = np.concatenate(reasons)
        return cls(seq=seq, layer=zeros, step=zeros, rank=zeros, scene=scene, reason=reason)

    def by_scene(self) -> Iterator[tuple[int, Ints]]:
        """Yield each scene that is picked, with its rows."""
        edges = np.flatnonzero(np.diff(self.scene, prepend=-1, append=-1)).tolist()
        for start, stop in pairwise(edges):
            yield int(self.scene[start]), self.seq[start:stop]

    def of_rows(self, column: Array, rows: int, unpicked: int) -> Array:
        """Return, for each of a store's rows, its first pick's value in a column."""
        values = np.full(rows, unpicked, column.dtype)
        first = (self.layer | self.step | self.rank) == 0
        values[self.seq[first]] = column[first]
        return values
