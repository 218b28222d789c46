"""Vector layers in a table, compared with shapely's overlay, and spans among observations."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from pyproj import Geod
from rasterio import Affine

import chipmill
from support import warping
from support.series import NORTH, WEST
from support.zones import CRS, frame, random_shapes

GRID = Affine(10, 0, WEST, 0, -10, NORTH)


def box(left, top, right, bottom):
    return shapely.box(WEST + left, NORTH - bottom, WEST + right, NORTH - top)


def visible(features):
    """Return what the later features leave of each, and then all their ground."""
    parts, above = [], shapely.Polygon()
    for feature in features[::-1]:
        parts.append(feature - above)
        above |= feature
    return np.array(parts[::-1]), above


@pytest.fixture
def measure(client):
    return lambda shapes, **settings: chipmill.zonal(shapes, client=client, **settings)


@pytest.fixture
def discs(tmp_path):
    """Polygons of all sizes that overlap, of which some have no class or no number."""
    rng = np.random.default_rng(0)
    centres = shapely.points(WEST + rng.uniform(0, 1000, 90), NORTH - rng.uniform(0, 1000, 90))
    shapes = shapely.buffer(centres, rng.choice([1.5, 30, 150], 90), quad_segs=12)
    shapes[0] = centres[0].buffer(400, quad_segs=200) - centres[0].buffer(100)
    people = np.where(rng.random(90) < 0.1, np.nan, rng.uniform(1, 99, 90))
    discs = frame(shapes, kind=rng.choice(["oak", "rye", None], 90), people=people)
    discs.to_file(tmp_path / "discs.gpkg")
    return discs


@pytest.fixture(params=["whole", "split"])
def division(request, monkeypatch):
    if request.param == "split":
        monkeypatch.setattr("chipmill.zones.vector_plan._MOST_FEATURES", 12)
        monkeypatch.setattr("chipmill.zones.vector_plan._MOST_HALVINGS", 3)
        monkeypatch.setattr("chipmill.zones.vector_plan._REGION_PAIRS", 200)


@pytest.mark.sweep
@pytest.mark.parametrize("buffer", [0, 25])
def test_shares_and_statistics_are_those_of_an_overlay(tmp_path, measure, discs, division, buffer):
    shapes = [*random_shapes(1, 25, 1000, 1000).geometry, box(-99, -99, 900, 1200)]
    shapes, path = frame([*shapes, box(5000, 0, 5100, 100)]), tmp_path / "discs.gpkg"
    table = measure(
        shapes,
        label={"c": f"{path}:kind"},
        layers={"n": f"{path}:people"},
        reduce="mean,std,min,max,sum,count,median",
        buffer=buffer or None,
    )
    parts, ground = visible(discs.geometry.values)
    for line, shape in zip(table.itertuples(), shapes.geometry, strict=True):
        shape = shape.buffer(buffer) if buffer else shape
        areas = shapely.area(shapely.intersection(parts, shape))
        wanted = [areas[discs.kind == x].sum() for x in ("oak", "rye")] + [(shape - ground).area]
        if sum(wanted):
            shares = line.c_oak, line.c_rye, line.c_background
            np.testing.assert_allclose(shares, np.divide(wanted, sum(wanted)), atol=1e-7)
        has = (areas > 0) & discs.people.notna()
        values, weights = discs.people[has].to_numpy(), areas[has]
        if not has.any():
            assert np.isnan([line.n_mean, line.n_sum]).all()
            continue
        mean, held = np.average(values, weights=weights), weights / discs.area[has]
        std = np.average((values - mean) ** 2, weights=weights) ** 0.5
        np.testing.assert_allclose(
            [line.n_mean, line.n_std, line.n_min, line.n_max, line.n_sum, line.n_count],
            [mean, std, values.min(), values.max(), (values * held).sum(), held.sum()],
            atol=1e-6,
        )
        for side in (values < line.n_median, values > line.n_median):
            assert weights[side].sum() <= 0.501 * weights.sum()


@pytest.mark.parametrize("settings", [{}, {"resolution": 100}])
def test_shares_depend_on_no_other_layer(tmp_path, measure, settings):
    warping.write(tmp_path / "rain.tif", np.ones((1, 1), "float32"), GRID @ Affine.scale(100))
    halves = [box(-9000, -9000, 1000, 9000), box(1000, -9000, 9000, 9000)]
    frame(halves, kind=["forest", "town"]).to_file(tmp_path / "cover.gpkg")
    frame([box(x, 7, x + 3, 10) for x in range(0, 900, 25)]).to_file(tmp_path / "huts.gpkg")
    table = measure(
        frame([box(0, 0, 4000, 1000), box(5000, 0, 5100, 100)]),
        layers={"rain": tmp_path / "rain.tif"},
        label={"c": f"{tmp_path}/cover.gpkg:kind", "hut": tmp_path / "huts.gpkg"},
        **settings,
    )
    np.testing.assert_allclose(table[["c_forest", "c_town"]], [[0.25, 0.75], [0, 1]])
    np.testing.assert_allclose(table.hut_1, [36 * 9 / 4e6, 0])
    assert "c_background" not in table


def test_lines_count_by_length_and_points_take_the_last_polygon(tmp_path, measure):
    features = [box(0, 0, 300, 100), box(100, 0, 200, 100), box(300, 0, 400, 100)]
    frame(features, n=[1, 2, 4]).to_file(path := tmp_path / "a.gpkg")
    lines = [[(0, 50), (250, 50), (500, 50)], [(300, 0), (300, 100)]]
    shapes = [shapely.LineString([(WEST + x, NORTH - y) for x, y in line]) for line in lines]
    shapes += [shapely.Point(WEST + x, NORTH - 50) for x in (150, 300, 450)]
    table = measure(
        frame(shapes), label={"c": f"{path}:n"}, layers={"n": f"{path}:n"}, reduce="mean,sum"
    )
    wanted = [[0.2, 0.4, 0.2, 0.2], [0, 0, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1], [1, 0, 0, 0]]
    np.testing.assert_allclose(table[["c_0", "c_1", "c_2", "c_4"]], wanted, atol=1e-5)
    np.testing.assert_allclose(table.n_mean, [2, 4, 2, 4, np.nan], atol=1e-5)
    np.testing.assert_allclose(table.n_sum, [7, 4, 2, 4, np.nan])


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_a_large_shape_is_measured_on_the_ground(tmp_path, measure, crs):
    bands = [shapely.box(10, 50, 14, 55), shapely.box(10, 55, 14, 60)]
    layer = gpd.GeoDataFrame({"kind": ["south", "north"]}, geometry=bands, crs=4326)
    layer.to_crs(crs).to_file(tmp_path / "a.gpkg")
    shapes = gpd.GeoDataFrame(geometry=[shapely.box(10, 50, 14, 60)], crs=4326)
    table = measure(shapes, label={"c": f"{tmp_path}/a.gpkg:kind"})
    areas = [Geod(ellps="WGS84").geometry_area_perimeter(x.segmentize(0.01))[0] for x in bands]
    assert table.c_south[0] == pytest.approx(areas[0] / sum(areas), abs=1e-4)


def test_a_shape_across_the_antimeridian_meets_both_sides(tmp_path, measure):
    sides = [shapely.box(179, -18, 180, -16), shapely.box(-180, -18, -179, -16)]
    gpd.GeoDataFrame({"n": [1, 2]}, geometry=sides, crs=4326).to_file(tmp_path / "a.gpkg")
    point = gpd.GeoDataFrame(geometry=[shapely.Point(180, -17)], crs=4326)
    table = measure(point, label={"c": f"{tmp_path}/a.gpkg:n"}, buffer=500)
    np.testing.assert_allclose(table[["c_1", "c_2"]], [[0.5, 0.5]], atol=1e-4)


def test_lines_as_a_layer_need_a_resolution(tmp_path, measure):
    road = shapely.LineString([(WEST, NORTH - 15), (WEST + 100, NORTH - 15)])
    frame([road]).to_file(path := tmp_path / "roads.gpkg")
    shapes = frame([box(0, 0, 100, 100)])
    with pytest.raises(chipmill.InputError, match=r"only lines or points.*--resolution"):
        measure(shapes, label={"road": path})
    table = measure(shapes, label={"road": path}, resolution=10, chip_crs=CRS)
    assert table.road_1[0] == pytest.approx(0.1)


@pytest.fixture
def yearly(tmp_path):
    """Polygons that cover a quarter of the first 100 m in 2020, and half in 2021."""
    (tmp_path / "crops").mkdir()
    for year, right, n in ((2020, 25, 2), (2021, 50, 6)):
        frame([box(0, 0, right, 100)], n=[n]).to_file(tmp_path / f"crops/crops_{year}.gpkg")
    return tmp_path / "crops"


def test_a_series_gives_each_step_and_each_row_its_date(measure, yearly):
    shapes = frame([box(0, 0, 100, 100)] * 2, day=["2021-05-01", "2020-05-01"])
    table = measure(shapes[:1], label={"c": yearly}, dates="2020-11/2021-01", every="1M")
    np.testing.assert_allclose(table.c_1, [0.25, 0.25, 0.5])
    table = measure(shapes, label={"c": yearly}, date_column="day", before="9d", after="9d")
    np.testing.assert_allclose(table.c_1, [0.5, 0.25])


def test_of_two_dates_in_a_step_the_newer_is_taken(measure, yearly):
    layer = {"source": yearly, "column": "n"}
    table = measure(frame([box(0, 0, 100, 100)]), layers={"n": layer}, dates="2020/2021")
    np.testing.assert_allclose(table[["n_mean", "valid_fraction"]], [[6, 0.5]])


def test_a_span_fills_the_passes_that_it_covers(tmp_path, measure, yearly):
    passes = {"20201230": 1, "20210101": 2, "20210301": np.nan, "20211231": 3, "20220105": 4}
    years = {"2020": 20, "2021": 21}
    for name, files in (("v", passes), ("w", years)):
        for day, value in files.items():
            image = np.full((10, 10), value, "float32")
            warping.write(tmp_path / f"{name}/{name}_{day}.tif", image, GRID, nodata=np.nan)
    shapes = frame([box(0, 0, 100, 100)])
    settings = {"label": {"c": yearly}, "dates": "2020-12/2022-01", "every": "observation"}
    table = measure(shapes, layers={x: tmp_path / x for x in "wv"}, **settings)
    assert table.time.dt.strftime("%Y%m%d").tolist() == [x for x in passes if x != "20210301"]
    wanted = [[1, 20, 0.25, 1], [2, 21, 0.5, 1], [3, 21, 0.5, 1], [4, np.nan, np.nan, 1]]
    np.testing.assert_allclose(table[["v_mean", "w_mean", "c_1", "valid_fraction"]], wanted)
    table = measure(shapes, layers={"w": tmp_path / "w"}, **settings)
    assert table.time.dt.year.tolist() == [2020, 2021]
    np.testing.assert_allclose(table[["w_mean", "c_1"]], [[20, 0.25], [21, 0.5]])


def test_a_job_array_gives_the_same_table(tmp_path, measure, discs, division):
    shapes, label = random_shapes(2, 60, 1000, 1000), {"c": f"{tmp_path}/discs.gpkg:kind"}
    measure(shapes, label=label, out=tmp_path / "t.parquet", part="0/2")
    assert any((tmp_path / "t.parquet.partial/parts").iterdir())
    resumed = measure(shapes, label=label, out=tmp_path / "t.parquet")
    pd.testing.assert_frame_equal(resumed, measure(shapes, label=label))
