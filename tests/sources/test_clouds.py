"""Each sensor's cloud mask, masks that the user names, the buffer, and scenes without a mask."""

import numpy as np
import pytest
import rasterio

import chipmill
from chipmill.errors import InputError
from support.ground import COLS, ROWS, SIDE, chips
from support.imagery import NORTH, WEST, item, write_flat, write_json, write_tif
from support.tiles import write_csv

JP2 = {"driver": "JP2OpenJPEG", "quality": 100, "reversible": True}
JUNE = {"bands": "red", "dates": "2021-06", "composite": "median"}
# Each of 16 × 16 squares of 60 m takes one of a mask's values.
PICK = np.random.default_rng(3).integers(0, 420, (SIDE // 6, SIDE // 6))


def flat(value, dtype="uint16", side=SIDE):
    return np.full((side, side), value, dtype)


def fine(coarse, times=6):
    return np.kron(coarse, np.ones((times, times), coarse.dtype))


def write_l1c(folder, day, red, mask):
    time = f"202106{day}T101559"
    granule = folder / f"S2A_MSIL1C_{time}_N0300_R065_T30UVD_{time}.SAFE/GRANULE/L1C_T30UVD_{time}"
    write_tif(granule / f"IMG_DATA/T30UVD_{time}_B04.tif", red)
    planes = np.uint8([mask == 1, mask == 2, mask == 3])
    write_tif(granule / "QI_DATA/MSK_CLASSI_B00.jp2", planes, metres=60, **JP2)


def write_export(folder, day, red, mask):
    pixels = np.uint16([red, fine(mask)])
    write_tif(folder / f"S2_202106{day}.tif", pixels, names=["B4", "QA60"], nodata=0)


def write_theia(folder, day, red, mask):
    name = f"SENTINEL2A_202106{day}-101559-024_L2A_T30UVD_C_V3-1"
    write_tif(folder / name / f"{name}_FRE_B4.tif", np.int16(red), nodata=-10_000)
    write_tif(folder / name / f"MASKS/{name}_CLM_R1.tif", fine(np.uint8(mask)))
    write_tif(folder / name / f"MASKS/{name}_CLM_R2.tif", flat(3, "uint8", 48), metres=20)


def write_force(folder, day, red, mask):
    name = f"202106{day}_LEVEL2_SEN2A"
    write_tif(folder / f"{name}_BOA.tif", np.int16([red, red]), names=["RED", "NIR"], nodata=-9999)
    write_tif(folder / f"{name}_QAI.tif", fine(np.int16(mask)), nodata=1)


def write_plain(folder, day, red, mask, name="cloud_prob"):
    write_tif(folder / f"site_202106{day}_B04.tif", red)
    if mask is not None:
        write_tif(folder / f"site_{name}_202106{day}.tif", np.uint8(mask), metres=60)


def write_stack(folder, day, red, mask):
    pixels = np.float32([fine(mask) / 100, red / 10_000])
    write_tif(folder / f"S2_202106{day}.tif", pixels, names=["cs_cdf", "B4"])


def write_item(folder, day, red, mask):
    write_tif(folder / day / "B04.tif", red)
    write_tif(folder / day / "probability.tif", np.uint8(mask), metres=60)
    stated = item(day, offset=0, properties={"datetime": f"2021-06-{day}T10:00:00Z"})
    assets = {"red": stated["assets"]["red"], "cloud": {"href": "probability.tif"}}
    write_json(folder / day / "item.json", stated | {"assets": assets})


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("write", "named", "clear", "hidden"),
    [
        (write_l1c, None, [0, 3], [1, 2]),
        (write_export, None, [0], [1024, 2048]),
        (write_theia, None, [0], [3, 11, 33, 16, 128]),
        (write_force, None, [0, 16, 32, 64], [1, 2, 4, 6, 8]),
        (write_plain, "cloud_prob", [0], [1, 255]),
        (write_plain, "Cloud-Prob:7,40-100,bit7", [0, 39, 101], [7, 40, 100, 129]),
        (write_stack, "cs_cdf:0-0.6", [61, 100], [0, 60]),
        (write_item, "cloud:50-100", [0, 49], [50]),
    ],
)
def test_a_median_takes_only_what_the_mask_calls_clear(
    tmp_path, cut_ground, caplog, write, named, clear, hidden
):
    values = np.array(clear + hidden)
    mask = values[PICK % len(values)]
    write(tmp_path / "scenes", "05", flat(500), np.full_like(mask, clear[-1]))
    write(tmp_path / "scenes", "15", flat(700), mask)
    write(tmp_path / "scenes", "25", flat(8000), np.full_like(mask, hidden[-1]))
    store = cut_ground(**JUNE, cloud_mask=named)
    is_clear = chips([fine(np.isin(mask, clear))])
    assert np.allclose(store["tensors"][:], np.where(is_clear, 0.06, 0.05))
    assert np.array_equal(store["observations"][:], 1 + is_clear[..., 0])
    assert [r.message for r in caplog.records if r.levelname == "WARNING"] == []


def test_one_band_file_of_theia_brings_its_mask(tmp_path, cut_ground):
    write_theia(tmp_path / "scenes", "05", flat(500), np.full_like(PICK, 3))
    store = cut_ground(scenes="scenes/*/*_B4.tif", bands="red")
    assert (store["cloud_fraction"][:] == 1).all()


def test_a_mask_of_cloud_alone_leaves_gaps_and_percentiles_to_others(tmp_path, cut_ground):
    write_l1c(tmp_path / "scenes", "05", flat(500), np.uint8(PICK % 9 == 0))
    write_l1c(tmp_path / "scenes", "15", flat(0), 0 * PICK)
    assert np.allclose(cut_ground(bands="red")["tensors"][:], 0.05)
    with pytest.raises(InputError, match=r"MSK_CLASSI shows only cloud. Use --scale reflectance"):
        cut_ground("percentile", bands="red")


def test_qa60_is_no_mask_in_the_years_that_earth_engine_left_it_empty(tmp_path, cut_ground):
    write_tif(
        tmp_path / "scenes/S2_20230605.tif", np.uint16([flat(500), flat(0)]), names=["B4", "QA60"]
    )
    with pytest.raises(InputError, match="QA60 is empty from 2022-01-25"):
        cut_ground(bands="red", max_cloud=0.5)
    assert np.allclose(cut_ground(bands="red", cloud_mask="QA60")["cloud_fraction"][:], 0)


@pytest.mark.parametrize(
    "settings", [{"composite": "median"}, {"every": "1M"}, {"max_cloud": 0.2}, {"cloud_buffer": 60}]
)
def test_a_scene_without_a_mask_is_not_known_to_be_clear(tmp_path, cut_ground, settings):
    write_plain(tmp_path / "scenes", "05", flat(500), None)
    write_tif(
        tmp_path / "scenes/b_20210615.tif", np.uint16([flat(500), flat(4)]), names=["B4", "SCL"]
    )
    with pytest.raises(InputError, match=r"site.*needs a cloud mask.*--cloud-classes none"):
        cut_ground(bands="red", dates="2021-06", **settings)


def test_a_series_of_scenes_that_all_lack_a_mask_has_no_cloud_fraction(tmp_path, cut_ground):
    write_plain(tmp_path / "scenes", "05", flat(500), None)
    store = cut_ground(bands="red", dates="2021-06", every="1M")
    assert np.allclose(store["tensors"][:], 0.05) and np.isnan(store["cloud_fraction"][:]).all()


def test_cloud_classes_none_takes_every_pixel_as_clear(tmp_path, cut_ground):
    write_plain(tmp_path / "scenes", "05", flat(500), None)
    write_plain(tmp_path / "scenes", "15", flat(700), None)
    assert np.allclose(cut_ground(**JUNE, cloud_classes="none")["tensors"][:], 0.06)


def test_a_scene_without_a_mask_ranks_after_those_that_are_mostly_clear(tmp_path, cut_ground):
    cloud = fine(PICK % 2 == 0)
    pixels = np.uint16([flat(500), np.where(cloud, 9, 4)])
    write_tif(tmp_path / "scenes/b_20210605.tif", pixels, names=["B4", "SCL"])
    write_plain(tmp_path / "scenes", "15", flat(700), None)
    mostly_clear = chips([cloud]).mean(axis=(1, 2, 3)) < 0.5
    assert 0 < mostly_clear.mean() < 1
    red = cut_ground(bands="red")["tensors"][:, 0, 0, 0]
    assert np.allclose(red, np.where(mostly_clear, 0.05, 0.07))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"cloud_mask": "CLM"}, "no CLM file or band, only cloud_prob"),
        ({"cloud_mask": "cloud_prob:>40"}, "list the values of cloud"),
        ({"cloud_mask": "cloud_prob:9-1"}, "list the values of cloud"),
        ({"cloud_mask": ":1"}, "name a band"),
        ({"cloud_mask": "cloud_prob", "cloud_classes": "none"}, "leaves no cloud"),
        ({"cloud_mask": "cloud_prob:1", "cloud_classes": "3"}, "class 9"),
        ({"cloud_buffer": -1}, "metres from 0"),
        ({"where": "platform"}, "PROPERTY=VALUE"),
        ({"where": {"platform": {"like": "a"}}}, "like is not a comparison"),
        ({"where": "platform=a"}, "has no item"),
    ],
)
def test_bad_settings_are_refused(tmp_path, cut_ground, settings, said):
    write_plain(tmp_path / "scenes", "05", flat(500), PICK)
    with pytest.raises(InputError, match=said):
        cut_ground(bands="red", **settings)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("metres", "settings"),
    [
        (100, {"composite": "fill"}),
        (20, {"max_cloud": 1}),
        (750, {"resolution": 20, "max_cloud": 1}),
    ],
)
def test_the_buffer_sees_cloud_outside_the_chip_and_its_block(tmp_path, client, metres, settings):
    # Four blocks of the mask meet at row and column 1024.
    rng, side, size = np.random.default_rng(metres), 1100, 8
    clouds = rng.integers(980, 1070, (3 + 1200 // metres, 2))
    scl = flat(4, "uint8", side)
    scl[tuple(clouds.T)], scl[1030] = 9, 0
    options = {"metres": 20, "tiled": True, "compress": "deflate"}
    write_tif(tmp_path / "scenes/a_20210605_SCL.tif", scl, **options)
    write_tif(tmp_path / "scenes/a_20210605_B04.tif", flat(500, side=side), **options)
    centres = np.r_[rng.integers(940, 1090, (150, 2)), [[1020, 1020], [1028, 1028]]]
    x, y = WEST + 20 * centres[:, 1] + 4, NORTH - 20 * centres[:, 0] - 4
    store = chipmill.extract(
        write_csv(tmp_path / "points.csv", x=x, y=y),
        tmp_path / "scenes",
        tmp_path / "out.zarr",
        **{"crs": "EPSG:32630", "size": size, "bands": "red", "scale": "reflectance", **settings},
        cloud_buffer=metres,
        client=client,
    )
    pixels = centres[:, None, None] - size // 2 + np.moveaxis(np.indices((size, size)), 0, -1)
    distances = 20 * np.linalg.norm(pixels[..., None, :] - np.argwhere(scl == 9), axis=-1).min(-1)
    has_data = pixels[..., 0] != 1030
    assert np.array_equal(store["observations"][:], (distances > metres) & has_data)
    assert np.allclose(store["cloud_fraction"][:], ((distances <= metres) & has_data).mean((1, 2)))


def write_l2a(folder, day):
    name = f"S2A_MSIL2A_202106{day}T101559_N0300_R065_T30UVD_202106{day}T101559"
    write_tif(folder / name / "B04.tif", flat(500))
    write_tif(folder / name / "SCL.tif", flat(4, "uint8"))


def test_l1c_and_l2a_never_share_a_field(tmp_path, cut_ground, client):
    write_l1c(tmp_path / "scenes", "05", flat(900), 0 * PICK)
    write_l2a(tmp_path / "scenes", "05")
    with pytest.raises(InputError, match=r"MSIL1C.* is Level-1C.*MSIL2A"):
        cut_ground(bands="red")
    store = cut_ground(scenes="scenes/*L2A*", bands="red")
    x, y = (np.r_[v, v[:1]] for v in (WEST + (COLS + 0.2) * 10, NORTH - (ROWS + 0.2) * 10))
    points = write_csv(tmp_path / "more.csv", x=x, y=y)
    settings = {"crs": "EPSG:32630", "size": 8, "bands": "red", "append": True, "client": client}
    with pytest.raises(InputError, match=r"MSIL1C.* is Level-1C.*MSIL2A"):
        chipmill.extract(points, tmp_path / "scenes/*L1C*", store.path, **settings)


@pytest.mark.slow
def test_sentinel_2_landsat_and_hls_share_a_series(tmp_path, cut_ground):
    write_l2a(tmp_path / "scenes", "05")
    for name, value, dtype in (
        ("LC08_L2SP_192028_20210715_20210721_02_T1_SR_B4.TIF", 10_000, "uint16"),
        ("LC08_L2SP_192028_20210715_20210721_02_T1_QA_PIXEL.TIF", 21_824, "uint16"),
        ("HLS.L30.T30UVD.2021200T101559.v2.0.B04.tif", 950, "int16"),
        ("HLS.L30.T30UVD.2021200T101559.v2.0.Fmask.tif", 0, "uint8"),
    ):
        write_tif(tmp_path / "scenes" / name, flat(value, dtype, SIDE // 3), metres=30)
    series = JUNE | {"dates": "2021-06/2021-07", "every": "1M", "resolution": 30, "size": 2}
    red = cut_ground(**series)["tensors"][:]
    assert np.allclose(red[:, 0], 0.05) and np.allclose(red[:, 1], (0.075 + 0.095) / 2)


def test_landsat_under_a_bare_name_is_not_taken_for_sentinel_2(tmp_path, cut_ground):
    red = np.random.default_rng(0).integers(8000, 11_000, (SIDE, SIDE), "uint16")
    write_tif(tmp_path / "scenes/B4.tif", red, metres=30)
    with pytest.raises(InputError, match=r"Landsat.*--quantification 10000"):
        cut_ground(bands="red", metres=30)
    store = cut_ground(bands="red", metres=30, quantification=10_000)
    assert np.allclose(store["tensors"][:], chips([red / 10_000]))


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("platform=Sentinel-2A", "a"),
        (["eo:cloud_cover<20", "platform!=sentinel-2a"], "b"),
        ({"eo:cloud_cover": {"gte": 9.5}, "platform": ["sentinel-2b", "sentinel-2c"]}, "c"),
    ],
)
def test_where_keeps_the_scenes_whose_items_match(tmp_path, cut_ground, where, kept):
    for name, platform, cloud in ("a", "2a", 5), ("b", "2b", 9), ("c", "2b", 100):
        properties = {"platform": f"sentinel-{platform}", "eo:cloud_cover": cloud}
        folder = write_flat(tmp_path / "scenes" / name, side=SIDE)
        write_json(folder / "item.json", item(name, offset=0, properties=properties))
    store = cut_ground("raw", bands="red", where=where)
    assert [scene["id"] for scene in store.attributes["scenes"]] == [kept]
    with pytest.raises(InputError, match=r"no item has platform=2c.*sentinel-2a, sentinel-2b"):
        cut_ground(where="platform=2c")


def test_a_radar_composite_says_when_it_mixes_orbits(tmp_path, cut_ground, caplog):
    items = []
    for day, orbit, value in ("05", "ascending", 0.1), ("06", "descending", 0.3):
        write_tif(tmp_path / f"{day}.tif", flat(value, "float32"))
        stated = {"datetime": f"2021-06-{day}T05:00:00Z", "sat:orbit_state": orbit}
        stated["sar:polarizations"] = ["VV"]
        items.append(item(day, properties=stated) | {"assets": {"vv": {"href": f"{day}.tif"}}})
    source = write_json(tmp_path / "radar.json", {"type": "FeatureCollection", "features": items})

    def cut(**keys):
        layer = {"source": source, "timed": True, "composite": "median", **keys}
        return cut_ground(None, scenes=None, dates="2021-06", layers={"vv": layer})["vv"][:]

    assert np.allclose(cut(where={"sat:orbit_state": "descending"}), 0.3)
    assert "orbits" not in caplog.text
    assert np.allclose(cut(), 0.2)
    assert "mixes radar orbits" in caplog.text and ".where=sat:orbit_state=" in caplog.text


@pytest.mark.slow
def test_a_real_series_is_masked_by_its_own_band(tmp_path, shared_data, client):
    files = sorted((shared_data / "slovenia-series").glob("ndvi_2017*.tif"))
    series = []
    for file in files:
        with rasterio.open(file) as dataset:
            ndvi, cloud = dataset.read(window=((42, 58), (42, 58)))
            series.append(np.where(cloud, np.nan, ndvi * dataset.scales[0]))
            x, y = dataset.transform @ (50.2, 50.2)
    assert np.isnan(series).any()
    layer = {"source": shared_data / "slovenia-series", "bands": "NDVI", "cloud_mask": "CLM"}
    store = chipmill.extract(
        write_csv(tmp_path / "points.csv", x=[x], y=[y]),
        out=tmp_path / "out.zarr",
        crs="EPSG:32633",
        dates="2017",
        layers={"ndvi": layer | {"timed": True, "composite": "median"}},
        client=client,
    )
    within = 0.5 if store["ndvi"].dtype.kind == "i" else 1e-6
    assert np.allclose(store["ndvi"][0, ..., 0], np.nanmedian(series, axis=0), atol=within)


def test_a_store_that_has_scenes_without_masks_can_be_run_again(
    tmp_path, cut_ground, client, caplog, monkeypatch
):
    write_plain(tmp_path / "scenes", "05", flat(500), None)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("chipmill.pipeline.plan.coverage.missing_masks", lambda *_: [])
        store = cut_ground(**JUNE)
    job = tmp_path / "points.csv", tmp_path / "scenes", store.path
    chipmill.extract(*job, **JUNE, crs="EPSG:32630", size=8, client=client)
    assert "still counts as clear" in caplog.text
    write_plain(tmp_path / "scenes", "15", flat(700), None)
    with pytest.raises(InputError, match="needs a cloud mask"):
        chipmill.extract(*job, **JUNE, crs="EPSG:32630", size=8, client=client)


def test_esas_cloud_probability_can_be_the_mask(tmp_path, shared_data, client):
    (safe,) = (shared_data / "safe").glob("*T56LMM*")
    with rasterio.open(next(safe.rglob("MSK_CLDPRB_20m.jp2"))) as dataset:
        row, col = np.argwhere(dataset.read(1, out_shape=(344, 344)) >= 40)[0] * 16
        row, col = np.clip([row, col], 32, 5400)
        cloud = dataset.read(1, window=((row - 32, row + 32), (col - 32, col + 32))) >= 40
        x, y = dataset.transform @ (col + 0.2, row + 0.2)
    points = write_csv(tmp_path / "points.csv", x=[x], y=[y])
    settings = {"crs": "EPSG:32756", "size": 64, "bands": "B11", "scale": "raw", "client": client}
    store = chipmill.extract(
        points, safe, tmp_path / "out.zarr", cloud_mask="MSK_CLDPRB:40-100", **settings
    )
    assert store["cloud_fraction"][0] == cloud.mean() > 0
