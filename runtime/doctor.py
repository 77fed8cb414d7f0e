"""Checks that this machine can run models on a GPU."""

import tempfile
from collections.abc import Callable, Iterator

import numpy as np

from cgraph.grammar.diagnostics import Error
from cgraph.runtime.compiling import compile_source
from cgraph.runtime.cuda.device import libraries, tested
from cgraph.runtime.errors import DeviceError

_PROGRAM = 'graph doctor(x: f16[2, 8, 8, 8]) -> (y) { y = x |> conv2d(8, 3, algorithm="gemm") |> softplus }'


def findings() -> Iterator[tuple[str, bool, str]]:
    """Runs the checks. Yields each one's subject, whether it passed, and what was found."""
    basics = [
        _examine("driver", _driver),
        *(_examine(name, libraries.version_of, name) for name in libraries.LIBRARIES),
    ]
    yield from basics
    if all(healthy for _, healthy, _ in basics):
        yield _examine("card", lambda: libraries.card(libraries.open_gpu(None)))
        yield _examine("kernel checks", _kernel_checks)
        yield _examine("fused graph", _fused_graph)


def _examine(subject: str, look: Callable[..., str], *arguments: str) -> tuple[str, bool, str]:
    try:
        return subject, True, look(*arguments)
    except Error as error:
        return subject, False, str(error)


def _driver() -> str:
    version = libraries.driver_version()
    if version is None or not libraries.gpu_present():
        raise DeviceError("it finds no GPU" if version else "none is installed; see https://www.nvidia.com/drivers")
    if version < 12000:
        raise DeviceError(f"it runs only CUDA {version // 1000}; install driver 525 or later")
    return f"runs CUDA {version // 1000}.{version % 1000 // 10}"


def _kernel_checks() -> str:
    if novelty := tested.novelty(libraries.open_gpu(None)):
        return f"{novelty}, so each fast kernel is checked against a plain one before its first use"
    return "not needed, since cgraph has been tested on this cuDNN and this kind of card"


def _fused_graph() -> str:
    """Compiles a convolution with an epilogue, and checks that cuDNN fuses it and gets it right."""
    x = np.random.default_rng(0).standard_normal((2, 8, 8, 8))
    with tempfile.TemporaryDirectory() as empty:  # a cached plan would prove nothing about compiling
        model = compile_source(_PROGRAM, seed=0, device="cuda", cache_dir=empty)
        if not np.allclose(model(x), compile_source(_PROGRAM, seed=0, device="cpu")(x), atol=1e-2):
            raise DeviceError("a convolution gives a wrong result")
        if "no plan" in (report := model.explain()):
            raise DeviceError(f"cuDNN does not fuse a convolution with its epilogue:\n{report}")
    return "compiles, runs and is right"
