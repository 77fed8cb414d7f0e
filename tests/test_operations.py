"""Every operation against PyTorch in float64, over random attributes and shapes."""

import pytest
from case_drawing import GENERATORS, cases
from host_kernels import needs_compiler, run_generated
from random_cases import PRODUCTS
from support import TOLERANCE, assert_close, skipping_alternatives

import cgraph
from cgraph.compiler.ops import OPERATIONS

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
    count = 40 if many else 12 if operation in PRODUCTS + RECURRENT else 3
    for case in cases(operation, count, str(precision)):
        model, inputs, expected = case.prepare(precision, device)
        check(case, model(*inputs), expected, precision)


@needs_compiler
@pytest.mark.parametrize("operation", [name for name in OPERATIONS if name not in RECURRENT])
def test_generated_kernel_agrees_with_pytorch_on_the_host(operation, tmp_path):
    for case, precision in zip(cases(operation, 12 if operation in PRODUCTS else 4), ["f64", "f16", "f32", "bf16"] * 3):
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
    for case, precision in zip(cases(operation, 6, "dump"), ["f64", "f16"] * 3):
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
