"""The boxes and marker segments of a JPEG 2000 file (ITU-T T.800, annexes A and I)."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from chipmill.io.files import Bytes
from chipmill.io.ranges import Cursor, Damaged, Unsupported
from chipmill.model.arrays import Ints

SOC, SIZ, COD, TLM, PLM, PLT = 0xFF4F, 0xFF51, 0xFF52, 0xFF55, 0xFF57, 0xFF58
QCD, COM, SOT, SOD, EOC = 0xFF5C, 0xFF64, 0xFF90, 0xFF93, 0xFFD9

TILE_PART = struct.Struct(">HHHIBB")  # the SOT segment

_SIGNATURE = b"\x00\x00\x00\x0cjP  \r\n\x87\n"
_TAIL = 1024
_MOST_BOX_BYTES = 2**24
_UNUSUAL = "unusual headers"
_MOST_PARTS = 4096  # boxes in a file, or segments in a header
_SIZ = struct.Struct(">H8IH3B")
_COD = struct.Struct(">BBHx5B")


@dataclass(frozen=True, slots=True, kw_only=True)
class Axis:
    """The size of the image and of its tiles along one axis."""

    length: int
    tile: int

    @property
    def tiles(self) -> int:
        return -(-self.length // self.tile)

    def extent(self, tile: int) -> tuple[int, int]:
        """Return the first pixel of the nth tile, and the one after its last."""
        return tile * self.tile, min((tile + 1) * self.tile, self.length)


@dataclass(frozen=True, slots=True, kw_only=True)
class Codestream:
    segments: dict[int, list[bytes]]  # the bodies in the main header, by marker
    first_tile: int  # offsets in the file
    end: int


@dataclass(frozen=True, slots=True, kw_only=True)
class MainHeader:
    """The main header of a codestream with one unsigned component, reversibly coded in one layer.

    Its packets are ordered by resolution and then by position. It uses no optional coding modes.
    """

    rows: Axis
    cols: Axis
    bits: int
    # Heights and widths, as powers of two. There is a precinct size per resolution, coarsest first.
    code_block: tuple[int, int]
    precincts: tuple[tuple[int, int], ...]
    planes: tuple[int, ...]  # the most bit planes that a code block may have, by subband
    coding: bytes  # the complete COD and QCD segments

    @property
    def levels(self) -> int:
        return len(self.precincts) - 1

    @property
    def dtype(self) -> str:
        return "uint8" if self.bits <= 8 else "uint16"


def read_codestream(source: Bytes) -> Codestream:
    """Find the codestream, and read what comes before its first tile."""
    cursor = Cursor(source, ahead=4096)
    start, end, mapped = _find_codestream(cursor, source.size)
    if mapped:
        raise Unsupported("a palette or a channel map")
    if cursor.read(start, 2) != SOC.to_bytes(2):
        raise Unsupported(_UNUSUAL)
    found: dict[int, list[bytes]] = {}
    first_tile = start + 2
    for marker, body in segments(cursor, start + 2, end, until=SOT):
        found.setdefault(marker, []).append(body)
        first_tile += 4 + len(body)
    return Codestream(segments=found, first_tile=first_tile, end=end)


def read_main_header(codestream: Codestream) -> MainHeader:
    """Parse the main header, or raise `Unsupported` with the feature that we cannot decode."""
    found = codestream.segments
    if any(len(found.get(marker, ())) != 1 for marker in (SIZ, COD, QCD)):
        raise Unsupported(_UNUSUAL)
    siz, cod, qcd = found[SIZ][0], found[COD][0], found[QCD][0]
    (rows, cols), precincts = _axes(siz), _precincts(cod)
    if found.keys() - {SIZ, COD, QCD, TLM, PLM, COM}:
        raise Unsupported(_UNUSUAL)
    if len(qcd) != 3 * len(precincts) - 1 or qcd[0] & 31:
        raise Unsupported("quantised coefficients")
    return MainHeader(
        rows=rows,
        cols=cols,
        bits=siz[-3] + 1,
        code_block=(cod[7] + 2, cod[6] + 2),
        precincts=precincts,
        planes=tuple((qcd[0] >> 5) + (step >> 3) - 1 for step in qcd[1:]),
        coding=segment(COD, cod) + segment(QCD, qcd),
    )


def read_metadata(source: Bytes) -> None:
    """Read everything but the pixels: every box, and the headers up to the first tile's data."""
    cursor = Cursor(source, ahead=0)
    first, last, _ = _find_codestream(cursor, source.size)
    for kind, start, end in _boxes(cursor, 0, source.size if first else 0):
        if kind != b"jp2c":
            cursor.read(start, min(end - start, _MOST_BOX_BYTES))
    list(segments(cursor, first + 2, last, until=SOD))


