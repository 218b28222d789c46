"""One update keeps the shards whose key holds, writes the others, and keeps what is the user's."""

import errno
import fcntl
import logging
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr

import chipmill
from chipmill.errors import InputError, WorkError
from chipmill.model.schema import Field, Schema
from chipmill.store import locks
from chipmill.store.reading import Store
from chipmill.store.staging import Contents
from chipmill.store.update import Update
from chipmill.store.updates import save_split, save_statistics
from chipmill.store.verify import verify

PIXELS = np.arange(14 * 3 * 2 * 2, dtype=np.uint16).reshape(14, 3, 2, 2, 1)
OLD = PIXELS[:10, :2]


class Job:
    """Writes `tensors` and a ragged field in shards of four rows. Keys follow from the pixels."""

    def __init__(self, out, pixels=OLD, **options):
        rows, self.pixels = len(pixels), pixels
        axes = ("time", "y", "x", "band")
        fields = (
            Field(name="tensors", dtype="uint16", shape=pixels.shape[1:], axes=axes),
            Field(name="ragged", dtype="int64", shape=(None,), role="data"),
        )
        self.schema = Schema(rows=rows, fields=fields, shard_rows=4, chunk_rows=2)
        sums = [str(pixels[start : start + 4].sum()) for start in range(0, rows, 4)]
        self.keys = {"tensors": sums, "ragged": ["constant"] * len(sums)}
        recipe = {"dates": ["2021-01-01", f"2021-0{pixels.shape[1]}-28"]}
        inputs = {"rows": str(rows)}
        self.update = Update(out, kind="chips", recipe=recipe, inputs=inputs, **options)

    def stage(self, **options):
        return self.update.run(lambda: self.update.stage(self.schema, self.keys, **options))

    def write(self, staging, shard, names):
        span = self.schema.shard_range(shard)
        with pickle.loads(pickle.dumps(staging)).writer(shard, names) as writer:
            if "tensors" in names:
                writer.extend("tensors", self.pixels[span.start : span.stop])
            if "ragged" in names:
                for row in span:
                    writer.append("ragged", np.arange(row if shard else 0))
            writer.commit()

    def finish(self, staging=None, **options):
        staging = staging or self.stage(**options)
        self.written = staging.pending()
        for shard, names in self.written.items():
            self.write(staging, shard, names)
        rows, steps = self.pixels.shape[:2]
        contents = Contents(
            columns={"status": np.zeros(rows, np.uint8)},
            time=np.arange(steps),
            attributes={},
            run={},
            records={"tensors.keys": np.arange(rows * 2).reshape(rows, 2)},
        )
        store = self.update.run(lambda: self.update.publish(staging, contents))
        verify(store)
        return store


@pytest.fixture
def store(tmp_path):
    store = Job(tmp_path / "out.zarr").finish()
    save_split(store, np.arange(10) % 3, {"method": "test"})
    save_statistics(store, "tensors", {"field": "tensors", "split_id": store.split_id})
    store.add_field("guess", np.arange(10.0))
    return store


def flip(path):
    data = path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 1]) + data[1:])


def files(path):
    found = (each for each in path.rglob("*") if each.is_file())
    return {each: each.read_bytes() for each in found if each != path / "run/zarr.json"}


def test_a_rerun_writes_only_the_shards_whose_key_differs(store):
    inode, pixels = (store.path / "tensors/c.0.0.0.0.0").stat().st_ino, OLD.copy()
    pixels[5] += 1
    job = Job(store.path, pixels)
    job.keys["ragged"][2] = ""
    assert job.update.stale(job.schema, job.keys) == {"tensors": [1], "ragged": [2]}
    assert list(store.path.parent.iterdir()) == [store.path]
    new = job.finish()
    assert job.written == {1: ["tensors"], 2: ["ragged"]}
    assert (store.path / "tensors/c.0.0.0.0.0").stat().st_ino == inode
    np.testing.assert_array_equal(new["tensors"][:], pixels)
    assert [len(row) for row in new["ragged"][:]] == [0, 0, 0, 0, 4, 5, 6, 7, 8, 9]
    assert new.shard_keys == job.keys
    assert Job(store.path).update.stale(job.schema, job.keys)["ragged"] == [2]


