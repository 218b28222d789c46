"""Taking code blocks out of a single-layer packet (ITU-T T.800, B.10).

Only the packet's header is read and written. The code blocks that stay are copied untouched.
The header also states the packet's length, so a wrong packet index cannot go unnoticed.
Headers are short, and are handled as strings of "0" and "1".
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from chipmill.formats.ranges import Damaged
from chipmill.model.arrays import Bools

EMPTY = b"\x00"

_BITS = [f"{byte:08b}" for byte in range(256)]
_MOST_BYTES_A_BLOCK = 24


class _Block(NamedTuple):
    """What a packet's header says of a code block that it includes."""

    zero_planes: int
    size_bits: str  # the number of coding passes and the length, as written
    length: int


def thin(packet: bytes, keep: Sequence[Bools]) -> bytes:
    """Return the packet with only some code blocks; `keep` has a grid of them for each subband."""
    head = packet[: _MOST_BYTES_A_BLOCK * sum(band.size for band in keep) + 2]
    reader = _Reader(head)
    bands: list[list[_Block | None]]
    try:
        if reader.take(1) == "0":
            bands = [[None] * band.size for band in keep]
        else:
            bands = [list(_read_band(reader, *band.shape)) for band in keep]
    except (IndexError, ValueError):
        raise Damaged("a packet header is garbled") from None
    offset = reader.bytes_taken()
    if offset + sum(block.length for band in bands for block in band if block) != len(packet):
        raise Damaged("a packet and its index disagree")

    bits, bodies = ["1"], []
    for blocks, flags in zip(bands, keep, strict=True):
        kept: list[_Block | None] = []
        for block, flag in zip(blocks, flags.ravel().tolist(), strict=True):
            kept.append(block if flag else None)
            if block and flag:
                bodies.append(packet[offset : offset + block.length])
            offset += block.length if block else 0
        bits.extend(_write_band(kept, *flags.shape))
    return b"".join([_stuff("".join(bits)), *bodies]) if bodies else EMPTY


class _Reader:
    """A header's bits, without the zero that follows each 0xFF byte."""

    def __init__(self, head: bytes) -> None:
        self._pieces = [
            _BITS[byte][1:] if before == 0xFF else _BITS[byte]
            for before, byte in zip(b"\x00" + head, head, strict=False)
        ]
        self.bits = "".join(self._pieces)
        self.position = 0

    def take(self, count: int) -> str:
        self.position += count
        if self.position > len(self.bits):
            raise IndexError
        return self.bits[self.position - count : self.position]

    def run_before(self, bit: str) -> int:
        """Pass the next `bit`, and return how many came before it."""
        count = self.bits.index(bit, self.position) - self.position
        self.position += count + 1
        return count

    def bytes_taken(self) -> int:
        count = seen = 0
        while seen < self.position:
            seen += len(self._pieces[count])
            count += 1
        return count + (self._pieces[count - 1] == _BITS[0xFF])


@lru_cache(maxsize=64)
def _paths(height: int, width: int) -> list[list[int]]:
    """Number, for each code block in turn, the tag tree's nodes from the root down to it."""
    levels = range((max(height, width) - 1).bit_length(), -1, -1)
    return [
        [(level * height + (row >> level)) * width + (col >> level) for level in levels]
        for row in range(height)
        for col in range(width)
    ]


def _read_band(reader: _Reader, height: int, width: int) -> Iterator[_Block | None]:
    included: dict[int, bool] = {}
    planes: dict[int, int] = {}
    for path in _paths(height, width):
        for node in path:
            if node not in included:
                included[node] = reader.take(1) == "1"
            if not included[node]:
                yield None
                break
        else:
            zero_planes = 0
            for node in path:
                if node not in planes:
                    planes[node] = zero_planes + reader.run_before("1")
                zero_planes = planes[node]
            start = reader.position
            passes = _read_passes(reader)
            length = int(reader.take(2 + passes.bit_length() + reader.run_before("0")), 2)
            yield _Block(zero_planes, reader.bits[start : reader.position], length)


def _read_passes(reader: _Reader) -> int:
    passes = 1
    for width in (1, 1, 2, 5):
        more = int(reader.take(width), 2)
        passes += more
        if more < (1 << width) - 1:
            return passes
    return passes + int(reader.take(7), 2)


def _write_band(blocks: list[_Block | None], height: int, width: int) -> Iterator[str]:
    paths = _paths(height, width)
    # A node of a tag tree holds the least value below it; those with no block below are absent.
    planes: dict[int, int] = {}
    for block, path in zip(blocks, paths, strict=True):
        if block:
            for node in path:
                planes[node] = min(planes.get(node, block.zero_planes), block.zero_planes)
    flagged, counted = set(), set()
    for block, path in zip(blocks, paths, strict=True):
        for node in path:
            if node not in flagged:
                flagged.add(node)
                yield "1" if node in planes else "0"
            if node not in planes:
                break
        if block:
            above = 0
            for node in path:
                if node not in counted:
                    counted.add(node)
                    yield "0" * (planes[node] - above) + "1"
                above = planes[node]
            yield block.size_bits


def _stuff(bits: str) -> bytes:
    head, position, width = bytearray(), 0, 8
    while position < len(bits) or width == 7:
        head.append(int(bits[position : position + width].ljust(width, "0"), 2))
        position += width
        width = 7 if head[-1] == 0xFF else 8
    return bytes(head)
