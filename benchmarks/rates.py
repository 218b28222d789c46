"""Timing sources of batches, each in a fresh process, so that no framework's threads linger."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

# Each call is one epoch, of pairs of images and their row numbers.
Epochs = Callable[[], Iterable[tuple[Any, Any]]]
Source = Callable[[Path], Epochs]
Check = Callable[[Path, Epochs], None]

_LEAST_SECONDS = 2


def rates(sources: dict[str, Source], check: Check, folder: Path, rounds: int) -> dict[str, float]:
    """Return each source's median samples a second. They take turns in every round."""
    found: dict[str, list[float]] = {name: [] for name in sources}
    for _ in range(rounds):
        for name, source in sources.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                found[name].append(pool.submit(_rate, source, check, folder).result())
    return {name: statistics.median(values) for name, values in found.items()}


def _rate(source: Source, check: Check, folder: Path) -> float:
    epochs = source(folder)
    check(folder, epochs)  # which also warms the page cache, and any compiler
    samples, start = 0, perf_counter()
    while (seconds := perf_counter() - start) < _LEAST_SECONDS:
        samples += sum(len(rows) for _, rows in epochs())
    return samples / seconds
