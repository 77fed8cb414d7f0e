"""Runs generated CUDA on the CPU as C++, so that its indexing and its waits are tested where there is no GPU.

An ordinary kernel runs as one thread, or as one block on `host_teams.h`. A resident or tiled kernel has all of its
threads, on `host_hardware.h`.
"""

import copy
import ctypes
import hashlib
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cgraph.compiler.ir.sizes import all_fixed, evaluate, fixed
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.headers import header, prelude
from cgraph.compiler.kernels.program import CudaKernel, Kernel, Loop, ParallelScan
from cgraph.compiler.kernels.resident.costs import ranked_schedules
from cgraph.compiler.kernels.resident.launches import Launches
from cgraph.compiler.kernels.resident.source import ENTRY, HEADERS, kernel_source
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.resident.teams import SyncScope
from cgraph.compiler.kernels.target import H100
from cgraph.compiler.kernels.tiled import source as tiled
from cgraph.compiler.kernels.tiled.step import Tiled
from cgraph.compiler.kernels.tiled.tilings import ranked_tilings
from cgraph.compiler.lowering.lower import lower_for_pool
from cgraph.runtime.constants import contents, fold_weights
from cgraph.runtime.cuda.arena import place
from cgraph.runtime.cuda.plans.loop import LoopPlan
from cgraph.runtime.cuda.plans.plan import Launch, Plan
from cgraph.runtime.inputs.arrays import like_inputs
from cgraph.runtime.inputs.binding import on_host
from cgraph.runtime.pools.pool import Pool

# Linking the standard libraries takes longer than compiling a plain kernel, and Python has loaded C's already.
COMPILER = (
    "g++ -std=c++17 -w -shared -fPIC -fwrapv -fno-gnu-unique -fno-exceptions -fno-asynchronous-unwind-tables "
    "-fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error -x c++ - -nostdlib -lgcc -Wl,-Bsymbolic -o"
)
HOST_HARDWARE = Path(__file__).with_name("host_hardware.h")
HOST_INCLUDES = ["setjmp.h", "stdlib.h", "string.h", "ucontext.h"]
# So few multiprocessors that a small batch fills the teams.
SMALL = replace(H100, multiprocessors=8, clusters=(8, 2, 2, 2))
ONE_THREAD = """
#define __device__
#define __global__
#define __shared__
#define __forceinline__
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __syncthreads()
#define __syncwarp()
#define assert(condition)
#define __shfl_xor_sync(mask, value, distance) value
#define UNARY(f) template <typename T> T f(T x) { return __builtin_##f(x); }
#define BINARY(f) template <typename T> T f(T a, T b) { return __builtin_##f(a, b); }
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(tanh) UNARY(erfc) UNARY(fabs) UNARY(rint)
UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(erf) UNARY(floor) UNARY(sin) UNARY(cos) BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(hypot)
template <typename T> void sincospi(T x, T* s, T* c) {
  *s = __builtin_sin(x * 3.141592653589793), *c = __builtin_cos(x * 3.141592653589793);
}
inline struct { unsigned x, y; } threadIdx{0, 0}, blockIdx{0, 0}, blockDim{1, 1}, gridDim{1, 1};
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
"""
PTX_IN_CPP = {
    'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value))': (
        "bits = value != value ? 0x7fff : __builtin_bit_cast(short, _Float16(value))"
    ),
    'asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits))': "value = __builtin_bit_cast(_Float16, bits)",
}

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="there is no g++")


def run_generated(model, inputs, folder, program=None, schedule=None, best=False, block=1, more=None):
    """Runs a model on the host, by each kernel's last alternative without cuDNN, or with `best` by its first.

    `schedule` picks one from a resident kernel's schedules or a tiled kernel's tilings, which come best first. A
    misaligned access traps. `block` is how many threads a row kernel has. `more` has the values of any further
    symbols in `program`.
    """
    _, dims = model._arguments(inputs, {})
    folded = fold_weights(model._optimized, model.weights)
    library = _Library(folder, schedule, best, block)
    return _run(program or model._program, folded, inputs, {**dims, **(more or {})}, library)


