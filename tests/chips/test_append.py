import shutil
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from rasterio import Affine

import chipmill
from chipmill import InputError, WorkError
from chipmill import transforms as T
from chipmill.model.schema import Schema
from chipmill.store import update
from chipmill.store.verify import verify
from support import series
from support.tiles import BANDS, random_tile, store_bytes
from support.warping import write

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

WEST, NORTH = series.WEST, series.NORTH


@pytest.fixture
def tiles(tmp_path):
    made = [random_tile(n, name=f"30UV{'BA'[n]}", west=WEST + 1200 * n) for n in range(2)]
    for n, tile in enumerate(made):
        tile.write_flat(tmp_path / "scenes" / str(n))
    return made


@pytest.fixture
def table(tiles):
    """60 rows on the first tile, then 40 on both, of which one is on neither and one nowhere."""
    x, y = np.hstack([tiles[0].points(80), tiles[1].points(20)])
    x[70], x[71] = 400_000, np.nan
    return pd.DataFrame({"x": x, "y": y, "crop": ["rye", "wheat"] * 40 + ["barley"] * 20})


@pytest.fixture
def cut(tmp_path, client):
    def run(points, out="s.zarr", scenes="scenes", **settings):
        settings = {"crs": "EPSG:32630", "size": 4, "client": client} | settings
        return chipmill.extract(points, scenes and tmp_path / scenes, tmp_path / out, **settings)

    return run


@pytest.fixture
def small_shards(monkeypatch):
    def plan(rows, fields, typical_row_bytes=0):
        return Schema(rows=rows, fields=fields, shard_rows=16, chunk_rows=4)

    monkeypatch.setattr(Schema, "plan", plan)


@pytest.fixture
def dem(tmp_path):
    heights = np.random.default_rng(0).random((40, 60), np.float32)
    return write(tmp_path / "dem.tif", heights, Affine(30, 0, WEST, 0, -30, NORTH))


def assert_same(store, fresh):
    verify(store)
    assert (store.fields, store.columns) == (fresh.fields, fresh.columns)
    for name in (*fresh.fields, *(name for name in fresh.columns if name != "scene")):
        np.testing.assert_array_equal(store[name][:], fresh[name][:], name, strict=True)
    pd.testing.assert_frame_equal(store.rows.astype(str), fresh.rows.astype(str))
    for name in ("recipe", "inputs", "cover", "classes"):
        assert store.attributes.get(name) == fresh.attributes.get(name)
    used = [
        {s["id"]: (s["rows"], s["thresholds"]) for s in each.attributes["scenes"]}
        for each in (store, fresh)
    ]
    assert used[0] == used[1]


@pytest.mark.parametrize("settings", [{}, {"scale": "raw"}, {"resolution": 20, "dtype": "int16"}])
def test_rows_and_a_layer_added_in_turns_equal_one_run(cut, table, dem, small_shards, settings):
    cut(table[:60], append=True, **settings)
    cut(table[:75], append=True, **settings)
    settings = settings | {"layers": {"dem": dem}}
    store = cut(table, append=True, **settings)
    assert_same(store, cut(table, "fresh.zarr", **settings))
    before = store_bytes(store.path)
    assert cut(table, append=True, **settings).run["id"] == store.run["id"]
    scenes = store.rows.scene.dropna().tolist()
    assert cut(table, **settings).rows.scene.dropna().tolist() == scenes
    assert settings.get("resolution") or store_bytes(store.path) == before
    assert [path.name for path in store.path.parent.glob("*s.zarr*")] == ["s.zarr"]


def test_a_series_with_layers_alone_or_shapes_grows_alike(cut, tmp_path, dem):
    for shot in series.random_shots(1):
        shot.write(tmp_path / "shots")
    x, y = np.random.default_rng(0).uniform(30, 450, (2, 30)) * [[1], [-1]] + [[WEST], [NORTH]]
    fields = gpd.GeoDataFrame(geometry=shapely.buffer(shapely.points(x, y), 12), crs=32630)
    timed = {
        "bands": series.BANDS,
        "dates": "2023-03/2023-06",
        "every": "1M",
        "composite": "median",
    }
    for n, settings in enumerate(
        [timed | {"scenes": "shots"}, {"scenes": None, "layer": f"a={dem}"}]
    ):
        cut(fields[:20], f"{n}.zarr", **settings)
        settings["label"] = f"b={dem}"
        store = cut(fields, f"{n}.zarr", append=True, **settings)
        assert_same(store, fresh := cut(fields, f"fresh{n}.zarr", **settings))
        assert n or store.picks(25).to_pylist() == fresh.picks(25).to_pylist() != []


