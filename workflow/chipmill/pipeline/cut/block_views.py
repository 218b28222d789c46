"""The views of a block that both the CPU and the GPU kernels take as arguments.

A block is one decoded rectangle of a band. Index maps relate the block to the other grids, so that
no resampled copy is ever made.
"""

from __future__ import annotations

from dataclasses import dataclass

from chipmill.model.arrays import Array, Ints

BINS = 2**16


@dataclass(frozen=True, slots=True, kw_only=True)
class MaskView:
    """The SCL row and column for each row and column of a block, or -1 outside the SCL."""

    scl: Array  # only the window of the SCL that the block overlaps
    rows: Ints
    cols: Ints


@dataclass(frozen=True, slots=True, kw_only=True)
class ChipView:
    """The chips that touch a block.

    The block fills a rectangle of the scene's grid, whose pixel (i, j) is
    `block[rows[i], cols[j]]`. Chip `slots[k]` starts at (`tops[k]`, `lefts[k]`) of that rectangle,
    and may hang over any side of it.
    """

    rows: Ints
    cols: Ints
    slots: Ints
    tops: Ints
    lefts: Ints

    def some(self, start: int, stop: int) -> ChipView:
        return ChipView(
            rows=self.rows,
            cols=self.cols,
            slots=self.slots[start:stop],
            tops=self.tops[start:stop],
            lefts=self.lefts[start:stop],
        )
