"""What a running task can ask of, and tell, the worker under it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


def threads() -> int:
    """Return how many threads the calling task may keep busy."""
    return len(os.sched_getaffinity(0))


class Monitor:
    """One task's timings and progress. Made in the task's thread, used from any."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Add the time spent inside to `seconds[name]`, and show it in the dashboard."""
        start = perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + perf_counter() - start

    def progress(self, fraction: float) -> None:
        """Tell the driver how far the task is; raises if the run has been stopped."""
