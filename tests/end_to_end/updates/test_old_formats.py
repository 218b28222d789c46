"""Stores that earlier releases wrote take an append of rows and of a layer."""

import shutil
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

import chipmill
from support.series import BANDS, NORTH, WEST, random_shots
from support.tiles import random_tile
from support.updates import GRID, SIDE
from support.warping import write

RELEASED = Path(__file__).parents[2] / "store" / "released"
NEW_ROWS = pd.DataFrame(
    {"id": ["007", "008"], "x": ["500150.0", "500210.0"], "y": ["5899750.0", "5899650.0"]}
)


def job_of_format_1(store, folder):
    random_tile(0).write_flat(folder / "scenes")
    old = store.table().to_pandas().iloc[[3, 1, 2, 6, 4, 5]]  # in the order of its table
    return old, NEW_ROWS.assign(SEQ=["7", "8"]), {}


def job_of_format_2(store, folder):
    for shot in random_shots(0):
        shot.write(folder / "scenes")
    parcel = shapely.box(WEST, NORTH - 480, WEST + 480, NORTH)
    gpd.GeoDataFrame({"kind": ["oats"]}, geometry=[parcel], crs=32630).to_file(folder / "crop.gpkg")
    settings = {"bands": BANDS, "dates": "2023-03/2023-04", "every": "1M", "composite": "median"}
    settings["label"] = f"crop={folder}/crop.gpkg:kind"
    return store.table().to_pandas(), NEW_ROWS, settings


@pytest.mark.sweep
@pytest.mark.parametrize("order", [["rows", "layer"], ["layer", "rows"]], ids=" then ".join)
@pytest.mark.parametrize(("version", "job"), [(1, job_of_format_1), (2, job_of_format_2)])
def test_a_released_store_takes_rows_and_a_layer(tmp_path, client, cli, version, job, order):
    shutil.unpack_archive(RELEASED / f"v{version}.zip", tmp_path)
    old = chipmill.open_store(out := tmp_path / "chips.zarr")
    count, attributes = len(old), old.attributes
    kept = {name: old[name][:] for name in (*old.fields, "split", "status", "west", "north")}
    table, new_rows, settings = job(old, tmp_path)
    settings |= {"scenes": tmp_path / "scenes", "crs": 32630, "size": 4, "client": client}
    heights = np.random.default_rng(0).uniform(1, 900, (SIDE, SIDE)).astype("float32")

    for addition in order:
        if addition == "rows":
            table = pd.concat([table, new_rows])
        else:
            settings["layer"] = {"dem": write(tmp_path / "dem.tif", heights, GRID)}
        table.to_csv(points := tmp_path / "points.csv", index=False)
        store = chipmill.extract(points, out=out, append=True, **settings)
        assert (verified := cli("verify", out)).code == 0, verified.err
        for name, values in kept.items():
            np.testing.assert_array_equal(store[name][:count], values, name, strict=True)
        for name in ("classes", "statistics"):
            assert bool(store.attributes.get(name)) == bool(attributes.get(name))

    fresh = chipmill.extract(points, out=tmp_path / "fresh.zarr", **settings)
    assert list(store.rows.id[count:]) == ["007", "008"] and store["tensors"][count:].any()
    for name in fresh.fields:
        np.testing.assert_array_equal(store[name][count:], fresh[name][count:], name, strict=True)
    assert store.attributes.get("classes") == attributes.get("classes")
    assert version == 1 or np.isnan(store["score"][count:]).all()
    for seq in (2, 3, count, count + 1):
        top, left = int(NORTH - store["north"][seq]) // 10, int(store["west"][seq] - WEST) // 10
        expected = heights[top : top + 4, left : left + 4, None]
        np.testing.assert_array_equal(store["dem"][seq], expected, strict=True)
