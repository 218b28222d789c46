"""Rasters, read one block at a time and no more of a block than is wanted."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from chipmill.model.arrays import Array, Bools
from chipmill.model.codes import code_type
from chipmill.model.grid import CELL, Window
from chipmill.model.scene import Decoder, Raster
from chipmill.rasters import gdal, tiff
from chipmill.rasters.files import damaged, open_bytes
from chipmill.rasters.ranges import Unsupported, naming
from chipmill.rasters.validity import coded

if TYPE_CHECKING:
    from chipmill.rasters.jp2.reader import Jp2Reader
    from chipmill.rasters.jp2.tiles import Tile

R = TypeVar("R", bound="Request")

# Wanted cells that fill the lanes well, counting each block as a few more: two of ESA's whole
# blocks, or sixteen with a chip each.
_BATCH_CELLS, _BLOCK_CELLS = 2 * 4096, 512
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


def windows(raster: Raster) -> Iterator[Window]:
    """Yield the raster's blocks, row by row."""
    shape, grid = block_shape(raster), raster.grid
    for row, col in np.ndindex(-(-grid.height // shape[0]), -(-grid.width // shape[1])):
        yield grid.block(row, col, shape)


@dataclass(frozen=True, slots=True)
class Request:
    """One block of some bands of a file.

    `wanted` marks squares of `CELL` pixels from the window's corner. Pixels in those come out
    exact, and the others as anything. None wants them all.
    """

    reader: BlockReader
    window: Window
    indexes: Sequence[int]
    wanted: Bools | None

    def __post_init__(self) -> None:
        if self.wanted is not None and self.wanted.shape != self.window.cells:
            raise ValueError(f"{self.wanted.shape} cells do not cover {self.window}")

    @property
    def cost(self) -> float:
        """Its share of a batch that is worth reading together."""
        down, across = self.window.cells
        cells = down * across if self.wanted is None else np.count_nonzero(self.wanted)
        return (cells + min(_BLOCK_CELLS, down * across)) / _BATCH_CELLS


def read_together(requests: Sequence[Request]) -> Generator[list[Array], None, None]:
    """Yield the codes of each request's bands. JP2 tiles share the decoder's lanes.

    It uses the calling thread alone, and decodes without the GIL. Damage and truncation raise a
    `ReadError` that names the file.
    """
    tiles = [request.reader.tile(request.window, request.wanted) for request in requests]
    with closing(_decode([tile for tile in tiles if tile])) as decoded:
        for request, tile in zip(requests, tiles, strict=True):
            if request.reader.raster.pieces:
                yield _read_across_files(request)
                continue
            with naming(request.reader.raster.file):
                bands = request.reader.codes(request, next(decoded) if tile else None)
            yield bands


def _read_across_files(request: Request) -> list[Array]:
    """Files are opened for each block, since there may be more than a process may hold.

    Where they overlap, the first with data counts.
    """
    raster, window = request.reader.raster, request.window
    bands = np.zeros((len(request.indexes), window.height, window.width), code_type(raster.held))
    for piece in raster.pieces:
        row, col = raster.grid.offset_of(piece.grid)
        top, left = max(window.row, row), max(window.col, col)
        height = min(window.row + window.height, row + piece.grid.height) - top
        width = min(window.col + window.width, col + piece.grid.width) - left
        if height > 0 and width > 0:
            own = Window(row=top - row, col=left - col, height=height, width=width)
            wanted = _wanted_in(own, top - window.row, left - window.col, request.wanted)
            if wanted is not None and not wanted.any():
                continue
            with BlockReader(replace(piece, held=raster.held), request.reader.decoder) as reader:
                (found,) = read_together([Request(reader, own, request.indexes, wanted)])
            place = bands[:, top - window.row :, left - window.col :][:, :height, :width]
            np.copyto(place, np.array(found), where=place == 0)
    return list(bands)


def _wanted_in(part: Window, top: int, left: int, wanted: Bools | None) -> Bools | None:
    """Carry a window's wanted cells over to a part of it, which starts at this pixel."""
    if wanted is None:
        return None
    for axis, (start, count) in enumerate(zip((top, left), part.cells, strict=True)):
        firsts = start + CELL * np.arange(count)
        ends = (
            wanted.take(each // CELL, axis, mode="clip") for each in (firsts, firsts + CELL - 1)
        )
        wanted = np.logical_or(*ends)
    return wanted


def _decode(tiles: list[Tile]) -> Generator[Array, None, None]:
    from chipmill.rasters.jp2.decoder import decode

    yield from decode(tiles)


def batched(requests: Iterable[R]) -> Iterator[list[R]]:
    """Group requests for `read_together`."""
    batch, cost = [], 0.0
    for request in requests:
        batch.append(request)
        if (cost := cost + request.cost) >= 1:
            yield batch
            batch, cost = [], 0.0
    if batch:
        yield batch


class BlockReader:
    """Reads one raster's blocks, for any number of threads, while its `with` block lasts."""

    def __init__(self, raster: Raster, decoder: Decoder = "auto") -> None:
        self.raster, self.decoder = raster, decoder
        self._open = ExitStack()
        self._jp2: Jp2Reader | None = None
        self._pieces: tiff.TiffIndex | None = None
        self._unpacked: dict[int, int] = {}  # file descriptors, by band
        self._copy, self._copying = "", threading.Lock()

    def __enter__(self) -> Self:
        raster = self.raster
        if raster.pieces:
            return self
        with ExitStack() as stack, naming(raster.file):
            self._source = stack.enter_context(open_bytes(raster.file))
            if raster.driver.startswith("JP2"):
                # Imported here, since it brings numba to a process that may need none.
                from chipmill.rasters.jp2.reader import Jp2Reader

                self._jp2 = Jp2Reader(self._source, raster, self.decoder)
            elif raster.driver == "GTiff":
                with suppress(Unsupported):
                    self._pieces = tiff.index_pieces(self._source, raster)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._unpacked.clear()
        self._copy = ""
        self._open.close()

    def request(self, window: Window, wanted: Bools | None = None) -> Request:
        return Request(self, window, [self.raster.index], wanted)

    def read(self, window: Window, wanted: Bools | None = None) -> Array:
        """Return one block by itself, clipped at the raster's edge."""
        ((pixels,),) = read_together([self.request(window, wanted)])
        return pixels

    def codestream(self, window: Window, wanted: Bools | None = None) -> bytes | None:
        """Return a block as a JPEG 2000 codestream for another decoder, or None to use `read`.

        It decodes to what `read` returns, except that a tagged nodata is left as it is.
        """
        with naming(self.raster.file):
            return self._jp2.codestream(window, wanted) if self._jp2 else None

    def tile(self, window: Window, wanted: Bools | None) -> Tile | None:
        """Fetch a block of a JP2, or return None if `codes` must read it."""
        with naming(self.raster.file):
            return self._jp2.tile(window, wanted) if self._jp2 else None

    def codes(self, request: Request, decoded: Array | None) -> list[Array]:
        """Finish a request, whose pixels the JP2 decoder may have given."""
        raster, mask = self.raster, None
        if decoded is not None:
            bands = [decoded] * len(request.indexes)
        elif raster.mask:
            *bands, mask = self._read_pieces(
                replace(request, indexes=[*request.indexes, raster.mask])
            )
        else:
            bands = self._read_pieces(request)
        if raster.mask == 0:
            w = request.window
            with self._in_gdal(None, ()) as dataset:
                place = (w.row, w.row + w.height), (w.col, w.col + w.width)
                mask = dataset.read_masks(1, window=place)
        return [coded(raster, pixels, mask) for pixels in bands]

    def _read_pieces(self, request: Request) -> list[Array]:
        """Inflate a GeoTIFF's tiles or strips, or leave the block to GDAL."""
        raster, pieces, window, indexes = self.raster, self._pieces, request.window, request.indexes
        height, width = raster.block_height, raster.block_width
        # GDAL shows some single strips as rows, each of which it reaches from the strip's start.
        stored = pieces.height * pieces.width if pieces and pieces.compressed else 0
        if max(height * width, stored) > _LARGEST_PIECE:
            return [self._read_unpacked(window, index) for index in indexes]
        if window.row % height or window.col % width:
            height, width = window.height, window.width
            pieces = None
        needed = _needed(window, request.wanted, height, width)
        if pieces and pieces.inflatable:
            bands = [index - 1 for index in indexes]
            return tiff.inflate(self._source, pieces, window, needed, bands)
        pixels = np.zeros((len(indexes), window.height, window.width), raster.dtype)
        parts = []
        for rows, cols in _rectangles(needed, height, width):
            place = pixels[:, rows, cols]
            top, left = window.row + rows.start, window.col + cols.start
            parts.append((place, ((top, top + place.shape[1]), (left, left + place.shape[2]))))
        with self._in_gdal([bounds for _, bounds in parts], indexes) as dataset:
            self._check(dataset.shape)
            for place, bounds in parts:
                place[:] = dataset.read(list(indexes), window=bounds)
        return list(pixels)

    @contextmanager
    def _in_gdal(self, rectangles: list[Any] | None, indexes: Sequence[int]) -> Iterator[Any]:
        file = self.raster.file
        if not file.remote:
            opened = gdal.open_raster(file)
        elif self._pieces and rectangles is not None:
            bands = [index - 1 for index in indexes]
            spans = [s for rows, cols in rectangles for s in self._pieces.spans(rows, cols, bands)]
            opened = gdal.open_raster(file, spans)
        else:
            # Nothing says where the pixels are, so the file is fetched whole, once.
            with self._copying:
                self._copy = self._copy or self._open.enter_context(gdal.local_copy(file, None))
            opened = gdal.open_path(file, self._copy)
        with opened as dataset:
            yield dataset

    def _check(self, shape: tuple[int, int]) -> None:
        if shape != (self.raster.grid.height, self.raster.grid.width):
            raise damaged(self.raster.file, "its size has changed since it was first opened")

    def _read_unpacked(self, window: Window, index: int) -> Array:
        with _UNPACKING:
            if index not in self._unpacked:
                self._unpacked[index] = self._unpack(index)
        pixels = np.empty((window.height, window.width), self.raster.dtype)
        for number, row in enumerate(pixels, window.row):
            start = (number * self.raster.grid.width + window.col) * pixels.itemsize
            row[:] = np.frombuffer(os.pread(self._unpacked[index], row.nbytes, start), pixels.dtype)
        return pixels

    def _unpack(self, index: int) -> int:
        """Decode the whole band once, into a nameless temporary file."""
        raster, grid = self.raster, self.raster.grid
        scratch = self._open.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # GDAL keeps the last piece only, so pieces side by side are read in one call.
        step = raster.block_height if raster.block_width < grid.width else _SIDE
        with gdal.open_raster(raster.file) as dataset:
            self._check(dataset.shape)
            for top in range(0, grid.height, step):
                rows = top, min(top + step, grid.height)
                scratch.write(dataset.read(index, window=(rows, (0, grid.width))))
        scratch.flush()
        return scratch.fileno()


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
