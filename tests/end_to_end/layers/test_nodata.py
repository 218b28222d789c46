"""What is missing, and in which units, from the file to every reader."""

import json

import numpy as np
import pytest
import rasterio
import xarray
from rasterio import Affine
from rasterio.enums import ColorInterp
from rasterio.warp import reproject

import chipmill
from chipmill import transforms as T
from support.server import serve
from support.warping import write

WEST, NORTH = 500_000.0, 5_900_000.0
GRID = Affine(10, 0, WEST, 0, -10, NORTH)
MIDDLE = [WEST + 40], [NORTH - 40]  # of a raster of 8 pixels a side
RAMP = np.arange(64).reshape(8, 8)


def pack(path, scales, offsets):
    with rasterio.open(path, "r+") as file:
        file.scales, file.offsets = scales, offsets
    return path


def seen(store, name="a"):
    """The first row's first band, with NaN for nodata."""
    return store.to_xarray()[name].values[0, ..., 0]


def mapped(store, name, path):
    """A field's map in physical units, as (y, x, band)."""
    with rasterio.open(chipmill.mosaic(store, name, path)) as file:
        pixels = np.moveaxis(file.read(masked=True).astype(float).filled(np.nan), 0, -1)
        return pixels * file.scales + file.offsets


FILLS = {"uint16": 65535, "int16": -9999, "int32": -(2**31), "float32": -3.4e38, "float64": -9999}
DTYPES = ["uint8", "int8", *FILLS]


def random_file(rng, path, dtype, marking, bands, transform):
    """Write a file with gaps and a black strip. Return its fill, if GDAL cannot know of that."""
    pixels = rng.integers(0, 100, (bands, 24, 24)).astype(dtype)
    if dtype == "uint8":
        pixels[:, rng.random((24, 24)) < 0.1] = 255
    pixels[:, :, -5:] = 0
    gaps = rng.random((24, 24)) < 0.2
    fill = {"tag": rng.choice([101, 102]), "key": 111, "usual": FILLS.get(dtype)}.get(marking)
    if marking == "nan" and "float" in dtype:
        pixels[:, gaps] = np.nan
    elif fill is not None:
        pixels[:, gaps] = fill
    tag = fill if marking == "tag" else None
    write(path, pixels, transform, nodata=tag, photometric="MINISBLACK")
    if marking == "mask":
        with rasterio.open(path, "r+") as file:
            file.write_mask(~gaps)
    if rng.random() < 0.4:
        pack(path, rng.choice([0.02, 0.5, 3], bands), rng.choice([-7.5, 273.15], bands))
    return fill if marking in ("key", "usual") else None


def as_gdal_sees(path, fill, shape):
    """Return a file's physical values on `GRID`, as (y, x, band)."""
    with rasterio.open(path) as file:
        raw = file.read(masked=True)
        if fill is not None:
            raw = np.ma.masked_equal(raw, raw.dtype.type(fill))
        scales, offsets = np.reshape([file.scales, file.offsets], (2, -1, 1, 1))
        values, warped = raw.astype(float).filled(np.nan), np.full((file.count, *shape), np.nan)
        places = {"src_transform": file.transform, "src_crs": file.crs, "dst_crs": file.crs}
        reproject(values, warped, dst_transform=GRID, dst_nodata=np.nan, **places)
    return np.moveaxis(warped * scales + offsets, 0, -1)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(21))
