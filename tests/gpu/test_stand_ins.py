"""What the simulator and the real compiler can show without a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.clusters import environment

pytestmark = pytest.mark.heavy

COMPILE = """
import sys
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, types as t
from chipmill.chips.cut.cuda import count_kernel, gather_kernel

major, minor = int(sys.argv[1]), 0
maps, scl = t.int32[::1], t.uint8[:, ::1]
for block in t.uint16[:, ::1], t.uint16[:, :], t.uint8[:, ::1]:
    for kernel, rest in (
        (count_kernel, (scl, maps, maps, t.uint8[::1], t.int64[::1])),
        (gather_kernel, (maps, maps, maps, maps, t.int64, t.uint16[::1])),
    ):
        ptx, _ = cuda.compile_ptx(kernel.py_func, t.void(block, t.int64, *rest), cc=(major, minor))
        options = LinkerOptions(arch=f"sm_{major}{minor}")
        cubin = Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin")
        assert bytes(cubin.code[:4]) == b"\\x7fELF"
        print(ptx)
"""

WITHOUT_THE_PRODUCTS_LIBRARIES = """
import sys, pytest
for name in "dask distributed pandas pyarrow pydantic pyproj rasterio zarr imagecodecs".split():
    sys.modules[name] = None
sys.exit(pytest.main(sys.argv[1:]))
"""


def python(*args, **variables):
    command = [sys.executable, "-c", *map(str, args)]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("major", [8, 9])
def test_the_kernels_compile_to_ptx_and_machine_code(major):
    ptx = python(COMPILE, major, NUMBA_ENABLE_CUDASIM="0")
    assert ptx.count(f".target sm_{major}0") == ptx.count(".entry") == 6
    assert "atom.shared" in ptx or "red.shared" in ptx


def test_the_kernel_tests_pass_in_the_simulator_without_the_products_libraries():
    args = "-q", "-m", "gpu", Path(__file__).with_name("test_kernels.py")
    variables = {"NUMBA_ENABLE_CUDASIM": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert " passed" in python(WITHOUT_THE_PRODUCTS_LIBRARIES, *args, **variables)