def test_shards_are_resumed_only_under_the_same_known_key(tmp_path):
    first, second = (Job(tmp_path / "out.zarr") for _ in range(2))
    first.keys["tensors"][1] = second.keys["tensors"][1] = ""
    second.keys["tensors"][2] = "other"
    staging = first.stage()
    for shard, names in staging.pending().items():
        first.write(staging, shard, names)
    assert not staging.pending()
    second.finish()
    assert second.written == {1: ["tensors"], 2: ["tensors"]}


def test_of_two_drivers_of_one_job_the_second_returns_the_first_ones_store(tmp_path):
    for _ in "first run", "rerun":
        one, other = (Job(tmp_path / "out.zarr") for _ in range(2))
        staging = other.stage()
        for shard, names in staging.pending().items():
            other.write(staging, shard, names)
        store = one.finish()
        contents = Contents(columns={"status": np.zeros(10, np.uint8)}, attributes={}, run={})
        found = other.update.run(lambda: other.update.publish(staging, contents))  # noqa: B023
        assert found.run["id"] == store.run["id"]


@pytest.mark.sweep
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 9), flip])
@pytest.mark.parametrize(
    "name",
    [
        "tensors/c.1.0.0.0.0",
        "ragged/shard_1/c.0",
        "ragged/index/c.0.0",
        "status/c.0",
        "status/zarr.json",
        "run/zarr.json",
    ],
)
def test_a_repair_restores_every_byte_and_changes_no_row(store, harm, name, caplog):
    before = files(store.path)
    harm(store.path / name)
    job = Job(store.path)
    assert job.update.damaged_shards("tensors") == ([1] if "tensors" in name else [])
    assert job.update.damaged_metadata() == ([name] if name.startswith(("status", "run")) else [])
    with caplog.at_level(logging.WARNING):
        job.finish()
    assert files(store.path) == before
    assert not caplog.messages


def test_a_record_is_a_zarr_array_and_is_none_once_damaged(store):
    expected = np.arange(20).reshape(10, 2)
    np.testing.assert_array_equal(store.record("tensors.keys"), expected)
    np.testing.assert_array_equal(zarr.open_array(store.path / "run/tensors.keys")[:], expected)
    flip(store.path / "run/tensors.keys/c.0.0")
    assert store.record("tensors.keys") is None
    assert store.record("other") is None
    verify(store)


def test_kept_shards_are_linked_whatever_their_key_under_their_old_checksum(store):
    flip(store.path / "tensors/c.0.0.0.0.0")
    job = Job(store.path, PIXELS[:, :2], grows=True)
    job.keys["tensors"] = ["new"] * 4
    with pytest.raises(WorkError, match=r"rows 0 to 3\) does not match"):
        job.finish(kept={"tensors": range(3)})
    assert job.written == {2: ["tensors", "ragged"], 3: ["tensors", "ragged"]}
    new = Store(store.path)
    np.testing.assert_array_equal(new["guess"][:], [*range(10), *[np.nan] * 4])
    assert new["split"][:].tolist() == [*np.arange(10) % 3, 255, 255, 255, 255]
    assert new.manifest.statistics
    assert not new.manifest.stale


def test_an_added_series_gets_empty_steps_when_time_is_appended(store):
    store.add_field("mask", np.ones((10, 2, 2, 2), np.uint8))
    with pytest.raises(InputError, match="pass --append"):
        Job(store.path, PIXELS[:10])
    new = Job(store.path, PIXELS[:10], grows=True).finish()
    assert new["mask"][0, :, 0, 0].tolist() == [1, 1, 255]
    assert xarray.open_zarr(new.path)["mask"].sizes["time"] == 3


def test_unfinished_appends_and_reruns_do_not_block_each_other(store):
    Job(store.path, PIXELS[:12, :2], grows=True).stage()
    Job(store.path).stage()
    assert len(Job(store.path, PIXELS[:, :2], grows=True).finish()) == 14
    assert list(store.path.parent.iterdir()) == [store.path]


