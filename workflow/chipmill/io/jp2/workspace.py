"""A pool of reusable buffers, because allocating new memory pages costs more than filling them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from chipmill.model.arrays import Array

CACHE_LINE = 64

_idle: list[Workspace] = []


class Workspace:
    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an aligned, uninitialised array. It may overwrite the last array of this name."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            raw = np.empty(size + size // 4 + CACHE_LINE, np.uint8)
            self._buffers[name] = raw[-raw.ctypes.data % CACHE_LINE :]
        return self._buffers[name][:size].view(dtype).reshape(shape)


@contextmanager
def borrowed() -> Iterator[Workspace]:
    """Lend an idle workspace, or a new one, for a `with` block."""
    try:
        space = _idle.pop()
    except IndexError:
        space = Workspace()
    try:
        yield space
    finally:
        _idle.append(space)
