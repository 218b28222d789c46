"""What a row's status says of its pixels, and choosing rows by it and by their split."""

from __future__ import annotations

import logging
from collections.abc import Collection

import numpy as np

from chipmill.errors import InputError
from chipmill.model.arrays import Array, Bools, Floats, Ints
from chipmill.model.layer import TENSORS
from chipmill.model.schema import Field, Split, Status
from chipmill.store.reading import Store

log = logging.getLogger(__name__)

SPLITS = {"train": Split.TRAIN, "val": Split.VAL, "test": Split.TEST}


def status_of(valid_fraction: Floats, some: Bools) -> Array:
    """Return the status of rows that were read. `some` marks the rows with any valid value.

    A pixel is valid if each raster that it is made from has data there. A chip has a raster for
    each band. A picture is one raster, which lacks data only where all its channels do.
    """
    codes = np.select([valid_fraction == 1, some], [Status.OK, Status.PARTIAL], Status.NO_DATA)
    return codes.astype(np.uint8)


def has_pixels(status: Ints) -> Bools:
    return status <= Status.PARTIAL


def with_pixels(store: Store) -> Bools:
    return has_pixels(store["status"][:])


def share_without_gaps(store: Store) -> Floats:
    """Return the share of each row that lacks no band, or 1 where the store cannot tell.

    `valid_fraction` also leaves out a photo's shadows, which are 0 in one band but are no gaps.
    """
    if store.run.get("zero_may_be_dark", True):
        return np.ones(len(store))
    return np.asarray(store["valid_fraction"][:], float)


def with_imagery(field: Field, rows: Array, shares: Floats) -> Bools:
    """Return an (N, y, x) mask of the pixels of some rows that have every band in some time step.

    In `tensors`, a 0 in one band may be a dark pixel or a gap. It counts as a gap in the rows whose
    `shares` without gaps are lower than their wholly empty pixels explain.
    """
    height, width = (side or 0 for side in field.picture[:2])
    steps = rows.reshape(len(rows), field.steps or 1, height, width, -1)
    is_valid = np.asarray(~field.is_missing(steps).any(axis=-1))
    if field.name == TENSORS and field.marks_whole_pixels:
        has_gaps = is_valid.sum(axis=(1, 2, 3)) > np.rint(shares * is_valid[0].size)
        is_valid[has_gaps] = steps[has_gaps].all(axis=-1)
    return np.asarray(is_valid.any(axis=1))


def in_split(store: Store, name: str, offered: str = "train, val or test") -> Bools:
    if name not in SPLITS:
        raise InputError(f"There is no split {name!r}. Choose {offered}.")
    if "split" not in store:
        raise InputError(f"{store.path} has no split yet. Run `chipmill split` on it first.")
    return store["split"][:] == SPLITS[name]


def stale_note(name: str) -> str:
    return (
        f"The field {name} is stale: a later run changed the pixels that it was computed from. "
        "Save it again with add_field(..., overwrite=True), or remove it with `chipmill drop`."
    )


def warn_of_stale(store: Store, names: Collection[str]) -> None:
    for name in store.manifest.stale:
        if name in names:
            log.warning("%s", stale_note(name))


def read_every_file(store: Store) -> bool:
    """Tell whether the runs that wrote a store could read all their scenes and layers."""
    no_scene_failed = not any(scene.error for scene in store.manifest.scenes)
    return no_scene_failed and store.run.get("complete", True)
