import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

import chipmill
from chipmill.config.loading import load_config
from chipmill.samples import thinning
from chipmill.samples.features import read_features
from chipmill.samples.tables import columnar, vector

WEST, NORTH = 500_000.0, 5_900_000.0
# The chip of this job starts at the corner, and has pixels of 10 m.
JOB = {"x": [WEST + 40], "y": [NORTH - 40], "resolution": 10, "size": 8}


def box(row, col, height, width=None):
    west, north = WEST + 10 * col, NORTH - 10 * row
    return shapely.box(west, north - 10 * height, west + 10 * (width or height), north)


def save(path, shapes, to=32630, **columns):
    frame = gpd.GeoDataFrame(columns, geometry=list(shapes), crs=32630).to_crs(to)
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_file(path)
    return path


def test_the_ground_between_shapes_is_missing_if_0_would_be_a_value(cut, tmp_path):
    columns = {"from_0": [0, 1], "from_1": [1, 2], "share": [0.5, 2], "name": ["a", "b"]}
    path = save(tmp_path / "f.gpkg", [box(0, 0, 2), box(4, 4, 2)], **columns)
    cases = {
        "from_0": ({"label": True, "column": "from_0"}, [0, 1, 255]),
        "from_1": ({"label": True, "column": "from_1"}, [1, 2, 0]),
        "share": ({"label": True, "column": "share"}, [0.5, 2, np.nan]),
        "floors": ({"column": "from_1"}, [1, 2, 255]),
        "names": ({"column": "name"}, [1, 2, 0]),
        "any": ({}, [1, 1, 0]),
        "zero": ({"label": True, "column": "from_0", "background": 0}, [0, 1, 0]),
        "none": ({"column": "name", "background": "none"}, [1, 2, 255]),
        "minus": ({"column": "name", "background": -1}, [1, 2, -1]),
        "half": ({"column": "from_1", "background": 0.1}, [1, 2, 0.1]),
    }
    store = cut(**JOB, layers={name: {"source": path} | keys for name, (keys, _) in cases.items()})
    for name, (_, expected) in cases.items():
        np.testing.assert_array_equal(store[name][0][[0, 4, 7], [0, 4, 0], 0], expected, name)
    assert store.fields["from_0"].nodata == 255
    assert store.attributes["cover"]["from_0"]["marked"] == 1


def test_an_append_keeps_the_background_and_the_ids_of_other_spellings(cut, tmp_path):
    names = ["Forêt", "forêt ", "FORE\u0302T", "eau"]
    shapes = [box(0, n, 1) for n in range(4)]
    path = save(tmp_path / "f.gpkg", shapes, Kind=names)
    store = cut(**JOB, label=[f"k={path}:KIND", "k.background=none"])
    assert store.attributes["classes"]["k"] == ["", "FORÊT", "eau"]
    save(path, shapes, Kind=["EAU", "forêt", "blé", "Blé"])
    job = JOB | {"x": JOB["x"] * 2, "y": JOB["y"] * 2}
    store = cut(**job, label=f"k={path}:KIND", out=store.path, append=True)
    assert store.attributes["classes"]["k"] == ["", "FORÊT", "eau", "Blé"]
    assert store["k"][:][:, 0, :5, 0].tolist() == [[1, 1, 1, 2, 255], [2, 1, 3, 3, 255]]


@pytest.mark.parametrize("crs", [32630, 4326])
def test_a_shape_without_a_pixel_centre_takes_the_pixel_with_most_of_it(cut, tmp_path, crs):
    field, strip = box(1.6, 1.6, 0.7), box(3.4, 5.1, 2.2, 0.3)
    hook = box(7.1, 0.2, 0.2, 2.2).union(box(7.1, 0.2, 0.6, 0.6))
    path = save(tmp_path / "f.gpkg", [field, strip, hook], crs, n=[1, 2, 3])
    expected = np.zeros((8, 8))
    expected[1, 1], expected[4, 5], expected[7, 0] = 1, 2, 3
    np.testing.assert_array_equal(cut(**JOB, label=f"k={path}:n")["k"][0][..., 0], expected)
    store = cut(points=path, label=f"k={path}", resolution=10, size=8)
    for seq, (row, col) in enumerate([(1, 1), (4, 5), (7, 0)]):
        top, left = (NORTH - store["north"][seq]) / 10, (store["west"][seq] - WEST) / 10
        assert np.argwhere(store["footprint"][seq][..., 0]).tolist() == [[row - top, col - left]]


