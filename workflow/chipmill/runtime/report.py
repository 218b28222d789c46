"""Dask's performance report."""

from __future__ import annotations

import logging
import time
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
    start = time.time()
    client.get_task_stream(start=0, stop=0)  # starts the record
    yield
    try:
        # `distributed.performance_report` would need this to be the process's default client.
        page = client.sync(
            client.scheduler.performance_report, start=start, last_count=0, code="", mode="inline"
        )
        file.write_text(page, encoding="utf-8")
    except Exception as error:
        log.warning("The performance report was not saved to %s: %s", file, error)
    else:
        log.info("Performance report: %s", file)
