import json
import logging
from itertools import product

import numpy as np
import pyproj
import pytest

import chipmill
from chipmill import InputError, Loader, WorkError
from chipmill.model.schema import Field
from chipmill.store.updates import save_split
from support.stores import write_store


def plain(path, rows=1000, **options):
    return write_store(path / "s", {"tensors": np.ones((rows, 2, 2, 1), np.uint8)}, **options)


def placed(path, epsg, west, north, pixel, size=4, bands=("B04",), more=None, **options):
    """Chips of `size` pixels, with these north-west corners."""
    rows = len(west)
    columns = {"epsg": np.broadcast_to(epsg, rows).astype(np.int32), "west": west, "north": north}
    columns |= dict.fromkeys(("pixel_width", "pixel_height"), pixel * np.ones(rows)) | (more or {})
    field = Field(name="tensors", dtype="uint8", shape=(size, size, len(bands)), channels=bands)
    data = {"tensors": np.ones((rows, *field.shape), np.uint8)}
    return write_store(path / "s", data, fields=[field], columns=columns, **options)


def around(lon, lat, metres, systems, rows=900):
    """Return random corners near a place, each in one of the CRSs."""
    rng = np.random.default_rng(0)
    local = f"+proj=aeqd +lon_0={lon} +lat_0={lat} +datum=WGS84"
    corners, which = rng.uniform(-metres, metres, (2, rows)), rng.integers(len(systems), size=rows)
    for n, crs in enumerate(systems):
        to = pyproj.Transformer.from_crs(local, crs, always_xy=True)
        corners[:, which == n] = to.transform(*corners[:, which == n])
    return local, which, *corners


def shared_ground(store, local, systems, which):
    """Count the pairs of rows in different splits that overlap, by shapely in one plane."""
    shapely = pytest.importorskip("shapely")
    rows = store.rows
    side = rows.pixel_width * store["tensors"].shape[1]
    boxes = (
        shapely.box(rows.west, rows.north - side, rows.west + side, rows.north).to_numpy().copy()
    )
    for n, crs in enumerate(systems):
        to = pyproj.Transformer.from_crs(crs, local, always_xy=True)
        boxes[which == n] = shapely.transform(
            boxes[which == n], lambda xy, to=to: np.column_stack(to.transform(*xy.T))
        )
    a, b = shapely.STRtree(boxes).query(boxes, "intersects")
    codes = store["split"][:]
    return a[(codes[a] != codes[b]) & (codes[a] < 3) & (codes[b] < 3)]


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, [600, 200, 200, 0]),
        ({"fractions": (0.7, 0.2, 0.1)}, [700, 200, 100, 0]),
        ({"fractions": (0.9, 0.1)}, [900, 100, 0, 0]),
        ({"fractions": (0.333, 0.333, 0.333)}, [334, 333, 333, 0]),
        ({"subset": 0.1}, [60, 20, 20, 900]),
    ],
)
def test_a_random_split_has_exactly_its_fractions(tmp_path, options, counts):
    store = plain(tmp_path)
    assert list(chipmill.split(store, **options).values()) == counts
    assert np.bincount(store["split"][:], minlength=256)[[0, 1, 2, 255]].tolist() == counts
    assert Loader(store, split="val").num_samples == counts[1]


def test_a_seed_gives_the_same_split_in_every_release(tmp_path):
    store = plain(tmp_path, 10)
    chipmill.split(store)
    expected = [0, 2, 0, 0, 1, 0, 0, 0, 2, 1]
    assert store["split"][:].tolist() == expected
    chipmill.split(store, seed=1)
    assert store["split"][:].tolist() != expected


def test_rows_without_pixels_are_in_no_split(tmp_path):
    status = (np.arange(70) % 7).astype(np.uint8)
    store = plain(tmp_path, 70, columns={"status": status})
    assert chipmill.split(store) == {"train": 12, "val": 4, "test": 4, "left_out": 50}
    assert np.array_equal(store["split"][:] == 255, status > 1)


