"""Parts: one scene's raw chips and histograms, as a memory-mapped Zarr group.

A part's name says what it was made from, so a part that exists is finished and current.
"""

from __future__ import annotations

import errno
import json
import logging
import mmap
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from chipmill.errors import WorkError
from chipmill.model.arrays import Array, Ints
from chipmill.model.codes import code_type
from chipmill.model.fingerprint import fingerprint
from chipmill.model.recipe import Recipe
from chipmill.model.scene import Decoder, Raster, Scene
from chipmill.store import layout
from chipmill.store.arrays import FixedArray
from chipmill.store.layout import Layout
from chipmill.store.verify import file_checksum
from chipmill.store.writing import discard, new_folder

log = logging.getLogger(__name__)

# Raise this when the same inputs would give another part, so that old caches miss.
_PART_VERSION = 1
# Chips are ordered by runs of this many SEQ, so that a merge reads a stretch of each part, and
# within a run by place, so that a block writes a stretch.
_SEQ_RUN = 2**16
_PLACE = 1024


def raster_key(raster: Raster) -> list[Any]:
    checksum = raster.file.checksum and raster.file.checksum.hexdigest
    grid = asdict(raster.grid)
    key: list[Any] = [str(raster.file), checksum, raster.index, raster.stamp, raster.nodata, grid]
    # Only where they differ from ESA's, so that earlier parts and stores stay current.
    if raster.held != "uint16" or raster.mask is not None or raster.flags or raster.pieces:
        key += [raster.held, raster.mask, raster.flags, list(map(raster_key, raster.pieces))]
    return key


def scene_key(scene: Scene, recipe: Recipe) -> str:
    """Name all that decides a chip's raw pixels, given its origin."""
    rasters = [raster_key(raster) for raster in scene.rasters]
    return fingerprint(_PART_VERSION, rasters, recipe.layer.bands, recipe.size, recipe.layer.compat)


