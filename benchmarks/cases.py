"""The cases: what chipmill runs, and what it is held against."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import checks
from benchmarks.band import time_band
from benchmarks.measuring import Measure, measure
from benchmarks.tiles import Recipe, make_points, make_tiles

_HERE = Path(__file__).parent
RIVALS = ("with_odc_stac", "with_torchgeo")


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    title: str
    kind: str
    tiles: int
    points: int  # in all
    scale: str = "percentile"
    size: int = 16
    backend: str = "cpu"
    baselines: tuple[str, ...] = ()  # the ratio is taken against the first
    cached: bool = False  # whether to rerun it with another factor


def _scale(points: int, **options: str | int) -> Case:
    flags = "".join(f" --{name} {value}" for name, value in options.items()).strip()
    title = f"`{flags}`" if flags else "Defaults"
    return Case(title=title, kind="geotiff", tiles=4, points=points, **options)


CASES = {
    "band": Case(
        title="One 10 m band, on one thread",
        kind="clear",
        tiles=2,
        points=0,
        baselines=("openjpeg",),
    ),
    "clear": Case(
        title="2 clear JP2 tiles",
        kind="clear",
        tiles=2,
        points=80_000,
        baselines=("decode", "notebook"),
        cached=True,
    ),
    "cloudy": Case(
        title="2 cloudy JP2 tiles",
        kind="cloudy",
        tiles=2,
        points=80_000,
        baselines=("notebook",),
    ),
    "geotiff": Case(
        title="4 deflate GeoTIFF tiles",
        kind="geotiff",
        tiles=4,
        points=160_000,
        baselines=("notebook",),
    ),
    "sparse": Case(
        title="2 JP2 tiles, 200 points each, `--scale raw`",
        kind="clear",
        tiles=2,
        points=400,
        scale="raw",
        baselines=("windows",),
    ),
    "gpu": Case(
        title="2 clear JP2 tiles, `--backend cuda`",
        kind="clear",
        tiles=2,
        points=80_000,
        backend="cuda",
        baselines=("notebook",),
    ),
    "scale-tenth": _scale(171_072),
    "scale-half": _scale(855_358),
    "scale": _scale(1_710_715),
    "huge-tenth": _scale(1_700_000, scale="raw", size=8),
    "huge-half": _scale(8_500_000, scale="raw", size=8),
    "huge": _scale(17_000_000, scale="raw", size=8),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    program: str  # "chipmill", "cached", "cpu", or a baseline's name
    measure: Measure
    points: int
    files: int = 0
    nbytes: int = 0


def run_case(
    case: Case, work: Path, recipe: Recipe, points: int, rivals: Path | None, *, first: bool = True
) -> Iterator[Result]:
    """Run chipmill and then each baseline, and check that they agree.

    After the first round, only the baseline that the ratio is taken against runs again.
    """
    tiles = make_tiles(work, recipe, case.kind, case.tiles)
    if not case.points:
        yield from _run_band(min(tiles.rglob("*B04_10m.jp2")))
        return
    table = make_points(tiles, points)
    out = work / "out"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    read_through([table, *tiles.rglob("*.*")])

    command = [sys.executable, "-m", "chipmill", "run", "--points", table, "--scenes", tiles]
    command += ["--backend", case.backend, "--scale", case.scale, "--size", case.size]
    command += ["--cache", out / "cache"] if case.cached else []
    store = out / "chips.zarr"
    measured = measure([*command, "-o", store])
    sizes = [path.stat().st_size for path in store.rglob("*") if path.is_file()]
    if not case.baselines:
        checks.check_sample(store, tiles, table)
    yield Result(
        program="chipmill", measure=measured, points=points, files=len(sizes), nbytes=sum(sizes)
    )
    if case.cached:
        measured = measure([*command, "--factor", 2, "-o", out / "again.zarr"])
        checks.check_rescaled(out / "again.zarr", store, [1, 2 / 3, 2 / 3, 2 / 3])
        yield Result(program="cached", measure=measured, points=points)
    if case.backend != "cpu":
        measured = measure([*command, "--backend", "cpu", "-o", out / "cpu.zarr"])
        checks.check_equal(store, out / "cpu.zarr")
        yield Result(program="cpu", measure=measured, points=points)

    programs = case.baselines + (RIVALS if rivals and case.baselines else ())
    for name in programs if first else programs[:1]:
        python = rivals if name in RIVALS else sys.executable
        script, result = _HERE / "baselines" / f"{name}.py", out / f"{name}.npz"
        measured = measure([python, script, tiles, table, result, case.scale])
        cut = points if name == "decode" else checks.check_same(store, result)
        yield Result(program=name, measure=measured, points=cut)
    shutil.rmtree(out)


def _run_band(path: Path) -> Iterator[Result]:
    read_through([path])
    for program, seconds in zip(("chipmill", "openjpeg"), time_band(path), strict=True):
        measured = Measure(seconds=seconds, cpu_seconds=seconds, main_bytes=0, child_bytes=0)
        yield Result(program=program, measure=measured, points=0)


def read_through(paths: list[Path]) -> None:
    """Bring the inputs into the page cache, so that the first program does not pay for all."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            while file.read(2**24):
                pass
