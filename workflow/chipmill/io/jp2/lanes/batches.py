"""Decoding code blocks into wavelet coefficients, in batches of one block for each SIMD lane.

Array accesses here are unchecked. They are safe because `covers` limits a block's sides, planes and
length, and the packet parser keeps its bytes inside the data. Each buffer is sized for the given
blocks, and a lane's position in the stream stops at its block's end, whatever the bytes are.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from chipmill.io.jp2.lanes import passes
from chipmill.io.jp2.lanes.compiling import helper, inline, kernel
from chipmill.io.jp2.lanes.memory import EDGE, align_stack, store_transposed
from chipmill.io.jp2.lanes.mq import Coder, start_coder
from chipmill.io.jp2.lanes.passes import (
    AREA,
    MAGNITUDE,
    NEGATIVE,
    NEIGHBOURS,
    SIDE,
    SIGN,
    STAMP,
    place,
)
from chipmill.io.jp2.lanes.simd import LANES, Lanes, as_bytes, as_ints, vectors, where
from chipmill.io.jp2.lanes.stuffing import PADDING, unstuff
from chipmill.io.jp2.workspace import Workspace
from chipmill.model.arrays import Array, Ints

_MOST_PLANES = 24
_MOST_BYTES = 1 << 16

# The rows of `lanes` that describe a batch. `_unload` later reuses the array for coefficients.
_POSITION, _END, _HEIGHT, _WIDTH, _PLANES, _ORIENTATION = range(6)


@kernel
def covers(blocks: Array) -> bool:
    """Tell whether every block has all its passes, and fits a lane."""
    for block in blocks:
        if block.passes != 3 * block.planes - 2 or block.planes > _MOST_PLANES:
            return False
        if block.height > SIDE or block.width > SIDE or block.length > _MOST_BYTES:
            return False
    return True


def decode_blocks(data: Array, blocks: Array, space: Workspace) -> Array:
    """Return the coefficients of blocks that `covers` accepts, and set their `target` and `stride`.

    `data` must extend for `PADDING` bytes after the last block.
    """
    # A batch takes every step that any of its lanes needs, so similar blocks are batched together.
    side = np.maximum(blocks["height"], blocks["width"]).astype(np.int64)
    order = np.argsort(-(side << 32 | blocks["planes"].astype(np.int64) << 24 | blocks["length"]))
    coefficients = space.array("coefficients", (_assign_targets(blocks, order),), np.int32)
    longest = int(blocks["length"].max(initial=0))
    stream = space.array("stream", (LANES * (longest + 2 * PADDING),), np.uint8)
    samples = space.array("samples", (MAGNITUDE + _MOST_PLANES // 8 * AREA, LANES), np.int8)
    lanes = space.array("lanes", (EDGE, LANES), np.int32)
    _decode_batches(data, blocks, order, coefficients, stream, samples, lanes)
    return coefficients


@kernel
def _assign_targets(blocks: Array, order: Ints) -> int:
    """Lay each batch's coefficients out as (lane, y, x), and return how many there are in all."""
    total = 0
    for first in range(0, len(order), LANES):
        batch = order[first : first + LANES]
        height, width, _ = _largest_dimensions(blocks, batch)
        width = -(-width // EDGE) * EDGE
        for lane in range(len(batch)):
            block = blocks[batch[lane]]
            block.target, block.stride = total + lane * _lane_stride(height, width), width
        total += LANES * _lane_stride(height, width)
    return total


@inline
def _lane_stride(height: int, width: int) -> int:
    """Lanes are written together, so a stride that is a power of two causes cache conflicts."""
    return height * width + (16 if height * width >= 256 else 0)


@inline
def _largest_dimensions(blocks: Array, batch: Ints) -> tuple[int, int, int]:
    height = width = planes = 0
    for index in batch:
        block = blocks[index]
        height, width = max(height, block.height), max(width, block.width)
        planes = max(planes, block.planes)
    return height, width, planes


@kernel
def _decode_batches(
    data: Array,
    blocks: Array,
    order: Ints,
    coefficients: Array,
    stream: Array,
    samples: Array,
    lanes: Array,
) -> None:
    for first in range(0, len(order), LANES):
        batch = order[first : first + LANES]
        height, width, planes = _largest_dimensions(blocks, batch)
        _load(data, blocks, batch, stream, lanes)
        _reset(vectors(samples), vectors(lanes), height, width, planes)
        _run(stream, vectors(samples), vectors(lanes), height, width, planes)
        _unload(vectors(samples), lanes, coefficients, blocks[batch[0]], height, planes)


@helper
def _load(data: Array, blocks: Array, batch: Ints, stream: Array, lanes: Array) -> None:
    """Give each block a lane. A lane without one has no samples, and so decodes nothing."""
    for field in range(_ORIENTATION + 1):
        vectors(lanes)[field] = 0
    at = 0
    for lane in range(len(batch)):
        block = blocks[batch[lane]]
        end = unstuff(data, block.start, block.start + block.length, stream, at)
        lanes[_POSITION, lane], lanes[_END, lane] = 8 * at, 8 * end
        lanes[_HEIGHT, lane], lanes[_WIDTH, lane] = block.height, block.width
        lanes[_PLANES, lane], lanes[_ORIENTATION, lane] = block.planes, block.orientation
        at = end + 4


@helper
def _reset(samples: Any, fields: Any, height: int, width: int, planes: int) -> None:
    heights, widths = as_bytes(fields[_HEIGHT]), as_bytes(fields[_WIDTH])
    own_planes = as_bytes(fields[_PLANES])
    for y in range((height + 3) // 4 * 4):
        for x in range(width):
            samples[STAMP + place(y, x)] = where((heights > y) & (widths > x), own_planes, 0)
    for array in range(NEIGHBOURS, MAGNITUDE + (planes + 7) // 8 * AREA, AREA):
        for y in range(-4, height + 4, 4):
            for at in range(place(y, -1), place(y, width + 1)):
                samples[array + at] = 0


@helper
def _run(stream: Array, samples: Any, fields: Any, height: int, width: int, planes: int) -> None:
    align_stack()
    coder = Coder()
    start_coder(coder, stream, fields[_POSITION], fields[_END])
    passes.decode(coder, samples, as_bytes(fields[_ORIENTATION]), height, width, planes)


@helper
def _unload(samples: Any, lanes: Array, out: Array, first: Any, height: int, planes: int) -> None:
    """Write the coefficients to their targets. Values past a block's edge are meaningless."""
    target, width = first.target, first.stride
    step = _lane_stride(height, width)
    for y in range(height):
        for x in range(0, width, EDGE):
            for n in range(EDGE):
                vectors(lanes)[n] = _coefficient(samples, place(y, x + n), planes)
            for lane in range(0, LANES, EDGE):
                at = target + lane * step + y * width + x
                store_transposed(lanes, lane, LANES, out, at, step)


@inline
def _coefficient(samples: Any, at: int, planes: int) -> Lanes:
    stamp = samples[STAMP + at]
    value = as_ints(stamp < 0) << (as_ints(stamp ^ -1) & 31)  # the highest bit
    for byte in range((planes + 7) // 8):
        value |= (as_ints(samples[MAGNITUDE + byte * AREA + at]) & 255) << (8 * byte)
    return where(samples[SIGN + at] == NEGATIVE, 0 - value, value)
