"""A model gets exactly the pixels that a run would have stored."""

import numpy as np
import pandas as pd
import pytest
import shapely

import chipmill
from support import imagery
from support.predicting import checksums, small_regions, write_area
from support.series import NORTH, WEST, random_shots
from support.zones import frame

MONTHS = {"dates": "2023-03/2023-06", "every": "1M"}
LAYERS = {"layer": ["dem=dem.tif", "cover=cover.tif"], "label": ["crop=crops.gpkg:crop"]}
SETTINGS = {
    "median": {"composite": "median"},
    "defaults": {},
    "percentile": {"scale": "percentile", "thresholds": "scene", "dtype": "uint8"},
    "fixed": {"scale": "fixed", "dtype": "float16", "composite": "fill"},
    "raw": {"scale": "raw", "indices": "ndvi"},
    "int16": {"dtype": "int16", "composite": "medoid", "max_cloud": 0.4},
    "months": {**MONTHS, "indices": "ndvi"},
    "pooled fill": {**MONTHS, "scale": "percentile"},
    "pooled mean": {"composite": "mean", "scale": "percentile", "cloud_buffer": 20},
    "observations": {"every": "observation", "composite": "best"},
    "layers": {**LAYERS, "composite": "max"},
    "warped": {**LAYERS, "resolution": 12, "composite": "median"},
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for shot in random_shots(3, 7, side=96):
        shot.write(folder / "scenes")
    imagery.write_tif(folder / "dem.tif", imagery.noise(30, 1, "float32"), metres=30)
    imagery.write_tif(folder / "cover.tif", imagery.noise(70, 2, "int16"))
    boxes = [shapely.box(WEST + x, NORTH - x - 170, WEST + x + 230, NORTH - x) for x in (50, 400)]
    frame(boxes, crop=["oats", "rye"]).to_file(folder / "crops.gpkg")
    x, y = np.random.default_rng(0).uniform(-20, 1000, (2, 40))
    pd.DataFrame({"x": WEST + x, "y": NORTH - y}).to_csv(folder / "points.csv", index=False)
    return folder


@pytest.fixture(autouse=True)
def keep_cloudy_outputs(monkeypatch):
    """Every chip has some cloud, and --cloud-classes none would change the choice of scenes."""
    monkeypatch.setattr("chipmill.inference.reading._IS_HIDDEN", 0)


def assert_same_chips(store, job, out):
    fields = [name for name, spec in store.fields.items() if spec.is_picture]
    layout = "NTHWC" if "every" in job else "NHWC"
    table = chipmill.predict(checksums, **job, out=out, fields=fields, layout=layout)
    arrays = {name: store[name][:] for name in fields}
    for name in arrays.keys() - {"tensors"}:
        if (nodata := store.fields[name].nodata) is not None:
            arrays[name] = np.where(arrays[name] == nodata, np.nan, arrays[name])
    if "every" in job:
        is_empty = ~arrays["tensors"].any(axis=-1, keepdims=True)
        arrays["tensors"] = np.where(is_empty, np.nan, arrays["tensors"])
    expected = checksums(arrays)
    has_imagery = store["tensors"][:].reshape(len(store), -1).any(axis=1)
    assert has_imagery.sum() > 5
    expected[~has_imagery] = np.nan
    np.testing.assert_array_equal(table[["prediction_0", "prediction_1"]], expected)
    cloud = np.where(has_imagery, store["cloud_fraction"][:], np.nan)
    np.testing.assert_array_equal(table.cloud_fraction, cloud)
    if "every" not in job:
        dates = table.acquired.dt.tz_localize(None)[has_imagery]
        np.testing.assert_array_equal(dates, np.asarray(store.column("acquired"))[has_imagery])


@pytest.mark.sweep
@pytest.mark.parametrize("name", SETTINGS)
def test_an_areas_overlapping_chips_are_a_runs(name, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    small_regions(monkeypatch, 2**17)
    job = {"scenes": "scenes", "bands": "nir,red", "size": 32, **SETTINGS[name]}
    job["area"] = write_area(tmp_path / "area.tif", 94, 166, top=-5, left=-5)
    store = chipmill.extract(**job, stride=22, out=tmp_path / "chips.zarr")
    assert_same_chips(store, job | {"overlap": 10}, tmp_path / "chips.parquet")


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_points_chips_are_a_runs(name, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    small_regions(monkeypatch, 2**15)
    job = {"points": "points.csv", "crs": "EPSG:32630", "scenes": "scenes", "bands": "nir,red"}
    job |= SETTINGS[name]
    store = chipmill.extract(**job, out=tmp_path / "chips.zarr")
    assert_same_chips(store, job if SETTINGS[name] else job | {"scale": "percentile"}, None)