def test_only_what_is_new_is_read_and_written(cut, table, tiles, tmp_path, small_shards, reads):
    old = cut(table[:60])
    inodes = [(old.path / f"tensors/c.{n}.0.0.0").stat().st_ino for n in range(4)]
    reads.clear()
    store = cut(table[:61], append=True)
    assert {name[-11:-8] for name, _ in reads} == {*BANDS, "SCL"} and len(reads) == 5
    now = [(old.path / f"tensors/c.{n}.0.0.0").stat().st_ino for n in range(4)]
    assert [a == b for a, b in zip(inodes, now, strict=True)] == [True, True, True, False]
    shutil.rmtree(tmp_path / "scenes" / "0")
    store = cut(pd.concat([table[:61], table[80:]], ignore_index=True), append=True)
    assert set(store.rows.status) <= {"ok", "partial"} and len(store) == 81


def test_old_rows_and_pooled_thresholds_outlast_a_better_scene(cut, table, tmp_path, caplog):
    old = cut(table[:60], thresholds="global")
    chipmill.split(old)
    pixels, (scene,) = old["tensors"][:], old.attributes["scenes"]
    shutil.copytree(old.path, tmp_path / "rerun.zarr")
    better = random_tile(19, day=20)
    better.layers["SCL"][:] = 4
    better.write_flat(tmp_path / "scenes" / "later")
    store = cut(table, thresholds="global", append=True)
    np.testing.assert_array_equal(store["tensors"][:60], pixels)
    assert [each["thresholds"] for each in store.attributes["scenes"]] == [scene["thresholds"]] * 3
    raw = cut(table, "raw.zarr", scale="raw")["tensors"][60:]
    np.testing.assert_array_equal(store["tensors"][60:], raw / np.float32(scene["thresholds"]))
    cut(table[:60], "rerun.zarr", thresholds="global")
    assert "changed 60 rows of 60: 36 train, 12 val, 12 test, 0 left out" in caplog.text


def test_a_layer_whose_unit_changed_is_refused(cut, table, dem):
    def relabel(unit):
        with rasterio.open(dem, "r+") as file:
            file.units = [unit]

    relabel("gpm")
    cut(table[:60], layer={"dem": dem})
    dem.touch()
    cut(table[:62], layer={"dem": dem}, append=True)
    relabel("gpdam")
    with pytest.raises(InputError, match="is in gpm in the store, but its files are now in gpdam"):
        cut(table[:65], layer={"dem": dem}, append=True)


def test_a_scene_whose_files_changed_gets_a_second_record(cut, table, tmp_path):
    old = cut(table[:60]).attributes["scenes"][0]
    random_tile(7, name="30UVB").write_flat(tmp_path / "scenes" / "0")
    first, second = (store := cut(table[:65], append=True)).attributes["scenes"]
    assert first == old and second["thresholds"] != old["thresholds"]
    assert store["scene"][:].tolist() == [0] * 60 + [1] * 5
    assert_same(cut(table[:65]), cut(table[:65], "fresh.zarr"))


@pytest.mark.parametrize("rule", [{"block": 300}, {"group": "crop"}, {"stratify": "crop"}, {}])
def test_the_split_added_fields_and_class_ids_stay(cut, table, small_shards, rule):
    old = cut(table[:60], size=8)
    chipmill.split(old, **rule)
    chipmill.stats(old)
    old.add_field("embedding", embedding := np.arange(120.0).reshape(60, 2))
    old.add_field("guess", guess := np.arange(60 * 64).reshape(60, 8, 8).astype("int16"))
    (old.path / "notes.txt").write_text("mine")
    codes = old["split"][:]
    store = cut(table, size=8, append=True)
    verify(store)
    now = store["split"][:]
    assert (now[:60] == codes).all() and (now[60:] < 3).sum() > 15
    assert store["split"][70:72].tolist() == [255, 255]
    west, north = store["west"][:], store["north"][:]
    meet = (abs(west - west[:, None]) < 80) & (abs(north - north[:, None]) < 80)
    assert not (meet & (now != now[:, None]) & (now < 3) & (now[:, None] < 3))[60:].any()
    np.testing.assert_array_equal(store["embedding"][:60], embedding, strict=True)
    np.testing.assert_array_equal(store["guess"][:60], guess, strict=True)
    assert np.isnan(store["embedding"][60:]).all() and (store["guess"][60:] == 32767).all()
    assert (store.path / "notes.txt").read_text() == "mine"
    loader = chipmill.Loader(store, labels="crop", transforms=T.Normalize())
    assert loader.classes["crop"] == ["rye", "wheat", "barley"]
    np.testing.assert_array_equal(next(iter(loader))["guess"][:60], guess)