def test_a_datasets_own_split_is_replaced_only_on_request(tmp_path, caplog):
    store = plain(tmp_path, 10)
    save_split(store, np.arange(10) % 2, {"method": "dataset"})
    assert chipmill.split(store)["val"] == 5 and "is kept" in caplog.text
    with pytest.raises(InputError, match="--replace"):
        chipmill.split(store, (0.8, 0.1, 0.1))
    assert chipmill.split(store, replace=True)["val"] == 2


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("lon", "lat", "systems", "pixels", "block"),
    [
        (-3, 53, [32630], [50], 1000),
        (0, 52, [32630, 32631], [50, 50], 1000),
        (0, 52, [32630, 32631], [100, 100], 150),
        (180, -17, [32760, 32701], [50, 50], 1000),
        (180, 60, [4326], [0.0005], 700),
        (0, 70, [3857, 32631], [150, 50], 1000),
        (-74, 40.7, [2263], [200], 1000),
        (0, -90, [3031], [50], 1000),
    ],
    ids=["one", "zones", "large", "antimeridian", "degrees", "mercator", "feet", "pole"],
)
def test_blocks_put_no_ground_in_two_splits(tmp_path, lon, lat, systems, pixels, block):
    local, which, west, north = around(lon, lat, 3000, systems)
    store = placed(tmp_path, np.array(systems)[which], west, north, np.array(pixels)[which])
    chipmill.split(store, block=0)
    assert len(shared_ground(store, local, systems, which)) > 100
    counts = chipmill.split(store)
    assert len(shared_ground(store, local, systems, which)) == 0
    assert counts["left_out"] < 250 and min(counts["val"], counts["test"]) > 120
    counts = chipmill.split(store, block=block)
    assert len(shared_ground(store, local, systems, which)) == 0
    assert len(store) == 900 and counts["left_out"] > 0
    if block > 500:
        assert counts["left_out"] < 250 and min(counts["val"], counts["test"]) > 120


def test_in_format_1_a_crs_without_a_code_comes_from_the_scene(tmp_path):
    systems = ["+proj=tmerc +lon_0=9.3 +datum=WGS84", 32632]
    local, which, west, north = around(9, 46, 3000, systems)
    scenes = [{"id": "a", "crs": pyproj.CRS(systems[0]).to_wkt()}, {"id": "b", "crs": "EPSG:32632"}]
    more = {"scene": which.astype(np.int32)}
    attributes = {"format_version": 1, "kind": "chips", "scenes": scenes}
    store = placed(tmp_path, which * 32632, west, north, 50, more=more, attributes=attributes)
    assert chipmill.split(store, block=1000)["left_out"] < 250
    assert len(shared_ground(store, local, systems, which)) == 0


def test_a_random_split_says_how_many_rows_leak(tmp_path, caplog):
    local, which, west, north = around(-3, 53, 5000, [32630])
    store = placed(tmp_path, 32630, west, north, 50)
    chipmill.split(store, block=0)
    leaking = (store["split"][np.unique(shared_ground(store, local, [32630], which))] > 0).sum()
    assert f"{leaking} of the 360 rows in val and test share ground" in caplog.text


@pytest.mark.parametrize(("bands", "buffer"), [(("B04",), False), (("B04", "B11"), True)])
def test_chips_that_only_meet_share_ground_only_through_a_coarser_band(tmp_path, bands, buffer):
    north, west = np.mgrid[:30, :30].reshape(2, -1) * 30.0 + [[5.9e6], [4e5]]
    options = {"more": {"scene": np.zeros(900, np.int32)}, "attributes": {"scenes": []}}
    store = placed(tmp_path, 32630, west, north, 10, 3, bands, **options)
    assert (chipmill.split(store, block=200)["left_out"] > 0) == buffer


def test_blocks_need_a_georeference_and_warn_when_too_few(tmp_path, caplog):
    with pytest.raises(InputError, match="no georeference"):
        chipmill.split(plain(tmp_path), block=1000)
    west = np.array([4e5, 4e5 + 100, np.nan])
    store = placed(tmp_path, [32630, 32630, 0], west, west * 0 + 5.9e6, 10)
    assert chipmill.split(store, block=1e6) == {"train": 2, "val": 0, "test": 0, "left_out": 1}
    assert "1 row without a georeference" in caplog.text and "val split is empty" in caplog.text


def test_the_command_splits_and_refuses_bad_options(tmp_path, cli):
    path = plain(tmp_path).path
    result = cli("split", path, "--fractions", "0.7,0.2,0.1", "--json")
    assert json.loads(result.out) == {"train": 700, "val": 200, "test": 100, "left_out": 0}
    for options in ["--fractions=60,20,20", "--fractions=a", "--fractions=nan,1,0", "--block=-1"]:
        assert cli("split", path, options).code == 2
    assert cli("split", path, "--seed=-1").code == cli("split", path, "--subset=2").code == 2
    assert chipmill.open_store(path).rows.split.value_counts()["train"] == 700
    assert cli("verify", path).code == 0


