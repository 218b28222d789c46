"""Cubes as layers, from a path or a URL to the pixels of each date, compared with xarray."""

import json
import shutil
import tracemalloc
import zipfile
from datetime import date

import h5py
import numpy as np
import pandas as pd
import pyproj
import pytest
import xarray as xr
import zarr

from chipmill.config.layers import LayerSettings, with_column
from chipmill.errors import InputError, ReadError
from chipmill.io.blocks import BlockReader, windows
from chipmill.io.cubes.zarr import ZarrCube
from chipmill.model import codes
from chipmill.model.grid import Window
from chipmill.model.steps import Steps
from chipmill.pipeline.region import scene_key
from chipmill.sources import Query, source_at
from chipmill.sources.layer_masks import open_masked
from chipmill.sources.source import RASTER_RULES
from support.cubes import FORMATS, save, weather
from support.server import serve

PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 275.0, "_FillValue": -32767}
SINCE = "days since 2023-01-01"
TWO_DAYS = ["2023-01-01/2023-01-01", "2023-01-02/2023-01-02"]


def scenes_of(source, dates=(None, None), **settings):
    settings = {"source": str(source), "timed": True, "resampling": "nearest"} | settings
    settings = LayerSettings(**with_column(settings))
    query = Query(layer=settings.layer("air"), rules=RASTER_RULES, steps=Steps(dates=dates))
    return open_masked(source_at(settings.source).products(query), query)[1]


def pixels_of(raster):
    found = np.empty((raster.grid.height, raster.grid.width))
    with BlockReader(raster) as reader:
        for w in windows(raster):
            block = reader.read(w)
            values = np.where(block == 0, np.nan, codes.decode(block, raster.work_dtype))
            found[w.row : w.row + w.height, w.col : w.col + w.width] = values
    return found


def as_array(scenes, band=0):
    grid = scenes[0].bands[band].raster.grid
    coordinates = {
        "time": [scene.acquired.replace(tzinfo=None) for scene in scenes],
        "lat": grid.north - (np.arange(grid.height) + 0.5) * grid.pixel_height,
        "lon": grid.west + (np.arange(grid.width) + 0.5) * grid.pixel_width,
    }
    return xr.DataArray([pixels_of(scene.bands[band].raster) for scene in scenes], coordinates)


def assert_same(scenes, expected, band=0):
    expected = expected.assign_coords(lon=(expected.lon + 180) % 360 - 180).sortby("lon")
    expected = expected.sortby("lat", ascending=False).transpose("time", "lat", "lon")
    xr.testing.assert_allclose(as_array(scenes, band), expected.reset_coords(drop=True), rtol=2e-7)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("remote", [False, True])
def test_packed_variables_equal_xarrays(tmp_path, kind, remote):
    data = weather(names=("t2m", "d2m"))
    data.t2m[1, 2, 3] = np.nan
    options = {} if "zarr" in kind else {"unlimited_dims": ["time"]}
    path = save(data, tmp_path / "air", kind, encoding={"t2m": PACKED}, **options)
    with serve(tmp_path) as server, xr.open_dataset(path) as expected:
        scenes = scenes_of(f"{server.url(path.name) if remote else path}:d2m,t2m")
        assert scenes[0].bands[0].raster.crs == "EPSG:4326"
        assert_same(scenes, expected.d2m)
        assert_same(scenes, expected.t2m, band=1)


def test_the_records_of_a_lone_variable_have_no_padding(tmp_path):
    data = weather().drop_vars("time").rename(time="member")
    options = {"encoding": {"t2m": PACKED}, "unlimited_dims": ["member"]}
    path = save(data, tmp_path / "air", "cdf1", **options)
    (scene,) = scenes_of(path, timed=False, select={"member": 2})
    np.testing.assert_allclose(pixels_of(scene.bands[0].raster), data.t2m[2], atol=0.006)


