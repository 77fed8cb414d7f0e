"""Every operation against PyTorch in float64, over random attributes and shapes."""

import shutil

import numpy as np
import pytest
from support import TOLERANCE, assert_close, one_line, skipping_alternatives
from support.case_drawing import GENERATORS, cases
from support.host_kernels import needs_compiler, run_generated
from support.random_cases import FILTER_GRADIENTS, PRODUCTS, UNARY

import cgraph
from cgraph.compiler.library import OPERATIONS

PRECISIONS = list(TOLERANCE)
RECURRENT = ["lstm", "gru", "rnn"]


def check(case, results, expected, precision):
    results = results if isinstance(results, tuple | list) else [results]
    # Rounding builds up over layers and steps.
    slack = 4 if case.call.startswith(tuple(RECURRENT)) and precision != "f64" else 1
    for result, wanted in zip(results, expected, strict=True):
        exact = wanted.dtype.kind != "f"
        assert not exact or result.dtype == wanted.dtype, case.source
        assert_close(result, wanted, 0 if exact else slack * TOLERANCE[precision], f"{precision}: {case.source}")


def test_every_operation_has_random_cases():
    assert GENERATORS.keys() == OPERATIONS.keys()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_agrees_with_pytorch(operation, precision, device):
    many = device == "cpu" and precision == "f64"
    count = 30 if many else 12 if operation in PRODUCTS + FILTER_GRADIENTS + RECURRENT else 3
    for case in cases(operation, count, str(precision)):
        model, inputs, expected = case.prepare(precision, device)
        check(case, model(*inputs), expected, precision)


@pytest.mark.parametrize("elements", [1, 100, 1000])
@pytest.mark.parametrize("operation", ["conv1d", "conv2d", "conv2d_weight"])
def test_the_cpu_unfolds_a_large_input_in_parts(operation, elements, monkeypatch):
    monkeypatch.setattr("cgraph.compiler.ops.convolution._COLUMN_ELEMENTS", elements)
    for case in cases(operation, 8, "parts"):
        model, inputs, expected = case.prepare("f64", "cpu")
        check(case, model(*inputs), expected, "f64")


@needs_compiler
@pytest.mark.parametrize("operation", [name for name in OPERATIONS if name not in RECURRENT])
def test_generated_kernel_agrees_with_pytorch_on_the_host(operation, tmp_path):
    count = 12 if operation in PRODUCTS + FILTER_GRADIENTS else 2 if operation in UNARY else 4
    for case, precision in zip(cases(operation, count), ["f64", "f16", "f32", "bf16"] * 3):
        model, inputs, expected = case.prepare(precision, "cpu")
        check(case, run_generated(model, inputs, tmp_path), expected, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["f16", "f64"])
@pytest.mark.parametrize("operation", PRODUCTS + RECURRENT)
@pytest.mark.usefixtures("without_tiled")
def test_every_fallback_agrees_with_pytorch(operation, precision):
    for case in cases(operation, 4, "fallback"):
        model, inputs, expected = case.prepare(precision, "cpu")
        for refused in range(1, max(len(kernel.alternatives) for kernel in model._program.kernels)):
            model, _, _ = case.prepare(precision, "cuda")
            model._backend._planner.program = skipping_alternatives(model._program, refused)
            check(case, model(*inputs), expected, precision)


@pytest.mark.parametrize("stage", ["parsed", "optimized"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_dump_compiles_back(operation, stage):
    for case, precision in zip(cases(operation, 4, "dump"), ["f64", "f16"] * 2):
        model, inputs, expected = case.prepare(precision, "cpu")
        again = cgraph.compile_source(model.dump(stage), weights=model.weights, device="cpu")
        assert again.outputs == model.outputs
        check(case, again(*inputs), expected, precision)


@pytest.mark.gpu
@pytest.mark.usefixtures("without_tiled")
@pytest.mark.parametrize("precision", ["f16", "bf16", None])
@pytest.mark.parametrize("operation", PRODUCTS)
def test_cudnn_agrees_with_pytorch(operation, precision):
    for case in cases(operation, 8, str(precision)):
        model, inputs, expected = case.prepare(precision, "cuda")
        check(case, model(*inputs), expected, precision)


def repeating(case, seed):
    """A case's source, with each input cut to one element on an axis and expanded again, for strides of zero."""
    lines = []
    for name, shape in zip("abcd", case.shapes):
        axis, sizes = seed % max(len(shape), 1), ", ".join(f"size({name}, {k})" for k in range(len(shape)))
        lines += [f"{name} = {name} |> slice({axis}, 0, 1) |> expand([{sizes}])"] if shape and shape[axis] else []
    return case.source.replace("{", "{ " + " ".join(lines), 1)


@pytest.mark.parametrize("operation", [*PRODUCTS, *RECURRENT, "max_pool2d", "group_norm", "reshape", "cat", "softmax"])
def test_operands_may_be_expanded(operation, product_device, tmp_path):
    on_host = product_device == "cpu"
    if on_host and (operation in RECURRENT or not shutil.which("g++")):
        pytest.skip("it needs a GPU, or g++")
    for seed, case in enumerate(cases(operation, 1 if on_host else 6, "expanded"), 1):
        precision, source = ["f64", "f16", None][seed % 3], repeating(case, seed)
        plain, inputs, _ = case.prepare("f64", "cpu")
        model = cgraph.compile_source(source, weights=plain.weights, precision=precision, device=product_device)
        expected = cgraph.compile_source(source, weights=plain.weights, precision="f64", device="cpu")(*inputs)
        results = run_generated(model, inputs, tmp_path) if on_host else model(*inputs)
        check(case, results, expected if isinstance(expected, tuple) else [expected], precision)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_ties_and_extremes(precision, device):
    options = {"device": device, "precision": precision}
    x = np.array([[1, 7, 7, 2], [-np.inf] * 4, [9, np.nan, 3, np.nan], [-0.0, 0, -1, 0]])
    assert one_line("x: f32[N, T]", "argmax(x, 1)", **options)(x).tolist() == [1, 0, 1, 0]
    np.testing.assert_array_equal(one_line("x: f32[2]", "logsigmoid(x)", **options)([-200, 200]), [-200, 0])
