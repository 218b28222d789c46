"""The inverse reversible 5/3 wavelet and the level shift (ITU-T T.800, annexes F and G).

The transform is inverted one patch of pixels at a time. At each level, the patch and a margin are
treated as if they were a whole tile, which gives wrong values only in the margin.
"""

from __future__ import annotations

import numpy as np
from numba import int32

from chipmill.io.jp2.geometry import Extent, reduced, subband
from chipmill.io.jp2.lanes.compiling import helper, inline, kernel
from chipmill.io.jp2.tiles import Tile
from chipmill.io.jp2.workspace import Workspace
from chipmill.model.arrays import Array, Bools
from chipmill.model.grid import CELL

_MARGIN = 2
_STRIP = 4  # the greatest height of a patch in cells, so that it stays in the CPU's cache
_GAP = 3  # a gap of this many unwanted cells costs less than starting another patch


def synthesise(tile: Tile, blocks: Array, coefficients: Array, space: Workspace) -> Array:
    """Turn a tile's decoded blocks into its wanted pixels, as uint16."""
    (top, bottom), (left, right), levels = tile.rows, tile.cols, tile.header.levels
    pixels = np.empty((bottom - top, right - left), np.uint16)
    width = right - left + 2
    planes = space.array("planes", (3, _STRIP * CELL + 2 * _MARGIN, width), np.int32)
    line = space.array("line", (width,), np.int32)
    windows = space.array("windows", (levels + 2, 4), np.int64)
    # Blocks come coarsest first, starting with the low-pass subband.
    depths = (blocks["orientation"] == 0) + blocks["level"]
    ends = np.searchsorted(-depths, -np.arange(levels + 3), side="right")
    corner, bits = (top, left), tile.header.bits
    _patches(blocks, ends, coefficients, tile.wanted, corner, bits, windows, planes, line, pixels)
    return pixels


@kernel
def _patches(
    blocks: Array,
    ends: Array,
    coefficients: Array,
    wanted: Bools,
    corner: tuple[int, int],
    bits: int,
    windows: Array,
    planes: Array,
    line: Array,
    pixels: Array,
) -> None:
    """Fill `pixels` patch by patch. `blocks[ends[n + 1] : ends[n]]` are level n's details."""
    levels, shift, most = len(ends) - 3, int32(1 << (bits - 1)), int32((1 << bits) - 1)
    rows, cols = (corner[0], corner[0] + len(pixels)), (corner[1], corner[1] + pixels.shape[1])
    lowest = blocks[: ends[levels + 1]]
    if len(lowest) == len(blocks) and _is_flat(lowest, coefficients):  # as in a nodata tile
        value = coefficients[blocks[0].target] if len(blocks) else 0
        if not value or _area(lowest) == _size(rows, levels) * _size(cols, levels):
            pixels[:] = min(max(int32(value + shift), 0), most)
            return
    for strip in range(0, len(wanted), _STRIP):
        right = 0
        while right < wanted.shape[1]:
            top, bottom, left, right = _next_patch(wanted, strip, right)
            if top >= bottom:
                break
            y = rows[0] + top * CELL, min(rows[0] + bottom * CELL, rows[1])
            x = cols[0] + left * CELL, min(cols[0] + right * CELL, cols[1])
            _fit_windows(y, x, rows, cols, windows)
            _paste(lowest, coefficients, windows[levels], 0, planes[levels & 1])
            for level in range(levels - 1, -1, -1):
                details = blocks[ends[level + 2] : ends[level + 1]]
                _paste(details, coefficients, windows[level], 1, planes[2])
                _synthesise_level(windows, level, planes, line)
            for row in range(y[0], y[1]):
                source = planes[0, row - windows[0, 0]][x[0] - windows[0, 2] :]
                target = pixels[row - rows[0]][x[0] - cols[0] :]
                for n in range(x[1] - x[0]):
                    target[n] = min(max(int32(source[n] + shift), int32(0)), most)


@inline
def _size(extent: Extent, levels: int) -> int:
    start, stop = reduced(extent, levels)
    return stop - start


@inline
def _area(blocks: Array) -> int:
    area = 0
    for block in blocks:
        area += block.height * block.width
    return area


@helper
def _is_flat(blocks: Array, coefficients: Array) -> bool:
    for block in blocks:
        first = coefficients[blocks[0].target]
        for y in range(block.height):
            for x in range(block.width):
                if coefficients[block.target + y * block.stride + x] != first:
                    return False
    return True


@helper
def _next_patch(wanted: Bools, strip: int, start: int) -> tuple[int, int, int, int]:
    """Return the bounds of a strip's next run of wanted cells. They are empty if there is none."""
    top, bottom, left, right = len(wanted), 0, wanted.shape[1], wanted.shape[1]
    for col in range(start, wanted.shape[1]):
        if col > right + _GAP:
            break
        for row in range(strip, min(strip + _STRIP, len(wanted))):
            if wanted[row, col]:
                top, bottom = min(top, row), max(bottom, row + 1)
                left, right = min(left, col), col + 1
    return top, bottom, left, right


