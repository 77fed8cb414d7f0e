"""Runs generated CUDA on the CPU, as C++ with one thread, so that its indexing is tested where there is no GPU."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from cgraph.compiler.ir.sizes import all_fixed, evaluate, fixed
from cgraph.compiler.lowering.writer import prelude
from cgraph.runtime.arena import place
from cgraph.runtime.constants import contents
from cgraph.runtime.numpy_backend import fold_weights

ONE_THREAD = """
#define __device__
#define __global__
#define __shared__
#define __launch_bounds__(threads)
#define __syncthreads()
#define __shfl_xor_sync(mask, value, distance) value
#define UNARY(f) template <typename T> T f(T x) { return __builtin_##f(x); }
#define BINARY(f) template <typename T> T f(T a, T b) { return __builtin_##f(a, b); }
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(tanh) UNARY(erfc) UNARY(fabs) UNARY(rint)
BINARY(pow) BINARY(fmod)
constexpr struct { unsigned x, y; } threadIdx{0, 0}, blockIdx{0, 0}, blockDim{1, 1}, gridDim{1, 1};
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
"""
PTX_IN_CPP = {
    'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value))': "bits = __builtin_bit_cast(short, _Float16(value))",
    'asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits))': "value = __builtin_bit_cast(_Float16, bits)",
}

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="there is no g++")


def run_generated(model, inputs, folder):
    """The model's results by each kernel's last alternative, which uses no cuDNN. A misaligned access traps."""
    dims = model._bind(tuple(array.shape for array in inputs))
    program = model._program.with_dims(dims)
    kernels = [kernel for kernel in program.kernels if any(0 not in view.shape for view in kernel.outputs)]
    steps = [step for kernel in kernels for step in kernel.alternatives[-1].steps]
    library = _build(steps, folder)

    uses = [[v.buffer for v in program.inputs], *(step.buffers for step in steps), [v.buffer for v in program.outputs]]
    sizes = {buffer: evaluate(buffer.elements, dims) * buffer.dtype.bytes for use in uses for buffer in use}
    constant = [buffer for buffer in sizes if buffer.constant is not None]
    offsets, total = place([[*use, *constant] for use in uses], sizes)
    arena = np.full(total + 256, 0xFF, np.uint8)  # NaN, in every float type
    arena = arena[-arena.ctypes.data % 256 :]
    memory = {buffer: arena[offsets[buffer] :][:size].view(buffer.dtype.numpy) for buffer, size in sizes.items()}
    folded = fold_weights(model._optimized, model.weights)
    for buffer in constant:
        memory[buffer][:] = contents(buffer, folded)
    for view, array in zip(program.inputs, inputs):
        memory[view.buffer][:] = array.ravel()
    for number, step in enumerate(steps):
        pointers = (ctypes.c_void_p(arena.ctypes.data + offsets[buffer]) for buffer in step.buffers)
        getattr(library, f"kernel{number}")(*pointers, *all_fixed(step.sizes))
    return [
        memory[v.buffer][fixed(v.offset) :][: np.prod(v.shape, dtype=int)].reshape(v.shape) for v in program.outputs
    ]


def _build(steps, folder):
    header = prelude()
    for ptx, cpp in PTX_IN_CPP.items():
        header = header.replace(ptx, cpp)
    kernels = [step.source.replace(step.name, f"kernel{number}", 1) for number, step in enumerate(steps)]
    path = folder / f"{len(list(folder.iterdir()))}.so"
    command = (
        "g++ -std=c++17 -w -shared -fPIC -fwrapv -fsanitize=alignment -fsanitize-undefined-trap-on-error -x c++ - -o"
    )
    source = "\n".join(["namespace apart_from_libm {", ONE_THREAD, header, *kernels, "}"])
    subprocess.run([*command.split(), path], input=source, text=True, check=True)
    return ctypes.CDLL(str(path))
