"""The boxes and marker segments of a JPEG 2000 file (ITU-T T.800, annexes A and I)."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from chipmill.formats.files import Bytes
from chipmill.formats.ranges import Cursor, Damaged, Unsupported
from chipmill.model.arrays import Ints

SOC, SIZ, COD, TLM, PLM, PLT = 0xFF4F, 0xFF51, 0xFF52, 0xFF55, 0xFF57, 0xFF58
QCD, COM, SOT, SOD, EOC = 0xFF5C, 0xFF64, 0xFF90, 0xFF93, 0xFFD9

_SIGNATURE = b"\x00\x00\x00\x0cjP  \r\n\x87\n"
_MOST_PARTS = 4096  # boxes in a file, or segments in a header
_SIZ = struct.Struct(">H8IH3B")


@dataclass(frozen=True, slots=True, kw_only=True)
class Axis:
    """How the image is cut up along its rows, or along its columns."""

    length: int
    tile: int
    code_block: int
    precincts: tuple[int, ...]  # by resolution, coarsest first

    @property
    def tiles(self) -> int:
        return -(-self.length // self.tile)

    @property
    def levels(self) -> int:
        return len(self.precincts) - 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Header:
    """The main header of a codestream with one unsigned, reversibly coded component."""

    rows: Axis
    cols: Axis
    bits: int
    # One layer, packets by resolution and then by place, and no optional coding modes.
    plain: bool
    coding: bytes  # the COD and QCD segments, whole
    tile_lengths: bytes  # the TLM segments' entries, in order
    tile_length_style: int
    first_tile: int  # offsets in the file
    end: int


def read_header(source: Bytes) -> Header:
    """Find the codestream and read what comes before its first tile."""
    cursor = Cursor(source, ahead=4096)
    start, end = _find_codestream(cursor, source.size)
    if cursor.read(start, 2) != SOC.to_bytes(2):
        raise Unsupported
    found: dict[int, list[bytes]] = {}
    first_tile = start + 2
    for marker, body in segments(cursor, start + 2, end, until=SOT):
        found.setdefault(marker, []).append(body)
        first_tile += 4 + len(body)
    if found.keys() - {SIZ, COD, QCD, TLM, PLM, COM}:
        raise Unsupported
    if any(len(found.get(marker, ())) != 1 for marker in (SIZ, COD, QCD)):
        raise Unsupported
    siz, cod, qcd = found[SIZ][0], found[COD][0], found[QCD][0]
    rows, cols = _axes(siz, cod)
    tables = sorted(body for body in found.get(TLM, ()) if len(body) > 2)
    return Header(
        rows=rows,
        cols=cols,
        bits=siz[-3] + 1,
        plain=cod[0] <= 1 and cod[1] <= 2 and cod[2:4] == b"\x00\x01" and cod[8] == 0,
        coding=segment(COD, cod) + segment(QCD, qcd),
        tile_lengths=b"".join(body[2:] for body in tables),
        tile_length_style=tables[0][1] if tables else 0,
        first_tile=first_tile,
        end=end,
    )


def segments(cursor: Cursor, offset: int, end: int, until: int) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and body of each segment before the marker `until`."""
    for _ in range(_MOST_PARTS):
        marker = int.from_bytes(cursor.read(offset, 2))
        if marker == until and offset + 2 <= end:
            return
        length = int.from_bytes(cursor.read(offset + 2, 2))
        if marker < 0xFF00 or length < 2 or offset + 2 + length > end:
            raise Damaged(f"a header is broken at byte {offset:,}")
        yield marker, cursor.read(offset + 4, length - 2)
        offset += 2 + length
    raise Unsupported


def segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">HH", marker, len(body) + 2) + body