def test_every_reader_agrees_with_gdal(cut, tmp_path, seed):
    """Values agree to within 1e-6 of their size, statistics to 1e-4, and gaps exactly."""
    rng = np.random.default_rng(seed)
    bands, has_key = int(rng.integers(1, 4)), seed % 5 == 0
    expected, collar = np.full((32, 48, bands), np.nan), np.zeros((32, 48, 1), bool)
    for number, left in enumerate([0, 14.25 if seed % 3 == 0 else 14]):
        dtype = DTYPES[seed % 7] if rng.random() < 0.7 else str(rng.choice(DTYPES))
        marking = "key" if has_key else str(rng.choice(["tag", "mask", "nan", "usual", "none"]))
        path, place = tmp_path / f"tiles/{number}.tif", GRID @ Affine.translation(left, 3 * number)
        fill = random_file(rng, path, dtype, marking, bands, place)
        values = as_gdal_sees(path, fill, (32, 48))
        expected = np.where(np.isnan(expected) | (collar & ~np.isnan(values)), values, expected)
        if marking in ("nan", "usual", "none"):
            collar = (values == 0).all(axis=-1, keepdims=True)
    area = write(tmp_path / "area.tif", np.ones((32, 48), "uint8"), GRID)
    layer = {"source": tmp_path / "tiles", "resampling": "nearest", "nodata": has_key * 111 or None}
    store = cut(area=area, layers={"ground": area, "a": layer})
    chips = expected.reshape(2, 16, 3, 16, bands).swapaxes(1, 2).reshape(6, 16, 16, bands)

    stored, mark = store["a"][:], store.fields["a"].nodata
    copy = xarray.open_zarr(chipmill.export(store, tmp_path / "copy.zarr"), chunks=None)
    plain = xarray.open_zarr(store.path, chunks=None)
    for values in (np.where(stored == mark, np.nan, stored), store.to_xarray().a, copy.a, plain.a):
        np.testing.assert_allclose(values, chips, rtol=1e-6)
    np.testing.assert_allclose(mapped(store, "a", tmp_path / "map.tif"), expected, rtol=1e-6)

    mean, std = (reduce(chips, axis=(0, 1, 2)) for reduce in (np.nanmean, np.nanstd))
    np.testing.assert_allclose(copy.a.mean(["seq", "y", "x"]), mean, rtol=1e-4)
    statistics = chipmill.stats(store, fields=["a"])["a"]
    np.testing.assert_allclose([statistics.mean, statistics.std], [mean, std], rtol=1e-4)
    (batch,) = chipmill.Loader(store, fields=["a"], shuffle=False, transforms=T.Normalize())
    np.testing.assert_allclose(batch["a"], np.nan_to_num((chips - mean) / std), atol=1e-4)


@pytest.mark.parametrize("flag", ["layer", "label"])
def test_0_and_255_are_values_in_a_file_that_marks_nothing(cut, tmp_path, flag):
    pixels = np.eye(8, dtype="uint8") * 255
    path = write(tmp_path / "a.tif", pixels, GRID)
    store = cut([WEST + 60], [NORTH - 40], size=8, **{flag: {"a": path}})
    expected = np.c_[pixels[:, 2:], np.full((8, 2), np.nan)]
    np.testing.assert_array_equal(seen(store), expected)
    np.testing.assert_array_equal(mapped(store, "a", tmp_path / "map.tif")[..., 0], expected)
    if flag == "label":
        (batch,) = chipmill.Loader(store, categorical=["a"])
        np.testing.assert_array_equal(batch["a"].squeeze(), np.nan_to_num(expected / 255, nan=-1))
    else:
        (batch,) = chipmill.Loader(store, transforms=T.Scale())
        np.testing.assert_array_equal(batch["a"][0, :, :6, 0], pixels[:, 2:] / 255)


def test_a_tagged_0_is_missing_in_each_band_alone(cut, tmp_path):
    pixels = np.stack([RAMP + 100, np.where(RAMP < 24, 0, RAMP + 500)]).astype("uint16")
    with rasterio.open(write(tmp_path / "a.tif", pixels, GRID, nodata=0)) as file:
        expected = np.moveaxis(file.read(masked=True).astype(float).filled(np.nan), 0, -1)
    store = cut(*MIDDLE, size=8, layer={"a": file.name})
    np.testing.assert_array_equal(store.to_xarray().a[0], expected)
    np.testing.assert_array_equal(mapped(store, "a", tmp_path / "map.tif"), expected)
    mean, std = (reduce(expected, axis=(0, 1)) for reduce in (np.nanmean, np.nanstd))
    statistics = chipmill.stats(store)
    np.testing.assert_allclose([statistics.mean, statistics.std], [mean, std], rtol=1e-5)
    for before in ([], [lambda pixels: pixels]):
        (batch,) = chipmill.Loader(store, transforms=[*before, T.Normalize()])
        np.testing.assert_allclose(batch["a"][0], np.nan_to_num((expected - mean) / std), atol=1e-4)


