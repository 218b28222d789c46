"""The main job, as one call."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from chipmill.config.loading import load_config
from chipmill.config.model import Config
from chipmill.errors import InputError
from chipmill.model.scene import File
from chipmill.runtime.session import Runtime

if TYPE_CHECKING:
    import pandas as pd

    from chipmill.chips.plan.layers import Source
    from chipmill.chips.plan.planning import Plan
    from chipmill.chips.run import Options
    from chipmill.model.recipe import Recipe
    from chipmill.store.reading import Store

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike] | None
Table: TypeAlias = "PathLike | pd.DataFrame | None"

_OF_TABLES = {"x", "y", "crs", "tile_column", "sheet", "date_column", "date_format"}
_WORKERS_NEED = (
    "chipmill.chips.cut.layers",
    "chipmill.chips.cut.scoring",
    "chipmill.chips.merge.shards",
    "chipmill.rasters.jp2.decoder",
    "chipmill.compiling:warm_up",
)
_WARPING_NEEDS = ("rasterio", "pyproj")


@overload
def extract(
    points: Table = None,
    scenes: Paths = None,
    out: PathLike | None = None,
    *,
    part: None = None,
    **settings: Any,
) -> Store: ...


@overload
def extract(
    points: Table = None,
    scenes: Paths = None,
    out: PathLike | None = None,
    *,
    part: str | tuple[int, int],
    **settings: Any,
) -> Store | None: ...


def extract(
    points: Table = None,
    scenes: Paths = None,
    out: PathLike | None = None,
    *,
    config: PathLike | None = None,
    client: Any = None,
    **settings: Any,
) -> Store | None:
    """Cut a chip around each point, and return the store whose row SEQ is that point's chip.

    `points` is a table's path, a DataFrame or a GeoDataFrame. `scenes` may be None if the table
    has a tile column. `settings` are the config's keys, such as `size=16` or `bands=["B04"]`, and
    override the YAML file `config`. `client` is a Dask client to run on; by default a local
    cluster lasts for the call.

    Calling it again resumes. With `part="I/N"` it cuts that share of the tiles and returns None.
    Bad input raises `InputError` before any work; a failure raises `WorkError`.
    """
    job = _Job.of(points, config, {"scenes": scenes, "out": out, **settings})
    with Runtime(job.config.cluster, client, threaded=True) as runtime:
        if not job.problems and not job.config.cache:
            runtime.prepare(*_WORKERS_NEED, *_WARPING_NEEDS * bool(job.config.layers))
        from chipmill.chips import run
        from chipmill.chips.journal import Journal

        with Journal() as journal:
            with journal.phase("plan"):
                plan = job.plan(runtime if client is None else None)
            return run.run(plan, job.options, runtime, journal)


def dry_run(config: PathLike | None, settings: Mapping[str, Any]) -> tuple[Plan, Options]:
    """Plan a run and make its checks, without decoding or writing anything."""
    from chipmill.chips import run

    job = _Job.of(None, config, settings)
    with Runtime(job.config.cluster, threaded=True) as runtime:
        plan = job.plan(runtime)
    run.open_build(plan, job.options)
    return plan, job.options


@dataclass(frozen=True, slots=True)
class _Job:
    config: Config
    table: Any  # a path or a DataFrame
    problems: tuple[str, ...]

    @classmethod
    def of(cls, points: Any, path: PathLike | None, settings: Mapping[str, Any]) -> _Job:
        if isinstance(points, str | os.PathLike):
            points, settings = None, {**settings, "points": points}
        loaded = load_config(path, settings)
        config, problems = loaded.config, loaded.problems
        table = config.points if points is None else points
        if table is None and config.area is None:
            problems += ("Say which table of points to read, with --points, or give an --area.",)
        elif points is not None and config.area is not None:
            problems += ("--area stands in for --points: give one of them.",)
        if config.out is None:
            problems += ("Say where to write the store, with -o OUT.zarr.",)
        elif "://" in str(settings.get("out")):
            problems += ("A store is memory-mapped, so the output must be a path, not a URL.",)
        if loaded.empty and problems:
            problems = (loaded.empty, *problems)
        elif loaded.empty:
            log.warning("%s", loaded.empty)
        return cls(config, table, problems)

    @property
    def options(self) -> Options:
        from chipmill.chips.run import Options

        config = self.config
        return Options(
            out=Path(config.out or ""),
            cache=config.cache and config.cache.resolve(),
            decoder=config.decoder,
            overwrite=config.overwrite,
            skip_unreadable=config.skip_unreadable,
            part=config.part,
        )

    def plan(self, runtime: Runtime | None) -> Plan:
        """Go as far as each fault allows, so that all are reported together."""
        from chipmill.catalogs import find_products
        from chipmill.chips.plan import offers
        from chipmill.chips.plan.layers import name_problems
        from chipmill.chips.plan.planning import make_plan
        from chipmill.samples.points import read_points

        config, problems = self.config, list(self.problems)
        points = products = area = None
        gpu = False
        with _collected(problems):
            cluster = config.cluster
            if runtime is not None and not cluster.scheduler and not cluster.jobqueue:
                gpu = runtime.backend == "cuda"
        with _collected(problems):
            if config.area is not None:
                from chipmill.samples.areas import Area

                area = Area.read(config.area, config.sheet, config.crs)
                points = area.probes()
            elif self.table is not None:
                points = read_points(self.table, gpu=gpu, **config.model_dump(include=_OF_TABLES))
                problems += points.problems
        with _collected(problems):
            products = find_products(config.scenes) if config.scenes else []
        problems += name_problems(list(config.layers), points)
        sources = self._sources(problems)
        if points is not None and products is not None and points.has_positions:
            problems += config.idle_settings(has_scenes=bool(products) or points.tile is not None)
            with _collected(problems):
                index = offers.free_points(points)
                found = offers.open_offers(points, index, products, config.bands, self._recipe)
                if found.recipe.layer.bands or len(sources) == len(config.layers):
                    plan = make_plan(
                        *(points, index, found, sources, area),
                        skip_unreadable=config.skip_unreadable,
                        allow_mixed_pixel_sizes=config.allow_mixed_pixel_sizes,
                    )
                    if not problems:
                        return plan
                    problems += [fault for scene in plan.scenes for fault in scene.unreadable]
        raise InputError(*problems)

    def _recipe(self, bands: tuple[str, ...]) -> Recipe:
        from chipmill.samples.positions import parse_crs, spell

        recipe = self.config.recipe(bands)
        if recipe.chip_crs is None:
            return recipe
        if not (crs := parse_crs(recipe.chip_crs, "--chip-crs")).is_projected:
            raise InputError(
                f"--chip-crs: {crs.name} is in degrees, which make no square metres. Give a "
                "projected CRS, or leave it out for each sample's UTM zone."
            )
        return replace(recipe, chip_crs=spell(crs))

    def _sources(self, problems: list[str]) -> list[Source]:
        sources = []
        for name, settings in self.config.layers.items():
            from chipmill.catalogs.listing import list_source
            from chipmill.chips.plan.layers import open_source
            from chipmill.samples.features import SUFFIXES

            shown = str(File(location=settings.source))
            try:
                listed = list_source(settings.source, settings.bands, SUFFIXES)
                sources.append(open_source(settings.layer(name), shown, listed, settings.sheet))
            except InputError as error:
                problems += [f"The layer {name}: {problem}" for problem in error.problems]
        return sources


@contextmanager
def _collected(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        problems += error.problems
