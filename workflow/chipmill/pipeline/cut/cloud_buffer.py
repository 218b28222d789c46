"""Buffering the clouds in one block of a mask, which needs the edges of the neighbouring blocks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import numpy as np

from chipmill.model.arrays import Array, Bools
from chipmill.model.bands import SCL_NO_DATA
from chipmill.model.grid import CELL, Grid, Window
from chipmill.model.masks import NEAR_CLOUD, QualityMask

# A pixel that lies exactly at the buffer's distance is within it, despite rounding errors.
_SLACK = 1 + 1e-9

Piece = tuple[Window, Bools | None]  # a block, and the cells of it that must be exact


def pieces_around(
    piece: Piece, mask: QualityMask, grid: Grid, shape: tuple[int, int]
) -> list[Piece]:
    """List the blocks whose cloud can reach a block's wanted cells. The block itself is first."""
    window, wanted = piece
    down, across = _margins(mask)
    rows, cols = np.nonzero(np.ones(window.cells, bool) if wanted is None else wanted)
    tops, lefts = window.row + rows * CELL - down, window.col + cols * CELL - across
    bottoms, rights = tops + CELL + 2 * down, lefts + CELL + 2 * across
    pieces: list[Piece] = []
    for row, col in product(
        _blocks(window.row - down, window.height + 2 * down, shape[0], grid.height),
        _blocks(window.col - across, window.width + 2 * across, shape[1], grid.width),
    ):
        block = grid.block(row, col, shape)
        in_rows = _cells(tops - block.row, bottoms - block.row, block.cells[0])
        in_cols = _cells(lefts - block.col, rights - block.col, block.cells[1])
        cells = in_rows.T @ in_cols > 0
        if block == window:
            pieces.insert(0, (block, cells))
        elif cells.any():
            pieces.append((block, cells))
    return pieces


def widened(windows: Sequence[Window], blocks: Sequence[Array], mask: QualityMask) -> Array:
    """Return the first block's classes, with cloud wherever the cloud of any block reaches."""
    window, classes, (down, across) = windows[0], blocks[0], _margins(mask)
    is_cloud = np.isin(np.arange(256), mask.widened)
    cloud = np.zeros((window.height + 2 * down, window.width + 2 * across), bool)
    for other, block in zip(windows, blocks, strict=True):
        top, left = other.row - window.row + down, other.col - window.col + across
        target = cloud[max(top, 0) : top + other.height, max(left, 0) : left + other.width]
        target[:] = is_cloud[
            block[max(-top, 0) :, max(-left, 0) :][tuple(map(slice, target.shape))]
        ]
    if not cloud.any():
        return classes
    near = _dilated(cloud, mask)[down : down + window.height, across : across + window.width]
    kind = NEAR_CLOUD if NEAR_CLOUD in mask.widened else max(mask.widened)
    return np.where(near & ~is_cloud[classes] & (classes != SCL_NO_DATA), np.uint8(kind), classes)


def _dilated(cloud: Bools, mask: QualityMask) -> Bools:
    """Mark the pixels within the buffer distance of a cloud. The time is the same for any distance.

    The distance to the nearest cloud in a pixel's column gives the buffer's width along that row.
    """
    down, across = (reach * _SLACK for reach in mask.reach)
    spreads = across * np.sqrt(1 - (np.arange(int(down) + 1) / down) ** 2)
    rows = np.arange(len(cloud), dtype=np.int32)[:, None]
    cols, far = np.arange(cloud.shape[1], dtype=np.int32), np.int32(2**30)
    above = rows - np.maximum.accumulate(np.where(cloud, rows, -far))
    below = np.minimum.accumulate(np.where(cloud, rows, far)[::-1])[::-1] - rows
    spread = np.append(spreads, -1).astype(np.int32).take(np.minimum(above, below), mode="clip")
    from_left = np.maximum.accumulate(cols + spread, axis=1) >= cols
    from_right = np.minimum.accumulate((cols - spread)[:, ::-1], axis=1)[:, ::-1] <= cols
    return from_left | from_right


def _margins(mask: QualityMask) -> tuple[int, int]:
    return int(mask.reach[0] * _SLACK), int(mask.reach[1] * _SLACK)


def _blocks(start: int, length: int, side: int, limit: int) -> range:
    return range(max(start, 0) // side, -(-min(start + length, limit) // side))


def _cells(starts: Array, stops: Array, count: int) -> Array:
    """Return a (span, cell) matrix that is 1 where a span of pixels touches a cell."""
    edges = np.arange(count) * CELL
    return ((starts[:, None] < edges + CELL) & (stops[:, None] > edges)).astype(np.float32)
