"""Reading parts of a file in few requests, for the readers that index a file themselves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from chipmill.model.scene import File
from chipmill.rasters.files import Bytes, damaged

# Fetching this much unwanted data costs less than another request.
_GAP = 32 * 1024


class Damaged(Exception):
    """The file contradicts itself or ends early."""


class Unsupported(Exception):
    """The file may be sound, but uses something that is left to GDAL."""


@contextmanager
def naming(file: File) -> Iterator[None]:
    """Turn `Damaged` into a `ReadError` that names the file."""
    try:
        yield
    except Damaged as error:
        raise damaged(file, str(error)) from None


class Cursor:
    """Serves many small reads from one larger one, since each may be a network request."""

    def __init__(self, source: Bytes, ahead: int) -> None:
        self._source, self._ahead = source, ahead
        self._start, self._held = 0, b""

    def read(self, offset: int, length: int) -> bytes:
        if offset + length > self._source.size:
            raise Damaged(f"it is cut off before byte {offset + length:,}")
        if not self._start <= offset <= self._start + len(self._held) - length:
            most = min(length + self._ahead, self._source.size - offset)
            self._start, self._held = offset, self._source.read(offset, most)
        return self._held[offset - self._start : offset - self._start + length]


def read_spans(source: Bytes, spans: Iterable[Sequence[int]]) -> Iterator[bytes]:
    """Yield the bytes of each (start, end), reading those that follow closely at once."""
    runs: list[list[Sequence[int]]] = []
    for span in spans:
        if not runs or not 0 <= span[0] - runs[-1][-1][1] <= _GAP:
            runs.append([])
        runs[-1].append(span)
    for run in runs:
        first = run[0][0]
        data = source.read(first, run[-1][1] - first)
        for start, end in run:
            yield data[start - first : end - first]
