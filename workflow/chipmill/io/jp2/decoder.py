"""Decoding tiles into pixels, with our SIMD decoder where it applies and otherwise OpenJPEG."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import cache

import numpy as np

from chipmill import compiling
from chipmill.io.jp2 import workspace
from chipmill.io.jp2.lanes import instructions
from chipmill.io.jp2.lanes.batches import decode_blocks
from chipmill.io.jp2.lanes.stuffing import PADDING
from chipmill.io.jp2.packets import BLOCK, RAW_BLOCK
from chipmill.io.jp2.thinning import codestream
from chipmill.io.jp2.tiles import Tile
from chipmill.io.jp2.wavelet import synthesise
from chipmill.io.ranges import Damaged
from chipmill.model.arrays import Array

_INSTRUCTIONS = {"avx512bw": "AVX-512", "avx2": "AVX2", "tbl": "NEON"}


@cache
def instruction_set() -> str | None:
    """Name this CPU's SIMD instruction set, or return None if OpenJPEG would be faster."""
    features = instructions.features(compiling.target())
    return next((name for feature, name in _INSTRUCTIONS.items() if feature in features), None)


def describe() -> str:
    """Name the decoder that `--decoder auto` uses on this CPU."""
    name = instruction_set()
    return f"chipmill's own, with {name}" if name else "OpenJPEG, as this CPU lacks AVX2 and NEON"


def decode(tiles: Sequence[Tile]) -> Generator[Array, None, None]:
    """Yield each tile's pixels. The tiles are decoded together, and may come from any files."""
    with closing(_decode_in_lanes([tile for tile in tiles if tile.in_lanes])) as decoded:
        for tile in tiles:
            yield next(decoded) if tile.in_lanes else _decode_with_openjpeg(tile)


def _decode_in_lanes(tiles: Sequence[Tile]) -> Generator[Array, None, None]:
    starts = np.cumsum([0, *(len(tile.data) for tile in tiles)])
    counts = [len(tile.blocks) for tile in tiles]
    blocks = np.concatenate([tile.blocks.view(RAW_BLOCK) for tile in tiles]).view(BLOCK)
    blocks["start"] += np.repeat(starts[:-1], counts)
    with workspace.borrowed() as space:
        data = space.array("data", (starts[-1] + PADDING,), np.uint8)
        np.concatenate([tile.data for tile in tiles], out=data[:-PADDING])
        coefficients = decode_blocks(data, blocks, space)
        for tile, tile_blocks in zip(tiles, np.split(blocks, np.cumsum(counts)[:-1]), strict=True):
            pixels = synthesise(tile, tile_blocks, coefficients, space)
            yield pixels.astype(tile.header.dtype, copy=False)


def _decode_with_openjpeg(tile: Tile) -> Array:
    import imagecodecs

    try:
        return imagecodecs.jpeg2k_decode(codestream(tile), numthreads=1)
    except imagecodecs.Jpeg2kError as error:
        raise Damaged(f"a tile does not decode ({error})") from None
