"""Dask's performance report."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from chipmill.errors import InputError

log = logging.getLogger(__name__)


def check_destination(file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{file}: its folder cannot be made ({error.strerror}). Change `performance_report`."
        ) from error
    if file.is_dir():
        raise InputError(f"{file} is a folder. Give `performance_report` the name of an HTML file.")


@contextmanager
def performance_report(client: Any, file: Path) -> Iterator[None]:
    """Save a report of the block if it succeeds. Failing to save it does not fail the run."""
    from distributed import performance_report as recording

    report = recording(filename=file, mode="inline")
    with client.as_current():
        report.__enter__()
    yield
    try:
        with client.as_current():
            report.__exit__(None, None, None)
    except Exception as error:
        log.warning("The performance report was not saved to %s: %s", file, error)
    else:
        log.info("Performance report: %s", file)
