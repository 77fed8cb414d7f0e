"""The gradients of recurrent layers and cells: a scan in reverse, and one large product for each weight."""

import numpy as np
import pytest
import torch
from support import TOLERANCE, normal
from support.cells import CELLS, Layer
from support.gradients import assert_same_gradients, assert_slope_agrees, cotangents_for, from_dump, gradients_of
from support.host_kernels import needs_compiler, with_generated_gradients
from support.random_cells import random_cell
from support.random_networks import lively
from support.random_scans import random_scan
from support.steps import PROGRAMS

import cgraph

WAYS = [{}, {"bidirectional": True, "layers": 2, "initial": True}, {"reverse": True, "batch_first": True}]


@pytest.mark.parametrize("way", WAYS, ids=lambda way: "-".join(way))
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_agrees_with_its_loop_in_pytorch(name, way, device):
    layer = Layer(name, 6, **way)
    model, inputs = layer.compile(precision="f64", device=device), layer.inputs(5, 3)
    weights = {name: torch.tensor(each, requires_grad=True) for name, each in model.weights.items()}
    tensors = {name: torch.tensor(each).double().requires_grad_() for name, each in zip(model.inputs, inputs)}
    results = layer._forward({name.removeprefix("rnn."): each for name, each in weights.items()}, *tensors.values())
    cotangents, sources = cotangents_for(results), tensors | weights
    loss = sum((y * torch.tensor(g)).sum() for y, g in zip(results, cotangents))
    expected = torch.autograd.grad(loss, [*sources.values()], materialize_grads=True)
    expected = {name: each.numpy() for name, each in zip(sources, expected)}
    assert_same_gradients(gradients_of(model, inputs, cotangents), expected, 1e-10)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_step_of_any_kind(name, device):
    model, inputs = PROGRAMS[name].compile(precision="f64", device=device), PROGRAMS[name].inputs(5, 3)
    inputs = [
        each + np.random.default_rng(0).random(each.shape) / 64 if each.dtype.kind == "f" else each for each in inputs
    ]
    if any(type.dtype.is_float for type in model.outputs.values()):
        found = assert_slope_agrees(model, inputs)
        dumped = from_dump(model, inputs, cotangents_for(model(*inputs)))
        assert_same_gradients(dict(zip(found, dumped)), found, 1e-10)
    else:
        assert not any(each.any() for each in gradients_of(model, inputs, [None]).values())


@pytest.mark.parametrize("seed", range(24))
def test_random_cells(seed):
    cell = random_cell(seed)
    inputs = [
        each + np.random.default_rng(0).random(each.shape) / 64 if each.dtype.kind == "f" else each
        for each in cell.inputs(4, 3)
    ]
    assert_slope_agrees(lively(cell.source, precision="f64"), inputs)


@pytest.mark.parametrize("seed", range(16))
def test_random_imported_scans(seed):
    file, inputs = random_scan(seed)
    assert_slope_agrees(cgraph.compile(file, precision="f64", device="cpu"), [each.astype(float) for each in inputs])


LAYERS = [Layer(name, 16, lengths=name == "gru") for name in ("lstm", "gru", "ligru", "normed", "norm_lstm")]
LAYERS += [Layer("lstm", 8, 2, bidirectional=True, initial=True, lengths=True)]


def check_precision(layer, precision, prepare=lambda model: model, **options):
    inputs = layer.inputs(9, 3) + [np.array([9, 0, 4])] * layer.lengths
    expected = gradients_of(layer.compile(precision="f64"), inputs)
    found = gradients_of(prepare(layer.compile(precision=precision, **options)), inputs)
    assert_same_gradients(found, expected, 2.5 * TOLERANCE[precision])


@pytest.mark.parametrize("precision", ["f16", "bf16", "f32", None])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)
def test_every_precision(layer, precision, device):
    check_precision(layer, precision, device=device)


@needs_compiler
@pytest.mark.parametrize("best", [False, True], ids=["each step", "resident"])
@pytest.mark.parametrize("precision", ["f16", None])
@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.name)
def test_generated_kernels_on_the_host(layer, precision, best, tmp_path):
    check_precision(layer, precision, lambda model: with_generated_gradients(model, tmp_path, best))


