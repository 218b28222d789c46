"""The interface of every cube format: variables with axes, attributes and chunks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from chipmill.model.arrays import Array
from chipmill.model.scene import File

_STRIP_BYTES = 2**18


@dataclass(frozen=True, slots=True, kw_only=True)
class Variable:
    """An array as it is stored. Its attributes are text, numbers and lists of those."""

    path: str  # with its groups, as in "measurements/reflectance/r10m/b04"
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]  # the shape of the smallest unit that can be read
    dtype: np.dtype[Any]
    attributes: Mapping[str, Any]
    # The types of the numeric attributes, in a format that keeps them.
    attribute_types: Mapping[str, np.dtype[Any]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def groups(self) -> list[str]:
        """The groups that hold the variable, from the innermost to the root, which is ""."""
        parts = self.path.split("/")
        return ["/".join(parts[:depth]) for depth in reversed(range(len(parts)))]

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize


class Cube(Protocol):
    """An open cube, which is thread-safe. Its methods may raise `Damaged`."""

    file: File  # pinned to one version, if it is a remote file
    stamp: str

    def paths(self) -> list[str]:
        """List the variables. A remote Zarr without consolidated metadata lists none."""

    def variable(self, path: str) -> Variable | None: ...

    def attributes(self, group: str) -> Mapping[str, Any]: ...

    def read(self, variable: Variable, region: Sequence[slice]) -> Array:
        """Return the stored values of one chunk, or of the whole variable."""

    def chunks_version(self, variable: Variable) -> str | None:
        """Return a fingerprint of a variable's chunk files, or None if all of them are missing."""
        return ""


def strip_shape(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Return a chunk shape for an unchunked array, such that each chunk is contiguous."""
    room, chunks = _STRIP_BYTES // itemsize, []
    for length in reversed(shape):
        chunks.append(max(1, min(length, room)))
        room //= max(1, length)
    return tuple(reversed(chunks))


def types_of(attributes: Mapping[str, Any]) -> dict[str, np.dtype[Any]]:
    """Return the type of each numeric NetCDF attribute."""
    return {k: x.dtype for k, x in attributes.items() if isinstance(x, np.ndarray | np.generic)}


def plain_values(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: plain_value(value) for name, value in attributes.items()}


def plain_value(value: Any) -> Any:
    """Turn a NetCDF attribute into text, a number, or a list of those."""
    if isinstance(value, bytes):
        return value.decode(errors="replace").rstrip("\0")
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype == np.float32:
        # The shortest decimal is what the writer meant, such as a scale of exactly 0.01.
        value = value.astype(str).astype(float)
    values = [plain_value(each) for each in value.ravel().tolist()]
    return values[0] if len(values) == 1 else values
