"""The kernels that combine a chip's scenes into one composite.

A `line` is one line of `Picks`: one scene of one chip. A chip's lines are adjacent, best first.
`starts` has each chip's first line, and then the number of lines. `states` has one of four states
for each pixel of each line, where HIDDEN means that the pixel has data but is masked, as by cloud.
Twins are lines from the same satellite pass, such as two overlapping tiles, which count only once.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from chipmill.compiling import kernel
from chipmill.model.arrays import Array, Bools, Floats, Ints
from chipmill.model.layer import REDUCTIONS
from chipmill.model.steps import SAME_PASS

NO_DATA, HIDDEN, CLEAR, DEFECTIVE = 0, 1, 2, 3
_MEAN, _MIN, _MAX = map(REDUCTIONS.index, ("mean", "min", "max"))
# The median sorts this many pixels at a time, which stay in the processor's cache.
_STRIP = 256
# Sums of distances that differ by less than this fraction are a tie.
_TIE = 1e-12


@kernel
def keep_better_twins(starts: Ints, times: Floats, wanted: Bools) -> None:
    """Also want each better twin of a wanted line, since it hides that line where it has data."""
    for chip in range(len(starts) - 1):
        for line in range(starts[chip + 1] - 1, starts[chip], -1):
            if wanted[line]:
                for better in range(starts[chip], line):
                    wanted[better] |= abs(times[better] - times[line]) <= SAME_PASS


@kernel
def hide_twins(starts: Ints, times: Floats, states: Array) -> None:
    """Hide each pixel for which a better scene of the same pass has data."""
    for chip in range(len(starts) - 1):
        for line in range(starts[chip], starts[chip + 1]):
            for better in range(starts[chip], line):
                if abs(times[better] - times[line]) <= SAME_PASS:
                    for at in range(states.shape[1]):
                        if states[better, at] != NO_DATA:
                            states[line, at] = min(states[line, at], HIDDEN)


@kernel
def find_fillers(starts: Ints, times: Floats, states: Array, known: Bools, adds: Bools) -> None:
    """Mark each line that is clear at a pixel that no better line among the `known` has filled."""
    pixels = states.shape[1]
    filled, shown = np.empty(pixels, np.bool_), np.empty(pixels, np.bool_)
    for chip in range(len(starts) - 1):
        filled[:] = False
        for line in range(starts[chip], starts[chip + 1]):
            count = 0
            for at in range(pixels):
                shown[at] = states[line, at] == CLEAR
                count += shown[at] & ~filled[at]
            adds[line] = count > 0
            if count == 0 or not known[line]:
                continue
            for better in range(starts[chip], line):
                if abs(times[better] - times[line]) <= SAME_PASS:
                    for at in range(pixels):
                        shown[at] &= states[better, at] == NO_DATA
            for at in range(pixels):
                filled[at] |= shown[at]


@kernel
def set_states(table: Array, classes: Array, lines: Ints, states: Array) -> None:
    """Set the states of some lines from their (line, pixel) classes."""
    for k in range(len(lines)):
        source, state = classes[k], states[lines[k]]
        for at in range(len(state)):
            state[at] = table[source[at]]


@kernel
def drop_gaps(chips: Array, lines: Ints, states: Array) -> None:
    """Set the state to NO_DATA wherever one of the (band, chip, pixel) codes is nodata."""
    for k in range(len(lines)):
        state = states[lines[k]]
        for band in range(len(chips)):
            pixels = chips[band, k]
            for at in range(len(state)):
                state[at] *= pixels[at] != 0


@kernel
def add_to_stack(
    values: Array, scaling: Floats, lines: Ints, corner: Ints, states: Array, stack: Array
) -> None:
    """Put a scene's (band, line, pixel) values in the (line, band, pixel) stack.

    `scaling` has the bands' offsets and factors. The stack and the states begin at the line and the
    pixel in `corner`. A pixel that is not clear becomes infinity.
    """
    for k in range(np.searchsorted(lines, corner[0]), len(lines)):
        if lines[k] - corner[0] >= len(stack):
            break
        state = states[lines[k] - corner[0]]
        for band in range(len(values)):
            raw, target = values[band, k][corner[1] :], stack[lines[k] - corner[0], band]
            offset, factor = scaling[0, band], scaling[1, band]
            for at in range(len(state)):
                value = (raw[at] + offset) * factor
                target[at] = value if state[at] == CLEAR else np.inf


@kernel
def count_clear(starts: Ints, states: Array, counts: Ints) -> None:
    for chip in range(len(starts) - 1):
        total = counts[chip]
        for line in range(starts[chip], starts[chip + 1]):
            state = states[line]
            for at in range(len(state)):
                total[at] += state[at] == CLEAR


@kernel
def count_states(states: Array, counts: Ints) -> None:
    """Write how many of each line's pixels hold data, are hidden and are clear, as three rows."""
    for line in range(len(states)):
        state, data, hidden, clear = states[line], 0, 0, 0
        for at in range(len(state)):
            data += state[at] != NO_DATA
            hidden += state[at] == HIDDEN
            clear += state[at] == CLEAR
        counts[0, line], counts[1, line], counts[2, line] = data, hidden, clear


