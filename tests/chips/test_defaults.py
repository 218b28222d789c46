"""What a run does where no option is given, and what a rerun keeps of it."""

import logging

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from rasterio import Affine

import chipmill
from chipmill.chips import contents, slots
from chipmill.config.loading import load_config
from chipmill.config.recipes import recipe_of
from chipmill.display.report.thresholds import scene_table
from chipmill.errors import InputError
from chipmill.pipeline import region
from chipmill.pipeline.cut import scoring
from support.imagery import NORTH, WEST, write_tif
from support.tiles import write_csv

SEARCH = {"stac": "earth-search", "dates": "2023"}
SERIES = {"dates": "2023", "every": "1M"}


@pytest.mark.parametrize(
    ("settings", "scale", "composite", "thresholds"),
    [
        ({}, "percentile", "best", "scene"),
        (SEARCH, "reflectance", "best", "scene"),
        (SEARCH | {"percentile": 99.5}, "reflectance", "best", "scene"),
        (SEARCH | {"percentile": 98}, "percentile", "best", "scene"),
        (SEARCH | {"compat": "notebook"}, "percentile", "best", "scene"),
        ({"area": "a.gpkg"}, "reflectance", "best", "scene"),
        ({"area": "a.gpkg", "dtype": "uint8"}, "percentile", "best", "global"),
        ({"area": "a.gpkg", "scale": "percentile"}, "percentile", "best", "global"),
        (SERIES, "reflectance", "fill", "global"),
        (SERIES | {"composite": "best"}, "reflectance", "best", "global"),
        ({"composite": "median"}, "reflectance", "median", "global"),
    ],
)
def test_automatic_settings(settings, scale, composite, thresholds):
    layer = recipe_of(load_config(None, settings).config, ("B04",)).tensors
    assert (layer.scale, layer.composite, layer.thresholds) == (scale, composite, thresholds)


@pytest.mark.parametrize("settings", [{}, SERIES, SEARCH, {"area": "a.gpkg"}])
def test_typing_a_default_does_not_change_the_job(settings):
    recipe = recipe_of(load_config(None, settings).config, ("B04",))
    for name in ("scale", "composite", "cloud_classes", "percentile", "mask_classes"):
        typed = settings | {name: getattr(recipe.tensors, name)}
        assert recipe_of(load_config(None, typed).config, ("B04",)) == recipe


def write_scene(folder, name, red, kind=4, west=WEST):
    place = {"transform": Affine(10, 0, west, 0, -10, NORTH)}
    red = np.broadcast_to(red, np.shape(red) or (64, 64)).astype("uint16")
    write_tif(folder / f"scenes/{name}_B04.tif", red, **place)
    write_tif(folder / f"scenes/{name}_SCL.tif", np.full(red.shape, kind, "uint8"), **place)


@pytest.fixture
def run(tmp_path, client):
    def run(points=None, **settings):
        if points is None and "area" not in settings:
            points = write_csv(tmp_path / "p.csv", x=[WEST + 200], y=[NORTH - 200])
            settings["crs"] = 32630
        folders = tmp_path / "scenes", tmp_path / "out.zarr"
        return chipmill.extract(points, *folders, bands="red", client=client, **settings)

    return run


@pytest.fixture
def summer(tmp_path):
    write_scene(tmp_path, "T30UVD_20210615T101559", 500)
    write_scene(tmp_path, "T30UVD_20210715T101559", 7000, kind=9)
    return {"dates": "2021-06/2021-07", "every": "1M"}


def test_a_month_of_cloud_is_no_data(run, summer, caplog):
    with caplog.at_level(logging.INFO):
        store = run(**summer)
    assert store["tensors"][0].max(axis=(1, 2, 3)).tolist() == [np.float32(0.05), 0]
    assert store.rows.status[0] == "partial"
    assert "Using --scale reflectance --composite fill, by default." in caplog.text


def test_a_rerun_takes_the_stores_values_and_overwrite_does_not(run, summer, caplog):
    first = run(**summer, composite="best", scale="fixed")
    with caplog.at_level(logging.INFO):
        assert run(**summer).run["id"] == first.run["id"]
    assert "--scale fixed --composite best, as the output has it" in caplog.text
    with pytest.raises(InputError, match="scale was"):
        run(**summer, dtype="int16")
    recipe = run(**summer, overwrite=True).attributes["recipe"]
    assert (recipe["scale"], recipe["composite"]) == ("reflectance", "fill")


def test_unfinished_work_and_an_append_keep_the_stores_scale(run, summer, tmp_path):
    assert run(scale="raw", part="0/1") is None
    assert np.unique(run()["tensors"][:]).tolist() == [500]
    points = write_csv(tmp_path / "p.csv", x=[WEST + 200, WEST + 300], y=[NORTH - 200] * 2)
    store = run(points, crs=32630, append=True)
    assert (len(store), np.unique(store["tensors"][:]).tolist()) == (2, [500])


@pytest.mark.sweep
@pytest.mark.parametrize("settings", [{}, {"dtype": "uint8"}])
def test_an_areas_map_has_no_seam(run, tmp_path, settings):
    meadow = np.full((64, 64), 500)
    meadow[56:, :8] = 1000
    write_scene(tmp_path, "T30UVD_20210615T101559", 500)
    write_scene(tmp_path, "T30UWD_20210615T101559", meadow, west=WEST + 640)
    area = write_tif(tmp_path / "area.tif", np.ones((32, 128), "uint8"))
    store = run(area=area, **settings)
    with rasterio.open(chipmill.mosaic(store, "tensors", tmp_path / "map.tif")) as file:
        assert file.shape == (32, 128) and len(np.unique(file.read())) == 1


