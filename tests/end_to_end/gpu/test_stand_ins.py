"""What the simulator and the real compiler can show without a GPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.clusters import environment

pytestmark = pytest.mark.heavy

COMPILE = """
import sys
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import types as t
from chipmill.pipeline.cut.cuda import count_kernel, cuda, gather_kernel

major, minor = int(sys.argv[1]), 0
shared = t.uint16[::1], t.int64[:, ::1], t.int32[::1]
for kernel, rest in (
    (count_kernel, (t.uint8[::1], t.uint8[::1], t.int64[::1])),
    (gather_kernel, (t.int32[:, ::1], t.int64, t.uint16[::1])),
):
    ptx, _ = cuda.compile_ptx(kernel.py_func, t.void(*shared, *rest), cc=(major, minor))
    options = LinkerOptions(arch=f"sm_{major}{minor}")
    cubin = Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin")
    assert bytes(cubin.code[:4]) == b"\\x7fELF"
    print(ptx)
"""

LAUNCHES = """
import sys, numpy as np
from unittest.mock import MagicMock
sys.modules["cupy"] = np
from chipmill.pipeline.cut import cuda
from chipmill.pipeline.cut.block_views import ChipView, MaskView

kernel = cuda.count_kernel = cuda.gather_kernel = MagicMock()
cuda.wait, cuda.to_host = lambda: None, np.asarray
block, zero = np.zeros((1, 1), "u1"), np.zeros(1, "i4")
blocks = cuda.Blocks([], [block], [0])
for count in (1, 3):
    cuda.count(blocks, [(0, 0, MaskView(scl=block, rows=zero, cols=zero))] * count, None, None)
cuda.gather(blocks, [(0, ChipView(rows=zero, cols=zero, slots=zero, tops=zero, lefts=zero))], 1)
print(*(np.prod(call.args[0][0]) for call in kernel.__getitem__.call_args_list))
"""

SHARED = """
import sys, time, numpy as np
from pathlib import Path
from chipmill.pipeline.cut import cuda, device, stream
from chipmill.pipeline.cut.block_plans import Chips, Mask, class_table
from chipmill.pipeline.parts import MemorySink
from chipmill.runtime import worker
from support.blocks import describe, noise, write_indexed
from chipmill.io import blocks

blocks._BATCH_CELLS, device._MOST_PIXELS, device._FEWEST_PIXELS = 1, 2, 1
raster = describe(write_indexed(Path(sys.argv[1], "a.jp2"), noise(192, 192), tile=32))
chips = Chips(grid=raster.grid, rows=np.arange(25, 160, 16), cols=np.arange(25, 160, 16), size=12)
mask = Mask(scl=np.full((192, 192), 4, "u1"), grid=raster.grid, classes=class_table([4]))

def sweep(function):
    sink = MemorySink((1, 9, 12, 12), "uint16")
    with worker.hosted_by(worker.Host(threads=2)):
        job = stream.ReadPass(rasters=[raster], chips=chips, mask=mask, sink=sink)
        (found,) = function(job, worker.Monitor())
    return sink.chips.tolist(), found.values.tolist(), found.counts.tolist()

expected = sweep(stream.read_on_cpu)
on_card, process, work = [], device._GpuWork.process, stream.CpuWork.__call__
device._GpuWork.process = lambda self, *batch: on_card.append(1) or process(self, *batch)
assert sweep(device.read_on_gpu) == expected
slow = len(on_card)
stream.CpuWork.__call__ = lambda *args: time.sleep(2) or work(*args)
assert sweep(device.read_on_gpu) == expected
print(slow, len(on_card) - slow)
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
    assert ptx.count(f".target sm_{major}0") == ptx.count(".entry") == 2
    assert "atom.shared" in ptx or "red.shared" in ptx


def test_the_kernel_tests_pass_in_the_simulator_without_the_products_libraries():
    args = "-q", "-m", "gpu", Path(__file__).with_name("test_kernels.py")
    variables = {"NUMBA_ENABLE_CUDASIM": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert " passed" in python(WITHOUT_THE_PRODUCTS_LIBRARIES, *args, **variables)


def test_no_launch_is_so_small_that_numba_cuda_warns():
    blocks = list(map(int, python(LAUNCHES, NUMBA_ENABLE_CUDASIM="0").split()))
    assert len(blocks) == 3 and min(blocks) >= 128


def test_the_card_and_the_cpu_share_a_scene_and_the_faster_does_more(tmp_path):
    slow_card, slow_cpu = map(int, python(SHARED, tmp_path, NUMBA_ENABLE_CUDASIM="1").split())
    assert 0 < slow_card < 18 < slow_cpu < 36


def test_a_bundle_runs_the_checks_elsewhere_with_nothing_but_python(tmp_path):
    script = Path(__file__).parents[3] / "scripts" / "gpu-check.sh"
    subprocess.run([script, "pack", tmp_path / "made"], check=True)
    bundle = (tmp_path / "made").rename(tmp_path / "carried here")
    python3 = Path(sys.base_prefix, "bin")
    bare = {"PATH": f"{python3}:/usr/bin:/bin", "HOME": str(tmp_path), "NUMBA_ENABLE_CUDASIM": "1"}
    command = [bundle / "scripts" / "gpu-check.sh"]
    done = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert re.search(r"Self-check \| passed.*\n.*Tests \| \d+ passed", done.stdout)
    assert re.search(r"zonal \| the same table.*\n.*a function \| the CPU's map", done.stdout)
    assert len(re.findall(r"\| [\d.]+ s a tile", done.stdout)) == 4
    assert not list(bundle.glob("site/bin/uv*")) and not (bundle / ".uv").exists()
