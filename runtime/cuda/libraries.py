"""Finds the GPU and loads the CUDA libraries, turning each way in which that fails into a `DeviceError`."""

import ctypes
import functools
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from cgraph.runtime.errors import DeviceError

_NO_DEVICE, _STUB_DRIVER = 100, 34
_CUDNN_PARTS = ("graph", "ops", "adv", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled")


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def driver_version() -> int | None:
    """The newest CUDA that the driver runs: 13000 for 13.0."""
    version, driver = ctypes.c_int(), _driver()
    return version.value if driver is not None and driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


def gpu_present() -> bool:
    """Whether there is a driver that does not deny having a card. The card may still be unusable."""
    driver = _driver()
    return driver is not None and driver.cuInit(0) not in (_NO_DEVICE, _STUB_DRIVER)


def fitting_extra() -> str:
    return "cuda13" if (driver_version() or 13000) >= 13000 else "cuda12"


def install_command() -> str:
    return f'pip install ".[{fitting_extra()}]"'


def open_gpu(number: int | None) -> int:
    """Make sure that a GPU, by default CuPy's current one, can be used, and give its number."""
    if not gpu_present():
        raise DeviceError("there is no NVIDIA GPU" if _driver() else "there is no NVIDIA driver (libcuda.so.1)")
    load()
    runtime = import_module("cupy").cuda.runtime
    try:
        count, current = runtime.getDeviceCount(), runtime.getDevice()
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"CUDA cannot start ({error}); in cgraph's folder, run: {install_command()}") from None
    if number is not None and number >= count:
        raise DeviceError(f"there is no cuda:{number}; the GPUs are numbered 0 to {count - 1}")
    return int(current if number is None else number)


def card(gpu: int) -> str:
    found = import_module("cupy").cuda.runtime.getDeviceProperties(gpu)
    size = f"{found['multiProcessorCount']} multiprocessors, {found['totalGlobalMem'] / 2**30:.0f} GiB"
    return f"{found['name'].decode()}, sm_{found['major']}{found['minor']}, {size}"


@functools.cache
def environment(gpu: int) -> str:
    """Everything outside cgraph that a plan or a compiled kernel depends on."""
    return f"{card(gpu)}, driver {driver_version()}, {load()}"


@functools.cache
def load() -> dict[str, str]:
    """Load every library, and give their versions."""
    return {name: version_of(name) for name in LIBRARIES}


def version_of(name: str) -> str:
    try:
        return LIBRARIES[name]()
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DeviceError(f"cannot load {name} ({reason}); in cgraph's folder, run: {install_command()}") from None


@functools.cache
def cudnn_library() -> ctypes.CDLL:
    """The one that the frontend has loaded."""
    import_module("cudnn")
    library = ctypes.CDLL("libcudnn.so.9")
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _find(name: str) -> Path:
    return Path(import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path)


def _cudnn() -> str:
    library = cudnn_library()
    # It loads its parts only as it needs them, and then aborts or finds no engine if one is missing.
    folder = _find("cudnn").parent
    if missing := [part for part in _CUDNN_PARTS if not (folder / f"libcudnn_{part}.so.9").exists()]:
        raise OSError(f"{folder} has no libcudnn_{missing[0]}.so.9")
    return _dotted(library.cudnnGetVersion())


def _for_cudnn(name: str) -> tuple[Path, ctypes.CDLL]:
    """A library that cuDNN will open by name, in the version that it was built for."""
    return _find(name), ctypes.CDLL(f"lib{name}.so.{cudnn_library().cudnnGetCudartVersion() // 1000}")


def _nvrtc() -> str:
    path, library = _for_cudnn("nvrtc")
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    # NVRTC from pip does not find these by itself, and cuDNN then reports every fusion as not supported.
    ctypes.CDLL(str(path.with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")), ctypes.RTLD_GLOBAL)
    return f"{major.value}.{minor.value}"


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


LIBRARIES: dict[str, Callable[[], str]] = {
    "CuPy": lambda: str(import_module("cupy").__version__),
    "cuda-bindings": lambda: str(import_module("cuda.bindings").__version__),
    "cudnn-frontend": lambda: str(import_module("cudnn").__version__),
    "cuDNN": _cudnn,
    "cuBLAS": lambda: _dotted(_for_cudnn("cublasLt")[1].cublasLtGetVersion()),
    "NVRTC": _nvrtc,
}
