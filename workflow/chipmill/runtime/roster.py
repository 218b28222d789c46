"""The workers that have passed their checks, kept up to date as they come and go."""

from __future__ import annotations

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from chipmill.errors import InputError, WorkError, bullets
from chipmill.progress import duration
from chipmill.runtime import checks, limits, parcels
from chipmill.runtime.settings import Backend
from chipmill.runtime.supply import Supply

log = logging.getLogger(__name__)

_MOST_DEATHS_IN_CHECKS = 3
_SECONDS_BETWEEN_LINES = 30
_SECONDS_FOR_AN_ANSWER = 120


@dataclass(slots=True, kw_only=True)
class Member:
    name: str
    slots: int  # tasks at once
    profile: checks.Profile | None  # None for our own children
    threads: int = 1  # for each task
    paused_since: float | None = None


class Roster:
    """`members` holds, by address, the only workers that may be given tasks."""

    def __init__(self, supply: Supply, wait: float, backend: Backend | None) -> None:
        self.supply = supply
        self.members: dict[str, Member] = {}
        self.logged: set[parcels.Line] = set()
        self.working = False  # once it is, a fault is no longer one of input
        self._wait, self._backend = wait, backend
        self._deaths_in_checks: Counter[str] = Counter()
        self._paths: dict[str, None] = {}  # in order
        self._replayed: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def refresh(self) -> None:
        """Drop the workers that have gone, and check those that have come."""
        present = self._connected()
        self.supply.tend({str(info["name"]) for info in present.values()})
        before, now = set(self.members), time.monotonic()
        for address, member in list(self.members.items()):
            if address in present and present[address]["status"] == "running":
                member.paused_since = None
                continue
            member.paused_since = member.paused_since or now
            if address not in present or now - member.paused_since > self._wait:
                del self.members[address]
        new = {
            address: info
            for address, info in present.items()
            if address not in self.members and info["status"] == "running"
        }
        if new:
            self._admit(new)
        if set(self.members) != before:
            self._share_cores()
        for function, args in self._replayed:
            if joined := [address for address in new if address in self.members]:
                self._call(joined, function, args)

    def wait_for(self, count: int) -> None:
        """Return once so many workers are members, saying now and then that we wait."""
        start = time.monotonic()
        next_line = start + (_SECONDS_BETWEEN_LINES if self.supply.local else 0)
        while True:
            self.refresh()
            if len(self.members) >= count:
                return
            now, state = time.monotonic(), f"{len(self.members)} of {count} joined"
            if now - start > self._wait:
                raise WorkError(
                    f"Gave up waiting for workers after {duration(self._wait)} ({state}). "
                    f"{self.supply.advice}, or raise `wait` under `cluster`. A rerun resumes."
                )
            if now >= next_line:
                next_line = now + _SECONDS_BETWEEN_LINES
                left = duration(self._wait - (now - start))
                log.info("Waiting for workers: %s; giving up in %s", state, left)
            time.sleep(0.02 if self.supply.local else 0.25)

    def require_paths(self, paths: Iterable[str]) -> None:
        if not self.supply.local:
            new = [path for path in dict.fromkeys(paths) if path not in self._paths]
            self._paths.update(dict.fromkeys(new))
            faults = self._path_faults(self.members, new)
            self._refuse({self.members[at].name: fault for at, fault in faults.items()})

    def require_backend(self, backend: Backend) -> None:
        self._backend = backend
        faults = {
            member.name: checks.backend_fault(member.profile, backend)
            for member in self.members.values()
            if member.profile
        }
        self._refuse(faults)
        self._share_cores()

    def on_each(self, function: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Any]:
        """Call the function on every member, and on each later one before it gets a task."""
        results: dict[str, Any] = {}
        while not results:
            self.wait_for(1)
            results = self._call(list(self.members), function, args)
        self._replayed.append((function, args))
        return results

    def _call(
        self, addresses: list[str], function: Callable[..., Any], args: tuple[Any, ...]
    ) -> dict[str, Any]:
        threads = min(self.members[address].threads for address in addresses)
        answers = self._ask(
            addresses, parcels.run_beside_tasks, parcels.pack(function, args, threads)
        )
        results = {}
        for address in addresses:
            name, answer = self.members[address].name, answers.get(address)
            if isinstance(answer, BaseException):
                raise answer
            if answer is not None:
                results[name] = parcels.unpack(answer, self.logged)
                continue
            del self.members[address]
            self._deaths_in_checks[name] += 1
            if self._deaths_in_checks[name] >= _MOST_DEATHS_IN_CHECKS:
                raise WorkError(f"Worker {name} dies when it is checked. {self.supply.advice}.")
        return results

    def _admit(self, new: Mapping[str, Any]) -> None:
        names = {address: str(info["name"]) for address, info in new.items()}
        profiles: Mapping[str, checks.Profile | None] = dict.fromkeys(new)
        if not self.supply.local:
            profiles = self._examine(names)
        for address, profile in profiles.items():
            slots = new[address]["nthreads"]
            self.members[address] = Member(name=names[address], slots=slots, profile=profile)

    def _examine(self, names: dict[str, str]) -> dict[str, checks.Profile]:
        """Return the profiles of these workers, less any that left meanwhile; or raise."""
        versions = self._ask(names, checks.version)
        faults = {at: checks.version_fault(answer) for at, answer in versions.items()}
        profiles = self._ask([at for at in faults if not faults[at]], checks.describe)
        unseen = self._path_faults(profiles, list(self._paths))
        for at, profile in profiles.items():
            if isinstance(profile, BaseException):
                faults[at] = f"cannot describe itself ({profile}). Restart it"
            else:
                faults[at] = unseen.get(at) or checks.backend_fault(profile, self._backend)
        self._refuse({names[at]: fault for at, fault in faults.items()})
        return profiles

    def _path_faults(self, addresses: Iterable[str], paths: list[str]) -> dict[str, str | None]:
        answers = self._ask(addresses, checks.unseen, paths) if paths else {}
        return {
            at: checks.path_fault(answer if isinstance(answer, list) else paths)
            for at, answer in answers.items()
        }

    def _refuse(self, faults: Mapping[str, str | None]) -> None:
        """Raise if there are faults, naming together the workers that share one."""
        workers = defaultdict(list)
        for name, fault in faults.items():
            if fault:
                workers[fault].append(name)
        problems = [
            f"Worker {first}{f' (and {len(rest):,} more)' if rest else ''} {fault}."
            for fault, (first, *rest) in workers.items()
        ]
        if problems and self.working:
            raise WorkError(f"Stopped, with finished work kept:\n{bullets(problems)}")
        if problems:
            raise InputError(*problems)

    def _share_cores(self) -> None:
        """Split each host's cores among the tasks that its workers run at once."""
        pools: dict[tuple[Any, ...], list[Member]] = defaultdict(list)
        for member in self.members.values():
            if self._backend == "cuda":
                member.slots = 1
            if profile := member.profile:
                member.threads = profile.allowance
                pools[len(profile.affinity), profile.host, profile.affinity].append(member)
                pools[profile.allowance, profile.host, profile.holder].append(member)
            else:
                member.threads = self.supply.threads(member.name) or 1
        for (cores, *_), members in pools.items():
            for place, member in enumerate(members):
                own = limits.share(cores, len(members), place)
                member.threads = min(member.threads, max(1, own // member.slots))

    def _connected(self) -> dict[str, Any]:
        client = self.supply.client
        try:
            if client.status != "running":
                raise OSError("the connection closed")
            identity = client.sync(
                client.scheduler.identity, n_workers=-1, callback_timeout=_SECONDS_FOR_AN_ANSWER
            )
        except (OSError, RuntimeError, AttributeError) as error:
            raise scheduler_lost(error) from error
        return identity["workers"]

    def _ask(
        self, addresses: Iterable[str], function: Callable[..., Any], *args: Any
    ) -> dict[str, Any]:
        """Return each worker's result or exception. One that cannot be reached is left out."""
        if not (addresses := list(addresses)):
            return {}
        try:
            answers = self.supply.client.run(function, *args, workers=addresses, on_error="return")
        except OSError as error:
            raise scheduler_lost(error) from error
        return {at: answer for at, answer in answers.items() if not isinstance(answer, OSError)}


def scheduler_lost(error: BaseException) -> WorkError:
    return WorkError(
        f"Lost the Dask scheduler ({str(error) or type(error).__name__}). Finished work is kept, "
        "and a rerun resumes."
    )
