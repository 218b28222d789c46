import json
import tracemalloc

import numpy as np
import pytest
from pyproj import Transformer
from rasterio import Affine
from rasterio.warp import Resampling, reproject

import chipmill
from chipmill.io import blocks
from chipmill.io.warp import Warp, bordered
from chipmill.model.frames import Frames
from chipmill.model.grid import Grid
from support.tiles import random_tile
from support.warping import write

WEST, NORTH = 500_000.0, 5_900_000.0


def grid(side):
    return Affine(side, 0, WEST, 0, -side, NORTH)


def with_gdal(store, image, transform, crs, method, **options):
    """Warp an image with NaN for no data onto each frame, with a margin that is then cut off."""
    size, chips = store.attributes["recipe"]["size"], []
    for row in store.rows.itertuples():
        frame = Affine(row.pixel_width, 0, row.west, 0, -row.pixel_height, row.north)
        chip = np.full((size + 4, size + 4), np.nan)
        place = {"dst_transform": frame @ Affine.translation(-2, -2), "dst_crs": f"EPSG:{row.epsg}"}
        source = {"src_transform": transform, "src_crs": crs, "src_nodata": np.nan}
        reproject(image, chip, resampling=Resampling[method], **source, **place, **options)
        chips.append(chip[2:-2, 2:-2])
    return np.array(chips)


def test_by_default_a_finer_layer_is_averaged_and_a_finer_label_takes_its_mode(cut, tmp_path):
    orchard = np.tile(np.array([5, 5, 0, 0, 0, 0, 0, 0, 5, 5], "float32"), (400, 40))
    cover = np.ones((400, 400), "uint8")
    cover[:, 204:206] = 2
    coarse = np.arange(100, dtype="float32").reshape(10, 10)
    store = cut(
        [WEST + 200],
        [NORTH - 200],
        layer={
            "height": write(tmp_path / "height.tif", orchard, grid(1)),
            "slope": write(tmp_path / "slope.tif", coarse, grid(40)),
        },
        label={"cover": write(tmp_path / "cover.tif", cover, grid(1), nodata=0)},
        resolution=10,
    )
    assert (store["height"][:] == 2).all()
    assert (store["cover"][:] == 1).all()
    np.testing.assert_allclose(np.diff(store["slope"][0, 0, :, 0]), 0.25)
    methods = {name: of["resampling"].split(",")[0] for name, of in store.manifest.origins.items()}
    assert methods == {"height": "average", "slope": "bilinear", "cover": "mode"}


