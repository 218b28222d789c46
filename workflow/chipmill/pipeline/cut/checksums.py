"""Checking that a task's input files are intact, and have not changed since planning."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from chipmill.errors import ReadError
from chipmill.io import files
from chipmill.model.scene import File, Raster
from chipmill.runtime import worker


@contextmanager
def verifying(rasters: Iterable[Raster], monitor: worker.Monitor) -> Iterator[None]:
    """Verify the files in the background during a `with` block, and raise if any fails.

    A mismatch is raised instead of the block's own `ReadError`, since it explains the cause better.
    """

    def verify(file: File) -> None:
        with monitor.stage("checksum"):
            files.verify(file)

    pool = ThreadPoolExecutor(worker.threads())
    checks = pool.map(
        verify, dict.fromkeys(each.file for raster in rasters for each in raster.files)
    )
    try:
        yield
    except ReadError:
        list(checks)
        raise
    else:
        list(checks)
    finally:
        pool.shutdown(cancel_futures=True)


def check_unchanged(rasters: Iterable[Raster]) -> None:
    """Raise if a file changed since planning, because a part's key names the planned version."""
    for raster in (each for whole in rasters for each in whole.files):
        if not raster.file.remote and files.stamp(raster.file) != raster.stamp:
            raise ReadError(f"{raster.file} changed during the run. Run it again.")
