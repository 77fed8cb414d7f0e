"""The tests can fail: each fault is planted in a copy of the source, and some test must then find it."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest
from support import EXAMPLES

from cgraph.runtime.cuda.device.libraries import gpu_present

ROOT = EXAMPLES.parent
FOLDERS = ["benchmarks", "cli", "compiler", "docs", "examples", "grammar", "runtime", "tests"]


@dataclass(frozen=True)
class Fault:
    """`finders` is what pytest is given, so that it need not run everything. Only a GPU runs some of the source."""

    file: str
    right: str
    wrong: str
    finders: str
    needs_gpu: bool = False


FAULTS = {
    "swapped gates, NumPy": Fault(
        "compiler/recurrence/recurrent.py",
        "switches[:, :size] * gates[:, 2 * size :]",
        "switches[:, size:] * gates[:, 2 * size :]",
        "language/test_operations.py -k gru",
    ),
    "swapped gates, resident kernel": Fault(
        "compiler/recurrence/builtin.py", "i, forget, g, o =", "forget, i, g, o =", "compiler/test_resident.py -k lstm"
    ),
    "swapped gates, ONNX": Fault(
        "compiler/importers/from_onnx/converters/recurrent.py",
        "(0, 2, 3, 1)",
        "(0, 1, 3, 2)",
        "importers/test_onnx.py -k lstm",
    ),
    "swapped gates, cuDNN": Fault(
        "runtime/cuda/plans/rnn_api.py",
        "slice(0, gate * hidden,",
        "slice(0, (gate ^ (gate < 2 < gates and side < 2)) * hidden,",
        "cuda/test_cuda.py -k algorithm_is_right",
        needs_gpu=True,
    ),
    "dropped bias, NumPy": Fault(
        "compiler/ops/filters.py",
        "output += arrays[self.bias]",
        "output += 0 * arrays[self.bias]",
        "language/test_known_faults.py",
    ),
    "dropped bias, generated epilogue": Fault(
        "compiler/kernels/epilogue.py",
        "            if self.bias:",
        "            if False:",
        "language/test_operations.py -k linear",
    ),
    "dropped bias, resident kernel": Fault(
        "compiler/recurrence/builtin.py", 'f("add", *b) if b', "b[0] if b", "compiler/test_resident.py -k lstm"
    ),
    "dropped bias, folded batch norm": Fault(
        "compiler/passes/batch_norm.py", "norm, layer.bias)", "norm, None)", "compiler/test_passes.py"
    ),
    "dropped bias, folded linear": Fault(
        "compiler/passes/layers.py", "if first.bias:", "if False:", "compiler/test_passes.py"
    ),
    "dropped bias, cuDNN": Fault(
        "compiler/kernels/epilogue.py",
        "head + tensor(self.bias) if",
        "head + tensor(self.bias) - tensor(self.bias) if",
        "language/test_operations.py -k cudnn_agrees",
        needs_gpu=True,
    ),
    "padding off by one, same": Fault(
        "compiler/ops/windows.py",
        "total // 2, total - total // 2",
        "total - total // 2, total // 2",
        "language/test_known_faults.py",
    ),
    "padding off by one, reflection": Fault(
        "compiler/kernels/include/memory.cuh",
        "2 * (size - 1) - i",
        "2 * size - 1 - i",
        "language/test_operations.py -k host",
    ),
    "padding off by one, tiled kernel": Fault(
        "compiler/ops/transposed.py",
        "Axis(taps, -least,",
        "Axis(taps, 1 - least,",
        "compiler/test_tiled.py",
    ),
    "padding off by one, folded crop": Fault(
        "compiler/passes/simplify.py",
        "pair[0] + before * each, pair[1] + after * each",
        "pair[0] + before * each + 1, pair[1] + after * each - 1",
        "compiler/test_passes.py",
    ),
    "padding off by one, lengths": Fault(
        "compiler/lengths/rows.py",
        'self.apply("lt", self._shaped(',
        'self.apply("le", self._shaped(',
        "compiler/test_lengths.py",
    ),
    "padding off by one, stream": Fault(
        "compiler/streams/rules.py",
        'window.before + 1 if mode == "reflect"',
        'window.before if mode == "reflect"',
        "compiler/test_streams.py",
    ),
    "padding on the wrong side, cuDNN": Fault(
        "runtime/cuda/plans/frontend.py",
        "{name: list(value)",
        '{{"pre_padding": "post_padding", "post_padding": "pre_padding"}.get(name, name): list(value)',
        "language/test_operations.py -k cudnn_agrees",
        needs_gpu=True,
    ),
    "unflipped kernel": Fault(
        "compiler/ops/filters.py", 'if mode == "convolution":', "if False:", "language/test_operations.py -k conv"
    ),
    "unflipped kernel, tiled transpose": Fault(
        "compiler/ops/transposed.py", "View.flip, outer", "View.flip, ()", "compiler/test_tiled.py"
    ),
    "a cache key without the type": Fault(
        "runtime/caches/cache.py", ", buffer.dtype)))", ",)))", "runtime/test_caches.py"
    ),
    "a cache key without the card": Fault(
        "runtime/caches/cache.py", r"{self._environment}\n", "", "runtime/test_caches.py"
    ),
    "a schedule kept for another shape": Fault(
        "runtime/cuda/shapes.py",
        "frozenset(dims.items())",
        "frozenset(dims)",
        "cuda/test_cuda.py -k shapes",
        needs_gpu=True,
    ),
    "repeated code that differs in the sign of zero": Fault(
        "compiler/ir/graph.py", "return self, repr(self)", 'return self, ""', "compiler/test_passes.py"
    ),
    "a buffer reused a step early": Fault(
        "runtime/cuda/arena.py", "lives[key][1] + 1]", "lives[key][1]]", "compiler/test_random_programs.py -k host"
    ),
    "narrow indices": Fault(
        "compiler/kernels/program.py", "self.work, self.largest_fixed,", "self.work,", "cuda/test_large.py"
    ),
    "narrow indices, vast window": Fault(
        "compiler/ops/transposed.py", "writer.allow_for(", "max(0, ", "cuda/test_large.py -k far"
    ),
    "the caller's stream ignored": Fault(
        "runtime/cuda/call.py",
        "return self.streams[0] if self.streams else default",
        "return default",
        "cuda/test_cuda.py -k read_after",
        needs_gpu=True,
    ),
}


def test_each_fault_has_one_place():
    assert [name for name, fault in FAULTS.items() if (ROOT / fault.file).read_text().count(fault.right) != 1] == []


@pytest.mark.planted
@pytest.mark.parametrize("name", FAULTS)
def test_some_test_finds(name, tmp_path):
    fault, copy = FAULTS[name], tmp_path / "cgraph"
    if fault.needs_gpu and not gpu_present():
        pytest.skip("there is no NVIDIA GPU")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("__init__.py", "pyproject.toml"):
        shutil.copy(ROOT / file, copy)
    (copy / fault.file).write_text((ROOT / fault.file).read_text().replace(fault.right, fault.wrong))
    marks = "gpu" if fault.needs_gpu else "not gpu"
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=line", "-m", marks, *f"tests/{fault.finders}".split()]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    run = subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    print(run.stdout[-1000:])
    # Any other exception would mean that the fault is too crude to prove anything.
    assert run.returncode == pytest.ExitCode.TESTS_FAILED and (
        "AssertionError" in run.stdout or "assert " in run.stdout
    )
