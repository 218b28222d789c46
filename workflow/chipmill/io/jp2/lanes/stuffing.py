"""Taking the stuffed bits out of a code block's bytes (ITU-T T.800, C.3.4), ahead of decoding."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from chipmill.io.jp2.lanes.compiling import inline
from chipmill.io.jp2.lanes.memory import load_big_endian, store_big_endian
from chipmill.model.arrays import Array

PADDING = 8  # `unstuff` may read and write this many bytes past a block's length

_ALL = np.uint64(2**64 - 1)
_ONES, _TOPS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)


@inline
def unstuff(data: Array, start: int, stop: int, out: Array, at: int) -> int:
    """Copy data[start:stop] to out[at:] without stuffed bits, and pad it with ones.

    Returns the offset of the first byte that is all padding. The byte after 0xFF overlaps it by one
    bit, and the two are added.
    """
    first, held, count = at, np.uint64(0), 0
    while start < stop:
        word, taken, overlap = load_big_endian(data, start), min(7, stop - start), 0
        full = ((word & ~_TOPS) + _ONES) & word & _TOPS  # marks each 0xFF
        if full:
            before: Any = np.intp(leading_zeros(full)) >> 3
            if before < taken:
                taken, overlap = before + 1, int(start + before + 1 < stop)
        word &= ~(_ALL >> np.uint64(8 * taken))
        total = held + (word >> np.uint64(count))
        if total < held:
            _carry(out, first, at)
        store_big_endian(out, at, total)
        count += 8 * taken - overlap
        start, at = start + taken, at + (count >> 3)
        held, count = total << np.uint64(count & ~7), count & 7
    store_big_endian(out, at, held | _ALL >> np.uint64(count))
    return at + 1


@inline
def _carry(out: Array, first: int, at: int) -> None:
    for earlier in range(at - 1, first - 1, -1):
        out[earlier] += 1
        if out[earlier]:
            break
