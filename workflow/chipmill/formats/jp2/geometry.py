"""Which precincts and code blocks of a tile some pixels depend on (ITU-T T.800, annexes B and F).

The wavelet is separable, so this is worked out an axis at a time. Coordinates are the whole
image's, because precincts and code blocks are aligned to the image and not to the tile.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from chipmill.formats.jp2.header import Axis
from chipmill.model.arrays import Bools, Ints

_COARSEST = ((False, False),)
_DETAILS = ((False, True), (True, False), (True, True))


@dataclass(frozen=True, slots=True, kw_only=True)
class Resolution:
    """One resolution of a tile, along one axis. Sizes are in the samples of its subbands."""

    precincts: range
    precinct_size: int
    code_blocks: range
    code_block_size: int
    low: range  # the samples of the low-pass and the high-pass subbands
    high: range
    subbands: tuple[tuple[bool, bool], ...]  # in a packet's order: high-pass down, and across

    def code_blocks_in(self, precinct: int, high: bool) -> slice:
        """Return where in `code_blocks` those of the tile's nth precinct are, in one subband."""
        band = self.high if high else self.low
        edge = self.precincts[precinct] * self.precinct_size
        start, stop = max(band.start, edge), min(band.stop, edge + self.precinct_size)
        inside = _covering(start, stop, self.code_block_size)
        first = inside.start - self.code_blocks.start
        return slice(first, first + len(inside))


@dataclass(frozen=True, slots=True, kw_only=True)
class Need:
    """What must be decoded of one resolution of a tile."""

    down: Resolution
    across: Resolution
    precincts: Bools
    code_blocks: Bools  # the same for every subband

    def code_blocks_in(self, row: int, col: int) -> list[Bools]:
        """Mark the needed code blocks of one precinct, subband by subband."""
        return [
            self.code_blocks[self.down.code_blocks_in(row, y), self.across.code_blocks_in(col, x)]
            for y, x in self.down.subbands
        ]


def needs(rows: Axis, cols: Axis, row: int, col: int, wanted: Bools, cell: int) -> list[Need]:
    """Say what a tile's wanted squares of `cell` pixels depend on, coarsest resolution first."""
    return [
        Need(
            down=down,
            across=across,
            precincts=y[0] @ wanted @ x[0].T,
            code_blocks=y[1] @ wanted @ x[1].T,
        )
        for down, across, y, x in zip(
            _resolutions(rows, row),
            _resolutions(cols, col),
            _reach(rows, row, cell),
            _reach(cols, col, cell),
            strict=True,
        )
    ]


def count_precincts(rows: Axis, cols: Axis, row: int, col: int) -> int:
    pairs = zip(_resolutions(rows, row), _resolutions(cols, col), strict=True)
    return sum(len(down.precincts) * len(across.precincts) for down, across in pairs)


@lru_cache(maxsize=1024)
def _resolutions(axis: Axis, tile: int) -> tuple[Resolution, ...]:
    """Describe the nth tile along an axis, coarsest resolution first."""
    start, stop = extent(axis, tile)
    found = []
    for number in range(axis.levels, -1, -1):
        size = axis.precincts[number]
        precincts = _covering(start, stop, size)
        low, high = range(start, stop), range(start, stop)
        if number:
            low, high = range(-(-start // 2), -(-stop // 2)), range(start // 2, stop // 2)
            size //= 2
        block = min(axis.code_block, size)
        found.append(
            Resolution(
                precincts=precincts,
                precinct_size=size,
                code_blocks=_covering(high.start, low.stop, block),
                code_block_size=block,
                low=low,
                high=high,
                subbands=_DETAILS if number else _COARSEST,
            )
        )
        start, stop = low.start, low.stop
    return tuple(reversed(found))


@lru_cache(maxsize=256)
def _reach(axis: Axis, tile: int, cell: int) -> tuple[tuple[Bools, Bools], ...]:
    """Tell, for each resolution, which precincts and which code blocks each cell depends on.

    Both are tables with a column for each run of `cell` pixels.
    """
    start, stop = extent(axis, tile)
    first = np.arange(start, stop, cell)
    last = np.minimum(first + cell, stop) - 1
    found = []
    for number, level in reversed(list(enumerate(_resolutions(axis, tile)))):
        if number:
            # In the 5/3 wavelet, sample 2n comes from low n and high n - 1 and n, and
            # sample 2n + 1 from high n and its two even neighbours.
            first, last = first // 2, (last + 1) // 2
        lowest = first - 1 if number else first
        found.append(
            (
                _touched(level.precincts, level.precinct_size, lowest, last),
                _touched(level.code_blocks, level.code_block_size, lowest, last),
            )
        )
    return tuple(reversed(found))


def extent(axis: Axis, tile: int) -> tuple[int, int]:
    """Return the first pixel of the nth tile, and the one after its last."""
    return tile * axis.tile, min((tile + 1) * axis.tile, axis.length)


def standalone_extent(axis: Axis, tile: int) -> tuple[int, int]:
    """Return where a tile may lie as an image of its own: at 0, unless that would regrid it."""
    start, stop = extent(axis, tile)
    aligned = axis.tile.bit_count() == 1 and axis.tile >= 1 << axis.levels
    return (0, stop - start) if aligned else (start, stop)


def _covering(start: int, stop: int, size: int) -> range:
    first = start // size
    return range(first, -(-stop // size) if stop > start else first)


def _touched(units: range, size: int, first: Ints, last: Ints) -> Bools:
    numbers = np.arange(units.start, units.stop)[:, None]
    return (numbers >= first // size) & (numbers <= last // size)
