import gc
import json
import pickle
import shutil
import time
import uuid
from pathlib import Path

import fsspec
import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import xarray

import chipmill
from chipmill import InputError, Loader, WorkError
from chipmill import transforms as T
from chipmill.convert.exporters import copies
from chipmill.store.verify import verify
from support.server import serve
from support.stores import write_store
from support.tiles import random_tile, store_bytes
from support.updates import Inputs


@pytest.fixture
def store(tmp_path, client, monkeypatch):
    monkeypatch.setattr(copies, "_CHUNK_BYTES", 2048)
    (tile := random_tile()).write_flat(tmp_path / "scenes")
    x, y = tile.points(30)
    table = {"x": x.round(1), "y": y.round(1), "crop": ["rye", "maïs", ""] * 10, "id": "007"}
    table |= {"yield t/ha": [1, 2, None] * 10, "acquired": "mine", "status": "sown"}
    pd.DataFrame(table).to_csv(tmp_path / "p.csv", sep=";", decimal=",", index=False)
    job = tmp_path / "p.csv", tmp_path / "scenes", tmp_path / "s.zarr"
    store = chipmill.extract(*job, crs="EPSG:32630", size=4, client=client)
    chipmill.split(store)
    chipmill.stats(store)
    store.add_field("score", np.arange(30.0))
    return store


@pytest.fixture
def copy(store, tmp_path):
    return chipmill.export(store, tmp_path / "shared.zarr", format="zarr")


def assert_reads_alike(store, place):
    other = pickle.loads(pickle.dumps(chipmill.open_store(place)))
    assert other.read_only and other.fields == store.fields and other.run == store.run
    pd.testing.assert_frame_equal(other.rows, store.rows)
    for key in (3, [9, 2, 9], slice(5, 20), (slice(None), 1, 2)):
        np.testing.assert_array_equal(other["tensors"][key], store["tensors"][key], strict=True)
    options = {"split": "train", "shuffle": True, "labels": "crop", "transforms": T.Normalize()}
    np.testing.assert_equal(*(list(Loader(each, 7, **options)) for each in (other, store)))
    assert verify(other) > store["tensors"].nbytes


def assert_xarray_selects(store, place, **options):
    data = xarray.open_zarr(place, chunks=None, **options)
    found = data.tensors.sel(band="B04").where(data.crop == "maïs", drop=True)
    np.testing.assert_array_equal(found, store["tensors"][1::3, :, :, 1])
    assert found.seq.values.tolist() == list(range(1, 30, 3))
    return data


def test_plain_xarray_has_the_bands_of_a_store_and_the_columns_of_a_copy(store, copy):
    assert xarray.open_zarr(store.path).band.values.tolist() == ["B08", "B04", "B03", "B02"]
    data = assert_xarray_selects(store, copy)
    assert data.x_input.dtype == float and abs(data.x_input - data.west - 20).max() < 10
    assert [data[name].values[0] for name in ("id", "acquired", "status_input")] == [
        "007",
        "mine",
        "sown",
    ]
    assert data.acquired_chipmill.values[0] == np.datetime64("2019-06-14T11:21:19")
    np.testing.assert_array_equal(data["yield t_ha"][:3], [1, 2, np.nan])
    assert_reads_alike(store, copy)


@pytest.mark.slow
def test_both_kinds_are_read_over_http_with_a_token_and_through_faults(store, copy, tmp_path):
    with serve(tmp_path) as server:
        assert_xarray_selects(store, server.url("shared.zarr"))
        server.token, server.fail_next = "secret", 2
        for name in ("shared.zarr", "s.zarr"):
            assert_reads_alike(store, server.url(name))
        opened, server.token = chipmill.open_store(server.url("shared.zarr")), "other"
        with pytest.raises(WorkError, match="HTTP 403") as raised:
            opened["tensors"][0]
        assert "secret" not in f"{raised.value} {opened}"
        with pytest.raises(InputError, match="not a complete chipmill store"):
            chipmill.open_store(server.url("nothing.zarr"))


def test_a_server_that_asks_for_a_pause_is_left_alone_for_so_long(store, copy, tmp_path):
    asked_at = []

    def busy_at_first(handler, name):
        if "/tensors/" not in name:
            return False
        asked_at.append(time.monotonic())
        return len(asked_at) == 1 and handler.answer(429, headers={"Retry-After": "2"})

    with serve(tmp_path, intercept=busy_at_first) as server:
        chip = chipmill.open_store(server.url("shared.zarr"))["tensors"][0]
    np.testing.assert_array_equal(chip, store["tensors"][0])
    assert len(asked_at) == 2 and asked_at[1] - asked_at[0] >= 2