def test_files_in_different_units_do_not_meet(cut, tmp_path):
    def month(number, unit):
        path = write(tmp_path / f"t_2020-{number:02}.tif", RAMP.astype("float32"), GRID)
        with rasterio.open(path, "r+") as file:
            file.units = [unit]

    job = {"size": 8, "dates": "2020", "every": "1M", "layer": {"a": tmp_path / "t_*.tif"}}
    month(1, "K"), month(2, "Kelvin")
    chipmill.stats(kelvin := cut(*MIDDLE, **job))
    assert kelvin.manifest.origins["a"]["units"].endswith("in K")
    month(3, "degC")
    celsius = cut(*MIDDLE, size=8, layer={"a": tmp_path / "t_2020-03.tif"})
    with pytest.raises(chipmill.InputError, match="in °C here and in K there"):
        chipmill.Loader(celsius, transforms=T.Normalize(kelvin))
    with pytest.raises(chipmill.InputError, match=r"01\.tif is in K, but .*03\.tif is in degC"):
        cut(*MIDDLE, **job)
    month(1, "W m-2"), month(2, "W/m²"), month(3, "W m**-2")
    assert cut(*MIDDLE, **job).manifest.origins["a"]["units"].endswith("in W m-2")
    chipmill.stats(watts := cut(*MIDDLE, **job))
    month(3, "MW m-2")
    megawatts = cut(*MIDDLE, size=8, layer={"a": tmp_path / "t_2020-03.tif"})
    with pytest.raises(chipmill.InputError, match="in MW m-2 here and in W m-2 there"):
        chipmill.Loader(megawatts, transforms=T.Normalize(watts))
    with pytest.raises(chipmill.InputError, match=r"is in MW m-2.*--layer a\.unit="):
        cut(*MIDDLE, **job)
    job["layer"] = {"a": {"source": str(tmp_path / "t_*.tif"), "unit": "watts"}}
    assert cut(*MIDDLE, **job).manifest.origins["a"]["units"].endswith("in watts")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *[("float32", fill) for fill in (-9999, -32768, -32767, 9.96921e36, 1e20)],
        *[("uint16", 65535), ("int16", -32767)],
    ],
)
def test_a_usual_fill_is_blended_into_nothing_unless_it_is_kept(cut, tmp_path, caplog, dtype, fill):
    caplog.set_level("INFO")
    pixels = np.array([[12, fill]] * 2, dtype)
    path = write(tmp_path / "a.tif", pixels, GRID @ Affine.scale(4))
    store = cut(*MIDDLE, size=8, resolution=10, layer={"a": path})
    np.testing.assert_array_equal(seen(store), np.where(RAMP % 8 < 4, 12, np.nan))
    assert "as data, give `--layer a.nodata=none`" in caplog.text
    assert f"{fill:g}" in store.manifest.origins["a"]["nodata"]
    kept = cut([WEST + 40], [NORTH - 40], size=2, layers={"a": {"source": path, "nodata": "none"}})
    np.testing.assert_array_equal(seen(kept), pixels)


def test_a_tag_near_the_least_float_matches_as_in_gdal(cut, tmp_path):
    pixels = np.where(RAMP < 20, np.finfo("float32").min, RAMP).astype("float32")
    with rasterio.open(write(tmp_path / "a.tif", pixels, GRID, nodata=-3.4e38)) as file:
        expected = file.read(1, masked=True).filled(np.nan)
    assert np.isnan(expected).sum() == 20
    np.testing.assert_array_equal(seen(cut(*MIDDLE, size=8, layer={"a": file.name})), expected)


