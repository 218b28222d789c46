"""How a call travels to a worker, runs there, and how its outcome comes back."""

from __future__ import annotations

import asyncio
import logging
import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle
from distributed import Worker, get_worker
from distributed.core import Status
from distributed.metrics import context_meter

from chipmill.errors import ChipmillError
from chipmill.runtime.worker import Host, hosted_by

_THIS_PROCESS = uuid.uuid4().hex

Line = tuple[str, int, str]  # logger, level, message
_Send = Callable[[Line], None] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Parcel:
    """A pickled call, and what the task needs to know of its run."""

    call: bytes
    threads: int
    key: str
    topic: str  # where progress is reported
    sender: str
    log_level: int


@dataclass(frozen=True, slots=True)
class Outcome:
    """An expected error travels as a value, so that Dask logs no traceback for it."""

    value: Any
    error: ChipmillError | None
    lines: list[Line]


def pack(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    threads: int,
    key: str = "",
    topic: str = "",
) -> Parcel:
    return Parcel(
        call=cloudpickle.dumps((function, args)),
        threads=threads,
        key=key,
        topic=topic,
        sender=_THIS_PROCESS,
        log_level=logging.getLogger("chipmill").getEffectiveLevel(),
    )


def as_task(parcel: Parcel) -> tuple[Callable[[bytes], Outcome], bytes]:
    """Return a function and its argument that run the parcel as a Dask task.

    The scheduler unpickles every task. This one is only bytes to it, so it needs no chipmill.
    """
    return pickle.loads, pickle.dumps(_RunWhenLoaded(parcel))


@dataclass(frozen=True, slots=True)
class _RunWhenLoaded:
    parcel: Parcel

    def __reduce__(self) -> tuple[Any, ...]:
        return _run_task, (self.parcel,)


def _run_task(parcel: Parcel) -> Outcome:
    worker = get_worker()

    def stopped() -> bool:
        # Dask cannot stop a thread, but it marks a task that nobody wants any more, which
        # includes one whose driver was killed.
        task = worker.state.tasks.get(parcel.key)
        closing = worker.status in (Status.closing, Status.closed)
        return closing or task is None or task.state == "cancelled"

    host = Host(
        threads=parcel.threads,
        report=lambda fraction: worker.log_event(parcel.topic, (parcel.key, fraction)),
        stopped=stopped,
    )
    outcome = _open(parcel, host, lambda line: worker.log_event(parcel.topic, (parcel.key, line)))
    for monitor in host.monitors:
        for stage, seconds in dict(monitor.seconds).items():
            context_meter.digest_metric(stage, seconds, "seconds")
    return outcome


async def run_beside_tasks(parcel: Parcel, dask_worker: Worker) -> Outcome:
    """For `Client.run`, which would otherwise hold up the worker's heartbeats."""
    host = Host(threads=parcel.threads)
    return await asyncio.get_running_loop().run_in_executor(None, _open, parcel, host, None)


def _open(parcel: Parcel, host: Host, send: _Send) -> Outcome:
    with _collected_log(parcel, send) as lines, hosted_by(host):
        try:
            function, args = pickle.loads(parcel.call)
            return Outcome(function(*args), None, lines)
        except ChipmillError as error:
            return Outcome(None, error, lines)


class _Collector(logging.Handler):
    def __init__(self, level: int, send: _Send) -> None:
        super().__init__(level)
        self._send = send
        self.lines: list[Line] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append((record.name, record.levelno, record.getMessage()))
        if self._send:
            self._send(self.lines[-1])


@contextmanager
def _collected_log(parcel: Parcel, send: _Send) -> Iterator[list[Line]]:
    """Keep what the call logs, since nobody reads a worker's own log."""
    collector, logger = _Collector(parcel.log_level, send), logging.getLogger("chipmill")
    if parcel.sender != _THIS_PROCESS:
        logger.setLevel(parcel.log_level)
        logger.addHandler(collector)
    try:
        yield collector.lines
    finally:
        logger.removeHandler(collector)


def log_once(line: Line, logged: set[Line]) -> None:
    if line not in logged:
        logged.add(line)
        logging.getLogger(line[0]).log(line[1], "%s", line[2])


def unpack(outcome: Outcome, logged: set[Line]) -> Any:
    """Log the outcome's lines that are not in `logged`, then return its value or raise."""
    for line in outcome.lines:
        log_once(line, logged)
    if outcome.error:
        raise outcome.error
    return outcome.value
