"""Kernels are compiled once for their sources and CPU, wherever there is room to keep them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import chipmill

pytestmark = pytest.mark.slow

KERNEL = """
from chipmill.compiling import kernel
from chipmill.outer import STEP

@kernel
def add(value):
    return value + STEP
"""
PROGRAM = """
import logging
logging.basicConfig(level="INFO")
from chipmill.sample import add
print(add(1))
"""


class Install:
    """A copy of the package with one more kernel, and a home and a temporary folder of its own."""

    def __init__(self, folder):
        self.package, self.home, self.temp = folder / "chipmill", folder / "home", folder / "temp"
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(chipmill.__file__).parent, self.package, ignore=ignore)
        (self.package / "sample.py").write_text(KERNEL)
        (self.package / "outer.py").write_text("from chipmill.inner import (\n    STEP,\n)\n")
        (self.package / "inner.py").write_text("STEP = 1\n")
        self.temp.mkdir()

    def start(self, **variables):
        ours = {"PYTHONPATH": self.package.parent, "HOME": self.home, "TMPDIR": self.temp}
        env = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA", "XDG"))}
        env |= ours | {"PYTHONDONTWRITEBYTECODE": "1"} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", PROGRAM], env=env, **pipes)

    def run(self, **variables):
        """Return the kernel's answer, and whether it was compiled."""
        out, self.log = self.start(**variables).communicate()
        assert out, self.log
        return int(out), "Compiling" in self.log

    def forbid_writing(self):
        """Files where folders should be stop root as well."""
        (self.package / "__pycache__").touch()
        self.home.touch()


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_of_workers_that_start_together_one_compiles(install):
    ends = [process.communicate() for process in [install.start() for _ in range(4)]]
    assert [out for out, _ in ends] == ["2\n"] * 4
    assert sum("Compiling" in log for _, log in ends) == 1


def test_a_change_in_any_imported_source_is_noticed(install):
    assert [install.run(), install.run()] == [(2, True), (2, False)]
    (install.package / "inner.py").write_text("STEP = 2\n")
    assert install.run() == (3, True)


def test_each_kind_of_cpu_keeps_its_own(install):
    assert [install.run(), install.run(NUMBA_CPU_NAME="generic")] == [(2, True)] * 2
    assert [install.run(), install.run(NUMBA_CPU_NAME="generic")] == [(2, False)] * 2


def test_a_damaged_kernel_is_compiled_again(install, tmp_path):
    install.run(NUMBA_CACHE_DIR=tmp_path / "kept")
    (file,) = (path for path in (tmp_path / "kept").rglob("*add*") if path.suffix != ".lock")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert [install.run(NUMBA_CACHE_DIR=tmp_path / "kept") for _ in "ab"] == [(2, True), (2, False)]


def test_a_read_only_install_and_home_keep_kernels_in_a_private_folder(install):
    install.forbid_writing()
    assert [install.run(), install.run()] == [(2, True), (2, False)]
    (folder,) = install.temp.glob("chipmill-*")
    folder.chmod(0o777)
    assert install.run() == (2, True) and "NUMBA_CACHE_DIR" in install.log
