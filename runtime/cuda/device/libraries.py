"""Finds the GPU and loads the CUDA libraries, turning each way in which that fails into a `DeviceError`.

A machine may have several cuDNNs, and libraries for both CUDA 12 and 13. CuPy, the frontend and cuDNN each search in
their own order, so one set is chosen here and loaded ahead of them: a cuDNN, and the rest for the same CUDA as it.
What only cuDNN's plans need is loaded when the first of them is built.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, MutableMapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cgraph.compiler.forks import delays_forks
from cgraph.runtime.errors import DeviceError

_NO_DEVICE, _STUB_DRIVER = 100, 34
_OLDEST_CUDNN, _OLDEST_CARD = 91900, (7, 5)
_OLDEST_NVRTC = 12, 4  # older ones cannot compile the resident kernels
_TENSOR_DESCRIPTOR, _PARTS_MISMATCH = 17, 1002
_RTLD_DI_ORIGIN, _PATH_MAX = 6, 4096
# Each comes after those that it links to.
_CUDNN_PARTS = ("graph", "ops", "adv", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled")
_FOR_CUDNN_PLANS = ("cudnn-frontend", "cuBLAS")

_loading = threading.RLock()  # loading replaces a variable and a function for a moment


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
    """The extra of this package whose CUDA the driver can run."""
    return "cuda13" if (driver_version() or 13000) >= 13000 else "cuda12"


def install_command() -> str:
    return f'pip install ".[{fitting_extra()}]"'


def open_gpu(number: int | None) -> int:
    """Make sure that a GPU, by default CuPy's current one, can be used, and give its number."""
    if not gpu_present():
        raise DeviceError("there is no NVIDIA GPU" if _driver() else "there is no NVIDIA driver (libcuda.so.1)")
    essentials()
    if find_spec("cudnn") is None:
        load()  # says how to install it
    runtime = import_module("cupy").cuda.runtime
    try:
        count, current = runtime.getDeviceCount(), runtime.getDevice()
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"CUDA cannot start ({error}); in cgraph's folder, run: {install_command()}") from None
    if number is not None and number >= count:
        raise DeviceError(f"there is no cuda:{number}; the GPUs are numbered 0 to {count - 1}")
    gpu = int(current if number is None else number)
    found = runtime.getDeviceProperties(gpu)
    if (found["major"], found["minor"]) < _OLDEST_CARD:
        raise DeviceError(f"cuda:{gpu} ({card(gpu)}) is too old; cgraph needs sm_75 or later")
    if 10 * found["major"] + found["minor"] not in import_module("cupy").cuda.nvrtc.getSupportedArchs():
        nvrtc = essentials()["NVRTC"]
        raise DeviceError(f"cuda:{gpu} ({card(gpu)}) is too new for NVRTC {nvrtc}; install a later NVRTC")
    return gpu


def card(gpu: int) -> str:
    """A GPU's name, architecture and size, in words."""
    found = import_module("cupy").cuda.runtime.getDeviceProperties(gpu)
    size = f"{found['multiProcessorCount']} multiprocessors, {found['totalGlobalMem'] / 2**30:.0f} GiB"
    return f"{found['name'].decode()}, sm_{found['major']}{found['minor']}, {size}"


@functools.cache
def environment(gpu: int) -> str:
    """Everything outside cgraph that a compiled kernel or a choice of kernels depends on."""
    return f"{card(gpu)}, driver {driver_version()}, {essentials()}"


@functools.cache
def essentials() -> dict[str, str]:
    """Load the libraries that every model needs, and give their versions."""
    return {name: version_of(name) for name in LIBRARIES if name not in _FOR_CUDNN_PLANS}


@functools.cache
def load() -> dict[str, str]:
    """Load every library, and give their versions."""
    return {name: version_of(name) for name in LIBRARIES}


@delays_forks
def version_of(name: str) -> str:
    """Load one of the `LIBRARIES`, and give its version."""
    try:
        with _loading:
            return LIBRARIES[name]()
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DeviceError(f"cannot load {name} ({reason}); in cgraph's folder, run: {install_command()}") from None


@functools.cache
def cudnn_library() -> ctypes.CDLL:
    """The cuDNN that both the frontend and recurrent layers call. Until `load`, it can only tell its version."""
    library = _open("cudnn", 9)
    ctypes.CDLL(str(_parts(library)[0]))
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _parts(library: ctypes.CDLL) -> list[Path]:
    """The files of cuDNN's parts. Left to itself it may take another cuDNN's, and it aborts if one is missing."""
    folder = _folder(library)
    files = [folder / f"libcudnn_{part}.so.9" for part in _CUDNN_PARTS]
    if missing := [file for file in files if not file.exists()]:
        raise OSError(f"there is no {missing[0]}")
    return files


def _cuda_major() -> int:
    """The CUDA that cuDNN was built for. It opens the other libraries by names that end in this number."""
    return int(cudnn_library().cudnnGetCudartVersion() // 1000)


def _open(name: str, major: int) -> ctypes.CDLL:
    """The copy of a library that the process has loaded already, or else a wheel's, or else conda's or the system's."""
    file = f"lib{name}.so.{major}"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(file, os.RTLD_NOLOAD)
    # The pathfinder would take a wheel for CUDA 13 even where 12 is wanted.
    for entry in sys.path:
        if wheels := sorted(Path(entry).glob(f"nvidia/*/lib/{file}")):
            return ctypes.CDLL(str(wheels[0]))
    import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)
    return ctypes.CDLL(file)


def _folder(library: ctypes.CDLL) -> Path:
    """The folder that a library was loaded from."""
    origin = ctypes.create_string_buffer(_PATH_MAX)
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_ORIGIN, origin)
    return Path(os.fsdecode(origin.value)).resolve()