@pytest.mark.parametrize("bands", [(), (2,)])
def test_alpha_may_follow_any_number_of_bands(cut, tmp_path, bands):
    pixels = np.stack([RAMP] * 5 + [np.tri(8) * 65535]).astype("uint16")
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 8, 8, 6, "EPSG:32630", GRID, "uint16"
    ) as file:
        file.colorinterp = [ColorInterp.gray, *[ColorInterp.undefined] * 4, ColorInterp.alpha]
        file.write(pixels)
    store = cut(*MIDDLE, size=8, layers={"a": {"source": file.name, "bands": bands}})
    assert store["a"].shape[-1] == (len(bands) or 5)
    np.testing.assert_array_equal(seen(store), np.where(np.tri(8), RAMP, np.nan))


def test_a_black_middle_does_not_turn_near_infrared_into_alpha(cut, tmp_path):
    pixels = np.random.default_rng(0).integers(20, 240, (4, 700, 700), "uint8")
    pixels[:, 150:550, 150:550] = 0
    write(tmp_path / "a.tif", pixels, GRID, tiled=True)
    with serve(tmp_path) as server:
        store = cut(*MIDDLE, size=8, layer={"a": tmp_path / "a.tif", "b": server.url("a.tif")})
    for name in "ab":
        np.testing.assert_array_equal(store[name][0], np.moveaxis(pixels[:, :8, :8], 0, -1))


