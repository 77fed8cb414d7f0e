"""A compiler for convolution, pointwise and recurrent networks on NVIDIA GPUs."""

from typing import TYPE_CHECKING

from cgraph.compiler.imports import imported as _imported
from cgraph.grammar.diagnostics import CompileError, Error
from cgraph.runtime.errors import DeviceError, InputError, WeightError

if TYPE_CHECKING:
    from cgraph.runtime.compiling import compile, compile_source, from_torch, load
    from cgraph.runtime.model import Model
else:  # the compiler is loaded when it is first asked for, so that the command starts at once

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'cgraph' has no attribute {name!r}")
        return getattr(_imported("cgraph.runtime.compiling"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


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