@contextlib.contextmanager
def _replacing(mapping: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    """Set one entry of a mapping for the length of a `with` block."""
    before, mapping[key] = mapping.get(key), value
    try:
        yield
    finally:
        if before is None:
            del mapping[key]
        else:
            mapping[key] = before


def _cudnn() -> str:
    """Find cuDNN, make sure that it suits cgraph and the driver, and give its version."""
    library = cudnn_library()
    version, major = library.cudnnGetVersion(), _cuda_major()
    subject = _described(library)
    if version < _OLDEST_CUDNN:
        raise DeviceError(
            f"{subject} is older than 9.19; if it came with PyTorch, upgrade that to 2.11 or later,"
            f" and otherwise in cgraph's folder, run: {install_command()}"
        )
    if major > (driver_version() or 13000) // 1000:
        raise DeviceError(f"{subject} is built for CUDA {major}, which the driver does not run; {_cudnn_12_advice()}")
    return _dotted(version)


def _described(library: ctypes.CDLL) -> str:
    return f"cuDNN {_dotted(library.cudnnGetVersion())} in {_folder(library)}"


def _cudnn_12_advice() -> str:
    """How to get cuDNN for CUDA 12. The wheels for 12 and 13 write the same files, so it may have been overwritten."""
    from importlib import metadata  # it is slow to import

    try:
        installed = metadata.version("nvidia-cudnn-cu12")
    except metadata.PackageNotFoundError:
        return f"in cgraph's folder, run: {install_command()}"
    return f"run: pip install --force-reinstall --no-deps nvidia-cudnn-cu12=={installed}"


def _has_foreign_part(library: ctypes.CDLL) -> bool:
    """Whether cuDNN has found one of its optional parts in another version, after which it refuses every graph."""
    tensor = ctypes.c_void_p()
    library.cudnnBackendCreateDescriptor(_TENSOR_DESCRIPTOR, ctypes.byref(tensor))
    status = library.cudnnBackendFinalize(tensor)
    library.cudnnBackendDestroyDescriptor(tensor)
    return bool(status == _PARTS_MISMATCH)


def _frontend() -> str:
    """Load the rest of cuDNN, import cudnn-frontend over it, and give the frontend's version."""
    library = cudnn_library()
    for part in _parts(library):
        ctypes.CDLL(str(part))
    if _has_foreign_part(library):
        raise DeviceError(
            f"{_described(library)} has found another version's libcudnn_engines_tensor_ir.so.9, and so can plan"
            " nothing; remove that file, which is in the same folder, on LD_LIBRARY_PATH or among the system's"
            " libraries"
        )
    # As it is imported, it loads whatever cuDNN this variable leads to, even beside one that is loaded already.
    with _replacing(os.environ, "LD_LIBRARY_PATH", str(_folder(library))):
        frontend = import_module("cudnn")
    if frontend.backend_version() != library.cudnnGetVersion():
        raise DeviceError(
            f"the module `cudnn` was imported earlier and has loaded cuDNN {frontend.backend_version_string()}, not the"
            f" one in {_folder(library)}; take that version's folder out of LD_LIBRARY_PATH"
        )
    return str(frontend.__version__)


def _runtime() -> str:
    """Load the CUDA runtime that cuDNN was built for, and give its version."""
    major, version = _cuda_major(), ctypes.c_int()
    _open("cudart", major).cudaRuntimeGetVersion(ctypes.byref(version))
    os.environ["CUDNN_FRONTEND_CUDART_LIB_NAME"] = f"libcudart.so.{major}"  # or the frontend prefers 12, and warns
    return f"{major}.{version.value % 1000 // 10}"


def _nvrtc() -> str:
    """Load NVRTC for cuDNN and for CuPy, and give the version of CuPy's."""
    cupy, pathfinder = import_module("cupy"), import_module("cuda.pathfinder")
    _open_nvrtc(_cuda_major())
    own = SimpleNamespace(_handle_uint=_open_nvrtc(cupy.cuda.driver.get_build_version() // 1000)._handle)
    find = pathfinder.load_nvidia_dynamic_lib
    # CuPy asks the pathfinder once. That answers with NVRTC 13 if it can, whose kernels a driver for 12 cannot load.
    with _replacing(vars(pathfinder), "load_nvidia_dynamic_lib", lambda name: own if name == "nvrtc" else find(name)):
        major, minor = cupy.cuda.nvrtc.getVersion()
    if (major, minor) < _OLDEST_NVRTC:
        raise DeviceError(f"NVRTC {major}.{minor} is older than 12.4; in cgraph's folder, run: {install_command()}")
    return f"{major}.{minor}"


def _open_nvrtc(cuda_major: int) -> ctypes.CDLL:
    library, major, minor = _open("nvrtc", cuda_major), ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    # NVRTC from pip does not find these by itself, and cuDNN then reports every fusion as not supported.
    ctypes.CDLL(str(_folder(library) / f"libnvrtc-builtins.so.{major.value}.{minor.value}"), ctypes.RTLD_GLOBAL)
    return library


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


LIBRARIES: dict[str, Callable[[], str]] = {
    "CuPy": lambda: str(import_module("cupy").__version__),
    "cuda-bindings": lambda: str(import_module("cuda.bindings").__version__),
    "cuDNN": _cudnn,
    "cudnn-frontend": _frontend,
    "CUDA runtime": _runtime,
    "cuBLAS": lambda: _dotted(_open("cublasLt", _cuda_major()).cublasLtGetVersion()),
    "NVRTC": _nvrtc,
}
