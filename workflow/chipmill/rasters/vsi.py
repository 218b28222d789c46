"""Remote files as GDAL sees them: nameless, and read through chipmill's own requests.

GDAL's `/vsicurl/` quotes signed URLs in its messages, does not retry a broken transfer, and
needs HEAD, which a signed URL refuses. rasterio's `opener` adds and removes a GDAL file system at
each open, which is not safe while other threads read. So one file system is installed for good,
through the plugin interface of GDAL's C API.
"""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache

PREFIX = b"/vsichipmill/"

_LEAST_REQUEST = 2**14
_MOST_READ_AHEAD = 2**21


class Source:
    """Bytes that GDAL may read. Small reads in a row are fetched together."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.size = size
        # An exception cannot pass through GDAL, so it waits here for the caller.
        self.failure: BaseException | None = None
        self._fetch = fetch
        self._held: deque[tuple[int, bytes]] = deque(maxlen=8)
        self._ahead = _LEAST_REQUEST

    def read(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self.size)
        pieces = []
        while offset < end:
            start, data = self._holding(offset, end)
            pieces.append(data[offset - start : end - start])
            offset += len(pieces[-1])
        return b"".join(pieces)

    def _holding(self, offset: int, end: int) -> tuple[int, bytes]:
        for start, data in self._held:
            if start <= offset < start + len(data):
                return start, data
        follows = bool(self._held) and offset == self._held[-1][0] + len(self._held[-1][1])
        self._ahead = min(2 * self._ahead, _MOST_READ_AHEAD) if follows else _LEAST_REQUEST
        length = min(max(end - offset, self._ahead), self.size - offset)
        self._held.append((offset, self._fetch(offset, length)))
        return self._held[-1]


@dataclass(slots=True)
class _Handle:
    source: Source
    position: int = 0
    at_end: bool = False


_sources: dict[bytes, Source] = {}
_handles: dict[int, _Handle] = {}
_numbers = itertools.count(1)
_lock = threading.Lock()


@contextmanager
def mounted(source: Source, sidecar: bytes | None = None) -> Iterator[str]:
    """Give GDAL a path for the bytes, with an `.aux.xml` beside it if there is one."""
    with _lock:
        _install()
    name = b"%d/raster" % next(_numbers)
    _sources[name] = source
    if sidecar is not None:
        _sources[name + b".aux.xml"] = Source(len(sidecar), lambda at, n: sidecar[at : at + n])
    try:
        yield (PREFIX + name).decode()
    finally:
        del _sources[name]
        _sources.pop(name + b".aux.xml", None)


def _stat(_data: int, name: bytes, facts: int, flags: int) -> int:
    if name not in _sources:
        return -1
    # GDAL asks only whether it is a regular file. The answer's layout varies by platform, so
    # GDAL fills it in itself, from one that is.
    return _install().VSIStatExL(os.fsencode(sys.executable), c_void_p(facts), flags)


def _open(_data: int, name: bytes, access: bytes) -> int | None:
    source = _sources.get(name)
    if source is None or access not in (b"r", b"rb"):
        return None
    number = next(_numbers)
    _handles[number] = _Handle(source)
    return number


def _tell(number: int) -> int:
    return _handles[number].position


def _seek(number: int, offset: int, whence: int) -> int:
    handle = _handles[number]
    base = {os.SEEK_CUR: handle.position, os.SEEK_END: handle.source.size}.get(whence, 0)
    handle.position, handle.at_end = (base + offset) % 2**64, False
    return 0


def _read(number: int, buffer: int, size: int, count: int) -> int:
    handle = _handles[number]
    data = b""
    try:
        if handle.source.failure is None:
            data = handle.source.read(handle.position, size * count)
    except BaseException as error:
        handle.source.failure = error
    ctypes.memmove(buffer, data, len(data))
    handle.position += len(data)
    handle.at_end = len(data) < size * count
    return len(data) // size if size else 0


def _eof(number: int) -> int:
    return _handles[number].at_end


def _close(number: int) -> int:
    _handles.pop(number, None)
    return 0


# By their places in `VSIFilesystemPluginCallbacksStruct`, which GDAL only ever appends to.
_CALLBACKS = {
    1: CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p, c_int)(_stat),
    7: CFUNCTYPE(c_void_p, c_void_p, c_char_p, c_char_p)(_open),
    8: CFUNCTYPE(c_uint64, c_void_p)(_tell),
    9: CFUNCTYPE(c_int, c_void_p, c_uint64, c_int)(_seek),
    10: CFUNCTYPE(c_size_t, c_void_p, c_void_p, c_size_t, c_size_t)(_read),
    13: CFUNCTYPE(c_int, c_void_p)(_eof),
    17: CFUNCTYPE(c_int, c_void_p)(_close),
}


@cache
def _install() -> ctypes.CDLL:
    import rasterio._base

    # Symbols are looked up in the GDAL that rasterio is linked to, whichever that is.
    gdal = ctypes.CDLL(rasterio._base.__file__)
    gdal.VSIAllocFilesystemPluginCallbacksStruct.restype = ctypes.POINTER(c_void_p)
    table = gdal.VSIAllocFilesystemPluginCallbacksStruct()
    for place, callback in _CALLBACKS.items():
        table[place] = ctypes.cast(callback, c_void_p).value
    gdal.VSIInstallPluginHandler(PREFIX, table)
    return gdal
