"""Fetching the packets of a tile that the wanted pixels depend on."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from chipmill.io.files import Bytes
from chipmill.io.jp2 import geometry, packets
from chipmill.io.jp2 import header as syntax
from chipmill.io.jp2.geometry import Extent
from chipmill.io.jp2.header import TILE_PART, MainHeader
from chipmill.io.jp2.tile_index import END, HEADER_BYTES, TileIndex, remote_index
from chipmill.io.ranges import Cursor, Damaged, Unsupported, read_spans
from chipmill.io.remote import RemoteBytes
from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.grid import Window
from chipmill.model.scene import Raster

_LARGE = "very large tiles"


@dataclass(slots=True, kw_only=True)
class Tile:
    """The packets of one tile that its wanted cells depend on."""

    header: MainHeader
    rows: Extent
    cols: Extent
    wanted: Bools
    data: Array
    bands: Array
    lengths: Ints  # of each packet in `data`: 0 if it was left out, and -1 without an index
    in_lanes: bool = False  # whether our SIMD decoder decodes it, instead of OpenJPEG
    _blocks: Array | None = field(default=None, init=False)

    @property
    def blocks(self) -> Array:
        """The code blocks that are needed. Raises `Damaged` if the packets are invalid."""
        if self._blocks is None:
            corner = self.rows[0], self.cols[0]
            found = packets.find_blocks(self.data, self.bands, self.lengths, corner, self.wanted)
            self._blocks = found
        return self._blocks


class Tiles:
    """A thread-safe reader of one file's tiles.

    `Damaged` means that the file is truncated or contradicts itself, and `Unsupported` that GDAL
    must read the file or the tile.
    """

    def __init__(self, source: Bytes, raster: Raster) -> None:
        self._source, codestream = source, syntax.read_codestream(source)
        first, end = codestream.first_tile, codestream.end
        if isinstance(source, RemoteBytes):
            self._index = remote_index(raster.file.location, source.stamp, first, end)
        else:
            self._index = TileIndex(first, end)
        if source.read(end - 2, 2) != END:
            # Either something follows the codestream or its end is lost. Walking it tells which.
            self._index.walk(source)
        self._header = header = syntax.read_main_header(codestream)
        self._count = header.rows.tiles * header.cols.tiles
        self._index.add_listed(codestream, self._count)
        rows, cols, grid = header.rows, header.cols, raster.grid
        if (rows.length, cols.length, header.dtype) != (grid.height, grid.width, raster.dtype):
            raise Unsupported("headers that GDAL interprets differently")
        # GDAL shows a very large tile as several blocks.
        for axis, block in (rows, raster.block_height), (cols, raster.block_width):
            if min(axis.tile, axis.length) != min(block, axis.length):
                raise Unsupported(_LARGE)

    def fetch(self, window: Window, wanted: Bools | None) -> Tile:
        """Read the tile at `window`. Packets that no wanted cell depends on are not read."""
        header = self._header
        row, col = window.row // header.rows.tile, window.col // header.cols.tile
        rows, cols = header.rows.extent(row), header.cols.extent(col)
        asked = (window.row, window.row + window.height), (window.col, window.col + window.width)
        if asked != (rows, cols):
            raise Unsupported(_LARGE)
        start, end, lengths = self._body(row * header.cols.tiles + col)
        count = sum(geometry.count_packets(header, rows, cols))
        if count > end - start or (lengths is not None and len(lengths) != count):
            raise Damaged("a tile has the wrong number of packets")
        wanted = np.ones(window.cells, bool) if wanted is None else np.ascontiguousarray(wanted)
        bands, needed = geometry.list_bands(header, rows, cols, wanted)
        if lengths is None:
            lengths, spans = np.full(count, -1), [[start, end]]
        else:
            needed |= wanted.all()
            edges = start + np.concatenate([[0], np.cumsum(lengths)])
            spans = edges[np.diff(needed, prepend=False, append=False)].reshape(-1, 2).tolist()
            lengths = lengths * needed
        data = np.frombuffer(b"".join(read_spans(self._source, spans)), np.uint8)
        if packets.is_overwritten(data) and packets.is_overwritten(_drop_empty(data, lengths)):
            raise Damaged("part of its image data has been overwritten")
        return Tile(
            header=header,
            rows=rows,
            cols=cols,
            wanted=wanted,
            data=data,
            bands=bands,
            lengths=lengths,
        )

    def _body(self, tile: int) -> tuple[int, int, Ints | None]:
        """Return where a tile's packets start and end, and their lengths if it lists them."""
        start, length, first_bytes = self._index.locate(self._source, tile, self._count)
        cursor = Cursor(self._source, ahead=HEADER_BYTES, start=start, held=first_bytes)
        marker, _, number, stated, part, parts = TILE_PART.unpack(
            cursor.read(start, TILE_PART.size)
        )
        if (marker, number) != (syntax.SOT, tile) or stated not in (0, length):
            raise Damaged(f"tile {tile} is not where its index says")
        if (part, parts) != (0, 1):
            raise Unsupported("tiles in several parts")
        offset, end, tables = start + TILE_PART.size, start + length, []
        for marker, body in syntax.segments(cursor, offset, end, until=syntax.SOD):
            if marker not in (syntax.PLT, syntax.COM):
                raise Unsupported("coding options in their tile headers")
            if marker == syntax.PLT:
                tables.append(body[1:])
            offset += 4 + len(body)
        lengths = syntax.packet_lengths(b"".join(tables)) if tables else None
        if lengths is not None and (lengths.min() < 1 or offset + 2 + lengths.sum() != end):
            raise Damaged(f"tile {tile} and its packet index disagree")
        return offset + 2, end, lengths


def _drop_empty(data: Array, lengths: Ints) -> Array:
    """Remove the empty packets, because a long run of them is a valid run of zeros."""
    return np.delete(data, np.cumsum(lengths)[lengths == 1] - 1)
