"""Streaming a scene's blocks through the GPU's kernels.

Only the task's own thread talks to the GPU. While it works on one batch, the other threads read
the next, and decode what the GPU cannot.
"""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from chipmill.chips.pieces import Piece
from chipmill.chips.stream import Sweep, bounded_steps
from chipmill.formats.blocks import BlockReader
from chipmill.formats.jp2 import gpu as codec
from chipmill.kernels import cuda
from chipmill.kernels.cuda import DeviceArray, xp
from chipmill.kernels.shared import BINS
from chipmill.model.arrays import Array, Ints
from chipmill.model.scene import Raster
from chipmill.runtime import worker

log = logging.getLogger(__name__)

# 32 of ESA's blocks. The GPU holds one batch at a time, and the host two.
_BATCH_PIXELS = 2**25
_BATCH_BLOCKS = 128


@dataclass(frozen=True, slots=True)
class _Item:
    """One block of one file."""

    file: Raster
    bands: list[int]
    piece: Piece


def sweep_on_gpu(sweep: Sweep, monitor: worker.Monitor) -> Ints:
    """Do as `sweep_on_cpu` does."""
    items = [
        _Item(file, bands, piece)
        for file, bands in sweep.files().items()
        for piece in sweep.pieces[bands[0]]
    ]
    mask, sink = sweep.mask, sweep.sink
    counts = xp.zeros((len(sweep.rasters), BINS), np.int64)
    if mask:
        scl, in_mask = xp.asarray(mask.scl), xp.asarray(mask.classes.view(np.uint8))

    def use(band: int, piece: Piece, block: DeviceArray) -> None:
        nodata = sweep.rasters[band].nodata or 0
        if mask and piece.mask:
            with monitor.stage("histogram"):
                cuda.count(block, nodata, piece.mask, scl, in_mask, counts[band])
        if sink and piece.chips:
            chips = sink.chips[band]
            for view in bounded_steps(piece.chips, chips.shape[1]):
                with monitor.stage("gather"):
                    found = cuda.gather(block, nodata, view, chips.shape[1])
                with monitor.stage("write"):
                    # Each pixel comes from one block, and is 0 both until then and in the others.
                    chips[view.slots] |= found
                    sink.release()

    with ExitStack() as stack:
        blocks = stack.enter_context(closing(_Feed(sweep, monitor, stack).blocks(items)))
        for done, (item, bands) in enumerate(blocks, 1):
            for band, block in zip(item.bands, bands, strict=True):
                use(band, item.piece, block)
            monitor.progress(done / len(items))
    return cuda.to_host(counts)


def decode_on_gpu(decoder: codec.Decoder, codestreams: Sequence[bytes]) -> list[DeviceArray | None]:
    """Return each codestream's pixels where the decoder put them, or None if it refused."""
    images = decoder.decode(codestreams) if codestreams else []
    cuda.wait()
    # Such an array is no copy. It keeps its image, and so the memory, alive.
    return [
        None if image is None else xp.asarray(image).reshape(image.shape[:2]) for image in images
    ]


class _Feed:
    """Brings blocks to the GPU. Its files and threads end with the stack."""

    def __init__(self, sweep: Sweep, monitor: worker.Monitor, stack: ExitStack) -> None:
        self._sweep, self._monitor = sweep, monitor
        self._readers = {file: stack.enter_context(BlockReader(file)) for file in sweep.files()}
        self._pool = ThreadPoolExecutor(worker.threads())
        stack.callback(self._pool.shutdown, cancel_futures=True)
        self._for_gpu = set(filter(codec.suits, self._readers))
        self._decoder = None
        if self._for_gpu:
            self._decoder = codec.open_decoder(worker.threads(), on_cpu=cuda.SIMULATED)
        self._warned = False

    def blocks(self, items: list[_Item]) -> Generator[tuple[_Item, list[DeviceArray]], None, None]:
        """Yield each item with its bands' pixels on the GPU."""
        current: list[tuple[_Item, Future[bytes | list[Array]]]] = []
        for batch in (*_batches(items), []):
            following = [(item, self._pool.submit(self._fetch, item)) for item in batch]
            yield from self._deliver(current)
            current = following

    def _fetch(self, item: _Item) -> bytes | list[Array]:
        """Return the block's codestream for the GPU to decode, or else its pixels."""
        if self._decoder and item.file in self._for_gpu:
            piece = item.piece
            with self._monitor.stage("decode"):
                if found := self._readers[item.file].codestream(piece.window, piece.wanted):
                    return found
            log.info("JPEG 2000 files that are not laid out as ESA's are decoded on the CPU")
        return self._read(item)

    def _read(self, item: _Item) -> list[Array]:
        piece, indexes = item.piece, [self._sweep.rasters[band].index for band in item.bands]
        with self._monitor.stage("decode"):
            bands = self._readers[item.file].read_bands(piece.window, indexes, piece.wanted)
            return [np.ascontiguousarray(pixels, np.uint16) for pixels in bands]

    def _deliver(
        self, batch: list[tuple[_Item, Future[bytes | list[Array]]]]
    ) -> Iterator[tuple[_Item, list[DeviceArray]]]:
        coded: list[tuple[_Item, bytes]] = []
        for item, future in batch:
            if isinstance(fetched := future.result(), bytes):
                coded.append((item, fetched))
            else:
                yield item, self._upload(fetched)
        if not (coded and self._decoder):
            return
        with self._monitor.stage("decode"):
            blocks = decode_on_gpu(self._decoder, [codestream for _, codestream in coded])
        refused = []
        for (item, _), block in zip(coded, blocks, strict=True):
            if block is None:
                self._for_gpu.discard(item.file)
                refused.append((item, self._pool.submit(self._read, item)))
            else:
                yield item, [block] * len(item.bands)
        for item, again in refused:
            # If the file is damaged, this raises the error that a CPU run would.
            yield item, self._upload(again.result())
            self._warn_of(item.file)

    def _upload(self, bands: list[Array]) -> list[DeviceArray]:
        with self._monitor.stage("decode"):
            return [xp.asarray(pixels) for pixels in bands]

    def _warn_of(self, raster: Raster) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "nvImageCodec refused %s. The CPU decodes it, and any like it in the scene, which "
                "gives the same pixels.",
                raster.file,
            )


def _batches(items: list[_Item]) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    pixels = 0
    for item in items:
        batch.append(item)
        pixels += item.piece.window.height * item.piece.window.width * len(item.bands)
        if pixels >= _BATCH_PIXELS or len(batch) == _BATCH_BLOCKS:
            yield batch
            batch, pixels = [], 0
    if batch:
        yield batch