def runs_without_cudnn(part):
    """Whether every kernel in `part` has an alternative that the host can run."""
    kernels = leaves(part, Kernel)
    return all(any(not each.calls_cudnn and runs_without_cudnn(each) for each in k.alternatives) for k in kernels)


def stream_generated(model, dim, folder, best=False):
    """A stream whose pushes run as in `run_generated`."""
    stream = model.stream(dim)
    graph = stream._streamer.push_graph.graph
    program, folded = model._backends.lowered(graph), fold_weights(graph, model.weights)

    def run(chunks, dims, stream_state):
        results = _run(program, folded, [*chunks, *stream_state], dims, _Library(folder, None, best))
        count = len(results) - len(stream_state)
        stream_state[:] = results[count:]
        return results[:count]

    stream._backend = SimpleNamespace(stream_state=list, run=run, run_directly=lambda *_: None)
    return stream


def with_generated_gradients(model, folder, best=False):
    """Has a model's `vjp` and `to_torch` run as in `run_generated`. A graph that needs cuDNN stays on NumPy."""
    backends, on_numpy = model._backends, model._backends.training

    def training(graph):
        program, folded = backends.lowered(graph, trains=True), fold_weights(graph, backends.weights)

        def run(inputs, dims):
            arrays = [on_host("input", each, view.dtype) for each, view in zip(inputs, program.inputs)]
            return [
                like_inputs(each, inputs) for each in _run(program, folded, arrays, dims, _Library(folder, None, best))
            ]

        return SimpleNamespace(run=run) if runs_without_cudnn(program) else on_numpy(graph)

    backends.training = training
    return model


def pool_generated(model, folder, best=False, **arguments):
    """A pool whose pushes run as in `run_generated`."""
    backends = copy.copy(model._backends)
    backends.state_table = lambda places: _HostTable(backends, places, folder, best)
    return Pool(model._parsed, backends, **{"dim": None, "batch": None, "state": None} | arguments)


