"""Statistics of shapes on rasters, compared with exactextract."""

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from pyproj import Geod, Transformer
from rasterio import Affine

import chipmill
from support import warping
from support.series import NORTH, WEST
from support.zones import CRS, NAMES, assert_agrees, expected, extracted, frame, random_shapes

GRID = Affine(10, 0, WEST, 0, -10, NORTH)
TILED = {"tiled": True, "compress": "deflate", "nodata": np.nan}


def noise(seed, height, width, holes=0.05):
    rng = np.random.default_rng(seed)
    image = rng.normal(100, 30, (height, width)).astype("float32")
    return np.where(rng.random(image.shape) < holes, np.nan, image)


@pytest.fixture
def measure(tmp_path, client):
    def measure(shapes, source="v", **settings):
        settings = {"reduce": list(NAMES), "layers": {"v": tmp_path / source}} | settings
        return chipmill.zonal(shapes, client=client, **settings)

    return measure


@pytest.fixture
def small_regions(monkeypatch):
    monkeypatch.setattr("chipmill.zones.plan._FEWEST_PATCHES", 1)
    monkeypatch.setattr("chipmill.zones.plan._MOST_PATCHES", 1)
    monkeypatch.setattr("chipmill.zones.plan._MOST_PIXELS", 2**16)
    monkeypatch.setattr("chipmill.zones.task._BLENDED_BYTES", 2**17)
    monkeypatch.setattr("chipmill.zones.lines._BATCH_BYTES", 2**13)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_agree_with_exactextract(tmp_path, measure, small_regions, seed):
    image, shapes = noise(seed, 300, 560), random_shapes(seed, 250, 5600, 3000)
    if seed % 2:
        warping.write(tmp_path / "v/whole.tif", image, GRID, **TILED)
    else:  # tiles that overlap
        for left in (0, 180, 360):
            tile, place = image[:, left : left + 200], GRID @ Affine.translation(left, 0)
            warping.write(tmp_path / f"v/tile{left}.tif", tile, place, **TILED)
    table, wanted = measure(shapes), expected(image, GRID, shapes.geometry)
    assert table.id.tolist() == list(range(250))
    assert_agrees(table, "v", wanted)
    fraction = (wanted["count"] * 100 / shapes.area).fillna(0)
    np.testing.assert_allclose(table.valid_fraction, fraction, atol=2e-6)


def test_a_shape_across_two_zones_counts_once(tmp_path, measure):
    lat, rasters = 53.0, []
    for number, (crs, columns) in enumerate([("EPSG:32630", -55), ("EPSG:32631", -5)]):
        x, y = np.round(Transformer.from_crs(4326, crs, always_xy=True).transform(0, lat), -1)
        grid = Affine(10, 0, x + 10 * columns, 0, -10, y + 400)
        rasters.append((noise(number, 80, 60, holes=0), grid, crs))
        warping.write(tmp_path / f"v/zone{number}.tif", *rasters[-1], **TILED)
    boxes = [(-0.004, 0.005), (-0.006, -0.003), (0.003, 0.006)]
    shapes = frame([shapely.box(a, lat - 0.002, b, lat + 0.002) for a, b in boxes], "EPSG:4326")
    table, first = measure(shapes), shapes.to_crs(rasters[0][2])
    west = shapely.box(*rasterio.transform.array_bounds(80, 60, rasters[0][1]))
    parts = first.geometry, first.difference(west).to_crs(rasters[1][2])
    total = sum(
        expected(image, grid, part[~part.is_empty]).set_axis(part.index[~part.is_empty])
        .reindex(shapes.index).fillna(0)
        for (image, grid, _), part in zip(rasters, parts, strict=True)
    )  # fmt: skip
    assert_agrees(table, "v", total, ["sum", "count"], 1e-4)
    np.testing.assert_allclose(table.v_count * 100, first.area, 1e-4)
    assert (table.valid_fraction == 1).all()


def test_a_global_grid_from_0_to_360_degrees_is_measured_on_its_own_pixels(tmp_path, measure):
    image, grid = noise(0, 90, 180, holes=0), Affine(2, 0, 0, 0, -2, 90)
    warping.write(tmp_path / "v/world.tif", image, grid, "EPSG:4326")
    boxes = [(-9.3, 36.1, 3.2, 43.7), (-70.5, -30.2, -70.4, -30.1), (100.5, -8, 170.2, 61)]
    shapes = frame([shapely.box(*box) for box in boxes], "EPSG:4326")
    centred = np.roll(image, 90, axis=1), Affine(2, 0, -180, 0, -2, 90)
    assert_agrees(measure(shapes), "v", expected(*centred, shapes.geometry))