@helper
def _fit_windows(y: Extent, x: Extent, rows: Extent, cols: Extent, windows: Array) -> None:
    """Find, for each level, the samples that a patch needs and their margin."""
    for level in range(len(windows) - 1):
        down, across = reduced(rows, level), reduced(cols, level)
        y = max(y[0] - _MARGIN, down[0]), min(y[1] + _MARGIN, down[1])
        x = max(x[0] - _MARGIN, across[0]), min(x[1] + _MARGIN, across[1])
        windows[level, 0], windows[level, 1], windows[level, 2], windows[level, 3] = *y, *x
        y, x = reduced(y, 1), reduced(x, 1)


@helper
def _paste(blocks: Array, coefficients: Array, window: Array, split: int, out: Array) -> None:
    """Lay out a window's coefficients, with the high-pass ones after the low along each axis."""
    rows, cols = (window[0], window[1]), (window[2], window[3])
    for row in range(rows[1] - rows[0]):
        line = out[row]
        for n in range(cols[1] - cols[0]):
            line[n] = 0
    for block in blocks:
        down, across = block.orientation >> 1, block.orientation & 1
        y, x = subband(rows, split, down), subband(cols, split, across)
        left, right = max(x[0], block.left), min(x[1], block.left + block.width)
        if left >= right:
            continue
        to_row, to_col = down * _size(rows, 1) - y[0], across * _size(cols, 1) + left - x[0]
        for row in range(max(y[0], block.top), min(y[1], block.top + block.height)):
            start = block.target + (row - block.top) * block.stride + left - block.left
            source, line = coefficients[start:], out[to_row + row][to_col:]
            for n in range(right - left):
                line[n] = source[n]


@helper
def _synthesise_level(windows: Array, level: int, planes: Array, line: Array) -> None:
    """Rebuild a level's window from the coarser level and the high-pass samples in `planes[2]`."""
    top, left = windows[level, 0], windows[level, 2]
    height, width = windows[level, 1] - top, windows[level, 3] - left
    coarser, details, out = planes[~level & 1], planes[2], planes[level & 1]
    skip_rows = ((top + 1) >> 1) - windows[level + 1, 0]
    skip_cols = ((left + 1) >> 1) - windows[level + 1, 2]
    odd_top, odd_left = top & 1, left & 1
    lows = (width + 1 - odd_left) >> 1
    # Row y - 2 is complete once row y has been read.
    for y in range(height + 2 if width and height else 0):
        high = (y + odd_top) & 1
        if y < height:
            row = details[(y >> 1) + high * ((height + 1 - odd_top) >> 1)]
            low = row[:lows] if high else coarser[skip_rows + (y >> 1)][skip_cols:][:lows]
            _synthesise_row(low, row[lows:width], odd_left, line, out[y][:width])
        if high and height == 1:
            for x in range(width if y == 0 else 0):
                out[0, x] = _half(out[0, x])
        elif high:
            if 1 <= y <= height:
                _update(out[y - 1], out[abs(y - 2)], out[y if y < height else y - 2], width)
            if y >= 2:
                _predict(out[y - 2], out[abs(y - 3)], out[y - 1 if y <= height else y - 3], width)


@inline
def _half(value: int) -> int:
    """Halve a lone high-pass sample, which the encoder doubled. Odd values round as in OpenJPEG."""
    return (value + (value < 0)) >> 1


@inline
def _synthesise_row(low: Array, high: Array, odd: int, even: Array, out: Array) -> None:
    """Interleave one row, which starts with a high-pass sample if `odd`."""
    lows, highs = len(low), len(high)
    if len(out) == 1:
        out[0] = _half(high[0]) if odd else low[0]
        return
    # even[n] and even[n + 1] are the neighbours of high[n].
    inner, centre = even[1:], low[1 - odd :]
    for n in range(highs - 1):
        inner[n] = centre[n] - (int32(high[n] + high[n + 1] + 2) >> 2)
    even[0] = low[0] - ((high[0] + 1) >> 1)
    ends_low = lows + odd > highs
    even[highs] = low[-1] - ((high[-1] + 1) >> 1) if ends_low else even[highs - 1]
    if odd:
        out[0] = high[0] + even[1]
    pairs, even, high = out[odd:], even[odd:], high[odd:]
    for n in range(highs - odd):
        pairs[2 * n] = even[n]
        pairs[2 * n + 1] = high[n] + (int32(even[n] + even[n + 1]) >> 1)
    if ends_low:
        out[-1] = even[highs - odd]


@inline
def _update(row: Array, above: Array, below: Array, width: int) -> None:
    for x in range(width):
        row[x] -= int32(above[x] + below[x] + 2) >> 2


@inline
def _predict(row: Array, above: Array, below: Array, width: int) -> None:
    for x in range(width):
        row[x] += int32(above[x] + below[x]) >> 1