def test_a_remote_sidecar_or_an_item_may_mark_nodata(cut, tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.tif", RAMP.astype("int16"), GRID)
    (tmp_path / "a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand>'
        "</PAMDataset>"
    )
    asset = {"href": "b.tif", "raster:bands": [{"nodata": 7}]}
    item = {"type": "Feature", "id": "b", "assets": {"data": asset}}
    (tmp_path / "b.json").write_text(json.dumps(item))
    with serve(tmp_path) as server:
        store = cut(*MIDDLE, size=8, layer={"a": server.url("a.tif"), "b": tmp_path / "b.json"})
    for name in "ab":
        np.testing.assert_array_equal(seen(store, name), np.where(RAMP == 7, np.nan, RAMP))


def test_a_remote_sidecars_scale_applies_to_a_file_that_has_a_nodata_tag(cut, tmp_path):
    write(tmp_path / "a.tif", RAMP.astype("uint16"), GRID, nodata=7)
    (tmp_path / "a.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1"><Offset>10</Offset><Scale>0.5</Scale>'
        "</PAMRasterBand></PAMDataset>"
    )
    with serve(tmp_path) as server:
        store = cut(*MIDDLE, size=8, layer={"a": server.url("a.tif"), "b": tmp_path / "a.tif"})
    for name in "ab":
        expected = np.where(RAMP == 7, np.nan, RAMP * 0.5 + 10)
        np.testing.assert_array_equal(seen(store, name), expected)


def test_earth_searchs_offset_is_not_applied_twice(cut, tmp_path):
    write(tmp_path / "a.tif", RAMP.astype("uint16"), GRID)
    asset = {"href": "a.tif", "raster:bands": [{"scale": 0.0001, "offset": -0.1}]}
    stated = {"datetime": "2023-06-01T10:00:00Z", "earthsearch:boa_offset_applied": True}
    item = {"type": "Feature", "id": "a", "properties": stated, "assets": {"red": asset}}
    (tmp_path / "a.json").write_text(json.dumps(item))
    store = cut(*MIDDLE, size=8, layer={"a": tmp_path / "a.json"})
    np.testing.assert_allclose(seen(store), RAMP / 10_000, rtol=1e-6)


@pytest.mark.parametrize("shift", [4, 4.25])
def test_a_black_collar_yields_but_a_pixel_with_any_colour_does_not(cut, tmp_path, shift):
    first = np.full((3, 8, 8), 120, "uint8")
    first[:, :, 2:] = 0
    first[2, 0] = 9
    write(tmp_path / "tiles/a.tif", first, GRID)
    write(tmp_path / "tiles/b.tif", first * 0 + 50, GRID @ Affine.translation(shift, 0))
    layer = {"source": tmp_path / "tiles", "resampling": "nearest"}
    layers = {"a": layer} | ({"red": layer | {"bands": 1}} if shift == 4 else {})
    store = cut(*MIDDLE, size=8, layers=layers)
    first[:, 1:, 4:] = 50
    for name in layers:
        np.testing.assert_array_equal(seen(store, name), first[0])


def test_each_date_is_unpacked_by_its_own_scale(cut, tmp_path):
    for day, kelvin, scale, offset in (1, 270, 0.001, 255), (2, 280, 0.002, 290):
        pixels = np.full((8, 8), round((kelvin - offset) / scale), "int16")
        pack(write(tmp_path / f"heat/t_2021-06-0{day}.tif", pixels, GRID), [scale], [offset])
    layer, job = {"source": tmp_path / "heat", "timed": True}, {"dates": "2021-06-01/2021-06-02"}
    store = cut(*MIDDLE, size=8, every="1d", layers={"a": layer}, **job)
    assert store["a"][0][:, 0, 0, 0].tolist() == [270, 280]
    store = cut(*MIDDLE, size=8, layers={"a": layer | {"composite": "median"}}, **job)
    assert np.unique(store["a"][0]).tolist() == [275]
    with pytest.raises(chipmill.InputError, match=r"scale of 0\.002.*Leave out scale=raw"):
        cut(*MIDDLE, size=8, every="1d", layers={"a": layer | {"scale": "raw"}}, **job)


def test_packed_values_keep_their_scale_in_a_map_and_never_meet_physical_ones(cut, tmp_path):
    path = pack(write(tmp_path / "a.tif", RAMP.astype("uint16"), GRID, nodata=0), [0.02], [200])
    job = {"size": 8, "out": tmp_path / "out.zarr"}
    store = cut(*MIDDLE, layers={"a": {"source": path, "scale": "raw"}}, **job)
    np.testing.assert_array_equal(store["a"][0][..., 0], RAMP.astype("uint16"), strict=True)
    expected = np.where(RAMP == 0, np.nan, RAMP * 0.02 + 200)
    np.testing.assert_allclose(mapped(store, "a", tmp_path / "map.tif")[..., 0], expected)

    more = [WEST + 40] * 2, [NORTH - 40] * 2
    with pytest.raises(chipmill.InputError, match="again without --append"):
        cut(*more, layer={"a": path}, append=True, **job)
    cut(*MIDDLE, layer={"a": path}, **job)
    store = cut(*more, layer={"a": path}, append=True, **job)
    np.testing.assert_allclose(store["a"][:][..., 0], [expected] * 2, rtol=1e-6)


def test_the_keys_crs_nodata_and_dtype(cut, tmp_path):
    path = write(tmp_path / "a.tif", RAMP.astype("int32") * 5, GRID, crs=None)

    def run(**keys):
        return cut(*MIDDLE, size=8, layers={"a": {"source": path, "crs": 32630} | keys})

    store = run(nodata=[10, 15], dtype="int16")
    assert store["a"].dtype == "int16"
    np.testing.assert_array_equal(seen(store), np.where(np.isin(RAMP, (2, 3)), np.nan, RAMP * 5))
    np.testing.assert_array_equal(seen(run(dtype="float16")), RAMP * 5)
    for keys, fault in [
        ({"crs": None}, "no CRS.*--layer NAME.crs="),
        ({"crs": "moon"}, "not a known CRS"),
        ({"nodata": 0.5}, "no value of int32"),
        ({"nodata": "sea"}, "give a number"),
        ({"dtype": "uint8"}, "315, which uint8 cannot hold"),
    ]:
        with pytest.raises(chipmill.ChipmillError, match=fault):
            run(**keys)


def test_a_scenes_fill_is_missing_and_nodata_names_others(cut, tmp_path):
    pixels = np.where(RAMP < 30, 65535, RAMP * 40).astype("uint16")
    write(tmp_path / "scenes/B04.tif", pixels, GRID)
    job = {"scenes": tmp_path / "scenes", "bands": "B04", "size": 8, "scale": "raw"}
    for nodata, missing in (None, [65535]), ("none", []), ("65535,2000", [65535, 2000]):
        store = cut(*MIDDLE, nodata=nodata, **job)
        expected = np.where(np.isin(pixels, missing), np.nan, pixels)
        np.testing.assert_array_equal(seen(store, "tensors"), expected)
    with pytest.raises(chipmill.InputError, match="another job"):
        cut(*MIDDLE, out=store.path, **job)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [
        {"scale": "fixed", "dtype": "uint8"},
        {"dtype": "int16"},
        {"scale": "reflectance"},
        {"scale": "reflectance", "dtype": "float16", "composite": "median"},
    ],
)
def test_dark_water_is_data_and_a_gap_is_not(cut, tmp_path, settings):
    pixels = np.where(RAMP < 8, 0, np.where(RAMP < 30, 1000, 4000)).astype("uint16")
    write(tmp_path / "scenes/2021-06-15/B08.tif", pixels, GRID)
    write(tmp_path / "scenes/2021-06-15/SCL.tif", np.full((8, 8), 6, "uint8"), GRID)
    job = {"scenes": tmp_path / "scenes", "bands": "nir", "size": 8, "offset": -1000}
    store = cut(*MIDDLE, **job, **settings)
    copy = xarray.open_zarr(chipmill.export(store, tmp_path / "copy.zarr"), chunks=None)
    for values in (
        seen(store, "tensors"),
        copy.tensors.values[0, ..., 0],
        mapped(store, "tensors", tmp_path / "map.tif")[..., 0],
    ):
        np.testing.assert_array_equal(np.isnan(values), pixels == 0)
        assert values[1, 0] <= (1 if "int" in settings.get("dtype", "") else 1e-7)


