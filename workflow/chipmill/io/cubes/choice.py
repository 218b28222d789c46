"""Recognising a cube by its name, and opening it in its format."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from chipmill.errors import ChipmillError, InputError
from chipmill.io import files, zips
from chipmill.io.cubes import classic
from chipmill.io.cubes.protocol import Cube
from chipmill.io.remote import RemoteBytes
from chipmill.model.scene import File

_NETCDF = re.compile(r"\.(nc4?|cdf|netcdf)$", re.IGNORECASE)
_ZARR = re.compile(r"\bzarr([-_]?v?\d)?/?$", re.IGNORECASE)
_ZARR_ROOTS = "zarr.json", ".zmetadata", ".zgroup"


def is_zarr(file: File) -> bool:
    if file.remote:
        return bool(_ZARR.search(str(file)))
    return any(os.path.isfile(f"{file}/{name}") for name in _ZARR_ROOTS)  # noqa: PTH113


def is_netcdf(file: File) -> bool:
    return bool(_NETCDF.search(str(file)))


def is_cube(file: File) -> bool:
    return is_netcdf(file) or is_zarr(file)


def is_zipped_zarr(file: File) -> bool:
    with suppress(ChipmillError):
        return any(x.rpartition("/")[2] in _ZARR_ROOTS for x in zips.members(file.location))
    return False


def open_cube(file: File) -> Cube:
    """Open a NetCDF file, or else a Zarr group. Call this and the cube's methods in `reading`."""
    if not is_netcdf(file):
        from chipmill.io.cubes.zarr import ZarrCube

        return ZarrCube(file)
    if file.remote:
        file = replace(file, pin=RemoteBytes(file).pin)
    with ExitStack() as stack:
        source = stack.enter_context(files.open_bytes(file))
        if (head := source.read(0, min(4, source.size))) == b"PK\3\4":
            raise InputError(
                f"{file}: it is a zip archive. Save it under a name that ends in .zip."
            )
        if head in classic.SIGNATURES:
            cube: Cube = classic.ClassicCube(file, files.stamp(file), source)
        else:
            from chipmill.io.cubes.hdf5 import Hdf5Cube

            cube = Hdf5Cube(file, files.stamp(file), source)
        # The file stays open while the cube is in use, so a zip's member is inflated only once.
        weakref.finalize(cube, stack.pop_all().close)
    return cube


@contextmanager
def reading(file: File) -> Iterator[None]:
    """Report any error of HDF5 or of zarr's codecs as a damaged file, and name the file."""
    try:
        yield
    except (ChipmillError, MemoryError):
        raise
    except Exception as error:
        reason = "it is not NetCDF" if "signature not found" in str(error) else str(error)
        raise files.damaged(file, reason or type(error).__name__) from error
