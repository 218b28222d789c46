"""The three coding passes (ITU-T T.800, annex D), on a code block in each lane.

All lanes visit the same sample at the same time. Those with nothing to decode there are masked,
and a step that no lane needs is skipped. Each sample has a byte in each of these arrays:

STAMP       For an insignificant sample, the last plane that coded it, so it is still to be coded
            if `stamp > plane`. The stamp starts as the block's number of planes, or as 0 outside
            the block, which lets blocks of any size and depth share a batch. For a significant
            sample, the stamp is ~p, where p is its highest plane.
NEIGHBOURS  A weighted count of its significant neighbours, which determines its context.
SIGN        0 while it is insignificant, then POSITIVE or NEGATIVE.
MAGNITUDE   Its refinement bits. There is one such array for each eight planes.
"""

from __future__ import annotations

from typing import Any

from chipmill.io.jp2.lanes import mq
from chipmill.io.jp2.lanes.compiling import inline
from chipmill.io.jp2.lanes.simd import (
    Bytes,
    Lanes,
    Vectors,
    any_lane,
    as_bytes,
    bank,
    maximum,
    minimum,
    table,
    where,
)
from chipmill.io.jp2.lanes.structs import struct

SIDE = 64  # the side of the largest code block
# Samples lie in the order that they are visited, inside a border.
COLUMN = 4
STRIPE = (SIDE + 4) * COLUMN
AREA = (SIDE // 4 + 2) * STRIPE
STAMP, NEIGHBOURS, SIGN, MAGNITUDE = range(0, 4 * AREA, AREA)
LL, HL, LH, HH = range(4)
POSITIVE, NEGATIVE = 1, 3


def _plain_context(count: int) -> int:
    """Table D.1 for LL, LH and HL, from 15 × along + 5 × across + diagonal."""
    along, across, diagonal = count // 15, count // 5 % 3, count % 5
    if along:
        return 8 if along == 2 else 7 if across else 6 if diagonal else 5
    return 2 + across if across else min(diagonal, 2)


def _diagonal_context(count: int) -> int:
    """Table D.1 for HH, from 5 × diagonal + the others."""
    diagonal, others = divmod(count, 5)
    return 8 if diagonal == 3 else min(3 * diagonal + min(others, 2), 7)


_MOST_DIAGONAL, _MOST_PLAIN = 15, 30  # greater counts have the same context
_zero_context = table(
    [_diagonal_context(count) for count in range(_MOST_DIAGONAL + 1)]
    + [_plain_context(count) for count in range(_MOST_PLAIN + 1)],
)
# Table D.2, from the sum of two neighbours' signs.
_CONTRIBUTION = (0, 1, 1, -1, 0, 0, -1)
_vertical_contribution = table(_CONTRIBUTION)
_horizontal_contribution = table([3 * each for each in _CONTRIBUTION])

_Batch = struct(
    "Batch",
    samples=Vectors(Bytes),
    # By each lane's orientation: the neighbours' weights, and the lane's range of `_zero_context`.
    horizontal=Bytes,
    vertical=Bytes,
    diagonal=Bytes,
    most=Bytes,
    first=Bytes,
    # The states of the contexts.
    zero_states=Vectors(Bytes, 9),
    sign_states=Vectors(Bytes, 5),
    refinement_states=Vectors(Bytes, 3),
    run_state=Vectors(Bytes, 1),
)


@inline
def place(y: int, x: int) -> int:
    """Return a sample's index in each of the arrays."""
    return ((y >> 2) + 1) * STRIPE + (x + 1) * COLUMN + (y & 3)


@inline
def decode(
    coder: Any, samples: Any, orientation: Lanes, height: int, width: int, planes: int
) -> None:
    """Run every pass of every lane."""
    batch, hl, hh = _Batch(), orientation == HL, orientation == HH
    batch.samples = samples
    batch.horizontal = where(hh, 1, where(hl, as_bytes(5), 15))
    batch.vertical = where(hh, 1, where(hl, as_bytes(15), 5))
    batch.diagonal = where(hh, as_bytes(5), 1)
    batch.most = where(hh, as_bytes(_MOST_DIAGONAL), _MOST_PLAIN)
    batch.first = where(hh, as_bytes(0), _MOST_DIAGONAL + 1)
    batch.zero_states, batch.sign_states = bank(9), bank(5)
    batch.refinement_states, batch.run_state = bank(3), bank(1)
    batch.zero_states[0], batch.run_state[0] = 4, 3  # table D.7

    # With a constant four rows, LLVM would unroll the passes, which compiles slowly for no gain.
    for plane in range(planes - 1, -1, -1):
        if plane < planes - 1:
            for y in range(0, height, 4):
                for x in range(width):
                    _propagate(coder, batch, place(y, x), min(height - y, 4), plane)
            for y in range(0, height, 4):
                for x in range(width):
                    _refine(coder, batch, place(y, x), min(height - y, 4), plane)
        for y in range(0, height, 4):
            for x in range(width):
                _clean_up(coder, batch, place(y, x), min(height - y, 4), plane)


@inline
def _propagate(coder: Any, batch: Any, top: int, rows: int, plane: int) -> None:
    samples = batch.samples
    for row in range(rows):
        at = top + row
        active = (samples[STAMP + at] > plane) & (samples[NEIGHBOURS + at] != 0)
        if any_lane(active):
            found = _decide_significance(coder, batch, at, active)
            samples[STAMP + at] = where(active, plane, samples[STAMP + at])
            if any_lane(found):
                _become_significant(coder, batch, at, row, plane, found)


@inline
def _refine(coder: Any, batch: Any, top: int, rows: int, plane: int) -> None:
    samples = batch.samples
    magnitude, bit = MAGNITUDE + (plane >> 3) * AREA, as_bytes(1 << (plane & 7))
    for row in range(rows):
        at = top + row
        active = samples[STAMP + at] < ~plane
        if any_lane(active):
            first_time = samples[STAMP + at] == ~(plane + 1)
            context = where(first_time, as_bytes(samples[NEIGHBOURS + at] != 0), 2)
            one = mq.decide(coder, batch.refinement_states, context, active)
            samples[magnitude + at] |= where(one, bit, 0)


@inline
def _clean_up(coder: Any, batch: Any, top: int, rows: int, plane: int) -> None:
    samples = batch.samples
    lowest = highest = samples[STAMP + top]
    neighbours = samples[NEIGHBOURS + top]
    for row in range(1, 4):
        stamp = samples[STAMP + top + row]
        lowest, highest = minimum(lowest, stamp), maximum(highest, stamp)
        neighbours |= samples[NEIGHBOURS + top + row]
    if not any_lane(highest > plane):
        return

    quiet = (lowest > plane) & (neighbours == 0)
    run = where(quiet, as_bytes(4), -1)  # the row at which a run of zeros ends
    if any_lane(quiet):
        broken = mq.decide(coder, batch.run_state, 0, quiet)
        if any_lane(broken):
            run = where(broken, 0, run)
            for _ in range(2):
                bit = mq.decide_uniform(coder, broken)
                run = where(broken, run + run + as_bytes(bit), run)

    for row in range(rows):
        at = top + row
        active, found = (samples[STAMP + at] > plane) & (run < row), run == row
        if any_lane(active):
            found |= _decide_significance(coder, batch, at, active)
        if any_lane(found):
            _become_significant(coder, batch, at, row, plane, found)


@inline
def _decide_significance(coder: Any, batch: Any, at: int, active: Lanes) -> Lanes:
    context = _zero_context(batch.first + minimum(batch.samples[NEIGHBOURS + at], batch.most))
    return mq.decide(coder, batch.zero_states, context, active)


@inline
def _become_significant(
    coder: Any, batch: Any, at: int, row: int, plane: int, found: Lanes
) -> None:
    samples = batch.samples
    above = at - 1 if row > 0 else at - STRIPE + 3
    below = at + 1 if row < 3 else at + STRIPE - 3

    _add_weights(samples, below, where(found, batch.vertical, 0), where(found, batch.diagonal, 0))
    _add_weights(samples, above, where(found, batch.vertical, 0), where(found, batch.diagonal, 0))
    _add_weights(samples, at, 0, where(found, batch.horizontal, 0))

    # Table D.3 is symmetric: this sum's magnitude is the context, and its sign the prediction.
    total = _horizontal_contribution(samples[SIGN + at - COLUMN] + samples[SIGN + at + COLUMN])
    total += _vertical_contribution(samples[SIGN + above] + samples[SIGN + below])
    flipped = mq.decide(coder, batch.sign_states, maximum(total, 0 - total), found)
    sign = where(flipped ^ (total < 0), as_bytes(NEGATIVE), POSITIVE)
    samples[SIGN + at] = where(found, sign, samples[SIGN + at])
    samples[STAMP + at] = where(found, ~plane, samples[STAMP + at])


@inline
def _add_weights(samples: Any, at: int, middle: Lanes, sides: Lanes) -> None:
    samples[NEIGHBOURS + at] += middle
    samples[NEIGHBOURS + at - COLUMN] += sides
    samples[NEIGHBOURS + at + COLUMN] += sides