@dataclass(frozen=True, slots=True, kw_only=True)
class TileJob:
    """The chips to cut from one scene: their SEQ, and their first row and column."""

    number: int  # the scene's place in the store's list
    scene: Scene
    recipe: Recipe
    seq: Ints
    rows: Ints
    cols: Ints

    @property
    def name_parts(self) -> tuple[str, str, str]:
        mask = (
            "_".join(map(str, self.recipe.layer.mask_classes))
            if self.recipe.layer.needs_histogram
            else ""
        )
        points = fingerprint(self.seq, self.rows, self.cols)
        return scene_key(self.scene, self.recipe), f"mask{mask}", points

    @property
    def weight(self) -> float:
        """About how much there is to decode."""
        size = float(sum(raster.nbytes for raster in self.scene.rasters))
        # A whole tile has about 2,000 precincts, and a chip touches two or so.
        return 1 + size * (1 if self.recipe.layer.needs_histogram else min(1, len(self.seq) / 1000))

    def slot_order(self) -> Ints:
        return np.lexsort((self.cols // _PLACE, self.rows // _PLACE, self.seq // _SEQ_RUN))


class ChipSink:
    """A part's chips while they are written: `chips` is a (band, slot, y, x) map of zeros."""

    def __init__(self, path: Path, array: Layout) -> None:
        with path.open("w+b") as file:
            _allocate(file.fileno(), array.file_size(0))
            index = array.index(0)
            file.seek(-len(index), os.SEEK_END)
            file.write(index)
            file.flush()
            self._map = mmap.mmap(file.fileno(), 0)
        self.chips = np.frombuffer(self._map, array.dtype, prod(array.shape)).reshape(array.shape)

    def release(self) -> None:
        """Hand the written pages to the system, or Dask would count them as the worker's."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)

    def flush(self) -> None:
        self._map.flush()
        self.release()


def _allocate(descriptor: int, size: int) -> None:
    """Claim the disk space now: under a sparse map, a full disk is a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
    while size:
        size -= os.write(descriptor, bytes(min(size, 2**22)))
    return None


class PartWriter:
    def __init__(self, folder: Path, shape: tuple[int, ...], held: str) -> None:
        self._folder = folder
        self._files: list[str] = []
        self.sink = ChipSink(*self._add("chips", code_type(held), shape))

    def _add(self, name: str, dtype: str, shape: tuple[int, ...]) -> tuple[Path, Layout]:
        array = Layout.in_one_file(
            name, dtype, shape, tuple(f"{name}_{n}" for n in range(len(shape)))
        )
        (self._folder / name).mkdir()
        (self._folder / name / layout.METADATA).write_text(json.dumps(array.metadata()))
        self._files.append(array.file(0))
        return self._folder / array.file(0), array

    def finish(self, arrays: Mapping[str, Array]) -> None:
        self.sink.flush()
        for name, values in arrays.items():
            path, array = self._add(name, values.dtype.name, values.shape)
            path.write_bytes(values.tobytes() + bytes(array.padding(0)) + array.index(0))
        checksums = {name: file_checksum(self._folder / name) for name in self._files}
        root = layout.group({"checksums": checksums})
        (self._folder / layout.METADATA).write_text(json.dumps(root))


@dataclass(frozen=True, slots=True)
class Part:
    """Arrays by slot: `seq`, `rows`, `cols`, `cloud` (pixels; absent without SCL) and `chips`.

    Chips are codes. Histograms are by band: `masked` of the whole scene, `sampled` of some chips.
    """

    path: Path

    def __getitem__(self, name: str) -> FixedArray:
        metadata = json.loads((self.path / name / layout.METADATA).read_bytes())
        return FixedArray(self.path, Layout.parse(name, metadata))

    def __contains__(self, name: str) -> bool:
        return (self.path / name).is_dir()

    def holds(self, job: TileJob) -> bool:
        seq = self["seq"][:]
        order = np.argsort(seq)
        slots = order[np.searchsorted(seq, job.seq, sorter=order).clip(max=len(seq) - 1)]
        return all(
            np.array_equal(self[name][:][slots], getattr(job, name))
            for name in ("seq", "rows", "cols")
        )

    def is_intact(self) -> bool:
        """Compare its files with their checksums. One that cannot be read raises."""
        root = json.loads((self.path / layout.METADATA).read_bytes())
        return all(
            len(self[name.partition("/")[0]]) and file_checksum(self.path / name) == checksum
            for name, checksum in root["attributes"]["checksums"].items()
        )


@dataclass(frozen=True, slots=True)
class Shelf:
    """A folder of parts: the cache, or one inside the work folder.

    It holds one decoder's work, or a run that is meant to check one would reuse the other's.
    """

    folder: Path
    scratch: Path
    decoder: Decoder

    @classmethod
    def inside(cls, folder: Path, scratch: Path, decoder: Decoder) -> Shelf:
        return cls(folder if decoder == "auto" else folder / decoder, scratch, decoder)

    def part(self, job: TileJob) -> Part:
        return Part(self.folder / f"{'-'.join(job.name_parts)}.zarr")

    @contextmanager
    def writer(self, job: TileJob) -> Iterator[PartWriter]:
        size = job.recipe.size
        with new_folder(self.part(job).path, self.scratch) as folder:
            shape = len(job.recipe.layer.bands), len(job.seq), size, size
            yield PartWriter(folder, shape, job.scene.held)

    def catalogue(self) -> dict[str, list[Part]]:
        """List the parts by their scene's key."""
        parts = defaultdict(list)
        for path in sorted(self.folder.glob("[0-9a-f]*-mask*-*.zarr")):
            parts[path.name.partition("-")[0]].append(Part(path))
        return parts


def find_part(catalogue: Mapping[str, list[Part]], job: TileJob) -> Part | None:
    """Return an undamaged part that has all of a job's chips, and its histograms if needed."""
    scene, mask, points = job.name_parts
    for part in catalogue.get(scene, ()):
        _, its_mask, its_points = part.path.stem.split("-")
        if job.recipe.layer.needs_histogram and its_mask != mask:
            continue
        with suppress(OSError, ValueError, LookupError, WorkError):
            if its_points != points and not part.holds(job):
                continue
            if part.is_intact():
                return part
        if part.path.exists():
            log.warning("%s is damaged, so %s is cut again.", part.path, job.scene.id)
            discard(part.path)
    return None