def test_a_labels_classes_keep_their_values_and_it_may_miss_the_new_rows(cut, table, tmp_path):
    def save(*kinds):
        boxes = [
            shapely.box(WEST + 1200 * n, NORTH - 999, WEST + 1200 * n + 1200, NORTH) for n in (0, 1)
        ]
        frame = gpd.GeoDataFrame({"kind": kinds}, geometry=boxes[: len(kinds)], crs=32630)
        frame.to_file(tmp_path / "c.geojson")

    label, rows = f"cover={tmp_path}/c.geojson:kind", pd.concat([table[:20], table[80:]])
    rows = rows[(rows.x - WEST - 1200).abs() > 100].reset_index(drop=True)
    save("wood")
    cut(rows[:10], label=label)
    cut(rows[:-5].drop(rows.index[10:20]), "missed.zarr", label=label)
    assert not cut(rows.drop(rows.index[10:20]), "missed.zarr", label=label, append=True)["cover"][
        -5:
    ].any()
    save("wood", "field")
    store = cut(rows, label=label, append=True)
    assert store.attributes["classes"] == {"cover": ["", "wood", "field"]}
    assert store["cover"][:, 2, 2, 0].tolist() == np.where(rows.x > WEST + 1200, 2, 1).tolist()


def test_an_area_takes_layers_without_its_scenes_being_cut(cut, tiles, dem, tmp_path):
    old = cut(None, area=dem, size=32)
    store = cut(None, area=dem, size=32, layers={"dem": dem}, append=True)
    assert_same(store, cut(None, "fresh.zarr", area=dem, size=32, layers={"dem": dem}))
    assert old.attributes["area"] == store.attributes["area"]
    with pytest.raises(InputError, match="covers another area"):
        cut(None, area=tiles[0].files["B04"], size=32, append=True)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda t: t[:50], {}, "only 50 of those 60 rows"),
        (lambda t: t.drop(columns="crop"), {}, "lacks the column crop"),
        (lambda t: t.replace("wheat", "oats"), {}, "crop of SEQ 1 was 'wheat' and is now 'oats'"),
        (lambda t: t, {"size": 8}, "size was 4 and is now 8"),
        (lambda t: t[:60], {"bands": "red"}, "bands was"),
        (lambda t: t, {"layers": {}}, "need the layer dem too"),
        (lambda t: t, {"overwrite": True}, "give one of them"),
        (lambda t: t, {"append": False}, "pass --append"),
        (
            lambda t: t.drop(t.index[60:70])[:61],
            {},
            "Of the new rows: .* no point lies on any scene",
        ),
    ],
)
def test_another_table_or_setting_is_refused(cut, table, dem, change, settings, message):
    before = store_bytes((old := cut(table[:60], layers={"dem": dem})).path)
    with pytest.raises(InputError, match=message):
        cut(change(table), **{"append": True, "layers": {"dem": dem}} | settings)
    assert store_bytes(old.path) == before


def test_damage_gets_no_fresh_checksum(cut, table):
    with (cut(table[:60]).path / "tensors/c.0.0.0.0").open("r+b") as file:
        file.write(b"oops")
    with pytest.raises(WorkError, match="does not match its checksum"):
        cut(table, append=True)


@pytest.mark.parametrize("step", ["Assembly", "carry_over", "rename", "tidy"])
def test_a_broken_off_append_leaves_a_whole_store_and_resumes(cut, table, monkeypatch, reads, step):
    chipmill.split(old := cut(table[:60]), block=300)
    codes, rename = old["split"][:], Path.rename

    def fail(*args, **options):
        if step == "rename" and (args[0].name, args[1].name) != ("new", "s.zarr"):
            return rename(*args)
        if step != "tidy" or args[0].out == old.path:
            raise KeyboardInterrupt
        return None

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            {"rename": Path, "tidy": update.Update}.get(step, update),
            step,
            fail,
        )
        cut(table, append=True)
    assert step == "rename" or len(chipmill.open_store(old.path)) == (100 if step == "tidy" else 60)
    reads.clear()
    store = cut(table, append=True)
    assert not reads and (store["split"][:60] == codes).all()
    assert sorted(path.name for path in old.path.parent.iterdir()) == ["s.zarr", "scenes"]
    np.testing.assert_array_equal(store["tensors"][:], cut(table, "fresh.zarr")["tensors"][:])