@pytest.mark.parametrize("composite", ["best", "median"])
def test_scenes_are_averaged_onto_a_coarser_grid(cut, tmp_path, composite):
    random_tile().write_flat(tmp_path / "scenes")
    job = {"scenes": tmp_path / "scenes", "bands": "B04", "dtype": "int16", "composite": composite}
    job |= {"cloud_classes": "none"}
    coarse = cut([WEST + 610], [NORTH - 620], resolution=30, size=4, **job)
    x, y = coarse["west"][0] + 60, coarse["north"][0] - 60
    fine = cut([x], [y], size=12, **job)["tensors"][0].reshape(4, 3, 4, 3)
    has_data = (fine != 0).all(axis=(1, 3))
    assert has_data.any()
    error = coarse["tensors"][0][..., 0] - fine.mean(axis=(1, 3))
    assert np.abs(error[has_data]).max() <= 0.5


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(2, 12))]
)
def test_values_agree_with_gdals_warper(cut, tmp_path, seed, monkeypatch):
    """In the frames' CRS, values agree to rounding. In another, 99% agree to 2% of the range."""
    monkeypatch.setattr(blocks, "_SIDE", 64)
    rng = np.random.default_rng(seed)
    crs = ["EPSG:32630", "EPSG:4326", "EPSG:32630", "EPSG:3857", "EPSG:32630", "EPSG:32631"][
        seed % 6
    ]
    metres = (
        rng.uniform(1, 9, 2) if seed < 8 else np.array([rng.uniform(1, 3), rng.uniform(11, 20)])
    )
    pixel = metres * {"EPSG:4326": (1.5e-5, 0.9e-5), "EPSG:3857": 1.67}.get(crs, 1)
    west, north = Transformer.from_crs(32630, crs, always_xy=True).transform(WEST + 1.3, NORTH)
    transform = Affine(pixel[0], 0, west, 0, -pixel[1], north)
    down, across = np.mgrid[0 : 900 : metres[1], 0 : 900 : metres[0]]
    is_exact = crs == "EPSG:32630"
    image = np.sin(down / 23) * np.cos(across / 31) / 2 + is_exact * rng.random(down.shape)
    image[(np.sin(down / 40) * np.sin(across / 50) > 0.8) | (rng.random(down.shape) < 0.02)] = (
        np.nan
    )
    classes = np.floor(np.sin(down / 60) + np.cos(across / 70) + 3) + 0 * image
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16} if seed % 4 < 2 else {}
    path = write(tmp_path / "r.tif", image, transform, crs, nodata=np.nan, **tiles)
    labels = np.nan_to_num(classes).astype("uint8")
    layers = {name: {"source": path, "resampling": name} for name in ("average", "bilinear")}
    u, v = rng.uniform(250, 650, (2, 12))
    store = cut(
        WEST + u,
        NORTH - v,
        layers=layers,
        label={"mode": write(tmp_path / "c.tif", labels, transform, crs, nodata=0, **tiles)},
        size=int(rng.choice([1, 9, 24])),
        resolution=10,
    )
    # GDAL would work the scale out from each chip's bounds, so it is told.
    scales = {"XSCALE": metres[0] / 10, "YSCALE": metres[1] / 10}
    for name, options in ("average", {}), ("bilinear", scales):
        ours, gdals = (
            store[name][:][..., 0],
            with_gdal(store, image, transform, crs, name, **options),
        )
        assert (np.isnan(ours) == np.isnan(gdals)).mean() > (0.999 if is_exact else 0.97)
        # On a turned grid the two boxes differ a little, which shows beside a gap.
        error = np.nanpercentile(np.abs(ours - gdals), 100 if is_exact else 99)
        assert error < (1e-3 if is_exact else 0.02)
    # GDAL before 3.11 counts a source pixel that lies partly in the frame's pixel in full.
    gdals = np.nan_to_num(with_gdal(store, classes, transform, crs, "mode"))
    assert (store["mode"][:][..., 0] == gdals).mean() > 0.93


def test_the_mode_is_the_class_with_most_ground(cut, tmp_path):
    classes = np.random.default_rng(0).choice([0, 7, 300, 65000], (100, 100)).astype("uint16")
    path = write(tmp_path / "c.tif", classes, grid(4), nodata=0)
    store = cut([WEST + 200], [NORTH - 200], label={"c": path}, resolution=10, size=40)
    squares = classes.repeat(2, axis=0).repeat(2, axis=1).reshape(40, 5, 40, 5)
    most = np.max([(squares == each).sum(axis=(1, 3)) for each in (7, 300, 65000)], axis=0)
    chosen = store["c"][0][..., 0]
    shares = ((squares == chosen[:, None, :, None]) & (squares != 0)).sum(axis=(1, 3))
    np.testing.assert_array_equal(shares, most)


