"""Choose the reader of a raster."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from chipmill.io.cells import Rectangle
from chipmill.io.files import open_bytes
from chipmill.io.ranges import Fetched, Unsupported, naming
from chipmill.io.readers.cube import CubeReader
from chipmill.io.readers.gdal import GdalReader, HugeTiles, is_huge
from chipmill.io.readers.mosaic import MosaicReader
from chipmill.io.readers.protocol import Reader
from chipmill.io.readers.tiff import TiffReader
from chipmill.io.sidecars import is_gzipped
from chipmill.io.tiff import index_pieces
from chipmill.model.scene import Decoder, Raster


@contextmanager
def open_reader(raster: Raster, decoder: Decoder) -> Iterator[Reader]:
    """Open a raster with the quickest reader that can read it."""
    with ExitStack() as stack:
        with naming(raster.file):
            reader = _choose(raster, decoder, stack)
        yield reader


def _choose(raster: Raster, decoder: Decoder, stack: ExitStack) -> Reader:
    if raster.pieces:
        return MosaicReader(raster, partial(open_reader, decoder=decoder))
    if raster.selector:
        return CubeReader(raster, raster.selector)
    source = stack.enter_context(open_bytes(raster.file))
    tiles = None
    is_plain = not is_gzipped(raster.file)
    if raster.driver == "GTiff" and is_plain:
        with suppress(Unsupported):
            tiles = index_pieces(source, raster)

    def fetch(tile: Rectangle, index: int) -> Fetched | None:
        if tiles is None or not raster.file.remote:
            return None
        return Fetched(source, tiles.spans(*tile, [index - 1]))

    # GDAL presents some single-strip files as rows, and decodes from the strip's start to reach
    # each row.
    shape = raster.block_height, raster.block_width
    if tiles and tiles.compressed:
        shape = tiles.height, tiles.width
    huge = HugeTiles(*shape, fetch) if is_huge(*shape) else None
    gdal = stack.enter_context(closing(GdalReader(raster, huge)))
    if raster.is_jp2 and is_plain:
        # Imported here, since it brings numba to a process that may need none.
        from chipmill.io.readers.jp2 import Jp2Reader

        return Jp2Reader(source, raster, decoder, gdal)
    if tiles and not huge:
        return TiffReader(source, raster, tiles, gdal)
    return gdal
