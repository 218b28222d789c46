"""Time chipmill beside the alternatives on whole tiles, check the outputs, and print the tables."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.cases import CASES, run_case
from benchmarks.measuring import as_installed
from benchmarks.tables import Results, report
from benchmarks.tiles import Recipe

_WHOLE_SIDE = 10_980
_WARM_UP_SIDE = 256
_ON_CPUS = [name for name, case in CASES.items() if case.backend == "cpu"]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=_ON_CPUS, help="default: all but gpu")
    add("--work", type=Path, default=Path("out/benchmarks"), help="tiles are kept here; 30 GB")
    add("--scene", type=Path, help="a real scene's folder to mirror; default: a synthetic one")
    add("--cloudy-scl", type=Path, help="a real SCL for the cloudy case; default: a synthetic one")
    add("--rivals", type=Path, metavar="PYTHON", help="a Python with requirements-rivals.txt")
    add("--rounds", type=int, default=1, help="report the median of this many; rivals run once")
    add("--side", type=int, default=_WHOLE_SIDE, help="smaller tiles, with points in proportion")
    options = parser.parse_args()
    if options.side < _WARM_UP_SIDE or options.side % 2 or options.rounds < 1:
        parser.error(f"--side must be even and at least {_WARM_UP_SIDE}, and --rounds at least 1")
    for path in (options.scene, options.cloudy_scl, options.rivals):
        if path and not path.exists():
            parser.error(f"{path} does not exist")
    return options


def main() -> None:
    options = _arguments()
    work = options.work.resolve()
    recipe = Recipe(side=options.side, scene=options.scene, cloudy_scl=options.cloudy_scl)
    as_installed()
    # A first run compiles kernels, which no later run of an installed program does.
    for name in ("geotiff", "sparse", "band"):
        list(run_case(CASES[name], work, replace(recipe, side=_WARM_UP_SIDE), 40, options.rivals))

    results: Results = {name: {} for name in CASES if name in options.cases}
    for number in range(options.rounds):
        for name, found in results.items():
            case = CASES[name]
            points = max(40, round(case.points * (options.side / _WHOLE_SIDE) ** 2))
            for result in run_case(case, work, recipe, points, options.rivals, first=not number):
                found.setdefault(result.program, []).append(result)
                print(f"{name}, {result.program}: {result.measure}", file=sys.stderr)
    print(report(results))


if __name__ == "__main__":
    main()
