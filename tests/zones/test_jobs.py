"""Bad input, resuming, job arrays and clusters, for tables."""

import logging
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely

import chipmill
from chipmill.io.blocks import BlockReader
from chipmill.zones import records
from support import imagery
from support.clusters import BLIND, External, environment
from support.series import NORTH, WEST, random_shots
from support.server import serve
from support.stac import Api, item_of
from support.zones import frame, random_shapes

SOURCE = Path(chipmill.__file__).parents[1]
JOB = {"indices": "ndvi", "dates": "2023-03/2023-06", "every": "1M", "reduce": "mean,std,median"}


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A job of several regions."""
    monkeypatch.setattr("chipmill.zones.plan._MOST_PIXELS", 2**9)
    for shot in random_shots(0, 4):
        shot.write(tmp_path / "scenes")
    random_shapes(0, 40, 680, 480).to_file(tmp_path / "fields.gpkg")
    return {"points": tmp_path / "fields.gpkg", "scenes": tmp_path / "scenes", **JOB}


def flags(job):
    names = {key: "--index" if key == "indices" else f"--{key}" for key in job}
    return [str(word) for key, value in job.items() for word in (names[key], value)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--index nvdi", "The nearest is ndvi"),
        ("--bands gren", "The nearest name is green"),
        ("--reduce mean,meadian", "The nearest is median"),
        ("--reduce p100", "The nearest is max"),
        ("--index x=__import__('os')", "A formula has only"),
        ("--size 32", "--size is for the chips of `chipmill run`"),
        ("--scale percentile", "--scale is for the chips"),
        ("--buffer nan", "buffer is nan"),
        ("--backend cuda", "computed on the CPU"),
        ("--every observation --wide", "--wide needs steps that all samples share"),
        ("--dates 2020", "2020"),
        ("--bands red --index red=nir*2", "Two columns would have the name red_"),
        ("-o t.zarr", "OUT.parquet, OUT.csv or OUT.gpkg"),
        ("-o fields.gpkg --overwrite", "is one of the inputs"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(job, cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("chipmill.runtime.session.Runtime.prepare", lambda *_: None)
    result = cli("zonal", *flags(job), "-o", "t.parquet", *words.split())
    assert (result.code, message in result.err) == (2, True), result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fields.gpkg", "scenes"]


def test_a_run_of_chips_points_to_zonal(job, tmp_path, client):
    chips = job["points"], job["scenes"], tmp_path / "a.zarr"
    with pytest.raises(chipmill.InputError, match=r"do not fit.*`chipmill zonal`"):
        chipmill.extract(*chips, bands="nir", client=client)
    with pytest.raises(chipmill.InputError, match="--buffer is for the tables of `chipmill zonal`"):
        chipmill.extract(*chips, bands="nir", size=4, buffer=30, client=client)


@pytest.mark.slow
def test_an_interrupted_run_leaves_no_table_and_resumes(job, tmp_path, client, monkeypatch, caplog):
    whole, out = chipmill.zonal(**job, client=client), tmp_path / "t.csv"
    save, parts = records.Reduced.save, tmp_path / "t.csv.partial/parts"

    def save_three(*arguments):
        if len([x for x in parts.iterdir() if x.is_dir()]) == 3:
            raise KeyboardInterrupt
        save(*arguments)

    def interrupt(*_):
        raise KeyboardInterrupt

    for name, stand_in in ("records.Reduced.save", save_three), ("table.Table._long", interrupt):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(f"chipmill.zones.{name}", stand_in)
            with caplog.at_level(logging.INFO, "chipmill"):
                chipmill.zonal(**job, out=out, client=client)
        assert not out.exists()
    assert "Already done: 3 regions" in caplog.text
    imagery.cut(max(parts.glob("*/whole.npy"), key=lambda x: x.stat().st_size), 0.9)
    pd.testing.assert_frame_equal(chipmill.zonal(**job, out=out, client=client), whole)
    assert "is damaged, so its region is read again" in caplog.text
    assert sorted(x.name for x in tmp_path.iterdir()) == ["fields.gpkg", "scenes", "t.csv"]


@pytest.mark.slow
def test_a_job_array_gives_the_table_and_a_rerun_keeps_it(job, tmp_path, client, monkeypatch):
    whole, job = chipmill.zonal(**job, client=client), job | {"out": tmp_path / "t.parquet"}
    for part in ("0/2", "1/2"):
        assert chipmill.zonal(**job, part=part, client=client) is None
    with monkeypatch.context() as patch:
        patch.setattr("chipmill.collector.send", None)
        for _ in range(2):
            pd.testing.assert_frame_equal(chipmill.zonal(**job, client=client), whole)
    with pytest.raises(chipmill.InputError, match="--overwrite"):
        chipmill.zonal(**job, buffer=10, client=client)
    assert not chipmill.zonal(**job, buffer=10, overwrite=True, client=client).equals(whole)


@pytest.mark.slow
def test_a_short_job_needs_no_cluster_and_gives_the_same_table(job, client, monkeypatch):
    whole = chipmill.zonal(**job, client=client)
    monkeypatch.setattr("chipmill.runtime.session.Runtime._open", None)
    pd.testing.assert_frame_equal(chipmill.zonal(**job), whole, check_exact=True)


@pytest.mark.slow
def test_a_damaged_scene_fails_the_run_or_is_left_out(job, tmp_path, client):
    damaged = min(job["scenes"].glob("*/B08.tif"))
    data = damaged.read_bytes()
    damaged.write_bytes(data[:1500] + bytes(1500) + data[3000:])
    with pytest.raises(chipmill.WorkError, match=r"(?s)B08\.tif.*--skip-unreadable"):
        chipmill.zonal(**job, out=tmp_path / "t.parquet", client=client)
    assert not (tmp_path / "t.parquet").exists()
    table = chipmill.zonal(**job, out=tmp_path / "t.parquet", skip_unreadable=True, client=client)
    shutil.rmtree(damaged.parent)
    pd.testing.assert_frame_equal(table, chipmill.zonal(**job, client=client))


@pytest.mark.slow
def test_a_product_that_fails_its_checksum_is_refused(tmp_path, client):
    imagery.make_safe(tmp_path / "scenes")
    point = frame([shapely.Point(imagery.WEST + 55, imagery.NORTH - 55)])
    assert chipmill.zonal(point, tmp_path / "scenes", bands="red", client=client).red_mean[0] != 0
    file = next((tmp_path / "scenes").rglob("*B04*.jp2"))
    data = bytearray(file.read_bytes())
    data[-40] ^= 1
    file.write_bytes(data)
    with pytest.raises(chipmill.WorkError, match="checksum"):
        chipmill.zonal(point, tmp_path / "scenes", bands="red", client=client)


def test_only_the_cells_under_the_shapes_are_asked_for(tmp_path, client, monkeypatch):
    imagery.write_tif(tmp_path / "v.tif", imagery.noise(2100), tiled=True, compress="deflate")
    fetch, asked = BlockReader.fetch, []
    monkeypatch.setattr(BlockReader, "fetch", lambda x, y: asked.append(y.wanted) or fetch(x, y))
    ring = shapely.box(0, -1600, 1600, 0).difference(shapely.box(160, -1440, 1440, -160))
    ring = shapely.transform(ring, lambda xy: xy + np.array([imagery.WEST, imagery.NORTH]))
    chipmill.zonal(frame([ring]), layers={"v": tmp_path / "v.tif"}, client=client)
    assert [np.count_nonzero(wanted) for wanted in asked] == [36]


KILLED = """
import os, signal, sys
from chipmill.cli import main
from chipmill.zones.records import Reduced
def save_and_die(*arguments, save=Reduced.save):
    save(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)