@pytest.mark.slow
def test_no_value_depends_on_tiles_blocks_or_other_rows(cut, tmp_path, monkeypatch):
    rng = np.random.default_rng(1)
    pixels = rng.integers(0, 6, (500, 400)).astype("float64") / 7
    pixels[rng.random(pixels.shape) < 0.1] = np.nan
    crs, transform = "EPSG:4326", Affine(2**-17, 0, -3.0, 0, -(2**-17), 53.25)
    write(tmp_path / "one.tif", pixels, transform, crs)
    for top, left in np.ndindex(4, 3):
        corner = transform @ Affine.translation(left * 150, top * 130)
        piece = pixels[top * 130 :, left * 150 :][:130, :150]
        options = {"tiled": True, "blockxsize": 16, "blockysize": 16}
        write(tmp_path / f"tiles/{top}{left}.tif", piece, corner, crs, **options)
    lon, lat = rng.uniform(-3.0, -2.997, 9), rng.uniform(53.246, 53.25, 9)

    def values(source, rows):
        methods = ("average", "bilinear", "mode")
        layers = {name: {"source": tmp_path / source, "resampling": name} for name in methods}
        store = cut(lon[:rows], lat[:rows], 4326, layers=layers, resolution=20, size=6)
        return np.array([store[name][:] for name in methods])

    whole = values("one.tif", 9)
    assert np.isfinite(whole).mean() > 0.5
    monkeypatch.setattr(blocks, "_SIDE", 16)  # a pixel then spans several blocks
    np.testing.assert_array_equal(values("tiles", 9), whole)
    np.testing.assert_array_equal(values("tiles", 2), whole[:, :2])


def test_averaging_holds_a_few_blocks_of_a_fine_source():
    source = Grid.from_transform(grid(0.25), (10_240, 10_240))
    frames, chips = Frames.blank(1), np.zeros((1, 256, 256), "uint16")
    frames.lay(np.array([0]), "EPSG:32630", Grid.from_transform(grid(10), (1, 1)), 0, 0)
    warp = Warp(frames, 256, "EPSG:32630", source.transform, source, ("average", "nearest"))
    read = ((block, [np.full((1024, 1024), 7, "uint16")]) for block in warp.blocks((1024, 1024)))
    for number, item in enumerate(bordered(read, warp.halo)):
        list(warp.fill(*item, [chips], "uint16"))
        if number == 0:  # after the kernels have been compiled
            tracemalloc.start()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (chips == 7).all()
    assert peak < 25e6  # the source under the frame has 210 MB


def test_a_source_too_fine_to_average_is_refused_with_the_way_on(cut, tmp_path):
    path = write(tmp_path / "r.tif", np.ones((3000, 3000), "uint8"), grid(0.1), compress="deflate")
    job = {"x": [WEST + 100], "y": [NORTH - 100], "resolution": 200, "size": 1}
    with pytest.raises(chipmill.InputError, match=r"2,000 pixels.*--layer a\.resampling=nearest"):
        cut(**job, layer=f"a={path}")
    assert cut(**job, layer=[f"a={path}", "a.resampling=nearest"])["a"][:].item() == 1


def test_a_rerun_and_an_append_keep_the_stores_resampling(cut, tmp_path):
    pixels = np.random.default_rng(0).random((400, 400), np.float32)
    job = {"layer": [f"a={write(tmp_path / 'r.tif', pixels, grid(1))}"], "resolution": 10}
    x, y = [WEST + 200] * 2, [NORTH - 200] * 2
    first = cut(x[:1], y[:1], **job | {"layer": [*job["layer"], "a.resampling=nearest"]})
    cut(x[:1], y[:1], **job, out=first.path)
    store = cut(x, y, **job, out=first.path, append=True)
    np.testing.assert_array_equal(store["a"][1, ..., 0], pixels[125:285:10, 125:285:10])


def test_inspect_and_the_report_say_what_values_mean(cut, cli, tmp_path):
    path = write(tmp_path / "r.tif", np.ones((400, 400), "float32"), grid(1))
    store = cut([WEST + 200], [NORTH - 200], layer={"a": path}, resolution=10)
    said = "average, as the source is finer than the frames"
    facts = json.loads(cli("inspect", store.path, "--json").out)["meanings"]
    assert list(facts["a"]) == ["nodata", "units", "dates", "resampling"]
    assert facts["a"]["resampling"] == {"value": "auto", "origin": said}
    assert f"a resampling: auto ({said})" in cli("inspect", store.path).out
    assert said in chipmill.report(store, tmp_path / "r.html").read_text()
