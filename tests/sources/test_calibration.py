"""A scale or an offset that the pixels contradict is corrected, or else the run is refused."""

import json
import shutil

import numpy as np
import pytest
import rasterio

import chipmill
from chipmill.errors import InputError
from chipmill.io.blocks import BlockReader
from chipmill.sources import Sampler, calibrated, find_products, open_scene
from support.blocks import LOSSLESS
from support.ground import DN, chips
from support.imagery import NORTH, WEST, item, make_safe, write_json, write_tif
from support.tiles import write_csv

OLD, NEW = "T30UVD_20210612T101559", "T30UVD_20230612T101559"
BASELINE = "S2A_MSIL2A_20200301T090901_N0500_R050_T30UVD_20230630T033416"
# Blue, red, near infrared and the SCL class, as reflectance × 10,000.
GROUNDS = {
    "forest": (250, 300, 3500, 4),
    "bare field": (1000, 1200, 2000, 5),
    "haze": (1050, 1100, 3500, 4),
    "desert": (1800, 3500, 4500, 5),
    "cloud": (7000, 7000, 7500, 9),
}


def write_scene(folder, name, ground="forest", added=0, *, scl=True, jp2=False, side=96):
    """Write a scene of one kind of ground, and return its true red."""
    *means, kind = GROUNDS[ground]
    noise = np.random.default_rng(0).integers(-50, 50, (side, side))
    layers = {
        band: mean + noise + added for band, mean in zip(("B02", "B04", "B08"), means, strict=True)
    }
    if scl:
        layers["SCL"] = np.full((side, side), kind)
    for band, pixels in layers.items():
        path = folder / f"{name}_{band}.{'jp2' if jp2 else 'tif'}"
        write_tif(path, pixels.astype("uint16"), **(LOSSLESS if jp2 else {}))
    return means[1] + noise


def offsets(source, bands=("B04", "B08"), fallback=None, **options):
    scenes = [open_scene(product, bands, **options) for product in find_products([source])]
    return [
        scene.bands[0].offset for scene in calibrated(scenes, Sampler(), fallback_offset=fallback)
    ]


@pytest.fixture
def reads(monkeypatch):
    seen, read = [], BlockReader.read
    monkeypatch.setattr(BlockReader, "read", lambda *given: seen.append(given) or read(*given))
    return seen


@pytest.mark.parametrize("name", [OLD, NEW, BASELINE, "site"])
@pytest.mark.parametrize("added", [0, 1000])
@pytest.mark.parametrize("bands", [("B04", "B08"), ("B08",)])
def test_vegetation_shows_the_offset_whatever_the_name_and_the_bands(tmp_path, name, added, bands):
    write_scene(tmp_path, name, added=added)
    assert offsets(tmp_path, bands) == [-added]
    assert offsets(tmp_path, bands, offset=-7) == [-7]


@pytest.mark.parametrize(
    ("name", "ground", "added", "options", "wanted"),
    [
        (NEW, "desert", 0, {}, 0),  # a date alone is no evidence
        (NEW, "desert", 1000, {"jp2": True}, -1000),
        (NEW, "forest", 0, {"jp2": True}, 0),
        (OLD, "desert", 0, {"jp2": True}, 0),
        (BASELINE, "forest", 1000, {"scl": False}, -1000),
        (BASELINE.replace("N0500", "N0214"), "haze", 0, {}, 0),
        (BASELINE, "desert", 1000, {}, "no pixel is dark enough"),
        (NEW, "bare field", 0, {}, "bare ground or haze"),
        (OLD, "forest", 1000, {"scl": False}, -1000),
        (OLD, "bare field", 0, {"scl": False}, "bare ground or haze"),
    ],
)
def test_weaker_evidence_needs_a_clue_or_the_flag(tmp_path, name, ground, added, options, wanted):
    write_scene(tmp_path, name, ground, added, **options)
    if isinstance(wanted, str):
        with pytest.raises(InputError, match=f"{wanted}.*--fallback-offset"):
            offsets(tmp_path)
        assert offsets(tmp_path, fallback=-added) == [-added]
    else:
        assert offsets(tmp_path) == [wanted]


@pytest.mark.parametrize("added", [0, 1000])
def test_a_scene_that_shows_nothing_follows_the_others_of_its_time(tmp_path, added):
    write_scene(tmp_path, OLD)
    write_scene(tmp_path, OLD.replace("0612", "0617"), "cloud")
    write_scene(tmp_path, NEW, added=added)
    write_scene(tmp_path, NEW.replace("0612", "0617"), "cloud", added)
    assert offsets(tmp_path) == [0, 0, -added, -added]


