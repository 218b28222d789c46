"""Where a TIFF's tiles or strips are, and inflating them in half the time that GDAL takes."""

from __future__ import annotations

import io
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import numpy as np

from chipmill.errors import WorkError
from chipmill.io.files import Bytes
from chipmill.io.ranges import Damaged, Stream, Unsupported, read_spans
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.grid import Window
from chipmill.model.scene import Raster

_NONE, _DEFLATE = 1, (8, 32946)  # values of TIFF's Compression tag
_MOST_SAMPLES = 64
_MASK = 4  # the subfile type of a mask
_MOST_PAGES = 32

_reading = threading.local()


@dataclass(frozen=True, slots=True, kw_only=True)
class TiffIndex:
    """An index of an image's tiles. A strip counts as a tile of the image's width."""

    height: int
    width: int
    offsets: Ints  # by plane, row and column
    sizes: Ints  # 0 for a tile that a sparse file leaves out
    compressed: bool
    inflatable: bool  # whether `inflate` knows their encoding
    dtype: np.dtype[Any]
    samples: int  # interleaved in a tile
    differenced: bool

    def spans(
        self, rows: Sequence[int], cols: Sequence[int], bands: Sequence[int]
    ) -> list[tuple[int, int]]:
        """Return the start and end byte of each tile that overlaps a rectangle of pixels."""
        down = range(rows[0] // self.height, -(-rows[1] // self.height))
        across = range(cols[0] // self.width, -(-cols[1] // self.width))
        planes = bands if len(self.offsets) > 1 else [0]
        return [self.span(*place) for place in product(planes, down, across)]

    def span(self, plane: int, row: int, col: int) -> tuple[int, int]:
        """Return the start and end byte of one tile."""
        # Indexing with arrays would release the GIL, which is slow while many threads fetch.
        start = self.offsets.item(plane, row, col)
        return start, start + self.sizes.item(plane, row, col)

    def can_inflate(self, window: Window, needed: Bools) -> bool:
        """Tell whether `inflate` can decode the needed tiles of a window.

        A tile that a sparse file leaves out is left to GDAL, which knows how to fill it.
        """
        if not self.inflatable:
            return False
        top, left = window.row // self.height, window.col // self.width
        sizes = self.sizes[:, top : top + needed.shape[0], left : left + needed.shape[1]]
        return bool(sizes.all() or sizes[:, needed].all())


def read_tags(source: Bytes, *, masks: bool = False) -> Any:
    """Return tifffile's page of the first image, with the values of all its tags read.

    With `masks`, also read the directories in which GDAL looks for the image's mask.
    """
    try:
        with open_tiff(io.BufferedReader(Stream(source), 4096)) as file:
            page = file.pages.first
            later: Any = islice(file.pages, 1, _MOST_PAGES if masks else 1)
            for each in (page, *(each for each in later if each.subfiletype == _MASK)):
                for tag in each.tags:
                    tag.value  # noqa: B018 (it is loaded on first use)
    except WorkError:
        raise
    except Exception as error:  # a damaged directory raises nearly any kind
        raise Unsupported from error
    return page


@contextmanager
def open_tiff(file: Any) -> Iterator[Any]:
    """Open a file in tifffile without its log, since GDAL or chipmill will report any fault."""
    import tifffile

    tifffile.logger().addFilter(_is_not_ours)
    _reading.tags = True
    try:
        with tifffile.TiffFile(file) as opened:
            yield opened
    finally:
        _reading.tags = False


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not getattr(_reading, "tags", False)


def index_pieces(source: Bytes, raster: Raster) -> TiffIndex:
    """Index a TIFF's tiles or strips. Raises `Damaged` if one lies past the file's end."""
    page, grid = read_tags(source), raster.grid
    sizes_stated = page.tilelength, page.tilewidth, page.rowsperstrip, page.samplesperpixel
    if (page.imagelength, page.imagewidth) != (grid.height, grid.width) or not all(
        isinstance(size, int) for size in sizes_stated
    ):
        raise Unsupported
    height = page.tilelength or min(page.rowsperstrip, grid.height)
    width = page.tilewidth or grid.width
    samples, apart = page.samplesperpixel, page.planarconfig == 2
    if height < 1 or width < 1 or not raster.index <= samples <= _MOST_SAMPLES:
        raise Unsupported
    shape = samples if apart else 1, -(-grid.height // height), -(-grid.width // width)
    try:
        # No file is this long, and sums of such numbers cannot wrap.
        both = np.array([page.dataoffsets, page.databytecounts], np.uint64).clip(max=2**60)
        offsets, sizes = both.astype(np.int64).reshape(2, *shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise Unsupported from error
    dtype = np.dtype(raster.dtype).newbyteorder(page.parent.byteorder)
    if page.compression == _NONE:
        # GDAL ignores wrong sizes in an uncompressed file, and always reads a whole tile.
        most = height * width * (1 if apart else samples) * dtype.itemsize
        sizes = np.where(offsets > 0, min(most, source.size), 0)
    elif (end := int((offsets + sizes).max())) > source.size:
        raise Damaged(f"it is cut off before byte {end:,}")
    return TiffIndex(
        height=height,
        width=width,
        offsets=offsets,
        sizes=sizes,
        compressed=page.compression != _NONE,
        inflatable=page.compression in _DEFLATE
        and (height, width) == (raster.block_height, raster.block_width)
        and page.bitspersample == 8 * dtype.itemsize
        and page.photometric in range(4)
        and page.fillorder == 1
        and page.predictor in (1, 2),
        dtype=dtype,
        samples=1 if apart else samples,
        differenced=page.predictor == 2,
    )


def inflate(
    source: Bytes,
    tiles: TiffIndex,
    window: Window,
    needed: Bools,
    rows: range,
    bands: Sequence[int],
) -> list[Array]:
    """Decode bands, numbered from 0, in a window that starts at a tile's corner.

    `needed` marks the window's tiles to decode, and `rows` gives the window's rows. Each tile is
    inflated once for all the bands that it holds, and to its end, where its checksum is.
    """
    if tiles.samples > 1:
        return _inflate_plane(source, tiles, window, needed, rows, 0, bands)
    return [_inflate_plane(source, tiles, window, needed, rows, band, [0])[0] for band in bands]


def _inflate_plane(
    source: Bytes,
    tiles: TiffIndex,
    window: Window,
    needed: Bools,
    rows: range,
    plane: int,
    samples: Sequence[int],
) -> list[Array]:
    top, left = window.row // tiles.height, window.col // tiles.width
    places = [(i, j) for i, row in enumerate(needed.tolist()) for j, flag in enumerate(row) if flag]
    fetched = read_spans(source, [tiles.span(plane, top + i, left + j) for i, j in places])
    if places and needed.size == 1 and window.width == tiles.width:
        return _inflate_tile(next(fetched), tiles, window.height, slice(None), samples)
    pixels = np.zeros((len(samples), window.height, window.width), tiles.dtype.newbyteorder("="))
    for (i, j), data in zip(places, fetched, strict=True):
        top, left = i * tiles.height, j * tiles.width
        targets = pixels[:, top : top + tiles.height, left : left + tiles.width]
        tile_rows = slice(max(0, rows.start - top), max(0, rows.stop - top))
        bands = _inflate_tile(data, tiles, targets.shape[1], tile_rows, samples)
        for target, band in zip(targets, bands, strict=True):
            target[tile_rows] = band[:, : target.shape[1]]
    return list(pixels)


def _inflate_tile(
    data: bytes, tiles: TiffIndex, height: int, rows: slice, samples: Sequence[int]
) -> list[Array]:
    import imagecodecs

    tile = np.empty((tiles.height, tiles.width, tiles.samples), tiles.dtype)
    try:
        length = len(imagecodecs.deflate_decode(data, out=tile.reshape(-1).view(np.uint8).data))
    except imagecodecs.DeflateError:
        raise Damaged("a block of pixels fails its checksum or does not inflate") from None
    if length < tile[:height].nbytes:
        raise Damaged("a block of pixels is cut short")
    native = tiles.dtype.newbyteorder("=")
    bands = [np.ascontiguousarray(tile[:height][rows, :, sample], native) for sample in samples]
    if tiles.differenced:
        for band in bands:
            bits = band.view(f"u{band.itemsize}")  # floats too are differenced as whole numbers
            imagecodecs.delta_decode(bits, axis=-1, out=bits)
    return bands
