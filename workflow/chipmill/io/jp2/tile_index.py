"""Finding the offset and length of each tile in a file.

Most of ESA's files have no TLM index, so only a tile's header tells where the next tile starts. A
local file is walked from header to header. In a remote file each step would be a request, so we
estimate a tile's offset from its number and search there for its SOT marker, which no packet holds.
"""

from __future__ import annotations

import re
import threading
from functools import lru_cache

from chipmill.io.files import Bytes
from chipmill.io.jp2 import header as syntax
from chipmill.io.jp2.header import TILE_PART, Codestream
from chipmill.io.ranges import Cursor, Damaged

END = syntax.EOC.to_bytes(2)
HEADER_BYTES = 512  # enough for the header and the packet index of one of ESA's tiles

_WHOLE_TILE = re.compile(rb"\xff\x90\x00\x0a.{6}\x00\x01", re.DOTALL)
_SMALLEST_WINDOW, _LARGEST_WINDOW = 2**18, 2**22
# Up to this many tiles are quicker to step over than to search past.
_MOST_STEPS = 2
_MOST_WINDOWS = 16


class TileIndex:
    """The location of each tile in one version of a file. It is thread-safe."""

    def __init__(self, first: int, end: int, *, is_remote: bool = False) -> None:
        self._first, self._next, self._end = first, first, end
        self._may_search, self._lock = is_remote, threading.Lock()
        self._found: dict[int, tuple[int, int]] = {}
        self._asked: set[int] = set()
        self._headers: dict[int, bytes] = {}

    def walk(self, source: Bytes) -> None:
        """Step over every tile, which raises `Damaged` if the file is cut off."""
        with self._lock:
            while self._step(source):
                pass

    def add_listed(self, codestream: Codestream, count: int) -> None:
        with self._lock:
            self._found = self._found or syntax.listed_tiles(codestream, count)

    def locate(self, source: Bytes, tile: int, count: int) -> tuple[int, int, bytes]:
        """Return a tile's offset and length, and its first bytes if the search has read them."""
        self._asked.add(tile)
        with self._lock:
            # Threads arrive in any order, but a tile is cheapest to find from the one before it.
            # A search fails if the file's tiles are out of order, and then searching stops.
            self._may_search = self._may_search and all(
                self._search(source, each, count) for each in sorted(self._asked) if each <= tile
            )
            while tile not in self._found:
                if not self._step(source):
                    raise Damaged(f"tile {tile} is missing")
            return *self._found[tile], self._headers.get(tile, b"")

    def _step(self, source: Bytes) -> bool:
        cursor = Cursor(source, ahead=TILE_PART.size)
        if cursor.read(self._next, 2) == END:
            return False
        marker, size, tile, length, _, _ = TILE_PART.unpack(cursor.read(self._next, TILE_PART.size))
        if (marker, size) != (syntax.SOT, 10) or 0 < length < TILE_PART.size:
            raise Damaged(f"no tile starts at byte {self._next:,}")
        length = length or self._end - 2 - self._next
        if length < TILE_PART.size or self._next + length + 2 > self._end:
            raise Damaged(f"it is cut off in the tile at byte {self._next:,}")
        self._found.setdefault(tile, (self._next, length))
        self._next += length
        return True

    def _search(self, source: Bytes, tile: int, count: int) -> bool:
        """Interpolate between the nearest known tiles, until the wanted one is among them."""
        found, misses = self._found, 0
        for _ in range(_MOST_WINDOWS):
            if tile in found:
                break
            before = max((each for each in found if each < tile), default=-1)
            after = min((each for each in found if each > tile), default=count)
            start = sum(found[before]) if before in found else self._first
            stop = found[after][0] if after in found else self._end - 2
            mean, steps = (stop - start) // (after - before - 1), tile - before - 1
            if not 0 < mean < _LARGEST_WINDOW:
                break
            if steps <= _MOST_STEPS:
                stop = start + 8 * HEADER_BYTES
            else:
                # The window should hold the start of this tile, or that of the one before it.
                middle = start + steps * mean - mean // 2
                width = min(max(mean * 5 // 4, _SMALLEST_WINDOW) << misses, _LARGEST_WINDOW)
                start, stop = max(start, middle - width // 2), min(stop, middle + width // 2)
            known = len(found)
            self._scan(source.read(start, min(stop, self._end) - start), start, count)
            if len(found) == known and steps <= _MOST_STEPS:
                break
            misses += len(found) == known
        return tile in found

    def _scan(self, window: bytes, offset: int, count: int) -> None:
        for match in _WHOLE_TILE.finditer(window):
            _, _, tile, length, _, _ = TILE_PART.unpack(match[0])
            start = offset + match.start()
            fits = TILE_PART.size < length <= self._end - 2 - start
            if fits and tile < count and tile not in self._found:
                self._found[tile] = start, length
                self._headers[tile] = window[match.start() : match.start() + HEADER_BYTES]


@lru_cache(maxsize=512)
def remote_index(_location: str, _stamp: str, first: int, end: int) -> TileIndex:
    """Return this process's index of a remote file, which a run may open many times."""
    return TileIndex(first, end, is_remote=True)
