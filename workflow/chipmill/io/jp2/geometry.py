"""A tile's precincts, and which of them the wanted pixels need (ITU-T T.800, annexes B and F).

The wavelet is separable, so each axis is handled separately. Coordinates refer to the whole image,
because precincts and code blocks are aligned to the image and not to the tile.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from chipmill.io.jp2.header import MainHeader
from chipmill.io.jp2.lanes.compiling import helper, inline, kernel
from chipmill.model.arrays import Array, Bools
from chipmill.model.grid import CELL

Extent = tuple[int, int]  # the first sample along an axis, and the one after the last

# The part of one subband that lies in one precinct. A packet has one such band at the coarsest
# resolution, and three at each other resolution.
BAND = np.dtype(
    [
        ("packet", np.int32),
        ("top", np.int32),
        ("bottom", np.int32),
        ("left", np.int32),
        ("right", np.int32),
        ("rows", np.int32),  # the number of rows of code blocks
        ("cols", np.int32),
        ("level", np.int8),  # the decomposition level
        ("orientation", np.int8),  # 1 is high-pass across, 2 down, and 3 both
        ("down", np.int8),  # a code block's sides, as powers of two
        ("across", np.int8),
        ("planes", np.int8),  # the most bit planes that a code block may have
    ],
    align=True,
)


def count_packets(header: MainHeader, rows: Extent, cols: Extent) -> list[int]:
    """Return how many packets a tile has at each resolution."""
    return [
        _count_precincts(rows, header.levels - n, down)
        * _count_precincts(cols, header.levels - n, across)
        for n, (down, across) in enumerate(header.precincts)
    ]


def _count_precincts(extent: Extent, levels: int, bits: int) -> int:
    start, stop = (-(-edge >> levels) for edge in extent)
    return -(-stop >> bits) - (start >> bits) if stop > start else 0


def list_bands(
    header: MainHeader, rows: Extent, cols: Extent, wanted: Bools
) -> tuple[Array, Bools]:
    """Return a tile's bands in the order of its packets, and which packets are needed."""
    counts = count_packets(header, rows, cols)
    bands, needed = np.empty(3 * sum(counts) - 2 * counts[0], BAND), np.zeros(sum(counts), bool)
    sizes = np.array(header.precincts), header.code_block, np.array(header.planes)
    _fill_bands(rows, cols, *sizes, wanted, bands, needed)
    return bands, needed


@kernel
def _fill_bands(
    rows: Extent,
    cols: Extent,
    precincts: Array,
    code_block: tuple[int, int],
    planes: Array,
    wanted: Bools,
    bands: Array,
    needed: Bools,
) -> None:
    packet = count = 0
    for resolution in range(len(precincts)):
        above, split = len(precincts) - 1 - resolution, min(resolution, 1)
        down, across = precincts[resolution, 0] - split, precincts[resolution, 1] - split
        for row in covering(reduced(rows, above), down + split):
            for col in covering(reduced(cols, above), across + split):
                for orientation in range(split, 1 + 3 * split):
                    y = clipped(subband(reduced(rows, above), split, orientation >> 1), row, down)
                    x = clipped(subband(reduced(cols, above), split, orientation & 1), col, across)
                    band, count = bands[count], count + 1
                    band.packet, band.level, band.orientation = packet, above + split, orientation
                    band.top, band.bottom, band.left, band.right = y[0], y[1], x[0], x[1]
                    band.down, band.across = min(code_block[0], down), min(code_block[1], across)
                    band.rows = len(covering(y, band.down))
                    band.cols = len(covering(x, band.across))
                    band.planes = planes[3 * (resolution - split) + orientation]
                    needed[packet] |= is_needed(band, y, x, (rows[0], cols[0]), wanted)
                packet += 1


@helper
def is_needed(band: Any, y: Extent, x: Extent, corner: tuple[int, int], wanted: Bools) -> bool:
    """Tell whether a wanted cell of the tile at `corner` depends on these samples of a subband."""
    for row in _affected_cells(y, band.level, band.orientation >> 1, corner[0], wanted.shape[0]):
        for col in _affected_cells(x, band.level, band.orientation & 1, corner[1], wanted.shape[1]):
            if wanted[row, col]:
                return True
    return False


@inline
def _affected_cells(extent: Extent, level: int, high: int, origin: int, cells: int) -> range:
    # In the 5/3 wavelet, low-pass sample n touches samples 2n - 1 to 2n + 1 of the next finer
    # level, and high-pass sample n touches two more.
    first, last = ((extent[0] - 1) << level) + 1, ((extent[1] + high) << level) - 1
    stop = min((last - origin) // CELL + 1, cells) if extent[1] > extent[0] else 0
    return range(max((first - origin) // CELL, 0), stop)


@inline
def reduced(extent: Extent, levels: int) -> Extent:
    """Return an extent at a resolution that is `levels` levels coarser."""
    return -(-extent[0] >> levels), -(-extent[1] >> levels)


@inline
def subband(extent: Extent, split: int, high: int) -> Extent:
    """Return an extent in the low- or high-pass subband. `split` is 0 at the coarsest level."""
    return reduced((extent[0] - high, extent[1] - high), split)


@inline
def covering(extent: Extent, bits: int) -> range:
    """Return the indices of the pieces, each of 2 ** bits samples, that overlap an extent."""
    start, stop = extent
    return range(start >> bits, -(-stop >> bits) if stop > start else start >> bits)


@inline
def clipped(extent: Extent, piece: int, bits: int) -> Extent:
    """Return the part of an extent that lies in one piece of 2 ** bits samples."""
    return max(extent[0], piece << bits), min(extent[1], (piece + 1) << bits)
