"""Hands tasks to workers in order, and sees them through the loss of a worker.

Each task goes to a free worker that has passed its checks. Left to itself, Dask would also use
one that has just joined, queue a long task behind another, and blame both if the worker died.
"""

from __future__ import annotations

import logging
import queue
import time
import uuid
import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Future, KilledWorker

from chipmill.errors import WorkError
from chipmill.progress import Advance
from chipmill.runtime import parcels
from chipmill.runtime.roster import Roster, scheduler_lost
from chipmill.runtime.worker import Task

log = logging.getLogger(__name__)

_MOST_DEATHS = 4
_SECONDS_BETWEEN_LOOKS = 0.5


@dataclass(slots=True)
class _Entry:
    task: Task[Any]
    deaths: int = 0
    fraction: float = 0.0  # as much of it as the progress bar shows


@dataclass(frozen=True, slots=True)
class _Flight:
    entry: _Entry
    address: str
    future: Future[parcels.Outcome]
    outcome: futures.Future[parcels.Outcome]


class Dispatcher:
    """One pass over some tasks. `close` stops those that are still running."""

    def __init__(self, roster: Roster, tasks: Iterable[Task[Any]], advance: Advance) -> None:
        self._roster, self._client = roster, roster.supply.client
        self._tasks, self._advance = iter(tasks), advance
        self._ready: deque[_Entry] = deque()
        self._flights: dict[str, _Flight] = {}
        self._reports: queue.SimpleQueue[tuple[float, tuple[str, Any]]] = queue.SimpleQueue()
        self._topic = f"chipmill-{uuid.uuid4().hex}"
        self._subscribed = False
        self._next_look = 0.0

    def results(self) -> Iterator[Any]:
        # A client keeps the handler for good, so it holds the queue and not all of this.
        self._client.subscribe_topic(self._topic, self._reports.put)
        self._subscribed = True
        while self._flights or self._has_more():
            if time.monotonic() >= self._next_look:
                self._look()
            self._fill()
            outcomes = [flight.outcome for flight in self._flights.values()]
            if not outcomes:
                time.sleep(_SECONDS_BETWEEN_LOOKS)  # every worker is paused
            futures.wait(outcomes, _SECONDS_BETWEEN_LOOKS / 2, futures.FIRST_COMPLETED)
            self._show_reports()
            for key in [key for key, flight in self._flights.items() if flight.outcome.done()]:
                yield from self._land(key)

    def close(self) -> None:
        for key in list(self._flights):
            self._release(key)
        if self._subscribed and self._client.status == "running":
            self._subscribed = False
            with suppress(OSError, ValueError):
                self._client.unsubscribe_topic(self._topic)

    def _has_more(self) -> bool:
        if not self._ready and (task := next(self._tasks, None)):
            self._ready.append(_Entry(task))
        return bool(self._ready)

    def _look(self) -> None:
        self._roster.refresh()
        for key, flight in list(self._flights.items()):
            if flight.address not in self._roster.members and not flight.outcome.done():
                self._retry(self._release(key))
        if not self._roster.members and self._has_more():
            self._roster.wait_for(1)
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def _fill(self) -> None:
        """Give each free slot a task, least busy workers first, and prepare one more."""
        busy = Counter(flight.address for flight in self._flights.values())
        free = sorted(
            (slot, -member.threads, address)
            for address, member in self._roster.members.items()
            if member.paused_since is None
            for slot in range(busy[address], member.slots)
        )
        for _, _, address in free:
            if self._has_more():
                self._launch(self._ready.popleft(), address)
        self._has_more()

    def _launch(self, entry: _Entry, address: str) -> None:
        task, client = entry.task, self._client
        key = _key(task)
        threads = self._roster.members[address].threads
        call = parcels.as_task(parcels.pack(task.function, task.args, threads, key, self._topic))
        if client.status != "running":
            raise scheduler_lost(OSError("the connection closed"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            future = client.submit(*call, key=key, workers=[address], retries=0)

        # Fetched in the background, since a worker can die between finishing and handing over.
        async def fetch() -> parcels.Outcome:
            return await client.gather(future, direct=False, asynchronous=True)

        outcome = self._roster.supply.in_background(fetch())
        self._flights[key] = _Flight(entry, address, future, outcome)
        self._roster.working = True

    def _land(self, key: str) -> Iterator[Any]:
        flight = self._flights[key]
        entry = self._release(key)
        try:
            outcome = flight.outcome.result()
        except KilledWorker:
            self._next_look = 0.0
            self._retry(entry)
            return
        except futures.CancelledError as error:
            raise scheduler_lost(error) from error
        value = parcels.unpack(outcome, self._roster.logged)
        self._show(entry, 1.0)
        self._fill()  # first, so that the worker is busy while the caller handles the value
        yield value

    def _release(self, key: str) -> _Entry:
        flight = self._flights.pop(key)
        flight.future.release()  # which also ends the fetch
        return flight.entry

    def _retry(self, entry: _Entry) -> None:
        entry.deaths += 1
        name = f"{entry.task.kind} {entry.task.name}"
        if entry.deaths >= _MOST_DEATHS:
            raise WorkError(
                f"{entry.deaths} workers died while running {name}. It may need more memory or "
                "time than they have, or one of its files may crash the decoder. Finished work "
                "is kept, and a rerun resumes."
            )
        log.warning("The worker running %s has gone; it will run again.", name)
        self._ready.appendleft(entry)

    def _show_reports(self) -> None:
        while not self._reports.empty():
            _, (key, report) = self._reports.get()
            if not isinstance(report, float):
                parcels.log_once(tuple(report), self._roster.logged)
            elif flight := self._flights.get(key):
                self._show(flight.entry, report)

    def _show(self, entry: _Entry, fraction: float) -> None:
        if fraction > entry.fraction:
            self._advance((fraction - entry.fraction) * entry.task.weight)
            entry.fraction = fraction


def _key(task: Task[Any]) -> str:
    # Dask groups keys by their leading words of letters, which such a name would extend.
    joint = "-_" if task.name.partition("-")[0].isalpha() else "-"
    return f"{task.kind}{joint}{task.name}-{uuid.uuid4().hex[:12]}"
