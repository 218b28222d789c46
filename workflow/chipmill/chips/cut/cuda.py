"""The GPU's kernels, which give what those of `kernels.cpu` give.

Blocks are CuPy arrays, or NumPy arrays in numba's simulator. All work goes to the default stream
and each call waits for its own, so an array may be freed as soon as the call returns.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np
from numba import config, cuda

from chipmill.chips.cut.overlaps import ChipView, MaskView
from chipmill.model.arrays import Array, Ints

DeviceArray = Any

SIMULATED = bool(config.ENABLE_CUDASIM)
xp = np if SIMULATED else import_module("cupy")

# Both kernels stride over their work, so any grid will do. A simulated thread is a real one.
_GRID = (2, 3) if SIMULATED else (256, 256)
# All the bins would not fit in shared memory. Each slot goes to the first value that claims it.
_SLOTS = 1024
_FREE = -1


@cuda.jit(device=True, inline="always")
def _add(keys: Ints, sums: Ints, counts: Ints, value: int, amount: int) -> None:
    slot = value & (_SLOTS - 1)
    owner = keys[slot]
    if owner == _FREE:
        owner = cuda.atomic.cas(keys, slot, _FREE, value)
    if owner in (_FREE, value):
        cuda.atomic.add(sums, slot, amount)
    else:
        cuda.atomic.add(counts, value, amount)


@cuda.jit
def count_kernel(
    block: Array, nodata: int, scl: Array, rows: Ints, cols: Ints, in_mask: Array, counts: Ints
) -> None:
    """Neighbouring threads read neighbouring pixels.

    No bin is hot in global memory: a thread sums a run of one value in a register, and a frequent
    value is all but sure to claim a slot, which is added to `counts` once.
    """
    keys = cuda.shared.array(_SLOTS, np.int32)
    sums = cuda.shared.array(_SLOTS, np.int32)
    for slot in range(cuda.threadIdx.x, _SLOTS, cuda.blockDim.x):
        keys[slot], sums[slot] = _FREE, 0
    cuda.syncthreads()
    last = run = 0
    for i in range(cuda.blockIdx.x, block.shape[0], cuda.gridDim.x):
        row = rows[i]
        for j in range(cuda.threadIdx.x, block.shape[1] if row >= 0 else 0, cuda.blockDim.x):
            col = cols[j]
            if col >= 0 and in_mask[scl[row, col]]:
                pixel = np.int32(block[i, j])
                value = 0 if pixel == nodata else pixel
                if run and value != last:
                    _add(keys, sums, counts, last, run)
                    run = 0
                last, run = value, run + 1  # type: ignore[assignment]
    if run:
        _add(keys, sums, counts, last, run)
    cuda.syncthreads()
    for slot in range(cuda.threadIdx.x, _SLOTS, cuda.blockDim.x):
        if sums[slot]:
            cuda.atomic.add(counts, keys[slot], sums[slot])


@cuda.jit
def gather_kernel(
    block: Array,
    nodata: int,
    rows: Ints,
    cols: Ints,
    tops: Ints,
    lefts: Ints,
    size: int,
    out: Array,
) -> None:
    """Neighbouring threads write neighbouring pixels of the flat `out`, and read along a row."""
    for place in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        line = place // size
        chip = line // size
        i, j = tops[chip] + line % size, lefts[chip] + place % size
        pixel = block[rows[i], cols[j]] if 0 <= i < len(rows) and 0 <= j < len(cols) else 0
        out[place] = 0 if np.int32(pixel) == nodata else pixel


def to_host(array: DeviceArray) -> Array:
    return array if SIMULATED else array.get()


def wait() -> None:
    """Return once the GPU is idle, on every library's streams."""
    cuda.synchronize()


def count(
    block: DeviceArray,
    nodata: int,
    view: MaskView,
    in_mask: DeviceArray,
    counts: DeviceArray,
) -> None:
    """Add the block's pixels under the mask to an int64 histogram, with `nodata` as 0."""
    rows, cols = _indexes(view.rows, view.cols)
    count_kernel[_GRID](block, nodata, xp.asarray(view.scl), rows, cols, in_mask, counts)
    wait()


def gather(block: DeviceArray, nodata: int, view: ChipView, size: int) -> Array:
    """Return the view's chips on the host, with 0 for `nodata` and for what is off the block."""
    indexes = _indexes(view.rows, view.cols, view.tops, view.lefts)
    out = xp.empty(len(view.slots) * size * size, np.uint16)
    gather_kernel[_GRID](block, nodata, *indexes, size, out)
    wait()
    return to_host(out).reshape(-1, size, size)


def _indexes(*arrays: Ints) -> list[DeviceArray]:
    return [xp.asarray(np.ascontiguousarray(array, np.int32)) for array in arrays]
