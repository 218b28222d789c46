"""The source of cubes. Each of a cube's times is a product, and each variable one of its assets."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from chipmill.errors import ChipmillError, InputError, ReadError
from chipmill.io.cubes.choice import is_netcdf
from chipmill.model.calendar import DAY, When
from chipmill.model.layer import Layer
from chipmill.model.scene import File
from chipmill.model.steps import Steps, day_number
from chipmill.progress import tracked
from chipmill.sources import names
from chipmill.sources.cubes import eopf
from chipmill.sources.cubes.axes import listed
from chipmill.sources.cubes.spans import dates_of
from chipmill.sources.cubes.variables import CubeBand, Stack, Variables, described
from chipmill.sources.headers import described_layer
from chipmill.sources.layouts import described as described_by_name
from chipmill.sources.layouts import with_sensor
from chipmill.sources.product import Asset, Product
from chipmill.sources.sensors import NO_SENSOR, SENTINEL_2, sensor_in
from chipmill.sources.source import Query

_MOST_TIMES = 100_000
_STORE_ATTRIBUTES = {
    "chipmill",
    "format_version",
}  # in the root of a store of chips, or of its copy
_ORIGINS = "platform", "constellation", "mission", "sensor"
_NO_GRID = (
    "no variable lies on a grid of longitude and latitude, or of x and y. Resample it onto one, "
    "for example with `gdalwarp` or `cdo remapbil`."
)


@dataclass(frozen=True, slots=True)
class Cubes:
    """NetCDF files and Zarr groups. Those that the user has not `named` may hold no scenes."""

    files: Sequence[File]
    named: bool = True

    def products(self, query: Query) -> list[Product]:
        files = [replace(x, access=query.access) if x.remote else x for x in self.files]
        if not query.rules.by_sensor:
            return _layer_products(files, query) if files else []
        products = []
        for file in files:
            try:
                products += _scenes(file, query)
            except ChipmillError as error:
                if self.named:
                    raise
                query.report(f"Passed over {error}")
        return products


def _scenes(file: File, query: Query) -> list[Product]:
    if eopf.is_named_as_product(file):
        return [eopf.product_at(file)]
    with described(file, query.layer) as variables:
        cube, stem = variables.cube, PurePosixPath(str(file)).stem
        if (stated := cube.attributes("")).keys() & _STORE_ATTRIBUTES and not is_netcdf(file):
            return []
        if eopf.holds_product(cube):
            return [eopf.product_at(file, stated)]
        bands = variables.bands(_paths(variables))
        named = [x for x in bands if _layer_of(x)]
        if not any(names.is_band(_layer_of(x)) for x in named):
            raise InputError(
                f"none of its variables ({listed([x.name for x in bands])}) is named as a band, "
                "such as B04 or red. Cut it with --layer NAME=PATH:VARIABLE."
                if bands
                else _NO_GRID
            )
        stacks, others = [(_layer_of(x), variables.stack(x)) for x in named], []
        for band in (x for x in bands if not names.is_band(_layer_of(x))):
            # Any of these may be a cloud mask, but none of them has to be readable.
            with suppress(InputError):
                others.append((band.name.rpartition("/")[2], variables.stack(band)))
    maker = ["openEO_"] if "openeo" in str(stated.get("institution")).lower() else []
    clues = [str(stated[key]) for key in _ORIGINS if key in stated]
    clue = "\n".join([PurePosixPath(str(file)).name, *maker, *clues, *(x.name for x in bands)])
    whole, sensor = described_by_name(stem, stem), sensor_in(clue) or SENTINEL_2
    if not sensor.is_read:
        return [replace(whole, source=str(file), sensor=sensor)]
    masks, products = _by_time(others), []
    for (when, repeat), assets in _by_time(stacks).items():
        name = f"{stem}_{when.acquired:%Y%m%dT%H%M%S}" if when.acquired else stem
        name += f"_{repeat + 1}" if repeat else ""
        product = replace(
            with_sensor(whole, sensor, assets),
            id=name,
            key=name,
            source=str(file),
            acquired=when.acquired or whole.acquired,
            span=when.span,
            date_is_stated=when.acquired is not None,
            others=tuple(masks.get((when, repeat), ())),
        )
        if any(names.is_band(x.band) for x in assets):
            products.append(product)
    return products


def _layer_of(band: CubeBand) -> str:
    """Return the sensor's band or mask that a variable is named as, or ""."""
    name = band.name.rpartition("/")[2]
    return (described_layer(name) or "") if names.layer_name(name).sure else ""


def _by_time(stacks: Sequence[tuple[str, Stack]]) -> dict[tuple[When, int], list[Asset]]:
    """Group named bands by time. A cube may hold one time twice, as of two tiles of one pass."""
    assets = defaultdict(list)
    for name, stack in stacks:
        _require_few_times(stack.first.file, stack.times)
        repeats: Counter[When] = Counter()
        dates = dates_of(stack.times.values())
        for position, entry in stack.times.items():
            when, reach = dates[entry]
            raster = stack.at(position, reach)
            assets[when, repeats[when]].append(Asset(band=name, file=raster.file, raster=raster))
            repeats[when] += 1
    return assets


