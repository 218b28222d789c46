"""Which blocks of a raster a job needs, and what it needs from each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from chipmill.formats.blocks import CELL, block_shape
from chipmill.kernels import cpu
from chipmill.kernels.shared import ChipView, MaskView
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.grid import Grid, Window
from chipmill.model.scene import Raster


@dataclass(frozen=True, slots=True, kw_only=True)
class Chips:
    """Square windows on a scene's grid. Rows before `first_row` are never read."""

    grid: Grid
    rows: Ints
    cols: Ints
    size: int
    first_row: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Mask:
    """The ground whose SCL value is marked in `classes`, a table of 256."""

    scl: Array
    grid: Grid
    classes: Bools


@dataclass(frozen=True, slots=True, kw_only=True)
class Piece:
    """One block to decode."""

    window: Window
    wanted: Bools  # the cells that must come out right
    mask: MaskView | None  # None if it holds no mask pixel
    chips: ChipView | None  # None if it holds no chip


def class_table(classes: Iterable[int]) -> Bools:
    return np.isin(np.arange(256), list(classes))


def index_maps(grid: Grid, other: Grid) -> tuple[Ints, Ints]:
    """Return the row and column of `other` under each of a grid's, or -1 where there is none."""
    rows, cols = grid.sample(other)
    rows[(rows < 0) | (rows >= other.height)] = -1
    cols[(cols < 0) | (cols >= other.width)] = -1
    return rows, cols


def windows(raster: Raster) -> Iterator[Window]:
    """Yield the raster's blocks, row by row."""
    (height, width), grid = block_shape(raster), raster.grid
    for row in range(0, grid.height, height):
        for col in range(0, grid.width, width):
            yield Window(
                row=row,
                col=col,
                height=min(height, grid.height - row),
                width=min(width, grid.width - col),
            )


def needed_pieces(raster: Raster, chips: Chips | None, mask: Mask | None) -> list[Piece]:
    """List the blocks that hold a pixel of a chip or of the mask."""
    finder = _ChipFinder(chips, raster.grid) if chips else None
    maps = index_maps(raster.grid, mask.grid) if mask else None
    pieces = []
    for window in windows(raster):
        wanted = np.zeros((-(-window.height // CELL), -(-window.width // CELL)), bool)
        under = None
        if mask and maps:
            rows = maps[0][window.row : window.row + window.height]
            cols = maps[1][window.col : window.col + window.width]
            cpu.mark_mask(mask.scl, rows, cols, mask.classes, CELL, wanted)
            under = MaskView(rows=rows, cols=cols) if wanted.any() else None
        view = finder.view(window) if finder else None
        if chips and view:
            cpu.mark_chips(view.rows, view.cols, view.tops, view.lefts, chips.size, CELL, wanted)
        if under or view:
            pieces.append(Piece(window=window, wanted=wanted, mask=under, chips=view))
    return pieces


class _ChipFinder:
    """Finds each block's chips. Blocks must come row by row."""

    def __init__(self, chips: Chips, grid: Grid) -> None:
        self._chips = chips
        self._rows, self._cols = chips.grid.sample(grid)

    def view(self, window: Window) -> ChipView | None:
        chips = self._chips
        top, bottom = np.searchsorted(self._rows, (window.row, window.row + window.height)).tolist()
        left, right = np.searchsorted(self._cols, (window.col, window.col + window.width)).tolist()
        top = max(top, chips.first_row)
        if window.col == 0:
            self._strip = np.flatnonzero((chips.rows < bottom) & (chips.rows > top - chips.size))
            self._strip_cols = chips.cols[self._strip]
        slots = self._strip[(self._strip_cols < right) & (self._strip_cols > left - chips.size)]
        if top >= bottom or left >= right or not len(slots):
            return None
        return ChipView(
            rows=self._rows[top:bottom] - window.row,
            cols=self._cols[left:right] - window.col,
            slots=slots.astype(np.int32),
            tops=chips.rows[slots] - top,
            lefts=chips.cols[slots] - left,
        )
