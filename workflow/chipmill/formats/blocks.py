"""Rasters, read one block at a time and no more of a block than is wanted."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby
from typing import Any, Self

import numpy as np

from chipmill.formats import jp2, tiff_index
from chipmill.formats.files import damaged, open_bytes, open_raster
from chipmill.formats.ranges import Unsupported, naming
from chipmill.model.arrays import Array, Bools
from chipmill.model.grid import Window
from chipmill.model.scene import Raster

CELL = 16

_SIDE = 1024
# A file stored in larger pieces than this, such as one strip, is too big to hand out whole.
_LARGEST_PIECE = 4096 * 4096
# Decoding such a piece takes memory in proportion, so a process does one at a time.
_UNPACKING = threading.Lock()


def block_shape(raster: Raster) -> tuple[int, int]:
    """Return the height and width of the blocks that tile the raster from (0, 0).

    A block is a JP2's codestream tile, or about a megapixel of a GeoTIFF's tiles or strips.
    """
    height, width = raster.block_height, raster.block_width
    if height * width > _LARGEST_PIECE:
        return _SIDE, _SIDE
    if raster.driver.startswith("JP2"):
        return height, width
    width *= max(1, min(_SIDE // width, -(-raster.grid.width // width)))
    return height * max(1, _SIDE**2 // (height * width)), width


class BlockReader:
    """Reads one raster's blocks, for any number of threads, while its `with` block lasts.

    Each read uses the calling thread alone and decodes without the GIL. Damage and truncation
    raise a `ReadError` that names the file.
    """

    def __init__(self, raster: Raster) -> None:
        self._raster = raster
        self._open = ExitStack()
        self._tiles: jp2.Tiles | None = None
        self._pieces: tiff_index.Pieces | None = None
        self._unpacked: dict[int, int] = {}  # file descriptors, by band

    def __enter__(self) -> Self:
        raster = self._raster
        with ExitStack() as stack:
            self._source = stack.enter_context(open_bytes(raster.file))
            if raster.driver.startswith("JP2"):
                self._tiles = jp2.open_tiles(self._source, raster)
            else:
                with naming(raster.file), suppress(Unsupported):
                    self._pieces = tiff_index.index_pieces(self._source, raster)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._unpacked.clear()
        self._open.close()

    def read(self, window: Window, wanted: Bools | None = None) -> Array:
        """Return one block, clipped at the raster's edge, with a tagged nodata as 0.

        `wanted` marks squares of `CELL` pixels from the window's corner. Pixels in those are
        exact and the others are unspecified. None wants them all.
        """
        return self.read_bands(window, [self._raster.index], wanted)[0]

    def read_bands(
        self, window: Window, indexes: Sequence[int], wanted: Bools | None = None
    ) -> list[Array]:
        """Do as `read` for several bands of the raster's file, decoding what they share once."""
        if wanted is not None and wanted.shape != _cells(window):
            raise ValueError(f"{wanted.shape} cells do not cover {window}")
        bands = self._decode(window, indexes, wanted)
        for pixels in bands if self._raster.nodata else ():
            pixels[pixels == self._raster.nodata] = 0
        return bands

    def codestream(self, window: Window, wanted: Bools | None = None) -> bytes | None:
        """Return a block as a JPEG 2000 codestream for another decoder, or None to use `read`.

        It decodes to what `read` returns, except that a tagged nodata is left as it is.
        """
        return self._tiles.codestream(window, wanted, CELL) if self._tiles else None

    def _decode(self, window: Window, indexes: Sequence[int], wanted: Bools | None) -> list[Array]:
        raster, pieces = self._raster, self._pieces
        height, width = raster.block_height, raster.block_width
        # GDAL shows some single strips as rows, each of which it reaches from the strip's start.
        if max(height * width, pieces.height * pieces.width if pieces else 0) > _LARGEST_PIECE:
            return [self._read_unpacked(window, index) for index in indexes]
        if (codestream := self.codestream(window, wanted)) is not None:
            return [self._decode_codestream(codestream) for _ in indexes]
        if window.row % height or window.col % width:
            height, width = window.height, window.width
            pieces = None
        needed = _needed(window, wanted, height, width)
        if pieces and pieces.inflatable:
            with naming(raster.file):
                return tiff_index.inflate(
                    self._source, pieces, window, needed, [index - 1 for index in indexes]
                )
        pixels = np.zeros((len(indexes), window.height, window.width), raster.dtype)
        with open_raster(raster.file) as dataset:
            self._check(dataset.shape)
            for rows, cols in _rectangles(needed, height, width):
                place = pixels[:, rows, cols]
                top, left = window.row + rows.start, window.col + cols.start
                bounds = (top, top + place.shape[1]), (left, left + place.shape[2])
                place[:] = dataset.read(list(indexes), window=bounds)
        return list(pixels)

    def _decode_codestream(self, codestream: bytes) -> Array:
        import imagecodecs

        try:
            return imagecodecs.jpeg2k_decode(codestream, numthreads=1)
        except imagecodecs.Jpeg2kError as error:
            raise damaged(self._raster.file, f"a tile does not decode ({error})") from None

    def _check(self, shape: tuple[int, int]) -> None:
        if shape != (self._raster.grid.height, self._raster.grid.width):
            raise damaged(self._raster.file, "its size has changed since it was first opened")

    def _read_unpacked(self, window: Window, index: int) -> Array:
        with _UNPACKING:
            if index not in self._unpacked:
                self._unpacked[index] = self._unpack(index)
        pixels = np.empty((window.height, window.width), self._raster.dtype)
        for number, row in enumerate(pixels, window.row):
            start = (number * self._raster.grid.width + window.col) * pixels.itemsize
            row[:] = np.frombuffer(os.pread(self._unpacked[index], row.nbytes, start), pixels.dtype)
        return pixels

    def _unpack(self, index: int) -> int:
        """Decode the whole band once, into a nameless temporary file."""
        raster, grid = self._raster, self._raster.grid
        scratch = self._open.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # GDAL keeps the last piece only, so pieces side by side are read in one call.
        step = raster.block_height if raster.block_width < grid.width else _SIDE
        with open_raster(raster.file) as dataset:
            self._check(dataset.shape)
            for top in range(0, grid.height, step):
                rows = top, min(top + step, grid.height)
                scratch.write(dataset.read(index, window=(rows, (0, grid.width))))
        scratch.flush()
        return scratch.fileno()


def _cells(window: Window) -> tuple[int, int]:
    return -(-window.height // CELL), -(-window.width // CELL)


def _needed(window: Window, wanted: Bools | None, height: int, width: int) -> Bools:
    """Tell which of a window's pieces, of the given size, share a pixel with a wanted cell."""
    down, across = _overlaps(window.height, height), _overlaps(window.width, width)
    if wanted is None:
        return np.ones((len(down), len(across)), np.bool_)
    return down @ wanted @ across.T


def _overlaps(length: int, piece: int) -> Bools:
    starts, cells = np.arange(0, length, piece)[:, None], np.arange(0, length, CELL)
    return (cells < starts + piece) & (starts < cells + CELL)


def _rectangles(needed: Bools, height: int, width: int) -> Iterator[tuple[slice, slice]]:
    """Cover the needed pieces with few rectangles of pixels."""
    for flags, rows in _runs(needed.tolist(), height):
        yield from ((rows, cols) for flag, cols in _runs(flags, width) if flag)


def _runs(values: list[Any], size: int) -> Iterator[tuple[Any, slice]]:
    start = 0
    for value, run in groupby(values):
        stop = start + size * len(list(run))
        yield value, slice(start, stop)
        start = stop
