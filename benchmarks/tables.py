"""Results as Markdown."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path

import imagecodecs
import psutil
import rasterio

from benchmarks.cases import CASES, Result

Results = dict[str, dict[str, list[Result]]]  # by case and program, a result for each round

_MOST_BYTES = 10**9
_PROGRAMS = {
    "cached": "chipmill, cached",
    "cpu": "chipmill, `--backend cpu`",
    "decode": "Bare GDAL decode",
    "notebook": "The notebook's method",
    "windows": "rasterio windows",
    "with_odc_stac": "odc-stac",
    "with_torchgeo": "TorchGeo",
}


def report(results: Results) -> str:
    bars = ["Case", "chipmill", "Against", "Its time", "Result", "Bar", "Met"]
    programs = ["Case", "Program", "Points", "Seconds", "CPU seconds", "Largest process"]
    scale = ["Options", "Points", "Seconds", "Driver", "Largest worker", "Store", "Files"]
    tables = [
        _table(bars, list(_bars(results))),
        _table(programs, list(_programs(results))),
        _table(scale, list(_scale(results))),
    ]
    return "\n\n".join([machine(), *filter(None, tables)])


def _bars(results: Results) -> Iterator[list[str]]:
    for name, found in results.items():
        case = CASES[name]
        if case.speedup:
            against = case.baselines[0]
            pair = _median(found["chipmill"]), _median(found[against])
            yield _bar(case.title, _PROGRAMS[against], *pair, case.speedup)
        if case.cached_speedup:
            pair = _median(found["cached"]), _median(found["chipmill"])
            title = "The same with another factor, cached"
            yield _bar(title, "Its first run", *pair, case.cached_speedup)
    peaks = [
        result.measure.peak_bytes
        for name, found in results.items()
        for result in found["chipmill"] + found.get("cached", [])
        if CASES[name].speedup
    ]
    if peaks:
        most, met = _size(max(peaks)), "yes" if max(peaks) <= _MOST_BYTES else "**no**"
        yield ["Largest process in any of these", "", "", "", most, "at most 1 GB", met]


def _bar(title: str, against: str, ours: Result, theirs: Result, bar: float) -> list[str]:
    speedup = theirs.measure.seconds / ours.measure.seconds
    if bar < 1:
        result, goal = f"{1 / speedup:.2f}× its time", f"at most {1 / bar:.2f}×"
    else:
        result, goal = f"{speedup:.2f}× faster", f"{bar:g}×"
    seconds = [f"{each.measure.seconds:.1f} s" for each in (ours, theirs)]
    met = "yes" if speedup >= bar else "**no**"
    return [title, seconds[0], against, seconds[1], result, goal, met]


def _programs(results: Results) -> Iterator[list[str]]:
    for name, found in results.items():
        for number, (program, rounds) in enumerate(found.items() if CASES[name].speedup else ()):
            middle = _median(rounds)
            yield [
                "" if number else CASES[name].title,
                _PROGRAMS.get(program, program),
                "none" if program == "decode" else f"{middle.points:,}",
                _seconds(rounds),
                f"{middle.measure.cpu_seconds:.0f}",
                _size(max(result.measure.peak_bytes for result in rounds)),
            ]


def _scale(results: Results) -> Iterator[list[str]]:
    for name, found in results.items():
        if not CASES[name].speedup:
            rounds = found["chipmill"]
            yield [
                CASES[name].title,
                f"{rounds[0].points:,}",
                _seconds(rounds),
                _size(max(result.measure.main_bytes for result in rounds)),
                _size(max(result.measure.child_bytes for result in rounds)),
                _size(rounds[0].nbytes),
                str(rounds[0].files),
            ]


def _median(rounds: list[Result]) -> Result:
    return sorted(rounds, key=lambda result: result.measure.seconds)[len(rounds) // 2]


def _seconds(rounds: list[Result]) -> str:
    times = [result.measure.seconds for result in rounds]
    spread = f" ({min(times):.1f}–{max(times):.1f})" if len(times) > 1 else ""
    return f"{_median(rounds).measure.seconds:.1f}{spread}"


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB"


def _table(head: Sequence[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; Python {platform.python_version()}, "
        f"rasterio {rasterio.__version__} (GDAL {rasterio.__gdal_version__}), "
        f"imagecodecs {imagecodecs.__version__} ({imagecodecs.jpeg2k_version()})."
    )