@pytest.mark.parametrize(
    "lon",
    [
        np.arange(0, 360, 20),
        np.arange(10, 360, 20),
        np.arange(340, -1, -20),
        np.arange(-180, 180, 20),
        np.arange(230, 240),
        np.arange(16, 7, -1),
        [357, 358, 359, 0, 1],
        [0, 1, 357, 358, 359],
        np.arange(100, 120, dtype="float32") / 10,
    ],
)
@pytest.mark.parametrize("lat", [np.arange(44.0, 51), np.arange(50.0, 43, -1)])
def test_any_order_of_coordinates_becomes_north_up(tmp_path, lon, lat):
    data = weather(2, lat, lon).transpose("time", "lon", "lat")
    path = save(data, tmp_path / "air", encoding={"t2m": {"chunksizes": (2, 4, 3)}})
    assert_same(scenes_of(path), data.t2m.assign_coords(lon=data.lon.astype(float).round(5)))


def test_a_repeated_last_longitude_is_left_out(tmp_path):
    data = weather(lon=np.arange(0, 361, 20))
    assert_same(scenes_of(save(data, tmp_path / "air")), data.t2m[..., :-1])


def test_a_projected_cube_in_kilometres_takes_its_grid_mapping(tmp_path):
    data = weather().rename(lon="x", lat="y")
    mapping = pyproj.CRS("EPSG:3035").to_cf()
    del mapping["crs_wkt"]
    data["laea"], data.t2m.attrs["grid_mapping"] = ((), 0, mapping), "laea"
    data.x.attrs = data.y.attrs = {"units": "km"}
    raster = scenes_of(save(data, tmp_path / "air"))[0].bands[0].raster
    assert raster.grid.transform == (1000, 0, 7500, 0, -1000, 50_500)
    centre = pyproj.Transformer.from_crs(raster.crs, 4326, always_xy=True)
    assert centre.transform(4_321_000, 3_210_000) == pytest.approx((10, 52))


def test_unsigned_values_fills_and_valid_ranges(tmp_path):
    data = weather(1, [1.0, 0], [0.0, 1, 2], names=())
    stored = np.array([[[0, 100, -56], [-6, -1, -2]]], "int8")
    notes = {"_Unsigned": "true", "missing_value": np.int8(-56)}
    data["lai"] = ("time", "lat", "lon"), stored, notes | {"valid_range": np.int8([0, -6])}
    (scene,) = scenes_of(save(data, tmp_path / "air", "cdf2"))
    expected = [[0, 100, np.nan], [250, np.nan, np.nan]]
    np.testing.assert_array_equal(pixels_of(scene.bands[0].raster), expected)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_valid_range_that_may_be_unpacked_hides_no_values(tmp_path, kind):
    def packed(name, limits):
        data = weather(1, [1.0, 0], [0.0, 1, 2])
        data.t2m[:], data.t2m.attrs = [0.5, 40, 90], {"valid_range": limits}
        encoding = {"t2m": {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -1}}
        return save(data, tmp_path / name, kind, encoding=encoding)

    def row(path, **settings):
        return pixels_of(scenes_of(path, **settings)[0].bands[0].raster)[0]

    with pytest.raises(InputError, match=r"packed or of its unpacked values.*air\.nodata=none"):
        scenes_of(path := packed("percent", [0, 100]))
    np.testing.assert_allclose(row(path, nodata="none"), [0.5, 40, 90], rtol=1e-6)
    # No int16 could hold an unpacked 5,000, and CF's own range has the type of its variable.
    np.testing.assert_allclose(row(packed("large", [0, 5000])), [0.5, 40, np.nan], rtol=1e-6)
    if "zarr" not in kind:
        np.testing.assert_allclose(row(packed("cf", np.int16([0, 100]))), [0.5, np.nan, np.nan])


