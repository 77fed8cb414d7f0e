"""By default, f32 is as accurate as in PyTorch, which has TF32 only in convolutions and built-in recurrent layers."""

import numpy as np
import pytest
from support import assert_close, normal, one_line
from support.cells import Layer
from support.host_kernels import needs_compiler, run_generated

import cgraph
from cgraph.compiler.ir.trees import leaves
from cgraph.compiler.kernels.resident.narrowing import objection
from cgraph.compiler.kernels.resident.schedules import schedules
from cgraph.compiler.kernels.resident.step import Resident
from cgraph.compiler.kernels.resident.teams import SyncScope

gpu = pytest.mark.gpu
FAR_FROM_ZERO = {
    "linear": ("x: f32[40, 256]", "linear(x, 64)"),
    "deep": ("x: f32[9, 1500]", "linear(x, 5)"),
    "by itself": ("x: f32[24, 64]", "matmul(x - 100, permute(x - 100, [1, 0]))"),
    "with an epilogue": ("x: f32[5, 9, 70]", "tanh(linear(x, 33) / 200)"),
    "by a weight": ("x: f32[2, 24, 64]", "matmul(x, reshape(full([64 * 16], 0.001) * arange(64 * 16), [64, 16]))"),
    "by an input": ("x: f32[24, 64]", "matmul(x, permute(x, [1, 0]) - 100)"),
    "batches": ("x: f32[3, 2, 24, 64]", "matmul(x, permute(x, [0, 1, 3, 2]) - 100)"),
}


@pytest.fixture(params=[pytest.param("host", marks=needs_compiler), pytest.param("cuda", marks=gpu)])
def run(request, tmp_path):
    """Gives the first result of what `make` compiles for a device, by the kernels that it likes best."""

    def run(make, *inputs):
        if request.param == "host":
            return run_generated(make("cpu"), inputs, tmp_path, best=True)[0]
        result = make("cuda")(*inputs)
        return result[0] if isinstance(result, tuple) else result

    return run


def movement_error(result, expected):
    """As a share of how far the output moves from row to row."""
    return np.abs(result - expected).max() / np.abs(expected - expected.mean(-2, keepdims=True)).max()


@pytest.mark.parametrize("name", FAR_FROM_ZERO)
def test_products_keep_the_digits_of_f32(name, run):
    inputs, call = FAR_FROM_ZERO[name]
    exact = one_line(inputs, call, weights=one_line(inputs, call, seed=0).weights, precision="f64")
    x = 100 + normal(*exact.inputs["x"].shape)
    result = run(lambda device: one_line(inputs, call, seed=0, device=device), x)
    assert movement_error(result, exact(x)) < 1e-4  # TF32 gives 2e-2


@pytest.mark.parametrize("name", FAR_FROM_ZERO)
def test_no_alternative_of_a_product_rounds(name):
    assert not any(kernel.rounds_factors for kernel in one_line(*FAR_FROM_ZERO[name])._program.kernels)


def test_a_linear_layer_is_not_folded_into_a_recurrent_one_that_rounds():
    kernels = one_line("x: f32[T, N, 4]", "x |> linear(32) |> gru(32)")._program.kernels
    assert [kernel.rounds_factors for kernel in kernels] == [False, True]


def test_a_split_product_keeps_the_range_of_f32(run):
    largest = np.finfo(np.float32).max
    x = np.array([[np.inf, 1], [-np.inf, 1], [np.nan, 1], [largest, 1], [1e-30, 0], [np.inf, -np.inf]], np.float32)
    weights = {"l.weight": np.array([[0.5, 0.25], [1 / 3, 0.1]])}
    call = 'linear(x, 2, bias=false, name="l")'
    result = run(lambda device: one_line("x: f32[6, 2]", call, weights=weights, device=device), x)
    expected = one_line("x: f32[6, 2]", call, weights=weights, precision="f64")(x)
    np.testing.assert_allclose(result, expected, rtol=1e-3)