def test_a_copy_needs_no_ranges_and_survives_broken_replies(store, copy, tmp_path):
    with serve(tmp_path, ranges=False, drop_next=2) as server:
        assert_reads_alike(store, server.url("shared.zarr"))
        (copy / "tensors/c.1.0.0.0").unlink()
        with pytest.raises(WorkError, match="is missing"):
            chipmill.open_store(server.url("shared.zarr"))["tensors"][8]


def test_a_shard_that_changes_on_the_server_is_refused_until_reopened(tmp_path):
    def write(folder, value):
        return write_store(folder, {"image": np.full((300, 64, 64, 1), value, np.float32)})

    write(tmp_path / "s", 1)
    with serve(tmp_path) as server:
        opened = chipmill.open_store(server.url("s"))
        assert (opened["image"][0] == 1).all()
        assert server.sent < opened["image"].nbytes / 2
        shutil.rmtree(tmp_path / "s")
        write(tmp_path / "s", 2)
        with pytest.raises(WorkError, match="changed on the server"):
            opened["image"][1]
        assert (chipmill.open_store(server.url("s"))["image"][1] == 2).all()


def test_other_schemes_go_through_fsspec(store):
    bucket = f"memory://{uuid.uuid4().hex}"
    chipmill.export(store, f"{bucket}/shared.zarr")
    fsspec.filesystem("memory").put(str(store.path), f"{bucket}/whole.zarr", recursive=True)
    for name in ("shared.zarr", "whole.zarr"):
        assert_reads_alike(store, f"{bucket}/{name}")
    with pytest.raises(InputError, match="not a complete chipmill store"):
        chipmill.open_store(f"{bucket}/nothing.zarr")
    with pytest.raises(InputError, match="cannot be reached"):
        chipmill.open_store("unknown://bucket/a.zarr")


def test_a_lost_or_changed_chunk_is_never_zeros(copy):
    (copy / "tensors/c.1.0.0.0").unlink()
    chunk = copy / "tensors/c.2.0.0.0"
    chunk.write_bytes(chunk.read_bytes()[:-9] + b"123456789")
    opened = chipmill.open_store(copy)
    for row, message in (8, "is missing"), (16, "cannot be decoded"):
        with pytest.raises(WorkError, match=message):
            opened["tensors"][row]


def test_a_copy_is_read_only_until_it_is_made_a_store_again(store, copy, tmp_path, cli):
    assert "read-only" in cli("split", copy).err
    for command, *flags in ["inspect"], ["stats"], ["report", "-o", tmp_path / "r.html"]:
        assert cli(command, copy, *flags).code == 0
    assert cli("export", copy, tmp_path / "back.zarr", "--format", "store").code == 0
    back, files = chipmill.open_store(tmp_path / "back.zarr"), store_bytes(store.path)
    verify(back)
    assert back.attributes == store.attributes and store_bytes(back.path).keys() == files.keys()
    assert "tensors.keys" in store.run["records"]
    for name in store.run["records"]:
        np.testing.assert_array_equal(back.record(name), store.record(name), strict=True)
    assert "earlier export" in cli("export", store.path, copy).err
    assert "never replaced" in cli("export", copy, store.path, "--overwrite").err
    assert "every row" in cli("export", store.path, tmp_path / "a.zarr", "--split", "val").err
    assert cli("export", store.path, copy, "--overwrite", "--fields", "score").code == 0
    assert list(chipmill.open_store(copy).fields) == ["score"] and cli("verify", copy).code == 0


@pytest.mark.slow
def test_a_copy_of_any_one_field_can_be_inspected_and_reported(tmp_path, cli):
    inputs = Inputs(tmp_path / "inputs")
    inputs.add_rows(8)
    inputs.add_month(days=(5,), cloud=0.1)
    inputs.write_layer("dem")
    inputs.add_parcel("rye", 0)
    store = chipmill.extract(out=tmp_path / "s.zarr", **inputs.job(indices="ndvi", dtype="int16"))
    assert list(store.fields) == ["tensors", "dem", "crop", "observations", "ndvi"]
    for name in store.fields:
        path = chipmill.export(store, tmp_path / f"{name}.zarr", fields=[name])
        facts = json.loads(cli("inspect", path, "--json").out)
        assert list(facts["meanings"]) == ([] if name == "observations" else [name])
        assert f"{name}: " in cli("inspect", path).out
        assert cli("inspect", path, "--row", "0").code == 0
        assert f"{name}: " in chipmill.report(path, tmp_path / f"{name}.html").read_text("utf-8")
        assert name in chipmill.open_store(path)._repr_html_()


def test_the_first_releases_stores_can_be_shared(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "store/released/v1.zip", tmp_path)
    for name in ("chips", "images"):
        copy = chipmill.export(tmp_path / f"{name}.zarr", tmp_path / f"{name}-copy.zarr")
        np.testing.assert_equal(*(list(Loader(path)) for path in (copy, tmp_path / f"{name}.zarr")))
    assert "B08" in xarray.open_zarr(tmp_path / "chips-copy.zarr").band