def fields(*sides, crs=32630):
    """Return fields with corners on the pixels, and sides of so many pixels."""
    boxes = [
        shapely.box(WEST + 500, NORTH - 500 - 10 * n, WEST + 500 + 10 * n, NORTH - 500)
        for n in sides
    ]
    return gpd.GeoDataFrame(geometry=boxes, crs=32630).to_crs(crs)


@pytest.mark.parametrize(("crs", "settings"), [(32630, {}), (4326, {"resolution": 10})])
def test_a_large_field_is_refused_with_the_size_that_fits(run, tmp_path, crs, settings):
    write_scene(tmp_path, "T30UVD_20210615T101559", np.full((256, 256), 500))
    with pytest.raises(InputError, match=r"1 shape does not fit.*--size 10[12] holds") as error:
        run(fields(3, 100, crs=crs), **settings)
    size = int(str(error.value).split("--size ")[1].split()[0])
    store = run(fields(3, 100, crs=crs), size=size, **settings)
    assert store["footprint"][:].sum(axis=(1, 2, 3)).tolist() == [9, 10_000]
    assert run(fields(3, 100, crs=crs), **settings).run["id"] == store.run["id"]


def test_an_append_cuts_no_field_short_unasked(run, tmp_path):
    write_scene(tmp_path, "T30UVD_20210615T101559", np.full((256, 256), 500))
    assert run(fields(16))["footprint"][:].sum() == 256
    with pytest.raises(InputError, match="does not fit in a chip of 16"):
        run(fields(16, 17), append=True)
    assert len(run(fields(16, 17), append=True, size=16)) == 2


@pytest.mark.parametrize("appended", [False, True])
def test_what_an_earlier_version_cut_is_cut_again(run, summer, tmp_path, reads, appended):
    job = {"cache": tmp_path / "cache", "crs": 32630}
    job["layer"] = {"dem": write_tif(tmp_path / "dem.tif", np.ones((64, 64), "int16"))}
    points = write_csv(tmp_path / "p.csv", x=[WEST + 200], y=[NORTH - 200])
    with pytest.MonkeyPatch.context() as patch:
        for module in (region, scoring, contents, slots):
            patch.setattr(module, "CUT_VERSION", 0)
        before = run(points, **job)
    if appended:
        write_csv(points, x=[WEST + 200, WEST + 300], y=[NORTH - 200] * 2)
        before = run(points, **job, append=True)
        assert "An earlier version of chipmill cut the old rows" in " ".join(before.run["warnings"])
    old_id = before.run["id"]
    reads.clear()
    new_id = run(points, **job).run["id"]
    assert new_id != old_id
    assert {name[-7:] for name, _ in reads} == {"B04.tif", "SCL.tif", "dem.tif"}
    assert run(points, **job).run["id"] == new_id


def test_a_rerun_gives_a_label_the_type_that_its_values_now_need(run, summer, tmp_path):
    def label(value):
        houses = gpd.GeoDataFrame({"height": [value]}, geometry=fields(5).translate(-320, 320))
        houses.to_file(tmp_path / "houses.geojson")
        return f"height={tmp_path}/houses.geojson:height"

    store = run(label=label("tall"))
    store.add_field("score", [0.5])
    store = run(label=label(12.5))
    assert (store["height"][:].max(), store["score"][0]) == (12.5, 0.5)
    assert "classes" not in store.attributes


def test_the_report_counts_every_row_that_uses_a_scene(run, tmp_path):
    for day, kind in (("0615", 4), ("0625", 4), ("0705", 4), ("0715", 9)):
        write_scene(tmp_path, f"T30UVD_2021{day}T101559", 500, kind)
    store = run(dates="2021-06/2021-07", every="1M", composite="median")
    lines = sorted(scene_table(store).shown, key=lambda line: line.day)
    assert [line.rows for line in lines] == [1, 1, 1, 0]


def test_an_append_warns_of_a_scene_whose_files_have_changed(run, tmp_path, caplog):
    def append(count):
        caplog.clear()
        table = write_csv(tmp_path / "p.csv", x=[WEST + 200] * count, y=[NORTH - 200] * count)
        return run(table, crs=32630, scale="raw", append=True)["tensors"][:, 0, 0, 0].tolist()

    write_scene(tmp_path, "T30UVD_20210615T101559", 500)
    append(1)
    assert append(2) == [500, 500] and "have changed" not in caplog.text
    write_scene(tmp_path, "T30UVD_20210615T101559", 700)
    assert append(3) == [500, 500, 700]
    assert "The files of 1 scene have changed" in caplog.text and "without --append" in caplog.text


def test_an_append_keeps_the_stamp_of_a_changed_scene_that_it_does_not_use(run, tmp_path):
    def append(count):
        table = write_csv(tmp_path / "p.csv", x=[WEST + 200] * count, y=[NORTH - 200] * count)
        return run(table, crs=32630, append=True)

    write_scene(tmp_path, "T30UVD_20210615T101559", 500)
    ((name, stamp),) = append(1).run["scene_stamps"].items()
    write_scene(tmp_path, "T30UVD_20210615T101559", 400, kind=9)
    write_scene(tmp_path, "T30UVD_20210715T101559", 600)
    store = append(2)
    assert store["scene"][:].tolist() == [0, 1]
    # With the new stamp, a rerun would take the old thresholds for those of the new files.
    assert store.run["scene_stamps"][name] == stamp
