"""A job of six tiles that a test can hold mid-run, wherever its workers are."""

import hashlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from chipmill.demo.safe import Granule, write_safe
from support.clusters import TESTS, environment, started
from support.tasks import until

REPOSITORY = TESTS.parent
TILES = [f"30UV{letter}" for letter in "ABCDEF"]

# Runs in every Python of the job. Once two tiles are done, no other is until `open` appears.
GATE = """
import os, sys, time

def hold(event, args, here=os.path.dirname(__file__)):
    if event == "os.rename" and os.path.basename(parts := os.path.dirname(args[1])) == "parts":
        while len(os.listdir(parts)) >= 2 and not os.path.exists(f"{here}/open"):
            open(f"{here}/started-{os.getpid()}", "w").close()
            time.sleep(0.1)

sys.addaudithook(hold)
"""


def write_inputs(folder):
    """Small enough for the CUDA simulator, with enough vegetation for real percentiles."""
    random = np.random.default_rng(5)
    lines = []
    for number, tile in enumerate(TILES):
        west, north = 400_000 + 1000 * number, 5_900_000
        bands = {name: random.integers(1001, 5000, (36, 36), "uint16") for name in ("B04", "B08")}
        bands["SCL"] = np.full((18, 18), 4, "uint8")
        write_safe(folder / "scenes", Granule(tile=tile, west=west, north=north), bands)
        lines += [f"{west + x},{north - y}" for x, y in random.integers(10, 350, (3, 2))]
    (folder / "points.csv").write_text("\n".join(["x,y", *random.permutation(lines)]))


@dataclass(frozen=True)
class Job:
    inputs: Path
    folder: Path

    @property
    def gate(self):
        return self.folder / "gate"

    def configure(self, *, held=False, **cluster):
        """Write job.yaml, with relative paths as people do."""
        at = os.path.relpath(self.inputs, self.folder)
        config = {"points": f"{at}/points.csv", "scenes": f"{at}/scenes", "out": "out.zarr"}
        config |= {"crs": "EPSG:32630", "size": 4, "bands": ["B08", "B04"], "cluster": cluster}
        (self.folder / "job.yaml").write_text(yaml.safe_dump(config))
        self.gate.mkdir()
        if held:
            (self.gate / "sitecustomize.py").write_text(GATE)

    def call(self, *command, **variables):
        """Run a command in the job's folder, and return its output."""
        env = environment(self.gate, **variables)
        done = subprocess.run(
            command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, stack, *flags, **variables):
        """Start `chipmill run`, which logs to run.log."""
        with (self.folder / "run.log").open("w") as log:
            process = subprocess.Popen(
                ["chipmill", "run", "job.yaml", *flags],
                cwd=self.folder,
                env=environment(self.gate, **variables),
                stdout=log,
                stderr=log,
            )
        stack.callback(process.wait)
        stack.callback(process.terminate)
        return process

    def held(self, alive):
        """Wait for a task to reach the gate, and return the processes that have."""
        until(lambda: started(self.gate) or not alive(), 300)
        assert started(self.gate), self.log()
        return started(self.gate)

    def release(self):
        (self.gate / "open").touch()

    def log(self):
        return "".join(file.read_text() for file in sorted(self.folder.glob("*.log")))

    def digests(self):
        """Hash every file of the store but the record of the run, which holds its times."""
        out = self.folder / "out.zarr"
        assert (out / "zarr.json").exists(), self.log()
        return {
            str(file.relative_to(out)): hashlib.sha256(file.read_bytes()).hexdigest()
            for file in out.rglob("*")
            if file.is_file() and file.parent != out / "run"
        }
