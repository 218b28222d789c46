import os

import pytest

from chipmill.runtime import limits


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """A node of 64 cores outside any job. The value writes its cgroup files."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "PBS_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(48)), raising=False)
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_affinity_limits_the_cores():
    assert limits.cores() == 48


def test_a_limit_on_a_parent_cgroup_counts(node):
    node(
        {
            "own": "0::/slurm/job_7/step_0\n",
            "slurm/job_7/cpu.max": "250000 100000\n",
            "slurm/job_7/memory.max": "300000000\n",
            "slurm/job_7/step_0/cpu.max": "max 100000\n",
            "slurm/job_7/step_0/memory.max": "max\n",
        }
    )
    assert (limits.cores(), limits.memory()) == (3, 300_000_000)


def test_version_1_cgroups_count(node):
    node(
        {
            "own": "4:cpu,cpuacct:/box\n3:memory:/box\n",
            "cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
            "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            "cpu,cpuacct/box/cpu.cfs_quota_us": "500000\n",
            "cpu,cpuacct/box/cpu.cfs_period_us": "100000\n",
            "memory/box/memory.limit_in_bytes": "200000000\n",
        }
    )
    assert (limits.cores(), limits.memory()) == (5, 200_000_000)


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({"SLURM_CPUS_ON_NODE": "12", "SLURM_CPUS_PER_TASK": "3"}, 12),
        ({"SLURM_CPUS_ON_NODE": "12", "SLURM_CPUS_PER_TASK": "3", "SLURM_STEP_ID": "0"}, 3),
        ({"PBS_JOBID": "7.server", "NCPUS": "6"}, 6),
        ({"SLURM_CPUS_ON_NODE": "many"}, 48),
    ],
)
def test_a_batch_job_limits_the_cores(monkeypatch, variables, cores):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert limits.cores() == cores


def test_slurm_limits_the_memory(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert limits.memory() == 400 * 2**20


@pytest.mark.parametrize(
    ("cores", "gigabytes", "threaded", "workers"),
    [(2, 24, True, 1), (20, 24, True, 3), (20, 24, False, 20), (64, 4, True, 3), (8, 1, False, 1)],
)
def test_workers_fill_the_cores_within_the_memory(cores, gigabytes, threaded, workers):
    assert limits.worker_count(cores, gigabytes * 10**9, threaded=threaded) == workers


def test_shares_use_every_core_once():
    assert [limits.share(20, 3, place) for place in range(3)] == [7, 7, 6]
    assert [limits.share(2, 3, place) for place in range(3)] == [1, 1, 1]
