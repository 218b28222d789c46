"""Opening the scenes that may matter to a run."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from chipmill import catalogs as scenes
from chipmill.chips.plan.locate import PointIndex
from chipmill.errors import InputError
from chipmill.model.recipe import Recipe
from chipmill.model.samples import Samples
from chipmill.model.scene import Scene
from chipmill.progress import counted

log = logging.getLogger(__name__)

_READERS = 8  # opening is mostly waiting, on a disk or a server


@dataclass(frozen=True, slots=True, kw_only=True)
class Offers:
    """`named` has, for each of `Samples.tile_names`, its scene's id, or None if it is out of date.

    `offered` are the scenes that points without a tile may choose among.
    """

    scenes: tuple[Scene, ...]  # sorted by id
    named: tuple[str | None, ...]
    offered: frozenset[str]


def free_points(points: Samples) -> PointIndex | None:
    """Index the points that have a position in a known CRS, and no tile to settle their scene."""
    if points.crs is None:
        return None
    among = ~np.isnan(points.x)
    if points.tile is not None:
        among &= points.tile < 0
    return PointIndex(points.x, points.y, points.crs, among) if among.any() else None


def open_offers(
    points: Samples, index: PointIndex | None, products: Sequence[scenes.Product], recipe: Recipe
) -> Offers:
    if not products and points.tile is None:
        raise InputError(
            f"{points.source} has no tile column such as TCI_FILENAME, so say where the imagery "
            "is with --scenes."
        )
    named = scenes.products_named(points.tile_names, folder=points.folder, products=products)
    offered = [product for product in products if index and _may_matter(product, index)]
    wanted = {p.id: p for p in (*offered, *named) if not isinstance(p, str)}
    kept = _within_dates(list(wanted.values()), recipe)
    offset = 0 if recipe.layer.compat else recipe.layer.offset
    with ThreadPoolExecutor(_READERS) as pool:
        opened = pool.map(lambda p: scenes.open_scene(p, recipe.layer.bands, offset=offset), kept)
        found = {scene.id: scene for scene in opened}
    ids = []
    for name, product in zip(points.tile_names, named, strict=True):
        if isinstance(product, str):
            found[name] = _absent(name, product)
        ids.append(name if isinstance(product, str) else product.id)
    return Offers(
        scenes=tuple(found[name] for name in sorted(found)),
        named=tuple(name if name in found else None for name in ids),
        offered=frozenset(product.id for product in offered),
    )


def _may_matter(product: scenes.Product, index: PointIndex) -> bool:
    """Opening a remote scene costs requests, so its stated place is trusted to rule it out."""
    return not (product.remote and product.bbox) or index.any_near("EPSG:4326", product.bbox)


def _absent(name: str, problem: str) -> Scene:
    return Scene(
        id=name,
        source=name,
        acquired=None,
        crs=None,
        grid=None,
        bands=(),
        scl=None,
        problems=(problem,),
    )


def _within_dates(products: list[scenes.Product], recipe: Recipe) -> list[scenes.Product]:
    first, last = recipe.layer.dates
    if not products or (first is None and last is None):
        return products
    days = {p.id: p.acquired.date().isoformat() for p in products if p.acquired}
    for product in products:
        if product.id not in days:
            log.warning("%s has no date, so --dates passes over it.", product.id)
    kept = [p for p in products if p.id in days and (first or "") <= days[p.id] <= (last or "A")]
    if not kept:
        span = f"run from {min(days.values())} to {max(days.values())}" if days else "have no dates"
        raise InputError(
            f"--dates {first or '..'}/{last or '..'} leaves no scene; the scenes {span}."
        )
    log.info("--dates keeps %d of %s.", len(kept), counted(len(products), "scene"))
    return kept
