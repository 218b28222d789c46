"""Advisory locks on files that exist anyway, so that taking one creates nothing.

They end with their process. Where the file system has none, nothing is held.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from chipmill.store import layout

log = logging.getLogger(__name__)


@contextmanager
def updating(store: Path) -> Iterator[None]:
    """Wait until nobody else is changing or replacing a store."""
    path = store / "status" / layout.METADATA  # which no update rewrites
    while True:
        with path.open("r+b") as file:
            if _lock(file.fileno(), shared=False, wait=False) is False:
                log.info("Waiting for another command to finish changing %s.", store)
                _lock(file.fileno(), shared=False, wait=True)
            # The store may have been replaced meanwhile, and with it the lock.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield
                return


@contextmanager
def present(job: Path) -> Iterator[None]:
    """Show that a driver is at work on a job."""
    with job.open("r+b") as file:
        _lock(file.fileno(), shared=True, wait=True)
        yield


@contextmanager
def alone(job: Path) -> Iterator[bool]:
    """Tell whether it is certain that no driver is present, and keep it so."""
    with job.open("r+b") as file:
        yield bool(_lock(file.fileno(), shared=False, wait=False))


@contextmanager
def holding(folder: Path) -> Iterator[bool | None]:
    """Take a folder, and tell whether that was possible. None says that there are no locks."""
    if os.name == "nt":
        yield None
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield _lock(descriptor, shared=False, wait=False)
    finally:
        os.close(descriptor)


def _lock(descriptor: int, *, shared: bool, wait: bool) -> bool | None:
    """Return whether it was taken, or None if there are no locks here."""
    with suppress(ImportError, OSError):
        import fcntl

        mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, mode)
            return True
        return False
    return None
