"""One tile of a JPEG 2000 file as a codestream of its own."""

from __future__ import annotations

import struct
import threading
from dataclasses import dataclass

import numpy as np

from chipmill.formats.files import Bytes
from chipmill.formats.jp2 import geometry, packets
from chipmill.formats.jp2 import header as syntax
from chipmill.formats.jp2.geometry import Need
from chipmill.formats.jp2.header import Header
from chipmill.formats.ranges import Cursor, Damaged, Unsupported, naming, read_spans
from chipmill.model.arrays import Bools, Ints
from chipmill.model.grid import Window
from chipmill.model.scene import File, Raster

_SOT = struct.Struct(">HHHIBB")
_END = syntax.EOC.to_bytes(2)
# Reading a code block's entry in a packet header takes as long as decoding this many bytes.
_ENTRY_COST = 64
# An unfinished download leaves holes. The arithmetic coder never writes such a run.
_HOLE = bytes(1024)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Body:
    """Where a tile's packets are."""

    start: int
    end: int
    lengths: Ints | None  # from PLT


def open_tiles(source: Bytes, raster: Raster) -> Tiles | None:
    """Index a raster's tiles, or return None if it is not a kind of JPEG 2000 known here.

    Raises ReadError if the file is truncated or its headers contradict themselves.
    """
    with naming(raster.file):
        try:
            header = syntax.read_header(source)
            tiles = Tiles(source, header, raster.file)
        except Unsupported:
            return None
    rows, cols = header.rows, header.cols
    agrees = (
        header.plain
        and (rows.length, cols.length) == (raster.grid.height, raster.grid.width)
        and min(rows.tile, rows.length) == min(raster.block_height, rows.length)
        and min(cols.tile, cols.length) == min(raster.block_width, cols.length)
        and raster.dtype == ("uint8" if header.bits <= 8 else "uint16")
    )
    return tiles if agrees else None


