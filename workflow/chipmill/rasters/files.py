"""Reading a `File`, wherever it is: on disk, in a zip, or behind a URL.

Every failure is a `ReadError` that names the file and holds no token.
"""

from __future__ import annotations

import hashlib
import os
import stat
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

from chipmill.errors import InputError, ReadError
from chipmill.model.scene import File
from chipmill.rasters import redact, remote, vsi, zips

# Other drivers, such as VRT, can point at any file or host whatever the file's suffix says.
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
_PIECE = 4 * 2**20
_MOST_SIDECAR_BYTES = 4 * 2**20


class Bytes(Protocol):
    """An open file's bytes."""

    size: int

    def read(self, offset: int, length: int) -> bytes:
        """Return exactly `length` bytes, or raise `ReadError`. Safe from any thread."""


def damaged(file: File, reason: str) -> ReadError:
    """Make the error for a file whose bytes are wrong or missing."""
    reason = redact.scrub(reason, file.location).rstrip(". ")
    remedy = "Check the link, then rerun" if file.remote else "Restore or download it again"
    return ReadError(f"{file}: cannot be read: {reason}. {remedy}.")


@contextmanager
def open_raster(file: File) -> Iterator[Any]:
    """Open a GeoTIFF or JP2 as a rasterio dataset, for the calling thread alone.

    A failure of GDAL or of the file inside the block becomes a `ReadError`. Other exceptions,
    such as a full disk under the caller's own output, pass through.
    """
    if not file.remote:
        with _dataset(file, _gdal_path(file)) as dataset:
            yield dataset
        return
    whole = remote.RemoteBytes(file)
    if whole.size == 0:
        raise damaged(file, "it is empty")
    source = vsi.Source(whole.size, whole.read)
    try:
        with vsi.mounted(source) as path, _dataset(file, path) as dataset:
            # Few files need a sidecar, and asking for one costs a request.
            if dataset.crs or (sidecar := remote.sidecar(file, _MOST_SIDECAR_BYTES)) is None:
                yield dataset
            else:
                with vsi.mounted(source, sidecar) as path, _dataset(file, path) as dataset:
                    yield dataset
    except ReadError:
        if source.failure is None:
            raise
    # This says more than GDAL's complaint of a short read, and holds even if GDAL made none.
    if source.failure is not None:
        raise source.failure


@contextmanager
def open_bytes(file: File) -> Iterator[Bytes]:
    """Open a file for reading ranges of its bytes. A zip member is read in place."""
    if file.remote:
        yield remote.RemoteBytes(file)
        return
    with ExitStack() as stack:
        with _reading(file):
            _stat(file)
            whole = _LocalBytes(file, stack.enter_context(Path(file.location).open("rb")).fileno())
            source = whole if file.member is None else zips.member_bytes(file, whole.read)
        yield source


def read_small(file: File, limit: int) -> bytes:
    """Return a whole document, or raise `InputError` if it has more than `limit` bytes."""
    if file.remote:
        data = remote.download(file, limit)
    else:
        with open_bytes(file) as source:
            data = source.read(0, source.size) if source.size <= limit else None
    if data is None:
        raise InputError(
            f"{file}: larger than the limit of {limit // 2**20} MiB for this kind of file. "
            "Check that it is the right file."
        )
    return data


def stamp(file: File) -> str:
    """Return text that differs whenever the file's bytes may have changed."""
    if file.remote:
        return remote.RemoteBytes(file).stamp
    with _reading(file):
        facts = _stat(file)
    return f"{facts.st_size}-{facts.st_mtime_ns}-{facts.st_ctime_ns}"


def verify(file: File) -> None:
    """Check a local file against its listed checksum and its zip's CRC, where it has them."""
    if file.remote or (file.checksum is None and file.member is None):
        return
    digest = file.checksum and hashlib.new(file.checksum.algorithm, usedforsecurity=False)
    crc = 0
    with open_bytes(file) as source:
        for offset in range(0, source.size, _PIECE):
            piece = source.read(offset, min(_PIECE, source.size - offset))
            if digest:
                digest.update(piece)
            if file.member is not None:
                crc = zlib.crc32(piece, crc)
    if file.member is not None and crc != zips.entry(file).CRC:
        raise damaged(file, "its bytes do not match the CRC in the zip")
    if digest and file.checksum and digest.hexdigest() != file.checksum.hexdigest.lower():
        name = file.checksum.algorithm.upper().replace("_", "-")
        raise ReadError(
            f"{file}: its bytes do not match the {name} checksum in manifest.safe. Download it "
            "again, or remove manifest.safe if you changed the file on purpose."
        )


class _LocalBytes:
    def __init__(self, file: File, descriptor: int) -> None:
        self._file = file
        self._descriptor = descriptor
        self.size = os.fstat(descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        data = b""
        if offset >= 0 and length >= 0 and offset + length <= self.size:
            with _reading(self._file):
                # One call may return less than was asked for, on network file systems above all.
                while piece := os.pread(self._descriptor, length - len(data), offset + len(data)):
                    data += piece
                    if len(data) == length:
                        break
        if len(data) != length:
            raise damaged(self._file, f"it is cut off before byte {offset + length:,}")
        return data


@contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise damaged(file, error.strerror or str(error)) from error


def _stat(file: File) -> os.stat_result:
    facts = Path(file.location).stat()
    if not stat.S_ISREG(facts.st_mode):  # opening a pipe would wait for ever
        raise damaged(file, "it is not a regular file")
    return facts


@contextmanager
def _dataset(file: File, path: str) -> Iterator[Any]:
    import rasterio
    from rasterio._err import CPLE_BaseError
    from rasterio.errors import NotGeoreferencedWarning, RasterioError
    from rasterio.io import DatasetReader
    from rasterio.session import DummySession

    # `catch_warnings` is not safe across threads. Callers name a missing georeference themselves.
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module=__name__)
    try:
        with (
            # Any other session would search for cloud credentials on its own.
            rasterio.Env(session=DummySession(), **_GDAL_OPTIONS),
            DatasetReader(path, driver=_DRIVERS, sharing=False) as dataset,
        ):
            yield dataset
    except (RasterioError, CPLE_BaseError, UnicodeError) as error:
        raise damaged(file, _first_cause(error).replace(f"{path}: ", "")) from error


def _gdal_path(file: File) -> str:
    with _reading(file):
        size = _stat(file).st_size if file.member is None else zips.entry(file).file_size
    if size == 0:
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
    text = " ".join(str(error).split())
    return "it is not a GeoTIFF or JP2 file" if "not recognized as" in text else text
