"""The main job, as one call."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from chipmill.job import Job
from chipmill.runtime.session import Runtime

if TYPE_CHECKING:
    import pandas as pd

    from chipmill.chips.plan.planning import Plan
    from chipmill.chips.run import Options
    from chipmill.store.reading import Store

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[Any] | Any | None
Table: TypeAlias = "PathLike | pd.DataFrame | None"

_WORKERS_NEED = (
    "chipmill.chips.cut.bundles",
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

    `points` is a table's path, a DataFrame or a GeoDataFrame. `scenes` are paths, URLs, or
    pystac's items and collections; None will do with `stac` or a tile column. `settings` are the
    config's keys, such as `size=16` or `bands=["B04"]`, and override the YAML file `config`.
    `client` is a Dask client to run on; by default a local cluster lasts for the call.

    Calling it again resumes. With `part="I/N"` it cuts that share of the tiles and returns None.
    Bad input raises `InputError` before any work; a failure raises `WorkError`.
    """
    job = Job(points, config, {"scenes": scenes, "out": out, **settings})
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

    job = Job(None, config, settings)
    with Runtime(job.config.cluster, threaded=True) as runtime:
        plan = job.plan(runtime)
    run.open_build(plan, job.options)
    return plan, job.options
