"""What a prediction makes of missing pixels, cloud and values that look like nodata."""

import os

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from rasterio import Affine

import chipmill
from support.imagery import NORTH, WEST, write_tif
from support.predicting import noise, read_map, small_regions, write_area, write_scene
from support.zones import frame

GRID = Affine(10, 0, WEST, 0, -10, NORTH)


def job_on(folder, image, **settings):
    write_scene(folder / "scenes", image)
    area = write_area(folder / "area.tif", *image.shape[1:])
    job = {"area": area, "scenes": folder / "scenes", "out": folder / "map.tif"}
    return job | {"bands": "nir,red", "scale": "raw", "size": 16, "overlap": 0} | settings


def store_of(job):
    settings = {name: job[name] for name in job.keys() - {"overlap"}}
    return chipmill.extract(**settings | {"out": job["out"].with_name("chips.zarr")})


def same(batch):
    return batch


@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [
        ("uint8", 254, "uint8"),
        ("uint8", 255, "int16"),
        ("uint16", 65535, "int32"),
        ("int8", -128, "int8"),
        ("int32", 2**31 - 1, "int64"),
    ],
)
def test_no_value_is_taken_for_nodata(dtype, value, stored, tmp_path, caplog):
    image = noise(32, 32)
    image[:, :5] = 0
    out = chipmill.predict(
        lambda x: np.where(x[:, 0] > 1500, value, 0).astype(dtype), **job_on(tmp_path, image)
    )
    with rasterio.open(out) as dataset:
        assert dataset.dtypes == (stored,)
        np.testing.assert_array_equal(dataset.read_masks(1) > 0, image[0] > 0)
        np.testing.assert_array_equal(dataset.read(1)[5:], np.where(image[0, 5:] > 1500, value, 0))
    assert not [x for x in caplog.records if x.name.startswith("tifffile")]


def test_a_layers_gaps_reach_the_model_as_nan(tmp_path, caplog):
    heights = np.full((32, 32), 7, "int16")
    heights[:4, :4] = -32768
    dem = write_tif(tmp_path / "dem.tif", heights, transform=GRID, nodata=-32768)
    job = job_on(tmp_path, noise(32, 32), layer=[f"dem={dem}", "dem.resampling=nearest"])
    found = read_map(chipmill.predict(same, **job, fields="dem"))[0]
    np.testing.assert_array_equal(found, np.where(heights > 0, 7, np.nan))
    assert "part of 1 chip of 4" in caplog.text


def test_empty_steps_reach_a_plain_model_as_nan(tmp_path, caplog):
    def mean(batch):
        return np.nanmean(batch, axis=1)

    image = noise(32, 32)
    job = job_on(tmp_path, image, dates="2023-04/2023-07", every="1M", composite="best")
    np.testing.assert_array_equal(read_map(chipmill.predict(mean, **job)), image)
    assert "75.0% had no imagery" in caplog.text
    # A model that was trained on a store expects its zeros.
    store = chipmill.predict(mean, store=store_of(job), field="mean")
    np.testing.assert_array_equal(store["mean"][:], store["tensors"][:, 2] / 4)
    found = read_map(chipmill.predict(mean, **job, like=store.path, overwrite=True))
    np.testing.assert_array_equal(found, image / 4)


@pytest.mark.parametrize("size", [16, 32])
def test_a_pixel_needs_every_band_but_may_be_dark(size, tmp_path):
    image = noise(32, 32)
    image[1, 0, 0] = 0
    image[1, 1, 1] = image[:, 2, 2] = 1000  # a reflectance of exactly 0
    job = job_on(tmp_path, image, scale="reflectance", offset=-1000, size=size)
    found = read_map(chipmill.predict(same, **job))
    assert np.argwhere(np.isnan(found[0])).tolist() == [[0, 0]]
    assert found[1, 1, 1] == 0


def test_a_coarse_pixel_needs_every_band_on_all_of_its_ground(tmp_path):
    def patch_means(batch):
        return batch.reshape(-1, 2, 2, 8, 2, 8).mean(axis=(3, 5))

    image = noise(16, 48)
    image[:, 0, 16] = image[1, 15, 47] = 0
    job = job_on(tmp_path, image)
    expected = image.reshape(2, 2, 8, 6, 8).mean(axis=(2, 4))
    expected[:, 0, 2] = expected[:, 1, 5] = np.nan
    np.testing.assert_allclose(read_map(chipmill.predict(patch_means, **job)), expected)
    store = chipmill.predict(patch_means, store=store_of(job), field="means")
    np.testing.assert_allclose(np.hstack(store["means"][:]), np.moveaxis(expected, 0, -1))
    found = read_map(chipmill.mosaic(store, np.ones((3, 2, 2)), tmp_path / "patches.tif"))
    np.testing.assert_array_equal(np.isnan(found[0]), np.isnan(expected[0]))
    found = read_map(chipmill.mosaic(store, np.ones(3), tmp_path / "chips.tif"))
    np.testing.assert_array_equal(found[0], [[1, np.nan, np.nan]])