def is_cut(source: Bytes, *, read_tail: bool) -> bool:
    """Tell whether the codestream runs past the file's end, or lacks its closing marker."""
    try:
        start, end, _ = _find_codestream(Cursor(source, ahead=4096), source.size)
    except (Damaged, Unsupported) as error:
        return isinstance(error, Damaged)
    tail = min(_TAIL, end - start)
    return read_tail and EOC.to_bytes(2) not in source.read(end - tail, tail)


def tile_pixels(source: Bytes) -> int:
    """Return the number of pixels in a tile, which GDAL hides, or 0 if the header is unusual."""
    try:
        start, _, _ = _find_codestream(Cursor(source, ahead=4096), source.size)
        # SIZ is always the first segment.
        width, height, _, _, tile_width, tile_height = struct.unpack(
            ">6I", source.read(start + 8, 24)
        )
    except (Damaged, Unsupported):
        return 0
    return int(min(width, tile_width) * min(height, tile_height))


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
    raise Unsupported(_UNUSUAL)


def segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">HH", marker, len(body) + 2) + body


def listed_tiles(codestream: Codestream, count: int) -> dict[int, tuple[int, int]]:
    """Return each tile's offset and length from the TLM index, or {} if it is missing or wrong."""
    bodies = sorted(body for body in codestream.segments.get(TLM, ()) if len(body) > 2)
    style, entries = bodies[0][1] if bodies else 0, b"".join(body[2:] for body in bodies)
    entry = [("length", ">u4" if style & 64 else ">u2")]
    if (index_bytes := style >> 4 & 3) in (1, 2):
        entry.insert(0, ("tile", f">u{index_bytes}"))
    if len(entries) != count * np.dtype(entry).itemsize:
        return {}
    table = np.frombuffer(entries, entry)
    lengths = table["length"].astype(np.int64)
    ends = codestream.first_tile + np.cumsum(lengths)
    tiles = table["tile"].tolist() if len(entry) == 2 else list(range(count))
    if ends[-1] + 2 != codestream.end or sorted(tiles) != list(range(count)):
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


def _find_codestream(cursor: Cursor, size: int) -> tuple[int, int, bool]:
    """Return the codestream's start and end, and whether the file has a palette or channel map."""
    if cursor.read(0, len(_SIGNATURE)) != _SIGNATURE:
        return 0, size, False
    mapped = False
    for kind, start, end in _boxes(cursor, 0, size):
        if kind == b"jp2c":
            return start, end, mapped
        if kind == b"jp2h":
            mapped |= any(inner in (b"pclr", b"cmap") for inner, _, _ in _boxes(cursor, start, end))
    raise Damaged("it is cut off before its pixels")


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
            raise Unsupported(_UNUSUAL)
        if stop > end:
            raise Damaged(f"it is cut off before byte {stop:,}")
        yield kind, start, stop
        offset = stop
    raise Unsupported(_UNUSUAL)


def _axes(siz: bytes) -> tuple[Axis, Axis]:
    if len(siz) != _SIZ.size:
        raise Unsupported("several bands")
    profile, width, height, x, y, tile_width, tile_height, *rest = _SIZ.unpack(siz)
    tile_x, tile_y, components, depth, step_x, step_y = rest
    if depth > 15:
        raise Unsupported("signed pixels, or more than 16 bits")
    if x or y or tile_x or tile_y or (components, step_x, step_y) != (1, 1, 1):
        raise Unsupported("a shifted or subsampled grid")
    # The top two bits of the profile announce later parts of the standard.
    if profile >> 14 or 0 in (width, height, tile_width, tile_height):
        raise Unsupported(_UNUSUAL)
    return Axis(length=height, tile=tile_height), Axis(length=width, tile=tile_width)


def _precincts(cod: bytes) -> tuple[tuple[int, int], ...]:
    if len(cod) < 10:
        raise Unsupported(_UNUSUAL)
    style, order, layers, levels, across, down, modes, wavelet = _COD.unpack_from(cod)
    # Only the reversible wavelet gives the same pixels in every decoder.
    if wavelet != 1:
        raise Unsupported("the irreversible wavelet")
    if layers != 1 or order > 2:
        raise Unsupported("several layers, or a position-first progression order")
    if style > 1 or modes:
        raise Unsupported("optional markers or coding modes")
    sizes = tuple(divmod(size, 16) for size in (cod[10:] if style else b"\xff" * (levels + 1)))
    if levels > 30 or len(sizes) != levels + 1 or across + down > 8 or 0 in map(min, sizes):
        raise Unsupported(_UNUSUAL)
    return sizes
