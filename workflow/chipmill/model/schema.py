"""What a store holds."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from math import prod
from typing import Literal

import numpy as np

from chipmill.model.arrays import Array, Bools

MAX_ROWS = 250_000_000

# A map has a value for each pixel, such as a count or a prediction, but is not imagery or a label.
Role = Literal["image", "mask", "map", "data"]


class Status(IntEnum):
    OK = 0
    PARTIAL = 1
    NO_DATA = 2
    UNCOVERED = 3
    NO_COORDINATES = 4
    READ_ERROR = 5
    UNUSED = 6
    NO_DATE = 7
    CLOUDY = 8


class Choice(IntEnum):
    """The reason that a row's scene was chosen over the next best."""

    NONE = 0
    TILE_COLUMN = 1
    ONLY_SCENE = 2
    MOST_DATA = 3
    LEAST_CLOUD = 4
    NEWEST = 5
    FIRST_ID = 6


class Split(IntEnum):
    TRAIN = 0
    VAL = 1
    TEST = 2
    LEFT_OUT = 255


@dataclass(frozen=True, slots=True, kw_only=True)
class Field:
    """One named array with an entry for every row. Images and masks are ([time,] y, x, channel).

    A None in `shape` is an axis whose length varies by row.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    role: Role = "image"
    # The names along the last axis: bands, or the classes of a multi-hot label.
    channels: tuple[str, ...] = ()
    # The value of full brightness. A per-row column `<name>_white_level` overrides it.
    white_level: float | None = None
    nodata: float | None = None
    # Whether a nodata value of 0 counts in each channel alone, as any other does. If not, it counts
    # only where every channel is 0, since a dark pixel can be 0 in some bands.
    zero_is_by_channel: bool = field(default=False, compare=False)
    # The names of the axes after `seq`. A field without them has names of its own.
    axes: tuple[str, ...] = ()

    @property
    def marks_whole_pixels(self) -> bool:
        """Whether a pixel is nodata only if every channel has the nodata value."""
        return self.nodata == 0 and not self.zero_is_by_channel

    def is_missing(self, values: Array) -> Bools:
        """Tell which stored values are nodata. Their last axis is the channel."""
        is_marked = values == (np.nan if self.nodata is None else self.nodata)
        if self.marks_whole_pixels:
            is_marked &= is_marked.all(axis=-1, keepdims=True)
        return is_marked | np.isnan(values)

    @property
    def steps(self) -> int:
        """The length of the time axis, or 0 if there is none."""
        return self.fixed_shape[0] if self.axes[:1] == ("time",) else 0

    @property
    def picture(self) -> tuple[int | None, ...]:
        """The shape of one row at one time step."""
        return self.shape[1:] if self.steps else self.shape

    @property
    def is_picture(self) -> bool:
        """Whether each row and step is (y, x) or (y, x, channel), with the same channels."""
        shape = self.picture
        return self.role != "data" and len(shape) in (2, 3) and None not in shape[2:]

    @property
    def ragged(self) -> bool:
        return None in self.shape

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape of a field that is not ragged."""
        return tuple(length or 0 for length in self.shape)

    @property
    def row_bytes(self) -> int:
        """The size of one row, or 0 if it varies."""
        return prod(self.fixed_shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True, slots=True, kw_only=True)
class Schema:
    """A store's fields, and how its rows are divided into shards that each have one writer."""

    rows: int
    fields: tuple[Field, ...]
    shard_rows: int
    chunk_rows: int

    @classmethod
    def plan(cls, rows: int, fields: tuple[Field, ...], typical_row_bytes: int = 0) -> Schema:
        """Choose even shards of up to about 256 MiB; ragged fields need `typical_row_bytes`.

        The result depends on the data alone, so every cluster writes the same files.
        """
        row_bytes = max(1, typical_row_bytes, *(spec.row_bytes for spec in fields))
        # Plain zarr reads a chunk at a time: small ones make slices slow, large ones single rows.
        chunk_rows = max(1, min(64, 2**20 // row_bytes))
        # A small store still gets a few shards, to write in parallel and to resume from.
        target = min(2**28, max(2**23, rows * row_bytes // 8))
        shards = max(1, -(-rows * row_bytes // target))
        chunks = max(1, -(-rows // (shards * chunk_rows)))
        return cls(rows=rows, fields=fields, shard_rows=chunks * chunk_rows, chunk_rows=chunk_rows)

    @property
    def shards(self) -> int:
        return -(-self.rows // self.shard_rows)

    def shard_range(self, shard: int) -> range:
        return range(shard * self.shard_rows, min(self.rows, (shard + 1) * self.shard_rows))

    def field(self, name: str) -> Field:
        return {spec.name: spec for spec in self.fields}[name]