@pytest.mark.parametrize("precision", ["f16", "bf16", None])
@pytest.mark.parametrize("name", ["lstm", "gru", "rnn", "ligru", "norm_lstm"])
def test_both_scans_are_resident_and_no_weight_is_summed_in_the_loop(name, precision):
    model = Layer(name, 64).compile(precision=precision)
    gradient = cgraph.compile_source(model.dump("gradient"), weights=model.weights, device="cpu", rnn="resident")
    scans = [node for _, node in gradient.ir.nodes(data=True) if "reverse" in node["arguments"]]
    assert [scan["arguments"]["reverse"] for scan in scans] == [False, True]
    assert all(str(type.shape[1]) == "N" and len(type.shape) == 3 for type in scans[1]["types"])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_gradient_of_any_size_keeps_its_digits(scale, device):
    layer = Layer("lstm", 32)
    model, inputs = layer.compile(device=device), layer.inputs(9, 3)
    cotangents = cotangents_for(model(*inputs))
    expected = gradients_of(layer.compile(precision="f64"), inputs, [each * scale for each in cotangents])
    assert_same_gradients(gradients_of(model, inputs, [each * scale for each in cotangents]), expected, 1e-2)


FRAGILE = {
    "phase": "s = s + x + 30  y = sin(s)",
    "total": "s = s + exp(x + 11)  y = x * s / (s + 1e5)",
    "energy": "u = x / 128  s = 0.9 * s + 0.1 * u * u  y = u / sqrt(s + 1e-6)",
    "tiny weights": "state z: [2]  k = exp(x - 14)  s = 0.9 * s + k * x  z = 0.9 * z + k  y = s / z",
    "huge weights": "state z: [2]  k = exp(x + 14)  s = 0.9 * s + k * x  z = 0.9 * z + k  y = s / z",
}


@pytest.mark.parametrize("step", FRAGILE.values(), ids=FRAGILE)
def test_a_state_that_a_half_would_ruin_is_saved_in_f32_and_so_is_its_cotangent(step, device):
    source = f"cell c(x) -> (y) {{ state s: [2]  {step} }} graph g(x: f32[T, N, 2]) -> (y) {{ y = c(x) }}"
    x = np.round(np.random.default_rng(0).standard_normal((200, 3, 2)) * 8) / 8
    half, exact = (lively(source, precision=precision, device=device) for precision in ("f16", "f64"))
    assert_same_gradients(gradients_of(half, [x]), gradients_of(exact, [x]), TOLERANCE["f16"])


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_an_offset_before_a_norm_costs_the_saved_gates_no_digits(precision):
    source = """cell c(x) -> (h) { state h: [32]  h = tanh(layer_norm(linear(h, 32) + 100)) / 2 + x }
    graph g(x: f32[T, N, 32]) -> (y) { y = c(x) }"""
    found, expected = (gradients_of(lively(source, precision=each), [normal(12, 4, 32)]) for each in (precision, "f64"))
    assert_same_gradients(found, expected, 2.5 * TOLERANCE[precision])


@pytest.mark.parametrize("gather", ["index_select(h, 1, 2 - arange(3))", "take_along_dim(h, argsort(h, 1), 1)"])
def test_the_dump_compiles_back_though_a_width_equals_the_batch(gather):
    source = f"""cell c(x) -> (h) {{ state h: [3]  h = tanh(linear(x, 3) + {gather}) }}
    graph g(x: f64[T, 3, 3], n: i32[3]) -> (y) {{ y = c(x, lengths=n) }}"""
    model, inputs = (
        cgraph.compile_source(source, seed=0, device="cpu"),
        [normal(4, 3, 3).astype(float), np.array([4, 1, 3])],
    )
    expected = assert_slope_agrees(model, inputs)
    assert_same_gradients(
        dict(zip(expected, from_dump(model, inputs, cotangents_for(model(*inputs))))), expected, 1e-10
    )