@pytest.mark.parametrize(
    ("ground", "added", "scl"),
    [("haze", 0, True), ("forest", 1000, False), ("bare field", 0, True)],
)
def test_weak_evidence_among_corrected_scenes_is_refused_by_name(tmp_path, ground, added, scl):
    write_scene(tmp_path, NEW, scl=scl)
    write_scene(tmp_path, odd := NEW.replace("0612", "0617"), ground, added, scl=scl)
    with pytest.raises(InputError, match=f"^{odd} .*bare ground or haze"):
        offsets(tmp_path)
    assert offsets(tmp_path, fallback=-added) == [0, -added]


def test_much_vegetation_shows_the_offset_even_among_corrected_scenes(tmp_path):
    write_scene(tmp_path, NEW)
    write_scene(tmp_path, NEW.replace("0612", "0617"), added=1000, side=400)
    assert offsets(tmp_path) == [0, -1000]


def test_a_files_own_tag_states_the_offset(tmp_path):
    write_scene(tmp_path, NEW, "desert", 1000)
    for path in tmp_path.iterdir():
        with rasterio.open(path, "r+") as file:
            file.update_tags(BOA_ADD_OFFSET="-1000")
    assert offsets(tmp_path) == [-1000]


def test_a_gap_in_the_clouds_is_found_anywhere_in_the_sample(tmp_path):
    write_scene(tmp_path, NEW, "cloud", 1000, side=1200)
    for band, value in zip(("B02", "B04", "B08", "SCL"), (1250, 1300, 4500, 4), strict=True):
        with rasterio.open(tmp_path / f"{NEW}_{band}.tif", "r+") as file:
            file.write(np.full((20, 20), value, "uint16"), 1, window=((1100, 1120), (30, 50)))
    assert offsets(tmp_path) == [-1000]


def item_at(folder, day, added, ground="forest", **options):
    write_scene(folder, "a", ground, added)
    options["properties"] = {"datetime": f"{day}T10:17:00Z", **options.get("properties", {})}
    return write_json(folder / "item.json", item(link=lambda name: f"a_{name}", **options))


@pytest.mark.parametrize(
    ("day", "flag", "ground", "added"),
    [
        ("2022-02-10", False, "forest", 1000),
        ("2022-02-10", False, "desert", 1000),
        ("2022-02-10", False, "forest", 0),
        ("2022-02-10", True, "desert", 0),
        ("2022-02-28", False, "desert", 0),
        ("2025-03-02", False, "desert", 0),
        ("2020-03-02", False, "desert", 0),
    ],
)
def test_earth_searchs_flag_counts_only_in_early_2022(tmp_path, day, flag, ground, added):
    properties = {"earthsearch:boa_offset_applied": flag, "s2:processing_baseline": "04.00"}
    assert offsets(item_at(tmp_path, day, added, ground, properties=properties)) == [-added]


@pytest.mark.parametrize(("stated", "added"), [(-0.1, 0), (0, 1000)])
def test_a_stated_offset_that_the_pixels_contradict_is_refused(tmp_path, stated, added):
    with pytest.raises(InputError, match=f"^item .*--fallback-offset {-added}"):
        offsets(item_at(tmp_path, "2023-06-12", added, offset=stated))
    assert offsets(tmp_path, fallback=-added) == [-added]
    assert offsets(item_at(tmp_path, "2023-06-12", 1000 - added, offset=stated)) == [added - 1000]


def test_esas_products_are_not_sampled_and_a_plain_scene_hardly(tmp_path, reads):
    assert offsets(make_safe(tmp_path / "esa", side=96)) == [-1000]
    assert not reads
    write_scene(tmp_path / "plain", NEW, side=2100)
    assert offsets(tmp_path / "plain") == [0]
    assert len(reads) <= 2 * 4 * 2  # bands, windows, and blocks under a window


def test_a_series_across_2022_keeps_its_reflectance(tmp_path, cut_ground):
    red = write_scene(tmp_path / "scenes", OLD)
    write_scene(tmp_path / "scenes", NEW, added=1000)
    store = cut_ground(bands="B04", dates="2021/2023", every="2Y", dtype="int16")
    for step in range(2):
        assert np.array_equal(store["tensors"][:, step], chips([red]))
    assert [each["offset_source"] for each in store.attributes["scenes"]] == ["its pixels"] * 2