def test_a_killed_exports_draft_goes_and_a_live_ones_stays(store, tmp_path):
    from chipmill.store.writing import drafting

    (dead := tmp_path / f".a.zarr.{'0' * 32}.tmp" / "new").mkdir(parents=True)
    with drafting(tmp_path / "a.zarr") as live:
        chipmill.export(store, tmp_path / "a.zarr")
        assert live.exists() and not dead.parent.exists()


@pytest.mark.heavy
def test_a_copy_becomes_netcdf(store, copy, tmp_path):
    xarray.open_zarr(copy).to_netcdf(tmp_path / "a.nc")
    with xarray.open_dataset(tmp_path / "a.nc") as data:
        missing = ~store["tensors"][:].any(axis=-1)
        expected = np.where(missing, np.nan, store["tensors"][..., 0])
        assert missing.any()
        np.testing.assert_array_equal(data.tensors.sel(band="B08"), expected)
        assert data.crop.values[1] == "maïs"


@pytest.mark.heavy
def test_a_copy_goes_to_s3_and_back(store, monkeypatch, caplog):
    import s3fs
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
            monkeypatch.setenv(f"AWS_{name}", "test")
        (files := s3fs.S3FileSystem(use_listings_cache=False)).mkdir("bucket")
        with monkeypatch.context() as patch, pytest.raises(WorkError):
            patch.setattr(copies, "_labelled", None)
            chipmill.export(store, "s3://bucket/a.zarr")
        with pytest.raises(InputError, match="not a complete chipmill store"):
            chipmill.open_store("s3://bucket/a.zarr")
        assert str(chipmill.export(store, "s3://bucket/a.zarr")) == "s3://bucket/a.zarr"
        gc.collect()
        assert "Unclosed" not in caplog.text
        assert_reads_alike(store, "s3://bucket/a.zarr")
        assert_xarray_selects(store, "s3://bucket/a.zarr")
        files.pipe_file("bucket/mine.zarr/notes", b"x")
        files.pipe_file("bucket/bare.zarr/zarr.json", b'{"zarr_format": 3}')
        for name in "a", "mine", "bare":
            message = "earlier export" if name == "a" else "never replaced"
            with pytest.raises(InputError, match=message):
                chipmill.export(store, f"s3://bucket/{name}.zarr", overwrite=name != "a")
        chipmill.export(store, "s3://bucket/a.zarr", fields=["score"], overwrite=True)
        assert not files.find("bucket/a.zarr/tensors")
    finally:
        server.stop()


def test_columns_lose_no_fraction_of_a_second_and_fit_netcdf(tmp_path):
    times = np.array(["2020-01-01T01:02:03.25", "NaT"], "M8[ms]")
    table = {"seen": times, "half": np.float16([0.5, 2]), f"{'a' * 59} b": [1, 2]}
    store = write_store(tmp_path / "s", {"image": np.ones((2, 2, 2, 1))}, table=table)
    data = xarray.open_zarr(chipmill.export(store, tmp_path / "a.zarr"), chunks=None)
    np.testing.assert_array_equal(data.seen, times)
    np.testing.assert_array_equal(data.half.values, [0.5, 2], strict=True)
    assert data[f"{'a' * 59}_"].values.tolist() == [1, 2]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["a.zarr", "a.parquet", "a.gpkg"])
@pytest.mark.parametrize("mark", ".,")
def test_numbers_leave_as_numbers_and_ids_as_text(tmp_path, client, name, mark):
    tile = random_tile()
    tile.write_flat(tmp_path / "scenes")
    x, y = tile.points(3)
    cells = {
        "x": [f"{each:.1f}" for each in x],
        "y": [f"{each:.1f}" for each in y],
        "height": ["2", "2.0", "1.50"],
        "trees": ["4", "5", "-6"],
        "plot": ["1.1", "1.10", "1.2"],
        "code": ["007", "7", "8"],
    }
    lines = [
        ";".join(row).replace(".", mark) for row in (cells, *zip(*cells.values(), strict=True))
    ]
    (points := tmp_path / "points.csv").write_text("\n".join(lines))
    store = chipmill.extract(
        points, tmp_path / "scenes", tmp_path / "s", crs=tile.crs, client=client
    )
    path = chipmill.export(store, tmp_path / name)
    read = {"a.parquet": pd.read_parquet, "a.gpkg": gpd.read_file}.get(name)
    data = read(path) if read else xarray.open_zarr(path, chunks=None)
    assert data["height"].values.tolist() == [2, 2, 1.5]
    assert data["trees"].values.tolist() == [4, 5, -6]
    assert data["plot"].values.tolist() == [each.replace(".", mark) for each in cells["plot"]]
    assert data["code"].values.tolist() == cells["code"]
