"""NetCDF's classic formats, CDF-1, 2 and 5: a header, and then each variable's raw bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from chipmill.io.cubes.protocol import Cube, Variable, plain_values, strip_shape, types_of
from chipmill.io.files import Bytes
from chipmill.io.ranges import Cursor, Damaged, read_spans
from chipmill.model.arrays import Array
from chipmill.model.scene import File

SIGNATURES = b"CDF\x01", b"CDF\x02", b"CDF\x05"
_TYPES = dict(enumerate(("i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"), 1))
_MOST_HEADER_BYTES = 2**24


class _Header:
    """Reads the header's entries in turn. Counts and offsets are wider in later versions."""

    def __init__(self, source: Bytes) -> None:
        self._cursor, self._at = Cursor(source, 2**16), 0
        version = self._bytes(4)[3]
        self._count_bytes, self.offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def _bytes(self, length: int) -> bytes:
        if self._at + length > _MOST_HEADER_BYTES:
            raise Damaged("its header does not end")
        data = self._cursor.read(self._at, length)
        self._at += _padded(length)
        return data

    def number(self, length: int = 0) -> int:
        return int.from_bytes(self._bytes(length or self._count_bytes))

    def name(self) -> str:
        return self._bytes(self.number()).decode(errors="replace")

    def entries(self) -> range:
        self.number(4)  # the tag of the list
        return range(self.number())

    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f">{_TYPES[self.number(4)]}")

    def attributes(self) -> dict[str, Any]:
        found = {}
        for _ in self.entries():
            name, dtype = self.name(), self.dtype()
            data = self._bytes(self.number() * dtype.itemsize)
            numbers = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
            found[name] = data if dtype.kind == "S" else numbers
        return found


class ClassicCube(Cube):
    """A classic NetCDF file. Variables on the unlimited axis are interleaved, record by record."""

    def __init__(self, file: File, stamp: str, source: Bytes) -> None:
        self.file, self.stamp, self._source = file, stamp, source
        self._variables: dict[str, Variable] = {}
        self._starts: dict[str, int] = {}
        self._record_bytes: dict[str, int] = {}  # the size of one record, for each record variable
        self._parse(_Header(source))
        sizes = list(self._record_bytes.values())
        self._stride = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))

    def _parse(self, header: _Header) -> None:
        records = header.number()
        axes = [(header.name(), header.number()) for _ in header.entries()]
        self._attributes = plain_values(header.attributes())
        for _ in header.entries():
            name = header.name()
            own_axes = [axes[header.number()] for _ in range(header.number())]
            attributes, dtype = header.attributes(), header.dtype()
            header.number()  # the variable's size, which overflows in large files
            self._starts[name] = header.number(header.offset_bytes)
            contiguous_shape = [length or 1 for _, length in own_axes]
            if own_axes and own_axes[0][1] == 0:
                self._record_bytes[name] = math.prod(contiguous_shape) * dtype.itemsize
            self._variables[name] = Variable(
                path=name,
                axes=tuple(axis for axis, _ in own_axes),
                shape=tuple(length or records for _, length in own_axes),
                chunks=strip_shape(contiguous_shape, dtype.itemsize),
                dtype=dtype,
                attributes=plain_values(attributes),
                attribute_types=types_of(attributes),
            )

    def paths(self) -> list[str]:
        return list(self._variables)

    def variable(self, path: str) -> Variable | None:
        return self._variables.get(path)

    def attributes(self, group: str) -> Mapping[str, Any]:
        return self._attributes

    def read(self, variable: Variable, region: Sequence[slice]) -> Array:
        shape = [each.stop - each.start for each in region]
        start, size = self._starts[variable.path], variable.dtype.itemsize
        has_records = variable.path in self._record_bytes
        records = range(region[0].start, region[0].stop) if has_records else range(1)
        for axis in range(has_records, len(region)):
            start += region[axis].start * math.prod(variable.shape[axis + 1 :]) * size
        length = math.prod(shape[has_records:]) * size
        spans = ((at := start + record * self._stride, at + length) for record in records)
        data = b"".join(read_spans(self._source, spans))
        return np.frombuffer(data, variable.dtype).reshape(shape)


def _padded(length: int) -> int:
    return length + -length % 4
