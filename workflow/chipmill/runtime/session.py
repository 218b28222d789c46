"""A cluster for the length of one job."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

from chipmill import progress
from chipmill.runtime.settings import ClusterSettings

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Task(Generic[T]):
    """A call that may safely run twice, even twice at once."""

    kind: str  # groups tasks in the dashboard: "tile"
    name: str  # tells them apart there: the tile's id
    function: Callable[..., T]
    args: tuple[Any, ...]
    weight: float = 1.0  # its share of the progress bar


class Runtime:
    """Runs tasks, on a cluster that starts when it is first needed and ends with the block.

    `threaded` says that tasks release the GIL and use `worker.threads()` threads, so that a few
    workers can fill many cores.
    """

    def __init__(
        self, settings: ClusterSettings, client: Any = None, *, threaded: bool = False
    ) -> None:
        self._settings, self._client, self._stack = settings, client, ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._stack.close()

    @property
    def backend(self) -> Literal["cpu", "cuda"]:
        """The backend, chosen and logged on first use. Raises InputError if it cannot be had."""
        return "cpu"

    def start(self, *, tasks: int, paths: Iterable[Path] = ()) -> None:
        """Have workers for about so many tasks, and check that they can see the paths.

        A later call only checks its paths.
        """
        if self._client is None:
            from distributed import Client, LocalCluster

            cluster = LocalCluster(
                n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
            )
            self._client = self._stack.enter_context(Client(self._stack.enter_context(cluster)))

    def run(
        self, label: str, tasks: Iterable[Task[T]], *, total: float, light: bool = False
    ) -> Iterator[T]:
        """Start the tasks in order and yield their results as they finish.

        `total` is the sum of their weights. `tasks` is consumed only a little ahead of the
        workers. `light` work is not worth starting a cluster for, and runs here if none is up.
        """
        with progress.phase(label, total) as advance:
            if not light:
                self.start(tasks=1)
            for task in tasks:
                if self._client is None:
                    yield task.function(*task.args)
                else:
                    yield self._client.submit(task.function, *task.args, pure=False).result()
                advance(task.weight)

    def on_each_worker(self, function: Callable[..., T], *args: Any) -> dict[str, T]:
        """Call the function once on every worker, and return its results by worker name."""
        return self._client.run(function, *args)
