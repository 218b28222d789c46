"""Opening a raster in GDAL.

GDAL never sees a URL. Its `/vsicurl/` quotes signed links in its messages and does not retry a
broken transfer, and rasterio's `opener` changes GDAL's file systems under other threads. A remote
file is instead opened as a sparse local copy, which holds the byte ranges that will be read.
"""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from chipmill.errors import ReadError
from chipmill.io import remote, sidecars, tiff
from chipmill.io.files import damaged, local_size, open_bytes
from chipmill.io.jp2 import header as jp2
from chipmill.io.ranges import Damaged, Unsupported, read_runs
from chipmill.model.scene import File
from chipmill.text import utf8_path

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
# The first bytes of formats whose drivers rasterio's wheels leave out.
_OFTEN_LACKING = {b"\x0e\x03\x13\x01": "HDF4", b"msid": "MrSID", b"e\x02": "ECW", b"e\x03": "ECW"}
SEGMENT_BYTES, _SEGMENTS_AT_ONCE = 2**22, 8

Runs = Iterable[tuple[int, bytes]]  # pairs of a file offset and the bytes there


class NotARaster(ReadError):
    """No driver recognises a file."""


class LackingDriver(ReadError):
    """A file may be sound, but this build of GDAL cannot read its format."""


def pinned(file: File) -> File:
    """Fetch a remote raster's header, and tie every later read to that version of it."""
    if not file.remote or file.pin:
        return file
    source = remote.RemoteBytes(file, describing=True)
    if source.size == 0:
        raise damaged(file, "it is empty")
    # GDAL will say what is wrong with a file that is neither a TIFF nor a JP2.
    with suppress(Damaged, Unsupported):
        if source.read(0, min(2, source.size)) in (b"II", b"MM"):
            tiff.read_tags(source, masks=True)
        else:
            jp2.read_metadata(source)
            jp2.is_cut(source, read_tail=True)
    return source.pinned


@contextmanager
def open_header(file: File, *, with_sidecar: bool = False) -> Iterator[Any]:
    """Open a raster to describe it. The pixels of a remote one are not there to be read.

    A remote file's sidecar is read `with_sidecar`, or if the file has no CRS.
    """
    with open_raster(file, ()) as dataset:
        # Few files need a sidecar, and asking for one costs a request.
        is_wanted = file.remote and (with_sidecar or not dataset.crs)
        if not is_wanted or (sidecar := remote.sidecar(file, sidecars.MOST_BYTES)) is None:
            yield dataset
            return
        Path(f"{dataset.name}.aux.xml").write_bytes(sidecar)
        with open_path(file, dataset.name) as located:
            yield located


@contextmanager
def open_raster(file: File, runs: Runs | None = None) -> Iterator[Any]:
    """Open a raster as a rasterio dataset, for the calling thread alone.

    For a remote file, `runs` holds all the pixel bytes that will be read; None fetches it whole.
    A failure of GDAL or of the file inside the block becomes a `ReadError`. Other exceptions,
    such as a full disk under the caller's own output, pass through.
    """
    place = local_copy(file, runs) if file.remote else _local_path(file)
    with place as path, open_path(file, path) as dataset:
        yield dataset


@contextmanager
def local_copy(file: File, runs: Runs | None) -> Iterator[str]:
    """Give the path of a temporary file with a remote raster's header, and these runs."""
    source = remote.RemoteBytes(pinned(file))
    pages = ((number * remote.PAGE, page) for number, page in source.pin.pages.items())
    with tempfile.TemporaryDirectory(prefix="chipmill-") as folder:
        with (path := Path(folder, "raster")).open("w+b") as stream:
            stream.truncate(source.size)
            for offset, data in chain(pages, _whole(source) if runs is None else runs):
                stream.seek(offset)
                stream.write(data)
        yield str(path)


def _whole(source: remote.RemoteBytes) -> Runs:
    for first in range(0, source.size, _SEGMENTS_AT_ONCE * SEGMENT_BYTES):
        starts = range(
            first, min(source.size, first + _SEGMENTS_AT_ONCE * SEGMENT_BYTES), SEGMENT_BYTES
        )
        yield from read_runs(source, [(at, min(at + SEGMENT_BYTES, source.size)) for at in starts])


def is_gdal_error(error: Exception) -> bool:
    """Tell whether an error came from rasterio or GDAL, whose errors have no public base class."""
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
        if not is_gdal_error(error):
            raise
        cause = _first_cause(error).replace(f"{path}: ", "")
        raise _explained(file, path, cause) from error


def _explained(file: File, path: str, cause: str) -> ReadError:
    lacking = "compressed by a method" if "missing codec" in cause else None
    if is_unknown := "not recognized as" in cause:
        with open_bytes(file if file.member else File(location=path)) as source:
            head = source.read(0, min(4, source.size))
        names = (name for start, name in _OFTEN_LACKING.items() if head.startswith(start))
        lacking = next((f"{name}, a format" for name in names), None)
    if lacking:
        return LackingDriver(
            f"{file}: it is {lacking} that this build of GDAL lacks. Convert it to a GeoTIFF with "
            "the gdal_translate of a fuller build, or install rasterio on one."
        )
    if not is_unknown:
        return damaged(file, cause)
    kind = "a raster" if file.any_kind else "a GeoTIFF or JP2 file"
    return NotARaster(*damaged(file, f"it is not {kind}").args)


def whole_copy(file: File) -> AbstractContextManager[str]:
    """Give the path of a temporary copy of a remote or a gzipped raster."""
    return local_copy(file, None) if file.remote else _local_path(file)


@contextmanager
def _local_path(file: File) -> Iterator[str]:
    if local_size(file) == 0:
        raise damaged(file, "it is empty")
    unpacks = sidecars.is_gzipped(file)
    with sidecars.gunzipped(file) if unpacks else utf8_path(Path(file.location)) as path:
        if file.member is None:
            yield str(path)
        else:
            # Braces tell GDAL where the archive's path ends, unless that has braces of its own.
            has_braces = "{" in str(path) or "}" in str(path)
            archive = path if has_braces else f"{{{path}}}"
            yield f"/vsizip/{archive}/{file.member}"


def _first_cause(error: BaseException) -> str:
    """Return GDAL's first complaint, which says more than rasterio's "Read failed"."""
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).split())