def test_a_shape_across_the_antimeridian_is_whole_on_any_grid(tmp_path, measure):
    x, y = np.round(Transformer.from_crs(4326, 32760, always_xy=True).transform(180, -17), -1)
    local = Affine(10, 0, x - 1000, 0, -10, y + 1000)
    warping.write(tmp_path / "fiji.tif", np.ones((200, 200), "float32"), local, "EPSG:32760")
    sides = np.broadcast_to(np.repeat([1.0, 3.0], 180), (180, 360))
    warping.write(tmp_path / "world.tif", sides, Affine(1, 0, -180, 0, -1, 90), "EPSG:4326")
    halves = [shapely.box(a, -17.003, a + 0.003, -16.997) for a in (179.997, -180)]
    in_degrees = frame([shapely.MultiPolygon(halves)], "EPSG:4326")
    layers = {name: tmp_path / f"{name}.tif" for name in ("fiji", "world")}
    for shapes in in_degrees, in_degrees.to_crs(32760).make_valid().to_frame("geometry"):
        table = measure(shapes, layers=layers)
        np.testing.assert_allclose(table.fiji_count * 100, shapes.to_crs(32760).area, 1e-6)
        np.testing.assert_allclose([table.world_count[0], table.world_mean[0]], [3.6e-5, 2], 1e-5)
    assert measure(in_degrees, layers=layers, buffer=100).world_mean[0] == pytest.approx(2, 1e-4)


def test_each_band_of_a_layer_keeps_its_own_gaps(tmp_path, measure):
    bands, shapes = (
        np.stack([noise(n, 60, 60, 0.3) for n in (6, 7)]),
        random_shapes(6, 20, 600, 600),
    )
    warping.write(tmp_path / "v/a.tif", bands, GRID, names=["VV", "VH"], **TILED)
    table = measure(shapes)
    for name, band in zip(["v_VV", "v_VH"], bands, strict=True):
        assert_agrees(table, name, expected(band, GRID, shapes.geometry))


def test_points_take_their_pixel_and_lines_the_pixels_that_they_cross(tmp_path, measure):
    image, rng = noise(1, 300, 300, holes=0), np.random.default_rng(1)
    warping.write(tmp_path / "v/a.tif", image, GRID, **TILED)
    places = np.array([WEST, NORTH - 3000]) + rng.uniform(0, 3000, (20, 3, 2))
    places[0, :, 1], places[1, :, 0] = NORTH - 55, WEST + 55
    lines, points = shapely.linestrings(places), shapely.points(places[:, 0])
    table = measure(frame([*lines, *points]))
    down, across = np.mgrid[:300, :300].reshape(2, -1)
    x, y = GRID @ (across, down)
    tree = shapely.STRtree(shapely.box(x, y - 10, x + 10, y))
    crossed = [image.flat[tree.query(shape, "intersects")] for shape in [*lines, *points]]
    assert table.v_count.tolist() == list(map(len, crossed))
    np.testing.assert_allclose(table.v_mean, [each.mean() for each in crossed], 1e-6)


def test_a_buffer_is_in_metres_on_the_ground(tmp_path, measure):
    image = noise(2, 200, 200)
    warping.write(tmp_path / "v/a.tif", image, GRID, **TILED)
    points = frame(shapely.points(WEST + np.array([30, 700, 1504]), NORTH - 903))
    table = measure(points.to_crs(3857), buffer=300)
    assert_agrees(table, "v", expected(image, GRID, points.buffer(300)), tolerance=1e-5)
    circle = points.buffer(300).to_crs(4326)[1]
    assert abs(Geod(ellps="WGS84").geometry_area_perimeter(circle)[0]) == pytest.approx(
        np.pi * 300**2, 2e-3
    )
    fields = frame(
        [shapely.box(WEST + 33, NORTH - 900, WEST + 33 + x, NORTH - 7) for x in (200, 25)]
    )
    table = measure(fields, buffer=-15)
    assert_agrees(table[:1], "v", expected(image, GRID, fields.buffer(-15)[:1]))
    assert np.isnan(table.v_mean[1])
    assert table.valid_fraction[1] == 0