@kernel
def mark_hidden(starts: Ints, states: Array, out: Array) -> None:
    """Set a (chip, pixel) state to HIDDEN if the pixel is hidden in any of the chip's lines."""
    for chip in range(len(starts) - 1):
        target = out[chip]
        for line in range(starts[chip], starts[chip + 1]):
            state = states[line]
            for at in range(len(state)):
                target[at] = HIDDEN if state[at] == HIDDEN else target[at]


@kernel
def mark_clear(counts: Ints, states: Array, values: Array) -> None:
    """Mark a composite's states as clear where it has a count, and its values as NaN elsewhere."""
    for chip in range(len(counts)):
        count, state = counts[chip], states[chip]
        for at in range(len(count)):
            state[at] = CLEAR if count[at] else state[at]
        for band in range(len(values)):
            target = values[band, chip]
            for at in range(len(count)):
                target[at] = target[at] if count[at] else np.nan


@kernel
def fill(starts: Ints, states: Array, stack: Array, out: Array) -> None:
    """Write each pixel's best clear line to the (band, chip, pixel) output."""
    for chip in range(len(starts) - 1):
        for line in range(starts[chip + 1] - 1, starts[chip] - 1, -1):
            state = states[line]
            for band in range(len(out)):
                values, target = stack[line, band], out[band, chip]
                for at in range(len(state)):
                    target[at] = values[at] if state[at] == CLEAR else target[at]


@kernel
def reduce(
    starts: Ints, states: Array, counts: Ints, method: int, stack: Array, out: Array
) -> None:
    """Write the mean, sum, minimum or maximum of each pixel's clear lines, band by band."""
    totals = np.empty(stack.shape[2])
    for chip in range(len(starts) - 1):
        for band in range(len(out)):
            totals[:] = np.inf if method == _MIN else -np.inf if method == _MAX else 0.0
            for line in range(starts[chip], starts[chip + 1]):
                for at in range(len(totals)):
                    if states[line, at] != CLEAR:
                        continue
                    if method == _MIN:
                        totals[at] = min(totals[at], stack[line, band, at])
                    elif method == _MAX:
                        totals[at] = max(totals[at], stack[line, band, at])
                    else:
                        totals[at] += stack[line, band, at]
            for at in range(len(totals)):
                if counts[chip, at] > 0:
                    out[band, chip, at] = totals[at] / (counts[chip, at] if method == _MEAN else 1)


@cache
def sorting_network(count: int) -> Ints:
    """Return the pairs that Batcher's merge exchange compares to sort this many values.

    Leaving out the pairs that reach past a smaller count gives a network for that count.
    """
    pairs, top = [], 1 << max(0, (count - 1).bit_length() - 1)
    for bit in (top >> shift for shift in range(top.bit_length())):
        span, side, distance = top, 0, bit
        while distance:
            pairs += [(i, i + distance) for i in range(count - distance) if i & bit == side]
            span, side, distance = span >> 1, bit, span - bit
    return np.array(pairs, np.int32).reshape(-1, 2)


@kernel
def median(starts: Ints, counts: Ints, network: Ints, stack: Array, out: Array) -> None:
    """Write each pixel's median. A sorting network has no branches, so it vectorises."""
    pixels = stack.shape[2]
    strips = np.empty((np.diff(starts).max(), _STRIP), stack.dtype)
    for chip in range(len(starts) - 1):
        first, lines = starts[chip], starts[chip + 1] - starts[chip]
        for band in range(len(out)):
            for left in range(0, pixels, _STRIP):
                width = min(_STRIP, pixels - left)
                for line in range(lines):
                    source, strip = stack[first + line, band][left:], strips[line]
                    for at in range(width):
                        strip[at] = source[at]
                for pair in range(len(network)):
                    if network[pair, 1] < lines:
                        low, high = strips[network[pair, 0]], strips[network[pair, 1]]
                        for at in range(width):
                            a, b = low[at], high[at]
                            low[at] = min(a, b)
                            high[at] = max(a, b)
                for at in range(width):
                    count = counts[chip, left + at]
                    if count > 0:
                        lower, upper = strips[(count - 1) // 2, at], strips[count // 2, at]
                        out[band, chip, left + at] = (np.float64(lower) + upper) / 2


@kernel
def medoid(starts: Ints, states: Array, stack: Array, out: Array) -> None:
    """Write each pixel's clear line whose summed distance to the other clear lines is least."""
    seen, sums = np.empty(len(stack) + 1, np.int64), np.empty(len(stack))
    for chip in range(len(starts) - 1):
        for at in range(stack.shape[2]):
            count = 0
            for line in range(starts[chip], starts[chip + 1]):
                seen[count] = line
                count += states[line, at] == CLEAR
            sums[:count] = 0
            for a in range(count):
                for b in range(a):
                    squares = 0.0
                    for band in range(len(out)):
                        one, other = stack[seen[a], band, at], stack[seen[b], band, at]
                        squares += (np.float64(one) - other) ** 2
                    sums[a] += np.sqrt(squares)
                    sums[b] += np.sqrt(squares)
            best = 0
            for a in range(1, count):
                if sums[a] < sums[best] * (1 - _TIE):
                    best = a
            for band in range(len(out) if count else 0):
                out[band, chip, at] = stack[seen[best], band, at]