class _HostTable:
    """A state table as the kernels take it. It starts as NaN."""

    least_rows = 4

    def __init__(self, backends, places, folder, best):
        self._backends, self._places, self._folder, self._best = backends, places, folder, best
        self._tables, self._programs = {}, {}

    def reserve(self, layout):
        self._tables[layout] = _aligned(self._places * layout.bytes).reshape(self._places, layout.bytes)

    def write(self, layout, place, state):
        self._tables[layout][place] = layout.packed(state)

    def run(self, parts, inputs, chunks, types):
        dtypes = [
            np.float32 if x.dtype == np.float32 and v.dtype.is_half else v.dtype.numpy
            for v, x in zip(inputs.values(), chunks)
        ]
        chunks = [*map(np.ascontiguousarray, chunks, dtypes)]
        in_f32 = sum(1 << k for k, chunk in enumerate(chunks) if chunk.dtype == np.float32)
        results = {number: np.zeros(shape, dtype.numpy) for number, (shape, dtype) in types.items()}
        for runner, rows, size in parts:
            graph, (dims, block) = runner.pool_graph, runner.launch(size)
            if graph not in self._programs:
                program = lower_for_pool(graph, runner.layout, self._backends.target)
                self._programs[graph] = program, fold_weights(graph.graph, self._backends.weights) | graph.marks
            arrays = [*chunks[: len(graph.chunks)], *map(results.get, graph.results)]
            words = [word for x in arrays for word in (x.ctypes.data, *x.shape)]
            block.array[block.fill(rows, self._tables[runner.layout].ctypes.data, in_f32, words) // 4 :] = -1
            _run(*self._programs[graph], [block.array], dims, _Library(self._folder, None, self._best))
        return results

    def addresses(self, chunks, dtypes):
        return None


def _aligned(size):
    """So many bytes that are NaN in every float type."""
    memory = np.full(size + 256, 0xFF, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:size]


def _run(program, folded, inputs, dims, library):
    """Builds a program and runs it in an arena that starts as NaN. Gives its outputs."""
    program = program.with_dims(dims)
    library.wide_index = any(kernel.needs_wide_index(dims) for kernel in leaves(program.kernels, CudaKernel))
    plans = library.plans([kernel for kernel in program.kernels if not kernel.is_empty(dims)])
    library.build()

    uses = [[v.buffer for v in program.inputs], *(plan.buffers for plan in plans), [v.buffer for v in program.outputs]]
    sizes = {buffer: evaluate(buffer.elements, dims) * buffer.dtype.bytes for use in uses for buffer in use}
    constant = [buffer for buffer in sizes if buffer.constant is not None]
    offsets, total = place([[*use, *constant] for use in uses], sizes)
    arena = _aligned(total)
    memory = {buffer: arena[offsets[buffer] :][:size].view(buffer.dtype.numpy) for buffer, size in sizes.items()}
    for buffer in constant:
        memory[buffer][:] = contents(buffer, folded)
    for view, array in zip(program.inputs, inputs):
        memory[view.buffer][:] = array.ravel()
    for plan in plans:
        plan.launch(Launch(lambda buffer: arena.ctypes.data + offsets[buffer], 0, None, 0))
    return [
        memory[v.buffer][fixed(v.offset) :][: np.prod(v.shape, dtype=int)].reshape(v.shape) for v in program.outputs
    ]


@dataclass
class _HostPlan(Plan):
    """A plan whose launch calls a function of the host."""

    buffers: list
    run: Callable
    engine = "host"

    def launch(self, at):
        self.run(at)


def _host_header(name):
    """The text of a header, or of what stands in for its PTX."""
    own = HOST_HARDWARE.with_name(f"host_{name}.h") if name in ("hardware", "special_functions") else None
    return own.read_text() if own else header(name)


class _Library:
    """Collects a program's kernels as it plans them, and compiles them into one shared library."""

    def __init__(self, folder, pick, best, block=1):
        self._choice, self._headers, self._block = 0 if best else -1, {}, block
        self._folder, self._pick, self._plain, self._threaded = folder, pick or (lambda all: all[0]), [], []

    def plans(self, steps):
        plans = []
        for step in steps:
            if isinstance(step, Kernel):
                plans += self.plans([each for each in step.alternatives if not each.calls_cudnn][self._choice].steps)
            elif isinstance(step, Loop):
                plans.append(LoopPlan(step.steps, step.slices, self.plans(step.body)))
            elif isinstance(step, ParallelScan):
                plans += self.plans(step.kernels)
            elif isinstance(step, Tiled):
                plans.append(self._tiled_plan(step))
            elif isinstance(step, Resident):
                plans += self._resident_plans(step)
            else:
                plans.append(self._plain_plan(step))
        return plans

    def build(self):
        common = "\n".join([prelude(self.wide_index), *map(_host_header, self._headers)])
        for ptx, cpp in PTX_IN_CPP.items():
            common = common.replace(ptx, cpp)
        parts = ["namespace apart_from_libm {", ONE_THREAD, common, *self._plain]
        if self._block > 1:
            parts = [
                "#include <ucontext.h>",
                *parts[:2],
                HOST_HARDWARE.with_name("host_teams.h").read_text(),
                *parts[2:],
            ]
        if self._threaded:
            names = dict.fromkeys(name for name in (*HEADERS, *tiled.HEADERS) if "wgmma_hardware" not in name)
            headers = (_host_header(name) for name in names if name not in self._headers)
            parts = [*(f"#include <{name}>" for name in HOST_INCLUDES), *parts, *headers, *self._threaded]
        source = "\n".join([*parts, "}"])
        path = self._folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        if not path.exists():
            subprocess.run([*COMPILER.split(), path], input=source, text=True, check=True)
        self._functions = ctypes.CDLL(str(path))

    def _plain_plan(self, step):
        name = f"kernel{len(self._plain)}"
        self._headers |= dict.fromkeys(step.headers)
        self._plain.append(step.source.replace(step.name, name, 1))

        if step.rows:
            return self._row_plan(step, name)

        def run(at):
            pointers = (ctypes.c_void_p(at.base(buffer)) for buffer in step.buffers)
            getattr(self._functions, name)(*pointers, *map(ctypes.c_int64, all_fixed(step.sizes)))

        return _HostPlan(list(step.buffers), run)

    def _row_plan(self, step, name):
        arguments = [f"({buffer.dtype.c_type}*)words[{k}]" for k, buffer in enumerate(step.buffers)]
        arguments += [*map(str, step.sizes), f"*(Teams*)(words + {len(arguments)})"]
        body = f"[](void** words) {{ {name}({', '.join(arguments)}); }}"
        call = f"run_block({body}, given, {self._block})" if self._block > 1 else f"{body}(given)"
        self._plain.append(f'extern "C" void run_{name}(void** given) {{ {call}; }}')
        launches = step.rows.launches(self._block)

        def run(at):
            workspace = np.full(step.rows.workspace(launches[0]) + 16, 0xFF, np.uint8)
            for teams in launches:
                words = [*map(at.base, step.buffers), workspace.ctypes.data, *teams]
                getattr(self._functions, f"run_{name}")((ctypes.c_int64 * len(words))(*words))

        return _HostPlan(list(step.buffers), run)

    def _tiled_plan(self, step):
        name, kernel = f"tiled{len(self._threaded)}", step.kernel
        tiling = self._pick(ranked_tilings(step.stencil, step.grid, SMALL))
        arguments = [f"({buffer.dtype.c_type}*)pointers[{k}]" for k, buffer in enumerate(kernel.buffers)]
        self._threaded.append(f"""{tiled.kernel_source(kernel, tiling, SMALL).replace(kernel.name, name)}
            extern "C" bool run_{name}(void** pointers) {{
              auto body = [](const void* given) {{
                void** pointers = (void**)given;
                {name}_parts::{name}({", ".join([*arguments, *map(str, kernel.sizes)])});
              }};
              const int blocks = {tiling.blocks(step.grid)};
              return run_threads(body, pointers, blocks, {32 * tiling.warps}, 1, {tiling.shared_bytes});
            }}""")

        def run(at):
            pointers = (ctypes.c_void_p * len(kernel.buffers))(*map(at.base, kernel.buffers))
            assert getattr(self._functions, f"run_{name}")(pointers) & 1, f"{tiling} does not finish"

        return _HostPlan(list(kernel.buffers), run)

    def _resident_plans(self, step):
        """With lengths, a relay whose second leg has half the rows."""
        counts = [step.batch, step.batch // 2] if step.relay and step.batch > 1 else [step.batch]
        legs = Launches.of(step, {n: self._pick(ranked_schedules(step.shape, n, SMALL)) for n in counts}, SMALL)
        return [*self.plans(step.relay.sorting if len(legs) > 1 else ()), *map(self._leg_plan, legs)]

    def _leg_plan(self, launches):
        name, step, schedule = f"resident{len(self._threaded)}", launches.step, launches.schedule
        cluster = schedule.blocks if schedule.scope == SyncScope.CLUSTER else 1
        self._threaded.append(f"""{kernel_source(step.source, schedule).replace(ENTRY, name)}
            extern "C" bool run_{name}(int blocks, const Arguments<{name}_parts::Cell>* arguments) {{
              auto body = [](const void* given) {{ {name}_parts::{name}(*(decltype(arguments))given); }};
              return run_threads(body, arguments, blocks, {schedule.threads}, {cluster}, {schedule.shared_bytes});
            }}""")

        def run(at):
            function, mailbox = getattr(self._functions, f"run_{name}"), np.empty(launches.mailbox_bytes, np.uint8)
            function.restype = ctypes.c_bool
            for blocks, words in launches.each(at.address, mailbox.ctypes.data):
                mailbox[:] = 0xFF
                assert function(blocks, (ctypes.c_int64 * len(words))(*words)), f"{launches} does not finish"

        return _HostPlan([view.buffer for views in (*step.tensors, launches.relayed) for view in views], run)