def test_an_append_is_refused_if_the_store_changed_meanwhile(store):
    append = Job(store.path, PIXELS[:, :2], grows=True)
    Job(store.path, OLD + 1).finish()
    with pytest.raises(WorkError, match="again"):
        append.finish()
    np.testing.assert_array_equal(Store(store.path)["tensors"][:], OLD + 1)


def test_the_shard_size_is_kept_until_shards_are_too_many_or_too_large(store):
    update, (field, _) = Job(store.path).update, Job(store.path).schema.fields
    assert update.schema_for(100, (field,)).shard_rows == 4
    assert update.schema_for(1000, (field,)) == Schema.plan(1000, (field,))
    wide = replace(field, shape=(100, 1024, 1024, 1))
    assert update.schema_for(10, (wide,)) == Schema.plan(10, (wide,))


def test_an_added_field_is_stale_once_the_pixels_under_it_change(store):
    store.add_field("early", np.ones(2), rows=[0, 1])
    pixels = OLD.copy()
    pixels[5] += 1
    Job(store.path, pixels).finish()
    new = Job(store.path, pixels).finish()
    assert new.manifest.stale == ["guess"]
    assert not new.manifest.statistics
    new.add_field("guess", np.ones(10), overwrite=True)
    assert not new.manifest.stale


def test_a_rerun_keeps_a_lost_added_field_listed(store):
    shutil.rmtree(store.path / "guess")
    with pytest.raises(WorkError, match=r"(?s)guess/c\.0.*chipmill drop"):
        Job(store.path).finish()
    Store(store.path).drop_field("guess")
    verify(Store(store.path))


def test_tidy_deletes_what_a_killed_tidy_left(store):
    hidden = store.path.with_name(f".out.zarr.partial.{'0' * 32}.tmp")
    shutil.copytree(store.path, hidden / "old")
    Job(store.path).update.tidy()
    assert list(store.path.parent.iterdir()) == [store.path]


def test_an_export_says_that_a_field_is_stale(store, cli, tmp_path):
    Job(store.path, OLD + 1).finish()
    shared = tmp_path / "shared.zarr"
    assert "guess is stale" in cli("export", store.path, shared).err
    assert Store(shared).manifest.stale == ["guess"]
    assert "stale" not in cli("export", store.path, tmp_path / "a.npy", "--fields", "tensors").err


def test_ranks_that_overwrite_a_stale_field_replace_it_together(store, monkeypatch):
    store = Job(store.path, OLD + 1).finish()
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in 0, 1:
        monkeypatch.setenv("RANK", str(rank))
        store.add_field("guess", [-1.0], rows=[rank], overwrite=True)
    np.testing.assert_array_equal(store["guess"][:], [-1, -1, *[np.nan] * 8])
    assert not store.manifest.stale


def test_a_copy_keeps_the_shard_keys(store, tmp_path):
    shared = chipmill.export(store, tmp_path / "shared.zarr")
    copy = Store(chipmill.export(shared, tmp_path / "copy.zarr", format="store"))
    assert copy.shard_keys == store.shard_keys
    np.testing.assert_array_equal(copy.record("tensors.keys"), np.arange(20).reshape(10, 2))


@pytest.mark.parametrize("moment", ["status", "new"])
def test_without_flock_a_paused_append_never_drops_a_field(store, monkeypatch, moment):
    """The append pauses as it writes the new store, or just before it swaps the stores."""
    rename, paused = os.rename, []

    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def pausing(source, target):
        target = Path(target)
        if moment in (target.name, target.parent.name) and ".partial" in str(target) and not paused:
            paused.append(True)
            monkeypatch.setattr(locks, "_SILENT_SECONDS", 0.2)
            store.add_field("late", np.ones(10))
        rename(source, target)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(os, "rename", pausing)
    monkeypatch.setattr(os, "replace", pausing)
    with pytest.raises(WorkError, match="paused"):
        Job(store.path, PIXELS[:, :2], grows=True).finish()
    assert len(Store(store.path)["late"]) == 10
    assert len(Job(store.path, PIXELS[:, :2], grows=True).finish()["late"]) == 14
