"""The common face of the places that workers come from."""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Supply:
    """Workers behind a client. As it stands, a cluster that somebody else looks after."""

    local = False  # the workers are our own children, so they have our package and our files
    advice = "Start workers for that scheduler"

    def __init__(self, client: Any, wanted: int) -> None:
        self.client = client
        self.wanted = wanted  # work starts when so many workers have joined

    def tend(self, names: Collection[str]) -> None:
        """Replace workers that have ended, given the names of those connected now."""

    def threads(self, name: str) -> int | None:
        """Return that worker's share of the cores, if it was settled when the worker started."""
        return None

    def in_background(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.client.loop.asyncio_loop)
