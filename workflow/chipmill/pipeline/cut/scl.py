"""Reading a scene's cloud mask as SCL classes, decoding only the blocks that are needed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import TypeVar

import numpy as np

from chipmill.io.blocks import BlockReader, Request, batched, block_shape, read_together
from chipmill.io.warp import Block, Warp
from chipmill.model import codes
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.bands import SCL_NO_DATA
from chipmill.model.frames import Chips
from chipmill.model.grid import Window
from chipmill.model.masks import CLEAR_LAND, CLOUD, QualityMask
from chipmill.pipeline.cut import cpu
from chipmill.pipeline.cut.block_plans import BlockPlan, needed_pieces
from chipmill.pipeline.cut.block_views import ChipView
from chipmill.pipeline.cut.cloud_buffer import Piece, pieces_around, widened
from chipmill.pipeline.cut.stream import bounded_steps
from chipmill.pipeline.parts import ChipSink
from chipmill.runtime.threads import in_threads
from chipmill.runtime.worker import Monitor

Need = TypeVar("Need", BlockPlan, Block)

# Blocks are decoded and cached in runs of this many pixels. A Sentinel-2 tile is one run.
_RUN_PIXELS = 2**26
_CACHED_RUNS = 3
_TALLY_PIXELS = 2**22


class Scl:
    """An SCL raster of any size that can be sliced like an array. It is not thread-safe."""

    def __init__(self, reader: BlockReader, monitor: Monitor, *, is_band: bool = False) -> None:
        """With `is_band`, a band stands in for SCL, with the class 1 wherever it has data."""
        self._reader, self._monitor = reader, monitor
        self._is_band, self._mask = is_band, reader.raster.quality or QualityMask()
        self.raster, self.grid = reader.raster, reader.raster.grid
        self._height, self._width = block_shape(reader.raster)
        self._across = -(-self.grid.width // self._width)
        self._run = max(1, _RUN_PIXELS // (self._height * self._width))
        self._runs: dict[int, list[Array]] = {}  # the most recently used run comes last

    def __getitem__(self, place: tuple[slice, slice]) -> Array:
        rows, cols = place
        pixels = np.empty((rows.stop - rows.start, cols.stop - cols.start), np.uint8)
        used = set()
        for (row, to_rows, from_rows), (col, to_cols, from_cols) in product(
            _block_overlaps(rows, self._height), _block_overlaps(cols, self._width)
        ):
            run, number = divmod(row * self._across + col, self._run)
            self._runs[run] = self._runs.pop(run, []) or self._read_run(run)
            pixels[to_rows, to_cols] = self._runs[run][number][from_rows, from_cols]
            used.add(run)
        for run in list(self._runs)[: -max(_CACHED_RUNS, len(used))]:
            del self._runs[run]
        return pixels

    def tally(self, chips: Chips, tables: Sequence[Bools], sink: ChipSink | None = None) -> Ints:
        """Count each chip's pixels that are marked in each of up to three tables of classes.

        If a `sink` is given, it is also filled, as by `gather`.
        """
        totals = np.zeros((len(tables), len(chips.rows)), np.int32)
        packed = sum(table.astype(np.int64) << 16 * place for place, table in enumerate(tables))
        for plan, block in self._blocks(needed_pieces(self._reader.raster, chips, None)):
            if view := plan.chips:
                cpu.tally(
                    block,
                    view.rows,
                    view.cols,
                    view.slots,
                    view.tops,
                    view.lefts,
                    chips.size,
                    packed,
                    totals,
                )
                if sink:
                    _copy(block, view, sink)
        return totals

    def gather(self, chips: Chips | Warp, sink: ChipSink) -> None:
        """Copy each chip's classes to a (slot, y, x) sink."""
        if isinstance(chips, Warp):
            for need, block in self._blocks(chips.blocks((self._height, self._width))):
                for _ in chips.fill(need, [np.ascontiguousarray(block)], [sink.chips], None):
                    sink.release()
            return
        for plan, block in self._blocks(needed_pieces(self._reader.raster, chips, None)):
            if plan.chips:
                _copy(block, plan.chips, sink)

    def _blocks(self, needed: Iterable[Need]) -> Iterator[tuple[Need, Array]]:
        needs = list(needed)
        cached = [self._cached_block(need.window) for need in needs]
        fresh = self._read(
            [
                (need.window, need.wanted)
                for need, block in zip(needs, cached, strict=True)
                if block is None
            ]
        )
        for need, block in zip(needs, cached, strict=True):
            yield need, next(fresh) if block is None else block

    def _cached_block(self, window: Window) -> Array | None:
        number = window.row // self._height * self._across + window.col // self._width
        run = self._runs.get(number // self._run)
        return run[number % self._run] if run else None

    def _read_run(self, run: int) -> list[Array]:
        count = self._across * -(-self.grid.height // self._height)
        numbers = range(run * self._run, min((run + 1) * self._run, count))
        shape = self._height, self._width
        windows = (self.grid.block(*divmod(number, self._across), shape) for number in numbers)
        return list(self._read([(window, None) for window in windows]))

    def _read(self, pieces: list[Piece]) -> Iterator[Array]:
        """Yield the classes of each block, with the cloud buffer applied."""

        def read(batch: list[Request]) -> list[Array]:
            with self._monitor.stage("decode"):
                return list(map(self._classes, read_together(batch)))

        def read_widened(piece: Piece) -> Array:
            around = pieces_around(piece, self._mask, self.grid, (self._height, self._width))
            blocks = read(list(map(self._request, around)))
            return widened([window for window, _ in around], blocks, self._mask)

        if self._mask.widened:
            return iter(in_threads(read_widened, pieces))
        batches = batched(map(self._request, pieces))
        return (block for blocks in in_threads(read, batches) for block in blocks)

    def _request(self, piece: Piece) -> Request:
        indexes = list(range(1, len(self._mask.planes) + 1)) or [self.raster.index]
        return Request(self._reader, piece[0], indexes, piece[1])

    def _classes(self, bands: list[Array]) -> Array:
        if self._is_band:
            return (bands[0] != 0).view(np.uint8)
        return _to_classes(self._mask, self.raster.work_dtype, bands)


def _copy(block: Array, chips: ChipView, sink: ChipSink) -> None:
    for view in bounded_steps(chips, sink.chips.shape[1]):
        cpu.gather(block, view.rows, view.cols, view.slots, view.tops, view.lefts, sink.chips)
        sink.release()


def tally_chips(sink: ChipSink, tables: Sequence[Bools]) -> Ints:
    """Like `Scl.tally`, for classes that have been gathered into a sink."""
    totals = np.zeros((len(tables), len(sink.chips)), np.int32)
    step = max(1, _TALLY_PIXELS // sink.chips[0].size)
    for start in range(0, len(sink.chips), step):
        batch = slice(start, start + step)
        for table, total in zip(tables, totals, strict=True):
            total[batch] = np.count_nonzero(table[sink.chips[batch]], axis=(1, 2))
        sink.release()
    return totals


def _to_classes(mask: QualityMask, work_dtype: str, bands: Sequence[Array]) -> Array:
    """Turn the codes of a block's bands into SCL classes."""
    block = bands[0]
    values = block if work_dtype == "uint16" else codes.decode(block, work_dtype)
    if not mask.holds_classes:
        rules = [(block == 0, SCL_NO_DATA)]
        for band, kind in zip(bands, mask.planes, strict=False):
            rules.append((codes.decode(band, work_dtype) > 0, kind))
        if mask.flags:
            whole = np.where(block != 0, values, 0).astype(np.int64)
            rules += [(whole & bits == bits, kind) for bits, kind in mask.flags]
        rules += [((values >= low) & (values <= high), CLOUD) for low, high in mask.ranges]
        places, kinds = zip(*rules, strict=True)
        return np.select(places, kinds, CLEAR_LAND).astype(np.uint8)
    if values.dtype == np.uint8:
        return values
    # Other values must not wrap into real classes.
    return np.where(block != 0, values, 0).clip(0, 255).astype(np.uint8)


def _block_overlaps(span: slice, size: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield each block that a span touches, and the overlap as a slice of the span and block."""
    for block in range(span.start // size, -(-span.stop // size)):
        edge = block * size
        start, stop = max(span.start, edge), min(span.stop, edge + size)
        yield block, slice(start - span.start, stop - span.start), slice(start - edge, stop - edge)
