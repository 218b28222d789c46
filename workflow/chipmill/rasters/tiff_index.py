"""Where a TIFF's tiles or strips are, and inflating them in half the time that GDAL takes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from chipmill.model.arrays import Array, Bools, Ints
from chipmill.model.grid import Window
from chipmill.model.scene import Raster
from chipmill.rasters.files import Bytes
from chipmill.rasters.ranges import Cursor, Damaged, Unsupported, read_spans

_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _FILL_ORDER = 256, 257, 258, 259, 262, 266
_STRIP_OFFSETS, _SAMPLES, _STRIP_ROWS, _STRIP_SIZES = 273, 277, 278, 279
_PLANAR, _PREDICTOR = 284, 317
_TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS, _TILE_SIZES = 322, 323, 324, 325
_NONE, _DEFLATE = 1, (8, 32946)
_TYPES = {3: "u2", 4: "u4", 16: "u8"}
_MOST_VALUES, _MOST_SAMPLES = 2**24, 64


@dataclass(frozen=True, slots=True, kw_only=True)
class Pieces:
    """The tiles or strips of an image."""

    height: int
    width: int
    offsets: Ints  # by plane, row and column
    sizes: Ints  # 0 for a piece that a sparse file leaves out
    inflatable: bool  # whether `inflate` can decode them
    dtype: np.dtype[np.unsignedinteger]
    samples: int  # interleaved in a piece
    differenced: bool


def index_pieces(source: Bytes, raster: Raster) -> Pieces:
    """Read the first image's directory. Raises `Damaged` if a piece lies past the file's end."""
    tags = _Directory(source)
    if (tags.one(_HEIGHT), tags.one(_WIDTH)) != (raster.grid.height, raster.grid.width):
        raise Unsupported
    height = tags.one(_TILE_HEIGHT) or min(tags.one(_STRIP_ROWS, 2**32), raster.grid.height)
    width = tags.one(_TILE_WIDTH) or raster.grid.width
    offsets = tags.all(_TILE_OFFSETS if tags.one(_TILE_WIDTH) else _STRIP_OFFSETS)
    sizes = tags.all(_TILE_SIZES if tags.one(_TILE_WIDTH) else _STRIP_SIZES)
    samples, apart = tags.one(_SAMPLES, 1), tags.one(_PLANAR) == 2
    if height < 1 or not raster.index <= samples <= _MOST_SAMPLES:
        raise Unsupported
    rows, cols = -(-raster.grid.height // height), -(-raster.grid.width // width)
    if not len(offsets) == len(sizes) == rows * cols * (samples if apart else 1):
        raise Unsupported
    compression = tags.one(_COMPRESSION, _NONE)
    # Uncompressed data is cut up afresh by GDAL, which also forgives wrong sizes there.
    if compression == _NONE:
        raise Unsupported
    if (end := int((offsets + sizes).max())) > source.size:
        raise Damaged(f"it is cut off before byte {end:,}")
    dtype = np.dtype(raster.dtype).newbyteorder(tags.order)
    return Pieces(
        height=height,
        width=width,
        offsets=offsets.reshape(-1, rows, cols),
        sizes=sizes.reshape(-1, rows, cols),
        inflatable=compression in _DEFLATE
        and (height, width) == (raster.block_height, raster.block_width)
        and tags.one(_BITS) == 8 * dtype.itemsize
        and tags.one(_PHOTOMETRIC) <= 3
        and tags.one(_FILL_ORDER, 1) == 1
        and tags.one(_PREDICTOR, 1) in (1, 2),
        dtype=dtype,
        samples=1 if apart else samples,
        differenced=tags.one(_PREDICTOR) == 2,
    )


def inflate(
    source: Bytes, pieces: Pieces, window: Window, needed: Bools, bands: Sequence[int]
) -> list[Array]:
    """Decode bands, numbered from 0, in a window that starts at a piece's corner.

    `needed` says which of the window's pieces. Each is inflated once for all the bands it holds.
    """
    if pieces.samples > 1:
        return _inflate_plane(source, pieces, window, needed, 0, bands)
    return [_inflate_plane(source, pieces, window, needed, band, [0])[0] for band in bands]


def _inflate_plane(
    source: Bytes, pieces: Pieces, window: Window, needed: Bools, plane: int, samples: Sequence[int]
) -> list[Array]:
    top, left = window.row // pieces.height, window.col // pieces.width
    inside = plane, slice(top, top + needed.shape[0]), slice(left, left + needed.shape[1])
    offsets, sizes = pieces.offsets[inside], pieces.sizes[inside]
    needed = needed & (sizes > 0)
    spans = np.column_stack([offsets[needed], offsets[needed] + sizes[needed]]).tolist()
    fetched = read_spans(source, spans)
    if spans and needed.size == 1 and window.width == pieces.width:
        return _inflate_piece(next(fetched), pieces, window.height, samples)
    pixels = np.zeros((len(samples), window.height, window.width), pieces.dtype.newbyteorder("="))
    for (i, j), data in zip(np.argwhere(needed).tolist(), fetched, strict=True):
        top, left = i * pieces.height, j * pieces.width
        places = pixels[:, top : top + pieces.height, left : left + pieces.width]
        bands = _inflate_piece(data, pieces, places.shape[1], samples)
        for place, band in zip(places, bands, strict=True):
            place[:] = band[:, : place.shape[1]]
    return list(pixels)


def _inflate_piece(data: bytes, pieces: Pieces, rows: int, samples: Sequence[int]) -> list[Array]:
    import imagecodecs

    piece = np.empty((pieces.height, pieces.width, pieces.samples), pieces.dtype)
    try:
        length = len(imagecodecs.deflate_decode(data, out=piece.reshape(-1).view(np.uint8).data))
    except imagecodecs.DeflateError:
        raise Damaged("a block of pixels fails its checksum or does not inflate") from None
    if length < piece[:rows].nbytes:
        raise Damaged("a block of pixels is cut short")
    native = pieces.dtype.newbyteorder("=")
    bands = [np.ascontiguousarray(piece[:rows, :, sample], native) for sample in samples]
    for band in bands if pieces.differenced else ():
        imagecodecs.delta_decode(band, axis=-1, out=band)
    return bands


class _Directory:
    """The whole-number tags of a TIFF's or BigTIFF's first image."""

    def __init__(self, source: Bytes) -> None:
        self._cursor = Cursor(source, ahead=4096)
        head = self._cursor.read(0, 16)
        if head[:4] not in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
            raise Unsupported
        self.order: Literal["<", ">"] = "<" if head[:2] == b"II" else ">"
        big = b"+" in head[2:4]
        self._pointer = struct.Struct(self.order + ("Q" if big else "I"))
        counter = struct.Struct(self.order + ("Q" if big else "H"))
        entry = struct.Struct(self.order + ("HHQ8s" if big else "HHI4s"))
        (start,) = self._pointer.unpack_from(head, self._pointer.size)
        (count,) = counter.unpack(self._cursor.read(start, counter.size))
        if count > 4096:
            raise Unsupported
        entries = list(
            entry.iter_unpack(self._cursor.read(start + counter.size, count * entry.size))
        )
        self._entries = {tag: rest for tag, *rest in entries}
        if len(self._entries) != count:
            raise Unsupported

    def one(self, tag: int, default: int = 0) -> int:
        return int(self.all(tag)[0]) if tag in self._entries else default

    def all(self, tag: int) -> Ints:
        kind, count, data = self._entries.get(tag, (0, 0, b""))
        if kind not in _TYPES or not 0 < count <= _MOST_VALUES:
            raise Unsupported
        dtype = np.dtype(self.order + _TYPES[kind])
        if count * dtype.itemsize > len(data):
            data = self._cursor.read(self._pointer.unpack(data)[0], count * dtype.itemsize)
        # No file is this long, and sums of such numbers cannot wrap.
        return np.minimum(np.frombuffer(data, dtype, count), np.uint64(2**60)).astype(np.int64)