def scattered(path, rows, order=None, **table):
    """The first so many of 2,000 places, of which neighbours overlap."""
    west, north = np.random.default_rng(3).integers(0, 300, (2, 2000))[:, :rows] * 10.0
    order = np.arange(rows) if order is None else order
    path.mkdir(exist_ok=True)
    table = {name: np.asarray(values)[:rows][order] for name, values in table.items()} or None
    return placed(path, 32630, 5e5 + west[order], 59e5 + north[order], 10, table=table)


def overlaps(store):
    codes, west, north = (store[name][:] for name in ("split", "west", "north"))
    meet = (abs(west - west[:, None]) < 40) & (abs(north - north[:, None]) < 40)
    return meet & (codes != codes[:, None]) & (codes < 3) & (codes[:, None] < 3)


@pytest.mark.sweep
@pytest.mark.parametrize("block", [0, None, 400])
@pytest.mark.parametrize("table", [{}, {"id": range(2000)}, {"kind": ["a", "b"] * 1000}])
def test_like_keeps_old_rows_in_any_order_and_new_ones_do_not_leak(tmp_path, block, table):
    old = scattered(tmp_path / "old", 1000, **table)
    chipmill.split(old, (0.5, 0.3, 0.2), block=block)
    order = np.random.default_rng(0).permutation(1500)
    new = scattered(tmp_path / "new", 1500, order, **table)
    counts = chipmill.split(new, like=old.path)
    was = order < 1000
    # Without a column to tell them apart, two rows on one spot may swap.
    alone = ~new.rows.duplicated(["west", "north"], keep=False).to_numpy() | ("id" in table)
    assert (new["split"][was & alone] == old["split"][order[was & alone]]).all()
    assert not overlaps(new)[~was & alone].any()
    used = 1500 - counts["left_out"]
    assert used > 1350 and counts["val"] / used == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize("block", [0, None, 300])
def test_groups_stay_whole_and_each_class_gets_the_fractions(tmp_path, block):
    farm = np.random.default_rng(0).integers(0, 400, 2000)
    crop = np.where(farm < 20, "rare", np.where(farm % 2, "wheat", "rye"))
    store = scattered(tmp_path, 2000, farm=farm, crop=crop)
    chipmill.split(store, group="farm", stratify="crop", block=block)
    rows = store.rows[store.rows.split != "left_out"]
    assert (rows.groupby("farm").split.nunique() == 1).all()
    shares = rows.groupby("crop").split.value_counts(normalize=True).unstack()
    assert abs(shares[["train", "val", "test"]] - [0.6, 0.2, 0.2]).max(axis=None) < (
        0.04 if block == 0 else 0.13
    )
    assert block == 0 or not overlaps(store).any()


def test_stratified_rows_are_exact_and_measures_go_by_deciles(tmp_path):
    store = plain(tmp_path, table={"kind": [7] * 990 + [9] * 10, "height": np.arange(1000) / 7})
    chipmill.split(store, stratify="kind")
    assert np.bincount(store["split"][990:]).tolist() == [6, 2, 2]
    chipmill.split(store, stratify="height", seed=1)
    assert {tuple(np.bincount(part)) for part in store["split"][:].reshape(10, -1)} == {
        (60, 20, 20)
    }


def test_a_column_gives_the_parts(tmp_path, cli):
    words = ["Train", " validation", "TEST", "", "train"] * 400
    words[3:23:5] = "#N/A", "none", "n.a.", "left out"
    store = scattered(tmp_path, 2000, split=words, fold=np.arange(2000) % 5)
    assert cli("split", store.path, "--column", "split", "--block", 0).code == 0
    store.reload()
    assert store["split"][:].tolist() == [0, 1, 2, 255, 0] * 400
    for block in (None, 100):
        chipmill.split(store, column="split", block=block)
        kept = store["split"][:] != 255
        assert not overlaps(store).any() and kept.sum() > 1000
        assert (store["split"][:] == [0, 1, 2, 255, 0] * 400)[kept].all()
    for options, message in [
        ({"column": "fold"}, "fold is '0' at SEQ 0"),
        ({"column": "split", "seed": 1}, "only with --block"),
        ({"group": "farm"}, "--group: .* no column 'farm'"),
        ({"like": plain(tmp_path / "other")}, "has no split"),
    ]:
        with pytest.raises(InputError, match=message):
            chipmill.split(store, **options)