def _paths(variables: Variables) -> list[str]:
    if not (paths := variables.cube.paths()) and variables.cube.file.remote:
        raise InputError(
            "it has no consolidated metadata, so its variables cannot be listed. Name one with "
            "--layer NAME=URL:VARIABLE, or run `zarr.consolidate_metadata` on the cube."
        )
    return paths


def _layer_products(files: Sequence[File], query: Query) -> list[Product]:
    stacks, source = _layer_stacks(files, query.layer), files[0]
    dates = {}
    for name in dict.fromkeys(stack.name for stack in stacks):
        own = [stack for stack in stacks if stack.name == name]
        _require_one_level(own)
        try:
            dates[name] = dates_of({x for y in own for x in y.times.values()}, query.layer)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
    kept = _near_range({when for x in dates.values() for when, _ in x.values()}, query.steps)
    _require_few_times(source, kept)
    products = []
    for stack in stacks:
        for position, entry in stack.times.items():
            when, reach = dates[stack.name][entry]
            if when in kept:
                raster = stack.at(position, reach)
                product = Product(id=str(raster.file), source=str(raster.file), sensor=NO_SENSOR)
                assets = (Asset(band=stack.name, file=raster.file, raster=raster),)
                products.append(
                    replace(product, acquired=when.acquired, span=when.span, assets=assets)
                )
    return products


def _require_one_level(stacks: Sequence[Stack]) -> None:
    files = {stack.level: stack.first.file for stack in stacks if stack.level}
    if len(files) > 1:
        (level, file), (other_level, other), *_ = files.items()
        raise InputError(
            f"{file} is at {level} and {other} at {other_level}, so they are not one series. "
            "Narrow the source with a glob, and give each level a layer of its own."
        )


def _layer_stacks(files: Sequence[File], layer: Layer) -> list[Stack]:
    """Describe the variables that a layer names, in whichever files hold them."""

    def opened(file: File) -> tuple[list[CubeBand], list[Stack]]:
        with described(file, layer) as variables:
            paths = variables.cube.paths() or [*layer.read_bands] or _paths(variables)
            bands = variables.bands(paths)
            chosen = [x for word in layer.read_bands for x in _bands_named(word, bands, file)]
            sole = bands if len(bands) == 1 else []
            return bands, list(map(variables.stack, chosen if layer.bands else sole))

    try:
        results = tracked("Opening", "cube", map(opened, files), len(files))
    except ReadError as error:
        raise InputError(str(error)) from None
    stacks = [stack for _, of_file in results for stack in of_file]
    present = dict.fromkeys(band.name for bands, _ in results for band in bands)
    axes = dict.fromkeys(axis for bands, _ in results for x in bands for axis in x.variable.axes)
    missing = [x for x in layer.read_bands if all(stack.name != x for stack in stacks)]
    choose = f"Choose with --layer {layer.name}=PATH:VARIABLE, from: {listed([*present])}."
    if not present and not (missing and files[0].remote):
        raise InputError(f"{files[0]}: {_NO_GRID}")
    if missing:
        remedy = choose if present else "Check its name."
        raise InputError(f"{files[0]}: there is no variable {', '.join(missing)}. {remedy}")
    if not layer.bands and len(present) > 1:
        raise InputError(f"{files[0]}: there are several variables. {choose}")
    if unknown := [name for name in layer.select or () if name not in axes]:
        raise InputError(
            f"{files[0]}: there is no axis {unknown[0]} to select from, only {listed([*axes])}."
        )
    return stacks


def _bands_named(word: str, bands: Sequence[CubeBand], file: File) -> list[CubeBand]:
    """Find a band by its name, or else by the end of its name, and give it the user's word.

    As for any raster, the only band of a file also goes by 1, or by a word of the file's name.
    """
    ending = re.compile(rf"(?i)(^|[/-]){re.escape(word)}$")
    found = [x for x in bands if x.name == word] or [x for x in bands if ending.search(x.name)]
    if len(found) > 1:
        raise InputError(f"{word} could be any of {listed([x.name for x in found])}. Name one.")
    file_words = {"1", *names.words_in(PurePosixPath(str(file)).stem)}
    if not found and len(bands) == 1 and set(names.words_in(word) or [""]) <= file_words:
        found = list(bands)
    return [replace(x, name=word) for x in found]


def _near_range(times: Collection[When], steps: Steps) -> set[When]:
    """Keep the times in the run's range, the nearest two on each side, and the first and last."""
    dated = sorted((x for x in times if x.acquired), key=_seconds)
    if steps.by_row:
        return set(times)
    # A solar day lies within a day of the day in UTC.
    start, stop = (steps.range[0] - 1) * DAY, (steps.range[1] + 1) * DAY
    first, last = (bisect_left(dated, moment, key=_seconds) for moment in (start, stop))
    reaching = (x for x in dated[:first] if x.span and day_number(x.span[1]) * DAY >= start)
    others = *reaching, *(x for x in times if not x.acquired)
    return {*dated[max(0, first - 2) : last + 2], *dated[:1], *dated[-1:], *others}


def _seconds(when: When) -> int:
    return int(when.acquired.timestamp()) if when.acquired else 0


def _require_few_times(file: File, times: Collection[object]) -> None:
    if len(times) > _MOST_TIMES:
        raise InputError(
            f"{file}: the run could use {len(times):,} of its times, and the limit is "
            f"{_MOST_TIMES:,}. Give a layer shorter --dates, or save a part of the cube."
        )