def timed(tmp_path, values, units, calendar="standard", bounds=None):
    data = weather(np.array(values))
    data.time.attrs = {"units": units, "calendar": calendar}
    if bounds:
        data["ends"], data.time.attrs["bounds"] = (("time", "two"), bounds), "ends"
    scenes = scenes_of(save(data, tmp_path / "air"))
    return ["/".join(map(str, x.span)) if x.span else f"{x.acquired:%F %H:%M}" for x in scenes]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (([58, 59], "days since 2020-01-01", "noleap"), ["2020-02-28 00:00", "2020-03-01 00:00"]),
        (
            ([57, 59, 61], "days since 2023-1-1", "360_day"),
            ["2023-02-28 00:00", "2023-03-02 00:00"],
        ),
        (([17_724_390], "hours since 1-1-1 00:00:0.0"), ["2022-12-26 06:00"]),
        (([0], "seconds since 2023-01-01T02:00:00+02:00"), ["2023-01-01 00:00"]),
        (
            ([0.5, 1.5], "months since 2023-01-01"),
            ["2023-01-01/2023-01-31", "2023-02-01/2023-02-28"],
        ),
        (([15, 45], "days since 2023-01-01"), ["2023-01-01/2023-01-31", "2023-02-01/2023-02-28"]),
        (
            ([182.5, 547.5], "days since 2022-01-01"),
            ["2022-01-01/2022-12-31", "2023-01-01/2023-12-31"],
        ),
        # Bounds decide, also where the time is the end of its period.
        (([60], "days since 2023-01-01", "360_day", [[30, 60]]), ["2023-02-01/2023-02-28"]),
        (([30], "hours since 2023-01-01", "standard", [[6, 30]]), ["2023-01-01/2023-01-01"]),
        (([24], "hours since 2023-01-01", "standard", [[23, 24]]), ["2023-01-01 23:30"]),
        # CDO's bounds end at the last input: of months, a year, seasons, pentads and days.
        (
            ([15, 45], SINCE, "standard", [[0, 30], [31, 58]]),
            ["2023-01-01/2023-01-31", "2023-02-01/2023-02-28"],
        ),
        (([166], SINCE, "standard", [[0, 334]]), ["2023-01-01/2023-12-31"]),
        (
            ([90, 181, 243], SINCE, "standard", [[59, 120], [151, 212], [243, 243]]),
            ["2023-03-01/2023-05-31", "2023-06-01/2023-08-31", "2023-09-01/2023-09-30"],
        ),
        (
            ([2, 7], SINCE, "standard", [[0, 4], [5, 9]]),
            ["2023-01-01/2023-01-05", "2023-01-06/2023-01-10"],
        ),
        (([0.25, 1.25], SINCE, "standard", [[0, 0.5], [1, 1.5]]), TWO_DAYS),
        # The gap between two summers belongs to neither.
        (
            ([196, 562], SINCE, "standard", [[151, 243], [517, 609]]),
            ["2023-06-01/2023-08-31", "2024-06-01/2024-08-31"],
        ),
        # A climatology's bounds overlap.
        (
            ([30, 58], SINCE, "standard", [[-365, 30], [-334, 58]]),
            ["2023-01-01/2023-01-31", "2023-02-01/2023-02-28"],
        ),
        # Daily values are no instants, but passes are.
        (([23, 47], "hours since 2023-01-01"), TWO_DAYS),
        (([600, 2050], "minutes since 2023-01-01"), ["2023-01-01 10:00", "2023-01-02 10:10"]),
        (
            ([0, 744], "hours since 2023-01-01 00:00:00 +10:00"),
            ["2023-01-01/2023-01-31", "2023-02-01/2023-02-28"],
        ),
        (([20230105.25], "day as %Y%m%d.%f"), ["2023-01-05 06:00"]),
    ],
)
def test_times_calendars_and_bounds(tmp_path, arguments, expected):
    assert timed(tmp_path, *arguments) == expected


