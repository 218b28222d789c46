"""A table's columns, from the file to the loader's labels."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
from rasterio import Affine

import chipmill
from chipmill import InputError
from chipmill.display.report.balance import class_balance, label_columns
from support.warping import write

WEST, NORTH = 500_000, 5_900_000
X = WEST + 100.5 + 50 * np.arange(3)


@pytest.fixture
def cut(tmp_path, client):
    heights = np.arange(1600, dtype="float32").reshape(40, 40)
    dem = write(tmp_path / "dem.tif", heights, Affine(10, 0, WEST, 0, -10, NORTH))

    def run(points, **settings):
        settings |= {"crs": "EPSG:32630", "size": 2, "client": client, "layers": {"dem": dem}}
        return chipmill.extract(points, None, tmp_path / "s.zarr", **settings)

    return run


def frame(**columns):
    return pd.DataFrame({"x": X, "y": NORTH - 100.5, **columns})


def labels(store, name, **options):
    (batch,) = chipmill.Loader(store, labels=[name], **options)
    return batch[name]


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["csv", "xlsx", "geojson", "gpkg", "parquet", "frame"])
def test_a_gap_in_the_yields_is_nan_from_any_format(cut, tmp_path, kind):
    table, path = (
        frame(tonnes=[9.5, "#N/A", 101], land=["NA", "ZA", "#N/A"]),
        tmp_path / f"p.{kind}",
    )
    text = table.astype({"tonnes": str})
    shapes = gpd.GeoDataFrame(text, geometry=gpd.points_from_xy(table.x, table.y), crs=32630)
    savers = {"csv": table.to_csv, "xlsx": table.to_excel, "parquet": text.to_parquet}
    if kind != "frame":
        savers.get(kind, shapes.to_file)(path, index=False)
    store = cut(table if kind == "frame" else path)
    np.testing.assert_array_equal(labels(store, "tonnes"), [9.5, np.nan, 101])
    assert labels(store, "land").tolist() == [0, 1, -1]


def test_the_coordinates_show_that_commas_are_decimal(cut, tmp_path):
    table = frame(tonnes=[1.125, np.nan, 3.375])
    table.to_csv(path := tmp_path / "p.csv", sep=";", decimal=",", na_rep="#NV", index=False)
    np.testing.assert_array_equal(labels(cut(path), "tonnes"), table.tonnes)


def test_a_gap_leaves_numbers_in_exports_xarray_and_the_report(cut, tmp_path):
    table = frame(tonnes=[1.125, np.nan, 1.125], code=["3", "n/a", "-"])
    table = pd.concat([table, table])
    table.to_csv(path := tmp_path / "p.csv", sep=";", decimal=",", na_rep="#NV", index=False)
    store = cut(path)
    chipmill.export(store, tmp_path / "t.parquet")
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "t.parquet").tonnes, table.tonnes)
    np.testing.assert_array_equal(store.to_xarray()["tonnes"], table.tonnes)
    assert label_columns(store, store.table(), None) == ["code"]
    assert class_balance(store, store.table(), "code").classes == [("(empty)", [4]), ("3", [2])]


def test_numbers_are_not_appended_to_a_label_of_class_ids(cut, tmp_path):
    def label(value):
        shapes = gpd.points_from_xy([WEST], [NORTH]).buffer(900)
        gpd.GeoDataFrame({"v": [value]}, geometry=shapes, crs=32630).to_file(tmp_path / "v.geojson")
        return f"v={tmp_path}/v.geojson:v"

    cut(frame()[:2], label=label("oak"))
    with pytest.raises(InputError, match="now read as numbers"):
        cut(frame(), label=label("12"), append=True)


def test_a_stray_cell_is_refused_and_both_remedies_work(cut):
    store = cut(table := frame(lead=["1.5", "<0.5", "2"]))
    with pytest.raises(InputError, match=r"'<0\.5' at SEQ 1 is not a plain number"):
        labels(store, "lead")
    assert labels(store, "lead", categorical=["lead"]).tolist() == [0, 2, 1]
    store = cut(table.assign(mended=[1.5, 0.25, 2]), append=True)
    assert labels(store, "mended").tolist() == [1.5, 0.25, 2]


def test_a_store_that_kept_an_empty_row_is_never_shifted(cut, tmp_path):
    """Earlier releases gave a sheet's empty row a SEQ, as a data frame's still has."""
    rows = [[str(X[0]), str(NORTH - 100), "a"], ["", "", ""], [str(X[1]), str(NORTH - 100), "b"]]
    before = cut(pd.DataFrame(rows, columns=["x", "y", "name"]))["dem"][:]
    path, extra = tmp_path / "p.csv", [str(X[2]), str(NORTH - 100), "c"]

    def saved(rows):
        path.write_text("\n".join(["x,y,name", *map(",".join, rows)]))
        return path

    for table in (rows, [*rows, extra]):
        for append in (False, True):
            with pytest.raises(InputError, match=r"differ|only 2 of|SEQ 1 was"):
                cut(saved(table), append=append)
    rows[1][:2] = "NA", "NA"
    np.testing.assert_array_equal(cut(saved(rows))["dem"][:], before)
    store = cut(saved([*rows, extra]), append=True)
    assert store.rows["name"].tolist() == ["a", "", "b", "c"]
    np.testing.assert_array_equal(store["dem"][:3], before)
