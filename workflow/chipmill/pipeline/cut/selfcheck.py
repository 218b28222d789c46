"""The GPU self-check. Each worker decodes and cuts a small known scene, and must match the CPU."""

from __future__ import annotations

import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from chipmill.errors import WorkError
from chipmill.io.blocks import BlockReader, windows
from chipmill.io.jp2 import gpu as codec
from chipmill.io.jp2.writing import write_jp2
from chipmill.model.arrays import Array
from chipmill.model.frames import Chips
from chipmill.model.grid import CELL, Grid
from chipmill.model.scene import Decoder, File, Raster
from chipmill.pipeline.cut.block_plans import Mask, class_table, needed_pieces
from chipmill.pipeline.cut.histograms import Histogram
from chipmill.pipeline.cut.stream import ReadPass, read_on_cpu
from chipmill.pipeline.parts import PartWriter
from chipmill.progress import counted
from chipmill.runtime import gpus, worker
from chipmill.runtime.session import Runtime

log = logging.getLogger(__name__)

# The scene has one whole ESA block and three partial ones. The simulator would take a minute for
# that, so it gets a smaller scene.
_SHAPE, _SIMULATED_SHAPE = (1100, 1060), (44, 60)
_BLOCK = 1024
_SIZE = 16


def check_workers(runtime: Runtime, decoder: Decoder = "auto") -> dict[str, bool]:
    """Check every worker now, and any that joins later before its first task.

    Returns, by worker, whether nvImageCodec decoded. A mismatch raises `WorkError`.
    """
    decoded = runtime.on_each_worker(check_here, decoder)
    log.info("Self-check: %s gave the CPU's bytes", counted(len(decoded), "GPU worker"))
    return decoded


def check_here(decoder: Decoder) -> bool:
    """Check this process's GPU, and tell whether nvImageCodec decoded. Only "auto" tries it."""
    with tempfile.TemporaryDirectory(prefix="chipmill-") as name:
        with _stage("start"):
            from chipmill.pipeline.cut import device

            shape = _SIMULATED_SHAPE if gpus.simulating() else _SHAPE
            scene = _make_scene(Path(name), shape, decoder)
        with _stage("decode"):
            decoded = decoder == "auto" and _check_decoder(scene)
        for stage, run in (("histogram", _histogram), ("gather", partial(_chips, Path(name)))):
            with _stage(stage):
                _compare(
                    run(scene, partial(device.read_on_gpu, alone=True)), run(scene, read_on_cpu)
                )
    return decoded


@dataclass(frozen=True, slots=True, kw_only=True)
class _Scene:
    pixels: Array
    raster: Raster
    mask: Mask
    chips: Chips
    decoder: Decoder


_Reader = Callable[[ReadPass, worker.Monitor], list[Histogram]]


class _Mismatch(Exception):
    pass


@contextmanager
def _stage(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # CUDA's libraries raise many kinds
        log.debug("The self-check failed", exc_info=True)
        device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        fault = str(error) if isinstance(error, _Mismatch) else f"{type(error).__name__}: {error}"
        raise WorkError(
            f"GPU {device} on {socket.gethostname()} failed the self-check at the {name} stage: "
            f"{fault.strip().rstrip('.')}. It has cut no tile in this run. Use --backend cpu, "
            "and see what `chipmill doctor` says on that machine."
        ) from error


def _compare(actual: Array, expected: Array) -> None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise _Mismatch(
            f"it gave {actual.dtype} {actual.shape} instead of {expected.dtype} {expected.shape}"
        )
    if wrong := np.count_nonzero(actual != expected):
        raise _Mismatch(f"{wrong:,} of {expected.size:,} values differ from the CPU's")


def _make_scene(folder: Path, shape: tuple[int, int], decoder: Decoder) -> _Scene:
    """Write a 15-bit band as ESA would, with noise, frequent values, flat ground and nodata."""
    (height, width), random = shape, np.random.default_rng(0)
    pixels = random.integers(1, 2**15, shape).astype(np.uint16)
    frequent = random.random(shape) < 0.5
    pixels[frequent] = random.choice([700, 700 + 2**12, 2**15 - 1], frequent.sum())
    pixels[height // 4 : height // 2, : width // 2] = 1234
    pixels[: height // 8, width // 2 :] = 0
    grid = Grid(west=0, north=0, pixel_width=10, pixel_height=10, width=width, height=height)
    path = folder / "self-check.jp2"
    write_jp2(path, pixels, grid, "EPSG:32630", 10)
    raster = Raster(
        file=File(location=str(path)),
        grid=grid,
        block_height=min(_BLOCK, height),
        block_width=min(_BLOCK, width),
        driver="JP2OpenJPEG",
        dtype="uint16",
        nbytes=path.stat().st_size,
        stamp="",
    )
    scl = random.choice(np.array([4, 4, 9], np.uint8), (height // 2 - 1, width // 2 - 1))
    coarse = Grid(
        west=0, north=0, pixel_width=20, pixel_height=20, width=scl.shape[1], height=len(scl)
    )
    # The chips cross each edge and the blocks' borders, and are so few that most precincts are
    # skipped.
    starts = ([-5, min(_BLOCK, side - _SIZE) - 7, side - 9] for side in shape)
    rows, cols = (origins.reshape(-1).astype(np.int32) for origins in np.meshgrid(*starts))
    return _Scene(
        pixels=pixels,
        raster=raster,
        mask=Mask(scl=scl, grid=coarse, classes=class_table([4])),
        chips=Chips(grid=grid, rows=rows, cols=cols, size=_SIZE),
        decoder=decoder,
    )


def _check_decoder(scene: _Scene) -> bool:
    """Check one batch with every block, both whole and reduced to the chips' precincts."""
    from chipmill.pipeline.cut import cuda, device

    decoder = codec.open_decoder(on_cpu=cuda.SIMULATED)
    if decoder is None:
        return False
    whole = [(window, None) for window in windows(scene.raster)]
    reduced = [
        (plan.window, plan.wanted) for plan in needed_pieces(scene.raster, scene.chips, None)
    ]
    with BlockReader(scene.raster) as reader:
        codestreams = [reader.codestream(*block) or b"" for block in whole + reduced]
    blocks = device.decode_on_gpu(decoder, codestreams)
    for (window, wanted), block in zip(whole + reduced, blocks, strict=True):
        if block is not None:
            expected = scene.pixels[window.row :, window.col :][: window.height, : window.width]
            exact = np.ones(expected.shape, bool)
            if wanted is not None:
                exact = wanted.repeat(CELL, 0).repeat(CELL, 1)[: window.height, : window.width]
            _compare(cuda.to_host(block)[exact], expected[exact])
    return all(block is not None for block in blocks)


def _histogram(scene: _Scene, read: _Reader) -> Array:
    read_pass = ReadPass(
        rasters=[scene.raster], mask=scene.mask, keep_zeros=True, decoder=scene.decoder
    )
    (histogram,) = read(read_pass, worker.Monitor())
    return np.bincount(histogram.values.astype(np.int64), histogram.counts, 2**16)


def _chips(folder: Path, scene: _Scene, read: _Reader) -> Array:
    shape = 1, len(scene.chips.rows), _SIZE, _SIZE
    sink = PartWriter(Path(tempfile.mkdtemp(dir=folder))).add_sink("chips", "uint16", shape)
    read_pass = ReadPass(
        rasters=[scene.raster], chips=scene.chips, sink=sink, decoder=scene.decoder
    )
    read(read_pass, worker.Monitor())
    return sink.chips.copy()
