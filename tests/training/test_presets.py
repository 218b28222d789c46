"""The presets' values, against figures worked out here. test_frameworks.py runs the real models."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
import rasterio
from pyproj import Transformer

import chipmill
from chipmill import InputError
from chipmill import transforms as T
from chipmill.inference.models import level_of
from chipmill.training.presets import PRESETS
from chipmill.training.whereabouts import Whereabouts, clay_coordinates, prithvi_coordinates
from support.ground import NORTH, SIDE, WEST
from support.training import LEVEL_2A, batch_of, task_of, write_study

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return folder, *write_study(folder, 2)


@pytest.fixture
def cut(study, tmp_path):
    def cut(name="s", **options):
        options = {"bands": LEVEL_2A[::-1], "scale": "reflectance", "crs": "EPSG:32630"} | options
        job = study[0] / "points.csv", study[0] / "scenes", tmp_path / name
        return chipmill.extract(*job, **options)

    return cut


@pytest.fixture(scope="module")
def store(study):
    folder = study[0]
    job = folder / "points.csv", folder / "scenes", folder / "s"
    layers = {"radar": folder / "power.tif", "dem": folder / "dem.tif"}
    options = {"bands": LEVEL_2A[::-1], "scale": "reflectance", "layer": layers}
    return chipmill.extract(*job, crs="EPSG:32630", **options)


def red_of(study):
    return study[1].layers["B04"][:16, :16] - 1000.0


def place_of(study):
    to_degrees = Transformer.from_crs(32630, 4326, always_xy=True)
    return to_degrees.transform(study[1].west + 80, study[1].north - 80)[::-1]


def test_prithvi_gets_its_bands_dates_and_places(store, study):
    batch = batch_of(task_of(store, {}, "prithvi"))
    assert list(batch) == ["image", "temporal_coords", "location_coords", "filename"]
    assert batch["image"].shape == (2, 6, 1, 16, 16)
    np.testing.assert_allclose(batch["image"][0, 2, 0], (red_of(study) - 1433) / 2178, atol=1e-5)
    narrow = study[1].layers["B8A"][:8, :8] - 1000.0
    np.testing.assert_allclose(batch["image"][0, 3, 0, ::2, ::2], (narrow - 2734) / 1850, atol=1e-5)
    assert batch["temporal_coords"].tolist() == [[[2023, 165]]] * 2
    np.testing.assert_allclose(batch["location_coords"][0], place_of(study), atol=1e-5)


def test_clay_gets_its_bands_dates_places_and_pixel_size(store, study):
    batch = batch_of(task_of(store, {}, "clay"))
    np.testing.assert_allclose(batch["image"][0, 2], (red_of(study) - 1552) / 1888, atol=1e-5)
    np.testing.assert_allclose(batch["time"][0], [0.2393, -0.9709, 0.2588, -0.9659], atol=1e-4)
    sines = [f(np.radians(angle)) for angle in place_of(study) for f in (np.sin, np.cos)]
    np.testing.assert_allclose(batch["latlon"][0], sines, atol=1e-6)
    assert batch["gsd"].tolist() == [10] and batch["image"].shape == (2, 10, 16, 16)
    resized = batch_of(task_of(store, {}, "clay", [T.Crop(8), T.Resize(32)]))
    assert resized["gsd"].tolist() == [2.5]


def test_terramind_gets_each_modality_but_never_the_target(store, study):
    images, layers = batch_of(task_of(store, {}, "terramind"))["image"], study[2]
    assert set(images) == {"S2L2A", "S1RTC", "DEM"}
    expected = {
        ("S2L2A", 3): (red_of(study) - 1853.91) / 2134.138,
        ("S1RTC", 1): (layers["decibels"][1, :16, :16] + 17.329) / 4.459,
        ("DEM", 0): (layers["dem"][0, :16, :16] - 670.665) / 951.272,
    }
    for (name, band), values in expected.items():
        np.testing.assert_allclose(images[name][0, band], values, atol=1e-5)
    batch = batch_of(task_of(store, {"dem": "mask"}, "terramind"))
    assert set(batch["image"]) == {"S2L2A", "S1RTC"}
    np.testing.assert_array_equal(batch["mask"][0], layers["dem"][0, :16, :16])
    assert set(batch_of(task_of(store, {}, "terramind", fields=["tensors"]))["image"]) == {"S2L2A"}


def test_radar_in_decibels_is_not_converted_again(cut, study):
    store = cut(layer={"s1grd": study[0] / "decibels.tif"})
    radar = batch_of(task_of(store, {}, "terramind"))["image"]["S1GRD"]
    expected = (study[2]["decibels"][0, :16, :16] + 12.599) / 5.195
    np.testing.assert_allclose(radar[0, 0], expected, atol=1e-5)


@pytest.mark.parametrize("options", [{"dtype": "int16"}, {"scale": "raw"}])
def test_every_way_to_store_reflectance_gives_the_same_inputs(cut, store, options):
    other, expected = cut(**options), batch_of(task_of(store, {}, "clay"))["image"]
    for steps in (), T.Scale():
        made = batch_of(task_of(other, {}, "clay", steps))["image"]
        np.testing.assert_allclose(made, expected, atol=1e-4)


def test_an_empty_step_holds_the_mean_and_its_neighbours_date(cut):
    series = cut(dates="2023-05/2023-07", every="1M")
    batch = batch_of(task_of(series, {}, "prithvi"))
    assert batch["image"].any(axis=(0, 1, 3, 4)).tolist() == [False, True, False]
    assert batch["temporal_coords"][0].tolist() == [[2023, 165]] * 3
    with pytest.raises(InputError, match=r"they are a series.*and without --every"):
        task_of(series, {}, "clay")


@pytest.mark.parametrize("model", PRESETS)
def test_the_command_in_a_refusal_cuts_a_store_that_fits(cut, study, cli, tmp_path, model):
    with pytest.raises(InputError, match=r"they lack .*B11, B12; they hold shares of") as refusal:
        task_of(cut(bands="B04,B03,B02", scale="percentile"), {}, model)
    flags = re.search("`(--.*)`", str(refusal.value))[1]
    assert "..." not in str(refusal.value)
    mine = ["--points", "points.csv", "--scenes", "scenes", "--crs", "EPSG:32630"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(study[0])
        assert cli("run", *mine, *shlex.split(flags), "-o", f"{model}.zarr").code == 0
    batch = batch_of(task_of(chipmill.open_store(study[0] / f"{model}.zarr"), {}, model))
    assert len(batch["filename"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "presto"}, "The presets are prithvi, clay, terramind"),
        ({"transforms": T.Normalize(0, 1)}, "Remove Normalize"),
        ({"layout": "NHWC"}, "takes the layout NCHW"),
        ({"keys": {"dem": "image"}}, "name the targets"),
        ({"fields": ["dem"]}, "no field `tensors`"),
    ],
)
def test_settings_that_would_spoil_the_inputs_are_refused(store, arguments, message):
    with pytest.raises(InputError, match=message):
        task_of(store, **{"keys": {}, "model": "clay"} | arguments)


def test_level_1c_is_never_taken_for_level_2a(store):
    with pytest.raises(InputError, match=r"they lack B10.*B09,B10,B11"):
        PRESETS["terramind"].for_level_1c().fit(store.fields, store.manifest.recipe)


def test_level_1c_is_recognised_under_a_catalogs_name(study, tmp_path):
    (folder := tmp_path / "S2A_30UVD_20230614_0_L1C").mkdir()
    profile = {"height": 16, "width": 16, "count": 1, "dtype": "uint16", "crs": "EPSG:32630"}
    profile["transform"] = rasterio.Affine(10, 0, study[1].west, 0, -10, study[1].north)
    for band in LEVEL_2A:
        with rasterio.open(folder / f"{band}.tif", "w", **profile) as file:
            file.write(np.full((1, 16, 16), 2000, "uint16"))
    options = {"bands": LEVEL_2A, "scale": "reflectance", "offset": 0, "crs": "EPSG:32630"}
    store = chipmill.extract(study[0] / "points.csv", folder, tmp_path / "s", **options)
    with pytest.raises(InputError, match="they lack B10"):
        task_of(store, {}, "terramind")
    assert level_of(store.manifest.scenes) == "L1C"


def test_chips_without_a_date():
    dates = np.array(["NaT", "2024-01-01"], "M8[s]")
    chips = Whereabouts(acquired=dates, lon=np.ones(2), lat=np.ones(2), pixel_metres=np.ones(2))
    assert clay_coordinates(chips)["time"].any(axis=1).tolist() == [False, True]
    with pytest.raises(InputError, match="a date for every chip or for none"):
        prithvi_coordinates(chips)
    assert list(prithvi_coordinates(replace(chips, acquired=dates[[0, 0]]))) == ["location_coords"]
    assert prithvi_coordinates(chips.take([1]))["temporal_coords"].tolist() == [[[2024, 1]]]


def test_prithvis_settings_take_landsats_bands_of_the_same_colours(tmp_path, cut_ground):
    (folder := tmp_path / "scenes").mkdir()
    profile = {"height": SIDE, "width": SIDE, "count": 1, "dtype": "uint16", "crs": "EPSG:32630"}
    profile["transform"] = rasterio.Affine(30, 0, WEST, 0, -30, NORTH)
    values = {f"SR_B{n}": round((n / 20 + 0.2) / 2.75e-5) for n in range(1, 8)} | {
        "QA_PIXEL": 21824
    }
    for band, value in values.items():
        path = folder / f"LC08_L2SP_203023_20200601_20200824_02_T1_{band}.TIF"
        with rasterio.open(path, "w", **profile) as file:
            file.write(np.full((1, SIDE, SIDE), value, "uint16"))
    preset = PRESETS["prithvi"]
    image = batch_of(task_of(cut_ground(metres=30, **preset.settings), {}, "prithvi"))["image"]
    (hls,) = preset.optical
    np.testing.assert_allclose(
        image[0, :, 0, 0, 0] * hls.std + hls.mean, np.arange(2, 8) * 500, atol=1
    )
