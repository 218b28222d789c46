"""NetCDF-4, which is HDF5. h5py reads through our file layer, so URLs work like local files."""

from __future__ import annotations

import io
import weakref
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import h5py
import numpy as np

from chipmill.io.cubes.protocol import Cube, Variable, plain_values, strip_shape, types_of
from chipmill.io.files import Bytes
from chipmill.model.arrays import Array
from chipmill.model.scene import File

_PAGE_BYTES, _PAGES = 2**14, 256
_AXIS_WITHOUT_VALUES = "This is a netCDF dimension but not a netCDF variable"
_REFERENCES = "DIMENSION_LIST", "REFERENCE_LIST"


def _read(source: Bytes, length: int, start: int) -> bytes:
    return source.read(start, min(length, source.size - start)) if start < source.size else b""


class _Stream(io.RawIOBase):
    """Caches the pages of small reads, since HDF5 reads its metadata a few bytes at a time."""

    def __init__(self, source: Bytes) -> None:
        self._size, self._at, self._read = source.size, 0, partial(_read, source)
        self._page = lru_cache(_PAGES)(partial(self._read, _PAGE_BYTES))

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        length, within = len(buffer), self._at % _PAGE_BYTES
        if length > _PAGE_BYTES:
            data = self._read(length, self._at)
        else:
            starts = range(self._at - within, self._at + length, _PAGE_BYTES)
            data = b"".join(map(self._page, starts))[within : within + length]
        memoryview(buffer)[: len(data)] = data
        self._at += len(data)
        return len(data)


class Hdf5Cube(Cube):
    def __init__(self, file: File, stamp: str, source: Bytes) -> None:
        self.file, self.stamp = file, stamp
        self._root = h5py.File(_Stream(source), "r", rdcc_nbytes=0)
        # HDF5 would otherwise close the file, and so call the stream, after Python has shut down.
        weakref.finalize(self, self._root.close)

    def paths(self) -> list[str]:
        paths: list[str] = []
        self._root.visit(paths.append)
        return [path for path in paths if self._dataset(path) is not None]

    def _dataset(self, path: str) -> Any:
        """Return a dataset that is stored in this file, or None. A link could name any file."""
        node = self._root
        for name in path.split("/"):
            link = node.get(name, getlink=True) if name and isinstance(node, h5py.Group) else None
            if not isinstance(link, h5py.HardLink):
                return None
            node = node[name]
        if not isinstance(node, h5py.Dataset) or node.external or node.is_virtual:
            return None
        is_empty = node.shape is None or _AXIS_WITHOUT_VALUES in str(node.attrs.get("NAME"))
        return None if is_empty else node

    def variable(self, path: str) -> Variable | None:
        if (dataset := self._dataset(path)) is None:
            return None
        attributes = _attributes(dataset)
        return Variable(
            path=path,
            axes=tuple((axis[0].name if axis else path).split("/")[-1] for axis in dataset.dims),
            shape=dataset.shape,
            chunks=dataset.chunks or strip_shape(dataset.shape, dataset.dtype.itemsize),
            dtype=dataset.dtype,
            attributes=plain_values(attributes),
            attribute_types=types_of(attributes),
        )

    def attributes(self, group: str) -> Mapping[str, Any]:
        return plain_values(_attributes(self._root[f"/{group}"]))

    def read(self, variable: Variable, region: Sequence[slice]) -> Array:
        return np.asarray(self._root[variable.path][tuple(region)])


def _attributes(node: Any) -> dict[str, Any]:
    values = ((name, node.attrs[name]) for name in node.attrs if name not in _REFERENCES)
    return {name: "" if isinstance(x, h5py.Empty) else x for name, x in values}