def test_a_fill_value_tag_and_a_radar_swaths_0_are_missing(cut, tmp_path):
    pixels = np.where(RAMP < 20, 0, RAMP)
    with rasterio.open(write(tmp_path / "lst.tif", pixels.astype("uint16"), GRID), "r+") as file:
        file.update_tags(1, _FillValue=0, scale_factor=0.5)
    radar = write(tmp_path / "s1_VV.tif", pixels.astype("float32"), GRID)
    store = cut(*MIDDLE, size=8, layer={"a": file.name, "b": radar})
    np.testing.assert_array_equal(seen(store), np.where(pixels, pixels / 2, np.nan))
    np.testing.assert_array_equal(seen(store, "b"), np.where(pixels, pixels, np.nan))


@pytest.mark.slow
def test_a_fine_mask_and_a_fine_measured_label_keep_their_means(cut, tmp_path):
    rng = np.random.default_rng(0)
    trees = (rng.random((80, 80)) < 0.3).astype("uint8")
    sources = {"a": trees, "b": trees * rng.uniform(5, 30, trees.shape), "c": trees * 7.0}
    paths = {
        n: write(tmp_path / f"{n}.tif", x, GRID @ Affine.scale(0.1)) for n, x in sources.items()
    }
    job = {"size": 8, "resolution": 10, "layer": {"a": paths.pop("a")}, "label": paths}
    store = cut(*MIDDLE, **job)
    x, y = (values * 2 for values in MIDDLE)
    store = cut(x, y, **job, out=store.path, append=True)
    for name in "ab":
        means = sources[name].reshape(8, 10, 8, 10).mean(axis=(1, 3))
        np.testing.assert_allclose(store[name][:][..., 0], [means] * 2, rtol=1e-5)
    assert not store["c"][:].any()  # whole numbers are classes, which take their mode
