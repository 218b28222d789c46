"""Streaming a scene's blocks through the GPU's kernels.

Only the task's own thread talks to the GPU. While it works on one batch, the other threads read
the next, and decode what the GPU cannot.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain

import numpy as np

from chipmill.chips.cut import cuda
from chipmill.chips.cut.cuda import DeviceArray, xp
from chipmill.chips.cut.histograms import Histogram
from chipmill.chips.cut.overlaps import BINS
from chipmill.chips.cut.pieces import Piece
from chipmill.chips.cut.stream import Item, Sweep, bounded_steps
from chipmill.model.arrays import Array
from chipmill.model.scene import Raster
from chipmill.progress import ONCE
from chipmill.rasters.blocks import batched, read_together
from chipmill.rasters.jp2 import gpu as codec
from chipmill.runtime import worker

log = logging.getLogger(__name__)

# 32 of ESA's blocks. The GPU holds one batch at a time, and the host two.
_BATCH_PIXELS = 2**25
_BATCH_BLOCKS = 128

_Decoded = list[tuple[Item, list[Array]]]
_Fetched = tuple[list[tuple[Item, bytes]], _Decoded]


def sweep_on_gpu(sweep: Sweep, monitor: worker.Monitor) -> list[Histogram]:
    """Do as `sweep_on_cpu` does, for 16-bit codes."""
    mask, sink = sweep.mask, sweep.sink
    counts = xp.zeros((len(sweep.rasters), BINS), np.int64)
    if mask:
        in_mask = xp.asarray(mask.classes.view(np.uint8))

    def use(band: int, piece: Piece, block: DeviceArray) -> None:
        # Only what the GPU itself decodes may still hold a tagged value.
        nodata = int(sweep.rasters[band].nodata or 0) if codec.suits(sweep.rasters[band]) else 0
        if mask and piece.mask:
            with monitor.stage("histogram"):
                cuda.count(block, nodata, piece.mask, in_mask, counts[band])
        if sink and piece.chips:
            chips = sink.chips[band]
            for view in bounded_steps(piece.chips, chips.shape[1]):
                with monitor.stage("gather"):
                    found = cuda.gather(block, nodata, view, chips.shape[1])
                with monitor.stage("write"):
                    # Each pixel comes from one block, and is 0 both until then and in the others.
                    chips[view.slots] |= found
                    sink.release()

    with sweep.items() as items, closing(_Feed(sweep, monitor)) as feed:
        for item, bands in feed.blocks(items):
            for band, block in zip(item.bands, bands, strict=True):
                use(band, item.piece, block)
            monitor.progress(item.progress)
    return [
        Histogram.of_bins(bins, sweep.held, keep_zeros=sweep.keep_zeros)
        for bins in cuda.to_host(counts)
    ]


def decode_on_gpu(
    decoder: codec.GpuDecoder, codestreams: Sequence[bytes]
) -> list[DeviceArray | None]:
    """Return each codestream's pixels where the decoder put them, or None if it refused."""
    images = decoder.decode(codestreams) if codestreams else []
    cuda.wait()
    # Such an array is no copy. It keeps its image, and so the memory, alive.
    return [
        None if image is None else xp.asarray(image).reshape(image.shape[:2]) for image in images
    ]


class _Feed:
    """Brings blocks to the GPU."""

    def __init__(self, sweep: Sweep, monitor: worker.Monitor) -> None:
        self._monitor, self._warned = monitor, False
        self._pool = ThreadPoolExecutor(worker.threads())
        suited = filter(codec.suits, sweep.rasters if sweep.decoder == "auto" else ())
        self._for_gpu = {raster.file for raster in suited}
        self._decoder = None
        if self._for_gpu:
            self._decoder = codec.open_decoder(worker.threads(), on_cpu=cuda.SIMULATED)
        if self._decoder:
            log.info("JPEG 2000 decoder: nvImageCodec, for the tiles that it takes", **ONCE)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def blocks(self, items: Iterable[Item]) -> Iterator[tuple[Item, list[DeviceArray]]]:
        """Yield each item with its bands' pixels on the GPU."""
        current: list[Future[_Fetched]] = []
        for batch in chain(_batches(items), [[]]):
            following = [self._pool.submit(self._fetch, some) for some in batched(batch)]
            yield from self._deliver(current)
            current = following

    def _fetch(self, items: list[Item]) -> _Fetched:
        """Return each block's codestream for the GPU to decode, or else its pixels."""
        coded, rest = [], []
        for item in items:
            found = None
            if self._decoder and item.reader.raster.file in self._for_gpu:
                with self._monitor.stage("decode"):
                    found = item.reader.codestream(item.window, item.wanted)
            if found:
                coded.append((item, found))
            else:
                rest.append(item)
        return coded, self._read(rest)

    def _read(self, items: list[Item]) -> _Decoded:
        with self._monitor.stage("decode"):
            return [
                (item, [np.ascontiguousarray(pixels, np.uint16) for pixels in bands])
                for item, bands in zip(items, read_together(items), strict=True)
            ]

    def _deliver(self, batch: list[Future[_Fetched]]) -> Iterator[tuple[Item, list[DeviceArray]]]:
        coded: list[tuple[Item, bytes]] = []
        for future in batch:
            codestreams, decoded = future.result()
            coded += codestreams
            yield from self._upload(decoded)
        if not (coded and self._decoder):
            return
        with self._monitor.stage("decode"):
            blocks = decode_on_gpu(self._decoder, [codestream for _, codestream in coded])
        refused = []
        for (item, _), block in zip(coded, blocks, strict=True):
            if block is None:
                self._for_gpu.discard(item.reader.raster.file)
                refused.append(item)
            else:
                yield item, [block] * len(item.bands)
        # If the file is damaged, this raises the error that a CPU run would.
        for decoded in self._pool.map(self._read, batched(refused)):
            yield from self._upload(decoded)
            self._warn_of(decoded[0][0].reader.raster)

    def _upload(self, decoded: _Decoded) -> Iterator[tuple[Item, list[DeviceArray]]]:
        for item, bands in decoded:
            with self._monitor.stage("decode"):
                uploaded = [xp.asarray(pixels) for pixels in bands]
            yield item, uploaded

    def _warn_of(self, raster: Raster) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "nvImageCodec refused %s. The CPU decodes it, and any like it in the scene, which "
                "gives the same pixels.",
                raster.file,
            )


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    pixels = 0
    for item in items:
        batch.append(item)
        pixels += item.window.height * item.window.width * len(item.bands)
        if pixels >= _BATCH_PIXELS or len(batch) == _BATCH_BLOCKS:
            yield batch
            batch, pixels = [], 0
    if batch:
        yield batch