@pytest.mark.parametrize("key", ["group", "stratify"])
def test_like_says_that_its_rule_needs_a_column(tmp_path, key):
    ids, farms = list(range(40)), list("abcdefgh") * 5
    old = plain(tmp_path / "old", 40, table={"id": ids, "farm": farms})
    new = plain(tmp_path / "new", 40, table={"id": ids, "holding": farms})
    chipmill.split(old, **{key: "farm"})
    with pytest.raises(InputError, match=f"--like: that split was made with --{key} farm"):
        chipmill.split(new, like=old)
    chipmill.split(new, like=old, **{key: "holding"})
    assert (new["split"][:] == old["split"][:]).all()


def test_beside_like_even_a_usual_value_overrides_the_rule(tmp_path, cli):
    old = plain(tmp_path / "old", 20, table={"id": list(range(20))})
    new = plain(tmp_path / "new", 200, table={"id": list(range(200))})
    chipmill.split(old, (0.9, 0.05, 0.05), seed=7)
    assert chipmill.split(new, like=old)["train"] == 180
    seeded = new["split"][:].copy()
    assert chipmill.split(new, (0.6, 0.2, 0.2), like=old)["train"] == 120
    chipmill.split(new, like=old, seed=42)
    assert (new["split"][:] != seeded).any()
    for flags, train in ((), 180), (("--fractions", "0.6,0.2,0.2"), 120):
        printed = cli("split", new.path, "--like", old.path, "--json", *flags).out
        assert json.loads(printed)["train"] == train


def test_like_warns_of_groups_that_the_old_split_parts(tmp_path, caplog):
    table = {"id": list(range(6)), "farm": list("aabbcc")}
    table["part"] = ["train", "test", "val", "val", "train", ""]
    old, new = (plain(tmp_path / name, 6, table=table) for name in ("old", "new"))
    chipmill.split(old, group="farm")
    chipmill.split(new, like=old)
    assert "several splits" not in caplog.text
    chipmill.split(old, column="part")
    chipmill.split(new, like=old, group="farm")
    assert "1 group of farm in several splits" in caplog.text


def test_what_is_no_name_of_a_column_is_refused(tmp_path):
    chipmill.split(store := plain(tmp_path, 10))
    for options, message in [
        ({"group": np.arange(10)}, "group must be the name of a column"),
        ({"like": 3}, "like must be a chipmill store"),
        ({"column": "split"}, "has no column 'split'"),
    ]:
        with pytest.raises(InputError, match=message):
            chipmill.split(store, **options)
    with pytest.raises(InputError, match="must be a name or a list of names"):
        Loader(store, categorical=True)


def corners(kind):
    """Return the corners of chips of 40 m, in metres."""
    rng = np.random.default_rng(1)
    if kind == "towns":
        return rng.uniform(0, 3e4, (2, 40))[:, rng.integers(40, size=1500)] + rng.normal(
            0, 100, (2, 1500)
        )
    if kind == "cluster":
        return rng.normal(0, 300, (2, 1500))
    if kind in ("tiles", "stride"):
        return np.mgrid[:40, :40].reshape(2, -1) * (40.0 if kind == "tiles" else 20.0)
    rows, side = {"sparse": (1000, 5e4), "dense": (1500, 1500), "tiny": (5, 5e3)}[kind]
    return rng.uniform(0, side, (2, rows))


def laid(path, kind, **options):
    west, north = np.round(corners(kind), -1)
    return placed(path, 32630, 5e5 + west, 59e5 + north, 10, **options)


def rule_of(store):
    return store.attributes["splits"][store.split_id]


@pytest.mark.parametrize(
    ("kind", "most_lost"),
    {
        "sparse": 0.005,
        "tiny": 0,
        "tiles": 0,
        "towns": 0.03,
        "dense": 0.1,
        "stride": 0.12,
        "cluster": 0.15,
    }.items(),
)
def test_the_default_split_shares_no_ground_and_loses_few_rows(tmp_path, caplog, kind, most_lost):
    store = laid(tmp_path, kind)
    with caplog.at_level(logging.INFO, "chipmill"):
        *parts, lost = chipmill.split(store).values()
    assert not overlaps(store).any() and lost <= most_lost * len(store)
    assert np.array(parts) / sum(parts) == pytest.approx([0.6, 0.2, 0.2], abs=0.03)
    codes, block = store["split"][:], rule_of(store)["block"]
    assert f"blocks of {block:,.0f} m" in caplog.text and "WARNING" not in caplog.text
    chipmill.split(store, block=block)
    assert (store["split"][:] == codes).all()