def test_parts_and_a_dry_run_see_only_the_new_rows(cut, table, capsys):
    before = store_bytes((old := cut(table[:60])).path)
    found = cut(table, append=True, dry_run=True)
    assert (found.rows, found.covered) == (40, 38) and "38 covered" in capsys.readouterr().out
    assert [cut(table, append=True, part=(n, 2)) for n in range(2)] == [None, None]
    assert store_bytes(old.path) == before
    assert_same(cut(table, append=True), cut(table, "fresh.zarr"))


def test_a_store_of_the_first_release_takes_a_layer(cut, tmp_path, dem):
    shutil.unpack_archive(Path(__file__).parents[1] / "store/released/v1.zip", tmp_path)
    old = chipmill.open_store(tmp_path / "chips.zarr")
    pixels, codes = old["tensors"][:], old["split"][:]
    points = old.table().to_pandas().iloc[[3, 1, 2, 6, 4, 5]]  # in the order of its table
    size = old.attributes["recipe"]["size"]
    store = cut(points, "chips.zarr", None, size=size, layers={"dem": dem}, append=True)
    verify(store)
    np.testing.assert_array_equal(store["tensors"][:], pixels)
    assert (store["split"][:] == codes).all() and np.isfinite(store["dem"][3]).all()
    assert store["center_lon"][3] == pytest.approx(-3, abs=0.01)


def test_codes_keep_their_ids_when_text_joins_them(cut, table):
    table["code"] = ["10", "2", "NA"] * 20 + ["other", "10"] * 20
    for rows, classes in (60, ["2", "10"]), (100, ["2", "10", "NA", "other"]):
        loader = chipmill.Loader(cut(table[:rows], append=True), labels="code", categorical="code")
        assert loader.classes["code"] == classes
        assert next(iter(loader))["code"][:2].tolist() == [1, 0]


def test_a_spreadsheet_may_respell_numbers_but_not_codes(cut, table, tmp_path):
    table = table.round().assign(size=[2.0, 2.5] * 50, code="007")
    table[:60].to_csv(path := tmp_path / "p.csv", index=False)
    cut(path)
    for changed, message in [
        (table.assign(code=7), "code of SEQ 0 was '007' and is now '7'"),
        (table.replace(2.5, 3), "size of SEQ 1 was '2.5' and is now '3'"),
    ]:
        changed.to_csv(path, index=False, float_format="%.10g")
        with pytest.raises(InputError, match=message):
            cut(path, append=True)
    table.to_csv(path, index=False, float_format="%.10g")
    assert_same(cut(path, append=True), cut(path, "fresh.zarr"))


def test_an_export_grows_only_as_a_store_with_all_its_fields(cut, table, dem, tmp_path):
    layers = {"dem": dem}
    copy = chipmill.export(cut(table[:60], layers=layers), tmp_path / "copy.zarr")
    with pytest.raises(InputError, match="is a shared copy"):
        cut(table, "copy.zarr", layers=layers, append=True)
    for kept, gone in ("tensors", "dem"), ("dem", "tensors"):
        chipmill.export(copy, tmp_path / kept, format="store", fields=[kept])
        for rows in 60, 100:
            with pytest.raises(InputError, match=f"exported without {gone}"):
                cut(table[:rows], kept, layers=layers, append=rows > 60)
    chipmill.export(copy, tmp_path / "whole", format="store")
    assert_same(
        cut(table, "whole", layers=layers, append=True), cut(table, "fresh.zarr", layers=layers)
    )


def test_shapes_cannot_follow_points(cut, table):
    places = shapely.points(table.x[:20], table.y[:20])
    places[10:] = shapely.buffer(places[10:], 15)
    cut((frame := gpd.GeoDataFrame(geometry=places, crs=32630))[:10])
    with pytest.raises(InputError, match="made from points alone"):
        cut(frame, append=True)


def test_many_new_classes_do_not_stop_an_append_to_a_stratified_split(cut, table):
    table["crop"] = ["rye", "wheat"] * 5 + [f"kind {n}" for n in range(90)]
    chipmill.split(old := cut(table[:10], size=1), stratify="crop")
    codes = old["split"][:]
    now = cut(table[:60], size=1, append=True)["split"][:]
    assert (now[:10] == codes).all() and (now < 3).all()


def test_rows_with_a_seq_are_appended_but_not_sorted_anew(cut, table):
    table["SEQ"] = [*range(61, 1, -1), *range(104, 64, -1)]
    cut(table[:60])
    with pytest.raises(InputError, match="in their old order"):
        cut(table.sort_values("SEQ"), append=True)
    assert_same(cut(table, append=True), cut(table, "fresh.zarr"))
