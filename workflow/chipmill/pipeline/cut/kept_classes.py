"""A cache of the chips' classes in a remote cloud mask.

Scoring a scene fetches its mask. The classes are saved, so that cutting need not fetch it again.
"""

from __future__ import annotations

import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np

from chipmill.model.arrays import Array, Ints
from chipmill.model.fingerprint import fingerprint
from chipmill.model.frames import Chips, Frames
from chipmill.model.scene import Scene
from chipmill.pipeline.region import CUT_VERSION, raster_key

# Each region unpacks all of a scene's classes. Above this size, fetching them again is faster.
_MOST_PIXELS = 2**22


def classes_file(folder: Path | None, scene: Scene, frames: Chips | Frames) -> Path | None:
    """Return the file for a scene's classes, or None if they are not to be cached."""
    if not (folder and scene.scl and scene.scl.file.remote and isinstance(frames, Chips)):
        return None
    if frames.first_row or len(frames) * frames.size**2 > _MOST_PIXELS:
        return None
    key = fingerprint(CUT_VERSION, raster_key(scene.scl), asdict(frames.grid), frames.size)
    return folder / f"classes-{key}.zlib"


def origins(chips: Chips) -> Ints:
    """Return each chip's first row and column, packed into one number."""
    return (chips.rows.astype(np.int64) << 32) + chips.cols


def packed_classes(chips: Chips, classes: Array) -> bytes:
    """Return the contents of a `classes_file` for these chips' (chip, y, x) classes."""
    records = np.empty(len(chips), _record(chips.size))
    records["origin"], records["classes"] = origins(chips), classes
    return zlib.compress(records[np.argsort(records["origin"])].tobytes(), 1)


def kept_classes(file: Path, chips: Chips) -> Array | None:
    """Return (chip, y, x) classes, or None if the file is missing, damaged or lacks a chip."""
    try:
        records = np.frombuffer(zlib.decompress(file.read_bytes()), _record(chips.size))
    except (OSError, zlib.error):
        return None
    wanted = origins(chips)
    found = records[np.searchsorted(records["origin"], wanted).clip(max=len(records) - 1)]
    return found["classes"] if np.array_equal(found["origin"], wanted) else None


def _record(size: int) -> np.dtype[np.void]:
    return np.dtype([("origin", "<i8"), ("classes", "u1", (size, size))])