def test_quantiles_are_exact_for_fields_and_near_for_split_shapes(tmp_path, measure, small_regions):
    image, shapes = noise(3, 600, 600), random_shapes(3, 80, 6000, 6000)
    shapes.loc[0, "geometry"] = shapely.box(WEST + 2540, NORTH - 40, WEST + 2580, NORTH)
    image[:4, 254:258] = np.arange(16).reshape(4, 4) ** 2
    warping.write(tmp_path / "v/a.tif", image, GRID, **TILED)
    table = measure(shapes, reduce="median,p10,p97.5")
    assert table.v_median[0] == np.median(image[:4, 254:258])
    pixels = extracted(image, GRID, shapes.geometry, ["values", "coverage"])
    sides = shapes.bounds.eval("maxx - minx").combine(shapes.bounds.eval("maxy - miny"), max)
    assert (sides > 2560).sum() > 2
    for row, (values, weights) in enumerate(zip(pixels["values"], pixels.coverage, strict=True)):
        for name, share in (
            {"median": 0.5, "p10": 0.1, "p97.5": 0.975}.items() if len(values) else ()
        ):
            slack = 1e-6 if sides[row] < 2500 else 1e-3
            low, high = np.quantile(
                values, [share - slack, share + slack], weights=weights, method="inverted_cdf"
            )
            assert low <= table[f"v_{name}"][row] <= high


def test_labels_give_each_class_its_share(tmp_path, measure, small_regions):
    classes = np.random.default_rng(4).choice([0, 3, 7], (40, 400)).astype("uint8")
    classes[:, 300:][classes[:, 300:] == 7] = 20
    warping.write(tmp_path / "cover.tif", classes, GRID)
    parcels = [shapely.box(WEST, NORTH - 400, WEST + x, NORTH) for x in (2000, 1000)]
    frame(parcels, crop=["rye", "oats"]).to_file(tmp_path / "parcels.gpkg")
    shapes = random_shapes(4, 60, 4000, 400)
    labels = {"cover": tmp_path / "cover.tif", "crop": f"{tmp_path}/parcels.gpkg:crop"}
    table = measure(shapes, layers=None, label=labels)
    masks = {f"cover_{value}": classes == value for value in (0, 3, 7, 20)}
    crops = {"crop_oats": parcels[1], "crop_rye": parcels[0] - parcels[1]}
    crops["crop_background"] = parcels[0].buffer(9000) - parcels[0]
    assert set(table.columns) == {"seq", "id", "time", "valid_fraction", *masks, *crops}
    for name, ground in crops.items():
        wanted = shapes.intersection(ground).area / shapes.area
        np.testing.assert_allclose(table[name], wanted, atol=1e-6)
    for name, mask in masks.items():
        wanted = expected(mask, GRID, shapes.geometry)["mean"]
        np.testing.assert_allclose(table[name], wanted, atol=1e-6)


def test_a_resolution_warps_every_layer_to_one_grid(tmp_path, measure):
    image, shapes = noise(5, 120, 120, holes=0), random_shapes(5, 30, 1200, 1200)
    warping.write(tmp_path / "v/a.tif", image, GRID, **TILED)
    coarse = image.reshape(60, 2, 60, 2).mean(axis=(1, 3)), GRID @ Affine.scale(2)
    statistics = [name for name in NAMES if name != "sum"]  # which warping would change
    table = measure(shapes, resolution=20, chip_crs=CRS, reduce=statistics)
    assert_agrees(table, "v", expected(*coarse, shapes.geometry), statistics, tolerance=1e-5)


@pytest.mark.slow
def test_the_real_polygons_of_slovenia_give_their_series(shared_data, client):
    fields = shared_data / "slovenia/land_cover.gpkg"
    layer = {"source": shared_data / "slovenia-series", "bands": "NDVI", "cloud_mask": "CLM"}
    table = chipmill.zonal(fields, layers={"ndvi": layer}, every="observation", client=client)
    shapes, files = gpd.read_file(fields).geometry.make_valid(), {}
    for file in sorted((shared_data / "slovenia-series").glob("*.tif")):
        with rasterio.open(file) as dataset:
            ndvi, cloud = dataset.read()
            image = np.where(cloud, np.nan, ndvi * dataset.scales[0])
            files[file.stem[5:]] = expected(image, dataset.transform, shapes)["mean"].dropna()
    assert len(files) == 68
    ours = {f"{time:%Y%m%dT%H%M%S}": lines for time, lines in table.groupby("time")}
    assert ours.keys() == {time for time, means in files.items() if len(means)}
    for time, lines in ours.items():
        assert lines.seq.tolist() == files[time].index.tolist()
        np.testing.assert_allclose(lines.ndvi_mean, files[time], atol=1e-6)
