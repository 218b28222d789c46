"""Finding a tile's code blocks from its packet headers (ITU-T T.800, annex B), for one layer."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from chipmill.io.jp2.geometry import clipped, covering, is_needed
from chipmill.io.jp2.lanes.compiling import helper, inline, kernel
from chipmill.io.jp2.lanes.structs import struct
from chipmill.io.ranges import Damaged
from chipmill.model.arrays import Array, Bools, Ints

# A code block that has data.
BLOCK = np.dtype(
    [
        ("start", np.int64),  # the offset of its bytes in the data
        ("length", np.int64),
        ("target", np.int64),  # the index of its first decoded coefficient
        ("stride", np.int32),
        ("band", np.int32),
        ("number", np.int32),  # its index in the band, row by row
        ("top", np.int32),  # in its subband
        ("left", np.int32),
        ("height", np.int16),
        ("width", np.int16),
        ("passes", np.int16),
        ("planes", np.int16),  # its bit planes, without the leading zero planes
        ("level", np.int8),
        ("orientation", np.int8),
        ("needed", np.bool_),
    ],
    align=True,
)
# NumPy copies records field by field, unless they are viewed as plain bytes.
RAW_BLOCK = np.dtype((np.void, BLOCK.itemsize))

# With one layer, a node is read once in each tag tree, so one byte holds its state in both:
# one of these constants, or the node's number of zero planes.
_UNREAD, _EMPTY, _INCLUDED = -3, -2, -1
_MOST_ZERO_PLANES = 127

# A bit reader. `byte` is the last byte read, and the lowest `left` bits of `buffer` are unread.
_Reader = struct("Reader", at=types.intp, byte=types.intp, buffer=types.intp, left=types.intp)


def find_blocks(
    data: Array, bands: Array, lengths: Ints, corner: tuple[int, int], wanted: Bools
) -> Array:
    """List the blocks that wanted cells depend on. Their bytes always lie inside `data`.

    `lengths` has each packet's length: 0 if `data` omits the packet, and -1 if it is unknown.
    """
    sizes = bands["rows"].astype(np.int64) * bands["cols"] * (lengths[bands["packet"]] != 0)
    largest = int(sizes.max(initial=0))
    trees = np.empty(largest * (largest.bit_length() + 1), np.int8)
    # Each block takes at least one header bit, so a small file cannot force a large allocation.
    blocks = np.empty(min(int(sizes.sum()), 8 * len(data)), BLOCK)
    return blocks[: _read_packets(data, bands, lengths, corner, wanted, trees, blocks)]


@kernel
def _read_packets(
    data: Array,
    bands: Array,
    lengths: Ints,
    corner: tuple[int, int],
    wanted: Bools,
    trees: Array,
    blocks: Array,
) -> int:
    reader, kept, band = _Reader(), 0, 0
    for packet in range(len(lengths)):
        first, band = band, band + (3 if bands[band].orientation else 1)
        if not lengths[packet]:
            continue
        start, count, reader.byte, reader.left = reader.at, kept, 0, 0
        for index in range(first, band if _read_bits(reader, data, 1) else first):
            count += _read_band(reader, data, bands, index, corner, wanted, trees, blocks[count:])
        reader.at += reader.byte == 0xFF
        for index in range(kept, count):
            blocks[index].start = reader.at
            reader.at += blocks[index].length
            if blocks[index].needed:
                blocks[kept], kept = blocks[index], kept + 1
        if 0 < lengths[packet] != reader.at - start:
            raise Damaged("a packet and its index disagree")
    if reader.at != len(data):
        raise Damaged("a tile's packets do not add up to its length")
    return kept


@helper
def _read_band(
    reader: Any,
    data: Array,
    bands: Array,
    index: int,
    corner: tuple[int, int],
    wanted: Bools,
    trees: Array,
    blocks: Array,
) -> int:
    """Read one band's entries in a packet header, and return how many blocks have data."""
    band, depth, count = bands[index], 0, 0
    while max(band.rows, band.cols) > 1 << depth:
        depth += 1
    for node in range((depth + 1) * band.rows * band.cols):
        trees[node] = _UNREAD
    rows, cols = (band.top, band.bottom), (band.left, band.right)
    for row in range(band.rows):
        y = clipped(rows, covering(rows, band.down).start + row, band.down)
        for col in range(band.cols):
            zero_planes = _read_trees(reader, data, trees, row, col, band.rows, band.cols, depth)
            if zero_planes == _EMPTY:
                continue
            passes = _read_passes(reader, data)
            if passes > 3 * (band.planes - zero_planes) - 2:
                raise Damaged("a code block has too many passes")
            length = _read_length(reader, data, passes)
            x = clipped(cols, covering(cols, band.across).start + col, band.across)
            block, count = blocks[count], count + 1
            block.length, block.passes, block.planes = length, passes, band.planes - zero_planes
            block.band, block.number = index, row * band.cols + col
            block.level, block.orientation = band.level, band.orientation
            block.top, block.left, block.height, block.width = y[0], x[0], y[1] - y[0], x[1] - x[0]
            block.needed = is_needed(band, y, x, corner, wanted)
    return count


