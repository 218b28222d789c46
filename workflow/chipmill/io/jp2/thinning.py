"""Writing a tile's needed code blocks as a standalone codestream, for another decoder.

Only the packet headers are rewritten (ITU-T T.800, B.10). The code blocks are copied unchanged.
Headers are short, and are handled as strings of "0" and "1".
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from chipmill.io.jp2 import header as syntax
from chipmill.io.jp2.geometry import Extent
from chipmill.io.jp2.tiles import Tile
from chipmill.model.arrays import Array

_EMPTY = b"\x00"
# Writing a code block's entry in a packet header takes as long as decoding this many bytes.
_ENTRY_COST = 64


def codestream(tile: Tile) -> bytes:
    """Return a codestream whose wanted cells decode exactly. Other cells may get any values."""
    header = tile.header
    whole = tile.wanted.all() or tile.lengths.min() < 0
    body = tile.data.tobytes() if whole else b"".join(_packets(tile))
    top, bottom = _standalone_extent(tile.rows, header.rows.tile, header.levels)
    left, right = _standalone_extent(tile.cols, header.cols.tile, header.levels)
    image = right, bottom, left, top
    grid = right - left, bottom - top, left, top
    size = struct.pack(">H8IH3B", 0, *image, *grid, 1, header.bits - 1, 1, 1)
    return b"".join(
        [
            syntax.SOC.to_bytes(2),
            syntax.segment(syntax.SIZ, size),
            header.coding,
            syntax.TILE_PART.pack(syntax.SOT, 10, 0, syntax.TILE_PART.size + 2 + len(body), 0, 1),
            syntax.SOD.to_bytes(2),
            body,
            syntax.EOC.to_bytes(2),
        ]
    )


def _standalone_extent(extent: Extent, size: int, levels: int) -> Extent:
    """Move a tile's extent to 0, unless that would change how the tile is subdivided."""
    return (0, extent[1] - extent[0]) if size.bit_count() == 1 and size >= 1 << levels else extent


def _packets(tile: Tile) -> Iterator[bytes]:
    bands, blocks, data = tile.bands, tile.blocks, tile.data.tobytes()
    band_edges = np.searchsorted(bands["packet"], np.arange(len(tile.lengths) + 1))
    block_edges = np.searchsorted(blocks["band"], band_edges)
    for number, end in enumerate(np.cumsum(tile.lengths)):
        length, kept = tile.lengths[number], blocks[block_edges[number] : block_edges[number + 1]]
        if not len(kept):
            yield _EMPTY
            continue
        first = band_edges[number]
        own = bands[first : band_edges[number + 1]]
        if length - kept["length"].sum() < _ENTRY_COST * (own["rows"] @ own["cols"]):
            yield data[end - length : end]
            continue
        entries = (_entries(band, kept[kept["band"] == n]) for n, band in enumerate(own, first))
        yield _stuff("1" + "".join(bits for each in entries for bits in each))
        yield from (
            data[start : start + size] for start, size in kept[["start", "length"]].tolist()
        )


@lru_cache(maxsize=64)
def _paths(height: int, width: int) -> list[list[int]]:
    """For each code block, list the tag tree's nodes from the root down to the block."""
    levels = range((max(height, width) - 1).bit_length(), -1, -1)
    return [
        [(level * height + (row >> level)) * width + (col >> level) for level in levels]
        for row in range(height)
        for col in range(width)
    ]


def _entries(band: np.void, blocks: Array) -> Iterator[str]:
    paths, sizes = _paths(int(band["rows"]), int(band["cols"])), {}
    # A node of a tag tree holds the least value below it. Nodes above no block are left out.
    zero_planes: dict[int, int] = {}
    for number, planes, passes, length in blocks[["number", "planes", "passes", "length"]].tolist():
        sizes[number], zeros = _size_bits(passes, length), int(band["planes"]) - planes
        for node in paths[number]:
            zero_planes[node] = min(zero_planes.get(node, zeros), zeros)
    flagged, counted = set(), set()
    for number, path in enumerate(paths):
        for node in path:
            if node not in flagged:
                flagged.add(node)
                yield "1" if node in zero_planes else "0"
            if node not in zero_planes:
                break
        else:
            above = 0
            for node in path:
                if node not in counted:
                    counted.add(node)
                    yield "0" * (zero_planes[node] - above) + "1"
                above = zero_planes[node]
            yield sizes[number]


def _size_bits(passes: int, length: int) -> str:
    """Write a block's number of passes (table B.4) and its length."""
    bits, rest = "", passes - 1
    for width in (1, 1, 2, 5, 7):
        part = min(rest, (1 << width) - 1)
        bits, rest = bits + f"{part:0{width}b}", rest - part
        if part < (1 << width) - 1:
            break
    least = 2 + passes.bit_length()
    more = max(0, length.bit_length() - least)
    return f"{bits}{'1' * more}0{length:0{least + more}b}"


def _stuff(bits: str) -> bytes:
    """Pack bits into bytes, with a stuffed zero bit after each 0xFF."""
    head, position, width = bytearray(), 0, 8
    while position < len(bits) or width == 7:
        head.append(int(bits[position : position + width].ljust(width, "0"), 2))
        position += width
        width = 7 if head[-1] == 0xFF else 8
    return bytes(head)
