"""The MQ arithmetic decoder (ITU-T T.800, annex C), one in each lane and without branches."""

from __future__ import annotations

from typing import Any

from chipmill.io.jp2.lanes.compiling import inline
from chipmill.io.jp2.lanes.simd import (
    Bytes,
    Ints,
    Lanes,
    Stream,
    Words,
    as_bytes,
    as_ints,
    as_words,
    gather_big_endian,
    join,
    maximum,
    minimum,
    narrow,
    rarely_any_lane,
    saturating_sub,
    shift_left,
    stream_of,
    table,
    where,
)
from chipmill.io.jp2.lanes.structs import struct
from chipmill.model.arrays import Array

# Table C.2. A context's state is a byte: a row of the table, with the likelier symbol as its sign.
# fmt: off
_QE = (
    0x5601, 0x3401, 0x1801, 0x0AC1, 0x0521, 0x0221, 0x5601, 0x5401, 0x4801, 0x3801, 0x3001, 0x2401,
    0x1C01, 0x1601, 0x5601, 0x5401, 0x5101, 0x4801, 0x3801, 0x3401, 0x3001, 0x2801, 0x2401, 0x2201,
    0x1C01, 0x1801, 0x1601, 0x1401, 0x1201, 0x1101, 0x0AC1, 0x09C1, 0x08A1, 0x0521, 0x0441, 0x02A1,
    0x0221, 0x0141, 0x0111, 0x0085, 0x0049, 0x0025, 0x0015, 0x0009, 0x0005, 0x0001,
)
_NMPS = (1, 2, 3, 4, 5, 38, *range(7, 14), 29, *range(15, 46), 45)
_NLPS = (1, 6, 9, 12, 29, 33, 6, 14, 14, 14, 17, 18, 20, 21, 14, 14, 15, 16, 17, 18, 19,
         *range(19, 44))
# fmt: on
_SWITCH = (0, 6, 14)
_MPS = 0x80
_UNIFORM_QE = 0x5601

_qe_low, _qe_high = table(qe & 255 for qe in _QE), table(qe >> 8 for qe in _QE)
_qe_shift = table(16 - qe.bit_length() for qe in _QE)
_rest_shift = table((2, 1, 0, 0))  # by the top two bits of what is left of the interval
_after_mps = table(_NMPS)
_after_lps = table(to | _MPS * (row in _SWITCH) for row, to in enumerate(_NLPS))

Coder = struct(
    "Coder",
    a=Words,
    c=Words,  # the standard's Chigh
    next=Words,  # the bits that follow it
    after=Words,
    spare=Bytes,  # the valid bits in `next` and `after`. If negative, `c` lacks that many bits
    stream=Stream,
    position=Ints,  # the offset of the first bit that has not been loaded
    end=Ints,  # the offset of four bytes of ones, which stand for everything past a block's end
)


@inline
def start_coder(coder: Any, stream: Array, position: Lanes, end: Lanes) -> None:
    """Start decoding at these bit offsets of an unstuffed stream."""
    coder.stream, coder.position, coder.end = stream_of(stream), position, end
    coder.a, coder.spare = as_words(0x8000), as_bytes(-15)  # `c` begins with 15 bits
    _refill(coder)


@inline
def decide(coder: Any, states: Any, context: Lanes, active: Lanes) -> Lanes:
    """Decode a symbol in each active lane, in that lane's context. Other lanes give False."""
    state = states[context]
    qe = join(where(active, _qe_low(state), 0), where(active, _qe_high(state), 0))
    lps, adapt = _divide(coder, qe, _qe_shift(state))
    mps = state & _MPS
    otherwise = where(adapt, _after_mps(state) ^ mps, state)
    states[context] = where(lps, _after_lps(state) ^ mps, otherwise)
    symbol = lps ^ (active & (state < 0))
    _keep_filled(coder)
    return symbol


@inline
def decide_uniform(coder: Any, active: Lanes) -> Lanes:
    low, high = as_bytes(_UNIFORM_QE & 255), as_bytes(_UNIFORM_QE >> 8)
    lps, _ = _divide(coder, join(where(active, low, 0), where(active, high, 0)), as_bytes(1))
    _keep_filled(coder)
    return lps


@inline
def _divide(coder: Any, qe: Lanes, qe_shift: Lanes) -> tuple[Lanes, Lanes]:
    """Return the lanes that decoded the less probable symbol, and the lanes that renormalised.

    A lane whose `qe` is zero stays as it is.
    """
    # Words are compared as narrowed differences, since a mask of words is slow to use on bytes.
    rest, margin = coder.a - qe, saturating_sub(qe, coder.c)
    lower = narrow(margin) > 0  # c < qe
    exchanged = narrow(saturating_sub(qe, coder.a >> 1)) > 0  # rest < qe
    # `rest` is at least 0x8000 - 0x5601, so its top two bits tell how far to shift it.
    top_bits = narrow(rest >> 14)
    shift = where(lower, qe_shift, _rest_shift(top_bits))
    coder.a = shift_left(where(margin == 0, rest, qe), None, shift)
    coder.c = shift_left(minimum(coder.c, coder.c - qe), coder.next, shift)
    _consume(coder, shift)
    return lower ^ exchanged, lower | (top_bits < 2)


@inline
def _consume(coder: Any, count: Lanes) -> None:
    """Drop the bits that have moved into `c`. Zeros take the place of any that are not loaded."""
    coder.next = shift_left(coder.next, coder.after, count)
    coder.after = shift_left(coder.after, None, count)
    coder.spare -= count


@inline
def _keep_filled(coder: Any) -> None:
    if rarely_any_lane(coder.spare < 0):
        _refill(coder)


@inline
def _refill(coder: Any) -> None:
    """Load more bits, and give `c` the bits that it lacks."""
    missing = maximum(0 - coder.spare, 0)
    position = minimum(coder.position - as_ints(coder.spare + missing), coder.end)
    used = position & 7
    bits = gather_big_endian(coder.stream, position >> 3) << used
    coder.next, coder.after = as_words(bits >> 16), as_words(bits)
    coder.spare = as_bytes(32 - used)
    coder.position = position + 32 - used
    coder.c |= shift_left(as_words(0), coder.next, missing)
    _consume(coder, missing)