def test_a_subset_shares_no_ground(tmp_path):
    store = laid(tmp_path, "dense")
    counts = chipmill.split(store, subset=0.4)
    assert not overlaps(store).any() and 550 < 1500 - counts["left_out"] <= 600


def test_rows_on_one_spot_all_train_with_a_warning(tmp_path, caplog):
    west = 5e5 + np.arange(30.0)
    store = placed(tmp_path, 32630, west, west * 0 + 59e5, 10)
    assert chipmill.split(store) == {"train": 30, "val": 0, "test": 0, "left_out": 0}
    assert "too few separate places" in caplog.text and "--block 0" in caplog.text
    assert chipmill.split(store, block=0)["test"] == 6


def test_by_default_rows_without_a_place_are_dealt_singly(tmp_path):
    west = np.where(np.arange(100) < 10, 5e5, np.nan)
    store = placed(tmp_path, np.where(np.isnan(west), 0, 32630), west, west * 0 + 59e5, 10)
    assert list(chipmill.split(store).values()) == [60, 20, 20, 0]
    assert len(set(store["split"][:10])) == 1


def test_like_takes_the_block_size_unless_another_is_given(tmp_path):
    old, new = scattered(tmp_path / "old", 100), scattered(tmp_path / "new", 2000)
    chipmill.split(old), chipmill.split(new)
    assert rule_of(new)["block"] != rule_of(old)["block"]
    for block, expected in (None, rule_of(old)["block"]), (250, 250), (0, None):
        chipmill.split(new, like=old, block=block)
        assert rule_of(new).get("block") == expected and not overlaps(new).any()


def test_like_leaves_out_old_rows_whose_larger_chips_now_overlap(tmp_path):
    west, north = np.mgrid[:30, :30].reshape(2, -1) * 20.0 + [[5e5], [59e5]]
    old = placed(tmp_path / "old", 32630, west, north, 10, size=2)
    new = placed(tmp_path / "new", 32630, west - 10, north + 10, 10)
    assert chipmill.split(old)["left_out"] == 0
    chipmill.split(new, like=old)
    kept = new["split"][:] != 255
    assert not overlaps(new).any() and (new["split"][:] == old["split"][:])[kept].all()


def test_a_given_block_size_gives_the_same_split_in_every_release(tmp_path):
    store = scattered(tmp_path, 2000, farm=np.arange(2000) // 4)
    for options, expected in [({}, "4c13b7b8702f"), ({"group": "farm"}, "a332c41b7360")]:
        chipmill.split(store, seed=3, block=300, **options)
        assert store.split_id[:12] == expected


def damage(store, name):
    (file,) = (store.path / name).glob("c.*")
    data = bytearray(file.read_bytes())
    data[0] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("which", "name"),
    [("old", "split"), *product(["old", "new"], ["west", "status", "input/table"])],
)
def test_no_split_is_made_from_a_damaged_store(tmp_path, which, name):
    stores = {key: scattered(tmp_path / key, 50, id=range(50)) for key in ("old", "new")}
    chipmill.split(stores["old"])
    damage(stores[which], name)
    with pytest.raises(WorkError, match=f"(?s){which}/s.*{name}.* does not match its checksum"):
        chipmill.split(stores["new"], like=stores["old"])
    assert "split" not in chipmill.open_store(stores["new"].path)


@pytest.mark.parametrize("name", ["split", "tensors", "status"])
def test_no_statistics_are_saved_from_a_damaged_store(tmp_path, name):
    chipmill.split(store := plain(tmp_path, 20))
    damage(store, name)
    with pytest.raises(WorkError, match=f"{name}.* does not match its checksum"):
        chipmill.stats(store)
    assert not chipmill.open_store(store.path).attributes["statistics"]


def test_a_damaged_split_feeds_no_loader_and_a_datasets_is_not_replaced_unasked(tmp_path):
    store = plain(tmp_path, 10)
    save_split(store, np.arange(10) % 2, {"method": "dataset"})
    damage(store, "split")
    with pytest.raises(WorkError, match="does not match its checksum"):
        Loader(store, split="train")
    with pytest.raises(WorkError, match="--replace"):
        chipmill.split(store)
    assert chipmill.split(store, replace=True)["train"] == 6
