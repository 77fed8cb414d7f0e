"""Finds the GPU and loads the CUDA libraries, turning each way in which that fails into a `DeviceError`."""

import ctypes
import functools
import importlib
from pathlib import Path

from cgraph.runtime.errors import DeviceError

_NO_DEVICE, _STUB_DRIVER = 100, 34


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def gpu_present() -> bool:
    """Whether there is a driver that does not deny having a card. The card may still be unusable."""
    driver = _driver()
    return driver is not None and driver.cuInit(0) not in (_NO_DEVICE, _STUB_DRIVER)


def fitting_extra() -> str:
    version, driver = ctypes.c_int(13000), _driver()
    if driver is not None:
        driver.cuDriverGetVersion(ctypes.byref(version))
    return "cuda13" if version.value >= 13000 else "cuda12"


def open_gpu(number: int | None) -> int:
    """Make sure that a GPU, by default CuPy's current one, can be used, and give its number."""
    if not gpu_present():
        raise DeviceError("there is no NVIDIA GPU" if _driver() else "there is no NVIDIA driver (libcuda.so.1)")
    load()
    runtime = importlib.import_module("cupy").cuda.runtime
    try:
        count, current = runtime.getDeviceCount(), runtime.getDevice()
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"CUDA cannot start ({error}); {_advice()}") from None
    if number is not None and number >= count:
        raise DeviceError(f"there is no cuda:{number}; the GPUs are numbered 0 to {count - 1}")
    return int(current if number is None else number)


@functools.cache
def load() -> ctypes.CDLL:
    """Load everything that planning needs, and give the cuDNN library that the frontend uses."""
    try:
        importlib.import_module("cupy")
        find = importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib
        # cuDNN aborts the process if it cannot find cuBLAS, and without NVRTC's builtins it refuses every fusion.
        find("cublasLt")
        for builtins in Path(find("nvrtc").abs_path).parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins), ctypes.RTLD_GLOBAL)
        importlib.import_module("cudnn").backend_version()
        return ctypes.CDLL("libcudnn.so.9")
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"a CUDA library is missing ({str(error).strip()}); {_advice()}") from None


def _advice() -> str:
    return f'in cgraph\'s folder, run: pip install ".[{fitting_extra()}]"'
