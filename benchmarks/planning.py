"""Time planning against the least that it could cost: one read and one projection of the table."""

from __future__ import annotations

import argparse
import itertools
import statistics
import tempfile
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow as pa
import rasterio
from pyarrow import csv
from pyproj import Transformer

from benchmarks.tables import machine
from chipmill.config.model import Config
from chipmill.config.recipes import recipe_of
from chipmill.pipeline.plan import candidates, locate
from chipmill.pipeline.plan.planning import make_plan
from chipmill.samples.points import read_points
from chipmill.sources import find_products

_SIDE = 10_980
_BANDS = {"B02": 10, "B03": 10, "B04": 10, "B08": 10, "SCL": 20}


def _places(count: int) -> list[tuple[int, int, int]]:
    """Zones and corners of tiles that overlap as ESA's do, in zones side by side."""
    rows = range(53, 53 + min(12, count // 15))
    places = itertools.product(range(30, 60), range(3, 8), rows)
    return [(z, x * 100_000 - 50_000, y * 100_000) for z, x, y in itertools.islice(places, count)]


def _write_points(path: Path, count: int, places: list[tuple[int, int, int]]) -> None:
    """Postcodes in shuffled order, in towns of many sizes all over the tiles."""
    random = np.random.default_rng(0)
    towns = np.concatenate(
        [
            np.column_stack(
                Transformer.from_crs(32600 + zone, 4326, always_xy=True).transform(
                    west + random.uniform(1e4, 1e5, 10), north - random.uniform(1e4, 1e5, 10)
                )
            )
            for zone, west, north in places
        ]
    )
    sizes = random.lognormal(0, 1.5, len(towns))
    centres = random.choice(towns, count, p=sizes / sizes.sum())
    lon, lat = (centres + random.normal(0, 0.02, (count, 2))).round(6).T
    codes = np.char.add("AB", np.arange(count).astype(str))
    table = pa.table({"PCDS": codes, "SEQ": np.arange(count), "lon": lon, "lat": lat})
    csv.write_csv(table, path, csv.WriteOptions(quoting_style="none"))


def _write_scenes(folder: Path, count: int, places: list[tuple[int, int, int]]) -> None:
    """Whole-size files that hold no pixels, since planning reads only their headers."""
    for number in range(count):
        visit, place = divmod(number, len(places))
        zone, west, north = places[place]
        day = datetime(2019, 6, 1, tzinfo=UTC) + timedelta(days=5 * visit)
        stem = f"T{zone}U{chr(65 + place // 26)}{chr(65 + place % 26)}_{day:%Y%m%dT%H%M%S}"
        (folder / stem).mkdir(parents=True)
        for band, metres in _BANDS.items():
            side = _SIDE * 10 // metres
            rasterio.open(
                folder / stem / f"{stem}_{band}_{metres}m.tif",
                "w",
                driver="GTiff",
                width=side,
                height=side,
                count=1,
                dtype="uint8" if band == "SCL" else "uint16",
                crs=f"EPSG:326{zone}",
                transform=rasterio.Affine(metres, 0, west, 0, -metres, north),
                tiled=True,
                blockxsize=1024,
                blockysize=1024,
                sparse_ok=True,
            ).close()


def _floor(points: Path) -> None:
    table = csv.read_csv(points)
    convert = Transformer.from_crs("EPSG:4326", "EPSG:32630", always_xy=True)
    convert.transform(table["lon"].to_numpy(), table["lat"].to_numpy())


def _round(table: Path, scenes: Path) -> tuple[float, float, float]:
    """Return the seconds of the floor, of planning, and of finding and opening the scenes."""
    locate.transformer.cache_clear()
    # Without these, every empty scene would be searched for pixels that show its offset.
    config, marks = Config(offset=0, quantification=10_000), [perf_counter()]
    _floor(table)
    marks.append(perf_counter())
    points = read_points(table)
    index = candidates.free_points(points)
    marks.append(perf_counter())
    found = candidates.open_candidates(
        points, index, find_products([str(scenes)]), config.bands, partial(recipe_of, config)
    )
    marks.append(perf_counter())
    plan = make_plan(points, index, found)
    marks.append(perf_counter())
    if len(plan.lead.scenes) != len(found.scenes) or np.mean(plan.lead.candidates > 0) < 0.99:
        raise SystemExit("The plan leaves out scenes or points.")
    floor, reading, headers, locating = np.diff(marks)
    return floor, reading + locating, headers


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning", description=__doc__)
    parser.add_argument("--points", type=int, default=1_710_715)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{machine()}\n")
    print("| 500 scenes | Read and project | Plan | Ratio | Opening 2,500 headers |")
    print("| --- | --- | --- | --- | --- |")
    for title, tiles in (("50 tiles on 10 dates", 50), ("500 tiles", 500)):
        with tempfile.TemporaryDirectory() as name:
            table, scenes = Path(name) / "points.csv", Path(name) / "scenes"
            _write_points(table, options.points, _places(tiles))
            _write_scenes(scenes, 500, _places(tiles))
            rounds = [_round(table, scenes) for _ in range(options.rounds + 1)][1:]
        floor, plan, headers = map(statistics.median, zip(*rounds, strict=True))
        cells = f"{floor:.2f} s | {plan:.2f} s | {plan / floor:.1f}× | {headers:.2f} s"
        print(f"| {title} | {cells} |")


if __name__ == "__main__":
    main()
