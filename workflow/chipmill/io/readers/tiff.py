"""Read a GeoTIFF by its own index of tiles or strips."""

from __future__ import annotations

from chipmill.io.cells import needed_rectangles
from chipmill.io.files import Bytes
from chipmill.io.ranges import Fetched, runs_of
from chipmill.io.readers.gdal import GdalReader
from chipmill.io.readers.protocol import Reader, Selection
from chipmill.io.remote import is_held
from chipmill.io.tiff import TiffIndex, inflate
from chipmill.io.traffic import Traffic
from chipmill.model.arrays import Array
from chipmill.model.scene import Raster


class TiffReader(Reader):
    """Fetches only the needed tiles. It inflates deflate tiles, and GDAL decodes the others."""

    def __init__(self, source: Bytes, raster: Raster, tiles: TiffIndex, gdal: GdalReader) -> None:
        self._source, self._raster, self._tiles, self._gdal = source, raster, tiles, gdal

    def fetch(self, selection: Selection) -> Fetched | None:
        return Fetched(self._source, self._spans(selection)) if self._raster.file.remote else None

    def traffic(self, selection: Selection) -> Traffic:
        runs = runs_of(self._spans(selection), self._source.size)
        runs = [run for run in runs if not is_held(self._raster.file, *run)]
        tiles = Traffic(len(runs), sum(end - start for start, end in runs))
        return tiles + self._gdal.traffic(selection) if self._raster.mask == 0 else tiles

    def _spans(self, selection: Selection) -> list[tuple[int, int]]:
        bands = self._bands(selection)
        _, rectangles = needed_rectangles(self._raster, selection.window, selection.wanted)
        return [span for rows, cols in rectangles for span in self._tiles.spans(rows, cols, bands)]

    def decode(self, selection: Selection, fetched: Fetched | None) -> list[Array]:
        window, tiles = selection.window, self._tiles
        needed, _ = needed_rectangles(self._raster, window, selection.wanted)
        if needed is None or not tiles.can_inflate(window, needed):
            return self._gdal.decode(selection, fetched)
        source, bands = fetched or self._source, self._bands(selection)
        pixels = inflate(source, tiles, window, needed, selection.rows, bands)
        return self._gdal.codes(selection, pixels)

    def _bands(self, selection: Selection) -> list[int]:
        return [index - 1 for index in self._gdal.indexes_with_mask(selection)]
