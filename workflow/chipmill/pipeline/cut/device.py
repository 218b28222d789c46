"""Sharing a scene's blocks between a GPU and the CPU's threads.

The GPU and the threads take blocks from one queue, so the faster side does more. Only the
task's own thread talks to the GPU.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from chipmill.io.blocks import batched, read_together
from chipmill.io.jp2 import gpu as codec
from chipmill.model.arrays import Array
from chipmill.pipeline.cut import cpu, cuda
from chipmill.pipeline.cut.block_views import BINS, ChipView
from chipmill.pipeline.cut.cuda import DeviceArray, xp
from chipmill.pipeline.cut.histograms import Histogram
from chipmill.pipeline.cut.stream import CpuWork, Item, ReadPass, bounded_steps
from chipmill.pipeline.parts import ChipSink
from chipmill.progress import ONCE
from chipmill.runtime import worker

log = logging.getLogger(__name__)

# A batch is at most 32 of ESA's blocks. A GPU that needs longer than `_SECONDS_PER_BATCH` gets
# smaller batches, so that the CPU's threads do not wait for its last batch.
_FEWEST_PIXELS, _MOST_PIXELS, _SECONDS_PER_BATCH = 2**22, 2**25, 0.4
_MOST_BLOCKS = 128
_CHIP_BYTES = 2**26  # how many bytes of chips are copied back to the host at once

_Encoded = list[tuple[Item, bytes]]
_Decoded = list[tuple[Item, list[Array]]]


def read_on_gpu(
    read_pass: ReadPass, monitor: worker.Monitor, *, alone: bool = False
) -> list[Histogram]:
    """Like `read_on_cpu`, for 16-bit codes. With `alone`, the GPU takes every block."""
    gpu_work, cpu_work = _GpuWork(read_pass, monitor), CpuWork(read_pass, monitor)
    helpers, pixels = 0 if alone else worker.threads() - 1, _MOST_PIXELS // 2

    def read_on_thread() -> None:
        try:
            while batch := queue.take():
                monitor.progress(cpu_work(batch))
        finally:
            queue.close()

    with read_pass.items() as items, ThreadPoolExecutor(helpers + 1) as pool:
        queue = _Queue(batched(items))
        try:
            next_batch = pool.submit(gpu_work.fetch, queue.take(pixels))
            helping = [pool.submit(read_on_thread) for _ in range(helpers)]
            while any(batch := next_batch.result()):
                start = time.perf_counter()
                next_batch = pool.submit(gpu_work.fetch, queue.take(pixels))
                monitor.progress(gpu_work.process(*batch))
                pace = _SECONDS_PER_BATCH / (time.perf_counter() - start)
                pixels = int(np.clip(pixels * min(pace, 2), _FEWEST_PIXELS, _MOST_PIXELS))
        finally:
            queue.close()
        for helper in helping:
            helper.result()
    return [
        on_gpu + on_cpu
        for on_gpu, on_cpu in zip(gpu_work.histograms(), cpu_work.histograms(), strict=True)
    ]


def decode_on_gpu(
    decoder: codec.GpuDecoder, codestreams: Sequence[bytes]
) -> list[DeviceArray | None]:
    """Return each codestream's pixels where the decoder put them, or None if it refused."""
    images = decoder.decode(codestreams) if codestreams else []
    cuda.wait()
    # `asarray` makes no copy. The array keeps its image, and so the image's memory, alive.
    return [
        None if image is None else xp.asarray(image).reshape(image.shape[:2]) for image in images
    ]


class _Queue:
    def __init__(self, batches: Iterator[list[Item]]) -> None:
        self._batches, self._lock = batches, threading.Lock()

    def take(self, pixels: int = 1) -> list[Item]:
        """Return the next blocks, about `pixels` pixels in all, or an empty list at the end."""
        taken: list[Item] = []
        with self._lock:
            while pixels > 0 and len(taken) < _MOST_BLOCKS and (more := next(self._batches, None)):
                taken += more
                pixels -= sum(i.window.height * i.window.width * len(i.bands) for i in more)
        return taken

    def close(self) -> None:
        self._batches = iter(())


