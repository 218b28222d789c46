"""The scripts in cluster/ and the configs for dask-jobqueue, under a real one-node Slurm."""

import re
import subprocess
import tempfile

import psutil
import pytest
import yaml

from support.cluster_job import REPOSITORY
from support.clusters import listeners, running
from support.manual import TUTORIALS, follow
from support.tasks import until

pytestmark = pytest.mark.heavy

SCRIPTS = REPOSITORY / "cluster"
SMALL = ("--nodes=1", "--cpus-per-task=2", "--mem=4G")
# What the CUDA simulator needs in place of a GPU.
SIMULATOR = {"NUMBA_ENABLE_CUDASIM": "1", "DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC": "1"}


@pytest.fixture(scope="module")
def daemons():
    script = REPOSITORY / "scripts" / "slurm.sh"
    # Not tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        try:
            subprocess.run([script, "start", folder], check=True)
            yield f"{folder}/slurm.conf"
        finally:
            subprocess.run([script, "stop", folder], check=True)


@pytest.fixture(autouse=True)
def slurm(daemons, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", daemons)
    monkeypatch.setenv("INTERFACE", "lo")
    yield
    for number in queue():
        subprocess.run(["scancel", number], check=False)
    drain()


def queue():
    return subprocess.check_output(["squeue", "--noheader", "--format=%F"], text=True).split()


def drain():
    until(lambda: not queue(), 300, pause=0.5)


def sbatch(job, script, *options, **variables):
    command = ("sbatch", "--parsable", *SMALL, *options, SCRIPTS / script, "job.yaml")
    return job.call(*command, **variables).strip()


def succeeded(job, number):
    drain()
    assert "JobState=COMPLETED" in job.call("scontrol", "show", "job", number), job.log()


def cancel_mid_run(job, number):
    workers = job.held(queue)
    job.call("scancel", number)
    drain()
    assert "Stopped. Finished work is kept" in job.log()
    assert not any(map(running, workers))
    assert not (job.folder / "out.zarr").exists()
    job.release()


def processes_naming(folder):
    commands = (each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"]))
    return [command for command in commands if f"{folder}/" in " ".join(command)]


def resumed(job):
    return re.search(r"Already cut: [2-5] regions", job.log())


def jobqueue(config, **changes):
    """Return a shipped config's section, shrunk to the test's node and kept on loopback."""
    cluster = yaml.safe_load((REPOSITORY / "configs" / config).read_text())["cluster"]
    changes = {"jobs": 1, "cores": 2, "interface": "lo", "logs": "logs", **changes}
    return cluster | {"jobqueue": cluster["jobqueue"] | changes}


def test_the_gpu_node_script_carries_on_after_scancel(job, local_bytes):
    job.configure(held=True)
    cancel_mid_run(job, sbatch(job, "gpu-node.sbatch", "--gres=gpu:2", **SIMULATOR))
    assert "Traceback" not in job.log()
    succeeded(job, sbatch(job, "gpu-node.sbatch", "--gres=gpu:2", **SIMULATOR))
    assert "Backend: cuda" in job.log()
    assert "Cluster: 2 workers" in job.log()
    assert resumed(job)
    assert job.digests() == local_bytes


def test_the_prediction_script_runs_as_an_array_and_merges(job):
    job.configure()
    (job.folder / "model.py").write_text("def largest(batch):\n    return batch.max(axis=(2, 3))")
    words = "model.py:largest", "--config", "job.yaml", "--scale", "percentile", "-o"
    job.call("chipmill", "predict", *words, "local.parquet")
    for options in (["--array=0-1"], []):
        submit = "sbatch", "--parsable", *SMALL, "--gres=gpu:2", *options
        number = job.call(*submit, SCRIPTS / "predict.sbatch", *words, "out.parquet", **SIMULATOR)
        succeeded(job, number.strip())
    assert "Cluster: 2 workers" in job.log()
    assert "Already done: 6 regions. To do: 0" in job.log()
    assert (job.folder / "out.parquet").read_bytes() == (job.folder / "local.parquet").read_bytes()


def test_the_tutorial_runs(demo_copy, tmp_path, monkeypatch):
    for name, value in SIMULATOR.items():
        monkeypatch.setenv(name, value)
    follow(TUTORIALS / "slurm.md", ["slurm"], tmp_path)


def test_a_requeued_job_carries_on(job, local_bytes):
    job.configure(held=True)
    number = sbatch(job, "multi-node.sbatch")
    workers = job.held(queue)
    job.call("scontrol", "requeue", number)
    until(lambda: "JobState=PENDING" in job.call("scontrol", "show", "job", number), pause=0.5)
    assert not any(map(running, workers))
    job.release()
    succeeded(job, number)
    assert "Stopped. Finished work is kept" in job.log()
    assert resumed(job)
    assert job.digests() == local_bytes


def test_the_multi_node_script_carries_on_after_scancel(job, local_bytes):
    """It starts with CPU workers, and ends with GPU workers."""
    job.configure(held=True)
    cancel_mid_run(job, sbatch(job, "multi-node.sbatch"))
    succeeded(job, sbatch(job, "multi-node.sbatch", "--gres=gpu:1", **SIMULATOR))
    assert "scheduler at tls://127.0.0.1" in job.log()
    assert re.search(r"Dashboard: http://127\.0\.0\.1:\d+/\w{32}/status", job.log())
    assert "Backend: cpu" in job.log()
    assert "Backend: cuda" in job.log()
    assert resumed(job)
    assert job.digests() == local_bytes
    assert not list(job.folder.glob(".chipmill-tls-*"))
    until(lambda: not processes_naming(job.folder), 60, pause=0.5)


def test_the_array_and_its_merge_carry_on_after_scancel(job, local_bytes):
    job.configure(held=True, backend="cpu", workers=1)
    command = (SCRIPTS / "array.sh", "2", "job.yaml")
    array, _ = job.call(*command, RESOURCES="--cpus-per-task=1 --mem=2G").split()
    cancel_mid_run(job, array)
    _, merge = job.call(*command, RESOURCES="--cpus-per-task=1 --mem=2G").split()
    succeeded(job, merge)
    assert "Cluster: 1 worker, 1 thread" in job.log()
    assert "To cut: 0." in (job.folder / f"chipmill-{merge}.log").read_text()
    assert job.digests() == local_bytes


def test_jobqueue_cancels_its_jobs_on_sigterm_and_replaces_one_out_of_time(job, stack, local_bytes):
    job.configure(held=True, **jobqueue("slurm-cpu.yaml"))
    run = job.start(stack)
    (worker,) = job.held(lambda: run.poll() is None)
    (private,) = (job.folder / "logs").glob(".tls-*")
    assert (private.stat().st_mode & 0o777, (private / "key").stat().st_mode & 0o777) == (
        0o700,
        0o600,
    )
    assert "PRIVATE KEY" not in " ".join(psutil.Process(worker).parent().cmdline())
    assert {address.ip for address in listeners(worker)} == {"127.0.0.1"}
    run.terminate()
    assert run.wait(60) == 1
    drain()
    assert "Traceback" not in job.log()
    assert not private.exists()

    (job.gate / f"started-{worker}").unlink()
    run = job.start(stack)
    (worker,) = job.held(lambda: run.poll() is None)
    (number,) = queue()
    job.call("scontrol", "update", f"JobId={number}", "EndTime=now+2")
    until(lambda: not running(worker), 200)  # Slurm checks time limits twice a minute
    job.release()
    assert run.wait(300) == 0, job.log()
    assert "JobState=TIMEOUT" in job.call("scontrol", "show", "job", number)
    assert f"Job {number} has ended; replacing it" in job.log()
    assert resumed(job)
    assert job.digests() == local_bytes
    drain()


def test_jobqueue_runs_gpu_workers(job, stack, local_bytes):
    job.configure(**jobqueue("slurm-gpu.yaml"))
    assert job.start(stack, NUMBA_ENABLE_CUDASIM="1").wait(400) == 0, job.log()
    assert "Backend: cuda" in job.log()
    assert job.digests() == local_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"queue": "absent"}, "refused the job: .*[Ii]nvalid partition"),
        ({"python": "/no/python"}, "ended before its worker joined.*/no/python: No such file"),
    ],
)
def test_jobqueue_reports_a_job_that_cannot_start(job, cli, change, message):
    job.configure(**jobqueue("slurm-cpu.yaml", **change))
    result = cli("run", job.folder / "job.yaml")
    assert result.code == 2
    assert re.search(message, " ".join(result.err.split()))