def test_the_offset_does_not_depend_on_the_rows(tmp_path, client):
    write_scene(tmp_path / "scenes", NEW, added=1000)
    with rasterio.open(tmp_path / f"scenes/{NEW}_B04.tif", "r+") as file:
        file.write(np.full((20, 20), 5000, "uint16"), 1, window=((0, 20), (0, 20)))
    points = write_csv(tmp_path / "p.csv", x=[WEST + 100], y=[NORTH - 100])
    job = {"crs": 32630, "bands": "B04", "dtype": "int16", "client": client}
    store = chipmill.extract(points, tmp_path / "scenes", tmp_path / "o.zarr", **job)
    assert np.unique(store["tensors"][:]).tolist() == [4000]


def test_a_rerun_keeps_the_fallback_offset(tmp_path, client):
    red = write_scene(tmp_path / "scenes", NEW, "desert", 1000)
    points = write_csv(tmp_path / "p.csv", x=[WEST + 80], y=[NORTH - 80])
    job = {"crs": 32630, "bands": "B04", "dtype": "int16", "client": client}
    for flags, error in [({}, 1000), ({"fallback_offset": -1000}, 0), ({}, 0)]:
        store = chipmill.extract(points, tmp_path / "scenes", tmp_path / "o.zarr", **job, **flags)
        assert np.array_equal(store["tensors"][0, ..., 0], red[:16, :16] + error)


@pytest.mark.parametrize("stated", [False, True])
def test_reflectance_from_0_to_1_is_recognised(tmp_path, cut_ground, stated):
    path = write_tif(tmp_path / "scenes/B04.tif", (DN[0] / 10_000).astype("float32"))
    if stated:  # as when the tags outlive a conversion
        with rasterio.open(path, "r+") as file:
            file.scales, file.offsets = [1e-4], [-0.1]
    assert np.array_equal(cut_ground(bands="B04", dtype="int16")["tensors"][:], chips(DN[:1]))


def test_floats_take_an_offset_only_on_their_own_scale(tmp_path, cut_ground):
    red = write_scene(tmp_path / "scenes", NEW, added=1000)
    for band in ("B02", "B04", "B08"):
        with rasterio.open(path := tmp_path / f"scenes/{NEW}_{band}.tif") as file:
            pixels = file.read(1)
        write_tif(path, (pixels / 10_000).astype("float32"))
    with pytest.raises(InputError, match="would ruin"):
        cut_ground(bands="B04", offset=-1000)
    with pytest.raises(InputError, match="--fallback-offset -1000"):
        cut_ground(bands="B04")
    store = cut_ground(bands="B04", dtype="int16", fallback_offset=-1000)
    assert np.array_equal(store["tensors"][:], chips([red]))


def test_raw_values_need_no_offset(tmp_path, cut_ground, caplog):
    red = write_scene(tmp_path / "scenes", NEW, "bare field")
    assert np.array_equal(cut_ground("raw", bands="B04")["tensors"][:], chips([red]))
    assert "--fallback-offset" in caplog.text


@pytest.mark.slow
def test_real_scenes_without_their_metadata(shared_data, tmp_path):
    irish = next(shared_data.glob("safe/*T29UNU*"))
    (tmp_path / "esa").mkdir()
    for path in irish.rglob("*.jp2"):
        shutil.copy(path, tmp_path / "esa")
        # As if it were an old scene that was reprocessed, and saved as GeoTIFF.
        with rasterio.open(path) as file:
            name = path.with_suffix(".tif").name.replace("_2022", "_2019")
            place = {"crs": file.crs, "transform": file.transform}
            write_tif(tmp_path / "converted" / name, file.read(1), **place)
    assert offsets(tmp_path / "esa", ["B8A"]) == offsets(tmp_path / "converted", ["B8A"]) == [-1000]
    series = shutil.copytree(shared_data / "s2-series-33TWM", tmp_path / "series")
    for path in series.glob("*/*.json"):
        text = json.loads(path.read_text())
        text["properties"]["earthsearch:boa_offset_applied"] = False
        write_json(path, text)
    assert offsets(series) == [0] * 4
    for path in series.glob("*/*.json"):
        path.unlink()
    assert offsets(series) == [0] * 4
    for path in shared_data.glob("flanders-series/s2/*.tif"):
        (tmp_path / "renamed").mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / "renamed" / path.name.replace("openEO", "field"))
    assert offsets(tmp_path / "renamed") == [0] * 12
    for year, added in (2021, 0), (2023, 1000):  # Bolzano, without SCL
        for band in ("B04", "B08"):
            with rasterio.open(shared_data / f"bolzano/{band}_10m.tif") as file:
                write_tif(tmp_path / f"bolzano/{year}-06-12/{band}.tif", file.read(1) + added)
    assert offsets(tmp_path / "bolzano") == [0, -1000]