@pytest.mark.parametrize("freq", ["YS", "YE"])
def test_januaries_or_decembers_are_not_taken_for_years(tmp_path, freq):
    data = weather(freq=freq)
    with pytest.raises(InputError, match=r"all fall on .*--layer air\.period=year, month or day"):
        scenes_of(path := save(data, tmp_path / "unstated"))
    year, month = (date(2023, 1, 1), date(2023, 12, 31)), 1 if freq == "YS" else 12
    for period, span in {
        "year": year,
        "month": (date(2023, month, 1), date(2023, month, 31)),
    }.items():
        assert scenes_of(path, period=period)[0].span == span
        assert (
            scenes_of(save(data.assign_attrs(frequency=period), tmp_path / period))[0].span == span
        )


@pytest.mark.parametrize(
    ("notes", "settings", "expected"),
    [
        ({}, {}, [np.nan, -5, 600]),
        ({}, {"nodata": "none"}, [-9999, -5, 600]),
        ({"valid_range": np.float32([-5, 500])}, {}, [np.nan, -5, np.nan]),
        # These limits are left over from the integers that the floats were unpacked from.
        ({"valid_range": np.int16([0, 100])}, {}, [np.nan, -5, 600]),
    ],
)
def test_floats_that_are_missing_beside_a_fill_of_nan(tmp_path, notes, settings, expected):
    data = weather(1, [1.0, 0], [0.0, 1, 2])
    data.t2m[:], data.t2m.attrs = [-9999, -5, 600], notes
    (scene,) = scenes_of(save(data, tmp_path / "air"), **settings)
    np.testing.assert_array_equal(pixels_of(scene.bands[0].raster)[0], expected)


@pytest.mark.parametrize("position", [0, [0]])
def test_files_at_different_depths_are_no_series(tmp_path, position):
    for day, depth in enumerate((0.5, 100.0)):
        data = weather().isel(time=[day]).expand_dims(depth=[depth]).isel(depth=position)
        save(data, tmp_path / "sea" / f"part{day}")
    with pytest.raises(InputError, match=r"at depth 0\.5 and .* at depth 100"):
        scenes_of(tmp_path / "sea")


def test_only_the_times_near_the_range_are_opened(tmp_path):
    path = save(weather(400), tmp_path / "air")
    days = [scene.acquired.date() for scene in scenes_of(path, ("2023-06-01", "2023-06-03"))]
    assert len(days) < 15 and {date(2023, 6, day) for day in (1, 2, 3)} < {*days}


def test_files_of_single_times_and_of_other_variables_join(tmp_path):
    data = weather(names=("t2m", "tp"))
    for day in range(3):
        for name in data:
            save(data[[name]].isel(time=day), tmp_path / "days" / f"{name}{day}")
    assert_same(scenes_of(tmp_path / "days", bands="tp"), data.tp)
    with pytest.raises(InputError, match=r"several variables.*from: t2m, tp\."):
        scenes_of(tmp_path / "days")


