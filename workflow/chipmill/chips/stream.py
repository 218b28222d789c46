"""Streaming a scene's blocks through the CPU's kernels."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from chipmill.chips.parts import ChipSink
from chipmill.chips.pieces import Chips, Mask, Piece, index_maps, needed_pieces, windows
from chipmill.formats.blocks import BlockReader, block_shape
from chipmill.kernels import cpu
from chipmill.kernels.shared import BINS, ChipView
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.grid import Window
from chipmill.model.scene import Raster
from chipmill.runtime import worker

T = TypeVar("T")
R = TypeVar("R")

# How much of a part one step may touch before its pages are handed back.
_STEP_BYTES = 2**24


@dataclass(frozen=True, slots=True, kw_only=True)
class Sweep:
    """One pass over some bands, which counts the mask's pixels and fills the sink's chips."""

    rasters: tuple[Raster, ...]
    pieces: tuple[list[Piece], ...]  # for each raster
    mask: Mask | None
    sink: ChipSink | None

    @classmethod
    def plan(
        cls,
        rasters: Sequence[Raster],
        chips: Chips | None,
        mask: Mask | None,
        sink: ChipSink | None,
    ) -> Sweep:
        alike = {(raster.grid, block_shape(raster)): raster for raster in rasters}
        found = {key: needed_pieces(raster, chips, mask) for key, raster in alike.items()}
        pieces = tuple(found[raster.grid, block_shape(raster)] for raster in rasters)
        return cls(rasters=tuple(rasters), pieces=pieces, mask=mask, sink=sink)

    def files(self) -> dict[Raster, list[int]]:
        """List each file's bands. They are read together, since they may be compressed together."""
        files: dict[Raster, list[int]] = {}
        for band, raster in enumerate(self.rasters):
            files.setdefault(replace(raster, index=1), []).append(band)
        return files


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Map over the task's share of the cores, dropping what has not begun if one call fails."""
    pool = ThreadPoolExecutor(worker.threads())
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def bounded_steps(view: ChipView, size: int) -> Iterator[ChipView]:
    """Divide a block's chips so that memory stays flat however densely they lie."""
    step = max(1, _STEP_BYTES // (size * size * 2))
    return (view.some(start, start + step) for start in range(0, len(view.slots), step))


def sweep_on_cpu(sweep: Sweep, monitor: worker.Monitor) -> Ints:
    """Decode each needed block once, and return the masked histograms as (band, value)."""
    counts = np.zeros((len(sweep.rasters), BINS), np.int64)
    lock = threading.Lock()
    mask, sink = sweep.mask, sweep.sink

    def process(item: tuple[Raster, Piece]) -> None:
        file, piece = item
        indexes = [sweep.rasters[band].index for band in files[file]]
        with monitor.stage("decode"):
            blocks = readers[file].read_bands(piece.window, indexes, piece.wanted)
        for band, block in zip(files[file], blocks, strict=True):
            use(band, piece, block.astype(np.uint16, copy=False))

    def use(band: int, piece: Piece, block: Array) -> None:
        if mask and piece.mask:
            with monitor.stage("histogram"):
                found = np.zeros(BINS, np.int64)
                cpu.count(block, mask.scl, piece.mask.rows, piece.mask.cols, mask.classes, found)
                with lock:
                    counts[band] += found
        if sink and piece.chips:
            with monitor.stage("gather"):
                chips = sink.chips[band]
                for v in bounded_steps(piece.chips, chips.shape[1]):
                    cpu.gather(block, v.rows, v.cols, v.slots, v.tops, v.lefts, chips)
                    sink.release()

    files = sweep.files()
    items = [(file, piece) for file, bands in files.items() for piece in sweep.pieces[bands[0]]]
    with ExitStack() as stack:
        readers = {file: stack.enter_context(BlockReader(file)) for file in files}
        results = stack.enter_context(closing(in_threads(process, items)))
        for done, _ in enumerate(results, 1):
            monitor.progress(done / len(items))
    return counts


def read_scl(raster: Raster, chips: Chips | None, monitor: worker.Monitor) -> Array:
    """Return the SCL at its own resolution: all of it, or only what lies under some chips."""
    scl = np.zeros((raster.grid.height, raster.grid.width), np.uint8)

    def read(item: tuple[Window, Bools | None]) -> None:
        window, wanted = item
        with monitor.stage("decode"):
            block = reader.read(window, wanted)
        rows = slice(window.row, window.row + window.height)
        # A 16-bit file's large values must not wrap into real classes.
        scl[rows, window.col : window.col + window.width] = np.minimum(block, 255)

    items: list[tuple[Window, Bools | None]]
    if chips is None:
        items = [(window, None) for window in windows(raster)]
    else:
        items = [(piece.window, piece.wanted) for piece in needed_pieces(raster, chips, None)]
    with BlockReader(raster) as reader:
        list(in_threads(read, items))
    return scl


def pixels_in(mask: Mask, chips: Chips) -> Ints:
    """Count each chip's pixels that lie in a mask."""
    rows, cols = index_maps(chips.grid, mask.grid)
    rows[: chips.first_row] = -1
    out = np.empty(len(chips.rows), np.int32)
    cpu.tally(mask.scl, rows, cols, chips.rows, chips.cols, chips.size, mask.classes, out)
    return out
