"""Holding chipmill's output against the baselines'. A difference ends the benchmark."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
import rasterio

import chipmill
from benchmarks.baselines import job
from chipmill.model.arrays import Array


def check_same(store: Path, baseline: Path) -> int:
    """Require the baseline's very bytes, scaled if it cut only some raw chips; count its chips."""
    with np.load(baseline) as arrays:
        tensors = arrays["tensors"]
        if "seq" in arrays:
            _check_rows(store, arrays["seq"], tensors)
        else:
            _require(chipmill.open_store(store)["tensors"][:], tensors, baseline.name)
    return len(tensors)


def check_equal(store: Path, other: Path) -> None:
    _require(*(chipmill.open_store(path)["tensors"][:] for path in (store, other)), other.name)


def check_rescaled(store: Path, first: Path, ratios: list[float]) -> None:
    """Require the first store's raw values, under thresholds changed by each band's ratio."""
    seq = np.arange(len(chipmill.open_store(first)))
    before = _thresholds(first, seq)
    if not np.allclose(_thresholds(store, seq), before * ratios, rtol=1e-6):
        raise SystemExit(f"{store} does not have the thresholds of its factor.")
    _check_rows(store, seq, np.rint(chipmill.open_store(first)["tensors"][:] * before))


def check_sample(store: Path, tiles: Path, table: Path, count: int = 2000) -> None:
    """Require what rasterio reads at some of the points, the first and the last among them."""
    points = pd.read_csv(table, dtype={"TCI_FILENAME": "category"})
    points = points.iloc[np.unique(np.linspace(0, len(points) - 1, count).astype(int))]
    size = chipmill.open_store(store)["tensors"].shape[1]
    for tile in job.tiles(tiles, points, size):
        raw = np.empty((len(tile.seq), size, size, len(job.BANDS)), np.uint16)
        for number, band in enumerate(job.BANDS):
            with rasterio.open(tile.files[band]) as dataset:
                for chip, row, col in zip(raw, tile.rows, tile.cols, strict=True):
                    window = (row, row + size), (col, col + size)
                    chip[..., number] = dataset.read(1, window=window)
        _check_rows(store, tile.seq, raw)


def _check_rows(store: Path, seq: Array, raw: Array) -> None:
    found = chipmill.open_store(store)["tensors"][seq]
    if found.dtype != np.uint16:
        raw = raw.astype(np.float32) / _thresholds(store, seq)
    _require(found, raw, "the raw pixels")


def _thresholds(path: Path, seq: Array) -> Array:
    store = chipmill.open_store(path)
    by_scene = np.array([scene["thresholds"] for scene in store.attributes["scenes"]], np.float32)
    return by_scene[store["scene"][seq]][:, None, None]


def _require(found: Array, expected: Array, name: str) -> None:
    if found.dtype != expected.dtype or not np.array_equal(found, expected):
        raise SystemExit(f"chipmill's tensors differ from {name}.")