@inline
def _read_trees(
    reader: Any, data: Array, trees: Array, row: int, col: int, height: int, width: int, depth: int
) -> int:
    """Read the two tag trees, and return a block's number of zero planes, or _EMPTY."""
    for level in range(depth, -1, -1):
        node = _node(row, col, height, width, level)
        if trees[node] == _UNREAD:
            trees[node] = _INCLUDED if _read_bits(reader, data, 1) else _EMPTY
        if trees[node] == _EMPTY:
            return _EMPTY
    zero_planes = 0
    for level in range(depth, -1, -1):
        node = _node(row, col, height, width, level)
        if trees[node] == _INCLUDED:
            trees[node] = min(zero_planes + _read_run(reader, data, 0), _MOST_ZERO_PLANES)
        zero_planes = trees[node]
    return zero_planes


@inline
def _node(row: int, col: int, height: int, width: int, level: int) -> Any:
    """Return the index of a block's ancestor. Each level of the tree has room for all blocks."""
    return np.uintp((level * height + (row >> level)) * width + (col >> level))


@inline
def _read_passes(reader: Any, data: Array) -> int:
    """Read a block's number of coding passes (table B.4)."""
    passes = 1
    for size in (1, 1, 2, 5, 7):
        more = _read_bits(reader, data, size)
        passes += more
        if more < (1 << size) - 1:
            break
    return passes


@inline
def _read_length(reader: Any, data: Array, passes: int) -> int:
    size = 3 + _read_run(reader, data, 1)
    while passes > 1:
        size, passes = size + 1, passes >> 1
    if size > 32:
        raise Damaged("a packet header is garbled")
    return _read_bits(reader, data, size)


@inline
def _read_run(reader: Any, data: Array, bit: int) -> int:
    count = 0
    while _read_bits(reader, data, 1) == bit:
        count += 1
    return count


@inline
def _read_bits(reader: Any, data: Array, count: int) -> int:
    while reader.left < count:
        if reader.at >= len(data):
            raise Damaged("a packet header runs past the end of its tile")
        size = 7 if reader.byte == 0xFF else 8
        reader.byte = data[reader.at]
        reader.buffer = (reader.buffer << size) | (reader.byte & ((1 << size) - 1))
        reader.at, reader.left = reader.at + 1, reader.left + size
    reader.left -= count
    return (reader.buffer >> reader.left) & ((1 << count) - 1)


@kernel
def is_overwritten(data: Array) -> bool:
    """Tell whether packets hold bytes that no encoder writes, which would decode to wrong pixels.

    Such bytes are a marker, or the 1,024 zeros in a row that an unfinished download leaves.
    """
    after, marked = data[1:], False
    for at in range(len(after)):
        marked |= (data[at] == 0xFF) & (after[at] > 0x8F)
    for middle in range(0, len(data), 1024):
        start = stop = middle
        while stop < min(len(data), middle + 1024) and not data[stop]:
            stop += 1
        while start > max(0, stop - 1024) and not data[start - 1]:
            start -= 1
        marked |= stop - start == 1024
    return marked
