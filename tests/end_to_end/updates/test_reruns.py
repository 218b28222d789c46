"""What a rerun or an append keeps, repairs and leaves behind."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import chipmill
from support.tiles import store_bytes
from support.updates import GRID, damage, data_files, perform_killed
from support.warping import write

ONE_DATE = {"dates": None, "every": None, "composite": None}


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["delete", "cut short", "flip a bit"])
def test_a_rerun_repairs_a_shard_and_keeps_the_split_and_added_fields(inputs, run, out, cli, how):
    chipmill.split(store := run(), block=100, seed=7)
    store.add_field("guess", guess := np.arange(10.0))
    split = chipmill.open_store(out)["split"][:]
    damage(data_files(out, "tensors")[0], how)
    assert cli("verify", out).code != 0
    store = run()
    np.testing.assert_array_equal(store["tensors"][:], inputs.medians()[0])
    np.testing.assert_array_equal(store["split"][:], split)
    np.testing.assert_array_equal(store["guess"][:], guess)
    assert (verified := cli("verify", out)).code == 0, verified.err


def test_a_rerun_keeps_the_class_ids_that_an_append_gave(inputs, run):
    inputs.add_parcel("maize", 0)
    inputs.add_parcel("wheat", 1)
    run()
    inputs.add_rows(1)
    inputs.add_parcel("barley", -1)
    store, classes = run(append=True), ["", "maize", "wheat", "barley"]
    assert store.attributes["classes"]["crop"] == classes
    store.add_field("guess", guess := store["crop"][:][:, 2, 2, 0])
    store = run()
    assert store.attributes["classes"]["crop"] == classes
    np.testing.assert_array_equal(store["crop"][:], inputs.crops(classes))
    assert store["crop"][10][2, 2, 0] == guess[10] == 3
    np.testing.assert_array_equal(store["guess"][:], guess)


def test_a_default_that_is_spelled_out_is_the_same_job(run, tmp_path):
    before = store_bytes((store := run(**ONE_DATE)).path)
    spelled_out = ONE_DATE | {"composite": "best"}
    assert store_bytes(run(**spelled_out).path) == before
    assert run(tmp_path / "other.zarr", **spelled_out).fields == store.fields


@pytest.mark.parametrize("names", [("soil", "dem"), ("dem", "soil")], ids=" then ".join)
def test_a_layer_reaches_beyond_the_layer_that_is_named_first(inputs, run, names):
    write(inputs.folder / "soil.tif", np.ones((30, 30), "float32"), GRID)
    inputs.write_layer("dem")
    assert {max(row["top"], row["left"]) > 30 for row in inputs.rows} == {True, False}
    layers = {name: inputs.folder / f"{name}.tif" for name in names}
    store = run(scenes=None, bands=None, layer=layers, **ONE_DATE)
    np.testing.assert_array_equal(store["dem"][:], inputs.chips(inputs.layers["dem"][..., None]))


def test_an_append_writes_no_more_than_is_free_or_is_refused_first(inputs, run, out, monkeypatch):
    def sizes():
        return {file.stat().st_ino: file.stat().st_size for file in out.rglob("*")}

    free, job = 3 * 10**6, ONE_DATE | {"size": 64, "bands": "B04", "scale": "raw"}
    inputs.add_rows(980, corners=[(30, 30)] * 980)
    run(**job)  # one shard of 8 MB
    before, old_sizes = store_bytes(out), sizes()
    inputs.add_rows(10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    # An open file keeps its inode's number from being used again.
    with data_files(out, "tensors")[-1].open("rb"):
        try:
            store = run(append=True, **job)
        except chipmill.InputError as error:
            assert "free" in str(error) and store_bytes(out) == before
            assert [path.name for path in out.parent.iterdir()] == [out.name]
        else:
            assert len(store) == 1000
            assert sum(size - old_sizes.get(inode, 0) for inode, size in sizes().items()) <= free


@pytest.mark.slow
@pytest.mark.parametrize("deletion", [1, 10])
def test_an_append_that_is_killed_as_it_cleans_up_leaves_nothing_behind(
    inputs, run, out, small_shards, deletion
):
    run()
    inputs.add_rows(3)
    assert perform_killed(out, "extract", inputs.job(append=True), "clean-up", deletion)
    np.testing.assert_array_equal(run(append=True)["tensors"][:], inputs.medians()[0])
    assert [path.name for path in out.parent.iterdir()] == [out.name]