def test_a_zip_of_cubes_is_read_in_place(tmp_path):
    data = weather()
    with zipfile.ZipFile(tmp_path / "download.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(save(data[{"time": [0]}], tmp_path / "a"), "a.nc")
        archive.write(save(data[{"time": [1, 2]}], tmp_path / "b", "cdf2"), "b.nc")
    assert_same(scenes_of(tmp_path / "download.zip"), data.t2m)


def test_a_refusal_names_a_zip_a_pattern_or_a_repeated_time(tmp_path):
    zipped = shutil.make_archive(tmp_path / "air", "zip", save(weather(), tmp_path / "a", "zarr2"))
    with pytest.raises(InputError, match=r"holds a Zarr.*Unzip it"):
        scenes_of(zipped)
    with pytest.raises(InputError, match=r"it is a zip archive.*ends in \.zip"):
        scenes_of(shutil.move(zipped, tmp_path / "download.nc"))
    with serve(tmp_path) as server, pytest.raises(InputError, match="cannot hold a pattern"):
        scenes_of(server.url("air.nc").replace("air", "*"))
    for scenario in ("low", "high"):
        save(weather(), tmp_path / "both" / scenario)
    with pytest.raises(InputError, match=r"low\.nc: the time 2023-01-01\S* comes twice"):
        scenes_of(tmp_path / "both")


def test_a_cube_under_another_name_never_gives_its_dates_as_bands(tmp_path):
    path = save(weather(), tmp_path / "air", "cdf2").rename(tmp_path / "air.grd")
    with pytest.raises(InputError, match=r"NetCDF cube.*ends in \.nc"):
        scenes_of(path, crs="EPSG:4326")


def test_a_further_axis_is_chosen_by_its_value(tmp_path):
    depths = xr.DataArray(np.float32([0.494025, 10]), dims="depth")
    data = xr.concat([weather(seed=0), weather(seed=1)], depths)
    path = save(data, tmp_path / "sea")
    with pytest.raises(InputError, match=r"air.select.depth=VALUE, from: 0.494025, 10\."):
        scenes_of(path)
    with pytest.raises(InputError, match="has no depth 1"):
        scenes_of(path, select={"depth": 1})
    with pytest.raises(InputError, match="no axis level"):
        scenes_of(path, select={"depth": 10, "level": 1})
    shallow, deep = (scenes_of(path, select={"depth": depth}) for depth in (0.494025, 10.0))
    assert_same(shallow, data.t2m[0])
    assert_same(deep, data.t2m[1])
    assert len({scene_key(scene) for scene in shallow + deep}) == 6


@pytest.mark.parametrize("kind", ["netcdf4", "zarr2"])
def test_an_axis_of_bands_is_chosen_from_like_variables(tmp_path, kind):
    data = weather(names=("vv", "vh"))
    path = save(data.to_dataarray("band").to_dataset(name="radar"), tmp_path / "air", kind)
    assert_same(scenes_of(f"{path}:vh"), data.vh)


@pytest.mark.parametrize(
    ("change", "suffix", "message"),
    [
        (lambda x: x.assign(tp=x.t2m), ":rain", r"no variable rain.*from: t2m, tp\."),
        (lambda x: x.isel(lat=[0, 1, 2, 6]), "", "lat are not evenly spaced"),
        (lambda x: x.drop_vars(["lat", "lon"]), "", "no coordinates along lon"),
        (lambda x: x.drop_vars(["lat", "lon"]).rename(lat="j", lon="i"), "", "no variable lies on"),
        (lambda x: x.rename(lat="y", lon="x").drop_attrs(), "", "it has no CRS"),
        (lambda _: weather(9, freq="5min"), "", "10 minutes apart or less"),
    ],
)
def test_a_cube_that_cannot_be_cut_is_refused(tmp_path, change, suffix, message):
    with pytest.raises(InputError, match=rf"air\.nc: .*{message}"):
        scenes_of(f"{save(change(weather()), tmp_path / 'air')}{suffix}")


@pytest.mark.parametrize("kind", ["netcdf4", "cdf2", "zarr2", "zarr3"])
def test_damage_is_never_read_as_values(tmp_path, kind):
    path = save(weather(lon=np.arange(99.0)), tmp_path / "air", kind)
    files = (x for x in path.glob("t2m/**/[0-9]*") if x.is_file())
    file = max(files) if path.is_dir() else path
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    with pytest.raises((InputError, ReadError), match=r"air\.\w+: cannot be read"):
        as_array(scenes_of(path))


def test_a_cube_runs_no_code_and_names_no_other_file(tmp_path):
    path = save(weather(), tmp_path / "air", "zarr2", consolidated=False)
    metadata = json.loads((file := path / "t2m" / ".zarray").read_text())
    file.write_text(json.dumps(metadata | {"compressor": {"id": "pickle"}}))
    with pytest.raises(InputError, match="pickles"):
        scenes_of(path)
    with h5py.File(path := save(weather(), tmp_path / "air"), "a") as file:
        file["other"] = h5py.ExternalLink(str(save(weather(), tmp_path / "other")), "t2m")
    with pytest.raises(InputError, match="no variable other"):
        scenes_of(f"{path}:other")


def test_a_rewritten_chunk_changes_the_key(tmp_path):
    path = save(data := weather(), tmp_path / "air", "zarr3")
    before = scenes_of(path)
    as_array(before)
    zarr.open_array(path / "t2m")[0] = data.t2m[0] = 7
    assert scene_key(scenes_of(path)[0]) != scene_key(before[0])
    assert_same(scenes_of(path), data.t2m)


@pytest.mark.parametrize(
    ("kind", "encoding"),
    [
        ("netcdf4", {"chunksizes": (1, 64, 64), "zlib": True}),
        ("zarr2", {"chunks": (1, 64, 64)}),
        ("zarr3", {"chunks": (1, 64, 64), "shards": (1, 512, 512)}),
        ("cdf2", {}),
    ],
)
def test_only_the_chunks_under_a_sample_are_fetched(tmp_path, kind, encoding):
    data = weather(2, np.arange(1024) / 20, np.arange(512) / 20)
    path = save(data, tmp_path / "air", kind, encoding={"t2m": encoding})
    with serve(tmp_path, token="secret") as server:
        raster = scenes_of(server.url(path.name))[1].bands[0].raster
        window = Window(row=0, col=0, height=1024, width=512)
        wanted = np.zeros(window.cells, bool)
        wanted[9, 9] = True
        with BlockReader(raster) as reader:
            found = codes.decode(reader.read(window, wanted), raster.work_dtype)
    np.testing.assert_array_equal(found[144:160, 144:160], data.t2m[1, ::-1][144:160, 144:160])
    assert server.sent < data.t2m.nbytes / 10


@pytest.mark.parametrize("encoding", [{}, {"shards": (1, 7, 9)}])
def test_a_chunk_that_a_server_lacks_is_fill_but_a_refusal_is_an_error(tmp_path, encoding):
    data = weather()
    data.t2m[1] = np.nan
    options = {"encoding": {"t2m": {"chunks": (1, 7, 3)} | encoding}, "consolidated": False}
    path = save(data, tmp_path / "air", "zarr3", **options)
    assert not [x for x in path.glob("t2m/c/1/**/*") if x.is_file()]
    with serve(tmp_path) as server:
        with pytest.raises(InputError, match="no consolidated metadata"):
            scenes_of(server.url(path.name))
        scenes = scenes_of(f"{server.url(path.name)}:t2m")
        assert_same(scenes[:2], data.t2m[:2])
        server.token = "secret"
        with pytest.raises(ReadError, match="403"):
            as_array(scenes[2:])


def test_a_large_chunk_is_decoded_once_and_not_held_in_memory(tmp_path, monkeypatch):
    data = weather(pd.date_range("2023-01-02", periods=24), np.arange(256) / 9, np.arange(256) / 9)
    scenes = scenes_of(
        save(data, tmp_path / "air", "zarr2", encoding={"t2m": {"chunks": data.t2m.shape}})
    )
    reads, read = [], ZarrCube.read
    monkeypatch.setattr(ZarrCube, "read", lambda *given: reads.append(1) or read(*given))
    tracemalloc.start()
    try:
        for scene, expected in zip(scenes, data.t2m.values, strict=True):
            np.testing.assert_array_equal(pixels_of(scene.bands[0].raster), expected[::-1])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(reads) == 1 and held < data.t2m.nbytes / 2


def test_a_huge_chunk_is_refused_at_once(tmp_path):
    path = save(weather(), tmp_path / "air", "zarr2", consolidated=False)
    metadata = json.loads((file := path / "t2m" / ".zarray").read_text())
    file.write_text(json.dumps(metadata | {"chunks": [4, 2**15, 2**15]}))
    with pytest.raises(InputError, match=r"each chunk of t2m takes 16,384 MiB.*smaller chunks"):
        scenes_of(path)


def test_an_xcube_equals_xarrays(shared_data):
    path = shared_data / "cubes" / "xcube_olci.zarr"
    expected = xr.open_zarr(path, chunks=None).conc_chl
    expected["time"] = expected.time.dt.round("s")
    assert_same(scenes_of(f"{path}:conc_chl"), expected)
