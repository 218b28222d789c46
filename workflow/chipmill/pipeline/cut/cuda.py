"""The GPU's kernels. They give the same results as those of `cpu`, for a batch of blocks.

Arrays are CuPy's, or NumPy's in numba's simulator. All work goes to the default stream and each
call waits for its own work, so an array may be freed as soon as the call returns.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
from numba import config

from chipmill.model.arrays import Array, Ints
from chipmill.pipeline.cut.block_views import BINS, ChipView, MaskView

# numba-cuda needs this one name, which NumPy 2.5 dropped.
vars(np).setdefault("row_stack", np.vstack)
cuda = import_module("numba.cuda")

DeviceArray = Any

SIMULATED = bool(config.ENABLE_CUDASIM)
xp = np if SIMULATED else import_module("cupy")

# Both kernels use grid-stride loops, so any launch size works. The simulator starts an OS thread
# for each CUDA thread, so it gets a tiny launch.
_BLOCKS, _BLOCKS_PER_IMAGE, _THREADS = (2, 2, 3) if SIMULATED else (1024, 32, 256)
# numba-cuda warns of a launch with fewer blocks than this.
_FEWEST_BLOCKS = 0 if SIMULATED else 128
# All the bins would not fit in shared memory. Each slot goes to the first value that claims it.
_SLOTS = 1024
_FREE = -1
# The kernels take a table with a row for each use of a block. Its columns are the block's offset in
# `pixels`, its width and its nodata value; the offset and length of each of its two index maps;
# and, for counting, the offset and width of its SCL and the offset of its histogram.
_START, _WIDTH, _NODATA, _ROWS, _HEIGHT, _COLS, _LENGTH, _SCL, _SCL_WIDTH, _COUNTS = range(10)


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
    pixels: Array, table: Ints, maps: Ints, scl: Array, in_mask: Array, histograms: Ints
) -> None:
    """Count the pixels under the mask. Neighbouring threads read neighbouring pixels.

    Threads rarely contend for a bin in global memory. A thread sums a run of one value in a
    register, and a frequent value almost always claims a slot, which is added to `counts` once.
    """
    keys = cuda.shared.array(_SLOTS, np.int32)
    sums = cuda.shared.array(_SLOTS, np.int32)
    for slot in range(cuda.threadIdx.x, _SLOTS, cuda.blockDim.x):
        keys[slot], sums[slot] = _FREE, 0
    cuda.syncthreads()
    last = run = 0
    use = table[cuda.blockIdx.y]
    counts, width, nodata = (
        histograms[use[_COUNTS] : use[_COUNTS] + BINS],
        use[_WIDTH],
        use[_NODATA],
    )
    cols = use[_COLS]
    for i in range(cuda.blockIdx.x, use[_HEIGHT], cuda.gridDim.x):
        row = maps[use[_ROWS] + i]
        line, classes = use[_START] + i * width, use[_SCL] + row * use[_SCL_WIDTH]
        for j in range(cuda.threadIdx.x, width if row >= 0 else 0, cuda.blockDim.x):
            col = maps[cols + j]
            if col >= 0 and in_mask[scl[classes + col]]:
                pixel = np.int32(pixels[line + j])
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
    pixels: Array, table: Ints, maps: Ints, chips: Ints, size: int, out: Array
) -> None:
    """Neighbouring threads write neighbouring pixels of the flat `out`, and read along a row.

    Each row of `chips` holds a row number of `table`, and the chip's top and left.
    """
    for place in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        line = place // size
        chip = line // size
        use = table[chips[chip, 0]]
        i, j = chips[chip, 1] + line % size, chips[chip, 2] + place % size
        pixel = np.int32(0)
        if 0 <= i < use[_HEIGHT] and 0 <= j < use[_LENGTH]:
            at = use[_START] + maps[use[_ROWS] + i] * use[_WIDTH] + maps[use[_COLS] + j]
            pixel = np.int32(pixels[at])
        out[place] = 0 if pixel == use[_NODATA] else pixel


def to_host(array: DeviceArray) -> Array:
    return array if SIMULATED else array.get()


def wait() -> None:
    """Return once the GPU is idle, on every library's streams."""
    cuda.synchronize()


class Blocks:
    """Blocks in one GPU array: first those already on the GPU, and then the host's."""

    def __init__(
        self, on_gpu: Sequence[DeviceArray], on_host: Sequence[Array], nodata: Sequence[int]
    ) -> None:
        self._kept = on_gpu  # keep them alive until the copies have finished
        flat = [block.reshape(-1).astype(np.uint16, copy=False) for block in on_gpu]
        if on_host:
            joined = np.concatenate(on_host, axis=None).astype(np.uint16, copy=False)
            flat.append(xp.asarray(joined))
        self.pixels = flat[0] if len(flat) == 1 else xp.concatenate(flat)
        shapes = np.array([block.shape for block in (*on_gpu, *on_host)], np.int64)
        starts = np.cumsum(shapes.prod(axis=1)) - shapes.prod(axis=1)
        self.lines = np.column_stack([starts, shapes[:, 1], nodata])


class _Packed:
    """Packs small arrays into one upload. An array that several bands share is sent once."""

    def __init__(self, dtype: type[np.generic]) -> None:
        self._dtype, self._length = dtype, 0
        self._arrays: dict[int, tuple[int, Array]] = {}

    def place(self, array: Array) -> int:
        if id(array) not in self._arrays:
            self._arrays[id(array)] = self._length, array
            self._length += array.size
        return self._arrays[id(array)][0]

    def spans(self, view: MaskView | ChipView) -> list[int]:
        return [self.place(view.rows), len(view.rows), self.place(view.cols), len(view.cols)]

    def upload(self) -> DeviceArray:
        arrays = [array for _, array in self._arrays.values()]
        return xp.asarray(np.concatenate(arrays, axis=None).astype(self._dtype, copy=False))


def count(
    blocks: Blocks,
    uses: Sequence[tuple[int, int, MaskView]],
    in_mask: DeviceArray,
    counts: DeviceArray,
) -> None:
    """Add pixels under the mask to int64 histograms, counting nodata as 0.

    Each use is a block's number, the number of its histogram in the flat `counts`, and its SCL.
    """
    maps, scl = _Packed(np.int32), _Packed(np.uint8)
    table = [
        [*blocks.lines[n], *maps.spans(view), scl.place(view.scl), view.scl.shape[1], band * BINS]
        for n, band, view in uses
    ]
    arrays = xp.asarray(np.array(table, np.int64)), maps.upload(), scl.upload()
    grid = max(_BLOCKS_PER_IMAGE, -(-_FEWEST_BLOCKS // len(uses))), len(uses)
    count_kernel[grid, _THREADS](blocks.pixels, *arrays, in_mask, counts)
    wait()


def gather(blocks: Blocks, uses: Sequence[tuple[int, ChipView]], size: int) -> Array:
    """Return the views' chips on the host, with 0 for nodata and outside the block."""
    maps = _Packed(np.int32)
    table = np.array([[*blocks.lines[n], *maps.spans(view)] for n, view in uses], np.int64)
    chips = np.concatenate(
        [
            np.column_stack([np.full(len(view.tops), line), view.tops, view.lefts])
            for line, (_, view) in enumerate(uses)
        ]
    )
    arrays = xp.asarray(table), maps.upload(), xp.asarray(chips.astype(np.int32))
    out = xp.empty(len(chips) * size * size, np.uint16)
    gather_kernel[_BLOCKS, _THREADS](blocks.pixels, *arrays, size, out)
    wait()
    return to_host(out).reshape(-1, size, size)