def listed_tiles(header: Header) -> dict[int, tuple[int, int]]:
    """Return each tile's offset and length as TLM lists them; nothing if that does not add up."""
    index_bytes = header.tile_length_style >> 4 & 3
    entry = [("length", ">u4" if header.tile_length_style & 64 else ">u2")]
    if index_bytes in (1, 2):
        entry.insert(0, ("tile", f">u{index_bytes}"))
    count = header.rows.tiles * header.cols.tiles
    if len(header.tile_lengths) != count * np.dtype(entry).itemsize:
        return {}
    table = np.frombuffer(header.tile_lengths, entry)
    lengths = table["length"].astype(np.int64)
    ends = header.first_tile + np.cumsum(lengths)
    tiles = table["tile"].tolist() if len(entry) == 2 else list(range(count))
    if ends[-1] + 2 != header.end or sorted(tiles) != list(range(count)):
        return {}
    places = zip((ends - lengths).tolist(), lengths.tolist(), strict=True)
    return dict(zip(tiles, places, strict=True))


def packet_lengths(entries: bytes) -> Ints:
    """Decode PLT entries: seven bits a byte, with the top bit set on all but a number's last."""
    codes = np.frombuffer(entries, np.uint8).astype(np.int64)
    if not len(codes) or codes[-1] >= 128:
        raise Damaged("a packet index is cut short")
    last = np.flatnonzero(codes < 128)
    widths = np.diff(last, prepend=-1)
    if widths.max() > 5:
        raise Damaged("a packet index is garbled")
    shifts = 7 * (np.repeat(last, widths) - np.arange(len(codes)))
    return np.add.reduceat((codes & 127) << shifts, last - widths + 1)


def _find_codestream(cursor: Cursor, size: int) -> tuple[int, int]:
    if cursor.read(0, len(_SIGNATURE)) != _SIGNATURE:
        return 0, size
    for kind, start, end in _boxes(cursor, 0, size):
        if kind == b"jp2c":
            return start, end
        # A palette or a channel map changes what the samples mean.
        if kind == b"jp2h" and any(
            inner in (b"pclr", b"cmap") for inner, _, _ in _boxes(cursor, start, end)
        ):
            raise Unsupported
    raise Unsupported


def _boxes(cursor: Cursor, offset: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    for _ in range(_MOST_PARTS):
        if offset >= end:
            return
        length, kind = struct.unpack(">I4s", cursor.read(offset, 8))
        start = offset + 8
        if length == 1:
            length, start = int.from_bytes(cursor.read(start, 8)), start + 8
        stop = offset + length if length else end
        if stop < start:
            raise Unsupported
        if stop > end:
            raise Damaged(f"it is cut off before byte {stop:,}")
        yield kind, start, stop
        offset = stop
    raise Unsupported


def _axes(siz: bytes, cod: bytes) -> tuple[Axis, Axis]:
    if len(siz) != _SIZ.size or len(cod) < 10:
        raise Unsupported
    profile, width, height, x, y, tile_width, tile_height, *rest = _SIZ.unpack(siz)
    tile_x, tile_y, components, depth, step_x, step_y = rest
    # The top two bits of the profile announce later parts of the standard.
    if profile >> 14 or x or y or tile_x or tile_y or (components, step_x, step_y) != (1, 1, 1):
        raise Unsupported
    # Only the reversible wavelet gives the same pixels in every decoder.
    if depth > 15 or cod[9] != 1 or 0 in (width, height, tile_width, tile_height):
        raise Unsupported
    levels = cod[5]
    sizes = cod[10:] if cod[0] & 1 else b"\xff" * (levels + 1)
    if levels > 32 or len(sizes) != levels + 1 or cod[6] + cod[7] > 8:
        raise Unsupported
    if any(size >> 4 == 0 or size & 15 == 0 for size in sizes):
        raise Unsupported
    down = tuple(1 << (size >> 4) for size in sizes)
    across = tuple(1 << (size & 15) for size in sizes)
    return (
        Axis(length=height, tile=tile_height, code_block=4 << cod[7], precincts=down),
        Axis(length=width, tile=tile_width, code_block=4 << cod[6], precincts=across),
    )