def test_a_long_strip_takes_one_pixel_in_all(cut, tmp_path):
    strip = box(2.1, -700, 0.2, 1400).union(box(2.1, 600.1, 0.35, 0.8))
    path = save(tmp_path / "f.gpkg", [strip])
    store = cut(**JOB | {"x": [WEST + 40, WEST + 6000], "y": [NORTH - 40] * 2}, label=f"k={path}")
    assert np.argwhere(store["k"][:][..., 0]).tolist() == [[1, 2, 4]]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "crs"), [("f.gpkg", 32630), ("f.shp", 4326), ("f.parquet", 3857), ("f.fgb", 32630)]
)
def test_far_shapes_are_dropped_but_keep_their_classes(cut, tmp_path, monkeypatch, name, crs):
    shapes = [box(500 + n, 900, 1) for n in range(600)] + [box(0, 0, 2), box(0, 100, 2)]
    kinds, codes = ["far"] * 600 + ["near", "later"], np.ones(602, int)
    kinds[300], codes[310], codes[320] = "a", 0, 1000
    path = save(tmp_path / name, shapes, crs, kind=kinds, code=codes)
    job = {"label": [f"k={path}:kind", f"c={path}:code"], "resolution": 10, "size": 8}
    x, y = [WEST + 40, WEST + 1040], [NORTH - 40] * 2
    whole = cut(x, y, **job)
    for module in (thinning, columnar, vector):
        monkeypatch.setattr(module, "BATCH_ROWS", 100)
    features, _ = read_features([path], "code", None, lambda crs, s: np.zeros(len(s), bool))
    assert len(features.shapes) < 40
    store = cut(x, y, **job, out=cut(x[:1], y[:1], **job).path, append=True)
    assert store.attributes["classes"] == {"k": ["", "a", "far", "later", "near"]}
    assert not store.run["warnings"]
    for field in "kc":
        np.testing.assert_array_equal(store[field][:], whole[field][:], strict=True)
    assert store["c"][0][[0, 7], 0, 0].tolist() == [1, 65535]
    with pytest.raises(chipmill.InputError, match="covers no sample"):
        cut([WEST - 9000], [NORTH], **job)


def test_any_key_of_a_layer_is_given_as_name_dot_key(tmp_path):
    (config := tmp_path / "c.yaml").write_text("layers: {dem: {source: dem.tif, timed: true}}")
    given = {
        "layer": ["s1.bands=VV,VH", "s1=s1", "dem.Resampling=AVERAGE", "dem.timed=false"],
        "label": {"k": "f.gpkg", "k.background": -1, "k.bands": "[a, b]"},
    }
    layers = load_config(config, given).config.layers
    assert (layers["dem"].resampling, layers["dem"].timed) == ("average", False)
    assert (layers["s1"].bands, layers["k"].bands) == (("VV", "VH"), ("a", "b"))
    assert (layers["k"].label, layers["k"].background) == (True, -1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["a.size=16"], r"layers\.a\.size is not a setting\. A layer has: source, "),
        (["a.resample=mode"], r"The nearest is layers\.NAME\.resampling"),
        (["b.timed=true"], "The layer b has no source"),
        (["a.timed=true", "a.timed=false"], "set twice"),
        (["a.bands=[1"], r"write \[a, b\]"),
        (["a.background=inf"], "give a number, none or auto"),
        (["a.label=true", "a.resampling=average"], "never interpolated"),
    ],
)
def test_a_bad_key_of_a_layer_is_refused(keys, message):
    with pytest.raises(chipmill.InputError, match=message):
        load_config(None, {"layer": ["a=a.tif", *keys]})


def test_a_usual_fill_in_a_column_is_missing_unless_other_values_are_named(cut, tmp_path):
    shapes = [box(0, n, 1) for n in range(3)]
    path = save(tmp_path / "f.gpkg", shapes, mass=[120.5, -9999, -1], floors=[3, -9999, -1])
    keys = {"usual": {}, "named": {"nodata": -1}, "kept": {"nodata": "none"}}
    layers = {name: {"source": path, "column": "mass"} | more for name, more in keys.items()}
    data = cut(**JOB, layers=layers, label=f"floors={path}:floors").to_xarray()
    found = [data[name].values[0, 0, :3, 0] for name in (*keys, "floors")]
    expected = [120.5, np.nan, -1], [120.5, -9999, np.nan], [120.5, -9999, -1], [3, np.nan, -1]
    np.testing.assert_array_equal(found, expected)


def test_spellings_of_a_class_in_a_table_are_one_class(cut, tmp_path):
    path = save(tmp_path / "f.gpkg", [box(0, 0, 8)])
    crops = ["Wheat", "wheat ", "rye", "WHEAT"]
    table = pd.DataFrame({"x": WEST + 40, "y": NORTH - 40, "crop": crops})
    store = cut(points=table, crs=32630, resolution=10, size=8, label={"a": path})
    loader = chipmill.Loader(store, labels=["crop"], shuffle=False)
    assert loader.classes["crop"] == ["WHEAT", "rye"]
    assert next(iter(loader))["crop"].tolist() == [0, 0, 1, 0]
