"""Opening a raster in GDAL.

GDAL never sees a URL. Its `/vsicurl/` quotes signed links in its messages and does not retry a
broken transfer, and rasterio's `opener` changes GDAL's file systems under other threads. A remote
file is instead a sparse local copy, which holds the parts that will be read.
"""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

from chipmill.model.scene import File
from chipmill.rasters import remote, tiff
from chipmill.rasters.files import Bytes, damaged, local_size
from chipmill.rasters.jp2 import header as jp2
from chipmill.rasters.ranges import Damaged, Unsupported

# Other drivers, such as VRT, can point at any file or host whatever the file's suffix says. Only a
# local file that the user gives as a layer is `any_kind`.
_DRIVERS = ["GTiff", "JP2OpenJPEG"]
_GDAL_OPTIONS = {
    # With more threads, a truncated JP2 reads as zeros and raises nothing.
    "GDAL_NUM_THREADS": "1",
    "GTIFF_IGNORE_READ_ERRORS": "NO",
    # The default is a share of the node's memory, not of the job's.
    "GDAL_CACHEMAX": 64 * 2**20,
    # Sidecars are still found, without listing a folder that may hold a whole archive.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    "GDAL_PAM_ENABLED": "YES",
}
_MOST_SIDECAR_BYTES = 4 * 2**20
_PAGE = 2**14
_PAGES_A_REQUEST = 512

Spans = Iterable[Sequence[int]]


@contextmanager
def open_header(file: File) -> Iterator[Any]:
    """Open a raster to describe it. The pixels of a remote one are not there to be read."""
    with open_raster(file, ()) as dataset:
        # Few files need a sidecar, and asking for one costs a request.
        lacking = file.remote and not dataset.crs
        if not lacking or (sidecar := remote.sidecar(file, _MOST_SIDECAR_BYTES)) is None:
            yield dataset
            return
        Path(f"{dataset.name}.aux.xml").write_bytes(sidecar)
        with open_path(file, dataset.name) as located:
            yield located


@contextmanager
def open_raster(file: File, spans: Spans | None = None) -> Iterator[Any]:
    """Open a GeoTIFF or JP2 as a rasterio dataset, for the calling thread alone.

    `spans` are the starts and ends of all the pixels' bytes that will be read; None is any.
    A failure of GDAL or of the file inside the block becomes a `ReadError`. Other exceptions,
    such as a full disk under the caller's own output, pass through.
    """
    place = local_copy(file, spans) if file.remote else nullcontext(_local_path(file))
    with place as path, open_path(file, path) as dataset:
        yield dataset


@contextmanager
def local_copy(file: File, spans: Spans | None) -> Iterator[str]:
    """Give the path of a temporary file with a remote raster's metadata, and these spans."""
    source = remote.RemoteBytes(file)
    if source.size == 0:
        raise damaged(file, "it is empty")
    with tempfile.TemporaryDirectory(prefix="chipmill-") as folder:
        with (path := Path(folder, "raster")).open("w+b") as stream:
            copy = _SparseCopy(source, stream)
            # GDAL will say what is wrong with a file that is neither.
            with suppress(Damaged, Unsupported):
                if copy.read(0, min(2, copy.size)) in (b"II", b"MM"):
                    tiff.read_tags(copy, masks=not spans)
                else:
                    jp2.read_metadata(copy)
            copy.fetch([(0, source.size)] if spans is None else spans)
        yield str(path)


class _SparseCopy:
    """A file's bytes, each page of which is copied to a stream when it is first read."""

    def __init__(self, source: Bytes, stream: BinaryIO) -> None:
        self._source, self._stream, self.size = source, stream, source.size
        self._held: set[int] = set()
        stream.truncate(self.size)

    def read(self, offset: int, length: int) -> bytes:
        self.fetch([(offset, offset + length)])
        self._stream.seek(offset)
        return self._stream.read(length)

    def fetch(self, spans: Spans) -> None:
        ranges = (range(start // _PAGE, -(-min(end, self.size) // _PAGE)) for start, end in spans)
        runs: list[list[int]] = []
        for page in sorted({page for pages in ranges for page in pages} - self._held):
            if not runs or page != runs[-1][-1] + 1 or len(runs[-1]) == _PAGES_A_REQUEST:
                runs.append([])
            runs[-1].append(page)
        for run in runs:
            start = self._stream.seek(run[0] * _PAGE)
            self._stream.write(self._source.read(start, min(len(run) * _PAGE, self.size - start)))
            self._held.update(run)


def is_gdals(error: Exception) -> bool:
    """Tell rasterio's errors, among which GDAL's own have no public base class."""
    return type(error).__module__.partition(".")[0] == "rasterio" or isinstance(error, UnicodeError)


@contextmanager
def open_path(file: File, path: str) -> Iterator[Any]:
    import rasterio
    from rasterio.errors import NotGeoreferencedWarning
    from rasterio.io import DatasetReader
    from rasterio.session import DummySession

    # `catch_warnings` is not safe across threads. Callers name a missing georeference themselves.
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module=__name__)
    try:
        with (
            # Any other session would search for cloud credentials on its own.
            rasterio.Env(session=DummySession(), **_GDAL_OPTIONS),
            DatasetReader(
                path, driver=None if file.any_kind else _DRIVERS, sharing=False
            ) as dataset,
        ):
            yield dataset
    except Exception as error:
        if not is_gdals(error):
            raise
        cause = _first_cause(error).replace(f"{path}: ", "")
        if "not recognized as" in cause:
            cause = f"it is not {'a raster' if file.any_kind else 'a GeoTIFF or JP2 file'}"
        raise damaged(file, cause) from error


def _local_path(file: File) -> str:
    if local_size(file) == 0:
        raise damaged(file, "it is empty")
    if file.member is None:
        return file.location
    if "{" in file.location or "}" in file.location:
        return f"/vsizip/{file.location}/{file.member}"
    return f"/vsizip/{{{file.location}}}/{file.member}"


def _first_cause(error: BaseException) -> str:
    """Return GDAL's first complaint, which says more than rasterio's "Read failed"."""
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).split())