class Tiles:
    """The tiles of one file, for any number of threads."""

    def __init__(self, source: Bytes, header: Header, file: File) -> None:
        self._source, self._header, self._file = source, header, file
        self._lock = threading.Lock()
        self._places = syntax.listed_tiles(header)
        self._next = header.first_tile
        if source.read(header.end - 2, 2) != _END:
            # Either something follows the codestream or its end is lost. Walking it tells which.
            self._places = {}
            while self._step():
                pass

    def codestream(self, window: Window, wanted: Bools | None, cell: int) -> bytes | None:
        """Return the tile at `window` as a whole codestream, or None if GDAL must read it.

        `wanted` marks squares of `cell` pixels. Those decode exactly and the rest to anything,
        since all that they do not depend on is left out, unread. None wants every pixel.
        """
        rows, cols = self._header.rows, self._header.cols
        row, col = window.row // rows.tile, window.col // cols.tile
        asked = (window.row, window.row + window.height), (window.col, window.col + window.width)
        if asked != (geometry.extent(rows, row), geometry.extent(cols, col)):
            return None
        with naming(self._file):
            try:
                body = self._body(row * cols.tiles + col)
                return self._wrap(row, col, self._packets(row, col, body, wanted, cell))
            except Unsupported:
                return None

    def _step(self) -> bool:
        """Note where the next tile-part is; without TLM, only it tells where the next one is."""
        cursor = Cursor(self._source, ahead=_SOT.size)
        if cursor.read(self._next, 2) == _END:
            return False
        marker, size, tile, length, _, _ = _SOT.unpack(cursor.read(self._next, _SOT.size))
        if (marker, size) != (syntax.SOT, 10) or 0 < length < _SOT.size:
            raise Damaged(f"no tile starts at byte {self._next:,}")
        length = length or self._header.end - 2 - self._next
        if length < _SOT.size or self._next + length + 2 > self._header.end:
            raise Damaged(f"it is cut off in the tile at byte {self._next:,}")
        self._places.setdefault(tile, (self._next, length))
        self._next += length
        return True

    def _body(self, tile: int) -> _Body:
        with self._lock:
            while tile not in self._places:
                if not self._step():
                    raise Damaged(f"tile {tile} is missing")
            start, length = self._places[tile]
        cursor = Cursor(self._source, ahead=512)
        marker, _, number, stated, part, parts = _SOT.unpack(cursor.read(start, _SOT.size))
        if (marker, number) != (syntax.SOT, tile) or stated not in (0, length):
            raise Damaged(f"tile {tile} is not where its index says")
        if (part, parts) != (0, 1):
            raise Unsupported
        offset, end, tables = start + _SOT.size, start + length, []
        for marker, body in syntax.segments(cursor, offset, end, until=syntax.SOD):
            if marker not in (syntax.PLT, syntax.COM):
                raise Unsupported
            if marker == syntax.PLT:
                tables.append(body[1:])
            offset += 4 + len(body)
        lengths = syntax.packet_lengths(b"".join(tables)) if tables else None
        if lengths is not None and (lengths.min() < 1 or offset + 2 + lengths.sum() != end):
            raise Damaged(f"tile {tile} and its packet index disagree")
        return _Body(start=offset + 2, end=end, lengths=lengths)

    def _packets(self, row: int, col: int, body: _Body, wanted: Bools | None, cell: int) -> bytes:
        rows, cols, size = self._header.rows, self._header.cols, body.end - body.start
        if body.lengths is not None:
            if len(body.lengths) != geometry.count_precincts(rows, cols, row, col):
                raise Damaged("a tile has the wrong number of packets")
            if wanted is not None and not wanted.all():
                needs = geometry.needs(rows, cols, row, col, wanted, cell)
                if _pays(needs, size):
                    return self._thinned(needs, body.start, body.lengths)
        return _checked(self._source.read(body.start, size))

    def _thinned(self, needs: list[Need], start: int, lengths: Ints) -> bytes:
        ends = start + np.cumsum(lengths)
        chosen = np.concatenate([need.precincts for need in needs], axis=None)
        spans = np.column_stack([ends - lengths, ends])[chosen].tolist()
        fetched = map(_checked, read_spans(self._source, spans))
        return b"".join(
            packets.thin(next(fetched), need.code_blocks_in(*place)) if needed else packets.EMPTY
            for need in needs
            for place, needed in np.ndenumerate(need.precincts)
        )

    def _wrap(self, row: int, col: int, body: bytes) -> bytes:
        header = self._header
        top, bottom = geometry.standalone_extent(header.rows, row)
        left, right = geometry.standalone_extent(header.cols, col)
        image = right, bottom, left, top
        tile = right - left, bottom - top, left, top
        size = struct.pack(">H8IH3B", 0, *image, *tile, 1, header.bits - 1, 1, 1)
        return b"".join(
            [
                syntax.SOC.to_bytes(2),
                syntax.segment(syntax.SIZ, size),
                header.coding,
                _SOT.pack(syntax.SOT, 10, 0, _SOT.size + 2 + len(body), 0, 1),
                syntax.SOD.to_bytes(2),
                body,
                _END,
            ]
        )


def _checked(data: bytes) -> bytes:
    """Refuse packets that no encoder writes. A decoder would turn them into pixels."""
    codes = np.frombuffer(data, np.uint8)
    # After 0xFF, anything above 0x8F is a marker.
    if not data or (codes[1:][codes[:-1] == 0xFF] > 0x8F).any() or _HOLE in data:
        raise Damaged("part of its image data has been overwritten")
    return data


def _pays(needs: list[Need], size: int) -> bool:
    """Tell whether thinning a tile of `size` bytes saves more time than it takes."""
    total = entries = spared = 0.0
    for need in needs:
        if count := need.code_blocks.size * len(need.down.subbands):
            total += count
            entries += count * need.precincts.mean() if need.precincts.size else 0
            spared += count * (1 - need.code_blocks.mean())
    return entries * _ENTRY_COST * total <= spared * size
