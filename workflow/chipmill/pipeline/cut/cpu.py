"""The CPU's kernels.

The arguments are as `block_views` describes them. `in_mask` tells, for each of the 256 SCL values,
whether the value is a mask class.
"""

from __future__ import annotations

import numpy as np

from chipmill.compiling import kernel
from chipmill.model.arrays import Array, Bools, Ints


@kernel
def count(block: Array, scl: Array, rows: Ints, cols: Ints, in_mask: Bools, counts: Ints) -> None:
    """Add the block's pixels under the mask to a histogram."""
    # Several rows of the block lie on one SCL row, and share its list of columns inside the mask.
    inside, found, listed = np.empty(len(cols), np.uint32), np.uintp(0), -1
    for i in range(len(rows)):
        if rows[i] < 0:
            continue
        if rows[i] != listed:
            classes, found, listed = scl[rows[i]], np.uintp(0), rows[i]
            for j in range(len(cols)):
                if cols[j] >= 0:
                    inside[found] = j
                    found += np.uintp(in_mask[classes[cols[j]]])
        pixels = block[i]
        for k in range(found):
            counts[pixels[inside[k]]] += 1


@kernel
def gather(
    block: Array, rows: Ints, cols: Ints, slots: Ints, tops: Ints, lefts: Ints, chips: Array
) -> None:
    """Copy into each chip the pixels that this block has for it, and touch no others."""
    size = chips.shape[1]
    for k in range(len(slots)):
        chip, top, left = chips[slots[k]], tops[k], lefts[k]
        first, stop = max(left, 0), min(left + size, len(cols))
        # A band on the chips' own grid is copied in runs, which is several times as fast.
        is_run = cols[stop - 1] - cols[first] == stop - 1 - first
        for i in range(max(top, 0), min(top + size, len(rows))):
            pixels, line = block[rows[i]], chip[i - top][first - left :]
            if is_run:
                run = pixels[cols[first] :]
                for j in range(stop - first):
                    line[j] = run[j]
            else:
                for j in range(stop - first):
                    line[j] = pixels[cols[first + j]]


@kernel
def place(
    found: Array, height: int, width: int, slots: Ints, tops: Ints, lefts: Ints, chips: Array
) -> None:
    """Like `gather`, from chips that the GPU has cut. Other threads fill the rest of each."""
    size = chips.shape[1]
    for k in range(len(slots)):
        chip, top, left = chips[slots[k]], tops[k], lefts[k]
        for i in range(max(-top, 0), min(size, height - top)):
            for j in range(max(-left, 0), min(size, width - left)):
                chip[i, j] = found[k, i, j]


@kernel
def mark_mask(scl: Array, rows: Ints, cols: Ints, in_mask: Bools, cell: int, wanted: Bools) -> None:
    """Mark the block's cells that hold a mask pixel."""
    for i in range(len(rows)):
        if rows[i] < 0 or (i % cell and rows[i] == rows[i - 1]):
            continue
        classes, marks = scl[rows[i]], wanted[i // cell]
        for c in range(len(marks)):
            if marks[c]:
                continue
            for j in range(c * cell, min((c + 1) * cell, len(cols))):
                if cols[j] >= 0 and in_mask[classes[cols[j]]]:
                    marks[c] = True
                    break


@kernel
def mark_chips(
    rows: Ints, cols: Ints, tops: Ints, lefts: Ints, size: int, cell: int, wanted: Bools
) -> None:
    """Mark the block's cells that hold a pixel of a chip."""
    for k in range(len(tops)):
        first_row, last_row = rows[max(tops[k], 0)], rows[min(tops[k] + size, len(rows)) - 1]
        first_col, last_col = cols[max(lefts[k], 0)], cols[min(lefts[k] + size, len(cols)) - 1]
        for i in range(first_row // cell, last_row // cell + 1):
            for j in range(first_col // cell, last_col // cell + 1):
                wanted[i, j] = True


@kernel
def tally(
    scl: Array,
    rows: Ints,
    cols: Ints,
    slots: Ints,
    tops: Ints,
    lefts: Ints,
    size: int,
    table: Ints,
    totals: Ints,
) -> None:
    """Add to each chip's totals its pixels in this block of SCL.

    `table` has 16 bits for each total, which are 1 for the values that it counts.
    """
    for k in range(len(slots)):
        columns = cols[max(lefts[k], 0) : min(lefts[k] + size, len(cols))]
        counts, counted_row = 0, -1
        for i in range(max(tops[k], 0), min(tops[k] + size, len(rows))):
            if rows[i] != counted_row:
                classes, counts, counted_row = scl[rows[i]], 0, rows[i]
                for j in range(len(columns)):
                    counts += table[np.uintp(classes[np.uintp(columns[j])])]
            for total in range(len(totals)):
                totals[total, slots[k]] += counts >> 16 * total & 0xFFFF


@kernel
def count_valid(bands: Array, first: int, valid: Ints) -> None:
    """From slot `first` on, count the pixels with data in every band. An empty chip gets -1."""
    complete = np.empty(bands.shape[2] * bands.shape[3], np.uint8)
    for k in range(len(valid)):
        complete[:] = 1
        seen = 0
        for band in range(len(bands)):
            pixels = bands[band, first + k].ravel()
            for at in range(len(complete)):
                complete[at] &= pixels[at] != 0
                seen += pixels[at] != 0
        valid[k] = complete.sum() if seen else -1