@pytest.mark.parametrize("name", ["ligru", "minimal"])
def test_a_cell_of_ones_own_keeps_the_digits_of_f32(name, run):
    layer = Layer(name, 40, initial=True)
    inputs = layer.inputs(6, 3)
    result = run(lambda device: layer.compile(device=device, rnn="resident"), *inputs)
    assert_close(result, layer.expected(layer.compile(), inputs)[0], 2e-6)


@gpu
@pytest.mark.parametrize("scope", SyncScope, ids=lambda scope: scope.name)
def test_a_cell_keeps_them_in_every_scope(scope, monkeypatch):
    from cgraph.runtime.cuda.plans import resident

    def in_scope(cell, device, cache):
        return resident.Repertoire([each for each in schedules(cell, device) if each.scope == scope], device)

    monkeypatch.setattr(resident, "repertoire", in_scope)
    layer = Layer("ligru", 40 if scope == SyncScope.BLOCK else 200, initial=True)
    model, (x, h) = layer.compile(device="cuda", rnn="resident"), layer.inputs(30, 5)
    assert_close(model(x, h).out, layer.expected(model, [x, h])[0], 2e-6)
    h = h.astype(np.float32)
    h.view(np.uint32)[0, 0] = 0xFFFFFFFF  # the bits that mark an empty mailbox
    assert np.isnan(model(x, h).out).all((0, 2)).tolist() == [True, False, False, False, False]


@pytest.mark.parametrize(
    ("call", "matrices"),
    [
        *((f"{name}(x, 8)", 1) for name in ("lstm", "gru", "rnn")),
        ("gru(x, 8, bidirectional=true)", 2),
        ("lstm(x, 8, 2)", 3),
        ("lstm(x, 8, bias=false)", 0),
        ("gru(x, 8, h=h)", 0),
        ("lstm(x, 8, proj_size=4)", 0),
        ('rnn(x, 8, nonlinearity="relu")', 0),
    ],
)
def test_f16_is_offered_only_for_bounded_operands_beside_a_bias(call, matrices):
    program = one_line("x: f32[T, 1, 8], h: f32[1, 1, 8]", call)._program
    assert len(next(leaves(program, Resident)).narrowed) == matrices


@pytest.mark.parametrize(
    ("weight", "bias", "reason"),
    [(0.1, 0.01, None), (0, 0, None), (1e-9, 0.01, None), (300, 1, "too large"), (np.nan, 1, "too large")]
    + [(weight, bias, "no bias") for weight, bias in [(0.1, 0), (0.1, 1e-11), (1e-9, 1e-7)]],
)
def test_one_gate_can_rule_out_f16(weight, bias, reason):
    matrix, biases = np.full((4, 64), 0.1), np.full(4, 0.1)
    matrix[2], biases[2] = weight, bias
    assert reason in objection(matrix, biases) if reason else objection(matrix, biases) is None


@gpu
@pytest.mark.parametrize("scale", [1e-4, 1e-11, 1e-25])
@pytest.mark.parametrize("biases", ["none", "zero", "forget gate"])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_tiny_signal_keeps_its_digits(layers, biases, scale):
    source = f"graph g(x: f32[20, 4, 64]) -> (y) {{ y = lstm(x, 64, {layers}, bias={str(biases != 'none').lower()}) }}"
    weights = dict(cgraph.compile_source(source, seed=0, device="cpu").weights)
    for name in (name for name in weights if "bias" in name):
        weights[name] = np.repeat([0.0, biases == "forget gate", 0, 0], 64)
    x = normal(20, 4, 64) * scale
    expected = cgraph.compile_source(source, weights=weights, device="cpu", precision="f64")(x)
    assert_close(cgraph.compile_source(source, weights=weights, device="cuda")(x), expected, 1e-3)


def test_a_tanh_after_a_convolution_is_that_of_f32(run):
    call = "conv1d(x, 8, 1, bias=false, init=constant(1)) + 1 |> tanh"
    x = (np.arange(-64, 64, dtype=np.float32) / 2**14).reshape(1, 1, -1)  # exact in TF32
    result = run(lambda device: one_line("x: f32[1, 1, 128]", call, device=device), x)
    assert_close(result[:, :1], np.tanh(1 + x.astype(float)), 5e-7)
