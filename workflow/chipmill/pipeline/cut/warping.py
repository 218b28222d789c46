"""Streaming a raster's blocks onto frames that are not aligned with the raster's grid."""

from __future__ import annotations

import heapq
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from chipmill.io.blocks import BlockReader, Request, batched, block_shape, read_together
from chipmill.io.warp import Block, Warp, bordered
from chipmill.model import codes
from chipmill.model.arrays import Array
from chipmill.model.layer import TENSORS, Layer
from chipmill.model.scene import Decoder, Raster, Scene
from chipmill.pipeline.cut.block_plans import BlockPlan, Mask, needed_pieces
from chipmill.pipeline.cut.block_views import MaskView
from chipmill.pipeline.cut.collars import rasters_in_rounds
from chipmill.pipeline.cut.histograms import Histogram
from chipmill.pipeline.cut.stream import Counter, by_file
from chipmill.pipeline.parts import ChipSink
from chipmill.runtime.threads import in_threads
from chipmill.runtime.worker import Monitor

_STEPS_BETWEEN_RELEASES = 32


@dataclass(frozen=True, slots=True)
class _WarpRequest(Request):
    block: Block | None
    mask: MaskView | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Resampler:
    """Fills `bands` of a sink's chips from the bands `indexes` of one raster."""

    reader: BlockReader
    indexes: Sequence[int]
    bands: Sequence[int]
    warp: Warp
    sink: ChipSink
    nodata: float = np.nan  # the store's nodata value, which interpolation must not produce

    def run(
        self,
        monitor: Monitor,
        masked: Iterable[BlockPlan] = (),
        count: Callable[[int, Array, MaskView], None] = lambda band, pixels, view: None,
    ) -> None:
        """Decode each needed block once. The blocks in `masked` are also passed to `count`."""
        raster = self.reader.raster
        chips = [self.sink.chips[band] for band in self.bands]

        def decode(batch: list[_WarpRequest]) -> list[tuple[Block, list[Array]]]:
            with monitor.stage("decode"):
                decoded = [
                    [
                        np.ascontiguousarray(band, codes.code_type(raster.work_dtype))
                        for band in bands
                    ]
                    for bands in read_together(batch)
                ]
            for request, bands in zip(batch, decoded, strict=True):
                if request.mask:
                    with monitor.stage("histogram"):
                        for band, pixels in zip(self.bands, bands, strict=True):
                            count(band, pixels, request.mask)
            return [(n.block, bands) for n, bands in zip(batch, decoded, strict=True) if n.block]

        def fill(item: tuple[Block, list[Array]]) -> None:
            with monitor.stage("warp"):
                steps = self.warp.fill(*item, chips, raster.work_dtype, self.nodata)
                for step, _ in enumerate(steps, 1):
                    if step % _STEPS_BETWEEN_RELEASES == 0:
                        self.sink.release()
                self.sink.release()
            monitor.progress(0)

        with closing(in_threads(decode, batched(self._requests(masked)), ahead=1)) as batches:
            blocks: Iterable[tuple[Block, list[Array]]] = (x for batch in batches for x in batch)
            if self.warp.halo.any():
                blocks = bordered(blocks, self.warp.halo)
            for _ in in_threads(fill, blocks, ahead=1):
                pass

    def _requests(self, masked: Iterable[BlockPlan]) -> Iterator[_WarpRequest]:
        def corner(each: Block | BlockPlan) -> tuple[int, int]:
            return each.window.row, each.window.col

        blocks = self.warp.blocks(block_shape(self.reader.raster))
        both_kinds: list[Iterable[Block | BlockPlan]] = [blocks, masked]
        for _, same_block in groupby(heapq.merge(*both_kinds, key=corner), corner):
            both = list(same_block)
            block = next((each for each in both if isinstance(each, Block)), None)
            mask = next((each.mask for each in both if isinstance(each, BlockPlan)), None)
            wanted = both[0].wanted | both[-1].wanted
            yield _WarpRequest(self.reader, both[0].window, self.indexes, wanted, block, mask)


def read_warped(
    scene: Scene,
    layer: Layer,
    warp_for: Callable[[Raster], Warp],
    sink: ChipSink,
    mask: Mask | None,
    decoder: Decoder,
    monitor: Monitor,
) -> list[Histogram]:
    """Like `read_on_cpu`, for frames off the raster's grid. `warp_for` gives a raster's warp."""
    by_thread: list[dict[int, Counter]] = [
        defaultdict(lambda: Counter(scene.work_dtype)) for _ in scene.bands
    ]

    def count(band: int, pixels: Array, view: MaskView) -> None:
        if mask:
            by_thread[band][threading.get_ident()].add(pixels, view, mask.classes)

    for rasters in rasters_in_rounds(scene, sink):
        for file, bands in by_file(rasters.items()):
            with BlockReader(file, decoder) as reader:
                Resampler(
                    reader=reader,
                    indexes=[rasters[band].index for band in bands],
                    bands=bands,
                    warp=warp_for(file),
                    sink=sink,
                    nodata=np.nan if layer.name == TENSORS else layer.blank,
                ).run(monitor, needed_pieces(file, None, mask) if mask else (), count)
    return [sum((each.histogram() for each in band.values()), Histogram()) for band in by_thread]
