r"""Batches as Prithvi-EO-2.0 and Clay take them, with their dates and places.

    chipmill run ... --bands B02,B03,B04,B8A,B11,B12 --dtype int16 --resolution 30 --size 224 \
        --dates 2023-04/2023-07 --every 1M --composite fill -o prithvi.zarr
    chipmill run ... --bands B02,B03,B04,B05,B06,B07,B08,B8A,B11,B12 --dtype int16 --size 256 \
        -o clay.zarr

The means and deviations are those that each model's makers publish, in reflectance × 10,000.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import chipmill
from chipmill import transforms as T

PRITHVI = {
    "B02": (1087, 2248),
    "B03": (1342, 2179),
    "B04": (1433, 2178),
    "B8A": (2734, 1850),
    "B11": (1958, 1242),
    "B12": (1363, 1049),
}
# With each band's wavelength in micrometres.
CLAY = {
    "B02": (1105, 1809, 0.493),
    "B03": (1355, 1757, 0.56),
    "B04": (1552, 1888, 0.665),
    "B05": (1887, 1870, 0.704),
    "B06": (2422, 1732, 0.74),
    "B07": (2630, 1697, 0.783),
    "B08": (2743, 1742, 0.842),
    "B8A": (2785, 1648, 0.865),
    "B11": (2388, 1470, 1.61),
    "B12": (1835, 1379, 2.19),
}
Batches = Iterator[dict[str, np.ndarray]]


def prithvi_batches(store: chipmill.Store, **options: Any) -> Batches:
    """Call the model as `model(image, temporal_coords, location_coords)`."""
    times, lon, lat = _times(store), store["center_lon"][:], store["center_lat"][:]
    for batch in _standardised(store, PRITHVI, "NCTHW", options):
        seq = batch["seq"]
        days = pd.DatetimeIndex(times[seq].reshape(-1))
        # Most of its datasets count the first of January as day 0.
        dates = np.column_stack([days.year, days.dayofyear - 1]).reshape(len(seq), -1, 2)
        yield {
            "image": batch.pop("tensors"),
            "temporal_coords": dates.astype(np.float32),
            "location_coords": np.column_stack([lat[seq], lon[seq]]).astype(np.float32),
            **batch,
        }


def clay_batches(store: chipmill.Store, **options: Any) -> Batches:
    """Each batch is a datacube for Clay's encoder."""
    if store.fields["tensors"].steps:
        raise ValueError("Clay takes one date at a time. Cut the store without --every.")
    times, lon, lat = _times(store), store["center_lon"][:], store["center_lat"][:]
    for batch in _standardised(store, CLAY, "NCHW", options):
        seq = batch["seq"]
        when = pd.DatetimeIndex(times[seq, 0])
        week = when.isocalendar().week.to_numpy(float)
        yield {
            "pixels": batch.pop("tensors"),
            "time": _sines(2 * np.pi * week / 52, 2 * np.pi * when.hour.to_numpy() / 24),
            "latlon": _sines(np.radians(lat[seq]), np.radians(lon[seq])),
            "gsd": np.array(store["pixel_width"][seq[0]], np.float32),
            "waves": np.array([wave for *_, wave in CLAY.values()], np.float32),
            **batch,
        }


def _standardised(store: chipmill.Store, bands: Any, layout: str, options: Any) -> chipmill.Loader:
    field = store.fields["tensors"]
    is_standard = field.dtype == "int16" and store.attributes["recipe"]["scale"] == "reflectance"
    if field.channels != tuple(bands) or not is_standard:
        raise ValueError(f"Cut the store with --bands {','.join(bands)} --dtype int16.")
    mean, std, *_ = zip(*bands.values(), strict=True)
    steps = [*options.pop("transforms", ()), T.Normalize(mean, std, fields="tensors")]
    return chipmill.Loader(store, layout=layout, transforms=steps, **options)


def _times(store: chipmill.Store) -> np.ndarray:
    """Return (row, step) times. An empty step takes that of the one before it, or else after."""
    times = pd.DataFrame(store["acquired"][:].reshape(len(store), -1)).ffill(axis=1).bfill(axis=1)
    if times[store["status"][:] <= 1].isna().any(axis=None):
        raise ValueError("Some rows' scenes have no date.")
    return times.to_numpy("datetime64[s]")


def _sines(*angles: np.ndarray) -> np.ndarray:
    return np.column_stack([f(angle) for angle in angles for f in (np.sin, np.cos)]).astype("f4")
