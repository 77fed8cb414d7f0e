"""A compiler for convolution, pointwise and recurrent networks on NVIDIA GPUs."""

from cgraph.grammar.diagnostics import CompileError, Error
from cgraph.runtime.compiling import compile, compile_source, from_torch, load
from cgraph.runtime.errors import DeviceError, InputError, WeightError
from cgraph.runtime.model import Model

__all__ = [
    "CompileError",
    "DeviceError",
    "Error",
    "InputError",
    "Model",
    "WeightError",
    "compile",
    "compile_source",
    "from_torch",
    "load",
]