def test_a_store_tells_a_gap_in_one_band_from_a_dark_pixel(tmp_path):
    image = noise(16, 32) + 1000
    image[1, 0, 0], image[1, 1, 17] = 0, 1000  # a gap, and a reflectance of exactly 0
    job = job_on(tmp_path, image, scale="reflectance", offset=-1000)
    store = chipmill.predict(same, store=store_of(job), field="copy")
    assert np.argwhere(np.isnan(store["copy"][:][..., 0])).tolist() == [[0, 0, 0]]
    found = read_map(chipmill.mosaic(store, np.ones((2, 16, 16)), tmp_path / "ones.tif"))
    assert np.argwhere(np.isnan(found[0])).tolist() == [[0, 0]]


def cloudy_job(folder, image, **settings):
    """The first eight rows are cloud."""
    job = job_on(folder, image, **settings)
    classes = np.full((32, 32), 4, "uint8")
    classes[:8] = 9
    write_tif(next(job["scenes"].iterdir()) / "SCL.tif", classes, transform=GRID)
    return job


@pytest.mark.parametrize("settings", [{}, {"size": 32}, {"dates": "2023-06/2023-06"}])
def test_cloud_is_left_out_of_a_map_unless_the_model_is_to_see_it(settings, tmp_path, caplog):
    job = cloudy_job(tmp_path, image := noise(32, 32), **settings)
    expected = np.where(np.arange(32)[:, None] < 8, np.nan, image)
    np.testing.assert_array_equal(read_map(chipmill.predict(same, **job)), expected)
    assert "25.0% is cloud" in caplog.text
    found = read_map(chipmill.predict(same, **job, cloud_classes="none", overwrite=True))
    np.testing.assert_array_equal(found, image)


def test_cloud_leaves_a_tables_predictions_empty(tmp_path):
    def largest(batch):
        return batch.max(axis=(1, 2, 3))

    job = cloudy_job(tmp_path, image := noise(32, 32), out=None, crs="EPSG:32630", size=8)
    del job["area"], job["overlap"]
    job["points"] = pd.DataFrame({"x": WEST + 165, "y": NORTH - np.array([55, 95, 205])})
    table = chipmill.predict(same, **job)
    np.testing.assert_array_equal(table.prediction_0, [np.nan, *image[0, [9, 20], 16]])
    table = chipmill.predict(largest, **job)
    assert list(table.prediction.isna()) == list(table.cloud_fraction > 0) == [True, True, False]
    assert chipmill.predict(largest, **job, cloud_classes="none").prediction.notna().all()


def test_a_table_and_a_map_never_take_different_scales_by_default(tmp_path, caplog):
    job = cloudy_job(tmp_path, image := noise(32, 32), scale="auto", offset=0)
    found = read_map(chipmill.predict(same, **job))
    np.testing.assert_allclose(found[:, 8:], image[:, 8:] / 1e4, rtol=1e-6)
    assert "The model gets reflectance" in caplog.text
    del job["area"], job["overlap"], job["out"]
    job |= {"points": pd.DataFrame({"x": [WEST + 85], "y": NORTH - 85}), "crs": "EPSG:32630"}
    with pytest.raises(chipmill.InputError, match="give --scale, or --like"):
        chipmill.predict(same, **job)
    caplog.clear()
    table = chipmill.predict(same, **job | {"scale": "reflectance"})
    assert table.prediction_0[0] == pytest.approx(image[0, 8, 8] / 1e4)
    assert "The model gets" not in caplog.text


@pytest.mark.sweep
@pytest.mark.parametrize("in_store", [False, True])
@pytest.mark.parametrize(("share", "gain"), [("0/2", 3.00001), ("0/1", 3)])
def test_a_resume_never_mixes_the_parts_of_two_devices(
    share, gain, in_store, tmp_path, monkeypatch
):
    """A gain that differs only by rounding stands for the other device's arithmetic."""
    small_regions(monkeypatch, 2**14)
    job = job_on(tmp_path, noise(256, 256), size=32)
    if in_store:
        job = {"store": store_of(job).path, "field": "scaled"}
    monkeypatch.setenv("GAIN", "3")
    chipmill.predict(by_environment, **job, part=share)
    parts = list(tmp_path.glob("*.partial/**/cpu-*"))
    assert parts
    for part in parts:
        part.rename(part.with_name(part.name.replace("cpu", "cuda")))
    monkeypatch.setenv("GAIN", "3.00001")
    out = chipmill.predict(by_environment, **job)
    found, image = (
        (out["scaled"][:], out["tensors"][:]) if in_store else (read_map(out), noise(256, 256))
    )
    np.testing.assert_array_equal(found, image.astype("float32") * gain)