class _GpuWork:
    """Decodes, counts and cuts batches on the GPU."""

    def __init__(self, read_pass: ReadPass, monitor: worker.Monitor) -> None:
        self._read_pass, self._monitor, self._warned = read_pass, monitor, False
        suited = filter(codec.suits, read_pass.rasters if read_pass.decoder == "auto" else ())
        self._gpu_files = {raster.file for raster in suited}
        self._decoder = codec.open_decoder(on_cpu=cuda.SIMULATED) if self._gpu_files else None
        if self._decoder:
            log.info("JPEG 2000 decoder: nvImageCodec, for the tiles that it takes", **ONCE)
        self._counts = xp.zeros(len(read_pass.rasters) * BINS, np.int64)
        if read_pass.mask:
            self._in_mask = xp.asarray(read_pass.mask.classes.view(np.uint8))

    def fetch(self, items: list[Item]) -> tuple[_Encoded, _Decoded]:
        """Return each block's codestream, or else its pixels. Any thread may call this."""
        encoded, rest = [], []
        for item in items:
            codestream = None
            if self._decoder and item.reader.raster.file in self._gpu_files:
                with self._monitor.stage("decode"):
                    codestream = item.reader.codestream(item.window, item.wanted)
            if codestream:
                encoded.append((item, codestream))
            else:
                rest.append(item)
        return encoded, self._read(rest)

    def _read(self, items: list[Item]) -> _Decoded:
        with self._monitor.stage("decode"):
            return list(zip(items, read_together(items), strict=True))

    def process(self, encoded: _Encoded, decoded: _Decoded) -> float:
        """Count and cut one batch, and return the progress of the read pass."""
        with self._monitor.stage("decode"):
            streams = [stream for _, stream in encoded]
            images = decode_on_gpu(self._decoder, streams) if self._decoder else []
        pairs = [(item, image) for (item, _), image in zip(encoded, images, strict=True)]
        decoded = decoded + self._decode_refused([item for item, image in pairs if image is None])
        on_gpu = [(i, band, image) for i, image in pairs if image is not None for band in i.bands]
        on_host = [(i, *pair) for i, bands in decoded for pair in zip(i.bands, bands, strict=True)]
        # Only blocks that the GPU decoded can still hold the file's nodata value.
        nodata = [int(item.reader.raster.nodata or 0) for item, *_ in on_gpu] + [0] * len(on_host)
        with self._monitor.stage("decode"):
            blocks = cuda.Blocks([b for *_, b in on_gpu], [b for *_, b in on_host], nodata)
        uses = [(n, band, item.piece) for n, (item, band, _) in enumerate(on_gpu + on_host)]
        if masked := [(n, band, plan.mask) for n, band, plan in uses if plan.mask]:
            with self._monitor.stage("histogram"):
                cuda.count(blocks, masked, self._in_mask, self._counts)
        if sink := self._read_pass.sink:
            self._cut(blocks, [(n, b, plan.chips) for n, b, plan in uses if plan.chips], sink)
        cuda.wait()
        return max(item.progress for item, *_ in on_gpu + on_host)

    def _decode_refused(self, refused: list[Item]) -> _Decoded:
        """Decode refused blocks on the CPU. A damaged file raises as in a CPU run."""
        decoded = self._read(refused)
        self._gpu_files -= {item.reader.raster.file for item in refused}
        if refused and not self._warned:
            self._warned = True
            log.warning(
                "nvImageCodec refused %s. The CPU decodes it, and any like it in the scene, which "
                "gives the same pixels.",
                refused[0].reader.raster.file,
            )
        return decoded

    def _cut(
        self, blocks: cuda.Blocks, uses: list[tuple[int, int, ChipView]], sink: ChipSink
    ) -> None:
        size = sink.chips.shape[-1]
        steps = [(n, band, step) for n, band, view in uses for step in bounded_steps(view, size)]
        ends = np.cumsum([len(view.slots) * size * size * 2 for *_, view in steps])
        for transfer in np.unique(ends // _CHIP_BYTES):
            transfer_steps = [steps[at] for at in np.flatnonzero(ends // _CHIP_BYTES == transfer)]
            with self._monitor.stage("gather"):
                gathered = cuda.gather(blocks, [(n, view) for n, _, view in transfer_steps], size)
            with self._monitor.stage("write"):
                for _, band, chip_view in transfer_steps:
                    count = len(chip_view.slots)
                    view_chips, gathered = gathered[:count], gathered[count:]
                    cpu.place(
                        view_chips,
                        len(chip_view.rows),
                        len(chip_view.cols),
                        chip_view.slots,
                        chip_view.tops,
                        chip_view.lefts,
                        sink.chips[band],
                    )
                    sink.release()

    def histograms(self) -> list[Histogram]:
        return [
            Histogram.of_bins(
                bins, self._read_pass.work_dtype, keep_zeros=self._read_pass.keep_zeros
            )
            for bins in cuda.to_host(self._counts).reshape(-1, BINS)
        ]
