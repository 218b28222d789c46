"""Finds usable GPUs without importing a GPU library or creating a CUDA context."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import dataclass
from importlib import metadata, util

# Set to 1, it stops dask-cuda asking the driver about each device, as the simulator needs.
WITHOUT_DEVICES = "DASK_CUDA_TEST_DISABLE_DEVICE_SPECIFIC"

_NVML = "libnvidia-ml.so.1"
_PACKAGES = {"dask_cuda": "dask-cuda", "cupy": "cupy", "numba_cuda": "numba-cuda"}


@dataclass(frozen=True, slots=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES names it
    name: str
    memory: int  # bytes; 0 if unknown
    uuid: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Inventory:
    """What this process could run CUDA kernels on."""

    gpus: tuple[Gpu, ...] = ()  # those that CUDA_VISIBLE_DEVICES leaves
    driver: str | None = None
    cuda_major: int | None = None  # the newest CUDA that the driver supports
    simulated: bool = False
    problem: str | None = None  # why the cuda backend cannot run; None if it can
    remedy: str = ""


def simulating() -> bool:
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def inventory() -> Inventory:
    """Ask NVIDIA's management library, which takes no time where there is no driver."""
    if simulating():
        return Inventory(simulated=True)
    try:
        driver, cuda_major, present = _ask_driver()
    except OSError as error:
        remedy = "Run on a machine where `nvidia-smi` lists a GPU"
        return Inventory(problem=str(error), remedy=remedy)
    gpus = _visible(present)
    problem, remedy = _obstacle(present, gpus, cuda_major)
    return Inventory(
        gpus=gpus, driver=driver, cuda_major=cuda_major, problem=problem, remedy=remedy
    )


def _obstacle(
    present: tuple[Gpu, ...], gpus: tuple[Gpu, ...], cuda_major: int
) -> tuple[str | None, str]:
    ask = "In a batch job, ask for one (Slurm: --gres=gpu:1)"
    if not present:
        return "the NVIDIA driver lists no GPU", ask
    if not gpus:
        value = os.environ["CUDA_VISIBLE_DEVICES"]
        return f"CUDA_VISIBLE_DEVICES={value!r} leaves no GPU", f"Unset it. {ask}"
    if cuda_major < 12:
        return f"the NVIDIA driver supports only CUDA {cuda_major}", "Update it to 525 or newer"
    install = f'In chipmill\'s checkout, run: pip install ".[cuda{min(cuda_major, 13)}]"'
    if missing := [name for module, name in _PACKAGES.items() if not util.find_spec(module)]:
        return f"there is a GPU, but these are not installed: {', '.join(missing)}", install
    if cuda_major < 13 and any(metadata.distributions(name="cupy-cuda13x")):
        return "the CUDA 13 packages are installed, but the driver supports only CUDA 12", (
            f"Make a new environment. {install}"
        )
    return None, ""


def _visible(present: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: the list ends at its first invalid entry."""
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    if value is None:
        return present
    chosen: dict[str, Gpu] = {}
    for entry in map(str.strip, value.split(",")):
        if entry.startswith("MIG-") and present:
            chosen[entry] = Gpu(entry, "MIG instance", 0, entry)
        elif matches := [gpu for gpu in present if gpu.id == entry]:
            chosen[entry] = matches[0]
        elif entry.startswith("GPU-") and (
            matches := [gpu for gpu in present if gpu.uuid.startswith(entry)]
        ):
            gpu = matches[0]
            chosen[entry] = Gpu(gpu.uuid, gpu.name, gpu.memory, gpu.uuid)
        else:
            break
    return tuple(chosen.values())


def _ask_driver() -> tuple[str, int, tuple[Gpu, ...]]:
    # Through ctypes, so that a GPU is noticed before any CUDA package is installed.
    if sys.platform != "linux":
        raise OSError("GPU workers need Linux")
    try:
        nvml = ctypes.CDLL(_NVML)
    except OSError:
        raise OSError("no NVIDIA driver is installed") from None
    if code := nvml.nvmlInit_v2():
        raise OSError(f"the NVIDIA driver does not answer (NVML error {code})")
    try:
        driver, cuda, count = ctypes.create_string_buffer(96), ctypes.c_int(), ctypes.c_uint()
        nvml.nvmlSystemGetDriverVersion(driver, len(driver))
        nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda))
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        gpus = tuple(gpu for index in range(count.value) if (gpu := _describe(nvml, index)))
        return driver.value.decode(), cuda.value // 1000, gpus
    finally:
        nvml.nvmlShutdown()


def _describe(nvml: ctypes.CDLL, index: int) -> Gpu | None:
    handle = ctypes.c_void_p()
    if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
        return None
    name, uuid = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96)
    total_free_used = (ctypes.c_ulonglong * 3)()
    nvml.nvmlDeviceGetName(handle, name, len(name))
    nvml.nvmlDeviceGetUUID(handle, uuid, len(uuid))
    nvml.nvmlDeviceGetMemoryInfo(handle, total_free_used)
    return Gpu(str(index), name.value.decode(), total_free_used[0], uuid.value.decode())
