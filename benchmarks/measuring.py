"""Timing a command as a whole process, with the peak memory of each process under it."""

from __future__ import annotations

import compileall
import os
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import chipmill


@dataclass(frozen=True, slots=True, kw_only=True)
class Measure:
    seconds: float
    cpu_seconds: float  # of the command and the processes that it waited for
    main_bytes: int  # peak resident memory, mapped files included
    child_bytes: int  # the same, of the largest process that it started

    @property
    def peak_bytes(self) -> int:
        return max(self.main_bytes, self.child_bytes)


def measure(command: Sequence[object]) -> Measure:
    """Run a command to its end. Needs Linux, whose kernel keeps each process's peak."""
    peaks: dict[int, int] = {}
    finished = threading.Event()

    def watch(pid: int) -> None:
        while not finished.wait(0.1):
            _note_peaks(pid, peaks)

    # An installed program has its bytecode cached.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    os.sync()  # or the last command's writes would be this one's to wait for
    with tempfile.TemporaryFile("w+") as output:
        start = perf_counter()
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdout=output, stderr=output, env=environment)
        watcher = threading.Thread(target=watch, args=(process.pid,), daemon=True)
        watcher.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        finished.set()
        watcher.join()
        if process.returncode:
            output.seek(0)
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{output.read()[-4000:]}")
    return Measure(
        seconds=seconds,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        main_bytes=peaks.pop(process.pid, 0),
        child_bytes=max(peaks.values(), default=0),
    )


def _note_peaks(pid: int, peaks: dict[int, int]) -> None:
    with suppress(OSError):  # it may end at any moment
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                # The last reading, since a child shows its parent's until it starts its program.
                peaks[pid] = int(line.split()[1]) * 1024
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                for child in (task / "children").read_text().split():
                    _note_peaks(int(child), peaks)


def as_installed() -> None:
    """Give a checkout the bytecode that an installed package has, whatever the environment says."""
    compileall.compile_dir(Path(chipmill.__file__).parent, quiet=2)