Reduced.save = save_and_die
main()
"""


@pytest.mark.slow
def test_the_table_is_the_same_for_any_workers_and_after_a_kill(tmp_path, client):
    imagery.write_tif(tmp_path / "v.tif", imagery.noise(1200), tiled=True)
    shift = imagery.WEST - WEST, imagery.NORTH - NORTH
    random_shapes(0, 60, 12_000, 12_000).translate(*shift).to_file(tmp_path / "fields.gpkg")
    job = {"points": tmp_path / "fields.gpkg", "layer": f"v={tmp_path}/v.tif", "reduce": "std,p90"}
    chipmill.zonal(**job, out=tmp_path / "one.parquet", client=client)
    words = ["zonal", *flags(job), "-o", out := tmp_path / "two.parquet", "--workers"]
    killed = subprocess.run([sys.executable, "-c", KILLED, *words, "1"], env=environment(SOURCE))
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    command = [sys.executable, "-m", "chipmill", *words, "3"]
    resumed = subprocess.run(command, env=environment(SOURCE), capture_output=True, text=True)
    assert "Already done: 1 region. To do: 2" in resumed.stderr
    assert out.read_bytes() == (tmp_path / "one.parquet").read_bytes()


@pytest.mark.slow
def test_workers_need_no_view_of_the_drivers_disk_for_remote_scenes(job, tmp_path, client):
    driver, whole = tmp_path / "driver", chipmill.zonal(**job, client=client)
    shutil.copytree(job.pop("scenes"), driver / "account/tiles")
    job["points"] = shutil.copy(job["points"], driver)
    with serve(driver) as server, External(tmp_path / "node") as cluster:
        cluster.worker("blind", "--preload", BLIND.format(folder=str(driver)), path=[SOURCE])
        api = Api(server, [item_of(shot, server.origin) for shot in random_shots(0, 4)])
        job |= {"scheduler": cluster.file, "out": driver / "t.parquet"}
        with pytest.raises(chipmill.InputError, match="cannot see"):
            chipmill.zonal(**job, scenes=driver / "account/tiles")
        pd.testing.assert_frame_equal(chipmill.zonal(**job, stac=api.url), whole)