def test_a_shape_without_a_pixels_centre_takes_the_pixels_that_it_touches(tmp_path):
    image = noise(32, 32)
    shapes = [shapely.box(WEST + x, NORTH - 23, WEST + x + 2, NORTH - 21) for x in (19, 61)]
    frame(shapes).to_file(tmp_path / "plots.gpkg")
    found = read_map(
        chipmill.predict(same, **job_on(tmp_path, image, area=tmp_path / "plots.gpkg"))
    )
    expected = np.where([1, 1, 0, 0, 0, 1], image[:, 2:3, 1:7], np.nan)
    np.testing.assert_array_equal(found, expected)


def by_environment(batch):
    return batch * float(os.getenv("GAIN"))


def test_a_model_is_another_if_its_outputs_change_by_more_than_rounding(tmp_path, monkeypatch):
    job = job_on(tmp_path, image := noise(32, 32))
    monkeypatch.setenv("GAIN", "2")
    chipmill.predict(by_environment, **job, part="0/1")
    monkeypatch.setenv("GAIN", "3")
    chipmill.predict(by_environment, **job, part="0/1")
    monkeypatch.setenv("GAIN", "3.00001")
    for _ in ("the merge", "a rerun"):
        np.testing.assert_array_equal(read_map(chipmill.predict(by_environment, **job)), image * 3)
    monkeypatch.setenv("GAIN", "3.1")
    with pytest.raises(chipmill.InputError, match="a model may have changed"):
        chipmill.predict(by_environment, **job)


def test_a_stores_field_is_not_kept_for_a_model_whose_outputs_changed(tmp_path, monkeypatch):
    job = job_on(tmp_path, noise(16, 32), out=tmp_path / "chips.zarr")
    store = chipmill.extract(**{name: job[name] for name in job.keys() - {"overlap"}})
    monkeypatch.setenv("GAIN", "2")
    for _ in ("a run", "a rerun"):
        chipmill.predict(by_environment, store=store.path, field="scaled")
    monkeypatch.setenv("GAIN", "3")
    with pytest.raises(chipmill.InputError, match="--overwrite"):
        chipmill.predict(by_environment, store=store.path, field="scaled")


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_a_zero_in_one_band_of_a_photo_is_a_shadow(dtype, tmp_path):
    image = np.full((3, 16, 16), 9, dtype)
    image[2, 0, 0] = 0
    photo = write_tif(tmp_path / "photo.tif", image, transform=GRID)
    with rasterio.open(photo, "r+") as dataset:
        dataset.descriptions = "red", "green", "blue"
    job = {"area": photo, "scenes": photo, "bands": "red,green,blue", "scale": "raw", "size": 16}
    np.testing.assert_array_equal(
        read_map(chipmill.predict(same, **job, out=tmp_path / "a.tif")), image
    )
    store = store_of(job | {"out": tmp_path / "a.tif"})
    store = chipmill.predict(same, store=store, field="copy")
    np.testing.assert_array_equal(store["copy"][0], np.moveaxis(image, 0, -1))
    assert read_map(chipmill.mosaic(store, np.ones((1, 16, 16)), tmp_path / "b.tif")).min() == 1


def test_a_random_models_map_stays_up_to_date(tmp_path):
    def model(batch):
        return np.random.default_rng().random(batch.shape)

    job = job_on(tmp_path, noise(16, 16))
    first = read_map(chipmill.predict(model, **job))
    np.testing.assert_array_equal(read_map(chipmill.predict(model, **job)), first)


def test_an_input_is_never_overwritten(tmp_path):
    job = job_on(tmp_path, noise(16, 16), overwrite=True)
    (tmp_path / "dem").mkdir()
    dem = write_tif(tmp_path / "dem" / "a.tif", np.ones((16, 16), "int16"), transform=GRID)
    for out in (next(job["scenes"].glob("*/B04.tif")), dem):
        with pytest.raises(chipmill.InputError, match="is one of the inputs"):
            chipmill.predict(same, **job | {"out": out}, layer=[f"dem={dem.parent}"])
    plots = frame([shapely.box(WEST, NORTH - 50, WEST + 50, NORTH)], crop=["rye"])
    (tmp_path / "crops").mkdir()
    plots.to_file(out := tmp_path / "crops" / "a.gpkg")
    with pytest.raises(chipmill.InputError, match="is one of the inputs"):
        chipmill.zonal(plots, label=[f"crop={out.parent}:crop"], out=out, overwrite=True)


@pytest.mark.heavy
@pytest.mark.models
def test_an_estimators_probabilities_give_its_own_classes(tmp_path):
    from sklearn.tree import DecisionTreeClassifier

    tree = DecisionTreeClassifier().fit([[1000, 0], [2001, 0]], [8, 300])
    job = job_on(tmp_path, image := noise(16, 16), classes=True)
    expected = np.where(image[0] > 1500, 300, 8)
    np.testing.assert_array_equal(
        read_map(chipmill.predict(tree.predict_proba, **job))[0], expected
    )
    table = chipmill.predict(tree.predict_proba, **job | {"out": tmp_path / "a.csv"})
    assert list(table.predicted_class) == list(table.predicted_name.map(int)) == [expected[8, 8]]
